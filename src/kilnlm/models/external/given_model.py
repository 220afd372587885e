"""A model that a Python program gives as an object: a class, a factory or an instance."""

import copy
import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
from torch import nn

from kilnlm.config.model import IN_PROCESS
from kilnlm.runtime.errors import UserError, first_line

M = TypeVar("M", bound=nn.Module)

_given: ContextVar[Any] = ContextVar("model", default=None)


@contextmanager
def using_model(model: Any) -> Iterator[None]:
    """Within this, `model` builds every model of a user's own."""
    if isinstance(model, str) or not callable(model):
        raise UserError(
            f"The model is {model!r:.80}. Give a torch module, its class, or a function that builds it."
        )
    token = _given.set(model)
    try:
        yield
    finally:
        _given.reset(token)


def given_model() -> Any:
    return _given.get()


def arch_of(model: Any) -> str:
    """The value of `model.arch`. What a module defines can be imported again, by other ranks and by commands."""
    name = getattr(model, "__name__", type(model).__name__)
    module = getattr(model, "__module__", None) or "__main__"
    is_importable = module != "__main__" and getattr(sys.modules.get(module), name, None) is model
    return f"{module if is_importable else IN_PROCESS}:{name}"


def takes_vocab_size(factory: Any) -> bool:
    parameters = inspect.signature(factory).parameters
    return "vocab_size" in parameters or any(one.kind == one.VAR_KEYWORD for one in parameters.values())


def float32_copy(module: M) -> M:
    """On the default device, which for a plan is `meta`. A rollback to step 0 needs the original as it was."""
    device = torch.get_default_device()
    copies: dict[int, Any] = {}
    for tensor in (*module.parameters(), *module.buffers()):
        dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
        values = tensor.detach().to(device, dtype, copy=True)
        is_parameter = isinstance(tensor, nn.Parameter)
        copies[id(tensor)] = nn.Parameter(values, tensor.requires_grad) if is_parameter else values
    try:
        return copy.deepcopy(module, copies)
    except (RuntimeError, TypeError) as error:
        raise UserError(
            f"The model cannot be copied: {first_line(error)}. Give a function that builds it instead."
        ) from None
