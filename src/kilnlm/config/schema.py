"""`Config` and its sections. A key left at None or `auto` is derived from the data, the hardware and the model."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, ValidationError

from kilnlm.config.data import DataConfig
from kilnlm.config.keys import explain_validation_error, flatten, nest
from kilnlm.config.limits import check_limits
from kilnlm.config.model import SHAPES, ModelConfig
from kilnlm.config.values import (
    CONTENT,
    FREE,
    HARDWARE,
    Count,
    Duration,
    Fraction,
    FractionUpToOne,
    Interval,
    PathText,
    Positive,
    Real,
    Section,
    Whole,
    parse_comma_list,
    parse_count,
)
from kilnlm.runtime.errors import UserError

FORMAT_VERSION = 1
CUSTOM = "custom"
"""The `optim.name` or `optim.schedule` of a run that is given a Python function for it."""
KEY_OF_FUNCTION = {"optimizer": "optim.name", "schedule": "optim.schedule"}
"""By the argument of `kilnlm.train` that takes the function."""
LENGTH_KEYS = ("train.steps", "train.tokens", "train.epochs", "budget")

_MUTUALLY_EXCLUSIVE_KEYS = (LENGTH_KEYS, ("optim.warmup_steps", "optim.warmup_fraction"))
_PRECISION_ALIASES = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}


def _auto_to_none(value: object) -> object:
    return None if value == "auto" else value


def _shorten_precision(name: object) -> object:
    return _PRECISION_ALIASES.get(str(name), name)


def _text_to_list(value: object) -> object:
    """Unlike `parse_comma_list`, this leaves the commas of a text alone."""
    return [value] if isinstance(value, str) else value


AutoCount = Annotated[Count | None, BeforeValidator(_auto_to_none)]
Precision = Annotated[Literal["auto", "fp32", "bf16", "fp16"], BeforeValidator(_shorten_precision)]
Trackers = Annotated[list[Literal["wandb", "tensorboard"]], BeforeValidator(parse_comma_list)]
Prompts = Annotated[list[str], BeforeValidator(_text_to_list)]


class TrainConfig(Section):
    seq_len: Count | None = None
    """The sequence (context) length, in tokens."""
    batch_size: Count | None = None
    """The global batch size: sequences per optimizer step, over all ranks. A rank whose part of it is larger
    than `micro_batch_size` uses gradient accumulation."""
    steps: Count | None = None
    """The length of the run, in optimizer steps."""
    tokens: Count | None = None
    """The length of the run, in tokens; rounded up to whole steps."""
    epochs: Positive | None = None
    """The length of the run, in epochs. A run that is given no length takes one epoch."""
    context_warmup: Fraction | None = None
    """Sequence-length warm-up: over this first fraction of the run, each sequence is split into shorter ones,
    whose length doubles up to `seq_len`. The tokens per step stay the same. 0 for none."""
    counted_tokens: Whole | None = None
    """Bigram initialisation, for `llama` and `qwen3`: initialise the embedding from bigram counts over this
    many training tokens. 0 for random."""
    induction_init: bool | None = None
    """For `llama` with a tied head: start with an induction head and with attention that favours
    recent tokens, so that the model copies from its context from step 1."""
    sampled_softmax: Whole | None = None
    """Sampled softmax, for `llama`, `qwen3` and `pmnet`: score each sequence against its own tokens and this many
    drawn ids. The training loss is then an estimate; evaluation uses the full softmax. 0 for the full softmax."""
    micro_batch_size: AutoCount = Field(default=None, json_schema_extra=HARDWARE)
    """Sequences per forward and backward pass on one rank. Gradient accumulation makes up the rest of
    `batch_size`, so this changes memory and speed, but never the batch. By default it follows from the memory
    estimate, and is lowered if a trial step does not fit."""
    device: Literal["auto", "cpu", "cuda", "mps"] = Field(default="auto", json_schema_extra=HARDWARE)
    """`auto` takes CUDA, else MPS, else the CPU."""
    precision: Precision = Field(default="auto", json_schema_extra=HARDWARE)
    """Mixed precision: the dtype of compute, while the weights and the optimizer state stay float32. `auto`
    takes bf16 where it is fast, fp16 with loss scaling on older GPUs, and else fp32. On a Mac, and on a CPU with
    bf16 instructions, a timed trial decides."""
    compile: bool | Literal["auto"] = Field(default="auto", json_schema_extra=HARDWARE)
    """Apply `torch.compile` to each block. `auto` does so on CUDA when the run is long enough to repay it,
    which it is from about two minutes. What fails to compile runs eagerly, with a notice."""
    cuda_graphs: bool | Literal["auto"] = Field(default="auto", json_schema_extra=HARDWARE)
    """Capture a micro batch's forward and backward pass as a CUDA graph, and replay it. `auto` does so for a
    `llama` or `qwen3` on one GPU, where the pass is so small that launching its kernels would bound it."""
    kernels: bool = Field(default=True, json_schema_extra=HARDWARE)
    """Use the fast paths: fused layers and loss, FlashAttention, TF32. `false` runs the model's plain code with
    math attention, which is slower and needs more memory. The check before step 1 turns it off where the fast
    paths give wrong results."""
    custom_gemm: bool | Literal["auto"] = Field(default="auto", json_schema_extra=HARDWARE)
    """On a CPU with AVX2, multiply matrices with kilnlm's own GEMM kernel and not with torch's. `auto` takes the
    faster in a timed trial."""
    recompute: bool = Field(default=False, json_schema_extra=HARDWARE)
    """Activation (gradient) checkpointing: recompute each block's activations in the backward pass. Less
    memory, for about a third more compute."""
    parallel: Literal["auto", "ddp", "fsdp", "hsdp"] = Field(default="auto", json_schema_extra=HARDWARE)
    """The kind of data parallelism: `ddp` replicates the model, `fsdp` shards it over all ranks, and `hsdp`
    shards it within groups of `shard_size` ranks. `auto` shards only a model that does not fit."""
    shard_size: AutoCount = Field(default=None, json_schema_extra=HARDWARE)
    """Under `hsdp`, the ranks over which one replica of the model is sharded. By default those of a node."""
    threads: AutoCount = Field(default=None, json_schema_extra=HARDWARE)
    """CPU threads per rank. By default the cores are divided among a node's ranks."""
    timeout: Duration = Field(default="10m", json_schema_extra=FREE)
    """The timeout of collectives: how long ranks wait for one that is dead or stuck before the job ends."""
    time_limit: Duration | None = Field(default=None, json_schema_extra=FREE)
    """Save and stop before this much time has passed since the command began. Slurm's limit is honoured too."""
    stop_at_step: Count | None = Field(default=None, json_schema_extra=FREE)
    """Save and stop after this step, leaving the learning-rate schedule as it is."""


