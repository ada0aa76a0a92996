"""Judge one output against its reference, widening the limit only for a reason that can be measured."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from pytest_msprobe.trace.dtypes import EPS32
from pytest_msprobe.trace.fingerprint import norm
from pytest_msprobe.trace.records import Array
from pytest_msprobe.verdict.kernel.gaps import Rounding, groups, same, wide
from pytest_msprobe.verdict.kernel.subject import Outcome
from pytest_msprobe.verdict.limits import Ruling
from pytest_msprobe.verdict.reruns import gap

SLACK = 3.0  # a sound kernel can be this many times as far off as another one

Answers = Iterator[tuple[str, Array | None]]


def judge_discrete(ours: Array, exact: Array, sound: Answers) -> Outcome:
    wrong = (ours != exact).reshape(-1)
    while wrong.any() and (answer := next(sound, None)):
        if answer[1] is not None and answer[1].shape == ours.shape:
            wrong &= (ours != answer[1]).reshape(-1)
    if not wrong.any():
        return Outcome(Ruling(True, 0.0, 0.0, "exact match"))
    ruling = Ruling(False, share := float(wrong.mean()), 0.0, "exact match", "share of wrong elements")
    return Outcome(
        ruling, _wrong(wrong, ours.reshape(-1), exact.reshape(-1), ours.shape), error=share, want=exact
    )


class Floats:
    """One floating-point output. Arrays are flat float64."""

    def __init__(self, ours: Array, exact: Array, shape: tuple[int, ...], rounding: Rounding) -> None:
        self.ours, self.exact, self._shape, self._rounding = ours, exact, shape, rounding
        self._finite = np.isfinite(ours) & np.isfinite(exact)
        self._unlike = ~self._finite & ~same(ours, exact)
        self._off = gap(ours, exact)
        self._spread = np.zeros(ours.size)
        self._source = "rounding"

    def judge(self, sound: Answers) -> Outcome:
        outcome = self.outcome()
        while outcome.failed and (answer := next(sound, None)):
            if answer[1] is not None and (other := wide(answer[1])).size == self.ours.size:
                self._unlike &= ~(
                    same(self.ours, other)
                    | (np.isfinite(self.ours) & np.isfinite(other) & np.isnan(self.exact))
                )
                outcome = self.widen(gap(other, self.exact), answer[0])
        return outcome

    def widen(self, spread: Array, source: str) -> Outcome:
        if norm(spread) > norm(self._spread):
            self._source = source
        self._spread = np.maximum(self._spread, spread)
        return self.outcome()

    def outcome(self) -> Outcome:
        if self._unlike.any():
            ruling = Ruling(False, math.inf, 0.0, "the places of NaN and infinity")
            born = np.isfinite(self.exact[self._unlike]).any() and np.isfinite(self.exact).all()
            detail = _wrong(self._unlike, self.ours, self.exact, self._shape)
            limit = max(SLACK * self._rounding.of_norm(self.ours.size), self._sound_error())
            return Outcome(ruling, detail, "non-finite" if born else "kernel", math.inf, self.exact, limit)
        outcomes = [self._judge_group(group) for group in groups(self.exact, self._finite)]
        passed = Outcome(Ruling(True, 0.0, self._rounding.of_norm(self.ours.size), "rounding"))
        return max(outcomes, key=lambda outcome: (outcome.failed, outcome.error), default=passed)

    def could_be_noise(self) -> bool:
        """Sound kernels differ in how noisy they are, but not without bound."""
        most = 6 if self._rounding.eps > EPS32 else 64
        return self.outcome().error <= most * max(self._sound_error(), self._rounding.of_norm(self.ours.size))

    def _sound_error(self) -> float:
        return SLACK * norm(self._spread) / self._rounding.scale(norm(gap(self.exact, 0.0)), self.exact.size)

    def _along_rows(self, spread: Array) -> Array:
        """One element's spread can be small by chance, in a row that is ill-conditioned as a whole."""
        width = self._shape[-1] if self._shape else 1
        return np.repeat(spread.reshape(-1, width).mean(-1), width) if spread.size % width == 0 else spread

    def _judge_group(self, group: Array) -> Outcome:
        rounding, count = self._rounding, int(group.sum())
        size = np.where(group, np.abs(self.exact), 0.0)
        scale = rounding.scale(norm(size), count)
        base = rounding.of_element * (size + scale / math.sqrt(count))
        # Where a sound kernel can land on either side of a step, the step says nothing about other elements.
        steps = self._spread > 8 * base
        steps &= steps.sum() <= count / 8
        smooth = np.where(group & ~steps, self._spread, 0.0)
        off = np.where(group & ~(steps & (self._off <= SLACK * self._spread)), self._off, 0.0)
        error, floor, measured = norm(off) / scale, rounding.of_norm(count), SLACK * norm(smooth) / scale
        limit, source = max(measured, floor), self._source if measured > 2 * floor else "rounding"
        allowed = base + 3 * SLACK * (
            self._spread + norm(smooth) / math.sqrt(count) + self._along_rows(smooth)
        )
        wrong = off > allowed
        few = 0 < wrong.sum() <= count / 2
        detail = _wrong(wrong, self.ours, self.exact, self._shape) if few else ""
        if error > limit:
            return Outcome(Ruling(False, error, limit, source), detail, "kernel", error, self.exact, limit)
        if not wrong.any():
            return Outcome(Ruling(True, error, limit, source), error=error)
        worst = int(np.argmax(off / allowed))
        ruling = Ruling(False, float(off[worst]), float(allowed[worst]), source, "error of the worst element")
        return Outcome(ruling, detail, "kernel", error, self.exact, limit, np.where(group, allowed, np.inf))


def _wrong(wrong: Array, ours: Array, exact: Array, shape: tuple[int, ...]) -> str:
    first, count = int(wrong.argmax()), int(wrong.sum())
    place = np.unravel_index(first * math.prod(shape) // wrong.size, shape)  # complex numbers count twice
    return (
        f"{count} of {wrong.size} elements {'is' if count == 1 else 'are'} wrong; "
        f"{list(map(int, place))} is {float(ours[first]):.6g} and should be {float(exact[first]):.6g}"
    )
