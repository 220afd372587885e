"""Single differences, in this process."""

import resource
import threading
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest
from other_systems.pretending import M2_PRO, Mac, Windows
from running import same_weights, saved_steps, stopped, without_shape

import kilnlm
from kilnlm import UserError
from kilnlm.data.store import checksums
from kilnlm.data.tokenize.cache import use_entry
from kilnlm.kernels.cpu import library
from kilnlm.runs.checkpoints import prune_checkpoints
from kilnlm.runtime import files
from kilnlm.runtime.launch import ranks_to_start
from kilnlm.runtime.signals import stop_requests
from kilnlm.runtime.system import file_system, host
from kilnlm.runtime.system.terminal import quote

OWN_MODEL = Path(__file__).parents[2] / "examples/own_model.py"


@pytest.fixture
def windows():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(file_system, "_BUSY_TIMEOUT_SECONDS", 0.05)
        yield Windows(patch)


@pytest.fixture
def mac(tmp_path):
    with pytest.MonkeyPatch.context() as patch:
        yield Mac(patch, tmp_path)


def test_a_checkpoint_that_is_being_read_is_pruned_later(windows, tmp_path, capsys):
    folder = tmp_path / "checkpoints"
    for step in (1, 2, 3):
        (folder / f"step-{step:08}").mkdir(parents=True)
        (folder / f"step-{step:08}/weights-00000.safetensors").touch()
    with (folder / "step-00000001/weights-00000.safetensors").open("rb"):
        prune_checkpoints(folder, 1, [], [])
    assert saved_steps(tmp_path) == [1, 3] and "step-00000001 is kept" in capsys.readouterr().err
    prune_checkpoints(folder, 1, [], [])
    assert [path.name for path in folder.iterdir()] == ["step-00000003"]


def test_an_open_file_may_be_written_again_but_not_changed(windows, tmp_path):
    shard = tmp_path / f"tokens-{'0' * 20}/part-000000/000000.shard"
    shard.parent.mkdir(parents=True)
    files.write_text(shard, "tokens")
    with shard.open("rb"):
        files.write_text(shard, "tokens")
        with pytest.raises(PermissionError, match="another program may have it open"):
            files.write_text(shard, "others")
    assert [path.read_text() for path in shard.parent.iterdir()] == ["tokens"]


def test_a_new_file_is_flushed_once_a_scanner_lets_it_be_opened_for_writing(windows, tmp_path):
    refusals, real_open = [PermissionError(13, "Permission denied")], Path.open

    def open_file(path, mode="r", *arguments, **options):
        if mode == "r+b" and refusals:
            raise refusals.pop()
        return real_open(path, mode, *arguments, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Path, "open", open_file)
        files.write_text(tmp_path / "new", "text")
    assert not refusals and (tmp_path / "new").read_text() == "text"


def test_a_change_shows_where_ctime_is_the_time_of_creation(tmp_path, monkeypatch):
    shard = tmp_path / "000000.shard"
    shard.touch()
    checksums.write_checksum(shard)
    assert checksums.is_untouched(shard)
    stat, changed = Path.stat, SimpleNamespace(st_ctime_ns=0, st_mtime_ns=2**62)
    monkeypatch.setattr(
        Path, "stat", lambda path, **options: changed if path == shard else stat(path, **options)
    )
    assert not checksums.is_untouched(shard)


def test_a_refused_run_does_not_try_to_delete_its_held_lock(windows, tiny):
    with pytest.raises(UserError, match="no file or folder"):
        kilnlm.train(tiny | {"data": "/no-such-file.txt"})
    assert windows.refused == []


def test_a_path_that_would_grow_too_long_is_refused_before_any_work(windows, tiny, tmp_path):
    for key in ("out", "data.cache_dir"):
        with pytest.raises(UserError, match=f"Give --{key} a path of at most 129 characters"):
            kilnlm.train(tiny | {key: str(tmp_path / ("x" * 130))})
    windows.registry["LongPathsEnabled"] = 1
    file_system.refuse_long_path(tmp_path / ("x" * 130), "--out")


