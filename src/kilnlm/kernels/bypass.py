"""When a fused kernel may take the place of a module's own code."""

import torch
from torch import nn
from torch.nn.modules import module as torch_module


def is_traced() -> bool:
    """Under the compiler, which fuses the plain code itself, or a transform that the kernels have no rules for."""
    return (
        torch.compiler.is_compiling()
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
    )


def can_bypass(module: nn.Module | None, expected_class: type[nn.Module] | None) -> bool:
    """Whether calling `module` would run `expected_class.forward`, without a bias, and nothing else.

    It would not if the module was replaced (by a LoRA layer, say), if its `forward` was wrapped, or if it has a
    hook.
    """
    if module is None or type(module) is not expected_class:
        return False
    return not (
        "forward" in module.__dict__ or module._parameters.get("bias") is not None or has_hook(module)
    )


def has_hook(module: nn.Module) -> bool:
    """Among those that `nn.Module.__call__` looks at; torch has no public way to ask."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    )
