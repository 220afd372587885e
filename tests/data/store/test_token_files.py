import gzip
import os
import struct

import numpy as np
import psutil
import pytest
from data.kit import (
    digest_of,
    documents,
    epoch,
    opened,
    packed,
    validation_ids,
    warned,
    write_ids,
    write_jsonl,
)

from kilnlm.config.data import DataConfig
from kilnlm.data.corpus import survey
from kilnlm.data.sampling.batch import IGNORE_INDEX
from kilnlm.runtime.errors import UserError

IDS = np.random.default_rng(0).integers(1, 50_000, 3000)
WIDE = np.concatenate([IDS[3:], [65_535, 65_536, 70_000]])
ENDS = [10, 500, 501, 3000]


def llmc(path, ids, magic=20240520, count=None):
    header = np.array([magic, 1, count or len(ids)] + [0] * 253, "<i4")
    path.write_bytes(header.tobytes() + ids.astype("<u4" if magic == 20240801 else "<u2").tobytes())
    return path


def npy(path, array):
    with path.open("wb") as file:
        np.save(file, array)
    return path


def megatron(folder, ids, code=8, magic=b"MMIDIDX\0\0"):
    width = 2 if code == 8 else 4
    starts = np.array([0, 4, 10, 500, 501, 2000])  # two of the documents have two sequences
    write_ids(folder / "set_text.v1.bin", ids, f"<u{width}")
    tables = [np.diff(starts, append=len(ids)).astype("<i4"), starts * width, np.array([0, 2, 3, 4, 6])]
    index = struct.pack("<9sQBQQ", magic, 1, code, 6, 5) + b"".join(table.tobytes() for table in tables)
    (folder / "set_text.v1.idx").write_bytes(index)
    return folder / "set_text.v1"


def datatrove(folder, ids, width, *, index=True):
    write_ids(folder / "00.ds", ids, f"<u{width}")
    (folder / "00.ds.metadata").write_text(f"gpt2|{width}\n3000\n3.00 kT")
    (folder / "merged.ds.metadata").write_text(f"gpt2|{width}\n3000\n3.00 kT")
    if index:
        write_ids(folder / "00.ds.index", ENDS, "<u8")
    return folder


def olmo(folder, ids):
    write_ids(folder / "part-0.npy", ids, "<u4")
    (folder / "part-0.csv.gz").write_bytes(gzip.compress(os.urandom(20_000).hex().encode()))
    return folder


def cut(path, size):
    os.truncate(path, path.stat().st_size - size)
    return path


@pytest.mark.parametrize(
    ("ids", "write"),
    [
        (IDS, lambda folder, ids: write_ids(folder / "train.bin", ids)),
        (IDS % 65, lambda folder, ids: write_ids(folder / "characters.bin", ids)),
        (IDS % 9, lambda folder, ids: write_ids(folder / "digits.bin", ids)),
        (IDS, lambda folder, ids: write_ids(folder / "train.bin", ids, "<u4")),
        (WIDE, lambda folder, ids: write_ids(folder / "train.bin", ids, "<u4")),
        (WIDE, lambda folder, ids: write_ids(folder / "numpy_default.bin", ids, "<i8")),
        (IDS, lambda folder, ids: write_ids(folder / "headerless.npy", ids)),
        (IDS, lambda folder, ids: npy(folder / "true.npy", ids.astype("<u2"))),
        (WIDE, lambda folder, ids: npy(folder / "misnamed.txt", ids.astype(">i8").reshape(30, 100))),
        (IDS, lambda folder, ids: llmc(folder / "shard", ids)),
        (WIDE, lambda folder, ids: llmc(folder / "shard.bin", ids, 20240801)),
        (IDS, megatron),
        (WIDE, lambda folder, ids: f"{megatron(folder, ids, 4)}.idx"),
        (IDS, lambda folder, ids: megatron(folder, ids).parent),
        (WIDE, lambda folder, ids: datatrove(folder, ids, 4)),
        (IDS * 0, lambda folder, ids: datatrove(folder, ids, 2, index=False)),
        (WIDE, olmo),
    ],
)
def test_every_format_gives_its_ids_in_place(ids, write, tmp_path):
    path = write(tmp_path, ids)
    assert not survey(DataConfig(train=path)).needs_tokenizer
    with opened(path, None, cache_dir=str(tmp_path / "cache")) as corpus:
        assert corpus.check(32)["digest"] == digest_of(ids)
        assert sorted(epoch(corpus, 32)) == sorted(packed(ids.tolist(), 32))
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize("write", [megatron, lambda folder, ids: datatrove(folder, ids, 2)])
def test_an_index_gives_the_documents(write, tmp_path):
    path = write(tmp_path, IDS)
    with opened(path, None, layout="rows") as corpus:
        assert sorted(corpus.sampler(4000, 0).batch(range(4)).lengths) == [0, 9, 489, 2498]
        assert corpus.summary()["documents"] == 4 and corpus.longest_sequence == 2499
    with opened(path, None, mask_documents=True, val_fraction=0.1) as corpus:
        targets = corpus.sampler(2000, 0).batch(range(1)).targets[0]
        assert (np.flatnonzero(targets == IGNORE_INDEX) + 1).tolist() == ENDS[:3]
        assert validation_ids(corpus) == IDS[-300:].tolist()


