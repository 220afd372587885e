"""Stopping before the end: on a signal, at a time limit or at a step. A stop stays one when torchrun restarts."""

from contextlib import ExitStack

from kilnlm.config.resolved import ResolvedConfig
from kilnlm.runs.folder import RunFolder
from kilnlm.runtime.distributed import World
from kilnlm.runtime.errors import Stopped
from kilnlm.runtime.launch import stop_file, torchrun_launch
from kilnlm.runtime.signals import stop_requests
from kilnlm.training.timing import Deadline

# torchrun sends this itself, when a node leaves or joins. So does a scheduler that pre-empts a node.
_PREEMPTION = "SIGTERM"


class Stopper:
    """Its signal handlers last until `stack` closes."""

    def __init__(
        self, run: RunFolder, config: ResolvedConfig, world: World, checkpoint_bytes: int, stack: ExitStack
    ) -> None:
        self._run = run
        self._world = world
        self._signals = stack.enter_context(stop_requests())
        self._stop_file = stop_file()
        self._deadline = Deadline(config.train.time_limit, checkpoint_bytes)
        self._reason: str | None = None

    def is_requested(self) -> bool:
        """On this rank. Asked before each step."""
        if self._deadline.is_near():
            self._reason = "the time limit"
        elif self._stop_file is not None and self._stop_file.exists():
            self._reason = "a signal to the launcher"
        else:
            self._reason = self._signals.reason
        return self._reason is not None

    def stopped(self, step: int) -> Stopped:
        """Record the stop. Every rank calls this, once the step is saved."""
        reasons, launches = zip(*self._world.all_gather((self._reason, torchrun_launch())), strict=True)
        reason = next(filter(None, reasons), "train.stop_at_step")
        known_launches = sorted(set(filter(None, launches)))
        if self._world.is_rank_zero:
            self._run.metrics.path.touch()  # claims the name, where no row was due yet
            self._run.log_event("stop", step, reason=reason, launches=known_launches)
        self._world.all_gather(None)  # no rank may exit, and be restarted, before that is on record
        return _stopped_error(self._run, step)


def refuse_restart_after_stop(run: RunFolder) -> None:
    """`torchrun --max-restarts` takes status 75 for a failure, and starts the ranks again."""
    last = run.events.last()
    is_this_launchs_stop = last.get("event") == "stop" and torchrun_launch() in last["launches"]
    if is_this_launchs_stop and last["reason"] != _PREEMPTION:
        raise _stopped_error(run, last["step"])


def _stopped_error(run: RunFolder, step: int) -> Stopped:
    return Stopped(f"Stopped after step {step}, which is saved. To resume: {run.resume_command()}")
