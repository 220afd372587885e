import numpy as np
import pytest
from data.kit import TEXTS, shrink_shards, write_ids, write_jsonl


@pytest.fixture
def small_shards(monkeypatch):
    shrink_shards(monkeypatch.setattr)


@pytest.fixture
def cache_dir(tmp_path, monkeypatch):
    """An empty cache, for this test and the processes that it starts."""
    monkeypatch.setenv("KILNLM_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def four_files(tmp_path):
    """A folder with TEXTS. With small shards, each file is a partition."""
    for number in range(4):
        write_jsonl(tmp_path / f"data/{number}.jsonl", TEXTS[number * 300 :][:300])
    return tmp_path / "data"


@pytest.fixture
def counting_files(tmp_path):
    """A folder of five uneven token files that count from 1 to 5,000."""
    (tmp_path / "ids").mkdir()
    for number, ids in enumerate(np.split(np.arange(1, 5001), [3, 700, 701, 3000])):
        write_ids(tmp_path / f"ids/{number}.bin", ids)
    return tmp_path / "ids"
