"""The steps that need the whole corpus. DuckDB runs them within a fixed memory, and spills the rest to the disk."""

import glob
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import duckdb
import numpy as np

from kilnlm.config.cleaning import CleanConfig
from kilnlm.curation.reasons import Reason
from kilnlm.runtime.errors import KilnError, first_line
from kilnlm.runtime.files import atomic_file, atomic_path, draft_folder

MEMORY_MB_PER_THREAD = 128
_MIN_THREADS_OF_MEMORY = 2
_ROWS_PER_GROUP = 16_384  # a worker reads only the groups with its ids

# Each document that shares a key with an earlier one, and the earliest of those. That depends on no order of work.
_COPIES = """
    SELECT id, min(first) AS original
    FROM ({keys}) JOIN (SELECT key, min(id) AS first FROM ({keys}) GROUP BY key HAVING count(*) > 1) USING (key)
    WHERE first < id GROUP BY id"""
_NEAR_COPIES = _COPIES.format(keys="SELECT id, unnest(bands) AS key FROM documents")
_EXACT_COPIES = _COPIES.format(keys="SELECT id, digest AS key FROM documents")


@contextmanager
def _documents(chunks: Path, threads: int) -> Iterator[Any]:
    """A connection in which `documents` is those of the chunks that are still kept."""
    with draft_folder(chunks.parent, "spill") as spill:
        settings: dict[str, Any] = {
            "threads": threads,
            "memory_limit": f"{MEMORY_MB_PER_THREAD * max(threads, _MIN_THREADS_OF_MEMORY)}MB",
            "temp_directory": str(spill),
            "autoinstall_known_extensions": False,
        }
        try:
            with duckdb.connect(config=settings) as connection:
                connection.execute("SET enable_progress_bar = false")
                files = str(Path(glob.escape(str(chunks)), "*.parquet"))
                connection.read_parquet(files, hive_partitioning=False).filter("reason IS NULL").create_view(
                    "documents"
                )
                yield connection
        except (duckdb.IOException, duckdb.OutOfMemoryException) as error:
            raise KilnError(
                f"Comparing the documents failed: {first_line(error)}. Make room in {chunks.parents[1]}: the same "
                "command then resumes."
            ) from None


def find_repeated_lines(chunks: Path, min_documents: int, threads: int, path: Path) -> None:
    """Their sorted hashes. Near duplicates count once, or a much mirrored article would be all boilerplate."""
    with _documents(chunks, threads) as connection, atomic_file(path) as file:
        connection.execute(f"CREATE TABLE copies AS {_NEAR_COPIES}")
        lines = "SELECT unnest(line_hashes) AS line FROM documents ANTI JOIN copies USING (id)"
        query = f"SELECT line FROM ({lines}) GROUP BY line HAVING count(*) >= ? ORDER BY line"
        np.save(file, connection.execute(query, [min_documents]).fetchnumpy()["line"].astype(np.uint64))


def find_duplicates(chunks: Path, config: CleanConfig, threads: int, path: Path) -> None:
    """A Parquet file of `id`, `reason` and, as `detail`, the source of the earlier document."""
    with _documents(chunks, threads) as connection, atomic_path(path) as draft:
        connection.execute("CREATE TABLE copies (id UBIGINT, original UBIGINT, reason VARCHAR)")
        for is_on, query, reason in (
            (config.exact_duplicates, _EXACT_COPIES, Reason.EXACT_DUPLICATE),
            (config.near_duplicates, _NEAR_COPIES, Reason.NEAR_DUPLICATE),
        ):
            if is_on:
                insert = f"INSERT INTO copies SELECT *, ? FROM ({query}) ANTI JOIN copies USING (id)"
                connection.execute(insert, [reason.value])
        connection.sql(
            "SELECT copies.id, copies.reason, source AS detail FROM copies "
            "JOIN documents ON documents.id = original ORDER BY copies.id"
        ).write_parquet(str(draft), row_group_size=_ROWS_PER_GROUP)
