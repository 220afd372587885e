"""The first weights of a run that goes on from a pretrained model."""

from collections.abc import Callable

from torch import Tensor

from kilnlm.config.model import ModelConfig
from kilnlm.models.build import stored_tensors
from kilnlm.models.protocol import LanguageModel
from kilnlm.runs.loading import copy_tensors, find_model


def load_pretrained(
    model: LanguageModel, config: ModelConfig, share: Callable[[Tensor], tuple[range | None, Tensor]]
) -> None:
    """Write the weights of `config.init_from` over a freshly initialised model, which may be sharded."""
    saved = find_model(config.init_from or "", trusted=config.trust_remote_code)
    targets = stored_tensors(model)
    source = saved.tensors_for(config, targets)
    for name, target in list(targets.items()):
        shape = source.specs[name].shape if name in source.specs else ()
        if shape and shape[0] < len(target) == model.vocab_size and shape[1:] == target.shape[1:]:
            # A new id starts as the mean of the old ones, which leaves the old predictions almost as they were.
            old = source.read(name).float()
            rows, storage = share(targets.pop(name))
            rows = range(len(target)) if rows is None else rows
            kept = old[rows.start : rows.stop]
            storage[: len(kept)], storage[len(kept) :] = kept, old.mean(0)
    copy_tensors(source, targets, saved.folder, share)
