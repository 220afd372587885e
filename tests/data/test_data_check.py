from data.kit import BYTES, opened, write_ids


def test_the_check_finds_documents_and_bytes_from_the_ids(tmp_path):
    with opened(write_ids(tmp_path / "a.bin", [*b"first text\n", 256] * 9 + [*b"last"]), BYTES) as corpus:
        check = corpus.check(8)
    assert (check["documents"], check["bytes"], check["samples"][0]["text"]) == (10, 103, "first tex")
