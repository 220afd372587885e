"""`scaling`: a scaling law, fitted to runs or to a CSV file."""

from pathlib import Path
from typing import Any

from kilnlm.config.keys import quoted
from kilnlm.config.values import parse_real
from kilnlm.experiments.scaling_plot import draw_fit
from kilnlm.experiments.scaling_points import read_points
from kilnlm.experiments.scaling_study import describe_fit, fit_points
from kilnlm.runtime import console
from kilnlm.runtime.errors import UserError
from kilnlm.runtime.files import atomic_file, may_write
from kilnlm.runtime.ownership import is_sweep

_MAX_NUMBER = 1e40


def scaling(
    *sources: str | Path,
    parameters: float | str | None = None,
    tokens: float | str | None = None,
    compute: float | str | None = None,
    to: str | Path | None = None,
) -> dict[str, Any]:
    """Fit L = E + A/N^alpha + B/D^beta, and plot it. Returns what `kilnlm scaling --json` prints.

    `parameters` and `tokens` give a run to predict, and `compute` the FLOPs for which to find the best size.
    """
    if not sources or not all(isinstance(source, str | Path) for source in sources):
        raise UserError("Name runs, a sweep, or a CSV file of parameters,tokens,loss, each as an argument.")
    size, length, flops = (
        _positive("parameters", parameters),
        _positive("tokens", tokens),
        _positive("compute", compute),
    )
    if (size is None) != (length is None):
        raise UserError(
            "A prediction needs both --parameters and --tokens. For the best of both, give --compute."
        )
    first = Path(sources[0]).expanduser()
    picture = Path(to).expanduser() if to else (first if is_sweep(first) else Path()) / "scaling.png"
    if picture.is_dir() or picture.suffix.lower() != ".png":
        raise UserError(f"--to is {picture}. Give a file name that ends in .png.")

    points = read_points(sources)
    fit = fit_points(points)
    result = describe_fit(points, fit, (size, length) if size and length else None, flops)
    result["plot"] = None
    if to or may_write(picture):
        picture.parent.mkdir(parents=True, exist_ok=True)
        with atomic_file(picture, named_by_user=bool(to)) as file:
            file.write(draw_fit(points, fit, result))
        result["plot"] = str(picture)
    else:
        result["warnings"].append(
            f"{picture} was not written by kilnlm, so there is no plot. --to names another file."
        )
    for warning in result["warnings"]:
        console.warn(warning)
    return result


def _positive(name: str, value: float | str | None) -> float | None:
    if value is None:
        return None
    try:
        number = float(value)  # FLOPs are past the limit of a config's numbers
    except (TypeError, ValueError):
        try:
            number = parse_real(value)
        except ValueError:
            number = 0
    if not 1 <= number < _MAX_NUMBER:
        raise UserError(f"--{name} is {quoted(value)}. Give a number from 1 up, such as 7B or 1e21.")
    return number
