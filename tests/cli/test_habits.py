"""What people expect of a command line."""

import json
import shlex

import pytest
from running import options, rows, stopped

import kilnlm
from kilnlm.api.arguments import merge_config
from kilnlm.cli.help_texts import EXAMPLES, VERBS
from kilnlm.cli.main import run
from kilnlm.cli.options import parse_options, parse_varied
from kilnlm.cli.parser import parse


@pytest.mark.parametrize("verb", VERBS)
def test_each_verbs_help_has_examples_that_parse(verb, capsys):
    with pytest.raises(SystemExit):
        run([verb, "--help"])
    assert f"examples:\n  kilnlm {verb}" in capsys.readouterr().out
    for example in EXAMPLES[verb]:
        arguments, rest = parse([verb, *shlex.split(example)])
        keys = parse_options(rest)
        if verb != "clean":
            merge_config(
                None,
                keys
                | {key: values[0] for key, values in parse_varied(getattr(arguments, "vary", [])).items()},
            )


@pytest.mark.parametrize(
    ("words", "first", "absent"),
    [
        (["warm-up"], "--optim.warmup_fraction", "--seed"),
        (["learning", "rate"], "--optim.lr, or --learning_rate", "--seed"),
        (["MAX_STEPS"], "--train.steps", "--optim"),
        (["accumulation"], "--train.batch_size", "--optim"),
        (["eval_iters"], "eval.max_tokens limits", "--optim"),
        (["--max_steps"], "--train.steps", "--optim.lr"),
        (["attention_dropout"], "--model.attention_dropout (default: 0.0), for model.arch pmnet", "llama"),
    ],
)
def test_keys_searches(words, first, absent, capsys):
    assert run(["keys", *words]) == 0
    found = capsys.readouterr().out
    assert found.startswith(first) and absent not in found
    assert run(["keys", "zebra"]) == 2


def test_a_run_starts_with_a_few_lines_and_verbose_adds_the_reasons(corpus, tmp_path, capsys):
    def start(*flags):
        assert (
            run(
                [
                    "train",
                    "--data",
                    str(corpus),
                    "--max_steps",
                    "2",
                    "--out",
                    str(tmp_path / str(flags)),
                    *flags,
                ]
            )
            == 0
        )
        return capsys.readouterr().err.partition("Step 2")[0]

    short, verbose = start(), start("--verbose")
    assert len(short.splitlines()) <= 8 and "layers of width" in short and "2 steps of" in short
    reasons = json.loads((tmp_path / "()/run.json").read_text())["reasons"]
    assert len(reasons) > 25 and all(f"{key} = " in verbose for key in reasons)


@pytest.mark.parametrize(
    "length", [["--train.steps", "20"], ["--max_steps", "20"], ["--train.tokens", "3840"]]
)
def test_more_steps_for_a_finished_run_give_a_command_that_works(tiny, tmp_path, capsys, length):
    out = kilnlm.train(tiny | {"out": str(tmp_path / "my run")}).out
    (tmp_path / "my run-longer").mkdir()
    capsys.readouterr()
    assert run(["resume", str(out), *length]) == 2
    assert run(shlex.split(capsys.readouterr().err.splitlines()[-1])[1:]) == 0
    assert rows(tmp_path / "my run-longer-2/metrics.jsonl")[-1]["step"] == 20


def test_the_command_is_offered_only_where_it_would_do_what_was_asked(tiny, capsys):
    stopped(tiny, 8)
    for changes, is_offered in (
        ({"train.steps": 30}, True),
        ({"train.steps": 6}, False),
        ({"train.steps": 30, "seed": 1}, False),
    ):
        assert run(["train", *options(tiny | changes)]) == 2
        message = capsys.readouterr().err
        assert ("--from" in message) == is_offered and "kilnlm resume" in message


def test_eval_scores_each_named_source_as_it_would_alone(trained, corpus, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "lang=en").mkdir()
    (tmp_path / "lang=en/a.txt").write_text("Quite another kind of text. " * 9)
    assert (
        run(["eval", str(trained), "--data", f"animals={corpus}", "--data", "other=lang=en", "--json"]) == 0
    )
    scores = json.loads(capsys.readouterr().out)["sources"]
    assert scores == kilnlm.evaluate(trained, {"animals": corpus, "other": "lang=en"})["sources"]
    assert (
        kilnlm.evaluate(trained, {"train": corpus, "test": "lang=en"})["sources"]["test"] == scores["other"]
    )
    assert scores["animals"]["loss"] == kilnlm.evaluate(trained, corpus)["loss"] < scores["other"]["loss"]
    assert run(["eval", str(trained), "--data", "lang=en/*.txt", "--device", "cpu", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["loss"] == scores["other"]["loss"]


def test_pretrained_weights_are_scored_at_step_zero_once(trained, corpus, tmp_path, capsys):
    (val := tmp_path / "val.txt").write_text("my owl likes a river. " * 5)
    keys = {
        "data": str(corpus),
        "val": str(val),
        "model": str(trained),
        "train.steps": 4,
        "out": str(tmp_path / "run"),
    }

    class Crash(kilnlm.Callback):
        def on_step(self, run):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        kilnlm.train(keys, callbacks=Crash())
    stopped(keys, 2)
    first, last = kilnlm.train(keys).history
    assert (first["step"], last["step"]) == (0, 4) and first.keys() == last.keys()
    assert first["val_loss"] == pytest.approx(kilnlm.evaluate(trained, val)["loss"], abs=1e-5)
    assert f"went from {first['val_loss']:.4f} to {last['val_loss']:.4f}" in capsys.readouterr().err
