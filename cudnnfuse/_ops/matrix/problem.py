"""What the problems of the ops over matrices have in common."""

from dataclasses import dataclass

from ..._planning.problem import Choice, Problem
from ..._runtime.plan import Run
from . import rules


@dataclass(frozen=True, eq=False, kw_only=True)
class MatrixProblem(Problem[Run]):
    def torch_only(self) -> Choice | None:
        """A manifest may list it for a GPU on which no call poses it."""
        if self.device.type == "cuda" and not rules.has_products(self.device):
            return Choice("torch", "the kernels' matrix products cannot run on this GPU")
        return super().torch_only()
