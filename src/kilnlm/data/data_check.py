"""The data check of `kilnlm prepare`: statistics from a pass over all tokens, and decoded samples."""

import hashlib
from collections import Counter
from itertools import groupby
from typing import Any

import numpy as np

from kilnlm.data.sampling.batch import IGNORE_INDEX
from kilnlm.data.sampling.packing import SequencePacker
from kilnlm.data.store.token_store import TokenStore
from kilnlm.data.store.tokenized_source import TokenizedSource, sum_statistics
from kilnlm.data.text_sample import check_for_cleaning, sample_passages
from kilnlm.data.tokenize.duplicates import count_duplicates
from kilnlm.data.tokenizer_fit import bytes_per_token_by_script, token_pieces
from kilnlm.runtime import console, notices
from kilnlm.tokenizers import Tokenizer

_SAMPLES_PER_SOURCE = 3
_MAX_SAMPLES = 12
_PROGRESS_BAR_MIN_TOKENS = 200_000_000  # a smaller pass is over too soon to need one
_QUANTILES = {"min": 0.0, "median": 0.5, "p90": 0.9, "p99": 0.99, "max": 1.0}


def check_data(
    summary: dict[str, Any],
    train_sources: list[TokenizedSource],
    val_sources: list[TokenizedSource],
    packer: SequencePacker,
    tokenizer: Tokenizer | None,
) -> dict[str, Any]:
    """`summary`, from `Corpus.summary`, completed to what `kilnlm prepare --json` prints."""
    all_sources = train_sources + val_sources
    digest, used_ids = _scan_tokens(all_sources, summary, packer.vocab_size, tokenizer)
    for source, statistics in zip(all_sources, summary["sources"], strict=True):
        statistics["bytes_per_token"] = statistics["bytes"] and statistics["bytes"] / statistics["tokens"]
        statistics["text_sample"] = _check_text_sample(source, tokenizer) if tokenizer else None
    summary = summary | sum_statistics(summary["sources"])
    text_bytes = summary["bytes"]

    train = TokenStore.concatenate(source.train for source in train_sources)
    val_stores = [source.val for source in train_sources] + [source.store for source in val_sources]
    duplicates = validation_in_training = None
    if any(source.shards for source in train_sources):  # token files have no document hashes
        # A document that a tail split cuts in two is counted where it ends, in the validation data.
        duplicates, validation_in_training = count_duplicates(train, TokenStore.concatenate(val_stores))

    # Without conversations, the sources are packed as one.
    packed = [source.train for source in train_sources] if train.has_conversations else [train]
    num_sequences = sum(map(packer.count_sequences, packed))
    if train_sources and num_sequences == 0:
        notices.warn(
            f"The data is too little to train on: less than one sequence of {packer.seq_len:,} tokens."
        )
    wastes = list(map(packer.count_waste, packed))
    inputs = sum(packer.count_sequences(store) * packer.mean_sequence_length(store) for store in packed)

    samples = []
    for source in train_sources or val_sources:
        samples += _decode_samples(source, packer, tokenizer)
    return summary | {
        "digest": digest,
        "bytes_per_token": text_bytes / summary["tokens"] if text_bytes else text_bytes,
        "vocabulary": {"size": tokenizer.vocab_size, "used": used_ids} if tokenizer else None,
        "lengths": _document_length_statistics([source.store for source in all_sources]),
        "duplicates": duplicates,
        "validation_in_training": validation_in_training,
        "seq_len": packer.seq_len,
        "rows": num_sequences,
        "cut_rows": sum(waste.truncated_documents for waste in wastes),
        "unused_tokens": sum(waste.unused_tokens for waste in wastes),
        "padding": 1 - inputs / (num_sequences * packer.seq_len) if num_sequences else 0.0,
        "samples": samples[:_MAX_SAMPLES],
    }


