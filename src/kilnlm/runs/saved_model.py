"""A saved model: its `config.json`, weights and tokenizer, in a checkpoint or in Hugging Face layout."""

import copy
import os
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kilnlm.config.model import ModelConfig
from kilnlm.models.build import build_model, build_on_meta, config_from_saved, stored_tensors
from kilnlm.models.protocol import SPECIAL_IDS, LanguageModel
from kilnlm.runs.checkpoints import MANIFEST, Checkpoint
from kilnlm.runs.folder import RunFolder
from kilnlm.runs.model_location import find_newest_intact_checkpoint, locate_model
from kilnlm.runs.saved_config import (
    CONFIG_FILE,
    GENERATION_CONFIG_FILE,
    as_id_list,
    read_config_json,
    read_generation_config,
)
from kilnlm.runs.saved_weights import WEIGHTS_FILE, WEIGHTS_INDEX_FILE, open_weights, refuse_pickled_weights
from kilnlm.runtime import console, notices
from kilnlm.runtime.errors import UserError, first_line
from kilnlm.runtime.tensors import InMemoryTensors, TensorFiles, Tensors
from kilnlm.tokenizers import Tokenizer, has_tokenizer, load_tokenizer
from kilnlm.tokenizers.comparison import (
    as_written,
    departs_from_its_file,
    ids_mean_the_same,
    report_departure_from_file,
    split_alike,
)
from kilnlm.tokenizers.tokenizer_config import TOKENIZER_CONFIG

LocalShard = Callable[[Tensor], tuple[range | None, Tensor]]
"""Gives the rows of a tensor that this rank holds (None for all of them), and the storage of those rows."""

_HEAD = "lm_head.weight"
_EMBEDDING = "model.embed_tokens.weight"
_DEFAULT_CONTEXT_LENGTH = 2048  # for a model that declares none
# Before there was a generation_config.json, these stood in config.json.
_OLDER_GENERATION_KEYS = ("do_sample", "temperature", "top_k", "top_p", "repetition_penalty", "max_length")
_QUANTIZATION_KEYS = ("quantization_config", "quantization")  # of transformers, and of MLX


