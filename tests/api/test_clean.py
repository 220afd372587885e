"""`kilnlm clean` as a whole, with real workers. tests/curation has the formats and the stages."""

import json
import os
import signal
import sys
import time
from functools import partial
from pathlib import Path

import pandas
import psutil
import pytest
from piles import kept, page, pdf, prose, set_aside, write_jsonl, zipped
from running import TINY, command, started

import kilnlm
from kilnlm import UserError

GERMAN = "Die Brücke über den Fluss wurde im Winter gebaut, und seitdem kommen mehr Besucher in unsere kleine Stadt."
CODE = "import os\n\n\ndef size(path):\n    stat = os.stat(path)\n    return stat.st_size\n"
FOOTER = "Subscribe to our newsletter, or write to desk@example.org"
HOSTILE = "Look at this: <script>alert(1)</script>\x1b[2J"


def snapshot(folder):
    return {path.relative_to(folder): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def pile(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clean") / "pile"
    rows = [
        prose(20),
        prose(20),
        prose(21, 9),
        prose(21, 9) + " Mirrored.",
        GERMAN,
        HOSTILE,
        f"{prose(22, 1)}\n" * 9,
    ]
    write_jsonl(
        folder / "rows.jsonl", [*rows, f"{prose(23)}\n{prose(99, 1)}", FOOTER, f"{prose(24)} Host 10.1.2.3."]
    )
    for seed in range(12):
        (folder / f"page-{seed:02}.html").write_text(page(f"{prose(seed)}\n\n{FOOTER}"))
    (folder / "more.zip").write_bytes(zipped({"size.py": CODE, "scan.pdf": pdf([])}))
    write_jsonl(folder.parent / "val.jsonl", [prose(99)])
    return folder


@pytest.fixture(scope="module")
def cleaned(pile):
    before = snapshot(pile)
    keys = {"val": pile.parent / "val.jsonl", "languages": ["en"], "clean.mask": True, "data.workers": 1}
    summary = kilnlm.clean(data=pile, to=pile.parent / "corpus", **keys)
    assert snapshot(pile) == before
    return summary


def clean(data, to, **keys):
    """All calls have one worker, so that they share its start."""
    return kilnlm.clean(data=data, to=to, **{"data.workers": 1} | keys)


def test_every_document_is_kept_with_its_source_or_set_aside_with_its_reason(cleaned):
    assert kept(cleaned["corpus"]) == {
        "pile/more.zip/size.py": CODE,
        **{f"pile/page-{seed:02}.html": prose(seed) for seed in range(12)},
        "pile/rows.jsonl, line 1": prose(20),
        "pile/rows.jsonl, line 3": prose(21, 9),
        "pile/rows.jsonl, line 10": f"{prose(24)} Host <IP_ADDRESS>.",
    }
    aside = set_aside(cleaned["corpus"])
    assert {source.removeprefix("pile/"): row["reason"] for source, row in aside.items()} == {
        "more.zip/scan.pdf": "scanned PDF",
        "rows.jsonl, line 2": "exact duplicate",
        "rows.jsonl, line 4": "near duplicate",
        "rows.jsonl, line 5": "other language",
        "rows.jsonl, line 6": "too short",
        "rows.jsonl, line 7": "repetitive lines",
        "rows.jsonl, line 8": "overlaps validation",
        "rows.jsonl, line 9": "only repeated lines",
    }
    assert aside["pile/rows.jsonl, line 4"]["detail"] == "pile/rows.jsonl, line 3"
    assert aside["pile/rows.jsonl, line 8"]["detail"] == f"val.jsonl, line 1, at: {prose(99)[:120]}"
    assert aside["pile/rows.jsonl, line 5"]["text"] == GERMAN
    lines = set_aside(cleaned["corpus"], "lines")
    assert [row["text"] for row in lines.values()] == [FOOTER.replace("desk@example.org", "<EMAIL>")] * 12


def test_the_summary_adds_up_and_names_what_could_not_be_read(cleaned):
    texts = kept(cleaned["corpus"]).values()
    assert (cleaned["documents_in"], cleaned["documents_out"], sum(cleaned["removed"].values())) == (
        24,
        16,
        8,
    )
    assert cleaned["bytes_out"] == sum(len(text.encode()) for text in texts)
    assert cleaned["languages"]["de"] == {"documents_in": 1, "documents_out": 0}
    assert cleaned["masked"] == {"ip": 1}
    (warning,) = cleaned["warnings"]
    assert "pile/more.zip/scan.pdf" in warning and "OCR" in warning


def test_the_report_shows_examples_as_text(cleaned):
    report = Path(cleaned["report"]).read_text("utf-8")
    assert "&lt;script&gt;alert(1)&lt;/script&gt;\\x1b[2J" in report and GERMAN in report
    assert "<script" not in report and "desk@" not in report
    assert all(f"Removed, {reason}: 1" in report for reason in cleaned["removed"])


@pytest.mark.parametrize("pattern", ["", "/**/*"])
def test_data_reads_the_corpus_and_nothing_beside_it(cleaned, pattern, capsys):
    check = kilnlm.prepare(data=cleaned["corpus"] + pattern, tokenizer="bytes")
    assert (check["documents"], check["bytes"]) == (16, cleaned["bytes_out"])
    assert "Skipped" not in capsys.readouterr().err


def test_a_model_trains_on_it(cleaned, tmp_path):
    assert kilnlm.train(TINY, data=cleaned["corpus"], out=tmp_path / "run").metrics["loss"] > 0


def test_with_every_stage_off_all_text_is_kept(pile, tmp_path):
    stages = ("quality", "repetition", "decontaminate", "exact_duplicates", "near_duplicates")
    keys = {"clean": dict.fromkeys(stages, False) | {"repeated_lines": 0}, "val": pile.parent / "val.jsonl"}
    assert clean(pile, tmp_path, **keys)["removed"] == {"scanned PDF": 1}
    assert kept(tmp_path)["pile/page-00.html"].endswith(FOOTER)


def test_a_stage_that_removes_most_says_so(pile, tmp_path, capsys):
    summary = clean(pile, tmp_path, languages="german", clean={"code": False})
    assert list(kept(tmp_path).values()) == [GERMAN] and summary["removed"]["source code"] == 1
    assert "The stage 'language' removed most of the corpus" in capsys.readouterr().err


def test_a_much_mirrored_article_is_no_boilerplate(tmp_path):
    copies = [f"{prose(1, 9)}\nMirror {number}" for number in range(30)]
    summary = clean(write_jsonl(tmp_path / "a.jsonl", copies), tmp_path / "corpus")
    assert list(kept(summary["corpus"]).values()) == copies[:1]


def test_texts_from_python_and_more_held_out_files(tmp_path):
    (tmp_path / "exam.html").write_text(page(prose(2)))
    summary = clean([prose(1), prose(2)], tmp_path / "a [b]", clean={"held_out": tmp_path / "exam.html"})
    assert list(kept(summary["corpus"]).values()) == [prose(1)]


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
def test_every_field_of_a_benchmark_is_held_out(suffix, tmp_path):
    question = "Which river flows through the old town of Prague today?"
    exam = pandas.DataFrame(
        {"question": [question, "Why?"], "answer": ["The Vltava, of course", prose(3, 1)]}
    )
    save = {
        "jsonl": partial(exam.to_json, orient="records", lines=True),
        "csv": exam.to_csv,
        "parquet": exam.to_parquet,
    }
    save[suffix](tmp_path / f"exam.{suffix}", index=False)
    pile = write_jsonl(tmp_path / "a.jsonl", [prose(1), f"{prose(2)} {question}", prose(3)])
    keys = {"clean.held_out": tmp_path / f"exam.{suffix}", "data.text_field": "text"}
    assert list(kept(clean(pile, tmp_path / "corpus", **keys)["corpus"]).values()) == [prose(1)]


def test_a_book_loses_only_the_lines_that_overlap_and_unread_validation_text_is_named(tmp_path):
    (tmp_path / "book.txt").write_text(f"{prose(1, 200)}\n{prose(2, 1)}\n{prose(3, 200)}")
    write_jsonl(tmp_path / "val/a.jsonl", [prose(2, 1), prose(4)])
    (tmp_path / "val/b.txt").write_bytes(GERMAN.encode("cp1252"))
    summary = clean(tmp_path / "book.txt", tmp_path / "corpus", val=tmp_path / "val")
    assert kept(summary["corpus"]) == {"book.txt": f"{prose(1, 200)}\n{prose(3, 200)}"}
    assert set_aside(summary["corpus"], "lines")["book.txt"]["text"] == prose(2, 1)
    assert "may still overlap it: val/b.txt" in summary["warnings"][0]


def test_a_second_command_repeats_nothing_and_replaces_only_when_told(tmp_path):
    pile, corpus = tmp_path / "pile", tmp_path / "pile/corpus"
    write_jsonl(pile / "a.jsonl", [prose(1), prose(1)])
    first = clean(pile, corpus)
    written = (corpus / "part-00000.parquet").stat().st_mtime_ns
    assert clean(pile, corpus) == first and (corpus / "part-00000.parquet").stat().st_mtime_ns == written
    (corpus / "part-00000.parquet").unlink()
    assert clean(pile, corpus) == first and list(kept(corpus).values()) == [prose(1)]
    written = (corpus / "part-00000.parquet").stat().st_mtime_ns
    assert clean(pile, corpus, overwrite=True) == first
    assert (corpus / "part-00000.parquet").stat().st_mtime_ns > written

    write_jsonl(pile / "a.jsonl", [prose(2)])
    before = snapshot(corpus)
    with pytest.raises(UserError, match="--overwrite"):
        clean(pile, corpus)
    assert snapshot(corpus) == before
    (corpus / "part-00007.parquet").write_text("mine")
    clean(pile, corpus, overwrite=True)
    assert (corpus / "part-00007.parquet").read_text() == "mine"
    (corpus / "part-00007.parquet").unlink()
    assert list(kept(corpus).values()) == [prose(2)] and not set_aside(corpus)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"to": None}, "with --to"),
        ({"data": []}, "with --data"),
        ({"to": "pile"}, "lies within"),
        ({"to": "."}, "lies within"),
        ({"to": "mine"}, "holds ids.jsonl"),
        ({"to": "mine/notes.txt"}, "is a file"),
        ({"clean.near_duplicate": False}, "Did you mean clean.near_duplicates"),
        ({"train.steps": 3}, "clean has no key train.steps"),
        ({"clean.mask": "phone"}, "should be 'email', 'ip' or 'key'"),
        ({"languages": "elvish"}, "cannot identify"),
        ({"val": "mine/scan.pdf"}, "Cannot read the held-out text scan.pdf"),
        ({"data": "mine/two.jsonl"}, "text_field"),
        ({"data": "mine/ids.jsonl"}, "token ids"),
    ],
)
def test_a_mistake_gets_one_message_and_changes_nothing(keys, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "pile/a.jsonl", [prose(1)])
    mine = write_jsonl(tmp_path / "mine/notes.txt", ["mine"]).parent
    (mine / "scan.pdf").write_bytes(pdf([]))
    (mine / "two.jsonl").write_text(f"{json.dumps({'de': GERMAN, 'en': prose(1)})}\n" * 20)
    (mine / "ids.jsonl").write_text('{"input_ids": [1, 2]}\n' * 3)
    before = snapshot(mine), snapshot("pile")
    with pytest.raises(UserError, match=message):
        clean(**{"data": "pile", "to": "corpus"} | keys)
    assert (snapshot(mine), snapshot("pile")) == before


