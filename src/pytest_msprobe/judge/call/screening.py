"""Clear a large output from sums over its pieces. Whatever is not cleared goes to the full check.

A screening blames nothing. It must clear nothing that the full check would fail, so each of its limits is
the full check's own before any experiment has widened it, or a stricter one.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from pytest_msprobe.judge.call.distance import HALF_SLACK, MISROUNDED, AllowedRounding, gap
from pytest_msprobe.judge.call.output import FloatOutput
from pytest_msprobe.judge.call.replay import (
    LEAST_WEIGHT,
    Arrays,
    CannotReplay,
    Outcome,
    OutputPart,
    ReplayableCall,
)
from pytest_msprobe.judge.limits import OUTLIERS, Ruling
from pytest_msprobe.trace.dtypes import FLOATS, eps_of
from pytest_msprobe.trace.fingerprint import MASK_ABOVE, MASK_BELOW, is_mask, norm
from pytest_msprobe.trace.records import Array

SMALLEST = 1 << 15  # elements; a call with no larger tensor is as quick to check in full
_ROUGH_SHARE = 1 / 2  # of the L2 limit, since rough pieces only estimate the error
_NEARLY = 0.8  # the full check takes its median from another sample
_SAMPLE = 1 << 16
_LEAST_SQUARED = 1e-17  # the square of a smaller float32 number may be lost
_RUN = 1 << 13


def clear(subject: ReplayableCall, roundings: Mapping[str, AllowedRounding]) -> dict[str, Outcome]:
    """The outcomes of those outputs in ``roundings`` that are plainly right."""
    # In a sum of coarse elements, rounding would hide a wrong one.
    may_fold = not any(rounding.is_half for rounding in roundings.values())
    answers = subject.answers()
    doubtful = list(roundings)
    cleared: dict[str, Outcome] = {}
    for rough in (True, False) if may_fold else (False,):
        if not doubtful:
            break
        sums = {slot: _Sums(answers[slot], roundings[slot]) for slot in doubtful}
        pieces = subject.screen(doubtful, rough=rough)
        try:
            if not all(sums[piece.slot].add(piece) for piece in pieces if piece.slot in sums):
                break
        except CannotReplay:
            break
        cleared |= {slot: outcome for slot in sums if (outcome := sums[slot].outcome()) is not None}
        doubtful = [slot for slot in sums if slot not in cleared and sums[slot].rough]
    return cleared


def is_worthwhile(*tensors: Arrays) -> bool:
    return any(array.size >= SMALLEST for arrays in tensors for array in arrays.values())


class _Sums:
    """What has been measured of one output so far."""

    def __init__(self, ours: Array, rounding: AllowedRounding) -> None:
        self._ours = ours
        self._rounding = rounding
        self.rough = False
        self._seen = False
        self._count = 0
        self._size = self._error = 0.0  # sums of squares
        self._excess = 0.0  # the most that an element is further off than its own size allows
        self._moved = self._due = False  # whether a written argument has changed, and whether it had to
        self._update = self._off = 0.0  # the squares of the change that is due, and of the error in it
        self._half = _HalfSums(ours, rounding) if rounding.is_half and rounding.dtype in FLOATS else None

    def add(self, piece: OutputPart) -> bool:
        """False if the piece alone makes the output a suspect."""
        ours = piece.ours
        exact = piece.exact
        self._seen = True
        if ours is exact:
            return True
        floats = self._rounding.dtype in FLOATS
        if ours.shape != exact.shape or floats == (exact.dtype.kind in "biu"):
            return False
        if not floats:
            return bool(np.array_equal(ours, exact))
        if piece.rough:
            return self._add_rough(ours, exact)
        if ours.dtype == exact.dtype and np.array_equal(ours, exact):
            self._count += ours.size  # and leaving out its size only makes the limits stricter
            return True
        exact = np.asarray(exact, np.float64, order="C").reshape(-1)
        if piece.before is not None:
            self._note_update(piece.before.reshape(-1), ours.reshape(-1), exact)
        size = _squares(exact)
        if not size < MASK_BELOW**2 and (apart := is_mask(exact) | ~np.isfinite(exact)).any():
            ours = ours.reshape(-1)
            if not self._are_right_masks(ours[apart], exact[apart]):
                return False
            ours = ours[~apart]
            exact = exact[~apart]
            size = _squares(exact)
        errors = ours.astype(np.float64, order="C").reshape(-1)
        errors -= exact
        error = _squares(errors)
        self._count = self._count + ours.size
        self._size = self._size + size
        self._error = self._error + error
        self._note_excess(errors, exact, error)
        if self._half is not None:
            self._half.add(ours.reshape(-1), exact, errors)
        return math.isfinite(size + error)

    def _add_rough(self, ours: Array, exact: Array) -> bool:
        errors = np.subtract(ours, exact, order="C").reshape(-1)
        error = _squares(errors)
        peak = _peak(errors)
        self.rough = True
        self._error += error if peak > _LEAST_SQUARED else peak**2 * errors.size
        self._excess = max(self._excess, peak / LEAST_WEIGHT)
        return True

    def _note_update(self, before: Array, ours: Array, exact: Array) -> None:
        """An optimizer's step can weigh less than the rounding of the tensor that it goes into."""
        self._moved = self._moved or not np.array_equal(before, ours)
        if not (self._moved or self._due):
            steps = eps_of(self._rounding.dtype) * np.abs(exact)
            self._due = bool((gap(exact, before.astype(np.float64)) > steps).any())
        due = self._rounding.rounded(exact)
        self._update += _squares(gap(due, before.astype(np.float64)))
        self._off += _squares(gap(due, ours.astype(np.float64)))

    def _are_right_masks(self, ours: Array, exact: Array) -> bool:
        """Masks and infinities would drown the other elements, so they are judged apart."""
        got = ours.astype(np.float64)
        finite = np.isfinite(exact)
        rounding = self._rounding
        if not (np.isfinite(got) == finite).all() or not (got == exact)[~finite].all():
            return False
        got = got[finite]
        exact = exact[finite]
        if rounding.is_half:
            return bool(np.array_equal(got, rounding.rounded(exact)))
        errors = np.abs(got - exact)
        each_is_close = bool((errors <= rounding.of_element * np.abs(exact)).all())
        return each_is_close and norm(errors) <= rounding.of_arithmetic * norm(exact)

    def _note_excess(self, errors: Array, exact: Array, error: float) -> None:
        share = self._rounding.of_element
        # The root mean square can only grow from here, so what is within this much needs no closer look.
        harmless = share * math.sqrt(self._size / max(self._ours.size, 1))
        if math.sqrt(error) > harmless and _peak(errors) > harmless:
            self._excess = max(self._excess, float((np.abs(errors) - share * np.abs(exact)).max()))

    def outcome(self) -> Outcome | None:
        rounding = self._rounding
        if not self._seen or (self._due and not self._moved) or self._off > self._update / 4:
            return None
        if rounding.dtype not in FLOATS:
            return Outcome(Ruling(passed=True, error=0.0, limit=0.0, rule="exact match"))
        size = self._size
        count = self._count
        limit = rounding.of_arithmetic
        if self.rough:
            size = _squares_without_masks(self._ours)
            count = self._ours.size
        scale = rounding.scale(math.sqrt(size), count)
        error = math.sqrt(self._error) / scale
        typical = scale / math.sqrt(max(count, 1))
        if not math.isfinite(size + error) or (scale < 1e-140 and self._size):
            return None
        if self._excess > rounding.of_element * typical:
            return None
        if self._half is not None:
            limit = max(limit, self._half.limit(scale))
            if not self._half.is_right(error <= limit, typical):
                return None
        elif error > limit * (_ROUGH_SHARE if self.rough else 1):
            return None
        return Outcome(
            Ruling(passed=True, error=error, limit=max(limit, error), rule="rounding"), error=error
        )


