"""From points to what `kilnlm scaling` tells: the law, a prediction, the best size, and the doubts about each."""

from typing import Any

import numpy as np

from kilnlm.experiments.scaling_law import (
    FLOPS_PER_PARAMETER_AND_TOKEN,
    INTERVAL,
    MAX_EXPONENT,
    MIN_EXPONENT,
    Array,
    Fit,
    Law,
    fit_law,
    interval,
)
from kilnlm.experiments.scaling_points import Points
from kilnlm.runtime import console
from kilnlm.runtime.errors import UserError

MIN_POINTS = 6  # one more than the law has unknowns
MIN_LEVELS = 3  # of the sizes and of the lengths: a power law above a floor has three unknowns
_FAR_COMPUTE = 30  # times that of the largest run
_FAR_FACTOR = 10  # beyond the sizes, or the lengths
_MIN_RATIO_RANGE = 2  # of the tokens per parameter
_MIN_EFFECT = 0.002  # of the loss; seeds differ by more
_NO_FLOOR = 0.001  # E, over the predicted loss
_POOR_FIT = 0.03  # the residuals' RMS


def fit_points(points: Points) -> Fit:
    parameters, tokens, losses = np.array(points.points, np.float64).reshape(-1, 3).T
    distinct = len({point[:2] for point in points.points})
    sizes, lengths = _count_levels(parameters), _count_levels(tokens)
    if distinct < MIN_POINTS or min(sizes, lengths) < MIN_LEVELS:
        raise UserError(
            f"There are too few points for the law's five unknowns: {distinct} different ones, with {sizes} model "
            f"size(s) and {lengths} length(s). It needs at least {MIN_POINTS}, with {MIN_LEVELS} of each. Add runs: "
            "kilnlm sweep --vary model.hidden_size=64,96,128 --vary train.tokens=1M,2M,4M"
        )
    return fit_law(parameters, tokens, losses)


def _count_levels(values: Array) -> int:
    """Lengths that differ by rounding to whole steps are one."""
    return int((np.diff(np.log(np.sort(values))) > 0.02).sum()) + 1 if len(values) else 0


def describe_fit(
    points: Points, fit: Fit, target: tuple[float, float] | None, compute: float | None
) -> dict[str, Any]:
    """What `kilnlm scaling --json` prints. Without `compute`, the best size is for that of the target."""
    parameters, tokens, _ = np.array(points.points, np.float64).T
    error = float(np.sqrt(np.mean(fit.residuals**2)))
    spreads = zip(Law._fields, np.array(fit.resampled).T, strict=True)
    result: dict[str, Any] = fit.law._asdict() | {
        "intervals": {name: list(interval(values)) for name, values in spreads},
        "interval_level": INTERVAL,
        "points": len(parameters),
        "metric": points.metric,
        "rms_error": error,
    }
    warnings = list(points.warnings)
    if error > _POOR_FIT:
        warnings.append(
            f"The law misses the points by {error:.1%}. Look in the plot for runs that diverged or differ in kind."
        )
    ratios = tokens / parameters
    if ratios.max() < _MIN_RATIO_RANGE * ratios.min():
        warnings.append(
            "All runs have about the same tokens per parameter, so the fit cannot tell size from length. Trust it "
            "only at that ratio, or add longer and shorter runs."
        )
    unsettled = _unsettled_terms(fit.law, parameters, tokens)
    if unsettled:
        warnings.append(
            f"These points do not show how the loss follows {' or '.join(unsettled)}, so there is no best size, and a "
            "prediction holds only within their range. Add runs that differ more in that."
        )
    if target:
        predicted, low, high = fit.predict(*target)
        result |= {
            "parameters": target[0],
            "tokens": target[1],
            "predicted": predicted,
            "low": low,
            "high": high,
        }
        warnings += _extrapolation("The target", *target, parameters, tokens)
        if _NO_FLOOR * predicted > fit.law.E and predicted < min(point.loss for point in points.points):
            warnings.append(
                "These points show no floor to the loss (E is about 0), so the prediction may be too low. Add longer "
                "runs, and leave out the shortest."
            )
    flops = compute or (target and FLOPS_PER_PARAMETER_AND_TOKEN * target[0] * target[1])
    if flops and not unsettled:
        best = result["optimal"] = _compute_optimal(fit, flops)
        if compute or not _extrapolation("", result["parameters"], result["tokens"], parameters, tokens):
            warnings += _extrapolation(
                "The best size", best["parameters"], best["tokens"], parameters, tokens
            )
    return result | {"warnings": warnings}


def _unsettled_terms(law: Law, parameters: Array, tokens: Array) -> list[str]:
    """Those whose exponent has run into a bound of the fit, or that hardly change over the points."""
    typical_loss = float(law.loss(parameters, tokens).mean())
    terms = {"the parameters": (law.A, law.alpha, parameters), "the tokens": (law.B, law.beta, tokens)}
    return [
        name
        for name, (factor, exponent, values) in terms.items()
        if not 1.01 * MIN_EXPONENT < exponent < 0.99 * MAX_EXPONENT
        or np.ptp(factor / values**exponent) < _MIN_EFFECT * typical_loss
    ]


def _compute_optimal(fit: Fit, flops: float) -> dict[str, Any]:
    size = float(fit.law.best_parameters(flops))
    length = flops / (FLOPS_PER_PARAMETER_AND_TOKEN * size)
    fewest, most = interval([law.best_parameters(flops) for law in fit.resampled])
    predicted, low, high = fit.predict(size, length)
    sizes = {"parameters": size, "parameters_low": min(fewest, size), "parameters_high": max(most, size)}
    return {"compute": flops, **sizes, "tokens": length, "predicted": predicted, "low": low, "high": high}


def _extrapolation(subject: str, size: float, length: float, parameters: Array, tokens: Array) -> list[str]:
    factors = {
        "the compute of the largest run": (size * length / (parameters * tokens).max(), _FAR_COMPUTE),
        "the parameters of the largest model": (size / parameters.max(), _FAR_FACTOR),
        "the tokens of the longest run": (length / tokens.max(), _FAR_FACTOR),
        "fewer parameters than the smallest model": (parameters.min() / size, _FAR_FACTOR),
        "fewer tokens than the shortest run": (tokens.min() / length, _FAR_FACTOR),
    }
    return [
        f"{subject} is a far extrapolation: it has {console.format_count(factor)} times {what}. The interval assumes "
        "that the law holds so far. Add runs that are nearer."
        for what, (factor, limit) in factors.items()
        if factor > limit
    ][:1]
