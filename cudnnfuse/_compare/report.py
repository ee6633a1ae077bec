"""What `compare` returns."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .._rewrite.report import aligned
from .errors import Error

# Past this, stock's own result is too far from the reference to judge anything by.
_MAX_TELLING_ERROR = 0.5


class Timing(NamedTuple):
    step_ms: float
    gpu_ms: float
    first_step_s: float
    peak_gb: float


_TIMING_ROWS = {
    "step_ms": "forward and backward, ms",
    "gpu_ms": "the GPU's time, ms",
    "first_step_s": "first step, s",
    "peak_gb": "peak memory, GB",
}


@dataclass(frozen=True, repr=False)
class Comparison:
    """A model, stock and fused. Print it for a table."""

    timings: dict[str, Timing]  # by "stock", "fused" and perhaps "torch.compile"; empty on a CPU
    errors: dict[str, list[Error]] = field(default_factory=dict)  # empty without a reference
    reference: str = ""  # its dtype
    notes: tuple[str, ...] = ()

    @property
    def speedup(self) -> float | None:
        timings = self.timings
        return timings["stock"].step_ms / timings["fused"].step_ms if timings else None

    @property
    def worst(self) -> Error | None:
        """The tensor that comes nearest to its limit, or lies furthest past it."""
        judged = (x for errors in self.errors.values() for x in errors if math.isfinite(x.limit))
        return max(judged, key=lambda error: error.excess, default=None)

    @property
    def is_right(self) -> bool | None:
        """None if there was nothing to judge by."""
        return None if self.worst is None else self.worst.excess <= 1

    @property
    def verdict(self) -> str:
        if (worst := self.worst) is None:
            return "The values were not checked."
        figures = (
            f"{worst.name} has a relative error of {worst.fused:.2g}, where stock has "
            f"{worst.stock:.2g} and the limit is {worst.limit:.2g}"
        )
        if self.is_right:
            verdict = f"Right: rounding explains every error. Nearest to its limit, {figures}."
        else:
            verdict = f"WRONG: {figures}. Please report it."
        vague = [kind for kind, pair in self._medians().items() if pair[0] > _MAX_TELLING_ERROR]
        if vague:
            verdict += f" But stock's own {' and '.join(vague)} are too far off to show much."
        return verdict

    def _medians(self) -> dict[str, tuple[float, float]]:
        def median(values: list[float]) -> float:
            return sorted(values)[len(values) // 2]

        return {
            kind: (median([x.stock for x in errors]), median([x.fused for x in errors]))
            for kind, errors in self.errors.items()
        }

    def as_data(self) -> dict[str, Any]:
        """For JSON, which has no infinity."""

        def plain(error: Error) -> dict[str, Any]:
            return {key: None if x == math.inf else x for key, x in error._asdict().items()}

        return {
            "timings": {name: each._asdict() for name, each in self.timings.items()},
            "speedup": self.speedup,
            "reference": self.reference,
            "errors": {kind: list(map(plain, errors)) for kind, errors in self.errors.items()},
            "is_right": self.is_right,
            "verdict": self.verdict,
            "notes": list(self.notes),
        }

    def __repr__(self) -> str:
        names = list(self.timings) or ["stock", "fused"]
        rows = [["", *names]]
        for key, title in _TIMING_ROWS.items() if self.timings else ():
            rows.append([title, *(f"{getattr(x, key):.2f}" for x in self.timings.values())])
        for kind, pair in self._medians().items():
            cells = [*(f"{error:.1e}" for error in pair), *[""] * (len(names) - 2)]
            rows.append([f"median error of {kind}, against {self.reference}", *cells])
        speed = "Nothing was timed: cudnnfuse is faster only on a GPU."
        if self.speedup is not None:
            speed = f"The fused model runs at {self.speedup:.2f} times stock's speed."
        return "\n".join([*[aligned(rows), ""] * bool(rows[1:]), speed, self.verdict, *self.notes])
