"""Continuing a prompt, a token at a time."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from kilnlm.models.protocol import LanguageModel
from kilnlm.runtime.errors import UserError
from kilnlm.tokenizers import Tokenizer


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.8
    """0 always takes the likeliest token."""
    top_k: int | None = None
    top_p: float = 1.0
    seed: int = 0

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < 1e6:
            raise UserError(
                f"--temperature is {self.temperature}. Give 0 or more; 0 takes the likeliest token."
            )
        if self.top_k is not None and self.top_k < 0:
            raise UserError(f"--top-k is {self.top_k}. Give 1 or more, or 0 for no limit.")
        if not 0 < self.top_p <= 1:
            raise UserError(f"--top-p is {self.top_p}. Give a share above 0 and up to 1.")

    def choose(self, logits: Tensor, generator: torch.Generator) -> int:
        if self.temperature == 0:
            return int(logits.argmax())
        logits, ids = logits.float().cpu(), None
        if self.top_k or self.top_p < 1:
            logits, ids = logits.topk(min(self.top_k or len(logits), len(logits)))
        chances = ((logits - logits.max()) / max(self.temperature, 1e-20)).softmax(0)
        if self.top_p < 1:
            chances[chances.cumsum(0) - chances >= self.top_p] = 0
        choice = int(torch.multinomial(chances, 1, generator=generator))
        return choice if ids is None else int(ids[choice])


def prompt_ids(tokenizer: Tokenizer, prompt: str, marks: str) -> list[int]:
    """The prompt as training would show it. An empty one starts where a document starts."""
    ids = tokenizer.encode(prompt)
    if marks == "bos_eos" and tokenizer.bos_id is not None:
        return [tokenizer.bos_id, *ids]
    if not ids and tokenizer.eos_id is None:
        raise UserError("This tokenizer has no mark that starts a document. Give a --prompt.")
    return ids or [tokenizer.eos_id or 0]


def continue_ids(
    model: LanguageModel,
    prompt: Sequence[int],
    count: int,
    sampling: Sampling,
    *,
    vocab_size: int,
    context: int,
    unit: int = 1,
) -> Iterator[int]:
    """Ids below `vocab_size`, as the embedding may be padded.

    The model sees at most `context` at a time, starting at a multiple of `unit`.
    """

    def latest(ids: Sequence[int], most: int) -> list[int]:
        return list(ids[-(-max(0, len(ids) - most) // unit) * unit :] or ids[-most:])

    device = next(model.parameters()).device
    generator = torch.Generator().manual_seed(sampling.seed % 2**63)
    window, cached, cache = latest(prompt, context), 0, model.new_cache()
    for _ in range(count):
        if len(window) > context:
            # Positions past the trained length give nonsense, so start again from the latest text.
            window = latest(window, context if cache is None else context // 2 or 1)
            cached, cache = 0, model.new_cache()
        with torch.no_grad():
            logits = model(torch.tensor([window[cached:]], device=device), cache=cache).logits
        cached = 0 if cache is None else len(window)
        window.append(sampling.choose(logits[0, -1, :vocab_size], generator))
        yield window[-1]


def decode_stream(tokenizer: Tokenizer, prompt: Sequence[int], ids: Iterable[int]) -> Iterator[str]:
    """The text of `ids` up to the first EOS, in pieces that end on whole characters."""
    # A token's text can depend on the one before it, so the tail of the prompt is decoded along.
    known = list(prompt[-8 * tokenizer.ids_per_symbol :])
    shown, text = len(tokenizer.decode(known)), ""
    for token in ids:
        if token == tokenizer.eos_id:
            break
        known.append(token)
        text = tokenizer.decode(known)
        if len(text) > shown and not text.endswith("\ufffd"):
            yield text[shown:]
            shown = len(text)
    if text[shown:]:
        yield text[shown:]
