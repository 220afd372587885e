"""One sweep command: find the runs that are left, plan them, run them, and rank all that have finished."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from kilnlm.config.keys import SOURCE_KEYS
from kilnlm.config.schema import kind_of
from kilnlm.experiments.grid import Setting
from kilnlm.experiments.ranking import rank
from kilnlm.experiments.run_pool import PooledRun, run_all
from kilnlm.experiments.slots import Sharing, share_of_this_task, total_seconds
from kilnlm.experiments.sweep_folder import SweepFolder, SweepRecord
from kilnlm.experiments.sweep_sources import follow_sources, source_digests
from kilnlm.reporting.history import History, read_history
from kilnlm.reporting.page import try_write_sweep_report
from kilnlm.reporting.run_comparison import describe_setting
from kilnlm.reporting.run_status import run_state
from kilnlm.runs.folder import RunFolder
from kilnlm.runtime import console
from kilnlm.runtime.errors import Stopped, UserError


@dataclass
class _Run:
    setting: Setting
    seed: int
    name: str | None = None
    """Of its folder, once the sweep's record has it."""

    @property
    def given(self) -> dict[str, Any]:
        return self.setting.config.given() | {"seed": self.seed}


class SweepJob:
    def __init__(
        self, settings: Sequence[Setting], seeds: int, folder: SweepFolder, parallel: int | None
    ) -> None:
        self.settings = settings
        self.folder = folder
        self.parallel = parallel
        self.varied = list(settings[0].keys)
        self.runs = [
            _Run(setting, setting.config.seed + index) for setting in settings for index in range(seeds)
        ]
        self.digests = source_digests(setting.config for setting in settings)
        self.errors: dict[str, str] = {}

    def run(self, *, plan_only: bool = False) -> dict[str, Any]:
        """Returns what `kilnlm sweep --json` prints."""
        record = self.folder.record()
        self._find_earlier_runs(record)
        left = [run for run in share_of_this_task(self.runs) if not self._has_ended(run)]
        if not left:
            console.say("No run is left to train.")
        seconds = self._train(left, record.shared, plan_only) if left else 0.0
        result = self._rank()
        return result | {"planned_seconds": seconds}

    def _find_earlier_runs(self, record: SweepRecord) -> None:
        follow_sources(record, self.digests, self.folder.path)
        self.folder.refuse_other_sweep(record, self.runs[0].given, self.varied)
        unclaimed = SweepRecord(runs=dict(record.runs))
        for run in self.runs:
            run.name = self.folder.find_run(unclaimed, run.given, [*self.varied, *record.varied])
            unclaimed.runs.pop(run.name or "", None)

    def _folder_of(self, run: _Run) -> RunFolder:
        assert run.name is not None
        return self.folder.run(run.name)

    def _has_ended(self, run: _Run) -> bool:
        """A run that gave up on its loss spikes would do so again. Any other failure gets another try."""
        if run.name is None:
            return False
        folder = self._folder_of(run)
        state, _ = run_state(folder)
        return state == "finished" or (state == "failed" and bool(folder.events_of("gave_up")))

    def _train(self, left: list[_Run], shared: dict[str, Any], plan_only: bool) -> float | None:
        from kilnlm.experiments.sweep_plan import plan_sweep, run_keys  # a finished sweep does without torch

        # What the runs share follows from the whole grid, whichever task of an array comes first.
        settings = [one for one in self.settings if not shared or any(run.setting is one for run in left)]
        counts = [sum(run.setting is setting for run in left) for setting in settings]
        plan = plan_sweep(settings, counts, shared, self.parallel)
        seconds_of = {id(setting): seconds for setting, seconds in zip(settings, plan.seconds, strict=True)}
        durations = [seconds_of[id(run.setting)] for run in left]
        is_known = None not in durations
        total = total_seconds([one or 0 for one in durations], plan.sharing.slots) if is_known else None
        self._announce(len(left), plan.sharing, plan.shared, total)
        if plan_only:
            return total

        record = self._register(plan.shared)
        pool = []
        for run, seconds in zip(left, durations, strict=True):
            folder = self._folder_of(run)
            keys = run_keys(run.setting, record.shared | plan.sharing.keys) | {"seed": run.seed}
            pool.append(
                PooledRun(folder, _as_it_began(keys, folder), self.folder.log_of(folder), seconds or 1.0)
            )
        if not run_all(pool, plan.sharing, self._report_end):
            raise Stopped("The sweep has stopped, and its runs are saved. The same command resumes it.")
        return total

    def _register(self, shared: dict[str, Any]) -> SweepRecord:
        with self.folder.editing_record() as record:
            self._find_earlier_runs(record)  # another task may have added them meanwhile
            record.shared = record.shared or shared
            record.varied = list(dict.fromkeys([*record.varied, *self.varied]))
            for run in self.runs:
                run.name = run.name or self.folder.add_run(
                    record, run.given, run.setting.keys | {"seed": run.seed}
                )
        return record

    def _announce(self, left: int, sharing: Sharing, shared: dict[str, Any], seconds: float | None) -> None:
        runs = (
            f"{len(self.runs)} run(s)" if left == len(self.runs) else f"{left} of {len(self.runs)} runs to go"
        )
        way = f"{min(sharing.slots, left)} at a time"
        if sharing.gpus:
            way += f", each on {sharing.keys['devices']} GPU(s)"
        elif threads := sharing.keys.get("train.threads"):
            way += f", each on {threads} core(s)"
        duration = "" if seconds is None else f": about {console.format_duration(seconds)}"
        console.say(f"{len(self.settings)} setting(s), {runs}, {way}{duration}.")
        if "tokenizer" in shared and "tokenizer" not in self.varied:
            console.say(f"All take the tokenizer {shared['tokenizer']}, so that their losses compare.")

    def _report_end(self, run: PooledRun) -> None:
        name = run.folder.path.name
        if run.error:
            self.errors[str(run.folder.path)] = run.error
            console.warn(f"{name} failed, and the sweep goes on: {run.error}")
        elif run.was_stopped:
            console.say(f"{name} has saved and stopped.")
        else:
            console.say(
                f"{name}: validation loss {run.folder.metrics.last().get('val_loss') or float('nan'):.4f}"
            )

    def _rank(self) -> dict[str, Any]:
        folders = []
        finished: list[list[History]] = []
        failed: dict[str, str] = {}
        for setting in self.settings:
            runs = [self._folder_of(run) for run in self.runs if run.setting is setting and run.name]
            states = [run_state(run) for run in runs]
            failed |= {
                str(run.path): why
                for run, (state, why) in zip(runs, states, strict=True)
                if state == "failed"
            }
            folders.append([str(run.path) for run in runs])
            name = describe_setting(setting.keys)
            finished.append([])
            for run in runs:
                try:
                    if run.events_of("export"):
                        finished[-1].append(read_history(run, name or run.path.name))
                except UserError:
                    failed[str(run.path)] = (
                        "its files cannot be read. Delete its folder, and it is trained again"
                    )
                    console.warn(f"{run.path} is left out, as {failed[str(run.path)]}.")
        result = rank([setting.keys for setting in self.settings], folders, finished)
        result |= {"failed": failed | self.errors, "report": None}
        by_folder = {str(history.path): history for of_setting in finished for history in of_setting}
        # One curve for each setting, the best first.
        shown = [
            next(by_folder[path] for path in paths if path in by_folder)
            for row in result["rows"]
            if row["finished"] and (paths := [str(RunFolder(run).path.absolute()) for run in row["runs"]])
        ]
        if shown and try_write_sweep_report(shown, result, self.folder.report):
            result["report"] = str(self.folder.report)
        return result


def _as_it_began(keys: dict[str, Any], folder: RunFolder) -> dict[str, Any]:
    """An earlier grid may have reached this run by other keys. Only those that a resume may change are today's."""
    record = folder.readable_record() if folder.exists() else None
    if record is None:
        return keys

    def is_fixed(key: str) -> bool:
        return kind_of(key) in ("identity", "content") and key not in SOURCE_KEYS  # the data may have moved

    earlier = {key: value for key, value in record.given.items() if is_fixed(key)}
    return earlier | {key: value for key, value in keys.items() if not is_fixed(key)}
