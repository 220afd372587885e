# The public surface of kilnlm 0.1.0, which test_public_surface.py holds every later version to.
# Add to this file when a release adds to the surface. Never change or remove a line.

functions:
  kilnlm:
    chat: "(model, /, prompt=None, *, system=None, max_new_tokens=500, temperature=0.8, top_k=None, top_p=1.0, seed=0, tokenizer=None, device='auto', trust_remote_code=False)"
    clean: "(config=None, /, *, to=None, overwrite=False, **keys)"
    doctor: "()"
    evaluate: "(model, /, data=None, *, stride=None, trust_remote_code=False, **keys)"
    evaluate_tasks: "(model, /, tasks, *, task_path=None, limit=None, shots=None, device='auto', trust_remote_code=False)"
    export: "(model, /, to, *, format=None, dtype='float32', verify=False, shard_size=None, trust_remote_code=False)"  # hf, unless `to` ends in .gguf
    generate: "(model, /, prompt='', **options)"
    load: "(model, /, *, device='cpu', trust_remote_code=False, architecture=None)"
    plan: "(config=None, /, *, gpu=None, **keys)"
    prepare: "(config=None, /, **keys)"
    recipes: "()"
    report: "(*runs, to=None)"
    resume: "(run, /, **keys)"
    scaling: "(*sources, parameters=None, tokens=None, compute=None, to=None)"
    status: "(folder='.', /)"
    sweep: "(config=None, /, *, vary=None, seeds=1, out=None, parallel=None, dry_run=False, quiet=False, **keys)"
    stream: "(model, /, prompt='', *, max_new_tokens=200, temperature=0.8, top_k=None, top_p=1.0, seed=0, tokenizer=None, device='auto', trust_remote_code=False)"
    train: "(config=None, /, *, callbacks=(), optimizer=None, schedule=None, quiet=False, verbose=False, **keys)"
    eval: "(model, /, data=None, *, trust_remote_code=False, **keys)"
  kilnlm.tokenizers.bits:
    decode_lenient: "(bits)"
    decode_strict: "(bits)"
    encode: "(data)"
    repair_parity: "(bits)"

# What `from MODULE import *` gives. `kilnlm.eval` is left out, as it would hide the built-in.
exported:
  kilnlm:
    [Config, KilnError, LanguageModel, Output, Result, Stopped, UserError, evaluate, evaluate_tasks, export,
     generate, load, plan, prepare, recipes, report, resume, stream, train, Callback, RunContext, scaling, status, sweep]
  kilnlm.tokenizers.bits: [decode_lenient, decode_strict, encode, repair_parity]

classes:
  Config:
    base: pydantic.BaseModel
    methods:
      __init__: "(self, /, **values)"
      given: "(self)"
      values: "(self)"
      updated: "(self, keys)"
  Result:
    fields: "(out, model, metrics)"
    annotations: [history]
  Callback:
    methods:
      on_step: "(self, run)"
      on_evaluation: "(self, run)"
      on_checkpoint: "(self, run)"
      on_end: "(self, run)"
      state_dict: "(self)"
      load_state_dict: "(self, state)"
  RunContext:
    annotations: [out, config, model, tokenizer, rank, step, progress, metrics, checkpoint]
    methods:
      log: "(self, metrics=None, /, **named)"
      stop: "(self)"
  LanguageModel:
    base: torch.nn.Module
    attributes: {max_length: null, reach: null, recomputes: false}
    annotations: [vocab_size]
    properties: [width]
    methods:
      forward: "(self, input_ids, *, targets=None, lengths=None, documents=None, cache=None)"
      saved_config: "(self)"
      code_files: "(self)"
      blocks: "(self)"
      compiled_methods: "(self)"
      may_idle: "(self, parameter)"
      roles: "(self)"
      initialise: "(self, name, module)"
      new_cache: "(self)"
      flops_per_token: "(self, length)"
      activations_per_token: "(self, length, lean)"
  Output:
    base: builtins.tuple
    fields: "(logits=None, loss=None, metrics={})"
  Documents:  # not exported, but passed to a user's `forward`
    base: builtins.tuple
    fields: "(first, offsets)"
    properties: [positions]

errors:
  KilnError: {base: builtins.Exception, exit_status: 1}
  UserError: {base: kilnlm.KilnError, exit_status: 2}
  Stopped: {base: kilnlm.KilnError, exit_status: 75}

