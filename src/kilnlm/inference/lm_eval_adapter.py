"""Any of our models as lm-evaluation-harness sees one. Importing this needs that package."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from lm_eval.api.instance import Instance
from lm_eval.api.model import LM

from kilnlm.inference.generation import NEUTRAL_GENERATION_OPTIONS, SamplingParams, truncate_left
from kilnlm.inference.text_generator import TextGenerator
from kilnlm.runtime.errors import UserError

_DEFAULT_NEW_TOKENS = 256  # as for the harness's own Hugging Face models
_LENGTH_KEYS = (
    "max_gen_toks",
    "max_new_tokens",
    "max_tokens",
    "max_completion_tokens",
)  # the first one counts
_HONOURED_KEYS = ("until", "do_sample", "temperature", "top_k", "top_p", "max_length", *_LENGTH_KEYS)


@dataclass(frozen=True)
class GenerationOptions:
    stop_strings: list[str]
    max_new_tokens: int
    max_length: int | None
    """Of the prompt and the answer together. It takes the place of `max_new_tokens`."""
    sampling: SamplingParams


def read_generation_options(arguments: Mapping[str, Any], task: str) -> GenerationOptions:
    """A task's `generation_kwargs`, by the harness's rules. One that would be ignored is refused."""
    given = {key: value for key, value in arguments.items() if value is not None}
    for key, value in given.items():
        if key not in _HONOURED_KEYS and value != NEUTRAL_GENERATION_OPTIONS.get(key):
            raise UserError(
                f"The task {task} sets {key} to {value!r}, which kilnlm's generation does not have. Take it out "
                "of the task's generation_kwargs, or export the model and run lm_eval --model hf on that."
            )
    until = given.get("until", [])
    lengths = [given[key] for key in _LENGTH_KEYS if key in given]
    temperature = float(given.get("temperature", 1.0))
    sampling = SamplingParams(temperature=0)  # greedy decoding ignores top_k and top_p, whatever they are
    if given.get("do_sample", "temperature" in given) and temperature:
        sampling = SamplingParams(temperature, given.get("top_k"), given.get("top_p", 1.0))
    return GenerationOptions(
        stop_strings=[stop for stop in ([until] if isinstance(until, str) else until) if stop],
        max_new_tokens=int(lengths[0]) if lengths else _DEFAULT_NEW_TOKENS,
        max_length=given.get("max_length"),
        sampling=sampling,
    )


class HarnessModel(LM):  # type: ignore[misc]
    """Answers the harness's three kinds of request, one request at a time."""

    def __init__(self, generator: TextGenerator) -> None:
        super().__init__()
        self._generator = generator

    def loglikelihood(self, requests: Sequence[Instance]) -> list[tuple[float, bool]]:
        return [self._score_continuation(*request.args) for request in requests]

    def loglikelihood_rolling(self, requests: Sequence[Instance]) -> list[float]:
        return [self._score_document(request.args[0]) for request in requests]

    def generate_until(self, requests: Sequence[Instance]) -> list[str]:
        options = [read_generation_options(request.args[1], request.task_name) for request in requests]
        return [self._generate(request.args[0], one) for request, one in zip(requests, options, strict=True)]

    def _encode_context(self, text: str) -> list[int]:
        """Unlike transformers, the harness puts no second BOS before a text that starts with one."""
        ids = self._generator.encode_prompt(text)
        bos_id = self._generator.tokenizer.bos_id
        has_added_bos = self._generator.marks == "bos_eos"
        return ids[1:] if has_added_bos and ids[:2] == [bos_id, bos_id] else ids

    def _score_continuation(self, context: str, continuation: str) -> tuple[float, bool]:
        # As the harness does for other models, a space at the seam belongs to the continuation.
        text = context + continuation
        context = context.rstrip()
        context_ids = self._encode_context(context)
        if context:
            continuation_ids = self._encode_context(text)[len(context_ids) :]
            if not continuation_ids:  # it has merged into the context's last token, and would cost nothing
                continuation_ids = self._generator.encode(text[len(context) :])
        else:
            continuation_ids = self._generator.encode(text)
            if continuation_ids[:1] == context_ids:
                del continuation_ids[0]
        return self._score_suffix(context_ids + continuation_ids, len(continuation_ids))

    def _score_document(self, text: str) -> float:
        ids = self._generator.encode(text)
        # One BOS or EOS goes first, so that the first token is scored too. The harness's own model adds the
        # tokenizer's BOS after that and scores it as text, unless it is told `add_bos_token=False`.
        if self._generator.tokenizer.eos_id is not None:
            ids = self._generator.encode_prompt("") + ids
        log_likelihood, _ = self._score_suffix(ids, max(0, len(ids) - 1))
        return log_likelihood

    @torch.no_grad()
    def _score_suffix(self, ids: Sequence[int], count: int) -> tuple[float, bool]:
        """The log-likelihood of the last `count` ids, and whether greedy decoding would give them."""
        model = self._generator.model
        context_length = self._generator.context_length
        device = next(model.parameters()).device
        log_likelihood = 0.0
        is_greedy = True
        for start in range(len(ids) - count, len(ids), context_length):
            stop = min(start + context_length, len(ids))
            scored = stop - start
            # Each window holds as many earlier ids as fit.
            window = torch.tensor(ids[max(0, stop - context_length - 1) : stop], device=device)
            logits = model(window[None, :-1]).logits[0, -scored:].float()
            targets = window[-scored:]
            log_likelihood += logits.log_softmax(-1).gather(1, targets[:, None]).sum().item()
            is_greedy = is_greedy and bool((logits.argmax(-1) == targets).all())
        return log_likelihood, is_greedy

    def _generate(self, prompt: str, options: GenerationOptions) -> str:
        generator = self._generator
        prompt_ids = self._encode_context(prompt)
        symbols = options.max_new_tokens
        # The harness drops the start of a prompt to make room for the answer. Where that leaves nothing, it
        # gives up, and here the window slides.
        room = generator.context_length - symbols * generator.tokenizer.ids_per_symbol
        if room > 0:
            prompt_ids = truncate_left(prompt_ids, room, generator.tokenizer.ids_per_symbol)
        if options.max_length is not None:
            symbols = (options.max_length - len(prompt_ids)) // generator.tokenizer.ids_per_symbol
        seed = int(torch.randint(2**62, ()))  # from torch's global generator, which the harness seeds
        new_ids = []
        text = ""
        for token in generator.generate_ids(prompt_ids, symbols, replace(options.sampling, seed=seed)):
            if token == generator.tokenizer.eos_id or token in generator.stop_ids:
                break
            new_ids.append(token)
            # The harness decodes an answer without its prompt, so SentencePiece drops the answer's first space.
            text = generator.tokenizer.decode(new_ids)
            stop_positions = [text.index(stop) for stop in options.stop_strings if stop in text]
            if stop_positions:
                return text[: min(stop_positions)]
        return text
