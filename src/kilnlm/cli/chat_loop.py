"""`kilnlm chat` without a prompt: read a message, stream the reply, and again."""

import importlib
import io
import re
import sys
from collections.abc import Callable
from contextlib import closing, suppress
from typing import TYPE_CHECKING

from kilnlm.runtime import console

if TYPE_CHECKING:
    from kilnlm.inference.chat_session import Chat

_HELP = (
    "/reset starts anew, and /exit or Ctrl-D leaves. Ctrl-C stops a reply. End a line with \\ to add another."
)
_EXIT_COMMANDS = ("/exit", "/quit", "/bye")
_RESET_COMMANDS = ("/reset", "/clear")


def converse(chat: "Chat", write: Callable[[str], None]) -> None:
    """From a pipe, each line is a message."""
    is_terminal = sys.stdin.isatty()
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="replace")
    if is_terminal:
        with suppress(ImportError):  # Windows' console edits lines by itself
            importlib.import_module("readline")
        console.say(_HELP)
    while True:
        try:
            message = _read_message(is_terminal)
        except EOFError:
            write("\n" if is_terminal else "")
            return
        except KeyboardInterrupt:
            if not is_terminal:
                raise
            console.say("\n/exit or Ctrl-D leaves.")
            continue
        command = message.strip().lower()
        if command in _EXIT_COMMANDS:
            return
        if command in _RESET_COMMANDS:
            chat.reset()
            console.say("The conversation starts anew.")
        elif re.fullmatch(r"/(\w+|\?)", command):
            console.say(_HELP)
        elif command:
            with suppress(KeyboardInterrupt):
                write_reply(chat, message, write)


def _read_message(is_terminal: bool) -> str:
    lines = [input("> " if is_terminal else "")]
    while is_terminal and lines[-1].endswith("\\"):
        lines[-1:] = [lines[-1][:-1], input(". ")]
    return "\n".join(lines)


def write_reply(chat: "Chat", message: str, write: Callable[[str], None]) -> None:
    dropped = chat.dropped_messages
    try:
        with closing(chat.stream(message)) as chunks:
            for text in chunks:
                write(text)
    finally:
        write("\n")
    if chat.was_cut_off:
        console.say("The reply is cut off. --max-new-tokens allows a longer one.")
    if chat.dropped_messages > dropped:
        console.say(
            f"The context is full, so the oldest {chat.dropped_messages - dropped} messages are forgotten."
        )
