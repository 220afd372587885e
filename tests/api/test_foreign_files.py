"""kilnlm changes only what it made, and never reads its own output as data."""

import os
import random
import shutil
import signal
from contextlib import suppress
from pathlib import Path

import pytest
from running import rows, same_weights, saved_steps, stopped

import kilnlm
from kilnlm import UserError
from kilnlm.cli.main import run as command
from kilnlm.runtime.files import atomic_path

# Every name that kilnlm writes somewhere, names close to its drafts', and some of a user's own.
NAMES = [
    *("run.json", "config.yaml", "metrics.jsonl", "events.jsonl", "samples.jsonl", "results.json"),
    *("report.html", "report.png", "comparison.html", "comparison.png", "page.png", ".lock"),
    *("model/weights.pt", "model/README.md", "model/config.json", "tokenizer/vocab.txt", "model_code/net.py"),
    *("checkpoints/last.ckpt", "checkpoints/step-00000003/notes.txt", "checkpoints/step-7/state.json"),
    *(
        "checkpoints/step-00000008/notes.txt",
        "checkpoints/step-00000099/manifest.json",
        "weights-best.safetensors",
    ),
    *(
        "hf/notes.txt",
        "model.gguf",
        ".hf.unfinished",
        ".notes.txt.old.unfinished/a",
        "notes.txt",
        "plots/loss.png",
    ),
]
CONTENTS = [b'{"step":1,"owner":"another tool"}\n', b"<!doctype html><title>mine</title>", b"\x89PNG my own"]


def plant(root, rng, count, planted):
    """Into any folder that is there, and into those that the commands are about to use."""
    folders = sorted(
        {root, root / "run", root / "cache", *(path for path in root.rglob("*") if path.is_dir())}
    )
    for _ in range(count):
        path = rng.choice([root / "run", *rng.choices(folders, k=2)]) / rng.choice(NAMES)
        with suppress(OSError):  # a file may have the name of one of its folders
            if not os.path.lexists(path):
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content := rng.choice(CONTENTS))
                planted[path] = content


def lost(planted):
    """A file that was in the way of an export is kept beside the model, and the user is told."""

    def is_kept(path):
        places = [path, *path.parent.parent.glob(f"replaced-{path.parent.name}-*/{path.name}")]
        return any(place.is_file() and place.read_bytes() == planted[path] for place in places)

    return [path for path in planted if not is_kept(path)]


def export_again(run):
    Path(run, "model/model.safetensors").unlink(missing_ok=True)
    kilnlm.resume(run)


@pytest.mark.parametrize("seed", range(8))
def test_foreign_files_outlive_every_verb(tiny, tmp_path, monkeypatch, seed):
    root = tmp_path / "work"
    root.mkdir()
    monkeypatch.chdir(root)
    keys = tiny | {"out": "run", "data.cache_dir": "cache", "checkpoint.every": 3, "checkpoint.keep": 1}
    keys |= {"tokenizer": "bpe:270", "eval.every": 6}
    data = {"data": keys["data"], "data.cache_dir": "cache"}
    verbs = [
        lambda: kilnlm.plan(keys),
        lambda: kilnlm.prepare(keys),
        lambda: kilnlm.train(keys | {"train.stop_at_step": 4}),
        lambda: kilnlm.report("run"),
        lambda: kilnlm.resume("run"),
        lambda: export_again("run"),
        lambda: kilnlm.train(branch_from="run", out="branch", train={"steps": 14}),
        lambda: kilnlm.evaluate("run", **data, eval={"max_tokens": 64}),
        lambda: kilnlm.generate("run", "the", max_new_tokens=2),
        lambda: kilnlm.export("run", "hf"),
        lambda: kilnlm.export("run", "model.gguf"),
        lambda: kilnlm.report("run", "branch"),
        lambda: kilnlm.report("run", to="page.html"),
        lambda: command(["cache", "clear", "--data.cache-dir", "cache"]),
    ]
    rng, planted = random.Random(seed), {}
    first_planting = 0 if seed < 2 else 3  # most seeds let the run begin, so that the later verbs have work
    for number, verb in enumerate(verbs):
        if number >= first_planting:
            plant(root, rng, 6, planted)
            plant(root / "cache", rng, 2, planted)
        with suppress(UserError, kilnlm.Stopped):
            verb()
        assert lost(planted) == [], f"after verb {number}"
    assert seed < 2 or saved_steps("run")
    assert list(root.glob("cache/tokens-*/*/*.shard")) == []


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


