"""The run's tokenizer: loaded, or trained on a sample of the training documents and cached."""

from contextlib import ExitStack, closing

import numpy as np
from filelock import FileLock

from kilnlm.config.data import DataConfig
from kilnlm.config.values import parse_count
from kilnlm.data.sources import Located, locate
from kilnlm.data.store.validation_split import held_fraction, is_fair, is_held, stream_head_bytes
from kilnlm.data.tokenize.cache import cache_folder, use_entry, writing_to
from kilnlm.data.tokenize.chunks import Cursor, Reader
from kilnlm.data.tokenize.duplicates import Seen
from kilnlm.data.tokenize.encoding import limit_threads
from kilnlm.runtime import console
from kilnlm.runtime.errors import UserError
from kilnlm.runtime.files import atomic_folder, sweep_unfinished
from kilnlm.tokenizers import Tokenizer, has_tokenizer, load_tokenizer
from kilnlm.tokenizers.byte_level import SMALLEST_VOCABULARY, train_bpe

_SAMPLE_BYTES_AN_ID = 1500
_SAMPLE_BYTES = (4_000_000, 64_000_000)
_READ_FOR_EACH_SAMPLED = 16
_SEGMENT_CHARS = 1 << 14


def resolve_tokenizer(spec: str, data: DataConfig) -> Tokenizer:
    limit_threads(data.workers)
    kind, _, size = spec.partition(":")
    if kind != "bpe":
        return load_tokenizer(spec)
    try:
        vocab_size = parse_count(size)
    except ValueError:
        vocab_size = 0
    if vocab_size < SMALLEST_VOCABULARY:
        raise UserError(
            f"--tokenizer {spec} needs a size of at least {SMALLEST_VOCABULARY} (the bytes and an EOS), "
            "as in bpe:8192."
        )
    sources = locate(data, validation=False)
    if not sources:
        raise UserError(f"--tokenizer {spec} is trained on the training text. Name that with --data.")
    for source in (source for source in sources if not source.is_text):
        raise UserError(
            f"--tokenizer {spec} is trained on text, but {source.options.path} holds token ids. "
            "Name the tokenizer that made them."
        )
    tokenizer = _trained(vocab_size, sources, data)
    if tokenizer.vocab_size < vocab_size:
        console.say(f"The text has too few repeated pairs for {spec}: it gives {tokenizer.vocab_size:,} ids.")
    return tokenizer


def _trained(vocab_size: int, sources: list[Located], data: DataConfig) -> Tokenizer:
    weights = data.weights or [source.options.weight or 1.0 for source in sources]
    recipe = [
        [vocab_size, weights, held_fraction(data), data.drop_duplicates, data.layout == "rows"],
        data.stream and stream_head_bytes(data),
        [[source.reading(), [one.stamp for one in source.inputs]] for source in sources],
    ]
    cache, paths = cache_folder(data.cache_dir), ", ".join(source.options.path for source in sources[:3])
    with use_entry(cache, "tokenizer", recipe, f"bpe:{vocab_size} trained on {paths}") as entry:
        folder = entry / "tokenizer"
        with writing_to(cache), FileLock(entry / "lock"):
            if not has_tokenizer(folder):
                wanted = int(np.clip(vocab_size * _SAMPLE_BYTES_AN_ID, *_SAMPLE_BYTES))
                texts = [
                    text
                    for source, weight in zip(sources, weights, strict=True)
                    for text in training_sample(source, data, int(wanted * weight / sum(weights)))
                ]
                size = console.size(sum(len(text.encode()) for text in texts))
                console.say(f"Training a BPE tokenizer of {vocab_size:,} ids on {size} of the training text.")
                tokenizer = train_bpe(texts, vocab_size)
                sweep_unfinished(entry)
                with atomic_folder(folder) as draft:
                    tokenizer.save(draft)
        return load_tokenizer(str(folder))


def training_sample(source: Located, data: DataConfig, wanted: int) -> list[str]:
    """At most about `wanted` bytes, evenly from the first part of the source, and none that is held out."""
    fraction = held_fraction(data)
    limit = max(wanted * _READ_FOR_EACH_SAMPLED, _SAMPLE_BYTES[0])
    if data.stream:
        limit = stream_head_bytes(data)
    # For the documents that their hash keeps and those it holds: the bytes so far, and the sampled
    # segments, each with its number and the byte up to which text must be free for training to use it.
    sizes, count, stride, sampled, ended = [0, 0], 0, 1, 0, False
    segments: list[tuple[int, int, int, str]] = []
    with ExitStack() as stack:
        seen = stack.enter_context(closing(Seen())) if data.drop_duplicates else None
        reader = Reader(source.inputs, source.options.max_rows)
        bundles = reader.bundles(
            Cursor(0), len(source.inputs), seen, lambda pieces: (("", one) for one in pieces)
        )
        for bundle in stack.enter_context(closing(bundles)):
            whole = bundle.context is None
            sides = is_held(np.array(bundle.hashes, np.uint64), fraction).tolist() if whole else [False]
            for text, size, side in zip(bundle.items, bundle.sizes, sides, strict=True):
                if not isinstance(text, str):
                    continue
                end = sizes[side] + size
                for start in range(0, len(text), _SEGMENT_CHARS):
                    segment = text[start : start + _SEGMENT_CHARS]
                    sizes[side] += size if len(segment) == len(text) else len(segment.encode())
                    if count % stride == 0:
                        segments.append((count, side, end if data.layout == "rows" else sizes[side], segment))
                        sampled += len(segment)
                    count += 1
            while sampled > wanted * 4 // 3 and len(segments) > 1:
                stride *= 2
                segments = [one for one in segments if one[0] % stride == 0]
                sampled = sum(len(one[-1]) for one in segments)
            ended = bundle.last
            if sum(sizes) > limit:
                break

    # As in `split`: where the hashes pick an unfair share, their documents go first and the tail is held.
    total = sum(sizes)
    fair = is_fair(sizes[1], total, fraction)
    free = total if fair and ended else total - int(total * fraction)
    texts = []
    for _, side, end, segment in segments:
        excess = end + (0 if side else sizes[1]) - free
        if (side and (fair or not ended)) or (excess > 0 and data.layout == "rows"):
            continue
        texts.append(segment if excess <= 0 else segment.encode()[:-excess].decode(errors="ignore"))
    return texts