class OptimConfig(Section):
    name: Literal["muon", "adamw", "custom"] = "muon"
    """The optimizer. `muon` trains the hidden matrices with Muon, and the other parameters with AdamW. `custom`
    stands for one that is given from Python."""
    lr: Positive | None = None
    """The peak learning rate: under `muon`, that of the hidden matrices."""
    adam_lr: Positive | None = None
    """Under `muon`, the peak learning rate of the embedding, the head and the norm weights."""
    momentum: Fraction | None = None
    """Muon's momentum."""
    ns_steps: Count | None = None
    """Newton-Schulz iterations that orthogonalise Muon's update."""
    betas: Annotated[tuple[Fraction, Fraction], BeforeValidator(parse_comma_list)] | None = None
    """AdamW's beta1 and beta2, such as `0.9,0.95`."""
    eps: Positive = 1e-8
    """AdamW's epsilon. With `train.induction_init`, and under `muon` in fine-tuning on conversations, it is derived
    from the batch, unless it is given."""
    sparse_embedding: bool | None = None
    """Lazy AdamW, under `train.sampled_softmax`: update only the rows of the embedding and the head that a step
    has used. It is quicker on a CPU, with a large vocabulary."""
    weight_decay: Real | None = None
    """Decoupled weight decay: under `muon`, that of the hidden matrices. Norm weights and biases get none."""
    adam_weight_decay: Real | None = None
    """Under `muon`, the weight decay of the embedding and the head."""
    average: FractionUpToOne | None = None
    """Weight EMA: the final weights are an exponential moving average whose time constant is this fraction of
    the run. 0 takes the last step's weights."""
    clip: Real = 1.0
    """Gradient clipping: the largest global L2 norm of the gradients. 0 does not clip."""
    schedule: Literal["wsd", "cosine", "linear", "constant", "onecycle", "custom"] = "wsd"
    """The learning-rate schedule after the warm-up. `wsd` (warmup-stable-decay) holds the peak, then decays.
    `custom` stands for one that is given from Python."""
    warmup_steps: Whole | None = None
    """The learning-rate warm-up: steps over which the rate rises to its peak."""
    warmup_fraction: Fraction | None = None
    """The warm-up as a fraction of the run, where `warmup_steps` is not given."""
    decay_fraction: FractionUpToOne = 0.8
    """The last fraction of the run, over which `wsd` decays (its cooldown)."""
    decay_power: Positive | None = None
    """The exponent of that decay: 1 is linear, and 0.5 stays high for longer, which goes well with the EMA of
    `average`."""
    final_lr_fraction: FractionUpToOne | None = None
    """The final learning rate, as a fraction of the peak. By default 0, or 1/250,000 for `onecycle`."""


