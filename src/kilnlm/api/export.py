"""`export`: a model for other programs."""

from pathlib import Path

from kilnlm.exporters.gguf import export_gguf
from kilnlm.exporters.huggingface import SHARD_BYTES, export_hf
from kilnlm.runs.loading import find_model
from kilnlm.runtime.errors import UserError

_DTYPES = {
    **dict.fromkeys(("f32", "fp32", "float32"), "float32"),
    **dict.fromkeys(("f16", "fp16", "float16"), "float16"),
    **dict.fromkeys(("bf16", "bfloat16"), "bfloat16"),
    "q8_0": "q8_0",
}


def export(
    model: str | Path,
    /,
    to: str | Path,
    *,
    format: str = "hf",
    dtype: str = "float32",
    verify: bool = False,
    shard_size: int | None = None,
    trust_remote_code: bool = False,
) -> Path:
    """Write the model where other programs can load it: a folder for `hf`, a file for `gguf`."""
    if format not in ("hf", "gguf"):
        raise UserError(f"--format is {format!r}. Give hf or gguf.")
    if (stored := _DTYPES.get(dtype.lower())) is None or (stored, format) == ("q8_0", "hf"):
        raise UserError(f"--dtype is {dtype!r}. Give f32, f16 or bf16; or with --format gguf, q8_0.")
    if format == "gguf" and (verify or shard_size):
        raise UserError("--verify and --shard-size serve --format hf. Leave them out.")
    saved, target = find_model(model, trusted=trust_remote_code), Path(to).expanduser()
    if target.exists() and (format == "gguf" or not target.is_dir() or any(target.iterdir())):
        raise UserError(f"{target} exists already. Choose another --to, or remove it first.")
    if format == "gguf":
        export_gguf(saved, target.absolute(), stored)
    else:
        export_hf(
            saved, target.absolute(), dtype=stored, shard_bytes=shard_size or SHARD_BYTES, verify=verify
        )
    return target
