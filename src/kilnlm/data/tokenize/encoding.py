"""Chunks of documents to token ids with BOS and EOS, on several threads."""

import os
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from kilnlm.config.data import FIRST_PIPELINE_VERSION, DataConfig
from kilnlm.data.readers.records import TokenRow
from kilnlm.data.tokenize.chunks import Chunk
from kilnlm.data.tokenize.conversation_encoding import ConversationEncoder
from kilnlm.data.tokenize.long_text import split_long_text
from kilnlm.runtime import notices
from kilnlm.runtime.errors import UserError
from kilnlm.runtime.system import host
from kilnlm.tokenizers import Tokenizer
from kilnlm.tokenizers.base import BulkEncoder
from kilnlm.tokenizers.chat_template import Rendered

# The tokenizer libraries spread each chunk over all cores themselves; these threads only keep them fed.
_MAX_CHUNKS_IN_FLIGHT = 4


@dataclass(frozen=True)
class ChunkTokens:
    token_ids: NDArray[np.integer]
    """Of the chunk's documents end to end, BOS and EOS included."""
    lengths: NDArray[np.int64]
    """The tokens of each document, or of the one fragment."""
    loss_mask: NDArray[np.bool_] | None = None
    """Where the data has labels: whether each token counts as a target."""


class ChunkEncoder:
    def __init__(
        self, tokenizer: Tokenizer | None, data: DataConfig, conversations: ConversationEncoder | None = None
    ) -> None:
        self._tokenizer = tokenizer
        self._conversations = conversations
        self._parse_special_tokens = data.parse_special_tokens
        self._heeds_marks_in_text = (
            data.parse_special_tokens and data.pipeline_version > FIRST_PIPELINE_VERSION
        )
        """Whether a document that brings its own BOS or EOS gets no second one."""
        self._workers = data.workers
        self._bos_id: int | None = None
        self._eos_id: int | None = None
        if tokenizer is not None and data.marks != "none":
            self._eos_id = tokenizer.eos_id
            # Where BOS and EOS are one id, as in GPT-2, one between two documents is enough.
            if data.marks == "bos_eos" and tokenizer.bos_id != tokenizer.eos_id:
                self._bos_id = tokenizer.bos_id
                if self._bos_id is None:
                    notices.warn("data.marks is bos_eos, but the tokenizer has no BOS. Only EOS is added.")

    @property
    def cache_key(self) -> list[object]:
        """All that the token ids depend on, besides the text."""
        if self._conversations:
            return self._conversations.cache_key
        fingerprint = None if self._tokenizer is None else self._tokenizer.fingerprint
        parsing = "marks once" if self._heeds_marks_in_text else self._parse_special_tokens
        return [fingerprint, self._bos_id, self._eos_id, parsing]

    def split_long_text(self, pieces: Iterator[str]) -> Iterator[tuple[str, str]]:
        parsing_encoder = self._bulk_encoder if self._heeds_marks_in_text else None
        return split_long_text(pieces, self._require_tokenizer(), parsing_encoder)

    def encode_chunks(
        self, chunks: Iterator[Chunk], source_name: str
    ) -> Generator[tuple[Chunk, ChunkTokens]]:
        """In order. Chunks are encoded in the background while the next ones are read."""
        num_threads = min(self._workers or host.within_cpu_quota(os.cpu_count() or 1), _MAX_CHUNKS_IN_FLIGHT)
        in_flight: deque[tuple[Chunk, Future[ChunkTokens]]] = deque()
        with ThreadPoolExecutor(num_threads, "kilnlm-encode") as pool:
            for chunk in chunks:
                if chunk.sizes and bool(chunk.conversations) != bool(self._conversations):
                    raise UserError(
                        f"{source_name} holds both conversations and other data. Give each its own --data."
                    )
                if self._conversations:
                    rendered = self._conversations.render(chunk)
                    tokens = pool.submit(_encode_conversations, rendered, self._conversations, source_name)
                elif chunk.texts:
                    tokens = pool.submit(self._encode_texts, chunk, self._bulk_encoder)
                else:
                    tokens = pool.submit(_join_token_rows, chunk.token_rows, source_name)
                in_flight.append((chunk, tokens))
                allowed_in_flight = 0 if chunk.is_last else num_threads
                while len(in_flight) > allowed_in_flight:
                    oldest, tokens = in_flight.popleft()
                    yield oldest, tokens.result()

    def _require_tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise UserError("The data holds text, which needs a tokenizer. Name one with --tokenizer.")
        return self._tokenizer

    @cached_property
    def _bulk_encoder(self) -> BulkEncoder:
        limit_tokenizer_threads(self._workers)
        return self._require_tokenizer().bulk_encoder(parse_special=self._parse_special_tokens)

    def _encode_texts(self, chunk: Chunk, encode: BulkEncoder) -> ChunkTokens:
        # Of a long document, only the first fragment takes BOS, and only the last one EOS.
        bos_id = None if chunk.context else self._bos_id
        eos_id = self._eos_id if chunk.hashes else None
        texts = chunk.texts
        if self._heeds_marks_in_text and eos_id is not None:
            # The line break that ends a file would stand between the document's own EOS and a second one.
            eos = self._require_tokenizer().decode([eos_id], special=True)
            texts = [text.rstrip() if text.rstrip().endswith(eos) else text for text in texts]
        try:
            if chunk.context:
                token_ids = _encode_after_context(chunk.context, texts[0], encode)
                lengths = np.array([len(token_ids)])
            else:
                token_ids, offsets = encode(texts)
                lengths = np.diff(offsets)
        except Exception as error:  # `tokenizers` raises nothing narrower
            if type(error) is not Exception:
                raise
            raise UserError(
                f"The tokenizer cannot encode this text: {error}. Choose another --tokenizer."
            ) from None

        tokens = ChunkTokens(token_ids, lengths)
        if eos_id is not None:
            tokens = self._add_mark(tokens, eos_id, at_end=True)
        if bos_id is not None:
            tokens = self._add_mark(tokens, bos_id, at_end=False)
        return tokens

    def _add_mark(self, tokens: ChunkTokens, mark_id: int, *, at_end: bool) -> ChunkTokens:
        """Put BOS before each document, or EOS after it."""
        ends = np.cumsum(tokens.lengths)
        positions = ends if at_end else ends - tokens.lengths
        lacks_mark = np.ones(len(positions), bool)
        if self._heeds_marks_in_text:
            has_tokens = tokens.lengths > 0
            outermost = positions - 1 if at_end else positions
            lacks_mark[has_tokens] = tokens.token_ids[outermost[has_tokens]] != mark_id
        token_ids = np.insert(tokens.token_ids, positions[lacks_mark], mark_id)
        return ChunkTokens(token_ids, tokens.lengths + lacks_mark)


