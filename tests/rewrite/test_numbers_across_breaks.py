"""Random programs whose Python numbers cross graph breaks, and change from call to call."""

import copy
import random

import pytest
import torch

import cudnnfuse

from .twins import Net, assert_close, assert_same_state, patterns, sample

CALLS = 6
VALUES = {
    "float": [0.25, 0.5, 0.75, -1.5, 0.0, 1.0, 0.1],
    "int": [2, 3, 5, -4, 0, 1, 7],
    "bool": [True, False],
}
VALUES["any"] = [value for values in VALUES.values() for value in values]

# Where a program finds its numbers. Each is of one kind, and gets a new value before most calls.
SOURCES = ["p", "q", "r", "n.rate", "n.a.rate", "options['scale']", "options['pair'][1]", "SHARED"]
ARITHMETIC = [
    "{0}",
    "1 - {0}",
    "-{0}",
    "{0} + {1}",
    "{0} * {1}",
    "{0} - 2 * {1}",
    "{0} / 4",
    "{0} // 2",
    "abs({0})",
    "max({0}, {1})",
    "{0} > {1}",
    "not {0}",
    "{0} or {1}",
    "{0} if {1} else 3",
    "float({0})",
    "int({0})",
]
# A statement that keeps a number under a name, and the expression that reads it back.
HOLDERS = [
    ("{name} = {value}", "{name}"),
    ("{name} = {value}", "{name}"),
    ("{name} = ({value}, 2)", "{name}[0]"),
    ("{name} = [None, ({value},)]", "{name}[1][0]"),
    ("{name} = {{'key': {value}}}", "{name}['key']"),
    ("n.{name} = {value}", "n.{name}"),
    ("{name}_cell = {value}; {name} = lambda: {name}_cell", "{name}()"),
]
BREAKS = [
    "print(end='')",
    "assert y.isfinite().all()",
    "y = y + 1 if y.mean() > 0 else y - 1",
    "y = y + y.mean().item()",
    "log.append(eagerly({0}, ({1},), key={1}))",
    "log.append(({0}) + eagerly(1)[0])",
]
LAYERS = ["n.a(y).relu()", "(n.b(n.conv(y)) + x).relu()", "torch.nn.functional.silu(n.c(y))"]
USES = ["y = y * ({0})", "y = y + ({0})", "y = y.sin() if {0} else y.cos()", "log.append({0})"]


def draw_program(rng):
    """Two or three stretches with a norm each, and a graph break between each and the next."""
    numbers, lines = rng.sample(SOURCES, 4), ["y, log = x, []"]

    def filled(templates):
        recent = numbers[-4:]
        return rng.choice(templates).format(rng.choice(recent), rng.choice(numbers))

    layers = rng.sample(LAYERS, rng.randint(2, 3))
    for layer in layers:
        stretch = [f"y = {layer}", filled(USES)]
        for _ in range(rng.randint(1, 2)):
            keeps, reads = rng.choice(HOLDERS)
            name = f"v{len(numbers)}"
            stretch.append(keeps.format(name=name, value=f"({filled(ARITHMETIC)})"))
            numbers.append(reads.format(name=name))
        stretch.insert(rng.randrange(len(stretch)), stretch.pop(0))
        lines += stretch if layer is layers[-1] else [*stretch, filled(BREAKS)]
    lines.append(f"return y, log, ({', '.join(numbers[4:])},)")
    return "def body(n, x, p, q, r, options):\n" + "".join(f"    {line}\n" for line in lines)


@torch.compiler.disable
def eagerly(*numbers, **more):
    return *numbers, more


def assert_same_numbers(actual, expected):
    """A bool must stay a bool, and an int an int."""
    assert type(actual) is type(expected)
    if isinstance(expected, dict):
        assert_same_numbers(list(actual.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_same_numbers(*pair)
    else:
        assert actual == expected


@pytest.mark.parametrize(
    "seed", [*range(6), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(6, 100))]
)
def test_numbers_are_those_of_the_stock_model(seed):
    rng = random.Random(seed)
    program, scope = draw_program(rng), {"torch": torch, "eagerly": eagerly}
    print(program)
    exec(program, scope)
    stock = Net(scope["body"]).double()
    net = cudnnfuse.fuse(copy.deepcopy(stock))
    choices = [VALUES[rng.choice(["float", "float", "int", "bool", "any"])] for _ in SOURCES]
    values = [rng.choice(each) for each in choices]
    for _ in range(CALLS):
        # A change in a guarded number would hide a missing guard on another, so few change at once.
        for at in rng.sample(range(len(SOURCES)), 3):
            values[at] = rng.choice([each for each in choices[at] if each is not values[at]])
        print(dict(zip(SOURCES, values, strict=True)))
        p, q, r, rate, child_rate, scale, second, scope["SHARED"] = values
        x, results = sample(dtype=torch.float64), []
        with cudnnfuse.record() as plans:
            for each in (net, stock):
                each.rate, each.a.rate = rate, child_rate
                results.append(each(x, p, q, r, {"scale": scale, "pair": (None, second)}))
                results[-1][0].square().mean().backward()
        (actual, *numbers), (expected, *expected_numbers) = results
        assert patterns(plans)
        assert_close(actual, expected)
        assert_same_numbers(numbers, expected_numbers)
        assert_same_state(net, stock)