def test_no_path_inside_a_run_is_longer_than_that_allows_for(tiny, tmp_path, monkeypatch):
    paths, sync = [], files.sync
    monkeypatch.setattr(files, "sync", lambda path, **options: paths.append(path) or sync(path, **options))
    kilnlm.train(
        tiny | {"out": str(tmp_path / "run"), "data.cache_dir": str(tmp_path / "run"), "tokenizer": "bpe:270"}
    )
    longest = max(len(str(path)) for path in paths) - len(str(tmp_path / "run"))
    assert 100 < longest <= file_system._INNER_PATH_CHARS


def test_closing_the_window_asks_for_a_stop_and_waits_for_it(windows):
    with stop_requests() as request:
        (handler,) = windows.console_handlers
        assert not handler(0) and request.reason is None  # Ctrl-C is left to the signal's handler
        closing = threading.Thread(target=handler, args=(2,))
        closing.start()
        while request.reason is None and closing.is_alive():
            closing.join(0.01)
        closing.join(0.01)
        assert request.reason == "a closed window" and closing.is_alive()
    closing.join()
    assert windows.console_handlers == []


def test_windows_gets_one_rank_and_no_c_kernels(windows, tiny, monkeypatch, capsys):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    assert ranks_to_start(None, "auto") == 1
    with pytest.raises(UserError, match="WSL"):
        kilnlm.train(tiny | {"devices": 2})
    assert not library._load.__wrapped__().is_failure and not capsys.readouterr().err


@pytest.mark.parametrize(
    ("word", "quoted"),
    [
        ("runs/a-1", "runs/a-1"),
        (r"runs\a", r'"runs\a"'),
        (r"C:\my runs\R&D", r'"C:\my runs\R&D"'),
        ("D:\\", r'"D:\\"'),
    ],
)
def test_commands_are_quoted_for_windows_shells(windows, word, quoted):
    assert quote(word) == quoted


def test_a_user_s_model_gets_int64_ids_in_the_trial_steps_too(windows, tiny):
    keys = without_shape(tiny) | {"model.arch": f"{OWN_MODEL}:ConvLM", "model.width": 16}
    assert kilnlm.plan(keys)["seconds"] > 0
    stopped(keys, 1)


def test_a_run_from_windows_resumes_here(tiny, tmp_path):
    keys = without_shape(tiny) | {"model.arch": f"{OWN_MODEL}:ConvLM", "model.width": 16}
    whole = kilnlm.train(keys | {"out": str(tmp_path / "whole")})
    stopped(keys, 4)
    run = Path(keys["out"])
    for name in ("config.yaml", "run.json"):
        text = (run / name).read_text()
        for folder in (OWN_MODEL.parent, Path(keys["data"]).parent):
            text = text.replace(f"{folder}/", "C:\\\\work\\\\" if name == "run.json" else "C:\\work\\")
        (run / name).write_text(text)
    assert same_weights(kilnlm.resume(run, data=keys["data"]).out, whole.out)


def test_a_mac_names_its_chip_and_leaves_out_its_efficiency_cores(mac, monkeypatch):
    monkeypatch.setattr("psutil.cpu_count", lambda logical: 10)
    assert (host.processor_name(), host.cores()) == ("Apple M2 Pro", 6)
    monkeypatch.setitem(M2_PRO, "hw.perflevel1.name", b"Performance\0")  # as an M5 Pro calls its second kind
    assert host.cores() == 10


def test_a_mac_flushes_its_drive_s_cache_around_each_rename_that_publishes(mac, tmp_path):
    with files.atomic_folder(tmp_path / "model") as draft:
        for name in ("a", "b", "c"):
            files.write_text(draft / name, "text")
    assert mac.full_syncs[-2:] == [draft, tmp_path]
    assert set(mac.full_syncs) == {draft, tmp_path}


def test_a_mac_without_developer_tools_starts_no_compiler(mac, capsys):
    missing = library._load.__wrapped__()
    assert "xcode-select --install" in missing.reason and not missing.is_failure
    assert not capsys.readouterr().err


def test_a_mixture_may_have_more_sources_than_a_mac_has_descriptors(mac, tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    try:
        mac.limit_open_files()
        with ExitStack() as stack:
            entries = {stack.enter_context(use_entry(tmp_path, "tokens", key, "")) for key in range(260)}
        assert len(entries) == 260
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
