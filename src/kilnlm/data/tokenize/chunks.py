"""A source's records, hashed, deduplicated and grouped into chunks: the unit of work for the tokenizer."""

import json
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, islice
from tempfile import TemporaryFile
from typing import Any

from xxhash import xxh3_64, xxh3_64_intdigest

from kilnlm.data.readers.records import PIECE_CHARS, Conversation, Input, LongText, Skipped, TokenRow
from kilnlm.data.store.shards import ReadPosition
from kilnlm.data.store.skip_counts import SkipCounts
from kilnlm.data.tokenize.duplicates import SeenHashes

# A chunk ends at either limit. Shards end only where chunks do, so processes that share a cache must agree on
# both.
CHUNK_BYTES = 1 << 20
_CHUNK_DOCUMENTS = 1 << 14
_BYTES_PER_TOKEN_ID = 4  # the size of a pre-tokenized document is that of its ids as uint32

LongTextSplitter = Callable[[Iterator[str]], Iterator[tuple[str, str]]]
"""From the pieces of a long document to (context, fragment) pairs: see `split_long_text`."""


@dataclass
class Chunk:
    """Whole documents of one kind (text, token ids or conversations), or else one fragment of a long text."""

    texts: list[str] = field(default_factory=list)
    token_rows: list[TokenRow] = field(default_factory=list)
    conversations: list[Conversation] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)
    """The bytes of each document."""
    hashes: list[int] = field(default_factory=list)
    """One for each document that ends in this chunk."""
    context: str | None = None
    """For a fragment, the text just before it: empty for the first fragment. None for whole documents."""
    skipped: SkipCounts = field(default_factory=SkipCounts)
    resume_position: ReadPosition | None = None
    """Where the next chunk starts. None if that is inside a document."""
    source_fraction: float = 0.0
    """The fraction of the source that was read by the end of this chunk."""
    is_last: bool = False

    @property
    def is_fragment(self) -> bool:
        return self.context is not None


class SourceReader:
    """The inputs (files) of one source, read in order."""

    def __init__(self, inputs: Sequence[Input], max_documents: int | None) -> None:
        self.inputs = inputs
        self.max_documents = max_documents
        weights = [max(file.size, 1) for file in inputs]  # progress is measured in stored bytes
        self._input_offsets = [0, *accumulate(weights)]

    def source_fraction(self, input_index: int, input_fraction: float = 0.0) -> float:
        """The fraction of the source that lies before a point in one of its inputs."""
        done: float = self._input_offsets[input_index]
        if input_fraction:
            done += input_fraction * (self._input_offsets[input_index + 1] - done)
        return done / self._input_offsets[-1]

    def read_chunks(
        self, start: ReadPosition, stop_input: int, seen: SeenHashes | None, split_long_text: LongTextSplitter
    ) -> Generator[Chunk]:
        """The chunks from `start` up to input `stop_input`. With `seen`, duplicates are dropped.

        Starting at any chunk's `resume_position` gives the very chunks that followed it.
        """
        return _Chunker(self, start, seen, split_long_text).read_until(stop_input)


