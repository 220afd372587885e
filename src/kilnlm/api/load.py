"""`load`: a trained model as a plain PyTorch module."""

from pathlib import Path

from kilnlm.models.protocol import LanguageModel
from kilnlm.runs.saved_model import find_model


def load(model: str | Path, /, *, device: str = "cpu", trust_remote_code: bool = False) -> LanguageModel:
    """A run, a checkpoint, a model folder or a Hub model, as a module whose call on ids gives `.logits`.

    No kernels are applied, so forward hooks and adapters such as LoRA see every layer.
    """
    return find_model(model, trusted=trust_remote_code).load().to(device)
