"""When a fused kernel may read a module's weights in place of calling it."""

from torch import nn
from torch.nn.modules import module as torch_module


def can_bypass(module: nn.Module | None, expected_class: type[nn.Module] | None) -> bool:
    """Whether calling `module` would run `expected_class.forward`, without a bias, and nothing else.

    It would not if the module was replaced (by a LoRA layer, say), if its `forward` was wrapped, or if it has a
    hook. The hooks are those that `nn.Module.__call__` looks at; torch has no public way to ask.
    """
    if module is None or type(module) is not expected_class:
        return False
    return not (
        "forward" in module.__dict__
        or module._parameters.get("bias") is not None
        or module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    )
