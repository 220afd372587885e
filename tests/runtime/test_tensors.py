import json

import pytest
import torch
from safetensors.torch import load_file

from kilnlm import UserError
from kilnlm.runtime.files import checksum
from kilnlm.runtime.tensors import InMemoryTensors, TensorFiles, TensorSpec, write_tensors

MATRIX = torch.arange(21.0).view(7, 3)


def write(path, tensors, metadata=None):
    return write_tensors(path, InMemoryTensors(tensors).specs, tensors.__getitem__, metadata)


def write_shards(folder, bounds):
    paths = [folder / f"from-{start}" for start, _ in bounds]
    for path, (start, stop) in zip(paths, bounds, strict=True):
        write(path, {"matrix": MATRIX[start:stop]}, {"starts": json.dumps({"matrix": start})})
    return paths


def test_the_safetensors_library_reads_what_is_written(tmp_path):
    tensors = {
        "scalar": torch.tensor(3),
        "transposed": MATRIX.T,
        "bf16": MATRIX.bfloat16(),
        "mask": MATRIX > 4,
    }
    path = tmp_path / "a.safetensors"
    assert write(path, tensors) == checksum(path)
    assert int.from_bytes(path.read_bytes()[:8], "little") % 8 == 0
    torch.testing.assert_close(load_file(path), tensors, rtol=0, atol=0)
    ours = TensorFiles([path])
    torch.testing.assert_close({name: ours.read(name) for name in ours.specs}, tensors, rtol=0, atol=0)


def test_any_rows_are_read_from_shards_in_any_order(tmp_path):
    sharded = TensorFiles(write_shards(tmp_path, [(5, 7), (0, 2), (2, 5)]))
    assert sharded.specs == {"matrix": TensorSpec((7, 3), torch.float32)}
    for start in range(8):
        for stop in range(start, 8):
            assert sharded.read("matrix", range(start, stop)).equal(MATRIX[start:stop])


def test_a_missing_shard_or_a_cut_file_is_an_error(tmp_path):
    paths = write_shards(tmp_path, [(0, 2), (5, 7)])
    with pytest.raises(UserError, match="Rows of matrix are missing"):
        TensorFiles(paths).read("matrix")
    paths[0].write_bytes(paths[0].read_bytes()[:-1])
    with pytest.raises(UserError, match=r"Cannot read .*from-0"):
        TensorFiles(paths)
