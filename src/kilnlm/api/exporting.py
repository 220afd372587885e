"""`export`: a model for other programs."""

from pathlib import Path

from kilnlm.exporters.hf import export_hf
from kilnlm.runs.saved import find_model
from kilnlm.runtime.errors import UserError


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
    """Write the model where other programs can load it."""
    if format != "hf":
        raise UserError(f"--format is {format!r}. Give hf.")
    if dtype not in ("float32", "bfloat16", "float16"):
        raise UserError(f"--dtype is {dtype!r}. Give float32, bfloat16 or float16.")
    saved, target = find_model(model, trusted=trust_remote_code), Path(to).expanduser()
    if target.exists() and not (target.is_dir() and not any(target.iterdir())):
        raise UserError(f"{target} exists already. Choose another --to, or remove it first.")
    export_hf(saved, target.absolute(), dtype=dtype, verify=verify)
    return target
