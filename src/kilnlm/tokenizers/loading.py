"""From the value of `--tokenizer` to a tokenizer: built in, in a folder or a file, or on the Hub."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import tokenizers

from kilnlm.runtime import notices
from kilnlm.runtime.errors import UserError, did_you_mean, first_line
from kilnlm.tokenizers.added_tokens import drop_special_tokens_beyond, unmark_ordinary_tokens
from kilnlm.tokenizers.base import Tokenizer
from kilnlm.tokenizers.bits import BitTokenizer
from kilnlm.tokenizers.byte_level import BYTE_VOCAB_LIMIT, byt5, plain_bytes
from kilnlm.tokenizers.chat_template import has_chat_template
from kilnlm.tokenizers.chatml import with_chat_template
from kilnlm.tokenizers.json_tokenizer import JsonTokenizer
from kilnlm.tokenizers.special_tokens import find_special_token_ids
from kilnlm.tokenizers.through_transformers import (
    ADDED_TOKENS_FILE,
    OLDER_VOCABULARY_FILES,
    TOKENIZER_FILE,
    added_tokens,
    complete,
    older_vocabulary_files,
    probe_ids,
)
from kilnlm.tokenizers.tokenizer_config import (
    DEFAULT_TEMPLATE_FILE,
    NAMED_TEMPLATE_FILES,
    SPECIAL_TOKENS_MAP,
    TOKENIZER_CONFIG,
    Configs,
    is_plain_copy,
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


def load_tokenizer(spec: str, model_vocab_size: int | None = None) -> Tokenizer:
    """A built-in tokenizer by name, or the one in a folder, a file or a Hub repository.

    A folder or a repository is read as transformers reads it. A JSON file, also `ORG/NAME/tokenizer.json` on the
    Hub, is read as it is written. Special tokens from `model_vocab_size` on are left out.
    """
    if spec in BUILT_IN:
        return BUILT_IN[spec]()
    path = os.path.expanduser(spec)  # noqa: PTH111  # unlike pathlib, these three take any string
    if os.path.isdir(path):  # noqa: PTH112
        return _load_folder(Path(path), spec, model_vocab_size)
    if os.path.isfile(path):  # noqa: PTH113
        return _load_file(Path(path), spec, model_vocab_size)
    repository = _hub_repository(spec)
    if repository is None:
        raise UserError(f"There is no tokenizer at {spec!r}.{did_you_mean(spec, BUILT_IN)} {_ADVICE}")
    folder = _download_from_hub(repository)
    if repository == spec:
        return _load_folder(folder, spec, model_vocab_size)
    if not (folder / TOKENIZER_FILE).is_file():
        raise UserError(f"{repository} holds no {TOKENIZER_FILE}. {_ADVICE}")
    return _load_file(folder / TOKENIZER_FILE, spec, model_vocab_size)


def _hub_repository(spec: str) -> str | None:
    """For what is no local file or folder. `runs/typo/tokenizer.json` is meant as a path where `runs` exists."""
    name = spec.removesuffix(f"/{TOKENIZER_FILE}")
    if not is_hub_name(name) or name.endswith(".json"):
        return None
    return None if name != spec and Path(name.partition("/")[0]).exists() else name


def _load_folder(folder: Path, spec: str, model_vocab_size: int | None) -> Tokenizer:
    if not has_tokenizer(folder):
        raise UserError(f"{spec} holds no {TOKENIZER_FILE}, vocab.json or SentencePiece model. {_ADVICE}")
    if BitTokenizer.is_saved_in(folder):
        return BitTokenizer()
    path = folder / TOKENIZER_FILE
    configs = read_configs(folder)
    chat_templates = read_chat_templates(folder, configs)
    written = _read_backend(path) if path.is_file() else None
    backend, configs = complete(folder, written, configs)
    departs = written is not None and backend is not written and probe_ids(backend) != probe_ids(written)
    tokenizer = _assemble(backend, configs, chat_templates, spec, model_vocab_size)
    tokenizer.departs_from_file = departs
    return tokenizer


def _load_file(path: Path, spec: str, model_vocab_size: int | None) -> Tokenizer:
    if path in older_vocabulary_files(path.parent):  # it is one of several files
        return _load_folder(path.parent, spec, model_vocab_size)
    if path.name != TOKENIZER_FILE:  # the config files beside it may belong to another tokenizer
        return _assemble(_read_backend(path), {}, {}, spec, model_vocab_size)
    configs = read_configs(path.parent)
    chat_templates = read_chat_templates(path.parent, configs)
    return _assemble(_read_backend(path), configs, chat_templates, spec, model_vocab_size)


def _read_backend(path: Path) -> tokenizers.Tokenizer:
    try:
        return tokenizers.Tokenizer.from_file(str(path))
    except Exception as error:  # the library raises nothing narrower
        raise UserError(
            f"{path} is not a readable {TOKENIZER_FILE}: {first_line(error)}. Restore the file. {_ADVICE}"
        ) from None


def _assemble(
    backend: tokenizers.Tokenizer,
    configs: Configs,
    chat_templates: dict[str, str],
    spec: str,
    model_vocab_size: int | None,
) -> JsonTokenizer:
    is_as_trained = is_plain_copy(configs)  # a run's ids must not change
    backend, configs = drop_special_tokens_beyond(model_vocab_size, backend, configs)
    special = find_special_token_ids(backend, configs, spec)
    if not is_as_trained:
        backend = unmark_ordinary_tokens(backend, special[:3])
    tokenizer = JsonTokenizer(backend, eos_id=special.eos_id, bos_id=special.bos_id, pad_id=special.pad_id)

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
    file = path / TOKENIZER_FILE if path.is_dir() else path
    has_json = file.is_file() and file not in older_vocabulary_files(file.parent)
    try:
        original = load_tokenizer(str(path))
        if original.fingerprint == tokenizer.fingerprint:
            return True
        is_extended = isinstance(original, JsonTokenizer) and has_chat_template(tokenizer)
        if is_extended and with_chat_template(original, add_bos=False).fingerprint == tokenizer.fingerprint:
            return True
        is_same = False
    except UserError:  # it needs a package that is not installed here, and the run has its own copy
        is_same = True
    if has_json and isinstance(tokenizer, JsonTokenizer):
        is_same = _read_backend(file).get_vocab().items() <= tokenizer.vocabulary().items()
    if is_same:
        notices.note(
            f"The tokenizer in {path} reads differently than when the run began, so the run's copy is used."
        )
    return is_same


def is_available_offline(spec: str) -> bool:
    """Whether loading needs no network."""
    repository = None if spec in BUILT_IN else _hub_repository(spec)
    return repository is None or Path(spec).exists() or _find_in_hub_cache(repository) is not None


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
        try:
            hub.get_hf_file_metadata(
                hub.hf_hub_url(name, DEFAULT_TEMPLATE_FILE), timeout=_HUB_TIMEOUT_SECONDS
            )
        except hub.errors.HfHubHTTPError:  # any answer will do: a mirror's 404 may lack the Hub's error code
            if cached and (cached / "config.json").is_file():  # nothing is missing
                return cached
        patterns = [*TOKENIZER_FILES, "config.json", "generation_config.json"]
        folder = Path(hub.snapshot_download(name, allow_patterns=patterns))
        # The cache keeps a commit in a folder of its name.
        with suppress(hub.errors.HfHubHTTPError, hub.errors.EntryNotFoundError):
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
