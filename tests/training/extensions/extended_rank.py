"""One rank of `running.in_ranks`, which gives the built-in model's jobs Python objects."""

import runpy
import sys
from pathlib import Path

import kilnlm

sys.path.append(str(Path(__file__).parents[2]))
from test_functions import adamw, linear


class StopsOnRankOne(kilnlm.Callback):
    def on_step(self, run):
        if (run.rank, run.step) == (1, 9):
            run.stop()


def train(keys, train=kilnlm.train):
    objects = {"optimizer": adamw, "schedule": linear, "callbacks": [StopsOnRankOne()]}
    return train(keys, **({} if "model.arch" in keys else objects))


kilnlm.train = train
runpy.run_path(str(Path(__file__).parents[2] / "rank.py"))
