"""Judge a call against itself in float64.

A shadow check asks whether a kernel is as good as its formula allows. This asks whether the formula is good
too, and so does not let an op plead the error of its plain form or its dtype's range.
"""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

import numpy as np

from pytest_msprobe.judge.call import distance
from pytest_msprobe.judge.call.distance import AllowedRounding, gap, wide
from pytest_msprobe.judge.call.judge import IGNORED, CallJudge
from pytest_msprobe.judge.call.replay import Arrays, CannotReplay, Outcome
from pytest_msprobe.judge.limits import SLACK, Ruling
from pytest_msprobe.judge.op_traits import Trait, traits_of
from pytest_msprobe.tools.finite.diagnosis import scaled_down
from pytest_msprobe.tools.stable.disturb import half_the_digits, is_real, shaken
from pytest_msprobe.trace.dtypes import EPS32, eps_of
from pytest_msprobe.trace.fingerprint import MASK_BELOW, norm
from pytest_msprobe.trace.records import Array
from pytest_msprobe.trace.slots import is_gradient_slot

RANGE = "the range of its dtype"
_DRAWS = 3


class PrecisionJudge(CallJudge):
    """Judges how many digits a call loses, against the same call in float64."""

    @cached_property
    def _exact(self) -> Arrays:
        exact = self._subject.redo("precise")
        if self._subject.weak:  # a user's op may cast to float32 first thing
            with suppress(CannotReplay):
                exact = self._subject.redo("wide")
                self._way = "wide"
        return exact

    def _closely(self, slot: str, ours: Array, exact: Array, rounding: AllowedRounding) -> Outcome:
        outcome = super()._closely(slot, ours, exact, rounding)
        if not is_real(ours) or not math.isfinite(outcome.error):
            return outcome
        if self._subject.weak:
            return self._by_its_inputs(slot, ours, exact, rounding)
        doubtful = outcome.failed or outcome.error > half_the_digits(rounding.eps)
        doubtful &= Trait.LOG_PROBABILITY in traits_of(self._op.op)
        if doubtful and (ruling := self._near_zero(ours, exact, rounding.eps)).passed:
            return Outcome(ruling, error=outcome.error)
        rounds_mean = rounding.eps > EPS32 and Trait.ROUNDS_MEAN in traits_of(self._op.op)
        if rounds_mean and not (excused := self._by_its_inputs(slot, ours, exact, rounding)).failed:
            return excused
        if self._op.phase == "forward" and outcome.error > half_the_digits(rounding.eps):
            strictly = self._floats(ours, exact, rounding).judge(
                self._margin.sound(slot, rounding, plain=False)
            )
            if strictly.failed and not outcome.failed:
                return strictly
        return outcome

    def _near_zero(self, ours: Array, exact: Array, eps: float) -> Ruling:
        """A loss that has converged, and its gradient, are left with the rounding of a probability near 1."""
        errors = gap(wide(ours), wide(exact))
        source = "the rounding of a probability"
        given = self._subject.arguments()
        scores = max(given.values(), key=np.size)
        if self._op.arguments.get("reduction") == "sum" and scores.ndim > 1:
            eps *= scores.size / scores.shape[1]
        if self._op.phase == "forward":
            return Ruling(
                passed=bool(errors.max() <= eps),
                error=float(errors.max()),
                limit=eps,
                rule=source,
                metric="largest error",
            )
        weight = sum(gap(wide(x), 0.0).sum() for name, x in given.items() if is_gradient_slot(name))
        error = float(errors.sum())
        limit = float(2 * eps * weight)
        return Ruling(
            passed=error <= limit, error=error, limit=limit, rule=source, metric="sum of the errors"
        )

    def _by_its_inputs(self, slot: str, ours: Array, exact: Array, rounding: AllowedRounding) -> Outcome:
        """An op of many steps may round at each, but should lose no more than rounding its inputs does."""
        eps = max(rounding.eps, eps_of(self._op.autocast))
        got = wide(ours)
        want = wide(exact)
        plain = next(iter(distance.groups(want, np.isfinite(want))), np.isfinite(want))
        scale = rounding.scale(norm(want[plain]), int(plain.sum()))
        error = norm(gap(got, want)[plain]) / scale
        limit = 4 * eps if eps > EPS32 else half_the_digits(eps)
        source = "the rounding of a few steps"
        if error > limit:
            # Rounding to a half type can swamp the data, and that is no excuse for a result without a digit.
            effects = [
                min(SLACK * self._effect(slot, size, want, plain) / scale, most)
                for size, most in ((eps, 0.5), (8 * min(eps, EPS32), math.inf))
            ]
            if self._op.phase == "backward":  # a gradient may be nothing but the rounding of the one before
                given = self._subject.arguments()
                incoming = [norm(gap(wide(x), 0.0)) for name, x in given.items() if is_gradient_slot(name)]
                effects.append(eps * max(incoming, default=0.0) / scale)
            if max(effects) > limit:
                limit = max(effects)
                source = "the effect of rounding on these inputs"
        ruling = Ruling(passed=error <= limit, error=error, limit=limit, rule=source)
        return Outcome(
            ruling, "", cause="kernel", error=error, want=None if ruling.passed else want, limit=limit
        )

    def _effect(self, slot: str, eps: float, want: Array, plain: Array) -> float:
        random = np.random.default_rng(0)
        found = [0.0]
        for _ in range(_DRAWS):
            inputs = {s: shaken(x, eps, random) for s, x in self._subject.arguments().items() if is_real(x)}
            with suppress(CannotReplay):
                moved = self._subject.redo(self._way, inputs).get(slot)
                if moved is not None and moved.size == want.size:
                    found.append(norm(gap(wide(moved), want)[plain]))
        return max(found)


