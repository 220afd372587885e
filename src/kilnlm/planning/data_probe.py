"""What `resolve` asks of the data: counted from the real corpus, or for a plan estimated without reading it."""

from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from kilnlm.config.resolved import ResolvedConfig
from kilnlm.config.schema import Config, is_chat_fine_tuning
from kilnlm.config.values import parse_count
from kilnlm.data.corpus import Corpus, Survey, open_corpus, resolve_tokenizer, survey
from kilnlm.data.digest_labels import TOKENIZER_LABEL
from kilnlm.data.readers.hub_pins import hub_pins
from kilnlm.data.sampling.batch import Sampler, ValidationSet
from kilnlm.data.source_files import BYTES_PER_TOKEN
from kilnlm.data.store.shards import bytes_per_token_id
from kilnlm.models.registry import architecture
from kilnlm.planning.stored_run import StoredRun
from kilnlm.runs.folder import RunFolder
from kilnlm.runtime import console
from kilnlm.runtime.arithmetic import ceil_div
from kilnlm.runtime.errors import UserError
from kilnlm.tokenizers import Tokenizer, load_tokenizer
from kilnlm.tokenizers.chat_template import ChatTemplate
from kilnlm.tokenizers.loading import is_available_offline
from kilnlm.training.training_data import TrainingData

TOKENIZED_BYTES_PER_SECOND = 20e6
_ASSUMED_VOCAB_SIZE = 32_000  # Llama 2's
_CHAT_PROMPTS = 3
_SEARCHED_SEQUENCES = 16
_MAX_PROMPT_CHARS = 1000
_ASSUMED_TOKENS = 10**9


@dataclass(frozen=True)
class CorpusSize:
    tokens: int | None
    """Of training data. None where nothing is known."""
    is_exact: bool
    layout: Literal["packed", "rows"]
    longest_sequence: int | None = None
    """Under the `rows` layout."""
    conversation_lengths: NDArray[np.int64] | None = None


@dataclass(frozen=True)
class ValidationSize:
    tokens: int
    """Scored at each evaluation."""
    opening_text: str = ""
    user_messages: tuple[str, ...] = ()
    """A few that open held-out conversations."""


class DataProbe(Protocol):
    """`resolve` calls these in this order, each once the keys that it needs are set."""

    fallback_vocab_size: int | None
    """For when neither a tokenizer nor the model gives one. None makes that an error."""

    def survey(self, config: Config) -> Survey | None:
        """A quick look that reads no text. None where the data is out of reach."""

    def tokenizer_size(self, config: Config) -> int | None: ...

    def measure(self, config: Config, vocab_size: int) -> CorpusSize: ...

    def sequences_per_epoch(self, config: Config, seq_len: int) -> int | None:
        """None for a stream, or where nothing is known."""

    def sampler(self, config: Config, seq_len: int) -> Sampler:
        """Needed by a branch alone, to place its origin within the epochs."""

    def measure_validation(self, seq_len: int, max_tokens: int) -> ValidationSize: ...


def survey_sources(config: Config) -> Survey:
    if not config.data.train:
        raise UserError(
            "There is no training data. Give --data and a file, a folder, a glob or a Hub data set."
        )
    try:
        return survey(config.data)
    except UserError as error:
        if "--data" in str(error):
            raise
        raise UserError(f"{error} --data and --val name other data.") from None


def bpe_size(tokenizer: str) -> int | None:
    """The N of `bpe:N`, which is known before that tokenizer is trained."""
    kind, _, size = tokenizer.partition(":")
    with suppress(ValueError):  # loading the tokenizer explains that
        return parse_count(size) if kind == "bpe" else None
    return None


