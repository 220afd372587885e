"""Any causal model of transformers, behind kilnlm's protocol and under its own parameter names."""

import inspect
import json
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kilnlm.config.keys import unknown_key_message
from kilnlm.config.model import ModelConfig
from kilnlm.data.sampling.batch import IGNORE_INDEX
from kilnlm.models.built_in import reject_unsupported_arguments
from kilnlm.models.cross_entropy import is_half, summed_cross_entropy
from kilnlm.models.external.experts import BALANCING_KEY, Experts, has_router
from kilnlm.models.external.logits_model import Wrapper
from kilnlm.models.external.rope_keys import older_rope_keys, with_rope_keys_as_installed
from kilnlm.models.protocol import (
    ATTENTION_FLOPS,
    CROSS_ENTROPY_SUM,
    FLOPS_PER_PARAMETER,
    SPECIAL_IDS,
    AttentionPattern,
    Documents,
    Output,
    Role,
)
from kilnlm.runtime.devices import is_out_of_memory
from kilnlm.runtime.errors import UserError, first_line, require

_LOSS_OPTIONS = ("num_items_in_batch", "ignore_index", "shift_labels")

_stored_classes: dict[tuple[str | None, str], Any] = {}
"""The remote code of a resumed run, by `model.config` and reference. See `use_code_from`."""


@dataclass
class GenerationCache:
    ids: Tensor | None = None
    """All ids so far, for a model that returns no cache and must read them again."""
    states: Any = None
    """The model's own KV cache or recurrent state."""


def _causal_lm_loss(logits: Tensor, labels: Tensor, *args: Any, **options: Any) -> Tensor:
    """transformers' usual loss, without its float32 copy of half-precision logits."""
    from transformers.loss.loss_utils import ForCausalLMLoss

    has_options = any(options.get(name) is not None for name in _LOSS_OPTIONS)
    if has_options or not is_half(logits):
        return ForCausalLMLoss(logits, labels, *args, **options)
    targets = F.pad(labels[..., 1:], (0, 1), value=IGNORE_INDEX)
    return summed_cross_entropy(logits, targets) / (targets != IGNORE_INDEX).sum()


