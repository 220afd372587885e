"""Encoding in bulk with `fastokens`, while it agrees with the `tokenizers` library on samples of the text.

`fastokens` is a second implementation of the same rules. A difference would change the data silently, so
every call also encodes a few excerpts with the reference. After the first difference, the reference does all
the work.
"""

import re
import threading
from collections.abc import Callable
from itertools import chain
from typing import Any

import numpy as np
import tokenizers

from kilnlm.runtime import notices
from kilnlm.runtime.errors import first_line
from kilnlm.tokenizers.base import Encoded

_MIN_CHARS_TO_LOAD = 300_000  # less text does not repay the time that loading takes
_CHARS_BETWEEN_RELOADS = 50_000_000  # it caches every word that it has met, and reloading frees that memory
_FIRST_CHECK_CHARS = 100_000
_FIRST_CHECK_ADDED_TOKENS = 300
_EXCERPTS_PER_CALL = 3
_EXCERPT_CHARS = 500
_NOT_ASCII = re.compile(r"[^\x00-\x7f]")
# What implementations tend to disagree on: contractions, white space, digits, combining marks.
_EDGE_CASES = "a\t's  I'LL\r\n\n  x\u00a0y\u2028 1234567 ٣½ e\u0301 İß 中文，字 👩‍👩‍👧 \x00\x1c\x85 \n"  # noqa: RUF001


class VerifiedFastEncoder:
    """A `BulkEncoder`. `make_fast_json` gives the tokenizer.json for `fastokens`, when it is needed."""

    def __init__(self, reference: tokenizers.Tokenizer, make_fast_json: Callable[[], str]) -> None:
        self._reference = reference
        self._make_fast_json = make_fast_json
        self._fast: Any = None  # a `fastokens.Tokenizer`, which is not annotated
        self._has_tried_loading = False
        self._chars_encoded = 0
        self._lock = threading.Lock()

    def __call__(self, texts: list[str]) -> Encoded:
        with self._lock:
            self._chars_encoded += sum(map(len, texts))
            if not self._has_tried_loading and self._chars_encoded > _MIN_CHARS_TO_LOAD:
                self._has_tried_loading = True
                self._load_and_verify(texts)
            elif self._fast is not None and self._chars_encoded > _CHARS_BETWEEN_RELOADS:
                self._chars_encoded = 0
                self._fast = self._fast.from_json_str(self._make_fast_json())
        fast = self._fast  # another thread may drop it at any moment
        if fast is not None:
            encoded = self._encode_and_verify(fast, texts, _take_excerpts(texts, _EXCERPTS_PER_CALL))
            if encoded is not None:
                return encoded
        return self._encode_with_reference(texts)

    def _encode_with_reference(self, texts: list[str]) -> Encoded:
        id_lists = [
            encoding.ids for encoding in self._reference.encode_batch_fast(texts, add_special_tokens=False)
        ]
        token_ids = np.fromiter(chain.from_iterable(id_lists), np.uint32)
        return token_ids, np.cumsum([0, *map(len, id_lists)])

    def _load_and_verify(self, texts: list[str]) -> None:
        try:
            import fastokens

            self._fast = fastokens.Tokenizer.from_json_str(self._make_fast_json())
        except (ImportError, ValueError) as error:
            self._fall_back(f"cannot run this tokenizer ({first_line(error)})")
            return
        added_tokens = [token.content for token in self._reference.get_added_tokens_decoder().values()]
        sample = [
            _EDGE_CASES,
            " a ".join(added_tokens[:_FIRST_CHECK_ADDED_TOKENS]),
            max(texts, key=len)[:_FIRST_CHECK_CHARS],
            *_take_excerpts(texts, _FIRST_CHECK_CHARS // _EXCERPT_CHARS),
        ]
        self._encode_and_verify(self._fast, [], sample)

    def _encode_and_verify(self, fast: Any, texts: list[str], sample: list[str]) -> Encoded | None:
        """The ids of `texts`, if `sample` gets the reference's ids in the same call. Otherwise falls back."""
        try:
            id_buffer, offset_buffer = fast.encode_batch_flat(sample + texts)
        except ValueError as error:
            self._fall_back(f"failed on this text ({first_line(error)})")
            return None
        token_ids = np.frombuffer(id_buffer, "<u4")
        text_offsets = np.frombuffer(offset_buffer, "<i8")[len(sample) :]
        sample_length = text_offsets[0]
        expected_ids, _ = self._encode_with_reference(sample)
        if not np.array_equal(token_ids[:sample_length], expected_ids):
            self._fall_back("gave other ids than the reference on a sample of this text")
            return None
        return token_ids[sample_length:], text_offsets - sample_length

    def _fall_back(self, reason: str) -> None:
        self._fast = None
        notices.note(f"The fast encoder {reason}. Going on with the slower `tokenizers` library.")


def _take_excerpts(texts: list[str], count: int) -> list[str]:
    """Up to `count` excerpts from all over the texts, and one more around a character outside ASCII."""
    chosen = texts[:: max(1, len(texts) // count)][:count]
    excerpts = []
    for number, text in enumerate(chosen):
        # From the start of the first text to near the end of the last.
        start = len(text) * number // len(chosen)
        excerpts.append(text[start : start + _EXCERPT_CHARS])
    not_ascii_text = next((text for text in texts if not text.isascii()), "")
    match = _NOT_ASCII.search(not_ascii_text)
    if match:
        start = max(0, match.start() - _EXCERPT_CHARS // 2)
        excerpts.append(not_ascii_text[start : start + _EXCERPT_CHARS])
    return excerpts