class CountedData:
    """Tokenizes the data into the cache. It stays open until `stack` closes, so that `open` reads nothing twice."""

    tokenizer: Tokenizer | None
    corpus: Corpus

    def __init__(
        self,
        stack: ExitStack,
        stored: StoredRun | None = None,
        *,
        origin: RunFolder | None = None,
        survey: Survey | None = None,
        fallback_vocab_size: int | None = None,
    ) -> None:
        """A resume reads the Hub commits that `stored` read, and a new branch those of its `origin`."""
        record = stored.record if stored else origin and origin.record()
        self._hub_listings = stack.enter_context(hub_pins(record.hub_listings if record else {}))
        self.fallback_vocab_size = fallback_vocab_size
        self._stack = stack
        self._stored = stored
        self._survey = survey
        self._digests: dict[str, str] = {}
        self._samplers: dict[int, Sampler] = {}
        self._validation_sets: dict[str, ValidationSet] = {}

    def survey(self, config: Config) -> Survey:
        if self._survey is None:
            self._survey = survey_sources(config)
        return self._survey

    def tokenizer_size(self, config: Config) -> int | None:
        if config.tokenizer is None:
            self.tokenizer = None
            return None
        if self._stored:
            self.tokenizer = self._stored.load_tokenizer(config.tokenizer, config.data)
        else:
            self.tokenizer = resolve_tokenizer(config.tokenizer, config.data)
        return self.tokenizer.vocab_size

    def measure(self, config: Config, vocab_size: int) -> CorpusSize:
        train = config.train
        needed_tokens = train.tokens  # a stream reads no further than this
        if train.steps and train.batch_size and train.seq_len:
            needed_tokens = train.steps * train.batch_size * train.seq_len
        corpus = self.corpus = self._stack.enter_context(
            open_corpus(
                config.data,
                self.tokenizer,
                vocab_size=vocab_size,
                needed_tokens=needed_tokens,
                stored_digests=self._stored.record.content if self._stored else None,
            )
        )
        self._digests = corpus.identity()
        if self.tokenizer:
            self._digests[TOKENIZER_LABEL] = self.tokenizer.fingerprint
        if self._stored:
            self._stored.refuse_other_content(self._digests)

        is_exact = corpus.train_tokens is not None
        tokens = corpus.train_tokens if is_exact else _estimate_tokens(self.survey(config))
        if corpus.has_conversations and is_chat_fine_tuning(config):
            tokens, is_exact = corpus.tokens_per_epoch_of_conversations(), True
        lengths = corpus.conversation_lengths() if corpus.has_conversations else None
        return CorpusSize(tokens, is_exact, corpus.layout, corpus.longest_sequence, lengths)

    def sequences_per_epoch(self, config: Config, seq_len: int) -> int | None:
        return self.sampler(config, seq_len).sequences_per_epoch

    def sampler(self, config: Config, seq_len: int) -> Sampler:
        if seq_len not in self._samplers:
            self._samplers[seq_len] = self.corpus.sampler(
                seq_len, config.seed, epochs_of_conversations=is_chat_fine_tuning(config)
            )
        return self._samplers[seq_len]

    def measure_validation(self, seq_len: int, max_tokens: int) -> ValidationSize:
        self._validation_sets = self.corpus.validation_sets(seq_len, max_tokens)
        sets = list(self._validation_sets.values())
        tokens = seq_len * sum(len(validation_set) for validation_set in sets)
        if not sets or self.tokenizer is None:
            return ValidationSize(tokens)
        if self.corpus.has_conversations:
            chats = [one for one in sets if one.has_conversations]
            return ValidationSize(
                tokens, user_messages=_first_user_messages(chats[0], self.tokenizer) if chats else ()
            )
        first = sets[0].batch(range(1))
        return ValidationSize(tokens, self.tokenizer.decode(first.inputs[0, : first.lengths[0]].tolist()))

    def open(self, config: ResolvedConfig) -> TrainingData:
        """The data that was measured, as training reads it."""
        return TrainingData(
            sampler=self.sampler(config, config.train.seq_len),
            validation_sets=self._validation_sets,
            tokenizer=self.tokenizer,
            digests=self._digests,
            summary=self.corpus.summary(),
            hub_listings=self._hub_listings,
            has_conversations=self.corpus.has_conversations,
        )


