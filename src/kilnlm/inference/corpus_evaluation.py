"""Scoring a saved model on the user's data, which is read as the model's training data was."""

from typing import Any

from kilnlm.config.data import DataConfig
from kilnlm.config.schema import Config
from kilnlm.data.corpus import Corpus, open_corpus, survey
from kilnlm.data.readers.synthetic import is_copy_paste
from kilnlm.inference.evaluation import Score, combine_scores, score
from kilnlm.inference.inference_model import InferenceModel
from kilnlm.runs.saved_model import SavedModel
from kilnlm.runtime import console, devices, notices
from kilnlm.runtime.accelerators.tf32 import without_tf32
from kilnlm.runtime.distributed import World
from kilnlm.runtime.errors import UserError
from kilnlm.runtime.system import host

_DEFAULT_MICRO_BATCH_TOKENS = 4096
_TRAINING_KEYS = ("weights", "val_fraction")  # of `data`; they choose among the tokens


def evaluate_corpus(loaded: InferenceModel, config: Config, stride: int | None = None) -> dict[str, Any]:
    """The metrics over all sources of `config.data`, and under `sources` those of each."""
    sources = [*config.data.train, *config.data.val]
    has_text = survey(config.data.model_copy(update={"train": sources, "val": []})).needs_tokenizer

    if loaded.device.type != "cuda":
        host.keep_freed_buffers()
    model = loaded.model
    choose_tokenizer = loaded.require_tokenizer if has_text else loaded.find_tokenizer
    tokenizer = choose_tokenizer(config.tokenizer)
    data = _inherit_data_keys(config.data, loaded.saved, loaded.saved.marks)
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
    if by_distance and stride:
        raise UserError(
            "The loss by distance needs windows that do not overlap. Leave --stride out, "
            "or give --eval.by_distance false."
        )

    # Every source is opened as validation data, so that none of it is split off.
    validation = data.model_copy(update={"train": [], "val": sources, "weights": None, "stream": False})
    world = World(loaded.device)
    scores = {}
    with open_corpus(validation, tokenizer, vocab_size=model.vocab_size) as corpus, without_tf32():
        _tell_what_is_scored(config, data, corpus, seq_len, has_text)
        for name, validation_set in corpus.validation_sets(seq_len, config.eval.max_tokens, stride).items():
            with console.progress(f"Scoring {name}") as progress, devices.autocast(world.device, precision):
                scores[name] = score(
                    model, validation_set, world, micro_batch_size, progress, by_distance=by_distance
                )
    total = combine_scores(scores)
    if not total.tokens:
        raise UserError("The data holds no token to predict. Give more text.")
    by_source = {name: _as_metrics(source_score) for name, source_score in scores.items()}
    window = {"seq_len": seq_len, "stride": stride} if stride else {"seq_len": seq_len}
    return _as_metrics(total) | window | {"sources": by_source}


def _inherit_data_keys(data: DataConfig, saved: SavedModel, marks: str) -> DataConfig:
    """The BOS/EOS convention, the masking and the layout of training, where the user has not set them."""
    inherited: dict[str, Any] = {
        key: saved.training[key]
        for key in ("mask_documents", "parse_special_tokens", "chat_loss")
        if key in saved.training
    }
    inherited["marks"] = marks
    if saved.training.get("layout") == "rows":  # a packed model leaves the layout to the data
        inherited["layout"] = "rows"
    return data.model_copy(
        update={key: value for key, value in inherited.items() if key not in data.model_fields_set}
    )


def _tell_what_is_scored(
    config: Config, data: DataConfig, corpus: Corpus, seq_len: int, has_text: bool
) -> None:
    """Each of these follows from the model or the data unless it is given, and each changes the score."""
    choices = [f"--seq-len {seq_len}", f"--data.layout {corpus.layout}"]
    if has_text:
        choices.append(f"--data.marks {data.marks}")
    choices += [f"--data.{key}" for key in ("mask_documents", "parse_special_tokens") if getattr(data, key)]
    notices.note(f"Scoring with {' '.join(choices)}.")

    longest = corpus.longest_sequence
    if longest and longest > seq_len + 1 and config.data.layout is None:
        notices.warn(
            f"Each document gets one sequence, so its tokens after the first {seq_len + 1:,} are not scored (the "
            f"longest has {longest:,}). To score them all, give --data.layout packed or a larger --seq-len."
        )
    ignored = [
        f"data.{key}" for key in _TRAINING_KEYS if key in config.data.model_fields_set and getattr(data, key)
    ]
    if any(source.weight is not None for source in (*data.train, *data.val)):
        ignored.append("a source's weight")
    if ignored:
        notices.warn(
            f"eval ignores {' and '.join(ignored)}: it scores the whole of each source, and every token counts alike."
        )


def _as_metrics(result: Score) -> dict[str, Any]:
    return {
        "loss": result.loss,
        "perplexity": result.perplexity,
        "bits_per_byte": result.bits_per_byte,
        "tokens": result.tokens,
        **result.details,
    }
