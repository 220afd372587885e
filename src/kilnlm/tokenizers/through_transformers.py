"""Another program's tokenizer, as transformers builds it from whichever files its folder holds."""

import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import tokenizers

from kilnlm.runtime import notices
from kilnlm.runtime.errors import UserError, first_line, require
from kilnlm.runtime.files import read_json
from kilnlm.tokenizers.added_tokens import drop_special_tokens_beyond
from kilnlm.tokenizers.base import Tokenizer
from kilnlm.tokenizers.tokenizer_config import (
    SPECIAL_TOKENS_MAP,
    TOKENIZER_CONFIG,
    Configs,
    named_tokens,
)

TOKENIZER_FILE = "tokenizer.json"
ADDED_TOKENS_FILE = "added_tokens.json"
OLDER_VOCABULARY_FILES = ("vocab.json", "vocab.txt", "*.model", "*.tiktoken")
PROBE_TEXT = " The quick brown fox,  12345 naïve 中文 🙂\n\n    indented(x)"
"""Holds what tokenizers tend to split differently."""

_MIN_MERGED_FRACTION = 0.9  # a merge makes each token, but for a few that were put in by hand
_GPT2_SPECIAL_TOKEN = "<|endoftext|>"
_GENERIC_CLASSES = (None, "PreTrainedTokenizerFast", "TokenizersBackend")  # they run tokenizer.json as it is
# For these, transformers is known to respect a generic class. For qwen2 and others it takes the family's own.
_TYPES_THAT_KEEP_THE_CLASS = ("llama", "qwen3")
_KEYS_THAT_CHANGE_IDS = {
    "add_prefix_space",
    "legacy",
    "add_bos_token",
    "add_eos_token",
    "added_tokens_decoder",
}


def older_vocabulary_files(folder: Path) -> list[Path]:
    return [path for pattern in OLDER_VOCABULARY_FILES for path in sorted(folder.glob(pattern))]


def complete(
    folder: Path, written: tokenizers.Tokenizer | None, configs: Configs
) -> tuple[tokenizers.Tokenizer, Configs]:
    """The backend and the configs that transformers makes of a folder. `written` is its tokenizer.json.

    transformers is optional and takes seconds to import, so it is asked only where that file may not say all.
    """
    if written is None:
        files = ", ".join(path.name for path in older_vocabulary_files(folder))
        require("transformers", f"The tokenizer in {folder} ({files})")
        if any(folder.glob("*.model")):
            require("sentencepiece", f"The SentencePiece tokenizer in {folder}")
        if (folder / "vocab.json").is_file():
            _check_merges(folder)
        return _load(folder, configs, set())

    config = configs.get(TOKENIZER_CONFIG, {})
    tokenizer_class = config.get("tokenizer_class") or configs.get("config.json", {}).get("tokenizer_class")
    missing = _declared_tokens(folder, configs) - added_tokens(written)
    is_generic = tokenizer_class in _GENERIC_CLASSES and _KEYS_THAT_CHANGE_IDS.isdisjoint(config)
    if is_generic and not missing and not tokenizer_class and _is_plain_gpt2(written, configs):
        class_defaults = dict.fromkeys(("bos_token", "eos_token", "unk_token"), _GPT2_SPECIAL_TOKEN)
        return written, configs | {TOKENIZER_CONFIG: class_defaults | config}
    if is_generic and not missing and not _may_follow_the_model_type(configs, tokenizer_class):
        return written, configs
    padding = dict(named_tokens(configs.get(SPECIAL_TOKENS_MAP, {}) | config)).get("pad_token")
    unknown = sorted(token for token in missing if token != padding and written.token_to_id(token) is None)
    if unknown:
        require("transformers", f"The tokenizer in {folder}, whose {TOKENIZER_FILE} lacks {unknown[0]},")
    if find_spec("transformers") is None:
        notices.note(f"transformers is not installed, so {folder / TOKENIZER_FILE} is read as it is written.")
        return written, configs

    try:
        return _load(folder, configs, added_tokens(written))
    except UserError as error:
        notices.warn(f"{error} Until then, its {TOKENIZER_FILE} is read as it is written.")
        return written, configs


def _is_plain_gpt2(backend: tokenizers.Tokenizer, configs: Configs) -> bool:
    """The most used tokenizer of all, which transformers' GPT2Tokenizer would only build again."""
    split = backend.pre_tokenizer
    return (
        configs.get("config.json", {}).get("model_type") == "gpt2"
        and SPECIAL_TOKENS_MAP not in configs
        and isinstance(split, tokenizers.pre_tokenizers.ByteLevel)
        and split.use_regex
        and not split.add_prefix_space
        and backend.normalizer is None
        and isinstance(backend.post_processor, tokenizers.processors.ByteLevel)
        and added_tokens(backend) == {_GPT2_SPECIAL_TOKEN}
    )


def _may_follow_the_model_type(configs: Configs, tokenizer_class: str | None) -> bool:
    """A model that kilnlm trained keeps the ids of its training, whatever transformers makes of its folder."""
    model = configs.get("config.json", {})
    model_type = model.get("model_type")
    if not isinstance(model_type, str) or "kilnlm" in model or find_spec("transformers") is None:
        return False
    if tokenizer_class and model_type in _TYPES_THAT_KEEP_THE_CLASS:
        return False
    import transformers

    return model_type in transformers.CONFIG_MAPPING


