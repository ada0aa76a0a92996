"""Find optimizer updates that leave a parameter, or one of its moments, as it was."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from pytest_msprobe.frameworks.optimizers import UpdateSettings
from pytest_msprobe.tools.monitor.samples import TensorSample, as_fast_floats
from pytest_msprobe.trace.dtypes import EPS32, FLOATS
from pytest_msprobe.trace.records import Array

FIRST_MOMENTS = ("exp_avg", "moment1", "moments1")
SECOND_MOMENTS = ("exp_avg_sq", "moment2", "moments2", "square_avg", "mean_square", "sum")
# Some optimizers leave a parameter alone for a few updates by design. A pause of this many is a fault even
# if the parameter moves again.
_LONG_PAUSE = 10
# A pause that lasts until the end of the run is a fault from this many updates on.
_FINAL_PAUSE = 3
# The least share of a gradient, or of its square, that an update adds to a moment: 1 - beta for 0.9999.
_LEAST_MOMENT_SHARE = 1e-4
# A kernel may flush what is near float32's smallest normal number (1.2e-38), whatever the moment's dtype.
_FLUSHED_BELOW = 1e-36
# An optimizer without Adam's moments may clip or normalise a gradient, so a larger one promises no more.
_GRADIENT_CAP = 0.01
# Adam divides the root of its second moment by sqrt(1 - beta2**step), which for 0.999 is at least 1 / 32.
_ADAM_CORRECTION = 32
# Weight decay takes a product and a sum, and each may round the weight by its epsilon.
_DECAY_ROUNDINGS = 2
# A step must show in the weight only if it is this many times that rounding, since its size is a guess.
_STEP_MARGIN = 4


@dataclass(frozen=True)
class Stall:
    """A series of updates that should have moved a parameter, and did not."""

    sample: TensorSample  # the gradient of the first of them
    updates: int
    decays: bool  # weight decay did change the parameter
    moved_before: bool


@dataclass
class _Movement:
    """Whether one parameter has moved so far, and for how many updates it has paused."""

    moved: bool = False
    longest_pause: int = 0  # among the pauses that have ended
    pause: int = 0
    since: TensorSample | None = None  # the gradient with which the current pause began
    decays: bool = False

    def end_pause(self) -> None:
        self.moved = True
        self.longest_pause = max(self.longest_pause, self.pause)
        self.pause = 0


def find_empty_moment(gradient: Array, moments: Mapping[str, Array]) -> str | None:
    """Return the name of a moment that is all zeros, although its dtype can hold what the gradient adds."""
    peak = float(np.abs(as_fast_floats(gradient)).max())
    for key in (*FIRST_MOMENTS, *SECOND_MOMENTS):
        moment = moments.get(key)
        if moment is None or moment.dtype.name not in FLOATS:
            continue
        added = _LEAST_MOMENT_SHARE * (peak * peak if key in SECOND_MOMENTS else peak)
        if added > max(FLOATS[moment.dtype.name].tiny, _FLUSHED_BELOW) and not moment.any():
            return key
    return None


def _least_step(gradient: Array, moments: Mapping[str, Array], settings: UpdateSettings) -> Array:
    """Return a low guess at how far each element should move, whatever the optimizer."""
    first, second = (
        next((as_fast_floats(moments[key]) for key in keys if key in moments), None)
        for keys in (FIRST_MOMENTS, SECOND_MOMENTS)
    )
    if first is None or second is None:
        return np.asarray(settings.learning * np.minimum(np.abs(as_fast_floats(gradient)), _GRADIENT_CAP))
    adaptive = np.abs(first) / (_ADAM_CORRECTION * np.sqrt(second) + settings.epsilon)
    return np.asarray(settings.learning * adaptive)


class StallDetector:
    """Follows each parameter through the updates, and finds those that should move and do not."""

    def __init__(self) -> None:
        self._movements: dict[str, _Movement] = defaultdict(_Movement)
        self._long_stalls: dict[str, Stall] = {}
        self._lost_in_rounding: dict[str, None] = {}  # a set that keeps its order

    def note_update(
        self,
        sample: TensorSample,
        gradient: Array,
        before: Array,
        after: Array,
        moments: Mapping[str, Array],
        settings: UpdateSettings,
    ) -> None:
        """Count one update of a parameter as a move, as a pause, or as too small to tell.

        The arrays hold the same rows of that parameter, and ``sample`` is its gradient.
        """
        movement = self._movements[sample.name]
        precision = FLOATS[before.dtype.name]
        old = as_fast_floats(before)
        new = as_fast_floats(after)
        with np.errstate(all="ignore"):
            rounding = _DECAY_ROUNDINGS * precision.eps * (np.abs(old) + precision.tiny)
            identical = np.array_equal(old, new)
            decayed = old * (1 - settings.learning * settings.decay)
            if not identical and not (settings.decay and (np.abs(new - decayed) <= rounding).all()):
                movement.end_pause()
                return
            should_move = (_least_step(gradient, moments, settings) > _STEP_MARGIN * rounding).any()
        if not should_move:
            movement.moved |= not identical
            if precision.eps > EPS32:  # In float32, only a gradient of mere noise is that small.
                self._lost_in_rounding[sample.name] = None
            return
        if not movement.pause:
            movement.since = sample
            movement.decays = not identical
        movement.pause += 1
        if movement.pause >= _LONG_PAUSE:
            known = self._long_stalls.get(sample.name)
            if known is None or known.sample is movement.since:  # Only the first long pause is kept.
                self._long_stalls[sample.name] = _current_stall(movement)

    def has_moved(self, name: str) -> bool:
        return self._movements[name].moved

    def conclude(self) -> list[Stall]:
        """Return the stalls of the whole run.

        Some optimizers pause by design. So a short pause counts only if it lasts until the end of the run,
        and is longer than every pause that ended.
        """
        final_stalls = {}
        for name, movement in self._movements.items():
            needed = max(_FINAL_PAUSE, movement.longest_pause + 1) if movement.moved else 1
            if movement.pause >= needed:
                final_stalls[name] = _current_stall(movement)
        return list((final_stalls | self._long_stalls).values())

    def lost_in_rounding(self) -> list[str]:
        """Return the half-precision parameters that never moved because no update was large enough."""
        movements = self._movements
        return [
            name for name in self._lost_in_rounding if not (movements[name].moved or movements[name].pause)
        ]


def _current_stall(movement: _Movement) -> Stall:
    assert movement.since is not None
    return Stall(movement.since, movement.pause, movement.decays, movement.moved)
