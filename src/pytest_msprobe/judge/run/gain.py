"""Judge an output that is right on its own inputs, and yet far from the golden's.

Float64 may share a kernel's fault, and then only the golden knows better. So the difference must be no more
than the rounding of the two runs, and what the errors of the op's inputs can cause.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from pytest_msprobe.judge import limits
from pytest_msprobe.judge.call.flat_replay import FlatReplay
from pytest_msprobe.judge.call.judge import NOISY
from pytest_msprobe.judge.call.replay import Outcome
from pytest_msprobe.judge.limits import NOISE, SLACK, Ruling
from pytest_msprobe.judge.measure import Difference
from pytest_msprobe.judge.run.own_inputs import OwnInputsCheck
from pytest_msprobe.judge.run.sensitivity import InputSensitivity
from pytest_msprobe.trace.dtypes import FLOATS
from pytest_msprobe.trace.records import Value

_UNEXPLAINED = "neither rounding nor the error of its inputs accounts for the difference"
CODE_CHANGED = "its eager form gives this result too, so its code or its settings have changed"
_GOLDEN_IS_OFF = "this run is right in float64, and the golden is not"


@dataclass(frozen=True)
class OutputTraits:
    """What is known of an output before any rerun."""

    eps: float  # of the coarsest arithmetic in either run
    terms: float  # the length of the sum behind each element
    unseen: float  # error from sources that a rerun cannot disturb
    any_sign: bool
    coarser: bool  # the golden has a coarser dtype, or one of the two runs a shortcut such as TF32
    most_lost: float  # by the golden's kernel: beyond this, results change too much to pass unremarked
    is_program: bool = False  # it is compiled code, whose rerun shares any change to that code


class GainJudge:
    """Decides whether an op's amplification of its inputs' errors explains its output's error."""

    def __init__(self, witness: FlatReplay, own: OwnInputsCheck, reach: InputSensitivity) -> None:
        self._witness = witness
        self._own = own
        self._reach = reach

    def judge(
        self, slot: str, golden: Value, difference: Difference, allowed: OutputTraits
    ) -> Outcome | None:
        """None if the op cannot be run again."""
        own = self._own.outcome(slot)
        error = difference.error
        if own is None and slot not in (self._reach.undisturbed or {}):
            return None
        rounding = limits.rounding(allowed.eps, allowed.terms)
        limit = rounding + allowed.unseen
        if difference.mismatch:
            return Outcome(Ruling(passed=False, error=error, limit=0.0, rule="exact match"), limit=limit)
        if golden.dtype not in FLOATS:
            return self._discrete(slot, difference)
        if allowed.any_sign and own and not own.failed and len(golden.shape) > 1 and error > 0.1:
            return Outcome(Ruling(passed=True, error=error, limit=error, rule="the free sign of each vector"))
        if own and not own.failed:  # this run's measured error, and as much again for the golden's
            rounding = max(rounding, SLACK * own.error)
            limit = rounding + allowed.unseen
        if error > limit and allowed.coarser:
            limit += SLACK * self._reach.of_rounding(slot, difference, allowed.eps / 2)
        if error > limit:
            limit += self._reach.of_errors(slot, difference, error - limit)
        if own and error > limit:  # the golden's kernel may round as the op's plain form does
            ours = 0.0 if own.failed else own.error
            measured = ours + self._own.limit(slot, error - limit + rounding - ours)
            limit += max(measured - rounding, 0.0)
        if limit >= NOISE:
            limit = max(limit, error)
        ruling = Ruling(
            passed=error <= limit, error=error, limit=limit, rule="rounding and the reach of its input error"
        )
        if ruling.passed:
            return Outcome(ruling)
        if not self._reach.repeatable:
            return Outcome(ruling, NOISY, limit=limit)
        if own and not own.failed and allowed.is_program:
            return Outcome(ruling, CODE_CHANGED, limit=limit)
        if own is None or own.failed or not self._own.is_confirmed(slot):
            return Outcome(ruling, _UNEXPLAINED, limit=limit)
        # The golden's kernel was the less accurate one. That is no fault of this run, as long as it is no
        # more than a running sum in the op's own dtype can lose.
        most = min(allowed.eps * allowed.terms / 2, allowed.most_lost)
        if min(error, 1.0) <= most:  # a sum that has stalled is any number of times too small
            ruling = Ruling(passed=True, error=error, limit=max(most, error), rule="its rerun in float64")
            return Outcome(ruling, _GOLDEN_IS_OFF)
        return Outcome(ruling, _GOLDEN_IS_OFF, limit=limit)

    def _discrete(self, slot: str, difference: Difference) -> Outcome:
        """Which of several equal elements wins is each kernel's own choice."""
        exact = (self._reach.undisturbed or {}).get(slot)
        limit = 0.0
        if exact is not None and not np.array_equal(exact, self._witness.outputs().get(slot, exact)):
            limit = 2 * SLACK * self._reach.of_rounding(slot, difference, 2.0**-40)
        # Beside huge integers, as a cast makes of an infinity, a fingerprint cannot measure a small change.
        error = difference.error if difference.distance else math.ulp(0.0)
        if error > limit:
            limit += self._reach.of_errors(slot, difference, error - limit)
        rule = "exact match, but for near ties" if limit else "exact match"
        return Outcome(Ruling(passed=error <= limit, error=difference.error, limit=limit, rule=rule))
