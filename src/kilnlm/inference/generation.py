"""Autoregressive decoding on token ids: sampling, the KV cache, and a window that slides past the context."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kilnlm.models.protocol import LanguageModel
from kilnlm.runtime.accelerators import sdpa
from kilnlm.runtime.accelerators.tf32 import without_tf32
from kilnlm.runtime.accelerators.transfers import to_device
from kilnlm.runtime.arithmetic import round_up
from kilnlm.runtime.errors import UserError

_MAX_TEMPERATURE = 1e6
_MIN_DIVISOR = 1e-20  # a smaller temperature could round to 0 in float32
_SEED_RANGE = 2**63  # torch takes a seed of 64 bits, and the user may give any integer
_STEPS_PER_SYNC = 8  # on an accelerator; a reader that stops early wastes fewer than these
_PAST_PROMPT = -1
_NOT_FINITE = -2  # in place of an id, so that the host learns of it without a sync of its own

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

    def sample(self, logits: Tensor, rngs: Sequence[torch.Generator]) -> Tensor:
        """An id for each of [batch, vocab_size], without a host sync. Each sequence has a CPU generator.

        Greedy decoding gives an id for any logits, as a run's samples must not stop it.
        """
        if self.temperature == 0:
            return logits.argmax(1)
        return self._draw_ids(logits.float(), rngs).where(logits.amax(1).isfinite(), _NOT_FINITE)

    def _draw_ids(self, logits: Tensor, rngs: Sequence[torch.Generator]) -> Tensor:
        if not self.top_k and self.top_p == 1:
            return _draw(self._softmax(logits), rngs)
        vocab_size = logits.shape[1]
        sorted_logits, sorted_ids = logits.topk(min(self.top_k or vocab_size, vocab_size))
        probabilities = self._softmax(sorted_logits)
        if self.top_p < 1:
            mass_before = probabilities.cumsum(1) - probabilities
            probabilities.masked_fill_(mass_before >= self.top_p, 0)
        return sorted_ids.gather(1, _draw(probabilities, rngs)[:, None])[:, 0]

    def _softmax(self, logits: Tensor) -> Tensor:
        # The maximum is subtracted first, so that a tiny temperature cannot overflow to +inf.
        return ((logits - logits.amax(1, keepdim=True)) / max(self.temperature, _MIN_DIVISOR)).softmax(1)


def new_rng(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(seed % _SEED_RANGE)


def checked_token(token: int) -> int:
    """Of what `SamplingParams.sample` gave."""
    if token == _NOT_FINITE:
        raise UserError(
            "The model's logits are not finite, so no token can be sampled. Its weights may have diverged "
            "or been damaged. Give an earlier checkpoint, or another model."
        )
    return token


def _draw(probabilities: Tensor, rngs: Sequence[torch.Generator]) -> Tensor:
    """The Gumbel-max trick, as in `torch.multinomial`. The host's noise gives a seed one meaning on all devices."""
    noise = torch.empty_like(probabilities, device="cpu")
    for row, rng in enumerate(rngs):
        noise[row].exponential_(generator=rng)
    return (probabilities / to_device(noise, probabilities.device)).argmax(1)


@contextmanager
def inference_scope(device: torch.device) -> Iterator[None]:
    """For a forward pass of any shape, in which float32 is float32."""
    with (
        torch.no_grad(),
        sdpa.for_any_shape(device),
        without_tf32() if device.type == "cuda" else nullcontext(),
    ):
        yield


