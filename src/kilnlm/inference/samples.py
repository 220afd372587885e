"""The greedy continuations of `log.prompts` that a run logs at each evaluation."""

from collections.abc import Iterator, Sequence
from itertools import takewhile

import numpy as np
import torch

from kilnlm.inference.generation import SamplingParams, inference_scope
from kilnlm.inference.text_generator import TextGenerator, decode_stream
from kilnlm.models.protocol import LanguageModel
from kilnlm.runs.logs import Row
from kilnlm.runtime.accelerators.transfers import to_device
from kilnlm.tokenizers import Tokenizer
from kilnlm.tokenizers.bits import BitTokenizer, decode_lenient
from kilnlm.tokenizers.chat_template import ChatTemplate, Message

_GREEDY = SamplingParams(temperature=0)


def greedy_samples(
    model: LanguageModel,
    tokenizer: Tokenizer,
    prompts: Sequence[str],
    *,
    length: int,
    context: int,
    marks: str,
    as_chat: bool = False,
    may_stop_early: bool = False,
) -> Iterator[Row]:
    """A row of `samples.jsonl` for each prompt, continued for `length` symbols, or under `as_chat` answered.

    Each forward pass of a sharded model is a collective, so none of its ranks may stop early.
    """
    generator = TextGenerator(model, tokenizer, context, marks)
    template = ChatTemplate(tokenizer) if as_chat else None
    end_ids = template.end_ids if template else []
    for prompt in prompts:
        prompt_ids = (
            template.encode_prompt([Message("user", prompt)]) if template else generator.encode_prompt(prompt)
        )
        stops_early = as_chat and may_stop_early  # a reply is mostly short
        generated = generator.generate_ids(prompt_ids, length, _GREEDY, stream=stops_early)
        new_ids = list(takewhile(lambda token: token not in end_ids, generated) if stops_early else generated)
        row: Row = {"prompt": prompt, "text": "".join(decode_stream(tokenizer, prompt_ids, new_ids, end_ids))}
        telemetry = _scalar_metrics(model, (prompt_ids + new_ids)[:context])
        if telemetry:
            row["telemetry"] = telemetry
        if isinstance(tokenizer, BitTokenizer):
            _, row["bad_parity"] = decode_lenient(new_ids)
        yield row


def _scalar_metrics(model: LanguageModel, ids: list[int]) -> dict[str, float]:
    """What the architecture itself reports about a sequence."""
    device = next(model.parameters()).device
    with inference_scope(device):
        metrics = model(to_device(np.array([ids]), device)).metrics
    scalars = {name: value for name, value in metrics.items() if value.ndim == 0}
    # One read for each kind, as stacking would round a count to the dtype of a mean.
    found: dict[str, float] = {}
    for kind in {(value.dtype, value.device) for value in scalars.values()}:
        alike = {name: value for name, value in scalars.items() if (value.dtype, value.device) == kind}
        found.update(zip(alike, torch.stack(list(alike.values())).tolist(), strict=True))
    return {name: found[name] for name in scalars}
