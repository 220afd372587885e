"""The training curves of one run or several, as one PNG. matplotlib is slow to import, so that waits for use."""

import io
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from kilnlm.reporting.history import History, Series
from kilnlm.reporting.run_comparison import shorten
from kilnlm.reporting.template import load_template
from kilnlm.runtime import console
from kilnlm.runtime.arithmetic import ceil_div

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
_MAX_LABEL_LENGTH = 64
COLOURS = (
    *("#c2410c", "#0369a1", "#15803d", "#7e22ce", "#eab308", "#ec4899"),
    *("#06b6d4", "#1c1917", "#84cc16", "#9ca3af", "#7c4a21", "#818cf8"),
)
_DASHES = ("solid", "dashed", "dotted")  # once the colours run out; CSS has the same names
STYLE: Any = {
    "text.parse_math": False,  # a `$` in a run's name stays text
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
}
# In inches. The panels are cells of one size, so that a narrow page can show each by itself.
_COLUMNS, _ROWS = 3, 2
_CELL_WIDTH, _CELL_HEIGHT = 11 / 3, 2.8
_LEFT, _RIGHT, _TOP, _BOTTOM = 0.62, 0.12, 0.32, 0.48
_LEGEND_ROW_HEIGHT = 0.2
_LEGEND_CHARS = 160  # that fit across the figure
_LEGEND_KEY_CHARS = 9


def warm_up_report() -> None:
    """Pay now for what the first report of a process needs, so that a time budget can allow for it."""
    import matplotlib.backends.backend_agg
    import matplotlib.figure  # noqa: F401

    load_template()


def line_style(index: int) -> tuple[str, Any]:
    """A colour and a dash."""
    return COLOURS[index % len(COLOURS)], _DASHES[index // len(COLOURS) % len(_DASHES)]


def draw_curves(histories: Sequence[History]) -> bytes:
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

    has_bits_per_byte = any("val_bpb" in history.series for history in histories)  # it needs a tokenizer
    validation = "val_bpb" if has_bits_per_byte else "val_loss"
    metrics = ("loss", validation, "lr", "grad_norm", "tokens_per_second", "memory_bytes")
    png = io.BytesIO()
    # matplotlib warns of each glyph that its font lacks.
    with matplotlib.rc_context(STYLE), warnings.catch_warnings(action="ignore"):
        labels = _legend_labels(histories)
        columns = max(1, _LEGEND_CHARS // (_LEGEND_KEY_CHARS + max(map(len, labels), default=0)))
        legend_height = _LEGEND_ROW_HEIGHT * (ceil_div(len(labels), columns) + 1) if labels else 0
        width, height = _COLUMNS * _CELL_WIDTH, _ROWS * _CELL_HEIGHT + legend_height
        figure = Figure(figsize=(width, height), dpi=140)
        for index, metric in enumerate(metrics):
            row, column = divmod(index, _COLUMNS)
            left, bottom = column * _CELL_WIDTH + _LEFT, height - (row + 1) * _CELL_HEIGHT + _BOTTOM
            size = ((_CELL_WIDTH - _LEFT - _RIGHT) / width, (_CELL_HEIGHT - _TOP - _BOTTOM) / height)
            _draw_panel(figure.add_axes((left / width, bottom / height, *size)), metric, histories)
        if labels:
            styles = map(line_style, range(len(labels)))
            keys = [Line2D([], [], color=colour, linestyle=dash, linewidth=2) for colour, dash in styles]
            figure.legend(keys, labels, loc="lower center", ncols=columns, frameon=False)
        figure.savefig(png, format="png", metadata={"Software": "kilnlm"}, pil_kwargs={"compress_level": 3})
    return png.getvalue()


def _legend_labels(histories: Sequence[History]) -> list[str]:
    """Below the panels, where it covers no curve. One run needs none."""
    names = [shorten(console.printable(history.name), _MAX_LABEL_LENGTH) for history in histories]
    return [f"{number}. {name}" for number, name in enumerate(names, 1)] if len(names) > 1 else []


def _draw_panel(axes: "Axes", metric: str, histories: Sequence[History]) -> None:
    for index, history in enumerate(histories):
        if metric in history.series:
            _draw_series(axes, history.series[metric], history.name, colour_index=index)
    by_source = _series_by_source(histories[0], metric) if len(histories) == 1 else {}
    for index, (source, series) in enumerate(by_source.items(), 1):
        _draw_series(axes, series, source, colour_index=index)

    if axes.lines:
        _format_axes(axes, metric)
        if by_source:
            labels = [
                shorten(console.printable(str(line.get_label())), _MAX_LABEL_LENGTH // 2)
                for line in axes.lines
            ]
            axes.legend(axes.lines, labels, frameon=False)
    else:
        axes.text(0.5, 0.5, "nothing logged", ha="center", color="#78716c", transform=axes.transAxes)
        axes.set(xticks=[], yticks=[])
    title = _TITLES[metric]
    if metric == "loss" and any(history.config["train.sampled_softmax"] for history in histories):
        title += " (an estimate)"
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
    colour, dash = line_style(colour_index)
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
    axes.plot(
        tokens, values, color=colour, label=label, marker=marker, markersize=3, linewidth=1.4, linestyle=dash
    )


def _format_axes(axes: "Axes", metric: str) -> None:
    from matplotlib.ticker import MaxNLocator

    last_tokens = max(np.asarray(line.get_xdata())[-1] for line in axes.lines)
    axes.set_xlim(0, 1.04 * last_tokens + 1)
    axes.set_xlabel("tokens", labelpad=2)
    axes.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(lambda tokens, _: console.format_count(tokens))
    if metric in _TICK_FORMATS:
        _, top = axes.get_ylim()
        axes.set_ylim(0, 1.1 * top)
        axes.yaxis.set_major_formatter(lambda value, _: _TICK_FORMATS[metric](value))
