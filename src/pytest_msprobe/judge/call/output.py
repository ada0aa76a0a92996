"""Judge one output against its reference, widening the limit only for a reason that can be measured."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pytest_msprobe.judge.call.bias import Bias, biases, bits_used
from pytest_msprobe.judge.call.distance import HALF_SLACK, SLACK, AllowedRounding, groups, same, wide
from pytest_msprobe.judge.call.replay import Outcome
from pytest_msprobe.judge.limits import OUTLIERS, Ruling
from pytest_msprobe.trace.dtypes import eps_of
from pytest_msprobe.trace.fingerprint import norm
from pytest_msprobe.trace.records import Array

_FEW = 8  # elements
_TAIL = 3.0  # the worst of many elements is this much further off than the norm allows
_BIAS = 0.1  # in epsilons: what a fast exp or erf, which is good enough for a half type, may be biased by


class AcceptableAnswer(NamedTuple):
    """An answer that is as right as a kernel can be asked to be."""

    source: str
    answer: Array | None
    slack: float = SLACK
    exact: Array | None = None  # its own reference, if it comes from slightly different inputs


Answers = Iterator[AcceptableAnswer]


def judge_discrete(ours: Array, exact: Array, answers: Answers) -> Outcome:
    wrong = (ours != exact).reshape(-1)
    while wrong.any() and (sound := next(answers, None)):
        if sound.answer is not None and sound.exact is None and sound.answer.shape == ours.shape:
            wrong &= (ours != sound.answer).reshape(-1)
    if not wrong.any():
        return Outcome(Ruling(passed=True, error=0.0, limit=0.0, rule="exact match"))
    share = float(wrong.mean())
    ruling = Ruling(
        passed=False, error=share, limit=0.0, rule="exact match", metric="share of wrong elements"
    )
    return Outcome(
        ruling, _wrong(wrong, ours.reshape(-1), exact.reshape(-1), ours.shape), error=share, want=exact
    )


class FloatOutput:
    """One floating-point output. Arrays are flat float64."""

    def __init__(self, ours: Array, exact: Array, shape: tuple[int, ...], rounding: AllowedRounding) -> None:
        self.ours = ours
        self.exact = exact
        self._shape = shape
        self._rounding = rounding
        finite = np.isfinite(ours) & np.isfinite(exact)
        self._unlike = ~finite & ~same(ours, exact)
        self._groups = [_Group(ours, exact, members, shape, rounding) for members in groups(exact, finite)]
        self._bits: int | None = None  # the fewest that a sound answer uses
        if rounding.is_half:
            self.widen(AcceptableAnswer("rounding", rounding.rounded(exact), HALF_SLACK))

    def judge(self, answers: Answers) -> Outcome:
        """Take sound answers into account, one at a time, until it passes or they run out."""
        outcome = self.outcome()
        while outcome.failed and (sound := next(answers, None)):
            self.widen(sound)
            outcome = self.outcome()
        return outcome

    def widen(self, sound: AcceptableAnswer) -> None:
        if sound.answer is None or (answer := wide(sound.answer)).size != self.ours.size:
            return
        exact = self.exact if sound.exact is None else wide(sound.exact)
        if exact.size != answer.size:
            return
        if sound.exact is None and self._unlike.any():
            undefined = np.isfinite(self.ours) & np.isfinite(answer) & np.isnan(self.exact)
            self._unlike &= ~(same(self.ours, answer) | undefined)
        error = answer - exact
        error[~np.isfinite(error)] = 0
        for group in self._groups:
            group.widen(error, sound)
        if self._rounding.is_half and sound.exact is None and (bits := bits_used(answer)):
            self._bits = min(bits, self._bits or bits)

    @property
    def limit(self) -> float:
        """The relative L2 error that the sound answers so far allow."""
        return max((group.limit for group in self._groups), default=self._rounding.of_arithmetic)

    def outcome(self) -> Outcome:
        if self._unlike.any():
            ruling = Ruling(passed=False, error=math.inf, limit=0.0, rule="the places of NaN and infinity")
            born = np.isfinite(self.exact[self._unlike]).any() and np.isfinite(self.exact).all()
            detail = _wrong(self._unlike, self.ours, self.exact, self._shape)
            limit = max(self.limit, SLACK * self._rounding.eps)
            return Outcome(
                ruling,
                detail,
                cause="non-finite" if born else "kernel",
                error=math.inf,
                want=self.exact,
                limit=limit,
            )
        outcomes = [group.outcome() for group in self._groups]
        passed = Outcome(Ruling(passed=True, error=0.0, limit=self.limit, rule="rounding"))
        worst = max(outcomes, key=lambda outcome: (outcome.failed, outcome.error), default=passed)
        return worst if worst.failed else self._with_all_its_bits(worst)

    def _with_all_its_bits(self, passed: Outcome) -> Outcome:
        """Lost bits show as such, however much error the op's plain form has of its own."""
        if self._bits is None or self._rounding.eps != eps_of(self._rounding.dtype):
            return passed
        bits = bits_used(self.ours)
        if bits is None or bits > self._bits - 2:
            return passed
        ruling = Ruling(
            passed=False,
            error=self._bits - bits,
            limit=1,
            rule="the precision of its dtype",
            metric="number of lost bits",
        )
        detail = f"its results keep {bits} bits of {self._bits}"
        return Outcome(ruling, detail, cause="kernel", error=passed.error, want=self.exact, bits=bits)


