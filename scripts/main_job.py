"""kilnlm's main job from end to end, with its outcomes checked: `python scripts/main_job.py core|extras`.

It uses the kilnlm and the libraries that are installed, works in a temporary folder, and talks to loopback alone.
"""

import gzip
import io
import json
import math
import os
import shlex
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).parents[1] / "tests"))  # for the corpus and the mock Hub

from running import losses, same_weights, write_corpus

SMALL = "--train.seq_len 32 --train.batch_size 8 --train.device cpu --log.every 1 --eval.max_tokens 512"
LLAMA = f"{SMALL} --model.hidden_size 32 --model.num_hidden_layers 2"
DOCUMENTS = 300
STOPPED_STATUS = 75


def kilnlm(line: str, status: int = 0) -> str:
    """Run a command, and return its stdout."""
    from kilnlm.cli.main import run

    print(f"$ kilnlm {line}", flush=True)
    with redirect_stdout(io.StringIO()) as stdout:
        assert run(shlex.split(line)) == status
    return stdout.getvalue()


def kilnlm_json(line: str) -> dict[str, Any]:
    return json.loads(kilnlm(f"{line} --json"))


def write_formats() -> list[str]:
    """The same documents in each format that goes through a library."""
    import pyarrow.csv
    import pyarrow.feather
    import pyarrow.parquet

    lines = write_corpus(Path("corpus.jsonl"), DOCUMENTS).read_bytes()
    records = [json.loads(line) for line in lines.splitlines()]
    table = pyarrow.Table.from_pylist(records)
    Path("corpus.jsonl.gz").write_bytes(gzip.compress(lines))
    Path("corpus.jsonl.zst").write_bytes(pyarrow.compress(lines, "zstd", asbytes=True))
    Path("corpus.json").write_text(json.dumps(records))
    pyarrow.csv.write_csv(table, "corpus.csv")
    pyarrow.parquet.write_table(table, "corpus.parquet")
    pyarrow.feather.write_feather(table, "corpus.arrow")
    return sorted(path.name for path in Path().glob("corpus.*"))


def train_and_check(out: str, options: str) -> None:
    """A run that is stopped and resumed learns, and ends on the very weights of an unbroken one."""
    kilnlm(f"train {options} --train.steps 40 --out {out}-unbroken")
    kilnlm(f"train {options} --train.steps 40 --out {out} --train.stop_at_step 15", STOPPED_STATUS)
    kilnlm(f"resume {out}")
    assert same_weights(out, f"{out}-unbroken")
    assert losses(out)[-1] < 0.7 * losses(out)[0]


def core() -> None:
    checks = [kilnlm_json(f"prepare --data {name} --tokenizer bpe:300") for name in write_formats()]
    assert len({check["digest"] for check in checks}) == 1, "the formats give different tokens"

    Path("run.yaml").write_text("data:\n  train: corpus.parquet\ntokenizer: bpe:300\n")
    assert kilnlm_json(f"plan run.yaml {LLAMA} --train.steps 40")["steps"] == 40
    train_and_check("run", f"run.yaml {LLAMA}")
    scores = kilnlm_json("eval run --data corpus.csv")
    assert scores["loss"] < 0.7 * math.log(300)
    text = kilnlm("generate run --prompt 'the cat' --temperature 0 --max-new-tokens 8")
    assert text.startswith("the cat ")

    kilnlm("export run --to exported --shard-size 40k")
    assert len(list(Path("exported").glob("*.safetensors"))) > 1
    assert kilnlm_json("eval exported --data corpus.csv")["loss"] == scores["loss"]
    kilnlm("export run --to halved --dtype bf16")
    assert math.isclose(kilnlm_json("eval halved --data corpus.csv")["loss"], scores["loss"], rel_tol=0.01)

    kilnlm(f"train --data corpus.json {SMALL} --model.init_from exported --train.steps 3 --out continued")
    assert losses("continued")[0] < 0.7 * losses("run")[0]
    kilnlm("train --from run --out longer --train.steps 50")
    assert losses("longer")[-1] < 0.7 * losses("run")[0]
    kilnlm(f"train run.yaml {LLAMA} --train.steps 40 --devices 2 --train.parallel fsdp --out sharded")
    assert math.isclose(losses("sharded")[-1], losses("run")[-1], rel_tol=0.01)

    kilnlm("report run longer --to both.html")
    assert "<img" in Path("both.html").read_text("utf-8") and Path("run/report.png").stat().st_size
    assert "`train.seq_len`" in kilnlm("keys")


