"""The greedy continuations of `log.prompts` that a run logs at each evaluation."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from kilnlm.inference.generation import SamplingParams, inference_scope
from kilnlm.inference.text_generator import TextGenerator, decode_stream
from kilnlm.models.protocol import LanguageModel
from kilnlm.runs.logs import Row
from kilnlm.runtime.accelerators.transfers import to_device
from kilnlm.tokenizers import Tokenizer
from kilnlm.tokenizers.bits import BitTokenizer, decode_lenient

_GREEDY = SamplingParams(temperature=0)


def greedy_samples(
    model: LanguageModel,
    tokenizer: Tokenizer,
    prompts: Sequence[str],
    *,
    length: int,
    context: int,
    marks: str,
) -> Iterator[Row]:
    """A row of `samples.jsonl` for each prompt, continued for `length` symbols."""
    generator = TextGenerator(model, tokenizer, context, marks)
    for prompt in prompts:
        prompt_ids = generator.encode_prompt(prompt)
        # Each forward pass of a sharded model is a collective, so no rank may stop early at EOS.
        new_ids = list(generator.generate_ids(prompt_ids, length, _GREEDY, stream=False))
        row: Row = {"prompt": prompt, "text": "".join(decode_stream(tokenizer, prompt_ids, new_ids))}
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
