"""Runs the device's operators: each is checked and recorded, and its tensors are the CPU's while it computes."""

import threading
import weakref
from contextlib import contextmanager
from functools import cached_property, partial

import torch
from torch._C import DispatchKey, DispatchKeySet

from stand_in import kernels, limits, shim
from stand_in.record import Transfer, caller, open_records
from stand_in.timeline import Hazard

_CPU = torch.device("cpu")
_POISON = 0xFF  # in every byte: NaN as a float, and -1 as an integer
_LAUNCH_NOTHING = {"empty", "empty_strided", "resize_", "set_", "is_set_to", "_local_scalar_dense"}
# Composite operators that would look for a kernel of the device's own, or that are one launch on CUDA.
_TAKEN_WHOLE = ("aten::convolution", "aten::convolution_backward")
_TAKEN_WHOLE_ON_CUDA = "aten::_foreach_"
_ABOVE_THE_KERNEL = (
    DispatchKeySet(DispatchKey.AutogradFunctionality)
    .add(DispatchKey.ADInplaceOrView)
    .add(DispatchKey.AutocastCPU)
    .add(DispatchKey.Python)
    .add(DispatchKey.PythonTLSSnapshot)
)


def tensors_in(values):
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(value)
    return found


class Operator:
    """Looked up at its first call, as most of torch's are never called."""

    def __init__(self, full_name):
        self.name, _, self._overload = full_name.removeprefix("aten::").partition(".")

    @cached_property
    def aten(self):
        return getattr(getattr(torch.ops.aten, self.name), self._overload or "default")

    @cached_property
    def tensor_positions(self):
        return [index for index, one in enumerate(self.aten._schema.arguments) if str(one.type) == "Tensor"]

    @cached_property
    def _written(self):
        arguments = enumerate(self.aten._schema.arguments)
        return [(index, one.name) for index, one in arguments if one.alias_info and one.alias_info.is_write]

    @cached_property
    def launches(self):
        return not self.aten.is_view and self.name not in _LAUNCH_NOTHING

    @cached_property
    def is_random(self):
        return torch.Tag.nondeterministic_seeded in self.aten.tags

    def written(self, args, kwargs):
        return tensors_in(
            args[index] if index < len(args) else kwargs.get(name) for index, name in self._written
        )


