import json

import pytest
from data.readers.reading import as_json_lines, read, rows, write
from hypothesis import given
from hypothesis import strategies as st

from kilnlm.data.readers.formats import json_records
from kilnlm.data.readers.records import Skipped
from kilnlm.runtime.errors import UserError

GOOD = b'{"text": "good"}\n'


@pytest.fixture
def read_bytes(tmp_path):
    return lambda data, name="data.jsonl", **options: read(write(tmp_path / name, data), **options)


def test_unused_fields_may_hold_anything(read_bytes):
    metas = [b'{"a": 1}', b'{"a": [1], "b": {}}', b"null", b"NaN", b'"\\ud83d \xff"', b"1" * 40]
    assert read_bytes(b"".join(b'{"meta": %s, "text": "x"}\n' % meta for meta in metas)) == ["x"] * 6


def test_only_the_newline_byte_ends_a_line(read_bytes):
    texts = ["a\u2028b\u2029c", "d\x85e <|endoftext|> f"]
    assert read_bytes(as_json_lines(rows(texts))) == texts


def test_older_shapes_of_record(read_bytes):
    data = b'"bare"\n\n{"text": ["one", "two"]}\n\xef\xbb\xbf{"text": "joined file"},\n{"text": "no newline"}'
    assert read_bytes(data) == ["bare", "one\n\ntwo", "joined file", "no newline"]
    assert read_bytes(b'["one", "two"]', "strings") == ["one", "two"]


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (b'{"text": "cut', "invalid JSON"),
        (b"a title", "invalid JSON"),
        (b"[INFO] a log line", "invalid JSON"),
        (b'{"text": "\\ud83d"}', "invalid Unicode"),
        (b'{"text": "\xff"}', "invalid Unicode"),
        (b'{"other": 1}', "no text field"),
        (b'{"text": 5}', "not text"),
        (b"17", "not text"),
        (b'{"text": ' + b"[" * 100_000, "invalid JSON"),
        (b'{"text": ' + b"[" * 5_000_000, "JSON nested over 1000 deep"),
        (b'{"text": "' + b"a" * 5_000_000, "truncated JSON"),
        (b'{"text": "' + b"a" * 5_000_000 + b'\\q"}', "invalid JSON"),
    ],
    ids=lambda value: repr(value[:24]),
)
@pytest.mark.parametrize("before", [0, 2])
def test_a_bad_line_is_skipped_with_its_place(read_bytes, tmp_path, line, reason, before):
    skipped = Skipped(reason, f"{tmp_path}/data.jsonl, line {before + 1}", bad=True)
    assert read_bytes(GOOD * before + line + b"\n" + GOOD) == [*["good"] * before, skipped, "good"]


def test_a_bad_item_of_an_array_is_skipped_with_its_place(read_bytes, tmp_path):
    skipped = Skipped("invalid JSON", f"{tmp_path}/a.json, record 2, line 3", bad=True)
    assert read_bytes(b'[\n{"text": "a"},\n{text: "b"},\n{"text": "c"},\n]', "a.json") == ["a", skipped, "c"]


def test_too_many_bad_lines_are_an_error(read_bytes):
    assert read_bytes(b"bad\n" * 5 + GOOD * 95).count("good") == 95
    with pytest.raises(UserError, match=r"6 of the 100 .*line 95: invalid JSON.*data\.max_bad_fraction"):
        read_bytes(GOOD * 94 + b"bad\n" * 6)
    assert read_bytes(GOOD * 4 + b"bad\n" * 6, max_bad_fraction=0.6).count("good") == 4
    with pytest.raises(UserError, match="line 100"):
        read_bytes(GOOD * 99 + b"bad\n", max_bad_fraction=0)
    with pytest.raises(UserError, match="1 of the 1 "):
        read_bytes(b"{'text': 'Python'}\n", max_bad_fraction=1)
    with pytest.raises(UserError, match="1,000 of the 2,000 "):  # long before the end
        read_bytes((GOOD + b"bad\n") * 50_000)


def test_records_inside_a_wrapper_are_not_mistaken_for_text(read_bytes):
    with pytest.raises(UserError, match="fields are: version, data"):
        read_bytes(json.dumps({"version": 1, "data": rows(["a", "b"])}, indent=1), "data.json")


def test_indented_lists_of_strings_are_not_mistaken_for_lines(read_bytes):
    with pytest.raises(UserError, match="fields are: merges"):
        read_bytes(json.dumps({"merges": ["a b"] * 500}, indent=1), "tokenizer.json")


def test_an_oversized_record_is_refused(read_bytes, monkeypatch):
    monkeypatch.setattr(json_records, "MAX_RECORD_BYTES", 1 << 20)
    with pytest.raises(UserError, match="over 1 MiB"):
        read_bytes(json.dumps([{"text": "a", "numbers": [0] * 500_000}]), "data.json")


def test_an_array_that_ends_between_two_records_is_truncated(read_bytes):
    with pytest.raises(UserError, match="truncated"):
        read_bytes(b'[{"text": "a"},\n{"text": "b"},\n', "data.json")


def test_items_of_an_array_may_hold_what_strict_parsers_refuse(read_bytes):
    data = b'[{"text": "a\tb", "score": NaN}, {"text": "\\ud83d"}, {"text": "c", "meta": "\xff"}]'
    first, skipped, last = read_bytes(data, "data.json")
    assert (first, skipped.reason, last) == ("a\tb", "invalid Unicode", "c")


def test_long_paragraphs_are_joined_like_short_ones(read_bytes):
    paragraphs = ["short", "word " * 600_000, "end"]
    assert read_bytes(as_json_lines(rows([paragraphs]))) == ["\n\n".join(paragraphs)]


def test_a_lone_surrogate_in_a_long_text_is_replaced_with_a_warning(read_bytes, capsys):
    text = "word " * 1_000_000
    assert read_bytes(json.dumps({"text": text + "\ud83d."}) + "\n") == [text + "\ufffd."]
    assert "data.jsonl, line 1" in capsys.readouterr().err


awkward = st.text('a"\\\n[]{},:u é😀\x00', min_size=1, max_size=30).filter(str.strip)
metadata = st.recursive(
    awkward | st.integers() | st.none(),
    lambda inner: st.lists(inner) | st.dictionaries(st.just("text"), inner),
)


@given(
    records=st.lists(st.fixed_dictionaries({"meta": metadata, "text": awkward}), min_size=1, max_size=4),
    chunk=st.integers(1, 9),
    escaped=st.booleans(),
    lines=st.booleans(),
)
def test_chunk_boundaries_change_nothing(tmp_path_factory, records, chunk, escaped, lines):
    data = "\n".join(json.dumps(one, ensure_ascii=escaped) for one in (records if lines else [records]))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_records, "READ_BYTES", chunk)
        patch.setattr(json_records, "_MAX_LINE_BYTES", 12)
        patch.setattr(json_records, "PIECE_CHARS", 8)
        path = write(tmp_path_factory.getbasetemp() / "chunks.json", data)
        assert read(path, text_field="text") == [record["text"] for record in records]
