"""Commands in a process that `spawn` starts, as on Windows and macOS, and with a torch that lacks `distributed`."""

import io
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import pytest
from other_systems import pretending


class Outcome(NamedTuple):
    status: int
    stdout: bytes
    stderr: bytes


def run_here(words, **stream_options):
    from kilnlm.cli import main

    streams = [io.TextIOWrapper(io.BytesIO(), write_through=True, **stream_options) for _ in range(2)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "stdout", streams[0])
        patch.setattr(sys, "stderr", streams[1])
        main._guard_standard_streams()
        status = main.run([str(word) for word in words])
    return Outcome(status, *(stream.buffer.getvalue() for stream in streams))


def _run_as(system, folder, commands):
    os.chdir(folder)
    os.environ.pop("PYTHONIOENCODING", None)
    patch = pytest.MonkeyPatch()
    if system == "win32":
        refused = pretending.Windows(patch, scanner=True).refused
        stream_options = {"encoding": "cp1252", "newline": "\r\n"}
    else:
        pretending.Mac(patch, folder.parent).limit_open_files()
        refused, stream_options = [], {"encoding": "utf-8"}

    import torch.distributed as dist

    lacking = dict.fromkeys([name for name in vars(dist) if name[0] != "_"], pretending.MISSING)
    pretending.show(patch, dist, **lacking | {"is_available": lambda: False})
    return [run_here(words, **stream_options) for words in commands], refused


def run_as(system, folder, *commands):
    """The outcome of each command. None of them may break a rule of that system."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        outcomes, refused = process.submit(_run_as, system, folder, commands).result()
    assert not refused, refused
    return outcomes
