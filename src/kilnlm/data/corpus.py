"""The data of a run, opened: the one way in for training, evaluation and the data check."""

import hashlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kilnlm.config.data import FIRST_PIPELINE_VERSION, DataConfig
from kilnlm.data import source_files
from kilnlm.data.contamination import warn_if_trained_on
from kilnlm.data.data_check import check_data
from kilnlm.data.digest_labels import TRAIN_SOURCE_LABEL, VALIDATION_SOURCE_LABEL
from kilnlm.data.sampling.batch import Sampler, ValidationSet
from kilnlm.data.sampling.conversation_packing import conversation_lengths
from kilnlm.data.sampling.packing import Layout, SequencePacker
from kilnlm.data.sampling.sampler import (
    EpochShuffle,
    MixtureComponent,
    MixtureSampler,
    Shuffle,
    WindowShuffle,
)
from kilnlm.data.sampling.validation_sequences import SlidingWindows, ValidationSequences
from kilnlm.data.source_files import Survey, find_source_files, split_rule_of, val_fraction_of
from kilnlm.data.source_opener import SourceOpener
from kilnlm.data.store.token_store import TokenStore
from kilnlm.data.store.tokenized_source import (
    SAMPLE_WINDOW_TOKENS,
    SAMPLE_WINDOWS,
    TokenizedSource,
    sum_statistics,
)
from kilnlm.data.store.validation_split import split_source
from kilnlm.data.tokenize.bpe_training import resolve_tokenizer
from kilnlm.data.tokenize.cache import check_given_file
from kilnlm.data.tokenize.streaming import TokenStream
from kilnlm.runtime import notices
from kilnlm.runtime.errors import UserError
from kilnlm.tokenizers import Tokenizer

__all__ = ["MAX_PADDING", "Corpus", "Survey", "open_corpus", "resolve_tokenizer", "survey"]

MAX_PADDING = 0.1
"""Of sequences of packed conversations, without a notice."""


def survey(data: DataConfig) -> Survey:
    """A quick look at the sources, which also finds those that are missing or unreadable."""
    for source in (*data.train, *data.val):
        check_given_file(source.path)
    return source_files.survey(data)


@contextmanager
def open_corpus(
    data: DataConfig,
    tokenizer: Tokenizer | None,
    *,
    vocab_size: int,
    needed_tokens: int | None = None,
    stored_digests: dict[str, str] | None = None,
) -> Iterator["Corpus"]:
    """Tokenize what the cache lacks, or start to under `data.stream`. Many processes may call it at once.

    `needed_tokens`, the length of the run where it is known, keeps streams from reading further.
    `stored_digests` is the `identity` of the run that is resumed.
    """
    with ExitStack() as stack:
        opener = SourceOpener(data, tokenizer, stack)
        corpus = Corpus(data, tokenizer, vocab_size, needed_tokens, opener, stored_digests or {})
        yield corpus
        corpus.print_stream_totals()


