"""From the value of `--tokenizer` to a tokenizer: built in, in a folder or a file, or on the Hub."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import tokenizers

from kilnlm.runtime import notices
from kilnlm.runtime.errors import UserError, did_you_mean, first_line
from kilnlm.tokenizers.base import Tokenizer
from kilnlm.tokenizers.bits import BitTokenizer
from kilnlm.tokenizers.byte_level import BYTE_VOCAB_LIMIT, byt5, plain_bytes
from kilnlm.tokenizers.json_tokenizer import JsonTokenizer
from kilnlm.tokenizers.special_tokens import find_special_token_ids
from kilnlm.tokenizers.through_transformers import (
    ADDED_TOKENS_FILE,
    OLDER_VOCABULARY_FILES,
    TOKENIZER_FILE,
    added_tokens,
    complete,
    older_vocabulary_files,
)
from kilnlm.tokenizers.tokenizer_config import (
    DEFAULT_TEMPLATE_FILE,
    NAMED_TEMPLATE_FILES,
    SPECIAL_TOKENS_MAP,
    TOKENIZER_CONFIG,
    Configs,
    read_chat_templates,
    read_configs,
    settings_to_keep,
)

BUILT_IN: dict[str, Callable[[], Tokenizer]] = {"bytes": plain_bytes, "byt5": byt5, "bits": BitTokenizer}

TOKENIZER_FILES = (
    TOKENIZER_FILE,
    TOKENIZER_CONFIG,
    SPECIAL_TOKENS_MAP,
    ADDED_TOKENS_FILE,
    *OLDER_VOCABULARY_FILES,
    "merges.txt",
    DEFAULT_TEMPLATE_FILE,
    NAMED_TEMPLATE_FILES,
)
"""Patterns for all the files that a tokenizer may consist of."""

# The Hub's rule: each part has at most 96 characters, a word character at each end, and no `--` or `..`.
_HUB_NAME = re.compile(r"(?!.*(--|\.\.|\.git$))(\w([\w.-]{0,94}\w)?/)?\w([\w.-]{0,94}\w)?", re.ASCII)
_HUB_TIMEOUT_SECONDS = 10
_ADVICE = (
    f"Give --tokenizer one of: bpe:N, {', '.join(BUILT_IN)}, a Hub name, a folder or a {TOKENIZER_FILE}."
)


def is_hub_name(name: str) -> bool:
    return bool(_HUB_NAME.fullmatch(name))


def has_tokenizer(folder: Path) -> bool:
    has_vocabulary = (folder / TOKENIZER_FILE).is_file() or bool(older_vocabulary_files(folder))
    return has_vocabulary or BitTokenizer.is_saved_in(folder)


def load_tokenizer(spec: str) -> Tokenizer:
    """A built-in tokenizer by name, or the one in a folder, a file or a Hub repository.

    A folder or a repository is read as transformers reads it. A JSON file is read as it is written.
    """
    if spec in BUILT_IN:
        return BUILT_IN[spec]()
    path = os.path.expanduser(spec)  # noqa: PTH111  # unlike pathlib, these three take any string
    if os.path.isdir(path):  # noqa: PTH112
        return _load_folder(Path(path), spec)
    if os.path.isfile(path):  # noqa: PTH113
        return _load_file(Path(path), spec)
    if not is_hub_name(spec) or spec.endswith(".json"):
        raise UserError(f"There is no tokenizer at {spec!r}.{did_you_mean(spec, BUILT_IN)} {_ADVICE}")
    return _load_folder(_download_from_hub(spec), spec)


def _load_folder(folder: Path, spec: str) -> Tokenizer:
    if not has_tokenizer(folder):
        raise UserError(f"{spec} holds no {TOKENIZER_FILE}, vocab.json or SentencePiece model. {_ADVICE}")
    if BitTokenizer.is_saved_in(folder):
        return BitTokenizer()
    path = folder / TOKENIZER_FILE
    configs = read_configs(folder)
    chat_templates = read_chat_templates(folder, configs)
    backend, configs = complete(folder, _read_backend(path) if path.is_file() else None, configs)
    return _assemble(backend, configs, chat_templates, spec)


def _load_file(path: Path, spec: str) -> Tokenizer:
    if path in older_vocabulary_files(path.parent):  # it is one of several files
        return _load_folder(path.parent, spec)
    if path.name != TOKENIZER_FILE:  # the config files beside it may belong to another tokenizer
        return _assemble(_read_backend(path), {}, {}, spec)
    configs = read_configs(path.parent)
    return _assemble(_read_backend(path), configs, read_chat_templates(path.parent, configs), spec)


def _read_backend(path: Path) -> tokenizers.Tokenizer:
    try:
        return tokenizers.Tokenizer.from_file(str(path))
    except Exception as error:  # the library raises nothing narrower
        raise UserError(
            f"{path} is not a readable {TOKENIZER_FILE}: {first_line(error)}. Restore the file. {_ADVICE}"
        ) from None


def _assemble(
    backend: tokenizers.Tokenizer, configs: Configs, chat_templates: dict[str, str], spec: str
) -> Tokenizer:
    special = find_special_token_ids(backend, configs, spec)
    tokenizer = JsonTokenizer(
        backend,
        eos_id=special.eos_id,
        bos_id=special.bos_id,
        pad_id=special.pad_id,
        eos_is_text=special.eos_is_text,
    )

    # A byte tokenizer that was saved gets its faster encoder back.
    if tokenizer.vocab_size < BYTE_VOCAB_LIMIT:
        for built_in in (plain_bytes(), byt5()):
            same_roles = (built_in.eos_id, built_in.bos_id, built_in.pad_id) == special[:3]
            if built_in.fingerprint == tokenizer.fingerprint and same_roles:
                tokenizer = built_in

    tokenizer.adds_bos = special.adds_bos
    tokenizer.adds_eos = special.adds_eos
    tokenizer.chat_templates = chat_templates
    config = configs.get(SPECIAL_TOKENS_MAP, {}) | configs.get(TOKENIZER_CONFIG, {})
    tokenizer.settings = settings_to_keep(config, added_tokens(backend))
    return tokenizer


def is_source_of(path: Path, tokenizer: Tokenizer) -> bool:
    """Whether a local file or folder still holds the tokenizer that a run once read from it.

    Another release of kilnlm or of transformers may build other rules around the same tokenizer.json, so the same
    vocabulary is enough.
    """
    if load_tokenizer(str(path)).fingerprint == tokenizer.fingerprint:
        return True
    file = path / TOKENIZER_FILE if path.is_dir() else path
    if file.name != TOKENIZER_FILE or not file.is_file() or not isinstance(tokenizer, JsonTokenizer):
        return False
    has_same_vocabulary = _read_backend(file).get_vocab().items() <= tokenizer.vocabulary().items()
    if has_same_vocabulary:
        notices.note(
            f"The tokenizer in {path} reads differently than when the run began, so the run's copy is used."
        )
    return has_same_vocabulary


def is_available_offline(spec: str) -> bool:
    """Whether loading needs no network."""
    if spec in BUILT_IN or not is_hub_name(spec) or Path(spec).exists():
        return True
    return _find_in_hub_cache(spec) is not None


def _find_in_hub_cache(name: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    for file in (TOKENIZER_FILE, TOKENIZER_CONFIG):
        cached = try_to_load_from_cache(name, file)
        if isinstance(cached, str) and has_tokenizer(Path(cached).parent):
            return Path(cached).parent
    return None


def _download_from_hub(name: str) -> Path:
    """The repository's folder in the Hub's local cache, with the tokenizer's files and the model's configs."""
    import huggingface_hub as hub

    cached = _find_in_hub_cache(name)
    # The template is asked for last. This is not None where it is cached, and where it is known to be absent.
    if cached and hub.try_to_load_from_cache(name, DEFAULT_TEMPLATE_FILE) is not None:
        return cached
    try:
        # A download retries for half a minute where there is no network; this asks once.
        with suppress(hub.errors.EntryNotFoundError):
            hub.get_hf_file_metadata(hub.hf_hub_url(name, TOKENIZER_FILE), timeout=_HUB_TIMEOUT_SECONDS)
        patterns = [*TOKENIZER_FILES, "config.json", "generation_config.json"]
        folder = Path(hub.snapshot_download(name, allow_patterns=patterns))
        with suppress(hub.errors.EntryNotFoundError):  # the cache keeps a commit in a folder of its name
            hub.hf_hub_download(name, DEFAULT_TEMPLATE_FILE, revision=folder.name)
    except Exception as error:  # the HTTP library, and so the errors, differ between the client's releases
        if cached:
            return cached
        raise UserError(
            f"The tokenizer {name} is no local file or folder, and the Hub did not supply it: "
            f"{first_line(error)}.{did_you_mean(name, BUILT_IN)} Check the name and the network, and set "
            f"HF_TOKEN if it is private or gated. {_ADVICE}"
        ) from None
    return folder