@dataclass(frozen=True)
class Decoder:
    model: LanguageModel
    vocab_size: int
    """Only ids below it are sampled, as the embedding may be padded past the tokenizer."""
    context: int
    """The model sees at most this many ids at a time."""
    ids_per_symbol: int = 1

    def generate(
        self, prompt_ids: Sequence[int], count: int, sampling: SamplingParams, *, stream: bool = True
    ) -> Iterator[int]:
        """Exactly `count` new ids. Without `stream`, the host waits for the device only once, for all of them."""
        for _, token in self.generate_batch([prompt_ids], count, sampling, [sampling.seed], stream=stream):
            yield token

    def generate_batch(
        self,
        prompts: Sequence[Sequence[int]],
        count: int,
        sampling: SamplingParams,
        seeds: Sequence[int],
        *,
        stream: bool = True,
    ) -> Iterator[tuple[int, int]]:
        """At least `count` new ids for each prompt, as it would get them alone. Each comes with its prompt's index."""
        device = next(self.model.parameters()).device
        prompts = [truncate_left(prompt, self.context, self.ids_per_symbol) for prompt in prompts]
        lengths = [len(prompt) for prompt in prompts]
        positions = range(min(lengths), max(lengths) + count)
        steps = self._steps(prompts, positions, sampling, seeds, device)
        steps_per_sync = None
        if stream:
            steps_per_sync = 1 if device.type == "cpu" else _STEPS_PER_SYNC
        for position, ids in zip(positions, _read_back(steps, steps_per_sync), strict=True):
            for index, token in enumerate(list(map(checked_token, ids))):
                if position >= lengths[index]:
                    yield index, token

    def _steps(
        self,
        prompts: list[list[int]],
        positions: range,
        sampling: SamplingParams,
        seeds: Sequence[int],
        device: torch.device,
    ) -> Iterator[Tensor]:
        """The ids at each position, [batch], which stay on the device.

        All sequences stand at one position, so no model needs a padding mask. The shortest prompt's length is
        read in one pass, and the rest of a longer prompt takes the place of what would be sampled.
        """
        longest = max(map(len, prompts))
        padded = [prompt + [_PAST_PROMPT] * (longest - len(prompt)) for prompt in prompts]
        given = to_device(np.array(padded), device)
        rngs = list(map(new_rng, seeds))
        spare_rng = torch.Generator()  # so that a sequence's own starts with its first new id

        window = given[:, : positions.start]
        kv_cache = self.model.new_cache()
        cached_length = 0
        # Positions past the trained length give nonsense, so a full window starts again from its latest ids.
        # That refills the KV cache; keeping only half makes it happen once in every `context / 2` tokens.
        length_after_restart = self.context if kv_cache is None else max(1, self.context // 2)
        for position in positions:
            if window.shape[1] > self.context:
                window = window[:, _first_kept(window.shape[1], length_after_restart, self.ids_per_symbol) :]
                kv_cache = self.model.new_cache()
                cached_length = 0
            logits = self.next_logits(window[:, cached_length:].contiguous(), kv_cache)
            if kv_cache is not None:
                cached_length = window.shape[1]
            if position >= longest:
                ids = sampling.sample(logits, rngs)
            else:
                is_past = [position >= len(prompt) for prompt in prompts]
                ids = sampling.sample(
                    logits, [rng if past else spare_rng for rng, past in zip(rngs, is_past, strict=True)]
                )
                ids = ids.where(given[:, position] == _PAST_PROMPT, given[:, position])
            # Clamped, as the host may see _NOT_FINITE only some steps later.
            window = torch.cat([window, ids.clamp(min=0)[:, None]], 1)
            yield ids

    def next_logits(self, input_ids: Tensor, kv_cache: Any) -> Tensor:
        with inference_scope(input_ids.device):
            logits = self.model(input_ids, cache=kv_cache).logits
        last = logits[:, -1, : self.vocab_size]
        return last if input_ids.shape[1] == 1 else last.clone()  # a view would keep all the prompt's logits


def _read_back(steps: Iterator[Tensor], steps_per_sync: int | None) -> Iterator[list[int]]:
    while queued := list(islice(steps, steps_per_sync)):
        yield from torch.stack(queued).tolist()


def truncate_left(ids: Sequence[int], max_length: int, ids_per_symbol: int) -> list[int]:
    """At most the last `max_length` ids, starting on a symbol's boundary if there is one among them."""
    return list(ids[_first_kept(len(ids), max_length, ids_per_symbol) :])


def _first_kept(length: int, max_length: int, ids_per_symbol: int) -> int:
    excess = max(0, length - max_length)
    start = round_up(excess, ids_per_symbol)
    return start if start < length else excess
