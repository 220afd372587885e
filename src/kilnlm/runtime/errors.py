"""The errors that reach a user as one message and no traceback."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType

_MIN_SIMILARITY = 0.5  # of a word to a suggestion, on difflib's scale from 0 to 1
_MAX_QUOTED_CHARS = 300


class KilnError(Exception):
    """A failure that kilnlm can explain: what happened, where, and how to fix it."""

    exit_status = 1


class UserError(KilnError):
    """A mistake in the config, the data or the command."""

    exit_status = 2


class Stopped(KilnError):
    """The run saved and stopped before its end, as it was asked to. It can be resumed."""

    exit_status = 75  # EX_TEMPFAIL, so that a script does not take the run for finished


def did_you_mean(word: str, known: Iterable[str], min_similarity: float = _MIN_SIMILARITY) -> str:
    """A sentence to append to a message, which names the nearest known word; empty where none is near."""
    nearest = difflib.get_close_matches(word, list(known), n=1, cutoff=min_similarity)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def first_line(error: BaseException) -> str:
    """The gist of another library's error, to quote inside our own message."""
    lines = str(error).strip().splitlines()
    if not lines:
        return type(error).__name__
    return lines[0][:_MAX_QUOTED_CHARS].rstrip(".")


def require(module: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        package = module.partition(".")[0]
        if error.name != package:  # it is installed, and something that it imports is not
            raise
        raise UserError(
            f"{purpose} needs the {package} package. Install it with: pip install {package.replace('_', '-')}"
        ) from None
