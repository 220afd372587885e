"""A model and its optimiser on their devices, and one training step."""

import math
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from kilnlm.config.schema import Config
from kilnlm.data.sampling.batch import IGNORE_INDEX, Batch
from kilnlm.kernels.interface import apply_kernels, compile_blocks
from kilnlm.models.build import build_model, stored_tensors
from kilnlm.models.protocol import Output, model_arguments
from kilnlm.runs.checkpoint_saver import Rows
from kilnlm.runs.checkpoints import Checkpoint
from kilnlm.runs.loading import copy_tensors
from kilnlm.runs.pretrained import load_pretrained
from kilnlm.runtime import clock, devices
from kilnlm.runtime.distributed import World
from kilnlm.training.optim.optimizer import Optimizer
from kilnlm.training.parallel import Layout, recompute_blocks
from kilnlm.training.state import Outcome, State

_FIRST_LOSS_SCALE = 2.0**16
_STEPS_BEFORE_SCALE_GROWS = 2000
_AVERAGED_SPANS = 6  # earlier weights would count for under 0.3%


class Engine:
    def __init__(self, config: Config, world: World, checkpoint: Checkpoint | None = None) -> None:
        self.config, self.world, self.precision = config, world, config.train.precision
        self.layout = Layout.of(config.train, world)
        self.model = build_model(
            config.model, None if checkpoint else config.seed, self.layout.placer(self.precision)
        )
        apply_kernels(self.model)
        if config.train.recompute and not self.model.recomputes:
            recompute_blocks(self.model)
        self.module: nn.Module = self.model
        self.optimizer = Optimizer(self.model, config.optim, self.layout, self.precision)
        self.tensors = {"weights": stored_tensors(self.model), "optimizer": self.optimizer.state}
        if checkpoint:
            for kind, tensors in self.tensors.items():
                copy_tensors(checkpoint.tensors(kind), tensors, checkpoint.path, self.layout.share)
        elif config.model.init_from:
            load_pretrained(self.model, config.model, self.layout.share)
        self._gradients: dict[str, Tensor] = {}

    def start(self, state: State) -> None:
        """Checks and trials come before this, so that they are neither compiled nor exchanged."""
        if self.precision != "fp16":
            state.loss_scale, state.steady_steps = 1.0, None
        elif state.steady_steps is None:
            state.loss_scale, state.steady_steps = _FIRST_LOSS_SCALE, 0
        if self.config.train.compile is True:
            compile_blocks(self.model)
        self.module = self.layout.replicated(self.model)
        if self.module is not self.model:
            # DDP regroups its buckets after its first step. That changes the order of the sums, so it must
            # not happen in a real step, or a resumed run would differ from an unbroken one.
            self.trial(1, min(8, self.config.train.seq_len or 1))

    @contextmanager
    def leaving_no_trace(self) -> Iterator[None]:
        buffers = [(buffer, buffer.clone()) for buffer in self.model.buffers()]
        try:
            yield
        finally:
            self.optimizer.clear()
            for buffer, before in buffers:
                buffer.copy_(before)

    def trial(self, rows: int, length: int) -> None:
        """A forward and backward pass."""
        ids = np.arange(rows * length).reshape(rows, length) % self.model.vocab_size
        documents = np.zeros_like(ids) if self.config.data.mask_documents else None
        with self.leaving_no_trace():
            loss = self.forward(Batch(ids, ids, np.full(rows, length), documents)).loss
            assert loss is not None
            loss.backward()

    def forward(self, batch: Batch) -> Output:
        with devices.autocast(self.world.device, self.precision):
            return self.module(**model_arguments(batch, self.world.device))

    @contextmanager
    def inference(self) -> Iterator[None]:
        self.model.eval()
        with torch.no_grad(), devices.autocast(self.world.device, self.precision):
            yield
        self.model.train()
        self.reshard()

    def reshard(self) -> None:
        """Drop the gathered weights of the root, which only a backward pass does by itself."""
        if self.layout.shards > 1:
            self.model.reshard()  # type: ignore[operator]

    def measure(self, pieces: Sequence[tuple[range, Batch]], state: State, lr: float, stop: bool) -> Outcome:
        """Find the clipped gradient of the mean loss over all micro batches and ranks, with one host sync."""
        world, train = self.world, self.config.train
        # The true number of targets is known only after the exchange, which also averages over the ranks.
        nominal = (train.batch_size or 1) * (train.seq_len or 1)
        sums: dict[str, Any] = defaultdict(float)
        for index, (rows, batch) in enumerate(pieces, 1):
            devices.seed_dropout(world.device, zlib.crc32(f"{self.config.seed} {rows.start}".encode()))
            with self.layout.exchanging(self.module, now=index == len(pieces)):
                output = self.forward(batch if train.compile is True else batch.trimmed())
                assert output.loss is not None
                (output.loss * (state.loss_scale * world.size / nominal)).backward()
            sums["nats"] += output.loss.detach()
            sums["targets"] += int((batch.targets != IGNORE_INDEX).sum())
            sums["tokens"] += int(batch.lengths.sum())
            sums["rows"] += len(rows)
            for name, value in output.metrics.items():
                sums[f"metric {name}"] += value.detach() * len(rows)
        self._gradients = self.optimizer.gradients()
        gradients = [gradient for gradient in self._gradients.values() if gradient.numel()]
        sums["squares"] = torch.stack(torch._foreach_norm(gradients)).square().sum() / self.layout.replicas
        sums["stop"], sums["clock"] = stop, clock.elapsed() if world.is_rank_zero else 0
        totals = self._summed(sums)

        to_mean = nominal / max(totals["targets"], 1) / state.loss_scale
        loss, norm = totals["nats"] / max(totals["targets"], 1), math.sqrt(totals["squares"]) * to_mean
        skipped = None
        if not math.isfinite(loss + norm):
            skipped = f"the {'gradient' if math.isfinite(loss) else 'loss'} is not finite"
        elif not totals["targets"]:
            skipped, loss = "the batch has no targets", math.nan
        elif (factor := to_mean * min(1.0, (self.config.optim.clip or math.inf) / (norm + 1e-6))) != 1:
            torch._foreach_mul_(gradients, factor)
        return Outcome(
            loss=loss,
            grad_norm=norm,
            lr=lr,
            tokens=int(totals["tokens"]),
            targets=int(totals["targets"]),
            metrics={k[7:]: value / totals["rows"] for k, value in totals.items() if k.startswith("metric ")},
            skipped=skipped,
            overflow=math.isfinite(loss) and not math.isfinite(norm) and state.loss_scale > 1,
            clock=totals["clock"],
            stop=totals["stop"] > 0,
        )

    def _summed(self, values: dict[str, Any]) -> dict[str, float]:
        device = self.world.device if self.world.device.type == "cuda" else "cpu"  # MPS has no float64
        scalars = [
            value.to(device).double()
            if torch.is_tensor(value)
            else torch.full((), value, dtype=torch.float64, device=device)
            for value in values.values()
        ]
        return dict(zip(values, self.world.all_reduce(torch.stack(scalars)).tolist(), strict=True))

    def update(self, state: State, outcome: Outcome, lr_factor: float, progress: float) -> None:
        """Apply the gradient that `measure` found, unless the step is to be skipped. It takes the run to `progress`."""
        if not outcome.skipped:
            state.updates += 1
            self.optimizer.step(self._gradients, lr_factor, state.updates)
        self._gradients = {}
        self.optimizer.clear()
        if (span := self.config.optim.average) and progress > 1 - _AVERAGED_SPANS * span:
            self.optimizer.average(
                -math.expm1((state.progress - progress) / span) if state.averaging else 1.0
            )
            state.averaging = True
            if progress >= 1:
                self.optimizer.take_average()
        if state.steady_steps is not None:
            state.steady_steps += 1
            if outcome.overflow or state.steady_steps >= _STEPS_BEFORE_SCALE_GROWS:
                state.loss_scale, state.steady_steps = state.loss_scale * (0.5 if outcome.overflow else 2), 0

    def share_to_save(self) -> dict[str, dict[str, Rows]]:
        """Replicas take turns, so that each value is written once and all ranks write."""
        layout, rank = self.layout, self.world.rank
        shares: dict[str, dict[str, Rows]] = {kind: {} for kind in self.tensors}
        for kind, tensors in self.tensors.items():
            for index, (name, tensor) in enumerate(tensors.items()):
                rows, storage = layout.share(tensor)
                my_turn = index % layout.replicas == rank // layout.shards
                if my_turn and (rank % layout.shards == 0 if rows is None else len(rows)):
                    shares[kind][name] = rows.start if rows else 0, storage
        return shares
