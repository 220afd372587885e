import errno
import fcntl
import os
from pathlib import Path

import pytest
from running import same_weights, stopped

import kilnlm
from kilnlm import UserError
from kilnlm.runtime.locks import Lock

ANOTHER_NODES_LOCK = "4242\nanother-node\n"


@pytest.fixture(params=[errno.ENOSYS, errno.ENOLCK])
def _no_flock(request, monkeypatch):
    def flock(*_):
        raise OSError(request.param, os.strerror(request.param))

    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr("kilnlm.runs.folder._LOCK_WAIT_SECONDS", 0)


@pytest.mark.usefixtures("_no_flock")
def test_a_run_works_without_flock_and_a_stale_lock_has_a_way_out(tiny, tmp_path):
    keys = tiny | {"tokenizer": "bpe:270", "data.cache_dir": str(tmp_path / "cache")}
    whole = kilnlm.train(keys | {"out": str(tmp_path / "whole")})
    stopped(keys, 4)
    lock = Path(keys["out"], ".lock")
    lock.write_text(ANOTHER_NODES_LOCK)
    with pytest.raises(UserError, match=f"no flock.*delete {lock}"):
        kilnlm.train(keys)
    lock.unlink()
    assert same_weights(kilnlm.train(keys).out, whole.out)


@pytest.mark.usefixtures("_no_flock")
def test_a_long_wait_names_the_file_once(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("kilnlm.runtime.locks._QUIET_WAIT_SECONDS", 0)
    (tmp_path / "lock").write_text(ANOTHER_NODES_LOCK)
    lock = Lock(tmp_path / "lock")
    assert not lock.acquire() and not lock.acquire()
    assert capsys.readouterr().err.count(f"delete {lock.path}") == 1
    lock.path.unlink()
    assert lock.acquire()


def test_nobody_is_told_to_delete_an_flock(tmp_path):
    holder, other = Lock(tmp_path / "lock"), Lock(tmp_path / "lock")
    assert holder.acquire() and not other.acquire() and other.way_out() == ""
    holder.release()
    assert other.acquire()
