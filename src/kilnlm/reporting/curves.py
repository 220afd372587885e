"""The training curves of one run or several, as one PNG. matplotlib is slow to import, so that waits for use."""

import io
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from kilnlm.reporting.history import History, Series
from kilnlm.reporting.template import load_template
from kilnlm.runtime import console

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_TITLES = {
    "loss": "Training loss",
    "val_bpb": "Validation bits per byte",
    "val_loss": "Validation loss",
    "lr": "Learning rate",
    "grad_norm": "Gradient norm",
    "tokens_per_second": "Throughput (tokens/s)",
    "memory_bytes": "Peak memory",
}
# These panels start at zero, and label their ticks with a unit's prefix.
_TICK_FORMATS = {
    "lr": console.format_count,
    "tokens_per_second": console.format_count,
    "memory_bytes": console.format_bytes,
}

_MAX_POINTS = 400  # about the width of a panel in pixels
_MAX_POINTS_WITH_MARKERS = 24
_MAX_LABEL_LENGTH = 40
_COLOURS = ("#c2410c", "#0369a1", "#15803d", "#7e22ce", "#a16207", "#be185d", "#0f766e", "#57534e")
_STYLE: Any = {
    "text.parse_math": False,  # a `$` in a run's name stays text
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
}
_MARGINS = {"left": 0.05, "right": 0.985, "top": 0.95, "bottom": 0.09, "wspace": 0.24, "hspace": 0.3}


def warm_up_report() -> None:
    """Pay now for what the first report of a process needs, so that a time budget can allow for it."""
    import matplotlib.backends.backend_agg
    import matplotlib.figure  # noqa: F401

    load_template()


def draw_curves(histories: Sequence[History]) -> bytes:
    import matplotlib
    from matplotlib.figure import Figure

    has_bits_per_byte = any("val_bpb" in history.series for history in histories)  # it needs a tokenizer
    validation = "val_bpb" if has_bits_per_byte else "val_loss"
    metrics = ("loss", validation, "lr", "grad_norm", "tokens_per_second", "memory_bytes")
    png = io.BytesIO()
    # matplotlib warns of each glyph that its font lacks.
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings(action="ignore"):
        figure = Figure(figsize=(11, 5.6), dpi=140)
        for axes, metric in zip(figure.subplots(2, 3, gridspec_kw=_MARGINS).flat, metrics, strict=True):
            _draw_panel(axes, metric, histories)
        figure.text(0.5, 0.012, "tokens", ha="center")
        figure.savefig(png, format="png", metadata={"Software": "kilnlm"}, pil_kwargs={"compress_level": 3})
    return png.getvalue()


def _draw_panel(axes: "Axes", metric: str, histories: Sequence[History]) -> None:
    for index, history in enumerate(histories):
        if metric in history.series:
            _draw_series(axes, history.series[metric], history.name, colour_index=index)
    by_source = _series_by_source(histories[0], metric) if len(histories) == 1 else {}
    for index, (source, series) in enumerate(by_source.items(), 1):
        _draw_series(axes, series, source, colour_index=index)

    if axes.lines:
        _format_axes(axes, metric)
        names_the_runs = metric == "loss" and len(histories) > 1  # one legend does for all panels
        if by_source or names_the_runs:
            labels = [console.printable(str(line.get_label()))[-_MAX_LABEL_LENGTH:] for line in axes.lines]
            axes.legend(axes.lines, labels, frameon=False)
    else:
        axes.text(0.5, 0.5, "nothing logged", ha="center", color="#78716c", transform=axes.transAxes)
        axes.set(xticks=[], yticks=[])
    title = _TITLES[metric]
    if metric == "loss" and any(history.config["train.sampled_softmax"] for history in histories):
        title += " (sampled softmax estimate)"
    axes.set_title(title, loc="left", fontweight="bold", y=1.0)
    axes.grid(color="#e7e5e4")


def _series_by_source(history: History, metric: str) -> dict[str, Series]:
    """Each of several validation sources is logged as `METRIC/SOURCE`."""
    prefix = f"{metric}/"
    return {
        name.removeprefix(prefix): series
        for name, series in history.series.items()
        if name.startswith(prefix)
    }


def _draw_series(axes: "Axes", series: Series, label: str, colour_index: int) -> None:
    """A long series is binned: a line through the means, over a band from minimum to maximum, so spikes show."""
    colour = _COLOURS[colour_index % len(_COLOURS)]
    tokens, values = series.T
    if len(series) > _MAX_POINTS:
        bin_starts = np.linspace(0, len(series), _MAX_POINTS, endpoint=False).astype(int)
        bin_sizes = np.diff(bin_starts, append=len(series))
        minima = np.minimum.reduceat(values, bin_starts)
        maxima = np.maximum.reduceat(values, bin_starts)
        tokens = np.add.reduceat(tokens, bin_starts) / bin_sizes
        values = np.add.reduceat(values, bin_starts) / bin_sizes
        axes.fill_between(tokens, minima, maxima, color=colour, alpha=0.25, linewidth=0.8)
    marker = "o" if len(series) <= _MAX_POINTS_WITH_MARKERS else None
    axes.plot(tokens, values, color=colour, label=label, marker=marker, markersize=3, linewidth=1.4)


def _format_axes(axes: "Axes", metric: str) -> None:
    from matplotlib.ticker import MaxNLocator

    last_tokens = max(np.asarray(line.get_xdata())[-1] for line in axes.lines)
    axes.set_xlim(0, 1.04 * last_tokens + 1)
    axes.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(lambda tokens, _: console.format_count(tokens))
    if metric in _TICK_FORMATS:
        _, top = axes.get_ylim()
        axes.set_ylim(0, 1.1 * top)
        axes.yaxis.set_major_formatter(lambda value, _: _TICK_FORMATS[metric](value))