class PrecisionAndRangeJudge(PrecisionJudge):
    """Judges a call's precision, and also whether it leaves the range of its dtype.

    For the inputs that the model really gave. Changed ones may well overflow.
    """

    def _judge(self, slot: str) -> Outcome:
        outcome = super()._judge(slot)
        ours = self.answers[slot]
        exact = self._exact.get(slot)
        if exact is None or not is_real(ours) or ours.shape != exact.shape:
            return outcome
        if not self._subject.saturates and np.isfinite(ours).all():
            return outcome
        got = wide(ours)
        want = wide(exact)
        dtype = ours.dtype.name
        beyond = np.isinf(distance.overflowed(want, got, dtype, saturates=False))
        lost = np.isfinite(want) & (beyond | ~np.isfinite(got))
        if lost.any() and self._masks():
            lost &= want > MASK_BELOW
        if not lost.any():
            return outcome
        count = f"{lost.sum():,} of {lost.size:,} elements"
        detail = (
            f"{count} overflow {dtype}; in float64 they reach {np.abs(want[lost]).max():.3g}"
            if beyond[lost].any()
            else f"{count} are NaN or infinite in {dtype}, and finite in float64"
        )
        limit = half_the_digits(eps_of(dtype))
        ruling = Ruling(passed=False, error=math.inf, limit=0.0, rule=RANGE)
        return replace(
            outcome, ruling=ruling, detail=detail, error=math.inf, want=want, limit=limit, allowed=None
        )

    def _masks(self) -> bool:
        """A mask that turns into minus infinity still masks."""
        numbers = [value for value in self._op.arguments.values() if isinstance(value, int | float)]
        arrays = [wide(array) for array in self._subject.arguments().values() if is_real(array)]
        return any(abs(n) >= -MASK_BELOW for n in numbers) or any((x <= MASK_BELOW).any() for x in arrays)


class LossScaledJudge(PrecisionAndRangeJudge):
    """Judges precision and range in a run that has a loss scaler.

    A scaler makes gradients overflow on purpose, and goes on with smaller ones.
    """

    def _judge(self, slot: str) -> Outcome:
        if is_real(ours := self.answers[slot]) and not np.isfinite(ours).all():
            given = self._subject.arguments().items()
            smaller = scaled_down({s: x.astype(np.float64) for s, x in given if is_real(x)})
            spoilt = not all(np.isfinite(x).all() for x in smaller.values())
            if spoilt or np.isfinite(self._subject.redo("device", smaller).get(slot, ours)).all():
                return Outcome(None, IGNORED)
        return super()._judge(slot)