class _Chunker:
    """The state of one pass over a source."""

    def __init__(
        self,
        reader: SourceReader,
        start: ReadPosition,
        seen: SeenHashes | None,
        split_long_text: LongTextSplitter,
    ) -> None:
        self._reader = reader
        self._start = start
        self._seen = seen
        self._split_long_text = split_long_text
        self._input_index = start.input_index
        self._documents_kept = start.documents_kept
        self._chunk = Chunk()
        self._chunk_bytes = 0
        self._record_type: type | None = None

    def read_until(self, stop_input: int) -> Generator[Chunk]:
        records_read = self._start.records_read
        while self._input_index < stop_input and self._documents_kept != self._reader.max_documents:
            yield from self._read_input(self._reader.inputs[self._input_index], records_read)
            self._keep_warnings()
            self._input_index += 1
            records_read = 0
        # There is always a last chunk, though it may be empty.
        self._chunk.resume_position = ReadPosition(stop_input, 0, self._documents_kept)
        self._chunk.source_fraction = self._reader.source_fraction(stop_input)
        self._chunk.is_last = True
        yield self._chunk

    def _read_input(self, file: Input, records_read: int) -> Generator[Chunk]:
        max_documents = self._reader.max_documents
        with ExitStack() as stack:
            records = file.records()
            if isinstance(records, Generator):
                stack.enter_context(closing(records))
            deque(islice(records, records_read), maxlen=0)
            file.take_warnings()  # earlier chunks hold them
            for number, record in enumerate(records, start=records_read + 1):
                if isinstance(record, Skipped):
                    self._chunk.skipped.add(record.reason, [record.where])
                    self._chunk.skipped.skipped_bytes += record.size
                    continue
                if type(record) is not self._record_type:  # a chunk holds one kind of record
                    self._record_type = type(record)
                    if self._chunk.sizes:
                        yield self._finish_chunk(records_read=number - 1)

                if isinstance(record, str):
                    is_new = self._add_text(record)
                elif isinstance(record, TokenRow):
                    is_new = self._add_token_row(record)
                elif isinstance(record, Conversation):
                    is_new = self._add_conversation(record)
                else:
                    is_new = yield from self._add_long_text(record)
                if not is_new:
                    self._chunk.skipped.add("duplicate", [f"{file.name}, record {number}"])
                    continue

                self._documents_kept += 1
                if self._chunk_bytes >= CHUNK_BYTES or len(self._chunk.sizes) >= _CHUNK_DOCUMENTS:
                    yield self._finish_chunk(records_read=number)
                if self._documents_kept == max_documents:
                    return

    def _add_text(self, text: str) -> bool:
        """Returns False for a duplicate, as the other `_add` methods do."""
        content = text.encode()
        return self._add(self._chunk.texts, text, content, len(content))

    def _add_token_row(self, row: TokenRow) -> bool:
        content = row.ids.astype("<u4").tobytes()
        if row.loss_mask is not None:
            content += row.loss_mask.tobytes()
        return self._add(self._chunk.token_rows, row, content, _BYTES_PER_TOKEN_ID * len(row.ids))

    def _add_conversation(self, conversation: Conversation) -> bool:
        content = json.dumps(conversation.messages).encode()
        return self._add(
            self._chunk.conversations, conversation, content, len(conversation.as_text().encode())
        )

    def _add(self, documents: list[Any], document: object, content: bytes, size: int) -> bool:
        content_hash = xxh3_64_intdigest(content)
        if self._seen is not None and not self._seen.add(content_hash):
            return False
        documents.append(document)
        self._chunk.hashes.append(content_hash)
        self._chunk.sizes.append(size)
        self._chunk_bytes += len(content)
        return True

    def _add_long_text(self, document: LongText) -> Generator[Chunk, None, bool]:
        """Yields a chunk for each fragment but the last, which is left as the current chunk."""
        digest = xxh3_64()
        pieces = _hash_on_the_way(document.pieces, digest)
        with ExitStack() as stack:
            if self._seen is not None:
                # Whether it is a duplicate is known only at its end, so it waits in a temporary file.
                spool = stack.enter_context(TemporaryFile("w+", encoding="utf-8", newline=""))
                spool.writelines(pieces)
                if not self._seen.add(digest.intdigest()):
                    return False
                spool.seek(0)
                pieces = iter(partial(spool.read, PIECE_CHARS), "")
            for context, fragment in self._split_long_text(pieces):
                if self._chunk.texts:
                    yield self._finish_chunk(records_read=None)
                self._chunk.texts.append(fragment)
                self._chunk.sizes.append(len(fragment.encode()))
                self._chunk.context = context
        self._chunk.hashes.append(digest.intdigest())
        self._chunk_bytes = CHUNK_BYTES  # nothing joins a fragment
        return True

    def _keep_warnings(self) -> None:
        for message, where in self._reader.inputs[self._input_index].take_warnings():
            self._chunk.skipped.warnings.add(message, [where])

    def _finish_chunk(self, records_read: int | None) -> Chunk:
        """Start a new chunk and return the old one. `records_read` is None inside a document."""
        self._keep_warnings()
        chunk = self._chunk
        self._chunk = Chunk()
        self._chunk_bytes = 0
        if records_read is not None:
            chunk.resume_position = ReadPosition(self._input_index, records_read, self._documents_kept)
        input_fraction = self._reader.inputs[self._input_index].fraction_read()
        chunk.source_fraction = self._reader.source_fraction(self._input_index, input_fraction)
        if self._reader.max_documents:
            chunk.source_fraction = max(
                chunk.source_fraction, self._documents_kept / self._reader.max_documents
            )
        return chunk


def _hash_on_the_way(pieces: Iterator[str], digest: xxh3_64) -> Iterator[str]:
    for piece in pieces:
        digest.update(piece.encode())
        yield piece
