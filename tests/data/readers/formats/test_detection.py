"""Files that hold many documents in a form that is not read, and files that are damaged at random."""

import gzip
import io
import random
import tarfile
from contextlib import suppress

import pytest
from data.readers.reading import CODECS, FORMATS, TEXTS, inputs, prose, read, rows, warnings, write

from kilnlm.runtime.errors import UserError

WET = "WARC/1.0\r\nWARC-Type: conversion\r\nContent-Length: 12\r\n\r\nSome words.\n\r\n\r\n" * 3
CONTAINERS = {
    "WARC": WET,
    "mbox": "From a@example.org Thu Jan  4 10:00:00 2024\nSubject: Hello\n\nSome words.\n\n" * 3,
    "MediaWiki": '<mediawiki xml:lang="en">\n<page><text>Some words.</text></page>\n</mediawiki>\n',
}


@pytest.mark.parametrize("kind", CONTAINERS)
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_container_is_not_one_document_unasked(tmp_path, kind, pack):
    path = write(tmp_path / "a", pack(CONTAINERS[kind].encode()))
    write(tmp_path / "b.txt", "words")
    for source in (path, tmp_path):
        with pytest.raises(UserError, match=f"{kind}.*data.format"):
            inputs(source)
    whole = [CONTAINERS[kind].replace("\r", "")]
    assert (read(path, format="text"), warnings()) == (whole, [])
    assert read(path, pipeline_version=1) == whole
    assert kind in warnings()[0]


def test_patches_and_small_fixtures_do_not_stop_a_source_tree(tmp_path):
    write(tmp_path / "a.patch", f"From {'0' * 40} Mon Sep 17 00:00:00 2001\nSubject: Fix\n\n" + "x\n" * 2000)
    write(tmp_path / "fixture.warc", WET)
    assert len(read(tmp_path)) == 2
    (warning,) = warnings()
    assert "fixture.warc" in warning


@pytest.mark.parametrize("form", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_a_tar_archive_of_long_texts_is_refused(tmp_path, form):
    text = "\n".join(prose(400)).encode()
    member = tarfile.TarInfo("a.txt")
    member.size = len(text)
    with tarfile.open(tmp_path / "a.tgz", "w:gz", format=form) as archive:
        archive.addfile(member, io.BytesIO(text))
    with pytest.raises(UserError, match="kilnlm clean"):
        inputs(tmp_path / "a.tgz")


FRAGMENTS = [
    b'"',
    b"\n",
    b"\r",
    b"\t",
    b",",
    b"{",
    b"}",
    b"[",
    b"]",
    b"\\",
    b"\\ud83d",
    b"\xff",
    b"\0",
    b"text",
    b"1",
]
OPTIONS = [
    {},
    {"text_field": "meta.said"},
    {"text_field": "2", "format": "csv"},
    {"header_line": 2, "delimiter": "|"},
    {"header_line": 0, "quoting": False},
    {"encoding": "cp1252", "quoting": True},
    {"encoding": "utf-16"},
    {"encoding": "shift_jis", "join_articles": True},
    {"pipeline_version": 1, "max_bad_fraction": 1},
]


def damaged(data, choose):
    data = bytearray(data)
    for _ in range(choose.randint(1, 4)):
        at = choose.randrange(len(data) + 1)
        data[at : at + choose.choice([0, 0, 1, 1, 9, 999])] = choose.choice(
            [*FRAGMENTS, b"", choose.randbytes(1)]
        )
    return bytes(data)


@pytest.mark.parametrize("form", FORMATS)
def test_damaged_files_are_read_or_refused_with_a_message(tmp_path, form, rounds=120):
    choose = random.Random(form)
    data = FORMATS[form]([row | {"meta": [{"said": "a b"}]} for row in rows(TEXTS)])
    documents = 0
    for _ in range(rounds):
        content = damaged(data, choose)
        if choose.random() < 0.1:
            content = damaged(choose.choice(list(CODECS.values()))(content), choose)
        path = write(tmp_path / choose.choice(["a", "a.json", "a.tsv"]), content)
        with suppress(UserError):
            texts = [record for record in read(path, **choose.choice(OPTIONS)) if isinstance(record, str)]
            documents += len([text.encode() for text in texts])  # no surrogate reaches the tokenizer
    assert documents > 0
