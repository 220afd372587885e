"""Against the real llama.cpp, where it is on the PATH."""

import json
import shutil
import subprocess

import gguf
import pytest
import tokenizers
from running import rows

import kilnlm
from kilnlm import UserError
from kilnlm.tokenizers import load_tokenizer

TEXT = "the cat's  naïve 中文 🙂\n\n  x = 12345;\tIt'LL do"
needs_llama_cpp = pytest.mark.skipif(
    not shutil.which("llama-completion"), reason="llama.cpp is not on the PATH"
)


def llama_cpp(program, *words):
    done = subprocess.run(
        [program, *map(str, words)], capture_output=True, stdin=subprocess.DEVNULL, timeout=120
    )
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-2000:]
    return done.stdout.decode(errors="replace")


def assert_same_ids(file, run):
    ids = json.loads(
        llama_cpp(
            "llama-tokenize", "-m", file, "-p", TEXT, "--ids", "--no-bos", "--no-escape", "--log-disable"
        )
    )
    assert ids == load_tokenizer(str(run / "model")).encode(TEXT)


def assert_same_text(file, run, prompt="5: the cat sees a river. my"):
    ours = kilnlm.generate(run, prompt, temperature=0, max_new_tokens=14)
    words = ["-m", file, "-p", prompt, "-n", 14, "--temp", 0, "-t", 1, "-no-cnv", "--no-warmup"]
    # On a busy machine it can exit before its logging thread has printed everything.
    theirs = max((llama_cpp("llama-completion", *words) for _ in range(5)), key=len)
    assert theirs.strip().removesuffix(" [end of text]") == ours.strip() != prompt


@needs_llama_cpp
@pytest.mark.parametrize("dtype", ["f32", "f16", "q8_0"])
def test_llama_cpp_gives_our_ids_and_text(trained, tmp_path, dtype):
    file = kilnlm.export(trained, tmp_path / "model.gguf", format="gguf", dtype=dtype)
    assert {tensor.tensor_type.name for tensor in gguf.GGUFReader(file).tensors} == {"F32", dtype.upper()}
    assert_same_ids(file, trained)
    assert_same_text(file, trained)


def sentencepiece_like(corpus, path):
    model = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>", byte_fallback=True, fuse_unk=True))
    model.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    special = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    model.train_from_iterator(
        [row["text"] for row in rows(corpus)],
        tokenizers.trainers.BpeTrainer(vocab_size=330, special_tokens=special),
    )
    spec, space = json.loads(model.to_str()), {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    spec["added_tokens"], spec["pre_tokenizer"] = spec["added_tokens"][:3], None
    spec["normalizer"] = {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, space]}
    back = [space | {"pattern": {"String": "▁"}, "content": " "}, {"type": "ByteFallback"}, {"type": "Fuse"}]
    spec["decoder"] = {"type": "Sequence", "decoders": back}
    path.write_text(json.dumps(spec))
    return str(path)


@needs_llama_cpp
@pytest.mark.parametrize(
    "keys",
    [
        {
            "model.arch": "qwen3",
            "model.head_dim": 16,
            "model.tie_word_embeddings": False,
            "model.vocab_size": 320,
        },
        {"model.rope_scaling": {"original_max_position_embeddings": 16}, "tokenizer": "byt5"},
        {"tokenizer": sentencepiece_like, "data.marks": "bos_eos"},
    ],
    ids=["qwen3, bytes, padded", "scaled rope, byt5", "sentencepiece"],
)
def test_other_models_and_tokenizers(tiny, corpus, tmp_path, keys):
    if callable(keys.get("tokenizer")):
        keys = keys | {"tokenizer": keys["tokenizer"](corpus, tmp_path / "tokenizer.json")}
    run = kilnlm.train(tiny | {"train.steps": 50, "train.seq_len": 64} | keys).out
    file = kilnlm.export(run, tmp_path / "model.gguf", format="gguf")
    assert_same_ids(file, run)
    assert_same_text(file, run)


def test_what_llama_cpp_would_get_wrong_is_refused(tiny, trained, tmp_path):
    folder = shutil.copytree(trained / "model", tmp_path / "model")
    spec = json.loads((folder / "tokenizer.json").read_text())
    (folder / "tokenizer.json").write_text(json.dumps(spec | {"normalizer": {"type": "Lowercase"}}))
    with pytest.raises(UserError, match="would give other ids"):
        kilnlm.export(folder, tmp_path / "a.gguf", format="gguf")
    with pytest.raises(UserError, match="Llama and Qwen3"):
        kilnlm.export(
            kilnlm.train(tiny | {"model.arch": "pmnet", "train.steps": 1}).out,
            tmp_path / "a.gguf",
            format="gguf",
        )
    assert not list(tmp_path.glob("*gguf*"))
