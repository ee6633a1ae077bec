"""Three ways to serve a problem. Each has `build(problem, options) -> Plan`, or refuses.

The two GPU backends also have `candidates(problem, options) -> list[Knobs]`, the settings worth
timing, and `stamp(device) -> dict[str, str]`, the environment that their results are valid for.
"""

from .plan import BuildOptions, Knobs, Plan, Refusal

__all__ = ["BuildOptions", "Knobs", "Plan", "Refusal"]