@dataclass
class SavedModel:
    """Each file is read on first use."""

    folder: Path
    trusted: bool = False
    """Code that comes with the model may run (`trust_remote_code`)."""
    hub_name: str | None = None
    """The repository, where `folder` is in the Hub's cache."""
    given_tokenizer: Tokenizer | None = None
    """Takes the place of its own."""

    @cached_property
    def config_json(self) -> dict[str, Any]:
        """Its `config.json`."""
        return read_config_json(self.folder / CONFIG_FILE)

    @property
    def training(self) -> dict[str, Any]:
        """The `kilnlm` entry of its `config.json`; empty for another program's model."""
        return self.config_json.get("kilnlm", {})

    @property
    def marks(self) -> str:
        """Its BOS/EOS convention: a value of `data.marks`. As in transformers, the tokenizer decides on BOS."""
        given = None if self.training else self.given_tokenizer
        if any(tokenizer and tokenizer.adds_bos for tokenizer in (given, self.readable_tokenizer)):
            return "bos_eos"
        return self.training.get("marks", "eos")

    @property
    def adds_eos(self) -> bool:
        """Whether its tokenizer appends EOS in transformers."""
        if self.readable_tokenizer and self.readable_tokenizer.adds_eos:
            return True
        return self.training.get("add_eos", False)

    @cached_property
    def generation_config(self) -> dict[str, Any]:
        """Its generation_config.json, which a checkpoint keeps in its `kilnlm` entry."""
        if (self.folder / GENERATION_CONFIG_FILE).is_file():
            return read_generation_config(self.folder / GENERATION_CONFIG_FILE)
        if "generation_config" in self.training:
            return self.training["generation_config"]
        config = self.config_json
        older = {key: config[key] for key in _OLDER_GENERATION_KEYS if config.get(key) is not None}
        return {key: config.get(key) for key in SPECIAL_IDS} | older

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
        declared = self.config_json.get("max_position_embeddings") or self.config_json.get("n_positions") or 0
        return self.training.get("seq_len") or (declared if declared > 0 else _DEFAULT_CONTEXT_LENGTH)

    @property
    def needs_kilnlm(self) -> bool:
        """Whether transformers has no class for it."""
        model_type = self.config_json["model_type"].lower()
        if model_type == "pmnet":
            return "auto_map" not in self.config_json  # with one, the folder brings its own class
        return model_type.startswith("kilnlm_")

    @property
    def is_checkpoint(self) -> bool:
        return (self.folder / MANIFEST).exists() and any(self.folder.glob("weights-*"))

    @cached_property
    def weights(self) -> TensorFiles:
        """As they are stored. `tensors_for` gives them as a model names them."""
        if self.is_checkpoint:
            return Checkpoint(self.folder).tensors("weights")
        self._refuse_quantized()
        weights = open_weights(self.folder)
        if weights:
            return weights
        if self.hub_name or any(self.folder.glob("pytorch_model*.bin")):
            refuse_pickled_weights(self.hub_name or str(self.folder), self.folder)
        missing = WEIGHTS_INDEX_FILE if any(self.folder.glob("model-*.safetensors")) else WEIGHTS_FILE
        raise UserError(f"{self.folder} has no {missing}. Restore the file, or name another model.")

    def _refuse_quantized(self) -> None:
        for key in _QUANTIZATION_KEYS:
            if self.config_json.get(key):
                raise UserError(
                    f"{self.hub_name or self.folder} is quantized ({key} in its {CONFIG_FILE}). "
                    "Give the model that it was made from, in float32, bfloat16 or float16."
                )

    @property
    def tokenizer(self) -> Tokenizer | None:
        """None for a model that was trained on token ids."""
        return self.given_tokenizer or self.own_tokenizer

    @cached_property
    def own_tokenizer(self) -> Tokenizer | None:
        if has_tokenizer(self.folder):
            return load_tokenizer(str(self.folder), self._declared_vocab_size)
        if (self.folder / TOKENIZER_CONFIG).exists():
            raise UserError(
                f"{self.folder} has a {TOKENIZER_CONFIG}, but no tokenizer.json, vocab.json or SentencePiece "
                f"model. Restore that file, or remove {TOKENIZER_CONFIG} to use the model with no tokenizer."
            )
        return None

    @cached_property
    def readable_tokenizer(self) -> Tokenizer | None:
        """Its own; None where that cannot be read. For what can do without it, or has been given another."""
        try:
            return self.own_tokenizer
        except UserError:
            return None

    @property
    def _declared_vocab_size(self) -> int | None:
        return self.config_json.get("vocab_size")

    def with_tokenizer(self, override: str | os.PathLike[str] | None) -> "SavedModel":
        """With the tokenizer that `--tokenizer` names, or else its own. Warns where that may not suit the weights."""
        name = self.hub_name or str(self.folder)
        if not override:
            report_departure_from_file(self.tokenizer, name, is_pretrained=True)
            return self
        spec = os.fspath(override)
        given, own = load_tokenizer(spec, self._declared_vocab_size), self.readable_tokenizer
        if self.training and own and departs_from_its_file(given):
            # That name stands for whichever of its two readings the model was trained with.
            if ids_mean_the_same(given, own):
                written = load_tokenizer(as_written(spec), self._declared_vocab_size)
                given = own if split_alike(own, given) or split_alike(own, written) else given
        else:
            report_departure_from_file(given, spec, is_pretrained=True)
        if own and not self._suits(given, own):
            notices.warn(
                f"--tokenizer {spec} is not the tokenizer of {name}, so the model may get other ids than it was "
                "trained on. Leave out --tokenizer to use its own."
            )
        changed = copy.copy(self)  # with the files that it has read
        changed.given_tokenizer = given
        return changed

    def _suits(self, given: Tokenizer, own: Tokenizer) -> bool:
        """How text was split in training is known only where kilnlm did the training."""
        is_as_trained = not self.training or (split_alike(given, own) and given.eos_id == own.eos_id)
        return is_as_trained and ids_mean_the_same(given, own)

    def model_config(self) -> ModelConfig:
        self._refuse_quantized()
        with self.blaming_config():
            return config_from_saved(self.config_json, self.folder, self.trusted)

    @contextmanager
    def blaming_config(self) -> Iterator[None]:
        """Around code that takes the values of config.json as they come, as each architecture's does."""
        start = f"Cannot build the model of {self.folder / CONFIG_FILE}"
        try:
            yield
        except UserError as error:
            raise UserError(f"{start}. {error}") from None
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            raise UserError(f"{start}: {first_line(error)}. Fix or restore the file.") from None

    def tensors_for(self, config: ModelConfig, names: Collection[str]) -> Tensors:
        """The weights, under the `names` that the model of `config` uses. An unexpected tensor is an error."""
        if config.arch == "hf" and set(names) != self.weights.specs.keys():
            from kilnlm.models.external import hf

            # transformers renames some tensors as it loads them, so it has to do the loading.
            saved_config = hf.from_saved(self.config_json, self.folder, self.trusted)
            return InMemoryTensors(hf.pretrained_tensors(saved_config, self.folder))

        # A decoder that was saved without its head lacks the prefix.
        stored = self.weights.specs
        new_names = {
            name: f"model.{name}" for name in stored if f"model.{name}" in names and name not in names
        }
        is_tied = _HEAD not in names
        if is_tied and _EMBEDDING not in stored:
            new_names[_HEAD] = _EMBEDDING
        weights = self.weights.renamed(new_names)
        # Older checkpoints of transformers hold RoPE's `inv_freq`, which follows from the config.
        unexpected = [name for name in weights.specs if name not in names and "inv_freq" not in name]
        if unexpected == [_HEAD] and weights.read(_HEAD).equal(weights.read(_EMBEDDING)):
            return weights  # a tied head, saved under both names
        if unexpected:
            key = "tie_word_embeddings in " if unexpected == [_HEAD] else ""
            raise UserError(
                f"{self.folder} holds {unexpected[0]}, for which its config.json leaves no place. "
                f"The weights and the config do not belong together; fix {key}the config."
            )
        return weights

    def checked_tensors(self, config: ModelConfig) -> Tensors:
        """The weights for the model of `config`, refused unless they fit. That model gets no storage here."""
        with self.blaming_config():
            targets = stored_tensors(build_on_meta(config))
        tensors = self.tensors_for(config, targets)
        _refuse_misfits(tensors, targets, self.folder)
        return tensors

    def load(self) -> LanguageModel:
        """The plain model: on the CPU, in float32, in eval mode."""
        config = self.model_config()
        tensors = self.checked_tensors(config)
        model = build_model(config, seed=None)
        copy_tensors(tensors, stored_tensors(model), self.folder)
        return model.eval()


