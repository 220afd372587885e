import math

import pytest
import torch
from running import resolved_optim

from kilnlm.training.optim.schedules import lr_factor


def factors(steps, **keys):
    optim = resolved_optim(**keys)
    return [lr_factor(optim, step, step / steps, (step + 1) / steps) for step in range(steps)]


def test_schedules():
    assert factors(10, warmup_steps=2, decay_fraction=0.5) == pytest.approx(
        [0.5, 1, 1, 1, 1, 1, 0.8, 0.6, 0.4, 0.2]
    )
    assert factors(5, schedule="linear", warmup_steps=1) == pytest.approx([1, 1, 0.75, 0.5, 0.25])
    assert factors(4, schedule="constant", warmup_fraction=0.5) == [0.5, 1, 1, 1]
    cosine = [(1 + math.cos(math.pi * step / 90)) / 2 for step in range(90)]
    assert factors(100, schedule="cosine", warmup_steps=10)[10:] == pytest.approx(cosine)
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], momentum=0.9)
    theirs = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1.0, total_steps=100, pct_start=0.1)
    for ours in factors(100, schedule="onecycle", warmup_steps=10, final_lr_fraction=1 / 250_000):
        assert ours == pytest.approx(theirs.get_last_lr()[0])
        optimizer.step()
        theirs.step()


def test_the_shape_and_the_floor_of_the_decay():
    squared = factors(4, warmup_steps=0, decay_fraction=1, decay_power=2, final_lr_fraction=0.2)
    assert squared == pytest.approx([0.2 + 0.8 * left**2 for left in (1, 0.75, 0.5, 0.25)])
    root = factors(10, warmup_steps=0, decay_fraction=1, decay_power=0.5)
    assert (root[0], root[5], root[9]) == pytest.approx((1, 0.4**0.5, 0.1))
