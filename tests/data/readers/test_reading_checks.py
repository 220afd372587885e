"""No field is chosen unasked that holds little of the text, and text that is left out is warned of."""

import json

import pandas as pd
import pytest
from data.readers.reading import FORMATS, as_json_lines, inputs, prose, read, rows, warnings, write

from kilnlm.runtime.errors import UserError

TEXTS = prose(60)
NESTED = ["jsonl", "indented array", "parquet", "arrow stream", "arrow file"]
FLAT = [*NESTED, "csv", "tsv"]
THREADS = [
    {"source": "forum", "posts": [{"role": "user", "content": text}, {"role": "bot", "content": "Yes."}]}
    for text in TEXTS
]


def table(folder, form, records):
    return write(folder / ("a.csv" if form in ("csv", "tsv") else "a.json"), FORMATS[form](records))


@pytest.mark.parametrize("form", NESTED)
def test_a_label_beside_nested_text_is_refused_and_a_dotted_path_reads_it(tmp_path, form):
    path = table(tmp_path, form, THREADS)
    with pytest.raises(
        UserError, match=r"'source' holds [12]% .*'posts.content' holds 9\d%.*data.text_field"
    ):
        inputs(path)
    assert read(path, text_field="posts.content") == [f"{text}\n\nYes." for text in TEXTS]
    assert warnings() == []
    with pytest.raises(UserError, match=r"Nested in them are: posts.role, posts.content\. Did you mean"):
        inputs(path, text_field="posts.contnet")


def test_the_label_is_read_with_a_warning_if_the_run_began_with_it(tmp_path):
    assert read(table(tmp_path, "jsonl", THREADS), pipeline_version=1) == ["forum"] * 60
    (warning,) = warnings()
    assert "'posts.content' holds" in warning


def test_a_field_that_the_user_names_gets_a_note_and_no_advice(tmp_path, capsys):
    assert read(table(tmp_path, "jsonl", THREADS * 10), text_field="source") == ["forum"] * 600
    told = capsys.readouterr().err
    assert "'posts.content' holds" in told and "data.text_field" not in told and warnings() == []


@pytest.mark.parametrize("form", ["jsonl", "parquet", "arrow stream"])
@pytest.mark.parametrize(
    "nest",
    [
        str.split,
        lambda text: [text.split()],
        lambda text: [f"<think>{text}"],
        lambda text: {"a": f"<p>{text}"},
    ],
    ids=["words", "sentences", "turns", "html"],
)
def test_no_short_field_is_guessed_beside_words_or_markup(tmp_path, form, nest):
    titles = [f"The title of the post number {number}" for number in range(60)]
    path = table(tmp_path, form, [{"title": a, "body": nest(b)} for a, b in zip(titles, TEXTS, strict=True)])
    with pytest.raises(UserError, match=r"'title' holds \d+% of it, and 'body"):
        inputs(path)
    assert read(path, pipeline_version=1) == titles


@pytest.mark.parametrize("pattern", ["{}", "{:040x}f", "https://example.org/{}"])
def test_numbers_hashes_and_urls_are_never_guessed(tmp_path, pattern):
    values = [pattern.format(number) for number in range(60)]
    path = table(tmp_path, "jsonl", rows(values, "key"))
    with pytest.raises(UserError, match="'key' holds only numbers, hashes or URLs"):
        inputs(path)
    assert read(path, text_field="key") == read(table(tmp_path, "array", values)) == values


@pytest.mark.parametrize(
    "others",
    [
        lambda text: f"\ufeff<!DOCTYPE html>{text * 20}",
        lambda text: f"Saved from the web\n<html>{text * 20}",
        lambda text: f"HTTP/1.1 200 OK\r\nServer: {text * 20}",
        lambda text: dict.fromkeys("abcdefghijkl", text),
        lambda text: text.split() * 20,
    ],
    ids=["bom", "late tag", "response", "translations", "words"],
)
def test_other_forms_of_a_field_named_text_raise_no_alarm(tmp_path, others):
    records = [{"text": text, "other": others(text)} for text in TEXTS]
    assert (read(table(tmp_path, "parquet", records)), warnings()) == (TEXTS, [])


@pytest.mark.parametrize("indent", [None, 1])
def test_the_items_in_a_wrapper_object_are_documents(tmp_path, indent):
    path = write(
        tmp_path / "a.json", json.dumps({"type": "text_only", "instances": rows(TEXTS)}, indent=indent)
    )
    with pytest.raises(UserError, match=r"'instances.text' holds 100%"):
        inputs(path)
    assert read(path, text_field="instances.text") == TEXTS
    (file,) = inputs(path, text_field="instances.text")
    fractions = [file.fraction_read() for _ in file.records()]
    assert fractions == pytest.approx([number / 60 for number in range(1, 61)], abs=0.01)


