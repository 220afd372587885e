"""transformers 5 rebuilds a GPT2Tokenizer, and drops the step of SmolLM2's file that splits digits."""

import json
import shlex

import gguf
import pytest
import transformers
from data.kit import SMOL, from_hub, prose, warned
from exporters.tokenizer_variations import make_tokenizer
from inference.test_lm_eval_tasks import write_tasks
from model_folders import Variation, write_model_folder
from running import without_shape

import kilnlm
from kilnlm.cli.main import run
from kilnlm.runtime import notices
from kilnlm.tokenizers import load_tokenizer
from kilnlm.tokenizers.loading import is_available_offline

pytestmark = pytest.mark.skipif(transformers.__version__.startswith("4."), reason="it follows the file")
NUMBERS = "a   1  12345 \n  7"


@pytest.fixture
def folder(tmp_path):
    variation = Variation(tokenizer_config={"tokenizer_class": "GPT2Tokenizer"}, padding=50)
    folder = write_model_folder(tmp_path / "my model", variation)
    make_tokenizer("smollm").save(str(folder / "tokenizer.json"))
    return folder


def advice():
    """The level of the latest command's one notice about the file, and the option that it gives."""
    (notice,) = [notice for notice in notices.collected() if "To follow the file" in notice.text]
    return notice.level, shlex.split(notice.text.partition("To follow the file, give ")[2])


def test_the_advice_works_with_each_command_that_takes_a_model(folder, tmp_path, capsys):
    (tmp_path / "numbers.txt").write_text(NUMBERS)
    task = {"output_type": "loglikelihood", "doc_to_text": NUMBERS}
    commands = [
        ["eval", "--data", tmp_path / "numbers.txt"],
        ["eval", "--tasks", "likely", "--task-path", write_tasks(tmp_path / "tasks", likely=task)],
        ["generate", "--prompt", NUMBERS, "--temperature", 0, "--max-new-tokens", 9],
    ]
    for verb, *options in commands:
        words = [verb, str(folder), *map(str, options)]
        assert run(words) == 0
        (level, option), by_default = advice(), capsys.readouterr().out
        assert level == "warning"
        assert run(words + option) == 0
        assert not warned() and capsys.readouterr().out != by_default


def test_an_export_follows_the_file_where_it_is_asked_to(folder, tmp_path):
    def pre_tokenizer(name, *options):
        assert run(["export", str(folder), "--to", str(tmp_path / name), *options]) == 0
        return gguf.GGUFReader(tmp_path / name).fields["tokenizer.ggml.pre"].contents()

    assert pre_tokenizer("default.gguf") == "gpt-2"
    level, option = advice()
    assert (level, pre_tokenizer("written.gguf", *option), warned()) == ("warning", "smollm", "")
    exported = kilnlm.export(folder, tmp_path / "exported", tokenizer=option[1], verify=True)
    ids = transformers.AutoTokenizer.from_pretrained(exported).encode(NUMBERS)
    assert ids == make_tokenizer("smollm").encode(NUMBERS).ids != load_tokenizer(str(folder)).encode(NUMBERS)


def test_training_warns_only_where_the_weights_are_pretrained(folder, tiny, tmp_path):
    kilnlm.prepare(tiny | {"tokenizer": str(folder)})
    assert advice()[0] == "note"
    keys = without_shape(tiny) | {"model.init_from": str(folder), "tokenizer": "auto", "train.steps": 1}
    kilnlm.train(keys)
    level, (_, file) = advice()
    assert level == "warning"
    out = kilnlm.train(keys | {"tokenizer": file, "out": str(tmp_path / "written")}).out
    assert "tokenizer" not in json.dumps(json.loads((out / "run.json").read_text())["notices"])

    # As the release did, this run has read the file. The folder's name still stands for its tokenizer.
    (tmp_path / "numbers.txt").write_text(NUMBERS + prose(9))
    expected = kilnlm.evaluate(out, tmp_path / "numbers.txt")
    assert kilnlm.evaluate(out, tmp_path / "numbers.txt", tokenizer=str(folder)) == expected and not warned()
    kilnlm.evaluate(tiny["out"], tmp_path / "numbers.txt", tokenizer=file)
    assert "is not the tokenizer of" in warned()


def test_a_file_on_the_hub_is_read_as_it_is_written(tiny):
    rebuilt = from_hub(SMOL)
    kilnlm.prepare(tiny | {"tokenizer": SMOL})
    assert advice() == ("note", ["--tokenizer", f"{SMOL}/tokenizer.json"])
    assert is_available_offline(f"{SMOL}/tokenizer.json")
    written = load_tokenizer(f"{SMOL}/tokenizer.json")
    assert [written.decode([one]) for one in written.encode("a  1")] == ["a", "  ", "1"]
    assert rebuilt.encode("a  1") != written.encode("a  1")
