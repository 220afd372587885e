"""The checks that train: compilation, the fast path against the plain one, a resume, ranks, and a step's speed."""

import functools
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file

from kilnlm.api.resume import resume
from kilnlm.api.train import train
from kilnlm.config.resolved import ResolvedConfig
from kilnlm.config.schema import Config
from kilnlm.data.sampling.batch import Batch
from kilnlm.data.sampling.prefetch import MicroBatch, micro_batches
from kilnlm.diagnostics.collectives import check_ranks
from kilnlm.diagnostics.machine_checks import Examination
from kilnlm.diagnostics.outcome import Outcome
from kilnlm.kernels import missing_compile_tool
from kilnlm.models.built_in import training_flops_per_token
from kilnlm.models.protocol import count_parameters
from kilnlm.planning.data_probe import EstimatedData
from kilnlm.planning.estimates.speed import measure_speed
from kilnlm.planning.machine import Machine
from kilnlm.planning.resolve import resolve
from kilnlm.runs.folder import RunFolder
from kilnlm.runtime import console, devices
from kilnlm.runtime.distributed import World
from kilnlm.runtime.errors import Stopped
from kilnlm.runtime.launch import ranks_to_start
from kilnlm.training.engine import Engine
from kilnlm.training.startup.fast_path_check import check_fast_path
from kilnlm.training.startup.micro_batch import fitting_micro_batch_size
from kilnlm.training.state import State

Keys = dict[str, Any]

_HEAD_DIM = 64
_TIMING_SECONDS = 2.0
_WARM_UP_STEPS = 2
_LR_FACTOR = 0.01  # the timed steps need not learn, and must not diverge
_RESUMED_STEPS = 6
_ROUNDING_MARGIN = 10  # over the difference between two unbroken runs


def _llama(width: int, layers: int, vocab_size: int, seq_len: int, batch_size: int) -> Keys:
    return {
        "model.hidden_size": width,
        "model.num_hidden_layers": layers,
        "model.num_attention_heads": width // _HEAD_DIM,
        "model.vocab_size": vocab_size,
        "train.seq_len": seq_len,
        "train.batch_size": batch_size,
    }


TIMED_MODELS = {
    "cpu": _llama(width=128, layers=4, vocab_size=4096, seq_len=256, batch_size=8),
    "mps": _llama(width=384, layers=6, vocab_size=8192, seq_len=512, batch_size=8),
    "cuda": _llama(width=768, layers=12, vocab_size=32768, seq_len=1024, batch_size=32),
}
_SMALL = _llama(width=128, layers=2, vocab_size=256, seq_len=64, batch_size=2) | {"train.compile": False}
_BIT = {"model.d_model": 128, "model.nhead": 2, "model.num_layers": 2, "model.chunk_size": 32}
SMALL_MODELS = {
    "llama": _SMALL,
    "qwen3": _SMALL | {"model.arch": "qwen3", "model.num_key_value_heads": 1, "data.mask_documents": True},
    "pmnet": _SMALL | {"model.arch": "pmnet", "model.sliding_window": 16},
    "bit": {key: _SMALL[key] for key in _SMALL if key.startswith("train.")}
    | {"model.arch": "bit", "tokenizer": "bits", **_BIT},
}


def _prepared_engine(device: torch.device, keys: Keys) -> tuple[Engine, State]:
    """As `train` would set it up on this machine."""
    world, state = World(device), State()
    given = Config(**keys | {"train.steps": 1000, "train.device": device.type})
    config = resolve(given, Machine.of(world), EstimatedData(None, may_download=False), world).config
    devices.configure_torch(device, config.train.threads)
    engine = Engine(config, world)
    engine.config = ResolvedConfig.of(config, {"train.micro_batch_size": fitting_micro_batch_size(engine)})
    engine.prepare_for_training(state)
    return engine, state


def _timed_engine(examination: Examination) -> tuple[Engine, State]:
    device = examination.device
    return _build_timed_engine(device, compile=device.type == "cuda" and "compiler" not in examination.failed)


@functools.lru_cache(maxsize=1)  # three checks share one compilation
def _build_timed_engine(device: torch.device, compile: bool) -> tuple[Engine, State]:
    return _prepared_engine(device, TIMED_MODELS[device.type] | {"train.compile": compile})


def check_compiler(examination: Examination) -> Outcome:
    if examination.device.type != "cuda":
        return Outcome(None, "torch.compile is used on CUDA only.")
    if missing := missing_compile_tool(examination.device):
        return Outcome(False, "torch.compile cannot run, so steps are slower.", f"{missing}.")
    started = time.perf_counter()
    engine, _ = _timed_engine(examination)
    if engine.graphs.compile_failure:
        return Outcome(False, f"torch.compile failed, so steps are slower: {engine.graphs.compile_failure}.")
    return Outcome(True, f"A Llama was built and compiled in {time.perf_counter() - started:.0f} s.")


