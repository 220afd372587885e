"""Notices and errors that several readers share."""

from collections.abc import Sequence

from kilnlm.config.data import FIRST_PIPELINE_VERSION, ReadOptions
from kilnlm.runtime import notices
from kilnlm.runtime.errors import UserError

CLEAN_EXTRACTS = "`kilnlm clean` extracts the text of PDF, EPUB, DOCX, WARC, zip and tar files"
SAVE_AS_JSON_LINES = 'Save it as JSON Lines: in pandas, to_json(path, orient="records", lines=True)'


def abbreviate(names: Sequence[object], limit: int = 3) -> str:
    shown = ", ".join(str(name)[:200] for name in names[:limit])
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit:,} more"


def say_files(verb: str, kind: str, names: Sequence[object]) -> None:
    """Such as `Skipped 2 hidden files: a, b`. `kind` has {} where the plural's s goes."""
    if names:
        plural = "s" if len(names) > 1 else ""
        notices.note(f"{verb} {len(names):,} {kind.format(plural)}: {abbreviate(names)}")


def stop_in_doubt(question: str, options: ReadOptions) -> None:
    """Where two readings are plausible. A run that began under the first version's rules keeps its reading."""
    if options.pipeline_version > FIRST_PIPELINE_VERSION:
        raise UserError(question)
    notices.warn(f"This run keeps the reading that it began with, which a new run would refuse. {question}")


class explain_os_errors:
    """A class, as a generator would cost more than the `stat` that it guards for each file."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, OSError):
            reason = error.strerror or error
            raise UserError(
                f"Cannot read {error.filename or self._name}: {reason}. Check the path."
            ) from None
