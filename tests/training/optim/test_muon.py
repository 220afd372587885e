import torch
from running import weights

import kilnlm
from kilnlm.training.optim.muon import newton_schulz


def test_muon_steps_equal_torchs_own(tiny, tmp_path, seen):
    keys = tiny | {
        "optim.schedule": "constant",
        "optim.warmup_steps": 0,
        "optim.ns_steps": 5,
        "optim.clip": 0,
    }
    start = kilnlm.train(keys | {"out": str(tmp_path / "start")}).model
    seen.clear()
    settings = {"optim.lr": 0.01, "optim.momentum": 0.9, "optim.weight_decay": 0.5, "optim.adam_lr": 1e-9}
    run, model = (
        kilnlm.train(keys | settings | {"model.init_from": str(start), "train.steps": 3}),
        kilnlm.load(start),
    )
    matrices = {name: parameter for name, parameter in model.named_parameters() if "_proj" in name}
    optimizer = torch.optim.Muon(matrices.values(), lr=0.01, momentum=0.9, weight_decay=0.5)
    for batch in seen:
        model.zero_grad()
        model(torch.tensor(batch.inputs), targets=torch.tensor(batch.targets)).loss.backward()
        optimizer.step()
    before, ours = weights(start.parent), weights(run.out)
    for name, theirs in matrices.items():  # torch iterates in bf16
        assert (ours[name] - theirs).norm() < 0.15 * (theirs - before[name]).norm(), name


def test_newton_schulz_brings_singular_values_near_one():
    for shape in ((3, 20, 50), (3, 50, 20)):
        values = torch.linalg.svdvals(newton_schulz(1e-6 * torch.randn(shape), torch.float32, 5))
        assert values.min() > 0.6 and values.max() < 1.25
    assert not newton_schulz(torch.zeros(1, 4, 4), torch.float32, 5).any()
