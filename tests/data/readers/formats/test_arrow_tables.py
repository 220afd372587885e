import struct

import pyarrow as pa
import pytest
from data.readers.reading import FORMATS, as_parquet, inputs, read, rows, write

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
