"""The flags of transformers' Trainer and of nanoGPT: translated where they have an exact meaning, else explained."""

from collections.abc import Callable, Mapping
from typing import Any

from pydantic import TypeAdapter, ValidationError

from kilnlm.config.flag_names import ADVICE, RENAMED
from kilnlm.config.keys import quoted
from kilnlm.config.model import SHAPES
from kilnlm.config.values import Count, Positive, Real
from kilnlm.runtime import console
from kilnlm.runtime.errors import UserError

_VALUES: dict[str, dict[str, Any]] = {
    "lr_scheduler_type": {"constant_with_warmup": "constant", "warmup_stable_decay": "wsd"},
    "report_to": {"none": []},
}
# A flag that is on or off, the key that it sets, and the value for on.
_SWITCHES = {
    "bf16": ("train.precision", "bf16"),
    "fp16": ("train.precision", "fp16"),
    "use_cpu": ("train.device", "cpu"),
    "wandb_log": ("log.trackers", ["wandb"]),
    "load_best_model_at_end": ("checkpoint.export", "best"),
    "do_train": None,
    "do_eval": None,
}
_ADAMW_NAMES = ("adamw", "adamw_torch", "adamw_torch_fused", "adamw_hf")
# With the other beta's default there.
_BETA_FLAGS = {("adam_beta1", "adam_beta2"): (0.9, 0.999), ("beta1", "beta2"): (0.9, 0.95)}
_ADAMW_FLAGS = ("learning_rate", "adam_epsilon", *(flag for flags in _BETA_FLAGS for flag in flags))
_ACCUMULATION = "gradient_accumulation_steps"
_PER_DEVICE = "per_device_train_batch_size"
# What these flags mean depends on other flags and keys, which a command line may change.
_KEYS_OF_DEPENDENT_FLAGS = {
    (_PER_DEVICE, _ACCUMULATION, "batch_size"): ("train.batch_size", "train.micro_batch_size"),
    ("adam_beta1", "adam_beta2", "beta1", "beta2"): ("optim.betas",),
    ("min_lr",): ("optim.final_lr_fraction",),
}


