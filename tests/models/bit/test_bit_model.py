import math

import pytest
import torch
import torch.nn.functional as F
from running import random_model

from kilnlm import UserError
from kilnlm.config.model import ModelConfig
from kilnlm.config.shapes import BitShape
from kilnlm.models.bit import bit_model
from kilnlm.models.bit.reversible import Tape
from kilnlm.models.bit.telemetry import compute_telemetry
from kilnlm.models.build import build_on_meta
from kilnlm.models.protocol import count_parameters

SHAPE = {"d_model": 16, "nhead": 2, "num_layers": 2, "dim_feedforward": 24}
IDS = torch.randint(2, (2, 23), generator=torch.Generator().manual_seed(0))
CHUNKS = [{}, {"chunk_size": 5}, {"chunk_size": 5, "overlap": 3}, {"chunk_size": 5, "overlap": 12}]


def by_the_definition(model, ids):
    """From torch's own attention layer and a dense mask."""
    shape, t = model.shape, torch.arange(ids.shape[1])
    chunk, d = shape.chunk_size or len(t), shape.d_model
    hidden = (t > t[:, None]) | (t < (t // chunk * chunk - shape.overlap)[:, None])
    position = [
        [(math.sin, math.cos)[i % 2](at * 10000 ** (-(i - i % 2) / d)) for i in range(d)] for at in t.tolist()
    ]
    u = v = model.embedding.weight[ids] + torch.tensor(position)
    for layer in model.layers:
        attention = torch.nn.MultiheadAttention(d, shape.nhead, batch_first=True)
        attention.load_state_dict(layer.self_attn.state_dict())
        x = layer.norm1(v)
        mixed, maps = attention(x, x, x, attn_mask=hidden, average_attn_weights=False)
        u = u + mixed
        fed = layer.linear2(layer.linear1(layer.norm2(u)).relu())
        u, v = (u, v + fed) if shape.reversible else (u + fed, u + fed)
    return model.out_head(F.layer_norm((u + v) / 2, (d,))), maps


@pytest.mark.parametrize("reversible", [True, False])
@pytest.mark.parametrize("chunks", CHUNKS)
@torch.no_grad()
def test_logits_follow_the_definition_and_no_bit_reaches_back(chunks, reversible):
    model = random_model("bit", **SHAPE, **chunks, reversible=reversible, full_attn_logging=True).eval()
    output = model(IDS)
    torch.testing.assert_close(
        (output.logits, output.metrics["attention_maps"][-1]),
        by_the_definition(model, IDS),
        rtol=0,
        atol=1e-5,
    )
    for place in range(23):
        moved = (model(IDS ^ (torch.arange(23) == place)).logits != output.logits).any(2).any(0)
        assert moved[place] and not moved[:place].any()
        if chunks == {"chunk_size": 5}:
            assert not moved[place // 5 * 5 + 5 :].any()
    for size in (1, 7):
        cache = model.new_cache()
        cached = torch.cat([model(piece, cache=cache).logits for piece in IDS.split(size, 1)], 1)
        torch.testing.assert_close(cached, output.logits, rtol=0, atol=1e-5)


def test_a_chunk_as_long_as_the_input_is_full_attention():
    full, chunked = (random_model("bit", **SHAPE, chunk_size=size).eval()(IDS).logits for size in (None, 23))
    torch.testing.assert_close(full, chunked)


def test_the_reversible_backward_pass_is_exact_with_dropout(monkeypatch):
    model, tapes, found = random_model("bit", **SHAPE, **CHUNKS[2], dropout=0.2).double(), [Tape()], []
    monkeypatch.setattr(bit_model, "Tape", lambda: tapes[0])
    inputs = []
    model.layers[0].register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0]))
    for model.recomputes in (True, False):
        torch.manual_seed(0)
        found.append(torch.autograd.grad(model(IDS, targets=1 - IDS).loss, list(model.parameters())))
    torch.testing.assert_close(*found, rtol=0, atol=1e-10)
    torch.testing.assert_close((tapes[0].u, tapes[0].v), (inputs[0], inputs[0]), rtol=0, atol=1e-10)


def test_the_memory_kept_does_not_grow_with_depth():
    def kept(depth, reversible):
        model = random_model("bit", **SHAPE | {"num_layers": depth}, reversible=reversible)
        with torch.profiler.profile(profile_memory=True) as profile:
            loss = model(IDS, targets=IDS).loss
        assert loss.requires_grad
        return sum(event.self_cpu_memory_usage for event in profile.events())

    assert kept(8, True) == kept(2, True) > 0
    assert kept(8, False) > 3 * kept(2, False)


def test_parameter_counts():
    large = ModelConfig(arch="bit", d_model=2048, nhead=32, num_layers=24, dim_feedforward=8192)
    assert count_parameters(build_on_meta(large)) == 1_208_606_722
    assert (
        count_parameters(random_model("bit", **SHAPE, reversible=False))
        == 2 * (4 * 256 + 2 * 16 * 24 + 9 * 16 + 24) + 66
    )


@pytest.mark.parametrize(
    ("ones", "figures"),
    [
        ([0.5] * 4, [0, 0, 0.5]),
        ([1.0] * 4, [1, 0, 0.5]),
        ([0.0, 1, 0, 1], [0, 1, 0.5]),
        ([0.9, 0.2, 0.6, 0.7], [0.029049, 0.4, 0.504746]),
    ],
)
def test_telemetry_skips_padding_and_empty_sequences(ones, figures):
    found = compute_telemetry(torch.tensor([[*ones, 0.3], [0.1] * 5]), torch.tensor([4, 0]), BitShape())
    assert list(found) == ["negentropy", "lz_complexity", "symbiosis"]
    assert [value.item() for value in found.values()] == pytest.approx(figures, abs=1e-5)


def test_the_lambdas_change_s_alone():
    models = [
        random_model("bit", **SHAPE, dropout=0, lambda_K=weight, lambda_S=weight) for weight in (0.1, 5)
    ]
    one, other = (model(IDS, targets=IDS) for model in models)
    assert one.loss == other.loss and one.metrics["symbiosis"] != other.metrics["symbiosis"]
    found = [
        torch.autograd.grad(out.loss, list(model.parameters()))
        for out, model in zip((one, other), models, strict=True)
    ]
    torch.testing.assert_close(*found, rtol=0, atol=0)


def test_a_longer_input_is_an_error():
    with pytest.raises(UserError, match="max_seq_len"):
        random_model("bit", **SHAPE, max_seq_len=22)(IDS)
