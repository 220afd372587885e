"""Installs the stand-in, in this process or in one that it starts and calls."""

import importlib.util
import inspect
import os
import pickle
import shutil
import subprocess
import sys
import traceback
import warnings
from functools import cache
from pathlib import Path

from stand_in.record import recording

_kept = []  # torch removes a library's kernels when it is collected


def install(card):
    """From here on this process has the card. Fake tensors then take the kernels that it would choose, too."""
    import torch

    from stand_in.description import describe
    from stand_in.operators import Device
    from stand_in.timeline import Timeline

    assert not _kept, "The stand-in is installed already."
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # a real GPU stays out of it
    library = torch.library.Library("aten", "IMPL")
    device = Device(Timeline(card), torch.Generator())
    with warnings.catch_warnings(action="ignore"):  # that kernels are overridden
        device.register(library)
        describe(device, library)
    _kept.extend([library, device])
    return device


class Process:
    """A process that has the card. It inherits the environment, and prints to this one's standard error."""

    def __init__(self, card, env=None):
        if sys.platform != "linux" or not shutil.which("c++"):
            import pytest

            pytest.skip("The stand-in device needs Linux and a C++ compiler")
        path = os.pathsep.join(
            [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
        )
        self._child = subprocess.Popen(
            [sys.executable, "-c", "from stand_in.process import serve; serve()"],
            env=os.environ | {"PYTHONPATH": path} | (env or {}),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self.card = card
        self._send(card)

    def run(self, function, /, *args, **kwargs):
        """Returns (value, record), or raises what the function raised.

        The function stands at the top of a module, which may be a test's. Its arguments and its value are pickled.
        """
        self._send(
            (function.__module__, inspect.getfile(inspect.unwrap(function)), function.__name__, args, kwargs)
        )
        value, record, failure = pickle.load(self._child.stdout)
        if failure:
            value.add_note(f"On the stand-in:\n{failure}")
            raise value
        return value, record

    def __enter__(self):
        return self

    def __exit__(self, error_type, *_):
        if error_type:
            self._child.kill()
        self._child.communicate()

    def _send(self, message):
        pickle.dump(message, self._child.stdin)
        self._child.stdin.flush()


def run(card, function, /, *args, **kwargs):
    """One call, in a new process."""
    with Process(card) as process:
        return process.run(function, *args, **kwargs)


@cache
def _module(name, file):
    if name.partition(".")[0] in ("kilnlm", "stand_in"):
        return importlib.import_module(name)
    spec = importlib.util.spec_from_file_location(Path(file).stem, file)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def serve():
    calls, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    device = install(pickle.load(calls))
    while calls.peek(1):
        module, file, name, args, kwargs = pickle.load(calls)
        failure = None
        try:
            with recording() as record:
                value = getattr(_module(module, file), name)(*args, **kwargs)
            device.timeline.sync_device()  # brings out the hazards that nothing has waited for
            reply = pickle.dumps((value, record, None))
        except BaseException as error:
            failure = traceback.format_exc()
            reply = pickle.dumps((_portable(error), None, failure))
        if failure:
            device.timeline.recover()
        replies.write(reply)
        replies.flush()


def _portable(error):
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(repr(error))