def test_a_loss_mask_is_honoured_and_the_sequences_stay_packed(tmp_path):
    write_ids(datatrove(tmp_path, IDS, 2) / "00.ds.loss", IDS % 2, "u1")
    with opened(tmp_path, None) as corpus:
        targets = corpus.sampler(2999, 0).batch(range(1)).targets[0]
    assert (targets == np.where(IDS % 2, IDS, IGNORE_INDEX)[1:]).all()


@pytest.mark.parametrize(
    ("write", "options", "message"),
    [
        (lambda at: write_ids(at, IDS), {"token_dtype": "uint32"}, "seems to hold uint16"),
        (lambda at: write_ids(at, IDS, "<u4"), {"token_dtype": "uint16"}, "every second id"),
        (lambda at: write_ids(at, WIDE, "<u4"), {"token_dtype": "uint16"}, "every second id"),
        (lambda at: write_ids(at, IDS, "<i8"), {"token_dtype": "uint32"}, "uint64.*Leave out"),
        (lambda at: cut(write_ids(at, IDS), 1), {}, "not a whole number"),
        (lambda at: cut(write_ids(at, IDS, "<u4"), 2), {}, "not a whole number of uint32"),
        (lambda at: write_ids(at, IDS * 0), {}, "Cannot tell.*--data.token_dtype"),
        (lambda at: write_ids(at, []), {"token_dtype": "uint16"}, "no tokens"),
        (
            lambda at: write_ids(at, WIDE, "<u4"),
            {"vocab_size": 65_536},
            "id 65536 at token 2,998.*vocab_size",
        ),
        (lambda at: npy(at, -IDS), {}, "outside the vocabulary"),
        (lambda at: npy(at, IDS / 2), {}, "float64"),
        (lambda at: npy(at, np.array([{}])), {}, "object"),
        (lambda at: npy(at, IDS.reshape(30, 100).T), {}, "Fortran"),
        (lambda at: cut(npy(at, IDS), 8), {}, "should hold 3,000 ids"),
        (lambda at: cut(npy(at, IDS), 24_100), {}, "damaged .npy header"),
        (lambda at: llmc(at, IDS, count=4000), {}, "should hold 4,000 ids"),
        (lambda at: llmc(at, IDS, 20240326), {}, "no token stream"),
        (lambda at: megatron(at.parent, IDS, magic=b"TNTIDX"), {}, "not a Megatron index"),
        (lambda at: cut(megatron(at.parent, IDS).with_suffix(".v1.bin"), 2), {}, "should hold 3,000"),
        (lambda at: cut(megatron(at.parent, IDS).with_suffix(".v1.idx"), 2), {}, "cut short"),
        (lambda at: cut(datatrove(at.parent, IDS, 2) / "00.ds", 2), {}, "does not fit"),
        (lambda at: write_ids(at, IDS), {"layout": "rows"}, "--data.layout packed"),
        (lambda at: write_ids(at, IDS), {"mask_documents": True}, "--tokenizer"),
    ],
)
def test_a_bad_token_file_is_refused_before_the_first_batch(write, options, message, tmp_path):
    with pytest.raises(UserError, match=message), opened(write(tmp_path / "a.bin"), None, **options):
        pass


