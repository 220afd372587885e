"""The picture of a scaling law: the points with the law's curves, and its best loss for each compute."""

import io
from typing import Any

import numpy as np

from kilnlm.experiments.scaling_law import FLOPS_PER_PARAMETER_AND_TOKEN, Fit, interval
from kilnlm.experiments.scaling_points import Points
from kilnlm.reporting.curves import COLOURS, STYLE
from kilnlm.runtime import console

_MAX_SIZE_CURVES = 8
_LABELS = {"loss": "loss", "val_loss": "validation loss", "val_bpb": "validation bits per byte"}


def draw_fit(points: Points, fit: Fit, result: dict[str, Any]) -> bytes:
    import matplotlib
    from matplotlib.colors import LogNorm
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator, NullFormatter

    parameters, tokens, losses = np.array(points.points, np.float64).T
    flops = FLOPS_PER_PARAMETER_AND_TOKEN * parameters * tokens
    by_size: dict[str, Any] = {
        "cmap": "viridis",
        "norm": LogNorm(parameters.min(), parameters.max()),
        "s": 16,
    }
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(11, 4.6), dpi=140, layout="constrained")
        by_tokens, by_compute = figure.subplots(1, 2)
        dots = by_tokens.scatter(tokens, losses, c=parameters, zorder=3, **by_size)
        sizes = np.unique(parameters)
        if len(sizes) > _MAX_SIZE_CURVES:
            sizes = np.geomspace(sizes[0], sizes[-1], _MAX_SIZE_CURVES)
        lengths = np.geomspace(tokens.min(), tokens.max())
        for size in sizes:
            by_tokens.plot(lengths, fit.law.loss(size, lengths), color=dots.to_rgba(size), linewidth=1)
        by_tokens.set(xscale="log", xlabel="tokens", ylabel=_LABELS[points.metric])
        by_tokens.set_title("The runs, and the law at each size", loc="left", fontweight="bold")
        by_compute.scatter(flops, losses, c=parameters, zorder=3, **by_size)
        _draw_frontier(by_compute, fit, result, flops.min(), flops.max())
        bar = figure.colorbar(dots, ax=by_compute, label="parameters")
        for axis, span in ((by_tokens.xaxis, tokens), (bar.ax.yaxis, parameters)):
            axis.set_major_locator(LogLocator(subs=(1, 2, 5) if span.max() < 100 * span.min() else (1,)))
            axis.set_major_formatter(lambda value, _: console.format_count(value))
            axis.set_minor_formatter(NullFormatter())
        by_compute.xaxis.set_major_formatter(lambda value, _: f"{value:.0e}".replace("+", ""))
        by_compute.xaxis.set_minor_formatter(NullFormatter())
        for axes in (by_tokens, by_compute):
            axes.grid(color="#e7e5e4")
        png = io.BytesIO()
        figure.savefig(png, format="png", metadata={"Software": "kilnlm"})
    return png.getvalue()


def _draw_frontier(axes: Any, fit: Fit, result: dict[str, Any], least: float, most: float) -> None:
    marks = {}
    if "predicted" in result:
        marks["the target"] = (
            FLOPS_PER_PARAMETER_AND_TOKEN * result["parameters"] * result["tokens"],
            result,
        )
    elif "optimal" in result:
        marks["the best size"] = (result["optimal"]["compute"], result["optimal"])
    ends = [least, most, *(flops for flops, _ in marks.values())]
    flops = np.geomspace(min(ends), max(ends))
    frontiers = np.array(
        [
            law.loss(sizes, flops / (FLOPS_PER_PARAMETER_AND_TOKEN * sizes))
            for law in (fit.law, *fit.resampled)
            for sizes in [law.best_parameters(flops)]
        ]
    )
    low, high = np.array([interval(column) for column in frontiers[1:].T]).T
    axes.plot(flops, frontiers[0], color=COLOURS[0], linewidth=1.4, label="the law at the best size")
    axes.fill_between(flops, low, high, color=COLOURS[0], alpha=0.2, linewidth=0)
    for label, (at, one) in marks.items():
        errors = [[one["predicted"] - one["low"]], [one["high"] - one["predicted"]]]
        axes.errorbar(at, one["predicted"], errors, fmt="D", color="black", capsize=4, label=label, zorder=4)
    axes.set(xscale="log", xlabel="compute (FLOPs)")
    axes.set_title("The lowest loss for each compute", loc="left", fontweight="bold")
    axes.legend(frameon=False, loc="upper right")
