"""Store what a release leaves on a user's disk, as test data for all later releases.

Run it with that release on PYTHONPATH:  python tests/runs/store_release.py tests/runs/release-X.Y.Z

    corpus.jsonl        the training text
    models/ARCH/        the `model/` of a finished run of each built-in architecture
    expected/ARCH.json  its logits, greedy text and loss, as that release computed them
    cache/KIND/         the token cache's entries: a trained tokenizer, and the tokens of the corpus
    cache/KIND.json     what each entry's name is the hash of, with PATH and STAMP for what is local
"""

import hashlib
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch

import kilnlm

sys.path.insert(0, str(Path(__file__).parents[1]))
from running import write_corpus

DECODER = {
    "model.hidden_size": 16,
    "model.intermediate_size": 32,
    "model.num_hidden_layers": 2,
    "model.num_attention_heads": 2,
    "model.num_key_value_heads": 1,
}
MODELS = {
    "llama": DECODER | {"tokenizer": "bpe:280"},
    "qwen3": DECODER | {"tokenizer": "bytes", "model.rope_theta": 500},
    "pmnet": DECODER
    | {
        "tokenizer": "byt5",
        "model.sliding_window": 4,
        "model.memory_size": 8,
        "model.num_memory_read_heads": 2,
        "model.memory_write_period": 1,
    },
    "bit": {
        "tokenizer": "bits",
        "model.d_model": 16,
        "model.nhead": 2,
        "model.num_layers": 2,
        "model.dim_feedforward": 32,
        "model.max_seq_len": 36,
    },
}
TRAINING = {"train.seq_len": 36, "train.batch_size": 8, "train.steps": 150, "train.device": "cpu"}
PROMPT = "7: the cat"


def store_model(arch, target):
    run = kilnlm.train(MODELS[arch] | TRAINING | {"model.arch": arch}, data="corpus.jsonl", out=arch)
    shutil.copytree(run.model, target / "models" / arch)
    model = kilnlm.load(run.model)
    ids = torch.randint(model.vocab_size, (1, 36), generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        last_logits = model(ids).logits[0, -1]
    expected = {
        "ids": ids[0].tolist(),
        "last_logits": [round(logit, 6) for logit in last_logits.tolist()],
        "prompt": PROMPT,
        "greedy": kilnlm.generate(run.model, PROMPT, temperature=0, max_new_tokens=18),
        "evaluation": kilnlm.evaluate(run.model, "corpus.jsonl"),
    }
    (target / "expected" / f"{arch}.json").write_text(json.dumps(expected) + "\n")


def store_cache(target):
    with mock.patch("hashlib.sha256", wraps=hashlib.sha256) as sha256:
        kilnlm.prepare(data="corpus.jsonl", tokenizer="bpe:280", **{"data.cache_dir": "cache"})
    hashed = {hashlib.sha256(*call.args).hexdigest()[:20]: call.args for call in sha256.call_args_list}
    corpus = Path("corpus.jsonl").resolve()
    stat = corpus.stat()
    stamp = f"{corpus}:{stat.st_size}:{stat.st_mtime_ns}:{stat.st_ctime_ns}"
    for entry in Path("cache").glob("*-*"):
        kind, digest = entry.name.split("-")
        shutil.copytree(entry, target / "cache" / kind, ignore=shutil.ignore_patterns("*lock"))
        (recipe,) = hashed[digest]
        portable = recipe.decode().replace(stamp, "STAMP").replace(str(corpus), "PATH")
        (target / "cache" / f"{kind}.json").write_text(portable)
        marker = target / "cache" / kind / "entry.json"
        marker.write_text(marker.read_text().replace(str(corpus), "PATH"))


def main():
    target = Path(sys.argv[1]).absolute()
    (target / "expected").mkdir(parents=True)
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        os.environ["KILNLM_CACHE"] = "training-cache"
        shutil.copy(write_corpus("corpus.jsonl", documents=60), target)
        for arch in MODELS:
            store_model(arch, target)
        store_cache(target)


if __name__ == "__main__":
    main()
