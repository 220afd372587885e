"""Any of our models as lm-evaluation-harness sees one. Importing this needs that package."""

from collections.abc import Sequence
from typing import Any

import torch
from lm_eval.api.instance import Instance
from lm_eval.api.model import LM

from kilnlm.inference.generation import SamplingParams
from kilnlm.inference.text_generator import TextGenerator

_DEFAULT_NEW_TOKENS = 256  # as for the harness's own Hugging Face models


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
        return [self._generate(*request.args) for request in requests]

    def _score_continuation(self, context: str, continuation: str) -> tuple[float, bool]:
        generator = self._generator
        # As the harness does for other models, a space at the seam belongs to the continuation.
        context_ids = generator.encode_prompt(context.rstrip())
        if context.strip():
            continuation_ids = generator.encode_prompt(context + continuation)[len(context_ids) :]
        else:
            continuation_ids = generator.tokenizer.encode(context + continuation)
        return self._score_suffix(context_ids + continuation_ids, len(continuation_ids))

    def _score_document(self, text: str) -> float:
        tokenizer = self._generator.tokenizer
        ids = tokenizer.encode(text)
        if tokenizer.eos_id is not None:  # BOS or EOS goes first, so that the first token is scored too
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

    def _generate(self, prompt: str, options: dict[str, Any]) -> str:
        stop_strings = options.get("until") or []
        if isinstance(stop_strings, str):
            stop_strings = [stop_strings]
        sampling = SamplingParams(
            temperature=options.get("temperature", 1.0) if options.get("do_sample") else 0,
            top_k=options.get("top_k"),
            top_p=options.get("top_p", 1.0),
            seed=int(torch.randint(2**62, ())),  # from torch's global generator, which the harness seeds
        )
        prompt_ids = self._generator.encode_prompt(prompt)
        length = options.get("max_gen_toks", _DEFAULT_NEW_TOKENS)
        text = ""
        for chunk in self._generator.generate_text(prompt_ids, length, sampling):
            text += chunk
            stop_positions = [text.index(stop) for stop in stop_strings if stop and stop in text]
            if stop_positions:
                return text[: min(stop_positions)]
        return text
