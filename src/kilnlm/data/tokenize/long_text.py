"""Cutting a long document where its pieces get the ids that the whole would."""

import re
from collections.abc import Iterator
from itertools import islice

from kilnlm.data.readers import PIECE_CHARS
from kilnlm.runtime import console
from kilnlm.tokenizers import Tokenizer

# They have no common factor, so that a rule which counts from either end of a run (digits in threes, a
# repeated letter) cannot break at the same place under both, and the cut is rejected.
_CONTEXT, _WIDER_CONTEXT = 256, 513
_WORD_END = re.compile(r"(?<=\S)\s|(?<=\w)\W")
_TRIES = 24


def safe_pieces(pieces: Iterator[str], tokenizer: Tokenizer) -> Iterator[tuple[str, str]]:
    """(context, text) pairs: the ids of the text are those of context + text, less those of the context.

    The context takes whatever a tokenizer does at the start of a text, such as putting a space there.
    """
    context, waiting, warned = "", "", False
    for piece in pieces:
        waiting += piece
        cut = next((at for at in _candidates(waiting) if _is_safe(waiting, at, tokenizer)), None)
        if cut is not None:
            yield context, waiting[:cut]
            context, waiting = waiting[cut - _CONTEXT : cut], waiting[cut:]
        elif len(waiting) > 8 * PIECE_CHARS and not warned:
            warned = True
            console.warn("A long document has no place where it can be cut safely, so it is held in memory.")
    yield context, waiting


def _candidates(text: str) -> Iterator[int]:
    last = len(text) - _WIDER_CONTEXT
    first = max(_WIDER_CONTEXT, last - 4096)
    yield from (match.start() for match in islice(_WORD_END.finditer(text, first, max(0, last)), _TRIES))
    yield from range(first, last)[:_TRIES]


def _is_safe(text: str, at: int, tokenizer: Tokenizer) -> bool:
    """Whether the ids break at `at`, and neither side's ids depend on how much of the other is seen."""
    after = []
    for left, right in ((_CONTEXT, _CONTEXT), (_WIDER_CONTEXT, _CONTEXT), (_CONTEXT, _WIDER_CONTEXT)):
        before = tokenizer.encode(text[at - left : at])
        across = tokenizer.encode(text[at - left : at + right])
        if across[: len(before)] != before:
            return False
        after.append(across[len(before) :])
    return after[0] == after[1] and bool(after[0])
