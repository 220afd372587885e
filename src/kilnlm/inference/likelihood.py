"""The log-likelihood of the last ids of many sequences, in batches."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kilnlm.inference.generation import inference_scope
from kilnlm.models.protocol import LanguageModel
from kilnlm.runtime.accelerators.transfers import to_device

_LOGITS_PER_CHUNK = 2**24  # that are copied at once for the softmax


class Suffix(NamedTuple):
    ids: Sequence[int]
    length: int
    """How many ids at the end are scored."""


class _Targets(NamedTuple):
    """What one suffix asks of the last positions of a window."""

    suffix_index: int
    ids: Sequence[int]


def score_suffixes(
    model: LanguageModel, suffixes: Sequence[Suffix], context: int, batch_tokens: int
) -> list[tuple[float, bool]]:
    """The log-likelihood of each, and whether greedy decoding would give it. The host waits once for each batch."""
    # Choices of one token each, as in a multiple-choice task, have the same input and so share a window.
    windows: dict[tuple[int, ...], list[_Targets]] = defaultdict(list)
    for index, (ids, length) in enumerate(suffixes):
        for start in range(len(ids) - length, len(ids), context):
            stop = min(start + context, len(ids))
            inputs = ids[max(0, stop - context - 1) : stop - 1]  # as many earlier ids as fit
            windows[tuple(inputs)].append(_Targets(index, ids[start:stop]))

    log_likelihoods = np.zeros(len(suffixes))
    misses = np.zeros(len(suffixes))
    for batch in _batch_by_length(list(windows), batch_tokens):
        table = np.array(
            [
                (targets.suffix_index, row, position, target)
                for row, inputs in enumerate(batch)
                for targets in windows[inputs]
                for position, target in enumerate(targets.ids, len(inputs) - len(targets.ids))
            ]
        )
        log_probabilities, is_miss = _score_batch(model, batch, table[:, 1:]).cpu().numpy()
        np.add.at(log_likelihoods, table[:, 0], log_probabilities)
        np.add.at(misses, table[:, 0], is_miss)
    return list(zip(log_likelihoods.tolist(), (misses == 0).tolist(), strict=True))


def _batch_by_length(windows: list[tuple[int, ...]], batch_tokens: int) -> Iterator[list[tuple[int, ...]]]:
    """The longest first, so that a lack of memory shows at once.

    No batch spans a power of two. That bounds the padding, and LongRoPE changes its angles past such a length.
    """
    longest_first = sorted(windows, key=len, reverse=True)
    for _, group in groupby(longest_first, key=lambda inputs: (len(inputs) - 1).bit_length()):
        waiting = list(group)
        while waiting:
            size = max(1, batch_tokens // len(waiting[0]))
            yield waiting[:size]
            del waiting[:size]


def _score_batch(model: LanguageModel, batch: list[tuple[int, ...]], targets: NDArray[np.int64]) -> Tensor:
    """For each (row, position, id) of `targets`: its log-probability, and 1 where another id is likelier."""
    device = next(model.parameters()).device
    lengths = [len(inputs) for inputs in batch]
    # The model is causal, so padding on the right changes nothing before it.
    padded = np.array([inputs + (0,) * (lengths[0] - len(inputs)) for inputs in batch])
    with inference_scope(device):
        logits = model(to_device(padded, device), lengths=to_device(np.array(lengths), device)).logits
    results = []
    for chunk in to_device(targets, device).split(max(1, _LOGITS_PER_CHUNK // logits.shape[-1])):
        rows, positions, ids = chunk.T.contiguous()
        scored = logits[rows, positions].float()
        log_probabilities = scored.log_softmax(1).gather(1, ids[:, None])[:, 0]
        results.append(torch.stack([log_probabilities, (scored.argmax(1) != ids).float()]))
    return torch.cat(results, 1)
