"""The HTML report, from a run folder's files alone."""

from kilnlm.runs.folder import RunFolder


def leave_report(run: RunFolder) -> None:
    """Write the run's `report.html` and `curves.png`. A failure is a warning."""
