"""Export to a Hugging Face model folder, which transformers 4.57 and 5 load alike."""

import re
import shutil
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from kilnlm.exporters.model_card import MODEL_CARD_FILE, make_model_card
from kilnlm.exporters.verification import verify_in_transformers, verify_round_trip
from kilnlm.models.external.rope_keys import older_rope_keys
from kilnlm.models.protocol import SPECIAL_IDS
from kilnlm.models.registry import architecture
from kilnlm.runs.saved_config import CONFIG_FILE, GENERATION_CONFIG_FILE, as_id_list, special_token_ids
from kilnlm.runs.saved_model import SavedModel
from kilnlm.runs.saved_weights import WEIGHTS_FILE, WEIGHTS_INDEX_FILE
from kilnlm.runtime import console
from kilnlm.runtime.errors import UserError
from kilnlm.runtime.files import atomic_folder, write_json, write_text
from kilnlm.runtime.tensors import TensorFiles, TensorSpec, write_tensors
from kilnlm.tokenizers import Tokenizer
from kilnlm.tokenizers.loading import TOKENIZER_FILES, load_tokenizer
from kilnlm.tokenizers.through_transformers import TOKENIZER_FILE, warn_if_overruled
from kilnlm.tokenizers.tokenizer_config import TOKENIZER_CONFIG, read_configs, suits_transformers_4

_RELATIVE_IMPORT = re.compile(r"^\s*from\s+\.(\w+)\s+import|^\s*from\s+\.\s+import\s+(\w+)", re.MULTILINE)
DEFAULT_SHARD_BYTES = 5_000_000_000  # the `max_shard_size` of transformers 4


def export_hf(
    source: SavedModel,
    to: Path,
    *,
    dtype: str = "float32",
    shard_bytes: int = DEFAULT_SHARD_BYTES,
    verify: bool = False,
) -> None:
    """Write, reload and compare; only then does the folder get its name. `verify` checks in transformers too."""
    if verify and source.needs_kilnlm:
        raise UserError(f"transformers has no {source.config_json['model_type']} model. Leave out --verify.")
    # Other models need their code, or transformers, for this check.
    if architecture(source.config_json["model_type"]).built_in and source.model_config().arch != "hf":
        checked = source.checked_tensors(source.model_config())
        assert isinstance(checked, TensorFiles)
        source.weights = checked  # transformers 4 cannot load a tied matrix that is saved as the head alone
    if source.tokenizer is None:
        console.say("The model has no tokenizer, so its export takes token ids.")
    if source.given_tokenizer:
        _check_given_tokenizer(source, source.given_tokenizer)
    config = _make_config(source, dtype)
    with atomic_folder(to) as draft:
        _write_weights(source, draft, getattr(torch, dtype), shard_bytes)
        exported = SavedModel(draft, source.trusted)
        _write_tokenizer(source, exported)
        write_json(draft / CONFIG_FILE, config)
        write_json(draft / GENERATION_CONFIG_FILE, _make_generation_config(source, config))
        _copy_files(_find_code_files(source), source.folder, draft)
        write_text(draft / MODEL_CARD_FILE, make_model_card(source))

        verify_round_trip(source, exported)
        if verify:
            verify_in_transformers(exported)


def _check_given_tokenizer(source: SavedModel, tokenizer: Tokenizer) -> None:
    vocab_size = source.config_json.get("vocab_size")
    if vocab_size and tokenizer.vocab_size > vocab_size:
        raise UserError(
            f"The tokenizer's vocabulary size is {tokenizer.vocab_size}, but the model's is {vocab_size} "
            f"({source.folder}). Give the model's own tokenizer."
        )
    if find_spec("transformers"):
        warn_if_overruled(tokenizer, source.config_json["model_type"])


def _make_config(source: SavedModel, dtype: str) -> dict[str, Any]:
    """The source's `config.json` with the new dtype; for a model of kilnlm's, with its tokenizer's special ids."""
    config: dict[str, Any] = source.config_json | {"torch_dtype": dtype, "dtype": dtype}
    if not source.training:
        return config | older_rope_keys(config)
    config["kilnlm"] = {key: value for key, value in source.training.items() if key != "generation_config"}
    for key, token_id in special_token_ids(source.tokenizer).items():
        declared = config.get(key)
        if token_id is None or token_id in as_id_list(declared):
            continue
        if declared is not None:
            console.warn(
                f"{source.folder} gives {key} as {declared}, but its tokenizer has {token_id}, which is written."
            )
        config[key] = token_id
    return config


