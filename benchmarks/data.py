"""Speed and memory of the data path: python benchmarks/data.py [speed] [memory] [sampler]

The text is made from the Python manual in KILNLM_TEST_DATA, or else from the standard library. Each document
is 20 paragraphs drawn at random, so no two are alike. One of the 20 has its letters permuted in a new way,
which keeps words coming that no encoder has in its cache.
"""

import gzip
import hashlib
import json
import os
import random
import string
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from statistics import median
from typing import Any

from common import in_child, main, measure

TOKENIZER = "openai-community/gpt2"
VOCAB_SIZE = 50257
EOS_ID = 50256
MB = 10**6


@cache
def paragraphs() -> list[str]:
    if folder := os.environ.get("KILNLM_TEST_DATA"):
        print("Text: paragraphs of the Python manual, remixed")
        with gzip.open(Path(folder, "pydocs/train.jsonl.gz")) as file:
            texts = [json.loads(line)["text"] for line in file]
    else:
        print("Text: paragraphs of the standard library, remixed")
        texts = [path.read_text("utf-8") for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))]
    return [paragraph for text in texts for paragraph in text.split("\n\n") if paragraph.strip()]


def documents(size: int) -> Iterator[str]:
    rng = random.Random(0)
    letters = string.ascii_lowercase
    while size > 0:
        chosen = rng.choices(paragraphs(), k=20)
        chosen[10] = chosen[10].translate(str.maketrans(letters, "".join(rng.sample(letters, 26))))
        text = "\n\n".join(chosen)
        yield text
        size -= len(text.encode())


def write_corpus(folder: Path, megabytes: int, *, one_document: bool = False) -> Path:
    path = folder / f"{megabytes}.{'txt' if one_document else 'jsonl'}"
    if not path.exists():
        with path.open("w", encoding="utf-8") as file:
            for text in documents(megabytes * MB):
                file.write((text if one_document else json.dumps({"text": text})) + "\n")
    return path


def prepare(path: Path, cache_dir: Path) -> dict[str, Any]:
    return measure(
        "-m",
        "kilnlm",
        "prepare",
        "--data",
        path,
        "--tokenizer",
        TOKENIZER,
        "--json",
        "--data.cache_dir",
        cache_dir,
    )


def encode_loop(path: str) -> dict[str, Any]:
    """The usual script: `tokenizer.encode` on each document, and the ids into a file."""
    import numpy as np
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(TOKENIZER, "tokenizer.json", local_files_only=True))
    tokenizer.encode_special_tokens = True
    digest = hashlib.sha256()
    with Path(path).open("rb") as lines, tempfile.TemporaryFile() as out:
        for line in lines:
            ids = np.array([*tokenizer.encode(json.loads(line)["text"]).ids, EOS_ID], "<u4")
            digest.update(ids.data)
            out.write(ids.astype("<u2").data)
    return {"digest": digest.hexdigest()}


def read_epoch(path: str) -> dict[str, Any]:
    """What training's reader does, without the model."""
    with _open(path) as data:
        sampler = data.sampler(1024, seed=0)
        for start in range(0, sampler.sequences_per_epoch, 64):
            sampler.batch(range(start, start + 64))
    return {}


def _open(path: str, **options: Any) -> Any:
    from kilnlm.config.data import DataConfig
    from kilnlm.data.corpus import open_corpus
    from kilnlm.tokenizers import load_tokenizer

    return open_corpus(DataConfig(train=path, **options), load_tokenizer(TOKENIZER), vocab_size=VOCAB_SIZE)


def time_sampler(path: str) -> dict[str, Any]:
    rates = {}
    for seq_len, batch_size, masked in (
        (256, 16, False),
        (1024, 64, False),
        (1024, 64, True),
        (4096, 64, False),
    ):
        with _open(path, mask_documents=masked) as data:
            sampler = data.sampler(seq_len, seed=0)
            seconds = []
            for start in range(0, 20_000_000 // seq_len, batch_size):
                began = time.perf_counter()
                sampler.batch(range(start, start + batch_size))
                seconds.append(time.perf_counter() - began)
        shape = f"{seq_len} x {batch_size}"
        if masked:
            shape += ", documents masked"
        rates[shape] = len(seconds) * batch_size * seq_len / sum(seconds)
    return {"rates": rates}


def time_seeks(folder: str) -> dict[str, Any]:
    opening = _open(folder, token_dtype="uint16")
    began = time.perf_counter()
    with opening as data:
        sampler = data.sampler(1024, seed=0)
        opened = time.perf_counter() - began
        seconds = []
        for position in random.Random(0).sample(range(3 * sampler.sequences_per_epoch), 50):
            began = time.perf_counter()
            sampler.batch(range(position, position + 64))
            seconds.append(time.perf_counter() - began)
    return {"open": opened, "batch": median(seconds)}


def speed(folder: Path) -> None:
    path = write_corpus(folder, 200)
    prepare(write_corpus(folder, 1), folder / "cache")  # downloads the tokenizer
    runs = []
    for _ in range(3):
        with tempfile.TemporaryDirectory(dir=folder) as empty:
            runs.append(prepare(path, Path(empty)))
    ours = sorted(runs, key=lambda run: run["wall"])[1]
    loop = in_child(encode_loop, path)
    print(f"\nTokenizing {ours['bytes'] / MB:.0f} MB into {ours['tokens']:,} tokens, from start to exit")
    for name, run in (("tokenizer.encode loop", loop), ("kilnlm prepare (median of 3)", ours)):
        rate = ours["bytes"] / MB / run["wall"]
        print(f"  {name:<30}{run['wall']:7.2f} s {rate:6.1f} MB/s {run['cpu']:7.1f} s of CPU")
    print(f"  ratio {loop['wall'] / ours['wall']:.1f}x (target 20x)")
    if loop["digest"] != ours["digest"]:
        sys.exit("The ids differ.")
    print("  identical ids")


def memory(folder: Path) -> None:
    print(f"\n{'Peak memory':<24}{'prepare':>9}{'reader':>10}")
    for name, megabytes, one_document in (
        ("100 MB", 100, False),
        ("1 GB", 1000, False),
        ("one 100 MB document", 100, True),
    ):
        path = write_corpus(folder, megabytes, one_document=one_document)
        peaks = prepare(path, folder / "cache"), in_child(read_epoch, path)
        print(f"  {name:<21}" + "".join(f"{run['peak'] / MB:7.0f} MB" for run in peaks))


def sampler(folder: Path) -> None:
    print("\nSampler alone, one thread, file in the page cache (target 20M tokens/s)")
    for shape, rate in in_child(time_sampler, write_corpus(folder, 100))["rates"].items():
        print(f"  {shape:<30}{rate / 1e6:6.0f}M tokens/s")
    (folder / "sparse").mkdir()
    for number in range(1000):
        with (folder / f"sparse/{number:04}.bin").open("wb") as file:
            file.truncate(2 * 10**9)
    times = in_child(time_seeks, folder / "sparse")
    print("\n10^12 tokens in 1,000 sparse files")
    print(
        f"  open {times['open'] * 1e3:.0f} ms; a batch of 1024 x 64 at a random position {times['batch'] * 1e3:.1f} ms"
    )


if __name__ == "__main__":
    main({part.__name__: part for part in (speed, memory, sampler)})
