"""The public side of callbacks: the class to derive from, and what each of its methods is given."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, SupportsFloat

if TYPE_CHECKING:  # defining a callback does not wait for torch
    from kilnlm.config.schema import Config
    from kilnlm.models.protocol import LanguageModel
    from kilnlm.tokenizers import Tokenizer


@dataclass
class RunContext:
    """The run at one step. Every rank's callbacks get one."""

    out: Path
    config: "Config"
    model: "LanguageModel"
    """The model that is being trained: in eval mode and under `torch.no_grad` for the length of the call."""
    tokenizer: "Tokenizer | None"
    rank: int
    step: int
    progress: float
    """From 0 to 1."""
    metrics: dict[str, Any]
    """This step's `tokens`, `loss`, `lr` and `grad_norm`; after an evaluation also `val_loss` and `val_bpb`."""
    checkpoint: Path | None = None
    """This step's, once it is whole on the disk: in `on_checkpoint` and `on_end`."""
    _logged: dict[str, Any] = field(default_factory=dict, repr=False)
    _wants_stop: bool = field(default=False, repr=False)

    def log(self, metrics: dict[str, SupportsFloat] | None = None, /, **named: SupportsFloat) -> None:
        """Add numbers to this step's row of `metrics.jsonl`, and so to the trackers. Rank 0's are kept."""
        self._logged |= (metrics or {}) | named

    def stop(self) -> None:
        """Early stopping: evaluate, save and export this step, as if it were the last. Any one rank may ask."""
        self._wants_stop = True


class Callback:
    """Override the methods that you need."""

    def on_step(self, run: RunContext) -> None:
        """After each optimizer step."""

    def on_evaluation(self, run: RunContext) -> None:
        """After the validation data has been scored."""

    def on_checkpoint(self, run: RunContext) -> None:
        """After a checkpoint has been written, for which training waits. A stop takes effect a step later."""

    def on_end(self, run: RunContext) -> None:
        """After the last checkpoint of a run that has finished, before the export."""

    def state_dict(self) -> dict[str, Any]:
        """What to remember across a resume or a rollback, as JSON values. Rank 0's goes into each checkpoint."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` gave."""