def limit_tokenizer_threads(workers: int) -> None:
    """`tokenizers` and `fastokens` size their thread pools from the environment, once per process."""
    if workers:
        os.environ.update(RAYON_NUM_THREADS=str(workers), FASTOKENS_BPE_THREADS=str(workers))


def _encode_after_context(context: str, fragment: str, encode: BulkEncoder) -> NDArray[np.uint32]:
    token_ids, offsets = encode([context, context + fragment])
    context_length = offsets[1]
    with_context = token_ids[context_length:]
    return with_context[context_length:]


def _encode_conversations(
    rendered: list[Rendered], encoder: ConversationEncoder, source_name: str
) -> ChunkTokens:
    return _join_token_rows([TokenRow(*one) for one in encoder.template.encode(rendered)], source_name)


def _join_token_rows(rows: list[TokenRow], source_name: str) -> ChunkTokens:
    """Pre-tokenized documents are taken as they are, with no BOS or EOS added."""
    token_ids = np.concatenate([np.empty(0, np.int64), *(row.ids for row in rows)])
    not_uint32 = token_ids[(token_ids < 0) | (token_ids >= 2**32)]
    if len(not_uint32):
        raise UserError(
            f"{source_name} holds {not_uint32[0]} as a token id. Fix the data: -100 belongs in the labels only."
        )
    loss_mask = None
    if any(row.loss_mask is not None for row in rows):
        masks = [np.ones(len(row.ids), bool) if row.loss_mask is None else row.loss_mask for row in rows]
        loss_mask = np.concatenate(masks)
    lengths = np.array([len(row.ids) for row in rows], np.int64)
    return ChunkTokens(token_ids, lengths, loss_mask)
