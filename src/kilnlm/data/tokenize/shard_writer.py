"""Collecting encoded chunks into one shard, sorted into its training and validation sections."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from kilnlm.data.store.shards import SectionBuffer, ShardInfo, token_dtype, write_shard
from kilnlm.data.store.skip_counts import SkipCounts
from kilnlm.data.store.validation_split import hash_selects_validation
from kilnlm.data.tokenize.chunks import Chunk
from kilnlm.data.tokenize.encoding import ChunkTokens


class ShardWriter:
    def __init__(self, val_fraction: float, unfinished_tokens: int = 0) -> None:
        self.input_bytes = 0
        self.unfinished_tokens = unfinished_tokens
        """The tokens so far of a long document that has not ended, perhaps from earlier shards."""
        self._val_fraction = val_fraction
        self._train = SectionBuffer()
        self._val = SectionBuffer()
        self._val_positions: list[NDArray[np.int64]] = []
        self._hashes: list[int] = []
        self._skipped = SkipCounts()
        self._max_token_id = 0
        self._has_labels = False
        self._is_text = True
        self._last_chunk = Chunk()

    def add(self, chunk: Chunk, tokens: ChunkTokens) -> None:
        self._last_chunk = chunk
        self.input_bytes += sum(chunk.sizes)
        self._hashes += chunk.hashes
        self._skipped.update(chunk.skipped)
        self._max_token_id = max(self._max_token_id, int(tokens.token_ids.max(initial=0)))
        if tokens.loss_mask is not None:
            self._has_labels = True
        if chunk.token_rows:
            self._is_text = False

        hashes = np.array(chunk.hashes, np.uint64)
        is_val = hash_selects_validation(hashes, self._val_fraction)
        if chunk.is_fragment:
            # A long document's hash is known only at its end, when the rest is already written for training.
            is_val = np.array([False])
        train_lengths = np.where(is_val, 0, tokens.lengths)
        self._val_positions.append(self._train.num_tokens + np.cumsum(train_lengths)[is_val])
        self._add_to_section(self._train, ~is_val, chunk, tokens, hashes)
        self._add_to_section(self._val, is_val, chunk, tokens, hashes)

        if chunk.resume_position is None:
            self.unfinished_tokens += len(tokens.token_ids)
        else:
            self.unfinished_tokens = 0

    def _add_to_section(
        self,
        section: SectionBuffer,
        selected: NDArray[np.bool_],
        chunk: Chunk,
        tokens: ChunkTokens,
        hashes: NDArray[np.uint64],
    ) -> None:
        """`selected` has one entry for each document of the chunk, or one for its fragment."""
        if not selected.any():
            return
        selected_tokens = slice(None) if selected.all() else np.repeat(selected, tokens.lengths)
        # Narrowed at once, which halves the memory that a shard takes until it is written.
        token_ids = tokens.token_ids[selected_tokens].astype(token_dtype(self._max_token_id))
        section.token_ids.append(token_ids)
        if tokens.loss_mask is None:  # a later chunk may have labels. Until then this takes no memory
            section.loss_mask.append(np.broadcast_to(True, token_ids.shape))
        else:
            section.loss_mask.append(tokens.loss_mask[selected_tokens])

        if len(hashes):  # documents end in this chunk
            lengths = tokens.lengths[selected]
            section.document_ends.append(section.num_tokens + np.cumsum(lengths))
            section.document_hashes.append(hashes[selected])
            longest = self.unfinished_tokens + int(lengths.max())
            section.max_document_length = max(section.max_document_length, longest)
        section.num_tokens += len(token_ids)
        section.text_bytes += int(np.array(chunk.sizes)[selected].sum())

    def write(self, path: Path) -> None:
        hashes = np.array(self._hashes, np.uint64)
        document_numbers = np.arange(1, len(hashes) + 1, dtype=np.uint64)
        info = ShardInfo(
            input_bytes=self.input_bytes,
            max_token_id=self._max_token_id,
            hash_sum=int(hashes.sum()),
            weighted_hash_sum=int((hashes * document_numbers).sum()),
            skipped=self._skipped,
            resume_position=self._last_chunk.resume_position,
            unfinished_tokens=self.unfinished_tokens,
            source_fraction=self._last_chunk.source_fraction,
            is_last=self._last_chunk.is_last,
        )
        write_shard(
            path,
            self._train,
            self._val,
            self._val_positions,
            info,
            has_labels=self._has_labels,
            is_text=self._is_text,
        )