def check_sentencepiece() -> None:
    """A tokenizer with no tokenizer.json is converted by transformers, through sentencepiece and protobuf."""
    import sentencepiece

    from kilnlm.tokenizers import load_tokenizer

    Path("pieces").mkdir()
    settings = {"model_type": "bpe", "vocab_size": 320, "byte_fallback": True, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(
        input="corpus.jsonl", model_prefix="pieces/tokenizer", **settings
    )
    Path("pieces/tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "LlamaTokenizer"}))
    text = "the cat sees a river."
    expected = sentencepiece.SentencePieceProcessor("pieces/tokenizer.model").encode(text)
    assert load_tokenizer("pieces").encode(text) == expected


def extras(hub: Any) -> None:
    import datasets
    import gguf
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    write_formats()
    check_sentencepiece()
    local = kilnlm_json("prepare --data corpus.jsonl --tokenizer bytes")
    hub.add("org/corpus", {"train.parquet": Path("corpus.parquet").read_bytes()})
    datasets.Dataset.from_parquet("corpus.parquet").save_to_disk("saved")
    for source in ("hf:org/corpus", "saved"):
        assert kilnlm_json(f"prepare --data {source} --tokenizer bytes")["digest"] == local["digest"]
    train_and_check("run", f"--data hf:org/corpus --data.stream --tokenizer bpe:300 {LLAMA}")

    Path("page.html").write_text(
        f"<html><body><p>{'The cat sees the dog, and the dog runs up a hill. ' * 2}</p>"
    )
    assert kilnlm_json("clean --data page.html --data page.html --to cleaned")["documents_out"] == 1

    kilnlm("export run --to exported --verify")  # compares logits and ids in transformers
    kilnlm("export run --to model.gguf --format gguf --dtype q8_0")
    assert {tensor.tensor_type.name for tensor in gguf.GGUFReader("model.gguf").tensors} == {"F32", "Q8_0"}

    gpt2 = "--model.arch hf --model.model_type gpt2 --model.n_embd 32 --model.n_layer 2 --model.n_head 2"
    train_and_check("gpt2", f"--data corpus.jsonl --tokenizer bpe:300 {SMALL} {gpt2}")
    assert kilnlm("generate gpt2 --prompt 'the cat' --temperature 0").startswith("the cat ")
    kilnlm("export gpt2 --to gpt2-exported --verify")

    question = {"start": "the cat sees", "choices": ["the hill.", "sees sees sees"], "right": 0}
    task = {
        "task": "choosing",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": "questions.jsonl"}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "start",
        "doc_to_choice": "choices",
        "doc_to_target": "right",
    }
    Path("questions.jsonl").write_text(json.dumps(question) + "\n")
    Path("tasks").mkdir()
    Path("tasks/choosing.yaml").write_text(json.dumps(task))
    assert kilnlm_json("eval run --tasks choosing --task-path tasks")["tasks"]["choosing"]["acc"] == 1

    kilnlm(
        f"train --data corpus.jsonl {LLAMA} --train.steps 5 --log.trackers wandb,tensorboard --out tracked"
    )
    assert len(EventAccumulator("tracked/tensorboard").Reload().Scalars("loss")) == 5
    (logged,) = Path("tracked/wandb").glob("offline-run-*/*.wandb")
    assert str(losses("tracked")[-1]).encode() in logged.read_bytes()


def refuse_other_hosts(event: str, arguments: tuple[Any, ...]) -> None:
    """An audit hook. Old clients count downloads on hosts of their own, whatever the endpoint."""
    if event == "socket.getaddrinfo" and arguments[0] not in ("127.0.0.1", "localhost", None):
        raise PermissionError(f"The job talks to loopback alone, and not to {arguments[0]}.")


def main(part: str) -> None:
    sys.addaudithook(refuse_other_hosts)
    with tempfile.TemporaryDirectory(prefix="kilnlm-job-") as scratch:
        os.chdir(scratch)
        os.environ.update(
            KILNLM_CACHE=f"{scratch}/cache",
            HF_HOME=f"{scratch}/hf",
            HF_UPDATE_DOWNLOAD_COUNTS="0",
            HF_HUB_DISABLE_TELEMETRY="1",
            GLOO_SOCKET_IFNAME="lo",
            WANDB_MODE="offline",
            WANDB_ERROR_REPORTING="false",
        )
        if part == "core":
            os.environ["HF_HUB_OFFLINE"] = "1"
            core()
        else:
            from mock_hub import MockHub

            hub = MockHub(Path(scratch, "hf"))
            os.environ["HF_ENDPOINT"] = hub.url  # old clients read it once, on import
            with hub:
                extras(hub)
    print(f"The {part} job passed.")


if __name__ == "__main__":
    main(sys.argv[1])