class Corpus:
    def __init__(
        self,
        data: DataConfig,
        tokenizer: Tokenizer | None,
        vocab_size: int,
        needed_tokens: int | None,
        opener: SourceOpener,
        stored_digests: dict[str, str],
    ) -> None:
        self._data = data
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._needed_tokens = needed_tokens
        self._opener = opener
        self._weights = _mixture_weights(data)
        self._weight_fractions = [weight / sum(self._weights) for weight in self._weights]

        self._train_files = find_source_files(data, validation=False)
        val_files = find_source_files(data, validation=True)
        if not self._train_files and not val_files:
            raise UserError("There is no data. Name a file, a folder, a glob or a Hub data set with --data.")
        self._train_sources = [self._open_train_source(index) for index in range(len(self._train_files))]
        self._val_sources = [opener.open_whole(files) for files in val_files]
        self._streams = [source for source in self._train_sources if isinstance(source, TokenStream)]
        self.has_conversations = any(files.has_conversations for files in self._train_files)
        if data.stream and self.has_conversations:
            notices.note("Conversations are not streamed, as packing them needs all their lengths.")
        elif data.stream and self._train_sources and not self._streams:
            notices.note("Token files need no streaming: they are read in place, and shuffled as a whole.")

        # One source with labels sets the layout of all, and the layout decides where a split may cut.
        unsplit = self._train_snapshots()
        has_labels = any(source.store.has_labels for source in unsplit or self._val_sources)
        self.layout: Layout = data.layout or ("rows" if has_labels else "packed")
        for source in (*unsplit, *self._val_sources):
            source.check_usable(vocab_size)
            self._check_document_boundaries(source)
        for index in range(len(self._train_sources)):
            self._split_train_source(index, stored_digests.get(f"{TRAIN_SOURCE_LABEL} {index + 1}"))

        train = self._train_snapshots()
        unfinished_streams = {stream.name for stream in self._streams if not stream.has_ended}
        self._print_sources(train, unfinished_streams)
        for files, source in zip(val_files, self._val_sources, strict=True):
            warn_if_trained_on(files, source, self._train_files, train, unfinished_streams)
        self._tokens_at_opening = sum(source.store.num_tokens for source in train)
        self.train_tokens = None if self._streams else sum(source.train.num_tokens for source in train)

    @cached_property
    def longest_sequence(self) -> int | None:
        """The tokens of the longest document, for the rows layout. A stream is judged by its head."""
        if self.layout != "rows":
            return None
        sources = (*self._train_sources, *self._val_sources)
        stores = [source.head if isinstance(source, TokenStream) else source.store for source in sources]
        return max(store.max_document_length() for store in stores)

    def conversation_lengths(self) -> NDArray[np.int64]:
        """In tokens, of all in the training sources."""
        stores = (source.train for source in self._train_snapshots() if source.store.has_conversations)
        return conversation_lengths(TokenStore.concatenate(stores))

    def tokens_per_epoch_of_conversations(self) -> int:
        """With the text that is replayed meanwhile."""
        sources = self._train_snapshots()
        weights = self._weights or [
            one.estimate_train_tokens() if isinstance(one, TokenStream) else one.train.num_tokens
            for one in self._train_sources
        ]
        chats = [index for index, source in enumerate(sources) if source.store.has_conversations]
        share = sum(weights[index] for index in chats) / sum(weights)
        return round(sum(sources[index].train.num_tokens for index in chats) / share)

    def sampler(self, seq_len: int, seed: int, *, epochs_of_conversations: bool = False) -> Sampler:
        if not self._train_sources:
            raise UserError("There is no training data. Name it with --data.")
        packer = self._packer(seq_len)
        if self._weights or self._streams or self.has_conversations:
            components = [self._component(index, packer, seed) for index in range(len(self._train_sources))]
        else:
            components = [self._concatenated_component(packer, seed)]
        if epochs_of_conversations and self.has_conversations:
            pairs = zip(components, self._train_files, strict=True)
            components = [replace(one, defines_epoch=files.has_conversations) for one, files in pairs]
        return MixtureSampler(components, packer)

    def validation_sets(
        self, seq_len: int, max_tokens: int | None, stride: int | None = None
    ) -> dict[str, ValidationSet]:
        """By the name of the source. Sources that have no validation data are left out."""
        stores = {source.name: source.store for source in self._val_sources}
        for source in self._train_snapshots():
            if source.val.num_tokens:
                stores[f"{source.name} (held out)" if source.name in stores else source.name] = source.val
        packer = self._packer(seq_len)
        sets: dict[str, ValidationSet] = {}
        for name, store in stores.items():
            truncated = packer.count_waste(store).truncated_documents
            if store.has_conversations:
                _tell_conversations_cut(store, f"the validation data of {name}", packer)
            elif truncated:
                notices.note(
                    f"{truncated:,} of the {store.num_documents:,} validation documents of {name} "
                    f"are truncated to {seq_len:,} tokens."
                )
            if self._val_sources and store.num_tokens < 2:
                raise UserError(
                    f"{name} has one token, which leaves nothing to predict. Give more validation data."
                )
            arguments = (store, packer, max_tokens, self._tokenizer)
            sequences = SlidingWindows(*arguments, stride) if stride else ValidationSequences(*arguments)
            if len(sequences) > 0:
                sets[name] = sequences
        return sets

    def identity(self) -> dict[str, str]:
        """Digests of all that decides the batches and is not a key of the config. A resume compares them."""
        identity = {}
        for number, (files, source) in enumerate(zip(self._train_files, self._train_sources, strict=True), 1):
            digest = self._opener.stream_digest(files) if isinstance(source, TokenStream) else source.digest()
            identity[f"{TRAIN_SOURCE_LABEL} {number}"] = digest
        for number, source in enumerate(self._val_sources, 1):
            identity[f"{VALIDATION_SOURCE_LABEL} {number}"] = source.digest()
        if len(self._weights) > 1:
            fractions = " ".join(f"{fraction:.9f}" for fraction in self._weight_fractions)
            identity["weights of the sources"] = hashlib.sha256(fractions.encode()).hexdigest()
        return identity

    def summary(self) -> dict[str, Any]:
        """Statistics over training and validation data together; of a stream, over what has been read."""
        train = self._train_snapshots()
        sources = [source.statistics() | {"role": "train"} for source in train]
        for index, fraction in enumerate(self._weight_fractions):
            sources[index]["weight"] = fraction
        sources += [source.statistics() | {"role": "validation"} for source in self._val_sources]
        val_stores = [source.val for source in train] + [source.store for source in self._val_sources]
        return {
            **sum_statistics(sources),
            "train_tokens": sum(source.train.num_tokens for source in train),
            "validation_tokens": sum(store.num_tokens for store in val_stores),
            "layout": self.layout,
            "complete": all(stream.has_ended for stream in self._streams),
            "sources": sources,
        }

    def check(self, seq_len: int) -> dict[str, Any]:
        """The summary, and what takes a pass over the tokens. A stream is read as far as the run needs."""
        for index, source in enumerate(self._train_sources):
            if isinstance(source, TokenStream):
                source.wait_with_progress_bar(self._tokens_needed_from(index))
        packer = self._packer(seq_len)
        return check_data(self.summary(), self._train_snapshots(), self._val_sources, packer, self._tokenizer)

    def print_stream_totals(self) -> None:
        """If the streams have read on since they were opened."""
        if sum(source.store.num_tokens for source in self._train_snapshots()) > self._tokens_at_opening:
            for stream in self._streams:
                stream.snapshot().print_summary(unfinished=not stream.has_ended)

    def _open_train_source(self, index: int) -> TokenizedSource | TokenStream:
        files = self._train_files[index]
        if self._data.stream and not (files.token_files or files.has_conversations):
            return self._opener.open_stream(files, self._tokens_needed_from(index))
        return self._opener.open_whole(files)

    def _split_train_source(self, index: int, stored_digest: str | None) -> None:
        source = self._train_sources[index]
        version = self._data.pipeline_version
        rule = split_rule_of(self._train_files[index], self._data, self.layout)
        if isinstance(source, TokenStream):
            source.split_head(partial(split_source, rule=rule, tokenizer=self._tokenizer))
            return
        split = replace(source, split=split_source(source.split, rule, self._tokenizer))
        may_cut_document = version == FIRST_PIPELINE_VERSION and rule.whole_documents and stored_digest
        if may_cut_document and split.digest() != stored_digest:
            # Version 1 cut a document of a source that had the rows layout from another source's labels.
            rule = rule._replace(whole_documents=False)
            split = replace(source, split=split_source(source.split, rule, self._tokenizer))
        self._train_sources[index] = split

    def _tokens_needed_from(self, index: int) -> int | None:
        if self._needed_tokens is None:
            return None
        # Without weights, a source's part is not known before the heads of all streams are read.
        fraction = self._weight_fractions[index] if self._weights else 1.0
        return int(self._needed_tokens * fraction) + 1

    def _train_snapshots(self) -> list[TokenizedSource]:
        """The training sources, with each stream as far as it has been read."""
        return [
            source.snapshot() if isinstance(source, TokenStream) else source for source in self._train_sources
        ]

    def _packer(self, seq_len: int) -> SequencePacker:
        ids_per_symbol = self._tokenizer.ids_per_symbol if self._tokenizer else 1
        data = self._data
        return SequencePacker(
            self.layout,
            seq_len,
            self._vocab_size,
            data.mask_documents,
            ids_per_symbol,
            data.chat_loss == "all",
        )

    def _concatenated_component(self, packer: SequencePacker, seed: int) -> MixtureComponent:
        """All training sources, shuffled as one."""
        sources = self._train_snapshots()
        names = [source.name for source in sources]
        store = TokenStore.concatenate(source.train for source in sources)
        _check_sequences(store, ", ".join(names), packer)
        shuffle = EpochShuffle(store, packer, _seed_key(seed, 0))
        return MixtureComponent(shuffle, names, weight=1, num_tokens=store.num_tokens)

    def _component(self, index: int, packer: SequencePacker, seed: int) -> MixtureComponent:
        """One training source, with its own order and epochs."""
        source = self._train_sources[index]
        shuffle: Shuffle
        if isinstance(source, TokenStream):
            store = source.wait_until(lambda store: packer.count_sequences(store) > 0)
            _check_sequences(store, source.name, packer, unfinished=not source.has_ended)
            shuffle = WindowShuffle(source, packer, _seed_key(seed, index), self._data.shuffle_window)
            num_tokens = source.estimate_train_tokens()
            mean_length = packer.mean_sequence_length(source.head)
        else:
            _check_sequences(source.train, source.name, packer)
            shuffle = EpochShuffle(source.train, packer, _seed_key(seed, index))
            num_tokens = source.train.num_tokens
            mean_length = packer.mean_sequence_length(source.train)
        if self.has_conversations and not (self._weights or self._streams):  # each sequence once an epoch
            return MixtureComponent(shuffle, [source.name], shuffle.num_sequences or 0, num_tokens)
        # The user's weights are in tokens, and the sampler deals out sequences.
        token_weight = self._weights[index] if self._weights else num_tokens
        return MixtureComponent(shuffle, [source.name], token_weight / mean_length, num_tokens)

    def _print_sources(self, train: list[TokenizedSource], unfinished_streams: set[str]) -> None:
        for source in (*train, *self._val_sources):
            source.print_summary(unfinished=source.name in unfinished_streams)
        for files, source in zip(self._train_files, train, strict=True):
            if val_fraction_of(files, self._data) and source.val.num_tokens == 0:
                notices.warn(
                    f"{source.name} is too small for a validation split. Give validation data with --val."
                )

    def _check_document_boundaries(self, source: TokenizedSource) -> None:
        """Without a document index, the rows layout is impossible, and masking needs a separator id."""
        if source.store.has_document_index:
            return
        if self.layout == "rows":
            raise UserError(
                f"{source.name} has no document index, so it cannot be read as one document per sequence. "
                "Set --data.layout packed."
            )
        if not self._data.mask_documents:
            return
        unindexed = next(segment for segment in source.store.segments if segment.document_ends is None)
        separator_id = unindexed.separator_id
        if separator_id is None:
            raise UserError(
                f"data.mask_documents needs the EOS id that ends the documents of {source.name}. "
                "Give the tokenizer that made it with --tokenizer."
            )
        sample = source.store.sample_windows(SAMPLE_WINDOWS, SAMPLE_WINDOW_TOKENS)
        if not any(separator_id in token_ids for _, token_ids in sample):
            notices.warn(
                f"A sample of {source.name} has no id {separator_id}, the BOS or EOS that should separate "
                "its documents."
            )