def with_dependent_flags_on_top(
    base: dict[str, Any], keys: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Moves them from `base` to `keys`, to be translated with all in sight, unless `keys` sets what they would."""
    moved = {
        flag: base[flag]
        for flags, set_keys in _KEYS_OF_DEPENDENT_FLAGS.items()
        if not keys.keys() & set_keys
        for flag in base.keys() & flags
    }
    return {key: value for key, value in base.items() if key not in moved}, moved | keys


def translate_flags(
    keys: dict[str, Any], base: Mapping[str, Any], count_ranks: Callable[..., int]
) -> dict[str, Any]:
    """`keys` in kilnlm's own names. `base` is what they are laid over, and `count_ranks` takes the keys of both."""
    flags = _Flags(keys, base)
    if str(keys.get("max_steps")) == "-1":  # as transformers leaves these unset
        del flags.keys["max_steps"]
    if str(keys.get("warmup_steps")) == "0" and "warmup_ratio" in keys:
        del flags.keys["warmup_steps"]
    for flag, key in RENAMED.items():
        if flag in flags.keys:
            value = flags.keys.pop(flag)
            flags.set(flag, key, _VALUES.get(flag, {}).get(value, value) if isinstance(value, str) else value)
    for flag, switch in _SWITCHES.items():
        if flag in keys and flags.take(flag, bool) and switch:
            flags.set(flag, *switch)
    if "config_name" in keys:
        flags.keys.setdefault("model.arch", "hf")
    _translate_model(flags)
    _translate_optimizer(flags, uses_adamw=any(flag in keys for flag in _ADAMW_FLAGS))
    _translate_batch(flags, count_ranks)
    for flag in flags.keys:
        if flag in ADVICE:
            raise UserError(f"Unknown key {flag}. {ADVICE[flag]}")
    return flags.keys


class _Flags:
    def __init__(self, keys: dict[str, Any], base: Mapping[str, Any]) -> None:
        self.keys = dict(keys)
        self._base = base
        self._set_by: dict[str, str] = {}

    @property
    def merged(self) -> dict[str, Any]:
        return {**self._base, **self.keys}

    def set(self, flag: str, key: str, value: Any) -> None:
        if key in self.keys:
            raise UserError(
                f"--{flag} and --{self._set_by.get(key, key)} both set {key}. Give only one of them."
            )
        self.keys[key], self._set_by[key] = value, flag

    def take(self, flag: str, kind: Any) -> Any:
        return _parse(flag, self.keys.pop(flag, None), kind)

    def read(self, key: str, kind: Any) -> Any:
        value = self.merged.get(key)
        return None if value == "auto" else _parse(key, value, kind)


def _parse(name: str, value: Any, kind: Any) -> Any:
    if value is True and kind is not bool:
        raise UserError(f"{name} needs a value.")
    try:
        return None if value is None else TypeAdapter(kind).validate_python(value)
    except ValidationError as error:
        problem = error.errors()[0]["msg"].removeprefix("Value error, ").removeprefix("Input ")
        raise UserError(f"{name} is {quoted(value)}, but {problem}.") from None


def _translate_model(flags: _Flags) -> None:
    name = flags.keys.get("model")
    if not isinstance(name, str) and not hasattr(name, "__fspath__"):
        return
    name = str(flags.keys.pop("model"))
    names_a_class = ":" in name[2:] and name.rpartition(":")[2].isidentifier()  # past a drive letter
    if name in (*SHAPES, "hf") or names_a_class:
        flags.set("model", "model.arch", name)
        return
    flags.set("model", "model.init_from", name)
    console.say(
        f"Starting from the weights of {name}. For its architecture alone, give --model.arch hf --model.config {name}."
    )


def _translate_optimizer(flags: _Flags, uses_adamw: bool) -> None:
    if isinstance(flags.keys.get("optim"), str):
        name = flags.keys.pop("optim")
        flags.set("optim", "optim.name", "adamw" if name in _ADAMW_NAMES else name)
    for names, defaults in _BETA_FLAGS.items():
        betas = [flags.take(name, Real) for name in names]
        if betas != [None, None]:
            pairs = zip(betas, defaults, strict=True)
            flags.set(names[0], "optim.betas", [default if beta is None else beta for beta, default in pairs])
    if "min_lr" in flags.keys and (lr := flags.read("optim.lr", Positive)):
        flags.set("min_lr", "optim.final_lr_fraction", (flags.take("min_lr", Real) or 0) / lr)
    if uses_adamw and flags.merged.get("branch_from") and not flags.merged.get("optim.name"):
        console.warn(
            "A branch keeps its origin's optimizer. If that is Muon, AdamW's usual rates are far too low for it."
        )
    # Under Muon, AdamW's usual rate would be some fifty times too low.
    if uses_adamw and not any(flags.merged.get(key) for key in ("optim.name", "branch_from")):
        flags.keys["optim.name"] = "adamw"
        console.say(
            "These flags are AdamW's, so it is used. Muon, the default, learns sooner; its rate is --optim.lr."
        )


def _translate_batch(flags: _Flags, count_ranks: Callable[..., int]) -> None:
    steps, per_device = flags.take(_ACCUMULATION, Count), flags.take(_PER_DEVICE, Count)
    if steps and not per_device and "batch_size" in flags.keys:  # nanoGPT's, whose steps count all ranks
        micro_batch_size = flags.take("batch_size", Count)
        flags.set("batch_size", "train.micro_batch_size", micro_batch_size)
        flags.set(_ACCUMULATION, "train.batch_size", micro_batch_size * steps)
        return
    if not (steps or per_device):
        return
    passes = (steps or 1) * count_ranks(flags.merged)
    if per_device:
        flags.set(_PER_DEVICE, "train.micro_batch_size", per_device)
    micro_batch_size, batch_size = (
        flags.read(f"train.{key}", Count) for key in ("micro_batch_size", "batch_size")
    )
    if "train.micro_batch_size" in flags.keys or (micro_batch_size and not batch_size):
        if steps or not batch_size:
            flags.set(_ACCUMULATION if steps else _PER_DEVICE, "train.batch_size", micro_batch_size * passes)
    elif batch_size and batch_size % passes == 0:
        flags.keys["train.micro_batch_size"] = batch_size // passes
    else:
        raise UserError(
            f"--{_ACCUMULATION} needs --{_PER_DEVICE}, or a train.batch_size that {passes} divides. Or leave it out: "
            "train.batch_size is the whole batch, and kilnlm accumulates as far as the memory needs."
        )
