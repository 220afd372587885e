# A reversible 1.21B transformer over single bits, on 2,000 rows of WikiText.
seed: 42
tokenizer: bits
data:
  train:
    - path: Salesforce/wikitext
      hub_config: wikitext-103-raw-v1
  min_chars: 51
  max_rows: 2000
  layout: rows
model:
  arch: bit
  d_model: 2048
  nhead: 32
  num_layers: 24
  dim_feedforward: 8192
  max_seq_len: 512
  reversible: true
  chunk_size: 128
  use_checkpoint: true
  lambda_K: 0.1
  lambda_C: 0.1
  lambda_S: 0.1
train:
  seq_len: 512
  batch_size: 128
  steps: 1000
  parallel: fsdp
optim:
  name: adamw
  lr: 2e-4
  betas: [0.9, 0.95]
  weight_decay: 0.01
  clip: 1.0
  schedule: onecycle
  warmup_steps: 100
log:
  every: 10
  prompts: [Hello world, The quick brown fox, In the beginning, Once upon a time, Artificial intelligence]
  sample_tokens: 16
eval:
  every: 100
checkpoint:
  every: 100