class Device:
    def __init__(self, timeline, generator):
        self.timeline = timeline
        self.card = timeline.card
        self.generator = generator
        self._lock = threading.RLock()

    def register(self, library):
        key = self.card.type.upper()
        has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
        for name in torch._C._dispatch_get_all_op_names():
            is_taken = has_kernel(name, "CPU") or has_kernel(name, key) or name in _TAKEN_WHOLE
            if key == "CUDA":
                is_taken = is_taken or name.startswith(_TAKEN_WHOLE_ON_CUDA) or name in kernels.CUDA_ONLY
            if is_taken and name.startswith("aten::"):
                library.m.impl(name, key, partial(self._dispatch, self._run, Operator(name)), False)
        library.m.impl("aten::copy_", key, partial(self._dispatch, self._copy, Operator("copy_")), False)

    @contextmanager
    def _below_autograd(self):
        with (
            self._lock,
            torch._C.DisableTorchFunction(),
            torch._C._ExcludeDispatchKeyGuard(_ABOVE_THE_KERNEL),
        ):
            self.timeline.touch()
            yield

    def _dispatch(self, run, operator, /, *args, **kwargs):
        with self._below_autograd():
            args = list(args)
            for index in operator.tensor_positions:
                if index < len(args) and isinstance(args[index], int | float | complex):
                    args[index] = shim.as_tensor(args[index])
            return run(operator, args, kwargs)

    def _run(self, operator, args, kwargs):
        name = operator.name
        tensors = tensors_in([*args, *kwargs.values()])
        on_device = [tensor for tensor in tensors if not tensor.is_cpu]
        written = operator.written(args, kwargs)
        if len(on_device) < len(tensors):
            self._check_host_tensors(name, args, tensors, written)
        if kwargs.get("generator") is not None:
            raise RuntimeError(f"Expected a '{self.card.type}' device type for generator but found 'cpu'")
        dtypes = {tensor.dtype for tensor in on_device}
        limits.check_supported(self.card, name, args, kwargs, dtypes)
        if "device" in kwargs:
            kwargs["device"] = _CPU
        graph = self.timeline.capture if operator.launches else None
        if graph:
            graph.before_write(written)
        if name == "set_" and len(args) > 1 and torch.is_storage(args[1]):
            shim.library().relabel_storage(args[1]._cdata, False)  # the result labels it again

        with _as_cpu(on_device), self._random_state(operator):
            result = kernels.compute(operator, args, kwargs)
        results = tensors_in([result])
        shim.relabel(results, True)

        new = [tensor for tensor in results if not operator.aten.is_view and self.timeline.allocate(tensor)]
        if graph:
            graph.add(operator, args, kwargs, results)
        if operator.launches:
            self._launch(name, on_device, written + new)
        elif name == "_local_scalar_dense":
            self.timeline.launch(name, on_device, [])
        for record in open_records:
            record.allocations.update((name, _name_of(one.dtype), tuple(one.shape)) for one in new)
        if limits.makes_the_host_wait(name, args, kwargs):
            self.timeline.sync("item" if name == "_local_scalar_dense" else name)
        return result

    def replay(self, calls):
        with self._below_autograd():
            read, written = [], []
            for operator, args, kwargs, captured in calls:
                on_device = [
                    one for one in tensors_in([args, list(kwargs.values()), captured]) if not one.is_cpu
                ]
                read += on_device
                self._count(operator.name, on_device)
                written += [one for one in operator.written(args, kwargs) + captured if not one.is_cpu]
                with _as_cpu(on_device), self._random_state(operator):
                    results = tensors_in([kernels.compute(operator, args, kwargs)])
                    for place, result in zip(captured, results, strict=False):
                        place.copy_(result)
            self._launch("graph_replay", read, written)

    def _launch(self, name, read, written):
        self.timeline.launch(name, read, written)
        self._count(name, read or written)
        for record in open_records:
            record.streams[self.timeline.stream.number] += 1

    def _count(self, name, tensors):
        dtypes = tuple(sorted({_name_of(tensor.dtype) for tensor in tensors}))
        for record in open_records:
            record.operators[name, dtypes] += 1

    def _check_host_tensors(self, name, args, tensors, written):
        """An operator takes scalars from the host, and indexing takes indices, which it copies over."""
        indices = tensors_in(args[1]) if name in limits.INDEXING and not args[0].is_cpu else []
        for tensor in tensors:
            if not tensor.is_cpu:
                continue
            if any(tensor is index for index in indices):
                self._transfer("device", tensor, blocking=True)
            elif tensor.ndim or any(tensor is other for other in written) or name in ("cat", *limits.MATMULS):
                raise RuntimeError(
                    "Expected all tensors to be on the same device, but found at least two devices, "
                    f"{self.timeline.device} and cpu! (in {name})"
                )

    @contextmanager
    def _random_state(self, operator):
        """The device has a generator of its own."""
        if not operator.is_random:
            yield
            return
        host_state = torch.get_rng_state()
        torch.set_rng_state(self.generator.get_state())
        try:
            yield
        finally:
            self.generator.set_state(torch.get_rng_state())
            torch.set_rng_state(host_state)

    def _copy(self, operator, args, kwargs):
        target, source, non_blocking = (*args, False)[:3]
        read, written = ([tensor] if not tensor.is_cpu else [] for tensor in (source, target))
        if read and not written and self.card.type == "mps" and source.dtype != target.dtype:
            raise Hazard(
                f"On MPS, a copy to the host that also casts may overwrite its source, in {caller()}"
            )
        if self.timeline.capture:
            self.timeline.capture.before_write(written)
            self.timeline.capture.add(operator, [target, source], {}, [])
        with _as_cpu(read + written):
            target.copy_(source)
        if not target.numel():
            return target
        self._launch("copy_", read, written)
        if not read:
            self._upload(source, non_blocking)
        elif not written:
            self._download(target, non_blocking)
        return target

    def _upload(self, source, non_blocking):
        """CUDA stages pageable memory at once, and keeps pinned memory alive. MPS reads either in place, later."""
        self._transfer("device", source, blocking=not non_blocking)
        if not non_blocking or (self.card.type == "cuda" and not source.is_pinned()):
            return
        where, values = caller(), _bytes_of(source).clone()
        storage = weakref.ref(source.untyped_storage())

        def check():
            if storage() is None and self.card.type == "mps":
                raise Hazard(f"The source of a non-blocking copy was freed before it was read, in {where}")
            if storage() is not None and not torch.empty(0, dtype=torch.uint8).set_(storage()).equal(values):
                raise Hazard(f"The source of a non-blocking copy changed before it was read, in {where}")

        self.timeline.when_done(check)

    def _download(self, target, non_blocking):
        """CUDA blocks on pageable memory, whatever was asked. Otherwise the values arrive when the host waits."""
        blocking = not non_blocking or (self.card.type == "cuda" and not target.is_pinned())
        self._transfer("host", target, blocking)
        if blocking:
            return
        target, values = target.data, target.clone()
        poison = torch.full((target.element_size(),), _POISON, dtype=torch.uint8).view(target.dtype)
        target.copy_(poison[0])
        self.timeline.when_done(partial(_deliver, target, values))

    def _transfer(self, to, host_tensor, blocking):
        stream = self.timeline.stream.number
        transfer = Transfer(to, host_tensor.nbytes, blocking, host_tensor.is_pinned(), stream, caller())
        for record in open_records:
            record.transfers.append(transfer)
        if blocking:
            self.timeline.sync(f"copy to {to}")


def _deliver(target, values):
    with torch.inference_mode():
        target.copy_(values)


def _bytes_of(tensor):
    return torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


def _name_of(dtype):
    return str(dtype).removeprefix("torch.")


@contextmanager
def _as_cpu(tensors):
    shim.relabel(tensors, False)
    try:
        yield
    finally:
        shim.relabel(tensors, True)
