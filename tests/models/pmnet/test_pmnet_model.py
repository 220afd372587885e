import pytest
import torch
from running import random_model
from safetensors.torch import load_file

import kilnlm
from kilnlm.config.model import ModelConfig
from kilnlm.models.build import build_on_meta
from kilnlm.models.protocol import count_parameters

SHAPE = {
    "vocab_size": 20,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 6,
    "sliding_window": 4,
    "max_window_layers": 1,
    "attention_bias": True,
    "memory_size": 8,
    "memory_write_period": 2,
    "tie_word_embeddings": False,
}
SMALL_TEST = {
    "data": "copy-paste:symbols=8,min_len=4,max_len=4,rows=12800",
    "val": "copy-paste:symbols=8,min_len=4,max_len=4,rows=1024",
    "model": {
        "vocab_size": 384,
        "num_hidden_layers": 1,
        "memory_write_period": 1,
        "sliding_window": 4,
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "memory_size": 16,
        "num_memory_read_heads": 2,
        "rope_theta": 10000,
        "attention_dropout": 0,
        "initializer_range": 0.1,
    },
    "train": {"steps": 400, "batch_size": 32, "seq_len": 8, "device": "cpu"},
    "optim": {"lr": 3e-3, "warmup_steps": 20},
    "eval.every": 400,
    "log.trackers": [],
}


def test_the_authors_logits_routes_and_gradients(real_data):
    folder = real_data / "pmnet-reference"
    model, expected = kilnlm.load(folder), load_file(folder / "expected.safetensors")
    ids, targets = (
        expected["input_ids"],
        torch.nn.functional.pad(expected["labels"][:, 1:], (0, 1), value=-100),
    )
    output = model(ids)
    assert output.metrics["routes"].equal(expected["groups"])
    assert (output.logits - expected["logits"]).abs().max() < 1e-4
    for mode in ("eval", "train"):
        model.train(mode == "train").zero_grad()
        mean = model(ids, targets=targets).loss / (targets >= 0).sum()
        mean.backward()
        assert abs(mean - expected["loss"]) < 1e-4
        wanted = {
            name.partition(".")[2]: value
            for name, value in expected.items()
            if name.startswith(f"grad_{mode}")
        }
        assert len(wanted) == 8
        for name, gradient in wanted.items():
            assert (model.get_parameter(name).grad - gradient).abs().max() < 1e-5, name
    for chunk in (1, 5):
        cache = model.eval().new_cache()
        with torch.no_grad():
            logits = torch.cat([model(piece, cache=cache).logits for piece in ids.split(chunk, 1)], 1)
        assert (logits - expected["logits"]).abs().max() < 1e-4
    for block in model.blocks()[::2]:
        block.memory_write_module.accumulates = False
    assert (model(ids).logits - expected["logits_no_memory"]).abs().max() < 1e-4


def test_going_on_from_the_authors_layout(real_data, tmp_path):
    folder = real_data / "pmnet-reference"
    torch.randint(48, (2000,)).numpy().astype("<u2").tofile(tmp_path / "ids.bin")
    keys = {"model.init_from": folder, "model.memory_cumsum": False, "optim.lr": 1e-9, "optim.adam_lr": 1e-9}
    run = kilnlm.train(
        keys,
        data={"train": tmp_path / "ids.bin", "token_dtype": "uint16"},
        out=tmp_path / "run",
        train={"steps": 1},
    )
    expected = load_file(folder / "expected.safetensors")
    assert (
        kilnlm.load(run.out)(expected["input_ids"]).logits - expected["logits_no_memory"]
    ).abs().max() < 1e-4


@pytest.mark.parametrize("chunk", [1, 3, 11])
def test_any_chunking_gives_the_full_logits_with_every_option(chunk):
    model, ids = (
        random_model("pmnet", **SHAPE).eval(),
        torch.randint(20, (2, 30), generator=torch.Generator().manual_seed(0)),
    )
    cache = model.new_cache()
    with torch.no_grad():
        logits = torch.cat([model(piece, cache=cache).logits for piece in ids.split(chunk, 1)], 1)
        torch.testing.assert_close(logits, model(ids).logits, rtol=0, atol=2e-4)
    assert cache[1].kv._buffer.shape[2] <= 2 * (4 + chunk)


def test_padding_and_other_sequences_change_no_gradient():
    model, ids = (
        random_model("pmnet", **SHAPE),
        torch.randint(20, (2, 16), generator=torch.Generator().manual_seed(0)),
    )
    targets = torch.full((2, 16), -100)
    targets[0, :9] = ids[0, 1:10]
    padded = model(ids, targets=targets, lengths=torch.tensor([9, 16])).loss
    alone = model(ids[:1, :9], targets=targets[:1, :9]).loss
    found = [torch.autograd.grad(loss, list(model.parameters())) for loss in (padded, alone)]
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-4)


def test_the_padding_embedding_starts_at_zero_and_gets_no_gradient():
    model = random_model("pmnet", spread=0, **SHAPE, pad_token_id=3)
    ids = torch.arange(20)[None]
    model(ids, targets=ids).loss.backward()
    embedding = model.model.embed_tokens.weight
    for values in (embedding, embedding.grad):
        assert values.any(1).tolist() == [token != 3 for token in range(20)]


def test_the_published_parameter_count():
    sizes = {
        "vocab_size": 384,
        "hidden_size": 512,
        "intermediate_size": 1024,
        "num_hidden_layers": 12,
        "head_dim": 64,
    }
    heads = {
        "num_attention_heads": 12,
        "num_key_value_heads": 12,
        "memory_size": 512,
        "tie_word_embeddings": True,
    }
    model = build_on_meta(ModelConfig(arch="pmnet", **sizes, **heads))
    assert count_parameters(model) == 118_970_368
    undecayed = {name for name, role in model.roles().items() if role == "other"}
    assert undecayed == {
        name for name in model.roles() if any(word in name for word in ("bias", "norm", "embedding"))
    }


def test_only_the_memory_recalls_past_the_window(tmp_path):
    with_memory = kilnlm.train("pmnet-copy", **SMALL_TEST, out=tmp_path / "with")
    without = kilnlm.train("pmnet-copy-no-memory", **SMALL_TEST, out=tmp_path / "without")
    assert with_memory.metrics["val_accuracy_beyond_reach"] >= 0.95
    assert without.metrics["val_accuracy_beyond_reach"] <= 0.20
    scored = kilnlm.evaluate(with_memory.out, SMALL_TEST["val"])
    assert scored["by_distance"] == with_memory.metrics["val_by_distance"]
    assert list(scored["by_distance"]) == ["4"]
