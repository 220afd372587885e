"""The host's processor and memory, as far as this process may use them."""

import ctypes
import os
import platform
import sys
from contextlib import suppress
from pathlib import Path, PurePosixPath

import psutil

# The parameters of glibc's `mallopt`, from <malloc.h>.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_LARGEST_KEPT_BUFFER_BYTES = 32 * 2**20  # the highest mmap threshold that mallopt(3) documents
_KEPT_BUFFERS = 32
_MAX_SYSCTL_BYTES = 256


def _read_system_file(path: str) -> str:
    """A file of Linux's /proc or /sys; empty where there is none."""
    try:
        return Path(path).read_text("utf-8")
    except OSError:
        return ""


def _sysctl(name: str) -> bytes:
    """One of macOS's; empty where there is none."""
    value = ctypes.create_string_buffer(_MAX_SYSCTL_BYTES)
    size = ctypes.c_size_t(len(value))
    failed = ctypes.CDLL(None).sysctlbyname(
        name.encode(), value, ctypes.byref(size), None, ctypes.c_size_t(0)
    )
    return b"" if failed else value.raw[: size.value]


def _apple_efficiency_cores() -> int:
    """By name, as not every chip's second kind of core is an efficiency core."""
    levels = range(int.from_bytes(_sysctl("hw.nperflevels"), sys.byteorder))
    return sum(
        int.from_bytes(_sysctl(f"hw.perflevel{level}.physicalcpu"), sys.byteorder)
        for level in levels
        if _sysctl(f"hw.perflevel{level}.name").startswith(b"Efficiency")
    )


def cores() -> int:
    """The physical cores that this process may use, within its affinity and its container's quota."""
    count = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if sys.platform == "darwin":  # work is split evenly, so every thread would wait for those on slow cores
        return max(1, count - _apple_efficiency_cores())
    if sys.platform == "linux":
        count = min(count, len(os.sched_getaffinity(0)))
    return within_cpu_quota(count)


def within_cpu_quota(threads: int) -> int:
    """More threads than a container's quota would use it up early in each period, and then all be paused."""
    # A line of this file is "ID:CONTROLLERS:GROUP". The quota of each group above the process's own binds it too.
    groups = {PurePosixPath("/")}
    for line in _read_system_file("/proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            groups |= {PurePosixPath(name), *PurePosixPath(name).parents}
    for group in groups:
        v2, v1 = (PurePosixPath(f"{root}{group}") for root in ("/sys/fs/cgroup", "/sys/fs/cgroup/cpu"))
        for files in ([v2 / "cpu.max"], [v1 / "cpu.cfs_quota_us", v1 / "cpu.cfs_period_us"]):
            quota, _, period = " ".join(_read_system_file(str(file)).strip() for file in files).partition(" ")
            if quota.isdigit():  # "max" or -1 for no limit
                threads = min(threads, max(1, int(quota) // int(period)))
    return threads


def processor_name() -> str:
    if sys.platform == "darwin":
        return _sysctl("machdep.cpu.brand_string").rstrip(b"\0").decode() or platform.machine()
    if sys.platform == "win32":
        import winreg

        first_core = r"HARDWARE\DESCRIPTION\System\CentralProcessor\0"
        with suppress(OSError), winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, first_core) as key:
            return winreg.QueryValueEx(key, "ProcessorNameString")[0].strip()
    for line in _read_system_file("/proc/cpuinfo").splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def describe_processor() -> str:
    """Its vendor and its instruction sets, as Linux lists them. Elsewhere, its name."""
    first_core = _read_system_file("/proc/cpuinfo").partition("\n\n")[0]
    lines = [line for line in first_core.splitlines() if line.startswith(("vendor_id", "flags", "Features"))]
    return " ".join(lines) or processor_name()


def has_fast_bf16() -> bool:
    """Whether the processor has instructions for bf16 matmuls. Only timing tells whether a step gains."""
    return not {"amx_bf16", "avx512_bf16", "bf16"}.isdisjoint(describe_processor().split())


def free_memory() -> int:
    free = psutil.virtual_memory().available
    container_limit = _read_system_file("/sys/fs/cgroup/memory.max").strip()
    if container_limit.isdigit():
        usage = dict(line.split() for line in _read_system_file("/sys/fs/cgroup/memory.stat").splitlines())
        # Only anonymous memory counts as used: the page cache is given up on demand.
        free = min(free, int(container_limit) - int(usage.get("anon", 0)))
    return free


def swap_memory() -> int:
    try:
        return psutil.swap_memory().total
    except RuntimeError:  # Windows, with its performance counters turned off
        return 0


def peak_memory() -> int:
    """The most bytes that this process has held."""
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    if sys.platform == "darwin":
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # in bytes here
    for line in _read_system_file("/proc/self/status").splitlines():
        if line.startswith("VmHWM"):  # the peak resident set size
            kibibytes = int(line.split()[1])
            return kibibytes * 1024
    return psutil.Process().memory_info().rss


def keep_freed_buffers(up_to: int = _LARGEST_KEPT_BUFFER_BYTES) -> None:
    """Have glibc's allocator keep freed buffers of up to this many bytes, and return larger ones at once.

    Each step frees and allocates the same buffers. Keeping them saves a page fault per 4 kB.
    """
    if sys.platform == "linux" and platform.libc_ver()[0] == "glibc":
        with suppress(OSError, AttributeError):
            mallopt = ctypes.CDLL(None).mallopt
            mallopt(_M_MMAP_THRESHOLD, up_to)
            mallopt(_M_TRIM_THRESHOLD, _KEPT_BUFFERS * up_to)


def is_windows() -> bool:
    return sys.platform == "win32"
