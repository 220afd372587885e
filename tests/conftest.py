import gc
import os
from contextlib import suppress
from pathlib import Path

import pytest
from running import TINY, write_corpus

# Tests run side by side, each on one core, and talk to nothing but loopback and the model hub.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.update(
    GLOO_SOCKET_IFNAME="lo",
    HF_UPDATE_DOWNLOAD_COUNTS="0",
    HF_HUB_DISABLE_TELEMETRY="1",
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
)
with suppress(ImportError):  # tests/gpu does without it
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
    settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    os.environ["KILNLM_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="module", autouse=True)
def _quick_garbage_collection():
    """A collection that goes through all of torch and transformers takes longer than a tiny run."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _no_plots(monkeypatch):
    """Drawing takes longer than a tiny run. Real processes and the `trained` run still draw."""
    monkeypatch.setattr("kilnlm.reporting.page.draw_curves", lambda histories: b"Software\0kilnlm")


@pytest.fixture(autouse=True)
def _fresh_notices():
    """As at the start of a command, for the tests that call below the verbs."""
    from kilnlm.runtime import notices

    notices.start()


@pytest.fixture(scope="session")
def real_data():
    folder = os.environ.get("KILNLM_TEST_DATA")
    if not folder:
        pytest.skip("KILNLM_TEST_DATA does not name a folder of real text")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("corpus") / "corpus.jsonl")


@pytest.fixture
def tiny(corpus, tmp_path):
    """The keys of a run that takes a moment."""
    return TINY | {"data": str(corpus), "out": str(tmp_path / "run")}


@pytest.fixture(scope="session")
def trained(corpus, tmp_path_factory):
    """A finished run, with a BPE tokenizer and grouped heads. Tests must not change it."""
    import kilnlm
    from kilnlm.reporting.curves import draw_curves

    keys = {
        "tokenizer": "bpe:300",
        "train.seq_len": 64,
        "train.steps": 80,
        "checkpoint.every": 40,
        "eval.every": 20,
    }
    out = tmp_path_factory.mktemp("trained") / "run"
    with (
        pytest.MonkeyPatch.context() as patch
    ):  # a test may ask for this fixture once `_no_plots` is in place
        patch.setattr("kilnlm.reporting.page.draw_curves", draw_curves)
        return kilnlm.train(TINY | keys, data=str(corpus), out=str(out), log={"prompts": ["the cat"]}).out


@pytest.fixture
def hub(tmp_path, monkeypatch):
    from mock_hub import MockHub

    monkeypatch.chdir(tmp_path)
    with MockHub(tmp_path / "hf") as hub:
        yield hub
