"""A text as hashed words, alike in every script, so that one set of rules serves all languages.

Case, punctuation and spacing are ignored. Scripts without spaces are cut after a fixed subset of their characters,
which gives runs of about a word's length without a dictionary, and the same cuts wherever a passage stands.
"""

import unicodedata
from functools import cache
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Hashes: TypeAlias = NDArray[np.uint64]

_SEPARATOR, _DIGIT, _LETTER, _LAST_LETTER = range(4)
_TABLE_SIZE = 0x32400  # the last letters of Unicode are ideographs just below this
_CODE_POINT_BITS = 21
# The first and the last code point, and the usual length of a word in them.
_SCRIPTS_WITHOUT_SPACES = (
    (0x0E00, 0x0FFF, 4),  # Thai, Lao, Tibetan
    (0x1000, 0x109F, 4),  # Myanmar
    (0x1780, 0x17FF, 4),  # Khmer
    (0x1A20, 0x1AAF, 4),  # Tai Tham
    (0x1B00, 0x1B7F, 4),  # Balinese
    (0x3040, 0x30FF, 2),  # Hiragana, Katakana
    (0x3400, 0x9FFF, 2),  # Han
    (0xA000, 0xA48F, 2),  # Yi
    (0xA980, 0xA9DF, 4),  # Javanese
    (0x20000, 0x323AF, 2),
)
_BASE = 0x9E3779B97F4A7C15  # odd, and so invertible modulo 2^64
_INVERSE_BASE = pow(_BASE, -1, 2**64)


@cache
def _character_classes() -> NDArray[np.uint8]:
    # Marks are letters here. Python's \w leaves them out, which would break a Hindi word at each vowel.
    by_category = {"L": _LETTER, "M": _LETTER, "N": _DIGIT}
    categories = (unicodedata.category(chr(code))[0] for code in range(_TABLE_SIZE))
    classes = np.array([by_category.get(category, _SEPARATOR) for category in categories], np.uint8)
    for first, last, word_length in _SCRIPTS_WITHOUT_SPACES:
        cuts = classes[first : last + 1 : word_length]
        cuts[cuts == _LETTER] = _LAST_LETTER
    return classes


def scramble(values: Hashes) -> Hashes:
    """SplitMix64's finalizer."""
    values = (values ^ (values >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> 27)) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def _powers(base: int, count: int) -> Hashes:
    return np.full(count, base, np.uint64).cumprod()


class Words:
    def __init__(self, text: str) -> None:
        folded = unicodedata.normalize("NFKC", text).lower()
        codes = np.frombuffer(f" {folded}".encode("utf-32-le"), np.uint32)
        classes = _character_classes().take(codes, mode="clip")
        within_words = np.flatnonzero(classes)
        before = classes[within_words - 1]
        starts = np.flatnonzero((before == _SEPARATOR) | (before == _LAST_LETTER))

        self._codes, self._starts = codes, within_words[starts]
        self.lengths = np.diff(starts, append=len(within_words))
        """In characters."""
        self.has_letter = np.maximum.reduceat(classes[within_words], starts) >= _LETTER
        offsets = np.arange(len(within_words)) - starts.repeat(self.lengths)
        characters = (offsets << _CODE_POINT_BITS | codes[within_words]).astype(np.uint64)
        self.hashes: Hashes = np.add.reduceat(scramble(characters), starts)

        # A polynomial hash of every prefix, from which that of any n-gram follows by a subtraction.
        self._prefixes = np.zeros(len(starts) + 1, np.uint64)
        np.cumsum(self.hashes * _powers(_BASE, len(starts)), out=self._prefixes[1:])
        self._inverse_powers = _powers(_INVERSE_BASE, len(starts))

    def __len__(self) -> int:
        return len(self.hashes)

    def line_numbers(self) -> NDArray[np.intp]:
        """Of each word, from 0."""
        return np.flatnonzero(self._codes == ord("\n")).searchsorted(self._starts)

    def ngrams(self, n: int) -> Hashes:
        """A hash for each run of n words. A shorter text is one n-gram, and one without words has none."""
        n = min(n, len(self))
        if n == 0:
            return self.hashes
        return (self._prefixes[n:] - self._prefixes[:-n]) * self._inverse_powers[: len(self) - n + 1]


def is_among(hashes: Hashes, ordered: Hashes) -> NDArray[np.bool_]:
    """`np.isin` would sort the second array again in each call."""
    if len(ordered) == 0:
        return np.zeros(len(hashes), bool)
    return ordered.take(ordered.searchsorted(hashes), mode="clip") == hashes
