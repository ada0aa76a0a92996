"""An update that leaves a parameter, or its moments, as they were."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from pytest_msprobe.frameworks.optimizers import UpdateSettings
from pytest_msprobe.tools.monitor.samples import TensorSample, real
from pytest_msprobe.trace.dtypes import EPS32, FLOATS
from pytest_msprobe.trace.records import Array

FIRST_MOMENTS = ("exp_avg", "moment1", "moments1")
SECOND_MOMENTS = ("exp_avg_sq", "moment2", "moments2", "square_avg", "mean_square", "sum")
_LONG_PAUSE = 10
_LAST_PAUSE = 3


@dataclass(frozen=True)
class Stall:
    sample: TensorSample  # the gradient of the first update that failed
    updates: int
    decays: bool
    moved_before: bool


@dataclass
class _Movement:
    """Whether one parameter has moved so far, and for how many updates it has paused."""

    moved: bool = False
    longest: int = 0  # of the pauses that ended
    pause: int = 0
    since: TensorSample | None = None
    decays: bool = False


def empty_moment(gradient: Array, moments: Mapping[str, Array]) -> str | None:
    """The name of a moment that is all zeros, although its dtype can hold what the gradient adds."""
    peak = float(np.abs(real(gradient)).max())
    for key in (*FIRST_MOMENTS, *SECOND_MOMENTS):
        if (moment := moments.get(key)) is not None and moment.dtype.name in FLOATS:
            added = 1e-4 * (peak * peak if key in SECOND_MOMENTS else peak)
            if added > max(FLOATS[moment.dtype.name].tiny, 1e-36) and not moment.any():
                return key
    return None


def _least_step(gradient: Array, moments: Mapping[str, Array], rate: UpdateSettings) -> Array:
    """A low guess at how far each element should go, whatever the optimizer."""
    first, second = (
        next((real(moments[key]) for key in keys if key in moments), None)
        for keys in (FIRST_MOMENTS, SECOND_MOMENTS)
    )
    if first is None or second is None:
        return np.asarray(rate.learning * np.minimum(np.abs(real(gradient)), 0.01))
    # Adam's correction of the second moment is at most 32.
    adaptive = np.abs(first) / (32 * np.sqrt(second) + rate.epsilon)
    return np.asarray(rate.learning * adaptive)


class Stalls:
    def __init__(self) -> None:
        self._courses: dict[str, _Movement] = defaultdict(_Movement)
        self._long: dict[str, Stall] = {}
        self._faint: dict[str, None] = {}

    def updated(
        self,
        sample: TensorSample,
        gradient: Array,
        before: Array,
        after: Array,
        moments: Mapping[str, Array],
        rate: UpdateSettings,
    ) -> None:
        """The arrays hold the same rows of one parameter, and ``sample`` is its gradient."""
        course = self._courses[sample.name]
        precision = FLOATS[before.dtype.name]
        old = real(before)
        new = real(after)
        with np.errstate(all="ignore"):
            rounding = 2 * precision.eps * (np.abs(old) + precision.tiny)
            same = np.array_equal(old, new)
            shrunk = old * (1 - rate.learning * rate.decay)
            if not same and not (rate.decay and (np.abs(new - shrunk) <= rounding).all()):
                course.moved, course.longest, course.pause = True, max(course.longest, course.pause), 0
                return
            due = (_least_step(gradient, moments, rate) > 4 * rounding).any()
        if not due:
            course.moved |= not same
            if precision.eps > EPS32:  # in float32 it is a gradient of mere noise
                self._faint[sample.name] = None
            return
        if not course.pause:
            course.since = sample
            course.decays = not same
        course.pause += 1
        if (
            course.pause >= _LONG_PAUSE
            and self._long.get(sample.name, stall := _stall(course)).sample is course.since
        ):
            self._long[sample.name] = stall

    def has_moved(self, name: str) -> bool:
        return self._courses[name].moved

    def conclude(self) -> list[Stall]:
        """Some optimizers pause by design, so a short pause counts only if it is new and never ends."""
        last = {
            name: _stall(course)
            for name, course in self._courses.items()
            if course.pause >= (max(_LAST_PAUSE, course.longest + 1) if course.moved else 1)
        }
        return list((last | self._long).values())

    def faint(self) -> list[str]:
        """The half-precision parameters that never moved because no update was large enough."""
        return [name for name in self._faint if not (c := self._courses[name]).moved and not c.pause]


def _stall(course: _Movement) -> Stall:
    assert course.since is not None
    return Stall(course.since, course.pause, course.decays, course.moved)
