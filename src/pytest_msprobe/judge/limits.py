"""The automatic limits, which hold where the user has set no rule.

docs/internals/tolerances.md explains each number.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from pytest_msprobe.trace.dtypes import EPS32, EPS64, FLOATS, eps_of
from pytest_msprobe.trace.records import Array, Op, Trace, Value

GAIN = 4.0  # an op that multiplies its input error by more is a suspect
BLIND_GAIN = 32.0  # the same for an op that cannot be run again
MOST_UNEXPLAINED = 0.03  # of a kernel that could have a reference, no gain over GAIN excuses more
SLACK = 3.0  # a fingerprint can overstate a distance, and a measurement of rounding is only one sample
NOISE = 0.5  # an output that its inputs' errors can move this far is noise, and proves nothing
OUTLIERS = 6.0  # a tensor has outliers if its root mean square is this many times its median size
NEGLIGIBLE = 4 * EPS32  # two calls that are this close in float64 compute the same
ABSORBING = -1e8  # a mask from here on swallows what it is added to, and is the same on every machine
NOISY_STEPS = 0.05  # how far steps on a gradient that is only noise may take each element of a bias


@dataclass(frozen=True)
class Ruling:
    """Whether one value passes, and the figure and limit that decided it."""

    passed: bool
    error: float
    limit: float
    rule: str
    metric: str = "relative L2 error"


def _unit(dtype: str) -> float:
    """The rounding of the arithmetic behind a dtype: half types accumulate in float32."""
    return EPS64 if eps_of(dtype) == EPS64 else EPS32


def gate(inherited: float, dtype: str) -> float:
    """An error up to this passes unexamined."""
    return GAIN * max(inherited, 4 * _unit(dtype)) if dtype in FLOATS else 0.0


def rounding(eps: float, terms: float = 1) -> float:
    """How far apart two sound kernels can be on the same inputs, summing ``terms`` numbers per output."""
    return 1.5 * eps + min(eps, EPS32) * (16 + math.sqrt(terms))


def partial_sums(terms: float) -> float:
    """Where large partial sums cancel in the end, their rounding is this many epsilons of the magnitudes."""
    return 2 + math.sqrt(math.sqrt(terms))


def blind(inherited: float, eps: float, terms: float = 1) -> float:
    return BLIND_GAIN * inherited + rounding(eps, terms) * (2 if eps > EPS32 else 4)


def drawn_as(actual: Value, golden: Value) -> str:
    """The dtype in which an input or weight was made: ``model.double()`` only widens float32 numbers."""
    sides = [bool(value.summary and value.summary.widened) for value in (actual, golden)]
    widened = any(sides) if actual.origin == "python" else all(sides)  # item() widens one too
    return "float32" if widened else max(actual.dtype, golden.dtype, key=eps_of)


def external(dtype: str) -> float:
    """For inputs and weights: one seed gives other bits on another instruction set."""
    return max(eps_of(dtype), 64 * _unit(dtype)) if dtype in FLOATS else 0.0


def ceiling(eps: float) -> float:
    """The most that a model's output may drift, by the coarsest dtype behind it."""
    for finest, limit in ((0.0, 0.0), (EPS64, 1e-8), (EPS32, 2e-3), (eps_of("float16"), 0.1)):
        if eps <= finest:
            return limit
    return 0.5


def eps_behind(op: Op, trace: Trace) -> float:
    """The coarsest rounding among an op's tensors and its declared shortcuts."""
    values = (trace.values[index] for index in (*op.inputs.values(), *op.outputs.values()))
    return max([eps_of(op.precision), *(eps_of(value.dtype) for value in values)])


def terms(inputs: Iterable[Value | Array], output: Value | Array) -> float:
    """A guess at the length of the sum behind each output element, for reductions and contractions."""
    second, first = sorted([1, 1, *(value.size for value in inputs)])[-2:]
    size = max(output.size, 1)
    return max(first / size, math.sqrt(first * second / size))
