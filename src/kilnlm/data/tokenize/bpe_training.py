"""The run's tokenizer: loaded, or for `bpe:N` trained on a sample of the training text and cached."""

from contextlib import suppress
from pathlib import Path

import tokenizers

from kilnlm.config.data import FIRST_PIPELINE_VERSION, LAST_VERSION_WITHOUT_CHAT, DataConfig
from kilnlm.config.values import parse_count
from kilnlm.data.readers.hf_datasets import is_hub_source
from kilnlm.data.source_files import SourceFiles, find_source_files, val_fraction_of
from kilnlm.data.store.checksums import has_checksum, matches_checksum, write_checksum
from kilnlm.data.store.validation_split import stream_head_bytes
from kilnlm.data.tokenize.bpe_sample import SamplePlan, take_sample
from kilnlm.data.tokenize.cache import cache_folder, entry_folder, explain_write_errors, use_entry
from kilnlm.data.tokenize.encoding import limit_tokenizer_threads
from kilnlm.runtime import console, notices
from kilnlm.runtime.errors import UserError
from kilnlm.runtime.files import atomic_folder, remove_unfinished
from kilnlm.runtime.locks import locked
from kilnlm.tokenizers import Tokenizer, load_tokenizer
from kilnlm.tokenizers.byte_level import (
    MIN_BPE_VOCAB_SIZE,
    as_trained_bpe,
    cut_long_runs,
    has_combining_marks,
    train_bpe,
)
from kilnlm.tokenizers.chatml import MARKERS, with_chat_template

# These decide the sample. A stored run that has lost its tokenizer depends on them to train the same one.
_SAMPLE_BYTES_PER_VOCAB_ENTRY = 1500
_MIN_SAMPLE_BYTES = 4_000_000
_MAX_SAMPLE_BYTES = 64_000_000
_BYTES_READ_PER_BYTE_SAMPLED = 16
_BYTES_DOWNLOADED_PER_BYTE_SAMPLED = 2
_EXCERPT_CHARS = 1 << 14

_TOKENIZER_FILE = "tokenizer/tokenizer.json"  # in a cache entry
_PATHS_IN_DESCRIPTION = 3


def resolve_tokenizer(spec: str, data: DataConfig) -> Tokenizer:
    """With a chat template, where the run learns conversations."""
    tokenizer = _load_or_train(spec, data)
    if data.chat_loss and any(
        source.has_conversations for source in find_source_files(data, validation=False)
    ):
        return with_chat_template(tokenizer, add_bos=data.marks == "bos_eos")
    return tokenizer


def _load_or_train(spec: str, data: DataConfig) -> Tokenizer:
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
        notices.note(
            f"The text has too few repeated pairs for {spec}: the vocabulary size is {tokenizer.vocab_size:,}."
        )
    return tokenizer


def _load_or_train_bpe(vocab_size: int, sources: list[SourceFiles], data: DataConfig) -> Tokenizer:
    cache = cache_folder(data.cache_dir)
    cache_key = _cache_key(vocab_size, sources, data)
    if not entry_folder(cache, "tokenizer", cache_key).exists():
        earlier_key = _find_entry_of_earlier_version(vocab_size, sources, data)
        if earlier_key and data.pipeline_version > LAST_VERSION_WITHOUT_CHAT:
            notices.note(
                f"Taking the bpe:{vocab_size} that an earlier release cached. It reserves no ids for chat."
            )
        cache_key = earlier_key or cache_key
    paths = ", ".join(source.options.path for source in sources[:_PATHS_IN_DESCRIPTION])
    with (
        use_entry(cache, "tokenizer", cache_key, f"bpe:{vocab_size} trained on {paths}") as entry,
        explain_write_errors(cache),
        locked(entry / "lock"),  # one rank trains, and the others wait
    ):
        path = entry / _TOKENIZER_FILE
        tokenizer = _load_cached(path)
        if tokenizer is None:
            tokenizer = _train(vocab_size, sources, data)
            remove_unfinished(entry)
            with atomic_folder(path.parent) as draft:
                tokenizer.save(draft)
            write_checksum(path)
        return tokenizer


def _load_cached(path: Path) -> Tokenizer | None:
    if not path.exists():
        return None
    if not has_checksum(path) or matches_checksum(path):
        with suppress(Exception):  # `tokenizers` raises nothing narrower
            return as_trained_bpe(tokenizers.Tokenizer.from_file(str(path)))
    notices.note(f"The cached tokenizer {path} is damaged. It is trained again.")
    return None


