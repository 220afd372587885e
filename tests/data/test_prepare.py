import json
import os
import sys

from data.kit import TEXTS, digest_of, with_eos
from running import command

# Python runs this at the start of the launcher and of each rank. It logs who writes which shard. A rank keeps
# its first shard back until the other has one too, so the outcome does not depend on which of them starts first.
SITECUSTOMIZE = """
import os, time
from pathlib import Path
from data.kit import shrink_shards
from kilnlm.data.tokenize.shard_writer import ShardWriter

shrink_shards()
logs, write = Path(__file__).parent, ShardWriter.write
deadline = time.monotonic() + 60

def logged_write(self, path):
    rank = os.environ.get("RANK", "launcher")
    with open(logs / f"{rank}.log", "a") as log:
        print(path, file=log)
    while rank != "launcher" and len(list(logs.glob("*.log"))) < 2 and time.monotonic() < deadline:
        time.sleep(0.01)
    write(self, path)

ShardWriter.write = logged_write
"""


def test_ranks_prepare_together(four_files, cache_dir, tmp_path):
    hooks = tmp_path / "hooks"
    hooks.mkdir()
    (hooks / "sitecustomize.py").write_text(SITECUSTOMIZE)
    env = {"PYTHONPATH": os.pathsep.join([str(hooks), *sys.path])}
    done = command("prepare", "--data", four_files, "--tokenizer", "bytes", "--devices", 2, "--json", env=env)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["digest"] == digest_of(with_eos(TEXTS))

    written = {log.stem: log.read_text().splitlines() for log in hooks.glob("*.log")}
    assert written.keys() == {"0", "1"}
    # Between them they wrote every shard, and none twice.
    assert sorted(written["0"] + written["1"]) == sorted(map(str, cache_dir.rglob("*.shard")))