def test_a_long_first_record_is_no_wrapper_and_long_strings_count_in_full(tmp_path):
    long = "A word or two. " * 200_000
    records = [{"source": "forum", "turns": [{"said": long}, {"said": "b"}]}, {"turns": [{"said": "c"}]}]
    path = write(tmp_path / "a.json", as_json_lines(records))
    assert read(path, text_field="turns.said") == [f"{long}\n\nb", "c"]
    assert read(write(path, as_json_lines([{"text": long, "summary": TEXTS[0] * 5}]))) == [long]
    assert warnings() == []
    with pytest.raises(UserError, match="'body' holds 100%"):
        inputs(write(path, as_json_lines([{"text": "A title", "body": long}])))


@pytest.mark.parametrize("form", FLAT)
def test_a_field_named_text_must_hold_some_of_the_text(tmp_path, form):
    def records(words):
        return [{"text": " ".join(text.split()[:words]), "body": text} for text in TEXTS]

    with pytest.raises(UserError, match=r"'text' holds \d% of it, and 'body' holds 9\d%"):
        inputs(table(tmp_path, form, records(2)))
    assert len(read(table(tmp_path, form, records(10)))) == 60
    (warning,) = warnings()
    assert "Most of the text" in warning and "'body' holds 80%" in warning


@pytest.mark.parametrize("form", FLAT)
def test_a_label_is_no_text_even_where_nothing_else_is(tmp_path, form):
    with pytest.raises(UserError, match="'species' repeats a few words"):
        inputs(table(tmp_path, form, [{"species": ["cat", "dog"][n % 2], "kilos": n} for n in range(60)]))
    names = [f"name{number}" for number in range(60)]
    assert read(table(tmp_path, form, rows(names, "name"))) == names


@pytest.mark.parametrize("form", FLAT)
def test_metadata_raises_no_alarm(tmp_path, form):
    texts = [f"A short note, number {number}." for number in range(400)]
    records = [
        {
            "text": text,
            "id": f"<urn:uuid:{number:032x}>",
            "url": f"https://example.org/a/very/long/path/to/page/{number}?with=a&query=string",
            "date": f"2024-01-01 10:00:{number % 60:02}",
            "title": f"The page number {number}",
            "licence": "This work is licensed under the terms that follow here. " * 4,
            "html": f"<html><body><div class='a b c'><p>{text}</p></div></body></html>" * 9,
            "signals": json.dumps({f"score {n}": number for n in range(40)}),
        }
        for number, text in enumerate(texts)
    ]
    assert read(table(tmp_path, form, records)) == texts
    assert warnings() == []


@pytest.mark.parametrize("form", FLAT)
def test_text_that_moves_to_another_field_after_the_start_is_warned_of(tmp_path, form):
    records = [
        {"text": text if n < 330 else "-", "body": "" if n < 330 else text}
        for n, text in enumerate(prose(2400))
    ]
    assert len(read(table(tmp_path, form, records))) == 2400
    (warning,) = warnings()
    assert "Most of the text" in warning and "'body' holds" in warning


def test_files_of_one_record_are_judged_together(tmp_path):
    for number, text in enumerate(TEXTS):
        write(tmp_path / f"good/{number}.json", json.dumps({"text": text, "abstract": ""}))
        write(tmp_path / f"bad/{number}.json", json.dumps(THREADS[number]))
    write(tmp_path / "good/stub.json", json.dumps({"text": "Stub", "abstract": TEXTS[0] * 3}))
    assert (len(read(tmp_path / "good")), warnings()) == (61, [])
    with pytest.raises(UserError, match="'source' holds"):
        inputs(tmp_path / "bad")


@pytest.mark.parametrize("orient", ["columns", "index", "split", "values"])
@pytest.mark.parametrize("column", ["text", "story"])
def test_pandas_users_are_told_how_to_save(tmp_path, orient, column):
    frame = pd.DataFrame(rows(TEXTS, column))
    frame.to_json(tmp_path / "a.json", orient=orient)
    with pytest.raises(UserError, match=r'to_json\(path, orient="records", lines=True\)'):
        inputs(tmp_path / "a.json")
    frame.to_json(tmp_path / "a.json", orient="records", lines=True)
    assert read(tmp_path / "a.json") == TEXTS


def test_the_table_orient_of_pandas_is_read_by_a_dotted_path(tmp_path):
    pd.DataFrame(rows(TEXTS)).to_json(tmp_path / "a.json", orient="table")
    with pytest.raises(UserError, match=r"Nested in them are: .*data\.text\."):
        inputs(tmp_path / "a.json")
    assert read(tmp_path / "a.json", text_field="data.text") == TEXTS


def test_a_key_that_does_not_apply_is_pointed_out(tmp_path, capsys):
    read(write(tmp_path / "a.txt", "1;a b\n2;c d\n"), delimiter=";")
    assert "data.delimiter does not apply" in capsys.readouterr().err
