"""Linux, made to look and behave like Windows or macOS.

Only kilnlm's modules see the other system's name and miss what it lacks, as the libraries here are Linux's builds.
The rules on files hold for all code.
"""

import builtins
import ctypes
import errno
import fcntl
import io
import os
import resource
import signal
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import psutil

from kilnlm.runtime.ownership import is_draft
from kilnlm.runtime.system import host

UNIX_MODULES = {"fcntl", "grp", "posix", "pty", "pwd", "readline", "resource", "syslog", "termios", "tty"}
LINUX_OS = (
    "fdatasync O_DIRECT O_TMPFILE pipe2 posix_fadvise posix_fallocate sched_getaffinity sched_setaffinity"
)
UNIX_OS = (
    "chown fchmod fork forkpty geteuid getloadavg getpgid getuid killpg mkfifo nice O_CLOEXEC O_DIRECTORY O_NOFOLLOW "
    "O_NONBLOCK pread pwrite register_at_fork setsid statvfs sync sysconf uname wait"
)
UNIX_SIGNAL = "alarm pthread_sigmask setitimer SIGALRM SIGHUP SIGKILL SIGPIPE SIGQUIT SIGUSR1 SIGUSR2 SIGXCPU"
MISSING = object()
F_FULLFSYNC = 51
M2_PRO = {
    "machdep.cpu.brand_string": b"Apple M2 Pro\0",
    "hw.nperflevels": b"\2\0\0\0",
    "hw.perflevel0.name": b"Performance\0",
    "hw.perflevel0.physicalcpu": b"\6\0\0\0",
    "hw.perflevel1.name": b"Efficiency\0",
    "hw.perflevel1.physicalcpu": b"\4\0\0\0",
}


def _is_kilnlm(frame):
    # These two read a file's attributes, which no file here has.
    is_exempt = frame.f_code.co_name in ("is_link", "is_hidden")
    return frame.f_globals.get("__name__", "").startswith("kilnlm") and not is_exempt


def show(patch, module, **attributes):
    """To kilnlm, the module has these attributes, and lacks those that are MISSING."""

    def shown(name, value):
        def get(self):
            found = value if _is_kilnlm(sys._getframe(1)) else vars(self).get(name, MISSING)
            if found is MISSING:
                raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
            return found

        return property(get, lambda self, new: vars(self).__setitem__(name, new))

    properties = {name: shown(name, value) for name, value in attributes.items()}
    patch.setattr(module, "__class__", type("Shown", (ModuleType,), properties))


def _without(*names):
    return dict.fromkeys(" ".join(names).split(), MISSING)


def _open_and_mapped_files():
    """Also those of compiled libraries."""
    mapped = [
        line.split(maxsplit=5)[-1] for line in os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines()
    ]
    return {*mapped, *(file.path for file in psutil.Process().open_files())}


class _RandomState(np.random.RandomState):
    def randint(self, *arguments, dtype=np.int32, **options):
        """The default is C's `long`, which has 32 bits on Windows."""
        return super().randint(*arguments, dtype=dtype, **options)


