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

# What a report names as the source of a limit.
BY_GAIN = "rounding and the gain of its input error"
UNEXPLAINED = "nothing stored shows whether the op or its inputs made the error"
_NO_TIE_EXPECTED = 1e-3  # If fewer near ties than this are to be expected in a tensor, there is none.
# A dump's minimum is a mask only if it is this many times the maximum, unlike that of merely large numbers.
_MASK_OVER_MAXIMUM = 100
# A rounded input is off by about a quarter of an epsilon. Up to that, an elementwise op's input is as good as
# exact, and no element of its output has an excuse.
_AS_GOOD_AS_EXACT = 1 / 4
_WORST_ELEMENT = 8  # The worst element of such an op may be off by this many times the limit of the whole.
_MOST_LOST_IN_HALF_SUM = 0.25  # The bound on a half sum stops here, since a wider limit says nothing.


def norm_of(value: Value) -> float:
    """Return a tensor's norm without its masks. A dump cannot set those apart, and then the result is 0."""
    if value.summary is None or value.dtype not in FLOATS:
        return 0.0
    figures = value.summary.statistics if value.summary.sketch is None else None
    masked = figures and (figures.min or 0.0) <= min(MASK_BELOW, -_MASK_OVER_MAXIMUM * (figures.max or 0.0))
    return 0.0 if masked else value.summary.norm


def rule_on_difference(difference: Difference, limit: float, why: str, possible: float = 0.0) -> Ruling:
    """Rule on a difference. An error between ``limit`` and ``possible`` passes as unexplained.

    That blames no op yet, and leaves it to the run's results to decide.
    """
    metric = "relative change in max, min, mean or norm" if difference.rough else "relative L2 error"
    if difference.mismatch:
        return Ruling(passed=False, error=difference.error, limit=0.0, rule=why, metric=metric)
    if limit < difference.error <= possible:
        return Ruling(
            passed=True,
            error=difference.error,
            limit=limit,
            rule=UNEXPLAINED,
            unexplained=True,
            metric=metric,
        )
    return Ruling(
        passed=difference.error <= limit, error=difference.error, limit=limit, rule=why, metric=metric
    )


def may_tie(op: Op, inputs: Sequence[Value], output: Value, error: float) -> bool:
    """Return whether inputs that are off by ``error`` may have put an element on the other side of a jump."""
    jumps = output.dtype not in FLOATS or op_traits.has_jumps(op.op, op.phase)
    return jumps and error * max(value.size for value in (output, *inputs)) >= _NO_TIE_EXPECTED


def cancellation_factor(op: Op, terms: Sequence[Value], output: Value, difference: Difference) -> float:
    """Return how many times larger than a result its largest term is, by their stored norms."""
    largest = max(terms, key=norm_of, default=output)
    # A bias's gradient is a sum, and the errors of its terms may all point one way.
    summed = largest.size / output.size if op.phase == "backward" and len(output.shape) < 2 else 1.0
    return norm_of(largest) * math.sqrt(max(summed, 1.0)) / difference.scale


def judge_result(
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

    ``inherited`` is the error of all inputs, ``at_ties`` that of the forward call's, and
    ``level`` the largest healthy error of the run so far.
    """
    tie = math.inf if may_tie(op, inputs, output, at_ties) else 0.0
    if output.dtype not in FLOATS:
        return rule_on_difference(difference, 0.0, "exact match", tie)
    limit = limits.without_rerun(inherited, eps, limits.estimate_sum_length(inputs, output))
    is_unary = op.phase == "forward" and len(inputs) == 1 and inputs[0].shape == output.shape
    if is_unary and Trait.UNARY_ELEMENTWISE in traits_of(op.op) and not difference.rough:
        if eps > EPS32:
            limit = limits.GAIN_WITHOUT_RERUN * inherited + eps  # Each element may be off by its last bit.
        if (
            inherited <= eps * _AS_GOOD_AS_EXACT
            and difference.error <= limit < difference.peak / _WORST_ELEMENT
        ):
            return Ruling(
                passed=False,
                error=difference.peak,
                limit=_WORST_ELEMENT * limit,
                rule=BY_GAIN,
                metric="error of the worst element",
            )
        return rule_on_difference(difference, limit, BY_GAIN, limits.GAIN * level if inherited else 0.0)
    if difference.error <= limit:
        return rule_on_difference(difference, limit, BY_GAIN)
    # A few huge elements can hide the error of all others, until a norm or a division brings it out.
    brought = max(inherited, level) if inherited else 0.0
    terms = inputs[:1] if op.phase == "backward" else inputs
    possible = [
        tie,
        limit + limits.GAIN * brought + _half_sums(op, inputs, output),
        limits.GAIN * (brought + eps) * cancellation_factor(op, terms, output, difference),
        limit * _error_magnification(op, inputs) if inherited else 0.0,
    ]
    return rule_on_difference(difference, limit, BY_GAIN, max(possible))


def _error_magnification(op: Op, inputs: Sequence[Value]) -> float:
    """Return how much a forward op can magnify a relative error, at the stored size of its inputs."""
    if op.phase != "forward" or not inputs:
        return 1.0
    if Trait.STEEP in traits_of(op.op):
        return norm_of(inputs[0]) / math.sqrt(inputs[0].size or 1)
    if Trait.ANY_DIVISION not in traits_of(op.op) or inputs[-1].summary is None:
        return 1.0
    divisor = inputs[-1].summary.statistics
    if divisor and divisor.max and divisor.min and divisor.min > 0:
        return divisor.max / divisor.min / limits.GAIN_WITHOUT_RERUN
    return 1.0


def _half_sums(op: Op, inputs: Sequence[Value], output: Value) -> float:
    """Return a bound on the error of a norm's weight or bias gradient that was summed in a half type.

    torch's CPU kernels sum them so. A stored run cannot be rerun to measure the loss.
    """
    eps = eps_of(output.dtype)
    if eps <= EPS32 or op.phase != "backward" or Trait.NORM not in traits_of(op.op):
        return 0.0
    rows = max((value.size for value in inputs), default=0) / max(output.size, 1)
    return min(eps * math.sqrt(rows) / 2, _MOST_LOST_IN_HALF_SUM) if rows > 1 else 0.0
