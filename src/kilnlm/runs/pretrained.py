"""The first weights of a run that goes on from a pretrained model."""

from collections.abc import Callable

from torch import Tensor

from kilnlm.config.model import ModelConfig
from kilnlm.models.protocol import LanguageModel


def load_pretrained(
    model: LanguageModel, config: ModelConfig, share: Callable[[Tensor], tuple[range | None, Tensor]]
) -> None:
    """Write the weights of `config.init_from` over a freshly initialised model, which may be sharded."""
