"""Takes out of a message what does not belong in a public bug report."""

import getpass
import os
import re
import socket
from contextlib import suppress
from pathlib import Path

_SECRET_VARIABLE = re.compile(r"TOKEN|KEY|SECRET|PASSWORD|CREDENTIAL", re.IGNORECASE)
_MIN_SECRET_CHARS = 8  # shorter values are settings, such as that of TOKENIZERS_PARALLELISM
_PATTERNS = {
    r"\bhf_\w{20,}": "<secret>",
    r"(?<=://)[^/\s@]+(?=@)": "<secret>",  # the credentials in a URL
    r"\b\d{1,3}(\.\d{1,3}){3}\b": "<address>",
}


def redact(text: str) -> str:
    for name, value in os.environ.items():
        if _SECRET_VARIABLE.search(name) and len(value) >= _MIN_SECRET_CHARS:
            text = text.replace(value, "<secret>")
    for pattern, replacement in _PATTERNS.items():
        text = re.sub(pattern, replacement, text)

    host = socket.gethostname()
    names = {host: "<host>", host.partition(".")[0]: "<host>"}
    with suppress(RuntimeError, KeyError, OSError):  # a container's user may have no home, and no name
        names |= {str(Path.home()): "~", getpass.getuser(): "<user>"}
    for name in sorted(names, key=len, reverse=True):
        if len(name) > 1:
            text = re.sub(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", names[name], text)
    return text
