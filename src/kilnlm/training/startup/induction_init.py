"""Starting a Llama with an induction head, which predicts that a token is followed by what followed it before.

Training finds this circuit only after many tokens (Olsson et al., 2022, arXiv 2209.11895), so a short run ends without
it. Here it is written into the first two layers, which stay stock and are trained like the rest.

The residual stream starts out divided: a constant, a random code for each token, room for the previous token's code,
and the word vectors. Queries and keys that read the constant have scores that depend on the distance alone, by RoPE.

    layer 0, first KV head   attends to the previous token, and copies its code
    layer 1                  matches its own code against those copies, and copies the embedding that it finds there
    all other heads          favour recent tokens, over several ranges as in ALiBi (Press et al., arXiv 2108.12409)
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from kilnlm.models.llama import Llama, LlamaSizes
from kilnlm.models.protocol import LanguageModel
from kilnlm.models.rope import Rotary

_CODE_SIZE = 12
_CONSTANT = 0
_CODE = slice(1, 1 + _CODE_SIZE)
_PREVIOUS_CODE = slice(_CODE.stop, _CODE.stop + _CODE_SIZE)
RESERVED_CHANNELS = _PREVIOUS_CODE.stop
_MIN_WIDTH = 64
_MIN_HEAD_DIM = 32  # RoPE must leave the code's channels almost unrotated

# Tuned on short runs. Norms within the residual stream:
_CONSTANT_NORM = 3.0
_CODE_NORM = 1.5
_PREVIOUS_CODE_NORM = 2.5
_WORD_VECTOR_NORM = 3.0
_UNIGRAM_WEIGHT = 0.1  # the constant varies with a token's log frequency, and so is the tied head's bias too
_RANDOM_INIT_KEPT = 0.3
_LOGIT_SCALE = 1.4  # of ln(vocab_size)
# Attention scores:
_PREVIOUS_TOKEN_SCORE = 60.0
_MATCH_SCORE = 16.0
_RECENCY_SCORE = 11.0  # if it were spread over all of RoPE's frequencies
_COPY_SCALE_PER_LAYER = 0.5  # the default initialisation divides its copying among all the layers
# Ranges of RoPE's frequencies, as fractions of their number from the fastest on.
_PREVIOUS_TOKEN_FREQUENCIES = 6 / 16
_FIRST_RECENCY_FREQUENCIES = (1 / 16, 3 / 16, 5 / 16, 7 / 16)
_LAST_RECENCY_FREQUENCY = 10 / 16

_EMBEDDING_NORM = math.hypot(_CONSTANT_NORM, _CODE_NORM, _WORD_VECTOR_NORM)


class Change(NamedTuple):
    """A weight becomes `kept` times itself, plus `added`."""

    kept: Tensor
    added: Tensor


def obstacle_to_induction(model: LanguageModel) -> str | None:
    """What the model lacks, if anything."""
    if not isinstance(model, Llama) or model.qk_norm:
        return "the llama architecture"
    shape = model.shape
    needs = {
        "model.tie_word_embeddings": shape.tie_word_embeddings,
        "the default initialisation, without model.initializer_range": not shape.initializer_range,
        "two layers or more": shape.num_hidden_layers >= 2,
        f"a width of {_MIN_WIDTH} or more": shape.hidden_size >= _MIN_WIDTH,
        f"heads of size {_MIN_HEAD_DIM} or more": shape.head_dim >= _MIN_HEAD_DIM,
    }
    return next((need for need, is_met in needs.items() if not is_met), None)


def write_induction_head(
    model: Llama, word_vectors: Tensor, token_counts: Tensor, seed: int, apply: Callable[[str, Change], None]
) -> None:
    """`word_vectors` are unit rows that leave out the reserved channels. `apply` changes a weight, by its name."""
    shape = model.shape
    apply("model.embed_tokens.weight", _embedding(word_vectors, token_counts, seed))
    norm_weight = (
        _LOGIT_SCALE * math.log(shape.vocab_size) / (_WORD_VECTOR_NORM * math.sqrt(shape.hidden_size))
    )
    final_norm = torch.full((shape.hidden_size,), norm_weight)
    final_norm[_PREVIOUS_CODE] = 0
    apply("model.norm.weight", Change(torch.zeros(()), final_norm))

    for layer in range(shape.num_hidden_layers):
        attention = _Attention(shape, has_previous_code=layer > 0)
        if layer == 1:
            attention.match_codes()
        else:
            attention.favour_recent_tokens()
        if layer == 0:
            attention.copy_previous_code(
                Rotary(shape.head_dim, shape.rope_theta, shape.rope_scaling).frequencies()
            )
        for name, change in attention.changes().items():
            apply(f"model.layers.{layer}.self_attn.{name}.weight", change)


def _embedding(word_vectors: Tensor, token_counts: Tensor, seed: int) -> Change:
    embedding = F.pad(_WORD_VECTOR_NORM * word_vectors, (RESERVED_CHANNELS, 0))
    log_counts = (token_counts + 0.5).log()
    typical_log_count = (log_counts.softmax(0) * log_counts).sum()
    embedding[:, _CONSTANT] = _CONSTANT_NORM + _UNIGRAM_WEIGHT * (log_counts - typical_log_count)
    generator = torch.Generator().manual_seed((seed + 1) % 2**63)
    embedding[:, _CODE] = _CODE_NORM * F.normalize(
        torch.randn(len(embedding), _CODE_SIZE, generator=generator)
    )
    return Change(torch.tensor(_RANDOM_INIT_KEPT), embedding)


class _Attention:
    """One layer's projections, as [KV head, head_dim, width]. The query heads of a group start alike."""

    def __init__(self, shape: LlamaSizes, has_previous_code: bool) -> None:
        self._shape = shape
        self._half = shape.head_dim // 2
        stream_norm = math.hypot(_EMBEDDING_NORM, _PREVIOUS_CODE_NORM * has_previous_code)
        self._norm_gain = math.sqrt(shape.hidden_size) / stream_norm  # what RMSNorm multiplies by
        heads = (shape.num_key_value_heads, shape.head_dim, shape.hidden_size)
        self._q, self._k, self._v, self._o = (torch.zeros(heads) for _ in range(4))
        self._qk_kept, self._v_kept = (torch.ones(*heads[:2], 1) for _ in range(2))
        self._o_kept = 0.0

    def _weight_for(self, score: float, query_norm: float, key_norm: float) -> float:
        """For both the query and the key, so that inputs of these norms get this score."""
        return math.sqrt(score * math.sqrt(self._shape.head_dim) / (query_norm * key_norm)) / self._norm_gain

    def favour_recent_tokens(self) -> None:
        """A sum of cosines of the distance, which falls as the distance grows."""
        weight = self._weight_for(_RECENCY_SCORE / self._half, _CONSTANT_NORM, _CONSTANT_NORM)
        for head in range(len(self._q)):
            first = _FIRST_RECENCY_FREQUENCIES[head % len(_FIRST_RECENCY_FREQUENCIES)]
            pairs = slice(int(first * self._half), int(_LAST_RECENCY_FREQUENCY * self._half))
            self._q[head, pairs, _CONSTANT] = self._k[head, pairs, _CONSTANT] = weight

    def copy_previous_code(self, frequencies: Tensor) -> None:
        """The key is turned ahead by one position, so the cosines peak at a distance of 1."""
        angles = frequencies[: int(_PREVIOUS_TOKEN_FREQUENCIES * self._half)]
        pairs = torch.arange(len(angles))
        weight = self._weight_for(_PREVIOUS_TOKEN_SCORE / len(angles), _CONSTANT_NORM, _CONSTANT_NORM)
        self._q[0] = self._k[0] = 0
        self._q[0, pairs, _CONSTANT] = weight
        self._k[0, pairs, _CONSTANT] = weight * angles.cos()
        self._k[0, pairs + self._half, _CONSTANT] = weight * angles.sin()
        self._qk_kept[0] = _RANDOM_INIT_KEPT**2

        copy = math.sqrt(_PREVIOUS_CODE_NORM / (self._norm_gain * _CODE_NORM)) * torch.eye(_CODE_SIZE)
        self._v_kept[0, :_CODE_SIZE] = 0
        self._v[0, :_CODE_SIZE, _CODE] = self._o[0, :_CODE_SIZE, _PREVIOUS_CODE] = copy

    def match_codes(self) -> None:
        """In RoPE's slowest channels, where the distance matters least."""
        slowest_pairs = torch.arange(self._half - _CODE_SIZE // 2, self._half)
        channels = torch.cat([slowest_pairs, slowest_pairs + self._half])
        match = self._weight_for(_MATCH_SCORE, _CODE_NORM, _PREVIOUS_CODE_NORM) * torch.eye(_CODE_SIZE)
        self._q[:, channels, _CODE] = self._k[:, channels, _PREVIOUS_CODE] = match
        self._qk_kept[:] = _RANDOM_INIT_KEPT
        self._o_kept = _COPY_SCALE_PER_LAYER * self._shape.num_hidden_layers

    def changes(self) -> dict[str, Change]:
        group_size = self._shape.num_attention_heads // self._shape.num_key_value_heads

        def per_query_head(heads: Tensor) -> Tensor:
            return heads.repeat_interleave(group_size, 0).flatten(0, 1)

        return {
            "q_proj": Change(per_query_head(self._qk_kept), per_query_head(self._q)),
            "k_proj": Change(self._qk_kept.flatten(0, 1), self._k.flatten(0, 1)),
            "v_proj": Change(self._v_kept.flatten(0, 1), self._v.flatten(0, 1)),
            "o_proj": Change(torch.tensor(self._o_kept), per_query_head(self._o).T / group_size),
        }
