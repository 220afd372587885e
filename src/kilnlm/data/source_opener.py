"""From a source's files to its token ids: in place, through the cache, or as a stream."""

import hashlib
import json
import shutil
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from kilnlm.config.data import DataConfig
from kilnlm.data.source_files import BYTES_PER_TOKEN, SourceFiles, val_fraction_of
from kilnlm.data.store.file_arrays import FilePool
from kilnlm.data.store.shards import bytes_per_token_id
from kilnlm.data.store.token_files import open_token_files, take_evenly
from kilnlm.data.store.token_store import TokenStore, evenly_spaced
from kilnlm.data.store.tokenized_source import TokenizedSource, join_shards, split_shards_by_hash
from kilnlm.data.store.validation_split import Split, stream_head_bytes
from kilnlm.data.tokenize.cache import cache_folder, use_entry
from kilnlm.data.tokenize.chunks import SourceReader
from kilnlm.data.tokenize.conversation_encoding import ConversationEncoder
from kilnlm.data.tokenize.encoding import ChunkEncoder
from kilnlm.data.tokenize.partitions import SHARD_BYTES, TokenizeJob, tokenize_all
from kilnlm.data.tokenize.streaming import TokenStream
from kilnlm.runtime import console, notices
from kilnlm.runtime.errors import UserError
from kilnlm.tokenizers import Tokenizer
from kilnlm.tokenizers.byte_level import BYTE_VOCAB_LIMIT

# The sample of a stream's files that its digest covers. Stored runs depend on these.
_DIGEST_FILES = 256
_DIGEST_BLOCKS = 256
_DIGEST_MIN_BLOCKS_PER_FILE = 4
_DIGEST_BLOCK_BYTES = 4096


class SourceOpener:
    """What it opens stays open, and safe from `kilnlm cache clear`, until `stack` closes."""

    def __init__(self, data: DataConfig, tokenizer: Tokenizer | None, stack: ExitStack) -> None:
        self._data = data
        self._tokenizer = tokenizer
        self._stack = stack
        self._encoder = ChunkEncoder(tokenizer, data)
        self._file_pool = FilePool()
        stack.callback(self._file_pool.close)

    def open_whole(self, source: SourceFiles) -> TokenizedSource:
        """Tokenizes whatever the cache lacks."""
        if source.token_files:
            return self._open_in_place(source)
        shards = tokenize_all(self._make_job(source))
        if source.has_conversations:
            shards = [
                replace(
                    shard,
                    train=replace(shard.train, has_conversations=True),
                    val=replace(shard.val, has_conversations=True),
                )
                for shard in shards
            ]
        return TokenizedSource(source.name, join_shards(shards), split_shards_by_hash(shards), shards)

    def open_stream(self, source: SourceFiles, needed_tokens: int | None) -> TokenStream:
        job = self._make_job(source)
        self._print_disk_estimate(source, needed_tokens, job.folder)
        stream = TokenStream(
            job,
            head_bytes=stream_head_bytes(self._data) if job.val_fraction else 0,
            read_ahead_tokens=self._data.shuffle_window,
            needed_tokens=needed_tokens,
        )
        self._stack.callback(stream.close)
        return stream

    def stream_digest(self, source: SourceFiles) -> str:
        """Stands in for the digest of tokens that do not exist yet: the options, and samples of the files."""
        options = source.changed_read_options()
        options.pop("max_bad_fraction", None)  # a resume may raise it, to get past bad records
        sizes = [file.size for file in source.inputs]
        digest = hashlib.sha256(
            json.dumps([self._encoder.cache_key, options, sizes], sort_keys=True).encode()
        )
        sampled_files = take_evenly(source.inputs, _DIGEST_FILES)
        blocks_per_file = max(_DIGEST_MIN_BLOCKS_PER_FILE, _DIGEST_BLOCKS // len(sampled_files))
        for file in sampled_files:
            if not Path(file.name).is_file():
                digest.update(file.stamp.encode())  # on the Hub, where the stamp names the commit
                continue
            size = file.size
            block_bytes = min(size, _DIGEST_BLOCK_BYTES)
            for offset in evenly_spaced(size - block_bytes, blocks_per_file):
                digest.update(self._file_pool.read(file.name, offset, block_bytes))
        return digest.hexdigest()

    def _open_in_place(self, source: SourceFiles) -> TokenizedSource:
        filters = {"max_rows": source.options.max_rows, "drop_duplicates": self._data.drop_duplicates}
        for key, value in filters.items():
            if value:
                notices.warn(f"data.{key} does not apply to {source.name}: token files are read as they are.")
        store = open_token_files(source.token_files, source.options, self._tokenizer, self._file_pool)
        # Token files have no document hashes, so the hash selects nothing.
        return TokenizedSource(source.name, store, Split(store, TokenStore([]), by_hash=True), shards=[])

    def _make_job(self, source: SourceFiles) -> TokenizeJob:
        if source.is_text and self._tokenizer is None:
            raise UserError(
                f"{source.options.path} holds text, which needs a tokenizer. Name one with --tokenizer."
            )
        encoder = self._encoder
        if source.has_conversations:
            encoder = ChunkEncoder(
                self._tokenizer, self._data, ConversationEncoder(self._tokenizer, source.name)
            )
        val_fraction = val_fraction_of(source, self._data)
        cache_key = [
            encoder.cache_key,
            source.changed_read_options(),
            val_fraction,
            self._data.drop_duplicates,
            [[file.name, file.stamp] for file in source.inputs],
        ]
        cache = cache_folder(self._data.cache_dir)
        entry = use_entry(cache, "tokens", cache_key, f"tokens of {source.options.path}")
        return TokenizeJob(
            source_name=source.name,
            folder=self._stack.enter_context(entry),
            reader=SourceReader(source.inputs, source.options.max_rows),
            encoder=encoder,
            file_pool=self._file_pool,
            val_fraction=val_fraction,
            drop_duplicates=self._data.drop_duplicates,
        )

    def _print_disk_estimate(self, source: SourceFiles, needed_tokens: int | None, entry: Path) -> None:
        vocab_size = 2**32 if self._tokenizer is None else self._tokenizer.vocab_size
        text_bytes_per_token = 1 if vocab_size < BYTE_VOCAB_LIMIT else BYTES_PER_TOKEN
        disk_bytes_per_token = bytes_per_token_id(vocab_size)

        # The stream stops at the end of the source, or a window and a shard beyond what the run needs.
        tokens = source.estimate_text_bytes() / text_bytes_per_token
        if needed_tokens is not None:
            tokens = min(
                tokens, needed_tokens + self._data.shuffle_window + SHARD_BYTES / text_bytes_per_token
            )
        disk_bytes = tokens * disk_bytes_per_token
        console.say(
            f"Streaming {source.name}, shuffled in windows of {console.format_count(self._data.shuffle_window)} "
            f"tokens. Its tokens will take up to about {console.format_bytes(disk_bytes)} in {entry.parent}."
        )
        free_bytes = shutil.disk_usage(entry).free
        if disk_bytes > free_bytes:
            console.warn(
                f"Only {console.format_bytes(free_bytes)} is free there. Name a larger disk with --data.cache_dir."
            )