# `required` is the shortest command line. An option is tried with each of its `choices`, or else with its
# `example`; one with neither is a flag. Each of the `positionals` is a longer line that must be accepted.
commands:
  train:
    config_keys: true
    positionals: [[a-recipe]]
  resume:
    required: [a-run]
    config_keys: true
  prepare:
    config_keys: true
    positionals: [[a-recipe]]
    options:
      --json: {default: false}
  plan:
    config_keys: true
    positionals: [[a-recipe]]
    options:
      --json: {default: false}
      --gpu: {default: null, example: H100}
  eval:
    required: [a-model]
    config_keys: true
    options:
      --json: {default: false}
      --trust-remote-code: {default: false}
      --seq-len: {default: null, example: "128"}
      --tasks: {default: null, example: "piqa,hellaswag"}
      --task-path: {default: null, example: tasks}
      --limit: {default: null, example: 10}
      --shots: {default: null, example: 5}
      --stride: {default: null, example: 64}
  generate:
    required: [a-model]
    options:
      --trust-remote-code: {default: false}
      --prompt: {default: "", example: Once}
      --max-new-tokens: {default: 200, example: 10}
      --temperature: {default: 0.8, example: 0.5}
      --top-k: {default: null, example: 40}
      --top-p: {default: 1.0, example: 0.9}
      --seed: {default: 0, example: 1}
      --tokenizer: {default: null, example: bytes}
      --device: {default: auto, choices: [auto, cpu, cuda, mps]}
  chat:
    required: [a-model]
    options:
      --prompt: {default: null, example: Hello}
      --system: {default: null, example: Be brief.}
      --temperature: {default: 0.8, example: 0.5}
  export:
    required: [a-model, --to, a-path]
    options:
      --trust-remote-code: {default: false}
      --format: {default: null, choices: [hf, gguf, ollama]}
      --dtype: {default: float32, choices: [float32, f32, f16, bf16, q8_0]}
      --shard-size: {default: null, example: 1000}
      --verify: {default: false}
  report:
    required: [a-run]
    positionals: [[a-run, another-run]]
    options:
      --to: {default: null, example: page.html}
  recipes:
    positionals: [[a-name]]
  cache:
    positionals: [[list], [clear], [clear, an-entry, another-entry]]
    options:
      --data.cache-dir: {default: null, example: a-folder}
  doctor:
    options:
      --json: {default: false}
  keys: {}
  sweep:
    config_keys: true
    positionals: [[a-recipe]]
    options:
      --json: {default: false}
      --seeds: {default: 1, example: 3}
      --parallel: {default: null, example: 2}
      --dry-run: {default: false}
  scaling:
    required: [a-sweep]
    options:
      --json: {default: false}
      --parameters: {default: null, example: 5M}
      --tokens: {default: null, example: 50M}
      --compute: {default: null, example: 1P}
      --to: {default: null, example: plot.png}
  status:
    positionals: [[a-folder]]
    options:
      --json: {default: false}

recipes: [apex-350m, arc-100m, bit-1b, nanomind, pmnet-copy, pmnet-copy-no-memory]

nanomind_flags:
  data_path: data.train
  out_dir: out
  seq_len: train.seq_len
  num_workers: data.workers
  tokenizer_name: tokenizer
  tokenizer_dir: tokenizer
  model_name: model.init_from
  vocab_size_override: model.vocab_size
  hidden_size: model.hidden_size
  n_layers: model.num_hidden_layers
  n_heads: model.num_attention_heads
  n_kv_heads: model.num_key_value_heads
  rope_theta: model.rope_theta
  max_position_embeddings: model.max_position_embeddings
  global_batch_size: train.batch_size
  micro_batch_size: train.micro_batch_size
  lr: optim.lr
  weight_decay: optim.weight_decay
  warmup_steps: optim.warmup_steps
  max_steps: train.steps
  save_every: checkpoint.every
  clip_grad: optim.clip
  bf16: train.precision

short_keys: {data: data.train, val: data.val, from: branch_from}

architectures: [llama, qwen3, pmnet, bit, hf]

