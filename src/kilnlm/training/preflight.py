"""Checks on the model before step 1."""

from kilnlm.data.batch import Batch
from kilnlm.training.engine import Engine


def preflight(engine: Engine, batch: Batch) -> None:
    """On every rank, with the run's first row. Leaves the weights as they were."""
