import pytest
from data.readers.reading import FORMATS, as_json_lines, read, rows, warnings, write
from hypothesis import given
from hypothesis import strategies as st

from kilnlm.data.readers.formats import plain_text, text_io
from kilnlm.data.readers.records import Skipped
from kilnlm.runtime.errors import UserError


@pytest.mark.parametrize(
    "text",
    [
        "Well, then\nSo, it goes\nYes, it does\n",
        "Some words, text, more words\nand, so, on\n",
        "[Enter HAMLET]\nTo be.\n",
        "[1] A footnote\n",
        '["Quoted" he said.]\nThe end.\n',
        '{\n  "a": call(),\n}\n',
        '{"a": 1}\nis an object,\nand this\nis prose.\n',
        "{% extends 'base.html' %}\n",
        '"Hello"\n"Goodbye"\n',
        "Title,text\nA list, then\nprose\nmore prose, too\nwith, two, commas\n",
        "text\nabout text\n",
        "PAR1 is a protein.\n",
        "BZh is not bzip2.\n",
        "an inner <|endoftext|> stays\n\n\n",
    ],
)
def test_text_that_resembles_another_format_is_one_document(tmp_path, text):
    assert read(write(tmp_path / "a.txt", text)) == [text]


def test_the_format_can_be_forced(tmp_path):
    assert read(write(tmp_path / "a.jsonl", '{"text": "a"}\n'), format="text") == ['{"text": "a"}\n']
    assert read(write(tmp_path / "a.txt", "n,body\n1,a b\n"), format="csv") == ["a b"]


@pytest.mark.parametrize(
    ("separator", "text", "expected"),
    [
        (None, "<|endoftext|>\na\nb\n <|endoftext|> \n<|endoftext|>\nc\n", ["a\nb", "c\n"]),
        ("*.*", "a\n*.*\nb\n<|endoftext|>\n*.* c\n*.*", ["a", "b\n<|endoftext|>\n*.* c"]),
        ("", "a\nb\n\n \n\nc\n\nd\n", ["a\nb", "c", "d"]),
        ("\\n\\n", "a\n\nb", ["a", "b"]),
        ("\\n", "a\nb\n", ["a", "b"]),
    ],
)
def test_separator_lines_split_a_text(tmp_path, separator, text, expected):
    assert read(write(tmp_path / "a.txt", text), separator=separator) == expected


@given(
    documents=st.lists(st.text("aé \n-", max_size=40).map("a{}a".format), min_size=1, max_size=5),
    chunk=st.integers(6, 20),
)
def test_chunk_boundaries_change_nothing(tmp_path_factory, documents, chunk):
    data = "\n=-=\n".join(documents).replace("\n", "\r\n").encode("utf-16")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plain_text, "READ_BYTES", chunk)
        patch.setattr(text_io, "READ_BYTES", chunk + 95)
        assert read(write(tmp_path_factory.getbasetemp() / "chunks.txt", data), separator="=-=") == documents


@pytest.mark.parametrize("form", ["parquet", "jsonl", "text"])
def test_wikitext_rows_are_joined_into_articles(tmp_path, form):
    articles = [
        " = One = \n\n Words .\n\n = = Part = = \n More .\n\n",
        " = Two = \n End .\n",
        " = Short = \n",
    ]
    lines = ["\n", *"".join(articles).splitlines(keepends=True)]
    data = "".join(lines) if form == "text" else FORMATS[form](rows(line.lstrip("\n") for line in lines))
    *kept, short = read(write(tmp_path / "wiki", data), join_articles=True, min_chars=15)
    assert (kept, short.reason) == (articles[:2], "too short")


def test_bad_rows_are_counted_after_their_article(tmp_path):
    path = write(tmp_path / "wiki", as_json_lines(rows([" = One = ", 5, " Words .", " = Two = "])))
    one, skipped, two = read(path, join_articles=True)
    assert (one, skipped.reason, two) == (" = One = \n Words .\n", "not text", " = Two = \n")


def test_a_little_damage_is_replaced_with_a_warning(tmp_path, capsys):
    assert read(write(tmp_path / "a.txt", "déjà vu ".encode() + b"\xff")) == ["déjà vu \ufffd"]
    assert "a.txt" in capsys.readouterr().err


def test_text_in_another_encoding_is_skipped_or_refused_by_line(tmp_path):
    path = write(tmp_path / "a.txt", b"a\n<|endoftext|>\nb\ncaf\xe9\n<|endoftext|>\nc")
    assert read(path) == ["a", Skipped("invalid Unicode", f"{path}, line 4", bad=True), "c"]
    with pytest.raises(UserError, match=r"a\.txt, line 2.*data\.encoding"):
        read(write(path, b"a\ncaf\xe9"))


def test_separators_that_split_nothing_are_pointed_out(tmp_path, capsys):
    path = write(tmp_path / "a.txt", "A story.<|endoftext|>\n" * 4000)
    assert (len(read(path)), warnings()) == (1, [])
    assert "data.parse_special_tokens" in capsys.readouterr().err
    read(path, separator="---")
    assert "data.separator does not split" in warnings()[0]
