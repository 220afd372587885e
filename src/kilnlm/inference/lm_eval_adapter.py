"""Any of our models as lm-evaluation-harness sees one. Importing this needs that package."""

from collections.abc import Sequence
from typing import Any

import torch
from lm_eval.api.model import LM

from kilnlm.inference.generation import Sampling, continue_ids, decode_stream, prompt_ids
from kilnlm.models.protocol import LanguageModel
from kilnlm.tokenizers import Tokenizer

_DEFAULT_NEW_TOKENS = 256


class HarnessModel(LM):  # type: ignore[misc]
    def __init__(self, model: LanguageModel, tokenizer: Tokenizer, context: int, marks: str) -> None:
        super().__init__()
        self._model, self._tokenizer, self._context, self._marks = model, tokenizer, context, marks

    def _ids(self, text: str) -> list[int]:
        return prompt_ids(self._tokenizer, text, self._marks)

    @torch.no_grad()
    def _scored(self, ids: Sequence[int], count: int) -> tuple[float, bool]:
        """The log-likelihood of the last `count` ids, and whether each is the likeliest."""
        total, greedy, device = 0.0, True, next(self._model.parameters()).device
        for start in range(len(ids) - count, len(ids), self._context):
            stop = min(start + self._context, len(ids))
            window = torch.tensor(ids[max(0, stop - self._context - 1) : stop], device=device)
            logits, wanted = (
                self._model(window[None, :-1]).logits[0, start - stop :].float(),
                window[start - stop :],
            )
            total += logits.log_softmax(-1).gather(1, wanted[:, None]).sum().item()
            greedy = greedy and bool((logits.argmax(-1) == wanted).all())
        return total, greedy

    def loglikelihood(self, requests: Sequence[Any]) -> list[tuple[float, bool]]:
        results = []
        for context, continuation in (request.args for request in requests):
            # As the harness does for other models, a space at the seam belongs to the continuation.
            before = self._ids(context.rstrip())
            if context.strip():
                after = self._ids(context + continuation)[len(before) :]
            else:
                after = self._tokenizer.encode(context + continuation)
            results.append(self._scored(before + after, len(after)))
        return results

    def loglikelihood_rolling(self, requests: Sequence[Any]) -> list[float]:
        start = [] if self._tokenizer.eos_id is None else self._ids("")
        texts = (start + self._tokenizer.encode(request.args[0]) for request in requests)
        return [self._scored(ids, max(0, len(ids) - 1))[0] for ids in texts]

    def generate_until(self, requests: Sequence[Any]) -> list[str]:
        return [self._generated(*request.args) for request in requests]

    def _generated(self, prompt: str, options: dict[str, Any]) -> str:
        tokenizer, start, unit = self._tokenizer, self._ids(prompt), self._tokenizer.ids_per_symbol
        stops = [stop] if isinstance(stop := options.get("until") or [], str) else stop
        count = options.get("max_gen_toks", _DEFAULT_NEW_TOKENS) * unit
        temperature = options.get("temperature", 1.0) if options.get("do_sample") else 0
        sampling = Sampling(
            temperature, options.get("top_k"), options.get("top_p", 1.0), int(torch.randint(2**62, ()))
        )
        ids = continue_ids(
            self._model,
            start,
            count,
            sampling,
            vocab_size=tokenizer.vocab_size,
            context=self._context,
            unit=unit,
        )
        text = ""
        for piece in decode_stream(tokenizer, start, ids):
            text += piece
            if found := [text.index(stop) for stop in stops if stop and stop in text]:
                return text[: min(found)]
        return text
