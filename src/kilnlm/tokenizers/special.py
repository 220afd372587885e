"""Which ids a tokenizer uses for EOS, BOS and padding."""

from pathlib import Path
from typing import Any

import tokenizers

from kilnlm.runtime import console
from kilnlm.runtime.files import read_json
from kilnlm.tokenizers.byte_level import END_OF_TEXT
from kilnlm.tokenizers.json_tokenizer import special_tokens

# In order of authority.
DECLARING_FILES = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "config.json",
    "generation_config.json",
)
_USUAL_NAMES = {
    "eos": ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "<|eos|>", "[eos]", "<end>", "[sep]"),
    "bos": ("<|begin_of_text|>", "<|startoftext|>", "<s>", "<bos>", "<|bos|>", "[bos]", "[cls]"),
    "pad": ("<pad>", "<|pad|>", "[pad]"),
}
_OTHER_ROLES = ("<unk>", "[unk]", "<|unk|>", "<mask>", "[mask]", *_USUAL_NAMES["bos"], *_USUAL_NAMES["pad"])


def find_marks(backend: tokenizers.Tokenizer, folder: Path | None, name: str) -> dict[str, Any]:
    """`eos_id`, `bos_id` and `pad_id`, as the files in `folder` declare them. Adds a missing EOS."""
    files = {
        file: read_json(folder / file) for file in DECLARING_FILES if folder and (folder / file).is_file()
    }
    special = {token.lower(): index for index, token in special_tokens(backend).items()}
    marks: dict[str, int | None] = {}
    for role, usual in _USUAL_NAMES.items():
        marks[role] = _declared(backend, files, role, name)
        if role != "eos" and files.get(DECLARING_FILES[0], {}).get(f"{role}_token", "") is None:
            marks[role] = None  # declared to be absent
        elif marks[role] is None:
            marks[role] = next((special[token] for token in usual if token in special), None)
    if marks["eos"] is None and len(special) == 1 and next(iter(special)) not in _OTHER_ROLES:
        (marks["eos"],) = special.values()
    if marks["eos"] is None:
        known = backend.token_to_id(END_OF_TEXT) is not None
        backend.add_special_tokens([END_OF_TEXT])
        marks["eos"] = backend.token_to_id(END_OF_TEXT)
        console.say(
            f"The tokenizer {name} names no EOS, so {END_OF_TEXT} was {'taken' if known else 'added'} "
            f"as id {marks['eos']}."
        )
    return {f"{role}_id": index for role, index in marks.items()}


def _declared(
    backend: tokenizers.Tokenizer, files: dict[str, dict[str, Any]], role: str, name: str
) -> int | None:
    chosen: tuple[str, int] | None = None
    for file, settings in files.items():
        value = settings.get(f"{role}_token", settings.get(f"{role}_token_id"))
        value = value.get("content") if isinstance(value, dict) else value
        if value is None or value == -1:  # old configs write -1 for "none"
            continue
        ids = [_id_of(backend, one) for one in (value if isinstance(value, list) else [value])]
        known = [index for index in ids if index is not None]
        if not known:
            console.warn(
                f"{file} of {name} gives {value!r} as {role.upper()}, which is not in the vocabulary."
            )
        elif chosen is None:
            chosen = file, known[0]
        elif chosen[1] not in known:
            console.warn(
                f"The files of {name} disagree on {role.upper()}: {chosen[0]} gives id {chosen[1]} and "
                f"{file} gives {known[0]}. Using {chosen[1]}; make them agree to end this warning."
            )
    return chosen[1] if chosen else None


def _id_of(backend: tokenizers.Tokenizer, value: object) -> int | None:
    if isinstance(value, str):
        return backend.token_to_id(value)
    known = isinstance(value, int) and 0 <= value < 2**32 and backend.id_to_token(value) is not None
    return value if known and isinstance(value, int) else None