@pytest.mark.parametrize(
    "names",
    [
        ["run.json", "model/weights.pt"],
        ["run.json", "config.yaml", "model/weights.pt"],
        ["results.json"],
        ["report.html"],
        ["samples.jsonl"],
        [".lock"],
    ],
)
def test_another_tools_folder_is_refused_and_untouched(tiny, names):
    for name in names:
        path = Path(tiny["out"], name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text('{"format_version": 1, "name": "theirs"}')
    before = snapshot(tiny["out"])
    with pytest.raises(UserError, match=f"not a kilnlm run, yet holds {names[0]}"):
        kilnlm.train(tiny)
    with pytest.raises(UserError, match="is not a"):
        kilnlm.resume(tiny["out"])
    assert snapshot(tiny["out"]) == before


def test_a_refused_run_leaves_nothing_in_a_folder_of_the_users(tiny):
    Path(tiny["out"]).mkdir()
    Path(tiny["out"], "job.log").touch()
    with pytest.raises(UserError):
        kilnlm.train(tiny | {"train.seq_len": 10**5})
    assert os.listdir(tiny["out"]) == ["job.log"]  # noqa: PTH208
    assert kilnlm.train(tiny).model.is_dir()


def test_a_finished_run_stays_finished_without_its_checkpoints(tiny, capsys):
    run = kilnlm.train(tiny)
    shutil.rmtree(run.out / "checkpoints")
    (run.model / "notes.txt").write_text("mine")
    before = snapshot(run.out)
    assert kilnlm.train(tiny) == run
    assert "finished already" in capsys.readouterr().err
    assert snapshot(run.out) == before


def test_results_and_a_report_of_the_users_stay_and_the_run_finishes(tiny, capsys):
    stopped(tiny, 4)
    for name in ("results.json", "report.html"):
        Path(tiny["out"], name).write_text("mine")
    run = kilnlm.resume(tiny["out"])
    said = capsys.readouterr().err
    for name in ("results.json", "report.html"):
        assert (run.out / name).read_text() == "mine" and f"{name} was not written by kilnlm" in said
    with pytest.raises(UserError, match="not written by kilnlm"):
        kilnlm.report(run.out)
    assert "kilnlm" in kilnlm.report(run.out, to=run.out / "report.html").read_text()


def test_another_export_keeps_notes_and_an_edited_card(tiny):
    run = kilnlm.train(tiny)
    (run.model / "notes.txt").write_text("notes")
    (run.model / "README.md").write_text("my card")
    export_again(run.out)
    (aside,) = run.out.glob("replaced-model-*")
    assert (run.model / "model.safetensors").exists()
    assert (run.model / "notes.txt").read_text() == "notes"
    assert {path.name: path.read_text() for path in aside.iterdir()} == {"README.md": "my card"}


@pytest.mark.parametrize("out", ["run", None, "."])
def test_a_run_inside_its_data_folder_resumes(tiny, corpus, tmp_path, monkeypatch, out):
    folder = tmp_path / "texts"
    folder.mkdir()
    (folder / "story.txt").write_text(" ".join(row["text"] for row in rows(corpus)))
    whole = kilnlm.train(tiny | {"data": str(folder), "out": str(tmp_path / "whole")})
    monkeypatch.chdir(folder)
    if out == "run":
        Path(out).mkdir()
        Path(out, "job.log").write_text("The job has started.")
    stopped(tiny | {"data": ".", "out": out, "data.cache_dir": "cache"}, 4)
    run = out or "runs/texts"
    kilnlm.report(run, to="page.html")
    kilnlm.export(run, "hf")
    kilnlm.export(run, "model.gguf")
    assert same_weights(kilnlm.resume(run).out, whole.out)


@pytest.mark.parametrize("is_dangling", [False, True])
def test_an_export_is_written_through_a_link(trained, tmp_path, is_dangling):
    folder, link = tmp_path / "disk", tmp_path / "link"
    link.symlink_to(folder)
    if not is_dangling:
        folder.mkdir(mode=0o750)
        before = folder.stat()
    kilnlm.export(trained, link)
    assert link.is_symlink() and (folder / "model.safetensors").is_file()
    assert is_dangling or (folder.stat().st_ino, folder.stat().st_mode) == (before.st_ino, before.st_mode)


@pytest.mark.parametrize("name", ["hf", "empty", "model.gguf"])
def test_the_draft_of_a_killed_export_is_swept(trained, tmp_path, name):
    (tmp_path / "empty").mkdir()
    homes = (tmp_path, tmp_path / "empty")
    with pytest.MonkeyPatch.context() as killed:
        killed.setattr("kilnlm.runtime.files.flush", lambda path: path.parent not in homes or 1 / 0)
        killed.setattr(shutil, "rmtree", lambda *_, **__: None)
        killed.setattr(Path, "unlink", lambda *_, **__: None)
        with pytest.raises(ZeroDivisionError):
            kilnlm.export(trained, tmp_path / name)
    assert len(list(tmp_path.rglob("*.unfinished"))) == 1
    under_way = tmp_path / ".other.0123abcd.unfinished"
    under_way.touch()
    kilnlm.export(trained, tmp_path / name)
    assert list(tmp_path.rglob("*.unfinished")) == [under_way]


def test_a_terminated_export_removes_its_draft(trained, tmp_path, monkeypatch):
    def terminate(path):
        signal.getsignal(signal.SIGTERM)(signal.SIGTERM, None)

    monkeypatch.setattr("kilnlm.runtime.files.flush", terminate)
    assert command(["export", str(trained), "--to", str(tmp_path / "hf")]) == 130
    assert list(tmp_path.iterdir()) == []


def test_the_name_of_an_export_gives_its_format(trained, tmp_path):
    assert command(["export", str(trained), "--to", str(tmp_path / "a.gguf")]) == 0
    assert (tmp_path / "a.gguf").read_bytes().startswith(b"GGUF")
    assert kilnlm.export(trained, tmp_path / "b.gguf", format="hf").is_dir()


def test_exports_with_long_and_similar_names_leave_each_others_drafts(trained, tmp_path):
    stem = "a-long-name-" * 6
    with atomic_path(tmp_path / f"{stem}q8_0.gguf") as draft:
        draft.write_text("under way")
        kilnlm.export(trained, tmp_path / f"{stem}f16.gguf")
    assert (tmp_path / f"{stem}q8_0.gguf").read_text() == "under way"


def test_a_refused_resume_names_the_files_that_are_new(tiny, corpus, tmp_path):
    (folder := tmp_path / "texts").mkdir()
    shutil.copy(corpus, folder)
    stopped(tiny | {"data": str(folder)}, 4)
    (folder / "printed.txt").write_text("Training ...")
    with pytest.raises(UserError, match=r"newer than the run: \S+printed\.txt\. "):
        kilnlm.resume(tiny["out"])
