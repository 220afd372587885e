"""Compression, encodings and line ends."""

import gzip
import tracemalloc

import pytest
from data.readers.reading import (
    CODECS,
    TEXT_FORMATS,
    TEXTS,
    as_json_lines,
    inputs,
    prose,
    read,
    rows,
    warnings,
    write,
)

from kilnlm.runtime.errors import UserError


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


@pytest.mark.parametrize("codec", CODECS)
def test_what_follows_a_frame_is_never_dropped_in_silence(tmp_path, codec):
    first, second = CODECS[codec](b"one "), CODECS[codec](b"two")
    assert read(write(tmp_path / "padded", first + bytes(16) + second)) == ["one two"]
    with pytest.raises(UserError, match="damaged " + codec):
        read(write(tmp_path / "damaged", first + b"??" + second[2:]))


@pytest.mark.parametrize("codec", CODECS)
def test_a_highly_compressed_file_is_read_whole_in_little_memory(tmp_path, codec):
    path = write(tmp_path / "data", CODECS[codec](b"a" * 48_000_000))
    tracemalloc.start()
    try:
        length = sum(len(piece) for document in inputs(path)[0].records() for piece in document.pieces)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert length == 48_000_000
    assert peak < 44e6


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be", "utf-8"])
def test_a_bom_is_removed_and_beats_the_named_encoding(tmp_path, encoding):
    assert read(write(tmp_path / "a.txt", "\ufeff日本語".encode(encoding)), encoding="cp1252") == ["日本語"]


def test_damaged_utf16_is_replaced_like_damaged_utf8(tmp_path):
    data = "déjà".encode("utf-16") + b"\x00\xd8" + " vu".encode("utf-16-le")
    assert read(write(tmp_path / "a.txt", data)) == ["déjà\ufffd vu"]


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_lone_cr_among_other_line_ends_is_text(tmp_path, pack):
    assert read(write(tmp_path / "a.txt", pack(b"1%\r2%\r\nend\nof\nlog\r"))) == ["1%\r2%\nend\nof\nlog\r"]


def test_zstd_may_open_with_a_skippable_frame(tmp_path):
    skippable = b"\x50\x2a\x4d\x18\x04\0\0\0size"  # as pzstd writes
    assert read(write(tmp_path / "data", skippable + CODECS["zstd"](b"one"))) == ["one"]


@pytest.mark.parametrize("encoding", ["cp1252", "gbk", "utf-16-le"])
@pytest.mark.parametrize("start", ["", "plain\n" * 100_000], ids=["early", "late"])
def test_a_named_encoding_leaves_utf8_files_as_they_are(tmp_path, encoding, start):
    text = start + "café crème\n"
    for number in range(5):
        write(tmp_path / f"{number}.txt", text.encode(encoding if number < 2 else "utf-8"))
    assert (read(tmp_path, encoding=encoding), warnings()) == ([text] * 5, [])


def test_the_advice_for_a_folder_of_two_encodings_does_no_harm(tmp_path):
    for number in range(10):
        write(tmp_path / f"{number}.txt", "café".encode("cp1252" if number < 2 else "utf-8"))
    with pytest.raises(UserError, match=r"2 of the 10 .*Set data\.encoding .*cp1252"):
        read(tmp_path)
    assert read(tmp_path, encoding="cp1252") == ["café"] * 10
    assert read(tmp_path, encoding="cp1252", pipeline_version=1) == ["café"] * 2 + ["cafÃ©"] * 8
    assert "garbles" in warnings()[0]


def test_two_encodings_in_one_file_are_warned_of(tmp_path):
    german = "Grüße\n" * 9 + "„Viel\nSpaß“\n"  # its last line is valid UTF-8 by chance
    path = write(tmp_path / "a.txt", german.encode("cp1252"))
    assert (read(path, encoding="cp1252"), warnings()) == ([german], [])
    read(write(path, german.encode("cp1252") + german.encode()), encoding="cp1252")
    assert f"garbles the lines of {path}" in warnings()[0]


def test_short_lines_in_gbk_are_not_taken_for_utf8(tmp_path):
    chat = "谢谢\n什么\n你好\n" * 20  # the first two are valid UTF-8 too
    path = write(tmp_path / "a.txt", chat.encode("gbk"))
    assert (read(path, encoding="gbk"), warnings()) == ([chat], [])
    read(write(path, chat.encode("gbk") + chat.encode()), encoding="gbk")
    assert "garbles" in warnings()[0]