class CheckpointConfig(Section):
    every: Interval = "5m"
    """Steps, or a duration, between checkpoints."""
    keep: Count | Literal["all"] = 3
    """How many of the newest checkpoints to keep, or `all`."""
    keep_best: bool = True
    """Also save and keep the checkpoint with the lowest validation loss."""
    export: Literal["last", "best"] | None = None
    """The checkpoint that becomes `model/`: the `last`, or the `best` by validation loss. By default `last`,
    or `best` under a budget."""


class EvalConfig(Section):
    every: Interval | None = None
    """Steps, or a duration, between evaluations. By default they take a few percent of the run."""
    max_tokens: Count | None = None
    """The most validation tokens per source that an evaluation scores, spread evenly over the source."""
    by_distance: bool | None = None
    """Also score accuracy by the distance of a copy. By default for `copy-paste` data only."""


class LogConfig(Section):
    every: Interval = 10
    """Steps, or a duration, between rows of `metrics.jsonl`."""
    trackers: Trackers = Field(default=[])
    """Experiment trackers that also get each row: `wandb`, `tensorboard` or both."""
    prompts: Prompts = Field(default=[])
    """Prompts that each evaluation continues by greedy decoding, into `samples.jsonl`. By default the start
    of the validation text. In a run on conversations they are the user's messages, by default held-out ones."""
    sample_tokens: Count = 48
    """The length of each such sample, in tokens."""


class GuardConfig(Section):
    spike: Real = 1.0
    """Loss spike detection: a loss this many nats above its EMA, and far outside its usual variation, is a
    spike. 0 turns detection off."""
    patience: Count = 10
    """Consecutive steps with a loss spike, or a NaN or infinite loss or gradient, that cause a rollback to
    an earlier checkpoint."""
    rollbacks: Whole = 3
    """How many rollbacks may fail to get past the same place before the run stops."""


