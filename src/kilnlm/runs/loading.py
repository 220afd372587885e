"""A trained model, wherever it is: a run, a checkpoint, a model folder or the Hub."""

import re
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
from kilnlm.models.protocol import LanguageModel
from kilnlm.runs.checkpoints import MANIFEST, Checkpoint, list_checkpoints
from kilnlm.runs.folder import RunFolder
from kilnlm.runtime import console
from kilnlm.runtime.errors import UserError, first_line
from kilnlm.runtime.files import check_version, read_json
from kilnlm.runtime.tensors import HeldTensors, TensorFiles, Tensors
from kilnlm.tokenizers import Tokenizer, has_tokenizer, load_tokenizer

FORMAT_VERSION = 1
"""Of the `kilnlm` entry in a `config.json`."""
_DEFAULT_CONTEXT_LENGTH = 2048
_HEAD, _EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"


def model_description(model: LanguageModel, tokenizer: Tokenizer | None, config: Config) -> dict[str, Any]:
    """`config.json`: the architecture, the special ids, and how text was cut and marked in training."""
    ids = {f"{name}_token_id": getattr(tokenizer, f"{name}_id", None) for name in ("bos", "eos", "pad")}
    ours = {"format_version": FORMAT_VERSION, "seq_len": config.train.seq_len} | config.data.model_dump(
        include={"marks", "layout", "mask_documents", "parse_special_tokens"}
    )
    ours["by_distance"] = config.eval.by_distance
    return model.saved_config() | ids | {"torch_dtype": "float32", "dtype": "float32", "kilnlm": ours}


@dataclass
class SavedModel:
    folder: Path
    trusted: bool = False
    """Code that comes with the model may run."""

    @cached_property
    def description(self) -> dict[str, Any]:
        description = read_json(self.folder / "config.json")
        if "kilnlm" in description:
            check_version(
                description["kilnlm"].get("format_version"), FORMAT_VERSION, self.folder / "config.json"
            )
        return description

    @property
    def training(self) -> dict[str, Any]:
        """How text was cut and marked in training; empty for another program's model."""
        return self.description.get("kilnlm", {})

    @property
    def marks(self) -> str:
        """The BOS/EOS convention of its training: a value of `data.marks`."""
        return self.training.get("marks", "eos")

    @property
    def context_length(self) -> int:
        """The sequence length it was trained at; for another program's model, the declared one."""
        declared = self.description.get("max_position_embeddings") or self.description.get("n_positions")
        return self.training.get("seq_len") or declared or _DEFAULT_CONTEXT_LENGTH

    @property
    def needs_kilnlm(self) -> bool:
        """Whether transformers has no class for it."""
        kind = str(self.description.get("model_type")).lower()
        return kind.startswith("kilnlm_") or (kind == "pmnet" and "auto_map" not in self.description)

    @cached_property
    def weights(self) -> TensorFiles:
        if (self.folder / MANIFEST).exists() and any(self.folder.glob("weights-*")):
            return Checkpoint(self.folder).tensors("weights")
        names = {"model.safetensors"}
        if (index := self.folder / "model.safetensors.index.json").exists():
            names = set(read_json(index).get("weight_map", {}).values())
        elif not (self.folder / "model.safetensors").exists():
            raise UserError(
                f"{self.folder} has no model.safetensors. Pickled weights can run code and are not read; "
                "convert them to safetensors."
            )
        return TensorFiles(self.folder / Path(name).name for name in sorted(names))

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        return load_tokenizer(str(self.folder)) if has_tokenizer(self.folder) else None

    def model_config(self) -> ModelConfig:
        return config_from_saved(self.description, self.folder, self.trusted)

    def tensors_for(self, config: ModelConfig, names: Collection[str]) -> Tensors:
        """The weights under the names that the model of `config` uses. None may be left over."""
        if config.arch == "hf" and set(names) != self.weights.specs.keys():
            from kilnlm.models import hf

            as_saved = hf.from_saved(self.description, self.folder, self.trusted)
            return HeldTensors(hf.pretrained_tensors(as_saved, self.folder))
        spare = [name for name in self.weights.specs if name not in names and "inv_freq" not in name]
        if spare == [_HEAD] and self.weights.read(_HEAD).equal(self.weights.read(_EMBEDDING)):
            return self.weights
        if spare:
            raise UserError(
                f"{self.folder} holds {spare[0]}, for which its config.json leaves no place. "
                "The weights and the config do not belong together; mend the config."
            )
        return self.weights

    def load(self) -> LanguageModel:
        """On the CPU, in float32, ready for inference."""
        config = self.model_config()
        model = build_model(config, seed=None)
        targets = stored_tensors(model)
        copy_tensors(self.tensors_for(config, targets), targets, self.folder)
        return model.eval()


def copy_tensors(
    files: Tensors,
    targets: dict[str, Tensor],
    origin: Path,
    share: Callable[[Tensor], tuple[range | None, Tensor]] = lambda tensor: (None, tensor),
) -> None:
    """Fill `targets` from `files`. `share` gives the rows of a tensor that this rank holds, and their storage."""
    for name, target in targets.items():
        if name not in files.specs or files.specs[name].shape != tuple(target.shape):
            found = f"has the shape {files.specs[name].shape}" if name in files.specs else "is missing"
            raise UserError(
                f"In {origin}, {name} {found}, but the model needs {tuple(target.shape)}. "
                "The weights and the model's config do not belong together."
            )
        rows, storage = share(target)
        with torch.no_grad():
            storage.copy_(files.read(name, rows))


def _newest_whole(run: RunFolder) -> Path:
    for checkpoint in reversed(list_checkpoints(run.checkpoints)):
        if (damage := checkpoint.damage(skip="optimizer")) is None:
            console.say(f"{run.path} has no finished model yet, so {checkpoint.path.name} is used.")
            return checkpoint.path
        console.warn(f"{checkpoint.path} is damaged ({damage}), so it is passed over.")
    raise UserError(f"{run.path} has no whole checkpoint yet. Go on with: {run.resume_command()}")


def _download(name: str, weights: bool) -> Path:
    from huggingface_hub import snapshot_download

    try:
        patterns = ["*.json", "*.py", "*.txt", "*.model", *(["model*.safetensors"] if weights else [])]
        return Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns=["*/*"]))
    except Exception as error:  # the client raises its HTTP library's errors as well as its own
        raise UserError(
            f"{name} is no folder here, and could not be fetched from the Hugging Face Hub: {first_line(error)}. "
            "Check the name, set HF_TOKEN for a gated model, or give a folder."
        ) from None


def find_model(name: str | Path, *, trusted: bool = False, weights: bool = True) -> SavedModel:
    """Without `weights`, only the small files of a Hub model are fetched."""
    return SavedModel(_locate(name, weights), trusted)


def _locate(name: str | Path, weights: bool) -> Path:
    path = Path(name).expanduser()
    run = RunFolder(path)
    if run.exists():
        return run.model if run.model.is_dir() else _newest_whole(run)
    if (path / "state.json").exists() and (damage := Checkpoint(path).damage(skip="optimizer")):
        raise UserError(f"{path} is damaged: {damage}. Use another checkpoint.")
    if (path / "config.json").is_file():
        return path
    local = path.exists() or (len(path.parts) > 1 and Path(path.parts[0]).exists())
    if local or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", str(name)):
        problem = "holds no config.json" if path.exists() else "does not exist"
        raise UserError(f"{name} {problem}. Name a run, a checkpoint, a model folder or a Hub model.")
    return _download(str(name), weights)
