"""A user's own model, named as `package.module:Class` or `file.py:Class`."""

import importlib
import importlib.util
import inspect
import sys
import zlib
from pathlib import Path
from types import ModuleType
from typing import Any

from kilnlm.config.keys import unknown_key_message
from kilnlm.config.model import ModelConfig
from kilnlm.models.protocol import LanguageModel
from kilnlm.runtime.errors import UserError, did_you_mean, first_line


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


def _find_class(where: str, name: str) -> type[LanguageModel]:
    try:
        module = _import_file(where) if where.endswith(".py") else _import_module(where)
    except (ImportError, OSError, SyntaxError, TypeError, ValueError) as error:
        raise UserError(
            f"Cannot import {where} for model.arch: {first_line(error)}. Check the path."
        ) from None
    cls = getattr(module, name, None)
    if not (isinstance(cls, type) and issubclass(cls, LanguageModel)):
        hint = "" if cls else did_you_mean(name, vars(module))
        raise UserError(
            f"{where} has no subclass of kilnlm.LanguageModel named {name}.{hint} Check model.arch."
        )
    return cls


def _check_arguments(cls: type[LanguageModel], name: str, arguments: dict[str, Any]) -> None:
    signature = inspect.signature(cls)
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


def build(config: ModelConfig) -> LanguageModel:
    where, _, name = config.arch.rpartition(":")
    cls = _find_class(where, name)
    _check_arguments(cls, name, config.own)
    model = cls(**config.own)
    model.vocab_size = config.own["vocab_size"]
    model._code_files = [Path(where)] if where.endswith(".py") else []
    model._built_from = {
        "model_type": "kilnlm_own",
        "class": f"{Path(where).name}:{name}",
        "arguments": config.own,
    }
    return model


def from_saved(saved: dict[str, Any], folder: Path, trusted: bool) -> ModelConfig:
    where, _, name = str(saved.get("class")).rpartition(":")
    if not trusted:
        raise UserError(
            f"{folder} is built by the Python code in {where}. If you trust that code, add --trust-remote-code."
        )
    if where.endswith(".py"):
        where = str(folder.absolute() / Path(where).name)
    return ModelConfig(arch=f"{where}:{name}", **saved.get("arguments", {}))
