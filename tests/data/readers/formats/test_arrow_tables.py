import io
import random
import struct

import pyarrow as pa
import pyarrow.feather
import pytest
from data.readers.reading import FORMATS, as_parquet, inputs, prose, read, rows, warnings, write

from kilnlm.config.data import Source
from kilnlm.data.readers.file_input import FileInput
from kilnlm.data.readers.reading_checks import check_reading
from kilnlm.data.readers.records import Skipped
from kilnlm.runtime.errors import UserError


def test_a_damaged_arrow_file_does_not_crash_the_process(tmp_path):
    data = FORMATS["arrow stream"](rows(["abc", "defg"]))
    damaged = data.replace(struct.pack("<3i", 0, 3, 7), struct.pack("<3i", 0, 1 << 30, 7))
    with pytest.raises(UserError, match="damaged"):
        read(write(tmp_path / "data", damaged))


def test_a_parquet_row_group_is_not_loaded_whole(tmp_path):
    records = rows(f"{number} " + "word " * 400 for number in range(20_000))
    path = write(tmp_path / "data", as_parquet(records, compression="none", use_dictionary=False))
    before = pa.total_allocated_bytes()
    peak = max(pa.total_allocated_bytes() for _ in inputs(path)[0].records())
    assert peak - before < path.stat().st_size / 3


def test_invalid_utf8_and_nulls_in_parquet_are_skipped(tmp_path):
    column = pa.array([b"good", b"bad \xff", None], pa.binary()).view(pa.string())
    pa.parquet.write_table(pa.table({"text": column}), tmp_path / "data")
    assert read(tmp_path / "data") == [
        "good",
        Skipped("invalid Unicode", f"{tmp_path}/data, row 2", bad=True),
        Skipped("empty", f"{tmp_path}/data, row 3", bad=False),
    ]


class CountedReads(io.BytesIO):
    bytes_read = 0

    def read(self, size=-1):
        data = super().read(size)
        CountedReads.bytes_read += len(data)
        return data


@pytest.mark.parametrize(
    ("field", "side"),
    [
        ("text", lambda data: {"bytes": data, "path": "a.jpg"}),
        ("caption", lambda data: {"bytes": data, "path": "a.jpg"}),
        ("text", lambda data: f"<html>{data.hex() * 20}"),
    ],
    ids=["image", "image beside a guess", "html"],
)
def test_large_side_columns_of_parquet_are_not_downloaded(field, side):
    texts, random_bytes = prose(100), random.Random(0).randbytes
    data = as_parquet([{field: text, "side": side(random_bytes(10_000))} for text in texts])
    source, CountedReads.bytes_read = Source(path="a"), 0
    file = FileInput("a", len(data), "", lambda: CountedReads(data), source)
    check_reading([file], source)
    assert (list(file.records()), warnings()) == (texts, [])
    assert 0 < CountedReads.bytes_read < len(data) / 2


@pytest.mark.parametrize("write_table", [pa.parquet.write_table, pa.feather.write_feather])
@pytest.mark.parametrize("as_list", [pa.list_, lambda item: pa.list_(item, 1)], ids=["list", "fixed"])
def test_a_date_that_python_cannot_hold_does_not_hide_the_text_beside_it(tmp_path, write_table, as_list):
    texts = prose(20)
    kind = as_list(pa.struct([("at", pa.timestamp("ms", "Mars/Tharsis")), ("said", pa.string())]))
    turns = pa.array([[{"at": 0, "said": text}] for text in texts], kind)
    write_table(pa.table({"text": ["A title"] * 20, "turns": turns}), tmp_path / "data")
    with pytest.raises(UserError, match=r"'turns\.said' holds"):
        inputs(tmp_path / "data")
    assert read(tmp_path / "data", text_field="turns.said") == texts
