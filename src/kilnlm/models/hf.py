"""Any causal model of transformers, behind our protocol and under its own parameter names."""

import inspect
import json
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from kilnlm.config.keys import unknown_key
from kilnlm.config.model import ModelConfig
from kilnlm.data.sampling.batch import IGNORE_INDEX
from kilnlm.models.protocol import SPECIAL_IDS, Documents, LanguageModel, Output
from kilnlm.runtime.errors import UserError, first_line, require


@dataclass
class Past:
    ids: Tensor | None = None
    states: Any = None


class Wrapped(LanguageModel):
    inner: Any

    def __init__(self, inner: Any) -> None:
        super().__init__()
        # Its children become ours, so that no name gains a prefix.
        shared = ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set")
        vars(self).update({name: vars(inner)[name] for name in shared}, inner=inner)
        self.vocab_size = len(inner.get_input_embeddings().weight)
        limit = getattr(inner.config, "max_position_embeddings", None)
        self.max_length = limit if isinstance(limit, int) and limit > 0 else None
        self._takes = set(inspect.signature(inner.forward).parameters)

    def train(self, mode: bool = True) -> Self:
        self.inner.training = mode
        return super().train(mode)

    def forward(
        self,
        input_ids: Tensor,
        *,
        targets: Tensor | None = None,
        lengths: Tensor | None = None,
        documents: Documents | None = None,
        cache: Past | None = None,
    ) -> Output:
        if cache is not None:
            return Output(logits=self._continued(input_ids, cache))
        given: dict[str, Any] = {"use_cache": False} if "use_cache" in self._takes else {}
        if documents is not None and "position_ids" in self._takes:
            given["position_ids"] = documents.positions  # transformers masks where they start again
        if targets is None:
            return Output(logits=self.inner(input_ids=input_ids, **given).logits)
        return Output(loss=self._own_loss(input_ids, targets, given))

    def _own_loss(self, inputs: Tensor, targets: Tensor, given: dict[str, Any]) -> Tensor:
        """The model shifts labels itself, so it gets them unshifted, with the row's last id put back."""
        labels, full = F.pad(targets, (1, 0), value=IGNORE_INDEX), inputs.shape[1] == self.max_length
        if full:  # there is no position left for that id, so its target is scored here
            labels = labels[:, :-1].clone()
        else:
            inputs = torch.cat([inputs, targets[:, -1:].clamp(min=0)], 1)
            if (positions := given.get("position_ids")) is not None:
                given["position_ids"] = torch.cat([positions, positions[:, -1:] + 1], 1)
        count = (labels != IGNORE_INDEX).sum()
        labels[0, -1] = labels[0, -1].where(count > 0, 0)  # a mean over nothing would be NaN
        output = self.inner(input_ids=inputs, labels=labels, **given)
        last = F.cross_entropy(output.logits[:, -1].float(), targets[:, -1], reduction="sum") if full else 0
        return output.loss * count + last

    def _continued(self, input_ids: Tensor, past: Past) -> Tensor:
        past.ids = input_ids if past.ids is None else torch.cat([past.ids, input_ids], 1)
        name = "cache" if "cache" in self._takes else "past_key_values"
        if past.states is not None:
            output = self.inner(input_ids=input_ids, use_cache=True, **{name: past.states})
        else:
            output = self.inner(
                input_ids=past.ids, **{"use_cache": True} if "use_cache" in self._takes else {}
            )
        past.states = getattr(output, name, None)
        return output.logits[:, -input_ids.shape[1] :]

    def new_cache(self) -> Past | None:
        return None if self.code_files() else Past()  # custom code often has state that a stock cache lacks

    def may_idle(self, parameter: str) -> bool:
        return "expert" in parameter

    def saved_config(self) -> dict[str, Any]:
        saved = json.loads(self.inner.config.to_json_string()) | {
            "architectures": [type(self.inner).__name__]
        }
        saved.pop("_name_or_path", None)
        if "auto_map" in saved:  # the code now stands beside the config
            saved["auto_map"] = {
                key: str(name).rpartition("--")[2] for key, name in saved["auto_map"].items()
            }
        if "rope_theta" in (rope := saved.get("rope_parameters") or {}):  # what transformers 4 reads
            scaled = rope.get("rope_type", "default") != "default"
            saved |= {"rope_theta": rope["rope_theta"], "rope_scaling": rope if scaled else None}
        return saved


