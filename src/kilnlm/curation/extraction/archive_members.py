"""The members of zip and tar archives, as streams. Nothing is unpacked to the disk."""

import tarfile
from collections.abc import Callable, Iterator
from functools import partial
from typing import IO, NamedTuple, cast
from zipfile import ZipFile, ZipInfo

from kilnlm.curation.extraction.items import CannotExtract
from kilnlm.curation.reasons import Reason

_ZIP_ENCRYPTED_FLAG = 1
_READ_BYTES = 1 << 20


class Member(NamedTuple):
    name: str
    size: int
    open: Callable[[], IO[bytes]]
    """Good until the next member is asked for."""


def zip_members(archive: ZipFile) -> Iterator[Member]:
    for info in archive.infolist():
        if not info.is_dir():
            yield Member(info.filename, info.file_size, partial(_open_zipped, archive, info))


def _open_zipped(archive: ZipFile, info: ZipInfo) -> IO[bytes]:
    if info.flag_bits & _ZIP_ENCRYPTED_FLAG:
        raise CannotExtract(Reason.ENCRYPTED, "it needs a password")
    return archive.open(info)


def tar_members(stream: IO[bytes]) -> Iterator[Member]:
    """Links and devices hold no text of their own, and are passed over."""
    with tarfile.open(fileobj=stream, mode="r:", encoding="utf-8") as archive:
        while info := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]  # it would keep every header
            if info.isfile():
                opener = cast(Callable[[], IO[bytes]], partial(archive.extractfile, info))
                yield Member(info.name.removeprefix("./"), info.size, opener)
    # tarfile takes a damaged header, or the end of the file, for the end of the archive. The real one is zeros.
    rest = stream.read(_READ_BYTES)
    if not rest or rest.strip(b"\0"):
        raise CannotExtract(Reason.DAMAGED, "it breaks off, or has a damaged header; later members are lost")