class Config(Section):
    """All that defines a run. Takes sections as dicts, or dotted keys: `Config(**{"train.steps": 100})`."""

    format_version: Count = Field(default=FORMAT_VERSION, json_schema_extra=FREE)
    """The format version of a stored config."""
    out: PathText | None = Field(default=None, json_schema_extra=FREE)
    """The run's folder. By default `runs/` and the name of the first source."""
    seed: Whole = 0
    """The random seed of the weight initialisation, the data order and dropout."""
    devices: AutoCount = Field(default=None, json_schema_extra=HARDWARE)
    """Local ranks (processes) to start. By default one per GPU, or one on a CPU."""
    budget: Duration | None = None
    """The length of the run as wall-clock time, from the command's start to its exit: `90s`, `10m`, `8h`."""
    tokenizer: PathText | None = Field(default=None, json_schema_extra=CONTENT)
    """`bpe:N` (trained on the data), `bytes`, `byt5`, `bits`, a Hub name, a folder or a `tokenizer.json`.
    By default `bpe:N`, with the vocabulary size N chosen from the amount of text."""
    branch_from: PathText | None = None
    """A run or a checkpoint to branch from, with its weights, optimizer state and position in the data;
    `--from` for short."""
    data: DataConfig = Field(default_factory=DataConfig)
    model: ModelConfig = Field(default_factory=ModelConfig)
    train: TrainConfig = Field(default_factory=TrainConfig)
    optim: OptimConfig = Field(default_factory=OptimConfig)
    checkpoint: CheckpointConfig = Field(default_factory=CheckpointConfig, json_schema_extra=FREE)
    eval: EvalConfig = Field(default_factory=EvalConfig, json_schema_extra=FREE)
    log: LogConfig = Field(default_factory=LogConfig, json_schema_extra=FREE)
    guard: GuardConfig = Field(default_factory=GuardConfig, json_schema_extra=FREE)

    def __init__(self, /, **values: Any) -> None:
        keys = flatten(values)
        _check_format_version(keys)  # first, as a later version's keys would be reported as unknown
        try:
            super().__init__(**nest(keys))
        except ValidationError as error:
            arch = keys.get("model.arch", "llama")
            raise explain_validation_error(error, known_keys(arch if isinstance(arch, str) else "")) from None
        except (RecursionError, ValueError):  # Python's own limits, which pydantic lets through
            raise UserError("A value nests too deep, or has too many digits. Shorten it.") from None
        _check_one_length(keys)
        check_limits(flatten(self.model_dump(exclude_unset=True, warnings=False)))

    def given(self) -> dict[str, Any]:
        """The keys that were set, as dotted keys with plain values."""
        return flatten(self.model_dump(mode="json", exclude_unset=True))

    def values(self) -> dict[str, Any]:
        """Every key, as dotted keys with plain values. A source shows only what was set on it."""
        # A source that listed all its options would stop inheriting them from `data` when read back.
        sources = {key: value for key, value in self.given().items() if key in ("data.train", "data.val")}
        return flatten(self.model_dump(mode="json")) | sources

    def updated(self, keys: dict[str, Any]) -> "Config":
        """A copy with these dotted keys changed. A new length replaces the old one."""
        return Config(**overlay(self.given(), keys))


def is_chat_fine_tuning(config: Config) -> bool:
    return bool(config.data.chat_loss and config.model.init_from)


def _check_format_version(keys: dict[str, Any]) -> None:
    try:
        version = parse_count(keys.get("format_version", FORMAT_VERSION))
    except ValueError:
        return  # the key's own type explains it
    if version > FORMAT_VERSION:
        raise UserError(f"The config has format version {version}. Upgrade kilnlm to read it.")


def _check_one_length(keys: dict[str, Any]) -> None:
    lengths = [key for key in LENGTH_KEYS if keys.get(key) is not None]
    # A stored config holds the steps beside the length that they were derived from.
    is_stored = "format_version" in keys
    allowed = 2 if is_stored and "train.steps" in lengths else 1
    if len(lengths) > allowed:
        raise UserError(f"{' and '.join(lengths)} each set the length of the run. Give only one of them.")


def overlay(base: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    """The dotted keys of `base`, overridden by `over`. A new `train.tokens` also drops `train.steps`, and so on."""
    replaced: set[str] = set()
    for group in _MUTUALLY_EXCLUSIVE_KEYS:
        if any(over.get(key) is not None and not _is_same(over[key], base.get(key)) for key in group):
            replaced.update(group)
    kept = {key: value for key, value in base.items() if key not in replaced}
    return kept | over


def _is_same(one: object, other: object) -> bool:
    """The values have not been checked yet, and an array's `==` gives an array."""
    return (one == other) is True


def section_classes() -> dict[str, type[Section]]:
    """The class of each section of `Config`, by the section's name."""
    return {
        name: field.annotation
        for name, field in Config.model_fields.items()
        if isinstance(field.annotation, type) and issubclass(field.annotation, Section)
    }


def known_keys(arch: str) -> list[str]:
    """Every dotted key of a config with this architecture."""
    sections = section_classes()
    keys = [name for name in Config.model_fields if name not in sections]
    for section, cls in sections.items():
        keys += [f"{section}.{name}" for name in cls.model_fields]
        if section == "model" and arch in SHAPES:
            keys += [f"model.{name}" for name in SHAPES[arch].model_fields]
    return keys


def kind_of(key: str) -> str:
    """`identity`, `content`, `hardware` or `free`. The kind of a whole section holds for each of its keys."""
    section, _, rest = key.partition(".")
    fields = [Config.model_fields.get(section)]
    section_class = section_classes().get(section)
    if section_class is not None:
        name = rest.partition(".")[0]
        fields.append(section_class.model_fields.get(name))
    for field in fields:
        if field is not None and isinstance(field.json_schema_extra, dict):
            return str(field.json_schema_extra["kind"])
    return "identity"
