"""Parquet and Arrow, a few rows at a time and only the columns that are needed."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from kilnlm.data.readers.fields import IDS, TextField, choose_field
from kilnlm.data.readers.place import Place
from kilnlm.data.readers.records import Record
from kilnlm.data.readers.token_rows import COLUMNS, token_row
from kilnlm.data.readers.unicode import INVALID, decode, is_valid
from kilnlm.runtime.errors import UserError, first_line

_BATCH_BYTES = 1 << 22
_BATCH_ROWS = 256


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise UserError(
            f"{name} is truncated or damaged ({first_line(error)}). Download or write it again."
        ) from None


def _is_text(kind: Any) -> bool:
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def _cell(scalar: Any) -> Any:
    """A list as an array, which spares making an object of each id."""
    if not isinstance(scalar, pa.ListScalar) or not scalar.is_valid:
        return None
    if pa.types.is_nested(scalar.values.type):
        return scalar.as_py()
    return scalar.values.to_numpy(zero_copy_only=False)


def _values(column: Any) -> list[Any]:
    try:
        return column.to_pylist()
    except UnicodeDecodeError:
        return column.cast(pa.large_binary()).to_pylist() if _is_text(column.type) else [0] * len(column)


class ColumnReader:
    def __init__(self, file: IO[bytes], size: int, place: Place) -> None:
        self._file, self._size, self._place = file, size, place
        file.seek(0)
        magic = file.read(4)
        file.seek(0)
        with _explained(place.name):
            if magic == b"PAR1":  # buffered, or each column of a row group is loaded whole
                self._reader = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
                self._schema = self._reader.schema_arrow
            else:
                opener = pa.ipc.open_file if magic == b"ARRO" else pa.ipc.open_stream
                self._reader = opener(file, options=pa.ipc.IpcReadOptions(use_threads=False))
                self._schema = self._reader.schema

    def field(self, wanted: str | None) -> TextField:
        holds_text = {column.name: _is_text(column.type) for column in self._schema}
        return choose_field(holds_text, wanted, self._place.name)

    def _batches(self, columns: list[str]) -> Iterator[tuple[Any, float]]:
        """Each with the share of the file read at its end."""
        reader = self._reader
        if isinstance(reader, pq.ParquetFile):
            done = 0
            for index in range(reader.num_row_groups):
                group = reader.metadata.row_group(index)
                rows = min(_BATCH_ROWS, 1 + _BATCH_BYTES * group.num_rows // max(group.total_byte_size, 1))
                for batch in reader.iter_batches(rows, [index], columns, use_threads=False):
                    done += len(batch)
                    yield batch, done / reader.metadata.num_rows
        elif isinstance(reader, pa.ipc.RecordBatchFileReader):
            for index in range(reader.num_record_batches):
                yield reader.get_batch(index), (index + 1) / reader.num_record_batches
        else:
            for batch in reader:
                yield batch, self._file.tell() / self._size

    def records(self, field: str) -> Iterator[Record]:
        place = self._place
        columns = [name for name in COLUMNS if name in self._schema.names] if field == IDS else [field]
        start, end, first_row, rows = 0.0, 0.0, 0, 1
        place.unit = "row"
        place.fraction = lambda: start + (end - start) * (place.number - first_row) / rows
        with _explained(place.name):
            for batch, fraction in self._batches(columns):
                start, end, first_row, rows = end, fraction, place.number, max(len(batch), 1)
                arrays = [batch.column(batch.schema.names.index(name)) for name in columns]
                if not isinstance(self._reader, pq.ParquetFile):
                    for array in arrays:  # Arrow trusts the file's offsets, and a damaged one would crash it
                        array.validate(full=True)
                for at in range(0, len(batch), _BATCH_ROWS):
                    part = [array[at : at + _BATCH_ROWS] for array in arrays]
                    yield from self._token_rows(part, columns) if field == IDS else self._texts(part[0])

    def _token_rows(self, part: list[Any], columns: list[str]) -> Iterator[Record]:
        for cells in zip(*part, strict=True):
            self._place.number += 1
            yield token_row(dict(zip(columns, map(_cell, cells), strict=True)), self._place)

    def _texts(self, column: Any) -> Iterator[Record]:
        place = self._place
        for value in _values(column):
            place.number += 1
            if isinstance(value, str) or value is None:
                yield value or ""
            elif isinstance(value, bytes):
                yield text if is_valid(text := decode(value)) else place.bad(INVALID)
            elif isinstance(value, list) and all(isinstance(paragraph, str) for paragraph in value):
                yield "\n\n".join(value)
            else:
                yield place.bad("not text")
