"""The peak of live bytes in a full-size training step, on fake tensors. It runs in a stand-in's process."""

import weakref
from contextlib import nullcontext
from unittest.mock import patch

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from kilnlm.api.arguments import parse_config
from kilnlm.models.build import build_on_meta
from kilnlm.models.protocol import Documents
from kilnlm.planning.data_probe import EstimatedData
from kilnlm.planning.estimates import memory
from kilnlm.planning.machine import Machine
from kilnlm.planning.resolve import resolve
from kilnlm.runtime import devices
from kilnlm.runtime.distributed import World
from kilnlm.training.engine import Engine
from kilnlm.training.startup.trial_passes import plain_arithmetic


class LiveBytes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.storages = weakref.WeakSet()
        self.now = self.peak = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        for tensor in filter(torch.is_tensor, tree_leaves(result)):
            storage = tensor.untyped_storage()
            if tensor.device.type != "cpu" and storage not in self.storages:
                self.storages.add(storage)
                self.add(storage.nbytes())
                weakref.finalize(storage, self.add, -storage.nbytes())
        return result

    def add(self, count):
        self.now += count
        self.peak = max(self.peak, self.now)


def with_fake_weights(model, device):
    fakes = {
        weight: torch.nn.Parameter(torch.empty(weight.shape, device=device)) for weight in model.parameters()
    }
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            setattr(module, name, fakes[weight])
    return model


def estimated_and_live_bytes(recipe, keys):
    """Of a run's tensors, at the micro batch that is planned for this process's device."""
    world = World(torch.device(devices.device_type(), 0))
    machine = Machine.of(world)
    vars(machine)["rating"] = Machine.with_gpus("T4", 1).rating  # spares a Mac its measurement
    given = parse_config(recipe, {"train.compile": False, "train.cuda_graphs": False} | keys)
    config = resolve(given, machine, EstimatedData(None, may_download=False), world).config
    train, model = config.train, build_on_meta(config.model)
    estimate = memory.tensor_bytes(model, config, machine, train.micro_batch_size)

    with (
        nullcontext() if train.kernels else plain_arithmetic(),
        FakeTensorMode(allow_non_fake_inputs=True),
        LiveBytes() as live,
        patch("torch.randint", lambda *_: 0),
    ):
        with patch("kilnlm.training.engine.build_model", return_value=with_fake_weights(model, world.device)):
            engine = Engine(config, world)
        if train.micro_batch_size < train.batch_size:  # as after the first micro batch
            for weight in engine.model.parameters():
                weight.grad = torch.zeros_like(weight)
        with patch("kilnlm.training.graphs.static_graphs.model_arguments", fake_arguments):
            engine.backward_micro_batch(engine._dummy_batch(train.micro_batch_size, train.seq_len), 1.0)
        engine.optimizer.step(engine.optimizer.gradients_for_step(), 1.0, 1)
    return estimate, live.peak, train.micro_batch_size


def fake_arguments(batch, device):
    ids = torch.empty(batch.inputs.shape, dtype=torch.long, device=device)
    documents = None
    if batch.documents is not None:
        documents = Documents(ids.int(), ids.new_empty(len(ids) + 1, dtype=torch.int32))
    return {"input_ids": ids, "targets": ids, "lengths": ids[:, 0], "documents": documents}
