"""The curves of one run or several, as one PNG."""

import io
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from kilnlm.reporting.history import History, Series
from kilnlm.runtime import console

_POINTS = 400
_COLOURS = ("#c2410c", "#0369a1", "#15803d", "#7e22ce", "#a16207", "#be185d", "#0f766e", "#57534e")
_PANELS = {
    "loss": "Training loss",
    "val_bpb": "Validation bits per byte",
    "lr": "Learning rate",
    "grad_norm": "Gradient norm",
    "tokens_per_second": "Tokens a second",
    "memory_bytes": "Peak memory",
}


def warm_up_plotting() -> None:
    import matplotlib.backends.backend_agg
    import matplotlib.figure  # noqa: F401


def _draw(axes: Any, series: Series, **style: Any) -> None:
    """A long series as the mean of each stretch, over a band from its lowest to its highest, so spikes show."""
    if len(series) <= _POINTS:
        axes.plot(*series.T, marker="o" if len(series) < 25 else None, markersize=3, linewidth=1.4, **style)
        return
    starts = np.linspace(0, len(series), _POINTS, endpoint=False).astype(int)
    tokens, means = (np.add.reduceat(series, starts) / np.diff(starts, append=len(series))[:, None]).T
    low, high = (extreme.reduceat(series[:, 1], starts) for extreme in (np.minimum, np.maximum))
    axes.fill_between(tokens, low, high, color=style["color"], alpha=0.25, linewidth=0.8)
    axes.plot(tokens, means, linewidth=1.4, **style)


def _panel(axes: Any, key: str, title: str, histories: Sequence[History]) -> None:
    from matplotlib.ticker import MaxNLocator

    for index, history in enumerate(histories):
        if key in history.series:
            _draw(axes, history.series[key], color=_COLOURS[index % len(_COLOURS)], label=history.name)
    sources = (
        [name for name in histories[0].series if name.startswith(f"{key}/")] if len(histories) == 1 else []
    )
    for index, name in enumerate(sources, 1):
        _draw(
            axes,
            histories[0].series[name],
            color=_COLOURS[index % len(_COLOURS)],
            label=name.partition("/")[2],
        )
    if not axes.lines:
        axes.text(0.5, 0.5, "nothing logged", ha="center", color="#78716c", transform=axes.transAxes)
        axes.set(xticks=[], yticks=[])
    else:
        axes.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
        axes.set_xlim(0, 1.04 * max(line.get_xdata()[-1] for line in axes.lines) + 1)
        axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
        axes.xaxis.set_major_formatter(lambda tokens, _: console.count(tokens))
    if axes.lines and key in ("lr", "tokens_per_second", "memory_bytes"):
        axes.set_ylim(0, 1.1 * axes.get_ylim()[1])
        shown = console.size if key == "memory_bytes" else console.count
        axes.yaxis.set_major_formatter(lambda value, _: shown(value))
    if axes.lines and (sources or (key == "loss" and len(histories) > 1)):
        labels = [console.printable(line.get_label())[-40:] for line in axes.lines]
        axes.legend(axes.lines, labels, frameon=False)
    axes.set_title(title, loc="left", fontweight="bold", y=1.0)
    axes.grid(color="#e7e5e4")


def draw_curves(histories: Sequence[History]) -> bytes:
    import matplotlib
    from matplotlib.figure import Figure

    style: Any = {
        "text.parse_math": False,
        "font.size": 9,
        "axes.spines.top": False,
        "axes.spines.right": False,
    }
    with (
        matplotlib.rc_context(style),
        warnings.catch_warnings(action="ignore"),
    ):  # of glyphs that the font lacks
        figure = Figure(figsize=(11, 5.6), dpi=140)
        margins = {"left": 0.05, "right": 0.985, "top": 0.95, "bottom": 0.09, "wspace": 0.24, "hspace": 0.3}
        for axes, (key, title) in zip(
            figure.subplots(2, 3, gridspec_kw=margins).flat, _PANELS.items(), strict=True
        ):
            if key == "val_bpb" and not any(key in history.series for history in histories):
                key, title = "val_loss", "Validation loss"
            _panel(axes, key, title, histories)
        figure.text(0.5, 0.012, "tokens", ha="center")
        figure.savefig(picture := io.BytesIO(), format="png", pil_kwargs={"compress_level": 3})
    return picture.getvalue()