class TransformersModel(Wrapper):
    def __init__(self, inner: Any) -> None:
        """`inner` is a `transformers.PreTrainedModel`."""
        super().__init__(inner)
        self.config = inner.config  # for peft, as is `prepare_inputs_for_generation`
        self.vocab_size = len(inner.get_input_embeddings().weight)
        limit = getattr(inner.config, "max_position_embeddings", None)
        self.max_length = limit if isinstance(limit, int) and limit > 0 else None
        self._forward_arguments = set(inspect.signature(inner.forward).parameters)
        # A second pass over the logits, for the cross-entropy alone, is spared where the loss is nothing else.
        settings = inner.config.get_text_config().to_dict()
        loss_weights = [value for key, value in settings.items() if "loss" in key]  # as router_aux_loss_coef
        has_loss_weight = any(isinstance(weight, int | float) and weight for weight in loss_weights)
        self._experts = Experts.find(inner, settings)
        self._may_add_loss_terms = has_loss_weight or "auto_map" in settings or self._experts is not None
        self._gives_router_logits = self._experts is not None and "output_router_logits" in settings
        has_own_loss = "auto_map" in settings or hasattr(inner, "_loss_function")
        if not has_own_loss and inner.loss_type in (None, "ForCausalLM"):
            inner.loss_function = _causal_lm_loss

    def prepare_inputs_for_generation(self, *args: Any, **kwargs: Any) -> Any:
        return self.inner.prepare_inputs_for_generation(*args, **kwargs)

    def forward(
        self,
        input_ids: Tensor,
        *,
        targets: Tensor | None = None,
        lengths: Tensor | None = None,
        documents: Documents | None = None,
        cache: GenerationCache | None = None,
        **unsupported: None,
    ) -> Output:
        reject_unsupported_arguments(unsupported)
        if cache is not None:
            return Output(logits=self._decode(input_ids, cache))
        options = self._cache_option(False)
        if documents is not None and "position_ids" in self._forward_arguments:
            options["position_ids"] = documents.positions  # transformers masks documents where they restart
        if targets is None:
            return Output(logits=self.inner(input_ids=input_ids, **options).logits)
        return self._output_with_loss(input_ids, targets, lengths, options)

    def _cache_option(self, use_cache: bool) -> dict[str, Any]:
        return {"use_cache": use_cache} if "use_cache" in self._forward_arguments else {}

    def _output_with_loss(
        self, inputs: Tensor, targets: Tensor, lengths: Tensor | None, options: dict[str, Any]
    ) -> Output:
        """The model's own loss, with its logit caps and auxiliary terms, and the cross-entropy alone where it differs.

        The model shifts labels itself, so it gets them unshifted, with each sequence's last id put back.
        """
        labels = F.pad(targets, (1, 0), value=IGNORE_INDEX)
        at_max_length = inputs.shape[1] == self.max_length
        if at_max_length:  # there is no position left for that id, so its target is scored below
            labels = labels[:, :-1].clone()
        else:
            inputs = torch.cat([inputs, targets[:, -1:].clamp(min=0)], 1)
            if "position_ids" in options:
                positions = options["position_ids"]
                options["position_ids"] = torch.cat([positions, positions[:, -1:] + 1], 1)
        count = (labels != IGNORE_INDEX).sum()
        labels[0, -1] = labels[0, -1].where(count > 0, 0)  # a mean over nothing would be NaN
        if self._gives_router_logits and self.training:
            options["output_router_logits"] = True
        output = self.inner(input_ids=inputs, labels=labels, **options)
        loss = output.loss
        metrics: dict[str, Tensor] = {}
        if self._experts and self.training:
            if lengths is None:
                lengths = targets.new_full([len(targets)], targets.shape[1])
            is_token = torch.arange(inputs.shape[1], device=inputs.device) < lengths[:, None]
            loss, metrics = self._experts.balanced_loss(output, is_token)
        loss = loss * count
        if at_max_length:
            loss = loss + F.cross_entropy(output.logits[:, -1].float(), targets[:, -1], reduction="sum")
        if not self._may_add_loss_terms:
            return Output(loss=loss)
        logits = output.logits.detach()[:, : targets.shape[1]]
        return Output(loss=loss, metrics=metrics | {CROSS_ENTROPY_SUM: summed_cross_entropy(logits, targets)})

    def _decode(self, input_ids: Tensor, cache: GenerationCache) -> Tensor:
        cache.ids = input_ids if cache.ids is None else torch.cat([cache.ids, input_ids], 1)
        name = "cache" if "cache" in self._forward_arguments else "past_key_values"
        if cache.states is not None:
            output = self.inner(input_ids=input_ids, use_cache=True, **{name: cache.states})
        else:
            output = self.inner(input_ids=cache.ids, **self._cache_option(True))
        cache.states = getattr(output, name, None)
        return output.logits[:, -input_ids.shape[1] :]

    def new_cache(self) -> GenerationCache | None:
        if self.code_files():  # remote code often has state that a stock cache lacks
            return None
        return GenerationCache()

    @property
    def balances_experts(self) -> bool:
        return bool(self._gives_router_logits and self._experts and self._experts.balancing_weight)

    def gap_in_expert_training(self) -> str | None:
        """What a mixture of experts goes without, where its family is built in an unusual way."""
        if self._experts is None and has_router(self.inner):
            return (
                "has experts in a layout that kilnlm does not know. They get no balancing loss, their load is not "
                "logged, and all count as FLOPs"
            )
        if self._experts and self._experts.balancing_weight and not self._gives_router_logits:
            return "gives no router logits, so it gets no load-balancing loss"
        return None

    def may_idle(self, parameter: str) -> bool:
        return "expert" in parameter

    def roles(self) -> dict[str, Role]:
        roles = super().roles()
        stacked = self._experts.roles() if self._experts else {}
        return {name: stacked.get(id(parameter), roles[name]) for name, parameter in self.named_parameters()}

    def flops_per_token(self, length: int) -> float:
        """Counted as for the built-in Llama. A token uses only its own experts."""
        unused = self._experts.idle_parameters if self._experts else 0
        embedding, head = self.inner.get_input_embeddings(), self.inner.get_output_embeddings()
        if head is not None and head.weight is not embedding.weight:  # it is only looked up
            unused += embedding.weight.numel()
        heads = self.attention_pattern(length).heads
        head_dim = getattr(self.config.get_text_config(), "head_dim", None) or self.width / max(heads, 1)
        attention = ATTENTION_FLOPS * len(self.blocks()) * heads * head_dim * length
        return super().flops_per_token(length) - FLOPS_PER_PARAMETER * unused + attention

    def attention_pattern(self, length: int) -> AttentionPattern:
        settings = self.config.get_text_config()
        heads = getattr(settings, "num_attention_heads", None)
        if not isinstance(heads, int):  # a model without attention, such as Mamba
            return AttentionPattern(heads=0, keys=0)
        has_dropout = any(getattr(settings, key, 0) for key in ("attention_dropout", "attn_pdrop"))
        return AttentionPattern(heads, length, has_dropout)

    def saved_config(self) -> dict[str, Any]:
        saved = json.loads(self.inner.config.to_json_string())
        saved["architectures"] = [type(self.inner).__name__]
        saved.pop("_name_or_path", None)
        if "auto_map" in saved:  # the code is saved beside the config, so `repository--` is dropped
            saved["auto_map"] = {
                key: str(name).rpartition("--")[2] for key, name in saved["auto_map"].items()
            }
        return saved | older_rope_keys(saved)


