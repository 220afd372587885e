"""A user's own model: named as `package.module:Class` or `file.py:Class`, or given as a Python object."""

import importlib
import importlib.util
import inspect
import sys
import zlib
from pathlib import Path
from types import ModuleType
from typing import Any
from weakref import WeakSet

import torch
from torch import nn

from kilnlm.config.keys import unknown_key_message
from kilnlm.config.model import IN_PROCESS, ModelConfig
from kilnlm.models.build import build_on_meta, config_from_saved, stored_tensors
from kilnlm.models.built_in import BuiltInModel
from kilnlm.models.external.given_model import arch_of, float32_copy, given_model, takes_vocab_size
from kilnlm.models.external.hf import TransformersModel
from kilnlm.models.external.logits_model import LogitsModel, logits_of
from kilnlm.models.protocol import LanguageModel
from kilnlm.runtime import notices
from kilnlm.runtime.errors import UserError, did_you_mean, first_line

_built: WeakSet[nn.Module] = WeakSet()


def _import_module(name: str) -> ModuleType:
    working_directory = str(Path.cwd())
    if working_directory not in sys.path:  # as `python -m` would
        sys.path.append(working_directory)
    return importlib.import_module(name)


def _import_file(path: str) -> ModuleType:
    """The module is named after its content, so a file that has changed is imported afresh."""
    source = Path(path).read_bytes()
    name = f"kilnlm_own_{zlib.crc32(source):08x}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        try:  # not through the loader, which would leave a __pycache__ inside checkpoints
            exec(compile(source, path, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _find_factory(where: str, name: str) -> Any:
    if where == IN_PROCESS:
        raise UserError(
            f"The model {name} was given as a Python object, which no file holds. Give it again: as model=... to "
            "kilnlm.train or kilnlm.resume, or as architecture=... to kilnlm.load."
        )
    try:
        module = _import_file(where) if where.endswith(".py") else _import_module(where)
    except (ImportError, OSError, SyntaxError, TypeError, ValueError) as error:
        raise UserError(
            f"Cannot import {where} for model.arch: {first_line(error)}. Check the path."
        ) from None
    factory = getattr(module, name, None)
    is_other_class = isinstance(factory, type) and not issubclass(factory, nn.Module)
    if not callable(factory) or is_other_class:
        hint = "" if factory else did_you_mean(name, vars(module))
        raise UserError(
            f"{where} has no subclass of kilnlm.LanguageModel named {name}, nor a torch module or a function that "
            f"builds one.{hint} Check model.arch."
        )
    return factory


def _check_arguments(factory: Any, name: str, arguments: dict[str, Any]) -> None:
    signature = inspect.signature(factory)
    try:
        signature.bind(**arguments)
    except TypeError as error:
        advice = "Add it."
        unknown = [key for key in arguments if key not in signature.parameters]
        if unknown:
            advice = unknown_key_message(
                f"model.{unknown[0]}", [f"model.{key}" for key in signature.parameters]
            )
        raise UserError(f"{name} takes the keys under model as its arguments: {error}. {advice}") from None


def _new_module(factory: Any, name: str, keys: dict[str, Any]) -> nn.Module:
    arguments = {key: value for key, value in keys.items() if key != "vocab_size"}
    if isinstance(factory, nn.Module):
        if arguments:
            raise UserError(
                f"The model is built already, so model.{min(arguments)} cannot change it. Leave it out."
            )
        return float32_copy(factory)
    if takes_vocab_size(factory):
        arguments["vocab_size"] = keys["vocab_size"]
    _check_arguments(factory, name, arguments)
    module = factory(**arguments)
    if not isinstance(module, nn.Module):
        raise UserError(f"{name} returned {module!r:.80}. It should return a torch module.")
    if module in _built:
        raise UserError(
            f"{name} returns the same model each time. Build a new one in it, or give the model itself."
        )
    _built.add(module)
    return module.float()


def fixed_vocab_size(factory: Any, keys: dict[str, Any]) -> int | None:
    """Of a model that is not told its vocabulary size: what its logits have."""
    if not isinstance(factory, nn.Module) and takes_vocab_size(factory):
        return None
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        module = _new_module(factory, arch_of(factory).rpartition(":")[2], keys).eval()
        ids = torch.zeros(1, 2, dtype=torch.long, device=next(module.parameters()).device)
        return logits_of(module, ids).shape[-1]


def _as_language_model(module: nn.Module) -> LanguageModel:
    if isinstance(module, LanguageModel):
        return module
    if any(cls.__name__ == "PreTrainedModel" for cls in type(module).__mro__):
        return TransformersModel(module)
    return LogitsModel(module)


def _is_what_its_config_builds(model: LanguageModel) -> bool:
    """Whether it is a built-in or a transformers model with nothing replaced, which then needs no code to load."""
    if isinstance(model, TransformersModel) and type(model.inner).__module__.startswith("transformers."):
        original = model.inner
        with torch.device("meta"):
            rebuilt = type(original)._from_config(original.config)
    elif isinstance(model, BuiltInModel):
        original, rebuilt = (
            model,
            build_on_meta(config_from_saved(model.saved_config(), Path(), trusted=False)),
        )
    else:
        return False
    shapes = [
        {name: one.shape for name, one in stored_tensors(module).items()} for module in (original, rebuilt)
    ]
    is_stock = repr(original) == repr(rebuilt) and shapes[0] == shapes[1]
    if is_stock and not any(map(_is_patched, original.modules())):
        return True
    notices.note(
        f"The {type(original).__name__} has a hook or a replaced part, so the export needs its Python code to load."
    )
    return False


def _is_patched(module: nn.Module) -> bool:
    """By a hook or a `forward` of the user's. Libraries add theirs to watch a model, or to move it."""
    functions = [
        *module._forward_hooks.values(),
        *module._forward_pre_hooks.values(),
        vars(module).get("forward"),
    ]
    packages = {
        str(getattr(function, "__module__", "")).partition(".")[0] for function in functions if function
    }
    return not packages <= {"kilnlm", "transformers", "accelerate"}


def build(config: ModelConfig) -> LanguageModel:
    where, _, name = config.arch.rpartition(":")
    factory = _find_factory(where, name) if given_model() is None else given_model()
    model = _as_language_model(_new_module(factory, name, config.own))
    model.vocab_size = config.own["vocab_size"]
    model._code_files = [Path(where)] if where.endswith(".py") else []
    model._built_from = {
        "model_type": "kilnlm_own",
        "class": f"{Path(where).name}:{name}",
        "arguments": config.own,
    }
    if isinstance(factory, type) and issubclass(factory, LanguageModel):
        return model
    model.given_as = "instance" if isinstance(factory, nn.Module) else "factory"
    if not _is_what_its_config_builds(model):
        vars(model)["saved_config"] = model._built_from.copy
    return model


def from_saved(saved: dict[str, Any], folder: Path, trusted: bool) -> ModelConfig:
    where, _, name = str(saved.get("class")).rpartition(":")
    if given_model() is None and where == IN_PROCESS:
        _find_factory(where, name)
    if given_model() is None and not trusted:
        raise UserError(
            f"{folder} is built by the Python code in {where}. If you trust that code, add --trust-remote-code."
        )
    if where.endswith(".py"):
        where = str(folder.absolute() / Path(where).name)
    return ModelConfig(arch=f"{where}:{name}", **saved.get("arguments", {}))
