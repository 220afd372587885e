"""What holds for every format."""

import gzip
import subprocess
import sys
import tracemalloc
from itertools import islice, pairwise

import pytest
from data.readers.reading import (
    CODECS,
    FORMATS,
    TEXTS,
    as_json_lines,
    inputs,
    prose,
    read,
    rows,
    write,
)

from kilnlm.data.readers.formats.text_io import zstd
from kilnlm.data.readers.records import PIECE_CHARS, LongText
from kilnlm.runtime.errors import UserError


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("name", ["data", "data.txt"])
def test_formats_are_recognised_by_content(tmp_path, form, name):
    assert read(write(tmp_path / name, FORMATS[form](rows(TEXTS)))) == TEXTS


@pytest.mark.parametrize("form", ["parquet", "arrow stream", "arrow file", "array"])
def test_a_file_cut_in_half_is_an_error(tmp_path, form):
    data = FORMATS[form](rows(prose(400)))
    with pytest.raises(UserError, match=r"cut\.json.*truncated"):
        read(write(tmp_path / "cut.json", data[: len(data) // 2]))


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
    pack = {"zstd": zstd.compress, "gzip": lambda data: gzip.compress(data, 1), None: bytes}[codec]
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


def test_reading_json_lines_imports_nothing_heavy(tmp_path):
    script = (
        "import sys; from kilnlm.config.data import Source;"
        "from kilnlm.data.readers.discovery import find_inputs;"
        "print(*find_inputs(Source(path=sys.argv[1]))[0].records(),"
        "{'torch', 'pyarrow', 'datasets', 'huggingface_hub'} & set(sys.modules))"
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
