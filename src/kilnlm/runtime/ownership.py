"""What on a disk is kilnlm's own. `files.py` asks here before it replaces or deletes anything.

A name alone proves nothing. A file is ours by the folder that it lies in (a draft, a cache entry, a checkpoint or a
run, each of which is recognised in turn), or by the bytes that it begins with.
"""

import base64
import json
import os
import re
from pathlib import Path
from typing import Any

DRAFT_SUFFIX = ".unfinished"
RUN_MARKER = ".kilnlm-run"
"""Shows that a folder is a run before it has a `run.json`, while the data is still being listed."""
RUN_LOCK = ".lock"
RUN_NAMES = (
    "run.json",
    "config.yaml",
    "checkpoints",
    "tokenizer",
    "model_code",
    "model",
    "metrics.jsonl",
    "events.jsonl",
    "samples.jsonl",
    "results.json",
    "report.html",
    "report.png",
)
"""What a run writes into its folder."""
SWEEP_RECORD, SWEEP_LOGS, SWEEP_LOCK = "sweep.json", "logs", ".kilnlm-sweep.lock"
CORPUS_MARKER = ".kilnlm-corpus"
"""Shows that a folder is a corpus of `kilnlm clean` before it has a summary."""
CORPUS_LOCK = ".kilnlm.lock"
CORPUS_SUMMARY, CORPUS_REPORT, CORPUS_REMOVED = "_clean.json", "_report.html", "_removed"
CORPUS_PART_MARK = b"kilnlm-corpus"
"""A key of the Parquet metadata, whose value is the format version."""
KERNEL_CACHE = "kilnlm-kernels"
CACHE_ENTRY = re.compile(r"(tokens|tokenizer|given)-[0-9a-f]{20}")

_DRAFT = re.compile(rf"\.(.+\.[0-9a-f]{{8}}|step-\d+){re.escape(DRAFT_SUFFIX)}")
_CHECKPOINT = re.compile(r"step-\d+")
_TENSOR_FILE = re.compile(r"(weights|optimizer)-\d{5}\.safetensors")
_CHECKPOINT_FILE = re.compile(r"(manifest|state|config)\.json|config\.yaml")
_TOKENIZER_FILE = re.compile(r"(bit_)?tokenizer(_config)?\.json")
_CACHE_FILE = re.compile(
    rf"entry\.json|lock|(tokenizer/|part-\d+/)?[^/]+\.kilnlm|user-\w+\.lock|dataset\.parquet|texts\.jsonl|tokenizer/({_TOKENIZER_FILE.pattern})"
    r"|part-\d+/(lock|\d+\.(shard|wanted))"
)
# A run has made these by the time it first stops, so no other file can have their names. The rest come later.
_FIRST_RUN_FILES = ("run.json", "config.yaml", "metrics.jsonl", "events.jsonl")
_RUN_OUTPUT = re.compile(
    "|".join(map(re.escape, RUN_NAMES))
    + r"|wandb|tensorboard|replaced-model-\d+"
    + r"|log(\.txt)?|.*\.(log|out|err)"  # what the job printed, as a shell or a scheduler saves it
)
_SWEEP_OUTPUT = re.compile(rf"{re.escape(SWEEP_RECORD)}|{SWEEP_LOGS}")
_MODEL_OUTPUT = re.compile(
    r".*\.(safetensors|py|jinja|model)|README\.md|(merges|vocab)\.txt|additional_chat_templates"
    r"|(.*config|.*tokenizer|.*\.index|vocab|added_tokens|special_tokens_map)\.json"
)

_CORPUS_PART = re.compile(r"part-\d{5,}\.parquet")
_CORPUS_REMOVED_FILE = re.compile(r"(documents|lines)-\d{5,}\.jsonl\.gz")
_PARQUET_FOOTER_BYTES = 4096

_MAX_DEPTH = 2  # of a file in a cache entry or a checkpoint
_HEAD_BYTES = 512
_FIRST_BYTES = {
    "results.json": b'{\n  "format_version": 1,\n  "parameters": ',
    "samples.jsonl": b'{"step": ',
    CORPUS_SUMMARY: b'{\n  "format_version": 1,\n  "fingerprint": ',
    "bit_tokenizer.json": b'{\n  "format_version": ',
}
_REPORT_PAGE = re.compile(
    rb'\s*<!doctype html>\s*<html lang="en">.*'
    rb"content=\"default-src 'none'; img-src data:; style-src 'unsafe-inline'\">",
    re.DOTALL,
)


