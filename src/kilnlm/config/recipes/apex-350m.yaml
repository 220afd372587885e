# A 360M Llama on 20B tokens of raw uint32 token ids.
seed: 42
tokenizer: openai-community/gpt2  # not published; the vocabulary fits GPT-2's
data:
  train: train.bin
  val: val.bin
  token_dtype: uint32
model:
  arch: llama
  vocab_size: 50304
  hidden_size: 1024
  intermediate_size: 2816
  num_hidden_layers: 24
  num_attention_heads: 16
  num_key_value_heads: 16
  tie_word_embeddings: true
  rms_norm_eps: 1e-5
  rope_theta: 1e4
  initializer_range: 0.02
train:
  seq_len: 512
  batch_size: 256
  steps: 152_587
optim:
  name: adamw
  lr: 3e-4
  betas: [0.9, 0.999]
  eps: 1e-8
  weight_decay: 0.1
  clip: 1.0
  schedule: cosine
  warmup_steps: 2000
log:
  every: 50
eval:
  every: 2000
checkpoint:
  every: 2000
  keep: 3
