"""The cases of `quality.py`: a shape, a corpus, and the baseline's length, batch size and learning rate."""

import gzip
import json
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from common import SMALL, last_tenth_apart, real_data, shape

SEQ_LEN = 256


def documents_of(path: Path) -> list[str]:
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8") as file:
        return [json.loads(line)["text"] for line in file] if ".jsonl" in path.suffixes else [file.read()]


def trained_bpe(text: Path, vocab_size: int, folder: Path) -> Path:
    from kilnlm.tokenizers.byte_level import train_bpe

    saved = Path(tempfile.mkdtemp(dir=folder))
    train_bpe(documents_of(text), vocab_size).save(saved)
    return saved / "tokenizer.json"


def manual(folder: Path) -> dict[str, Path]:
    files = {"data": "train.jsonl.gz", "val": "val.jsonl.gz", "tokenizer": "tokenizer.json"}
    return {key: real_data(f"pydocs/{name}") for key, name in files.items()}


def manual_in_gpt2(folder: Path) -> dict[str, Path]:
    from huggingface_hub import hf_hub_download

    return manual(folder) | {"tokenizer": Path(hf_hub_download("openai-community/gpt2", "tokenizer.json"))}


def small_wikitext(folder: Path) -> dict[str, Path]:
    text, validation = last_tenth_apart("wikitext-2-valid.txt", folder)
    return {"data": text, "val": validation, "tokenizer": trained_bpe(text, 4096, folder)}


def manual_and_wikitext(folder: Path) -> dict[str, Path]:
    parts = {
        "data": ("pydocs/train.jsonl.gz", "wikitext-2/train.txt.gz"),
        "val": ("pydocs/val.jsonl.gz", "wikitext-2/test.txt.gz"),
    }
    files = {key: folder / f"both-{key}.jsonl" for key in parts}
    for key, names in parts.items():
        documents = [text for name in names for text in documents_of(real_data(name))]
        files[key].write_text("\n".join(json.dumps({"text": text}) for text in documents))
    return files | {"tokenizer": trained_bpe(files["data"], 2048, folder)}


@dataclass(frozen=True)
class Case:
    corpus: Callable[[Path], dict[str, Path]]
    shape: dict[str, Any]
    tokens: int
    """The baseline's."""
    grid: dict[int, list[float]]
    """The batch sizes and learning rates from which the baseline's were chosen."""
    batch_size: int
    lr: float
    first_try: int
    """kilnlm's tokens. They are raised until its loss is as low as the baseline's."""
    beta2: float = 0.95
    eos: int = 0
    scored_every: int = 1
    """Of the validation sequences."""

    def keys(self, tokens: int) -> dict[str, Any]:
        sizes = {f"model.{key}": value for key, value in self.shape.items()}
        return sizes | {"train.seq_len": SEQ_LEN, "train.tokens": tokens}


CASES = {
    "docs": Case(
        manual,
        SMALL,
        tokens=2_457_600,
        grid={2: [2e-3], 4: [3e-3, 5e-3], 6: [5e-3], 8: [5e-3, 7e-3, 1.2e-2], 12: [8e-3]},
        batch_size=8,
        lr=7e-3,
        first_try=370_000,
    ),
    "wikitext": Case(
        small_wikitext,
        SMALL,
        tokens=491_520,
        grid={1: [1e-3, 4e-3], 2: [1e-3, 2e-3, 4e-3, 7e-3, 1.2e-2], 3: [7e-3], 4: [2e-3, 4e-3, 8e-3]},
        batch_size=2,
        lr=7e-3,
        first_try=64_000,
    ),
    "wider": Case(
        manual,
        shape(4096, 192, 512, 4, 6, 6),
        tokens=614_400,
        grid={1: [7e-4, 1.4e-3], 2: [7e-4, 1.4e-3, 2.8e-3], 4: [1.4e-3, 2.8e-3]},
        batch_size=2,
        lr=1.4e-3,
        first_try=42_000,
    ),
    "gpt2": Case(
        manual_in_gpt2,
        SMALL | {"vocab_size": 50257},
        tokens=307_200,
        grid={1: [1e-3, 2e-3, 4e-3], 2: [1.5e-3, 3e-3, 7e-3], 4: [5e-3]},
        batch_size=1,
        lr=2e-3,
        first_try=38_000,
        eos=50256,
        scored_every=4,
    ),
    "long": Case(
        manual_and_wikitext,
        shape(2048, 64, 192, 4, 2, 2),
        tokens=6_912_000,
        grid={4: [3.5e-3], 8: [3.5e-3, 7e-3, 1.4e-2], 16: [1e-2]},
        batch_size=8,
        lr=7e-3,
        first_try=2_350_000,
        scored_every=2,
    ),
}
# At a very small batch, AdamW does better with a longer average of the squared gradient (arXiv 2507.07101).
CASES["wikitext-beta2"] = replace(
    CASES["wikitext"],
    beta2=0.995,
    grid={1: [1.2e-3, 2e-3, 3.5e-3, 6e-3], 2: [1.5e-3, 3e-3, 5e-3, 7e-3], 4: [5e-3]},
    batch_size=1,
    lr=3.5e-3,
    first_try=90_000,
)
