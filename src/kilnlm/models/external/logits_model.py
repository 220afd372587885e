"""Any torch module from ids to logits, behind kilnlm's protocol and under its own parameter names."""

from typing import Any, Self

from torch import Tensor, nn

from kilnlm.models.cross_entropy import summed_cross_entropy
from kilnlm.models.protocol import LanguageModel, Output
from kilnlm.runtime.errors import UserError


class Wrapper(LanguageModel):
    inner: Any

    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        # Its submodules become this module's, and `inner` is not registered, so that no name gains a prefix.
        for registry in ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set"):
            vars(self)[registry] = vars(inner)[registry]
        vars(self)["inner"] = inner

    def train(self, mode: bool = True) -> Self:
        self.inner.training = mode
        return super().train(mode)


class LogitsModel(Wrapper):
    def __init__(self, inner: nn.Module) -> None:
        super().__init__(inner)
        self.max_length = getattr(inner, "max_length", None)

    def forward(self, input_ids: Tensor, *, targets: Tensor | None = None, **unused: Any) -> Output:
        logits = logits_of(self.inner, input_ids)
        return (
            Output(logits=logits) if targets is None else Output(loss=summed_cross_entropy(logits, targets))
        )


def logits_of(module: nn.Module, input_ids: Tensor) -> Tensor:
    """A module may return them alone, as `.logits`, or first in a tuple."""
    output = module(input_ids)
    logits = getattr(output, "logits", output[0] if isinstance(output, tuple) else output)
    if not isinstance(logits, Tensor) or logits.shape[:-1] != input_ids.shape:
        found = tuple(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
        raise UserError(
            f"For ids of the shape {tuple(input_ids.shape)}, {type(module).__name__} gives {found}. Its forward "
            "should return the logits of every position, as [batch, seq_len, vocab_size]."
        )
    return logits
