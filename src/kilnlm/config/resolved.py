"""The config after `planning.resolve`: frozen, with a value for every key that kilnlm derives.

Each class narrows the derived keys of its section, and inherits the rest. What may still be None is not waiting for
a value: it is a feature that is off (`train.time_limit`), or an alternative that was not taken (`train.tokens`
beside `budget`).
"""

from dataclasses import dataclass
from typing import Any, Literal

from pydantic import ConfigDict, Field

from kilnlm.config.data import DataConfig
from kilnlm.config.model import ModelConfig
from kilnlm.config.schema import (
    FORMAT_VERSION,
    CheckpointConfig,
    Config,
    EvalConfig,
    GuardConfig,
    LogConfig,
    OptimConfig,
    TrainConfig,
)
from kilnlm.runtime.accelerators.gpu_specs import Rating

_FROZEN = ConfigDict(frozen=True)

# Rules turn these on for some runs only. They default to off below.
_OPTIONAL_FEATURES = (
    "train.context_warmup",
    "train.counted_tokens",
    "train.induction_init",
    "train.sampled_softmax",
    "optim.sparse_embedding",
    "optim.average",
    "optim.decay_power",
    "eval.by_distance",
)


class ResolvedData(DataConfig):
    model_config = _FROZEN
    layout: Literal["packed", "rows"]


class ResolvedModel(ModelConfig):
    model_config = _FROZEN


class ResolvedTrain(TrainConfig):
    model_config = _FROZEN
    seq_len: int
    batch_size: int
    context_warmup: float = 0.0
    counted_tokens: int = 0
    induction_init: bool = False
    sampled_softmax: int = 0
    micro_batch_size: int
    device: Literal["cpu", "cuda", "mps"]
    precision: Literal["fp32", "bf16", "fp16"]
    compile: bool
    cuda_graphs: bool
    custom_gemm: bool
    parallel: Literal["ddp", "fsdp", "hsdp"]
    threads: int

    def shard_count(self, world_size: int) -> int:
        """The number of ranks that share one copy of the model."""
        if self.parallel == "hsdp":
            assert self.shard_size is not None
            return self.shard_size
        return world_size if self.parallel == "fsdp" else 1


class _ResolvedOptim(OptimConfig):
    model_config = _FROZEN
    sparse_embedding: bool = False
    average: float = 0.0
    decay_power: float = 1.0
    final_lr_fraction: float

    def warmup_length(self, total_steps: float) -> float:
        """In steps. A fraction stays a fraction until now, as a budget or a stream has no fixed length."""
        if self.warmup_steps is not None:
            return self.warmup_steps
        assert self.warmup_fraction is not None
        return self.warmup_fraction * total_steps


class ResolvedCustom(_ResolvedOptim):
    name: Literal["custom"]


class _BuiltInOptim(_ResolvedOptim):
    lr: float
    betas: tuple[float, float]
    weight_decay: float


class ResolvedAdamW(_BuiltInOptim):
    name: Literal["adamw"]


class ResolvedMuon(_BuiltInOptim):
    name: Literal["muon"]
    adam_lr: float
    adam_weight_decay: float
    momentum: float
    ns_steps: int


ResolvedOptim = ResolvedAdamW | ResolvedMuon | ResolvedCustom


class ResolvedCheckpoint(CheckpointConfig):
    model_config = _FROZEN
    export: Literal["last", "best"]


class ResolvedEval(EvalConfig):
    model_config = _FROZEN
    every: int | str
    max_tokens: int
    by_distance: bool = False


class ResolvedLog(LogConfig):
    model_config = _FROZEN


class ResolvedGuard(GuardConfig):
    model_config = _FROZEN


class ResolvedConfig(Config):
    model_config = _FROZEN
    devices: int
    data: ResolvedData
    model: ResolvedModel
    train: ResolvedTrain
    optim: ResolvedOptim = Field(discriminator="name")
    checkpoint: ResolvedCheckpoint
    eval: ResolvedEval
    log: ResolvedLog
    guard: ResolvedGuard

    @classmethod
    def of(cls, config: Config, changes: dict[str, Any] | None = None) -> "ResolvedConfig":
        """Freeze a config whose derived keys are all set, such as a stored one, with these dotted keys changed."""
        keys = config.values() | (changes or {})
        keys = {
            key: value for key, value in keys.items() if value is not None or key not in _OPTIONAL_FEATURES
        }
        for key in ("train.cuda_graphs", "train.custom_gemm"):
            if keys[key] == "auto":  # as it is on another kind of device, and in a run from before the key
                keys[key] = False
        keys["format_version"] = FORMAT_VERSION
        return cls(**keys)

    def values(self) -> dict[str, Any]:
        """As it is stored. A feature that nothing turned on is null, and so open where the file is used as a recipe."""
        given = self.given()
        return super().values() | {key: None for key in _OPTIONAL_FEATURES if key not in given}


@dataclass(frozen=True)
class Choice:
    """A value that kilnlm derived."""

    value: Any
    reason: str


@dataclass(frozen=True)
class Resolution:
    """A resolved config, and how it came about."""

    config: ResolvedConfig
    given: dict[str, Any]
    """The keys that the user set."""
    choices: dict[str, Choice]
    """The keys that this command derived. A resume derives few or none."""
    hardware: dict[str, Any]
    """What the hardware keys were chosen for."""
    parameters: int
    expected_steps: int
    """An estimate under a budget or for a stream, where `train.steps` is None."""
    sequences_per_epoch: int | None
    """None for a stream."""
    validation_tokens: int
    """Scored at each evaluation."""
    rating: Rating | None = None
    """Of each GPU: what `mfu` is a fraction of."""
