"""AdamW, and Muon for the hidden matrices, on each rank's own rows of the parameters."""

from typing import Any

import torch
from torch import Tensor

from kilnlm.config.schema import OptimConfig
from kilnlm.models.protocol import LanguageModel
from kilnlm.training.optim.muon import orthogonalise_all
from kilnlm.training.parallel import Layout, local


class Optimizer:
    """Not a `torch.optim.Optimizer`, whose first use imports the compiler and takes seconds."""

    def __init__(self, model: LanguageModel, config: OptimConfig, layout: Layout, precision: str) -> None:
        self.config: Any = config  # resolved: no key is None
        self.layout = layout
        self.dtype = (
            torch.bfloat16 if precision == "bf16" and layout.world.device.type == "cuda" else torch.float32
        )
        self.parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
        roles, muon = model.roles(), config.name == "muon"
        self.matrices = [name for name in self.parameters if muon and roles[name] == "matrix"]
        self.decayed = [
            name for name in self.parameters if roles[name] != "other" and name not in self.matrices
        ]
        self.undecayed = [name for name in self.parameters if name not in {*self.matrices, *self.decayed}]
        averaged = ("average",) if config.average else ()
        self.state: dict[str, Tensor] = {
            f"{name}.{moment}": torch.zeros_like(parameter)
            for name, parameter in self.parameters.items()
            for moment in (("momentum",) if name in self.matrices else ("exp_avg", "exp_avg_sq")) + averaged
        }
        self._local = {name: local(tensor) for name, tensor in (self.parameters | self.state).items()}

    def gradients(self) -> dict[str, Tensor]:
        """This rank's rows. A parameter that the batch did not reach, such as an idle expert, gets zeros."""
        return {
            name: torch.zeros_like(self._local[name]) if parameter.grad is None else local(parameter.grad)
            for name, parameter in self.parameters.items()
        }

    def clear(self) -> None:
        for parameter in self.parameters.values():
            parameter.grad = None

    def step(self, gradients: dict[str, Tensor], lr_factor: float, update: int) -> None:
        """Take the `update`-th step, counted from 1. The gradients are used up."""
        config = self.config
        lr, decay = (
            (config.adam_lr, config.adam_weight_decay)
            if config.name == "muon"
            else (config.lr, config.weight_decay)
        )
        self._adamw(self.decayed, gradients, lr_factor * lr, decay, update)
        self._adamw(self.undecayed, gradients, lr_factor * lr, 0.0, update)
        if self.matrices:
            self._muon([gradients[name] for name in self.matrices], lr_factor * config.lr)

    def average(self, share: float) -> None:
        """Move the average of the weights this share of the way to the present ones."""
        names = list(self.parameters)
        torch._foreach_lerp_(self._held(names, ".average"), self._held(names), share)

    def take_average(self) -> None:
        names = list(self.parameters)
        torch._foreach_copy_(self._held(names), self._held(names, ".average"))

    def _held(self, names: list[str], suffix: str = "") -> list[Tensor]:
        return [self._local[name + suffix] for name in names]

    def _adamw(
        self, names: list[str], gradients: dict[str, Tensor], lr: float, decay: float, update: int
    ) -> None:
        if not (names := [name for name in names if gradients[name].numel()]):
            return
        count = torch.full((), update, dtype=torch.float32, device=self.layout.world.device)
        torch._fused_adamw_(
            self._held(names),
            [gradients[name].contiguous() for name in names],
            self._held(names, ".exp_avg"),
            self._held(names, ".exp_avg_sq"),
            [],
            [count] * len(names),
            lr=lr,
            beta1=self.config.betas[0],
            beta2=self.config.betas[1],
            weight_decay=decay,
            eps=self.config.eps,
            amsgrad=False,
            maximize=False,
        )

    def _muon(self, updates: list[Tensor], lr: float) -> None:
        weights, momenta = self._held(self.matrices), self._held(self.matrices, ".momentum")
        shapes = [self.parameters[name].shape for name in self.matrices]
        torch._foreach_lerp_(momenta, updates, 1 - self.config.momentum)
        torch._foreach_lerp_(updates, momenta, self.config.momentum)  # Nesterov
        orthogonalise_all(updates, shapes, self.layout, self.dtype, self.config.ns_steps)
        if self.config.weight_decay:
            torch._foreach_mul_(weights, 1 - lr * self.config.weight_decay)
        for weight, update, (rows, columns) in zip(weights, updates, shapes, strict=True):
            weight.sub_(update, alpha=lr * max(1, rows / columns) ** 0.5)
