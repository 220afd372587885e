import json
import shutil

from running import command

import kilnlm


def test_ranks_prepare_together(corpus, tmp_path):
    (tmp_path / "texts").mkdir()
    for number in range(3):
        shutil.copy(corpus, tmp_path / f"texts/{number}.jsonl")
    done = command(
        "prepare",
        "--data",
        tmp_path / "texts",
        "--tokenizer",
        "bytes",
        "--devices",
        2,
        "--json",
        env={"KILNLM_CACHE": str(tmp_path)},
    )
    assert (
        json.loads(done.stdout)["digest"]
        == kilnlm.prepare(data=tmp_path / "texts", tokenizer="bytes")["digest"]
    )
