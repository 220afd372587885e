"""The model's shape and its context length, filled in around whatever the user gave."""

import math

from kilnlm.models.build import build_on_meta
from kilnlm.models.protocol import LanguageModel
from kilnlm.planning.data_probe import CorpusSize
from kilnlm.planning.draft import Draft
from kilnlm.planning.rules import scaling, short_runs
from kilnlm.planning.rules.conversations import fit_seq_len
from kilnlm.runtime import console
from kilnlm.runtime.errors import UserError

# SwiGLU has three matrices, so 8/3 gives it the parameters of a 4x MLP (Shazeer, 2020, arXiv 2002.05202).
_FFN_RATIO = 8 / 3
_UNTIED_FROM_WIDTH = 1024  # below this, an untied head would be a large part of the parameters
_MAX_UNPACKED_SEQ_LEN = 8192
# From so many tokens on, even a narrow model gains more by copying from a longer context than its attention costs.
_TOKENS_FOR_COPYING = 3e6
_COPYING_SEQ_LEN = 512
_MIN_SEQ_LEN = 8
_MIN_SEQUENCES = 4  # that a small corpus must make, where no batch size is given


def choose_model(draft: Draft, tokens: float) -> LanguageModel:
    """Returns the model on the meta device, which has shapes and no storage."""
    if scaling.has_derived_shape(draft.config.model.arch):
        best_width = min(scaling.WIDTHS, key=lambda width: scaling.size_mismatch(width, tokens))
        width = scaling.choose_width(
            draft, best_width, f"compute-optimal for {console.format_count(tokens)} tokens"
        )
        draft.choose("model.num_hidden_layers", scaling.default_depth(width), "from the width")
        _choose_ffn(draft, width)
        _choose_heads(draft, width)
        is_small = width < _UNTIED_FROM_WIDTH
        draft.choose("model.tie_word_embeddings", is_small, "a small model" if is_small else "a large model")
    return build_on_meta(draft.validated_model())


def _choose_ffn(draft: Draft, width: int) -> None:
    if ratio := draft.shape.ffn_ratio:
        draft.choose("model.intermediate_size", int(ratio * width), f"{ratio} x the width")
    else:
        multiple = 32 if width < 512 else 256  # whole matmul tiles
        size = math.ceil(_FFN_RATIO * width / multiple) * multiple
        draft.choose("model.intermediate_size", size, "8/3 x the width, rounded up")


def _choose_heads(draft: Draft, width: int) -> None:
    shape = draft.shape
    heads = shape.num_attention_heads
    if heads is None:
        kv_heads = shape.num_key_value_heads
        candidates = list(range(kv_heads, width + 1, kv_heads) if kv_heads else range(1, width + 1))
        if shape.head_dim is None:  # RoPE needs an even head size
            candidates = [count for count in candidates if width % (2 * count) == 0]
        if not candidates:
            groups = f" in {kv_heads} groups" if kv_heads else ""
            raise UserError(
                f"model.hidden_size ({width}) cannot be split into heads of an even size{groups}. "
                "Change it, or give model.head_dim."
            )
        target = shape.head_dim or _default_head_dim(width)
        heads = min(candidates, key=lambda count: abs(math.log(width / count / target)))
        draft.choose("model.num_attention_heads", heads, f"heads of size {shape.head_dim or width // heads}")
    draft.choose("model.num_key_value_heads", heads, "one for each query head")
    draft.choose("model.head_dim", width // heads, "the width over the heads")


def _default_head_dim(width: int) -> int:
    if width < 256:
        return 32
    return 64 if width < 1024 else 128


def choose_seq_len(draft: Draft, model: LanguageModel, corpus: CorpusSize, tokens: float) -> int:
    config, limit = draft.config, model.max_length
    usual, reason = _default_seq_len(draft, model, corpus, tokens)
    if corpus.conversation_lengths is not None and corpus.layout == "packed":
        fit_seq_len(draft, corpus.conversation_lengths, usual, limit)
    seq_len = draft.choose("train.seq_len", usual, reason)
    if limit and seq_len > limit:
        raise UserError(
            f"train.seq_len is {seq_len}, but the model takes at most {limit} positions. Lower it."
        )
    if scaling.has_derived_shape(config.model.arch):
        declared = draft.choose("model.max_position_embeddings", seq_len, "the trained length")
        if declared < seq_len and (config.model.init_from or config.branch_from):
            draft.override("model.max_position_embeddings", seq_len, "the trained length")
    return seq_len


def _default_seq_len(
    draft: Draft, model: LanguageModel, corpus: CorpusSize, tokens: float
) -> tuple[int, str]:
    """The length and the reason for it."""
    limit = model.max_length
    if limit and draft.config.model.arch == "bit":
        seq_len, reason = limit, "the model's longest input"
    else:
        seq_len, reason = scaling.default_seq_len(model.width), "from the width"
        if short_runs.is_tuned(draft.config) and tokens >= _TOKENS_FOR_COPYING and seq_len < _COPYING_SEQ_LEN:
            seq_len, reason = _COPYING_SEQ_LEN, "a run of this length learns to use it"

    if corpus.longest_sequence:
        inputs = max(corpus.longest_sequence - 1, 1)  # the last token is only a target
        seq_len, reason = min(inputs, _MAX_UNPACKED_SEQ_LEN), "fits the longest document"
    elif corpus.is_exact and corpus.tokens is not None:
        sequences = draft.config.train.batch_size or _MIN_SEQUENCES
        while seq_len > _MIN_SEQ_LEN and seq_len * sequences >= corpus.tokens:
            seq_len, reason = seq_len // 2, "the data is small"

    if limit and seq_len > limit:
        return limit, "the model's longest input"
    return seq_len, reason
