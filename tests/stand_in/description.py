"""Makes `torch.cuda`, `torch.mps` and `torch.accelerator` describe the card."""

import time
from contextlib import nullcontext
from functools import cache, partial

import torch
import torch._functorch.config

from stand_in import attention_choice, shim
from stand_in.graphs import Graph, capturing
from stand_in.limits import AMPERE
from stand_in.timeline import on_stream, stream_types

# What PyPI's build of torch 2.11 has kernels for.
_ARCHITECTURES = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"]


def describe(device, library):
    card, timeline, generator = device.card, device.timeline, device.generator
    shim.library().install(card.type == "cuda")
    torch.autograd.set_multithreading_enabled(False)  # so that any other thread is the project's own
    Stream, Event = stream_types(timeline, time.perf_counter)

    def reset_peak(*device):
        timeline.peak = timeline.allocated

    def touching(function):
        """A call into the driver, whichever device it names."""
        return lambda *device, **named: (timeline.touch(), function())[1]

    shared = {
        "is_available": lambda: True,
        "device_count": lambda: card.count,
        "synchronize": touching(timeline.sync_device),
        "empty_cache": touching(lambda: None),
    }
    memory = {
        "memory_allocated": touching(lambda: timeline.allocated),
        "memory_reserved": touching(lambda: timeline.allocated),
        "max_memory_allocated": touching(lambda: timeline.peak),
        "max_memory_reserved": touching(lambda: timeline.peak),
        "reset_peak_memory_stats": reset_peak,
        "current_stream": lambda device=None: timeline.stream,
        "set_stream": timeline.set_stream,
    }
    own = {
        "Event": Event,
        "manual_seed": generator.manual_seed,
        "get_rng_state": lambda device=None: generator.get_state(),
        "set_rng_state": lambda state, device=None: generator.set_state(state),
    }
    for key in ("Autograd" + card.type.upper(), card.type.upper()):
        library.m.impl(
            "aten::scaled_dot_product_attention", key, partial(attention_choice.attend, card), False
        )
    torch.UntypedStorage.clone = _clone_storage
    vars(torch.accelerator).update({name: _another(function) for name, function in (shared | memory).items()})
    vars(getattr(torch, card.type)).update(shared | own)
    if card.type == "mps":
        vars(torch.mps).update(
            current_allocated_memory=memory["memory_allocated"],
            driver_allocated_memory=memory["memory_reserved"],
            recommended_max_memory=lambda: card.memory,
        )
        vars(torch.backends.mps).update(
            is_available=cache(lambda: True),  # Dynamo unwraps it
            is_built=lambda: True,
            is_macos_or_newer=lambda major, minor: major <= 14,
            get_name=lambda: card.name,
        )
        return

    torch.cuda._CudaDeviceProperties = type("Properties", (), {})  # which Dynamo takes for a constant
    properties = torch.cuda._CudaDeviceProperties()
    vars(properties).update(
        name=card.name,
        major=card.capability[0],
        minor=card.capability[1],
        total_memory=card.memory,
        multi_processor_count=card.multiprocessors,
        memory_clock_rate=2_619_000,
        memory_bus_width=5120,
        uuid="stand-in",
    )
    vars(torch.cuda).update(
        memory,
        Stream=Stream,
        stream=on_stream,
        default_stream=lambda device=None: timeline.streams[0],
        CUDAGraph=type("CUDAGraph", (Graph,), {"_device": device}),
        graph=partial(capturing, timeline, Stream),
        graph_pool_handle=lambda: (0, 1),
        get_sync_debug_mode=lambda: timeline.sync_debug_mode,
        set_sync_debug_mode=partial(setattr, timeline, "sync_debug_mode"),
        _lazy_init=lambda: None,
        _exchange_device=lambda index: 0,
        _maybe_exchange_device=lambda index: 0,
        is_initialized=lambda: True,
        current_device=lambda: 0,
        set_device=lambda device: None,
        device=lambda device: nullcontext(),
        manual_seed_all=generator.manual_seed,
        get_arch_list=lambda: _ARCHITECTURES,
        get_device_properties=lambda device=None: properties,
        get_device_name=lambda device=None: card.name,
        get_device_capability=lambda device=None: card.capability,
        is_bf16_supported=lambda including_emulation=True: including_emulation or card.capability >= AMPERE,
        is_current_stream_capturing=lambda: timeline.capture is not None,
        mem_get_info=touching(lambda: (card.memory - timeline.allocated, card.memory)),
    )
    torch._functorch.config.graphsafe_rng_functionalization = False  # it needs CUDA's own generators
    torch.version.cuda = "13.0"
    torch.backends.cudnn.version = lambda: 91900
    torch.backends.cuda.is_flash_attention_available = lambda: True
    torch.Tensor.record_stream = lambda tensor, stream: timeline.record_stream(tensor, stream)


def _another(function):
    """Dynamo knows torch's functions by identity, so no two names may share one."""
    return lambda *args, **kwargs: function(*args, **kwargs)


def _clone_storage(storage):
    """For `copy.deepcopy`."""
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).clone().untyped_storage()
