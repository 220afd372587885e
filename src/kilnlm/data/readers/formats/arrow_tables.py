"""Parquet and Arrow, a few rows at a time and only the columns that are needed."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from kilnlm.config.data import ReadOptions
from kilnlm.data.readers.formats.conversation_records import MESSAGE_LISTS, to_conversation
from kilnlm.data.readers.formats.fields import (
    TOKEN_COLUMNS,
    TextField,
    choose_field,
    may_be_conversations,
    to_text,
    to_token_row,
    values_at,
)
from kilnlm.data.readers.records import INPUT_IDS, Location, Record
from kilnlm.data.readers.text_share import TextTally
from kilnlm.runtime.errors import UserError, first_line

_BATCH_BYTES = 1 << 22  # so that long rows come in small batches
_BATCH_ROWS = 256
_TALLIED_ROW_GROUPS = 6  # of a Parquet file
_TALLIED_ROWS = 100  # in a row, at the start of a row group or a file
_MIN_TALLIED_ROWS = 16
_TALLIED_BYTES = 1 << 15  # of a row group, as Python objects, unless that is too few rows
_ROWS_PER_PAGE = 1024  # writers test a page's size this often, and a page is decoded whole
_MAX_SAMPLED_PAGE_BYTES = 1 << 25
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
    except MemoryError:  # a damaged length asks for any amount
        raise UserError(
            f"{name} is damaged, or has a record batch too large for memory. Write it again."
        ) from None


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


def choose_column(file: IO[bytes], name: str, options: ReadOptions) -> TextField:
    with _open(file, name) as (reader, schema):
        holds_text = {column.name: _is_text(column.type) for column in schema}
        paths = [path for column in schema for path in _text_paths(column)]
        lists = [name for name in holds_text if holds_text[name] and name.strip().lower() in MESSAGE_LISTS]
        head = _first_cells(reader, lists) if lists and may_be_conversations(options) else b""
    return choose_field(holds_text, options, name, lambda: paths, head)


def _first_cells(reader: Any, columns: list[str]) -> bytes:
    if isinstance(reader, pq.ParquetFile):
        batches = reader.iter_batches(_MIN_TALLIED_ROWS, columns=columns, use_threads=False)
    elif isinstance(reader, pa.ipc.RecordBatchFileReader):
        batches = map(reader.get_batch, range(reader.num_record_batches))
    else:
        batches = reader
    for batch in batches:
        batch.validate(full=True)
        rows = batch.slice(0, _MIN_TALLIED_ROWS)
        return "".join(cell or "" for name in columns for cell in rows[name].to_pylist()).encode()
    return b""


def list_text_columns(file: IO[bytes], name: str) -> list[str]:
    with _open(file, name) as (_, schema):
        return [path for column in schema for path in _text_paths(column)]


def _rows_per_batch(group: pq.RowGroupMetaData) -> int:
    return int(min(_BATCH_ROWS, 1 + _BATCH_BYTES * group.num_rows // max(group.total_byte_size, 1)))


def _text_type(kind: pa.DataType) -> pa.DataType | None:
    """Without its leaves that are not strings: an image is large, and Python has no value for some dates."""
    if pa.types.is_struct(kind):
        children = [(child.name, text) for child in kind if (text := _text_type(child.type)) is not None]
        return pa.struct(children) if children else None
    if pa.types.is_nested(kind) and hasattr(kind, "value_type"):
        item = _text_type(kind.value_type)
        if item is None:
            return None
        return kind if item == kind.value_type and not pa.types.is_map(kind) else pa.large_list(item)
    return kind if _is_text(kind) else None


def _only_text(batch: pa.RecordBatch, field: str) -> pa.RecordBatch:
    columns = {}
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        kind = column.type if name == field and column.type in _BYTES_TYPES else _text_type(column.type)
        if kind is not None:
            columns[name] = column if kind == column.type else column.cast(kind)
    return pa.RecordBatch.from_pydict(columns)


def _tally_rows(batch: pa.RecordBatch, row: int, tally: TextTally) -> int:
    """From `row` on, at the tally's stride. Returns where that leads in the next batch."""
    last = min(len(batch), row + _TALLIED_ROWS) if tally.stride == 1 else len(batch)
    try:
        if row < last:
            batch = batch.select(
                [
                    at
                    for at, column in enumerate(batch.schema)
                    if _text_paths(column) or column.name == tally.field
                ]
            )
            batch.validate(full=True)
            batch = _only_text(batch, tally.field)
        while row < min(last, len(batch)):  # a batch without text has no rows left
            row += tally.add_and_stride(batch.slice(row, 1).to_pylist()[0])
    except (pa.ArrowException, ValueError):  # damage
        return 0
    return max(0, row - len(batch))


