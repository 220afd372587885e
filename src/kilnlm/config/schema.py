"""The config tree. A key left at None or `auto` is derived from the data, the hardware and the model's size."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, ValidationError

from kilnlm.config.data import DataConfig
from kilnlm.config.keys import explain, flatten, nest
from kilnlm.config.model import SHAPES, ModelConfig
from kilnlm.config.values import (
    CONTENT,
    FREE,
    HARDWARE,
    Count,
    Duration,
    Fraction,
    Interval,
    PathText,
    Positive,
    Real,
    Section,
    Share,
    Whole,
    comma_list,
)
from kilnlm.runtime.errors import UserError

FORMAT_VERSION = 1
LENGTH_KEYS = ("train.steps", "train.tokens", "train.epochs", "budget")

_PRECISIONS = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}
AutoCount = Annotated[Count | None, BeforeValidator(lambda value: None if value == "auto" else value)]
Precision = Annotated[
    Literal["auto", "fp32", "bf16", "fp16"], BeforeValidator(lambda name: _PRECISIONS.get(str(name), name))
]


class TrainConfig(Section):
    seq_len: Count | None = None
    """Tokens in a sequence."""
    batch_size: Count | None = None
    """Sequences in a step, over all ranks and micro batches."""
    steps: Count | None = None
    """The length of the run, in optimiser steps."""
    tokens: Count | None = None
    """The length of the run, in tokens; rounded up to whole steps."""
    epochs: Positive | None = None
    """The length of the run, in passes over the data. One pass, where no length is given."""
    context_warmup: Fraction | None = None
    """The first share of the run, in which each row is cut into pieces that double in length up to `seq_len`."""
    counted_tokens: Whole | None = None
    """For `llama` and `qwen3`: training tokens whose neighbours place the first embedding. 0 draws it."""
    micro_batch_size: AutoCount = Field(default=None, json_schema_extra=HARDWARE)
    """Sequences that a rank computes at once. Found by a trial step; it never changes what a step sees."""
    device: Literal["auto", "cpu", "cuda", "mps"] = Field(default="auto", json_schema_extra=HARDWARE)
    """`auto` takes CUDA, else MPS, else the CPU."""
    precision: Precision = Field(default="auto", json_schema_extra=HARDWARE)
    """Of compute; weights stay float32. `auto` takes bf16 where it is fast, and fp16 on older GPUs."""
    compile: bool | Literal["auto"] = Field(default="auto", json_schema_extra=HARDWARE)
    """Compile each block. `auto` does so on a GPU when the run is long enough to repay it."""
    recompute: bool = Field(default=False, json_schema_extra=HARDWARE)
    """Compute each block's activations again in the backward pass, to save memory."""
    parallel: Literal["auto", "ddp", "fsdp", "hsdp"] = Field(default="auto", json_schema_extra=HARDWARE)
    """How ranks share the model. `auto` shards only what does not fit."""
    shard_size: AutoCount = Field(default=None, json_schema_extra=HARDWARE)
    """Ranks that share one copy of the model under `hsdp`. By default those of a node."""
    threads: AutoCount = Field(default=None, json_schema_extra=HARDWARE)
    """CPU threads of each rank. By default the cores are shared out."""
    timeout: Duration = Field(default="10m", json_schema_extra=FREE)
    """How long ranks wait for one that is dead or stuck before the job ends."""
    time_limit: Duration | None = Field(default=None, json_schema_extra=FREE)
    """Save and stop before this much time has passed since the command began. Slurm's limit is honoured too."""
    stop_at_step: Count | None = Field(default=None, json_schema_extra=FREE)
    """Save and stop after this step, leaving the schedule as it is."""


class OptimConfig(Section):
    name: Literal["muon", "adamw"] = "muon"
    """`muon` trains the hidden matrices with Muon and the rest with AdamW."""
    lr: Positive | None = None
    """The peak learning rate: under `muon`, that of the hidden matrices."""
    adam_lr: Positive | None = None
    """Under `muon`, the peak learning rate of the embedding, the head and the gains."""
    momentum: Fraction | None = None
    """Muon's momentum."""
    ns_steps: Count | None = None
    """Newton-Schulz iterations that orthogonalise Muon's update."""
    betas: Annotated[tuple[Fraction, Fraction], BeforeValidator(comma_list)] | None = None
    """AdamW's two decay rates, such as `0.9,0.95`."""
    eps: Positive = 1e-8
    """Added to AdamW's denominator."""
    weight_decay: Real | None = None
    """Decoupled weight decay: under `muon`, that of the hidden matrices. Gains and biases never get any."""
    adam_weight_decay: Real | None = None
    """Under `muon`, the weight decay of the embedding and the head."""
    average: Share | None = None
    """The finished weights are a moving average over about this last share of the run. 0 takes the last step's."""
    clip: Real = 1.0
    """The largest norm of the whole gradient. 0 does not clip."""
    schedule: Literal["wsd", "cosine", "linear", "constant", "onecycle"] = "wsd"
    """What follows the warm-up. `wsd` holds the peak and then decays."""
    warmup_steps: Whole | None = None
    """Steps over which the learning rate rises to its peak."""
    warmup_fraction: Fraction | None = None
    """The warm-up as a share of the run, where `warmup_steps` is not given."""
    decay_fraction: Share = 0.8
    """The last share of the run, over which `wsd` decays."""
    decay_power: Positive | None = None
    """The shape of that decay: 1 is linear, and 0.5 stays high for longer, which suits `average`."""
    final_lr_fraction: Share | None = None
    """Where the decay ends, as a share of the peak: 0, or 1/250,000 for `onecycle`."""


