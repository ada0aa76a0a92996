"""Limits for a run that is over. No op can be run again, so its name and its norms say what to expect."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from pytest_msprobe.trace.dtypes import EPS32, FLOATS
from pytest_msprobe.trace.fingerprint import MASK_BELOW
from pytest_msprobe.trace.records import Op, Value
from pytest_msprobe.verdict import limits
from pytest_msprobe.verdict.limits import Ruling
from pytest_msprobe.verdict.measure import Difference

RULE = "rounding and the gain of its input error"
LIKELY = 1e-3  # with fewer near ties than this to be expected in a tensor, none is allowed for
_ELEMENTWISE = re.compile(
    r"(.?.?elu|silu|mish|tanh|sigmoid|softplus|r?sqrt|reciprocal|erf|neg|abs|square|clone)_?"
)


class Sort(NamedTuple):
    adds: bool
    averages: bool
    multiplies: bool
    steep: bool  # its gain grows with the size of its input
    jumps: bool
    random: bool


@lru_cache(maxsize=4096)
def sort_of(op: str, phase: str) -> Sort:
    def has(pattern: str) -> bool:
        return re.search(pattern, op, re.IGNORECASE) is not None

    jumps = has(r"round|floor|ceil|trunc|si?gn|frac|remainder|fmod|heaviside|quant|shrink|threshold")
    if phase == "backward":
        jumps |= has(
            r"relu|max_?pool|(^|_)a?(max|min)(imum)?$|abs|clamp|clip|hard|sort|topk|median|l1_|margin"
        )
        jumps |= has(r"transformer|resnet|bottleneck")
    return Sort(
        adds=has(r"^(_foreach_)?(add|r?sub|lerp|diff$|index_add|scatter_add)|sum_?$|reduce"),
        averages=has(r"mean$|avg_?pool"),
        multiplies=has(r"mm_?$|matmul|linear|einsum|dot$|conv|mv$"),
        steep=has(r"^(exp|sin|cos|tan)_?$|softmax|attention|entropy|logsumexp"),
        jumps=jumps,
        random=has(r"dropout|rand|bernoulli|normal_?$|uniform|nomial|poisson|exponential|gumbel|rrelu"),
    )


def norm_of(value: Value) -> float:
    """Without masks. A dump cannot set them apart, so there a masked tensor counts as empty."""
    if value.summary is None or value.dtype not in FLOATS:
        return 0.0
    low = value.summary.statistics.min if value.summary.statistics and value.summary.sketch is None else None
    return 0.0 if low is not None and low <= MASK_BELOW else value.summary.norm


def amplification(op: Op, inputs: Sequence[Value], output: Value, scale: float) -> float:
    """How many times smaller than its terms would make it the output is, at a norm of ``scale``."""
    sort, natural = sort_of(op.op, op.phase), 0.0
    if op.phase == "backward":
        summed = inputs and (len(output.shape) < 2 or sort.adds) and output.size < inputs[0].size
        if summed or (inputs and sort.steep):  # as the gradient of a bias is a plain sum
            natural = norm_of(inputs[0])
    elif sort.adds and "div" not in op.op:
        natural = max(map(norm_of, inputs), default=0.0)
    elif sort.averages:
        natural = max(map(norm_of, inputs), default=0.0) / limits.terms(inputs, output)
    elif sort.multiplies and len(inputs) > 1:
        second, first = sorted(inputs, key=lambda value: value.size)[-2:]
        natural = norm_of(first) * norm_of(second) / math.sqrt(limits.terms(inputs, output))
    elif "div" in op.op and len(inputs) > 1 and len(output.shape) == 1:
        # Adam divides by the size of a bias's gradient, which in some elements is only noise.
        figures = inputs[-1].summary.statistics if inputs[-1].summary else None
        if figures and figures.min and figures.max and figures.min > 0:
            natural = scale * figures.max / figures.min / limits.BLIND_GAIN
    return max(natural / scale, 1.0) if scale else 1.0


def _is_elementwise(op: Op, inputs: Sequence[Value], output: Value) -> bool:
    """Whether each element is a smooth function of one other, with no error but its own rounding."""
    alone = op.phase == "forward" and len(inputs) == 1 and inputs[0].shape == output.shape
    return alone and _ELEMENTWISE.fullmatch(op.op) is not None


def inherited_error(own: float, level: float, eps: float) -> float:
    """A few huge elements can hide the error of all others, until a norm or a division brings it out."""
    return max(own, min(level, limits.ceiling(eps)) / 8) if own else 0.0


def worst_element(
    op: Op, inputs: Sequence[Value], output: Value, difference: Difference, ruling: Ruling
) -> Ruling:
    """A few wrong elements can weigh less than the rounding of all the others."""
    if ruling.passed and difference.peak > 8 * ruling.limit > 0 and _is_elementwise(op, inputs, output):
        return Ruling(False, difference.peak, 8 * ruling.limit, ruling.rule, "error of the worst element")
    return ruling


def near_ties(error: float, size: int, output: Value) -> float:
    """The relative error of an output when elements within ``error`` of a tie have fallen the other way."""
    if error * size < LIKELY:
        return 0.0
    return 4 * math.sqrt(limits.BLIND_GAIN * error) + 8 / math.sqrt(max(output.size, 1))


def _other_choices(
    op: Op, inputs: Sequence[Value], output: Value, difference: Difference, error: float
) -> float:
    """For indexes and masks. In a sort, an element can tie with any other of its row."""
    ranked = inputs[0].shape[-1] if "sort" in op.op and inputs and inputs[0].shape else 1
    chance = min(limits.BLIND_GAIN * error * ranked, 1.0)
    wrong = 1 - difference.elements.within_1e3 if difference.elements else 0.0
    if wrong > 8 * chance + 4 / max(output.size, 1):
        return 0.0
    return near_ties(chance, output.size, output)


def limit(
    op: Op,
    inputs: Sequence[Value],
    output: Value,
    difference: Difference,
    inherited: float,
    at_ties: float,
    eps: float,
) -> float:
    """``at_ties`` is the error of the forward call's inputs, and the gradient comes first in ``inputs``."""
    sort, largest = sort_of(op.op, op.phase), max((value.size for value in inputs), default=1)
    if output.dtype not in FLOATS:
        return _other_choices(op, inputs, output, difference, at_ties)
    if eps > EPS32 and not difference.rough and _is_elementwise(op, inputs, output):
        return limits.BLIND_GAIN * inherited + eps  # a last bit in every element
    found = limits.blind(inherited, eps, limits.terms(inputs, output)) + limits.half_sums(op, inputs, output)
    if sort.steep and inputs and op.phase == "forward":
        found *= max(1.0, norm_of(inputs[0]) / math.sqrt(inputs[0].size or 1))
    found *= amplification(op, inputs, output, difference.scale)
    return found + sort.jumps * near_ties(at_ties, largest, output)