def _load_remote_class(reference: str, config: ModelConfig) -> Any:
    if not config.trust_remote_code:
        raise UserError(
            f"{config.config} comes with its own Python code. If you trust that code, add "
            "--model.trust_remote_code to train, or --trust-remote-code to another command."
        )
    if (config.config, reference) in _stored_classes:
        return _stored_classes[config.config, reference]
    from transformers.dynamic_module_utils import get_class_from_dynamic_module

    source = config.config
    if source and Path(source).is_file():
        source = str(Path(source).parent)
    try:
        return get_class_from_dynamic_module(reference, source)
    except (OSError, ImportError, AttributeError, ValueError) as error:
        raise UserError(f"Cannot load the code of {config.config}: {first_line(error)}. Fix it.") from None


def use_code_from(checkpoint: Path | None, config: ModelConfig) -> None:
    """From here on, build `config` with a checkpoint's copy of its remote code; with None, with the original.

    The classes are loaded at once, as the checkpoint may be pruned before a rollback builds the model again.
    """
    _stored_classes.clear()
    auto_map = json.loads(config.definition or "{}").get("auto_map") or {}
    if checkpoint is None or "AutoModelForCausalLM" not in auto_map:
        return
    stored = config.model_copy(update={"config": str(checkpoint.absolute())})
    for key in auto_map.keys() & {"AutoConfig", "AutoModelForCausalLM"}:
        local_reference = auto_map[key].rpartition("--")[2]
        _stored_classes[config.config, auto_map[key]] = _load_remote_class(local_reference, stored)


def _find_classes(definition: dict[str, Any], config: ModelConfig) -> tuple[Any, Any]:
    """The class of the config, and that of the model."""
    model_type = str(definition.get("model_type"))
    transformers = require("transformers", f"A model of type {model_type}")
    config_class = None
    if model_type in transformers.CONFIG_MAPPING:  # a lazy mapping, whose `get` finds nothing
        config_class = transformers.CONFIG_MAPPING[model_type]
    auto_map = definition.get("auto_map") or {}
    if "AutoModelForCausalLM" in auto_map:
        if "AutoConfig" in auto_map:
            config_class = _load_remote_class(auto_map["AutoConfig"], config)
        return config_class, _load_remote_class(auto_map["AutoModelForCausalLM"], config)
    if config_class is None or config_class not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise UserError(
            f"transformers {transformers.__version__} has no causal language model of type {model_type}. "
            "Check the config's model_type, or upgrade transformers."
        )
    return config_class, transformers.MODEL_FOR_CAUSAL_LM_MAPPING[config_class]


def apply_overrides(
    definition: dict[str, Any], changes: dict[str, Any], config: ModelConfig
) -> dict[str, Any]:
    """`definition` with `changes` applied. An unknown key is an error: transformers would store and ignore it."""
    cls, _ = _find_classes(definition, config)
    result = dict(definition)
    defaults = cls().to_dict()
    known = {
        *defaults,
        *definition,
        *cls.attribute_map,
        *inspect.signature(cls).parameters,
        "head_dim",
    }
    if "output_router_logits" in known:
        known.add(BALANCING_KEY)
    if "rope_parameters" in known:
        known |= {"rope_theta", "rope_scaling"}
    for key, value in changes.items():
        if key not in known:
            raise UserError(unknown_key_message(f"model.{key}", [f"model.{name}" for name in known]))
        key = cls.attribute_map.get(key, key)
        if isinstance(value, float) and value.is_integer() and type(defaults.get(key)) is int:
            value = int(value)  # such as 1e3
        elif type(value) is int and type(defaults.get(key)) is float:
            value = float(value)  # transformers 5 refuses a dropout of 0
        if key == "rope_theta" and result.get("rope_parameters"):
            result["rope_parameters"] = result["rope_parameters"] | {key: value}
        if key == "num_hidden_layers" and result.get("layer_types") and "layer_types" not in changes:
            result["layer_types"] = list(islice(cycle(result["layer_types"]), max(0, int(value))))
        result[key] = value
    return result


