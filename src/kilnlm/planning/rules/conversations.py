"""What a run on conversations has otherwise: its packing, its validation split and its context."""

import numpy as np
from numpy.typing import NDArray

from kilnlm.config.schema import Config
from kilnlm.data.corpus import MAX_PADDING
from kilnlm.data.sampling.conversation_packing import assign_sequences
from kilnlm.data.source_files import Survey
from kilnlm.planning.draft import Draft, round_significant
from kilnlm.runtime import notices

# A small set holds out more than the usual 1%, or a few conversations would choose the best checkpoint.
_VALIDATION_BYTES = 100_000
_MAX_VAL_FRACTION = 0.05

_SEQ_LEN_FACTORS = (1, 1.25, 1.5, 2, 3, 4)
_MAX_TOO_LONG = 0.02  # of the conversations
_SAMPLED_LENGTHS = 20_000


def choose_chat_keys(draft: Draft, survey: Survey) -> None:
    draft.choose("data.chat_loss", "assistant", "the data holds conversations")
    draft.choose("data.mask_documents", True, "packed conversations must not see each other")
    if not draft.is_set("data.val_fraction"):
        _choose_val_fraction(draft, survey)
    if draft.config.train.context_warmup:
        notices.warn("train.context_warmup cuts replies off from their prompts. Set it to 0.")


def adapt_branch(draft: Draft, given: Config, survey: Survey) -> None:
    """What a branch has inherited for plain text, and does not suit conversations."""
    keys = given.given()
    if "train.context_warmup" not in keys and draft.config.train.context_warmup:
        draft.override("train.context_warmup", 0.0, "it would cut replies off from their prompts")
    if draft.config.data.chat_loss and "data.chat_loss" not in keys:  # the origin had conversations too
        return
    if "log.prompts" not in keys:
        draft.reopen("log.prompts")
    if "data.val_fraction" not in keys:
        _choose_val_fraction(draft, survey)


def _choose_val_fraction(draft: Draft, survey: Survey) -> None:
    if size := survey.bytes_of_split_conversations:
        fraction = round_significant(min(_MAX_VAL_FRACTION, _VALIDATION_BYTES / size), 1)
        if fraction > draft.config.data.val_fraction:
            draft.choose("data.chat_val_fraction", fraction, "there are few conversations")


def fit_seq_len(draft: Draft, lengths: NDArray[np.int64], usual: int, limit: int | None) -> int:
    """The shortest from `usual` on that holds nearly every conversation, and that they fill well."""
    is_trained_length = "train.seq_len" in draft.choices
    if draft.config.train.seq_len and not is_trained_length:
        return draft.config.train.seq_len
    if not is_trained_length and draft.shape.max_position_embeddings:
        limit = limit or draft.shape.max_position_embeddings
    usual = draft.config.train.seq_len or usual
    lengths = lengths[:: 1 + len(lengths) // _SAMPLED_LENGTHS]
    candidates = sorted({min(int(usual * factor), limit or 2**62) for factor in _SEQ_LEN_FACTORS})
    long_enough = [one for one in candidates if np.mean(lengths > one + 1) <= _MAX_TOO_LONG] or candidates[
        -1:
    ]
    seq_len = min(long_enough, key=lambda one: max(_padding(lengths, one + 1), MAX_PADDING))
    if seq_len != usual:
        draft.override("train.seq_len", seq_len, "holds the conversations, with little padding")
    return seq_len


def _padding(lengths: NDArray[np.int64], capacity: int) -> float:
    """Of all sequences but one, as any length leaves a last one half full."""
    fitting = lengths.clip(max=capacity)
    full_sequences = assign_sequences(fitting, capacity).max(initial=0)
    return float(1 - fitting.sum() / (full_sequences * capacity)) if full_sequences else 0.0
