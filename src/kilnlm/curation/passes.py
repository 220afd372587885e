"""What a worker does with one chunk of documents. Each pass writes a Parquet file, from which the next one reads."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from xxhash import xxh3_128_digest

from kilnlm.config.cleaning import CleanConfig
from kilnlm.curation.extraction.extractor import extract
from kilnlm.curation.extraction.items import Item, in_parts
from kilnlm.curation.reasons import READING_FAILURES, Reason, Removal
from kilnlm.curation.stages.decontamination import HeldOutIndex, write_index
from kilnlm.curation.stages.language import CODE, identify_language
from kilnlm.curation.stages.minhash import band_hashes
from kilnlm.curation.stages.quality_filters import judge_quality, judge_repetition
from kilnlm.curation.stages.repeated_lines import cut_repeated_lines, line_hashes
from kilnlm.curation.stages.source_code import looks_like_code
from kilnlm.curation.stages.words import Hashes, Words
from kilnlm.data.readers.file_input import too_many_bad
from kilnlm.data.store.skip_counts import Occurrences
from kilnlm.runtime.errors import UserError
from kilnlm.runtime.files import atomic_file, write_json

Row = dict[str, Any]

_MAX_UNREAD_HELD_OUT = 0.05
_UNREAD_HELD_OUT = "Could not read some held-out text, so the corpus may still overlap it: {}."
_MIN_BOOK_CHARS = 100_000
_EXCERPT_CHARS = 120
_SCHEMA = pa.schema(
    {
        "id": pa.uint64(),  # in the order of the input
        "source": pa.string(),
        "format": pa.string(),
        "text": pa.string(),
        "language": pa.string(),
        "reason": pa.string(),  # null while the document is kept
        "detail": pa.string(),
        "cut_lines": pa.string(),
        "overlapping_lines": pa.string(),
        "line_hashes": pa.list_(pa.uint64()),
        "bands": pa.list_(pa.uint64()),
        "digest": pa.binary(),
    }
)


def _write_rows(rows: list[Row], path: Path) -> None:
    with atomic_file(path) as file:
        table = pa.Table.from_pylist(rows, _SCHEMA)
        pq.write_table(table, file, compression="zstd", use_dictionary=False, write_statistics=["id"])


def read_rows(path: Path, without: tuple[str, ...]) -> list[Row]:
    with path.open("rb") as file:
        columns = [name for name in _SCHEMA.names if name not in without]
        return pq.ParquetFile(file).read(columns, use_threads=False).to_pylist()


def _encodable(text: str) -> str:
    """A file name that is not UTF-8 holds surrogates."""
    return text.encode(errors="replace").decode()


def extract_chunk(items: list[Item], first_id: int, config: CleanConfig, path: Path, *, hashes: bool) -> None:
    """Pass 1. With `hashes`, each row also gets what the count of repeated lines needs."""
    rows: list[Row] = []
    for item in items:
        item = extract(item, config)
        assert isinstance(item.content, str)
        for source, text in in_parts(_encodable(item.source), [item.content]):
            row: Row = {"id": first_id + len(rows), "source": source, "format": item.format, "text": text}
            rows.append(row)
            if item.removal:
                row.update(reason=item.removal.reason, detail=_encodable(item.removal.detail))
                continue
            is_code = item.format == "code" or (item.format == "text" and looks_like_code(text))
            row["language"] = CODE if is_code else None
            if hashes:
                row.update(line_hashes=line_hashes(text, is_code), bands=band_hashes(Words(text), config))
    _write_rows(rows, path)


def index_held_out(chunks: Path, config: CleanConfig, folder: Path, warnings_path: Path) -> None:
    """What cannot be read of it would be trained on, so only a few documents may fail, and each is named."""

    def documents() -> Iterator[tuple[str, str]]:
        readable = 0
        failures: list[Row] = []
        for chunk in sorted(chunks.glob("*.parquet")):
            for row in read_rows(chunk, without=()):
                if row["reason"] is None:
                    readable += 1
                    yield row["source"], row["text"]
                else:
                    failures.append(row)
        lost = [row for row in failures if row["reason"] in READING_FAILURES]
        if not readable or too_many_bad(len(lost), readable + len(lost), _MAX_UNREAD_HELD_OUT):
            row = (lost or failures)[0]
            raise UserError(
                f"Cannot read the held-out text {row['source']}: {row['detail'].rstrip('.') or row['reason']}. "
                "Fix it, or leave it out."
            )
        warnings = Occurrences()
        for row in lost:
            warnings.add(_UNREAD_HELD_OUT, [f"{row['source']} ({row['detail'].rstrip('.')})"])
        write_json(warnings_path, vars(warnings))

    if not folder.exists():
        write_index(documents(), config.overlap_words, folder)


def judge_chunk(
    extracted: Path, repeated_lines: Path | None, held_out: Path | None, config: CleanConfig, path: Path
) -> None:
    """Pass 2: all that one document decides. A removed one keeps its whole text."""
    repeated = np.zeros(0, np.uint64)
    if repeated_lines:
        repeated = np.asarray(np.load(repeated_lines, mmap_mode="r"))
    index = HeldOutIndex(held_out, config.overlap_words) if held_out else None
    rows = read_rows(extracted, without=("line_hashes",))
    for row in rows:
        removal = None if row["reason"] else _judge(row, repeated, index, config)
        if removal:
            row.update(reason=removal.reason, detail=removal.detail, bands=None)
    _write_rows(rows, path)


def _judge(row: Row, repeated: Hashes, index: HeldOutIndex | None, config: CleanConfig) -> Removal | None:
    """A row that passes is brought up to date."""
    text, cut = row["text"], ""
    if len(repeated):
        text, cut = cut_repeated_lines(text, row["language"] == CODE, repeated)
    words = Words(text)
    if cut and not len(words):
        return Removal(Reason.BOILERPLATE)
    language = row["language"] = row["language"] or identify_language(text)
    if language == CODE and not config.code:
        return Removal(Reason.CODE)
    if config.languages and language not in (CODE, *config.languages):
        return Removal(Reason.LANGUAGE, language)
    if config.quality and (removal := judge_quality(text, words, language, config)):
        is_mostly_cut = removal.reason == Reason.TOO_SHORT and len(cut) > len(text)
        return Removal(Reason.BOILERPLATE, f"{removal.detail} are left") if is_mostly_cut else removal
    if config.repetition and (removal := judge_repetition(text, words, language, config)):
        return removal
    if overlap := index and index.find(words):
        rest, shared = overlap.split(text)
        # A book, or a file of many articles, is not given up for a passage.
        if len(text) < _MIN_BOOK_CHARS or len(shared) > len(rest):
            return Removal(Reason.CONTAMINATED, f"{overlap.source}, at: {shared.strip()[:_EXCERPT_CHARS]}")
        text, words, row["overlapping_lines"] = rest, Words(rest), shared
    if config.near_duplicates and (cut or overlap or row["bands"] is None):
        row["bands"] = band_hashes(words, config)
    row.update(text=text, cut_lines=cut, digest=xxh3_128_digest(text.strip().encode()))
    return None
