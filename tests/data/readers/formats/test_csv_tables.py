import pytest
from data.readers.reading import as_csv, read, warnings, write

from kilnlm.data.readers.formats import csv_tables
from kilnlm.data.readers.records import Skipped
from kilnlm.runtime.errors import UserError


@pytest.mark.parametrize(
    "table",
    [
        'My export, March\n\nid,text\n1,"One, two."\n\n,\n2,Three\n',
        'My export,,\n,,\nid,body,score\n1,"One, two.",0.5\n2,Three,1\n',
        "sep=;\nid;Text ;score\n1;One, two.;0,5\n2;Three;1,5\n",
        'id, text\n1, "One, two."\n2, Three\n',
        'id,text,\n1,"One, two.",\nid,text,\n2,Three\n',
        'id,text\r1,"One, two."\r2,Three\n',
        "id|text\n1|One, two.\n2|Three",
        "text\nOne, two.\nThree\n",
        'body\n"One, two."\nThree\n',
        '"One, two."\nThree\n',
        '1,"One, two."\n2,Three\n',
    ],
)
def test_tables_as_people_save_them(tmp_path, table):
    assert read(write(tmp_path / "a.csv", table)) == ["One, two.", "Three"]


def test_quotation_marks_in_unquoted_tsv_are_text(tmp_path):
    texts = ['"Hello," she said.', '"Never closed', "plain", 'a 5" disk', '"Open at the end']
    table = "id\ttext\n" + "".join(f"{n}\t{text}\n" for n, text in enumerate(texts))
    assert read(write(tmp_path / "a.tsv", table)) == texts


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ("2,cut, in two", "wrong number of columns"),
        ("2", "wrong number of columns"),
        ('2,"a"b', "invalid quoting"),
    ],
)
def test_a_bad_row_is_skipped_with_its_line(tmp_path, row, reason):
    path = write(tmp_path / "a.csv", f'id,text\n1,"a\nb"\n{row}\n3,c\n')
    assert read(path) == ["a\nb", Skipped(reason, f"{path}, line 4", bad=True), "c"]


def test_an_open_quotation_mark_does_not_swallow_the_file(tmp_path, monkeypatch):
    path = write(tmp_path / "a.csv", 'id,text\n1,a\n2,"b\n' + "3,c\n" * 100)
    with pytest.raises(UserError, match="line 3 is never closed"):
        read(path)
    monkeypatch.setattr(csv_tables, "MAX_ROW_BYTES", 100)
    with pytest.raises(UserError, match="line 3 is over"):
        read(path)


def test_a_row_that_holds_the_word_text_is_not_taken_for_the_header(tmp_path):
    path = write(tmp_path / "a.csv", "type,message\nimage,A cat\ntext,Good morning\nimage,A dog\n")
    with pytest.raises(UserError, match=r"line 1 \(type, message\) or line 3 .*data\.header_line"):
        read(path)
    messages = ["A cat", "Good morning", "A dog"]
    assert read(path, text_field="message") == read(path, text_field="message", header_line=1) == messages
    assert (read(path, header_line=3), warnings()) == (["image"], [])
    assert read(path, pipeline_version=1) == ["image"]
    assert "data.header_line" in warnings()[0]


@pytest.mark.parametrize(
    ("table", "asked", "key", "settled"),
    [
        ("word\nOne\ntext\n", {}, {"header_line": 1}, ["One", "text"]),
        ("2,One\n3,Two\n", {"text_field": "2"}, {"header_line": 0}, ["One", "Two"]),
        ("0,5\tOne\n1,5\tTwo\n", {}, {"delimiter": "tab"}, ["One", "Two"]),
        ("ham,Ok then\nspam,Win now\n", {}, {"header_line": 0, "text_field": "2"}, ["Ok then", "Win now"]),
        ('id|text\n1|"One\n2|Two\n', {}, {"quoting": False}, ['"One', "Two"]),
    ],
)
def test_where_two_readings_are_plausible_a_key_settles_it(tmp_path, table, asked, key, settled):
    path = write(tmp_path / "a.csv", table)
    with pytest.raises(UserError, match=f"data.{next(iter(key))}"):
        read(path, **asked)
    assert read(path, **asked | key) == settled


def with_stray_quotes(row):
    texts = [f"Sentence number {number}." for number in range(400)]
    texts[10], texts[300] = f'"{texts[10]}', f'{texts[300]}"'
    return texts, "".join(row.format(n, text) + "\n" for n, text in [("id", "text"), *enumerate(texts)])


