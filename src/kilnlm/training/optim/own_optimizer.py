"""A user's `torch.optim.Optimizer` in kilnlm's step, and its state in a checkpoint without a pickle."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kilnlm.config.resolved import ResolvedOptim
from kilnlm.models.protocol import LanguageModel
from kilnlm.runs.checkpoints import Checkpoint
from kilnlm.runs.saved_model import copy_tensors
from kilnlm.runtime.errors import UserError
from kilnlm.training.optim.optimizer import Optimizer
from kilnlm.training.parallel import ParallelLayout

_STATE_KEY = "own_optimizer"  # of state.json


class OwnOptimizer(Optimizer):
    """kilnlm still accumulates, clips and averages. The schedule scales the learning rate of each group."""

    def __init__(
        self,
        model: LanguageModel,
        config: ResolvedOptim,
        layout: ParallelLayout,
        precision: str,
        factory: Callable[[LanguageModel], Any],
    ) -> None:
        super().__init__(model, config, layout, precision)
        self._inner = factory(model)
        if not isinstance(self._inner, torch.optim.Optimizer):
            raise UserError(
                f"optimizer returned {self._inner!r:.80}. It should return a torch.optim.Optimizer."
            )
        groups = self._inner.param_groups
        held = {id(parameter) for group in groups for parameter in group["params"]}
        for name, parameter in self.parameters.items():
            if id(parameter) not in held:
                raise UserError(
                    f"The optimizer lacks {name}, so that would never learn. Give it the parameters of the model "
                    "that the function is called with, and turn off requires_grad on those that are to stay."
                )
        if any("initial_lr" in group for group in groups):
            raise UserError(
                "The optimizer has a scheduler of torch's attached, which nothing would step. Leave that out, and give "
                "schedule=lambda step, progress: ..."
            )
        self._peak_lrs = [float(group.get("lr") or 0) for group in groups]
        self.peak_lr = self._peak_lrs[0]
        settings = [_encode(group, "", {}) for group in self._inner.state_dict()["param_groups"]]
        self._identity = {"class": type(self._inner).__name__, "groups": settings}

    def step(self, gradients: dict[str, Tensor], lr_factor: float, step_count: int) -> None:
        """`gradients` are views of each `.grad`, which the optimizer reads."""
        for group, peak_lr in zip(self._inner.param_groups, self._peak_lrs, strict=True):
            if peak_lr:
                group["lr"] = lr_factor * peak_lr
        self._inner.step()
        if step_count == 1:
            self.extra_state()  # now, and not at the first checkpoint, if it cannot be saved

    def extra_state(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        tensors: dict[str, Tensor] = {}
        tree = _encode(self._inner.state_dict(), _STATE_KEY, tensors)
        like = next(iter(self.parameters.values()))
        for name, tensor in tensors.items():
            if hasattr(tensor, "placements") and tensor.placements != getattr(like, "placements", None):
                raise UserError(f"The optimizer's {name} is not sharded by rows. Give --train.parallel ddp.")
        return tensors, {_STATE_KEY: self._identity | {"state": tree}}

    def load_extra_state(self, checkpoint: Checkpoint) -> None:
        saved = checkpoint.state()[_STATE_KEY]
        if change := _describe_change(saved, self._identity):
            raise UserError(
                f"{checkpoint.path} has another optimizer: {change}. Give the same one, or start a new run from its "
                "weights with model.init_from."
            )
        files, like = checkpoint.tensors("optimizer"), next(iter(self.parameters.values()))

        def read(entry: dict[str, Any]) -> Tensor:
            name = entry["tensor"]
            shape, dtype = files.specs[name]
            if entry["by_rows"] and self._layout.shards > 1:
                tensor = _sharded_zeros(shape, dtype, like)
            else:
                tensor = torch.zeros(shape, dtype=dtype, device=like.device if entry["by_rows"] else "cpu")
            copy_tensors(files, {name: tensor}, checkpoint.path, self._layout.local_shard)
            return tensor

        state = _decode(saved["state"], read)
        self._inner.load_state_dict(state)
        if type(self._inner).load_state_dict is torch.optim.Optimizer.load_state_dict:
            # torch has cast each value to its parameter's dtype, which would change a bf16 moment or a counter.
            parameters = [parameter for group in self._inner.param_groups for parameter in group["params"]]
            for index, values in state["state"].items():
                if isinstance(index, int):
                    loaded = self._inner.state[parameters[index]]
                    loaded |= {key: _on_device_of(value, loaded[key]) for key, value in values.items()}


def _on_device_of(value: Any, other: Any) -> Any:
    return value.to(other.device) if isinstance(value, Tensor) else value


def _sharded_zeros(shape: tuple[int, ...], dtype: torch.dtype, like: Any) -> Tensor:
    from torch.distributed.tensor import zeros

    return zeros(shape, dtype=dtype, device_mesh=like.device_mesh, placements=like.placements)


def _describe_change(before: dict[str, Any], now: dict[str, Any]) -> str | None:
    if before["class"] != now["class"] or len(before["groups"]) != len(now["groups"]):
        return " and is now ".join(
            f"{'it was ' * (one is before)}{one['class']} with {len(one['groups'])} group(s)"
            for one in (before, now)
        )
    for old_group, new_group in zip(before["groups"], now["groups"], strict=True):
        old, new = dict(old_group["dict"]), dict(new_group["dict"])
        for key in sorted(old.keys() & new.keys()):  # another release of torch has other keys
            if old[key] != new[key]:
                was, becomes = (_decode(group[key], lambda entry: "a tensor") for group in (old, new))
                return f"{key} was {was!s:.80} and is now {becomes!s:.80}"
    return None


def _encode(value: Any, name: str, tensors: dict[str, Tensor]) -> Any:
    """As JSON. Each tensor goes to `tensors`, under the path at which it was found."""
    if isinstance(value, Tensor):
        tensors[name] = value
        return {"tensor": name, "by_rows": value.ndim > 0}
    if isinstance(value, dict) and all(isinstance(key, str | int) for key in value):
        return {"dict": [[key, _encode(item, f"{name}/{key}", tensors)] for key, item in value.items()]}
    if isinstance(value, list | tuple):
        items = [_encode(item, f"{name}/{index}", tensors) for index, item in enumerate(value)]
        return items if isinstance(value, list) else {"tuple": items}
    if isinstance(value, int | float | str | None):
        return value
    raise UserError(
        f"The optimizer's state holds a {type(value).__name__} ({name.partition('/')[2]}), which a checkpoint cannot. "
        "Keep only tensors, numbers, strings, lists and dicts in it."
    )


def _decode(value: Any, read: Callable[[dict[str, Any]], Any]) -> Any:
    if isinstance(value, list):
        return [_decode(item, read) for item in value]
    if not isinstance(value, dict):
        return value
    if "tensor" in value:
        return read(value)
    if "tuple" in value:
        return tuple(_decode(value["tuple"], read))
    return {key: _decode(item, read) for key, item in value["dict"]}
