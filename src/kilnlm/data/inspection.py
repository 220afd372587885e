"""The data check: what a pass over the ids shows."""

import hashlib
from collections import Counter
from typing import Any

import numpy as np

from kilnlm.data.sampling.batch import IGNORE_INDEX
from kilnlm.data.sampling.packing import Cutter, check_ids
from kilnlm.data.store.token_store import Store
from kilnlm.data.store.tokenized_source import Tokenised, totals
from kilnlm.data.tokenize.duplicates import count_repeats
from kilnlm.runtime import console
from kilnlm.tokenizers import Tokenizer

_SAMPLE_ROWS = 3
_QUANTILES = {"min": 0.0, "median": 0.5, "p90": 0.9, "p99": 0.99, "max": 1.0}


def row_losses(store: Store, cutter: Cutter) -> dict[str, int]:
    """What cutting the store into rows leaves out."""
    if cutter.layout == "packed":
        rows = cutter.count(store)
        return {"cut_rows": 0, "unused_tokens": store.tokens - (rows and rows * cutter.stride + 1)}
    cut = unused = 0
    if store.longest() > cutter.seq_len + 1:
        for lengths in store.document_lengths():
            excess = np.maximum(0, lengths - cutter.seq_len - 1)
            cut, unused = cut + int(np.count_nonzero(excess)), unused + int(excess.sum())
    return {"cut_rows": cut, "unused_tokens": unused}


def inspect(
    summary: dict[str, Any],
    train: list[Tokenised],
    val: list[Tokenised],
    cutter: Cutter,
    tokenizer: Tokenizer | None,
) -> dict[str, Any]:
    digest = _read_through(train + val, summary, cutter.vocab_size, tokenizer)
    trained = Store.joined(source.train for source in train)
    held = Store.joined([one.held for one in train] + [one.train for one in val])
    # A document that the tail cuts in two is counted, by its end, as held out.
    repeats, leaked = count_repeats(trained, held) if any(one.shards for one in train) else (None, None)
    if train and not cutter.count(trained):
        console.warn(f"The data is too little to train on: less than one row of {cutter.seq_len:,} tokens.")
    return summary | {
        "digest": digest,
        "bytes_per_token": summary["bytes"] and summary["bytes"] / summary["tokens"],
        "lengths": _lengths([source.whole for source in train + val]),
        "duplicates": repeats,
        "validation_in_training": leaked,
        "seq_len": cutter.seq_len,
        "rows": cutter.count(trained),
        **row_losses(trained, cutter),
        "samples": [sample for one in train or val for sample in _samples(one, cutter, tokenizer)][
            : 4 * _SAMPLE_ROWS
        ],
    }


def _read_through(
    sources: list[Tokenised], summary: dict[str, Any], vocab_size: int, tokenizer: Tokenizer | None
) -> str:
    """The digest. On the way, check every id of the token files, and fill in what only their ids tell."""
    digest, done = hashlib.sha256(), 0
    with console.progress("Checking") as show:
        for source, figures in zip(sources, summary["sources"], strict=True):
            start, text_bytes, marks = 0, 0.0, 0
            first = source.whole.spans[0]
            for ids in source.in_source_order():
                digest.update(ids.astype("<u4").data)
                if not source.shards:
                    check_ids(source.whole, start, ids, vocab_size)
                    marks += int(np.count_nonzero(ids == first.separator))
                if tokenizer and figures["bytes"] is None:
                    lengths = tokenizer.byte_lengths()
                    text_bytes += lengths[ids[ids < len(lengths)]].sum()
                start, done = start + len(ids), done + len(ids)
                if summary["tokens"] > 2e8:
                    show(done / summary["tokens"], f"{console.count(done)} tokens")
            if tokenizer and figures["bytes"] is None:
                figures["bytes"] = round(text_bytes)
            if figures["documents"] is None and first.separator is not None:
                edge = 0 if first.separator_leads else source.whole.tokens - 1
                figures["documents"] = marks + int(source.whole.read(edge, edge + 1)[0] != first.separator)
    summary |= totals(summary["sources"])
    return digest.hexdigest()


def _lengths(stores: list[Store]) -> dict[str, float] | None:
    """Of the documents, in tokens."""
    tally: Counter[int] = Counter()
    for store in (store for store in stores if store.indexed):
        for lengths in store.document_lengths():
            values, counts = np.unique(lengths, return_counts=True)
            tally.update(dict(zip(values.tolist(), counts.tolist(), strict=True)))
    if not tally:
        return None
    values, counts = np.array(sorted(tally.items())).T
    reached = np.cumsum(counts)
    quantiles = {
        name: int(values[reached.searchsorted(share * reached[-1])]) for name, share in _QUANTILES.items()
    }
    return {**quantiles, "mean": float((values * counts).sum() / reached[-1])}


def _samples(source: Tokenised, cutter: Cutter, tokenizer: Tokenizer | None) -> list[dict[str, Any]]:
    rows = cutter.count(source.train, partial=True)
    chosen = sorted({rows * index // _SAMPLE_ROWS for index in range(_SAMPLE_ROWS)} if rows else ())
    batch = cutter.batch([(source.train, row) for row in chosen])
    samples = []
    for inputs, targets, length in zip(batch.inputs, batch.targets, batch.lengths.tolist(), strict=True):
        ids = inputs[:length].tolist() + [
            last for last in targets[length - 1 : length].tolist() if last != IGNORE_INDEX
        ]
        text = tokenizer.decode(ids, special=True) if tokenizer else " ".join(map(str, ids))
        samples.append(
            {"source": source.name, "text": text, "counted_targets": int((targets != IGNORE_INDEX).sum())}
        )
    return samples