def _classes(definition: dict[str, Any], config: ModelConfig) -> tuple[Any, Any]:
    """Of the config and of the model."""
    transformers = require("transformers", f"A model of type {definition.get('model_type')}")
    code, kind = definition.get("auto_map") or {}, definition.get("model_type")
    stock = transformers.CONFIG_MAPPING[kind] if kind in transformers.CONFIG_MAPPING else None  # noqa: SIM401
    if "AutoModelForCausalLM" in code:
        if not config.trust_remote_code:
            raise UserError(
                f"{config.config} comes with its own Python code. If you trust that code, add "
                "--model.trust_remote_code to train, or --trust-remote-code to another command."
            )
        from transformers.dynamic_module_utils import get_class_from_dynamic_module

        home = Path(config.config or ".")
        source = str(home.parent) if home.is_file() else config.config
        try:
            ours = (
                get_class_from_dynamic_module(code["AutoConfig"], source) if "AutoConfig" in code else stock
            )
            return ours, get_class_from_dynamic_module(code["AutoModelForCausalLM"], source)
        except (OSError, ImportError, AttributeError, ValueError) as error:
            raise UserError(
                f"Cannot load the code of {config.config}: {first_line(error)}. Mend it."
            ) from None
    if stock is None or stock not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise UserError(
            f"transformers {transformers.__version__} has no causal language model of type {kind}. "
            "Check the config's model_type, or upgrade transformers."
        )
    return stock, transformers.MODEL_FOR_CAUSAL_LM_MAPPING[stock]


def overridden(definition: dict[str, Any], changes: dict[str, Any], config: ModelConfig) -> dict[str, Any]:
    """Refuses a key that the architecture does not have: transformers would store it and ignore it."""
    cls, result = _classes(definition, config)[0], dict(definition)
    known = {
        *cls().to_dict(),
        *definition,
        *cls.attribute_map,
        *inspect.signature(cls).parameters,
        "head_dim",
    }
    known |= {"rope_theta", "rope_scaling"} if "rope_parameters" in known else set()
    for key, value in changes.items():
        if key not in known:
            raise UserError(unknown_key(f"model.{key}", [f"model.{name}" for name in known]))
        key = cls.attribute_map.get(key, key)
        if key == "rope_theta" and result.get("rope_parameters"):
            result["rope_parameters"] = result["rope_parameters"] | {key: value}
        if key == "num_hidden_layers" and result.get("layer_types") and "layer_types" not in changes:
            result["layer_types"] = (result["layer_types"] * int(value))[: int(value)]
        result[key] = value
    return result


def settings(config: ModelConfig) -> tuple[Any, Any]:
    """The transformers config, and the class of the model."""
    definition = json.loads(config.definition or "{}")
    keys = overridden(definition, config.own, config)
    if keys.get("quantization_config"):
        raise UserError(f"{config.config} is quantised. Give the model in full precision.")
    for key in SPECIAL_IDS:
        if isinstance(keys.get(key), int) and keys[key] >= keys.get("vocab_size", keys[key] + 1):
            keys[key] = None
    config_class, model_class = _classes(definition, config)
    try:
        return config_class(**keys | {"torch_dtype": "float32", "dtype": "float32"}), model_class
    except Exception as error:  # each architecture checks in its own way
        raise UserError(
            f"The {keys['model_type']} config is refused: {first_line(error)}. Mend the model's keys."
        ) from None


def build(config: ModelConfig) -> Wrapped:
    chosen, cls = settings(config)
    try:
        model = Wrapped(cls._from_config(chosen))
    except (ValueError, AssertionError, TypeError, KeyError) as error:
        raise UserError(
            f"{cls.__name__} cannot be built: {first_line(error)}. Mend the model's keys."
        ) from None
    if "AutoModelForCausalLM" in (getattr(chosen, "auto_map", None) or {}):
        model._code_files = sorted(Path(sys.modules[cls.__module__].__file__ or "").parent.glob("[!_]*.py"))
    return model


def pretrained_tensors(config: ModelConfig, folder: Path) -> dict[str, Tensor]:
    """Through transformers, which knows each architecture's older names and layouts."""
    chosen, cls = settings(config)
    model, report = cls.from_pretrained(folder, config=chosen, use_safetensors=True, output_loading_info=True)
    if missing := sorted(report["missing_keys"]):
        raise UserError(f"{folder} lacks {missing[0]}. Give the whole of a causal language model.")
    return {
        name: tensor.float() if tensor.is_floating_point() else tensor
        for name, tensor in model.state_dict().items()
    }


def from_saved(config: dict[str, Any], folder: Path, trusted: bool) -> ModelConfig:
    definition = json.dumps({key: value for key, value in config.items() if key != "kilnlm"})
    return ModelConfig(
        arch="hf", config=str(folder.absolute()), definition=definition, trust_remote_code=trusted
    )