def find_model(name: str | Path, *, trusted: bool = False, weights: bool = True) -> SavedModel:
    """A run, a checkpoint, a model folder or a Hub model. Without `weights`, those of a Hub model are not fetched."""
    path = Path(name).expanduser()
    saved = SavedModel(locate_model(name, weights=weights), trusted, None if path.exists() else str(name))
    run = RunFolder(path)
    if saved.folder == run.model and (damage := _find_damage(saved, run)):
        problem = f"{run.model} is damaged. {damage} To export it again: {run.resume_command()}"
        checkpoint = find_newest_intact_checkpoint(run)
        if checkpoint is None:
            raise UserError(f"{run.model} is damaged, and so are the run's checkpoints, if any. {damage}")
        console.warn(f"{problem}\nUntil then, {checkpoint.name} is used.")
        return SavedModel(checkpoint, trusted)
    return saved


def _find_damage(saved: SavedModel, run: RunFolder) -> str | None:
    try:
        _ = saved.weights, saved.generation_config
        if saved.tokenizer is None and has_tokenizer(run.tokenizer):
            return "Its tokenizer is missing."
    except UserError as error:
        return str(error)
    return None


def _unsharded(tensor: Tensor) -> tuple[None, Tensor]:
    return None, tensor


def _refuse_misfits(source: Tensors, targets: Mapping[str, Tensor], origin: Path) -> None:
    for name, target in targets.items():
        spec = source.specs.get(name)
        if spec is None or spec.shape != tuple(target.shape):
            problem = "is missing" if spec is None else f"has the shape {spec.shape}"
            raise UserError(
                f"In {origin}, {name} {problem}, but the model needs {tuple(target.shape)}. "
                f"The weights and the model's {CONFIG_FILE} do not belong together; restore the one that changed."
            )
        if target.is_floating_point() and not spec.dtype.is_floating_point:
            raise UserError(
                f"In {origin}, {name} is quantized to {spec.dtype}. Give the model in float32, bfloat16 or float16."
            )


def copy_tensors(
    source: Tensors, targets: dict[str, Tensor], origin: Path, local_shard: LocalShard = _unsharded
) -> None:
    """Like `load_state_dict`, but each rank reads only the rows that it holds. `origin` is for messages."""
    _refuse_misfits(source, targets, origin)
    for name, target in targets.items():
        rows, storage = local_shard(target)
        with torch.no_grad():
            storage.copy_(source.read(name, rows))