def _check_text_sample(source: TokenizedSource, tokenizer: Tokenizer) -> dict[str, Any]:
    passages = sample_passages(source.store, tokenizer)
    findings = {} if source.store.has_conversations else check_for_cleaning(source.name, passages)
    return findings | {
        "scripts": bytes_per_token_by_script(passages, tokenizer),
        "pieces": token_pieces(passages[len(passages) // 2], tokenizer) if passages else [],
    }


def _scan_tokens(
    sources: list[TokenizedSource], summary: dict[str, Any], vocab_size: int, tokenizer: Tokenizer | None
) -> tuple[str, int]:
    """The SHA-256 of all token ids in source order, as uint32, and how many of the tokenizer's ids occur.

    The same pass checks every id of the token files, and fills in the bytes and documents of those sources in
    `summary` that could not tell them without it.
    """
    digest = hashlib.sha256()
    total_tokens = summary["tokens"]
    tokens_done = 0
    is_used = np.zeros(tokenizer.vocab_size if tokenizer else 0, bool)
    with console.progress("Checking") as show_progress:
        for source, statistics in zip(sources, summary["sources"], strict=True):
            separator_id = source.store.segments[0].separator_id
            byte_lengths = None
            if statistics["bytes"] is None and tokenizer is not None:
                byte_lengths = tokenizer.byte_lengths()
            position = num_separators = 0
            text_bytes = 0.0
            for token_ids in source.iter_in_source_order():
                digest.update(token_ids.astype("<u4").data)
                if not source.shards:
                    source.store.check_token_ids(position, token_ids, vocab_size)
                    num_separators += int(np.count_nonzero(token_ids == separator_id))
                if byte_lengths is not None:
                    text_bytes += byte_lengths[token_ids[token_ids < len(byte_lengths)]].sum()
                is_used[token_ids[token_ids < len(is_used)]] = True
                position += len(token_ids)
                tokens_done += len(token_ids)
                if total_tokens > _PROGRESS_BAR_MIN_TOKENS:
                    show_progress(tokens_done / total_tokens, f"{console.format_count(tokens_done)} tokens")
            if byte_lengths is not None:
                statistics["bytes"] = round(text_bytes)
            if statistics["documents"] is None and separator_id is not None:
                statistics["documents"] = _count_documents(source.store, num_separators)
    return digest.hexdigest(), int(is_used.sum())


def _count_documents(store: TokenStore, num_separators: int) -> int:
    """One for each separator, and one more if the data starts without a BOS or ends without an EOS."""
    segment = store.segments[0]
    edge = 0 if segment.separator_is_bos else store.num_tokens - 1
    has_separator_at_edge = store.read(edge, edge + 1)[0] == segment.separator_id
    return num_separators if has_separator_at_edge else num_separators + 1


def _document_length_statistics(stores: list[TokenStore]) -> dict[str, float] | None:
    """In tokens. They come from a histogram, so the memory does not grow with the number of documents."""
    histogram: Counter[int] = Counter()
    for store in stores:
        if not store.has_document_index:
            continue
        for block in store.iter_document_lengths():
            lengths, counts = np.unique(block, return_counts=True)
            histogram.update(dict(zip(lengths.tolist(), counts.tolist(), strict=True)))
    if not histogram:
        return None
    lengths, counts = np.array(sorted(histogram.items())).T
    cumulative_counts = np.cumsum(counts)
    num_documents = cumulative_counts[-1]
    quantiles = {
        name: int(lengths[cumulative_counts.searchsorted(quantile * num_documents)])
        for name, quantile in _QUANTILES.items()
    }
    return {**quantiles, "mean": float((lengths * counts).sum() / num_documents)}


def _decode_samples(
    source: TokenizedSource, packer: SequencePacker, tokenizer: Tokenizer | None
) -> list[dict[str, Any]]:
    """A few sequences as the model gets them, special tokens included."""
    num_sequences = packer.count_sequences(source.train, drop_last=False)
    if num_sequences == 0:
        return []
    indices = sorted({num_sequences * number // _SAMPLES_PER_SOURCE for number in range(_SAMPLES_PER_SOURCE)})
    batch = packer.read_batch([(source.train, index) for index in indices])
    samples = []
    for inputs, targets, length in zip(batch.inputs, batch.targets, batch.lengths.tolist(), strict=True):
        token_ids = inputs[:length].tolist()
        if length > 0 and targets[length - 1] != IGNORE_INDEX:
            token_ids.append(int(targets[length - 1]))
        text = tokenizer.decode(token_ids, special=True) if tokenizer else " ".join(map(str, token_ids))
        counted_targets = int((targets != IGNORE_INDEX).sum())
        samples.append({"source": source.name, "text": text, "counted_targets": counted_targets})
        if tokenizer and source.store.has_loss_mask:
            is_learnt = [False, *(targets != IGNORE_INDEX).tolist()]
            samples[-1]["spans"] = _decode_spans(token_ids, is_learnt[: len(token_ids)], tokenizer)
    return samples


def _decode_spans(token_ids: list[int], is_learnt: list[bool], tokenizer: Tokenizer) -> list[dict[str, Any]]:
    """The text in runs of tokens that are in the loss, and of those that are not."""
    spans, stop, shown = [], 0, 0
    for learnt, run in groupby(is_learnt):
        stop += len(list(run))
        text = tokenizer.decode(token_ids[:stop], special=True)  # a run alone may lose its first space
        spans.append({"text": text[shown:], "learnt": learnt})
        shown = len(text)
    return spans
