"""Export to a Hugging Face model folder, which transformers 4.57 and 5 load alike."""

import shutil
from pathlib import Path
from typing import Any

import torch

from kilnlm.exporters.model_card import MODEL_CARD_FILE, make_model_card
from kilnlm.exporters.verification import verify_in_transformers, verify_round_trip
from kilnlm.models.protocol import SPECIAL_IDS
from kilnlm.runs.saved_model import WEIGHTS_FILE, WEIGHTS_INDEX_FILE, SavedModel, special_token_ids
from kilnlm.runtime import console
from kilnlm.runtime.errors import UserError
from kilnlm.runtime.files import atomic_folder, write_json, write_text
from kilnlm.runtime.tensors import TensorSpec, write_tensors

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
    config = _make_config(source, dtype)
    with atomic_folder(to) as draft:
        _write_weights(source, draft, getattr(torch, dtype), shard_bytes)
        write_json(draft / "config.json", config)
        write_json(draft / "generation_config.json", {key: config.get(key) for key in SPECIAL_IDS})
        if source.tokenizer:
            source.tokenizer.save(draft, add_bos=source.marks == "bos_eos")
        for code_file in source.folder.glob("*.py"):
            shutil.copyfile(code_file, draft / code_file.name)
        write_text(draft / MODEL_CARD_FILE, make_model_card(source))

        exported = SavedModel(draft, source.trusted)
        verify_round_trip(source, exported)
        if verify:
            verify_in_transformers(exported)


def _make_config(source: SavedModel, dtype: str) -> dict[str, Any]:
    """The source's `config.json`, with the new dtype and the tokenizer's special token ids."""
    config = source.config_json | {"torch_dtype": dtype, "dtype": dtype}
    for key, token_id in special_token_ids(source.tokenizer).items():
        declared = config.get(key)
        declared_ids = declared if isinstance(declared, list) else [declared]  # there may be several EOS ids
        if token_id is None or token_id in declared_ids:
            continue
        if declared is not None:
            console.warn(
                f"{source.folder} gives {key} as {declared}, but its tokenizer has {token_id}, which is written."
            )
        config[key] = token_id
    return config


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
