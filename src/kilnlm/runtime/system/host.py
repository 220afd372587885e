"""The host's processor and memory, as far as this process may use them."""

import ctypes
import os
import platform
from contextlib import suppress
from pathlib import Path

import psutil

# The parameters of glibc's `mallopt`, from <malloc.h>.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_LARGEST_KEPT_BUFFER_BYTES = 32 * 2**20  # the highest mmap threshold that mallopt(3) documents
_KEPT_BUFFERS = 32


def _read_system_file(path: str) -> str:
    """A file of Linux's /proc or /sys; empty where there is none."""
    try:
        return Path(path).read_text()
    except OSError:
        return ""


def cores() -> int:
    """The physical cores that this process may use, within its affinity and its container's quota."""
    count = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        count = min(count, len(os.sched_getaffinity(0)))
    # cgroup v2 gives "QUOTA PERIOD", with a quota of "max" for no limit.
    quota, _, period = _read_system_file("/sys/fs/cgroup/cpu.max").partition(" ")
    if quota.isdigit():
        count = min(count, max(1, int(quota) // int(period)))
    return count


def processor_name() -> str:
    for line in _read_system_file("/proc/cpuinfo").splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def has_fast_bf16() -> bool:
    return "amx_bf16" in _read_system_file("/proc/cpuinfo")


def free_memory() -> int:
    free = psutil.virtual_memory().available
    container_limit = _read_system_file("/sys/fs/cgroup/memory.max").strip()
    if container_limit.isdigit():
        usage = dict(line.split() for line in _read_system_file("/sys/fs/cgroup/memory.stat").splitlines())
        # Only anonymous memory counts as used: the page cache is given up on demand.
        free = min(free, int(container_limit) - int(usage.get("anon", 0)))
    return free


def peak_memory() -> int:
    """The most bytes that this process has held. On a host without /proc, what it holds now."""
    for line in _read_system_file("/proc/self/status").splitlines():
        if line.startswith("VmHWM"):  # the peak resident set size
            kibibytes = int(line.split()[1])
            return kibibytes * 1024
    return psutil.Process().memory_info().rss


def keep_freed_buffers(up_to: int = _LARGEST_KEPT_BUFFER_BYTES) -> None:
    """Have glibc's allocator keep freed buffers of up to this many bytes, and return larger ones at once.

    Each step frees and allocates the same buffers. Keeping them saves a page fault per 4 kB.
    """
    libc_name, _ = platform.libc_ver()
    if libc_name == "glibc":
        with suppress(OSError, AttributeError):
            mallopt = ctypes.CDLL(None).mallopt
            mallopt(_M_MMAP_THRESHOLD, up_to)
            mallopt(_M_TRIM_THRESHOLD, _KEPT_BUFFERS * up_to)