def test_a_document_that_stalls_its_parser_costs_only_itself(tmp_path):
    (tmp_path / "pile").mkdir()
    (tmp_path / "pile/a.html").write_text(page(prose(1)))
    (tmp_path / "pile/b.html").write_text("<html><body>" + "<div><ul>" * 500_000)  # takes quadratic time
    summary = clean(tmp_path / "pile", tmp_path / "corpus", clean={"max_document_seconds": 1})
    assert kept(summary["corpus"]) == {"pile/a.html": prose(1)}
    assert "max_document_seconds" in set_aside(summary["corpus"])["pile/b.html"]["detail"]


SMALL_UNITS = """
from kilnlm.curation import pile, pipeline
pile.PARTITION_BYTES, pile.CHUNK_BYTES, pipeline.CHUNKS_PER_PART = 50_000, 10_000, 8
from kilnlm.cli.main import main
main()
"""


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Copies that lie in other partitions and chunks than their originals, and what one worker makes of them."""
    folder = tmp_path_factory.mktemp("large")
    for file in range(6):
        texts = [
            f"{prose(number % 170, 6)} {number % 340}\n{FOOTER}"
            for number in range(60 * file, 60 * file + 60)
        ]
        write_jsonl(folder / f"pile/{file}.jsonl", texts)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("kilnlm.curation.pile.PARTITION_BYTES", 50_000)
        patch.setattr("kilnlm.curation.pile.CHUNK_BYTES", 10_000)
        patch.setattr("kilnlm.curation.pipeline.CHUNKS_PER_PART", 8)
        summary = clean(folder / "pile", folder / "corpus")
    assert summary["removed"] == {"exact duplicate": 20, "near duplicate": 170} and len(summary["files"]) > 5
    assert list(kept(folder / "corpus").values()) == [f"{prose(number, 6)} {number}" for number in range(170)]
    return folder


@pytest.fixture
def start(large, tmp_path, monkeypatch):
    monkeypatch.setattr("running.COMMAND", [sys.executable, "-c", SMALL_UNITS])
    return lambda workers, **env: started(
        "clean", "--data", large / "pile", "--to", tmp_path, "--data.workers", workers, env=env
    )


def test_ranks_share_the_work_and_write_the_same_bytes(large, start, tmp_path):
    ranks = [start(2 - rank, RANK=str(rank), WORLD_SIZE="2") for rank in range(2)]
    messages = [rank.communicate()[1] for rank in ranks]
    assert [rank.returncode for rank in ranks] == [0, 0] and messages[1] == "", messages
    assert snapshot(tmp_path) == snapshot(large / "corpus")


def test_a_killed_command_is_resumed_and_leaves_no_worker(large, start, tmp_path):
    for stop, pattern in (
        (signal.SIGINT, "extracted/*3.parquet"),
        (signal.SIGKILL, "tasks/Filtering 3.done"),
    ):
        process = start(1)
        while not list(tmp_path.glob(f".work*/{pattern}")):
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.002)
        workers = psutil.Process(process.pid).children()
        process.send_signal(stop)
        said = process.communicate(timeout=60)[1]  # the pipe closes once the workers have gone
        assert "Traceback" not in said and "UserWarning" not in said
        assert workers and process.returncode in (130, -signal.SIGKILL)
    with pytest.raises(UserError, match="has not finished"):
        kilnlm.prepare(data=tmp_path, tokenizer="bytes")

    os.link(min(tmp_path.glob(".work*/judged/0*.parquet")), large / "witness")
    process = start(1)
    while process.poll() is None and (large / "witness").stat().st_nlink == 2:
        time.sleep(0.002)
    assert (tmp_path / "_clean.json").exists()  # so the chunk went at the end, and was not written again
    assert "Going on" in process.communicate()[1]
    assert snapshot(tmp_path) == snapshot(large / "corpus")


def test_the_command_prints_the_funnel_or_json(pile, tmp_path):
    (tmp_path / "keys.yaml").write_text(f"data: {pile}\nclean:\n  quality: false\n")
    words = [
        "clean",
        tmp_path / "keys.yaml",
        "--to",
        tmp_path / "corpus",
        "--languages",
        "de,en",
        "--data.workers",
        1,
    ]
    printed = command(*words).stdout
    assert "- exact duplicates" in printed and f"kilnlm train --data {tmp_path / 'corpus'}" in printed
    summary = json.loads(command(*words, "--json").stdout)
    assert summary["config"]["languages"] == ["de", "en"] and "too short" not in summary["removed"]
