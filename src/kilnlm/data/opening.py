"""Opening a located source: in place, through the cache, or as a stream."""

import hashlib
import json
import shutil
from contextlib import ExitStack
from pathlib import Path

from kilnlm.config.data import DataConfig
from kilnlm.data.sources import BYTES_A_TOKEN, Located
from kilnlm.data.store.file_arrays import OpenFiles
from kilnlm.data.store.token_files import open_token_files, spread
from kilnlm.data.store.token_store import Store
from kilnlm.data.store.tokenized_source import Tokenised, stores_of
from kilnlm.data.store.validation_split import held_fraction, split, stream_head_bytes
from kilnlm.data.tokenize.cache import cache_folder, use_entry
from kilnlm.data.tokenize.chunks import Reader
from kilnlm.data.tokenize.encoding import Encoder
from kilnlm.data.tokenize.shard_jobs import SHARD_BYTES, Job, complete
from kilnlm.data.tokenize.streaming import Stream
from kilnlm.runtime import console
from kilnlm.runtime.errors import UserError
from kilnlm.tokenizers import Tokenizer


class Opener:
    """What it opens stays open until `stack` closes."""

    def __init__(self, data: DataConfig, tokenizer: Tokenizer | None, stack: ExitStack) -> None:
        self._data, self._tokenizer, self._stack = data, tokenizer, stack
        self._encoder, self._files = Encoder(tokenizer, data), OpenFiles()
        stack.callback(self._files.close)

    def whole(self, source: Located) -> Tokenised:
        shards = []
        if source.token_files:
            for key, value in (
                ("max_rows", source.options.max_rows),
                ("drop_duplicates", self._data.drop_duplicates),
            ):
                if value:
                    console.warn(
                        f"data.{key} does not apply to {source.name}: token files are read as they are."
                    )
            whole = kept = open_token_files(source.token_files, source.options, self._tokenizer, self._files)
            held = Store([])
        else:
            job = self._job(source)
            shards = complete(job.parts(), source.name)
            whole, kept, held = stores_of(shards)
        return Tokenised(source.name, whole, *self._split(kept, held), shards)

    def stream(self, source: Located, needed_tokens: int | None) -> Stream:
        job, window = self._job(source), self._data.shuffle_window
        self._state_disk(source, needed_tokens, job.folder)
        head_bytes = stream_head_bytes(self._data) if job.val_fraction else 0
        stream = Stream(job, self._split, head_bytes, window, needed_tokens)
        self._stack.callback(stream.close)
        return stream

    def stream_digest(self, source: Located) -> str:
        """Stands in for the digest of ids that do not exist yet: the options, and samples of the files."""
        options = {key: value for key, value in source.reading().items() if key != "max_bad_fraction"}
        sizes = [one.size for one in source.inputs]
        digest = hashlib.sha256(json.dumps([self._encoder.recipe, options, sizes], sort_keys=True).encode())
        chosen = spread(source.inputs, 256)
        pieces = max(4, 256 // len(chosen))
        for one in chosen:
            if not Path(one.name).is_file():
                digest.update(one.stamp.encode())  # on the Hub, where it names the commit
                continue
            size = one.size or 0
            last = max(0, size - 4096)
            for start in sorted({last * index // (pieces - 1) for index in range(pieces)}):
                digest.update(self._files.read(one.name, start, min(size, 4096)))
        return digest.hexdigest()

    def _split(self, kept: Store, held: Store) -> tuple[Store, Store, bool]:
        layout = self._data.layout or ("rows" if kept.has_labels or held.has_labels else "packed")
        return split(kept, held, held_fraction(self._data), self._tokenizer, whole_documents=layout == "rows")

    def _job(self, source: Located) -> Job:
        data, fraction = self._data, held_fraction(self._data)
        if source.is_text and self._tokenizer is None:
            raise UserError(
                f"{source.options.path} holds text, which needs a tokenizer. Name one with --tokenizer."
            )
        stamps = [[one.name, one.stamp] for one in source.inputs]
        recipe = [self._encoder.recipe, source.reading(), fraction, data.drop_duplicates, stamps]
        entry = use_entry(cache_folder(data.cache_dir), "tokens", recipe, f"tokens of {source.options.path}")
        return Job(
            source.name,
            self._stack.enter_context(entry),
            Reader(source.inputs, source.options.max_rows),
            self._encoder,
            self._files,
            fraction,
            data.drop_duplicates,
        )

    def _state_disk(self, source: Located, needed_tokens: int | None, folder: Path) -> None:
        vocab_size = self._tokenizer.vocab_size if self._tokenizer else 2**32
        bytes_a_token = 1 if vocab_size < 512 else BYTES_A_TOKEN
        limits = [] if source.text_bytes is None else [source.text_bytes / bytes_a_token]
        if needed_tokens is not None:
            limits.append(needed_tokens + self._data.shuffle_window + SHARD_BYTES / bytes_a_token)
        width = 2 if vocab_size <= 2**16 else 4
        disk = (
            f"up to about {console.size(min(limits) * width)}"
            if limits
            else f"{width} bytes for each one read"
        )
        console.say(
            f"Streaming {source.name}, shuffled in windows of {console.count(self._data.shuffle_window)} "
            f"tokens. Its tokens will take {disk} in {folder.parent}."
        )
        if limits and min(limits) * width > (free := shutil.disk_usage(folder).free):
            console.warn(
                f"Only {console.size(free)} is free there. Name a larger disk with --data.cache_dir."
            )
