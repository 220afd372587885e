import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from running import losses, rows, same_weights, saved_steps, stopped, write_corpus

import kilnlm
from kilnlm import UserError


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


def test_a_branch_goes_on_at_the_same_token_or_at_the_start_of_other_data(tiny, tmp_path):
    stopped(tiny | {"train.steps": 100}, 10)
    other = write_corpus(tmp_path / "other.jsonl", seed=1)
    for name, keys, position in (
        ("same", {}, 60),
        ("longer", {"train.seq_len": 64}, 30),
        ("other", {"data": other}, 0),
    ):
        stopped({"from": tiny["out"], "out": tmp_path / name} | keys, 11)
        state = json.loads((tmp_path / name / "checkpoints/step-00000011/state.json").read_text())
        assert state["position"] == position + 6


def test_a_branch_that_validates_on_the_copy_paste_task_scores_it_by_distance(tiny, tmp_path):
    stopped(tiny | {"tokenizer": "byt5"}, 2)
    run = kilnlm.train({"from": tiny["out"]}, val="copy-paste:max_len=8,rows=20", out=tmp_path / "branch")
    assert "val_by_distance" in run.metrics


@pytest.mark.parametrize("origin_steps", [80, 10**7])
def test_an_extension_that_will_end_short_of_its_origin_is_warned_of(trained, tmp_path, capsys, origin_steps):
    origin = shutil.copytree(trained, tmp_path / "origin")
    with (origin / "events.jsonl").open("a") as log:
        print(json.dumps({"event": "export", "step": origin_steps}), file=log)
    stopped({"from": str(origin), "budget": "10m", "out": str(tmp_path / "branch")}, 20)
    assert ("likely to stay the better one" in capsys.readouterr().err) == (origin_steps > 80)


def test_a_branch_of_a_budget_run_does_not_inherit_its_derived_export(tiny, tmp_path):
    stopped(tiny | {"train.steps": None, "budget": "1h"}, 3)
    branch = kilnlm.train(branch_from=tiny["out"], out=str(tmp_path / "branch"), data={"val_fraction": 0})
    assert branch.metrics["step"] == 13