def warn_if_overruled(tokenizer: Tokenizer, model_type: str) -> None:
    if is_overruled_in_transformers(tokenizer, model_type):
        notices.warn(
            f"For a {model_type} model, transformers' AutoTokenizer splits text by that family's rules, and so "
            "gives other ids than this tokenizer. Load the exported tokenizer with PreTrainedTokenizerFast, or "
            "use one of that family."
        )


def is_overruled_in_transformers(tokenizer: Tokenizer, model_type: str) -> bool:
    """For some model types, such as qwen2, transformers 5 takes only the vocabulary from a tokenizer's files."""
    import transformers

    if model_type not in transformers.CONFIG_MAPPING or tokenizer.ids_per_symbol > 1:
        return False
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        tokenizer.save(Path(folder))
        try:
            theirs = transformers.AutoTokenizer.from_pretrained(
                folder, config=transformers.AutoConfig.for_model(model_type)
            )
        except Exception:  # that family's class cannot read this kind of vocabulary
            return True
    return theirs.encode(PROBE_TEXT, add_special_tokens=False) != tokenizer.encode(PROBE_TEXT)


def added_tokens(backend: tokenizers.Tokenizer) -> set[str]:
    return {token.content for token in backend.get_added_tokens_decoder().values()}


def _check_merges(folder: Path) -> None:
    """With too few merges a BPE still runs, and cuts words into pieces that the model never saw."""
    path = folder / "merges.txt"
    if any(folder.glob("*.model")):  # some SentencePiece tokenizers keep their ids in a vocab.json
        return
    longer_tokens = sum(len(token) > 1 and token[0] not in "<[" for token in read_json(folder / "vocab.json"))
    merges = path.read_bytes().count(b"\n") if path.is_file() else 0
    if merges < _MIN_MERGED_FRACTION * longer_tokens:
        raise UserError(
            f"{path} is missing or cut short: it has {merges} lines for the {longer_tokens} merged tokens of "
            "vocab.json. Restore the file."
        )


def _numbered_tokens(folder: Path, configs: Configs) -> set[str]:
    """Those that the files beside the vocabulary give an id."""
    tokens = set(read_json(folder / ADDED_TOKENS_FILE)) if (folder / ADDED_TOKENS_FILE).is_file() else set()
    by_id = configs.get(TOKENIZER_CONFIG, {}).get("added_tokens_decoder")
    decoder = {"extra_special_tokens": by_id} if isinstance(by_id, dict) else {}
    return tokens | {token for _, token in named_tokens(decoder)}


def _declared_tokens(folder: Path, configs: Configs) -> set[str]:
    named = [named_tokens(configs.get(file, {})) for file in (TOKENIZER_CONFIG, SPECIAL_TOKENS_MAP)]
    return _numbered_tokens(folder, configs) | {token for tokens in named for _, token in tokens}


def probe_ids(backend: tokenizers.Tokenizer) -> list[int]:
    backend.no_truncation()
    backend.no_padding()
    return backend.encode(PROBE_TEXT, add_special_tokens=False).ids


def _load(folder: Path, configs: Configs, added_in_file: set[str]) -> tuple[tokenizers.Tokenizer, Configs]:
    import transformers

    files = [path.name for path in older_vocabulary_files(folder)]
    files += [file for file in ("merges.txt", ADDED_TOKENS_FILE, *configs) if (folder / file).is_file()]
    where = f"{folder} ({', '.join(files)})"
    if TOKENIZER_CONFIG not in configs:
        where += f", which has no {TOKENIZER_CONFIG}"
    try:
        theirs = transformers.AutoTokenizer.from_pretrained(str(folder), trust_remote_code=False)
    except Exception as error:  # each class and each parser fails in its own way
        raise UserError(
            f"transformers cannot load the tokenizer in {where}: {first_line(error)}. "
            "Restore those files, or give another --tokenizer."
        ) from None
    backend = getattr(theirs, "backend_tokenizer", None)
    if backend is None:
        raise UserError(
            f"The tokenizer in {where} is a {type(theirs).__name__}, which the `tokenizers` library cannot run. "
            f"Give a --tokenizer that has a {TOKENIZER_FILE}."
        )
    # transformers 5 answers a file that its class does not read with a vocabulary of the special tokens alone.
    if backend.get_vocab(with_added_tokens=False).keys() <= added_tokens(backend):
        raise UserError(
            f"transformers finds no vocabulary for a {type(theirs).__name__} in {where}. "
            f"Restore those files, or correct tokenizer_class in {TOKENIZER_CONFIG}."
        )
    others = {file: config for file, config in configs.items() if file != SPECIAL_TOKENS_MAP}
    resolved = others.pop(TOKENIZER_CONFIG, {}) | _special_tokens(theirs)
    # transformers appends each named token that has no id, such as its class's defaults, even past the embedding.
    return drop_special_tokens_beyond(
        configs.get("config.json", {}).get("vocab_size"),
        backend,
        {TOKENIZER_CONFIG: resolved, **others},
        keep=added_in_file | _numbered_tokens(folder, configs),
    )


def _special_tokens(theirs: Any) -> dict[str, Any]:
    """With the defaults of its class, such as GPT-2's `<|endoftext|>`."""
    by_name = {name: token for name, token in theirs.special_tokens_map.items() if isinstance(token, str)}
    unnamed = [token for token in theirs.all_special_tokens if token not in by_name.values()]
    return by_name | {"additional_special_tokens": unnamed, "extra_special_tokens": None}
