"""Measures two runs against a more exact one, and judges the second by the first."""

import math
import statistics
from typing import NamedTuple

import torch
from torch import Tensor

from .steps import Values

# Two correct runs round differently, so one may be off by a few times as much as the other.
ALLOWED_RATIO = 3
# Rounding can also flip one ReLU in one run alone, which moves gradients far more than values.
MARGINS = {"outputs": 1e-3, "gradients": 1e-2, "buffers": 1e-3}
# A tensor that should be zero, such as a bias's gradient before a norm, is measured against this
# share of the size of its kind.
_LEAST_SHARE = 1e-3
# On a tensor with fewer elements, stock's error may be near zero by chance. Its limit then comes
# from the largest error among stock's tensors of the same kind.
_MIN_TELLING_ELEMENTS = 8


class Error(NamedTuple):
    """The norm of a tensor's difference from the reference, over the norm of the reference."""

    name: str
    stock: float
    fused: float
    limit: float  # the most that rounding explains

    @property
    def excess(self) -> float:
        return self.fused / self.limit


def errors_of(stock: Values, fused: Values, reference: Values) -> dict[str, list[Error]]:
    found: dict[str, list[Error]] = {}
    for kind, exact in reference.items():
        if all(x is None for run in (stock, fused, reference) for x in run[kind].values()):
            continue  # Inference has no gradients, and errors of zero would suggest a check.
        floats = {
            name: x
            for name, x in exact.items()
            if x is not None and x.is_floating_point() and x.numel()
        }
        sizes = {name: _norm(x) / math.sqrt(x.numel()) for name, x in floats.items()}
        least = _LEAST_SHARE * statistics.median(sizes.values() or [0])
        sizes = {name: max(size, least) for name, size in sizes.items()}
        pairs = {
            name: [_error(run[kind].get(name), value, least) for run in (stock, fused)]
            for name, value in exact.items()
        }
        usual = statistics.median([own for own, _ in pairs.values()] or [0])
        absolute = (pairs[name][0] * size for name, size in sizes.items())
        largest = max(filter(math.isfinite, absolute), default=0)
        found[kind] = []
        for name, (own, other) in pairs.items():
            is_tiny = sizes.get(name) and floats[name].numel() < _MIN_TELLING_ELEMENTS
            rounding = max(own, usual, largest / sizes[name] if is_tiny else 0)
            found[kind].append(Error(name, own, other, ALLOWED_RATIO * rounding + MARGINS[kind]))
    return found


def has_only_wrong_gradients(errors: dict[str, list[Error]]) -> bool:
    wrong = {kind for kind, found in errors.items() if any(each.excess > 1 for each in found)}
    return wrong == {"gradients"}


def with_raised_limits(
    errors: list[Error], reference: Values, perturbed: tuple[Values, Values]
) -> list[Error]:
    """Raises each gradient's limit by the larger of its errors in the two perturbed runs."""
    shifts = {
        name: max(filter(math.isfinite, (first, second)), default=0)
        for name, first, second, _ in errors_of(*perturbed, reference)["gradients"]
    }
    return [each._replace(limit=each.limit + shifts[each.name]) for each in errors]


def _norm(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor.nan_to_num(0, 0, 0), dtype=torch.float64))


def _error(actual: Tensor | None, exact: Tensor | None, least: float) -> float:
    """Infinite if only one of the two is there, or if they differ in shape or in what is finite."""
    if actual is None or exact is None:
        return 0 if actual is exact else math.inf
    actual, exact = (torch.view_as_real(x) if x.is_complex() else x for x in (actual, exact))
    if not torch.equal(actual.isfinite(), exact.isfinite()):
        return math.inf
    difference = _norm(actual.double() - exact.double())
    size = max(_norm(exact.double()), least * math.sqrt(exact.numel()))
    return difference / size if size else float(difference > 0)
