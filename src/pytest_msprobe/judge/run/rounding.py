"""Measure how far rounding can move a value, by redoing the ops that lead to it in float64.

The ops are redone twice: exactly, and with noise. The noise has the size of the error that was measured
where the stretch begins, and of the rounding of each op on the way. The gap between the two is the measure.
"""

from __future__ import annotations

import math
import statistics

import numpy as np

from pytest_msprobe.judge import limits
from pytest_msprobe.judge.call.distance import gap
from pytest_msprobe.judge.call.flat_replay import FlatReplay
from pytest_msprobe.judge.limits import OUTLIERS, SLACK
from pytest_msprobe.judge.measure import between
from pytest_msprobe.judge.run.error_tracker import ErrorState, ErrorTracker, ListOpInputs, merge
from pytest_msprobe.judge.run.sensitivity import REACH
from pytest_msprobe.trace.dtypes import EPS32, FLOATS, eps_of
from pytest_msprobe.trace.fingerprint import is_mask, norm
from pytest_msprobe.trace.records import Array

# The size of the noise in each trial. The larger ones find the near ties that the first has not crossed.
# The last ones are for values of a few elements, whose noise can be small by chance.
_PUSHES = (1.0, REACH, -REACH, REACH, -REACH, *[1.0] * 8)
_FOR_LARGE_VALUES = 5
_KEPT_CALLS = 128  # the latest are always kept, and older ones while all hold at most _KEPT_ELEMENTS
_KEPT_ELEMENTS = 1 << 24
_GAUSSIAN = 1.5  # the root mean square of normal numbers, over their median size


