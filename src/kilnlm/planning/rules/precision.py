"""The precision to compute in: the one that the hardware is known to be fast at, or that a trial finds on a Mac."""

from kilnlm.planning.draft import Draft
from kilnlm.planning.machine import Machine
from kilnlm.planning.rules.run_length import RunLength
from kilnlm.runtime import console
from kilnlm.runtime.accelerators.precision_trial import speedups

_MIN_CPU_BF16_WIDTH = 1024  # only large matmuls gain more from bf16 than from the float32 CPU kernels
_CLEAR_GAIN = 1.15  # above the noise of a short trial, and worth a narrower format


def choose_precision(draft: Draft, machine: Machine, width: int, length: RunLength) -> None:
    if machine.device_type == "mps":
        if not draft.is_set("train.precision"):
            draft.choose("train.precision", *_fastest_in_a_trial(draft, machine, width, length))
        return
    is_narrow_on_cpu = machine.device_type == "cpu" and width < _MIN_CPU_BF16_WIDTH
    fastest = "fp32" if is_narrow_on_cpu else machine.fast_precision
    precision = draft.choose("train.precision", fastest, "the fastest here")
    is_native = precision in ("fp32", machine.fast_precision) or machine.fast_precision == "bf16"
    if not is_native:
        console.warn(
            f"{machine.device_name} is slow at {precision}. train.precision {machine.fast_precision} would be faster."
        )


def _fastest_in_a_trial(draft: Draft, machine: Machine, width: int, length: RunLength) -> tuple[str, str]:
    """The precision and the reason for it. Each format must clearly beat the wider ones."""
    assert machine.device is not None
    gains = speedups(machine.device, width, length.seq_len, length.batch_size)
    if draft.config.model.init_from:
        # A model that was trained in bf16 may have activations beyond fp16's range.
        gains.pop("fp16", None)
    best, best_gain = "fp32", 1.0
    for precision in ("bf16", "fp16"):
        if gains.get(precision, 0) >= _CLEAR_GAIN * best_gain:
            best, best_gain = precision, gains[precision]
    if best == "fp32":
        return best, "16 bits were not clearly faster in a timed trial"
    return best, f"{best_gain:.1f} times as fast as fp32 in a timed trial"
