"""The process that runs the checks. Each outcome is a file, which the supervisor waits for."""

import json
import sys
import traceback
from dataclasses import asdict
from pathlib import Path

from kilnlm.diagnostics.outcome import Outcome
from kilnlm.runtime.errors import KilnError, first_line
from kilnlm.runtime.files import write_json


def _run_check(name: str, folder: Path, failed: list[str]) -> Outcome:
    # Imported here, so that a library that fails to load is the outcome of a check.
    from kilnlm.diagnostics import machine_checks

    checks = machine_checks.MACHINE_CHECKS
    if name not in checks:
        from kilnlm.diagnostics.training_checks import TRAINING_CHECKS as checks
    return checks[name](machine_checks.Examination(folder, failed))


def _describe(error: Exception) -> str:
    if isinstance(error, KilnError):
        return str(error)
    frame = traceback.extract_tb(error.__traceback__)[-1]
    cause = getattr(error, "inner_exception", error)  # of torch.compile
    return f"{type(cause).__name__} in {Path(frame.filename).name}:{frame.lineno}: {first_line(cause)}."


def run(folder: Path, names: list[str], failed: list[str]) -> None:
    for name in names:
        has_raised = False
        try:
            outcome = _run_check(name, folder, failed)
        except Exception as error:
            fix = "Stop the other programs that use the device." if "out of memory" in str(error) else None
            outcome, has_raised = Outcome(False, _describe(error), fix), True
        write_json(folder / f"{name}.json", {"outcome": asdict(outcome), "ends_worker": has_raised})
        if has_raised:  # after some errors CUDA runs nothing more in this process
            return
        if outcome.passed is False:
            failed.append(name)


if __name__ == "__main__":
    folder, names, failed = json.loads(sys.argv[1])
    run(Path(folder), names, failed)
