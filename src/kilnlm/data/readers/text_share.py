"""How much of a file's text its chosen field holds, measured on a sample of the records.

Ids, URLs, dates, short titles and boilerplate are metadata, and do not count as text left out.
Markup and lists of words count only against a guessed field: beside a named one, they are its other forms.
"""

import re
from collections import Counter
from collections.abc import Container, Iterator, Mapping
from typing import Literal, NamedTuple, get_args

_Kind = Literal["identifier", "word", "phrase", "markup", "sentence"]
_KINDS = get_args(_Kind)
LongStrings = Mapping[str, tuple[str, int]]
"""The start and the length of each string that a placeholder stands for."""

_TAG = re.compile(r"<[!?a-zA-Z][^<>]*+(>|$)")
_SERIALIZED = re.compile(r"""\s*(\{\s*["']|\[\s*[\[{"']|\[[\d\s.,e-]{20}|HTTP/\d)""")  # JSON, or a response
# A number, a date, a hash or a URL.
_IDENTIFIER = re.compile(r"[\d\s.,:/+%eETZ-]*|(?=\D*\d)[\da-fA-F-]{16,}|(?=.*://)\s*\S+\s*")
_SENTENCE_WORDS = 6
_SENTENCE_CHARS = 24  # in a script without spaces
_SEQUENCE_CHARS = 80  # of letters alone, as in DNA; longer than any hash
_CHARS_LOOKED_AT = 200
_MAX_REMEMBERED_VALUES = 10_000
_RECORDS_PER_STRIDE = 64
_MAX_PATHS = 1000
_ANY_KEY = "*"

# A field that has this many rows for each of its one-word values is a label.
_ROWS_PER_LABEL = 10


def string_leaves(record: object, placeholders: Container[str] = ()) -> Iterator[tuple[str, list[str]]]:
    """Each string, or list of strings, with its dotted path.

    Lists add nothing to a path, and keys that are numbers add `*`. A placeholder always comes alone.
    """
    pending = [("", record)]
    while pending:
        path, value = pending.pop()
        if isinstance(value, str):
            yield path, [value]
        elif isinstance(value, dict):
            prefix = f"{path}." if path else ""
            for key, item in reversed(value.items()):
                pending.append((prefix + (_ANY_KEY if path and key.isdigit() else key), item))
        elif isinstance(value, list | tuple) and value and not isinstance(value[0], int | float):
            if set(map(type, value)) == {str} and not (
                placeholders and any(s in placeholders for s in value)
            ):
                yield path, list(value)
            else:
                pending.extend((path, item) for item in reversed(value))
        elif (
            isinstance(value, bytes)
            and "\ufffd" not in value[:_CHARS_LOOKED_AT].decode(errors="replace")[:-1]
        ):
            yield path, [value.decode(errors="replace")]


def _classify(text: str) -> _Kind:
    start = text[:_CHARS_LOOKED_AT]
    words = len(start.split(maxsplit=_SENTENCE_WORDS))
    if _IDENTIFIER.fullmatch(start):
        return "identifier"
    if _TAG.search(start) or _SERIALIZED.match(start):
        return "markup"
    non_ascii = len(start) - len(start.encode("ascii", "ignore"))
    is_unspaced = words == 1 and non_ascii >= _SENTENCE_CHARS / 2
    is_sequence = len(start) >= _SEQUENCE_CHARS and start.isalpha()
    if words >= _SENTENCE_WORDS or non_ascii >= _SENTENCE_CHARS or is_sequence:
        return "sentence"
    return "phrase" if words > 1 or is_unspaced else "word"


class TextShare(NamedTuple):
    taken: int
    left_out: Counter[str]
    """Characters, by path."""
    rival_chars: int
    """All that is left out beside a guessed field, and the largest other field beside a named one."""

    @property
    def fraction_beside_rival(self) -> float:
        return self.taken / (self.taken + self.rival_chars) if self.rival_chars else 1.0

    @property
    def fraction(self) -> float:
        return self.taken / (self.taken + self.left_out.total()) if self.left_out else 1.0

    def describe_left_out(self) -> str:
        """Such as `body holds 95%`."""
        path, chars = self.left_out.most_common(1)[0]
        return f"{path[:_CHARS_LOOKED_AT]!r} holds {chars / (self.taken + self.left_out.total()):.0%}"


class TextTally:
    """The text of some records, by field. With a `stride` above 1, the records thin out along a long file."""

    def __init__(self, field: str, *, is_guessed: bool, stride: int) -> None:
        self.field, self.is_guessed, self.stride = field, is_guessed, stride
        self.records = 0
        self.has_unsampled_fields = False
        self._weight = 1
        self._chars: Counter[tuple[str, _Kind]] = Counter()
        self._distinct_chars: Counter[tuple[str, _Kind]] = Counter()
        self._distinct_values_taken = 0
        self._seen: set[int] = set()

    @property
    def chars(self) -> int:
        return self._chars.total()

    def add_and_stride(self, record: object, long_strings: LongStrings | None = None) -> int:
        """Returns how many records on the next one to add lies."""
        self.add(record, long_strings)
        if self.stride > 1 and self.records % _RECORDS_PER_STRIDE == 0:
            self.stride = 2 * self.stride + 1  # odd, so that records which alternate are all met
            self._weight *= 2
        return self.stride

    def add(self, record: object, long_strings: LongStrings | None = None) -> None:
        self.records += 1
        for path, strings in string_leaves(record, long_strings or ()):
            text = " ".join(strings)
            length = len(text)
            if long_strings and text in long_strings:
                text, length = long_strings[text]
            kind = _classify(text if self.is_guessed or len(strings) == 1 else max(strings, key=len))
            key = (path or self.field, kind)  # a bare string is a document
            if path != self.field and key not in self._chars and len(self._chars) > _MAX_PATHS:
                key = (_ANY_KEY, key[1])
            self._chars[key] += length * self._weight
            value_hash = hash((path, text))
            if value_hash not in self._seen:
                self._distinct_chars[key] += length * self._weight
                self._distinct_values_taken += path == self.field
                if len(self._seen) < _MAX_REMEMBERED_VALUES:
                    self._seen.add(value_hash)

    def _taken(self, *kinds: _Kind) -> int:
        return sum(self._chars[self.field, kind] for kind in kinds)

    def is_label(self) -> bool:
        is_repeated = 0 < self._distinct_values_taken * _ROWS_PER_LABEL <= self.records
        return is_repeated and not self._taken("phrase", "markup", "sentence")

    def is_identifier(self) -> bool:
        return 0 < self._taken("identifier") == self._taken(*_KINDS)

    def share(self) -> TextShare:
        taken = self._taken(*_KINDS)
        counted: set[_Kind] = {"markup", "sentence"} if self.is_guessed else {"sentence"}
        # The rest is metadata beside real text, but not beside a field that has none.
        if not (self._taken("markup", "sentence") or (self._taken("phrase") and not self.is_guessed)):
            counted |= {"phrase", "markup"}
        # A value that repeats, such as a licence, counts only as often as the field's own values repeat.
        repeats = max(taken, 1) / max(sum(self._distinct_chars[self.field, kind] for kind in _KINDS), 1)
        left_out: Counter[str] = Counter()
        for (path, kind), chars in self._chars.items():
            if path != self.field and kind in counted:
                left_out[path] += min(chars, int(self._distinct_chars[path, kind] * repeats))
        rival_chars = left_out.total() if self.is_guessed else max(left_out.values(), default=0)
        return TextShare(taken, +left_out, rival_chars)