def _make_generation_config(source: SavedModel, config: dict[str, Any]) -> dict[str, Any]:
    has_its_own = (source.folder / GENERATION_CONFIG_FILE).is_file() or "generation_config" in source.training
    if has_its_own:
        return source.generation_config
    return source.generation_config | {key: config.get(key) for key in SPECIAL_IDS}


def _write_tokenizer(source: SavedModel, exported: SavedModel) -> None:
    """Another program's files are copied where they can be, so that each transformers reads them as it did before."""
    if source.tokenizer is None:
        return
    has_files = (
        not source.training and not source.given_tokenizer and (source.folder / TOKENIZER_FILE).is_file()
    )
    if has_files and suits_transformers_4(read_configs(source.folder)):
        files = [path for pattern in TOKENIZER_FILES for path in source.folder.glob(pattern)]
        _copy_files(files, source.folder, exported.folder)
        read_back = source.tokenizer  # reading the same files again would repeat their notices
    else:
        source.tokenizer.save(exported.folder, add_bos=source.marks == "bos_eos", add_eos=source.adds_eos)
        file = exported.folder / TOKENIZER_FILE
        read_back = load_tokenizer(str(file if file.is_file() else exported.folder))
    exported.own_tokenizer = read_back


def _find_code_files(source: SavedModel) -> set[Path]:
    """The modules that its configs name, and those that they import from beside them."""
    if source.is_checkpoint:
        return set(source.folder.glob("*.py"))
    auto_maps = [
        source.config_json.get("auto_map"),
        read_configs(source.folder).get(TOKENIZER_CONFIG, {}).get("auto_map"),
    ]
    # The references are `module.Class`, in lists and dicts, and for a user's own model `file.py:Class`.
    modules = re.findall(r"([\w-]+)\.\w", f"{auto_maps}")
    pending = [f"{module}.py" for module in modules] + [
        Path(str(source.config_json.get("class")).rpartition(":")[0]).name
    ]
    found: set[Path] = set()
    while pending:
        path = source.folder / pending.pop()
        if path.suffix == ".py" and path.is_file() and path not in found:
            found.add(path)
            imports = _RELATIVE_IMPORT.findall(path.read_text("utf-8", "replace"))
            pending += [f"{''.join(names)}.py" for names in imports]
    return found


def _copy_files(files: Iterable[Path], source: Path, folder: Path) -> None:
    for file in files:
        copy = folder / file.relative_to(source)
        copy.parent.mkdir(exist_ok=True)
        shutil.copyfile(file, copy)


def _write_weights(source: SavedModel, folder: Path, dtype: torch.dtype, shard_bytes: int) -> None:
    """A tensor at a time, so that the model is never in memory as a whole."""
    specs = {
        name: TensorSpec(spec.shape, dtype if spec.dtype.is_floating_point else spec.dtype)
        for name, spec in source.weights.specs.items()
    }
    shards = _split_into_shards(specs, shard_bytes)
    if len(shards) == 1:
        write_tensors(folder / WEIGHTS_FILE, specs, source.weights.read)
        return
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file_name = f"model-{number:05}-of-{len(shards):05}.safetensors"
        write_tensors(folder / file_name, shard, source.weights.read)
        weight_map |= dict.fromkeys(shard, file_name)
    total_size = sum(spec.nbytes for spec in specs.values())
    write_json(
        folder / WEIGHTS_INDEX_FILE, {"metadata": {"total_size": total_size}, "weight_map": weight_map}
    )


def _split_into_shards(specs: dict[str, TensorSpec], shard_bytes: int) -> list[dict[str, TensorSpec]]:
    """In order. A tensor is never split, so one that exceeds `shard_bytes` gets a shard of its own."""
    shards: list[dict[str, TensorSpec]] = [{}]
    filled_bytes = 0
    for name, spec in specs.items():
        if shards[-1] and filled_bytes + spec.nbytes > shard_bytes:
            shards.append({})
            filled_bytes = 0
        shards[-1][name] = spec
        filled_bytes += spec.nbytes
    return shards
