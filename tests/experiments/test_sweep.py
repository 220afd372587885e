import json
import shutil
import signal
import subprocess
import time
from pathlib import Path
from statistics import fmean, stdev

import pytest
from running import COMMAND, TINY, command, events, options, rows, same_weights, write_corpus

import kilnlm
from kilnlm import UserError
from kilnlm.cli.main import run as run_command
from kilnlm.cli.options import parse_varied
from kilnlm.experiments import run_pool
from kilnlm.experiments.scaling_points import read_points
from kilnlm.experiments.slots import share_cores, share_gpus, share_of_this_task, total_seconds

LRS = {"optim.lr": [0.001, 0.03]}


@pytest.fixture
def keys(corpus, tmp_path):
    return TINY | {"data": str(corpus), "out": str(tmp_path / "sweep")}


@pytest.fixture
def started(monkeypatch):
    """Runs each job in this process, which spares importing torch for it. Has the name of each."""
    names = []

    class Finished:
        def __init__(self, words, stderr, **unused):
            config = kilnlm.api.arguments.read_recipe(words[-1])
            names.append(Path(config["out"]).name)
            self.status = 0
            try:
                kilnlm.train(config)
            except kilnlm.KilnError as error:
                stderr.write(f"Error: {error}\n".encode())
                self.status = error.exit_status

        def poll(self):
            return self.status

    monkeypatch.setattr(run_pool, "subprocess", type("Module", (), {"Popen": Finished, "DEVNULL": None}))
    monkeypatch.setattr(run_pool, "_POLL_SECONDS", 0)
    monkeypatch.setattr("kilnlm.planning.estimates.duration._TIMING_SECONDS", 0)
    return names


def test_it_ranks_the_runs_that_train_would_make(keys, started, tmp_path):
    result = kilnlm.sweep(keys, vary=LRS, seeds=2)
    best, worst = result["rows"]
    assert (best["keys"], worst["keys"], worst["within_noise"]) == (
        {"optim.lr": 0.03},
        {"optim.lr": 0.001},
        False,
    )
    losses = [rows(Path(run, "metrics.jsonl"))[-1]["val_loss"] for run in best["runs"]]
    assert (best["val_loss"], best["val_loss_std"]) == (fmean(losses), stdev(losses)) and losses[0] != losses[
        1
    ]
    alone = kilnlm.train(keys | {"optim.lr": 0.03, "seed": 1, "out": str(tmp_path / "alone")})
    assert same_weights(best["runs"][1], alone.out)
    (warning,) = result["warnings"]
    assert "differ in optim.lr, and are fitted as if" in read_points([keys["out"]]).warnings[0]
    page = Path(result["report"]).read_text()
    assert (
        "0.03, is the highest" in warning
        and "0.03, is the highest" in page
        and f"{best['val_loss']:.4f} ±" in page
    )


def test_a_wider_grid_trains_only_what_is_new(keys, started):
    kilnlm.sweep(keys, vary=LRS)
    assert kilnlm.sweep(keys, vary={"optim.lr": ["3e-2", "1e-3", 0.03]})["planned_seconds"] == 0
    assert sorted(started) == ["lr=0.001,seed=0", "lr=0.03,seed=0"]
    started.clear()
    wider = {"optim.lr": [0.03], "train.steps": [12, 6], "optim.clip": [1.0], "optim.momentum": [0.9]}
    assert len(kilnlm.sweep(keys, vary=wider, seeds=2)["rows"]) == 2
    assert len(started) == 3 and not [name for name in started if "steps=12" in name and "seed=0" in name]
    with pytest.raises(UserError, match=r"different sweep: train\.seq_len was 32 and is now 16"):
        kilnlm.sweep(keys | {"train.seq_len": 16}, vary=LRS)


def test_a_hardware_key_that_is_varied_gives_runs_of_their_own(keys, started):
    result = kilnlm.sweep(keys, vary={"train.recompute": [False, True]})
    assert len({row["runs"][0] for row in result["rows"]}) == len(started) == 2
    (row,) = kilnlm.sweep(keys | {"train.recompute": True}, seeds=2)["rows"]
    assert Path(row["runs"][0]).name == "recompute=true,seed=0" and len(started) == 3
    with pytest.raises(UserError, match=r"different sweep: train\.precision"):
        kilnlm.sweep(keys | {"train.precision": "bf16"}, seeds=2)


def test_its_data_may_move_but_not_change(keys, corpus, started, tmp_path, monkeypatch):
    keys |= {"data": shutil.copy(corpus, tmp_path / "first.jsonl"), "val": str(corpus)}
    kilnlm.sweep(keys, vary={"optim.lr": [0.01]})
    moved = keys["data"] = keys["data"].rename(tmp_path / "moved.jsonl")
    assert len(kilnlm.sweep(keys, vary={"optim.lr": [0.01, 0.02]})["warnings"]) == 1 and len(started) == 2

    text = moved.read_text()
    moved.write_text(text[:1000] + text[1000:].replace("the", "one", 1))
    with pytest.raises(UserError, match=r"moved\.jsonl has changed since"):
        kilnlm.sweep(keys, vary={"optim.lr": [0.01, 0.02]})
    # In the middle of a large file, only the runs see it.
    recorded = json.loads(Path(keys["out"], "sweep.json").read_text())["sources"]
    monkeypatch.setattr("kilnlm.experiments.sweep_job.source_digests", lambda configs: recorded)
    assert "training data changed" in kilnlm.sweep(keys, vary={"optim.lr": [0.01, 0.03]})["warnings"][0]


