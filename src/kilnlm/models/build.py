"""From a `config.json` to a model with weights."""

import importlib
import zlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from kilnlm.config.model import ModelConfig
from kilnlm.models.protocol import LanguageModel
from kilnlm.runtime.errors import UserError

# Each of these modules has `build(config)` and `from_saved(config_json)`, and is imported only when it is used.
_MODULES = {"llama": "llama", "qwen3": "llama", "pmnet": "pmnet", "bit": "bit"}


def build_model(config: ModelConfig) -> LanguageModel:
    """The model of a resolved config, with no storage yet."""
    module = importlib.import_module(f"kilnlm.models.{_MODULES[config.arch]}")
    with torch.device("meta"):
        return module.build(config)


def config_from_saved(saved: dict[str, Any]) -> ModelConfig:
    name = _MODULES.get(str(saved.get("model_type")).lower().removeprefix("kilnlm_"))
    if name and (config := importlib.import_module(f"kilnlm.models.{name}").from_saved(saved)):
        return config
    raise UserError(f"kilnlm cannot build a model of type {saved.get('model_type')} with this config.json.")


def stored_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Parameters and persistent buffers by name. A tied weight appears once, under its first name."""
    unique: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        unique.setdefault(id(tensor), (name, tensor))
    return dict(unique.values())


def materialise(
    model: LanguageModel, seed: int | None, place: Callable[[nn.Module], object] = lambda unit: None
) -> None:
    """Give the parameters storage, a block at a time, handing each to `place` before the next is made.

    A sharded model is thus never whole on one rank. Each module's values depend on `seed` and its name alone,
    so they are the same on any number of ranks. With no seed they are left for a load to fill.
    """
    names = {module: name for name, module in model.named_modules()}
    for unit in (*model.blocks(), model):
        for module in unit.modules():
            empty = [parameter for parameter in module.parameters(recurse=False) if parameter.is_meta]
            for parameter in empty:
                stored = nn.Parameter(torch.empty(parameter.shape), parameter.requires_grad)
                torch.utils.swap_tensors(parameter, stored)  # in place, so that tied weights stay tied
            if empty and seed is not None:
                torch.default_generator.manual_seed(zlib.crc32(f"{seed} {names[module]}".encode()))
                with torch.no_grad():
                    model.initialise(names[module], module)
        place(unit)
