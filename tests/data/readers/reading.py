"""Write files as users have them, and read them back as lists."""

import bz2
import csv
import gzip
import io
import json
import lzma
import random

import pyarrow as pa
import pyarrow.parquet as pq

from kilnlm.config.data import Source
from kilnlm.data.readers.discovery import find_inputs
from kilnlm.data.readers.formats.text_io import zstd
from kilnlm.data.readers.records import PIECE_CHARS, LongText
from kilnlm.runtime import notices

TEXTS = [
    "The café opened, at last.",
    'She said "hi"; he left.\nSecond line.',
    "日本語 😀",
    "  indented\tcode",
]


def inputs(path, *, validation=False, **options):
    return find_inputs(Source(path=str(path), **options), validation=validation)


def whole(record):
    if not isinstance(record, LongText):
        assert not isinstance(record, str) or len(record) <= PIECE_CHARS
        return record
    pieces = list(record.pieces)
    assert max(map(len, pieces)) <= PIECE_CHARS < sum(map(len, pieces))
    return "".join(pieces)


def read(path, **options):
    """The records. The readers' warnings become notices, as they do once a source is tokenized."""
    records = []
    for file in inputs(path, **options):
        records += map(whole, file.records())
        for message, where in file.take_warnings():
            notices.warn(message.replace("{}", where))
    return records


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def rows(texts, field="text"):
    return [{"id": number, field: text} for number, text in enumerate(texts)]


def as_json_lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records).encode()


def as_csv(records, delimiter=","):
    out = io.StringIO()
    writer = csv.DictWriter(out, records[0], delimiter=delimiter)
    writer.writeheader()
    writer.writerows(records)
    return out.getvalue().encode()


def as_parquet(records, **options):
    out = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(records), out, **options)
    return out.getvalue()


def as_arrow(records, new_writer=pa.ipc.new_stream):
    out, table = io.BytesIO(), pa.Table.from_pylist(records)
    with new_writer(out, table.schema) as writer:
        writer.write_table(table, max_chunksize=300)
    return out.getvalue()


TEXT_FORMATS = {
    "jsonl": as_json_lines,
    "array": lambda records: json.dumps(records).encode(),
    "indented array": lambda records: json.dumps(records, indent=2, ensure_ascii=False).encode(),
    "indented objects": lambda records: "\n".join(json.dumps(one, indent=2) for one in records).encode(),
    "csv": as_csv,
    "semicolons": lambda records: as_csv(records, ";"),
    "tsv": lambda records: as_csv(records, "\t"),
    "separated": lambda records: "".join(one["text"] + "\n<|endoftext|>\n" for one in records).encode(),
}
FORMATS = TEXT_FORMATS | {
    "parquet": lambda records: as_parquet(records, row_group_size=300),
    "arrow stream": as_arrow,
    "arrow file": lambda records: as_arrow(records, pa.ipc.new_file),
}


def zstd_long(data):
    """As `zstd --long=31` writes from a pipe: the size is unknown, so the frame asks for the whole window."""
    options = {zstd.CompressionParameter.content_size_flag: 0}
    frame = bytearray(zstd.compress(data, options=options))
    frame[5] = (31 - 10) << 3
    return bytes(frame)


CODECS = {"gzip": gzip.compress, "zstd": zstd_long, "bzip2": bz2.compress, "xz": lzma.compress}


def prose(documents, words=40):
    choose = random.Random(0).choices
    vocabulary = [f"wörd{number}" for number in range(500)]
    return [" ".join(choose(vocabulary, k=words)) for _ in range(documents)]


def warnings():
    return [notice.text for notice in notices.collected() if notice.level == "warning"]
