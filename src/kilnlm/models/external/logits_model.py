"""Any torch module from ids to logits, behind kilnlm's protocol and under its own parameter names."""

from typing import Any, Self

from torch import Tensor, nn

from kilnlm.models.cross_entropy import summed_cross_entropy
from kilnlm.models.protocol import LanguageModel, Output, Role, count_parameters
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
        self.inner.train(mode)  # which may keep some of its parts in eval mode
        self.training = mode
        return self


class LogitsModel(Wrapper):
    """The module's own attributes are read and set through this one, as by a callback."""

    def __init__(self, inner: nn.Module) -> None:
        super().__init__(inner)
        self.max_length = getattr(inner, "max_length", None)

    def __getattr__(self, name: str) -> Any:
        if "inner" not in vars(self) or name.startswith("_"):
            return super().__getattr__(name)
        return getattr(self.inner, name)

    def __setattr__(self, name: str, value: Any) -> None:
        is_ours = name in vars(self) or name in LanguageModel.__annotations__
        if not is_ours and "inner" in vars(self) and name in vars(self.inner):
            setattr(self.inner, name, value)
        else:
            super().__setattr__(name, value)

    def blocks(self) -> list[nn.Module]:
        """Also those of an `nn.Sequential` that repeats one class."""
        stacks = [
            module
            for module in self.inner.modules()
            if isinstance(module, nn.ModuleList)
            or (isinstance(module, nn.Sequential) and len(set(map(type, module))) == 1)
        ]
        return list(max(stacks, key=count_parameters)) if stacks else []

    def roles(self) -> dict[str, Role]:
        """A hidden matrix need not lie in a block, as that of an RNN does not."""
        roles = super().roles()
        for name, parameter in self.named_parameters():
            is_hidden_weight = "weight" in name.rpartition(".")[2] and self.vocab_size not in parameter.shape
            if roles[name] == "head" and parameter.ndim == 2 and is_hidden_weight:
                roles[name] = "matrix"
        return roles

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
