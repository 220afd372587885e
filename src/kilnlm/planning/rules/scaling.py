"""The family of default models, and which of them suits a number of tokens. docs/performance.md has the rules."""

import math
from typing import NamedTuple

from kilnlm.config.model import SHAPES
from kilnlm.config.shapes import DecoderShape
from kilnlm.planning.draft import Draft
from kilnlm.runtime.arithmetic import round_up


class PowerLaw(NamedTuple):
    """A factor that is 1 at `reference`."""

    reference: float
    exponent: float

    def __call__(self, value: float) -> float:
        return (value / self.reference) ** self.exponent


# Multiples of 32, so that heads divide them, and each about a quarter wider than the one before.
WIDTHS = (
    64,
    96,
    128,
    160,
    192,
    256,
    320,
    384,
    512,
    640,
    768,
    *range(1024, 2048, 256),
    *range(2048, 8193, 512),
)

# Tokens per non-embedding parameter. 20 is compute-optimal at scale (Hoffmann et al., 2022, arXiv 2203.15556).
# Short runs do best with fewer: 5 at a million tokens, rising as the fifth root of the tokens.
_MAX_TOKENS_PER_PARAMETER = 20
_MIN_TOKENS_PER_PARAMETER = 4
_TOKENS_PER_PARAMETER_AT_1M = 5
_RATIO_BY_TOKENS = PowerLaw(1e6, 0.2)

# Depth follows width^0.7 / 7.5, which gives 14 layers at width 768 and 45 at 4096.
_DEPTH_EXPONENT = 0.7
_DEPTH_DIVISOR = 7.5
_MIN_WIDTH_PER_LAYER = 32
_MIN_DEPTH = 2

_HEAD_DIM_MULTIPLE = 8  # fused attention kernels need it


def default_depth(width: int) -> int:
    depth = round(width**_DEPTH_EXPONENT / _DEPTH_DIVISOR)
    return max(_MIN_DEPTH, min(depth, width // _MIN_WIDTH_PER_LAYER))


def default_seq_len(width: int) -> int:
    if width <= 256:
        return 256
    if width < 512:
        return 512
    return 1024 if width < 1024 else 2048


def non_embedding_parameters(width: int, depth: int) -> int:
    """4 width^2 in each layer's attention, and 8 width^2 in its MLP (Kaplan et al., 2020, arXiv 2001.08361)."""
    return 12 * depth * width**2


def size_mismatch(width: int, tokens: float) -> float:
    """How far the default model of this width is from the best size for `tokens`, as a log ratio."""
    ratio = _TOKENS_PER_PARAMETER_AT_1M * _RATIO_BY_TOKENS(tokens)
    best_parameters = tokens / min(_MAX_TOKENS_PER_PARAMETER, max(_MIN_TOKENS_PER_PARAMETER, ratio))
    return abs(math.log(non_embedding_parameters(width, default_depth(width)) / best_parameters))


def has_derived_shape(arch: str) -> bool:
    """Whether the rules size this architecture. The others have defaults of their own."""
    return issubclass(SHAPES.get(arch, object), DecoderShape)


def choose_width(draft: Draft, width: int, reason: str) -> int:
    """`width`, or the next one up that the user's attention heads divide."""
    shape = draft.shape
    if shape.num_attention_heads and shape.head_dim:
        width = shape.num_attention_heads * shape.head_dim
    else:
        heads = shape.num_attention_heads or shape.num_key_value_heads or 1
        width = round_up(width, heads * (shape.head_dim or _HEAD_DIM_MULTIPLE))
    return draft.choose("model.hidden_size", width, reason)
