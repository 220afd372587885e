"""Dynamic loss scaling, which keeps fp16 gradients from underflowing (Micikevicius et al., 2017, arXiv 1710.03740).

The constants are those of `torch.amp.GradScaler`, which itself works only with a `torch.optim.Optimizer`.
"""

from kilnlm.training.state import State

_INITIAL_SCALE = 2.0**16
_GROWTH_INTERVAL = 2000


def start(state: State, precision: str) -> None:
    """A resume may change the precision, and so turn scaling on or off."""
    if precision != "fp16":
        state.loss_scale = 1.0
        state.steady_steps = None
    elif state.steady_steps is None:
        state.loss_scale = _INITIAL_SCALE
        state.steady_steps = 0


def update(state: State, overflow: bool) -> None:
    if state.steady_steps is None:
        return
    state.steady_steps += 1
    if overflow or state.steady_steps >= _GROWTH_INTERVAL:
        state.loss_scale *= 0.5 if overflow else 2
        state.steady_steps = 0