# The keys of every config, and then those of each architecture. `data.train.N` is one source.
config_keys:
  all:
    format_version: {default: 1, kind: free}
    out: {default: null, kind: free}
    seed: {default: 0, kind: identity}
    devices: {default: null, kind: hardware}
    budget: {default: null, kind: identity}
    tokenizer: {default: null, kind: content}
    branch_from: {default: null, kind: identity}
    data.format: {default: null, kind: identity, choices: [text, json, csv]}
    data.text_field: {default: null, kind: identity}
    data.encoding: {default: null, kind: identity}
    data.separator: {default: null, kind: identity}
    data.join_articles: {default: false, kind: identity}
    data.min_chars: {default: 0, kind: identity}
    data.max_rows: {default: null, kind: identity}
    data.max_bad_fraction: {default: 0.05, kind: free}
    data.token_dtype: {default: null, kind: identity, choices: [uint16, uint32]}
    data.hub_config: {default: null, kind: identity}
    data.split: {default: null, kind: identity}
    data.revision: {default: null, kind: identity}
    data.train: {default: [], kind: content}
    data.val: {default: [], kind: content}
    data.weights: {default: null, kind: identity}
    data.val_fraction: {default: 0.01, kind: identity}
    data.layout: {default: null, kind: identity, choices: [packed, rows]}
    data.marks: {default: eos, kind: identity, choices: [eos, bos_eos, none]}
    data.parse_special_tokens: {default: false, kind: identity}
    data.mask_documents: {default: false, kind: identity}
    data.drop_duplicates: {default: false, kind: identity}
    data.stream: {default: false, kind: identity}
    data.shuffle_window: {default: 4000000, kind: identity}
    data.workers: {default: 0, kind: free}
    data.cache_dir: {default: null, kind: free}
    model.arch: {default: llama, kind: identity}
    model.init_from: {default: null, kind: identity}
    model.config: {default: null, kind: identity}
    model.overrides: {default: null, kind: identity}
    model.definition: {default: null, kind: identity}
    model.trust_remote_code: {default: false, kind: free}
    train.seq_len: {default: null, kind: identity}
    train.batch_size: {default: null, kind: identity}
    train.steps: {default: null, kind: identity}
    train.tokens: {default: null, kind: identity}
    train.epochs: {default: null, kind: identity}
    train.context_warmup: {default: null, kind: identity}
    train.counted_tokens: {default: null, kind: identity}
    train.induction_init: {default: null, kind: identity}
    train.sampled_softmax: {default: null, kind: identity}
    train.custom_gemm: {default: auto, kind: hardware}
    optim.sparse_embedding: {default: null, kind: identity}
    train.micro_batch_size: {default: null, kind: hardware}
    train.device: {default: auto, kind: hardware, choices: [auto, cpu, cuda, mps]}
    train.precision: {default: auto, kind: hardware, choices: [auto, fp32, bf16, fp16]}
    train.compile: {default: auto, kind: hardware, choices: [auto]}
    train.cuda_graphs: {default: auto, kind: hardware, choices: [auto]}
    train.kernels: {default: true, kind: hardware}
    train.recompute: {default: false, kind: hardware}
    train.parallel: {default: auto, kind: hardware, choices: [auto, ddp, fsdp, hsdp]}
    train.shard_size: {default: null, kind: hardware}
    train.threads: {default: null, kind: hardware}
    train.timeout: {default: 10m, kind: free}
    train.time_limit: {default: null, kind: free}
    train.stop_at_step: {default: null, kind: free}
    optim.name: {default: muon, kind: identity, choices: [muon, adamw]}
    optim.lr: {default: null, kind: identity}
    optim.adam_lr: {default: null, kind: identity}
    optim.momentum: {default: null, kind: identity}
    optim.ns_steps: {default: null, kind: identity}
    optim.betas: {default: null, kind: identity}
    optim.eps: {default: 1.0e-08, kind: identity}
    optim.weight_decay: {default: null, kind: identity}
    optim.adam_weight_decay: {default: null, kind: identity}
    optim.average: {default: null, kind: identity}
    optim.clip: {default: 1.0, kind: identity}
    optim.schedule: {default: wsd, kind: identity, choices: [wsd, cosine, linear, constant, onecycle]}
    optim.warmup_steps: {default: null, kind: identity}
    optim.warmup_fraction: {default: null, kind: identity}
    optim.decay_fraction: {default: 0.8, kind: identity}
    optim.decay_power: {default: null, kind: identity}
    optim.final_lr_fraction: {default: null, kind: identity}
    checkpoint.every: {default: 5m, kind: free}
    checkpoint.keep: {default: 3, kind: free, choices: [all]}
    checkpoint.keep_best: {default: true, kind: free}
    checkpoint.export: {default: null, kind: free, choices: [last, best]}
    eval.every: {default: null, kind: free}
    eval.max_tokens: {default: null, kind: free}
    eval.by_distance: {default: null, kind: free}
    log.every: {default: 10, kind: free}
    log.trackers: {default: [], kind: free, choices: [wandb, tensorboard]}
    log.prompts: {default: [], kind: free}
    log.sample_tokens: {default: 48, kind: free}
    guard.spike: {default: 1.0, kind: free}
    guard.patience: {default: 10, kind: free}
    guard.rollbacks: {default: 3, kind: free}
    data.train.N.path: {default: required, kind: content}
    data.train.N.name: {default: null, kind: content}
    data.train.N.weight: {default: null, kind: content}
    model.rope_scaling.rope_type: {default: llama3, kind: identity, choices: [llama3]}
    model.rope_scaling.factor: {default: 8.0, kind: identity}
    model.rope_scaling.low_freq_factor: {default: 1.0, kind: identity}
    model.rope_scaling.high_freq_factor: {default: 4.0, kind: identity}
    model.rope_scaling.original_max_position_embeddings: {default: 8192, kind: identity}
  llama: &llama
    model.vocab_size: {default: null, kind: identity}
    model.hidden_size: {default: null, kind: identity}
    model.intermediate_size: {default: null, kind: identity}
    model.num_hidden_layers: {default: null, kind: identity}
    model.num_attention_heads: {default: null, kind: identity}
    model.num_key_value_heads: {default: null, kind: identity}
    model.head_dim: {default: null, kind: identity}
    model.rope_theta: {default: 10000.0, kind: identity}
    model.rms_norm_eps: {default: 1.0e-06, kind: identity}
    model.tie_word_embeddings: {default: null, kind: identity}
    model.max_position_embeddings: {default: null, kind: identity}
    model.ffn_ratio: {default: null, kind: identity}
    model.rope_scaling: {default: null, kind: identity}
    model.initializer_range: {default: null, kind: identity}
  qwen3: *llama
  pmnet:
    model.vocab_size: {default: null, kind: identity}
    model.hidden_size: {default: null, kind: identity}
    model.intermediate_size: {default: null, kind: identity}
    model.num_hidden_layers: {default: null, kind: identity}
    model.num_attention_heads: {default: null, kind: identity}
    model.num_key_value_heads: {default: null, kind: identity}
    model.head_dim: {default: null, kind: identity}
    model.rope_theta: {default: 10000.0, kind: identity}
    model.rms_norm_eps: {default: 1.0e-06, kind: identity}
    model.tie_word_embeddings: {default: null, kind: identity}
    model.max_position_embeddings: {default: null, kind: identity}
    model.use_sliding_window: {default: true, kind: identity}
    model.sliding_window: {default: 128, kind: identity}
    model.max_window_layers: {default: 0, kind: identity}
    model.layer_types: {default: null, kind: identity, choices: [sliding_attention, full_attention]}
    model.num_memory: {default: 4, kind: identity}
    model.memory_size: {default: 64, kind: identity}
    model.num_memory_read_heads: {default: 4, kind: identity}
    model.memory_write_period: {default: 3, kind: identity}
    model.memory_cumsum: {default: true, kind: identity}
    model.attention_bias: {default: false, kind: identity}
    model.attention_dropout: {default: 0.0, kind: identity}
    model.hidden_act: {default: silu, kind: identity, choices: [silu]}
    model.rope_scaling: {default: null, kind: identity}
    model.initializer_range: {default: 0.02, kind: identity}
    model.pad_token_id: {default: null, kind: identity}
  bit:
    model.vocab_size: {default: 2, kind: identity}
    model.d_model: {default: 128, kind: identity}
    model.nhead: {default: 4, kind: identity}
    model.num_layers: {default: 4, kind: identity}
    model.dim_feedforward: {default: 512, kind: identity}
    model.max_seq_len: {default: 512, kind: identity}
    model.reversible: {default: true, kind: identity}
    model.chunk_size: {default: null, kind: identity}
    model.overlap: {default: 0, kind: identity}
    model.use_checkpoint: {default: false, kind: identity}
    model.full_attn_logging: {default: false, kind: identity}
    model.dropout: {default: 0.1, kind: identity}
    model.lambda_K: {default: 0.1, kind: identity}
    model.lambda_C: {default: 0.1, kind: identity}
    model.lambda_S: {default: 0.1, kind: identity}

environment:
  read_by_kilnlm:
    [KILNLM_CACHE, KILNLM_KERNELS, MASTER_ADDR, MASTER_PORT, SLURM_JOB_END_TIME, WANDB_PROJECT, WANDB_RUN_ID]
  read_by_libraries_or_tests: [HF_ENDPOINT, HF_TOKEN, KILNLM_TEST_DATA]
