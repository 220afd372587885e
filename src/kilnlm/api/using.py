"""`load`, `eval`, `generate` and `export`: what is done with a trained model."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from kilnlm.config.keys import flatten
from kilnlm.config.tree import Config
from kilnlm.data.corpus import open_corpus, survey
from kilnlm.exporters.hf import export_hf
from kilnlm.inference.evaluation import Score, overall, score
from kilnlm.inference.generation import Sampling, continue_ids, decode_stream, prompt_ids
from kilnlm.models.protocol import LanguageModel
from kilnlm.runs.saved import SavedModel, find_model
from kilnlm.runtime import console, devices
from kilnlm.runtime.errors import UserError
from kilnlm.runtime.world import World
from kilnlm.tokenizers import Tokenizer, load_tokenizer

_EVAL_KEYS = (
    "data.",
    "tokenizer",
    "eval.max_tokens",
    "train.seq_len",
    "train.micro_batch_size",
    "train.device",
    "train.precision",
)
_LONGEST_DEFAULT_WINDOW = 2048


def load(model: str | Path, /, *, device: str = "cpu") -> LanguageModel:
    """A run, a checkpoint, a model folder or a Hub model, as a module whose call on ids gives `.logits`."""
    return find_model(model).load().to(device)


def _tokenizer(saved: SavedModel, named: str | None, vocab_size: int) -> Tokenizer | None:
    tokenizer = load_tokenizer(named) if named else saved.tokenizer
    if tokenizer and tokenizer.vocab_size > vocab_size:
        raise UserError(
            f"The tokenizer has {tokenizer.vocab_size} ids and the model {vocab_size}. Give the model's own."
        )
    return tokenizer


def _context(saved: SavedModel) -> int:
    """The trained length; for another program's model, the declared one."""
    declared = saved.description.get("max_position_embeddings") or saved.description.get("n_positions")
    return saved.training.get("seq_len") or declared or _LONGEST_DEFAULT_WINDOW


def _figures(result: Score) -> dict[str, Any]:
    return {key: getattr(result, key) for key in ("loss", "perplexity", "bits_per_byte", "tokens")}


def evaluate(
    model: str | Path, /, data: str | Path | Sequence[str | Path] | None = None, **keys: Any
) -> dict[str, Any]:
    """Score all of `data`, in windows of the trained length. Returns what `kilnlm eval --json` prints."""
    keys = flatten(keys if data is None else keys | {"data": data})
    config = Config(**keys)
    if unused := [key for key in keys if not key.startswith(_EVAL_KEYS)]:
        raise UserError(
            f"eval has no use for {unused[0]}. It takes the data keys, and {', '.join(_EVAL_KEYS[1:])}."
        )
    if not (sources := [*config.data.train, *config.data.val]):
        raise UserError(
            "There is no data to score. Give --data and a file, a folder, a glob or a Hub data set."
        )
    saved = find_model(model)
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
    tokenizer = _tokenizer(saved, config.tokenizer, network.vocab_size)
    if tokenizer is None and needs_tokenizer:
        raise UserError(f"{model} was trained on token ids and has no tokenizer. Give --tokenizer.")
    length = config.train.seq_len or _context(saved)
    if length > (network.max_length or length):
        raise UserError(
            f"--seq-len is {length}, but the model takes at most {network.max_length} positions. Lower it."
        )
    rows = config.train.micro_batch_size or max(1, 4096 // length)
    precision = "fp32" if config.train.precision == "auto" else config.train.precision
    scores = {}
    only_held_out = reading.model_copy(update={"train": [], "val": sources, "weights": None, "stream": False})
    with open_corpus(only_held_out, tokenizer, vocab_size=network.vocab_size) as corpus:
        for name, held_out in corpus.held_out(length, config.eval.max_tokens).items():
            with console.progress(f"Scoring {name}") as show, devices.autocast(world.device, precision):
                scores[name] = score(network, held_out, world, rows, lambda done: show(done, ""))
    if not overall(scores).tokens:
        raise UserError("The data holds no token to predict. Give more text.")
    return _figures(overall(scores)) | {
        "seq_len": length,
        "sources": {name: _figures(one) for name, one in scores.items()},
    }


def stream(
    model: str | Path,
    /,
    prompt: str = "",
    *,
    max_new_tokens: int = 200,
    temperature: float = 0.8,
    top_k: int | None = None,
    top_p: float = 1.0,
    seed: int = 0,
    tokenizer: str | None = None,
    device: str = "auto",
) -> Iterator[str]:
    """The continuation of `prompt`, piece by piece as it is made. It ends early at the end of a document."""
    sampling, saved = Sampling(temperature, top_k, top_p, seed), find_model(model)
    if max_new_tokens < 0:
        raise UserError(f"--max-new-tokens is {max_new_tokens}. Give 0 or more.")
    network = saved.load().to(devices.device_type(device))
    if (codec := _tokenizer(saved, tokenizer, network.vocab_size)) is None:
        raise UserError(f"{model} was trained on token ids and has no tokenizer. Give --tokenizer.")
    start, context = prompt_ids(codec, prompt, saved.training.get("marks", "eos")), _context(saved)
    if len(start) > context:
        console.warn(f"The prompt has {len(start)} tokens, and the model sees only the last {context}.")
    count = -(-max_new_tokens // codec.ids_per_symbol) * codec.ids_per_symbol
    return decode_stream(
        codec,
        start,
        continue_ids(network, start, count, sampling, vocab_size=codec.vocab_size, context=context),
    )


def generate(model: str | Path, /, prompt: str = "", **options: Any) -> str:
    """The prompt and its continuation. Takes the options of `stream`."""
    return prompt + "".join(stream(model, prompt, **options))


def export(
    model: str | Path, /, to: str | Path, *, format: str = "hf", dtype: str = "float32", verify: bool = False
) -> Path:
    """Write the model where other programs can load it."""
    if format != "hf":
        raise UserError(f"--format is {format!r}. Give hf.")
    if dtype not in ("float32", "bfloat16", "float16"):
        raise UserError(f"--dtype is {dtype!r}. Give float32, bfloat16 or float16.")
    saved, target = find_model(model), Path(to).expanduser()
    if target.exists() and not (target.is_dir() and not any(target.iterdir())):
        raise UserError(f"{target} exists already. Choose another --to, or remove it first.")
    export_hf(saved, target.absolute(), dtype=dtype, verify=verify)
    return target