@pytest.mark.parametrize("row", ["{0}\t{1}", "n{0}\t{1}"])
def test_stray_quotation_marks_do_not_join_the_rows_of_a_tsv(tmp_path, row):
    texts, table = with_stray_quotes(row)
    path = write(tmp_path / "a.tsv", table)
    assert (read(path, quoting=False), len(read(path, quoting=True)), warnings()) == (texts, 110, [])
    assert read(path) == texts
    assert len(read(path, pipeline_version=1)) == 110
    assert ["line 12 " in warning and "data.quoting" in warning for warning in warnings()] == [True, True]


@pytest.mark.parametrize("row", ["{0},{1}", "n{0},{1}", "{1}"])
def test_stray_quotation_marks_in_other_tables_are_warned_of(tmp_path, row):
    assert len(read(write(tmp_path / "a.csv", with_stray_quotes(row)[1]))) == 110
    (warning,) = warnings()
    assert "line 12 " in warning and "data.quoting" in warning


@pytest.mark.parametrize("delimiter", [",", "\t"])
@pytest.mark.parametrize("key", ["1", "a"])
def test_quoted_cells_of_several_lines_raise_no_alarm(tmp_path, delimiter, key):
    texts = [
        "def f():\n\tx = 1\n\treturn x",
        "Roses, red\nViolets, blue\nSugar, sweet",
        "a\nb\tc",
        "x\n" * 50 + "y",
    ]
    path = write(tmp_path / "a.csv", as_csv([{"id": key, "text": text} for text in texts], delimiter))
    assert (read(path), warnings()) == (texts, [])


@pytest.mark.parametrize("above", ["", "type,message\n\n"])
def test_a_column_of_labels_is_not_read_for_a_first_cell_that_says_text(tmp_path, above):
    table = above + "".join(f"{['text', 'image'][n % 2]},Good morning {n}\n" for n in range(200))
    with pytest.raises(UserError, match="'text' repeats a few words"):
        read(write(tmp_path / "a.csv", table))


DIALOGUES = [f"Scene {number}\nA:\tHello\nB:\tGoodbye" for number in range(4000)]


@pytest.mark.parametrize(
    "texts",
    [
        DIALOGUES,
        ['A 5" disk', *["Plain"] * 20, *DIALOGUES[:9], "x" + "\nA:\tb" * 30],
        ["Roses\nViolets"] * 5 + ["Plain"] * 20 + DIALOGUES[:2],
    ],
    ids=["every row", "an escape", "cells that are no rows"],
)
def test_a_tsv_that_shows_its_writer_to_quote_keeps_its_cells(tmp_path, texts):
    path = write(tmp_path / "a.tsv", as_csv([{"who": "bob", "text": text} for text in texts], "\t"))
    assert (read(path), warnings()) == (texts, [])


@pytest.mark.parametrize("plain_rows", [0, 5000])
@pytest.mark.parametrize(
    ("header", "row", "span"),
    [("text", "{1}", 8), ("label\ttext", "pos\t{1}", 1), ("id\ttext\tnote", "{0}\t{1}{2}", 7)],
    ids=["one column", "two lines", "ragged"],
)
def test_many_stray_quotation_marks_in_a_tsv_are_never_silent(tmp_path, header, row, span, plain_rows):
    marked = ['"' * (n % 10 == 0) + f"Sentence {n}." + '"' * (n % 10 == span) for n in range(400)]
    texts = ["A sentence without a mark."] * plain_rows + marked
    lines = [row.format(n, text, "\t1" * (n % 5 > 0)) for n, text in enumerate(texts)]
    path = write(tmp_path / "a.tsv", "\n".join([header, *lines]))
    assert (read(path, quoting=False), warnings()) == (texts, [])
    if not plain_rows:
        with pytest.raises(UserError, match=r"line 2, .*data\.quoting"):
            read(path)
    assert len(read(path, pipeline_version=2 if plain_rows else 1)) == len(texts) - 40 * span
    assert f"line {plain_rows + 2}" in warnings()[0] and "data.quoting" in warnings()[0]


@pytest.mark.parametrize(
    ("header", "wanted"), [("review,2020,2021", "review"), ("review,T,E", "review"), ("review,Z,T", None)]
)
def test_a_header_may_hold_years_and_single_letters(tmp_path, header, wanted):
    path = write(tmp_path / "a.csv", f"{header}\nGood film,1,2\nBad film,3,4\n")
    assert (read(path, text_field=wanted), warnings()) == (["Good film", "Bad film"], [])
