"""From bundles of documents to ids with their marks, on several threads."""

import os
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property

import numpy as np

from kilnlm.config.data import DataConfig
from kilnlm.data.store.shards import Tokens
from kilnlm.data.tokenize.chunks import Bundle
from kilnlm.data.tokenize.long_text import safe_pieces
from kilnlm.runtime import console
from kilnlm.runtime.errors import UserError
from kilnlm.tokenizers import Tokenizer
from kilnlm.tokenizers.base import BulkEncoder

# The encoders spread each bundle over all cores themselves; this only keeps them fed.
_MOST_IN_FLIGHT = 4


class Encoder:
    def __init__(self, tokenizer: Tokenizer | None, data: DataConfig) -> None:
        self.tokenizer, self._parse_special = tokenizer, data.parse_special_tokens
        self._bos = self._eos = None
        if tokenizer is not None and data.marks != "none":
            self._eos = tokenizer.eos_id
            if data.marks == "bos_eos" and tokenizer.bos_id != tokenizer.eos_id:
                self._bos = tokenizer.bos_id
                if self._bos is None:
                    console.warn("data.marks is bos_eos, but the tokenizer has no BOS. Only EOS is added.")
        self._workers = data.workers

    @property
    def recipe(self) -> list[object]:
        """All that the ids depend on, besides the text."""
        return [self.tokenizer and self.tokenizer.fingerprint, self._bos, self._eos, self._parse_special]

    def recut(self, pieces: Iterator[str]) -> Iterator[tuple[str, str]]:
        return safe_pieces(pieces, self._required())

    def encode_all(self, bundles: Iterator[Bundle], name: str) -> Generator[tuple[Bundle, Tokens]]:
        """In order, while the next bundles are being read."""
        threads = min(self._workers or os.cpu_count() or 1, _MOST_IN_FLIGHT)
        pending: deque[tuple[Bundle, Future[Tokens]]] = deque()
        with ThreadPoolExecutor(threads, "kilnlm-encode") as pool:
            for bundle in bundles:
                if bundle.items and isinstance(bundle.items[0], str):
                    pending.append((bundle, pool.submit(self._encode_text, bundle, self._bulk)))
                else:
                    pending.append((bundle, pool.submit(_join_rows, bundle, name)))
                while len(pending) > (0 if bundle.last else threads):
                    done, future = pending.popleft()
                    yield done, future.result()

    def _required(self) -> Tokenizer:
        if self.tokenizer is None:
            raise UserError("The data holds text, which needs a tokenizer. Name one with --tokenizer.")
        return self.tokenizer

    @cached_property
    def _bulk(self) -> BulkEncoder:
        limit_threads(self._workers)
        return self._required().bulk_encoder(parse_special=self._parse_special)

    def _encode_text(self, bundle: Bundle, encode: BulkEncoder) -> Tokens:
        try:
            if bundle.context:
                ids, offsets = encode([bundle.context, bundle.context + bundle.items[0]])
                ids = ids[2 * offsets[1] :]
                offsets = np.array([0, len(ids)])
            else:
                ids, offsets = encode(bundle.items)
        except Exception as error:  # `tokenizers` raises nothing narrower
            if type(error) is not Exception:
                raise
            raise UserError(
                f"The tokenizer cannot encode this text: {error}. Choose another --tokenizer."
            ) from None
        lengths = np.diff(offsets)
        for mark, wanted, side in ((self._eos, bundle.hashes, 1), (self._bos, not bundle.context, 0)):
            if mark is not None and wanted:
                ends = np.cumsum(lengths)
                ids, lengths = np.insert(ids, ends if side else ends - lengths, mark), lengths + 1
        return Tokens(ids, lengths)


def limit_threads(workers: int) -> None:
    """The encoders size their thread pools from the environment, once a process."""
    if workers:
        os.environ.update(RAYON_NUM_THREADS=str(workers), FASTOKENS_BPE_THREADS=str(workers))


def _join_rows(bundle: Bundle, name: str) -> Tokens:
    rows = bundle.items
    ids = np.concatenate([np.empty(0, np.int64), *(row.ids for row in rows)])
    for wrong in ids[(ids < 0) | (ids >= 2**32)][:1]:
        raise UserError(
            f"{name} holds {wrong} as a token id. Mend the data: -100 belongs in the labels only."
        )
    counted = None
    if any(row.counted is not None for row in rows):
        counted = np.concatenate(
            [np.ones(len(row.ids), bool) if row.counted is None else row.counted for row in rows]
        )
    return Tokens(ids, np.array([len(row.ids) for row in rows], np.int64), counted)
