"""All that a run must remember, beside its tensors."""

from dataclasses import dataclass, field, fields
from typing import Any


@dataclass
class State:
    step: int = 0
    position: int = 0
    """Sequences consumed, or passed over by a rollback."""
    progress: float = 0.0
    updates: int = 0
    """Steps that were not skipped."""
    tokens: int = 0
    seconds: float = 0.0
    """Spent in training steps, waiting for data included."""
    waited: float = 0.0
    """The part of `seconds` spent waiting for data."""
    loss_scale: float = 1.0
    steady_steps: int | None = None
    """Since the loss scale last changed; None where the loss is not scaled."""
    best_step: int | None = None
    best_loss: float | None = None
    extra_steps: list[int] = field(default_factory=list)
    """Checkpoints that were saved only for being the best so far, or the last before the decay."""
    stable_step: int | None = None
    """The checkpoint before the decay, kept so that the run can be extended."""
    averaging: bool = False
    """The average of the weights has begun."""
    lr_scale: float = 1.0
    """On a branch, what makes the learning rate go on from where it was."""
    planned_steps: int | None = None
    spent: float = 0.0
    """Under a budget: the latest plan, and the seconds used by this command and those before it."""
    rollbacks: int = 0
    """How many of the rollbacks in `events.jsonl` this state comes after."""
    guard: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def restored(cls, saved: dict[str, Any]) -> "State":
        return cls(**{key.name: saved[key.name] for key in fields(cls) if key.name in saved})


@dataclass(frozen=True)
class Stride:
    """The step about to be taken."""

    rows: range
    progress: float
    """Once it is done."""


@dataclass(frozen=True)
class Outcome:
    """What a step measured. It is the same on every rank."""

    loss: float
    grad_norm: float
    lr: float
    tokens: int
    targets: int
    metrics: dict[str, float]
    skipped: str | None
    """Why the weights were left as they were."""
    overflow: bool
    """It was skipped only because fp16's loss scale was too high, which is routine."""
    clock: float
    """Seconds since the command began, on rank 0."""
    stop: bool