class Windows:
    """`refused` lists what the rules stopped, as the code under test may swallow the error."""

    def __init__(self, patch, *, scanner=False):
        """With `scanner`, the first try to rename a new file or folder finds it open in another program."""
        self.refused = []
        self.console_handlers = []
        self.registry = {"ProcessorNameString": "A PC ", "LongPathsEnabled": 0}
        self._scanner, self._scanned = scanner, set()
        show(patch, sys, platform="win32")
        show(patch, os, name="nt", **_without(LINUX_OS, UNIX_OS))
        show(patch, signal, **_without(UNIX_SIGNAL, "SIGPWR"))
        show(patch, np.random, RandomState=_RandomState)
        self._replace_modules(patch)
        self._enforce_file_rules(patch)

    def _replace_modules(self, patch):
        real_import = builtins.__import__
        winreg = MagicMock(QueryValueEx=lambda key, name: (self.registry[name], 0))

        def import_module(name, *arguments, **options):
            if name in UNIX_MODULES | {"winreg"} and _is_kilnlm(sys._getframe(1)):
                if name == "winreg":
                    return winreg
                raise ModuleNotFoundError(f"No module named {name!r}")
            return real_import(name, *arguments, **options)

        def set_console_handler(handler, add):
            (self.console_handlers.append if add else self.console_handlers.remove)(handler)

        patch.setattr(builtins, "__import__", import_module)
        kernel32 = SimpleNamespace(SetConsoleCtrlHandler=set_console_handler)
        show(patch, ctypes, WINFUNCTYPE=ctypes.CFUNCTYPE, WinDLL={"kernel32": kernel32}.get)
        process = SimpleNamespace(memory_info=lambda: SimpleNamespace(peak_wset=2**30))
        show(patch, psutil, Process=lambda: process)
        patch.setattr(host, "_read_system_file", lambda path: "")

    def _refuse(self, number, path):
        self.refused.append((errno.errorcode[number], str(path)))
        raise OSError(number, os.strerror(number), str(path))

    def _check_closed(self, path, dir_fd=None):
        folder = os.getcwd() if dir_fd is None else os.readlink(f"/proc/self/fd/{dir_fd}")  # noqa: PTH109, PTH115
        path = Path(folder, path)
        if any(f"{file}/".startswith(f"{path}/") for file in _open_and_mapped_files()):
            self._refuse(errno.EACCES, path)

    def _check_move(self, source, target):
        is_new = any(map(is_draft, (Path(source), *Path(source).parents)))
        if self._scanner and is_new and source not in self._scanned:
            self._scanned.add(source)
            raise PermissionError(errno.EACCES, "Access is denied", str(source))
        self._check_closed(source)
        self._check_closed(target)
        if Path(target).is_dir():
            self._refuse(errno.EACCES, target)

    def _enforce_file_rules(self, patch):
        def before(name, check):
            real = getattr(os, name)

            def checked(*arguments, **options):
                check(*arguments, **options)
                return real(*arguments, **options)

            patch.setattr(os, name, checked)

        def check_rename(source, target):
            if os.path.lexists(target):
                self._refuse(errno.EEXIST, target)
            self._check_move(source, target)

        def check_fsync(file):
            if fcntl.fcntl(file, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
                self._refuse(errno.EBADF, file)

        def check_open(path, *_, **__):
            """kilnlm's own `os.open` cannot open a folder, and would read a file as text."""
            if _is_kilnlm(sys._getframe(2)) and path != os.devnull:
                self._refuse(errno.EACCES, path)

        before("rename", check_rename)
        before("replace", self._check_move)
        before("unlink", self._check_closed)
        before("remove", self._check_closed)
        before("fsync", check_fsync)
        before("open", check_open)

        real_open = io.open

        def open_file(
            file, mode="r", buffering=-1, encoding=None, errors=None, newline=None, *more, **options
        ):
            if "b" not in mode and not str(file).startswith("/proc/"):
                encoding = "cp1252" if encoding in (None, "locale") else encoding
                newline = "\r\n" if newline is None and "r" not in mode else newline
            return real_open(file, mode, buffering, encoding, errors, newline, *more, **options)

        patch.setattr(io, "open", open_file)
        patch.setattr(builtins, "open", open_file)


class Mac:
    """Without developer tools. `full_syncs` lists what was flushed through the drive's cache."""

    def __init__(self, patch, folder):
        self.full_syncs = []
        show(patch, sys, platform="darwin")
        show(patch, os, **_without(LINUX_OS))
        show(patch, signal, **_without("SIGPWR"))
        show(patch, fcntl, F_FULLFSYNC=F_FULLFSYNC, fcntl=self._full_sync)
        patch.setattr(host, "_read_system_file", lambda path: "")
        patch.setattr(host, "_sysctl", lambda name: M2_PRO.get(name, b""))
        patch.setattr("platform.machine", lambda: "arm64")
        tool = Path(folder, "xcode-select")
        tool.write_text("#!/bin/sh\nexit 2\n")
        tool.chmod(0o755)
        patch.setenv("PATH", f"{folder}:/usr/bin")
        patch.setenv("CC", "/usr/bin/false")  # a build would fail, and say so

    def _full_sync(self, descriptor, command):
        assert command == F_FULLFSYNC
        self.full_syncs.append(Path(f"/proc/self/fd/{descriptor}").readlink())

    @staticmethod
    def limit_open_files():
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
