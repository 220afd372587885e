"""Autoregressive decoding on token ids: sampling, the KV cache, and a window that slides past the context."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from kilnlm.models.protocol import LanguageModel
from kilnlm.runtime.arithmetic import round_up
from kilnlm.runtime.errors import UserError

_MAX_TEMPERATURE = 1e6
_MIN_DIVISOR = 1e-20  # a smaller temperature could round to 0 in float32
_SEED_RANGE = 2**63  # torch takes a seed of 64 bits, and the user may give any integer

NEUTRAL_GENERATION_OPTIONS = {
    "num_beams": 1,
    "repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
    "min_length": 0,
    "min_new_tokens": 0,
    "suppress_tokens": [],
    "begin_suppress_tokens": [],
    "bad_words_ids": [],
    "stop_strings": [],
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
}
"""Options of transformers' `generate` that change even greedy text, each with the value that is computed here."""


@dataclass(frozen=True)
class SamplingParams:
    """Top-k first, then temperature, then top-p (nucleus sampling; Holtzman et al., 2020)."""

    temperature: float = 0.8
    """0 is greedy decoding."""
    top_k: int | None = None
    top_p: float = 1.0
    seed: int = 0

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < _MAX_TEMPERATURE:
            raise UserError(f"--temperature is {self.temperature}. Give 0 or more; 0 is greedy decoding.")
        if self.top_k is not None and self.top_k < 0:
            raise UserError(f"--top-k is {self.top_k}. Give 1 or more, or 0 for no limit.")
        if not 0 < self.top_p <= 1:
            raise UserError(f"--top-p is {self.top_p}. Give a probability above 0 and up to 1.")

    def sample_token(self, logits: Tensor, rng: torch.Generator) -> int:
        if self.temperature == 0:
            return int(logits.argmax())
        logits = logits.float().cpu()
        if not self.top_k and self.top_p == 1:
            return int(torch.multinomial(self._softmax(logits), 1, generator=rng))
        candidates = min(self.top_k or len(logits), len(logits))
        sorted_logits, sorted_ids = logits.topk(candidates)
        probabilities = self._softmax(sorted_logits)
        if self.top_p < 1:
            mass_before = probabilities.cumsum(0) - probabilities
            probabilities[mass_before >= self.top_p] = 0
        return int(sorted_ids[torch.multinomial(probabilities, 1, generator=rng)])

    def _softmax(self, logits: Tensor) -> Tensor:
        # The maximum is subtracted first, so that a tiny temperature cannot overflow to +inf.
        return ((logits - logits.max()) / max(self.temperature, _MIN_DIVISOR)).softmax(0)


def generate_ids(
    model: LanguageModel,
    prompt_ids: Sequence[int],
    count: int,
    sampling: SamplingParams,
    *,
    vocab_size: int,
    context: int,
    ids_per_symbol: int = 1,
) -> Iterator[int]:
    """Exactly `count` new ids, all below `vocab_size`, as the embedding may be padded past the tokenizer.

    The model sees at most `context` ids at a time.
    """
    device = next(model.parameters()).device
    rng = torch.Generator().manual_seed(sampling.seed % _SEED_RANGE)
    window = truncate_left(prompt_ids, context, ids_per_symbol)
    kv_cache = model.new_cache()
    cached_length = 0
    # Positions past the trained length give nonsense, so a full window starts again from its latest ids.
    # That refills the KV cache; keeping only half makes it happen once in every `context / 2` tokens.
    length_after_restart = context if kv_cache is None else max(1, context // 2)
    for _ in range(count):
        if len(window) > context:
            window = truncate_left(window, length_after_restart, ids_per_symbol)
            kv_cache = model.new_cache()
            cached_length = 0
        with torch.no_grad():
            logits = model(torch.tensor([window[cached_length:]], device=device), cache=kv_cache).logits
        if kv_cache is not None:
            cached_length = len(window)
        token = sampling.sample_token(logits[0, -1, :vocab_size], rng)
        window.append(token)
        yield token


def truncate_left(ids: Sequence[int], max_length: int, ids_per_symbol: int) -> list[int]:
    """At most the last `max_length` ids, starting on a symbol's boundary if there is one among them."""
    excess = max(0, len(ids) - max_length)
    start = round_up(excess, ids_per_symbol)
    if start >= len(ids):
        start = excess
    return list(ids[start:])
