"""What is particular to PMNet and the bit model on an accelerator, and to runs from trained weights."""

from unittest.mock import patch

import pytest
import stand_in
import torch
from models.tiny_models import assert_alike, cached_logits, loss_and_gradients, random_ids, tiny_model
from running import TINY, events, without_shape

import kilnlm
from kilnlm.kernels import apply_kernels
from kilnlm.runtime import devices
from kilnlm.training import trainer


def on_device(arch, **changes):
    device = torch.accelerator.current_accelerator()
    model = tiny_model(arch, **changes).to(device)
    apply_kernels(model)
    return model, random_ids(model, 2, 11).to(device)


def decode_pmnet():
    model, ids = on_device("pmnet")
    return cached_logits(model.eval(), ids, chunk_size=6).cpu()


def test_pmnet_decodes_on_a_mac_as_the_cpu_scores(mac):
    model = tiny_model("pmnet").eval()
    expected = model(random_ids(model, 2, 11)).logits
    torch.testing.assert_close(mac.run(decode_pmnet)[0], expected, rtol=0, atol=1e-4)


def allocations_in_bf16(arch, **changes):
    model, ids = on_device(arch, **changes)
    with stand_in.recording() as record, devices.autocast(ids.device, "bf16"):
        model(ids, targets=ids)
    return record.allocations


def test_pmnet_keeps_its_angles_in_float32_and_its_residual_stream_and_values_in_half_precision(h100):
    heads = 3
    allocations, _ = h100.run(
        allocations_in_bf16, "pmnet", num_memory=5, num_memory_read_heads=heads, head_dim=16
    )

    def made(*shape):
        return {(name, dtype) for name, dtype, made_shape in allocations if made_shape == (2, 11, *shape)}

    assert ("add", "bfloat16") in made(32)
    assert ("add", "float32") not in made(32)
    assert {dtype for name, dtype in made(5, 8) if name in ("add", "sin", "cos")} == {"float32"}
    assert {("cos", "float32"), ("mul", "bfloat16")} <= made(5, heads, 8)


def test_the_bit_models_streams_stay_float32_as_its_backward_pass_subtracts_from_them(h100):
    allocations, _ = h100.run(allocations_in_bf16, "bit")
    assert {dtype for name, dtype, shape in allocations if (name, shape) == ("add", (2, 11, 16))} == {
        "float32"
    }


def bit_gradients_with_and_without_recomputing():
    model, ids = on_device("bit", dropout=0.3, num_layers=1)
    found = []
    for model.recomputes in (True, False):
        devices.seed_dropout(ids.device, 0)
        found.append({name: value.cpu() for name, value in loss_and_gradients(model, ids).items()})
    return found


def test_the_reversible_backward_pass_draws_the_same_dropout_on_the_device(accelerator):
    assert_alike(*accelerator.run(bit_gradients_with_and_without_recomputing)[0])


def fine_tune(keys):
    records, log_probe_loss = [], trainer.log_probe_loss

    def recorded(*arguments):
        with stand_in.recording() as record:
            records.append(record)
            log_probe_loss(*arguments)

    with patch.object(trainer, "log_probe_loss", recorded), patch("kilnlm.reporting.page.try_write_report"):
        kilnlm.train(keys)
    return records


def test_a_fine_tunes_probe_waits_for_the_device_once(h100, trained, corpus, tmp_path):
    keys = without_shape(TINY) | {"data": str(corpus), "out": str(tmp_path), "model.init_from": str(trained)}
    keys |= {
        "train.steps": 1,
        "train.micro_batch_size": 2,
        "train.cuda_graphs": False,
        "log.sample_tokens": 1,
    }
    del keys["tokenizer"]
    records, _ = h100.run(fine_tune, keys | {"train.device": "cuda"})
    assert [len(record.syncs) for record in records] == [1, 1]
    before, after = (event["loss"] for event in events(tmp_path, "probe"))
    assert after == pytest.approx(before, rel=0.2)