def test_a_damaged_run_is_left_out_and_a_dry_run_judges_no_edge(keys, started):
    best, _ = kilnlm.sweep(keys, vary=LRS)["rows"]
    assert kilnlm.sweep(keys, vary={"optim.lr": [0.03, 0.01]}, dry_run=True)["warnings"] == []
    Path(best["runs"][0], "run.json").write_text("{")
    result = kilnlm.sweep(keys, vary=LRS)
    assert list(result["failed"]) == best["runs"] and result["rows"][0]["keys"] == {"optim.lr": 0.001}
    shutil.rmtree(best["runs"][0])
    assert kilnlm.sweep(keys, vary=LRS)["rows"][0] == best


def test_the_threads_of_the_environment_are_kept(keys, started, monkeypatch, capsys):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    kilnlm.sweep(keys, vary=LRS, parallel=1, dry_run=True)
    assert "1 at a time, each on 1 core(s)" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            {"vary": {"model.num_attention_heads": [4, 5]}},
            "With num_attention_heads=5: .* No run was started",
        ),
        ({"vary": {"train.seq_len": [32, 10**6]}}, "With seq_len=1000000: "),
        ({"vary": {"optim.rl": [1]}}, "Unknown key optim.rl"),
        ({"vary": {"optim.lr": 0.1}}, "Give a list of values"),
        ({"vary": {"data.max_rows": [50, 100]}}, "Give --val"),
        ({"vary": {"val": ["a", "b"]}}, "one validation set"),
        ({"vary": LRS, "data.val_fraction": 0}, "no validation data"),
        ({"vary": {"seed": [1, 2]}, "seeds": 2}, "Give only one"),
        ({"vary": {"seed": range(101), "train.steps": range(1, 101)}}, "at most 10,000"),
        ({"vary": LRS, "seeds": 0}, "from 1 up"),
        ({"vary": LRS, "callbacks": []}, "in a loop"),
        ({}, "nothing to sweep"),
    ],
)
def test_a_mistake_is_found_before_any_work(keys, started, arguments, message):
    with pytest.raises(UserError, match=message):
        kilnlm.sweep(keys, **arguments)
    assert not started and not Path(keys["out"]).exists()


def test_a_failed_run_stops_no_other_and_is_not_repeated(keys, started, capsys):
    keys |= {"optim.name": "adamw", "guard.rollbacks": 0, "guard.patience": 1}
    words = ["sweep", *options(keys), "--vary", "optim.lr=1e18,0.003"]
    for _ in range(2):
        assert run_command([*words, "--json"]) == 1
        result = json.loads(capsys.readouterr().out)
        good, bad = result["rows"]
        assert good["val_loss"] > 0 and bad["val_loss"] is None and list(result["failed"]) == bad["runs"]
    assert len(started) == 2
    run_command(words)
    assert "0 of 1, 1 failed" in capsys.readouterr().out


def test_other_tokenizers_are_ranked_by_bits_per_byte(keys, started):
    result = kilnlm.sweep(keys | {"train.steps": 4}, vary={"tokenizer": ["bytes", "bpe:330"]})
    first, second = result["rows"]
    assert (
        result["metric"] == "val_bpb"
        and first["val_bpb"] < second["val_bpb"]
        and first["val_loss"] > second["val_loss"]
    )
    assert result["warnings"] == []


def test_runs_of_any_length_or_data_share_the_tokenizer_and_the_validation_text(corpus, started, tmp_path):
    keys = {
        key: value
        for key, value in TINY.items()
        if key not in ("tokenizer", "train.steps", "eval.max_tokens")
    }
    big = write_corpus(tmp_path / "big.jsonl", 3000)
    result = kilnlm.sweep(keys, data=str(big), vary={"train.tokens": [1000, 9000]}, out=tmp_path / "lengths")
    chosen = [
        kilnlm.plan(keys, data=str(big), train={"tokens": n})["chosen"]["tokenizer"] for n in (1000, 9000)
    ]
    assert chosen[0]["value"] != chosen[1]["value"] and result["metric"] == "val_loss"
    assert (
        len(
            {
                json.loads(Path(row["runs"][0], "results.json").read_text())["config"]["tokenizer"]
                for row in result["rows"]
            }
        )
        == 1
    )

    result = kilnlm.sweep(
        TINY, data=str(big), val=str(corpus), vary={"data.max_rows": [20, 90]}, out=tmp_path / "rows"
    )
    for row in result["rows"]:
        sources = json.loads(Path(row["runs"][0], "run.json").read_text())["data"]["sources"]
        assert [source["documents"] for source in sources] == [row["keys"]["data.max_rows"], 200]


