"""The routed experts of a transformers mixture-of-experts (MoE) model: their weights, their load and its balance."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from kilnlm.models.protocol import EXPERT_LOAD, Role, count_parameters

BALANCING_KEY = "router_aux_loss_coef"
_DEFAULT_BALANCING_WEIGHT = 0.001  # of most MoE configs in transformers
_TOP_K_KEYS = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk", "moe_k")
_CHOSEN = "_kilnlm_chosen_experts"


@dataclass(frozen=True)
class Experts:
    layers: list[nn.Module]
    """Each holds weights of one layer's experts: stacked in 3D tensors, or as a list of modules."""
    count: int
    top_k: int
    balancing_weight: float

    @classmethod
    def find(cls, model: nn.Module, settings: dict[str, Any]) -> "Experts | None":
        """None for a dense model. `settings` is its config."""
        layers = list(_outermost_experts(model))
        top_k = next((settings[key] for key in _TOP_K_KEYS if isinstance(settings.get(key), int)), None)
        count = _count_experts(layers[0]) if layers else 0
        if not top_k or count <= top_k:
            return None
        for layer in layers:
            layer.register_forward_pre_hook(_remember_choice)
        weights = (settings[key] for key in ("aux_loss_coef", BALANCING_KEY) if settings.get(key) is not None)
        return cls(layers, count, top_k, next(weights, _DEFAULT_BALANCING_WEIGHT))

    @property
    def idle_parameters(self) -> float:
        """Those that one token does not use."""
        return sum(map(count_parameters, self.layers)) * (1 - self.top_k / self.count)

    def roles(self) -> dict[int, Role]:
        """By the id of each stacked tensor. A stack of biases has two dimensions, but is no matrix."""
        stacked = [layer for layer in self.layers if not isinstance(layer, nn.ModuleList)]
        return {
            id(parameter): "matrix" if parameter.ndim == 3 else "other"
            for layer in stacked
            for parameter in layer.parameters()
            if parameter.ndim == 3 or len(parameter) == self.count
        }

    def balanced_loss(self, output: Any, is_token: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """The mean loss of a transformers output with Switch Transformer's balancing loss, and the experts' load.

        That is taken for each layer (Fedus et al., arXiv 2101.03961). transformers' own, where a family has one,
        pools the layers, and so is content if each layer collapses onto other experts. It counts padding too.
        """
        router_logits = [
            logits for logits in getattr(output, "router_logits", None) or () if logits is not None
        ]
        load = self._load(router_logits, is_token)
        if load is None:
            return output.loss, {}
        if len(router_logits) != len(load):
            return output.loss, {EXPERT_LOAD: load}
        weights = is_token.reshape(-1, 1) / is_token.sum().clamp(min=1)
        probabilities = [
            (logits.float().softmax(-1).flatten(0, -2) * weights).sum(0) for logits in router_logits
        ]
        imbalance = (
            self.count * self.top_k * (load * torch.stack(probabilities)[:, : self.count]).sum(1).mean()
        )
        pooled = getattr(output, "aux_loss", None)
        change = imbalance if pooled is None else imbalance - pooled
        return output.loss + self.balancing_weight * change, {EXPERT_LOAD: load}

    def _load(self, router_logits: Sequence[Tensor], is_token: Tensor) -> Tensor | None:
        """[layers, experts]: each expert's share of its layer's assignments in the last pass, without the padding."""
        choices = [vars(layer).get(_CHOSEN) for layer in self.layers]
        if any(chosen is None for chosen in choices):  # these experts are not told which of them are chosen
            choices = [logits.topk(self.top_k).indices for logits in router_logits]
        weights = is_token.reshape(-1, 1).float().expand(-1, self.top_k).flatten()
        if not choices or any(chosen is None or chosen.numel() != len(weights) for chosen in choices):
            return None
        counts = weights.new_zeros(len(choices), self.count + 1)  # the last is for LongCat's empty experts
        for row, chosen in zip(counts, choices, strict=True):
            assert chosen is not None
            row.index_add_(0, chosen.flatten().clamp(max=self.count), weights)
        return counts[:, :-1] / weights.sum().clamp(min=1)


def _outermost_experts(module: nn.Module) -> Iterator[nn.Module]:
    for name, child in module.named_children():
        if name == "experts" or type(child).__name__.endswith("ParallelExperts"):
            yield child
        else:
            yield from _outermost_experts(child)


def has_router(model: nn.Module) -> bool:
    return any(type(module).__name__.endswith(("Router", "MoE", "MoeBlock")) for module in model.modules())


def _count_experts(layer: nn.Module) -> int:
    if isinstance(layer, nn.ModuleList):
        return len(layer)
    return next((len(parameter) for parameter in layer.parameters() if parameter.ndim == 3), 0)


def _remember_choice(layer: nn.Module, arguments: tuple[Any, ...]) -> None:
    """A router with a bias or with groups, as DeepSeek's is, chooses other experts than its top logits."""
    if len(arguments) > 1 and isinstance(arguments[1], Tensor) and not arguments[1].is_floating_point():
        setattr(layer, _CHOSEN, arguments[1])
