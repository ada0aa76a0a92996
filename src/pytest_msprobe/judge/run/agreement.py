"""Decide whether two values agree, where no pair of ops with measured inputs has made them.

That is so behind a change to the program, for what comes from outside, and at the module level everywhere.
"""

from __future__ import annotations

from pytest_msprobe.judge import limits
from pytest_msprobe.judge.findings import rule_on_stored
from pytest_msprobe.judge.limits import NOISE, SLACK, Ruling
from pytest_msprobe.judge.measure import Difference
from pytest_msprobe.judge.rules import Rule
from pytest_msprobe.judge.run.edits import Edit, Edits, call_of
from pytest_msprobe.judge.run.error_tracker import ErrorTracker
from pytest_msprobe.judge.run.rounding import RoundingEstimator
from pytest_msprobe.trace.dtypes import EPS32, FLOATS, eps_of
from pytest_msprobe.trace.records import EXTERNAL

UNLIKE = 0.05  # beyond this and the ceiling, two values are not worth an experiment to see if they are a pair
_MISSES = 64  # experiments that may fail to make a pair, and one more for every 1,024 ops
_ONLY_NOISE = 2.0  # a value of the forward pass with this limit is nothing but rounding
_MEASURED = "the measured rounding of the ops that lead to it"


class Agreement:
    """Sets the limit for two values from the rounding and the edits that lie behind them."""

    def __init__(self, tracker: ErrorTracker, rounding: RoundingEstimator, edits: Edits | None) -> None:
        """``edits`` is None for two programs that have no op in common."""
        self._tracker = tracker
        self._rounding = rounding
        self._edits = edits
        self._actual = tracker.actual.trace
        self._golden = tracker.golden.trace
        self._limits: dict[tuple[int, int], float] = {}
        self._misses = 0
        self.compares_ops = edits is not None
        self.accepted: set[tuple[str, int]] = set()  # the changed calls that a rule has accepted

    def pairs(self, ours: int, theirs: int) -> bool:
        """Whether two values match well enough to pair the ops that take them. False is not a failure."""
        ruling = self.assess(ours, theirs, experiment=False)
        if not ruling.passed and (ours, theirs) not in self._limits:
            unlike = ruling.error > max(UNLIKE, limits.ceiling(self._tracker.standing(ours).eps))
            if unlike or self._misses > _MISSES + len(self._actual.ops) // 1024:
                return False
            ruling = self.assess(ours, theirs)
            self._misses += not ruling.passed and (ours, theirs) in self._limits
        return ruling.passed and not self.hidden_edit(ours, theirs, ruling)

    def assess(
        self, ours: int, theirs: int, *, experiment: bool = True, counted: Difference | None = None
    ) -> Ruling:
        """Whether rounding explains the difference of two values, or that of their ``counted`` part."""
        tracker = self._tracker
        value = self._actual.values[ours]
        difference = counted or tracker.difference(ours, theirs)
        standing = tracker.standing(ours)
        if difference is None:
            return Ruling(
                passed=not (standing.unpaired and value.origin == "blank"),
                error=0.0,
                limit=0.0,
                rule="shape and dtype",
            )
        error = difference.error
        rule = "rounding and the error inherited from upstream"
        limit = limits.gate(standing.noise, value.dtype)
        settled = (ours, theirs) in tracker.paired and not standing.padded
        if difference.identical or (settled and not standing.changes):
            return Ruling(passed=True, error=error, limit=max(limit, error), rule=rule)
        if self.compares_ops and tracker.stands_for_another(ours, theirs):
            return Ruling(passed=False, error=error, limit=0.0, rule="exact match")
        computed = value.origin in ("op", "derived")
        if difference.mismatch or not (value.dtype in FLOATS or computed):
            return Ruling(passed=False, error=error, limit=0.0, rule="exact match")
        if value.origin == "unwatched" and not standing.measured:
            limit = limits.ceiling(max(tracker.coarsest, eps_of(value.dtype)))
            rule = "the ceiling for values from unwatched ops"
        elif not computed and not standing.measured:
            limit = self._limit_from_outside(ours, theirs)
            rule = "the rounding of inputs and weights"
        else:
            eps = self._coarsest_rounding(ours, theirs)
            floor = limits.rounding(eps) if value.dtype in FLOATS else 0.0
            limit += floor
            tighter = min(max(SLACK * standing.noise, floor), limit)
            if standing.changes or (error > tighter and self.edits(ours, theirs)):
                limit = tighter  # a changed program does not get the benefit of the doubt
            if error > limit and experiment and not standing.measured:
                self._limits[ours, theirs] = self._measure(ours, theirs, eps, error)
            if self._limits.get((ours, theirs), 0.0) > limit:
                limit = self._limits[ours, theirs]
                rule = _MEASURED
        return Ruling(passed=error <= limit, error=error, limit=limit, rule=rule)

    def _limit_from_outside(self, ours: int, theirs: int) -> float:
        tracker = self._tracker
        value = self._actual.values[ours]
        dtype = limits.drawn_as(value, self._golden.values[theirs])
        if value.origin in EXTERNAL and value.origin != "input":
            return limits.external(dtype)
        # It may have been computed from earlier values, out of sight.
        seen = max(tracker.worst, tracker.worst_small) if value.origin == "python" else tracker.worst
        return max(limits.external(dtype), min(limits.GAIN * seen, limits.ceiling(tracker.coarsest)))

    def _coarsest_rounding(self, ours: int, theirs: int) -> float:
        """Of the golden's ops: a new cast to a coarser dtype is a change, and must not excuse itself."""
        tracker = self._tracker
        found = [eps_of(self._actual.values[ours].dtype)]
        for index in tracker.unmeasured_golden_ops(theirs):
            found.append(limits.eps_behind(self._golden.ops[index], self._golden))
        for index in tracker.unmeasured_ancestry(ours)[0]:
            op = self._actual.ops[index]
            found.append(limits.eps_behind(op, self._actual) if tracker.any_dtype else eps_of(op.precision))
        return max(found)

    def _measure(self, ours: int, theirs: int, eps: float, needed: float) -> float:
        if (ours, theirs) in self._limits:
            return self._limits[ours, theirs]
        tracker = self._tracker
        standing = self._tracker.standing(ours)
        limit = self._rounding.limit(ours, eps, needed)
        unseen = any(index not in self._rounding.witnesses for index in tracker.unmeasured_ancestry(ours)[0])
        if unseen and not self.edits(ours, theirs) and self._actual.values[ours].dtype in FLOATS:
            limit = max(limit, limits.blind(standing.noise, eps))  # as for one op that cannot be run again
        # If a value is mostly rounding, as the gradient of a bias before a norm is, even its size is chance.
        only_noise = limit >= (NOISE if tracker.trained else _ONLY_NOISE)
        return 8 * limit if only_noise and self._actual.values[ours].dtype in FLOATS else limit

    def assess_by_rule(self, rule: Rule, ours: int, theirs: int, difference: Difference) -> Ruling:
        """Hold the difference of two values to a user's rule, in place of the automatic limit."""
        golden = self._golden.values[theirs]
        return rule_on_stored(rule, difference, golden, lambda: self._tracker.elements(ours, theirs))

    def rule_accepts(self, rule: Rule | None, ours: int, theirs: int) -> bool:
        """Whether a rule lets a difference pass that the automatic limits do not."""
        difference = self._tracker.difference(ours, theirs)
        if rule is None or difference is None or rule.ignores:
            return rule is not None
        if difference.elements is None and rule.limits.keys() & {"cosine", "ulp"}:
            return False
        return self.assess_by_rule(rule, ours, theirs, difference).passed

    def edits(self, ours: int, theirs: int) -> list[Edit]:
        """The changes to the program on the way to two values that differ."""
        difference = self._tracker.difference(ours, theirs)
        if self._edits is None or difference is None or difference.identical:
            return []
        return [] if (ours, theirs) in self._tracker.paired else self._edits.behind(ours, theirs)

    def hidden_edit(self, ours: int, theirs: int, ruling: Ruling) -> Edit | None:
        """An edit that makes two values differ, although their error is within the limit."""
        edits = [edit for edit in self.edits(ours, theirs) if edit.effect != 0]
        edits = [edit for edit in edits if call_of(edit.finding) not in self.accepted]
        if len(edits) == 1 and (effect := edits[0].effect) and not has_vanished(effect, ruling):
            return edits[0]  # it changes its op's result, and no other edit is there to make up for it
        standing = self._tracker.standing(ours)
        if standing.obscured and ruling.limit > limits.GAIN * limits.rounding(standing.eps):
            return next((edit for edit in edits if edit.finding.op.phase == "forward"), None)
        return None

    def is_conclusive(self, ours: int, ruling: Ruling) -> bool:
        """Whether agreement in the norm says that the elements agree. Outliers can hide all the others."""
        value = self._actual.values[ours]
        if self._tracker.stored or value.dtype not in FLOATS or value.size == 1 or ruling.error <= EPS32 / 16:
            return True
        return ruling.limit < NOISE / 2 and self._rounding.has_outliers(ours) is False


def has_vanished(size: float, ruling: Ruling) -> bool:
    """Whether a difference of this size upstream is gone, as a mask's value is after a softmax.

    A smaller one may only have been diluted, or be hidden in the noise.
    """
    return ruling.passed and size > max(8 * ruling.limit, min(UNLIKE, 1000 * ruling.limit))
