"""From the value of `--tokenizer` to a tokenizer: built in, in a folder or a file, or on the Hub."""

import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import tokenizers

from kilnlm.runtime.errors import UserError, did_you_mean, first_line
from kilnlm.tokenizers.base import Tokenizer
from kilnlm.tokenizers.bits import BitTokenizer
from kilnlm.tokenizers.byte_level import BYTE_VOCAB_LIMIT, byt5, plain_bytes
from kilnlm.tokenizers.json_tokenizer import JsonTokenizer
from kilnlm.tokenizers.special_tokens import CONFIG_FILES, TOKENIZER_CONFIG, find_special_token_ids

BUILT_IN: dict[str, Callable[[], Tokenizer]] = {"bytes": plain_bytes, "byt5": byt5, "bits": BitTokenizer}

_FILE = "tokenizer.json"
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_HUB_TIMEOUT_SECONDS = 10
_ADVICE = f"Give --tokenizer one of: bpe:N, {', '.join(BUILT_IN)}, a Hub name, a folder or a {_FILE}."


def has_tokenizer(folder: Path) -> bool:
    return (folder / _FILE).is_file() or BitTokenizer.is_saved_in(folder)


def load_tokenizer(spec: str) -> Tokenizer:
    """A built-in tokenizer by name, or the one in a folder, a file or a Hub repository."""
    if spec in BUILT_IN:
        return BUILT_IN[spec]()
    path = Path(spec).expanduser()
    if spec and path.is_dir():
        if not has_tokenizer(path):
            raise UserError(
                f"{path} holds no {_FILE}. If it holds a tokenizer in an older format, load and save it once "
                f"with transformers' AutoTokenizer. {_ADVICE}"
            )
        if BitTokenizer.is_saved_in(path):
            return BitTokenizer()
        path /= _FILE
    elif not path.is_file():
        if not _HUB_NAME.fullmatch(spec) or path.suffix == ".json":
            raise UserError(f"There is no tokenizer at {spec!r}. {_ADVICE}")
        path = _download_from_hub(spec)
    return _load_json_tokenizer(path, spec)


def _load_json_tokenizer(path: Path, spec: str) -> Tokenizer:
    try:
        backend = tokenizers.Tokenizer.from_file(str(path))
    except Exception as error:  # the library raises nothing narrower
        raise UserError(f"{path} is not a readable {_FILE}: {first_line(error)}. {_ADVICE}") from None
    # The config files beside a file of another name may belong to another tokenizer.
    config_folder = path.parent if path.name == _FILE else None
    special = find_special_token_ids(backend, config_folder, spec)
    loaded = JsonTokenizer(backend, eos_id=special.eos_id, bos_id=special.bos_id, pad_id=special.pad_id)

    # A byte tokenizer that was saved gets its faster encoder back.
    if loaded.vocab_size < BYTE_VOCAB_LIMIT:
        for built_in in (plain_bytes(), byt5()):
            same_special_tokens = built_in.bos_id == loaded.bos_id and built_in.pad_id == loaded.pad_id
            if built_in.fingerprint == loaded.fingerprint and same_special_tokens:
                return built_in
    return loaded


def is_available_offline(spec: str) -> bool:
    """Whether loading needs no network."""
    if spec in BUILT_IN or Path(spec).expanduser().exists() or not _HUB_NAME.fullmatch(spec):
        return True
    from huggingface_hub import try_to_load_from_cache

    return isinstance(try_to_load_from_cache(spec, _FILE), str)


def _download_from_hub(name: str) -> Path:
    """The path of the tokenizer.json in the Hub's local cache, with its config files beside it."""
    import huggingface_hub as hub

    cached = hub.try_to_load_from_cache(name, _FILE)
    # Not None where the config is cached, and also where the repository is known to have none.
    config_was_fetched = hub.try_to_load_from_cache(name, TOKENIZER_CONFIG) is not None
    if isinstance(cached, str) and config_was_fetched:
        return Path(cached)
    try:
        # A download retries for half a minute where there is no network; this asks once.
        hub.get_hf_file_metadata(hub.hf_hub_url(name, _FILE), timeout=_HUB_TIMEOUT_SECONDS)
        path = Path(hub.hf_hub_download(name, _FILE))
    except Exception as error:  # the HTTP library, and so the errors, differ between the client's releases
        if isinstance(cached, str):
            return Path(cached)
        raise UserError(
            f"The tokenizer {name} is no local file or folder, and the Hub did not supply its {_FILE}: "
            f"{first_line(error)}.{did_you_mean(name, BUILT_IN)} Check the name and the network, and set "
            f"HF_TOKEN if it is private or gated. {_ADVICE}"
        ) from None
    commit = path.parent.name  # the cache keeps each commit's files in a folder of that name
    for file in CONFIG_FILES:
        with suppress(hub.errors.EntryNotFoundError, hub.errors.LocalEntryNotFoundError):
            hub.hf_hub_download(name, file, revision=commit)
    return path
