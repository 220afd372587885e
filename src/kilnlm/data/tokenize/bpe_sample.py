"""The text that `bpe:N` learns from: an even sample of the training data, without the validation data."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np

from kilnlm.config.data import FIRST_PIPELINE_VERSION, DataConfig
from kilnlm.data.source_files import SourceFiles, split_rule_of
from kilnlm.data.store.shards import ReadPosition
from kilnlm.data.store.validation_split import (
    MIN_HEAD_BYTES,
    HashSelection,
    SplitMethod,
    SplitRule,
    hash_selects_validation,
)
from kilnlm.data.tokenize.chunks import Chunk, SourceReader
from kilnlm.data.tokenize.duplicates import SeenHashes


class SamplePlan(NamedTuple):
    """How one source is sampled."""

    sample_bytes: int
    max_bytes_read: int
    excerpt_chars: int
    """Long documents are sampled in parts, so that one of them cannot fill the sample."""


def take_sample(source: SourceFiles, data: DataConfig, plan: SamplePlan) -> list[str]:
    """A tokenizer that had seen the validation text would compress it better, which flatters bits per byte."""
    rule = split_rule_of(source, data, data.layout)
    sample = _TextSample(plan, rule)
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
            if sample.bytes_read > plan.max_bytes_read:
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
    document: int
    """Its document's index on that side."""


class _TextSample:
    """An even sample of a text of unknown length: every n-th excerpt, with n doubling as it fills."""

    def __init__(self, plan: SamplePlan, rule: SplitRule) -> None:
        # Halving at 4/3 of the target leaves 2/3, so the sample ends within a third of the target.
        self._max_chars = plan.sample_bytes * 4 // 3
        self._excerpt_chars = plan.excerpt_chars
        self._rule = rule
        self._excerpts: list[_Excerpt] = []
        self._sampled_chars = 0
        self._excerpts_read = 0
        self._stride = 1
        self._bytes_read = {False: 0, True: 0}
        """By whether the hash selects the document for validation."""
        self._documents_read = {False: 0, True: 0}
        self._head_methods: set[SplitMethod] = set()
        """Those that a stream might choose. Its head may end at any chunk."""

    @property
    def bytes_read(self) -> int:
        return sum(self._bytes_read.values())

    def add(self, chunk: Chunk) -> None:
        if chunk.is_fragment:
            self._add_text(chunk.texts[0], chunk.sizes[0], is_val_by_hash=False)
            self._documents_read[False] += len(chunk.hashes)
        elif texts := chunk.texts or [conversation.as_text() for conversation in chunk.conversations]:
            selected = hash_selects_validation(np.array(chunk.hashes, np.uint64), self._rule.val_fraction)
            for text, size, is_val_by_hash in zip(texts, chunk.sizes, selected.tolist(), strict=True):
                self._add_text(text, size, is_val_by_hash)
                self._documents_read[is_val_by_hash] += 1
        if self.bytes_read > MIN_HEAD_BYTES and self._rule.pipeline_version > FIRST_PIPELINE_VERSION:
            self._head_methods.add(self._choose_method(is_whole_source=False))
        while self._sampled_chars > self._max_chars and len(self._excerpts) > 1:
            self._stride *= 2
            self._excerpts = [excerpt for excerpt in self._excerpts if excerpt.number % self._stride == 0]
            self._sampled_chars = sum(len(excerpt.text) for excerpt in self._excerpts)

    def _add_text(self, text: str, text_bytes: int, is_val_by_hash: bool) -> None:
        position = self._bytes_read[is_val_by_hash]
        text_end = position + text_bytes
        for start in range(0, len(text), self._excerpt_chars):
            excerpt = text[start : start + self._excerpt_chars]
            position += text_bytes if len(excerpt) == len(text) else len(excerpt.encode())
            if self._excerpts_read % self._stride == 0:
                end_byte = text_end if self._rule.whole_documents else position
                document = self._documents_read[is_val_by_hash]
                self._excerpts.append(
                    _Excerpt(self._excerpts_read, excerpt, is_val_by_hash, end_byte, document)
                )
                self._sampled_chars += len(excerpt)
            self._excerpts_read += 1
        self._bytes_read[is_val_by_hash] = position

    def texts_without_validation(self, read_to_end: bool) -> list[str]:
        """Mirrors `split_source`, which cannot run before there are tokens.

        Where it is not known which method will be used, what each of them takes is left out.
        """
        methods = {self._choose_method(is_whole_source=True)} | (self._head_methods - {"tail"})
        if not read_to_end:
            methods |= {"document", "tail"}
        lengths = self._documents_read if self._rule.whole_documents else self._bytes_read
        stretches = {
            side: self._rule.stretches(length, is_whole_source=True) if "stretches" in methods else []
            for side, length in lengths.items()
        }
        tail_bytes = int(self.bytes_read * self._rule.val_fraction) if "tail" in methods else 0

        texts = []
        for excerpt in self._excerpts:
            if excerpt.is_val_by_hash and "document" in methods:
                continue
            # The tail is measured with the documents that the hash selected put first.
            tail_start = (
                self.bytes_read - tail_bytes - (0 if excerpt.is_val_by_hash else self._bytes_read[True])
            )
            held_out = stretches[excerpt.is_val_by_hash]
            if not self._rule.whole_documents:
                texts += _cut_out(excerpt, held_out, tail_start)
            elif excerpt.end_byte <= tail_start and not _overlapping(
                held_out, excerpt.document, excerpt.document + 1
            ):
                texts.append(excerpt.text)
        return texts

    def _choose_method(self, *, is_whole_source: bool) -> SplitMethod:
        documents = self._documents_read
        selection = HashSelection(
            self._bytes_read[True], self.bytes_read, documents[True], sum(documents.values())
        )
        return self._rule.choose_method(selection, is_whole_source=is_whole_source)


def _overlapping(stretches: list[tuple[int, int]], start: int, stop: int) -> list[tuple[int, int]]:
    first = bisect_right(stretches, start, key=lambda stretch: stretch[1])
    return stretches[first : bisect_left(stretches, stop, key=lambda stretch: stretch[0])]


def _cut_out(excerpt: _Excerpt, stretches: list[tuple[int, int]], tail_start: int) -> list[str]:
    """The parts of the excerpt that lie outside the stretches, and before the tail."""
    if not stretches and excerpt.end_byte <= tail_start:
        return [excerpt.text]
    content = excerpt.text.encode()
    start_byte = excerpt.end_byte - len(content)
    content = content[: max(0, tail_start - start_byte)]
    parts = []
    position = 0
    for start, stop in _overlapping(stretches, start_byte, excerpt.end_byte):
        parts.append(content[position : max(0, start - start_byte)])
        position = stop - start_byte
    parts.append(content[position:])
    return [part.decode(errors="ignore") for part in parts if part]
