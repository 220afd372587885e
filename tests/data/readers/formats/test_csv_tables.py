import pytest
from data.readers.reading import read, write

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
