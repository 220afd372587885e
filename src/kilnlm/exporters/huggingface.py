"""A folder that transformers 4.57 and 5 load alike."""

import shutil
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kilnlm.exporters.card import CARD, model_card
from kilnlm.models.protocol import SPECIAL_IDS
from kilnlm.runs.loading import SavedModel
from kilnlm.runtime import console
from kilnlm.runtime.devices import free_memory
from kilnlm.runtime.errors import KilnError, UserError, require
from kilnlm.runtime.files import atomic_folder, write_json, write_text
from kilnlm.runtime.tensors import Spec, write_tensors

SHARD_BYTES = 5_000_000_000
_PROBE_TEXT = "The quick brown fox, naïve 中文 🙂\n\n    indented(x) = 12345"


def _shards(specs: dict[str, Spec], limit: int) -> dict[str, dict[str, Spec]]:
    groups: list[dict[str, Spec]] = [{}]
    for name, spec in specs.items():
        if groups[-1] and sum(held.nbytes for held in groups[-1].values()) + spec.nbytes > limit:
            groups.append({})
        groups[-1][name] = spec
    if len(groups) == 1:
        return {"model.safetensors": groups[0]}
    return {f"model-{i:05}-of-{len(groups):05}.safetensors": group for i, group in enumerate(groups, 1)}


def _description(source: SavedModel, dtype: str) -> dict[str, Any]:
    description = source.description | {"torch_dtype": dtype, "dtype": dtype}
    for key in SPECIAL_IDS if source.tokenizer else ():
        ours, declared = getattr(source.tokenizer, key.replace("_token", "")), description.get(key)
        if ours is not None and ours not in (declared if isinstance(declared, list) else [declared]):
            if declared is not None:
                console.warn(
                    f"{source.folder} gives {key} as {declared}, but its tokenizer has {ours}, which is written."
                )
            description[key] = ours
    return description


def export_hf(
    source: SavedModel,
    to: Path,
    *,
    dtype: str = "float32",
    shard_bytes: int = SHARD_BYTES,
    verify: bool = False,
) -> None:
    """Write, reload and compare; only then does the folder get its name. `verify` asks transformers too."""
    if verify and source.needs_kilnlm:
        raise UserError(f"transformers has no {source.description['model_type']} model. Leave out --verify.")
    stored = getattr(torch, dtype)
    specs = {
        name: Spec(spec.shape, stored if spec.dtype.is_floating_point else spec.dtype)
        for name, spec in source.weights.specs.items()
    }
    description, shards = _description(source, dtype), _shards(specs, shard_bytes)
    with atomic_folder(to) as draft:
        for file, group in shards.items():
            write_tensors(draft / file, group, source.weights.read)
        if len(shards) > 1:
            files = {name: file for file, group in shards.items() for name in group}
            size = sum(spec.nbytes for spec in specs.values())
            write_json(
                draft / "model.safetensors.index.json",
                {"metadata": {"total_size": size}, "weight_map": files},
            )
        write_json(draft / "config.json", description)
        write_json(draft / "generation_config.json", {key: description.get(key) for key in SPECIAL_IDS})
        if source.tokenizer:
            source.tokenizer.save(draft, add_bos=source.training.get("marks") == "bos_eos")
        for code in source.folder.glob("*.py"):
            shutil.copyfile(code, draft / code.name)
        write_text(draft / CARD, model_card(source))
        _check_reloaded(source, SavedModel(draft, source.trusted))
        if verify:
            _check_in_transformers(SavedModel(draft, source.trusted))


def _probe(saved: SavedModel) -> tuple[Tensor, Tensor]:
    """Ids, and our logits for them. Position 0 alone would not show a wrong RoPE."""
    model = saved.load()
    length = min(64, saved.training.get("seq_len") or 64, model.max_length or 64)
    ids = torch.randint(model.vocab_size, (1, length), generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        return ids, model(ids).logits


def _check_reloaded(source: SavedModel, exported: SavedModel) -> None:
    for name, spec in exported.weights.specs.items():
        tensor = exported.weights.read(name)
        if not torch.equal(tensor, source.weights.read(name).to(spec.dtype)):
            raise KilnError(
                f"The export's {name} differs from the source's, so it was dropped. Check the disk."
            )
        if spec.dtype == torch.float16 and not tensor.isfinite().all():
            raise UserError(f"{name} does not fit float16. Export with --dtype bfloat16 or float32.")
    if source.tokenizer and getattr(exported.tokenizer, "fingerprint", None) != source.tokenizer.fingerprint:
        raise KilnError("The export's tokenizer differs from the source's, so it was dropped.")
    # Running a large model would take more memory than a rank needed to train it.
    size = sum(spec.nbytes for spec in source.weights.specs.values())
    if exported.weights.specs == source.weights.specs and size < min(
        2e9, free_memory(torch.device("cpu")) / 2
    ):
        same = torch.allclose(_probe(exported)[1], _probe(source)[1], rtol=1e-5, atol=1e-5, equal_nan=True)
        if not same:
            raise KilnError("The reloaded export gives other logits than its source, so it was dropped.")


def _check_in_transformers(exported: SavedModel) -> None:
    transformers = require("transformers", "export --verify")
    ids, ours = _probe(exported)
    theirs, report = transformers.AutoModelForCausalLM.from_pretrained(
        exported.folder, dtype=torch.float32, output_loading_info=True, trust_remote_code=exported.trusted
    )
    with torch.no_grad():
        gap = (theirs(ids).logits - ours).abs().max().item()
    problems = [f"{kind.replace('_', ' ')}: {sorted(names)}" for kind, names in report.items() if names]
    if not gap <= 1e-4 * max(1.0, ours.abs().max().item()):
        problems.append(f"logits differ by {gap:.2g}")
    if (exported.folder / "tokenizer.json").exists() and exported.tokenizer:
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            exported.folder, trust_remote_code=exported.trusted
        )
        if tokenizer.encode(_PROBE_TEXT, add_special_tokens=False) != exported.tokenizer.encode(_PROBE_TEXT):
            problems.append("its tokenizer gives other ids")
    if problems:
        raise KilnError(
            f"transformers does not agree with the export, so it was dropped: {'; '.join(problems)}."
        )
    console.say(
        f"transformers {transformers.__version__} loads the export, with logits within {gap:.1g} of ours."
    )
