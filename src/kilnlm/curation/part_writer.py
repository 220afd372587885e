"""Pass 3: one part of the corpus from a run of chunks, and beside it what was removed from them."""

import gzip
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import orjson
import pyarrow as pa
import pyarrow.parquet as pq

from kilnlm.config.cleaning import CleanConfig
from kilnlm.curation.corpus_folder import FORMAT_VERSION
from kilnlm.curation.funnel import Funnel
from kilnlm.curation.passes import Row, read_rows
from kilnlm.curation.reasons import Reason
from kilnlm.curation.stages.masking import mask
from kilnlm.runtime.files import atomic_file, write_json
from kilnlm.runtime.ownership import CORPUS_PART_MARK, CORPUS_REMOVED

_SCHEMA = pa.schema(
    dict.fromkeys(("text", "source", "language"), pa.string()), {CORPUS_PART_MARK: str(FORMAT_VERSION)}
)
_REMOVED_FIELDS = ("source", "reason", "detail", "language", "text")
_LINE_REASONS = {"cut_lines": "repeated lines", "overlapping_lines": Reason.CONTAMINATED.value}
_GZIP_LEVEL = 1


def write_part(
    chunks: list[Path], duplicates: Path, config: CleanConfig, folder: Path, number: int, funnel_path: Path
) -> None:
    funnel = Funnel()
    with ExitStack() as stack:
        side_files: dict[str, gzip.GzipFile] = {}

        def set_aside(kind: str, record: Row) -> None:
            if kind not in side_files:
                file = stack.enter_context(
                    atomic_file(folder / CORPUS_REMOVED / f"{kind}-{number:05}.jsonl.gz")
                )
                side_files[kind] = stack.enter_context(gzip.GzipFile("", "wb", _GZIP_LEVEL, file, mtime=0))
            side_files[kind].write(orjson.dumps(record, option=orjson.OPT_APPEND_NEWLINE))

        file = stack.enter_context(atomic_file(folder / f"part-{number:05}.parquet"))
        writer = stack.enter_context(
            pq.ParquetWriter(
                file, _SCHEMA, compression="zstd", use_dictionary=["language"], write_statistics=False
            )
        )
        for chunk in chunks:
            kept = []
            for row in _final_rows(chunk, duplicates):
                if config.mask:  # what is set aside too, as it is handed on with the corpus
                    row["text"] = mask(
                        row["text"], config.mask, Counter() if row["reason"] else funnel.masked
                    )
                    row.update(
                        {
                            name: mask(row[name], config.mask, Counter())
                            for name in (*_LINE_REASONS, "detail")
                            if row[name]
                        }
                    )
                funnel.add(row)
                for name, reason in _LINE_REASONS.items():
                    if row[name]:
                        set_aside("lines", {"source": row["source"], "reason": reason, "text": row[name]})
                if row["reason"]:
                    set_aside("documents", {name: row[name] for name in _REMOVED_FIELDS})
                else:
                    kept.append(row)
            if kept:
                writer.write_table(pa.Table.from_pylist(kept, _SCHEMA))
    write_json(funnel_path, funnel.stored())


def _final_rows(chunk: Path, duplicates: Path) -> Iterator[Row]:
    rows = read_rows(chunk, without=("line_hashes", "bands", "digest"))
    first, last = rows[0]["id"], rows[-1]["id"]
    removals = {}
    with duplicates.open("rb") as file:
        parquet = pq.ParquetFile(file)
        for group in range(parquet.num_row_groups):
            ids = parquet.metadata.row_group(group).column(0).statistics
            if ids.min <= last and first <= ids.max:
                removals.update({row["id"]: row for row in parquet.read_row_group(group).to_pylist()})
    return (row | removals.get(row["id"], {}) for row in rows)
