"""The structs that kernels take by value, as the host packs them."""

import re
from collections.abc import Iterator
from struct import Struct, calcsize

from torch import Tensor

TENSOR_MAP = "128s"  # It is aligned to its size, so such fields must come last in a struct.


class CStruct:
    """A C++ struct's fields, each with its `struct` format, of which the first code is the widest.

    An address must have the code "P", by which a launch list finds it.
    `checks` has the compiler compare every offset and size with the device's definition.
    """

    def __init__(self, name: str, **fields: str) -> None:
        self.format = self.checks = ""
        for field, codes in fields.items():
            if codes.startswith(TENSOR_MAP):
                self.format += f"{-calcsize(self.format) % calcsize(TENSOR_MAP)}x"
            offset = calcsize(f"{self.format} 0{codes.lstrip('0123456789')[0]}")
            self.format += codes
            self.checks += f"static_assert(OFFSET_OF({name}, {field}) == {offset});\n"
            self.checks += f"static_assert(sizeof({name}::{field}) == {calcsize(codes)});\n"
        self.packer = Struct(self.format + "0Q" * ("P" in self.format or "Q" in self.format))
        self.checks += f"static_assert(sizeof({name}) == {self.packer.size});\n"


class DisplacedAddress(int):
    """An address that may lie outside its tensor, because the kernel adds an offset to it."""

    inside: int  # the tensor's own

    def __new__(cls, inside: int, offset: int) -> "DisplacedAddress":
        address = super().__new__(cls, inside - offset)
        address.inside = inside
        return address


def fields_of(packer: Struct) -> Iterator[tuple[str, int]]:
    """The code and the offset of each value that the packer takes."""
    before = ""
    for count, code in re.findall(r"(\d*)(\S)", packer.format):
        first = calcsize(f"{before}0{code}")
        values = {"x": 0, "s": 1}.get(code, int(count or 1))
        yield from ((code, first + at * calcsize(code)) for at in range(values))
        before += count + code


def addresses(*tensors: Tensor | None) -> list[int]:
    return [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
