"""From a variant to a cubin, through NVRTC and the disk store. Needs no GPU and no toolkit."""

import hashlib
from functools import cache
from importlib import resources
from typing import Any, NamedTuple

from ... import _store
from .libraries import nvrtc
from .variant import Variant

_OPTIONS = ("--std=c++20",)


class Cubin(NamedTuple):
    symbol: str
    image: bytes
    log: str = ""
    from_disk: bool = False


@cache
def headers() -> dict[str, bytes]:
    files = resources.files(__package__).joinpath("kernels").iterdir()
    return dict(sorted((f.name, f.read_bytes()) for f in files if f.name.endswith(".cuh")))


@cache
def compiler_stamp() -> dict[str, str]:
    source = hashlib.sha256(repr((headers(), _OPTIONS)).encode()).hexdigest()[:16]
    return {"nvrtc": ".".join(map(str, _checked(nvrtc().nvrtcVersion()))), "kernel_source": source}


def cubin_for(variant: Variant, architecture: str, purpose: str) -> Cubin:
    """The stored cubin, or a fresh one. `purpose` names the problem if compiling is forbidden."""
    stamp = {"architecture": architecture, **compiler_stamp()}
    if stored := _store.load("cubin", variant.kernel, stamp):
        symbol, _, image = stored.partition(b"\n")
        return Cubin(symbol.decode(), image, from_disk=True)
    _store.check_may_build(purpose)
    cubin = compile_variant(variant, architecture)
    _store.save("cubin", variant.kernel, stamp, cubin.symbol.encode() + b"\n" + cubin.image)
    return cubin


def compile_variant(variant: Variant, architecture: str, *extra_options: str) -> Cubin:
    api, files, name = nvrtc(), headers(), variant.kernel.encode()
    source = f'#include "{variant.header}"'.encode()
    names = [file.encode() for file in files]
    (program,) = _checked(
        api.nvrtcCreateProgram(source, b"cudnnfuse.cu", len(files), list(files.values()), names)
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
        return Cubin(
            symbol.decode(), _read(api.nvrtcGetCUBINSize, api.nvrtcGetCUBIN, program), text
        )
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
