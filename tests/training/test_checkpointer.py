import shutil
from pathlib import Path

import pytest
from running import rows, saved_steps, without_shape
from safetensors.torch import load_file

import kilnlm


@pytest.mark.parametrize(
    ("keys", "is_kept"),
    [({}, True), ({"keep_best": False}, False), ({"keep_best": False, "export": "best"}, True)],
    ids=["by default", "turned off", "to be exported"],
)
def test_the_best_checkpoint_is_kept_and_can_be_the_model(tiny, tmp_path, keys, is_kept):
    (other := tmp_path / "other.txt").write_text("the QUICK BROWN FOX " * 30)
    run = kilnlm.train(
        tiny | {"train.steps": 40, "eval.every": 1}, val=other, checkpoint={"every": 10, "keep": 2} | keys
    )
    log = rows(run.out / "metrics.jsonl")
    best, others = min(log, key=lambda row: row["val_loss"]), {8, 30, 40}  # the decay starts at 8
    assert best["step"] not in others
    assert set(saved_steps(run.out)) == (others | {best["step"]} if is_kept else others)
    exported = best if "export" in keys else log[-1]
    scored = kilnlm.evaluate(run.out, other, **{"eval.max_tokens": 512})
    assert scored["loss"] == pytest.approx(exported["val_loss"])


def test_checkpoints_hold_no_pickle_and_stand_alone(trained, tmp_path):
    alone = shutil.copytree(trained / "checkpoints/step-00000080", tmp_path / "alone")
    assert {path.suffix for path in alone.iterdir()} == {".json", ".safetensors", ".yaml"}
    assert kilnlm.generate(alone, "the cat") == kilnlm.generate(trained, "the cat")


COUNTING_MODEL = """
class Counting(ConvLM):
    def __init__(self, vocab_size):
        super().__init__(vocab_size, width=16)
        self.register_buffer("calls", torch.zeros(1))
        self.register_forward_pre_hook(Counting.count)

    def count(self, _):
        if self.training:
            self.calls %s 1
"""


@pytest.mark.parametrize("increment", ["+=", "= self.calls +"])
def test_a_buffer_is_saved_as_it_was_after_the_step(tiny, tmp_path, increment):
    example = Path(__file__).parents[2] / "examples/own_model.py"
    (tmp_path / "own.py").write_text(f"import torch\n{example.read_text()}{COUNTING_MODEL % increment}")
    keys = without_shape(tiny) | {"model.arch": f"{tmp_path}/own.py:Counting", "train.context_warmup": 0}
    run = kilnlm.train(keys, checkpoint={"every": 1, "keep": "all"})
    calls = [load_file(path)["calls"].item() for path in sorted(run.out.glob("checkpoints/*/weights-*"))]
    assert [count - calls[0] for count in calls] == list(range(12))
