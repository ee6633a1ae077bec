"""cuDNN refuses, and the kernels take over."""

from typing import Any, NoReturn

from ..._runtime import Refusal


def forward(*_: Any) -> NoReturn:
    raise Refusal("its graphs cannot read windows that overlap")


backward = forward
