"""The `kilnlm` command: runs a verb, and turns a failure into one message and an exit status."""

import gc
import os
import sys
import time
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import NoReturn

from kilnlm.cli.parser import parse
from kilnlm.runtime import clock, console
from kilnlm.runtime.errors import KilnError, Stopped
from kilnlm.runtime.system.terminal import write_utf8_to_pipes

# As a shell reports a process that a signal ended: 128 plus the signal's number.
_INTERRUPTED_STATUS = 130  # SIGINT
_BROKEN_PIPE_STATUS = 141  # SIGPIPE

# Their result is on the disk, so a reader that has left is no failure.
_TRAINING_VERBS = ("train", "resume", "sweep")
_WAIT_FOR_RANK_ZERO_SECONDS = 2
_ALLOCATIONS_PER_COLLECTION = 50_000


def main() -> NoReturn:
    os.environ.setdefault(clock.STARTED_VARIABLE, str(clock.started()))
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # torch then asks for huge pages under large tensors
    # Garbage collections during torch's import and at the exit would cost half a second.
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
    # After `os._exit` or a kill, a pool's resource tracker frees its semaphores, and need not say so.
    sys.warnoptions.append("ignore:resource_tracker")
    _guard_standard_streams()
    status = run(sys.argv[1:])
    sys.stdout = console.lossy(sys.stdout)  # Python's last flush would try again what could not be written
    gc.freeze()
    if status:
        # A plain exit would wait for the threads and process groups that a failure left hanging.
        sys.stderr.flush()
        os._exit(status)
    sys.exit(0)


def _guard_standard_streams() -> None:
    """No output of a library may fail the command, or land in a file that was given a closed stream's descriptor."""
    for descriptor, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:
            os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
            os.set_inheritable(descriptor, True)
            setattr(sys, name, os.fdopen(descriptor, "r" if name == "stdin" else "w"))
    write_utf8_to_pipes()
    sys.stderr = console.lossy(sys.stderr)


def run(words: Sequence[str]) -> int:
    """The exit status: 0 done, 1 failed, 2 a user's mistake, 75 stopped and saved, 130 interrupted."""
    try:
        _run_command(words)
    except KilnError as error:
        _report_error(error)
        return error.exit_status
    except BrokenPipeError:
        return _BROKEN_PIPE_STATUS  # the reader, such as `head`, has seen enough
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

    stdout = console.lossy(sys.stdout) if arguments.verb in _TRAINING_VERBS else sys.stdout
    with redirect_stdout(stdout):
        COMMANDS[arguments.verb](arguments, parse_options(config_words))
    stdout.flush()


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
    console.say_always(str(error) if isinstance(error, Stopped) else f"Error: {error}")
