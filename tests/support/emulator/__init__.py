"""Runs the real kernels and the real CUDA backend on CPU tensors; see hardware.cuh here."""

import ctypes
import hashlib
import os
import shutil
import struct
import subprocess
import tempfile
from contextlib import nullcontext
from functools import cache, partial
from pathlib import Path

import torch

from cudnnfuse._runtime.cuda import compiler
from cudnnfuse._runtime.cuda.driver import Kernel, Limits
from cudnnfuse._runtime.cuda.tensor_maps import TensorMap
from cudnnfuse._runtime.recording import current_recorder

_HERE = Path(__file__).parent
_FLAGS = ["-std=c++20", "-w", "-fPIC", "-fvisibility-inlines-hidden"]
_FLAGS += ["-pipe", "-fno-exceptions", "-fno-asynchronous-unwind-tables"]  # for quicker builds
_FAULTS = {1: "deadlock", 2: "misaligned access", 3: "write past shared memory"}
_ENTRY = """
{stub}
extern "C" int size_of(int which) {{ return emulator::size_of({kernel}, which); }}
extern "C" int launch(void* a, void* b, u32 blocks, u32 threads, u32 shared, u32 together) {{
  return emulator::launch({kernel}, a, b, blocks, threads, shared, together);
}}
"""

IS_AVAILABLE = shutil.which("g++") is not None


def _built(name, level, sources, *arguments):
    """Built once for all the workers of a test run, in the run's own cache folder."""
    result = Path(os.environ["CUDNNFUSE_CACHE_DIR"], "emulator", level, name)
    if not result.exists():
        result.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=result.parent) as folder:
            for file, text in sources.items():
                Path(folder, file).write_bytes(text)
            subprocess.run(["g++", *_FLAGS, level, *arguments, "-o", "out"], cwd=folder, check=True)
            Path(folder, "out").replace(result)
    return result


@cache
def _library(variant):
    level = "-O1" if "Matrix" in variant.checks else "-O0"
    stand_ins = {path.name: path.read_bytes() for path in _HERE.glob("*.cuh")}
    entry = _ENTRY.format(stub=variant.stub, kernel=variant.kernel).encode()
    sources = {**compiler.headers(), **stand_ins, "entry.cpp": entry}
    standard = _built("standard.h.gch", level, {}, _HERE / "standard.h").with_suffix("")
    name = hashlib.sha256(repr(variant).encode()).hexdigest()[:16]
    library = _built(f"{name}.so", level, sources, "-include", standard, "-shared", "entry.cpp")
    return ctypes.CDLL(str(library))


class EmulatedGpu:
    """A small GPU, so that small tensors overflow its shared memory and take several rounds."""

    name = "emulator"
    limits = Limits(
        sms=4, shared_bytes=64 << 10, l2_bytes=64 << 10, cooperative=True, clusters=True
    )

    def kernel(self, variant, purpose):
        return Kernel(_library(variant), from_disk=False)

    def empty(self, sizes, strides, dtype):
        assert type(sizes) is type(strides) is tuple  # the real one takes nothing else
        return torch.empty_strided(sizes, strides, dtype=dtype)

    def current(self):
        return nullcontext()

    def tensor_map(self, address, columns, sizes, strides):
        assert not any(each % 16 for each in (address, *strides)) and min(columns, *sizes) > 0
        layout = columns, *(*sizes, 1, 1)[:3], *(*strides, 0, 0)[:3]
        return TensorMap(address, lambda address: struct.pack("8Q64x", address, *layout))

    def selected(self, run):
        return run

    def launcher(self, kernel, grid, constants, operands, if_too_large=None):
        library = kernel.function
        assert (len(constants[0]), operands.size) == (library.size_of(0), library.size_of(1))
        assert grid.shared_bytes <= self.limits.shared_bytes
        assert not grid.cooperative or grid.blocks <= self.limits.sms
        return EmulatedLauncher(self, library, grid, constants, operands).launch


class EmulatedLauncher:
    def __init__(self, gpu, library, grid, constants, packer):
        self.gpu, self.packer, self.workspace_bytes = gpu, packer, grid.workspace_bytes
        self._library, self._grid, self._constants = library, grid, constants

    def launch(self, *values):
        if (recorder := current_recorder()) and recorder.skips_launches:
            return recorder.note_launch(self, values)
        workspace = self.gpu.empty((self.workspace_bytes,), (1,), torch.uint8)
        for call in self.bound_to(self.packer.pack(workspace.data_ptr(), *values)):
            call()
        if recorder:
            recorder.note_launch(self, values)

    def bound_to(self, operands):
        return [partial(self._run, each, operands) for each in self._constants]

    def _run(self, constants, operands):
        grid = self._grid
        together = grid.blocks if grid.cooperative else grid.cluster
        fault = self._library.launch(constants, bytes(operands), *grid[:3], together)
        assert not fault, _FAULTS[fault]
        return (0,)
