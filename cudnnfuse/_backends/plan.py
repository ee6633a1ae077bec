"""What every backend produces.

`Plan.run` takes dense tensors in the problem's format and allocates its own results and
workspace. Its signature follows the problem's routine:

    normalize           (input, residual, norms) -> (output, reserve)
    gradient            (grads, input, residual, output, reserve, norms, means) -> Gradients
    moments             (input) -> (3, C): count, mean, biased variance
    finalize            (mean, var, count, norm) -> (scale, bias, invstd)
    finalize_gradient   (d_scale, d_bias, d_invstd, mean, invstd, weight)
                            -> (d_mean, d_var, d_weight)
    convolve_with_sums  (input, weight, bias) -> (output, sums)

`grads` holds one incoming gradient or two. `means` serves the "apply" stage alone: the parameters'
gradients over the whole batch divided by its count, as a (2 * norms, C) tensor. `sums` is (2, C),
over the output and its squares before the bias is added, or None from a plan that has none.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

Knobs = dict[str, Any]
"""One backend's settings for one problem, as plain JSON values."""


class BuildOptions(NamedTuple):
    knobs: Knobs | None = None  # None leaves the choice to the backend's heuristics
    spare_sms: int = 0
    cooperative: bool = True
    deterministic: bool = False


class Plan(NamedTuple):
    run: Callable[..., Any]
    workspace_bytes: int = 0
    from_disk: bool = False  # all its native code came from the store


class Refusal(Exception):
    """A backend does not serve a problem. It has launched nothing and changed nothing."""

    def __init__(self, reason: str, *, about_machine: bool = False) -> None:
        super().__init__(reason)
        self.about_machine = about_machine  # as opposed to the problem: not worth storing
