"""From a variant to a cubin, through NVRTC and the disk store. Needs no GPU and no toolkit."""

import hashlib
import os
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from itertools import count
from typing import Any, NamedTuple

from .. import source, store
from ..plan import Refusal
from ..progress import waiting
from .libraries import nvrtc

_OPTIONS = ("--std=c++20",)

_MAX_THREADS = 16

_compilations = count(1)


class Variant(NamedTuple):
    header: str
    kernel: str  # a C++ name, with its template arguments
    checks: str = ""  # generated source, and static assertions of what the host assumes

    @property
    def stub(self) -> str:
        return f'#include "{self.header}"\n{self.checks}'


class Cubin(NamedTuple):
    symbol: str
    image: bytes  # PTX, for a "compute_" architecture
    log: str = ""
    from_disk: bool = False


# NVRTC releases the GIL, so threads compile in parallel. They start when they are first needed.
_pool = ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS), "cudnnfuse-nvrtc")
_pending: dict[tuple[Variant, str], Future[Cubin]] = {}


@cache
def headers() -> dict[str, bytes]:
    """Every header of the package. They include each other by their bare names."""
    return {path.name: path.read_bytes() for path in source.files("**/*.cuh")}


def fingerprint() -> dict[str, str]:
    version = ".".join(map(str, _checked(nvrtc().nvrtcVersion())))
    return {"nvrtc": version, "kernel_source": source.digest("**/*.cuh")}


def architecture_for(capability: tuple[int, int]) -> str:
    """The GPU's own if NVRTC knows it, or else the nearest older one, whose PTX the driver runs."""
    own, (known,) = 10 * capability[0] + capability[1], _checked(nvrtc().nvrtcGetSupportedArchs())
    if own in known:
        return "sm_90a" if own == 90 else f"sm_{own}"  # "a" adds Hopper's own matrix instructions
    if older := [each for each in known if each < own]:
        return f"compute_{max(older)}"
    raise Refusal(f"this NVRTC no longer compiles for sm_{own}", about_machine=True)


def cubin_for(variant: Variant, architecture: str, purpose: str) -> Cubin:
    """The stored cubin, or a fresh one. `purpose` names the problem to the user."""
    if not (started := _pending.get((variant, architecture))):
        if stored := store.load(*_label(variant, architecture)):
            symbol, _, image = stored.partition(b"\n")
            return Cubin(symbol.decode(), image, from_disk=True)
        store.check_may_build(purpose)
    with waiting(f"compiling kernel {next(_compilations)}, for {purpose}"):
        cubin = started.result() if started else _compile_and_store(variant, architecture)
    _pending.pop((variant, architecture), None)
    return cubin


def _compile_and_store(variant: Variant, architecture: str) -> Cubin:
    cubin = compile_variant(variant, architecture)
    store.save(*_label(variant, architecture), cubin.symbol.encode() + b"\n" + cubin.image)
    return cubin


def compile_later(variant: Variant, architecture: str, purpose: str) -> bool:
    """Start what `cubin_for` will wait for. False if the cubin is stored already."""
    if (variant, architecture) not in _pending:
        if store.load(*_label(variant, architecture)):
            return False
        store.check_may_build(purpose)
        started = _pool.submit(_compile_and_store, variant, architecture)
        _pending[variant, architecture] = started
    return True


def pending_compilations() -> int:
    """How many `compile_later` has started that nobody has waited for yet."""
    return len(_pending)


def _label(variant: Variant, architecture: str) -> tuple[str, str, dict[str, str]]:
    stub = hashlib.sha256(repr((variant.stub, _OPTIONS)).encode()).hexdigest()[:32]
    return "cubin", variant.kernel, {"architecture": architecture, **fingerprint(), "stub": stub}


def compile_variant(variant: Variant, architecture: str, *extra_options: str) -> Cubin:
    api, files, name = nvrtc(), headers(), variant.kernel.encode()
    stub = variant.stub.encode()
    names = [file.encode() for file in files]
    (program,) = _checked(
        api.nvrtcCreateProgram(stub, b"cudnnfuse.cu", len(files), list(files.values()), names)
    )
    try:
        _checked(api.nvrtcAddNameExpression(program, name))
        options = [f"--gpu-architecture={architecture}", *_OPTIONS, *extra_options]
        (status,) = api.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
        log = _read(api.nvrtcGetProgramLogSize, api.nvrtcGetProgramLog, program)
        text = log.rstrip(b"\0").decode(errors="replace")
        if status != 0:
            raise RuntimeError(
                f"NVRTC could not compile {variant.kernel} for {architecture}:\n{text}"
            )
        (symbol,) = _checked(api.nvrtcGetLoweredName(program, name))
        if architecture.startswith("compute_"):
            image = _read(api.nvrtcGetPTXSize, api.nvrtcGetPTX, program)
        else:
            image = _read(api.nvrtcGetCUBINSize, api.nvrtcGetCUBIN, program)
        return Cubin(symbol.decode(), image, text)
    finally:
        api.nvrtcDestroyProgram(program)


def _read(size_of: Any, fill: Any, program: Any) -> bytes:
    buffer = bytearray(*_checked(size_of(program)))
    _checked(fill(program, buffer))
    return bytes(buffer)


def _checked(returned: tuple[Any, ...]) -> tuple[Any, ...]:
    if returned[0] != 0:
        raise RuntimeError(f"NVRTC failed: {returned[0].name}")
    return returned[1:]
