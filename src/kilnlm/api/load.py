"""`load`: a trained model as a plain PyTorch module."""

from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch

from kilnlm.inference.argument_types import PATH, check_types
from kilnlm.inference.loaded_module import load_with_origin
from kilnlm.models.external.given_model import using_model
from kilnlm.models.protocol import LanguageModel
from kilnlm.runs.saved_model import find_model
from kilnlm.runtime import notices
from kilnlm.runtime.errors import UserError, first_line


def load(
    model: str | Path, /, *, device: str = "cpu", trust_remote_code: bool = False, architecture: Any = None
) -> LanguageModel:
    """A run, a checkpoint, a model folder or a Hub model, as a module whose call on ids gives `.logits`.

    No kernels are applied, so forward hooks and adapters such as LoRA see every layer. `generate` and
    `evaluate` take the module in place of a path. `architecture` is what `train` was given as its `model`.
    """
    notices.start()
    check_types(PATH, model=model)
    try:
        torch.empty(0, device=device)
    except (
        RuntimeError,
        AssertionError,
        TypeError,
        ImportError,
    ) as error:  # each backend fails in its own way
        raise UserError(f"The device {device!r} cannot be used: {first_line(error)}. Give another.") from None
    with nullcontext() if architecture is None else using_model(architecture):
        return load_with_origin(find_model(model, trusted=trust_remote_code)).to(device)
