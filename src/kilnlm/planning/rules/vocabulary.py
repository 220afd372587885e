"""The tokenizer and the vocabulary size."""

import math
from typing import NamedTuple

from kilnlm.data.corpus import Survey
from kilnlm.planning.data_probe import CountedData, DataProbe, bpe_size
from kilnlm.planning.draft import Draft
from kilnlm.planning.rules import short_runs
from kilnlm.planning.rules.architecture import Origin, adopt_architecture, choose_remote_code
from kilnlm.planning.rules.budget import Budget
from kilnlm.planning.rules.conversations import choose_chat_keys
from kilnlm.planning.rules.inheritance import (
    inherit_text_settings,
    warn_if_split_has_moved,
    warn_if_transformers_overrules,
)
from kilnlm.runtime import console
from kilnlm.runtime.errors import UserError
from kilnlm.tokenizers.byte_level import MIN_BPE_VOCAB_SIZE
from kilnlm.tokenizers.comparison import report_departure_from_file

_MIN_BPE_SIZE = 512
_MAX_BPE_SIZE = 32_768
_LARGE_CORPUS_BYTES = 10**10  # assumed where nothing is known


class _SizeLaw(NamedTuple):
    at_one_megabyte: float
    exponent: float
    text_bytes_per_run_token: float
    """A run of D tokens gets the vocabulary of at most so many times D bytes, however much text there is."""


# Under the full softmax each id costs time. Under a sampled one it costs little, and a token then holds more text.
_FULL_SOFTMAX_LAW = _SizeLaw(1000, 0.5, 64)
_SAMPLED_SOFTMAX_LAW = _SizeLaw(4096, 0.8, 16)


def choose_vocabulary(
    draft: Draft, probe: DataProbe, survey: Survey | None, budget: Budget | None, *, is_new_run: bool
) -> int:
    """The model to start from, the tokenizer and the vocabulary size. `prepare` stops after this."""
    choose_remote_code(draft, is_new_run=is_new_run)
    origin = Origin()
    starts_afresh = is_new_run and not draft.config.branch_from
    if starts_afresh:
        origin = adopt_architecture(draft)
    if is_new_run and survey and survey.has_conversations:
        choose_chat_keys(draft, survey)
    if is_new_run:
        _choose_tokenizer(draft, survey, budget, origin.vocab_size)
    vocab_size = _choose_vocab_size(draft, probe, origin.vocab_size)
    if starts_afresh and isinstance(probe, CountedData):
        name = draft.config.tokenizer or ""
        report_departure_from_file(probe.tokenizer, name, is_pretrained=origin.pretrained is not None)
        if origin.pretrained:
            inherit_text_settings(draft, origin.pretrained, probe.tokenizer)
            warn_if_split_has_moved(draft, origin.pretrained)
        warn_if_transformers_overrules(draft, probe.tokenizer)
    return vocab_size


def _choose_tokenizer(
    draft: Draft, survey: Survey | None, budget: Budget | None, base_vocab_size: int
) -> None:
    """Leaves it None where the data is token ids."""
    config = draft.config
    if config.tokenizer and not _may_hold_a_smaller_bpe(draft):
        _refuse_too_small(draft, bpe_size(config.tokenizer))  # before any time goes into training it
    if survey and not survey.needs_tokenizer:
        if survey.synthetic_documents:
            draft.choose("tokenizer", "byt5", "the copy-paste task's")
        return
    origin = config.branch_from or config.model.init_from
    if survey and origin and not config.tokenizer:
        raise UserError(f"{origin} comes with no tokenizer, and the data is text. Give its --tokenizer.")
    if survey and budget:
        budget.stream_if_large(draft, survey.text_bytes)

    run_tokens = budget.rough_tokens(draft) if budget else config.train.tokens
    may_sample = short_runs.is_tuned(config) and config.train.sampled_softmax != 0
    law = _SAMPLED_SOFTMAX_LAW if may_sample else _FULL_SOFTMAX_LAW
    text_bytes, described = _text_to_learn_from(survey.text_bytes if survey else None, run_tokens, law)
    size = 2 ** round(math.log2(law.at_one_megabyte * (text_bytes / 1e6) ** law.exponent))
    size = min(max(size, _MIN_BPE_SIZE), _MAX_BPE_SIZE)
    if model_vocab_size := draft.shape.vocab_size or base_vocab_size:
        size = min(size, model_vocab_size)
    draft.choose("tokenizer", f"bpe:{size}" if size > MIN_BPE_VOCAB_SIZE else "bytes", f"for {described}")


def _text_to_learn_from(text_bytes: int | None, run_tokens: float | None, law: _SizeLaw) -> tuple[float, str]:
    """In bytes, and in words."""
    limits: list[tuple[float, str]] = []
    if text_bytes:
        limits.append((text_bytes, f"about {console.format_bytes(text_bytes)} of text"))
    if run_tokens:
        limits.append(
            (law.text_bytes_per_run_token * run_tokens, f"about {console.format_count(run_tokens)} tokens")
        )
    return min(limits, default=(_LARGE_CORPUS_BYTES, "a large corpus"))


def _choose_vocab_size(draft: Draft, probe: DataProbe, base_vocab_size: int) -> int:
    """Loads the tokenizer, or trains it."""
    tokenizer_size = probe.tokenizer_size(draft.config)
    if isinstance(probe, CountedData) or not _may_hold_a_smaller_bpe(draft):
        _refuse_too_small(draft, tokenizer_size)

    if tokenizer_size and tokenizer_size > base_vocab_size:
        reason = f"the tokenizer's; the model had {base_vocab_size}" if base_vocab_size else "the tokenizer's"
        return draft.choose("model.vocab_size", tokenizer_size, reason)
    if base_vocab_size:
        return draft.choose("model.vocab_size", base_vocab_size, "the model's")
    if vocab_size := draft.shape.vocab_size:
        return vocab_size
    if probe.fallback_vocab_size is None:
        raise UserError("The data is token ids. Give the --tokenizer that made them, or --model.vocab_size.")
    return draft.choose(
        "model.vocab_size", probe.fallback_vocab_size, "assumed, as the tokenizer is not here"
    )


def _may_hold_a_smaller_bpe(draft: Draft) -> bool:
    """A run's config.yaml has `bpe:N` as it was asked for, and the size that the text gave, which may be less."""
    return draft.is_set("format_version") and bpe_size(draft.config.tokenizer or "") is not None


def _refuse_too_small(draft: Draft, tokenizer_size: int | None) -> None:
    vocab_size = draft.shape.vocab_size
    if not (vocab_size and tokenizer_size and vocab_size < tokenizer_size):
        return
    if draft.config.branch_from and draft.config.data.chat_loss:
        raise UserError(
            "Conversations need two tokens that the origin's tokenizer lacks, and a branch cannot grow its embedding. "
            "Give the run as --model.init_from, in place of --from."
        )
    raise UserError(
        f"model.vocab_size is {vocab_size}, but the tokenizer's vocabulary size is {tokenizer_size}. "
        f"Raise it to at least {tokenizer_size}, or leave it out."
    )