class RoundingEstimator:
    """Measures how much rounding lies behind a value, by rerunning the ops that led to it.

    Keeps the latest calls whose outputs were not measured, and redoes them when asked.
    """

    def __init__(self, tracker: ErrorTracker) -> None:
        self._tracker = tracker
        self._trace = tracker.actual.trace
        self.witnesses: dict[int, FlatReplay] = {}
        self.own_errors: dict[int, float] = {}  # by value: how far its sound op is from float64
        self._held = 0
        # By trial and value: the exact and the noisy elements, and the relative error between them.
        self._redone: dict[tuple[int, int], tuple[Array, Array]] = {}
        self._noise: dict[tuple[int, int], float] = {}

    def remember(self, index: int, witness: FlatReplay | None) -> None:
        if witness is None or index in self.witnesses:
            return
        self.witnesses[index] = witness
        self._held += self._weight(index)
        while len(self.witnesses) > _KEPT_CALLS and self._held > _KEPT_ELEMENTS:
            self.release(next(iter(self.witnesses)))

    def release(self, index: int) -> None:
        if self.witnesses.pop(index, None) is not None:
            self._held -= self._weight(index)

    def forget(self) -> None:
        self.witnesses.clear()
        self._redone.clear()

    def _weight(self, index: int) -> int:
        op = self._trace.ops[index]
        return 512 + sum(self._trace.values[v].size for v in (*op.inputs.values(), *op.outputs.values()))

    def limit(self, value: int, eps: float, needed: float) -> float:
        """The error that rounding explains, if no op rounds coarser than ``eps``. It stops at ``needed``."""
        typical = self._measure(0, value, eps)
        limit = SLACK * typical
        is_small = self._trace.values[value].size < 8
        for trial in range(1, len(_PUSHES) if is_small else _FOR_LARGE_VALUES):
            if limit >= needed:
                break
            pushed = self._measure(trial, value, eps)
            push = abs(_PUSHES[trial])
            is_jump = pushed > limits.GAIN * push * typical and not is_small
            limit = max(limit, 2 * pushed if is_jump or not typical else SLACK * pushed / push)
        return limit

    def has_outliers(self, value: int) -> bool | None:
        """Whether a few large elements would drown an error in the others. None if it is not at hand."""
        producer = self._tracker.actual.producer.get(value)
        for index in (producer, len(self._trace.ops) - 1):
            if index is None or (witness := self.witnesses.get(index)) is None:
                continue
            op = self._trace.ops[index]
            slots, read = (op.outputs, witness.outputs) if index == producer else (op.inputs, witness.inputs)
            for slot in slots:
                if slots[slot] == value and (array := read().get(slot)) is not None:
                    typical, mean = _sizes(array)
                    return mean > OUTLIERS * typical
        return None

    def _measure(self, trial: int, value: int, eps: float) -> float:
        def is_known(index: int) -> bool:
            return (trial, index) in self._redone or self._tracker.standing(index).measured

        for index in self._tracker.actual.chain(value, is_known)[0]:
            self._redo(trial, index, eps)
        held = sum(exact.size for exact, _ in self._redone.values())
        while held > _KEPT_ELEMENTS or len(self._redone) > 8 * _KEPT_CALLS:
            held -= self._redone.pop(next(iter(self._redone)))[0].size
        return self._noise_of(trial, value)

    def _noise_of(self, trial: int, value: int) -> float:
        standing = self._tracker.standing(value)
        inherited = standing.noise * abs(_PUSHES[trial])
        if standing.measured:
            return inherited
        if self._trace.values[value].parents:
            return self._tracker.summed_error(value, lambda part: self._noise.get((trial, part), inherited))
        return self._noise.get((trial, value), inherited)

    def _redo(self, trial: int, index: int, eps: float) -> None:
        op = self._trace.ops[index]
        values = self._trace.values
        witness = self.witnesses.get(index)
        exact = noisy = None
        if witness is not None:
            pairs = {
                slot: pair
                for slot, array in witness.inputs().items()
                if slot in op.inputs and (pair := self._input(trial, op.inputs[slot], array, eps))
            }
            exact = witness.rerun("float64", {slot: pair[0] for slot, pair in pairs.items()})
            noisy = exact and witness.rerun("float64", {slot: pair[1] for slot, pair in pairs.items()})
        given = {slot: ErrorState(noise=self._noise_of(trial, value)) for slot, value in op.inputs.items()}
        everything = merge(given.values())
        lanes = ListOpInputs(op, given)
        inputs = [values[value] for value in op.inputs.values()]
        for slot, output in op.outputs.items():
            value = values[output]
            summary = values[output].summary
            if self._tracker.actual.producer.get(output) != index:
                continue
            terms = limits.terms(inputs, value)
            own_eps = 0.0
            if value.dtype in FLOATS:
                own_eps = min(max(eps_of(value.dtype), eps_of(op.precision)), eps)
            # Half types round once, at the end. A sum in float32 rounds at every term.
            size = own_eps / 2 + min(own_eps, EPS32) * (4 + math.sqrt(terms) / 2)
            if own_eps >= eps_of(value.dtype):  # an op of several steps, or one that sums in a half type
                size = max(size, math.sqrt(3) * self.own_errors.get(output, 0.0))
            actual = witness.outputs().get(slot) if witness else None
            sizes = {len(side[slot]) if side and slot in side else None for side in (exact, noisy)}
            if not (exact and noisy and summary) or actual is None or sizes != {len(actual)}:
                inherited = (lanes.merged(slot) or everything).noise  # the op cannot be run again
                self._noise[trial, output] = math.hypot(inherited, size * _PUSHES[trial])
                continue
            moved = noisy[slot]
            if not np.array_equal(exact[slot], actual):  # otherwise the op has rounded nothing
                moved = _rounded(moved, size * _draw(trial, output, moved.size))
            self._redone[trial, output] = exact[slot], moved
            if summary.sketch is not None:
                units = between(summary, summary, value)
                self._noise[trial, output] = units.gauge(gap(moved, exact[slot]), exact[slot])

    def _input(self, trial: int, index: int, array: Array, eps: float) -> tuple[Array, Array] | None:
        """The exact and the noisy elements of an op's input. None if both are what the op was given."""
        value = self._trace.values[index]
        standing = self._tracker.standing(index)
        if not standing.measured and (trial, index) in self._redone:
            return self._redone[trial, index]
        error = min(self._noise_of(trial, index) / abs(_PUSHES[trial]), 1.0)
        if value.dtype not in FLOATS or (value.name and not error):
            return None
        # The other way to the result may round where this one does not, so the inputs are rounded too.
        draw = _draw(trial, index, array.size)
        noisy = _rounded(array, min(eps_of(value.dtype), eps) / 2 * draw)
        if error:
            typical, mean = _sizes(array)
            if mean > OUTLIERS * typical and self._trace.ops[-1].phase == "forward":
                # Its own figures are those of the outliers. The others err as the tensors around it do.
                error = max(error, statistics.median(self._tracker.recent or [0.0]))
                mean = _GAUSSIAN * typical
            body = np.where(np.isfinite(array) & ~is_mask(array), np.abs(array), 0.0)
            # The error of a sum is spread over all elements. That of a positive scale goes with its size.
            spread = body if (array > 0).all() else min(mean, OUTLIERS * typical)
            noisy = noisy + error * draw * (body + spread)
            if not (array < 0).any():
                noisy = np.abs(noisy)  # stay in the domain of sqrt and log
        return array, noisy


def _draw(trial: int, value: int, size: int) -> Array:
    """Uniform noise of the trial's size. Each value has its own, which a negative trial negates."""
    seed = trial - 1 if _PUSHES[trial] < 0 else trial
    return _PUSHES[trial] * np.random.default_rng([seed, value]).uniform(-1, 1, size)


def _rounded(array: Array, relative: Array) -> Array:
    """Whole numbers, such as masks and positions, are exact however they are computed."""
    if np.array_equal(array, np.round(array)):
        return array
    return np.where(array <= limits.ABSORBING, array, array * (1 + relative))


def _sizes(array: Array) -> tuple[float, float]:
    """The median size and the root mean square of the elements that are neither zero nor masks."""
    body = np.abs(array[np.isfinite(array) & ~is_mask(array) & (array != 0)])
    if not body.size:
        return 0.0, 0.0
    return float(np.median(body[:: 1 + 2 * (body.size >> 16)])), norm(body) / math.sqrt(body.size)