def _untag_float(value: dict[str, Any]) -> Any:
    """transformers 5 writes infinity, which JSON lacks, as `{"__float__": "Infinity"}`."""
    return float(value["__float__"]) if value.keys() == {"__float__"} else value


def _explain(error: Exception) -> str:
    """A validation error of transformers 5 gives its reason on the second line."""
    return first_line(ValueError(" ".join(str(error).split()))) if str(error) else first_line(error)


def build_transformers_config(config: ModelConfig) -> tuple[Any, Any]:
    """The transformers config, and the class of the model."""
    definition = json.loads(config.definition or "{}", object_hook=_untag_float)
    # As for any architecture, a vocabulary size of null or auto is left to the tokenizer.
    changes = {
        key: value for key, value in config.own.items() if key != "vocab_size" or value not in (None, "auto")
    }
    keys = apply_overrides(definition, changes, config)
    if keys.get("quantization_config"):
        raise UserError(f"{config.config} is quantised. Give the model in full precision.")
    for key in SPECIAL_IDS:  # a smaller vocabulary may not hold the original's BOS, EOS or padding id
        if isinstance(keys.get(key), int) and "vocab_size" in keys and keys[key] >= keys["vocab_size"]:
            keys[key] = None
    config_class, model_class = _find_classes(definition, config)
    try:
        return config_class(**keys | {"torch_dtype": "float32", "dtype": "float32"}), model_class
    except Exception as error:  # each architecture checks in its own way
        raise UserError(
            f"The {keys['model_type']} config is refused: {_explain(error)}. Fix the model's keys."
        ) from None


def build(config: ModelConfig) -> TransformersModel:
    hf_config, cls = build_transformers_config(config)
    try:
        model = TransformersModel(cls._from_config(hf_config))
    except Exception as error:  # each architecture checks in its own way, or not at all
        may_need_storage = torch.get_default_device().type == "meta"  # `build_on_meta` then tries again
        if is_out_of_memory(error) or (may_need_storage and isinstance(error, RuntimeError)):
            raise
        raise UserError(
            f"{cls.__name__} cannot be built: {first_line(error)}. Fix the model's keys."
        ) from None
    if "AutoModelForCausalLM" in (getattr(hf_config, "auto_map", None) or {}):
        model._code_files = sorted(Path(inspect.getfile(cls)).parent.glob("[!_]*.py"))
    return model


def pretrained_tensors(config: ModelConfig, folder: Path) -> dict[str, Tensor]:
    """The weights in `folder`, read through transformers, which knows each architecture's older names and layouts."""
    hf_config, cls = build_transformers_config(config)
    model, report = cls.from_pretrained(
        folder, config=hf_config, use_safetensors=True, output_loading_info=True, ignore_mismatched_sizes=True
    )
    if report["mismatched_keys"]:
        misfit = min(report["mismatched_keys"])  # a name, or in transformers 5 a name and two shapes
        raise UserError(
            f"In {folder}, {misfit if isinstance(misfit, str) else misfit[0]} has another shape than config.json "
            "gives it. They do not belong together; restore the one that changed."
        )
    if report["missing_keys"]:
        missing = min(report["missing_keys"])
        raise UserError(
            f"{folder} lacks {missing}, which its config.json calls for. Give the whole of a causal language model."
        )
    # A tied head that was saved with other values than the embedding is left untied by transformers 5.
    head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
    is_tied = getattr(hf_config, "tie_word_embeddings", False) and head is not None
    if is_tied and head.weight.shape == embedding.weight.shape and not head.weight.equal(embedding.weight):
        raise UserError(
            f"{folder} holds a head that differs from its embedding. "
            "Set tie_word_embeddings to false in its config.json."
        )
    return {
        name: tensor.float() if tensor.is_floating_point() else tensor
        for name, tensor in model.state_dict().items()
    }


def from_saved(saved: dict[str, Any], folder: Path, trusted: bool) -> ModelConfig:
    saved = with_rope_keys_as_installed(saved)
    definition = json.dumps({key: value for key, value in saved.items() if key != "kilnlm"})
    return ModelConfig(
        arch="hf", config=str(folder.absolute()), definition=definition, trust_remote_code=trusted
    )
