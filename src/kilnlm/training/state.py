"""All that a run must remember beside its tensors, and what one step measured."""

from dataclasses import dataclass, field, fields
from typing import Any


@dataclass
class State:
    """Saved as a checkpoint's `state.json`, so the names of the fields are part of the stored format."""

    step: int = 0
    position: int = 0
    """Sequences consumed, or skipped by a rollback. This is the whole of the data loader's state."""
    progress: float = 0.0
    """From 0 to 1. The schedules follow it."""
    updates: int = 0
    """Optimizer steps that were not skipped."""
    tokens: int = 0
    seconds: float = 0.0
    """Spent in training steps, waiting for data included."""
    waited: float = 0.0
    """The part of `seconds` spent waiting for data."""

    loss_scale: float = 1.0
    """Of fp16's dynamic loss scaling."""
    steady_steps: int | None = None
    """Since the loss scale last changed. None where the loss is not scaled."""
    averaging: bool = False
    """The EMA of the weights has begun."""
    lr_scale: float = 1.0
    """On a branch, what makes the learning rate go on from where it was."""
    lr_factor: float = 1.0
    """The last step's learning rate over the peak, for a branch of a run whose schedule was a Python function."""
    ended_early_at: float | None = None
    """The progress at which a callback ended the run."""

    best_step: int | None = None
    best_loss: float | None = None
    stable_step: int | None = None
    """The last checkpoint before the learning rate decays, kept so that the run can be extended."""
    extra_steps: list[int] = field(default_factory=list)
    """Checkpoints saved only as the best or the stable one. They do not count against `checkpoint.keep`."""

    planned_steps: int | None = None
    """Under a budget, the latest plan."""
    spent: float = 0.0
    """Under a budget, the seconds used by this command and those before it."""

    rollbacks: int = 0
    """How many of the rollbacks in `events.jsonl` this state comes after."""
    guard: dict[str, Any] = field(default_factory=dict)
    """A `LossHistory`."""
    callbacks: dict[str, Any] = field(default_factory=dict)
    """What each one's `state_dict` gave."""

    @classmethod
    def restored(cls, saved: dict[str, Any]) -> "State":
        return cls(**{key.name: saved[key.name] for key in fields(cls) if key.name in saved})


@dataclass(frozen=True)
class StepResult:
    """The same on every rank."""

    loss: float
    """The mean cross-entropy. Auxiliary terms are under `metrics`."""
    grad_norm: float
    """Before clipping."""
    tokens: int
    targets: int
    metrics: dict[str, Any]
    """Numbers, or nested lists of them."""
    skip_reason: str | None
    """Why the weights are to be left as they are."""
    overflow: bool
    """The step is skipped only because fp16's loss scale was too high, which is routine."""
    clock: float
    """Seconds since the command began, on rank 0."""
    stop_requested: bool
    """By any rank."""
