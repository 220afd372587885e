"""How a sweep's runs share the hardware: over the tasks of a Slurm array, and over each one's GPUs or cores."""

import heapq
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from kilnlm.runtime.errors import UserError

T = TypeVar("T")

_USABLE_MEMORY_FRACTION = 0.8


@dataclass(frozen=True)
class Sharing:
    """`slots` runs at a time, each with these keys."""

    slots: int = 1
    keys: dict[str, Any] = field(default_factory=dict)
    gpus: Sequence[str] = ()
    """For each slot, its CUDA_VISIBLE_DEVICES."""

    def environment(self, slot: int) -> dict[str, str]:
        return {"CUDA_VISIBLE_DEVICES": self.gpus[slot]} if self.gpus else {}


def share_of_this_task(runs: list[T]) -> list[T]:
    """All of them, outside a Slurm array."""
    if "SLURM_ARRAY_TASK_ID" not in os.environ:
        return runs

    def variable(name: str, default: int) -> int:
        return int(os.environ.get(f"SLURM_ARRAY_TASK_{name}") or default)

    count, step, first = variable("COUNT", 1), variable("STEP", 1), variable("MIN", 0)
    index, between = divmod(variable("ID", 0) - first, step)
    if between or index >= count or variable("MAX", first + (count - 1) * step) != first + (count - 1) * step:
        raise UserError(
            "The ids of this Slurm array are not evenly spaced. Give sbatch a range, as --array=0-7."
        )
    return runs[index::count]


def share_gpus(gpu_count: int, cores: int, gpus_per_run: int, parallel: int | None) -> Sharing:
    """More slots than there are groups of GPUs take the groups in turn."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = [name.strip() for name in listed.split(",")] if listed else list(map(str, range(gpu_count)))
    if gpus_per_run > gpu_count:
        raise UserError(f"devices is {gpus_per_run}, but there are {gpu_count} GPUs. Lower it.")
    groups = [
        ",".join(gpus[start : start + gpus_per_run])
        for start in range(0, gpu_count - gpus_per_run + 1, gpus_per_run)
    ]
    slots = parallel or len(groups)
    keys = {"devices": gpus_per_run, "train.threads": max(1, cores // (slots * gpus_per_run))}
    return Sharing(slots, keys, [groups[slot % len(groups)] for slot in range(slots)])


def share_cores(
    seconds_on_one_core: Sequence[float],
    parallel_fraction: float,
    startup_seconds: float,
    cores: int,
    most: int,
) -> tuple[Sharing, list[float]]:
    """The number of runs at a time that ends soonest, up to `most`, and each run's seconds then.

    By Amdahl's law, only `parallel_fraction` of a run's steps gains from more threads, and none of its start.
    """

    def durations(slots: int) -> list[float]:
        slowdown = 1 - parallel_fraction + parallel_fraction / max(1, cores // slots)
        return [startup_seconds + (seconds - startup_seconds) * slowdown for seconds in seconds_on_one_core]

    slots = min(range(1, most + 1), key=lambda slots: total_seconds(durations(slots), slots))
    return Sharing(slots, {"train.threads": max(1, cores // slots)}), durations(slots)


def runs_that_fit(peak_bytes: float, free_bytes: float) -> int:
    return max(1, int(_USABLE_MEMORY_FRACTION * free_bytes / peak_bytes))


def total_seconds(durations: Sequence[float], slots: int) -> float:
    """Where the longest start first, each in the first slot that is free."""
    ends = [0.0] * slots
    for seconds in sorted(durations, reverse=True):
        heapq.heapreplace(ends, ends[0] + seconds)
    return max(ends)
