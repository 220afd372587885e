"""What holds for every format."""

import bz2
import gzip
import lzma
import random
import struct
import subprocess
import sys
import tracemalloc
from itertools import islice, pairwise

import pyarrow as pa
import pytest
import zstandard
from data.readers.reading import (
    FORMATS,
    TEXT_FORMATS,
    TEXTS,
    as_json_lines,
    as_parquet,
    inputs,
    read,
    rows,
    write,
)

from kilnlm.data.readers import PIECE_CHARS, LongText, Skipped
from kilnlm.runtime.errors import UserError


def zstd_long(data):
    """As `zstd --long=31` writes from a pipe: the size is unknown, so the frame asks for the whole window."""
    frame = bytearray(zstandard.ZstdCompressor(write_content_size=False).compress(data))
    frame[5] = (31 - 10) << 3
    return bytes(frame)


CODECS = {"gzip": gzip.compress, "zstd": zstd_long, "bzip2": bz2.compress, "xz": lzma.compress}


def prose(documents, words=40):
    choose = random.Random(0).choices
    vocabulary = [f"wörd{number}" for number in range(500)]
    return [" ".join(choose(vocabulary, k=words)) for _ in range(documents)]


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("name", ["data", "data.txt"])
def test_formats_are_recognised_by_content(tmp_path, form, name):
    assert read(write(tmp_path / name, FORMATS[form](rows(TEXTS)))) == TEXTS


@pytest.mark.parametrize("form", TEXT_FORMATS)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_windows_and_mac_files_read_like_clean_ones(tmp_path, form, encoding, newline):
    text = TEXT_FORMATS[form](rows(TEXTS)).decode().replace("\r\n", "\n").replace("\n", newline)
    assert read(write(tmp_path / "data", text.encode(encoding))) == TEXTS


@pytest.mark.parametrize("form", ["jsonl", "indented array", "csv", "separated"])
def test_another_encoding_is_refused_until_it_is_named(tmp_path, form):
    texts = ["café crème", "naïve", "plain", "Müller"]
    path = write(tmp_path / "data", TEXT_FORMATS[form](rows(texts)).decode().encode("cp1252"))
    with pytest.raises(UserError, match=r"line \d.*data\.encoding"):
        read(path)
    assert read(path, encoding="cp1252") == texts
    with pytest.raises(UserError, match="not a text encoding"):
        read(path, encoding="hex")


