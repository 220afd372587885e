"""The run's tokenizer: loaded, or for `bpe:N` trained on a sample of the training text and cached."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np
from filelock import FileLock

from kilnlm.config.data import DataConfig
from kilnlm.config.values import parse_count
from kilnlm.data.source_files import SourceFiles, find_source_files
from kilnlm.data.store.shards import ReadPosition
from kilnlm.data.store.validation_split import (
    effective_val_fraction,
    hash_selects_validation,
    is_near_requested_size,
    stream_head_bytes,
)
from kilnlm.data.tokenize.cache import cache_folder, explain_write_errors, use_entry
from kilnlm.data.tokenize.chunks import Chunk, SourceReader
from kilnlm.data.tokenize.duplicates import SeenHashes
from kilnlm.data.tokenize.encoding import limit_tokenizer_threads
from kilnlm.runtime import console
from kilnlm.runtime.errors import UserError
from kilnlm.runtime.files import atomic_folder, remove_unfinished
from kilnlm.tokenizers import Tokenizer, has_tokenizer, load_tokenizer
from kilnlm.tokenizers.byte_level import MIN_BPE_VOCAB_SIZE, train_bpe

# These decide the sample, and so the tokenizer that a given text yields. The cache key does not cover them.
_SAMPLE_BYTES_PER_VOCAB_ENTRY = 1500
_MIN_SAMPLE_BYTES = 4_000_000
_MAX_SAMPLE_BYTES = 64_000_000
_BYTES_READ_PER_BYTE_SAMPLED = 16
_EXCERPT_CHARS = 1 << 14  # long documents are sampled in parts, so that one of them cannot fill the sample

_PATHS_IN_DESCRIPTION = 3


def resolve_tokenizer(spec: str, data: DataConfig) -> Tokenizer:
    limit_tokenizer_threads(data.workers)
    kind, _, size = spec.partition(":")
    if kind != "bpe":
        return load_tokenizer(spec)
    try:
        vocab_size = parse_count(size)
    except ValueError:
        vocab_size = 0
    if vocab_size < MIN_BPE_VOCAB_SIZE:
        raise UserError(
            f"--tokenizer {spec} needs a vocabulary size of at least {MIN_BPE_VOCAB_SIZE} (the bytes and EOS), "
            "as in bpe:8192."
        )
    sources = find_source_files(data, validation=False)
    if not sources:
        raise UserError(f"--tokenizer {spec} is trained on the training text. Name that with --data.")
    for source in sources:
        if not source.is_text:
            raise UserError(
                f"--tokenizer {spec} is trained on text, but {source.options.path} holds token ids. "
                "Name the tokenizer that made them."
            )
    tokenizer = _load_or_train_bpe(vocab_size, sources, data)
    if tokenizer.vocab_size < vocab_size:
        console.say(
            f"The text has too few repeated pairs for {spec}: the vocabulary size is {tokenizer.vocab_size:,}."
        )
    return tokenizer


def _load_or_train_bpe(vocab_size: int, sources: list[SourceFiles], data: DataConfig) -> Tokenizer:
    weights = data.weights or [source.options.weight or 1.0 for source in sources]
    cache_key = [
        [vocab_size, weights, effective_val_fraction(data), data.drop_duplicates, data.layout == "rows"],
        stream_head_bytes(data) if data.stream else False,
        [[source.changed_read_options(), [file.stamp for file in source.inputs]] for source in sources],
    ]
    cache = cache_folder(data.cache_dir)
    paths = ", ".join(source.options.path for source in sources[:_PATHS_IN_DESCRIPTION])
    with use_entry(cache, "tokenizer", cache_key, f"bpe:{vocab_size} trained on {paths}") as entry:
        folder = entry / "tokenizer"
        with explain_write_errors(cache), FileLock(entry / "lock"):  # one rank trains, and the others wait
            if not has_tokenizer(folder):
                tokenizer = _train_on_sample(vocab_size, sources, weights, data)
                remove_unfinished(entry)
                with atomic_folder(folder) as draft:
                    tokenizer.save(draft)
        return load_tokenizer(str(folder))


def _train_on_sample(
    vocab_size: int, sources: list[SourceFiles], weights: list[float], data: DataConfig
) -> Tokenizer:
    sample_bytes = min(max(vocab_size * _SAMPLE_BYTES_PER_VOCAB_ENTRY, _MIN_SAMPLE_BYTES), _MAX_SAMPLE_BYTES)
    texts = []
    for source, weight in zip(sources, weights, strict=True):
        texts += sample_training_text(source, data, int(sample_bytes * weight / sum(weights)))
    size = console.format_bytes(sum(len(text.encode()) for text in texts))
    console.say(
        f"Training a BPE tokenizer with a vocabulary size of {vocab_size:,} on {size} of the training text."
    )
    return train_bpe(texts, vocab_size, mark_aware=False)


def sample_training_text(source: SourceFiles, data: DataConfig, sample_bytes: int) -> list[str]:
    """Up to about `sample_bytes` of text, evenly from the first part of the source, without validation data.

    A tokenizer that had seen the validation text would compress it better, which flatters bits per byte.
    """
    if data.stream:
        max_bytes_read = stream_head_bytes(data)
    else:
        max_bytes_read = max(sample_bytes * _BYTES_READ_PER_BYTE_SAMPLED, _MIN_SAMPLE_BYTES)
    sample = _TextSample(sample_bytes, effective_val_fraction(data), whole_documents=data.layout == "rows")
    read_to_end = False
    with ExitStack() as stack:
        seen = None
        if data.drop_duplicates:
            seen = SeenHashes()
            stack.callback(seen.close)
        reader = SourceReader(source.inputs, source.options.max_rows)
        chunks = reader.read_chunks(ReadPosition(0), len(source.inputs), seen, _split_anywhere)
        stack.callback(chunks.close)
        for chunk in chunks:
            sample.add(chunk)
            read_to_end = chunk.is_last
            if sample.bytes_read > max_bytes_read:
                break
    return sample.texts_without_validation(read_to_end)


def _split_anywhere(pieces: Iterator[str]) -> Iterator[tuple[str, str]]:
    """There is no tokenizer yet whose ids a cut could change."""
    for piece in pieces:
        yield "", piece


class _Excerpt(NamedTuple):
    number: int
    """Among all excerpts, sampled or not."""
    text: str
    is_val_by_hash: bool
    end_byte: int
    """Where it ends on its side of the hash split; with `whole_documents`, where its document ends."""


class _TextSample:
    """An even sample of a text of unknown length: every n-th excerpt, with n doubling as it fills."""

    def __init__(self, sample_bytes: int, val_fraction: float, *, whole_documents: bool) -> None:
        # Halving at 4/3 of the target leaves 2/3, so the sample ends within a third of the target.
        self._max_chars = sample_bytes * 4 // 3
        self._val_fraction = val_fraction
        self._whole_documents = whole_documents
        self._excerpts: list[_Excerpt] = []
        self._sampled_chars = 0
        self._excerpts_read = 0
        self._stride = 1
        self._bytes_read = {False: 0, True: 0}
        """By whether the hash selects the document for validation."""

    @property
    def bytes_read(self) -> int:
        return sum(self._bytes_read.values())

    def add(self, chunk: Chunk) -> None:
        if chunk.is_fragment:
            self._add_text(chunk.texts[0], chunk.sizes[0], is_val_by_hash=False)
        elif chunk.texts:
            selected = hash_selects_validation(np.array(chunk.hashes, np.uint64), self._val_fraction)
            for text, size, is_val_by_hash in zip(chunk.texts, chunk.sizes, selected.tolist(), strict=True):
                self._add_text(text, size, is_val_by_hash)
        while self._sampled_chars > self._max_chars and len(self._excerpts) > 1:
            self._stride *= 2
            self._excerpts = [excerpt for excerpt in self._excerpts if excerpt.number % self._stride == 0]
            self._sampled_chars = sum(len(excerpt.text) for excerpt in self._excerpts)

    def _add_text(self, text: str, text_bytes: int, is_val_by_hash: bool) -> None:
        position = self._bytes_read[is_val_by_hash]
        text_end = position + text_bytes
        for start in range(0, len(text), _EXCERPT_CHARS):
            excerpt = text[start : start + _EXCERPT_CHARS]
            position += text_bytes if len(excerpt) == len(text) else len(excerpt.encode())
            if self._excerpts_read % self._stride == 0:
                end_byte = text_end if self._whole_documents else position
                self._excerpts.append(_Excerpt(self._excerpts_read, excerpt, is_val_by_hash, end_byte))
                self._sampled_chars += len(excerpt)
            self._excerpts_read += 1
        self._bytes_read[is_val_by_hash] = position

    def texts_without_validation(self, read_to_end: bool) -> list[str]:
        """Mirrors `choose_split`, which cannot run before there are tokens.

        Unless the whole source was read, it is not known whether the hash or the tail will be used, so both
        are left out.
        """
        hash_val_bytes = self._bytes_read[True]
        hash_split_fits = is_near_requested_size(hash_val_bytes, self.bytes_read, self._val_fraction)
        may_split_by_hash = hash_split_fits or not read_to_end
        may_split_tail = not hash_split_fits or not read_to_end
        tail_start = self.bytes_read
        if may_split_tail:
            tail_start -= int(self.bytes_read * self._val_fraction)

        texts = []
        for excerpt in self._excerpts:
            if excerpt.is_val_by_hash and may_split_by_hash:
                continue
            # The tail is measured with the documents that the hash selected put first.
            end_byte = excerpt.end_byte if excerpt.is_val_by_hash else hash_val_bytes + excerpt.end_byte
            bytes_in_tail = end_byte - tail_start
            if bytes_in_tail <= 0:
                texts.append(excerpt.text)
            elif not self._whole_documents:
                texts.append(excerpt.text.encode()[:-bytes_in_tail].decode(errors="ignore"))
        return texts
