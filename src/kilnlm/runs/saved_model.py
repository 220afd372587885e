"""A saved model: its `config.json`, weights and tokenizer, in a checkpoint or in Hugging Face layout."""

import json
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kilnlm.config.model import ModelConfig
from kilnlm.config.schema import Config
from kilnlm.models.build import build_model, config_from_saved, stored_tensors
from kilnlm.models.protocol import SPECIAL_IDS, LanguageModel
from kilnlm.runs.checkpoints import MANIFEST, Checkpoint
from kilnlm.runs.model_location import locate_model
from kilnlm.runtime.errors import UserError
from kilnlm.runtime.files import check_version, read_json
from kilnlm.runtime.tensors import InMemoryTensors, TensorFiles, Tensors
from kilnlm.tokenizers import Tokenizer, has_tokenizer, load_tokenizer

FORMAT_VERSION = 1
"""Of the `kilnlm` entry in a `config.json`."""
WEIGHTS_FILE = "model.safetensors"
WEIGHTS_INDEX_FILE = "model.safetensors.index.json"
GENERATION_CONFIG = "generation_config.json"

LocalShard = Callable[[Tensor], tuple[range | None, Tensor]]
"""Gives the rows of a tensor that this rank holds (None for all of them), and the storage of those rows."""

_HEAD = "lm_head.weight"
_EMBEDDING = "model.embed_tokens.weight"
_DEFAULT_CONTEXT_LENGTH = 2048  # for a model that declares none


def special_token_ids(tokenizer: Tokenizer | None) -> dict[str, int | None]:
    """Under the keys of a `config.json`."""
    return {
        "bos_token_id": tokenizer.bos_id if tokenizer else None,
        "eos_token_id": tokenizer.eos_id if tokenizer else None,
        "pad_token_id": tokenizer.pad_id if tokenizer else None,
    }


def as_id_list(declared: int | list[int] | None) -> list[int]:
    """A config gives one id, several or none. Old ones write -1 for none."""
    ids = declared if isinstance(declared, list) else [declared]
    return [token_id for token_id in ids if token_id is not None and token_id >= 0]


def make_config_json(model: LanguageModel, tokenizer: Tokenizer | None, config: Config) -> dict[str, Any]:
    """The `config.json` to save. Its `kilnlm` entry lets `eval` and `generate` treat text as training did."""
    training = {
        "format_version": FORMAT_VERSION,
        "seq_len": config.train.seq_len,
        **config.data.model_dump(include={"marks", "layout", "mask_documents", "parse_special_tokens"}),
        "by_distance": config.eval.by_distance,
    }
    inherited = json.loads(config.model.generation or "{}")
    declared_ids = inherited.pop("config", {})
    training |= inherited
    return {
        **model.saved_config(),
        **special_token_ids(tokenizer),
        **declared_ids,
        "torch_dtype": "float32",  # transformers' older name for `dtype`
        "dtype": "float32",
        "kilnlm": training,
    }


