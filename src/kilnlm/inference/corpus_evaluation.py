"""Scoring a saved model on the user's data, which is read as the model's training data was."""

from typing import Any

import torch

from kilnlm.config.data import DataConfig
from kilnlm.config.schema import Config
from kilnlm.data.corpus import open_corpus, survey
from kilnlm.data.readers.synthetic import is_copy_paste
from kilnlm.inference.evaluation import Score, combine_scores, score
from kilnlm.inference.inference_model import InferenceModel
from kilnlm.runs.saved_model import SavedModel
from kilnlm.runtime import console, devices
from kilnlm.runtime.distributed import World
from kilnlm.runtime.errors import UserError

_DEFAULT_MICRO_BATCH_TOKENS = 4096


def evaluate_corpus(loaded: InferenceModel, config: Config) -> dict[str, Any]:
    """The metrics over all sources of `config.data`, and under `sources` those of each."""
    sources = [*config.data.train, *config.data.val]
    data = _inherit_data_keys(config.data, loaded.saved)
    has_text = survey(data.model_copy(update={"train": sources, "val": []})).needs_tokenizer

    devices.configure_torch(loaded.device, torch.get_num_threads())
    model = loaded.model
    choose_tokenizer = loaded.require_tokenizer if has_text else loaded.find_tokenizer
    tokenizer = choose_tokenizer(config.tokenizer)
    seq_len = config.train.seq_len or loaded.saved.context_length
    if model.max_length and seq_len > model.max_length:
        raise UserError(
            f"--seq-len is {seq_len}, but the model takes at most {model.max_length} positions. Lower it."
        )
    micro_batch_size = config.train.micro_batch_size or max(1, _DEFAULT_MICRO_BATCH_TOKENS // seq_len)
    precision = "fp32" if config.train.precision == "auto" else config.train.precision
    by_distance = config.eval.by_distance
    if by_distance is None:
        is_recall_task = all(is_copy_paste(source.path) for source in sources)
        by_distance = is_recall_task or bool(loaded.saved.training.get("by_distance"))

    # Every source is opened as validation data, so that none of it is split off.
    validation = data.model_copy(update={"train": [], "val": sources, "weights": None, "stream": False})
    world = World(loaded.device)
    scores = {}
    with open_corpus(validation, tokenizer, vocab_size=model.vocab_size) as corpus:
        for name, validation_set in corpus.validation_sets(seq_len, config.eval.max_tokens).items():
            with console.progress(f"Scoring {name}") as progress, devices.autocast(world.device, precision):
                scores[name] = score(
                    model, validation_set, world, micro_batch_size, progress, by_distance=by_distance
                )
    total = combine_scores(scores)
    if not total.tokens:
        raise UserError("The data holds no token to predict. Give more text.")
    by_source = {name: _as_metrics(source_score) for name, source_score in scores.items()}
    return _as_metrics(total) | {"seq_len": seq_len, "sources": by_source}


def _inherit_data_keys(data: DataConfig, saved: SavedModel) -> DataConfig:
    """The BOS/EOS convention, the masking and the layout of training, where the user has not set them."""
    inherited: dict[str, Any] = {
        key: saved.training[key]
        for key in ("marks", "mask_documents", "parse_special_tokens")
        if key in saved.training
    }
    if saved.training.get("layout") == "rows":  # a packed model leaves the layout to the data
        inherited["layout"] = "rows"
    return data.model_copy(
        update={key: value for key, value in inherited.items() if key not in data.model_fields_set}
    )


def _as_metrics(result: Score) -> dict[str, Any]:
    return {
        "loss": result.loss,
        "perplexity": result.perplexity,
        "bits_per_byte": result.bits_per_byte,
        "tokens": result.tokens,
        **result.details,
    }
