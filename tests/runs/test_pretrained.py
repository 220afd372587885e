import json
import shutil

import pytest
import tokenizers
import torch
import transformers
from running import losses, weights, without_shape

import kilnlm
from kilnlm import UserError
from kilnlm.models.llama import Llama

STILL = {"optim.lr": 1e-9, "optim.adam_lr": 1e-9, "train.steps": 1}


def continued(tiny, origin, **keys):
    plain = {
        key: value for key, value in without_shape(tiny).items() if key not in ("tokenizer", "train.seq_len")
    }
    return kilnlm.train(plain | {"model.init_from": str(origin)} | keys)


def test_a_continued_run_starts_from_the_loss_of_its_origin(tiny, trained, tmp_path):
    half = kilnlm.export(trained, tmp_path / "half", dtype="bf16")
    run = continued(tiny, half)
    assert losses(run.out)[0] == pytest.approx(losses(trained)[-1], abs=0.2)
    assert {tensor.dtype for tensor in weights(run.out).values()} == {torch.float32}
    assert isinstance(kilnlm.load(run.out), Llama)
    assert kilnlm.resume(run.out).metrics == run.metrics


def test_a_larger_tokenizer_grows_the_embedding(tiny, trained, tmp_path):
    larger = tokenizers.Tokenizer.from_file(str(trained / "model/tokenizer.json"))
    larger.add_tokens(["<new>", "<newer>"])
    larger.save(str(tmp_path / "larger.json"))
    before = weights(trained)["model.embed_tokens.weight"]
    after = weights(continued(tiny, trained, tokenizer=str(tmp_path / "larger.json"), **STILL).out)[
        "model.embed_tokens.weight"
    ]
    torch.testing.assert_close(after, torch.cat([before, before.mean(0).expand(2, -1)]))


def test_another_shape_is_refused(tiny, trained):
    with pytest.raises(UserError, match=r"model\.num_attention_heads is 2, but .* has 4"):
        continued(tiny, trained, **{"model.num_attention_heads": 2})
    with pytest.raises(UserError, match="is a llama model"):
        continued(tiny, trained, **{"model.arch": "pmnet"})


@pytest.mark.parametrize(
    "feature",
    [
        {"attention_bias": True},
        {"hidden_act": "gelu"},
        {"rope_scaling": {"rope_type": "linear", "factor": 2.0}},
    ],
)
def test_a_feature_that_our_llama_lacks_takes_the_hf_route(tiny, trained, tmp_path, feature, capsys):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 4}
    theirs = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=300, initializer_range=0.3, **sizes, **feature)
    )
    theirs.save_pretrained(tmp_path / "theirs")
    shutil.copy(trained / "model/tokenizer.json", tmp_path / "theirs")
    run, ids = continued(tiny, tmp_path / "theirs", **STILL), torch.randint(300, (1, 30))
    assert "transformers runs it" in capsys.readouterr().err
    torch.testing.assert_close(kilnlm.load(run.out)(ids).logits, theirs(ids).logits, rtol=0, atol=1e-4)


def test_weights_that_the_config_does_not_explain_are_refused(tiny, tmp_path):
    folder = kilnlm.train(tiny | {"model.arch": "qwen3"}).model
    (folder / "config.json").write_text(
        json.dumps(json.loads((folder / "config.json").read_text()) | {"model_type": "llama"})
    )
    with pytest.raises(UserError, match="leaves no place"):
        kilnlm.load(folder)


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M", "distilbert/distilgpt2"])
def test_eval_of_a_hub_model_equals_transformers(name, real_data, tmp_path):
    (tmp_path / "a.txt").write_text(
        text := (real_data / "wikitext-2-valid.txt").read_text("utf-8")[:1200], "utf-8"
    )
    try:
        ours = kilnlm.evaluate(name, tmp_path / "a.txt")
    except UserError as error:
        if "could not be fetched" not in str(error):
            raise
        pytest.skip(f"{name} cannot be downloaded")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    ids = torch.tensor([[*tokenizer.encode(text), tokenizer.eos_token_id]])
    with torch.no_grad():
        theirs = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)(
            ids, labels=ids
        ).loss
    assert (ours["tokens"], ours["loss"]) == (ids.numel() - 1, pytest.approx(theirs.item(), abs=1e-3))
