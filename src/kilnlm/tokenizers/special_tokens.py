"""Which ids a loaded tokenizer uses for EOS, BOS and padding. A tokenizer.json does not say."""

from typing import Literal, NamedTuple

import tokenizers

from kilnlm.runtime import notices
from kilnlm.tokenizers.added_tokens import ids_around_a_text
from kilnlm.tokenizers.byte_level import END_OF_TEXT
from kilnlm.tokenizers.json_tokenizer import is_bracketed, list_special_tokens
from kilnlm.tokenizers.tokenizer_config import TOKENIZER_CONFIG, Configs

_Role = Literal["eos", "bos", "pad"]

# In lower case, and in order of preference.
_USUAL_NAMES = {
    "eos": ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "<|eos|>", "[eos]", "<end>", "[sep]"),
    "bos": ("<|begin_of_text|>", "<|startoftext|>", "<s>", "<bos>", "<|bos|>", "[bos]", "[cls]"),
    "pad": ("<pad>", "<|pad|>", "[pad]"),
}
_NEVER_EOS = ("<unk>", "[unk]", "<|unk|>", "<mask>", "[mask]", *_USUAL_NAMES["bos"], *_USUAL_NAMES["pad"])


class SpecialTokenIds(NamedTuple):
    eos_id: int
    bos_id: int | None
    pad_id: int | None
    adds_bos: bool
    adds_eos: bool


def find_special_token_ids(
    backend: tokenizers.Tokenizer, configs: Configs, tokenizer_name: str
) -> SpecialTokenIds:
    """As the config files declare them, or else by their usual names. A missing EOS is added to `backend`."""
    before, after = ids_around_a_text(backend)
    special_ids = {token.lower(): token_id for token_id, token in list_special_tokens(backend).items()}

    def find(role: _Role) -> int | None:
        declared_id = _find_declared_id(backend, configs, role, tokenizer_name)
        # An explicit null says that there is no such token. EOS is needed all the same, to end documents.
        is_declared_absent = configs.get(TOKENIZER_CONFIG, {}).get(f"{role}_token", "") is None
        if is_declared_absent and role != "eos":
            return None
        if declared_id is not None:
            return declared_id
        return next((special_ids[name] for name in _USUAL_NAMES[role] if name in special_ids), None)

    eos_id = find("eos")
    bos_id = find("bos")
    if len(before) == 1:  # whatever its name, this is the token that the model expects first
        bos_id = before[0]
    pad_id = find("pad")
    if eos_id is None:
        eos_id = _choose_or_add_eos(backend, configs, special_ids, tokenizer_name)
    if len(before) > 1 or after not in ([], [eos_id]):
        notices.warn(
            f"The tokenizer {tokenizer_name} puts the ids {before} before a text and {after} after it. kilnlm adds "
            "one BOS and one EOS at most, so write the others into the text, and set data.parse_special_tokens."
        )
    adds_bos = len(before) == 1
    if configs.get(TOKENIZER_CONFIG, {}).get("add_bos_token", adds_bos) not in (adds_bos, None):
        notices.warn(
            f"In the tokenizer {tokenizer_name}, add_bos_token in {TOKENIZER_CONFIG} disagrees with the "
            f"post-processor, by which BOS is {'' if adds_bos else 'not '}added. data.marks settles it for a run."
        )
    return SpecialTokenIds(eos_id, bos_id, pad_id, adds_bos, after == [eos_id])


def _find_ordinary_eos(backend: tokenizers.Tokenizer, configs: Configs) -> int | None:
    """A model may stop at a token that is text too, such as a line break."""
    for config in configs.values():
        declared = config.get("eos_token_id")
        token_id = _look_up_id(backend, declared[0] if isinstance(declared, list) and declared else declared)
        if token_id is not None:
            return token_id
    return None


def _choose_or_add_eos(
    backend: tokenizers.Tokenizer, configs: Configs, special_ids: dict[str, int], tokenizer_name: str
) -> int:
    if len(special_ids) == 1:
        only_token = next(iter(special_ids))
        if only_token not in _NEVER_EOS:
            return special_ids[only_token]
    eos_id = _find_ordinary_eos(backend, configs)
    if eos_id is not None:
        notices.note(
            f"The tokenizer {tokenizer_name} names no EOS, so the model's eos_token_id is taken: {eos_id}, the "
            f"ordinary token {backend.id_to_token(eos_id)!r}. To choose another, set eos_token in {TOKENIZER_CONFIG}."
        )
        return eos_id
    action = "added" if backend.token_to_id(END_OF_TEXT) is None else "taken"
    backend.add_special_tokens([END_OF_TEXT])
    eos_id = backend.token_to_id(END_OF_TEXT)
    assert eos_id is not None
    notices.note(
        f"The tokenizer {tokenizer_name} names no EOS, so {END_OF_TEXT} was {action} as id {eos_id}."
    )
    return eos_id


def _find_declared_id(
    backend: tokenizers.Tokenizer, configs: Configs, role: _Role, tokenizer_name: str
) -> int | None:
    """The first declaration that is in the vocabulary. Warns of those that are not, or that disagree."""
    chosen_id = chosen_file = None
    for file, config in configs.items():
        # A token's string, an AddedToken as a dict, an id, or a list of ids.
        declared = config.get(f"{role}_token", config.get(f"{role}_token_id"))
        if isinstance(declared, dict):
            declared = declared.get("content")
        if declared is None or declared == -1:  # old configs write -1 for "none"
            continue
        candidates = [
            _look_up_id(backend, item) for item in (declared if isinstance(declared, list) else [declared])
        ]
        token_ids = [token_id for token_id in candidates if token_id is not None]
        is_models_id = file != TOKENIZER_CONFIG and f"{role}_token" not in config
        if not token_ids:
            notices.warn(
                f"{file} of {tokenizer_name} gives {declared!r} as {role.upper()}, which is not in the vocabulary."
            )
        elif chosen_id is None and is_models_id and _is_ordinary_text(backend, token_ids[0]):
            continue  # most likely a model class's default, such as Llama's 1 and 2, beside another tokenizer
        elif chosen_id is None:
            chosen_id = token_ids[0]
            chosen_file = file
        elif chosen_id not in token_ids:
            notices.warn(
                f"The files of {tokenizer_name} disagree on {role.upper()}: {chosen_file} gives id {chosen_id} and "
                f"{file} gives {token_ids[0]}. Using {chosen_id}; make them agree to end this warning."
            )
    return chosen_id


def _is_ordinary_text(backend: tokenizers.Tokenizer, token_id: int) -> bool:
    return not is_bracketed(backend.id_to_token(token_id) or "") and token_id not in list_special_tokens(
        backend
    )


def _look_up_id(backend: tokenizers.Tokenizer, token_or_id: object) -> int | None:
    """None unless it is in the vocabulary."""
    if isinstance(token_or_id, str):
        return backend.token_to_id(token_or_id)
    if not isinstance(token_or_id, int) or not 0 <= token_or_id < 2**32:  # the library takes a uint32
        return None
    return None if backend.id_to_token(token_or_id) is None else token_or_id
