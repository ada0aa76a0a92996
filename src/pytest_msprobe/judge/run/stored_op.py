"""Judge one op of a stored run, which cannot be run again.

An error within rounding and the gain of the inputs' errors passes. A larger one is the op's fault, unless
the stored figures show another possible cause. Then it is unexplained, and the run's results decide.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from pytest_msprobe.judge import limits, op_traits
from pytest_msprobe.judge.limits import Ruling
from pytest_msprobe.judge.measure import Difference
from pytest_msprobe.judge.op_traits import Trait, traits_of
from pytest_msprobe.trace.dtypes import EPS32, FLOATS, eps_of
from pytest_msprobe.trace.fingerprint import MASK_BELOW
from pytest_msprobe.trace.records import Op, Value

GAIN = "rounding and the gain of its input error"
UNEXPLAINED = "nothing stored shows whether the op or its inputs made the error"
_LIKELY = 1e-3  # with fewer near ties than this to be expected in a tensor, there is none


def norm_of(value: Value) -> float:
    """The norm without masks. A dump cannot set them apart, so there a masked tensor counts as empty."""
    if value.summary is None or value.dtype not in FLOATS:
        return 0.0
    figures = value.summary.statistics if value.summary.sketch is None else None
    masked = figures and (figures.min or 0.0) <= min(MASK_BELOW, -100 * (figures.max or 0.0))
    return 0.0 if masked else value.summary.norm


def ruling(difference: Difference, limit: float, why: str, possible: float = 0.0) -> Ruling:
    """An error between ``limit`` and ``possible`` blames no op. ``stored_results`` follows it up."""
    metric = "relative change in max, min, mean or norm" if difference.rough else "relative L2 error"
    if difference.mismatch:
        return Ruling(passed=False, error=difference.error, limit=0.0, rule=why, metric=metric)
    if limit < difference.error <= possible:
        return Ruling(passed=True, error=difference.error, limit=limit, rule=UNEXPLAINED, metric=metric)
    return Ruling(
        passed=difference.error <= limit, error=difference.error, limit=limit, rule=why, metric=metric
    )


def may_tie(op: Op, inputs: Sequence[Value], output: Value, error: float) -> bool:
    """Whether inputs that are off by ``error`` may have put an element on the other side of a jump."""
    jumps = output.dtype not in FLOATS or op_traits.has_jumps(op.op, op.phase)
    return jumps and error * max(value.size for value in (output, *inputs)) >= _LIKELY


def cancellation(op: Op, terms: Sequence[Value], output: Value, difference: Difference) -> float:
    """How many times larger than a result its largest term is, by their stored norms."""
    largest = max(terms, key=norm_of, default=output)
    # A bias's gradient is a sum, and the errors of its terms may all point one way.
    summed = largest.size / output.size if op.phase == "backward" and len(output.shape) < 2 else 1.0
    return norm_of(largest) * math.sqrt(max(summed, 1.0)) / difference.scale


def judge(
    op: Op,
    inputs: Sequence[Value],
    output: Value,
    difference: Difference,
    *,
    inherited: float,
    at_ties: float,
    level: float,
    eps: float,
) -> Ruling:
    """Rule on one result of an op. A backward op's gradient comes first in ``inputs``.

    ``inherited`` is the error of all inputs, ``at_ties`` that of the forward call's, and ``level`` the
    largest healthy error of the run so far.
    """
    tie = math.inf if may_tie(op, inputs, output, at_ties) else 0.0
    if output.dtype not in FLOATS:
        return ruling(difference, 0.0, "exact match", tie)
    limit = limits.blind(inherited, eps, limits.terms(inputs, output))
    alone = op.phase == "forward" and len(inputs) == 1 and inputs[0].shape == output.shape
    if alone and Trait.UNARY_ELEMENTWISE in traits_of(op.op) and not difference.rough:
        if eps > EPS32:
            limit = limits.BLIND_GAIN * inherited + eps  # a last bit in every element
        if inherited <= eps / 4 and difference.error <= limit < difference.peak / 8:
            return Ruling(
                passed=False,
                error=difference.peak,
                limit=8 * limit,
                rule=GAIN,
                metric="error of the worst element",
            )
        return ruling(difference, limit, GAIN, limits.GAIN * level if inherited else 0.0)
    if difference.error <= limit:
        return ruling(difference, limit, GAIN)
    # A few huge elements can hide the error of all others, until a norm or a division brings it out.
    brought = max(inherited, level) if inherited else 0.0
    terms = inputs[:1] if op.phase == "backward" else inputs
    possible = [
        tie,
        limit + limits.GAIN * brought + _half_sums(op, inputs, output),
        limits.GAIN * (brought + eps) * cancellation(op, terms, output, difference),
        limit * _steepness(op, inputs) if inherited else 0.0,
    ]
    return ruling(difference, limit, GAIN, max(possible))


def _steepness(op: Op, inputs: Sequence[Value]) -> float:
    """How much a forward op can magnify a relative error, at the stored size of its inputs."""
    if op.phase != "forward" or not inputs:
        return 1.0
    if Trait.STEEP in traits_of(op.op):
        return norm_of(inputs[0]) / math.sqrt(inputs[0].size or 1)
    if Trait.ANY_DIVISION not in traits_of(op.op) or inputs[-1].summary is None:
        return 1.0
    divisor = inputs[-1].summary.statistics
    if divisor and divisor.max and divisor.min and divisor.min > 0:
        return divisor.max / divisor.min / limits.BLIND_GAIN
    return 1.0


def _half_sums(op: Op, inputs: Sequence[Value], output: Value) -> float:
    """torch's CPU kernels sum the gradients of a norm's weight and bias in the half type itself.

    A stored run cannot be run again to measure that, so this is a bound.
    """
    eps = eps_of(output.dtype)
    if eps <= EPS32 or op.phase != "backward" or Trait.NORM not in traits_of(op.op):
        return 0.0
    rows = max((value.size for value in inputs), default=0) / max(output.size, 1)
    return min(eps * math.sqrt(rows) / 2, 0.25) if rows > 1 else 0.0
