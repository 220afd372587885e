"""FineWeb's filters and MinHash in datatrove, run by its own Python: cleaning_datatrove.py INPUT WORK WORKERS

Its language filter is left out, as its model is a separate download. kilnlm identifies languages in any case.
"""

import sys

from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline import dedup, filters
from datatrove.pipeline.dedup.minhash import MinhashConfig
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.writers import JsonlWriter
from datatrove.utils.hashing import HashConfig


def main(source: str, work: str, workers: int) -> None:
    config = MinhashConfig(
        n_grams=5, num_buckets=14, hashes_per_bucket=8, hash_config=HashConfig(precision=64)
    )
    tasks = 4 * workers
    stages = [
        (
            tasks,
            JsonlReader(source),
            filters.GopherRepetitionFilter(),
            filters.GopherQualityFilter(),
            filters.C4QualityFilter(filter_no_terminal_punct=False),
            filters.FineWebQualityFilter(),
            JsonlWriter(f"{work}/filtered", compression=None),
        ),
        (tasks, JsonlReader(f"{work}/filtered"), dedup.MinhashDedupSignature(f"{work}/signatures", config)),
        (
            config.num_buckets,
            dedup.MinhashDedupBuckets(f"{work}/signatures", f"{work}/buckets", config=config),
        ),
        (1, dedup.MinhashDedupCluster(f"{work}/buckets", f"{work}/remove", config)),
        (
            tasks,
            JsonlReader(f"{work}/filtered"),
            dedup.MinhashDedupFilter(f"{work}/remove"),
            JsonlWriter(f"{work}/kept", compression=None),
        ),
    ]
    for number, (count, *pipeline) in enumerate(stages):
        logs = f"{work}/logs/{number}"
        LocalPipelineExecutor(
            pipeline, tasks=count, workers=workers, logging_dir=logs, start_method="fork"
        ).run()


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
