"""`load` and `generate`: what is done with a trained model."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kilnlm.inference.generation import Sampling, continue_ids, decode_stream, prompt_ids
from kilnlm.models.protocol import LanguageModel
from kilnlm.runs.loading import SavedModel, find_model
from kilnlm.runtime import console, devices
from kilnlm.runtime.errors import UserError
from kilnlm.tokenizers import Tokenizer, load_tokenizer

_LONGEST_DEFAULT_WINDOW = 2048


def load(model: str | Path, /, *, device: str = "cpu", trust_remote_code: bool = False) -> LanguageModel:
    """A run, a checkpoint, a model folder or a Hub model, as a module whose call on ids gives `.logits`."""
    return find_model(model, trusted=trust_remote_code).load().to(device)


def tokenizer_for(saved: SavedModel, named: str | None, vocab_size: int) -> Tokenizer | None:
    tokenizer = load_tokenizer(named) if named else saved.tokenizer
    if tokenizer and tokenizer.vocab_size > vocab_size:
        raise UserError(
            f"The tokenizer has {tokenizer.vocab_size} ids and the model {vocab_size}. Give the model's own."
        )
    return tokenizer


def context_of(saved: SavedModel) -> int:
    """The trained length; for another program's model, the declared one."""
    declared = saved.description.get("max_position_embeddings") or saved.description.get("n_positions")
    return saved.training.get("seq_len") or declared or _LONGEST_DEFAULT_WINDOW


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
    trust_remote_code: bool = False,
) -> Iterator[str]:
    """The continuation of `prompt`, piece by piece as it is made. It ends early at the end of a document."""
    sampling, saved = Sampling(temperature, top_k, top_p, seed), find_model(model, trusted=trust_remote_code)
    if max_new_tokens < 0:
        raise UserError(f"--max-new-tokens is {max_new_tokens}. Give 0 or more.")
    network = saved.load().to(devices.device_type(device))
    if (codec := tokenizer_for(saved, tokenizer, network.vocab_size)) is None:
        raise UserError(f"{model} was trained on token ids and has no tokenizer. Give --tokenizer.")
    start, context = prompt_ids(codec, prompt, saved.training.get("marks", "eos")), context_of(saved)
    if len(start) > context:
        console.warn(f"The prompt has {len(start)} tokens, and the model sees only the last {context}.")
    count = -(-max_new_tokens // codec.ids_per_symbol) * codec.ids_per_symbol
    return decode_stream(
        codec,
        start,
        continue_ids(
            network,
            start,
            count,
            sampling,
            vocab_size=codec.vocab_size,
            context=context,
            unit=codec.ids_per_symbol,
        ),
    )


def generate(model: str | Path, /, prompt: str = "", **options: Any) -> str:
    """The prompt and its continuation. Takes the options of `stream`."""
    return prompt + "".join(stream(model, prompt, **options))
