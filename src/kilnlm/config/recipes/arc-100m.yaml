# A 125M Llama with grouped-query attention (GQA), streamed once over 9.6M rows of a Hub data set.
seed: 42
tokenizer: TinyLlama/TinyLlama-1.1B-Chat-v1.0
data:
  train:
    - path: ThomasTheMaker/Arc-Corpus
      text_field: text
  max_rows: 9_600_000
  stream: true
  marks: eos
model:
  arch: llama
  hidden_size: 768
  intermediate_size: 2048
  num_hidden_layers: 12
  num_attention_heads: 12
  num_key_value_heads: 4
  tie_word_embeddings: false
  rms_norm_eps: 1e-6
  rope_theta: 1e4
  initializer_range: 0.02
train:
  seq_len: 4096
  batch_size: 48
  epochs: 1
  recompute: true
optim:
  name: adamw
  lr: 3e-4
  betas: [0.9, 0.95]
  eps: 1e-8
  weight_decay: 0.1
  clip: 1.0
  schedule: cosine
  warmup_fraction: 1%
log:
  every: 50
checkpoint:
  every: 5000
