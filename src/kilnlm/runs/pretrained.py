"""The initial weights of a run that continues from a pretrained model (`model.init_from`)."""

from torch import Tensor

from kilnlm.config.model import ModelConfig
from kilnlm.models.build import stored_tensors
from kilnlm.models.protocol import LanguageModel
from kilnlm.runs.saved_model import LocalShard, copy_tensors, find_model


def load_pretrained(model: LanguageModel, config: ModelConfig, local_shard: LocalShard) -> None:
    """Write the weights of `config.init_from` over a freshly initialised model, which may be sharded."""
    assert config.init_from is not None
    saved = find_model(config.init_from, trusted=config.trust_remote_code)
    targets = stored_tensors(model)
    source = saved.tensors_for(config, targets)
    same_size = {}
    for name, target in targets.items():
        if name in source.specs and _has_new_tokens(source.specs[name].shape, target, model.vocab_size):
            _resize_embedding(source.read(name).float(), target, local_shard)
        else:
            same_size[name] = target
    copy_tensors(source, same_size, saved.folder, local_shard)


def _has_new_tokens(saved_shape: tuple[int, ...], target: Tensor, vocab_size: int) -> bool:
    """Whether `target` has a row for each token, and the saved tensor differs only in having fewer rows."""
    if not saved_shape or target.shape != (vocab_size, *saved_shape[1:]):
        return False
    return saved_shape[0] < vocab_size


def _resize_embedding(pretrained: Tensor, target: Tensor, local_shard: LocalShard) -> None:
    """A new token's row starts as the mean of the old rows, which leaves the old predictions almost unchanged.

    See Hewitt, "Initializing New Word Embeddings for Pretrained Language Models" (2021).
    """
    rows, storage = local_shard(target)
    old_rows = pretrained if rows is None else pretrained[rows.start : rows.stop]
    storage[: len(old_rows)] = old_rows
    storage[len(old_rows) :] = pretrained.mean(0)
