"""Every command gives on a pretend Windows and Mac what it gives on Linux."""

import json

import pytest
from other_systems.commands import run_as, run_here
from running import TINY, losses, options, saved_steps, write_corpus

from kilnlm.kernels.cpu import library

KEYS = TINY | {"tokenizer": "bpe:280", "checkpoint.every": 2, "checkpoint.keep": 1, "train.threads": 1}
RUN = "my run 中"
PROMPT = "the cat 中\n"
TRAIN = ["train", *options(KEYS), "--data", "../data", "--out", RUN, "--data.cache_dir", "cache"]
FIRST_DAY = [
    ["prepare", "--data", "../data", "--tokenizer", "bytes", "--data.cache_dir", "cache"],
    [*TRAIN, "--train.stop_at_step", "5"],
]
SECOND_DAY = [
    ["resume", RUN],
    ["eval", RUN, "--data", "../data/B.jsonl", "--train.device", "cpu", "--data.cache_dir", "cache"],
    ["generate", RUN, "--prompt", PROMPT, "--max-new-tokens", "8", "--temperature", "0", "--device", "cpu"],
    ["export", RUN, "--to", "hf", "--dtype", "bf16"],
    ["export", RUN, "--to", "model.gguf"],
    ["report", RUN],
    ["cache", "clear", "--data.cache-dir", "cache"],
]


def files_in(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*"))


@pytest.fixture(scope="module")
def linux(tmp_path_factory):
    """Its folder, and the outcomes of its second day. It is never stopped, and has no C kernels."""
    folder = tmp_path_factory.mktemp("os") / "linux"
    folder.mkdir()
    (folder / "../data").mkdir()
    write_corpus(folder / "../data/a.jsonl", 100)
    write_corpus(folder / "../data/B.jsonl", 100, seed=1)
    (folder / "../data/c.jsonl").write_text(json.dumps({"text": PROMPT * 40}, ensure_ascii=False), "utf-8")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setattr(library, "load_library", lambda: None)
        outcomes = [run_here(words, encoding="utf-8") for words in (TRAIN, *SECOND_DAY)]
    assert [outcome.status for outcome in outcomes] == [0] * len(outcomes)
    return folder, outcomes[1:]


@pytest.mark.parametrize(
    ("system", "command"), [("win32", f'kilnlm resume "{RUN}"'), ("darwin", f"kilnlm resume '{RUN}'")]
)
def test_a_run_stops_resumes_and_exports_as_on_linux(linux, system, command):
    expected, expected_outcomes = linux
    folder = expected.with_name(system)
    folder.mkdir()
    prepared, stopped = run_as(system, folder, *FIRST_DAY)
    assert (prepared.status, stopped.status) == (0, 75), stopped.stderr
    assert command in stopped.stderr.decode()
    outcomes = run_as(system, folder, *SECOND_DAY)
    assert [outcome.status for outcome in outcomes] == [0] * len(outcomes), outcomes
    assert not any(b"kernels" in outcome.stderr for outcome in (stopped, *outcomes))

    assert [outcome.stdout for outcome in outcomes[:-1]] == [each.stdout for each in expected_outcomes[:-1]]
    assert losses(folder / RUN) == losses(expected / RUN)
    assert saved_steps(folder / RUN) == saved_steps(expected / RUN)
    assert files_in(folder) == files_in(expected)
    for name in (f"{RUN}/model/model.safetensors", "hf/model.safetensors", "hf/tokenizer.json", "model.gguf"):
        assert (folder / name).read_bytes() == (expected / name).read_bytes()
    texts = [
        path for path in folder.rglob("*.*") if path.suffix in (".json", ".jsonl", ".yaml", ".md", ".html")
    ]
    assert [path for path in texts if b"\r\n" in path.read_bytes()] == []
