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
        self.trained = False  # an optimizer may have run
        self.excused = False  # a rule has let an error pass
        self.tie = False  # a ranking may have chosen other elements, unseen
        self.forked = False  # something shows that it has
        self.gradient = 0.0  # the norm of the latest one
        self._eps = 0.0  # the coarsest rounding so far
        self.haze = 0.0  # the largest error that noise in a bias has given an activation
        self._carried: dict[Hashable, float] = {}  # by their numbers, the errors that ``level`` misstates

    def take(self, value: Value, golden: Value, difference: Difference, share: float, prior: float) -> float:
        """Returns the error that the value hands on. ``prior`` is what its statistics may hide."""
        if not (eps := eps_of(value.dtype)):
            return float(self.tie or not difference.identical)
        self._eps = max(self._eps, eps, eps_of(golden.dtype))
        error, floor = min(difference.error, 1.0), 0.0
        if difference.rough and self._eps > EPS32 and (self.level or (share and not difference.identical)):
            floor = self._eps / 16  # the statistics of a half type are too coarse to show last bits
        self.level = max(self.level, error * share, floor)
        if self.trained and share < 1 and len(value.shape) > 1 and prior:
            self.haze = max(self.haze, min(error, prior))
        if is_vague(difference, value):
            error = max(error, prior, floor, self.level / 8)
        if error > self.level or (self.level > 1e-5 and difference.rough):
            self._carried[numbers_of(value)] = error
        return error

    def prior(self, value: Value) -> float:
        """For a value that no paired op has made: that of the same numbers in another shape, if any."""
        return self._carried.get(numbers_of(value), self.level) if self._carried else self.level

    def unknown(self) -> float:
        """The error of an input that the dump does not list."""
        return max(
            self.level,
            self.haze,
            limits.ceiling(EPS32) / limits.BLIND_GAIN * bool(self.trained and self.level),
        )

    def passed_through(self, op: Op, output: Value, at_ties: float) -> float:
        """The error that ties which fell the other way may have given a result, unseen by its statistics."""
        if op.phase == "backward":
            if hindsight.sort_of(op.op, op.phase).jumps and at_ties * output.size >= hindsight.LIKELY:
                self.level = max(self.level, math.sqrt(at_ties))
                return math.sqrt(at_ties)
        elif output.dtype not in FLOATS and _RANKS.search(op.op):
            self.tie |= limits.BLIND_GAIN * at_ties * output.size >= 0.1
        return 0.0

    def returned(self, value: Value) -> None:
        """Where only modules are recorded, one that returns indexes may have ranked its inputs."""
        if value.dtype not in FLOATS and not self._has_ops:
            self.tie |= limits.BLIND_GAIN * self.level * value.size >= 0.5

    def upstream(self, value: Value, terms: float = 1) -> float:
        if value.dtype not in FLOATS:
            return 0.0
        return limits.blind(self.level, max(self._eps, FLOATS[value.dtype].eps), terms)

    def of_result(
        self,
        op: Op,
        inputs: Sequence[Value],
        output: Value,
        difference: Difference,
        inherited: float,
        at_ties: float,
    ) -> Allowance:
        eps = max(eps_of(value.dtype) for value in (output, *inputs))
        noisy = max(inherited / max(self.level, eps or 1.0), 1.0)
        share = 1 / (hindsight.amplification(op, inputs, output, difference.scale) * noisy)
        inherited = hindsight.inherited_error(inherited, self.level, eps)
        return Allowance(hindsight.limit(op, inputs, output, difference, inherited, at_ties, eps), share)

    def of_weight(self, value: Value, difference: Difference, travelled: float | None) -> Allowance:
        """``travelled`` is how far training has moved it within the golden, if that shows."""
        eps = max(self._eps, FLOATS[value.dtype].eps)
        if not self.trained:
            return Allowance(max(limits.external(value.dtype), eps), why="the rounding of inputs and weights")
        limit, why = self.upstream(value), "a share of how far training has moved it"
        if travelled is None:
            limit, why = max(limit, limits.ceiling(eps)), "the ceiling for steps that the dump lacks"
        elif self.level:
            limit = max(limit, min(travelled / 4, limits.ceiling(eps)))
        if difference.error <= limit or len(value.shape) > 1 or not (self.level or travelled is None):
            return Allowance(limit, float(difference.error <= self.upstream(value) / 4), why)
        # Adam makes full steps of a gradient that is only noise, as a bias has before a norm or a softmax.
        steps = limits.NOISY_STEPS * math.sqrt(value.size) / difference.scale
        return Allowance(max(limit, min(steps, math.inf if travelled is None else 4 * travelled)), 0.0, why)

    def of_sight(
        self, op: Op, inputs: Sequence[Value], value: Value, difference: Difference, inherited: float
    ) -> Allowance:
        """For a value that no paired op has made. ``inputs`` are those of a module that returns it."""
        if value.dtype not in FLOATS:
            return Allowance(0.0, why="exact match")
        if (carried := self.prior(value)) > self.level:
            return Allowance(
                limits.BLIND_GAIN * carried, 0.0, "the error of the same numbers in another shape"
            )
        unseen = op.kind == "save" or (self._partial and not inputs)
        unwatched = limits.ceiling(max(eps_of(value.dtype), EPS32)) * unseen  # a float64 may come from item()
        if op.phase == "backward":
            limit = max(self.upstream(value, _UNSEEN_SUM), unwatched)
            if not self._has_ops:  # any op inside a module may have met a tie
                limit += hindsight.near_ties(self.level, value.size, value)
            summed = max(self.gradient / difference.scale, 1.0) if len(value.shape) < 2 else 1.0
            return Allowance(limit * summed, 1 / summed, _SO_FAR)
        limit = max(
            self.upstream(value, limits.terms(inputs, value) if inputs else _UNSEEN_FORWARD), unwatched
        )
        if not (self.trained or self.excused or unseen):
            limit = min(limit, limits.ceiling(max(self._eps, FLOATS[value.dtype].eps)))
        noise = limits.GAIN * inherited if inputs else limits.BLIND_GAIN * self.haze
        if noise > limit and difference.error > self.level:
            return Allowance(noise, 0.0, "the noise in a bias that came before")
        return Allowance(limit, why=_SO_FAR)


def is_vague(difference: Difference, value: Value) -> bool:
    """Whether the true error may be well above the one that was measured."""
    return difference.rough and (not difference.identical or (eps_of(value.dtype) > EPS32 and value.size > 1))
