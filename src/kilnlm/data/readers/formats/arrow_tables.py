"""Parquet and Arrow, a few rows at a time and only the columns that are needed."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from kilnlm.data.readers.formats.fields import (
    TOKEN_COLUMNS,
    TextField,
    choose_field,
    to_text,
    to_token_row,
    values_at,
)
from kilnlm.data.readers.records import INPUT_IDS, Location, Record
from kilnlm.data.readers.text_share import TextTally
from kilnlm.runtime.errors import UserError, first_line

_BATCH_BYTES = 1 << 22  # so that long rows come in small batches
_BATCH_ROWS = 256
_SAMPLED_ROW_GROUPS = 6
_BYTES_TYPES = (pa.binary(), pa.large_binary(), pa.binary_view())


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


def _text_paths(column: pa.Field) -> list[str]:
    """The dotted paths of the strings in a column, through its structs and lists."""
    kind = column.type
    while pa.types.is_nested(kind) and hasattr(kind, "value_type"):
        kind = kind.value_type
    if pa.types.is_struct(kind):
        return [f"{column.name}.{path}" for child in kind for path in _text_paths(child)]
    return [column.name] if _is_text(kind) else []


def choose_column(file: IO[bytes], name: str, wanted: str | None) -> TextField:
    with _open(file, name) as (_, schema):
        holds_text = {column.name: _is_text(column.type) for column in schema}
        paths = [path for column in schema for path in _text_paths(column)]
    return choose_field(holds_text, wanted, name, lambda: paths)


def _rows_per_batch(group: pq.RowGroupMetaData) -> int:
    return int(min(_BATCH_ROWS, 1 + _BATCH_BYTES * group.num_rows // max(group.total_byte_size, 1)))


def _add_rows(tally: TextTally, batch: pa.RecordBatch) -> None:
    with suppress(ValueError, OverflowError):  # invalid Unicode, or a date that Python has no value for
        for row in batch.to_pylist():
            tally.add(row)


def _tally_arrow(batch: pa.RecordBatch, columns: list[int], tally: TextTally) -> None:
    """Some rows from the start of each batch."""
    rows = min(_BATCH_ROWS, 1 + len(batch) // tally.stride)
    with suppress(pa.ArrowInvalid):  # damage in a column that is not read
        batch = batch.select(columns)
        batch.validate(full=True)
        _add_rows(tally, batch.slice(0, rows))


def _tally_parquet(reader: pq.ParquetFile, names: list[str], tally: TextTally) -> None:
    """The footer gives each column's size, so the others are read only where they may hold most of the text."""
    groups = [reader.metadata.row_group(index) for index in range(reader.num_row_groups)]
    sampled = range(0, len(groups), 1 + len(groups) // _SAMPLED_ROW_GROUPS)
    chunks = [groups[index].column(at) for index in sampled for at in range(groups[index].num_columns)]
    strings = [chunk for chunk in chunks if chunk.physical_type == "BYTE_ARRAY"]
    taken = sum(chunk.total_uncompressed_size for chunk in strings if chunk.path_in_schema == tally.field)
    if 2 * taken >= sum(chunk.total_uncompressed_size for chunk in strings):
        sampled = sampled[: 1 if tally.is_guessed else 0]  # it may still be a label
    for index in sampled:
        batches = reader.iter_batches(_rows_per_batch(groups[index]), [index], names, use_threads=False)
        for batch in islice(batches, 1):
            _add_rows(tally, batch)


def read_arrow(file: IO[bytes], size: int, field: TextField, location: Location) -> Iterator[Record]:
    def batches(reader: Any, columns: list[str]) -> Iterator[tuple[pa.RecordBatch, float]]:
        """Each with the fraction of the file read at its end."""
        if isinstance(reader, pq.ParquetFile):
            for index in range(reader.num_row_groups):
                rows = _rows_per_batch(reader.metadata.row_group(index))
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
        is_parquet = isinstance(reader, pq.ParquetFile)
        columns = _columns_to_read(schema, field)
        tally = location.tally
        tallied = [
            at for at, column in enumerate(schema) if _text_paths(column) or column.type in _BYTES_TYPES
        ]
        if tally and is_parquet:
            _tally_parquet(reader, [schema.names[at] for at in tallied], tally)
        for batch, fraction in batches(reader, columns):
            start, end = end, fraction
            first_row, rows = location.number, max(len(batch), 1)
            selected = batch.select([batch.schema.names.index(name) for name in columns])
            if not is_parquet:
                selected.validate(full=True)  # Arrow trusts the file's offsets, and crashes on damaged ones
            if tally and not is_parquet:
                _tally_arrow(batch, tallied, tally)
            for at in range(0, len(batch), _BATCH_ROWS):
                part = selected.slice(at, _BATCH_ROWS)
                if field.name == INPUT_IDS:
                    yield from _token_rows(part, location)
                else:
                    yield from (
                        _nested_texts(part, field.name, location)
                        if field.is_nested
                        else _texts(part[0], location)
                    )


def _columns_to_read(schema: pa.Schema, field: TextField) -> list[str]:
    if field.name == INPUT_IDS:
        return [name for name in TOKEN_COLUMNS if name in schema.names]
    if field.is_nested:
        return [column.name for column in schema if field.name in _text_paths(column)]
    return [field.name]


def _nested_texts(batch: pa.RecordBatch, path: str, location: Location) -> Iterator[Record]:
    for cell in batch[0]:
        location.number += 1
        try:
            yield to_text(values_at({batch.schema.names[0]: cell.as_py()}, path), location)
        except (ValueError, OverflowError) as error:  # the latter for a date beside the text
            yield location.skip("invalid Unicode" if isinstance(error, UnicodeDecodeError) else "not text")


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