class CheckpointConfig(Section):
    every: Interval = "5m"
    """Steps, or a duration, between checkpoints."""
    keep: Count | Literal["all"] = 3
    """How many of the newest checkpoints stay."""
    keep_best: bool = True
    """Also save and keep the checkpoint with the lowest validation loss."""
    export: Literal["last", "best"] | None = None
    """The checkpoint that becomes `model/`. By default the last."""


class EvalConfig(Section):
    every: Interval | None = None
    """Steps, or a duration, between evaluations. By default they take a few percent of the run."""
    max_tokens: Count | None = None
    """Validation tokens of each source that an evaluation scores, spread evenly over it."""
    by_distance: bool | None = None
    """Also score accuracy by the distance of a copy. By default for `copy-paste` data alone."""


class LogConfig(Section):
    every: Interval = 10
    """Steps, or a duration, between rows of `metrics.jsonl`."""
    trackers: Annotated[list[Literal["wandb", "tensorboard"]], BeforeValidator(comma_list)] = Field(
        default=[]
    )
    """`wandb`, `tensorboard` or both: where each row is sent too."""
    prompts: Annotated[list[str], BeforeValidator(lambda one: [one] if isinstance(one, str) else one)] = (
        Field(default=[])
    )
    """Continued greedily at each evaluation, into `samples.jsonl`. By default, the start of the held-out text."""
    sample_tokens: Count = 48
    """The length of each such continuation."""


class GuardConfig(Section):
    spike: Real = 1.0
    """A loss this many nats above its running mean, and far outside its usual spread, is a spike. 0 looks for none."""
    patience: Count = 10
    """Spiking or non-finite steps in a row that cause a rollback."""
    rollbacks: Whole = 3
    """Rollbacks that may be tried without getting past the trouble before the run stops."""


class Config(Section):
    """All that defines a run. Takes sections as dicts, or dotted keys: `Config(**{"train.steps": 100})`."""

    format_version: Count = Field(default=FORMAT_VERSION, json_schema_extra=FREE)
    """The version of a stored config."""
    out: PathText | None = Field(default=None, json_schema_extra=FREE)
    """The run's folder. By default `runs/` and the name of the first source."""
    seed: Whole = 0
    """Decides the first weights, the order of the data and dropout."""
    devices: AutoCount = Field(default=None, json_schema_extra=HARDWARE)
    """Local processes to start. By default one for each GPU, or one on a CPU."""
    budget: Duration | None = None
    """The length of the run as wall-clock time, from the command's start to its exit: `90s`, `10m`, `8h`."""
    tokenizer: PathText | None = Field(default=None, json_schema_extra=CONTENT)
    """`bpe:N` (trained on the data), `bytes`, `byt5`, `bits`, a Hub name, a folder or a `tokenizer.json`.
    By default `bpe:N`, with N to suit the amount of text."""
    branch_from: PathText | None = None
    """A run or a checkpoint to go on from with its full state; `--from` for short."""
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
        if (
            str(keys.get("format_version", 1)).isdigit()
            and int(keys.get("format_version", 1)) > FORMAT_VERSION
        ):
            raise UserError(
                f"The config has format version {keys['format_version']}. Upgrade kilnlm to read it."
            )
        try:
            super().__init__(**nest(keys))
        except ValidationError as error:
            raise explain(error, known_keys(str(keys.get("model.arch", "llama")))) from None
        lengths = [key for key in LENGTH_KEYS if keys.get(key) is not None]
        # A stored config holds the steps beside the length that they were derived from.
        if len(lengths) > 1 and not (
            "format_version" in keys and lengths[0] == "train.steps" and len(lengths) == 2
        ):
            raise UserError(f"{' and '.join(lengths)} each set the length of the run. Give only one of them.")

    def given(self) -> dict[str, Any]:
        """The keys that were set, as dotted keys with plain values."""
        return flatten(self.model_dump(mode="json", exclude_unset=True))

    def values(self) -> dict[str, Any]:
        """Every key, as dotted keys with plain values. A source shows only what was set on it."""
        sources = {key: value for key, value in self.given().items() if key in ("data.train", "data.val")}
        return flatten(self.model_dump(mode="json")) | sources

    def updated(self, keys: dict[str, Any]) -> "Config":
        """A copy with these dotted keys changed. A new length replaces the old one."""
        return Config(**overlay(self.given(), keys))


def overlay(base: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    """`over` laid on `base`. A key also displaces those that say the same thing in another way."""
    displaced: set[str] = set()
    for rivals in (LENGTH_KEYS, ("optim.warmup_steps", "optim.warmup_fraction")):
        if any(over.get(key) is not None and over[key] != base.get(key) for key in rivals):
            displaced.update(rivals)
    return {key: value for key, value in base.items() if key not in displaced} | over


def sections(arch: str) -> dict[str, list[type[Section]]]:
    """The classes that define each section's keys; the top level is the section named ""."""
    found: dict[str, list[type[Section]]] = {"": [Config]}
    for name, field in Config.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
            found[name] = [field.annotation]
    found["model"] += [SHAPES[arch]] if arch in SHAPES else []
    return found


def known_keys(arch: str) -> list[str]:
    by_section = sections(arch)
    return [
        f"{section}.{name}".lstrip(".")
        for section, classes in by_section.items()
        for name in (name for cls in classes for name in cls.model_fields)
        if section or name not in by_section
    ]


def kind_of(key: str) -> str:
    """`identity`, `content`, `hardware` or `free`."""
    cls: Any = Config
    for part in key.split(".")[:2]:
        if (field := getattr(cls, "model_fields", {}).get(part)) is None:
            break
        if field.json_schema_extra:
            return field.json_schema_extra["kind"]
        cls = field.annotation
    return "identity"
