"""The order of the work. Passes over chunks of documents alternate with queries over all of them:

    extract -> count repeated lines -> judge each document -> find duplicates -> write -> publish

Every step is made of tasks (`workers.py`) whose results are files, so a second command goes on from the first.
"""

import json
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from kilnlm.config.cleaning import CleanConfig
from kilnlm.config.data import DataConfig, Source
from kilnlm.curation.corpus_folder import CorpusFolder
from kilnlm.curation.extraction.extractor import extract
from kilnlm.curation.extraction.items import Item, removed
from kilnlm.curation.funnel import Funnel
from kilnlm.curation.part_writer import write_part
from kilnlm.curation.passes import extract_chunk, index_held_out, judge_chunk
from kilnlm.curation.pile import Partition, in_chunks, list_partitions
from kilnlm.curation.queries import find_duplicates, find_repeated_lines
from kilnlm.curation.reasons import Reason
from kilnlm.curation.workers import Call, Task, Workers
from kilnlm.data.store.skip_counts import Occurrences
from kilnlm.runtime import console
from kilnlm.runtime.errors import UserError
from kilnlm.runtime.files import checksum, read_json, write_json
from kilnlm.runtime.ownership import CORPUS_REMOVED

CHUNKS_PER_PART = 32
# A document's id is its partition, its chunk and its row, so that ids are in the order of the input.
_CHUNK_BITS, _ROW_BITS = 24, 18

Summary = dict[str, Any]


def clean_pile(
    data: DataConfig,
    config: CleanConfig,
    to: Path,
    workers: Workers,
    overwrite: bool,
    render_report: Callable[[Summary], str],
) -> Summary:
    pile = list_partitions(data.train, data, config, to, validation=False)
    held_out = []
    if config.decontaminate:
        benchmarks, options = (
            [Source(path=path) for path in config.held_out],
            DataConfig(encoding=data.encoding),
        )
        held_out += list_partitions(data.val, data, config, to, validation=True)
        held_out += list_partitions(benchmarks, options, config, to, validation=True, every_field=True)
    folder = CorpusFolder(to, _fingerprint(config, pile, held_out))
    with folder.in_use(overwrite) as has_work:
        if has_work:
            _Pipeline(config, folder, workers).run(pile, held_out, render_report)
        else:
            console.say(f"{to} holds this corpus already.")
        return folder.summary()


def _fingerprint(config: CleanConfig, *inputs: list[Partition]) -> str:
    """Without the defaults, so that a key added by a later release does not change it."""
    files = [
        [
            [
                part.options.model_dump(exclude={"name", "weight"}, exclude_defaults=True),
                [file.input.stamp for file in part.files],
            ]
            for part in parts
        ]
        for parts in inputs
    ]
    return checksum(json.dumps([config.model_dump(exclude_defaults=True), files]).encode())


