"""From a `config.json` to a model with weights."""

import importlib
import zlib
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from kilnlm.config.model import ModelConfig
from kilnlm.models.protocol import LanguageModel

Placer = Callable[[nn.Module], object]

# Each of these modules has `build(config)` and `from_saved(...)`, and is imported only when it is used.
_MODULES = {"llama": "llama", "qwen3": "llama", "pmnet": "pmnet", "bit": "bit", "hf": "hf", "own": "custom"}


def _module(arch: str) -> ModuleType:
    return importlib.import_module(f"kilnlm.models.{_MODULES.get(arch, 'custom')}")


def build_on_meta(config: ModelConfig) -> LanguageModel:
    """The model of a resolved config, with no storage."""
    module = _module(config.arch)
    try:
        with torch.device("meta"):
            return module.build(config)
    except (NotImplementedError, RuntimeError):  # another's constructor may compute with its tensors
        return module.build(config)


def build_model(config: ModelConfig, seed: int | None, place: Placer = lambda unit: None) -> LanguageModel:
    """With storage. With no seed, the values are left for a load to fill."""
    model = build_on_meta(config)
    with torch.random.fork_rng(devices=[]):
        if type(model).initialise is LanguageModel.initialise or next(model.buffers(), None) is not None:
            torch.default_generator.manual_seed(seed or 0)
            model = _module(config.arch).build(config)
        _materialise(model, seed, place)
    return model.train()


def config_from_saved(saved: dict[str, Any], folder: Path, trusted: bool) -> ModelConfig:
    """Our own model where it computes just what `saved` describes, and transformers' where it does not."""
    kind = str(saved.get("model_type")).lower().removeprefix("kilnlm_")
    if kind == "own":
        return _module(kind).from_saved(saved, folder, trusted)
    if kind in _MODULES and kind != "hf" and (config := _module(kind).from_saved(saved)):
        return config
    return _module("hf").from_saved(saved, folder, trusted)


def stored_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Parameters and persistent buffers by name. A tied weight appears once, under its first name."""
    unique: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        unique.setdefault(id(tensor), (name, tensor))
    return dict(unique.values())


def count_parameters(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def _materialise(model: LanguageModel, seed: int | None, place: Placer) -> None:
    """Give the parameters storage, a block at a time, handing each to `place` before the next is made.

    A sharded model is thus never whole on one rank. Each module's values depend on `seed` and its name alone,
    so they are the same on any number of ranks.
    """
    names = {module: name for name, module in model.named_modules()}
    for unit in (*model.blocks(), model):
        filling = []
        for module in unit.modules():
            empty = [parameter for parameter in module.parameters(recurse=False) if parameter.is_meta]
            for parameter in empty:
                stored = nn.Parameter(torch.empty(parameter.shape), parameter.requires_grad)
                torch.utils.swap_tensors(parameter, stored)  # in place, so that tied weights stay tied
            filling += [module] if empty and seed is not None else []
        for module in filling:
            torch.default_generator.manual_seed(zlib.crc32(f"{seed} {names[module]}".encode()))
            with torch.no_grad():
                model.initialise(names[module], module)
        place(unit)
