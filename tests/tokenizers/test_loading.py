import os
import socket
import subprocess
import sys
import time

import pytest
from data.kit import GPT2, from_hub
from hypothesis import example, given
from hypothesis import strategies as st

from kilnlm.runtime.errors import UserError
from kilnlm.tokenizers import load_tokenizer
from kilnlm.tokenizers.loading import is_available_offline


@pytest.mark.parametrize("name", ["byt5", "bits"])
def test_a_saved_built_in_tokenizer_loads_as_itself(name, tmp_path):
    (tokenizer := load_tokenizer(name)).save(tmp_path)
    again = load_tokenizer(str(tmp_path))
    assert (type(again), again.fingerprint, again.eos_id) == (
        type(tokenizer),
        tokenizer.fingerprint,
        tokenizer.eos_id,
    )
    assert again.bulk_encoder()(["né", "</s>"])[0].tolist() == tokenizer.encode("né</s>")


@pytest.mark.parametrize("content", [None, "", "{}", "version https://git-lfs.github.com/spec/v1\n"])
def test_a_missing_or_broken_file_is_explained(content, tmp_path):
    if content is not None:
        (tmp_path / "tokenizer.json").write_text(content)
    for spec in (tmp_path, tmp_path / "tokenizer.json", ""):
        with pytest.raises(UserError, match="--tokenizer"):
            load_tokenizer(str(spec))


def test_an_unreachable_hub_is_reported_promptly(tmp_path):
    code = (
        "import sys; from kilnlm.tokenizers import load_tokenizer; from kilnlm.runtime.errors import UserError\n"
        "try: load_tokenizer('some/tokenizer')\n"
        "except UserError as error: print(error, {'torch', 'transformers'} & set(sys.modules))"
    )
    with socket.socket() as deaf:  # bound, and never listening
        deaf.bind(("127.0.0.1", 0))
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{deaf.getsockname()[1]}", "HF_HOME": str(tmp_path)}
        began = time.monotonic()
        done = subprocess.run(
            [sys.executable, "-c", code],
            env={**os.environ, **hub, "no_proxy": "127.0.0.1"},
            capture_output=True,
            text=True,
        )
    assert "--tokenizer" in done.stdout and done.stdout.endswith("set()\n") and not done.stderr
    assert time.monotonic() - began < 15


def test_a_mirror_s_bare_404_means_that_there_is_no_chat_template(hub, tmp_path, monkeypatch):
    (snapshot := tmp_path / ("0" * 40)).mkdir()
    load_tokenizer("bytes").save(snapshot)
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: snapshot)
    hub.fail("chat_template", 404, 404)
    assert load_tokenizer("some/tokenizer").vocab_size == load_tokenizer("bytes").vocab_size
    assert hub.faults["chat_template"] == []


@given(st.text("bytes/.-_~:é \0\ud800", max_size=8))
@example("bytes.")
@example("a--b")
@example("a/b.git")
@example("~nobody-of-this-name/x")
@example("x" * 5000)
def test_any_name_gives_a_tokenizer_or_one_message(name):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        is_available_offline(name)
        if name != "bytes":
            with pytest.raises(UserError, match="--tokenizer"):
                load_tokenizer(name)


def test_gpt2_loads_as_in_transformers_without_importing_it(monkeypatch):
    monkeypatch.setattr("kilnlm.tokenizers.through_transformers._is_plain_gpt2", lambda *_: False)
    from_hub(GPT2)  # skips where it cannot be had
    theirs = load_tokenizer(GPT2)
    monkeypatch.undo()
    monkeypatch.setitem(sys.modules, "transformers", None)
    monkeypatch.setattr("kilnlm.tokenizers.through_transformers.find_spec", lambda name: True)
    ours = load_tokenizer(GPT2)
    for fact in ("fingerprint", "eos_id", "bos_id", "pad_id", "adds_bos", "settings"):
        assert getattr(ours, fact) == getattr(theirs, fact)
