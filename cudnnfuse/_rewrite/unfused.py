"""What this package offers on a torch that lacks a private name which it needs."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NoReturn

from torch import nn
from torch.fx import GraphModule

from .._torch_private import LACKS, step_aside, too_new


class Unfused:
    """Models stay stock, and graphs run as they were captured."""

    def __init__(self, lack: str) -> None:
        self._lack = lack

    def _warn(self) -> None:
        if not LACKS["plans"]:  # or the import has said it
            step_aside(self._lack, "fuse and the torch.compile backend leave models unfused")

    def fuse(
        self,
        model: nn.Module,
        *,
        inductor: bool = False,
        group_casts: bool = True,
        replay: bool | None = None,
    ) -> nn.Module:
        self._warn()
        return model

    def unfuse(self, model: nn.Module) -> nn.Module:
        return model

    def fused_for_now(self, model: nn.Module, _: object) -> AbstractContextManager[nn.Module]:
        return nullcontext(self.fuse(model))

    def compile_graph(
        self, module: GraphModule, example_inputs: Sequence[Any], **settings: object
    ) -> Callable[..., Any]:
        self._warn()
        return module.forward

    def status(self, model: nn.Module) -> NoReturn:
        self.explain(model)

    def explain(self, model: nn.Module, *inputs: object, **keywords: object) -> NoReturn:
        raise RuntimeError(f"nothing is fused: {too_new(self._lack)}")
