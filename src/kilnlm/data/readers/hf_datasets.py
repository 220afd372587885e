"""Hugging Face data sets: the files of one split, on the Hub or as `save_to_disk` wrote them."""

import io
import json
import os
import re
import time
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path, PurePath
from typing import IO, Any, TypeVar

from kilnlm.config.data import Source
from kilnlm.data.readers.file_input import FileInput
from kilnlm.data.readers.hub_pins import HubListing, add_pin, find_pin
from kilnlm.data.readers.reader_messages import abbreviate
from kilnlm.runtime import console, notices
from kilnlm.runtime.errors import KilnError, UserError, first_line, require
from kilnlm.runtime.files import read_json

T = TypeVar("T")

_RETRY_WAITS = (0.5, 1, 2, 4, 8, 15, 30, 60, 60, 60, 60)  # seconds; a run is worth five minutes' patience
_FIRST_TIMEOUT = 10  # seconds
_MIN_READAHEAD, _MAX_READAHEAD = 1 << 18, 1 << 23  # bytes
_ADDRESS = r"(?:hf:(?://datasets/)?)?(\w[\w.-]*(?:/\w[\w.-]*)?)(?:@([^/]+))?(?:/(.*))?"
_FILE_NAME = r"(?i).*\.(txt|md|jsonl?|[ct]sv|parquet|arrow|gz|zst|bz2|xz|bin|idx|npy|ds)"
_VALIDATION_SPLITS = ("validation", "val", "valid", "dev", "test")
_ASK_FOR_ACCESS = "Accept the data set's terms on its Hub page, and set HF_TOKEN to a token of that account."


def _choose_split(splits: Collection[str], source: Source, validation: bool) -> str:
    defaults = _VALIDATION_SPLITS if validation else ("train",)
    wanted = (source.split,) if source.split else defaults
    for split in wanted:
        if split in splits:
            if validation and not source.split and len(splits) > 1:
                notices.note(f"Using the {split} split of {source.path}. data.split chooses another.")
            return split
    slice_hint = " To use part of a split, set data.max_rows." if "[" in wanted[0] else ""
    raise UserError(
        f"{source.path} has no split {wanted[0]!r}. Its splits are: {abbreviate(sorted(splits), 30)}. "
        f"Set data.split, or `split` on this source, to one of them.{slice_hint}"
    )


def _holds(folder: Path, *names: str) -> bool:
    return all(os.path.isfile(folder / name) for name in names)  # noqa: PTH113 - pathlib's can raise


def find_saved_shards(folder: Path, source: Source, validation: bool) -> list[Path]:
    """The shards in their order, without the caches that `map` leaves. Empty for any other folder."""
    metadata = ("state.json", "dataset_info.json")
    if _holds(folder, "dataset_dict.json") or _holds(folder / "train", *metadata):
        splits = [child.name for child in folder.iterdir() if _holds(child, *metadata)]
        folder /= _choose_split(splits, source, validation)
    if not _holds(folder, *metadata):
        return []
    match read_json(folder / "state.json"):
        case {"_data_files": [{"filename": str()}, *_] as shards}:
            return [folder / shard["filename"] for shard in shards]
    raise UserError(f"{folder / 'state.json'} lists no data files. Save the data set again, with rows.")


def is_hub_source(path: str) -> bool:
    """`hf:org/name`, `hf://datasets/org/name`, or an `org/name` that cannot be a local path."""
    bare = re.fullmatch(r"(\w[\w.-]*)/\w[\w.-]*", path, re.ASCII)
    if bare:
        return not os.path.lexists(bare[1]) and not re.fullmatch(_FILE_NAME, path)
    return path.startswith("hf:")


def at_revision(source: dict[str, Any], revision: str) -> dict[str, Any]:
    """A source of a config, with the revision in its address if it is on the Hub and names none itself."""
    address = re.fullmatch(_ADDRESS, source["path"])
    if not is_hub_source(source["path"]) or not address or address[2] or source.get("revision"):
        return source
    glob = f"/{address[3]}" if address[3] else ""
    name = source.get("name") or PurePath(source["path"]).name
    return source | {"path": f"hf:{address[1]}@{revision}{glob}", "name": name}


