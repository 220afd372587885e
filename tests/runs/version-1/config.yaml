format_version: 1
out: run
seed: 0
devices: 1
tokenizer: bytes
data:
  format: null
  text_field: null
  encoding: null
  separator: null
  max_rows: null
  token_dtype: null
  hub_config: null
  split: null
  revision: null
  weights: null
  cache_dir: null
  join_articles: false
  min_chars: 0
  max_bad_fraction: 0.05
  train:
  - path: /tmp/example/corpus.jsonl
  val: []
  val_fraction: 0.01
  layout: packed
  marks: eos
  parse_special_tokens: false
  mask_documents: false
  drop_duplicates: false
  stream: false
  shuffle_window: 4000000
  workers: 0
model:
  init_from: null
  config: null
  overrides: null
  definition: null
  arch: llama
  trust_remote_code: false
  hidden_size: 8
  num_hidden_layers: 1
  num_attention_heads: 4
  num_key_value_heads: 2
  intermediate_size: 16
  vocab_size: 257
  head_dim: 2
  tie_word_embeddings: true
  max_position_embeddings: 64
train:
  tokens: null
  epochs: null
  shard_size: null
  time_limit: null
  seq_len: 64
  batch_size: 6
  steps: 8
  context_warmup: 0.5
  micro_batch_size: 6
  device: cpu
  precision: fp32
  compile: false
  recompute: false
  parallel: ddp
  threads: 1
  timeout: 10m
  stop_at_step: 4
optim:
  warmup_fraction: null
  name: muon
  lr: 0.02
  adam_lr: 0.03
  momentum: 0.9
  ns_steps: 5
  betas:
  - 0.6
  - 0.995
  eps: 1.0e-08
  weight_decay: 0.0
  adam_weight_decay: 0.0
  average: 0.08
  clip: 1.0
  schedule: wsd
  warmup_steps: 0
  decay_fraction: 0.5
  decay_power: 0.5
  final_lr_fraction: 0.0
checkpoint:
  every: 5m
  keep: 3
  keep_best: true
  export: last
eval:
  by_distance: null
  every: 10
  max_tokens: 512
log:
  every: 1
  trackers: []
  prompts:
  - '103: the cat likes'
  sample_tokens: 48
guard:
  spike: 1.0
  patience: 10
  rollbacks: 3
