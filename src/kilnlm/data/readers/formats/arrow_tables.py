"""Parquet and Arrow, a few rows at a time and only the columns that are needed."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from kilnlm.data.readers.formats.fields import TOKEN_COLUMNS, to_text, to_token_row
from kilnlm.data.readers.records import INPUT_IDS, Location, Record
from kilnlm.runtime.errors import UserError, first_line

_BATCH_BYTES = 1 << 22  # so that long rows come in small batches
_BATCH_ROWS = 256


@contextmanager
def _open(file: IO[bytes], name: str) -> Iterator[tuple[Any, pa.Schema]]:
    file.seek(0)
    magic = file.read(4)
    file.seek(0)
    try:
        if magic == b"PAR1":  # buffered, or each column of a row group is loaded whole
            reader = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            yield reader, reader.schema_arrow
        else:
            open_ipc = pa.ipc.open_file if magic == b"ARRO" else pa.ipc.open_stream
            reader = open_ipc(file, options=pa.ipc.IpcReadOptions(use_threads=False))
            yield reader, reader.schema
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise UserError(f"{name} is truncated or damaged ({first_line(error)}). Download it again.") from None


def _is_text(kind: pa.DataType) -> bool:
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def list_columns(file: IO[bytes], name: str) -> dict[str, bool]:
    """Each with whether it holds text."""
    with _open(file, name) as (_, schema):
        return {column.name: _is_text(column.type) for column in schema}


def read_arrow(file: IO[bytes], size: int, field: str, location: Location) -> Iterator[Record]:
    def batches(reader: Any, columns: list[str]) -> Iterator[tuple[pa.RecordBatch, float]]:
        """Each with the fraction of the file read at its end."""
        if isinstance(reader, pq.ParquetFile):
            for index in range(reader.num_row_groups):
                group = reader.metadata.row_group(index)
                rows = min(_BATCH_ROWS, 1 + _BATCH_BYTES * group.num_rows // max(group.total_byte_size, 1))
                for batch in reader.iter_batches(rows, [index], columns, use_threads=False):
                    yield batch, (location.number + len(batch)) / reader.metadata.num_rows
        elif isinstance(reader, pa.ipc.RecordBatchFileReader):
            for index in range(reader.num_record_batches):
                yield reader.get_batch(index), (index + 1) / reader.num_record_batches
        else:
            yield from ((batch, file.tell() / size) for batch in reader)

    start, end, first_row, rows = 0.0, 0.0, 0, 1  # of the current batch, within which progress is linear
    location.unit = "row"
    location.fraction = lambda: start + (end - start) * (location.number - first_row) / rows
    with _open(file, location.name) as (reader, schema):
        columns = [name for name in TOKEN_COLUMNS if name in schema.names] if field == INPUT_IDS else [field]
        for batch, fraction in batches(reader, columns):
            start, end = end, fraction
            first_row, rows = location.number, max(len(batch), 1)
            batch = batch.select([batch.schema.names.index(name) for name in columns])
            if not isinstance(reader, pq.ParquetFile):
                batch.validate(full=True)  # Arrow trusts the file's offsets, and crashes on damaged ones
            for at in range(0, len(batch), _BATCH_ROWS):
                part = batch.slice(at, _BATCH_ROWS)
                yield from _token_rows(part, location) if field == INPUT_IDS else _texts(part[0], location)


def _token_rows(batch: pa.RecordBatch, location: Location) -> Iterator[Record]:
    names = batch.schema.names
    for cells in zip(*batch.columns, strict=True):
        location.number += 1
        row = {}
        for name, cell in zip(names, cells, strict=True):
            if isinstance(cell, pa.ListScalar) and cell.is_valid:  # NumPy spares a Python object per id
                is_nested = pa.types.is_nested(cell.values.type)
                row[name] = cell.as_py() if is_nested else cell.values.to_numpy(zero_copy_only=False)
        yield to_token_row(row, location)


def _texts(column: pa.Array, location: Location) -> Iterator[Record]:
    try:
        values = column.to_pylist()
    except UnicodeDecodeError:  # read as bytes, only the invalid rows are lost; 0 stands for "not text"
        values = column.cast(pa.large_binary()).to_pylist() if _is_text(column.type) else [0] * len(column)
    for value in values:
        location.number += 1
        yield value if type(value) is str else to_text(value, location)
