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


def _report(error: KilnError) -> None:
    from kilnlm.runtime.launch import placement, tell_launcher

    if tell_launcher(error):
        return
    if (place := placement()) and place.rank:
        if isinstance(error, Stopped):
            return
        time.sleep(2)  # most errors reach every rank, and a launcher ends the rest once rank 0 has spoken
    console.mute(False)
    console.say(str(error) if isinstance(error, Stopped) else f"Error: {error}")


def run(words: Sequence[str]) -> int:
    """The exit status: 0 done, 1 failed, 2 a user's mistake, 75 stopped and saved, 130 interrupted."""
    try:
        arguments, options = parse(words)
        from kilnlm.cli import commands

        getattr(commands, arguments.verb)(arguments, options)
        sys.stdout.flush()
    except KilnError as error:
        _report(error)
        return error.exit_status
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except OSError as error:
        where = f" ({error.filename})" if error.filename else ""
        _report(
            KilnError(
                f"{error.strerror or error}{where}. Nothing saved is lost: mend that and run the command again."
            )
        )
        return 1
    except KeyboardInterrupt:
        console.say("Interrupted. What was saved is whole, and the same command goes on from there.")
        return 130
    return 0


def main() -> NoReturn:
    os.environ.setdefault(clock.STARTED, str(clock.started()))
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # torch then asks for huge pages under large tensors
    gc.set_threshold(50_000)  # collections during torch's import, and at the exit, cost half a second
    status = run(sys.argv[1:])
    gc.freeze()
    if status:  # threads and process groups that a failure left waiting would hold up a plain exit
        sys.stderr.flush()
        os._exit(status)
    sys.exit(0)
