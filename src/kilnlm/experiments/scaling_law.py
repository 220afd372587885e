"""L = E + A / N^alpha + B / D^beta, fitted as in Hoffmann et al. (arXiv 2203.15556, appendix D.2).

The loss is Huber's, on logarithms. It is summed and minimised to convergence, as Besiroglu et al. found it must be
(arXiv 2404.10102).
"""

from dataclasses import dataclass
from itertools import product
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.optimize import least_squares

Array: TypeAlias = NDArray[np.float64]

FLOPS_PER_PARAMETER_AND_TOKEN = 6
INTERVAL = 0.9
_HUBER_DELTA = 1e-3
_RESAMPLES = 300
_START_EXPONENTS = (0.15, 0.4, 0.9)
_START_FLOORS = (0.1, 0.5, 0.9)  # E, as a fraction of the lowest loss
MIN_EXPONENT, MAX_EXPONENT = 0.01, 3.0
_MAX_EVALUATIONS = 300
_LOG_RANGE = 30  # of each term below the highest loss: beyond it, a term is 0 to all purposes


class Law(NamedTuple):
    E: float
    A: float
    alpha: float
    B: float
    beta: float

    def loss(self, parameters: ArrayLike, tokens: ArrayLike) -> Array:
        return (
            self.E
            + self.A / np.float_power(parameters, self.alpha)
            + self.B / np.float_power(tokens, self.beta)
        )

    def best_parameters(self, flops: ArrayLike) -> Array:
        """Where compute is 6 N D (Hoffmann et al., equation 4)."""
        product_of_both = np.divide(flops, FLOPS_PER_PARAMETER_AND_TOKEN)
        log_balance = np.log(self.alpha * self.A / (self.beta * self.B))
        log_size = (log_balance + self.beta * np.log(product_of_both)) / (self.alpha + self.beta)
        return np.exp(np.clip(log_size, 0, np.log(product_of_both)))  # at least a parameter, and a token


@dataclass(frozen=True)
class Fit:
    law: Law
    resampled: list[Law]
    """The fits of the bootstrap."""
    residuals: Array
    """The logarithm of each point's loss over the law's."""

    def predict(self, parameters: float, tokens: float) -> tuple[float, float, float]:
        """The loss, and an interval for one run: the bootstrap's spread, and the scatter of runs around the law."""
        losses = np.array([law.loss(parameters, tokens) for law in self.resampled])
        # Residuals are smaller than the errors of new points, as the fit has spent five degrees of freedom on them.
        scatter = self.residuals * np.sqrt(len(self.residuals) / (len(self.residuals) - len(Law._fields)))
        low, high = interval(np.outer(losses, np.exp(np.append(scatter, -scatter))))
        predicted = float(self.law.loss(parameters, tokens))
        return predicted, min(low, predicted), max(high, predicted)


def interval(values: ArrayLike) -> tuple[float, float]:
    low, high = np.quantile(np.asarray(values, np.float64), [(1 - INTERVAL) / 2, (1 + INTERVAL) / 2])
    return float(low), float(high)


def fit_law(parameters: Array, tokens: Array, losses: Array) -> Fit:
    """Runs of one size and length, as seeds are, go into a resample together."""
    problem = _Problem(parameters, tokens, losses)
    everything = np.arange(len(losses))
    best = min(
        (problem.solve(start, everything) for start in problem.starts()), key=lambda solved: solved[0]
    )[1]

    _, group_of = np.unique(np.stack([parameters, tokens], 1), axis=0, return_inverse=True)
    groups = [np.flatnonzero(group_of.ravel() == group) for group in range(group_of.max() + 1)]
    random = np.random.default_rng(0)
    resampled = []
    for _ in range(_RESAMPLES):
        chosen = np.concatenate([groups[group] for group in random.integers(len(groups), size=len(groups))])
        resampled.append(problem.as_law(problem.solve(best, chosen)[1]))
    law = problem.as_law(best)
    return Fit(law, resampled, np.log(losses / law.loss(parameters, tokens)))


class _Problem:
    """The unknowns are the logarithms of the three terms at the middle of the data, and the two exponents.

    About the middle, a term's size and its exponent are nearly independent, so the solver converges in few steps.
    """

    def __init__(self, parameters: Array, tokens: Array, losses: Array) -> None:
        logs = np.log(np.stack([parameters, tokens]))
        self._middle = logs.mean(1)
        self._offsets = logs - self._middle[:, None]
        self._log_losses = np.log(losses)
        top = self._log_losses.max()
        self._lower = np.array([top - _LOG_RANGE] * 3 + [MIN_EXPONENT] * 2)
        self._upper = np.array([top + 1] * 3 + [MAX_EXPONENT] * 2)

    def starts(self) -> list[Array]:
        lowest, typical = np.exp([self._log_losses.min(), self._log_losses.mean()])
        return [
            np.array([np.log(floor * lowest), *[np.log((typical - floor * lowest) / 2)] * 2, alpha, beta])
            for floor, alpha, beta in product(_START_FLOORS, _START_EXPONENTS, _START_EXPONENTS)
        ]

    def solve(self, start: Array, points: NDArray[np.intp]) -> tuple[float, Array]:
        """The Huber loss, and the unknowns."""
        offsets, log_losses = self._offsets[:, points], self._log_losses[points]

        def terms(unknowns: Array) -> Array:
            powers = unknowns[1:3, None] - unknowns[3:, None] * offsets
            return np.exp(np.vstack([np.full(len(points), unknowns[0]), powers]))

        def residuals(unknowns: Array) -> Array:
            return np.log(terms(unknowns).sum(0)) - log_losses

        def jacobian(unknowns: Array) -> Array:
            shares = terms(unknowns) / terms(unknowns).sum(0)
            return np.vstack([shares, -shares[1:] * offsets]).T

        # Plain least squares comes near first: far from the optimum, so narrow a Huber loss has no curvature.
        options = {"jac": jacobian, "bounds": (self._lower, self._upper), "max_nfev": _MAX_EVALUATIONS}
        near = least_squares(residuals, np.clip(start, self._lower, self._upper), **options).x
        solved = least_squares(residuals, near, loss="huber", f_scale=_HUBER_DELTA, **options)
        return solved.cost, solved.x

    def as_law(self, unknowns: Array) -> Law:
        a, b = np.exp(unknowns[1:3] + unknowns[3:] * self._middle)
        return Law(float(np.exp(unknowns[0])), float(a), float(unknowns[3]), float(b), float(unknowns[4]))
