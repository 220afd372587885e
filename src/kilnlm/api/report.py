"""`report`: one offline page for one run or several."""

from pathlib import Path

from kilnlm.reporting.page import write_report
from kilnlm.runs.folder import RunFolder
from kilnlm.runs.run_search import find_runs
from kilnlm.runtime.errors import UserError
from kilnlm.runtime.files import remove_unfinished


def report(*runs: str | Path, to: str | Path | None = None) -> Path:
    """Write the page, and its curves as a PNG beside it. Several runs are overlaid."""
    if not runs:
        raise UserError("There is nothing to report on. Name a run's folder.")
    folders = [folder for run in runs for folder in _runs_at(run)]
    default_page = folders[0].report if len(folders) == 1 else Path("comparison.html")
    page = Path(to).expanduser() if to else default_page
    if page.is_dir() or page.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"--to is {page}. Give a file name that ends in .html.")
    page.parent.mkdir(parents=True, exist_ok=True)
    remove_unfinished(page.parent, of=page.name)
    write_report(folders, page, named_by_user=bool(to))
    return page


def _runs_at(path: str | Path) -> list[RunFolder]:
    """A run, or those below a folder that is none."""
    run = RunFolder(path)
    below = [] if run.exists() or not run.path.is_dir() else [one for one in find_runs(path) if one.exists()]
    return below or [run.existing()]
