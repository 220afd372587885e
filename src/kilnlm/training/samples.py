"""Greedy continuations of the log's prompts, as training goes on."""

from collections.abc import Iterator

import torch

from kilnlm.config.tree import Config
from kilnlm.inference.generation import Sampling, continue_ids, decode_stream, prompt_ids
from kilnlm.models.protocol import LanguageModel
from kilnlm.runs.logs import Row
from kilnlm.tokenizers import Tokenizer
from kilnlm.tokenizers.bits import BitTokenizer, decode_lenient


def samples(
    model: LanguageModel, tokenizer: Tokenizer, config: Config, device: torch.device
) -> Iterator[Row]:
    context, unit = config.train.seq_len or 1, tokenizer.ids_per_symbol
    for prompt in config.log.prompts:
        start, count = prompt_ids(tokenizer, prompt, config.data.marks), config.log.sample_tokens * unit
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