class _Pipeline:
    def __init__(self, config: CleanConfig, folder: CorpusFolder, workers: Workers) -> None:
        self._config = config
        self._folder = folder
        self._work = folder.work
        self._workers = workers
        for name in ("tasks", "held-out", "extracted", "judged", "funnels", f"parts/{CORPUS_REMOVED}"):
            (self._work / name).mkdir(parents=True, exist_ok=True)

    def run(self, pile: list[Partition], held_out: list[Partition], render: Callable[[Summary], str]) -> None:
        config, work, threads = self._config, self._work, self._workers.count
        if any((work / "tasks").glob("*.done")) or any((work / "extracted").glob("*.parquet")):
            console.say(f"Going on with the work in {self._folder.path}.")
        index = work / "index" if held_out else None
        if index:  # first, so that a mistake in these files is met early
            self._extract("Reading the held-out text", held_out, work / "held-out", hashes=False)
            warnings = work / "tasks/held-out.json"
            self._run_each(
                "Indexing it", [partial(index_held_out, work / "held-out", config, index, warnings)]
            )

        self._extract("Extracting", pile, work / "extracted", hashes=config.repeated_lines > 0)
        lines = work / "repeated-lines.npy" if config.repeated_lines else None
        if lines:
            count = partial(find_repeated_lines, work / "extracted", config.repeated_lines, threads, lines)
            self._run_each("Counting lines", [count])

        extracted = sorted((work / "extracted").glob("*.parquet"))
        judged = [work / "judged" / chunk.name for chunk in extracted]
        pairs = zip(extracted, judged, strict=True)
        self._run_each(
            "Filtering", [partial(judge_chunk, one, lines, index, config, to) for one, to in pairs]
        )

        duplicates = work / "duplicates.parquet"
        self._run_each(
            "Deduplicating", [partial(find_duplicates, work / "judged", config, threads, duplicates)]
        )

        groups = [judged[start : start + CHUNKS_PER_PART] for start in range(0, len(judged), CHUNKS_PER_PART)]
        write = partial(write_part, duplicates=duplicates, config=config, folder=work / "parts")
        self._run_each(
            "Writing",
            [
                partial(write, group, number=number, funnel_path=work / f"funnels/{number:05}.json")
                for number, group in enumerate(groups)
            ],
        )
        self._run_here("clear", self._folder.remove_earlier_corpus)
        self._run_here("publish", partial(self._publish, len(groups), render))

    def _marker(self, name: str, number: int = 0) -> Path:
        return self._work / "tasks" / f"{name} {number}.done"

    def _run_each(self, label: str, functions: list[Any]) -> None:
        tasks = [
            Task(self._marker(label, number), partial(list, [Call(function)]))
            for number, function in enumerate(functions)
        ]
        with console.progress(label) as show:
            self._workers.share(tasks, lambda fraction: show(fraction, ""))

    def _run_here(self, name: str, function: Callable[[], None]) -> None:
        def no_calls() -> list[Call]:
            function()
            return []

        self._workers.share([Task(self._marker(name), no_calls)], lambda _: None)

    def _extract(self, label: str, partitions: list[Partition], chunks: Path, *, hashes: bool) -> None:
        """This process reads the files and the workers extract, so that one large file keeps them all busy."""
        config = self._config
        total_bytes = max(1, sum(partition.size for partition in partitions))
        markers = [self._marker(label, number) for number in range(len(partitions))]

        def calls(number: int, show: console.Progress) -> Iterator[Call]:
            partition = partitions[number]
            reader = partition.reader(config)
            done_bytes = sum(earlier.size for earlier in partitions[:number])
            for chunk, items in enumerate(in_chunks(partition.items(reader))):
                show((done_bytes + reader.bytes_read) / total_bytes, console.format_bytes(total_bytes))
                path = chunks / f"{number:07}-{chunk:08}.parquet"
                if not path.exists():
                    first_id = (number << _CHUNK_BITS | chunk) << _ROW_BITS
                    run = partial(extract_chunk, first_id=first_id, config=config, path=path, hashes=hashes)
                    yield Call(partial(run, items), partial(self._extract_around_crashes, run, items))
            write_json(markers[number].with_suffix(".json"), vars(reader.warnings))

        with console.progress(label) as show:
            tasks = [Task(marker, partial(calls, number, show)) for number, marker in enumerate(markers)]
            self._workers.share(tasks, lambda _: None)
            show(1, console.format_bytes(total_bytes))
        if not any(chunks.glob("*.parquet")):
            raise UserError(f"There is no document in {partitions[0].options.path}. Check the path.")

    def _extract_around_crashes(self, run: Callable[[list[Item]], None], items: list[Item]) -> None:
        """Try each item alone, and leave out those that end the process."""
        detail = "its extraction crashed, ran out of memory or took longer than clean.max_document_seconds"
        harmless = [
            item
            if self._workers.survives(partial(extract, item, self._config))
            else removed(item.source, Reason.OVER_LIMIT, detail)
            for item in items
        ]
        self._workers.run_alone(Call(partial(run, harmless)))

    def _publish(self, part_count: int, render: Callable[[Summary], str]) -> None:
        funnel, read_warnings = Funnel(), Occurrences()
        for path in sorted((self._work / "funnels").glob("*.json")):
            funnel.merge(read_json(path))
        for path in sorted((self._work / "tasks").glob("*.json")):
            read_warnings.update(Occurrences(**read_json(path)))
        summary = funnel.summary()
        summary["warnings"] += [
            text.replace("{}", read_warnings.places(text), 1) for text in read_warnings.counts
        ]
        summary["files"] = [f"part-{number:05}.parquet" for number in range(part_count)]
        summary["config"] = self._config.model_dump()
        self._folder.publish(self._work / "parts", summary, render(summary))
