"""One file of a source, local or remote, read on its own."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import IO, Protocol

from kilnlm.config.data import Source
from kilnlm.data.readers.documents import documents, join_articles, limit_bad
from kilnlm.data.readers.json_records import JsonReader
from kilnlm.data.readers.layout import Layout, find_layout
from kilnlm.data.readers.notices import say_once
from kilnlm.data.readers.place import Place, reading
from kilnlm.data.readers.plain import read_plain
from kilnlm.data.readers.records import Record
from kilnlm.data.readers.stream import TextStream
from kilnlm.data.readers.tables import read_table
from kilnlm.runtime.errors import UserError


class Input(Protocol):
    @property
    def name(self) -> str:
        """For messages."""

    @property
    def size(self) -> int | None:
        """The stored bytes."""

    @property
    def stamp(self) -> str:
        """Changes whenever the content may have."""

    def records(self) -> Iterator[Record]:
        """From the start, and the same each time."""

    def fraction_read(self) -> float:
        """The share behind the records, and the pieces of a long one, yielded so far; 1 after the end."""


class FileInput:
    def __init__(
        self, name: str, size: int, stamp: str, open: Callable[[], IO[bytes]], source: Source
    ) -> None:
        self.name, self.size, self.stamp = name, size, stamp
        self._open, self._source = open, source
        self._layout: Layout | None = None
        self._judged_alone = True
        self._place = Place(name)

    @classmethod
    def local(cls, path: Path, source: Source) -> "FileInput":
        with reading(str(path)):
            stat = path.stat()
        stamp = f"{path.resolve()}:{stat.st_size}:{stat.st_mtime_ns}:{stat.st_ctime_ns}"
        return cls(str(path), stat.st_size, stamp, partial(_open_local, path.absolute()), source)

    def layout(self) -> Layout:
        if self._layout is None:
            with reading(self.name), self._open() as file:
                self._layout = find_layout(file, self.name, self.size, self._source)
        return self._layout

    def read_as_one_text_of_many(self) -> None:
        """Among other texts, this one being unreadable is a skip and not an error."""
        if self.layout().kind != "text":
            self.stamp += ":as text"  # decided by its neighbours, which the stamp does not cover
        self._layout, self._judged_alone = Layout("text"), False

    def fraction_read(self) -> float:
        return min(self._place.fraction(), 1.0)

    def records(self) -> Iterator[Record]:
        self._place = Place(self.name)
        return self._records(self._place)

    def _records(self, place: Place) -> Iterator[Record]:
        source = self._source
        with reading(self.name), self._open() as file:
            layout = self._layout = self._layout or find_layout(file, self.name, self.size, source)
            rows = self._rows(file, layout, place)
            if self._judged_alone or source.max_bad_fraction == 0:
                rows = limit_bad(rows, source.max_bad_fraction, self.name)
            if source.join_articles and layout.kind != "text":
                rows = join_articles(rows)
            yield from documents(rows, source, place)
        place.fraction = lambda: 1.0

    def _rows(self, file: IO[bytes], layout: Layout, place: Place) -> Iterator[Record]:
        if layout.problem:
            raise UserError(layout.problem)
        field = layout.field
        if field and field.guessed and field.name != "text":
            say_once(f"Reading the field {field.name!r} of {self._source.path}, its only one with text.")
        if field and field.passed_over:
            say_once(
                f"Reading the {field.name} of {self._source.path}. To tokenise its text instead, "
                f"set data.text_field to {field.passed_over}."
            )
        if field and layout.kind == "columns":
            from kilnlm.data.readers.columnar import ColumnReader

            return ColumnReader(file, self.size, place).records(field.name)
        stream = TextStream(file, self.name, self.size, self._source.encoding)
        place.fraction = stream.fraction
        if field is None:
            return read_plain(stream, self._source, place)
        if layout.table:
            return read_table(stream, layout.table, field.name, place)
        return JsonReader(stream, place, lines=layout.kind == "json lines").records(field.name)


def _open_local(path: Path) -> IO[bytes]:
    return path.open("rb")
