"""How far two runs have drifted apart so far, and what that allows the next value."""

from __future__ import annotations

import math
import re
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from pytest_msprobe.trace.dtypes import EPS32, FLOATS, eps_of
from pytest_msprobe.trace.records import Op, Value
from pytest_msprobe.verdict import hindsight, limits
from pytest_msprobe.verdict.dumps.blame import numbers_of
from pytest_msprobe.verdict.measure import Difference

_RANKS = re.compile("^(topk|(arg)?(sort|max|min))$|gating")
_SO_FAR = "rounding and the largest healthy error so far"
_UNSEEN_SUM = 4096  # the terms behind a gradient whose op is not in the dump
_UNSEEN_FORWARD = 256  # forward, what a dump leaves out mostly moves numbers


class Allowance(NamedTuple):
    limit: float
    share: float = 1.0  # how much of the error tells of the run as a whole, and not of noise in this value
    why: str = hindsight.RULE


class Course:
    def __init__(self, *, has_ops: bool, partial: bool) -> None:
        """``partial`` means that a filter has left out an unknown stretch of the run."""
        self._has_ops, self._partial = has_ops, partial
        self.level = 0.0  # the largest healthy error so far; it stands in for the ops that no dump shows
        self.trained = False  # a backward pass has begun
        self.excused = False  # a rule has let an error pass
        self.tie = False  # a ranking may have chosen other elements, unseen
        self.forked = False  # something shows that it has
        self.gradient = 0.0  # the norm of the latest one
        self._eps = 0.0  # the coarsest rounding so far
        self._noise: dict[Hashable, float] = {}  # the errors that ``level`` has not taken up

    def take(self, value: Value, golden: Value, difference: Difference, share: float) -> float:
        """Returns the error that the value hands on."""
        if not (eps := eps_of(value.dtype)):
            return 0.0
        self._eps = max(self._eps, eps, eps_of(golden.dtype))
        error = min(difference.error, 1.0)
        if not difference.identical:
            # Statistics of a half type are too coarse to show last bits that differ.
            unseen = self._eps / 16 if difference.rough and share else 0.0
            self.level = max(self.level, error * share, unseen)
            if error > self.level:
                self._noise[numbers_of(value)] = error
        return max(error, self.level) if is_vague(difference, value) else error

    def passed_through(self, op: Op, inputs: Sequence[Value], output: Value, at_ties: float) -> None:
        """For a result known by its statistics, in which a tie that fell the other way hardly shows."""
        if op.phase == "backward":
            if hindsight.sort_of(op.op, op.phase).jumps and at_ties * output.size >= hindsight.LIKELY:
                self.level = max(self.level, math.sqrt(at_ties))
        elif output.dtype not in FLOATS and inputs and _RANKS.search(op.op):
            self.tie |= at_ties * inputs[0].size >= 1

    def returned(self, value: Value) -> None:
        """Where only modules are recorded, one that returns indexes may have ranked its inputs."""
        if value.dtype not in FLOATS and not self._has_ops:
            self.tie |= self.level * value.size >= 16 * hindsight.LIKELY

    def upstream(self, value: Value, terms: float = 1) -> float:
        if value.dtype not in FLOATS:
            return 0.0
        return limits.blind(self.level, max(self._eps, FLOATS[value.dtype].eps), terms)

    def of_result(
        self, op: Op, inputs: Sequence[Value], output: Value, inherited: float, at_ties: float
    ) -> Allowance:
        eps = max(eps_of(value.dtype) for value in (output, *inputs))
        noisy = max(inherited / max(self.level, eps or 1.0), 1.0)
        share = 1 / (hindsight.cancellation(op, inputs, output) * noisy)
        inherited = hindsight.inherited_error(inherited, self.level, eps)
        return Allowance(hindsight.limit(op, inputs, output, inherited, at_ties, eps), share)

    def of_sight(
        self, op: Op, inputs: Sequence[Value], value: Value, inherited: float, *, weight: bool
    ) -> Allowance:
        """For a value that no paired op has made. ``inputs`` are those of a module that returns it."""
        if value.dtype not in FLOATS:
            return Allowance(0.0, why="exact match")
        eps = max(self._eps, FLOATS[value.dtype].eps)
        if weight and not self.trained:
            return Allowance(max(limits.external(value.dtype), eps), why="the rounding of inputs and weights")
        if self._noise and (noise := self._noise.get(numbers_of(value))) is not None:
            return Allowance(limits.BLIND_GAIN * noise, 0.0, "the error of the same numbers in another shape")
        unseen = op.kind == "save" or (self._partial and not inputs and not weight)
        unwatched = limits.ceiling(max(eps_of(value.dtype), EPS32)) * unseen  # a float64 may come from item()
        if op.phase == "backward":
            limit = max(self.upstream(value, _UNSEEN_SUM), unwatched)
            if not self._has_ops:  # any op inside a module may have met a tie
                limit += hindsight.near_ties(self.level, value.size, value)
            summed = self.gradient / (hindsight.norm_of(value) or 1e-300) if len(value.shape) < 2 else 1.0
            return Allowance(limit * max(summed, 1.0), 1 / max(summed, 1.0), _SO_FAR)
        limit = self.upstream(value, limits.terms(inputs, value) if inputs else _UNSEEN_FORWARD)
        limit = max(limit, limits.GAIN * inherited, unwatched)
        if weight and self.level:  # no dump shows what an optimizer's fused kernels make of that error
            limit = max(limit, limits.ceiling(eps))
        elif not (self.trained or self.excused or unseen):
            limit = min(limit, limits.ceiling(eps))
        return Allowance(limit, why=_SO_FAR)


def is_vague(difference: Difference, value: Value) -> bool:
    """Whether the true error may be well above the one that was measured."""
    return difference.rough and (not difference.identical or (eps_of(value.dtype) > EPS32 and value.size > 1))
