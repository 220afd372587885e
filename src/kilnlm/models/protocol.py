"""What the loop, evaluation and generation ask of a model, whatever its architecture."""

from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from kilnlm.data.sampling.batch import IGNORE_INDEX, Batch
from kilnlm.runtime.accelerators.transfers import to_device

Role = Literal["matrix", "embedding", "head", "other"]
"""`matrix`: a hidden matrix or a stack of them, for Muon. `other`: norm weights and biases, with no weight decay."""

SPECIAL_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
"""The keys of a `config.json` that name a token."""

CROSS_ENTROPY_SUM = "cross_entropy_sum"
"""The entry of `Output.metrics` by which a model with auxiliary losses gives the cross-entropy alone."""
EXPERT_LOAD = "expert_load"
"""The entry that holds each expert's share of its layer's tokens, as [layers, experts]."""

# The usual count for a forward and a backward pass (PaLM: Chowdhery et al., arXiv 2204.02311, appendix B).
FLOPS_PER_PARAMETER = 6.0
ATTENTION_FLOPS = 12.0
"""For each component of a query, and each key that it is scored against."""

_DEFAULT_WIDTH = 128  # of a model with no `nn.Embedding`
_USUAL_HEAD_DIM = 64
_ACTIVATIONS_PER_WIDTH = 34.0  # a rough figure for a transformer layer (Korthikanti et al., arXiv 2205.05198)


class Documents(NamedTuple):
    """Where documents begin within the packed sequences of a batch."""

    first: Tensor
    """[batch, seq_len], int32: the index at which each token's document begins."""
    offsets: Tensor
    """[documents + 1], int32: the same boundaries in the flattened batch (FlashAttention's `cu_seqlens`)."""

    @property
    def positions(self) -> Tensor:
        """[batch, seq_len]: position ids that start again at 0 in each document."""
        return torch.arange(self.first.shape[1], device=self.first.device) - self.first


class SampledIds(NamedTuple):
    """`Candidates` on the device."""

    ids: Tensor
    corrections: Tensor

    def index_of(self, targets: Tensor) -> Tensor:
        """Each target's place among its sequence's ids. One that is not counted stays negative."""
        return torch.searchsorted(self.ids, targets.contiguous()).where(targets >= 0, IGNORE_INDEX)


class AttentionPattern(NamedTuple):
    """What decides the memory of a block's attention, on average over the blocks."""

    heads: int
    keys: float
    """That each query is scored against, masked or not."""
    has_dropout: bool = False


class Output(NamedTuple):
    logits: Tensor | None = None
    """[batch, seq_len, vocab_size], when no targets were given."""
    loss: Tensor | None = None
    """What is trained on, when targets were given: the sum over the counted targets, and any auxiliary terms."""
    metrics: Mapping[str, Tensor] = MappingProxyType({})
    """Scalars or small tables to log: means over the sequences that are not empty.

    Where `loss` has auxiliary terms, such as an MoE's load-balancing loss or a z-loss, `cross_entropy_sum` is the
    loss without them. That is then logged as `loss`, and the rest as `aux_loss`.
    """


class LanguageModel(nn.Module):
    """A causal language model. Sharding, compilation and activation checkpointing are applied from outside."""

    vocab_size: int
    max_length: int | None = None
    """The longest input that the architecture can take, if it has such a limit."""
    reach: int | None = None
    """The receptive field: how far back attention alone can carry anything, if that is limited."""
    recomputes: bool = False
    """It recomputes its own activations, so activation checkpointing (`train.recompute`) has nothing to add."""
    mixed_precision_bytes: float = 2.5
    """The mean size of a stored activation under autocast, where norms and the residual stream may stay float32."""

    given_as: Literal["class", "factory", "instance"] = "class"
    """A factory or an instance brings its own weights, so `initialise` is not called."""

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

        Sequences are right-padded from `lengths` on. With a `cache`, the ids continue those it has seen.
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
        """The hidden size, which the default learning rates, sequence length and precision follow."""
        for module in self.modules():
            if isinstance(module, nn.Embedding):
                return module.embedding_dim
        return _DEFAULT_WIDTH

    def blocks(self) -> list[nn.Module]:
        """The repeated units, each of which is sharded, compiled and checkpointed as a whole."""
        module_lists = [module for module in self.modules() if isinstance(module, nn.ModuleList)]
        if not module_lists:
            return []
        largest = max(module_lists, key=count_parameters)
        return list(largest)

    def compiled_methods(self) -> list[tuple[nn.Module, str]]:
        """What `train.compile` compiles."""
        return [(block, "forward") for block in self.blocks()]

    def may_idle(self, parameter: str) -> bool:
        """Whether a batch may leave this parameter without a gradient, as with an expert of an MoE."""
        return False

    def roles(self) -> dict[str, Role]:
        """The role of each parameter. A tied head is listed once, as the embedding."""
        in_blocks = {id(parameter) for block in self.blocks() for parameter in block.parameters()}
        embeddings = {id(module.weight) for module in self.modules() if isinstance(module, nn.Embedding)}

        def role(parameter: Tensor) -> Role:
            if id(parameter) in embeddings:
                return "embedding"
            if parameter.ndim < 2:
                return "other"
            if id(parameter) in in_blocks and parameter.ndim == 2:
                return "matrix"
            return "head"

        return {name: role(parameter) for name, parameter in self.named_parameters()}

    def initialise(self, name: str, module: nn.Module) -> None:
        """Fill the parameters that `module` holds itself.

        A model that has this is built on the meta device and filled a block at a time. Any other is built whole.
        """
        raise NotImplementedError

    def new_cache(self) -> Any:
        """A KV cache, or its like, for generation. With None, each new token runs the whole text again."""
        return None

    def flops_per_token(self, length: int) -> float:
        """Of a forward and a backward pass."""
        return FLOPS_PER_PARAMETER * count_parameters(self)

    def activations_per_token(self, length: int, lean: bool) -> tuple[float, float]:
        """About how many activations per token are stored for the backward pass: in each block, and in the head.

        `lean` is true under the CPU kernels or compilation, which store fewer.
        """
        return _ACTIVATIONS_PER_WIDTH * self.width, 3.0 * self.vocab_size

    def attention_pattern(self, length: int) -> AttentionPattern:
        """For the memory of the attention matrix, which `activations_per_token` leaves out."""
        return AttentionPattern(max(1, self.width // _USUAL_HEAD_DIM), length)


def count_parameters(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def model_arguments(batch: Batch, device: torch.device) -> dict[str, Any]:
    """A batch as the arguments of `forward`. Nothing here waits for the device."""
    documents = None
    if batch.documents is not None:
        is_start = np.diff(batch.documents, axis=1, prepend=-1) != 0
        start_indices = np.where(is_start, np.arange(is_start.shape[1]), 0)
        first = np.maximum.accumulate(start_indices, axis=1)
        offsets = np.append(np.flatnonzero(is_start), is_start.size)
        documents = Documents(
            to_device(first.astype(np.int32), device), to_device(offsets.astype(np.int32), device)
        )
    arguments: dict[str, Any] = {
        "input_ids": to_device(batch.inputs, device),
        "targets": to_device(batch.targets, device),
        "lengths": to_device(batch.lengths, device),
        "documents": documents,
    }
    if batch.candidates:  # only for the built-in decoders
        ids, corrections = (to_device(np.ascontiguousarray(array), device) for array in batch.candidates)
        arguments["sampled"] = SampledIds(ids, corrections)
    return arguments
