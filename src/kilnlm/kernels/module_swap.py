"""Swaps the fast paths into a plain model.

A module keeps its identity, parameters and hooks. Only its class changes, to a subclass with a faster `forward`,
as `torch.nn.utils.parametrize` and FSDP2 do it. So the state dict is unchanged, and the model can still be copied.
"""

import functools
from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from kilnlm.kernels.fast_layers import FastAttention, FastBitAttention, FastEmbedding, FastLinear, FastRMSNorm
from kilnlm.kernels.fused_decoder_layer import FusedDecoderLayer
from kilnlm.kernels.fused_loss import FusedHeadLoss
from kilnlm.kernels.varlen_attention import VarlenAttention
from kilnlm.models.attention import CausalAttention
from kilnlm.models.bit.bit_model import BitAttention
from kilnlm.models.built_in import BuiltInModel, HeadLoss
from kilnlm.models.layers import Attention, RMSNorm
from kilnlm.models.llama import DecoderLayer
from kilnlm.models.protocol import LanguageModel

_FAST_CLASSES: dict[type[nn.Module], type[nn.Module]] = {
    nn.Linear: FastLinear,
    nn.Embedding: FastEmbedding,
    RMSNorm: FastRMSNorm,
    Attention: FastAttention,
    BitAttention: FastBitAttention,
    CausalAttention: VarlenAttention,
    DecoderLayer: FusedDecoderLayer,
    HeadLoss: FusedHeadLoss,
}


def apply_kernels(model: LanguageModel) -> None:
    """Give a built-in model its fast paths, in place. Any other model is left as it is.

    Call it before anything wraps a block's `forward`, as activation checkpointing and compilation do.
    Each fast module decides at every call whether its kernel supports the inputs.
    """
    if not isinstance(model, BuiltInModel):
        return
    for module in model.modules():
        cls: type = type(module)
        if cls in _FAST_CLASSES:
            module.__class__ = _FAST_CLASSES[cls]
        elif isinstance(module, DecoderLayer) and not isinstance(module, FusedDecoderLayer):
            module.__class__ = _fuse_subclass(cls)


def use_sparse_gradients(model: nn.Module) -> None:
    """For the embedding and a sampled softmax's head. A dense gradient takes several passes over all the rows."""
    for module in model.modules():
        if isinstance(module, FastEmbedding):
            module.sparse = module.num_embeddings == model.vocab_size
        elif isinstance(module, FusedHeadLoss):
            module.has_sparse_gradient = True


@contextmanager
def plain_path(model: nn.Module) -> Iterator[None]:
    """Run the model's own code for a while. A fused layer does so by itself once its submodules are plain."""
    plain_classes = {fast: plain for plain, fast in _FAST_CLASSES.items() if plain is not DecoderLayer}
    swapped = [(module, type(module)) for module in model.modules() if type(module) in plain_classes]
    for module, fast in swapped:
        module.__class__ = plain_classes[fast]
    try:
        yield
    finally:
        for module, fast in swapped:
            module.__class__ = fast


@functools.cache  # all layers get one class, so that one compilation serves them all
def _fuse_subclass(subclass: type) -> type:
    """For a layer that FSDP2 has given a class of its own. The fused `forward` goes between that and the plain one."""
    return type(subclass.__name__, (subclass, FusedDecoderLayer), {})
