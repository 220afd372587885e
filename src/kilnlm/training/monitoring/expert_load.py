"""Router collapse: when a mixture of experts leaves many of its experts with next to no tokens."""

import numpy as np
from numpy.typing import ArrayLike

from kilnlm.runtime import console

_IDLE_SHARE = 0.1  # of an even share
_MIN_IDLE_FRACTION = 0.25  # of a layer's experts
_EMA_STEPS = 100  # routers are often uneven for a while at the start, and then recover


def describe_collapse(load: ArrayLike) -> str | None:
    """`load` is [layers, experts], a mean over some steps."""
    shares = np.asarray(load, np.float64)
    layers, experts = shares.shape
    idle = (shares < _IDLE_SHARE / experts).sum(1)
    collapsed = int((idle >= _MIN_IDLE_FRACTION * experts).sum())
    if not collapsed:
        return None
    return (
        f"The router has collapsed in {collapsed} of {layers} layers: up to {idle.max()} of {experts} experts get "
        "under a tenth of an even share of the tokens. Raise model.router_aux_loss_coef, or lower optim.lr."
    )


class CollapseWatch:
    """Warns once while the run goes on. The report judges the run's end by itself."""

    def __init__(self) -> None:
        self._mean = np.zeros(())
        self._steps = 0
        self._has_warned = False

    def add(self, step: int, load: ArrayLike) -> None:
        self._steps += 1
        self._mean = self._mean + (np.asarray(load) - self._mean) / min(self._steps, _EMA_STEPS)
        if self._steps >= _EMA_STEPS and not self._has_warned and (collapse := describe_collapse(self._mean)):
            self._has_warned = True
            console.warn(f"Step {step}: {collapse}")