class _Group:
    """The elements of an output that are measured together: its masks, or all the others."""

    def __init__(
        self, ours: Array, exact: Array, members: Array, shape: tuple[int, ...], rounding: AllowedRounding
    ) -> None:
        self._ours = ours
        self._exact = exact
        self._members = members
        self._shape = shape
        self._count = int(members.sum())
        size = np.where(members, np.abs(exact), 0.0)
        self._scale = rounding.scale(norm(size), self._count)
        mean = self._scale / math.sqrt(self._count)
        self._error = np.where(members, ours - exact, 0.0)
        self._error[~np.isfinite(self._error)] = np.finfo("float64").max / 4
        self._of_element = rounding.of_element * (size + mean)
        self._jump_ratio = rounding.of_jump / rounding.of_element
        self._spread = np.zeros(ours.size)  # how far a sound kernel can be off in each element
        self._jumps = np.zeros(ours.size, bool)  # where it can land on either side of a step
        self.limit = rounding.of_arithmetic
        self._source = "rounding"
        self._weights: Array | None = None  # that keep outliers from drowning the other elements
        self._weighted_limit = 0.0
        self._biases: list[Bias] = []
        self._half_units = 0.0  # a few elements can be rounded well by chance, in every sound answer
        if not rounding.is_half:
            return
        if self._count <= _FEW:
            self._half_units = norm(np.ldexp(rounding.eps / 4, np.frexp(size[size > 0])[1]))
        typical = max(_median(size), mean / 1000)
        floor = _BIAS * rounding.eps
        arithmetic = rounding.of_arithmetic
        self._biases = biases(
            exact, members, typical, floor + arithmetic, floor + arithmetic * mean / typical
        )
        for bias in self._biases:
            bias.allow_noise(self._error)
        if mean > OUTLIERS * typical:
            self._weights = members / (size + typical) / math.sqrt(self._count)
            self._weighted_limit = arithmetic * norm((size + mean) * self._weights)

    def widen(self, error: Array, sound: AcceptableAnswer) -> None:
        error = np.where(self._members, error, 0.0)
        self._spread = np.maximum(self._spread, sound.slack * np.abs(error))
        jumps = np.abs(error) > self._jump_ratio * self._of_element
        if jumps.sum() <= self._count / 8:  # a step says nothing about the other elements
            self._jumps |= jumps
            error[jumps] = 0
        size = math.hypot(norm(error), self._half_units) if error.any() else 0.0
        if (limit := sound.slack * size / self._scale) > self.limit:
            self._source = sound.source if limit > 1.5 * self.limit else self._source
            self.limit = limit
        if self._weights is not None:
            self._weighted_limit = max(self._weighted_limit, sound.slack * norm(error * self._weights))
        for bias in self._biases:
            bias.allow(error, sound.slack)

    def outcome(self) -> Outcome:
        at_a_step = self._jumps & (np.abs(self._error) <= self._spread)
        errors = np.where(at_a_step, 0.0, self._error)
        error = norm(errors) / self._scale
        allowed = self._allowed()
        wrong = np.abs(errors) > allowed
        few = 0 < wrong.sum() <= self._count / 2
        detail = _wrong(wrong, self._ours, self._exact, self._shape) if few else ""
        ruling = Ruling(passed=error <= self.limit, error=error, limit=self.limit, rule=self._source)
        failed = Outcome(ruling, detail, cause="kernel", error=error, want=self._exact, limit=self.limit)
        if not ruling.passed:
            if self._jumps.any():
                return replace(failed, weights=(self._members & ~self._jumps) / self._scale)
            return failed
        if wrong.any():
            worst = int(np.argmax(np.abs(errors) / allowed))
            off = float(abs(errors[worst]))
            most = float(allowed[worst])
            ruling = Ruling(
                passed=False, error=off, limit=most, rule=self._source, metric="error of the worst element"
            )
            return replace(failed, ruling=ruling, allowed=np.where(self._members, allowed, np.inf))
        if self._weights is not None and (weighted := norm(errors * self._weights)) > self._weighted_limit:
            ruling = Ruling(
                passed=False,
                error=weighted,
                limit=self._weighted_limit,
                rule=self._source,
                metric="error beside its outliers",
            )
            return replace(failed, ruling=ruling, limit=ruling.limit, weights=self._weights * ~self._jumps)
        for bias in self._biases:
            if abs(found := bias.of(errors)) > bias.limit:
                ruling = Ruling(
                    passed=False,
                    error=abs(found),
                    limit=bias.limit,
                    rule="what rounding leaves of it",
                    metric=f"{bias.name} error",
                )
                pattern = bias.weights(errors.size) * ~self._jumps
                return replace(
                    failed, ruling=ruling, detail=_biased(bias, found), limit=bias.limit, pattern=pattern
                )
        return Outcome(ruling, error=error)

    def _allowed(self) -> Array:
        """For each element. Its own spread can be small by chance, in a row that is ill-conditioned."""
        if not self._spread.any():
            return self._of_element
        smooth = np.where(self._jumps, 0.0, self._spread)
        width = self._shape[-1] if self._shape else 1
        along_rows = (
            np.repeat(smooth.reshape(-1, width).mean(-1), width) if not smooth.size % width else smooth
        )
        overall = norm(smooth) / math.sqrt(self._count)
        found: Array = np.maximum(self._of_element, _TAIL * (self._spread + along_rows + overall))
        return found


def _median(sizes: Array) -> float:
    """Of the elements that are not zero."""
    sample = sizes[:: 1 + 2 * (sizes.size >> 17)]
    return float(np.median(sample[sample > 0])) if sample.any() else 0.0


def _biased(bias: Bias, found: float) -> str:
    if bias.name == "scale":
        return f"its results are {abs(found):.2%} too {'large' if found > 0 else 'small'} on average"
    return f"its results are too {'high' if found > 0 else 'low'} by {abs(found):.2%} of their median size"


def _wrong(wrong: Array, ours: Array, exact: Array, shape: tuple[int, ...]) -> str:
    first = int(wrong.argmax())
    count = int(wrong.sum())
    place = np.unravel_index(first * math.prod(shape) // wrong.size, shape)  # complex numbers count twice
    return (
        f"{count} of {wrong.size} elements {'is' if count == 1 else 'are'} wrong; "
        f"{list(map(int, place))} is {float(ours[first]):.6g} and should be {float(exact[first]):.6g}"
    )
