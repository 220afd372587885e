"""Small corpora and tokenizers for the data and tokenizer tests."""

import hashlib
import json
import random
import signal
import subprocess
import sys
from functools import cache

import numpy as np
import tokenizers

from kilnlm.config.data import DataConfig
from kilnlm.data.corpus import open_corpus
from kilnlm.data.sampling.batch import IGNORE_INDEX
from kilnlm.data.tokenize import chunks, partitions
from kilnlm.runtime import notices
from kilnlm.tokenizers import load_tokenizer
from kilnlm.tokenizers.byte_level import train_bpe

BYTES = load_tokenizer("bytes")
EOS = 256
GPT2, SMOL, T5 = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M", "google-t5/t5-small"
_LETTERS = random.Random(0)
_WORDS = ["".join(_LETTERS.choices("etaoinshrdlu", k=_LETTERS.randint(1, 8))) for _ in range(500)]
_WORDS += ["é中", "1234567", "it's", "\n", "\n\n ", ",", "."]


def prose(words, seed=0):
    return " ".join(random.Random(seed).choices(_WORDS, k=words))


def documents(count, words=20, tag="d"):
    """All different, and of different lengths."""
    return [f"{tag}{n} {prose(1 + n * 7 % (2 * words), n)}" for n in range(count)]


TEXTS = documents(1200)


def write_jsonl(path, rows):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps({"text": r} if isinstance(r, str) else r) + "\n" for r in rows))
    return path


def write_ids(path, ids, dtype="<u2"):
    np.asarray(ids).astype(dtype).tofile(path)
    return path


def opened(train=(), tokenizer=BYTES, vocab_size=None, needed_tokens=None, **options):
    data = DataConfig(train=train, **{"val_fraction": 0, **options})
    notices.start()  # as each command does
    size = vocab_size or (tokenizer.vocab_size if tokenizer else 2**17)
    return open_corpus(data, tokenizer, vocab_size=size, needed_tokens=needed_tokens)


def checked(path, *args, **options):
    """What `kilnlm prepare --json` prints."""
    with opened(path, *args, **options) as corpus:
        return corpus.check(32)


def with_eos(texts, tokenizer=BYTES):
    return [index for text in texts for index in (*tokenizer.encode(text), tokenizer.eos_id)]


def digest_of(ids):
    return hashlib.sha256(np.asarray(ids, "<u4").tobytes()).hexdigest()


def sequences_of(batch):
    """Each sequence's ids: its inputs and its last target."""
    rows = zip(batch.inputs.tolist(), batch.targets.tolist(), batch.lengths.tolist(), strict=True)
    return [(*inputs[:length], targets[length - 1]) for inputs, targets, length in rows]


def packed(ids, seq_len):
    return [tuple(ids[at : at + seq_len + 1]) for at in range(0, len(ids) - seq_len, seq_len)]


def epoch(corpus, seq_len, seed=0):
    sampler = corpus.sampler(seq_len, seed)
    return sequences_of(sampler.batch(range(sampler.sequences_per_epoch)))


def validation_ids(corpus, seq_len=64):
    (val,) = corpus.validation_sets(seq_len, None).values()
    batch = val.batch(range(len(val)))
    return [int(batch.inputs[0, 0]), *batch.targets[batch.targets != IGNORE_INDEX].tolist()]


def shrink_shards(set_value=setattr):
    """Make a few kilobytes take many chunks, shards and partitions."""
    set_value(chunks, "CHUNK_BYTES", 1000)
    set_value(partitions, "FIRST_SHARD_BYTES", 2000)
    set_value(partitions, "SHARD_BYTES", 8000)
    set_value(partitions, "PARTITION_BYTES", 20_000)


def start_python(code, *args):
    """A process with this kit imported, and shards shrunk."""
    head = f"import sys; sys.path[:0] = {sys.path!r}; from data.kit import *; shrink_shards()\n"
    command = [sys.executable, "-c", head + code, *map(str, args)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


# Prepares its first argument, and stops for a line of input before it writes its n-th shard.
_PAUSING = """
from kilnlm.data.tokenize.shard_writer import ShardWriter
write, written = ShardWriter.write, []
def pausing(self, path):
    written.append(path)
    if len(written) == int(sys.argv[2]):
        print("paused", flush=True)
        input()
    write(self, path)
ShardWriter.write = pausing
with opened(sys.argv[1], **json.loads(sys.argv[3])) as corpus:
    print(corpus.check(32)["digest"], len(written))
"""


def start_paused(path, shard, options="{}"):
    """A process that holds a partition's lock, and is about to write its n-th shard."""
    process = start_python(_PAUSING, path, shard, options)
    assert process.stdout.readline() == "paused\n"
    return process


def kill(process):
    process.send_signal(signal.SIGKILL)
    process.communicate()


def in_bulk(encode, texts):
    ids, offsets = encode(texts)
    return [part.tolist() for part in np.split(ids, offsets[1:-1])]


@cache
def trained_bpe():
    return train_bpe([prose(3000)], 400)


@cache
def llama_style(metaspace=False):
    """As Llama 2's: a space put first, no splitting into words, bytes as a fallback, and a BOS added."""
    trained = tokenizers.Tokenizer(tokenizers.models.BPE())
    trained.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    text = prose(3000).replace("é中", "").replace("\n", "")
    trained.train_from_iterator([text], tokenizers.trainers.BpeTrainer(vocab_size=300, show_progress=False))
    model = json.loads(trained.to_str())["model"]
    names = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *model["vocab"], "▁▁"]
    merges = [*map(tuple, model["merges"]), ("▁", "▁")]
    vocab = {name: index for index, name in enumerate(names)}
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True)
    )
    backend.add_special_tokens(names[:3])
    normalizers, decoders = tokenizers.normalizers, tokenizers.decoders
    if metaspace:
        backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return backend.to_str()


def word_level(vocab, special=()):
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocab, unk_token=next(iter(vocab))))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(list(special))
    return backend.to_str()


def loaded(folder, tokenizer_json, **files):
    folder.mkdir(exist_ok=True)
    (folder / "tokenizer.json").write_text(tokenizer_json)
    for name, settings in files.items():
        (folder / f"{name}.json").write_text(json.dumps(settings))
    return load_tokenizer(str(folder))


@cache
def from_hub(name):
    import pytest

    from kilnlm.runtime.errors import UserError

    try:
        return load_tokenizer(name)
    except UserError as error:
        if "did not supply" not in str(error):
            raise
        pytest.skip(f"{name} cannot be downloaded here")


def warned():
    """The warnings of the latest command."""
    return "\n".join(notice.text for notice in notices.collected() if notice.level == "warning")


def zero_the_middle(path):
    content = path.read_bytes()
    start, count = len(content) // 2, len(content) // 8
    path.write_bytes(content[:start] + bytes(count) + content[start + count :])


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


DAMAGES = {
    "missing": lambda path: path.unlink(),
    "empty": lambda path: path.write_bytes(b""),
    "cut short": lambda path: path.write_bytes(path.read_bytes()[: path.stat().st_size // 2]),
    "zeroed": zero_the_middle,
    "flipped": flip_a_bit,
    "a list": lambda path: path.write_text("[1]\n"),
    "wrong types": lambda path: path.write_text('{"description": 1, "columns": 1, "model": 1}\n'),
}
