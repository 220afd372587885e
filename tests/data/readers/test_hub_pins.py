import json
import shutil
from pathlib import Path

import pytest
from running import losses, same_weights, stopped

import kilnlm
from kilnlm import UserError

OTHER_TEXT = b'{"text": "quite another text, and a long enough one to train on"}\n' * 300


@pytest.fixture(params=[False, True], ids=["whole", "stream"])
def keys(tiny, tmp_path, request):
    return tiny | {
        "data": "hf:org/set",
        "data.stream": request.param,
        "data.cache_dir": str(tmp_path / "cache"),
    }


@pytest.fixture
def commit(hub, corpus):
    return hub.add("org/set", {"train.jsonl": corpus.read_bytes(), "README.md": b"A card."})


@pytest.fixture
def whole(keys, commit, tmp_path):
    """An unbroken run. The one at `out` is stopped."""
    stopped(keys, 4)
    return kilnlm.train(keys | {"out": str(tmp_path / "whole")}).out


def test_a_resume_and_a_branch_read_the_commit_that_the_run_began_with(hub, keys, whole, tmp_path):
    hub.add("org/set", {"train.jsonl": OTHER_TEXT})
    shutil.rmtree(tmp_path / "cache")
    branch = kilnlm.train(branch_from=keys["out"], out=str(tmp_path / "branch"), train={"steps": 12})
    assert losses(branch.out)[0] == losses(whole)[4]
    assert same_weights(kilnlm.resume(keys["out"]).out, whole)
    assert losses(kilnlm.train(keys | {"out": str(tmp_path / "new")}).out) != losses(whole)


def test_a_run_with_its_tokens_cached_resumes_without_the_hub(hub, keys, whole):
    hub.stop()
    assert same_weights(kilnlm.resume(keys["out"]).out, whole)
    assert hub.waits == []


def test_a_run_that_stored_no_commit_resumes_when_given_it(hub, keys, commit, whole):
    record_file = Path(keys["out"], "run.json")
    record = json.loads(record_file.read_text())
    del record["hub_listings"]  # as release 0.1.0 wrote it
    record_file.write_text(json.dumps(record))
    newer = hub.add("org/set", {"train.jsonl": OTHER_TEXT})
    for revision in ({}, {"data.revision": newer}):
        with pytest.raises(UserError, match=r"source 1 has changed.*--data\.revision"):
            kilnlm.resume(keys["out"], **revision)
    with pytest.raises(kilnlm.Stopped):
        kilnlm.resume(keys["out"], **{"data.revision": commit, "train.stop_at_step": 8})
    assert same_weights(kilnlm.resume(keys["out"]).out, whole)


def test_a_new_run_has_its_text_field_checked_like_a_local_files(hub, tiny):
    record = {"source": "forum", "posts": [{"role": "user", "content": "a long question " * 20}]}
    hub.add("org/chats", {"train.jsonl": (json.dumps(record) + "\n").encode() * 300})
    with pytest.raises(UserError, match=r"data\.text_field"):
        kilnlm.train(tiny | {"data": "hf:org/chats"})
