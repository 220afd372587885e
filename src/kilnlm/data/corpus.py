"""The data of a run, opened: the one way in for training, evaluation and the data check."""

import hashlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any

from kilnlm.config.data import DataConfig
from kilnlm.data.bpe_training import resolve_tokenizer
from kilnlm.data.inspection import inspect, row_losses
from kilnlm.data.opening import Opener
from kilnlm.data.sampling.batch import Sampler, ValidationSet
from kilnlm.data.sampling.packing import Cutter, HeldOutRows, Layout, mean_row_tokens
from kilnlm.data.sampling.sampler import Feed, MixedSampler, StoreFeed, StreamFeed
from kilnlm.data.sources import Survey, locate, survey
from kilnlm.data.store.token_store import Store
from kilnlm.data.store.tokenized_source import Tokenised, totals
from kilnlm.data.store.validation_split import held_fraction
from kilnlm.data.tokenize.streaming import Stream
from kilnlm.runtime import console
from kilnlm.runtime.errors import UserError
from kilnlm.tokenizers import Tokenizer

__all__ = ["Corpus", "Survey", "open_corpus", "resolve_tokenizer", "survey"]


@contextmanager
def open_corpus(
    data: DataConfig, tokenizer: Tokenizer | None, *, vocab_size: int, needed_tokens: int | None = None
) -> Iterator["Corpus"]:
    """Tokenise what the cache lacks, or start to under `data.stream`. Many processes may call it at once."""
    with ExitStack() as stack:
        corpus = Corpus(data, tokenizer, vocab_size, needed_tokens, Opener(data, tokenizer, stack))
        yield corpus
        corpus.announce_streams()