def is_own_file(path: Path) -> bool:
    """Whether kilnlm wrote this file, and so may replace or delete it."""
    path = path.absolute()
    if any(is_draft(part) for part in (path, *path.parents)):
        return True
    if _TENSOR_FILE.fullmatch(path.name):  # first, as a checkpoint may have thousands
        return _CHECKPOINT.fullmatch(path.parent.name) is not None
    for folder in path.parents[:_MAX_DEPTH]:
        if CACHE_ENTRY.fullmatch(folder.name):
            return _CACHE_FILE.fullmatch(path.relative_to(folder).as_posix()) is not None
        if is_checkpoint(folder):
            name = path.relative_to(folder).as_posix()
            is_usual = _CHECKPOINT_FILE.fullmatch(name) or _TOKENIZER_FILE.fullmatch(name)
            return bool(is_usual) or name in _listed_in_manifest(folder)
    folder = path.parent
    if _CORPUS_PART.fullmatch(path.name):
        return _is_corpus_part(path)
    if folder.name == CORPUS_REMOVED and _CORPUS_REMOVED_FILE.fullmatch(path.name):
        return is_corpus(folder.parent)
    if path.name in _FIRST_RUN_FILES:
        return has_run_record(folder)
    if path.name == SWEEP_RECORD:
        return is_sweep(folder)
    if path.name in (RUN_MARKER, RUN_LOCK):
        return is_run(folder)
    if path.name in RUN_NAMES and path.is_file() and has_run_record(folder):
        head = _head(path)
        # A power cut can leave a file empty or zeroed, and the samples outlive a damaged first line.
        if not head.strip(b"\0") or (path.name == "samples.jsonl" and b', "prompt": ' in path.read_bytes()):
            return True
    if path.name in _FIRST_BYTES:
        expected = _FIRST_BYTES[path.name]
        return path.is_file() and expected.startswith(_head(path)[: len(expected)])  # it may be cut short
    return folder.name == KERNEL_CACHE or _is_report(path)


def output_names(folder: Path) -> re.Pattern[str] | None:
    """The names that are output, and so never data, in a run, a sweep or a model. Each may hold a user's data too."""
    if is_run(folder):
        return _RUN_OUTPUT
    if is_sweep(folder):
        return _SWEEP_OUTPUT
    return _MODEL_OUTPUT if _is_model(folder) else None


def is_output_by_itself(path: Path) -> bool:
    """A cache entry, a report or a GGUF file, wherever it lies."""
    if CACHE_ENTRY.fullmatch(path.name):
        return path.is_dir()
    return _is_report(path) or (path.suffix.lower() == ".gguf" and _head(path).startswith(b"GGUF"))


def is_draft(path: Path) -> bool:
    """A file or a folder that is still being written or deleted, or was when its writer was killed."""
    return _DRAFT.fullmatch(path.name) is not None


def is_checkpoint(folder: Path) -> bool:
    """Whole or damaged."""
    if not _CHECKPOINT.fullmatch(folder.name) or not folder.is_dir():
        return False
    has_tensors = any(_TENSOR_FILE.fullmatch(file.name) for file in folder.iterdir())
    return has_tensors or any(_TENSOR_FILE.fullmatch(name) for name in _listed_in_manifest(folder))


def has_run_record(folder: Path) -> bool:
    """Other tools write a `run.json` too."""
    return _read_object(folder / "run.json").keys() >= {"format_version", "given", "content", "hardware"}


def is_sweep(folder: Path) -> bool:
    return _read_object(folder / SWEEP_RECORD).keys() >= {"format_version", "varied", "shared", "runs"}


def is_corpus(folder: Path) -> bool:
    """Finished or not."""
    return os.path.lexists(folder / CORPUS_MARKER) or "fingerprint" in _read_object(folder / CORPUS_SUMMARY)


def _is_corpus_part(path: Path) -> bool:
    """Other programs name their Parquet files alike."""
    if not _head(path).startswith(b"PAR1"):
        return False
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _PARQUET_FOOTER_BYTES))
        return CORPUS_PART_MARK in file.read()


def is_run(folder: Path) -> bool:
    return os.path.lexists(folder / RUN_MARKER) or has_run_record(folder)


def _is_model(folder: Path) -> bool:
    """An export of another program's model has no mark of kilnlm, so every model folder counts."""
    return "model_type" in _read_object(folder / "config.json") and any(folder.glob("*.safetensors"))


def _is_report(path: Path) -> bool:
    """A page, or its curves. Those of release 0.1.0 do not name kilnlm, but the page beside them embeds them."""
    suffix = path.suffix.lower()
    if suffix in (".html", ".htm"):
        return _REPORT_PAGE.match(_head(path)) is not None
    if suffix != ".png":
        return False
    if b"Software\0kilnlm" in _head(path):
        return True
    pages = filter(_is_report, (path.with_suffix(".html"), path.with_suffix(".htm")))
    return path.is_file() and any(base64.b64encode(path.read_bytes()) in page.read_bytes() for page in pages)


def _listed_in_manifest(checkpoint: Path) -> list[str]:
    files = _read_object(checkpoint / "manifest.json").get("files")
    return list(files) if isinstance(files, dict) else []


def _head(path: Path) -> bytes:
    try:
        if not path.is_file():  # opening a pipe would block
            return b""
        with path.open("rb") as file:
            return file.read(_HEAD_BYTES)
    except OSError:
        return b""


def _read_object(path: Path) -> dict[str, Any]:
    """Empty where the file holds no JSON object."""
    if not _head(path).lstrip().startswith(b"{"):
        return {}
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return {}
