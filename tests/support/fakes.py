"""Stand-ins for the GPU backends and the timer, so that planning can be tested on the CPU."""

import json

import torch

from cudnnfuse._ops import RELU, Epilogue
from cudnnfuse._ops.conv.problem import ConvForward
from cudnnfuse._ops.finalize import FinalizeBackward, FinalizeForward
from cudnnfuse._ops.norm.problem import NormBackward, NormForward
from cudnnfuse._ops.stats import StatsBackward, StatsForward
from cudnnfuse._planning.backends import backend_of
from cudnnfuse._runtime import BuildOptions, Plan, Refusal
from cudnnfuse._runtime import store as _store

CPU = torch.device("cpu")

_KINDS = {
    "norm": (NormForward, NormBackward),
    "bn_stats": (StatsForward, StatsBackward),
    "bn_finalize": (FinalizeForward, FinalizeBackward),
    "resnet_unit": (ConvForward,),
}


def problem(direction="forward", shape=(4, 8, 5, 3), op="norm", **fields):
    """A norm's ends in a ReLU, unless it is given other steps of an epilogue."""
    fields = {"dtype": torch.bfloat16, "device": CPU, **fields}
    if op == "norm":
        steps = Epilogue(activation=RELU)._asdict()
        fields["epilogue"] = Epilogue(*(fields.pop(*step) for step in steps.items()))
    return _KINDS[op][direction == "backward"](shape, **fields)


def reference_plan(problem):
    return getattr(backend_of(problem, "torch"), problem.direction)(problem, BuildOptions())


class FakeBackend:
    """Computes with torch, and uses the store as the real backends do."""

    def __init__(self, kind):
        self.kind = kind
        self.version = "1"
        self.asked = []  # the knobs of each build
        self.compiled = 0
        self.times = {None: 100.0}  # microseconds, by the knob "tile"
        self.wrong = set()  # tiles whose output is off
        self.refusal = None
        self.late_refusal = None
        self.missing = None

    def fingerprint(self, device):
        if self.missing:
            raise Refusal(self.missing, about_machine=True)
        return {"gpu": "fake", "version": self.version}

    def candidates(self, problem, options):
        return [{"tile": tile} for tile in self.times if tile is not None]

    def build(self, problem, options):
        stamp = self.fingerprint(problem.device)
        self.asked.append(options.knobs)
        tile = options.knobs and options.knobs["tile"]
        if self.refusal:
            raise self.refusal
        if tile not in self.times:
            raise Refusal(f"there is no tile {tile}")
        key = json.dumps([str(problem), tile if self.kind == "cudnn_plan" else None])
        from_disk = _store.load(self.kind, key, stamp) is not None
        if not from_disk:
            _store.check_may_build(f"a {self.kind}")
            self.compiled += 1
            _store.save(self.kind, key, stamp, b"native code")
        compute = reference_plan(problem).run

        def run(*operands, **options):
            if self.late_refusal:
                raise self.late_refusal
            results = compute(*operands, **options)
            if tile in self.wrong:
                results[0].mul_(1.05)
            return results

        run.microseconds = self.times[tile]
        return Plan(run, 64, from_disk)

    forward = backward = build


class FakeTimer:
    def __init__(self, problem):
        pass

    def microseconds(self, plan):
        return plan.run.microseconds
