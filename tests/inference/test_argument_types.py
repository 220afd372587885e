import numpy as np
import pytest

import kilnlm
from kilnlm import UserError

MISTAKES = {
    "`model` is of type NoneType": lambda run: kilnlm.generate(None),
    "`model` is of type dict": lambda run: kilnlm.evaluate({}, run / "config.yaml"),
    "`model` is of type Llama": lambda run: kilnlm.load(kilnlm.load(run)),
    "`prompt` is of type list": lambda run: kilnlm.generate(run, ["a", "b"]),
    "`temperature` is of type str": lambda run: kilnlm.stream(run, temperature="0.5"),
    "`max_new_tokens` is of type float": lambda run: kilnlm.stream(run, max_new_tokens=1e2),
    "`tokenizer` is of type object": lambda run: kilnlm.stream(run, tokenizer=object()),
    "`tasks` is of type NoneType": lambda run: kilnlm.evaluate_tasks(run, None),
    "`task` is of type dict": lambda run: kilnlm.evaluate_tasks(run, [{}]),
    "`limit` is of type str": lambda run: kilnlm.evaluate_tasks(run, "piqa", limit="5"),
    "names no task": lambda run: kilnlm.evaluate_tasks(run, []),
    "--shots is -1": lambda run: kilnlm.evaluate_tasks(run, "piqa", shots=-1),
    "device 'gpu' cannot be used": lambda run: kilnlm.load(run, device="gpu"),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_wrong_argument_gets_one_message(trained, message):
    with pytest.raises(UserError, match=message):
        MISTAKES[message](trained)


def test_numpy_scalars_and_paths_are_right(trained):
    options = {"temperature": np.float32(0.5), "max_new_tokens": np.int64(5), "seed": np.int64(3)}
    expected = kilnlm.generate(trained, "the", temperature=0.5, max_new_tokens=5, seed=3)
    assert kilnlm.generate(trained, "the", tokenizer=trained / "model", **options) == expected
