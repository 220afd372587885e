import shlex

import pytest

from kilnlm import UserError
from kilnlm.cli.options import parse_options


@pytest.mark.parametrize(
    ("line", "keys"),
    [
        ("--train.seq-len 5 --optim.lr=0.1", {"train.seq_len": "5", "optim.lr": "0.1"}),
        ("--data.mask-documents --seed 1 --seed 2", {"data.mask_documents": True, "seed": "2"}),
        ("--data a.txt b.txt --data c,d.txt", {"data.train": ["a.txt", "b.txt", "c,d.txt"]}),
        ("--data '[{path: a.txt, weight: 2}]'", {"data.train": [{"path": "a.txt", "weight": "2"}]}),
        ("--optim.betas 0.9,0.95", {"optim.betas": ["0.9", "0.95"]}),
        ("--val null --budget null", {"data.val": [], "budget": None}),
        ("--train '{steps: 3}'", {"train.steps": "3"}),
        ("--log.prompts null '[a, b]'", {"log.prompts": ["null", "[a, b]"]}),
        ("--data.separator ---", {"data.separator": "---"}),
    ],
)
def test_options_become_dotted_keys(line, keys):
    assert parse_options(shlex.split(line)) == keys


@pytest.mark.parametrize(
    ("line", "message"),
    [("stray", "Unexpected 'stray'"), ("--data", "needs a value"), ("--out my run", "takes one value")],
)
def test_mistakes_get_one_message(line, message):
    with pytest.raises(UserError, match=message):
        parse_options(shlex.split(line))
