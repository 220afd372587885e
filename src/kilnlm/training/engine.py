"""A model and its optimizer on their devices, and the two halves of a training step."""

import math
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from kilnlm.config.resolved import ResolvedConfig
from kilnlm.data.sampling.batch import IGNORE_INDEX, Batch
from kilnlm.data.sampling.candidates import CandidateSampler
from kilnlm.data.sampling.prefetch import MicroBatch
from kilnlm.kernels import apply_kernels, select_gemm, use_sparse_gradients
from kilnlm.models.build import build_model, stored_tensors
from kilnlm.models.protocol import CROSS_ENTROPY_SUM, Output
from kilnlm.runs.checkpoint_saver import TensorShard
from kilnlm.runs.checkpoints import Checkpoint
from kilnlm.runs.pretrained import load_pretrained
from kilnlm.runs.saved_model import copy_tensors
from kilnlm.runtime import clock, devices
from kilnlm.runtime.accelerators.transfers import to_device
from kilnlm.runtime.distributed import World
from kilnlm.training.graphs.static_graphs import StaticGraphs
from kilnlm.training.optim import loss_scaling
from kilnlm.training.optim.optimizer import Optimizer
from kilnlm.training.optim.own_optimizer import OwnOptimizer
from kilnlm.training.parallel import ParallelLayout, apply_activation_checkpointing
from kilnlm.training.state import State, StepResult

_CLIP_EPSILON = 1e-6  # as in torch's clip_grad_norm_
_EMA_TIME_CONSTANTS = 6  # before the end, where the EMA starts: earlier weights would count for under 0.3%
_METRIC = "metric/"


