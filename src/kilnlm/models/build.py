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
from kilnlm.models.registry import architecture

ShardOrMove = Callable[[nn.Module], object]
"""Moves a block, or at last the whole model, to its device, and may shard it."""


def _import_architecture(arch: str) -> ModuleType:
    return importlib.import_module(f"kilnlm.models.{architecture(arch).module}")


def build_on_meta(config: ModelConfig) -> LanguageModel:
    """The model of a resolved config, on the meta device: shapes with no storage."""
    module = _import_architecture(config.arch)
    try:
        with torch.device("meta"):
            return module.build(config)
    except (NotImplementedError, RuntimeError):  # a third party's constructor may compute with its tensors
        return module.build(config)


def build_model(
    config: ModelConfig, seed: int | None, shard_or_move: ShardOrMove = lambda unit: None
) -> LanguageModel:
    """The model with storage. With no seed, the weights are left for a load to fill."""
    model = build_on_meta(config)
    has_initialise = type(model).initialise is not LanguageModel.initialise and model.given_as == "class"
    has_buffers = next(model.buffers(), None) is not None
    with torch.random.fork_rng(devices=[]):
        if has_buffers or not has_initialise:  # only its constructor knows those values
            torch.default_generator.manual_seed(0 if seed is None else seed)
            model = _import_architecture(config.arch).build(config)
        _materialize(model, seed, shard_or_move)
    return model.train()


def config_from_saved(saved: dict[str, Any], folder: Path, trusted: bool) -> ModelConfig:
    """A built-in model where it computes exactly what `saved` describes, and transformers' where it does not."""
    arch = str(saved.get("model_type")).lower().removeprefix("kilnlm_")
    if arch == "own":
        return _import_architecture(arch).from_saved(saved, folder, trusted)
    if architecture(arch).built_in:
        config = _import_architecture(arch).from_saved(saved)
        if config is not None:
            return config
    return _import_architecture("hf").from_saved(saved, folder, trusted)


def stored_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Parameters and persistent buffers by name. A tied weight appears once, under its first name."""
    unique: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        unique.setdefault(id(tensor), (name, tensor))
    return dict(unique.values())


def _materialize(model: LanguageModel, seed: int | None, shard_or_move: ShardOrMove) -> None:
    """Give the parameters storage, a block at a time, handing each to `shard_or_move` before the next is made.

    A sharded model is thus never whole on one rank. Each module's values depend on `seed` and its name alone,
    so they are the same on any number of ranks.
    """
    names = {module: name for name, module in model.named_modules()}
    for unit in (*model.blocks(), model):
        allocated = _allocate_parameters(unit)
        if seed is not None:
            for module in allocated:
                torch.default_generator.manual_seed(zlib.crc32(f"{seed} {names[module]}".encode()))
                with torch.no_grad():
                    model.initialise(names[module], module)
        shard_or_move(unit)


def _allocate_parameters(unit: nn.Module) -> list[nn.Module]:
    """Give storage to the parameters on the meta device, and return the modules that hold them."""
    allocated = []
    for module in unit.modules():
        on_meta = [parameter for parameter in module.parameters(recurse=False) if parameter.is_meta]
        for parameter in on_meta:
            # Swapped in place, so that tied weights stay tied. `to_empty` would untie them.
            stored = nn.Parameter(torch.empty(parameter.shape), parameter.requires_grad)
            torch.utils.swap_tensors(parameter, stored)
        if on_meta:
            allocated.append(module)
    return allocated
