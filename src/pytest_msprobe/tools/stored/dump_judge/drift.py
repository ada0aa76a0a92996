"""How far two runs have drifted apart so far, and what that allows a value that no paired op has made."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence

from pytest_msprobe.judge import limits
from pytest_msprobe.judge.limits import Ruling
from pytest_msprobe.judge.measure import Difference
from pytest_msprobe.judge.op_traits import Trait, traits_of
from pytest_msprobe.judge.run.stored_op import cancellation, may_tie, ruling
from pytest_msprobe.judge.run.stored_results import agreement, numbers_of
from pytest_msprobe.trace.dtypes import EPS32, FLOATS, eps_of
from pytest_msprobe.trace.records import Op, Value

_UNSEEN_SUM = 4096  # the terms behind a gradient whose op is not in the dump
_UNSEEN_FORWARD = 256  # forward, what a dump leaves out mostly moves numbers


class DriftTracker:
    """Tracks how far two dumps have drifted apart, and derives limits from that."""

    def __init__(self, *, has_ops: bool, partial: bool) -> None:
        """``partial`` means that a filter has left out an unknown stretch of the run."""
        self._has_ops = has_ops
        self._partial = partial
        self.level = 0.0  # the largest healthy error so far; it stands in for the ops that no dump shows
        self.doubt = 0.0  # the largest unexplained error of the forward passes so far
        self.trained = False  # an optimizer may have run
        self.excused = False  # a rule has let an error pass
        self.tie = False  # a ranking may have chosen other elements, unseen
        self.forked = False  # something shows that it has
        self.jumped = False  # a gradient may have jumped at a near tie
        self.gradient: list[Value] = []  # the latest one
        self._eps = 0.0  # the coarsest rounding so far
        self._carried: dict[Hashable, float] = {}  # by their numbers, the errors that ``level`` misstates

    def take(
        self, value: Value, golden: Value, difference: Difference, prior: float, *, healthy: bool
    ) -> float:
        """Returns the error that the value hands on. ``prior`` is what its statistics may hide."""
        if not (eps := eps_of(value.dtype)):
            return float(self.tie or not difference.identical)
        self._eps = max(self._eps, eps, eps_of(golden.dtype))
        error = min(difference.error, 1.0)
        floor = 0.0
        if difference.rough and self._eps > EPS32 and (self.level or (healthy and not difference.identical)):
            floor = self._eps / 16  # the statistics of a half type are too coarse to show last bits
        self.level = max(self.level, error * healthy, floor)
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
        weights = agreement(EPS32) / limits.BLIND_GAIN if self.trained and self.level else 0.0
        return max(self.level, self.doubt, weights)

    def note_ties(self, op: Op, output: Value, at_ties: float) -> None:
        """Statistics do not show an element that fell the other way, but later values may."""
        if op.phase == "backward":
            self.jumped |= may_tie(op, [], output, at_ties)
        elif output.dtype not in FLOATS and Trait.RANKS_OR_GATES in traits_of(op.op):
            self.tie |= limits.BLIND_GAIN * at_ties * output.size >= 0.1

    def returned(self, value: Value) -> None:
        """Where only modules are recorded, one that returns indexes may have ranked its inputs."""
        if value.dtype not in FLOATS and not self._has_ops:
            self.tie |= limits.BLIND_GAIN * self.level * value.size >= 0.5

    def upstream(self, value: Value, terms: float = 1) -> float:
        if value.dtype not in FLOATS:
            return 0.0
        return limits.blind(self.level, max(self._eps, FLOATS[value.dtype].eps), terms)

    def of_weight(self, value: Value, difference: Difference, travelled: float | None) -> Ruling:
        """``travelled`` is how far training has moved it within the golden, if that shows."""
        eps = max(self._eps, FLOATS[value.dtype].eps)
        if not self.trained:
            return ruling(
                difference, max(limits.external(value.dtype), eps), "the rounding of inputs and weights"
            )
        limit = self.upstream(value)
        why = "a share of how far training has moved it"
        possible = 0.0
        if travelled is None:
            limit = max(limit, limits.ceiling(eps))
            why = "the ceiling for steps that the dump lacks"
        elif self.level:
            limit = max(limit, min(travelled / 4, limits.ceiling(eps)))
        if len(value.shape) < 2 and (self.level or travelled is None):
            # Adam makes full steps of a gradient that is only noise, as a bias has before a norm.
            steps = limits.NOISY_STEPS * math.sqrt(value.size) / difference.scale
            possible = steps if travelled is None else min(steps, 4 * travelled)
        return ruling(difference, limit, why, possible)

    def of_sight(
        self, op: Op, inputs: Sequence[Value], value: Value, difference: Difference, inherited: float
    ) -> Ruling:
        """For a value that no paired op has made. ``inputs`` are those of a module that returns it."""
        if value.dtype not in FLOATS:
            return ruling(difference, 0.0, "exact match")
        eps = max(self._eps, FLOATS[value.dtype].eps)
        backward = op.phase == "backward"
        terms = _UNSEEN_SUM if backward else limits.terms(inputs, value) if inputs else _UNSEEN_FORWARD
        limit = self.upstream(value, terms)
        if op.kind == "save" or (self._partial and not inputs):
            limit = max(limit, agreement(max(eps_of(value.dtype), EPS32)))  # a float64 may come from item()
        elif not (backward or self.trained or self.excused):
            limit = min(limit, limits.ceiling(eps))
        possible = max(limits.BLIND_GAIN * max(self.prior(value), self.doubt), limits.GAIN * inherited)
        if backward and (self.jumped or (self.level and not self._has_ops)):  # any module may hold a tie
            possible = math.inf
        elif backward and len(value.shape) < 2:
            possible = max(possible, limit * cancellation(op, self.gradient, value, difference))
        return ruling(difference, limit, "rounding and the largest healthy error so far", possible)


def is_vague(difference: Difference, value: Value) -> bool:
    """Whether the true error may be well above the one that was measured."""
    return difference.rough and (not difference.identical or (eps_of(value.dtype) > EPS32 and value.size > 1))
