"""Finding damage in a cached file, by a checksum in a small file beside it. Release 0.1.0 wrote none."""

from pathlib import Path

from kilnlm.runtime.files import checksum, write_text


def write_checksum(path: Path) -> None:
    write_text(_checksum_path(path), checksum(path))


def has_checksum(path: Path) -> bool:
    return _checksum_path(path).exists()


def matches_checksum(path: Path) -> bool:
    return _checksum_path(path).read_bytes() == checksum(path).encode()


def is_untouched(path: Path) -> bool:
    """Whether the file system has recorded no change to the file since its checksum was written."""
    if not has_checksum(path):
        return False
    stat = path.stat()
    changed_at = max(stat.st_ctime_ns, stat.st_mtime_ns)  # on Windows, ctime is the time of creation
    return changed_at <= _checksum_path(path).stat().st_mtime_ns


def _checksum_path(path: Path) -> Path:
    return path.with_suffix(".kilnlm")
