"""A conversation with a model: its history, and the KV cache that goes with it."""

from collections.abc import Generator, Iterator
from typing import Any

import numpy as np
import torch

from kilnlm.inference.argument_types import TEXT, check_types
from kilnlm.inference.generation import SamplingParams, checked_token, new_rng
from kilnlm.inference.text_generator import TextGenerator, decode_stream
from kilnlm.models.kv_cache import KVCache
from kilnlm.runtime import notices
from kilnlm.runtime.accelerators.transfers import to_device
from kilnlm.tokenizers.chat_template import ChatTemplate, Message


class Chat:
    """What `kilnlm.chat` returns where it is given no prompt."""

    def __init__(
        self, generator: TextGenerator, sampling: SamplingParams, max_new_tokens: int, system: str | None
    ) -> None:
        self._generator = generator
        self._template = ChatTemplate(generator.tokenizer)
        self._stop_ids = {*generator.stop_ids, *self._template.end_ids}
        self._sampling = sampling
        self._max_new_tokens = max_new_tokens
        self._system = system
        self._reply: Generator[str] | None = None
        self.reset()

    def reset(self) -> None:
        """Forget all but the system prompt."""
        self._end_reply()
        self.messages: list[dict[str, str]] = []
        """The history that still fits in the context, as `role` and `content`. It may be edited."""
        if self._system is not None:
            self.messages.append({"role": "system", "content": self._system})
        self.dropped_messages = 0
        """How many have left the history, as the context was full."""
        self.was_cut_off = False
        """Whether the last reply ran into `max_new_tokens`."""
        self._rng = new_rng(self._sampling.seed)
        self._cache: Any = None
        self._cached_ids: list[int] = []

    def reply(self, prompt: str) -> str:
        return "".join(self.stream(prompt))

    def stream(self, prompt: str) -> Generator[str]:
        """The reply, in chunks of text as it is generated. One that is broken off stays in the history as it is."""
        check_types(TEXT, prompt=prompt)
        self._end_reply()
        self._reply = self._stream(prompt)
        return self._reply

    def _end_reply(self) -> None:
        if self._reply is not None:
            self._reply.close()

    def _stream(self, prompt: str) -> Generator[str]:
        self.messages.append({"role": "user", "content": prompt})
        reply, is_whole, self.was_cut_off = "", False, False
        try:
            prompt_ids = self._fitting_prompt(0)
            for text in decode_stream(
                self._generator.tokenizer, prompt_ids, self._generate(prompt_ids), self._stop_ids
            ):
                reply += text
                yield text
            is_whole = True
        finally:
            if reply or is_whole:
                self.messages.append({"role": "assistant", "content": reply})
            else:
                self.messages.pop()

    def _fitting_prompt(self, room: int) -> list[int]:
        """Drops the oldest turns, until so many more tokens fit or only the last message is left."""
        while True:
            ids = self._template.encode_prompt(
                [Message(one["role"], one["content"]) for one in self.messages]
            )
            asked = [index for index, message in enumerate(self.messages) if message["role"] == "user"]
            if len(ids) + room <= self._generator.context_length or len(asked) < 2:
                return ids
            first = 1 if self.messages[0]["role"] == "system" else 0
            self.dropped_messages += asked[1] - first
            del self.messages[first : asked[1]]

    def _generate(self, prompt_ids: list[int]) -> Iterator[int]:
        context = self._generator.context_length
        if len(prompt_ids) > context:
            notices.warn(
                f"The prompt has {len(prompt_ids)} tokens, and the model sees only the last {context}."
            )
        window, new_ids = prompt_ids[-context:], list[int]()
        for _ in range(self._max_new_tokens):
            if len(window) > context:
                window = self._fitting_prompt(len(new_ids)) + new_ids
            if len(window) > context:  # as in `Decoder`
                window = window[-max(1, context // 2) :]
            token = checked_token(int(self._sampling.sample(self._next_logits(window), [self._rng])))
            window, new_ids = [*window, token], [*new_ids, token]
            yield token
        self.was_cut_off = True

    def _next_logits(self, ids: list[int]) -> torch.Tensor:
        """A reply's text may give other ids than were sampled, so the KV cache is kept only as far as it agrees."""
        model = self._generator.model
        # Taken out meanwhile, as Ctrl-C may leave it half updated.
        cache, cached_ids, self._cache, self._cached_ids = self._cache, self._cached_ids, None, []
        shared = _shared_length(cached_ids, ids[:-1])
        if shared < len(cached_ids) and not _truncate(cache, shared):
            cache = None
        if cache is None:
            cache, shared = model.new_cache(), 0
        new_ids = to_device(np.array([ids[shared:]]), next(model.parameters()).device)
        logits = self._generator.decoder.next_logits(new_ids, cache)
        self._cache, self._cached_ids = cache, ids
        return logits


def _shared_length(first: list[int], second: list[int]) -> int:
    if first == second:
        return len(first)
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (one, other) in pairs if one != other), min(len(first), len(second)))


def _truncate(cache: Any, length: int) -> bool:
    """Only a plain KV cache can forget its last positions."""
    if not isinstance(cache, list) or not all(isinstance(layer, KVCache) for layer in cache):
        return False
    return all(layer.truncate(length) for layer in cache)
