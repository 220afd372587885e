"""`make test-gpu`: python tests/gpu/supervise.py [pytest's options]

Runs the tests beside it under a deadline. Where one crashes, hangs or leaves the device unusable, a new process takes
the rest. Outcomes and figures go to test-gpu.jsonl, in the folder that KILNLM_FIGURES names (default: benchmarks/out).
"""

import json
import os
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

from pytest import ExitCode

HERE = Path(__file__).parent
DEADLINE_SECONDS = 465
# Only Python's streams are captured, so that the traceback of a crash or a hang is shown.
PYTEST_OPTIONS = [
    "-v",
    "--tb=short",
    "--capture=sys",
    "--continue-on-collection-errors",
    "-p",
    "no:cacheprovider",
]


def outcomes(results):
    """A test that has only begun was cut short."""
    rows = map(json.loads, results.read_text().splitlines())
    return {row["test"]: row["outcome"].replace("begun", "cut short") for row in rows}


def supervise(arguments, results, seconds=DEADLINE_SECONDS):
    """Returns the exit status."""
    deadline = time.monotonic() + seconds
    results.parent.mkdir(parents=True, exist_ok=True)
    results.write_text("")
    command = [sys.executable, "-m", "pytest", *PYTEST_OPTIONS, *arguments]
    environment = os.environ | {"KILNLM_TEST_RESULTS": str(results), "PYTHONUNBUFFERED": "1"}
    has_failed = False
    while True:
        begun_before = len(outcomes(results))
        try:
            status = subprocess.run(command, env=environment, timeout=deadline - time.monotonic()).returncode
        except subprocess.TimeoutExpired:
            print(f"\nOut of time after {seconds} s. Run the rest with: make test-gpu TESTS='-k NAME'")
            has_failed = True
            break
        has_failed |= status not in (ExitCode.OK, ExitCode.NO_TESTS_COLLECTED)
        if status == ExitCode.OK or len(outcomes(results)) == begun_before:
            break

    found = outcomes(results)
    for test, outcome in found.items():
        if outcome not in ("passed", "skipped"):
            print(f"{outcome}: {test}")
    counts = Counter(found.values())
    print(f"{', '.join(f'{count} {outcome}' for outcome, count in counts.items())}; see {results}")
    if counts.keys() == {"skipped"}:
        print("No test ran: this needs a CUDA or MPS device.")
    return int(has_failed or not counts["passed"])


if __name__ == "__main__":
    folder = Path(os.environ.get("KILNLM_FIGURES") or HERE.parents[1] / "benchmarks/out")
    sys.exit(supervise([str(HERE), *sys.argv[1:]], folder.absolute() / "test-gpu.jsonl"))
