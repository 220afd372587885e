"""Speed and memory of the data path: python benchmarks/data.py [speed] [memory] [sampler]

The text is made from the Python manual in KILNLM_TEST_DATA, or else from the standard library. Each document
is 20 paragraphs drawn at random, so no two are alike. One of the 20 has its letters permuted in a new way,
which keeps words coming that no encoder has in its cache.
"""

import argparse
import gzip
import hashlib
import json
import os
import random
import string
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from statistics import median
from typing import Any

TOKENIZER = "openai-community/gpt2"
OUT = Path(__file__).parent / "out"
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
    rng, letters = random.Random(0), string.ascii_lowercase
    while size > 0:
        chosen = rng.choices(paragraphs(), k=20)
        chosen[10] = chosen[10].translate(str.maketrans(letters, "".join(rng.sample(letters, 26))))
        yield (text := "\n\n".join(chosen))
        size -= len(text.encode())


def corpus(folder: Path, megabytes: int, *, one_document: bool = False) -> Path:
    path = folder / f"{megabytes}.{'txt' if one_document else 'jsonl'}"
    if not path.exists():
        with path.open("w", encoding="utf-8") as file:
            for text in documents(megabytes * MB):
                file.write((text if one_document else json.dumps({"text": text})) + "\n")
    return path


def measure(*arguments: object, cache_dir: Path) -> dict[str, Any]:
    """What a Python process prints as JSON, with its seconds from start to exit and its peak memory."""
    command = [sys.executable, *map(str, arguments)]
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        began = time.perf_counter()
        child = subprocess.Popen(
            command, stdout=out, stderr=err, env={**os.environ, "KILNLM_CACHE": str(cache_dir)}
        )
        _, status, usage = os.wait4(child.pid, 0)
        child.returncode, seconds = status, time.perf_counter() - began
        out.seek(0)
        err.seek(0)
        if status:
            sys.exit(f"{' '.join(command)} failed:\n{err.read()}")
        peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        return json.load(out) | {"seconds": seconds, "cpu": usage.ru_utime + usage.ru_stime, "peak": peak}


def prepare(path: Path, cache_dir: Path) -> dict[str, Any]:
    return measure(
        "-m", "kilnlm", "prepare", "--data", path, "--tokenizer", TOKENIZER, "--json", cache_dir=cache_dir
    )


def encode_loop(path: Path) -> dict[str, Any]:
    """The usual script: `tokenizer.encode` on each document, and the ids into a file."""
    import numpy as np
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(TOKENIZER, "tokenizer.json", local_files_only=True))
    tokenizer.encode_special_tokens = True
    digest = hashlib.sha256()
    with path.open("rb") as lines, tempfile.TemporaryFile() as out:
        for line in lines:
            ids = np.array([*tokenizer.encode(json.loads(line)["text"]).ids, 50256], "<u4")
            digest.update(ids.data)
            out.write(ids.astype("<u2").data)
    return {"digest": digest.hexdigest()}


def read_epoch(path: Path) -> dict[str, Any]:
    """What training's reader does, without the model."""
    with _open(path) as data:
        sampler = data.sampler(1024, seed=0)
        for start in range(0, sampler.rows_per_epoch, 64):
            sampler.batch(range(start, start + 64))
    return {}


def _open(path: Path, **options: Any) -> Any:
    from kilnlm.config.data import DataConfig
    from kilnlm.data.corpus import open_corpus
    from kilnlm.tokenizers import load_tokenizer

    return open_corpus(DataConfig(train=path, **options), load_tokenizer(TOKENIZER), vocab_size=50257)


