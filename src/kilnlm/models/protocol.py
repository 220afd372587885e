"""What the loop, evaluation and generation ask of a model, whatever its architecture."""

from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from kilnlm.data.sampling.batch import Batch

Role = Literal["matrix", "embedding", "head", "other"]
"""`matrix`: a hidden matrix, for Muon. `other`: gains, biases and the like, which are never decayed."""

SPECIAL_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
"""The keys of a `config.json` that name a token."""


class Documents(NamedTuple):
    """Where documents begin within the rows of a batch."""

    first: Tensor
    """[rows, length], int32: the index at which each token's document begins."""
    offsets: Tensor
    """[documents + 1], int32: the same boundaries in the flattened batch."""

    @property
    def positions(self) -> Tensor:
        return torch.arange(self.first.shape[1], device=self.first.device) - self.first


class Output(NamedTuple):
    logits: Tensor | None = None
    """[rows, length, vocabulary], when no targets were given."""
    loss: Tensor | None = None
    """The sum over the counted targets, when targets were given."""
    metrics: Mapping[str, Tensor] = MappingProxyType({})
    """Scalars to log: means over the rows that are not empty."""


class LanguageModel(nn.Module):
    """A causal language model. Sharding, compilation and recomputation are applied to it from outside."""

    vocab_size: int
    max_length: int | None = None
    """The longest input that the architecture can take, if it has such a limit."""
    reach: int | None = None
    """How far back attention alone can carry anything, if that is limited."""
    recomputes: bool = False
    """It computes its activations again by itself, so `train.recompute` has nothing to add."""

    _built_from: dict[str, Any]
    _code_files: list[Path] = []  # noqa: RUF012  # replaced, never changed

    def forward(
        self,
        input_ids: Tensor,
        *,
        targets: Tensor | None = None,
        lengths: Tensor | None = None,
        documents: Documents | None = None,
        cache: Any = None,
    ) -> Output:
        """Logits, or with `targets` (shifted already; -100 is not counted) the summed loss.

        Rows are padded on the right of `lengths`. With a `cache`, the ids continue those it has seen.
        """
        raise NotImplementedError

    def saved_config(self) -> dict[str, Any]:
        """The `config.json` that builds this model again. A user's own model need not give one."""
        return self._built_from

    def code_files(self) -> list[Path]:
        """The Python files that must stand beside `config.json`."""
        return self._code_files

    @property
    def width(self) -> int:
        """What the default learning rates, context and precision follow."""
        tables = (module for module in self.modules() if isinstance(module, nn.Embedding))
        return next((table.embedding_dim for table in tables), 128)

    def blocks(self) -> list[nn.Module]:
        """The repeated units, each of which is sharded, compiled and recomputed as a whole."""
        lists = (module for module in self.modules() if isinstance(module, nn.ModuleList))
        return list(max(lists, key=lambda found: sum(p.numel() for p in found.parameters()), default=[]))

    def compiled_methods(self) -> list[tuple[nn.Module, str]]:
        """What `train.compile` compiles."""
        return [(block, "forward") for block in self.blocks()]

    def may_idle(self, parameter: str) -> bool:
        """Whether a batch may leave this parameter without a gradient, as with an expert."""
        return False

    def roles(self) -> dict[str, Role]:
        """The role of each parameter. A tied head is listed once, as the embedding."""
        hidden = {id(parameter) for block in self.blocks() for parameter in block.parameters()}
        tables = {id(module.weight) for module in self.modules() if isinstance(module, nn.Embedding)}

        def role(parameter: Tensor) -> Role:
            if id(parameter) in tables:
                return "embedding"
            if parameter.ndim < 2:
                return "other"
            if id(parameter) in hidden:
                return "matrix" if parameter.ndim == 2 else "head"
            return "head"

        return {name: role(parameter) for name, parameter in self.named_parameters()}

    def initialise(self, name: str, module: nn.Module) -> None:
        """Fill the parameters that `module` holds itself.

        A model that has this is built without storage and filled a block at a time. Any other is built whole.
        """
        raise NotImplementedError

    def new_cache(self) -> Any:
        """A cache for generation. With None, each new token runs the whole text again."""
        return None

    def flops_per_token(self, length: int) -> float:
        """Of a forward and a backward pass."""
        return 6.0 * sum(parameter.numel() for parameter in self.parameters())

    def activations_per_token(self, length: int, lean: bool) -> tuple[float, float]:
        """About how many numbers a token leaves for the backward pass: in each block, and in the head.

        `lean` is true under the CPU kernels or compilation, which keep less.
        """
        return 34.0 * self.width, 3.0 * self.vocab_size


def model_arguments(batch: Batch, device: torch.device) -> dict[str, Any]:
    """A batch as the arguments of `forward`. Nothing here waits for the device."""

    def move(array: NDArray[Any]) -> Tensor:
        tensor = torch.from_numpy(np.ascontiguousarray(array))
        if device.type == "cuda":
            return tensor.pin_memory().to(device, non_blocking=True)
        return tensor.to(device)

    documents = None
    if batch.documents is not None:
        begins = np.diff(batch.documents, axis=1, prepend=-1) != 0
        first = np.maximum.accumulate(begins * np.arange(begins.shape[1]), axis=1)
        offsets = np.append(np.flatnonzero(begins), begins.size)
        documents = Documents(move(first.astype(np.int32)), move(offsets.astype(np.int32)))
    return {
        "input_ids": move(batch.inputs),
        "targets": move(batch.targets),
        "lengths": move(batch.lengths),
        "documents": documents,
    }