class Engine:
    def __init__(
        self,
        config: ResolvedConfig,
        world: World,
        checkpoint: Checkpoint | None = None,
        own_optimizer: Callable[[Any], Any] | None = None,
    ) -> None:
        self.config = config
        self.world = world
        self.precision = config.train.precision
        self.layout = ParallelLayout(world, config.train.shard_count(world.size))

        seed = None if checkpoint else config.seed  # weights that will be loaded need no initialisation
        self.model = build_model(config.model, seed, self.layout.shard_or_move_fn(self.precision))
        select_gemm(config.train.custom_gemm)
        lazy_adamw = config.optim.sparse_embedding and config.train.sampled_softmax > 0
        if config.train.kernels:
            apply_kernels(self.model)
            # Collectives and CUDA graphs need dense gradients.
            if lazy_adamw and world.size == 1 and world.device.type == "cpu":
                use_sparse_gradients(self.model)
        if config.train.recompute and not self.model.recomputes:
            apply_activation_checkpointing(self.model)
        self._module: nn.Module = self.model  # inside DDP's wrapper, once training starts
        setup = (self.model, config.optim, self.layout, self.precision)
        slots = checkpoint.tensors("optimizer").specs if checkpoint else ()
        self.optimizer = (
            OwnOptimizer(*setup, own_optimizer) if own_optimizer else Optimizer(*setup, lazy_adamw, slots)
        )
        self._gradients: dict[str, Tensor] = {}
        self.graphs = StaticGraphs(self.model, world)
        self._trial_candidates = None
        if samples := config.train.sampled_softmax:
            no_counts = np.zeros(self.model.vocab_size, np.int64)
            self._trial_candidates = CandidateSampler(no_counts, samples, config.train.seq_len, config.seed)

        self.tensors = {"weights": stored_tensors(self.model), "optimizer": self.optimizer.state}
        if checkpoint:
            for kind, tensors in self.tensors.items():
                copy_tensors(checkpoint.tensors(kind), tensors, checkpoint.path, self.layout.local_shard)
            self.optimizer.load_extra_state(checkpoint)
        elif config.model.init_from:
            load_pretrained(self.model, config.model, self.layout.local_shard)

    @property
    def may_be_pretrained(self) -> bool:
        return bool(self.config.model.init_from) or self.model.given_as == "instance"

    def prepare_for_training(self, state: State, expected_steps: int = 0) -> None:
        """Compile, capture, and wrap in DDP. The preflight and the memory trial come first, and need none of it."""
        loss_scaling.start(state, self.precision)
        with self.restoring_gradients_and_buffers():
            self.graphs.build(
                self.config.train, self._run_pass, self._dummy_batch, state.progress, expected_steps
            )
        self._module = self.layout.replicate(self.model)
        if self._module is not self.model:
            # DDP regroups its buckets after its first step. That changes the order of the sums, so it must
            # not happen in a real step, or a resumed run would differ from an unbroken one.
            self.dry_run(batch_size=1, seq_len=min(8, self.config.train.seq_len))

    def forward_backward(
        self, micro_batches: Sequence[MicroBatch], loss_scale: float, request_stop: bool = False
    ) -> StepResult:
        """Gradient accumulation: leaves the clipped gradient of the mean loss over all micro batches and ranks."""
        world, train = self.world, self.config.train
        # The true number of targets is known only after the all-reduce below, so the loss is first divided by
        # that of a full batch. The world size undoes the mean over ranks that DDP and FSDP take.
        full_batch_targets = train.batch_size * train.seq_len
        backward_scale = loss_scale * world.size / full_batch_targets
        sums: dict[str, Any] = defaultdict(float)
        for index, (positions, batch) in enumerate(micro_batches):
            # Dropout follows the position in the data, so a resume needs no generator state.
            devices.seed_dropout(world.device, zlib.crc32(f"{self.config.seed} {positions.start}".encode()))
            with self.layout.gradient_sync(self._module, enabled=index == len(micro_batches) - 1):
                output = self.backward_micro_batch(
                    self.graphs.trimmed(self.with_candidates(batch)), backward_scale
                )
            assert output.loss is not None
            metrics = dict(output.metrics)
            sums["loss"] += output.loss
            if CROSS_ENTROPY_SUM in metrics:
                sums["cross_entropy"] += metrics.pop(CROSS_ENTROPY_SUM)
            sums["targets"] += int((batch.targets != IGNORE_INDEX).sum())
            sums["tokens"] += int(batch.lengths.sum())
            sums["sequences"] += len(positions)
            for name, value in metrics.items():
                sums[_METRIC + name] += value * len(positions)

        self._gradients = self.optimizer.gradients_for_step()
        gradients = [gradient for gradient in self._gradients.values() if gradient.numel()]
        sums["squared_norm"] = (
            torch.stack(torch._foreach_norm(gradients)).square().sum() / self.layout.replicas
        )
        sums["stop_requests"] = request_stop
        sums["clock"] = clock.elapsed() if world.is_rank_zero else 0
        sums["compile_failures"] = self.graphs.has_unreported_failure
        totals = self._all_reduce(sums)  # the step's only host sync
        if totals["compile_failures"]:
            self.graphs.report_compile_failure()

        to_mean = full_batch_targets / max(totals["targets"], 1) / loss_scale
        result = _step_result(totals, math.sqrt(totals["squared_norm"]) * to_mean, loss_scale)
        if result.skip_reason is None:
            max_norm = self.config.optim.clip or math.inf
            factor = to_mean * min(1.0, max_norm / (result.grad_norm + _CLIP_EPSILON))
            if factor != 1:
                torch._foreach_mul_(gradients, factor)
        return result

    def optimizer_step(
        self, state: State, result: StepResult, lr_factor: float, next_progress: float
    ) -> None:
        """Apply the gradient that `forward_backward` left, unless the step is to be skipped."""
        if result.skip_reason is None:
            state.updates += 1
            self.optimizer.step(self._gradients, lr_factor, state.updates)
        self._gradients = {}
        self.optimizer.zero_grad()
        if self.config.optim.average:
            self._update_ema(state, next_progress)
        loss_scaling.update(state, result.overflow)

    def _update_ema(self, state: State, next_progress: float) -> None:
        """Its time constant is a fraction of the run's steps: under a budget, of those in the latest plan."""
        time_constant = self.config.optim.average
        before, after = state.progress, next_progress
        if state.planned_steps:
            # Progress follows the clock here, so a change of speed would skew the average.
            before, after = state.step / state.planned_steps, (state.step + 1) / state.planned_steps
        if not state.averaging and after <= 1 - _EMA_TIME_CONSTANTS * time_constant:
            return
        weight = -math.expm1((before - after) / time_constant) if state.averaging else 1.0
        self.optimizer.update_ema(weight)
        state.averaging = True
        if next_progress >= 1:
            self.optimizer.copy_ema_to_weights()

    def backward_micro_batch(self, batch: Batch, backward_scale: float) -> Output:
        """Add the gradient of `backward_scale` times the summed loss, by the path that a step takes for this shape.

        Every rank must call it, and each gets the mean over the ranks.
        """
        return self.graphs.run(self._run_pass, batch, backward_scale)

    def with_candidates(self, batch: Batch) -> Batch:
        """Under a sampled softmax, gives a trial's batch one draw for all its sequences. A run's has its own."""
        if self._trial_candidates is None or batch.candidates:
            return batch
        return self._trial_candidates.attach(batch, np.zeros_like(batch.lengths))

    def _run_pass(self, arguments: dict[str, Any], scale: float | Tensor) -> Output:
        with devices.autocast(self.world.device, self.precision):
            output = self._module(**arguments)
        (output.loss * scale).backward()
        metrics = {name: value.detach() for name, value in output.metrics.items()}
        return Output(loss=output.loss.detach(), metrics=metrics)

    def _all_reduce(self, values: dict[str, Any]) -> dict[str, Any]:
        """Sum tensors and Python numbers over the ranks, with one collective and one copy to the host."""
        device = self.world.device
        tensors = {
            name: value
            for name, value in values.items()
            if torch.is_tensor(value) and value.device.type == device.type
        }
        totals = {name: float(value) for name, value in values.items() if name not in tensors}
        flat = torch.cat([tensor.reshape(-1) for tensor in tensors.values()])
        if self.world.size == 1:
            summed = iter([*flat.tolist(), *totals.values()])
        else:
            from_host = to_device(np.array(list(totals.values())), device)
            summed = iter(self.world.all_reduce(torch.cat([flat.double(), from_host])).tolist())
        for name, tensor in tensors.items():
            numbers = list(islice(summed, tensor.numel()))
            values[name] = np.reshape(numbers, tensor.shape) if tensor.ndim else numbers[0]
        return values | dict(zip(totals, summed, strict=True))

    def dry_run(self, batch_size: int, seq_len: int) -> None:
        """A forward and backward pass on dummy ids, which changes nothing."""
        with self.restoring_gradients_and_buffers():
            self.backward_micro_batch(self._dummy_batch(batch_size, seq_len), 1.0)

    def _dummy_batch(self, batch_size: int, seq_len: int) -> Batch:
        ids = np.arange(batch_size * seq_len).reshape(batch_size, seq_len) % self.model.vocab_size
        documents = np.zeros_like(ids) if self.config.data.mask_documents else None
        return self.with_candidates(Batch(ids, ids, np.full(batch_size, seq_len), documents))

    @contextmanager
    def restoring_gradients_and_buffers(self) -> Iterator[None]:
        buffers = [(buffer, buffer.clone()) for buffer in self.model.buffers()]
        try:
            yield
        finally:
            self.optimizer.zero_grad()
            for buffer, before in buffers:
                buffer.copy_(before)

    @contextmanager
    def inference_mode(self) -> Iterator[None]:
        self.model.eval()
        with (
            torch.no_grad(),
            devices.autocast(self.world.device, self.precision),
            self.layout.keeping_gathered(self.model, self.precision),
        ):
            yield
        self.model.train()
        self.reshard()

    def reshard(self) -> None:
        """Free the root's all-gathered weights, which FSDP does by itself only after a backward pass."""
        if self.layout.shards > 1:
            self.model.reshard()  # type: ignore[operator]

    def shards_to_save(self) -> dict[str, dict[str, TensorShard]]:
        """This rank's part of a checkpoint. Replicas take turns, so that each value is written once."""
        layout = self.layout
        shards: dict[str, dict[str, TensorShard]] = {kind: {} for kind in self.tensors}
        extra_tensors, _ = self.optimizer.extra_state()
        for kind, tensors in (self.tensors | {"optimizer": self.optimizer.state | extra_tensors}).items():
            for index, (name, tensor) in enumerate(tensors.items()):
                if index % layout.replicas != layout.replica_of(self.world.rank):
                    continue
                rows, storage = layout.local_shard(tensor)
                if rows:
                    shards[kind][name] = (rows.start, storage)
                elif rows is None and self.world.rank % layout.shards == 0:  # not sharded, such as a buffer
                    shards[kind][name] = (0, storage)
        return shards


def _step_result(totals: dict[str, Any], grad_norm: float, loss_scale: float) -> StepResult:
    loss = totals["loss"] / max(totals["targets"], 1)
    skip_reason = None
    overflow = False
    if not math.isfinite(loss):
        skip_reason = "the loss is not finite"
    elif not math.isfinite(grad_norm):
        skip_reason = "the gradient is not finite"
        overflow = loss_scale > 1
    elif totals["targets"] == 0:
        skip_reason = "the batch has no targets"
        loss = math.nan
    metrics = {
        name.removeprefix(_METRIC): np.divide(total, totals["sequences"]).tolist()
        for name, total in totals.items()
        if name.startswith(_METRIC)
    }
    if "cross_entropy" in totals and math.isfinite(loss):
        cross_entropy = totals["cross_entropy"] / totals["targets"]
        metrics.setdefault("aux_loss", loss - cross_entropy)
        loss = cross_entropy
    return StepResult(
        loss=loss,
        grad_norm=grad_norm,
        tokens=int(totals["tokens"]),
        targets=int(totals["targets"]),
        metrics=metrics,
        skip_reason=skip_reason,
        overflow=overflow,
        clock=totals["clock"],
        stop_requested=totals["stop_requests"] > 0,
    )
