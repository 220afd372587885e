import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from running import events, losses, rows, same_weights, saved_steps, stopped, write_corpus

import kilnlm
from kilnlm import UserError
from kilnlm.runs.folder import RunFolder


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"optim.name": "adamw", "train.precision": "fp16"},
        {"train.steps": None, "train.epochs": 2.5, "data.max_rows": 12},
        {
            "train.steps": None,
            "train.epochs": 1,
            "data.max_rows": 30,
            "data.stream": True,
            "data.shuffle_window": 300,
        },
        {"model.arch": "pmnet", "model.attention_dropout": 0.2, "model.memory_size": 8},
    ],
    ids=["muon", "adamw fp16", "epochs", "stream", "dropout"],
)
def test_a_run_in_three_parts_equals_an_unbroken_one(tiny, tmp_path, keys):
    whole = kilnlm.train(tiny | keys | {"out": str(tmp_path / "whole")})
    stopped(tiny | keys, 4)
    stopped(tiny | keys, 8)
    run = kilnlm.resume(tiny["out"])
    assert same_weights(run.out, whole.out) and losses(run.out) == losses(whole.out)
    assert [event["step"] for event in events(run.out, "resume")] == [4, 8]


def test_a_run_and_its_data_may_move_and_outlive_the_cache(tiny, corpus, tmp_path):
    keys = tiny | {"tokenizer": "bpe:280", "data.cache_dir": str(tmp_path / "cache")}
    whole = kilnlm.train(keys | {"out": str(tmp_path / "whole")})
    stopped(keys, 5)
    shutil.rmtree(tmp_path / "cache")
    moved = Path(keys["out"]).rename(tmp_path / "moved")
    assert same_weights(
        kilnlm.resume(moved, data=shutil.copy(corpus, tmp_path / "renamed.jsonl")).out, whole.out
    )


def test_another_run_is_refused_and_the_folder_is_untouched(tiny, corpus, tmp_path):
    keys = tiny | {"data": shutil.copy(corpus, tmp_path / "data.jsonl")}
    stopped(keys, 5)
    before = {path: path.read_bytes() for path in Path(keys["out"]).rglob("*.*") if path.name != ".lock"}
    for change, message in (
        ({"optim.lr": 0.5}, r"optim\.lr was .* and is now 0\.5"),
        ({"seed": 3}, "seed was 0 and is now 3"),
        ({"train.steps": 99}, r"train\.steps was 12"),
        ({"tokenizer": "byt5"}, r"tokenizer \(byt5\) has changed"),
    ):
        with pytest.raises(UserError, match=message):
            kilnlm.train(keys | change)
    write_corpus(keys["data"], seed=1)
    with pytest.raises(UserError, match="training source 1 has changed"):
        kilnlm.train(keys)
    assert before == {path: path.read_bytes() for path in before}


def test_free_and_hardware_keys_may_change(tiny, tmp_path):
    whole = kilnlm.train(tiny | {"out": str(tmp_path / "whole")})
    stopped(tiny, 5)
    run = kilnlm.resume(
        tiny["out"], train={"micro_batch_size": 4, "recompute": True}, checkpoint={"every": 2}
    )
    assert losses(run.out) == pytest.approx(losses(whole.out), abs=1e-4)


def test_a_hardware_flag_that_is_left_out_is_chosen_again(tiny):
    stopped(tiny | {"train.precision": "fp16"}, 5)
    assert RunFolder(kilnlm.train(tiny).out).config().train.precision == "fp32"