def check_agreement(examination: Examination) -> Outcome:
    engines = {name: _prepared_engine(examination.device, keys)[0] for name, keys in SMALL_MODELS.items()}
    trials = [(name, engine, False) for name, engine in engines.items()]
    llama = engines["llama"]
    if llama.graphs.replays:
        trials.append(("CUDA graph", llama, True))
    timed_engine, _ = _timed_engine(examination)
    if timed_engine.config.train.compile:
        trials.append(("compiled", timed_engine, True))
    parts = []
    for name, engine, training in trials:
        verdict = check_fast_path(engine, training=training)
        if verdict.fault:
            return Outcome(False, f"The fast path is wrong ({name}, {engine.precision}): {verdict.fault}.")
        if verdict.obstacle:
            return Outcome(False, f"The fast path could not be checked ({name}): {verdict.obstacle}.")
        parts.append(f"{name} {verdict.gradient_error:.1e}")
    if llama.config.train.cuda_graphs and not llama.graphs.replays:
        return Outcome(False, "A CUDA graph could not be captured.", "Train with --train.cuda_graphs false.")
    return Outcome(True, f"Gradient error in {llama.precision}, against plain float32: {', '.join(parts)}.")


def check_resume(examination: Examination) -> Outcome:
    folder, vocab_size = examination.folder, _SMALL["model.vocab_size"]
    np.random.default_rng(0).integers(vocab_size, size=2**14, dtype=np.uint16).tofile(folder / "ids.bin")
    keys = _SMALL | {
        "data": str(folder / "ids.bin"),
        "data.token_dtype": "uint16",
        "data.cache_dir": str(folder / "cache"),
        "devices": 1,
        "train.device": examination.device.type,
        "train.steps": _RESUMED_STEPS,
    }
    with suppress(Stopped):
        train(keys | {"out": str(folder / "resumed"), "train.stop_at_step": _RESUMED_STEPS // 2})
    resumed = resume(folder / "resumed")
    keys["train.precision"] = RunFolder(resumed.out).config().train.precision  # a timed trial might differ
    unbroken = train(keys, out=str(folder / "unbroken"))

    gap = _largest_difference(resumed.model, unbroken.model)
    if gap == 0:
        return Outcome(True, "A run that was saved and resumed ends with the weights of an unbroken one.")
    spread = _largest_difference(train(keys, out=str(folder / "repeated")).model, unbroken.model)
    detail = f"A resumed run's weights are {gap:.1e} from an unbroken one's, and a second unbroken one's {spread:.1e}."
    return Outcome(gap <= _ROUNDING_MARGIN * spread, detail)  # some GPU kernels add in no fixed order


def _largest_difference(one: Path, other: Path) -> float:
    weights, others = (load_file(model / "model.safetensors") for model in (one, other))
    return torch.stack([(weights[name] - others[name]).abs().max() for name in weights]).max().item()


def check_collectives(examination: Examination) -> Outcome:
    device_type = examination.device.type
    count = ranks_to_start(None, device_type)
    if count == 1:
        return Outcome(None, "There is one device.")
    return check_ranks(device_type, count, examination.folder)


def check_speed(examination: Examination) -> Outcome:
    engine, state = _timed_engine(examination)
    train, machine = engine.config.train, Machine.of(engine.world)
    batches = _random_step(engine)
    ends: list[float] = []
    while len(ends) <= _WARM_UP_STEPS or ends[-1] - ends[_WARM_UP_STEPS - 1] < _TIMING_SECONDS:
        result = engine.forward_backward(batches, state.loss_scale)  # which waits for the device
        ends.append(time.perf_counter())
        engine.optimizer_step(state, result, _LR_FACTOR, next_progress=0)
        if result.skip_reason and not result.overflow:
            return Outcome(False, f"A step was skipped: {result.skip_reason}.")
    speed = result.tokens / float(np.median(np.diff(ends[_WARM_UP_STEPS - 1 :])))

    if machine.rating:
        peak_flops, source = machine.rating.peak_flops, machine.rating.source
    else:
        peak_flops, source = measure_speed(machine, engine.config, train.threads).peak_flops, "measured"
    mfu = speed * training_flops_per_token(engine.model, train.seq_len, train.sampled_softmax) / peak_flops
    is_compiled = train.compile and not engine.graphs.compile_failure
    return Outcome(
        True,
        f"{speed:,.0f} tokens/s, {mfu:.0%} MFU of {peak_flops / 1e12:.3g} TFLOP/s ({source}).\n"
        f"A {console.format_count(count_parameters(engine.model))} Llama, {train.batch_size} x {train.seq_len} "
        f"tokens a step, {train.precision}, {'compiled' if is_compiled else 'eager'}, on one device.",
        figures={"tokens_per_second": speed, "mfu": mfu},
    )


def _random_step(engine: Engine) -> list[MicroBatch]:
    train = engine.config.train

    def read(positions: range) -> Batch:
        shape = (2, len(positions), train.seq_len)
        inputs, targets = np.random.default_rng(positions.start).integers(engine.model.vocab_size, size=shape)
        return Batch(inputs, targets, np.full(len(positions), train.seq_len))

    return list(micro_batches(read, range(train.batch_size), engine.world, train.micro_batch_size))


TRAINING_CHECKS: dict[str, Callable[[Examination], Outcome]] = {
    "compiler": check_compiler,
    "fast_path": check_agreement,
    "resume": check_resume,
    "collectives": check_collectives,
    "speed": check_speed,
}