def test_a_flag_of_transformers_and_a_branch_can_be_swept(trained, started, tmp_path):
    result = kilnlm.sweep(branch_from=str(trained), vary={"max_steps": [20, 24]}, out=tmp_path / "sweep")
    assert sorted(row["keys"]["train.steps"] for row in result["rows"]) == [20, 24] and not result["failed"]


def test_the_tasks_of_a_slurm_array_divide_the_runs(keys, started, monkeypatch):
    for task, expected in ((5, 1), (3, 3)):
        for name, value in {"ID": task, "MIN": 3, "MAX": 5, "STEP": 2, "COUNT": 2}.items():
            monkeypatch.setenv(f"SLURM_ARRAY_TASK_{name}", str(value))
        result = kilnlm.sweep(keys, vary={"optim.lr": [0.01, 0.02, 0.03]})
        assert len(set(started)) == len(started) == expected == sum(row["finished"] for row in result["rows"])
    monkeypatch.setenv("SLURM_ARRAY_TASK_MAX", "9")
    with pytest.raises(UserError, match="evenly spaced"):
        share_of_this_task([1])


def test_it_writes_over_nothing_and_is_not_read_as_data(keys, corpus, trained, started, tmp_path):
    (tmp_path / "theirs/logs").mkdir(parents=True)
    for out in (tmp_path / "theirs", trained, corpus):
        with pytest.raises(UserError, match="another --out"):
            kilnlm.sweep(keys, vary=LRS, out=out)
    (tmp_path / "data").mkdir()
    shutil.copy(corpus, tmp_path / "data")
    inside = keys | {"data": str(tmp_path / "data"), "out": str(tmp_path / "data/sweep")}
    assert kilnlm.sweep(inside, vary=LRS, dry_run=True)["planned_seconds"] > 0 and not started
    kilnlm.sweep(inside, vary=LRS)
    assert kilnlm.prepare(data=inside["data"], tokenizer="bytes")["documents"] == 200


def test_real_processes_stop_on_a_signal_and_the_same_command_resumes(keys, tmp_path):
    keys |= {"train.steps": 400, "eval.every": 400}
    words = ["sweep", *options(keys), "--vary", "optim.lr=0.01,0.02", "--parallel", "2", "--json"]
    with subprocess.Popen([*COMMAND, *words], stderr=subprocess.PIPE, text=True) as sweep:
        while len([log for log in tmp_path.glob("sweep/*/metrics.jsonl") if log.stat().st_size]) < 2:
            assert sweep.poll() is None, sweep.stderr.read()
            time.sleep(0.005)
        sweep.send_signal(signal.SIGTERM)
        assert sweep.wait(60) == 75
    states = [run["state"] for run in kilnlm.status(keys["out"])["runs"]]
    assert "stopped" in states and "running" not in states
    ended = command(*words)
    assert ended.returncode == 0, ended.stderr
    runs = [Path(row["runs"][0]) for row in json.loads(ended.stdout)["rows"]]
    assert all([row["step"] for row in rows(run / "metrics.jsonl")] == list(range(1, 401)) for run in runs)
    assert any(event["step"] > 0 for run in runs for event in events(run, "resume"))


def test_the_cores_go_to_whichever_way_is_faster():
    def slots(seconds, parallel_fraction):
        return share_cores(seconds, parallel_fraction, startup_seconds=3, cores=8, most=min(8, len(seconds)))[
            0
        ].slots

    assert slots([100] * 8, 0.8) == 8 and slots([100] * 2, 0.8) == 2
    assert slots([10_000] + [10] * 7, 0.99) == 1
    assert total_seconds([3, 5, 4, 2], 2) == 7


def test_each_slot_gets_gpus_of_its_own(monkeypatch):
    assert share_gpus(3, 12, 1, None).gpus == ["0", "1", "2"]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7,9")
    sharing = share_gpus(5, 16, 2, None)
    assert (sharing.keys, sharing.environment(1)) == (
        {"devices": 2, "train.threads": 4},
        {"CUDA_VISIBLE_DEVICES": "6,7"},
    )
    assert share_gpus(5, 16, 2, 3).gpus == ["4,5", "6,7", "4,5"]


def test_vary_on_the_command_line():
    texts = [
        "optim.betas=[0.9,0.95],[0.8,0.99]",
        "train.seq-len=128,256",
        "log.prompts='a, b',it's",
        "optim.average=null",
    ]
    assert parse_varied([*texts, "train.seq_len=512"]) == {
        "optim.betas": [["0.9", "0.95"], ["0.8", "0.99"]],
        "train.seq_len": ["128", "256", "512"],
        "log.prompts": [["a, b"], ["it's"]],
        "optim.average": [None],
    }
    for text in ("optim.lr", "optim.lr=1,", "=1", "train.steps=1,000,2,000"):
        with pytest.raises(UserError, match="--vary"):
            parse_varied([text])