class Corpus:
    def __init__(
        self,
        data: DataConfig,
        tokenizer: Tokenizer | None,
        vocab_size: int,
        needed_tokens: int | None,
        opener: Opener,
    ) -> None:
        self._data, self._tokenizer, self._vocab_size, self._opener = data, tokenizer, vocab_size, opener
        self._weights = _weights(data)
        self._located, val = locate(data, validation=False), locate(data, validation=True)
        if not self._located and not val:
            raise UserError("There is no data. Name a file, a folder, a glob or a Hub data set with --data.")
        shares = [weight / sum(self._weights) for weight in self._weights] or [1.0] * len(self._located)
        self._needed = [needed_tokens and int(needed_tokens * share) + 1 for share in shares]
        self._opened = [
            opener.stream(source, needed) if data.stream and source.inputs else opener.whole(source)
            for source, needed in zip(self._located, self._needed, strict=True)
        ]
        self._val = [opener.whole(source) for source in val]
        self._streams = [source for source in self._opened if isinstance(source, Stream)]
        if data.stream and self._opened and not self._streams:
            console.say("Token files need no streaming: they are read in place, and shuffled as a whole.")

        train = self._train()
        unfinished = {stream.name for stream in self._streams if not stream.ended}
        for source in (*train, *self._val):
            source.verify(vocab_size)
            source.announce(so_far=source.name in unfinished)
        for source in train:
            if held_fraction(data) and not source.held.tokens:
                console.warn(
                    f"{source.name} is too small to hold anything out. Give validation data with --val."
                )
        self._first_seen = sum(source.whole.tokens for source in train)

        labelled = any(source.whole.has_labels for source in train or self._val)
        self.layout: Layout = data.layout or ("rows" if labelled else "packed")
        self._check_boundaries([*train, *self._val])
        self.train_tokens = None if self._streams else sum(source.train.tokens for source in train)

    @cached_property
    def longest_sequence(self) -> int | None:
        """The ids in the longest document, for the rows layout; of a stream, in its first shards."""
        if self.layout != "rows":
            return None
        stores = [source.head if isinstance(source, Stream) else source.whole for source in self._opened]
        return max(store.longest() for store in stores + [source.whole for source in self._val])

    def sampler(self, seq_len: int, seed: int) -> Sampler:
        cutter, train = self._cutter(seq_len), self._train()
        if not train:
            raise UserError("There is no training data. Name it with --data.")
        if not self._weights and not self._streams:
            store = Store.joined(source.train for source in train)
            names = [source.name for source in train]
            return MixedSampler(
                [_feed(store, ", ".join(names), cutter, f"{seed} 0")], [names], [1], [1], cutter
            )

        feeds: list[Feed] = []
        sizes, row_tokens = [], []
        for index, source in enumerate(self._opened):
            key = f"{seed} {index}"
            if isinstance(source, Stream):
                _feed(source.wait(lambda store: cutter.count(store) > 0), source.name, cutter, key, source)
                feeds.append(StreamFeed(source, cutter, key, self._data.shuffle_window))
                sizes.append(source.expected_tokens())
            else:
                feeds.append(_feed(source.train, source.name, cutter, key))
                sizes.append(source.train.tokens)
            row_tokens.append(
                mean_row_tokens(source.head if isinstance(source, Stream) else source.train, cutter)
            )
        # Weights are shares of tokens, and positions are dealt out by rows.
        weights = [weight / tokens for weight, tokens in zip(self._weights or sizes, row_tokens, strict=True)]
        return MixedSampler(feeds, [[source.name] for source in train], weights, sizes, cutter)

    def validation_sets(self, seq_len: int, max_tokens: int | None) -> dict[str, ValidationSet]:
        stores = {one.name: one.train for one in self._val} or {one.name: one.held for one in self._train()}
        cutter = self._cutter(seq_len)
        for name, store in stores.items():
            if self.layout == "rows" and (cut := row_losses(store, cutter)["cut_rows"]):
                console.say(f"{cut:,} of the {store.documents:,} held-out rows of {name} are cut to fit.")
            if self._val and store.tokens < 2:
                raise UserError(
                    f"{name} has one token, which leaves nothing to predict. Give more validation data."
                )
        sets = {
            name: HeldOutRows(store, cutter, max_tokens, self._tokenizer) for name, store in stores.items()
        }
        return {name: rows for name, rows in sets.items() if len(rows)}

    def identity(self) -> dict[str, str]:
        """Digests of all that decides the batches and is not a key of the config."""
        identity = {
            f"training source {number}": (
                self._opener.stream_digest(located) if isinstance(source, Stream) else source.digest()
            )
            for number, (located, source) in enumerate(zip(self._located, self._opened, strict=True), 1)
        }
        identity |= {f"validation source {number}": one.digest() for number, one in enumerate(self._val, 1)}
        if len(self._weights) > 1:
            shares = [f"{weight / sum(self._weights):.9f}" for weight in self._weights]
            identity["weights of the sources"] = hashlib.sha256(" ".join(shares).encode()).hexdigest()
        return identity

    def summary(self) -> dict[str, Any]:
        """Over training and validation data together; of a stream, over what has been read."""
        train = self._train()
        sources = [source.figures() | {"role": "train"} for source in train]
        for figures, weight in zip(sources, self._weights, strict=False):
            figures["weight"] = weight / sum(self._weights)
        sources += [source.figures() | {"role": "validation"} for source in self._val]
        return {
            **totals(sources),
            "train_tokens": sum(source.train.tokens for source in train),
            "validation_tokens": sum(one.held.tokens for one in train)
            + sum(one.train.tokens for one in self._val),
            "layout": self.layout,
            "complete": all(stream.ended for stream in self._streams),
            "sources": sources,
        }

    def check(self, seq_len: int) -> dict[str, Any]:
        """The summary, and what takes a pass over the ids. A stream is read as far as the run needs."""
        for source, needed in zip(self._opened, self._needed, strict=True):
            if isinstance(source, Stream):
                source.read_to(needed)
        return inspect(self.summary(), self._train(), self._val, self._cutter(seq_len), self._tokenizer)

    def announce_streams(self) -> None:
        """Their totals, if they have read on since they were opened."""
        if sum(source.whole.tokens for source in self._train()) > self._first_seen:
            for stream in self._streams:
                stream.so_far().announce(so_far=not stream.ended)

    def _train(self) -> list[Tokenised]:
        return [source.so_far() if isinstance(source, Stream) else source for source in self._opened]

    def _cutter(self, seq_len: int) -> Cutter:
        unit = self._tokenizer.ids_per_symbol if self._tokenizer else 1
        return Cutter(self.layout, seq_len, self._vocab_size, self._data.mask_documents, unit)

    def _check_boundaries(self, sources: list[Tokenised]) -> None:
        for source in (source for source in sources if not source.whole.indexed):
            if self.layout == "rows":
                raise UserError(
                    f"{source.name} has no index of its documents, so it cannot be read one document a row. "
                    "Set --data.layout packed."
                )
            if not self._data.mask_documents:
                continue
            separator = next(span.separator for span in source.whole.spans if span.ends is None)
            if separator is None:
                raise UserError(
                    f"data.mask_documents needs the id that ends a document in {source.name}. "
                    "Give the tokenizer that made it with --tokenizer."
                )
            if not any(separator in ids for _, ids in source.whole.sample(128, 2048)):
                console.warn(
                    f"A sample of {source.name} has no id {separator}, which is to bound its documents."
                )


def _weights(data: DataConfig) -> list[float]:
    """One for each training source, or none."""
    given = data.weights or [source.weight for source in data.train if source.weight is not None]
    if given and len(given) < len(data.train):
        raise UserError("Some training sources have a weight and some do not. Give each one, or none.")
    return list(given)


def _feed(store: Store, name: str, cutter: Cutter, key: str, stream: Stream | None = None) -> StoreFeed:
    """Refuse a store without one row, and say what the rows leave out."""
    if not cutter.count(store):
        raise UserError(
            f"{name} has {store.tokens:,} training tokens, and one sequence takes {cutter.seq_len + 1:,}. "
            "Give more data, or a shorter --train.seq_len."
        )
    losses = row_losses(store, cutter)
    if losses["cut_rows"]:
        console.say(
            f"{losses['cut_rows']:,} of the {'first ' * bool(stream)}{store.documents:,} rows of {name} "
            f"are cut to {cutter.seq_len:,} tokens, which leaves out {losses['unused_tokens']:,}."
        )
    elif losses["unused_tokens"] and (stream is None or stream.ended):
        console.say(
            f"The last {losses['unused_tokens']:,} tokens of {name} do not fill a row, and are not used."
        )
    return StoreFeed(store, cutter, key)