@pytest.mark.parametrize("codec", CODECS)
def test_every_frame_of_an_archive_is_read(tmp_path, codec):
    data = as_json_lines(rows(TEXTS))
    frames = [CODECS[codec](part) for part in (data[:30], b"", data[30:])]
    assert read(write(tmp_path / "data.json", b"".join(frames) + bytes(8))) == TEXTS


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("harm", ["half", "last byte", "zeroed"])
def test_a_harmed_archive_is_an_error_that_names_it(tmp_path, codec, harm):
    data = CODECS[codec](as_json_lines(rows(prose(50))))
    data = {
        "half": data[: len(data) // 2],
        "last byte": data[:-1],
        "zeroed": data[:12] + bytes(99) + data[111:],
    }
    with pytest.raises(UserError, match=r"shard\.bin is a (truncated|damaged) " + codec):
        read(write(tmp_path / "shard.bin", data[harm]))


@pytest.mark.parametrize("form", ["parquet", "arrow stream", "arrow file", "array"])
def test_a_file_cut_in_half_is_an_error(tmp_path, form):
    data = FORMATS[form](rows(prose(400)))
    with pytest.raises(UserError, match=r"cut\.json.*truncated"):
        read(write(tmp_path / "cut.json", data[: len(data) // 2]))


def test_a_damaged_arrow_file_does_not_crash_the_process(tmp_path):
    data = FORMATS["arrow stream"](rows(["abc", "defg"]))
    damaged = data.replace(struct.pack("<3i", 0, 3, 7), struct.pack("<3i", 0, 1 << 30, 7))
    with pytest.raises(UserError, match="damaged"):
        read(write(tmp_path / "data", damaged))


@pytest.mark.parametrize("form", [form for form in FORMATS if form != "separated"])
def test_the_text_field_is_found_or_the_fields_are_listed(tmp_path, form):
    def read_columns(names, **options):
        records = [{"n": n} | {name: f"{name} {n}" for name in names} for n in range(2)]
        suffix = "csv" if form in ("csv", "tsv", "semicolons") else "json"
        return read(write(tmp_path / f"data.{suffix}", FORMATS[form](records)), **options)

    assert read_columns(["url", "Raw_Content"]) == ["Raw_Content 0", "Raw_Content 1"]
    assert read_columns(["story"]) == ["story 0", "story 1"]
    assert read_columns(["text", "Body"], text_field="body") == ["Body 0", "Body 1"]
    for names in (["title", "body"], ["text", "content"], ["url"]):
        with pytest.raises(UserError, match=rf"fields are: n, {', '.join(names)}\..*data\.text_field"):
            read_columns(names)
    with pytest.raises(UserError, match=r"no field 'txet'.*n, text.*Did you mean text"):
        read_columns(["text"], text_field="txet")


@pytest.mark.parametrize("form", FORMATS)
def test_blank_and_short_documents_are_skipped_but_not_bad(tmp_path, form):
    path = write(tmp_path / "data", FORMATS[form](rows(["long enough", " ", "short", "sixsix"])))
    first, blank, short, last = read(path, min_chars=6)
    assert (first, last) == ("long enough", "sixsix")
    assert [(one.reason, one.bad) for one in (blank, short)] == [("empty", False), ("too short", False)]


@pytest.mark.parametrize("form", FORMATS)
def test_a_long_document_comes_in_pieces_that_may_be_left_unread(tmp_path, form):
    texts = ["before", ('é "x" 😀\\\n' + "word " * 40) * 21_000 + "end", "after"]
    path = write(tmp_path / "data", FORMATS[form](rows(texts)))
    assert read(path) == texts
    before, long, after = inputs(path)[0].records()
    assert (before, type(long), after) == ("before", LongText, "after")


@pytest.mark.parametrize(
    ("form", "codec"), [(form, None) for form in FORMATS] + [("jsonl", codec) for codec in CODECS]
)
@pytest.mark.parametrize("documents", [40, 2000])
def test_the_fraction_read_follows_the_records(tmp_path, form, codec, documents):
    data = FORMATS[form](rows(prose(documents)))
    (file,) = inputs(write(tmp_path / "data", CODECS[codec](data) if codec else data))
    fractions = [file.fraction_read() for _ in file.records()]
    assert file.fraction_read() == 1
    assert all(a < b for a, b in pairwise(fractions))
    assert fractions == pytest.approx([(n + 1) / documents for n in range(documents)], abs=0.06)
    again = file.records()
    assert file.fraction_read() == 0
    list(islice(again, 25))
    assert file.fraction_read() == fractions[24]


@pytest.mark.parametrize(
    ("form", "codec"), [("separated", None), ("separated", "zstd"), ("jsonl", None), ("array", "gzip")]
)
def test_one_huge_document_takes_little_memory_and_shows_progress(tmp_path, form, codec):
    length = 32 * PIECE_CHARS
    start, end = FORMATS[form](rows(["@"])).split(b"@")
    text = "".join(prose(200)).replace("ö", "o").encode()[: 1 << 15] * (length >> 15)
    pack = {"zstd": zstandard.compress, "gzip": lambda data: gzip.compress(data, 1), None: bytes}[codec]
    path = write(tmp_path / "data", pack(start + text + end))
    tracemalloc.start()
    try:
        (file,) = inputs(path)
        steps = [(len(piece), file.fraction_read()) for one in file.records() for piece in one.pieces]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert sum(size for size, _ in steps) == length
    assert peak < 24e6
    if codec != "zstd":  # which stores the repeats in no space at all
        assert steps[len(steps) // 2][1] == pytest.approx(0.5, abs=0.1)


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


def test_reading_json_lines_imports_nothing_heavy(tmp_path):
    script = (
        "import sys; from kilnlm.config.data import Source; from kilnlm.data.readers import find_inputs;"
        "print(*find_inputs(Source(path=sys.argv[1]))[0].records(),"
        "{'torch', 'pyarrow', 'datasets', 'huggingface_hub', 'zstandard'} & set(sys.modules))"
    )
    path = write(tmp_path / "data", as_json_lines(rows(["hello"])))
    assert subprocess.check_output([sys.executable, "-c", script, path], text=True) == "hello set()\n"


def test_real_text_is_read_whole(real_data):
    pages = read(real_data / "pydocs" / "train.jsonl.gz")
    assert (len(pages), len("".join(pages).encode())) == (477, 10_228_433)
    assert read(real_data / "tinyshakespeare.txt") == [(real_data / "tinyshakespeare.txt").read_text()]
    articles = read(real_data / "wikitext-2-valid.txt", join_articles=True)
    assert len(articles) == 60
    assert " \n" + "".join(articles) == (real_data / "wikitext-2-valid.txt").read_text()