def _tally_row_group(reader: pq.ParquetFile, index: int, first: pa.RecordBatch, tally: TextTally) -> None:
    """Its other strings are read only where the first batch shows that they may hold most of the text.

    The footer has each column's size too, but pyarrow aborts the process if that part of it is damaged.
    """
    group = reader.metadata.row_group(index)
    # Damage, which may lie in a column that is not read.
    with suppress(pa.ArrowException, OSError, ValueError):
        if 2 * first.nbytes * group.num_rows < group.total_byte_size * len(first):
            leaves = [
                leaf.path
                for leaf in reader.schema
                if leaf.logical_type.type == "STRING" or leaf.path == tally.field
            ]
            page_bytes = group.total_byte_size * min(1, _ROWS_PER_PAGE / group.num_rows)
            if tally.is_guessed or page_bytes <= _MAX_SAMPLED_PAGE_BYTES:
                rows = min(_TALLIED_ROWS, _rows_per_batch(group))
                first = next(reader.iter_batches(rows, [index], leaves, use_threads=False), first)
            elif len(leaves) > 1:
                tally.has_unsampled_fields = True
        sample = _only_text(first, tally.field)
        rows = _TALLIED_BYTES * len(sample) // max(sample.nbytes, 1)
        for row in sample.slice(0, min(_TALLIED_ROWS, max(_MIN_TALLIED_ROWS, rows))).to_pylist():
            tally.add(row)


def read_arrow(file: IO[bytes], size: int, field: TextField, location: Location) -> Iterator[Record]:
    def batches(reader: Any, columns: list[str]) -> Iterator[tuple[pa.RecordBatch, float]]:
        """Each with the fraction of the file read at its end."""
        if isinstance(reader, pq.ParquetFile):
            for index in range(reader.num_row_groups):
                rows = _rows_per_batch(reader.metadata.row_group(index))
                is_tallied = index % (1 + reader.num_row_groups // _TALLIED_ROW_GROUPS) == 0
                for number, batch in enumerate(
                    reader.iter_batches(rows, [index], columns, use_threads=False)
                ):
                    if location.tally and is_tallied and number == 0:
                        _tally_row_group(reader, index, batch, location.tally)
                    yield batch, (location.number + len(batch)) / reader.metadata.num_rows
        elif isinstance(reader, pa.ipc.RecordBatchFileReader):
            for index in range(reader.num_record_batches):
                yield reader.get_batch(index), (index + 1) / reader.num_record_batches
        else:
            yield from ((batch, file.tell() / size) for batch in reader)

    start, end, first_row, rows = 0.0, 0.0, 0, 1  # of the current batch, within which progress is linear
    tallied_row = 0
    location.unit = "row"
    location.fraction = lambda: start + (end - start) * (location.number - first_row) / rows
    with _open(file, location.name) as (reader, schema):
        columns = _columns_to_read(schema, field)
        for batch, fraction in batches(reader, columns):
            start, end = end, fraction
            first_row, rows = location.number, max(len(batch), 1)
            selected = batch.select([batch.schema.names.index(name) for name in columns])
            if not isinstance(reader, pq.ParquetFile):
                selected.validate(full=True)  # Arrow trusts the file's offsets, and crashes on damaged ones
                if location.tally:
                    tallied_row = _tally_rows(batch, tallied_row, location.tally)
            for at in range(0, len(batch), _BATCH_ROWS):
                part = selected.slice(at, _BATCH_ROWS)
                if field.name == INPUT_IDS:
                    yield from _token_rows(part, location)
                elif field.conversation:
                    yield from _conversations(part, field, location)
                else:
                    yield from (
                        _nested_texts(part, field.name, location)
                        if field.is_nested
                        else _texts(part[0], location)
                    )


def _columns_to_read(schema: pa.Schema, field: TextField) -> list[str]:
    if field.name == INPUT_IDS:
        return [name for name in TOKEN_COLUMNS if name in schema.names]
    if field.conversation:
        return [name for _, name in field.conversation]
    if field.is_nested:
        return [column.name for column in schema if field.name in _text_paths(column)]
    return [field.name]


def _nested_texts(batch: pa.RecordBatch, path: str, location: Location) -> Iterator[Record]:
    for cell in _only_text(batch, path)[0]:
        location.number += 1
        try:
            yield to_text(values_at({batch.schema.names[0]: cell.as_py()}, path), location)
        except UnicodeDecodeError:
            yield location.skip("invalid Unicode")


def _conversations(batch: pa.RecordBatch, field: TextField, location: Location) -> Iterator[Record]:
    for index in range(len(batch)):
        location.number += 1
        try:
            yield to_conversation(batch.slice(index, 1).to_pylist()[0], field.conversation, location)
        except UnicodeDecodeError:
            yield location.skip("invalid Unicode")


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
