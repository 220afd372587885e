"""`export`: a model for other programs."""

import os
from pathlib import Path

from kilnlm.exporters.gguf import export_gguf
from kilnlm.exporters.huggingface import DEFAULT_SHARD_BYTES, export_hf
from kilnlm.exporters.ollama import MODELFILE, export_ollama
from kilnlm.inference.argument_types import PATH, check_types, optional
from kilnlm.runs.saved_model import find_model
from kilnlm.runtime import console, notices
from kilnlm.runtime.errors import UserError
from kilnlm.runtime.files import remove_unfinished
from kilnlm.runtime.system.terminal import quote

_DTYPE_ALIASES = {
    "f32": "float32",
    "fp32": "float32",
    "f16": "float16",
    "fp16": "float16",
    "bf16": "bfloat16",
}
_DTYPES_OF_FORMAT = {
    "hf": ("float32", "float16", "bfloat16"),
    "gguf": ("float32", "float16", "bfloat16", "q8_0"),
    "ollama": ("float32", "float16", "bfloat16", "q8_0"),
}


def export(
    model: str | Path,
    /,
    to: str | Path,
    *,
    format: str | None = None,
    dtype: str = "float32",
    verify: bool = False,
    shard_size: int | None = None,
    tokenizer: str | None = None,
    trust_remote_code: bool = False,
) -> Path:
    """Write the model where other programs can load it: a folder for `hf` and `ollama`, a file for `gguf`.

    By default the format is `gguf` where `to` ends in .gguf, and else `hf`.
    """
    notices.start()
    if not isinstance(to, str | os.PathLike) or not str(to):
        raise UserError(f"--to is {to!r}. Give the folder or the file to write.")
    check_types(optional(PATH), tokenizer=tokenizer)
    target = Path(to).expanduser()
    if format is None:
        format = "gguf" if target.suffix.lower() == ".gguf" else "hf"
    if format not in _DTYPES_OF_FORMAT:
        raise UserError(f"--format is {format!r}. Give hf, gguf or ollama.")
    dtype_name = _DTYPE_ALIASES.get(dtype.lower(), dtype.lower())
    if dtype_name not in _DTYPES_OF_FORMAT[format]:
        raise UserError(f"--dtype is {dtype!r}. Give f32, f16 or bf16; or with --format gguf, q8_0.")
    if format != "hf" and (verify or shard_size):
        raise UserError("--verify and --shard-size apply only to --format hf. Leave them out.")

    destination = Path(os.path.realpath(target))  # a link is written through
    remove_unfinished(destination.parent, of=destination.name)
    if destination.is_dir():
        remove_unfinished(destination, of=destination.name)
    fills_empty_folder = format != "gguf" and destination.is_dir() and not any(destination.iterdir())
    if os.path.lexists(destination) and not fills_empty_folder:
        raise UserError(f"{target} exists already. Choose another --to, or remove it first.")

    saved = find_model(model, trusted=trust_remote_code).with_tokenizer(tokenizer)
    if format == "gguf":
        export_gguf(saved, destination, dtype_name)
    elif format == "ollama":
        export_ollama(saved, destination, dtype_name)
        console.say(f"Next: ollama create NAME -f {quote(str(target / MODELFILE))}")
    else:
        shard_bytes = shard_size or DEFAULT_SHARD_BYTES
        export_hf(saved, destination, dtype=dtype_name, shard_bytes=shard_bytes, verify=verify)
    return target
