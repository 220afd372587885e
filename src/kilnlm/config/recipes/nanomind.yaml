# A deep 149M Llama with multi-query attention, streamed from your JSON Lines.
seed: 42
tokenizer: hf-internal-testing/llama-tokenizer
data:
  min_chars: 10
  stream: true
  marks: bos_eos
model:
  arch: llama
  hidden_size: 768
  ffn_ratio: 2.2
  num_hidden_layers: 24
  num_attention_heads: 12
  num_key_value_heads: 1
  tie_word_embeddings: true
  rms_norm_eps: 1e-5
  rope_theta: 1e6
  initializer_range: 0.02
train:
  seq_len: 4096
  batch_size: 256
  steps: 50_000
optim:
  name: adamw
  lr: 1e-3
  betas: [0.9, 0.95]
  eps: 1e-8
  weight_decay: 0.05
  clip: 1.0
  schedule: cosine
  warmup_steps: 2000
log:
  every: 10
checkpoint:
  every: 2000
