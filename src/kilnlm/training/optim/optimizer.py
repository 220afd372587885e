"""AdamW, and Muon for the hidden matrices, on each rank's own shard of the parameters.

This is no `torch.optim.Optimizer`, whose first use imports the compiler and takes seconds.
"""

from collections import defaultdict
from collections.abc import Container
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kilnlm.config.resolved import ResolvedMuon, ResolvedOptim
from kilnlm.models.protocol import LanguageModel
from kilnlm.runs.checkpoints import Checkpoint
from kilnlm.runtime.devices import DTYPES
from kilnlm.training.optim.muon import orthogonalize_updates
from kilnlm.training.parallel import ParallelLayout, to_local


class Optimizer:
    def __init__(
        self,
        model: LanguageModel,
        config: ResolvedOptim,
        layout: ParallelLayout,
        precision: str,
        lazy_adamw: bool = False,
        stored_slots: Container[str] = (),
    ) -> None:
        """`stored_slots` are a checkpoint's. They outrank the model's roles, which a later release may refine."""
        self._config = config
        self._layout = layout
        self.peak_lr = config.lr or 0.0
        # Newton-Schulz is stable in half precision, but only a GPU is faster at it.
        self._muon_dtype = torch.float32 if layout.world.device.type == "cpu" else DTYPES[precision]
        self.parameters = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}

        self._muon_names: list[str] = []
        self._decayed_names: list[str] = []
        self._undecayed_names: list[str] = []
        self._used_rows: dict[str, Tensor] = {}
        """Under lazy AdamW, the rows of each embedding that this step has a gradient for."""
        self.state: dict[str, Tensor] = {}
        """Sharded as the parameters are. The keys are stored in checkpoints."""
        roles = model.roles()
        for name, parameter in self.parameters.items():
            is_row_per_id = roles[name] in ("embedding", "head") and len(parameter) == model.vocab_size
            is_matrix = roles[name] == "matrix" and f"{name}.exp_avg" not in stored_slots
            slots: list[str]
            if config.name == "custom":
                slots = []
            elif config.name == "muon" and (is_matrix or f"{name}.momentum" in stored_slots):
                self._muon_names.append(name)
                slots = ["momentum"]
            elif lazy_adamw and is_row_per_id:
                self._used_rows[name] = torch.arange(0)
                slots = ["exp_avg", "exp_avg_sq"]
            else:
                group = self._undecayed_names if roles[name] == "other" else self._decayed_names
                group.append(name)
                slots = ["exp_avg", "exp_avg_sq"]
            if config.average:
                slots.append("average")  # the EMA of the weights
            for slot in slots:
                self.state[f"{name}.{slot}"] = torch.zeros_like(parameter)
        self._shards = {name: to_local(tensor) for name, tensor in (self.parameters | self.state).items()}

    def local_gradients(self) -> dict[str, Tensor]:
        """This rank's shards. A parameter that the batch did not reach, such as an idle expert, gets zeros."""
        return {
            name: torch.zeros_like(self._shards[name]) if parameter.grad is None else to_local(parameter.grad)
            for name, parameter in self.parameters.items()
        }

    def gradients_for_step(self) -> dict[str, Tensor]:
        """`local_gradients`, with an embedding under lazy AdamW cut down to the rows that are not zero."""
        gradients = self.local_gradients()
        for name in self._used_rows:
            gradient = gradients[name]
            values = gradient
            if gradient.is_sparse:
                gradient = gradient.coalesce()
                values = gradient.values()
            used = values.any(1).nonzero()[:, 0]
            self._used_rows[name] = gradient.indices()[0, used] if gradient.is_sparse else used
            gradients[name] = values.index_select(0, used)
        return gradients

    def zero_grad(self) -> None:
        for parameter in self.parameters.values():
            parameter.grad = None

    def step(self, gradients: dict[str, Tensor], lr_factor: float, step_count: int) -> None:
        """`step_count` includes this step, for AdamW's bias correction. The gradients are overwritten."""
        config = self._config
        assert config.name != "custom"
        if config.name == "muon":
            lr, weight_decay = config.adam_lr, config.adam_weight_decay
        else:
            lr, weight_decay = config.lr, config.weight_decay
        adamw_step = partial(self._adamw_step, gradients=gradients, lr=lr_factor * lr, step_count=step_count)
        adamw_step(self._decayed_names, self._shards, weight_decay=weight_decay)
        adamw_step(self._undecayed_names, self._shards, weight_decay=0.0)
        for name, rows in self._used_rows.items():
            keys = (name, f"{name}.exp_avg", f"{name}.exp_avg_sq")
            gathered = {key: self._shards[key].index_select(0, rows) for key in keys}
            adamw_step([name], gathered, weight_decay=weight_decay)
            for key, values in gathered.items():
                self._shards[key].index_copy_(0, rows, values)
        if config.name == "muon" and self._muon_names:
            self._muon_step(config, gradients, lr_factor * config.lr)

    def extra_state(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """What a checkpoint holds beside `state`: more tensors, and entries of its state.json."""
        return {}, {}

    def load_extra_state(self, checkpoint: Checkpoint) -> None:
        pass

    def update_ema(self, weight: float) -> None:
        """Move the EMA this fraction of the way to the present weights."""
        names = list(self.parameters)
        torch._foreach_lerp_(self._local(names, ".average"), self._local(names), weight)

    def copy_ema_to_weights(self) -> None:
        names = list(self.parameters)
        torch._foreach_copy_(self._local(names), self._local(names, ".average"))

    def _local(self, names: list[str], slot: str = "") -> list[Tensor]:
        return [self._shards[name + slot] for name in names]

    def _adamw_step(
        self,
        names: list[str],
        tensors: dict[str, Tensor],
        gradients: dict[str, Tensor],
        lr: float,
        weight_decay: float,
        step_count: int,
    ) -> None:
        names = [name for name in names if gradients[name].numel()]  # a small tensor leaves some shards empty
        if not names:
            return
        assert self._config.betas is not None
        beta1, beta2 = self._config.betas
        step = torch.full((), step_count, dtype=torch.float32, device=self._layout.world.device)
        torch._fused_adamw_(
            [tensors[name] for name in names],
            [gradients[name].contiguous() for name in names],
            [tensors[f"{name}.exp_avg"] for name in names],
            [tensors[f"{name}.exp_avg_sq"] for name in names],
            [],  # AMSGrad's maxima
            [step] * len(names),
            lr=lr,
            beta1=beta1,
            beta2=beta2,
            weight_decay=weight_decay,
            eps=self._config.eps,
            amsgrad=False,
            maximize=False,
        )

    def _muon_step(self, config: ResolvedMuon, gradients: dict[str, Tensor], lr: float) -> None:
        """Momentum, then the nearest orthogonal matrix as the update. `muon.py` says why."""
        names = self._muon_names
        weights = self._local(names)
        momenta = self._local(names, ".momentum")
        updates = [gradients[name] for name in names]
        shapes = [self.parameters[name].shape for name in names]

        torch._foreach_lerp_(momenta, updates, 1 - config.momentum)
        torch._foreach_lerp_(updates, momenta, config.momentum)  # Nesterov
        orthogonalize_updates(updates, shapes, self._layout, self._muon_dtype, config.ns_steps)
        if config.weight_decay:
            torch._foreach_mul_(weights, 1 - lr * config.weight_decay)
        by_scale = defaultdict(list)
        for name, (*_, fan_out, fan_in) in zip(names, shapes, strict=True):
            # An orthogonal matrix's RMS is 1 / sqrt(its longer side). This makes it 1 / sqrt(fan_in) for all.
            by_scale[max(1, fan_out / fan_in) ** 0.5].append(name)
        for scale, alike in by_scale.items():
            torch._foreach_sub_(self._local(alike), [gradients[name] for name in alike], alpha=lr * scale)