@pytest.mark.parametrize(
    "file", ["weights-00000.safetensors", "optimizer-00000.safetensors", "state.json", "manifest.json"]
)
@pytest.mark.parametrize("harm", ["cut", "flip"])
def test_a_damaged_checkpoint_is_passed_over(tiny, tmp_path, file, harm, capsys):
    keys = tiny | {"checkpoint.every": 4}
    whole = kilnlm.train(keys | {"out": str(tmp_path / "whole")})
    stopped(keys, 8)
    path = Path(keys["out"], "checkpoints/step-00000008", file)
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content if harm == "flip" else content[: len(content) // 2])
    run = kilnlm.train(keys)
    assert "step-00000008 is damaged" in capsys.readouterr().err
    assert same_weights(run.out, whole.out) and losses(run.out) == losses(whole.out)


def test_two_jobs_cannot_share_a_run_and_a_strangers_folder_is_safe(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("kilnlm.runs.folder._LOCK_WAIT_SECONDS", 0)
    with RunFolder(tiny["out"]).locked(), pytest.raises(UserError, match="Another job"):
        kilnlm.train(tiny)
    (tmp_path / "project/model").mkdir(parents=True)
    with pytest.raises(UserError, match="not a kilnlm run"):
        kilnlm.train(tiny | {"out": str(tmp_path / "project")})


def test_checkpoints_hold_no_pickle_and_stand_alone(trained, tmp_path):
    alone = shutil.copytree(trained / "checkpoints/step-00000080", tmp_path / "alone")
    assert {path.suffix for path in alone.iterdir()} == {".json", ".safetensors", ".yaml"}
    assert kilnlm.generate(alone, "the cat") == kilnlm.generate(trained, "the cat")


class TestBranches:
    def test_extending_a_finished_run_equals_one_that_was_long_from_the_start(self, tiny, tmp_path):
        keys = tiny | {"optim.schedule": "wsd", "optim.decay_fraction": 0.5, "optim.weight_decay": 0.1}
        keys |= {"train.counted_tokens": 500}  # as the weight decay, it would follow the length
        short = kilnlm.train(keys).out
        before = {path: path.read_bytes() for path in short.rglob("*.*")}
        longer = kilnlm.train(branch_from=short, out=tmp_path / "longer", train={"steps": 30})
        whole = kilnlm.train(keys | {"out": str(tmp_path / "whole"), "train.steps": 30})
        assert same_weights(longer.out, whole.out) and losses(longer.out) == losses(whole.out)[6:]
        assert before == {path: path.read_bytes() for path in short.rglob("*.*")}

    def test_cooling_down_goes_on_from_the_learning_rate_and_resumes_alone(self, tiny, tmp_path):
        stopped(tiny | {"train.steps": 1000}, 50)
        branch = {"from": tiny["out"], "out": str(tmp_path / "cooled")}
        whole = kilnlm.train(branch | {"out": str(tmp_path / "whole")})
        log, origin = rows(whole.out / "metrics.jsonl"), rows(Path(tiny["out"], "metrics.jsonl"))
        assert [row["step"] for row in log] == list(range(51, 61))
        assert log[0]["lr"] == pytest.approx(origin[-1]["lr"]) and log[-1]["lr"] < 0.11 * log[0]["lr"]
        assert log[0]["loss"] < origin[0]["loss"] / 2
        stopped(branch, 55)
        shutil.rmtree(tiny["out"])
        assert same_weights(kilnlm.train(branch).out, whole.out)

    def test_cooling_down_on_other_data(self, trained, tmp_path):
        (tmp_path / "other.txt").write_text("my owl finds my owl. " * 400)
        run = kilnlm.train(
            {"from": trained}, data=tmp_path / "other.txt", out=tmp_path / "other", train={"tokens": 20_000}
        )
        assert (saved_steps(run.out)[0], run.metrics["step"]) == (16, 53)
        assert kilnlm.generate(run.out, "my owl finds", temperature=0).startswith(
            "my owl finds my owl. my owl"
        )
        assert json.loads((run.out / "run.json").read_text())["data"]["sources"][0]["name"] == "other.txt"

    def test_a_branch_keeps_its_origins_tokenizer_and_stays_below_the_peak(self, trained, tmp_path):
        (tmp_path / "other.txt").write_text("QUITE OTHER WORDS. " * 400)
        keys = {
            "from": trained / "checkpoints/step-00000016",
            "data": tmp_path / "other.txt",
            "out": tmp_path / "new",
        }
        keys |= {"tokenizer": "bpe:300", "optim.warmup_steps": 20, "train.seq_len": 128}
        stopped(keys, 18)
        run, origin = kilnlm.train(keys), rows(trained / "metrics.jsonl")
        assert (run.model / "tokenizer.json").read_text() == (trained / "model/tokenizer.json").read_text()
        assert max(row["lr"] for row in rows(run.out / "metrics.jsonl")) <= origin[0]["lr"]
        assert json.loads((run.model / "config.json").read_text())["max_position_embeddings"] == 128

    def test_weights_without_a_tokenizer_do_not_get_a_new_one(self, tiny, corpus, tmp_path):
        np.arange(5000, dtype="<u2").clip(max=256).tofile(tmp_path / "ids.bin")
        ids = {
            "data": tmp_path / "ids.bin",
            "data.token_dtype": "uint16",
            "tokenizer": None,
            "model.vocab_size": 257,
        }
        origin = kilnlm.train(tiny | ids).out
        for start in ({"from": origin}, {"model.init_from": origin, "train.steps": 2}):
            with pytest.raises(UserError, match="Give its --tokenizer"):
                kilnlm.train(start, data=corpus, out=tmp_path / "new")
        assert kilnlm.train({"from": origin}, data=corpus, tokenizer="bytes", out=tmp_path / "new").metrics[
            "val_bpb"
        ]

    def test_a_branch_under_a_budget(self, trained, tmp_path):
        run = kilnlm.train({"from": trained}, out=tmp_path / "more", budget="10m", data={"max_rows": 40})
        assert run.metrics["step"] > 100 and run.metrics["loss"] < losses(trained)[15]

    def test_what_a_branch_cannot_change(self, trained, tmp_path, tiny):
        for keys, message in (
            ({"model.hidden_size": 64}, "keeps model"),
            ({"train.steps": 10}, "counts those too"),
        ):
            with pytest.raises(UserError, match=message):
                kilnlm.train(keys, branch_from=trained, out=tmp_path / "new")
        with pytest.raises(UserError, match="different run"):
            kilnlm.train(branch_from=trained, out=kilnlm.train(tiny).out)
