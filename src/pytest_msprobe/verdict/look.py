"""The second look: run a suspect again, while its inputs are at hand, to see what explains its error."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from pytest_msprobe.trace.dtypes import EPS32, FLOATS, eps_of
from pytest_msprobe.trace.fingerprint import norm, summarise
from pytest_msprobe.trace.records import Array, Value, numpy_dtype
from pytest_msprobe.verdict import limits
from pytest_msprobe.verdict.limits import Ruling
from pytest_msprobe.verdict.measure import Difference, between
from pytest_msprobe.verdict.reruns import Arrays, Reruns, gap

SLACK = 3.0  # a fingerprint can overstate a distance, and a reference is only one sample
NOISE = 0.5  # an output that its inputs' errors can move this far is noise, and proves nothing


@dataclass(frozen=True)
class Evidence:
    ruling: Ruling
    detail: str = ""
    reference: Array | None = None  # set if it sides with the golden, and so can be a repro's answer
    own_limit: float = 0.0  # a sound kernel's relative distance from the reference
    element_limit: float = 0.0  # set if single elements are wrong: the allowance for each


@dataclass(frozen=True)
class Allowance:
    """What is known of an output before any rerun."""

    terms: float  # the length of the sum behind each element
    unseen: float = 0.0  # error from sources that a rerun cannot disturb
    half_sums: float = 0.0  # the error of summing in a half type, where stock kernels are known to
    update: float = 0.0  # how far an in-place op moved this tensor in the golden
    any_sign: bool = False
    shortcut: bool = False  # one of the two runs has declared one, such as TF32

    @property
    def cancellation(self) -> float:
        """Rounding the partial sums does this many times the harm of rounding the inputs."""
        return 8 + 2 * math.sqrt(self.terms)


class Look:
    def __init__(self, runs: Reruns) -> None:
        self._runs, self._eps = runs, runs.eps

    def examine(
        self, slot: str, golden: Value, difference: Difference, allowed: Allowance
    ) -> Evidence | None:
        """Judge one output. None if the op cannot be run again."""
        output = self._runs.witness.outputs().get(slot)
        reference = (self._runs.reference or {}).get(slot)
        if output is None or reference is None or reference.size != output.size:
            return None
        theirs, floor = (
            distance(reference, golden),
            limits.rounding(self._eps, allowed.terms) + allowed.unseen,
        )
        if difference.mismatch:
            sound = theirs <= limits.ceiling(self._eps) or difference.mismatch == "bits"
            ruling = Ruling(False, difference.error, 0.0, "exact match")
            return Evidence(ruling, "", reference if sound else None, floor)
        if golden.dtype not in FLOATS:
            return self._examine_discrete(slot, output, reference, difference, theirs)

        def size(moved: Arrays) -> float:
            return difference.gauge(moved[slot], reference) if slot in moved else 0.0

        error, ours = difference.error, difference.gauge(gap(output, reference), reference)
        if error > floor or ours > floor:
            floor += allowed.cancellation * size(self._runs.conditioning) * self._runs.repeatable
        if error > floor or ours > floor:
            floor += (
                SLACK
                * limits.partial_sums(allowed.terms)
                * size(self._runs.magnitudes)
                * self._runs.repeatable
            )
        if allowed.shortcut and (error > floor or ours > floor):
            floor += SLACK * size(self._runs.shortened) * self._runs.repeatable
        if allowed.any_sign and len(golden.shape) > 1 and max(error, ours) > 0.1:
            magnitudes = difference.gauge(gap(np.abs(output), np.abs(reference)), reference)
            if magnitudes <= max(floor, limits.ceiling(self._eps)):
                return Evidence(Ruling(True, error, max(error, floor), "the free sign of each vector"))
        if lost := self._lost_update(reference, golden, error, allowed.update):
            return lost
        own_limit = floor + SLACK * theirs
        if ours > own_limit and allowed.half_sums:
            own_limit += min(allowed.half_sums, SLACK * size(self._runs.jitter))
        if ours > own_limit:
            detail = f"against a rerun in float64, this run is {ours:.1e} off and the golden {theirs:.1e}"
            if not self._runs.precise:
                detail = f"run again on the same inputs, it gives a result {ours:.1e} away"
            return Evidence(Ruling(False, error, floor, "rounding"), detail, reference, own_limit)
        if outliers := self._outliers(slot, output, reference, golden, difference, allowed):
            return outliers
        limit = floor
        if error > limit + allowed.half_sums and self._runs.repeatable:
            limit += self._runs.reach(slot, difference, reference, error - limit - allowed.half_sums)
        if error > limit + allowed.half_sums and self._runs.repeatable and min(ours, theirs) > floor / SLACK:
            limit += SLACK * min(ours, theirs, SLACK * size(self._runs.jitter))
        limit = max(limit, error) if limit >= NOISE else limit + allowed.half_sums
        ruling = Ruling(error <= limit, error, limit, "rounding and the reach of its input error")
        if ruling.passed:
            return Evidence(ruling)
        if not self._runs.repeatable:
            return Evidence(ruling, "it gives another result each time it runs on the same inputs")
        return Evidence(ruling, "neither rounding nor the error of its inputs accounts for the difference")

    def _lost_update(self, reference: Array, golden: Value, error: float, update: float) -> Evidence | None:
        """An optimizer's step can be smaller than the rounding of the half-type tensor that it goes into."""
        if not update or error < update / 2 or eps_of(golden.dtype) <= EPS32 or not self._runs.precise:
            return None
        rounded = reference.astype(numpy_dtype(golden.dtype)).astype(np.float64)
        if distance(rounded, golden) > update / 8:
            return None
        detail = f"it should change its argument by {update:.1e}, as the golden and a rerun in float64 do"
        return Evidence(
            Ruling(False, error, update / 2, "half of the op's own update"), detail, rounded, update / 4
        )

    def _examine_discrete(
        self, slot: str, output: Array, reference: Array, difference: Difference, theirs: float
    ) -> Evidence:
        # Which of several equal elements wins is each kernel's own choice.
        tied = self._runs.tied().get(slot, 0.0 * output)
        wrong = np.count_nonzero(output != reference)
        limit = 2 * difference.gauge(tied, reference) * (SLACK if wrong else 0) * self._runs.repeatable
        if wrong and not limit and theirs < difference.error / 2:
            detail = f"{wrong} of {output.size} elements differ from a rerun in float64"
            return Evidence(Ruling(False, difference.error, 0.0, "exact match"), detail, reference)
        if difference.error > limit and self._runs.repeatable:
            limit += self._runs.reach(slot, difference, reference, difference.error - limit)
        rule = "exact match, but for near ties" if self._runs.inputs else "exact match"
        return Evidence(Ruling(difference.error <= limit, difference.error, limit, rule))

    def _outliers(
        self,
        slot: str,
        output: Array,
        reference: Array,
        golden: Value,
        difference: Difference,
        allowed: Allowance,
    ) -> Evidence | None:
        """A few wrong elements can weigh less than the rounding of all the others."""
        share = 8 * (self._eps + allowed.unseen + allowed.half_sums) + 128 * min(self._eps, EPS32)
        size = np.abs(reference) + difference.scale / math.sqrt(output.size)
        off = gap(output, reference)
        wrong = off > share * size
        if wrong.any() and (cancelled := self._runs.conditioning.get(slot)) is not None:
            typical = norm(cancelled) / math.sqrt(cancelled.size)
            wrong &= off > share * size + 4 * allowed.cancellation * (cancelled + typical)
        if not 0 < wrong.mean() <= 0.1:  # many wrong elements show in the norm
            return None
        # They count only if the golden does not share them, and the kernel's own noise is smaller.
        worst = float((off[wrong] / size[wrong]).max())
        mended = distance(np.where(wrong, reference, output), golden)
        if mended > distance(output, golden) / 2 and (difference.peak < worst / 2 or self._runs.inherits):
            return None
        if slot in self._runs.jitter and norm(self._runs.jitter[slot][wrong]) > norm(off[wrong]) / 8:
            return None
        detail = (
            f"{wrong.sum()} of {output.size} elements are wrong, the first at flat index {wrong.argmax()}"
        )
        ruling = Ruling(False, worst, share, "rounding", "error of the worst element")
        return Evidence(ruling, detail, reference, element_limit=share)

    def own_error(self, slot: str, value: Value, terms: float, floor: float) -> Evidence | None:
        """The op against its rerun in float64, with no golden to ask. None if they agree."""
        reference = (self._runs.reference or {}).get(slot)
        if reference is None or (ours := distance(reference, value)) <= floor:
            return None
        if value.dtype in FLOATS and value.summary and self._runs.repeatable:
            cancelled = self._runs.conditioning.get(slot, 0.0 * reference)
            floor += Allowance(terms).cancellation * between(value.summary, value.summary, value).gauge(
                cancelled, reference
            )
        if ours <= floor:
            return None
        again = (self._runs.witness.rerun({}, precise=False) or {}).get(slot)
        if again is None or distance(again, value) > ours / 2:
            return None  # its inputs have been overwritten since
        detail = f"redone in float64 from the same inputs, this op is {ours:.1e} off"
        return Evidence(Ruling(False, ours, floor, "rounding"), detail, reference, floor)


def distance(array: Array, golden: Value) -> float:
    """The relative error of a float64 array against a stored fingerprint."""
    if golden.summary is None or golden.summary.sketch is None:
        return math.inf
    if golden.dtype == "float16":
        array = np.where(np.abs(array) >= 65520, np.copysign(np.inf, array), array)
    return between(summarise(array, golden.dtype), golden.summary, golden).error
