"""`eval`: loss, perplexity and bits per byte."""

from pathlib import Path
from typing import Any

import torch

from kilnlm.api.generate import context_of, tokenizer_for
from kilnlm.config.keys import flatten
from kilnlm.config.schema import Config
from kilnlm.data.corpus import open_corpus, survey
from kilnlm.data.in_memory import with_data_stored
from kilnlm.data.readers import is_copy_paste
from kilnlm.inference.evaluation import Score, overall, score
from kilnlm.runs.loading import find_model
from kilnlm.runtime import console, devices
from kilnlm.runtime.distributed import World
from kilnlm.runtime.errors import UserError

_EVAL_KEYS = (
    "data.",
    "tokenizer",
    "eval.max_tokens",
    "eval.by_distance",
    "train.seq_len",
    "train.micro_batch_size",
    "train.device",
    "train.precision",
)


def _figures(result: Score) -> dict[str, Any]:
    return {key: getattr(result, key) for key in ("loss", "perplexity", "bits_per_byte", "tokens")} | dict(
        result.details
    )


def evaluate(
    model: str | Path,
    /,
    data: Any = None,
    *,
    trust_remote_code: bool = False,
    **keys: Any,
) -> dict[str, Any]:
    """Score all of `data`, in windows of the trained length. Returns what `kilnlm eval --json` prints."""
    keys = with_data_stored(flatten(keys if data is None else keys | {"data": data}))
    config = Config(**keys)
    if unused := [key for key in keys if not key.startswith(_EVAL_KEYS)]:
        raise UserError(
            f"eval has no use for {unused[0]}. It takes the data keys, and {', '.join(_EVAL_KEYS[1:])}."
        )
    if not (sources := [*config.data.train, *config.data.val]):
        raise UserError(
            "There is no data to score. Give --data and a file, a folder, a glob or a Hub data set."
        )
    saved = find_model(model, trusted=trust_remote_code)
    as_trained = {
        key: value
        for key, value in saved.training.items()
        if key in ("marks", "mask_documents", "parse_special_tokens")
    }
    if saved.training.get("layout") == "rows":
        as_trained["layout"] = "rows"
    reading = config.data.model_copy(
        update={k: v for k, v in as_trained.items() if k not in config.data.model_fields_set}
    )
    needs_tokenizer = survey(reading.model_copy(update={"train": sources, "val": []})).needs_tokenizer
    world = World(torch.device(devices.device_type(config.train.device)))
    devices.tune(world.device, torch.get_num_threads())
    network = saved.load().to(world.device)
    tokenizer = tokenizer_for(saved, config.tokenizer, network.vocab_size)
    if tokenizer is None and needs_tokenizer:
        raise UserError(f"{model} was trained on token ids and has no tokenizer. Give --tokenizer.")
    length = config.train.seq_len or context_of(saved)
    if length > (network.max_length or length):
        raise UserError(
            f"--seq-len is {length}, but the model takes at most {network.max_length} positions. Lower it."
        )
    rows = config.train.micro_batch_size or max(1, 4096 // length)
    precision = "fp32" if config.train.precision == "auto" else config.train.precision
    by_distance = config.eval.by_distance
    if by_distance is None:
        by_distance = saved.training.get("by_distance") or all(is_copy_paste(one.path) for one in sources)
    scores = {}
    only_held_out = reading.model_copy(update={"train": [], "val": sources, "weights": None, "stream": False})
    with open_corpus(only_held_out, tokenizer, vocab_size=network.vocab_size) as corpus:
        for name, held_out in corpus.validation_sets(length, config.eval.max_tokens).items():
            with console.progress(f"Scoring {name}") as show, devices.autocast(world.device, precision):
                scores[name] = score(
                    network, held_out, world, rows, lambda done: show(done, ""), by_distance=by_distance
                )
    if not overall(scores).tokens:
        raise UserError("The data holds no token to predict. Give more text.")
    return _figures(overall(scores)) | {
        "seq_len": length,
        "sources": {name: _figures(one) for name, one in scores.items()},
    }
