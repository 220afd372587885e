"""kilnlm clean: python benchmarks/cleaning.py [faults] [datatrove] [memory] [training]

`tune-faults` is `faults` on the other half of the documents, on which the thresholds were chosen.
"""

import gzip
import json
import random
import re
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import cycle
from pathlib import Path
from statistics import fmean
from typing import Any

import psutil
import pyarrow.parquet as pq
from cleaning_text import (
    FOOTER,
    MENU,
    english_documents,
    fetch,
    good_documents,
    junk,
    leak,
    near_copy,
    wikipedia,
)
from common import OUT, main, measure, options, train

from kilnlm.runtime.system.host import cores

DATATROVE = ("datatrove[processing]", "spacy", "orjson")
COMPARED_BYTES = 200_000_000
MEMORY_BYTES = (100_000_000, 1_000_000_000)
TRAINING_BUDGET = "30s"
SEEDS = 3
MIN_BYTES_TO_COPY = 700


def write_jsonl(path: Path, texts: Iterable[str], first_id: int = 0) -> Path:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(
            json.dumps({"id": str(id), "text": text}) + "\n" for id, text in enumerate(texts, first_id)
        )
    return path


def clean(keys: dict[str, Any]) -> dict[str, Any]:
    return measure("-m", "kilnlm", "clean", "--json", *options(keys))


def reasons_by_source(corpus: Path) -> dict[str, str]:
    lines = (
        line
        for path in corpus.glob("_removed/documents-*")
        for line in gzip.decompress(path.read_bytes()).splitlines()
    )
    return {row["source"]: row["reason"] for row in map(json.loads, lines)}


