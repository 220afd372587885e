"""The shell and its window: quoting, the encoding of output, and what closing the window does."""

import ctypes
import io
import os
import re
import shlex
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_PLAIN_WINDOWS_WORD = re.compile(r"[\w./:-]+")  # to cmd, PowerShell and Git Bash alike
_CTRL_CLOSE_EVENT = 2


def quote(word: str) -> str:
    """For a command that the user is to paste."""
    if sys.platform == "win32":
        if _PLAIN_WINDOWS_WORD.fullmatch(word):
            return word
        # `list2cmdline` quotes only a word with a space in it.
        return subprocess.list2cmdline([f" {word}"]).replace(" ", "", 1)
    return shlex.quote(word)


def write_utf8_to_pipes() -> None:
    """Windows would write redirected output in a code page, which lacks most characters, and with CRLF."""
    if sys.platform == "win32" and "PYTHONIOENCODING" not in os.environ:
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper) and not stream.isatty():
                stream.reconfigure(encoding="utf-8", errors="backslashreplace", newline="\n")


@contextmanager
def on_window_close(callback: Callable[[], None]) -> Iterator[None]:
    """Call back from another thread when the console is closed, which is SIGHUP on other systems.

    Windows then ends the process with the block, or after five seconds.
    """
    if sys.platform == "win32":
        has_ended = threading.Event()

        def handle(event: int) -> bool:
            if event != _CTRL_CLOSE_EVENT:
                return False
            callback()
            has_ended.wait()  # the process lives only until this returns
            return True

        handler = ctypes.WINFUNCTYPE(ctypes.c_int, ctypes.c_uint)(handle)
        set_handler = ctypes.WinDLL("kernel32").SetConsoleCtrlHandler
        set_handler(handler, True)
        try:
            yield
        finally:
            has_ended.set()
            set_handler(handler, False)
    else:
        yield