def _cache_key(vocab_size: int, sources: list[SourceFiles], data: DataConfig) -> list[object]:
    sizes = _sample_sizes(vocab_size, sources, data)
    plans = [_plan_sample(source, data, size) for source, size in zip(sources, sizes, strict=True)]
    sampling: object = [data.pipeline_version, plans]
    if data.pipeline_version == FIRST_PIPELINE_VERSION:
        sampling = stream_head_bytes(data) if data.stream else False
    weights = _weights(sources, data)
    return [
        [
            vocab_size,
            weights,
            max(val_fraction_of(source, data) for source in sources),
            data.drop_duplicates,
            data.layout == "rows",
        ],
        sampling,
        [[source.changed_read_options(), [file.stamp for file in source.inputs]] for source in sources],
    ]


def _find_entry_of_earlier_version(
    vocab_size: int, sources: list[SourceFiles], data: DataConfig
) -> list[object] | None:
    """Its key. It lacks ChatML's markers, which can be added later, and tokens may have been cached with it."""
    old_data = data.model_copy(
        update={"pipeline_version": min(data.pipeline_version, LAST_VERSION_WITHOUT_CHAT)}
    )
    old_key = _cache_key(vocab_size, sources, old_data)
    if entry_folder(cache_folder(data.cache_dir), "tokenizer", old_key).exists():
        return old_key
    return _find_equal_entry_of_version_1(vocab_size, sources, old_data)


def _find_equal_entry_of_version_1(
    vocab_size: int, sources: list[SourceFiles], data: DataConfig
) -> list[object] | None:
    """Its key. Only small sources are compared: a larger one is trained on once more, and not read at each start."""
    if sum(source.estimate_text_bytes() for source in sources) > _MIN_SAMPLE_BYTES:
        return None
    old_data = data.model_copy(update={"pipeline_version": FIRST_PIPELINE_VERSION})
    old_key = _cache_key(vocab_size, sources, old_data)
    if not entry_folder(cache_folder(data.cache_dir), "tokenizer", old_key).exists():
        return None
    texts = _training_texts(vocab_size, sources, data)
    if has_combining_marks(texts) or texts != _training_texts(vocab_size, sources, old_data):
        return None
    return old_key


def _train(vocab_size: int, sources: list[SourceFiles], data: DataConfig) -> Tokenizer:
    texts = _training_texts(vocab_size, sources, data)
    size = console.format_bytes(sum(len(text.encode()) for text in texts))
    console.say(
        f"Training a BPE tokenizer with a vocabulary size of {vocab_size:,} on {size} of the training text."
    )
    mark_aware = data.pipeline_version > FIRST_PIPELINE_VERSION and has_combining_marks(texts)
    has_room = vocab_size >= MIN_BPE_VOCAB_SIZE + len(MARKERS)
    markers = MARKERS if data.pipeline_version > LAST_VERSION_WITHOUT_CHAT and has_room else ()
    return train_bpe(texts, vocab_size - len(markers), mark_aware=mark_aware).with_special_tokens(markers)


def _training_texts(vocab_size: int, sources: list[SourceFiles], data: DataConfig) -> list[str]:
    texts = []
    for source, sample_bytes in zip(sources, _sample_sizes(vocab_size, sources, data), strict=True):
        texts += sample_training_text(source, data, sample_bytes)
    if data.pipeline_version == FIRST_PIPELINE_VERSION:
        return texts
    return [part for text in texts for part in cut_long_runs(text)]


def _weights(sources: list[SourceFiles], data: DataConfig) -> list[float]:
    return data.weights or [source.options.weight or 1.0 for source in sources]


def _sample_sizes(vocab_size: int, sources: list[SourceFiles], data: DataConfig) -> list[int]:
    total_bytes = min(max(vocab_size * _SAMPLE_BYTES_PER_VOCAB_ENTRY, _MIN_SAMPLE_BYTES), _MAX_SAMPLE_BYTES)
    weights = _weights(sources, data)
    return [int(total_bytes * weight / sum(weights)) for weight in weights]


def _plan_sample(source: SourceFiles, data: DataConfig, sample_bytes: int) -> SamplePlan:
    """From version 2 on it is the same for a stream, which so finds the tokens that `prepare` has cached."""
    is_version_1 = data.pipeline_version == FIRST_PIPELINE_VERSION
    if is_version_1 and data.stream:
        return SamplePlan(sample_bytes, stream_head_bytes(data), _EXCERPT_CHARS)
    is_download = is_hub_source(source.options.path) and not is_version_1
    surplus = _BYTES_DOWNLOADED_PER_BYTE_SAMPLED if is_download else _BYTES_READ_PER_BYTE_SAMPLED
    return SamplePlan(sample_bytes, max(sample_bytes * surplus, _MIN_SAMPLE_BYTES), _EXCERPT_CHARS)


def sample_training_text(source: SourceFiles, data: DataConfig, sample_bytes: int) -> list[str]:
    """Up to about `sample_bytes` of text, evenly from the first part of the source, without validation data."""
    return take_sample(source, data, _plan_sample(source, data, sample_bytes))