def faults(half: int, folder: Path) -> None:
    rng, held_out = random.Random(half), wikipedia("test")
    good = [(kind, text) for kind, texts in good_documents().items() for text in texts[half::2]]
    articles = [text for kind, text in good if kind == "Wikipedia"]
    # A label, the number of the good document that it is or copies, and the text.
    rows = [("good", number, text) for number, (_, text) in enumerate(good)]
    for number, (kind, text) in enumerate(good):
        if kind in ("Wikipedia", "Shakespeare") and number % 3 == 0:
            rows[number] = ("good", number, MENU + text + FOOTER)
        if len(text.encode()) >= MIN_BYTES_TO_COPY and number % 4 == 0:
            rows.append(("near copy", number, near_copy(text, rng)))
    for host in wikipedia("train")[1 - half :: 2][:100]:
        middle = host.find("\n", len(host) // 2)
        passage = leak(rng.choice([text for text in held_out if len(text) > 2000]), rng)
        rows.append(("leak", -1, f"{host[:middle]}\n{passage}{host[middle:]}"))
    for text in [text for text in articles if len(text) > 5000][:25]:
        rows += [(f"junk: {kind}", -1, made) for kind, made in junk(text, rng).items()]
    rng.shuffle(rows)

    corpus = folder / f"faults-{half}"
    pile = write_jsonl(folder / "pile.jsonl", (text for *_, text in rows))
    clean({"data": pile, "val": write_jsonl(folder / "val.jsonl", held_out), "to": corpus})
    by_source = reasons_by_source(corpus)
    reasons = [by_source.get(f"pile.jsonl, line {line}") for line in range(1, len(rows) + 1)]
    kept = Counter(number for (_, number, _), reason in zip(rows, reasons, strict=True) if reason is None)
    lost: dict[str, Counter[str]] = {kind: Counter() for kind, _ in good}
    for (label, number, _), reason in zip(rows, reasons, strict=True):
        if label == "good" and not kept[number]:
            lost[good[number][0]][str(reason)] += 1
    print(f"\nGood documents lost: {sum(map(Counter.total, lost.values())) / len(good):.2%} of {len(good):,}")
    for kind, count in Counter(kind for kind, _ in good).items():
        print(f"  {kind:<36}{lost[kind].total():>4} of {count:<5}{dict(lost[kind]) or ''}")
    copied = [number for label, number, _ in rows if label == "near copy"]
    print(f"Near copies removed: {fmean(kept[number] <= 1 for number in copied):.1%} of {len(copied):,}")
    for planted in sorted({label for label, number, _ in rows if number < 0}):
        found = [reason for (label, *_), reason in zip(rows, reasons, strict=True) if label == planted]
        print(f"{planted:<32}{sum(map(bool, found)):>4} of {len(found)} removed: {dict(Counter(found))}")
    texts = pq.read_table(corpus)["text"].to_pylist()
    print(f"Menus and footers left: {sum('Example Press' in text or 'About us |' in text for text in texts)}")


def grown(documents: list[str], size: int, change: Any) -> Iterator[str]:
    """The documents, and then changed copies of them, up to that many bytes."""
    rng = random.Random(0)
    for number, text in enumerate(cycle(documents)):
        text = text if number < len(documents) else change(text, rng)
        size -= len(text.encode())
        if size < 0:
            return
        yield text


def datatrove_python() -> Path:
    environment = OUT / "datatrove"
    if not (environment / "ready").exists():
        subprocess.run([sys.executable, "-m", "venv", environment], check=True)
        subprocess.run([environment / "bin/pip", "install", "--quiet", *DATATROVE], check=True)
        (environment / "ready").touch()
    return environment / "bin/python"


def datatrove(folder: Path) -> None:
    python, documents, pile = datatrove_python(), english_documents(), folder / "english"
    random.Random(0).shuffle(documents)
    texts = list(grown(documents, COMPARED_BYTES, near_copy))
    pile.mkdir()
    per_file = len(texts) // (4 * cores()) + 1
    for start in range(0, len(texts), per_file):
        write_jsonl(pile / f"{start:09}.jsonl", texts[start : start + per_file], start)
    print(f"\n{len(texts):,} documents, of which {len(texts) - len(documents):,} are planted near copies")

    before = clean({"data": pile, "to": folder / "before"})
    began = time.perf_counter()
    script = Path(__file__).with_name("cleaning_datatrove.py")
    with (OUT / "datatrove.log").open("w") as log:
        subprocess.run([python, script, pile, folder / "theirs", str(cores())], check=True, stderr=log)
    theirs, after = time.perf_counter() - began, clean({"data": pile, "to": folder / "after"})
    ours = fmean((before["wall"], after["wall"]))
    print(
        f"datatrove {theirs:.0f} s; kilnlm {before['wall']:.1f} s before it and {after['wall']:.1f} s after: "
        f"{theirs / ours:.1f}x"
    )

    def ids(name: str) -> set[int]:
        paths = (folder / "theirs" / name).glob("*.jsonl")
        return {int(json.loads(line)["id"]) for path in paths for line in path.read_bytes().splitlines()}

    reasons = {}
    for source, reason in reasons_by_source(folder / "after").items():
        start, line = map(int, re.findall(r"\d+", source))
        reasons[start + line - 1] = reason
    their_passed, their_kept = ids("filtered"), ids("kept")
    our_passed = {id for id in range(len(texts)) if reasons.get(id, "duplicate").endswith("duplicate")}
    both = our_passed & their_passed
    print(
        f"Filters: both keep {len(both):,}, only kilnlm {len(our_passed - both):,}, only datatrove "
        f"{len(their_passed - both):,}, neither {len(texts) - len(our_passed | their_passed):,}"
    )
    # Either may keep the copy and remove the original, so a pair is the unit.
    pairs = [(id, id + len(documents)) for id in both if id + len(documents) in both]
    verdicts = Counter((a in reasons or b in reasons, not {a, b} <= their_kept) for a, b in pairs)
    print(
        f"Of {len(pairs):,} planted pairs that pass both filters, both find {verdicts[True, True]:,}, only kilnlm "
        f"{verdicts[True, False]:,}, only datatrove {verdicts[False, True]:,}"
    )


def shuffled_words(text: str, rng: random.Random) -> str:
    """No line and no n-gram of it has been seen, which is the most work for the steps over the whole corpus."""
    lines = [line.split(" ") for line in text.split("\n")]
    return "\n".join(" ".join(rng.sample(words, len(words))) for words in lines)


def memory(folder: Path) -> None:
    documents = english_documents()
    print()
    for size in MEMORY_BYTES:
        pile = write_jsonl(folder / "large.jsonl", grown(documents, size, shuffled_words))
        words = options({"data": pile, "to": folder / f"corpus-{size}"})
        began, peak = time.perf_counter(), 0
        with psutil.Popen(
            [sys.executable, "-m", "kilnlm", "clean", *words],
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        ) as command:
            while command.poll() is None:
                with suppress(psutil.Error):
                    tree = (command, *command.children(recursive=True))
                    peak = max(peak, sum(process.memory_info().rss for process in tree))
                time.sleep(0.1)
        assert command.returncode == 0
        seconds = time.perf_counter() - began
        print(
            f"{size / 1e6:,.0f} MB in one file: {seconds:.0f} s, and a peak of {peak / 1e9:.2f} GB in all processes"
        )


def training(folder: Path) -> None:
    """The held-out text is another book, and has passed through no extractor of ours."""
    sites = [
        fetch("debian-handbook") / "doc/debian-handbook/html",
        fetch("python3.11-doc") / "doc/python3.11/html",
    ]
    pile = [f"{site}/**/*.html" for site in sites]
    book = gzip.decompress(
        (fetch("debian-reference-en") / "debian-reference/debian-reference.en.txt.gz").read_bytes()
    )
    paragraphs = [
        " ".join(part.split()) for part in book.decode().split("\n\n") if not re.search(r"\||--", part)
    ]
    test = folder / "reference.txt"
    test.write_text("\n\n".join(text for text in paragraphs if len(text) > 200), "utf-8")
    off = dict.fromkeys(("quality", "repetition", "exact_duplicates", "near_duplicates"), False) | {
        "repeated_lines": 0
    }
    extracted = clean(
        {"data": pile, "val": test, "to": folder / "extracted"} | {f"clean.{key}": off[key] for key in off}
    )
    cleaned = clean({"data": pile, "val": test, "to": folder / "cleaned"})
    english = clean({"data": pile, "val": test, "to": folder / "english-only", "languages": "en"})
    print(
        f"\n{cleaned['documents_in']:,} pages, cleaned in {cleaned['wall']:.0f} s; --budget {TRAINING_BUDGET}"
    )
    sources = {"raw": pile} | {
        f"{name}, {summary['bytes_out'] / 1e6:.1f} MB": summary["corpus"]
        for name, summary in (
            ("extraction alone", extracted),
            ("cleaned", cleaned),
            ("--languages en", english),
        )
    }
    scores: dict[str, list[float]] = {name: [] for name in sources}
    for seed in range(SEEDS):
        for name, data in sources.items():
            out = folder / f"{name} {seed}"
            train(
                {
                    "data": data,
                    "budget": TRAINING_BUDGET,
                    "seed": seed,
                    "out": out,
                    "data.cache_dir": f"{out} cache",
                }
            )
            scores[name].append(
                measure("-m", "kilnlm", "eval", out, "--data", test, "--json")["bits_per_byte"]
            )
    for name, bits in scores.items():
        print(f"  {name:<28}{fmean(bits):.3f} bits per byte ({min(bits):.3f} to {max(bits):.3f})")


if __name__ == "__main__":
    parts = {"faults": partial(faults, 1), "datatrove": datatrove, "memory": memory, "training": training}
    main(parts | {"tune-faults": partial(faults, 0)}, default=list(parts))