def sample(path: Path) -> dict[str, Any]:
    rates = {}
    for seq_len, rows, masked in ((256, 16, False), (1024, 64, False), (1024, 64, True), (4096, 64, False)):
        with _open(path, mask_documents=masked) as data:
            sampler, seconds = data.sampler(seq_len, seed=0), []
            for start in range(0, 20_000_000 // seq_len, rows):
                began = time.perf_counter()
                sampler.batch(range(start, start + rows))
                seconds.append(time.perf_counter() - began)
        rates[f"{seq_len} x {rows}{', documents masked' * masked}"] = (
            len(seconds) * rows * seq_len / sum(seconds)
        )
    return {"rates": rates}


def seek(folder: Path) -> dict[str, Any]:
    opening = _open(folder, token_dtype="uint16")
    began = time.perf_counter()
    with opening as data:
        sampler, seconds = data.sampler(1024, seed=0), []
        opened = time.perf_counter() - began
        for position in random.Random(0).sample(range(3 * sampler.rows_per_epoch), 50):
            began = time.perf_counter()
            sampler.batch(range(position, position + 64))
            seconds.append(time.perf_counter() - began)
    return {"open": opened, "batch": median(seconds)}


CHILDREN = {child.__name__: child for child in (encode_loop, read_epoch, sample, seek)}


def in_child(name: str, path: Path, cache_dir: Path) -> dict[str, Any]:
    return measure(__file__, "--child", name, path, cache_dir=cache_dir)


def speed(folder: Path, reuse: bool) -> None:
    path = corpus(folder, 200)
    prepare(corpus(folder, 1), folder / "cache")  # downloads the tokenizer
    runs = []
    for _ in range(3):
        with tempfile.TemporaryDirectory(dir=folder) as empty:
            runs.append(prepare(path, Path(empty)))
    ours = sorted(runs, key=lambda run: run["seconds"])[1]
    remembered = OUT / "encode-loop.json"
    loop = json.loads(remembered.read_text()) if reuse and remembered.exists() else {}
    if loop.get("digest") != ours["digest"]:
        loop = in_child("encode_loop", path, folder)
        remembered.write_text(json.dumps(loop))
    print(f"\nTokenising {ours['bytes'] / MB:.0f} MB into {ours['tokens']:,} ids, from start to exit")
    for name, run in (("tokenizer.encode loop", loop), ("kilnlm prepare (median of 3)", ours)):
        rate = ours["bytes"] / MB / run["seconds"]
        print(f"  {name:<30}{run['seconds']:7.2f} s {rate:6.1f} MB/s {run['cpu']:7.1f} s of CPU")
    print(f"  ratio {loop['seconds'] / ours['seconds']:.1f}x (target 20x)")
    if loop["digest"] != ours["digest"]:
        sys.exit("The ids differ.")
    print("  identical ids")


def memory(folder: Path) -> None:
    print(f"\n{'Peak memory':<24}{'prepare':>9}{'reader':>10}")
    for name, size, one in (
        ("100 MB", 100, False),
        ("1 GB", 1000, False),
        ("one 100 MB document", 100, True),
    ):
        path = corpus(folder, size, one_document=one)
        peaks = prepare(path, folder / "cache"), in_child("read_epoch", path, folder / "cache")
        print(f"  {name:<21}" + "".join(f"{run['peak'] / MB:7.0f} MB" for run in peaks))


def sampler(folder: Path) -> None:
    print("\nSampler alone, one thread, file in the page cache (target 20M tokens/s)")
    for shape, rate in in_child("sample", corpus(folder, 100), folder / "cache")["rates"].items():
        print(f"  {shape:<30}{rate / 1e6:6.0f}M tokens/s")
    (folder / "sparse").mkdir()
    for number in range(1000):
        with (folder / f"sparse/{number:04}.bin").open("wb") as file:
            file.truncate(2 * 10**9)
    times = in_child("seek", folder / "sparse", folder / "cache")
    print("\n10^12 tokens in 1,000 sparse files")
    print(
        f"  open {times['open'] * 1e3:.0f} ms; a batch of 1024 x 64 at a random position {times['batch'] * 1e3:.1f} ms"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help="speed, memory, sampler; all by default")
    parser.add_argument("--reuse", action="store_true", help="take the slow loop's time from its last run")
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        print(json.dumps(CHILDREN[options.child[0]](Path(options.child[1]))))
        return
    parts = {"speed": lambda folder: speed(folder, options.reuse), "memory": memory, "sampler": sampler}
    if unknown := set(options.parts) - parts.keys():
        parser.error(f"unknown part {unknown.pop()}")
    OUT.mkdir(exist_ok=True)
    paragraphs()
    with tempfile.TemporaryDirectory(dir=OUT) as folder:
        for name in options.parts or parts:
            parts[name](Path(folder))


if __name__ == "__main__":
    main()
