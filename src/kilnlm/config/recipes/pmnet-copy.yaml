# A 15M PMNet that learns to copy from beyond the reach of its attention.
seed: 42
tokenizer: byt5
data:
  train: copy-paste
  val: copy-paste
model:
  arch: pmnet
  vocab_size: 384
  hidden_size: 256
  intermediate_size: 512
  num_hidden_layers: 12
  num_attention_heads: 4
  num_key_value_heads: 4
  head_dim: 64
  sliding_window: 32
  num_memory: 4
  memory_size: 128
  num_memory_read_heads: 4
  memory_write_period: 3
  memory_cumsum: true
  rope_theta: 1e6
  attention_dropout: 0.1
  tie_word_embeddings: true
  max_position_embeddings: 40960
train:
  seq_len: 2048
  batch_size: 256
  epochs: 10
  parallel: ddp
optim:
  name: adamw
  lr: 5e-4
  betas: [0.9, 0.95]
  eps: 1e-8
  weight_decay: 0.1
  clip: 1.0
  schedule: cosine
  warmup_steps: 100
log:
  every: 10
  trackers: [wandb]
eval:
  every: 100
  max_tokens: 3M
  by_distance: true
checkpoint:
  every: 100
  keep: 2
  export: best
