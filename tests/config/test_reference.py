from pathlib import Path

import pytest

from kilnlm.config.reference import reference


def test_the_reference_is_current_and_describes_every_key():
    assert "|  |\n" not in reference()
    assert (Path(__file__).parents[2] / "docs/config.md").read_text("utf-8") == reference(), "run: make docs"


@pytest.mark.parametrize(
    ("term", "key"),
    [
        ("gradient accumulation", "train.micro_batch_size"),
        ("checkpointing", "train.recompute"),
        ("KV cache", "model.num_key_value_heads"),
        ("EMA", "optim.average"),
        ("BOS", "data.marks"),
    ],
)
def test_the_usual_term_leads_to_its_key(term, key):
    (row, *_) = [line for line in reference().splitlines() if line.startswith(f"| `{key}` ")]
    assert f" {term.lower()}" in row.lower()
