"""A stand-in for a CUDA or MPS device, with any build of torch for Linux.

Its tensors are plain `torch.Tensor`s that carry the device's label and live in host memory. They take the device's
way through autocast, autograd and torch's composite operators, and only the last kernel runs on the CPU. The stand-in
records what would cost time on the real device, and refuses what would fail there. It says nothing about speed.

Installing it cannot be undone, so tests reach it through a process of its own:

    value, record = stand_in.run(stand_in.H100, function, *arguments)
    with stand_in.Process(stand_in.MAC) as mac:  # several calls, one import of torch
        value, record = mac.run(function, *arguments)

From a shell, with `tests` on the path: `python -m stand_in t4 script.py`, or `python -m stand_in mac -m kilnlm ...`.
"""

from stand_in.cards import H100, MAC, T4, Card
from stand_in.process import Process, install, run
from stand_in.record import Record, recording

__all__ = ["H100", "MAC", "T4", "Card", "Process", "Record", "install", "recording", "run"]
