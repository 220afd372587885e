"""The weight files of a model folder, and for weights that kilnlm does not read, the command that converts them."""

from pathlib import Path
from typing import NoReturn

from kilnlm.runtime.errors import UserError
from kilnlm.runtime.files import read_json
from kilnlm.runtime.system.terminal import quote
from kilnlm.runtime.tensors import TensorFiles
from kilnlm.tokenizers import has_tokenizer

WEIGHTS_FILE = "model.safetensors"
WEIGHTS_INDEX_FILE = "model.safetensors.index.json"
ADAPTER_CONFIG_FILE = "adapter_config.json"


def open_weights(folder: Path) -> TensorFiles | None:
    """None where it has no safetensors. As in transformers, a single file comes before an index."""
    if (folder / WEIGHTS_FILE).exists():
        return TensorFiles([folder / WEIGHTS_FILE])
    index = folder / WEIGHTS_INDEX_FILE
    if not index.exists():
        return None
    weight_map = read_json(index).get("weight_map")
    files = list(weight_map.values()) if isinstance(weight_map, dict) else []
    if not files or not all(isinstance(file, str) and file.isprintable() for file in files):
        raise UserError(f"{index} has no weight_map from tensors to file names. Restore the file.")
    # Only the last part of each name is used, so that an index cannot point outside its folder.
    return TensorFiles(folder / Path(file).name for file in sorted(set(files)))


def refuse_pickled_weights(name: str, folder: Path) -> NoReturn:
    """`name` is what the user called the model whose files are in `folder`."""
    load = f"transformers.AutoModelForCausalLM.from_pretrained({name!r})"
    command = _conversion_command(
        "transformers", load, name if has_tokenizer(folder) else None, name, "safetensors"
    )
    raise UserError(
        f"{name} has no {WEIGHTS_FILE}. Pickled weights (pytorch_model.bin) can run code and are not read. "
        f"If you trust them, convert them, and use the new folder: {command}"
    )


def refuse_adapter(name: str, folder: Path) -> NoReturn:
    base_model = read_json(folder / ADAPTER_CONFIG_FILE).get("base_model_name_or_path")
    load = f"peft.AutoPeftModelForCausalLM.from_pretrained({name!r}).merge_and_unload()"
    tokenizer = name if has_tokenizer(folder) else base_model
    command = _conversion_command("peft, transformers", load, tokenizer, name, "merged")
    raise UserError(
        f"{name} holds a PEFT adapter ({ADAPTER_CONFIG_FILE}), and kilnlm reads whole models. "
        f"Merge it into its base model, and use the new folder: {command}"
    )


def _conversion_command(imports: str, load: str, tokenizer: str | None, name: str, suffix: str) -> str:
    save = f".save_pretrained({Path(name).name + '-' + suffix!r})"
    statements = [f"import {imports}", load + save]
    if tokenizer:
        statements.append(f"transformers.AutoTokenizer.from_pretrained({tokenizer!r}){save}")
    code = "; ".join(statements)
    is_plain = not any(character in code for character in '"$`\\!')  # to a shell, between double quotes
    return f'python -c "{code}"' if is_plain else f"python -c {quote(code)}"
