import shlex

import pytest

from kilnlm import UserError
from kilnlm.cli.options import parse_options
from kilnlm.cli.parser import parse


def paths(*names):
    return [{"path": name} for name in names]


@pytest.mark.parametrize(
    ("line", "keys"),
    [
        ("--train.seq-len 5 --optim.lr=0.1", {"train.seq_len": "5", "optim.lr": "0.1"}),
        ("--data.mask-documents --seed 1 --seed 2", {"data.mask_documents": True, "seed": "2"}),
        ("--data a.txt b.txt --data c,d.txt", {"data.train": paths("a.txt", "b.txt", "c,d.txt")}),
        ("--data '[{path: a.txt, weight: 2}]'", {"data.train": [{"path": "a.txt", "weight": "2"}]}),
        ("--optim.betas 0.9,0.95", {"optim.betas": ["0.9", "0.95"]}),
        ("--val null --budget null", {"data.val": [], "budget": None}),
        ("--train '{steps: 3}'", {"train.steps": "3"}),
        ("--log.prompts null '[a, b]'", {"log.prompts": ["null", "[a, b]"]}),
        ("--data.separator ---", {"data.separator": "---"}),
        ("--data.separator '--end of text--'", {"data.separator": "--end of text--"}),
        ("--data a.yaml b.yaml --data c.yml", {"data.train": paths("a.yaml", "b.yaml", "c.yml")}),
        ("--data a --data.split x --data.split y", {"data.train": paths("a"), "data.split": "y"}),
        ("--log '{prompts: a}' --log.prompts b", {"log.prompts": ["a", "b"]}),
    ],
)
def test_options_become_dotted_keys(line, keys):
    assert parse_options(shlex.split(line)) == keys


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("stray", "Unexpected 'stray'"),
        ("--data", "needs a value"),
        ("--out my run", "takes one value"),
        ("--data a.txt run.yaml", "run.yaml may be the config"),
        ("--log.prompts Once nanomind", "nanomind may be the config"),
        ("--log.prompts Once \u2013budget 10m", "Write --budget"),
        ("--data a --data.text_field x --data b --data.text_field y", "path: a, text_field:"),
        ("--data a --data.split train --val a --data.split test", "on each source"),
    ],
)
def test_mistakes_get_one_message(line, message):
    with pytest.raises(UserError, match=message):
        parse_options(shlex.split(line))


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("train --seed 1 --seed 2", "--seed is given more than once"),
        ("train --train '{steps: 3}' --train.steps 4", "--train.steps is given more than once"),
        ("eval run --tasks a --tasks=b", "--tasks is given more than once"),
        ("eval run --data a --limit 5", "--limit has no effect"),
        ("train --model.init_from ''", "Warning: --model.init_from is given an empty word"),
        ("train --data a --data ''", "Warning: --data.train is given an empty word"),
        ("train --seed 1 --seed 1 --data a --data b", None),
        ("eval run --tasks a --limit 5", None),
    ],
)
def test_a_word_that_does_not_count_is_pointed_out(line, said, capsys):
    parse_options(parse(shlex.split(line))[1])
    printed = capsys.readouterr().err
    assert said in printed if said else not printed


def test_a_value_that_starts_with_two_hyphens_keeps_its_underscores():
    assert parse(["generate", "run", "--prompt", "--dry_run means"])[0].prompt == "--dry_run means"
    assert parse(["train", "--data.separator", "--_--"])[1] == ["--data.separator", "--_--"]


def test_a_path_in_brackets_is_no_list_where_it_exists(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "[2024]").mkdir()
    assert parse_options(["--data", "[2024]", "[2025]"]) == {"data.train": paths("[2024]", "2025")}


def test_a_script_may_override_its_own_default_for_all_sources():
    words = "--data a --val b --data.max_rows 100 --data.max_rows 10"
    assert parse_options(words.split())["data.max_rows"] == "10"
