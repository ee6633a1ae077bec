"""The tile sizes of matrix.cuh, and the kernels of one plan."""

from collections.abc import Sequence
from struct import pack
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._planning import Problem
from ..._runtime import BuildOptions, Plan, Refusal
from ..._runtime.cuda import driver
from ..._runtime.cuda.compiler import Variant
from ..._runtime.cuda.driver import Grid, Launch
from ..._runtime.cuda.structs import CStruct
from ..._runtime.plan import Run

SIDE, PANEL_BYTES, TILE_ROWS, THREADS = 64, 8192, 128, 256
MIN_STAGES, MAX_STAGES = 3, 8
BARRIER_BYTES = 8 * MAX_STAGES
_SYSTEM_BYTES = 1024  # the driver reserves this much of each block's shared memory


class TileWidth(NamedTuple):
    panels: int

    @classmethod
    def covering(cls, columns: int) -> "TileWidth":
        return cls(1 if columns <= SIDE else 2)

    @property
    def columns(self) -> int:
        return self.panels * SIDE

    @property
    def blocks_per_sm(self) -> int:
        return 2 // self.panels

    def shared_limit(self, shared_bytes: int) -> int:
        """The shared memory of each resident block, given what one block alone could have."""
        return (shared_bytes + _SYSTEM_BYTES) // self.blocks_per_sm - _SYSTEM_BYTES


class Kernels:
    """Loads a plan's kernels, and knows whether they all came from the disk."""

    def __init__(self, problem: Problem[Any], options: BuildOptions) -> None:
        self.gpu, self._purpose, self._from_disk = driver.gpu(problem.device), problem, True
        self.sms = max(self.gpu.limits.sms - options.spare_sms, 1)

    def launcher(
        self, variant: Variant, operands: CStruct, grid: Grid, size: Sequence[int]
    ) -> Launch:
        if grid.shared_bytes > (most := self.gpu.limits.shared_bytes):
            raise Refusal(
                f"it needs {grid.shared_bytes} bytes of shared memory, and the GPU has {most}"
            )
        kernel = self.gpu.kernel(variant, self._purpose)
        self._from_disk &= kernel.from_disk
        return self.gpu.launcher(kernel, grid, [pack(f"{len(size)}I", *size)], operands.packer)

    def included(self, plan: Plan[Run]) -> Run:
        """Another plan, which runs as a part of this one."""
        self._from_disk &= plan.from_disk
        return plan.run

    def floats(self, count: int) -> Tensor:
        return self.gpu.empty((count,), (1,), torch.float32)

    def plan(self, run: Run, workspace_bytes: int = 0) -> Plan[Run]:
        return Plan(self.gpu.selected(run), workspace_bytes, self._from_disk)