class EstimatedData:
    """Data that is absent, on the Hub, or too large for a plan to tokenize."""

    fallback_vocab_size: int | None = _ASSUMED_VOCAB_SIZE

    def __init__(self, survey: Survey | None, *, may_download: bool) -> None:
        self._survey = survey
        self._may_download = may_download
        self._tokens = _estimate_tokens(survey)
        self._generated_sequences = survey.synthetic_documents if survey else None

    def leaves_length_open(self, config: Config) -> bool:
        """Whether the run is so many epochs over data of an unknown size."""
        return self._tokens is None and not (config.train.steps or config.train.tokens or config.budget)

    def cache_bytes(self, vocab_size: int) -> int:
        id_bytes = bytes_per_token_id(vocab_size)
        return self._tokens * id_bytes if self._tokens else 0

    def tokenizing_seconds(self) -> float:
        return self._tokens * BYTES_PER_TOKEN / TOKENIZED_BYTES_PER_SECOND if self._tokens else 0.0

    def survey(self, config: Config) -> Survey | None:
        return self._survey

    def tokenizer_size(self, config: Config) -> int | None:
        name = config.tokenizer
        if name is None:
            return None
        if size := bpe_size(name):
            return size
        if config.model.own.get("vocab_size"):
            return None
        if is_available_offline(name):
            return load_tokenizer(name).vocab_size
        if self._may_download:
            try:
                return load_tokenizer(name).vocab_size
            except UserError as error:
                console.warn(str(error))
        return None

    def measure(self, config: Config, vocab_size: int) -> CorpusSize:
        tokens = self._tokens
        if self.leaves_length_open(config):
            if architecture(config.model.arch).is_llama and not config.model.own.get("hidden_size"):
                raise UserError(
                    "Nothing sets the size of the run. Give local --data, --train.tokens, --budget or a recipe."
                )
            tokens = _ASSUMED_TOKENS
        return CorpusSize(tokens, is_exact=False, layout="rows" if self._generated_sequences else "packed")

    def sequences_per_epoch(self, config: Config, seq_len: int) -> int | None:
        if config.data.layout == "rows" and config.data.max_rows:
            return config.data.max_rows
        if self._generated_sequences:
            return self._generated_sequences
        if self._tokens:
            # At least a batch, so that a rough estimate is no reason to refuse the run.
            return max(self._tokens // seq_len, config.train.batch_size or 1)
        return None

    def sampler(self, config: Config, seq_len: int) -> Sampler:
        raise UserError("A branch cannot be planned without its data.")

    def measure_validation(self, seq_len: int, max_tokens: int) -> ValidationSize:
        return ValidationSize(max_tokens)


def _first_user_messages(chats: ValidationSet, tokenizer: Tokenizer) -> tuple[str, ...]:
    template, messages = ChatTemplate(tokenizer), []
    batch = chats.batch(range(0, len(chats), ceil_div(len(chats), _SEARCHED_SEQUENCES)))
    for row, (inputs, length) in enumerate(zip(batch.inputs, batch.lengths, strict=True)):
        documents = np.zeros(length) if batch.documents is None else batch.documents[row, :length]
        for ids in np.split(inputs[:length], np.flatnonzero(np.diff(documents)) + 1):
            messages.append(template.first_user_message(ids.tolist()))
    short = list(dict.fromkeys(text for text in messages if 0 < len(text) <= _MAX_PROMPT_CHARS))
    return tuple(short[:: max(1, len(short) // _CHAT_PROMPTS)][:_CHAT_PROMPTS])


def _estimate_tokens(survey: Survey | None) -> int | None:
    return survey.text_bytes // BYTES_PER_TOKEN if survey and survey.text_bytes else None
