"""Greedy continuations of the log's prompts, as training goes on."""

from collections.abc import Iterator, Sequence

import torch

from kilnlm.inference.generation import Sampling, continue_ids, decode_stream, prompt_ids
from kilnlm.models.protocol import LanguageModel
from kilnlm.runs.logs import Row
from kilnlm.tokenizers import Tokenizer
from kilnlm.tokenizers.bits import BitTokenizer, decode_lenient


def greedy_samples(
    model: LanguageModel,
    tokenizer: Tokenizer,
    prompts: Sequence[str],
    *,
    length: int,
    context: int,
    marks: str,
) -> Iterator[Row]:
    device, unit = next(model.parameters()).device, tokenizer.ids_per_symbol
    for prompt in prompts:
        start, count = prompt_ids(tokenizer, prompt, marks), length * unit
        # Run to the full count, EOS or not, so that sharded ranks stay in step.
        ids = list(
            continue_ids(
                model, start, count, Sampling(0), vocab_size=tokenizer.vocab_size, context=context, unit=unit
            )
        )
        row: Row = {"prompt": prompt, "text": "".join(decode_stream(tokenizer, start, ids))}
        metrics = model(torch.tensor([(start + ids)[:context]], device=device)).metrics
        if telemetry := {name: value.item() for name, value in metrics.items() if not value.ndim}:
            row["telemetry"] = telemetry
        if isinstance(tokenizer, BitTokenizer):
            row["bad_parity"] = decode_lenient(ids)[1]
        yield row