class _HalfSums:
    """What only a half type needs: its limits come from the error of the correctly rounded result."""

    def __init__(self, ours: Array, rounding: AllowedRounding) -> None:
        self._rounding = rounding
        self._total = ours.size
        self._misrounded = 0
        self._count = 0
        self._beyond_last_bit = 0.0
        self._least = 0.0  # the squared error of the correctly rounded result
        self._median = _median_size(ours)
        self._weighted = self._least_weighted = 0.0
        self._step = 1 + 2 * (ours.size // (2 * _SAMPLE))
        self._sample: list[tuple[Array, Array]] = []

    def add(self, ours: Array, exact: Array, errors: Array) -> None:
        rounding = self._rounding
        least = rounding.rounded(exact) - exact
        wrong = np.flatnonzero(errors != least)
        beyond = (np.abs(errors[wrong]) - rounding.eps * np.abs(exact[wrong])).max(initial=0.0)
        self._misrounded = self._misrounded + wrong.size
        self._count = self._count + exact.size
        self._beyond_last_bit = max(self._beyond_last_bit, float(beyond))
        self._least += _squares(least)
        if self._median is not None:
            sizes = np.abs(exact) + self._median
            self._weighted += _squares(errors / sizes)
            self._least_weighted += _squares(least / sizes)
        self._sample.append((ours[:: self._step].astype(np.float64), exact[:: self._step].copy()))

    def limit(self, scale: float) -> float:
        return HALF_SLACK * math.sqrt(self._least) / scale

    def is_right(self, within_limit: bool, typical: float) -> bool:
        rounding = self._rounding
        if not within_limit:
            return False
        few = self._misrounded <= MISROUNDED * self._total
        if few and self._beyond_last_bit <= rounding.of_arithmetic * typical:
            return True
        outliers = typical > _NEARLY * OUTLIERS * (self._median or 0.0)
        if outliers and not self._weighted <= HALF_SLACK**2 * self._least_weighted:
            return False
        # The full check too looks for a wrong scale, an offset and lost bits in a sample of this size.
        ours, exact = (np.concatenate(side) for side in zip(*self._sample, strict=True))
        return not FloatOutput(ours, exact, ours.shape, rounding).outcome().failed


def _median_size(ours: Array) -> float | None:
    """The median size of the elements that are not zero, from a sample."""
    places = np.unravel_index(np.arange(0, ours.size, 1 + 2 * (ours.size >> 13)), ours.shape or 1)
    sizes = np.abs(np.atleast_1d(ours)[places].astype(np.float64))
    sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
    return float(np.median(sizes)) if sizes.size else None


def _squares(flat: Array) -> float:
    """BLAS takes runs of this length on one thread, and so does not compete with the framework's threads."""
    whole = flat.size - flat.size % _RUN
    runs = flat[:whole].reshape(-1, 1, _RUN)
    rest = flat[whole:]
    total = float((runs @ runs.swapaxes(1, 2)).sum(dtype=np.float64)) if whole else 0.0
    return total + float(rest @ rest)


def _peak(flat: Array) -> float:
    return float(max(flat.max(initial=0.0), -flat.min(initial=0.0)))


def _squares_without_masks(array: Array) -> float:
    """Infinite if there is a mask: in a folded sum it would drown the other elements."""
    flat = array.ravel("K")
    total = _squares(flat)
    if total >= MASK_BELOW**2 and (flat.min() <= MASK_BELOW or flat.max() >= MASK_ABOVE):
        return math.inf
    return total
