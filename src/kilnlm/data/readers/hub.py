"""Hub data sets. The `datasets` client finds a split's files, and our own readers read them in place."""

import os
import re
from functools import partial
from typing import Any

from kilnlm.config.data import Source
from kilnlm.data.readers import remote
from kilnlm.data.readers.inputs import FileInput
from kilnlm.data.readers.notices import some
from kilnlm.data.readers.splits import choose_split
from kilnlm.runtime.errors import UserError, first_line, require

_ADDRESS = re.compile(r"hf:(?://datasets/)?(\w[\w.-]*(?:/\w[\w.-]*)?)(?:@([^/]+))?(?:/(.*))?")
_BARE_NAME = re.compile(r"(\w[\w.-]*)/\w[\w.-]*", re.ASCII)
_FILE_NAME = re.compile(
    r".*\.(txt|md|jsonl?|[ct]sv|parquet|arrow|gz|zst|bz2|xz|bin|idx|npy|ds)", re.IGNORECASE
)
_FIRST_ANSWER_SECONDS = 10.0


def is_hub_source(path: str) -> bool:
    """`hf:org/name`, `hf://datasets/org/name`, or an `org/name` that cannot be a local path."""
    bare = _BARE_NAME.fullmatch(path)
    return path.startswith("hf:") or bool(
        bare and not os.path.lexists(bare[1]) and not _FILE_NAME.fullmatch(path)
    )


def hub_inputs(source: Source, validation: bool) -> list[FileInput]:
    from huggingface_hub import HfApi

    address = _ADDRESS.fullmatch(source.path if source.path.startswith("hf:") else f"hf:{source.path}")
    if not address:
        raise UserError(f"{source.path} does not name a Hub data set. Write it as hf:org/name.")
    repo, revision, pattern = address[1], address[2] or source.revision, address[3] or None
    try:
        # Asked first because `datasets` is slow to import, and slow to give up on a Hub that is away.
        ask = partial(HfApi().dataset_info, repo, revision=revision, timeout=_FIRST_ANSWER_SECONDS)
        commit = remote.retrying(partial(ask, expand=["sha"]), repo, at_start=True).sha
        return remote.retrying(partial(_split_files, repo, commit, pattern, source, validation), repo)
    except UserError:
        raise
    except Exception as error:  # the clients raise many kinds
        local = "" if source.path.startswith("hf:") else f"There is no file or folder {source.path}. "
        raise UserError(local + _explain(error, repo, revision)) from None


def _split_files(
    repo: str, commit: str | None, pattern: str | None, source: Source, validation: bool
) -> list[FileInput]:
    from huggingface_hub import HfFileSystem

    datasets: Any = require("datasets", "Reading a Hub data set")
    # Both would go to other hosts than the Hub's endpoint.
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = datasets.config.USE_PARQUET_EXPORT = False
    datasets.disable_progress_bars()
    name = f"hf://datasets/{repo}" if os.path.lexists(repo) else repo  # else a local folder would win
    try:
        builder = datasets.load_dataset_builder(name, source.hub_config, revision=commit, data_files=pattern)
    except ValueError as error:
        if remote.is_transient(error) or "config" not in str(error).lower():
            raise
        configs = some(datasets.get_dataset_config_names(name, revision=commit), 30)
        problem = f"no configuration {source.hub_config!r}" if source.hub_config else "several configurations"
        raise UserError(f"{source.path} has {problem}. Set data.hub_config to one of: {configs}.") from None
    splits = {str(split): urls for split, urls in builder.config.data_files.items()}
    split = "train" if pattern else choose_split(splits, source, validation)
    hub = HfFileSystem(endpoint=datasets.config.HF_ENDPOINT, token=None)
    inputs = []
    for url in splits[split]:
        if not url.startswith("hf://"):
            raise UserError(f"{source.path} keeps its files outside the Hub. Download them, and use --data.")
        shown, size = f"hf:{repo}/{hub.resolve_path(url).path_in_repo}", hub.info(url)["size"]  # type: ignore[union-attr]
        inputs.append(
            FileInput(shown, size, url, partial(remote.open_remote, hub.url(url), shown, size), source)
        )
    return inputs


def _explain(error: Exception, repo: str, revision: str | None) -> str:
    if remote.is_transient(error):
        return (
            f"Cannot reach the Hub for the data set {repo} ({remote.describe(error)}). "
            "Check the connection, or supply other data with --data."
        )
    if remote.is_a(error, "GatedRepoError") or "is a gated dataset" in str(
        error
    ):  # `datasets` drops the cause
        return f"The Hub data set {repo} is gated. {remote.ASK_FOR_ACCESS}"
    if remote.is_a(error, "RevisionNotFoundError"):
        return f"The Hub data set {repo} has no revision {revision!r}. Check data.revision."
    if remote.is_a(error, "RepositoryNotFoundError") or remote.status_of(error) in (401, 403):
        return (
            f"The Hub shows no data set {repo} ({remote.describe(error)}). Check the name, set HF_TOKEN if "
            "it is private, or supply other data with --data."
        )
    return f"Cannot read the Hub data set {repo}: {first_line(error)}. Supply other data with --data."