@dataclass
class SavedModel:
    """Each file is read on first use."""

    folder: Path
    trusted: bool = False
    """Code that comes with the model may run (`trust_remote_code`)."""

    @cached_property
    def config_json(self) -> dict[str, Any]:
        """Its `config.json`."""
        path = self.folder / "config.json"
        description = read_json(path)
        if "kilnlm" in description:
            check_version(description["kilnlm"].get("format_version"), FORMAT_VERSION, path)
        return description

    @property
    def training(self) -> dict[str, Any]:
        """The `kilnlm` entry of its `config.json`; empty for another program's model."""
        return self.config_json.get("kilnlm", {})

    @property
    def marks(self) -> str:
        """Its BOS/EOS convention: a value of `data.marks`. As in transformers, the tokenizer decides on BOS."""
        if self.readable_tokenizer and self.readable_tokenizer.adds_bos:
            return "bos_eos"
        return self.training.get("marks", "eos")

    @property
    def adds_eos(self) -> bool:
        """Whether its tokenizer appends EOS in transformers."""
        return bool(
            self.training.get("add_eos") or (self.readable_tokenizer and self.readable_tokenizer.adds_eos)
        )

    @cached_property
    def generation_config(self) -> dict[str, Any]:
        """Its generation_config.json, which a checkpoint keeps in its `kilnlm` entry."""
        if (self.folder / GENERATION_CONFIG).is_file():
            return read_json(self.folder / GENERATION_CONFIG)
        declared_ids = {key: self.config_json.get(key) for key in SPECIAL_IDS}
        return self.training.get("generation_config", declared_ids)

    @property
    def stop_ids(self) -> list[int]:
        """The ids that end generation in transformers, and the tokenizer's EOS, which ends each document."""
        ids = as_id_list(self.generation_config.get("eos_token_id"))
        if self.readable_tokenizer:
            ids += as_id_list(self.readable_tokenizer.eos_id)
        return list(dict.fromkeys(ids))

    @property
    def context_length(self) -> int:
        """The sequence length it was trained at; for another program's model, the declared one."""
        declared = self.config_json.get("max_position_embeddings") or self.config_json.get("n_positions")
        return self.training.get("seq_len") or declared or _DEFAULT_CONTEXT_LENGTH

    @property
    def needs_kilnlm(self) -> bool:
        """Whether transformers has no class for it."""
        model_type = str(self.config_json.get("model_type")).lower()
        if model_type == "pmnet":
            return "auto_map" not in self.config_json  # with one, the folder brings its own class
        return model_type.startswith("kilnlm_")

    @cached_property
    def weights(self) -> TensorFiles:
        is_checkpoint = (self.folder / MANIFEST).exists() and any(self.folder.glob("weights-*"))
        if is_checkpoint:
            return Checkpoint(self.folder).tensors("weights")
        index = self.folder / WEIGHTS_INDEX_FILE
        if index.exists():
            shard_files = sorted(set(read_json(index).get("weight_map", {}).values()))
            # Only the last part of each name is used, so that an index cannot point outside its folder.
            return TensorFiles(self.folder / Path(file).name for file in shard_files)
        if not (self.folder / WEIGHTS_FILE).exists():
            raise UserError(
                f"{self.folder} has no {WEIGHTS_FILE}. Pickled weights can run code and are not read; "
                "convert them to safetensors."
            )
        return TensorFiles([self.folder / WEIGHTS_FILE])

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        return load_tokenizer(str(self.folder)) if has_tokenizer(self.folder) else None

    @cached_property
    def readable_tokenizer(self) -> Tokenizer | None:
        """None where `tokenizer` raises, for what can do without it, or has been given another."""
        try:
            return self.tokenizer
        except UserError:
            return None

    def model_config(self) -> ModelConfig:
        return config_from_saved(self.config_json, self.folder, self.trusted)

    def tensors_for(self, config: ModelConfig, names: Collection[str]) -> Tensors:
        """The weights, under the `names` that the model of `config` uses. An unexpected tensor is an error."""
        if config.arch == "hf" and set(names) != self.weights.specs.keys():
            from kilnlm.models import hf

            # transformers renames some tensors as it loads them, so it has to do the loading.
            saved_config = hf.from_saved(self.config_json, self.folder, self.trusted)
            return InMemoryTensors(hf.pretrained_tensors(saved_config, self.folder))
        # Older checkpoints of transformers hold RoPE's `inv_freq`, which follows from the config.
        unexpected = [name for name in self.weights.specs if name not in names and "inv_freq" not in name]
        if unexpected == [_HEAD] and self.weights.read(_HEAD).equal(self.weights.read(_EMBEDDING)):
            return self.weights  # a tied head, saved under both names
        if unexpected:
            raise UserError(
                f"{self.folder} holds {unexpected[0]}, for which its config.json leaves no place. "
                "The weights and the config do not belong together; fix the config."
            )
        return self.weights

    def load(self) -> LanguageModel:
        """The plain model: on the CPU, in float32, in eval mode."""
        config = self.model_config()
        model = build_model(config, seed=None)
        targets = stored_tensors(model)
        copy_tensors(self.tensors_for(config, targets), targets, self.folder)
        return model.eval()


def find_model(name: str | Path, *, trusted: bool = False, weights: bool = True) -> SavedModel:
    """A run, a checkpoint, a model folder or a Hub model. Without `weights`, those of a Hub model are not fetched."""
    return SavedModel(locate_model(name, weights=weights), trusted)


def _unsharded(tensor: Tensor) -> tuple[None, Tensor]:
    return None, tensor


def copy_tensors(
    source: Tensors, targets: dict[str, Tensor], origin: Path, local_shard: LocalShard = _unsharded
) -> None:
    """Like `load_state_dict`, but each rank reads only the rows that it holds. `origin` is for messages."""
    for name, target in targets.items():
        spec = source.specs.get(name)
        if spec is None or spec.shape != tuple(target.shape):
            problem = "is missing" if spec is None else f"has the shape {spec.shape}"
            raise UserError(
                f"In {origin}, {name} {problem}, but the model needs {tuple(target.shape)}. "
                "The weights and the model's config do not belong together."
            )
        rows, storage = local_shard(target)
        with torch.no_grad():
            storage.copy_(source.read(name, rows))
