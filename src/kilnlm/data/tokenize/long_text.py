"""Splitting a document that is too long to tokenize at once, without changing its token ids.

Tokens can merge across any position, even a space, and some tokenizers treat the start of a text specially.
So no rule for cutting holds for all of them, and each cut is tested with the tokenizer itself.
"""

import re
from collections.abc import Callable, Iterator
from itertools import islice

from kilnlm.data.readers.records import PIECE_CHARS
from kilnlm.runtime import notices
from kilnlm.tokenizers import Tokenizer
from kilnlm.tokenizers.base import BulkEncoder

# The characters seen on each side of a cut. The two have no common factor, so that a rule which counts from
# either end of a run (digits in threes, a repeated letter) cannot break at the same place under both.
_CONTEXT_CHARS = 256
_WIDE_CONTEXT_CHARS = 513
_SEARCHED_CHARS = 4096  # a cut is looked for this near the end of the text at most
_CANDIDATES_PER_KIND = 24
_WORD_END = re.compile(r"(?<=\S)\s|(?<=\w)\W")
_WARNING_CHARS = 8 * PIECE_CHARS

_Encode = Callable[[str], list[int]]


def split_long_text(
    pieces: Iterator[str], tokenizer: Tokenizer, parsing_encoder: BulkEncoder | None = None
) -> Iterator[tuple[str, str]]:
    """(context, fragment) pairs: a fragment's ids are those of context + fragment, less those of the context.

    The context is the text just before the fragment. It absorbs whatever a tokenizer does at the start of a
    text, such as the space that SentencePiece puts there. With a `parsing_encoder`, no cut falls inside a
    special token.
    """

    def encode(text: str) -> list[int]:
        return tokenizer.encode(text) if parsing_encoder is None else parsing_encoder([text])[0].tolist()

    context = ""
    pending = ""
    has_warned = False
    for piece in pieces:
        pending += piece
        cut = _find_safe_cut(pending, encode)
        if cut is not None:
            yield context, pending[:cut]
            context = pending[cut - _CONTEXT_CHARS : cut]
            pending = pending[cut:]
        elif len(pending) > _WARNING_CHARS and not has_warned:
            has_warned = True
            notices.warn("A long document has no place where it can be cut safely, so it is held in memory.")
    yield context, pending


def _find_safe_cut(text: str, encode: _Encode) -> int | None:
    """Tries the ends of words first, and then any position, for scripts without spaces."""
    stop = max(0, len(text) - _WIDE_CONTEXT_CHARS)
    start = max(_WIDE_CONTEXT_CHARS, stop - _SEARCHED_CHARS)
    word_ends = [
        match.start() for match in islice(_WORD_END.finditer(text, start, stop), _CANDIDATES_PER_KIND)
    ]
    for cut in (*word_ends, *range(start, stop)[:_CANDIDATES_PER_KIND]):
        if _is_safe_cut(text, cut, encode):
            return cut
    return None


def _is_safe_cut(text: str, cut: int, encode: _Encode) -> bool:
    """Whether a token ends at `cut`, and neither side's ids depend on how much of the other is seen."""

    def ids_after_cut(chars_before: int, chars_after: int) -> list[int] | None:
        before = encode(text[cut - chars_before : cut])
        across = encode(text[cut - chars_before : cut + chars_after])
        return across[len(before) :] if across[: len(before)] == before else None

    ids = ids_after_cut(_CONTEXT_CHARS, _CONTEXT_CHARS)
    if not ids or ids_after_cut(_WIDE_CONTEXT_CHARS, _CONTEXT_CHARS) != ids:
        return False
    return ids_after_cut(_CONTEXT_CHARS, _WIDE_CONTEXT_CHARS) is not None
