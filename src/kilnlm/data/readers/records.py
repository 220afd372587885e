"""What readers yield, and the interface through which they are read."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from kilnlm.data.readers.text_share import TextTally
from kilnlm.tokenizers.chat_template import Message

PIECE_CHARS = 1 << 20
INPUT_IDS = "input_ids"  # the field of pre-tokenized rows


class LongText(NamedTuple):
    """A document in pieces of at most PIECE_CHARS. They can be read once, before the next record."""

    pieces: Iterator[str]


class TokenRow(NamedTuple):
    """A pre-tokenized document, which gets no BOS or EOS. It has a loss mask only if it has labels."""

    ids: NDArray[np.int64]
    loss_mask: NDArray[np.bool_] | None


class Conversation(NamedTuple):
    messages: list[Message]
    where: str

    def as_text(self) -> str:
        """What a chat template makes of it, without its special tokens."""
        return "".join(f"{message.role}\n{message.content}\n" for message in self.messages)


@dataclass(frozen=True, slots=True)
class Skipped:
    reason: str  # a few fixed words, to count by
    where: str
    bad: bool  # unreadable, as opposed to filtered out
    size: int = field(default=0, compare=False)  # about the bytes of text that are lost with it


class ReadWarning(NamedTuple):
    """About text that was kept. It is stored with the tokens, so that a cache hit shows it too."""

    message: str  # with {} where the places go
    where: str


Record = str | LongText | TokenRow | Conversation | Skipped


class Input(Protocol):
    """One file of a source. Cache keys hash its `name`, `size` and `stamp`."""

    name: str
    size: int  # stored bytes
    stamp: str  # changes whenever the content may have

    def records(self) -> Iterator[Record]:
        """From the start, and the same each time: a half-written cache resumes by counting them."""

    def fraction_read(self) -> float:
        """The fraction behind the records, and pieces of a long one, yielded so far."""

    def take_warnings(self) -> list[ReadWarning]:
        """Those about the records yielded since the last call."""


@dataclass(slots=True)
class Location:
    """Where a reader's latest record starts, for messages and progress, and what the reader has noticed."""

    name: str
    unit: str = "line"
    number: int = 0
    fraction: Callable[[], float] = lambda: 0.0
    warnings: list[ReadWarning] = field(default_factory=list)
    tally: TextTally | None = None

    def __str__(self) -> str:
        return f"{self.name}, {self.unit} {self.number}"

    def skip(self, reason: str, *, bad: bool = True, size: int = 0) -> Skipped:
        return Skipped(reason, str(self), bad, size)

    def warn(self, message: str, where: str | None = None) -> None:
        warning = ReadWarning(message, where or str(self))
        if warning not in self.warnings[-1:]:  # a long document is read in pieces
            self.warnings.append(warning)
