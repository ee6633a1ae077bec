"""Chooses how to tile a depthwise convolution. strip.cuh has the device side."""

from typing import NamedTuple

_SECTOR_BYTES, _LINE_BYTES, _WARP = 32, 128, 32

_FILLING_COST = 0.4  # of a step that only fills the window, as a share of one with results
_NARROW_COST = 1.1  # of slices that are narrower than a cache line


class Config(NamedTuple):
    """What a kernel is compiled for, besides the problem."""

    lanes: int  # a thread's channels
    columns: int  # of a strip, in outputs
    threads: int
    resident: int  # blocks on a multiprocessor, which sets the registers that a thread may have


class Tiling(NamedTuple):
    """The last fields of the C++ struct."""

    steps: int
    strips: int
    parts: int
    slices: int
    vectors: int
    depth: int

    @property
    def groups(self) -> int:
        """The blocks of one slice."""
        return -(-self.strips * self.parts // self.depth)


class Work(NamedTuple):
    batch: int
    channels: int
    itemsize: int
    steps: int  # for each sample
    width: int  # in the units of `Config.columns`
    filling: int  # the steps that fill the window


def tiling_for(work: Work, config: Config, sms: int) -> Tiling:
    """All blocks run at once, so the best tiling is the one whose threads have the least to do."""
    total, strips = work.channels // config.lanes, -(-work.width // config.columns)
    vector_bytes, blocks = config.lanes * work.itemsize, sms * config.resident
    sector, rows = _SECTOR_BYTES // vector_bytes, work.batch * work.steps

    def with_slices_of(vectors: int) -> Tiling:
        slices, depth = -(-total // vectors), config.threads // vectors
        # Take the fewest parts that give this height. They more often end at the end of a sample.
        height = -(-rows // max(blocks // slices * depth // strips, 1))
        return Tiling(work.steps, strips, -(-rows // height), slices, vectors, depth)

    def cost(tiling: Tiling) -> tuple[float, int]:
        steps = -(-rows // tiling.parts)
        # Threads of one warp that are in different parts wait for each other's steps.
        diverges = tiling.vectors % _WARP and tiling.vectors * strips < 4 * _WARP
        filling = work.filling * (1 + steps / work.steps) * (1 if diverges else _FILLING_COST)
        is_narrow = tiling.slices > 1 and tiling.vectors * vector_bytes < _LINE_BYTES
        waves = -(-tiling.groups * tiling.slices // blocks)
        return (steps + filling) * waves * (_NARROW_COST if is_narrow else 1), tiling.groups

    most = min(total, config.threads)
    return min(map(with_slices_of, (*range(sector, most, sector), most)), key=cost)
