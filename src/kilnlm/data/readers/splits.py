"""The splits of a Hugging Face data set, and the files of one that `save_to_disk` wrote."""

from collections.abc import Collection
from pathlib import Path

from kilnlm.config.data import Source
from kilnlm.data.readers.notices import some
from kilnlm.runtime.errors import UserError
from kilnlm.runtime.files import read_json

_VALIDATION = ("validation", "val", "valid", "dev", "test")


def choose_split(splits: Collection[str], source: Source, validation: bool) -> str:
    wanted = (source.split,) if source.split else _VALIDATION if validation else ("train",)
    for split in wanted:
        if split in splits:
            return split
    sliced = " To use part of a split, set data.max_rows." if "[" in wanted[0] else ""
    raise UserError(
        f"{source.path} has no split {wanted[0]!r}. Its splits are: {some(sorted(splits), 30)}. "
        f"Set data.split, or `split` on this source, to one of them.{sliced}"
    )


def _is_saved(folder: Path) -> bool:
    return (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()


def saved_files(folder: Path, source: Source, validation: bool) -> list[Path] | None:
    """The shards in their order, without the caches that `map` leaves. None for any other folder."""
    if (folder / "dataset_dict.json").is_file() or _is_saved(folder / "train"):
        splits = [child.name for child in folder.iterdir() if _is_saved(child)]
        folder /= choose_split(splits, source, validation)
    if not _is_saved(folder):
        return None
    try:
        files = [folder / shard["filename"] for shard in read_json(folder / "state.json")["_data_files"]]
    except (KeyError, TypeError):
        files = []
    if not files:
        raise UserError(f"{folder / 'state.json'} lists no data files. Save the data set again, with rows.")
    return files
