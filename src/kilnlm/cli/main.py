"""The `kilnlm` command: runs a verb, and turns a failure into one message and an exit status."""

import gc
import os
import sys
import time
from collections.abc import Sequence
from typing import NoReturn

from kilnlm.cli.parser import parse
from kilnlm.runtime import clock, console
from kilnlm.runtime.errors import KilnError, Stopped

# As a shell reports a process that a signal ended: 128 plus the signal's number.
_INTERRUPTED_STATUS = 130  # SIGINT
_BROKEN_PIPE_STATUS = 141  # SIGPIPE

_WAIT_FOR_RANK_ZERO_SECONDS = 2
_ALLOCATIONS_PER_COLLECTION = 50_000


def main() -> NoReturn:
    os.environ.setdefault(clock.STARTED_VARIABLE, str(clock.started()))
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # torch then asks for huge pages under large tensors
    # Garbage collections during torch's import and at the exit would cost half a second.
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
    status = run(sys.argv[1:])
    gc.freeze()
    if status:
        # A plain exit would wait for the threads and process groups that a failure left hanging.
        sys.stderr.flush()
        os._exit(status)
    sys.exit(0)


def run(words: Sequence[str]) -> int:
    """The exit status: 0 done, 1 failed, 2 a user's mistake, 75 stopped and saved, 130 interrupted."""
    try:
        _run_command(words)
    except KilnError as error:
        _report_error(error)
        return error.exit_status
    except BrokenPipeError:
        # The reader, such as `head`, has seen enough. Any later flush of stdout would fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _BROKEN_PIPE_STATUS
    except OSError as error:
        problem = error.strerror or str(error)
        if error.filename:
            problem += f" ({error.filename})"
        _report_error(KilnError(f"{problem}. Nothing saved is lost: fix that and run the command again."))
        return KilnError.exit_status
    except KeyboardInterrupt:
        console.say("Interrupted. What was saved is whole, and the same command resumes from there.")
        return _INTERRUPTED_STATUS
    return 0


def _run_command(words: Sequence[str]) -> None:
    arguments, config_words = parse(words)
    # Imported here, so that `--help` does not wait for pydantic.
    from kilnlm.cli.commands import COMMANDS
    from kilnlm.cli.options import parse_options

    COMMANDS[arguments.verb](arguments, parse_options(config_words))
    sys.stdout.flush()


def _report_error(error: KilnError) -> None:
    """Show an error once for the whole job, however many ranks have it."""
    from kilnlm.runtime.launch import find_placement, report_to_launcher

    if report_to_launcher(error):
        return
    placement = find_placement()
    if placement is not None and placement.rank > 0:
        if isinstance(error, Stopped):
            return
        # Most errors reach every rank, and torchrun or srun ends this one once rank 0 has reported and exited.
        time.sleep(_WAIT_FOR_RANK_ZERO_SECONDS)
    console.mute(False)
    console.say(str(error) if isinstance(error, Stopped) else f"Error: {error}")