def find_hub_inputs(source: Source, validation: bool) -> list[FileInput]:
    address = re.fullmatch(_ADDRESS, source.path)
    if not address:
        raise UserError(f"{source.path} does not name a Hub data set. Write it as hf:org/name.")
    repo, revision, glob = address[1], address[2] or source.revision, address[3] or None
    key = json.dumps([repo, revision, glob, source.hub_config, source.split, source.text_field, validation])
    if pin := find_pin(key):
        return _hub_inputs(repo, pin.commit, pin.sizes, source, pin)
    commit, sizes = _ask_hub(repo, revision, glob, source, validation)
    inputs = _hub_inputs(repo, commit, sizes, source, pin=None)
    add_pin(key, lambda: HubListing(commit, sizes, inputs[0].is_text, inputs[0].has_conversations))
    return inputs


def _ask_hub(
    repo: str, revision: str | None, glob: str | None, source: Source, validation: bool
) -> tuple[str, dict[str, int]]:
    """The commit, and its files of this split."""
    from huggingface_hub import HfApi

    try:
        # Asked first because `datasets` is slow to import, and slow to give up on an unreachable Hub.
        ask = partial(HfApi().dataset_info, repo, revision=revision, timeout=_FIRST_TIMEOUT, expand=["sha"])
        commit = str(_retry(ask, repo, fail_fast=True).sha)
        return commit, _retry(partial(_list_split, repo, commit, glob, source, validation), repo)
    except UserError:
        raise
    except Exception as error:  # the clients raise many kinds
        local = "" if source.path.startswith("hf:") else f"There is no file or folder {source.path}. "
        raise UserError(local + _HubFailure(error).explain(repo, revision)) from None


def _list_split(repo: str, commit: str, glob: str | None, source: Source, validation: bool) -> dict[str, int]:
    """The size of each file, by its path in the repository."""
    datasets = require("datasets", "Reading a Hub data set")
    # Both would go to other hosts than the Hub's endpoint.
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = datasets.config.USE_PARQUET_EXPORT = False
    datasets.disable_progress_bars()
    name = f"hf://datasets/{repo}" if os.path.lexists(repo) else repo  # else a local folder would win
    try:
        builder = datasets.load_dataset_builder(name, source.hub_config, revision=commit, data_files=glob)
    except ValueError as error:
        if _HubFailure(error).is_transient or "config" not in str(error).lower():
            raise
        configs = abbreviate(datasets.get_dataset_config_names(name, revision=commit), 30)
        problem = f"no configuration {source.hub_config!r}" if source.hub_config else "several configurations"
        raise UserError(f"{source.path} has {problem}. Set data.hub_config to one of: {configs}.") from None
    splits = {str(split): urls for split, urls in builder.config.data_files.items()}
    hub, root = _file_system(), _url(repo, commit, "")
    sizes = {}
    for url in splits["train" if glob else _choose_split(splits, source, validation)]:
        if not url.startswith(root):
            raise UserError(
                f"{source.path} keeps its files elsewhere, as {url}. Download them, and use --data."
            )
        sizes[url.removeprefix(root)] = hub.info(url)["size"]
    return sizes


def _url(repo: str, commit: str, path: str) -> str:
    return f"hf://datasets/{repo}@{commit}/{path}"


def _file_system() -> Any:
    from huggingface_hub import HfFileSystem, constants

    return HfFileSystem(endpoint=constants.ENDPOINT, token=None)


def _hub_inputs(
    repo: str, commit: str, sizes: dict[str, int], source: Source, pin: HubListing | None
) -> list[FileInput]:
    inputs, stored_kind = [], (pin.is_text, pin.has_conversations) if pin else ()
    for path, size in sizes.items():
        name, url = f"hf:{repo}/{path}", _url(repo, commit, path)
        # The URL names the commit, which pins the content and so serves as the stamp.
        inputs.append(
            FileInput(name, size, url, partial(_open_hub_file, url, name, size), source, *stored_kind)
        )
    return inputs


