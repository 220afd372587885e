"""Fuzzing: whatever a header holds, the data is read or refused with a message."""

import io
import random
import struct
import tracemalloc

import numpy as np
import pytest
from data.kit import opened

from kilnlm.runtime.errors import UserError

CASES = 150
IDS = np.arange(1, 201, dtype="<u2") * 7
ENDS = np.array([20, 50, 51, 120, 200])
EXTREMES = [0, 1, 2, 127, 255, 2**15, 2**31 - 1, 2**31, 2**32 - 1, 2**40, 2**62, 2**63 - 1, 2**63, 2**64 - 1]
NPY_VALUES = [
    "-1",
    "0",
    "()",
    "(-2, -100)",
    "(10**9,)",
    f"({2**70},)",
    f"({2**32}, {2**32})",
    "(0, 3)",
    "None",
]
NPY_VALUES += [
    "'O'",
    "'>i8'",
    "'<u0'",
    "[('a', '<u2')]",
    "('<u2', (2,))",
    "[]",
    "{",
    "(" * 300,
    "'",
    "{[]: 1}",
]


def npy_file(descr="'<u2'", fortran_order="False", shape="(200,)"):
    header = f"{{'descr': {descr}, 'fortran_order': {fortran_order}, 'shape': {shape}}}\n".encode()
    return b"\x93NUMPY\x01\x00" + struct.pack("<H", len(header)) + header + IDS.tobytes()


def megatron_index():
    lengths = np.diff(ENDS, prepend=0)
    tables = (lengths.astype("<i4"), (2 * (ENDS - lengths)).astype("<i8"), np.arange(6, dtype="<i8"))
    return struct.pack("<9sQBQQ", b"MMIDIDX", 1, 8, 5, 6) + b"".join(table.tobytes() for table in tables)


def npy_version_2():
    file = io.BytesIO()
    np.lib.format.write_array(file, IDS.reshape(10, 20), version=(2, 0))
    return file.getvalue()


# The files of each format, and how many bytes of the last one are fuzzed.
FORMATS = {
    "llm.c": ({"a.bin": struct.pack("<256i", 20240520, 1, 200, *[0] * 253) + IDS.tobytes()}, 12),
    "npy 1": ({"a.npy": npy_file()}, 70),
    "npy 2": ({"a.npy": npy_version_2()}, 80),
    "megatron": ({"a.bin": IDS.tobytes(), "a.idx": megatron_index()}, 142),
    "datatrove index": ({"a.ds": IDS.tobytes(), "a.ds.index": ENDS.astype("<u8").tobytes()}, 40),
    "datatrove metadata": ({"a.ds": IDS.tobytes(), "a.ds.metadata": b"gpt2|2\n200\n"}, 11),
}


def mutate(content, header_bytes, rng):
    if rng.random() < 0.15:
        return content[: rng.randrange(rng.choice([header_bytes, len(content)]))]
    width = rng.choice([1, 1, 4, 8])
    value = rng.choice(EXTREMES) if rng.random() < 0.6 else rng.randrange(256)
    at = rng.randrange(header_bytes)
    return content[:at] + (value % 256**width).to_bytes(width, "little") + content[at + width :]


def read_everything(path, **options):
    with opened(path, tokenizer=None, val_fraction=0.2, **options) as corpus:
        corpus.check(8)
        sampler = corpus.sampler(8, 0)
        sampler.batch(range(sampler.sequences_per_epoch))
        for validation_set in corpus.validation_sets(8, None).values():
            validation_set.batch(range(len(validation_set)))


@pytest.fixture
def little_memory():
    tracemalloc.start()
    yield
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 50_000_000


@pytest.mark.usefixtures("little_memory")
@pytest.mark.parametrize("name", FORMATS)
def test_a_damaged_header_is_read_or_refused(name, tmp_path):
    files, header_bytes = FORMATS[name]
    paths = [tmp_path / file for file in files]
    for path in paths:
        path.write_bytes(files[path.name])
    read_everything(paths[0])
    has_index = name in ("megatron", "datatrove index")
    rng = random.Random(name)
    refused = 0
    for _ in range(CASES if has_index else CASES // 3):
        paths[-1].write_bytes(mutate(files[paths[-1].name], header_bytes, rng))
        options = rng.choice([{"layout": "rows"}, {"mask_documents": True}]) if has_index else {}
        try:
            read_everything(paths[0], **options)
        except UserError as error:
            assert "a." in str(error)
            refused += 1
    assert refused or name == "datatrove metadata"


@pytest.mark.parametrize("key", ["descr", "fortran_order", "shape"])
def test_a_npy_header_with_a_wrong_value_is_refused(key, tmp_path):
    for value in NPY_VALUES:
        (tmp_path / "a.npy").write_bytes(npy_file(**{key: value}))
        with pytest.raises(UserError, match=r"a\.npy"):
            read_everything(tmp_path / "a.npy")