def _mixture_weights(data: DataConfig) -> list[float]:
    """One for each training source, or none."""
    weights = data.weights or [source.weight for source in data.train if source.weight is not None]
    if weights and len(weights) < len(data.train):
        raise UserError("Some training sources have a weight and some do not. Give each one, or none.")
    return list(weights)


def _seed_key(seed: int, source_index: int) -> str:
    """Gives each source a shuffle of its own. Stored runs depend on the spelling."""
    return f"{seed} {source_index}"


def _check_conversations(store: TokenStore, name: str, packer: SequencePacker) -> None:
    sequences = packer.count_sequences(store)
    if sequences == 0:
        raise UserError(
            f"No conversation of {name} has its first reply within {packer.seq_len:,} tokens. Raise --train.seq_len."
        )
    _tell_conversations_cut(store, name, packer)
    padding = 1 - packer.mean_sequence_length(store) / packer.seq_len
    if padding > MAX_PADDING + 1 / sequences:  # any packing leaves a last sequence half full
        may_share = packer.mask_documents and packer.layout == "packed"
        cause = "A longer --train.seq_len packs them better" if may_share else "Each conversation has its own"
        notices.note(f"{padding:.0%} of the sequences of {name} is padding. {cause}.")


def _tell_conversations_cut(store: TokenStore, name: str, packer: SequencePacker) -> None:
    packed = packer.conversations(store)
    if packed.cut or packed.left_out:
        tell = notices.warn if packed.unused_tokens > packed.used_tokens else notices.note
        tell(
            f"{packed.cut + packed.left_out:,} of the {store.num_documents:,} conversations of {name} are longer than "
            f"--train.seq_len {packer.seq_len}: {packed.cut:,} are cut at a turn, and {packed.left_out:,} are "
            "left out, as their first reply does not fit. "
            f"That is {packed.unused_tokens / store.num_tokens:.0%} of the tokens."
        )


def _check_sequences(
    store: TokenStore, name: str, packer: SequencePacker, *, unfinished: bool = False
) -> None:
    """Refuse training data that does not fill one sequence, and say what its sequences leave out."""
    if store.has_conversations:
        _check_conversations(store, name, packer)
        return
    if packer.count_sequences(store) == 0:
        raise UserError(
            f"{name} has {store.num_tokens:,} training tokens, and one sequence takes {packer.seq_len + 1:,}. "
            "Give more data, or a shorter --train.seq_len."
        )
    waste = packer.count_waste(store)
    if waste.truncated_documents:
        counted = f"first {store.num_documents:,}" if unfinished else f"{store.num_documents:,}"
        notices.note(
            f"{waste.truncated_documents:,} of the {counted} documents of {name} are truncated to "
            f"{packer.seq_len:,} tokens, which leaves out {waste.unused_tokens:,}."
        )
    elif waste.unused_tokens and not unfinished:
        notices.note(
            f"The last {waste.unused_tokens:,} tokens of {name} do not fill a sequence, and are not used."
        )
