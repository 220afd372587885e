"""What a resolved run will take in time, memory and disk, and what is worth a warning."""

import shutil
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from kilnlm.config.resolved import Resolution, ResolvedConfig
from kilnlm.config.values import parse_duration
from kilnlm.data.sampling.prefetch import even_micro_batch_size
from kilnlm.models.build import build_on_meta
from kilnlm.models.protocol import LanguageModel, count_parameters
from kilnlm.planning.data_probe import EstimatedData
from kilnlm.planning.estimates import memory
from kilnlm.planning.estimates.duration import estimate_duration, times_due
from kilnlm.planning.machine import Machine
from kilnlm.runtime import console
from kilnlm.runtime.arithmetic import ceil_div
from kilnlm.training.budget_pace import max_epochs

_HOST_MEMORY_FRACTION = 0.92  # the system needs the rest
_HEADER_BYTES_PER_WEIGHT = 1024  # its entries and those of its optimizer state, in a checkpoint's headers
_ASSUMED_CHECKPOINTS = 10  # under `checkpoint.keep all`, for a run of unknown length
# Up to four epochs, repeated data is almost as good as new (Muennighoff et al., 2023, arXiv 2305.16264).
_MANY_EPOCHS = 4
_FEW_TOKENS_PER_PARAMETER = 2


def forecast(
    resolution: Resolution, machine: Machine, unread: EstimatedData | None, startup_seconds: float
) -> dict[str, Any]:
    """What `kilnlm plan --json` prints. `unread` is None where the data has been tokenized already."""
    config, sequences_per_epoch = resolution.config, resolution.sequences_per_epoch
    train = config.train
    model = build_on_meta(config.model)

    steps: int | None = resolution.expected_steps
    cache_bytes = 0
    if unread:
        if unread.leaves_length_open(config):
            steps = None
        cache_bytes = unread.cache_bytes(model.vocab_size)
        if not config.data.stream:
            startup_seconds += unread.tokenizing_seconds()
    epochs = train.epochs
    if epochs is None and steps and sequences_per_epoch:
        epochs = steps * train.batch_size / sequences_per_epoch

    run_seconds = parse_duration(config.budget) if config.budget else None
    was_timed = False
    ends_before_budget = epochs is not None and epochs >= max_epochs(config)
    has_data_or_gpu = unread is None or unread.survey(config) is not None or machine.device is None
    if steps and has_data_or_gpu and (run_seconds is None or ends_before_budget):
        duration = estimate_duration(model, resolution, machine, may_time=unread is None)
        run_seconds, was_timed = startup_seconds + duration.seconds, duration.was_timed

    batch_tokens = train.batch_size * train.seq_len
    peak_bytes = _peak_bytes(model, config, machine)
    plan = {
        "parameters": resolution.parameters,
        "steps": steps,
        "tokens_per_step": batch_tokens,
        "tokens": steps * batch_tokens if steps else None,
        "epochs": epochs,
        "peak_memory_bytes": peak_bytes,
        "disk_bytes": _run_folder_bytes(model, config, steps, run_seconds) + cache_bytes,
        "seconds": run_seconds,
        "fits": peak_bytes <= _usable_bytes(machine),
        "estimate": not was_timed,
        "hardware": f"{machine.ranks} x {machine.device_name}",
        "chosen": {key: asdict(choice) for key, choice in resolution.choices.items()},
    }
    return plan | {"warnings": _warnings(plan, model, config, machine)}


def _peak_bytes(model: LanguageModel, config: ResolvedConfig, machine: Machine) -> int:
    per_rank = ceil_div(config.train.batch_size, machine.ranks)
    return memory.peak_bytes(
        model, config, machine, even_micro_batch_size(per_rank, config.train.micro_batch_size)
    )


def _usable_bytes(machine: Machine) -> float:
    return machine.memory_bytes * (_HOST_MEMORY_FRACTION if machine.device_type == "cpu" else 1)


def _run_folder_bytes(
    model: LanguageModel, config: ResolvedConfig, steps: int | None, run_seconds: float | None
) -> int:
    """At its fullest."""
    every, keep = config.checkpoint.every, config.checkpoint.keep
    if steps and (run_seconds or isinstance(every, int)):
        written = times_due(every, steps, run_seconds or 0)
        kept = written if keep == "all" else min(written, keep)
    else:
        kept = _ASSUMED_CHECKPOINTS if keep == "all" else keep
    if config.optim.schedule == "wsd" and 0 < config.optim.decay_fraction < 1:
        kept += 1  # the one from before the decay
    kept += 1  # one more is being written, or is the best
    exported_bytes = torch.float32.itemsize * count_parameters(model)
    header_bytes = _HEADER_BYTES_PER_WEIGHT * len(list(model.parameters()))
    return kept * (memory.checkpoint_bytes(model, config.optim) + header_bytes) + exported_bytes


def _warnings(
    plan: dict[str, Any], model: LanguageModel, config: ResolvedConfig, machine: Machine
) -> list[str]:
    warnings = []
    if not plan["fits"]:
        warnings.append(
            f"The run does not fit: each rank needs {console.format_bytes(plan['peak_memory_bytes'])} and has "
            f"{console.format_bytes(_usable_bytes(machine))}. {_how_to_fit(model, config, machine)}"
        )
    if plan["epochs"] and plan["epochs"] > _MANY_EPOCHS:
        warnings.append(
            f"The data is repeated for {plan['epochs']:.3g} epochs. Past about {_MANY_EPOCHS}, repeats teach less "
            "and the model memorises. Give more data, or watch the validation loss."
        )
    enough_tokens = _FEW_TOKENS_PER_PARAMETER * sum(count_parameters(block) for block in model.blocks())
    if plan["tokens"] and plan["tokens"] < enough_tokens and not config.model.init_from:
        warnings.append(
            f"{console.format_count(plan['tokens'])} tokens are too few for {console.format_count(plan['parameters'])} "
            "parameters. A smaller model would be better in the same time; or train for longer."
        )
    free_bytes = _free_disk_bytes(Path(config.out or ".").expanduser().absolute())
    if plan["disk_bytes"] > free_bytes:
        warnings.append(
            f"The run needs {console.format_bytes(plan['disk_bytes'])} of disk, and "
            f"{console.format_bytes(free_bytes)} is free. Choose another --out, or lower checkpoint.keep."
        )
    return warnings


def _free_disk_bytes(path: Path) -> int:
    nearest = next(folder for folder in (path, *path.parents) if folder.exists())
    return shutil.disk_usage(nearest).free


def _how_to_fit(model: LanguageModel, config: ResolvedConfig, machine: Machine) -> str:
    def fits(changes: dict[str, Any], ranks: int) -> bool:
        changed = ResolvedConfig.of(config, changes)
        peak = memory.peak_bytes(model, changed, replace(machine, ranks=ranks), micro_batch_size=1)
        return peak <= _usable_bytes(machine)

    if fits({}, machine.ranks):
        return "Lower train.micro_batch_size, or leave it out."
    if fits({"train.recompute": True}, machine.ranks):
        return "Turn on activation checkpointing with --train.recompute."
    for ranks in (2, 4, 8, 16, 32, 64, 128, 256, 512):
        if ranks >= machine.ranks and fits({"train.recompute": True, "train.parallel": "fsdp"}, ranks):
            return (
                f"Shard it over {ranks} devices of this size (--train.parallel fsdp --train.recompute), "
                "or choose fewer layers."
            )
    return "Choose a shorter train.seq_len or a smaller model."
