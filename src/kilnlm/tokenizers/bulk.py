"""Encoding in bulk: with `fastokens` for as long as samples of the text get the reference's ids."""

import re
import threading
from collections.abc import Callable
from itertools import chain
from typing import Any

import numpy as np
import tokenizers

from kilnlm.runtime import console
from kilnlm.runtime.errors import first_line
from kilnlm.tokenizers.base import Encoded

_WORTH_LOADING_CHARS = 300_000
_RENEWED_CHARS = 50_000_000
_FIRST_CHECK_CHARS = 100_000
_EXCERPT_CHARS = 500
_NOT_ASCII = re.compile(r"[^\x00-\x7f]")
# What implementations of the same rules tend to disagree on.
_AWKWARD = "a\t's  I'LL\r\n\n  x\u00a0y\u2028 1234567 ٣½ e\u0301 İß 中文，字 👩‍👩‍👧 \x00\x1c\x85 \n"  # noqa: RUF001


class CheckedEncoder:
    def __init__(self, reference: tokenizers.Tokenizer, fast_json: Callable[[], str]) -> None:
        self._reference, self._fast_json = reference, fast_json
        self._fast: Any = None
        self._tried = False
        self._chars = 0
        self._lock = threading.Lock()

    def __call__(self, texts: list[str]) -> Encoded:
        with self._lock:
            self._chars += sum(map(len, texts))
            if not self._tried and self._chars > _WORTH_LOADING_CHARS:
                self._tried = True
                self._load(texts)
            elif self._fast and self._chars > _RENEWED_CHARS:  # it remembers every word that it has met
                self._chars, self._fast = 0, self._fast.from_json_str(self._fast_json())
        if (fast := self._fast) and (encoded := self._checked(fast, texts, _excerpts(texts, 3))):
            return encoded
        return self._by_reference(texts)

    def _by_reference(self, texts: list[str]) -> Encoded:
        rows = [one.ids for one in self._reference.encode_batch_fast(texts, add_special_tokens=False)]
        return np.fromiter(chain.from_iterable(rows), np.uint32), np.cumsum([0, *map(len, rows)])

    def _load(self, texts: list[str]) -> None:
        try:
            import fastokens

            self._fast = fastokens.Tokenizer.from_json_str(self._fast_json())
        except (ImportError, ValueError) as error:
            self._fall_back(f"cannot run this tokenizer ({first_line(error)})")
            return
        added = [token.content for token in self._reference.get_added_tokens_decoder().values()]
        sample = [_AWKWARD, " a ".join(added[:300]), max(texts, key=len)[:_FIRST_CHECK_CHARS]]
        self._checked(self._fast, [], sample + _excerpts(texts, _FIRST_CHECK_CHARS // _EXCERPT_CHARS))

    def _checked(self, fast: Any, texts: list[str], sample: list[str]) -> Encoded | None:
        """The ids of `texts`, if the sample comes out right in the same call."""
        try:
            flat, cuts = fast.encode_batch_flat(sample + texts)
        except ValueError as error:
            self._fall_back(f"failed on this text ({first_line(error)})")
            return None
        ids, offsets = np.frombuffer(flat, "<u4"), np.frombuffer(cuts, "<i8")[len(sample) :]
        if not np.array_equal(ids[: offsets[0]], self._by_reference(sample)[0]):
            self._fall_back("gave other ids than the reference on a sample of this text")
            return None
        return ids[offsets[0] :], offsets - offsets[0]

    def _fall_back(self, reason: str) -> None:
        self._fast = None
        console.say(f"The fast encoder {reason}. Going on with the slower `tokenizers` library.")


def _excerpts(texts: list[str], count: int) -> list[str]:
    """Pieces from all over the texts, and one around a character outside ASCII."""
    chosen = texts[:: max(1, len(texts) // count)][:count]
    pieces = [text[len(text) * at // len(chosen) :][:_EXCERPT_CHARS] for at, text in enumerate(chosen)]
    unusual = next((text for text in texts if not text.isascii()), "")
    if match := _NOT_ASCII.search(unusual):
        start = max(0, match.start() - _EXCERPT_CHARS // 2)
        pieces.append(unusual[start : start + _EXCERPT_CHARS])
    return pieces
