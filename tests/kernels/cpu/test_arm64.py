"""The C kernels, cross-compiled by Clang for arm64 and run under qemu-user, give torch's results."""

import ctypes
import re
import shutil
import struct
import subprocess
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from models.tiny_models import (
    assert_alike,
    cached_logits,
    documents_of,
    loss_and_gradients,
    random_ids,
    tiny_model,
)

from kilnlm.kernels import apply_kernels
from kilnlm.kernels.cpu import autograd_functions, library
from kilnlm.runtime.arithmetic import round_up
from kilnlm.runtime.system import c_compiler

SYSROOT = Path("/usr/aarch64-linux-gnu")
CLANG = ["clang", "--target=aarch64-linux-gnu"]
SOURCES = sorted(Path(library.__file__).parent.glob("*.c"))
ADDRESS, MEMORY_BYTES = 0x2000_0000_0000, 2**24  # of the shared memory, in the emulated process
CALL = struct.Struct("32s24qd")

pytestmark = pytest.mark.skipif(
    not (all(map(shutil.which, ("clang", "ld.lld", "qemu-aarch64"))) and (SYSROOT / "include").is_dir()),
    reason="needs clang, lld, qemu-user, libc6-dev-arm64-cross and libgcc-12-dev-arm64-cross",
)


def compile_command(system, compiler):
    """What kilnlm runs on an arm64 machine."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(c_compiler, "sys", SimpleNamespace(platform=system))
        patch.setattr("platform.machine", lambda: "arm64" if system == "darwin" else "aarch64")
        patch.setenv("CC", " ".join(compiler))
        return c_compiler.compile_command(Path("/torch/lib"))


class EmulatedLibrary:
    """Each tensor's storage is copied into the shared memory for a call, and back after it."""

    def __init__(self, process, memory):
        self.called = set()
        self._process, self._memory = process, memory
        self._lent = {}  # the offset and the bytes of each storage, by its address
        self._used = 0

    def _copy_in(self, content):
        offset = self._used
        self._used = round_up(offset + len(content), 64)
        self._memory[offset : offset + len(content)] = content
        return offset

    def data_pointer(self, tensor):
        if tensor is None:
            return ctypes.c_void_p()
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in self._lent:
            content = torch.empty(0, dtype=torch.uint8).set_(storage).numpy()
            self._lent[storage.data_ptr()] = self._copy_in(content), content
        offset, _ = self._lent[storage.data_ptr()]
        return ctypes.c_void_p(ADDRESS + offset + tensor.data_ptr() - storage.data_ptr())

    def _call(self, name, arguments):
        words, real = [], 0.0
        for argument in arguments:
            if isinstance(argument, ctypes.c_double):
                real = argument.value
            elif isinstance(argument, ctypes.c_int64 | ctypes.c_void_p):
                words.append(argument.value or 0)
            else:  # a struct, by reference
                words.append(ADDRESS + self._copy_in(np.frombuffer(argument._obj, np.uint8)))
        self._process.stdin.write(CALL.pack(name.encode(), *words, *[0] * (24 - len(words)), real))
        (result,) = struct.unpack("q", self._process.stdout.read(8))
        for offset, content in self._lent.values():
            content[:] = self._memory[offset : offset + len(content)]
        self._lent, self._used = {}, 0
        self.called.add(name)
        return result

    def __getattr__(self, name):
        if name == "batched_gemm":  # on arm64, torch multiplies
            raise AttributeError(name)
        return lambda *arguments: self._call(name, arguments)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("arm64")
    linker = [*CLANG, "-fuse-ld=lld"]
    # The loops run on one thread, and keep their `omp simd`.
    command = [word.replace("-fopenmp", "-fopenmp-simd") for word in compile_command("linux", linker)]
    subprocess.run([*command, "-Wall", "-Werror", *SOURCES, "-o", folder / "kernels.so", "-lm"], check=True)
    caller = Path(__file__).with_name("arm64_caller.c")
    subprocess.run([*linker, "-rdynamic", caller, "-o", folder / "caller"], check=True)
    return folder


@pytest.fixture
def emulated(built, tmp_path, monkeypatch):
    memory = np.memmap(tmp_path / "memory", np.uint8, "w+", shape=MEMORY_BYTES)
    arguments = [built / "caller", built / "kernels.so", memory.filename, str(ADDRESS), str(MEMORY_BYTES)]
    with subprocess.Popen(
        ["qemu-aarch64", "-L", SYSROOT, *arguments], bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as process:
        kernels = EmulatedLibrary(process, memory)
        monkeypatch.setattr(library, "load_library", lambda: kernels)
        for module in (library, autograd_functions):
            monkeypatch.setattr(module, "data_pointer", kernels.data_pointer)
        yield kernels


@pytest.mark.parametrize(
    ("seq_len", "head_dim", "kv_heads", "masked"),
    [(1, 2, 4, False), (37, 8, 2, True), (75, 22, 1, False), (90, 64, 2, True)],
)
def test_every_kernel_gives_torch_s_results(emulated, seq_len, head_dim, kv_heads, masked):
    model = tiny_model(head_dim=head_dim, num_key_value_heads=kv_heads)
    ids = random_ids(model, 2, seq_len + 1)
    documents = documents_of((ids[:, :-1] < 3).cumsum(1)) if masked else None
    plain = loss_and_gradients(model, ids, documents=documents)
    plain_logits = model(ids[:1, :9]).logits

    apply_kernels(model)
    assert_alike(loss_and_gradients(model, ids, documents=documents), plain)
    torch.testing.assert_close(cached_logits(model.eval(), ids[:1, :9]), plain_logits, rtol=0, atol=1e-4)
    if seq_len > 1:
        sources = "\n".join(file.read_text() for file in SOURCES)
        assert emulated.called == set(re.findall(r"(?m)^(?:void|size) (\w+)\(", sources)) - {"batched_gemm"}


def test_for_a_mac_they_compile_to_neon_on_torch_s_openmp_runtime(tmp_path):
    # Apple's headers cannot be had here. glibc's stand in, once a macro that clashes with them is out of the way.
    clang = ["clang", "--target=arm64-apple-macos14", "-U__nonnull", f"-isystem{SYSROOT}/include"]
    *command, runtime = compile_command("darwin", clang)
    assert runtime == "/torch/lib/libomp.dylib"
    subprocess.run(
        [*command, "-w", "-S", "-mllvm", "-aarch64-neon-syntax=generic", *SOURCES], cwd=tmp_path, check=True
    )
    for source in SOURCES:
        assembly = (tmp_path / source.name).with_suffix(".s").read_text()
        if source.name == "gemm.c":
            assert "batched_gemm" not in assembly
        else:
            assert re.search(r"fmla\s+v\d+\.4s", assembly) and "__kmpc_fork_call" in assembly


def test_attention_s_matmuls_keep_their_accumulators_in_registers():
    (source,) = (file for file in SOURCES if file.name == "tiled_attention.c")
    command = [*compile_command("linux", CLANG), "-S", source, "-o", "-"]
    assembly = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    blocks = re.split(r"\n(?=\.LBB|// %bb)", assembly)
    loops = [block for block in blocks if block.count("fmla") >= 16 and "fsub" not in block]
    assert len(loops) >= 7
    assert not any(re.search(r"\sq\d+.*(Spill|Reload)", loop) for loop in loops)
