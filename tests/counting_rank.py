"""`rank.py` under a counting backend, which fails on rank 1 in a run whose folder is named for that."""

import json
import os
import runpy
from pathlib import Path

import pytest
from counting import CountingBackend, failing

import kilnlm

train = kilnlm.train


def counted_train(keys):
    out, rank = Path(keys["out"]), os.environ["RANK"]
    with pytest.MonkeyPatch.context() as monkeypatch:
        backend = CountingBackend(monkeypatch)
        if "failing" in out.name and rank == "1":
            backend.fails = failing("backward")
        train(keys)
    counts = {"graphs": len(backend.graphs), "dynamic": len(backend.dynamic_shapes())}
    out.with_suffix(f".{rank}.json").write_text(json.dumps(counts))


kilnlm.train = counted_train
runpy.run_path(str(Path(__file__).with_name("rank.py")))
