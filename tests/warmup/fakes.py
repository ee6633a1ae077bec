"""Stand-ins for the GPU backends and the stopwatch, so that planning can be tested on the CPU."""

import json

import torch

from cudnnfuse import _store
from cudnnfuse._backends import Plan, Refusal
from cudnnfuse._backends import torch as torch_backend
from cudnnfuse._problem import RELU, Problem

CPU = torch.device("cpu")


def problem(direction="forward", shape=(4, 8, 5, 3), **changes):
    base = Problem("batch_norm_act", direction, shape, torch.bfloat16, CPU, activation=RELU)
    return base._replace(**changes)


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

    def stamp(self, device):
        if self.missing:
            raise Refusal(self.missing, about_machine=True)
        return {"gpu": "fake", "version": self.version}

    def candidates(self, problem, options):
        return [{"tile": tile} for tile in self.times if tile is not None]

    def build(self, problem, options):
        stamp = self.stamp(problem.device)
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
        compute = torch_backend.build(problem, options).run

        def run(*operands):
            if self.late_refusal:
                raise self.late_refusal
            results = compute(*operands)
            if tile in self.wrong:
                results[0].mul_(1.05)
            return results

        run.microseconds = self.times[tile]
        return Plan(run, 64, from_disk)


class FakeStopwatch:
    def __init__(self, problem, operands):
        pass

    def laps_of(self, plan):
        return lambda count: [plan.run.microseconds] * count
