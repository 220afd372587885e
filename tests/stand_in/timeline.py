"""The device's memory, streams and events: what has been launched, and who has waited for it.

Every operator computes at once, so order is checked and not suffered. Each stream and the host keep a vector clock:
how far they know each stream to have got. Whatever the real device might do in another order is an error here.
"""

import gc
import threading
import warnings
import weakref
from collections import Counter
from contextlib import contextmanager

import torch

from stand_in.record import Sync, caller, note_thread, open_records


class Hazard(AssertionError):
    """On a real device the result would depend on timing. No `except RuntimeError` hides it."""


class Block:
    """One allocation on the device."""

    def __init__(self, owner):
        self.nbytes = 0
        self.owner = owner  # the stream that allocated it; None in a graph's own pool
        self.written = Counter()
        self.used = Counter()
        self.recorded_streams = set()


class Timeline:
    def __init__(self, card):
        self.card = card
        self.device = torch.device(card.type, 0)
        self.streams = []
        self.host = Counter()
        self.blocks = {}
        self.allocated = self.peak = 0
        self.on_arrival = []  # (stream, time, callback)
        self.late_hazards = []
        self.capture = None  # the graph that is being captured
        self.sync_debug_mode = 0
        self._thread = threading.local()

    @property
    def stream(self):
        return getattr(self._thread, "stream", self.streams[0])

    def set_stream(self, stream):
        self._thread.stream = stream

    def touch(self):
        note_thread()
        if self.card.type == "mps" and threading.current_thread() is not threading.main_thread():
            raise Hazard(f"MPS was used from the thread {threading.current_thread().name}")
        if self.late_hazards:
            raise Hazard(self.late_hazards.pop())

    def launch(self, name, read, written):
        if self.capture:
            return
        stream = self.stream
        stream.clock |= self.host
        stream.clock[stream.number] += 1
        for tensors, is_write in ((read, False), (written, True)):
            for tensor in tensors:
                block = self.blocks.get(tensor.untyped_storage()._cdata)
                if block is None:
                    continue
                if len(self.streams) > 1 and not (block.used if is_write else block.written) <= stream.clock:
                    raise Hazard(f"{name} on stream {stream.number} races with another stream, in {caller()}")
                block.used[stream.number] = stream.clock[stream.number]
                if is_write:
                    block.written[stream.number] = stream.clock[stream.number]

    def allocate(self, tensor):
        """Returns whether the tensor's memory is new."""
        storage = tensor.untyped_storage()
        block = self.blocks.get(storage._cdata)
        is_new = block is None
        if is_new:
            block = self.blocks[storage._cdata] = Block(None if self.capture else self.stream)
            weakref.finalize(storage, self._free, storage._cdata).atexit = False
        growth = storage.nbytes() - block.nbytes
        if self.allocated + growth > self.card.memory:
            if self.card.type == "mps":
                raise RuntimeError(f"MPS backend out of memory. Tried to allocate {growth} bytes.")
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {growth} bytes.")
        block.nbytes += growth
        self.allocated += growth
        self.peak = max(self.peak, self.allocated)
        return is_new

    def _free(self, key):
        """The caching allocator gives the memory to its owner's next operator, without waiting for others."""
        block = self.blocks.pop(key)
        self.allocated -= block.nbytes
        if block.owner is None:
            return
        for number, time in block.used.items():
            known = max(block.owner.clock[number], self.host[number])
            if time > known and number not in block.recorded_streams:
                self.late_hazards.append(f"Memory was freed while stream {number} used it, in {caller()}")

    def record_stream(self, tensor, stream):
        self.blocks[tensor.untyped_storage()._cdata].recorded_streams.add(stream.number)

    def when_done(self, callback):
        """Call back once the host knows that what was last launched has ended."""
        stream = self.stream
        self.on_arrival.append((stream.number, stream.clock[stream.number], callback))

    def sync(self, what, clock=None):
        """The host waits: by default, for the current stream."""
        self.touch()
        if self.capture:
            raise RuntimeError(f"CUDA error: {what} is not permitted when stream is capturing")
        if (
            self.sync_debug_mode not in (0, "default") and what != "Event.synchronize"
        ):  # which torch overlooks
            message = "called a synchronizing CUDA operation"
            if self.sync_debug_mode in (2, "error"):
                raise RuntimeError(message)
            warnings.warn(message, stacklevel=1)
        for record in open_records:
            record.syncs.append(Sync(what, caller()))
        self.observe(self.stream.clock if clock is None else clock)

    def sync_device(self):
        clock = Counter({stream.number: stream.clock[stream.number] for stream in self.streams})
        self.sync("synchronize", clock)

    def recover(self):
        """After an error, so that what it left undone is not blamed on the next test."""
        gc.collect()
        self.on_arrival.clear()
        self.late_hazards.clear()
        self.sync_device()

    def observe(self, clock):
        self.host |= clock
        waiting, self.on_arrival = self.on_arrival, []
        for number, time, callback in waiting:
            if time <= self.host[number]:
                callback()
            else:
                self.on_arrival.append((number, time, callback))


def stream_types(timeline, timer):
    """What stands for `torch.cuda.Stream` and `torch.cuda.Event`."""

    class Event:
        def __init__(self, *device, **flags):
            self.clock = Counter()
            self.stream = timeline.streams[0]
            self.was_polled = False

        def record(self, stream=None):
            timeline.touch()
            self.stream = stream or timeline.stream
            self.clock = self.stream.clock | timeline.host
            self.was_polled = False
            self.seconds = timer()

        def wait(self, stream=None):
            (stream or timeline.stream).wait_event(self)

        def synchronize(self):
            """Costs nothing, and so is no sync, where the host knows that the event has passed."""
            timeline.touch()
            if not self.clock <= timeline.host:
                timeline.sync("Event.synchronize", self.clock)

        def query(self):
            """Work that nothing has waited for ends at the second asking."""
            timeline.touch()
            if self.was_polled:
                timeline.observe(self.clock)
            self.was_polled = True
            return self.clock <= timeline.host

        def elapsed_time(self, end):
            if not end.clock <= timeline.host:
                raise RuntimeError("Both events must be completed before calculating elapsed time.")
            return 1000 * (end.seconds - self.seconds)

    class Stream:
        def __init__(self, device=None, priority=0):
            self.device = timeline.device
            self.number = self.cuda_stream = len(timeline.streams)
            self.clock = Counter()
            self._outer = []
            timeline.streams.append(self)

        def __enter__(self):
            self._outer.append(timeline.stream)
            timeline.set_stream(self)
            return self

        def __exit__(self, *error):
            timeline.set_stream(self._outer.pop())

        def record_event(self, event=None):
            event = event or Event()
            event.record(self)
            return event

        def wait_event(self, event):
            timeline.touch()
            self.clock |= event.clock
            for record in open_records:
                record.stream_waits.append((self.number, event.stream.number))

        def wait_stream(self, stream):
            self.wait_event(stream.record_event())

        def synchronize(self):
            timeline.sync("Stream.synchronize", self.clock)

    Stream()
    return Stream, Event


@contextmanager
def on_stream(stream):
    if stream is None:
        yield
    else:
        with stream:
            yield