def test_an_id_that_the_sample_misses_is_caught_in_its_batch_and_by_the_check(tmp_path):
    ids = np.tile(IDS, 300)
    ids[3000] = 60_000
    with opened(write_ids(tmp_path / "a.bin", ids), None, vocab_size=50_000) as corpus:
        for read in (lambda: epoch(corpus, 1024), lambda: corpus.check(1024)):
            with pytest.raises(UserError, match=r"a.bin holds the id 60000 at token 3,000"):
                read()


def test_a_file_that_shrinks_during_the_run_is_an_error(tmp_path):
    with (
        opened(write_ids(tmp_path / "a.bin", IDS), None) as corpus,
        pytest.raises(UserError, match="ends early"),
    ):
        cut(tmp_path / "a.bin", 1000)
        epoch(corpus, 32)


def test_a_folder_is_judged_by_most_of_its_bytes(tmp_path, capsys):
    write_ids(tmp_path / "train.bin", IDS)
    write_ids(tmp_path / "val.bin", IDS)
    (tmp_path / "meta.pkl").write_bytes(b"\x80\x04 never loaded")
    with opened(tmp_path, None) as corpus:
        assert corpus.train_tokens == 6000
    said = capsys.readouterr().err
    assert "meta.pkl" in said and "named like validation data" in said and "as uint16 ids" in said
    (tmp_path / "meta.pkl").unlink()
    write_jsonl(tmp_path / "text.jsonl", documents(200))
    with opened(tmp_path) as corpus:
        assert corpus.summary()["documents"] == 200


def test_a_shard_that_was_never_fetched_is_an_error(tmp_path):
    write_ids(tmp_path / "0.bin", IDS)
    (tmp_path / "1.bin").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\n")
    with pytest.raises(UserError, match=r"1.bin.*git lfs pull"), opened(tmp_path, None):
        pass


def test_ids_past_32_bit_offsets_are_read_and_memory_stays_level(tmp_path):
    path = tmp_path / "sparse.bin"
    with path.open("wb") as file:
        file.seek(9 * 2**30)
        file.write(IDS.astype("<u2").tobytes())
    with opened(val=[path], tokenizer=None, token_dtype="uint16") as corpus:
        (val,) = corpus.validation_sets(4096, None).values()
        assert val.batch(range(len(val) - 1, len(val))).inputs[0, :2999].tolist() == IDS[:-1].tolist()
    with opened(path, None, token_dtype="uint16") as corpus:
        sampler, memory = corpus.sampler(2**15, 0), []
        for start in range(0, 2048, 4):  # 128 MiB of the file
            sampler.batch(range(start, start + 4))
            memory.append(psutil.Process().memory_info().rss)
    assert memory[-1] - memory[10] < 30e6


def test_a_stored_run_goes_on_reading_64_bit_ids_as_it_began_and_is_warned(tmp_path):
    with opened(write_ids(tmp_path / "a.bin", IDS, "<i8"), None, pipeline_version=1) as corpus:
        assert corpus.train_tokens == 2 * len(IDS)
    assert "every second id is 0" in warned()


@pytest.mark.parametrize("padding", [0, 40])
def test_padded_rows_of_an_array_get_a_warning(padding, tmp_path):
    rows = np.pad(IDS.reshape(30, 100), ((0, 0), (0, padding)))
    with opened(npy(tmp_path / "a.npy", rows), None):
        assert ("end in padding" in warned()) == bool(padding)
