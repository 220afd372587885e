"""From what the user typed to a tokenizer."""

import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import tokenizers

from kilnlm.runtime.errors import UserError, did_you_mean, first_line
from kilnlm.tokenizers.base import Tokenizer
from kilnlm.tokenizers.bits import BitTokenizer
from kilnlm.tokenizers.byte_level import byt5, plain_bytes
from kilnlm.tokenizers.json_tokenizer import JsonTokenizer
from kilnlm.tokenizers.special import DECLARING_FILES, find_marks

BUILT_IN: dict[str, Callable[[], Tokenizer]] = {"bytes": plain_bytes, "byt5": byt5, "bits": BitTokenizer}

_FILE = "tokenizer.json"
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_HUB_TIMEOUT_SECONDS = 10
_CHOICES = f"Give --tokenizer one of: bpe:N, {', '.join(BUILT_IN)}, a Hub name, a folder or a {_FILE}."


def has_tokenizer(folder: Path) -> bool:
    return (folder / _FILE).is_file() or BitTokenizer.is_in(folder)


def load_tokenizer(spec: str) -> Tokenizer:
    """A built-in tokenizer by name, or the one in a folder, a file or a Hub repository."""
    if spec in BUILT_IN:
        return BUILT_IN[spec]()
    path = Path(spec).expanduser()
    if spec and path.is_dir():
        if not has_tokenizer(path):
            raise UserError(
                f"{path} holds no {_FILE}. If it holds a tokenizer in an older format, load and save it once "
                f"with transformers' AutoTokenizer. {_CHOICES}"
            )
        if BitTokenizer.is_in(path):
            return BitTokenizer()
        path /= _FILE
    elif not path.is_file():
        if not _HUB_NAME.fullmatch(spec) or path.suffix == ".json":
            raise UserError(f"There is no tokenizer at {spec!r}. {_CHOICES}")
        path = _from_hub(spec)
    try:
        backend = tokenizers.Tokenizer.from_file(str(path))
    except Exception as error:  # the library raises nothing narrower
        raise UserError(f"{path} is not a readable {_FILE}: {first_line(error)}. {_CHOICES}") from None
    loaded = JsonTokenizer(backend, **find_marks(backend, path.parent if path.name == _FILE else None, spec))
    for plain in (
        (plain_bytes(), byt5()) if loaded.vocab_size < 512 else ()
    ):  # saved bytes keep their shortcut
        if all(getattr(plain, key) == getattr(loaded, key) for key in ("fingerprint", "bos_id", "pad_id")):
            return plain
    return loaded


def is_at_hand(spec: str) -> bool:
    """Whether loading needs no network."""
    if spec in BUILT_IN or Path(spec).expanduser().exists() or not _HUB_NAME.fullmatch(spec):
        return True
    from huggingface_hub import try_to_load_from_cache

    return isinstance(try_to_load_from_cache(spec, _FILE), str)


def _from_hub(name: str) -> Path:
    import huggingface_hub as hub

    cached, settings = (hub.try_to_load_from_cache(name, file) for file in (_FILE, DECLARING_FILES[0]))
    if isinstance(cached, str) and settings is not None:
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
            f"HF_TOKEN if it is private or gated. {_CHOICES}"
        ) from None
    for file in DECLARING_FILES:
        with suppress(hub.errors.EntryNotFoundError, hub.errors.LocalEntryNotFoundError):
            hub.hf_hub_download(name, file, revision=path.parent.name)
    return path