def _open_hub_file(url: str, name: str, size: int) -> IO[bytes]:
    open_url = partial(_file_system().open, url, size=size, block_size=_MIN_READAHEAD, cache_type="readahead")
    file = _read_from_hub(open_url, name)
    fetch_range = file.cache.fetcher

    def fetch(start: int, stop: int) -> bytes:
        cache = file.cache  # not kept in the closure, where a cycle would hold its block after `close`
        # The readahead doubles while reading is sequential, so a short run or a jump downloads little.
        cache.blocksize = min(2 * cache.blocksize, _MAX_READAHEAD) if start == cache.end else _MIN_READAHEAD
        data = _read_from_hub(partial(fetch_range, start, stop), name)
        return data[start:stop] if len(data) == size else data  # a mirror may ignore the Range header

    file.cache.fetcher = fetch
    return io.BufferedReader(file, _MIN_READAHEAD)  # fsspec is slow on small reads


def _read_from_hub(request: Callable[[], T], name: str) -> T:
    try:
        return _retry(request, name)
    except Exception as error:  # many are OSErrors, which the readers would blame on the file
        failure = _HubFailure(error)
        if failure.status in (401, 403):
            raise UserError(f"The Hub refuses {name} ({failure}). {_ASK_FOR_ACCESS}") from None
        remedy = "Run the same command again to resume, or supply other data with --data."
        if failure.status == 404:  # the history was rewritten, and the run's commit is gone
            remedy = "If a later commit holds the same data, resume with --data.revision main."
        raise KilnError(f"Cannot read {name} from the Hub ({failure}). {remedy}") from None


def _retry(request: Callable[[], T], name: str, *, fail_fast: bool = False) -> T:
    """Outlast an outage: huggingface_hub gives up on a download in half a minute, on some calls at once."""
    for attempt, wait in enumerate(_RETRY_WAITS):
        try:
            return request()
        except Exception as error:
            failure = _HubFailure(error)
            if not failure.is_transient or "OfflineModeIsEnabled" in failure.kinds:
                raise
            if failure.status == 429 or not fail_fast:  # a rate limit is always waited out
                console.say(f"The Hub failed on {name} ({failure}). Trying again.")
            elif attempt >= 2 or failure.kinds & {"TimeoutException", "Timeout"}:  # three quick tries
                raise
            time.sleep(wait)
    return request()


class _HubFailure:
    """What lies behind an error, which `datasets` and fsspec wrap in errors of their own."""

    def __init__(self, error: BaseException) -> None:
        self.error = error
        causes = [error]
        while cause := causes[-1].__cause__ or causes[-1].__context__:
            causes.append(cause)
        # By name, as huggingface_hub has been built on requests, httpx and httpx2 in turn.
        self.kinds = {kind.__name__ for cause in causes for kind in type(cause).__mro__}
        network = {"TransportError", "ConnectionError", "TimeoutError", "Timeout", "ChunkedEncodingError"}
        responses = [cause.response for cause in causes if getattr(cause, "response", None) is not None]  # type: ignore[attr-defined]
        self.status = responses[0].status_code if responses else None
        self.is_transient = bool(self.kinds & network) or self.status in (408, 429, 500, 502, 503, 504)

    def __str__(self) -> str:
        return f"HTTP {self.status}" if self.status else first_line(self.error)

    def explain(self, repo: str, revision: str | None) -> str:
        other_data = "or supply other data with --data."
        if self.is_transient:
            return f"Cannot reach the Hub for {repo} ({self}). Check the connection, {other_data}"
        if "GatedRepoError" in self.kinds or "is a gated dataset" in str(self.error):
            return f"The Hub data set {repo} is gated. {_ASK_FOR_ACCESS}"
        if "RevisionNotFoundError" in self.kinds:
            return f"The Hub data set {repo} has no revision {revision!r}. Check data.revision."
        if "RepositoryNotFoundError" in self.kinds or self.status in (401, 403):
            remedy = f"Check the name, set HF_TOKEN if it is private, {other_data}"
            return f"The Hub shows no data set {repo} ({self}). {remedy}"
        return f"Cannot read the Hub data set {repo}: {first_line(self.error)}. Check it, {other_data}"
