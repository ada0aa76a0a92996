"""The second look: run a suspect again, while its inputs are at hand, to see what explains its error."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from typing import Any, Protocol

import numpy as np

from pytest_msprobe.trace.dtypes import EPS32, FLOATS, eps_of
from pytest_msprobe.trace.fingerprint import is_mask, norm, summarise
from pytest_msprobe.trace.records import Array, Value, numpy_dtype
from pytest_msprobe.verdict import limits
from pytest_msprobe.verdict.limits import Ruling
from pytest_msprobe.verdict.measure import Difference, between

Arrays = Mapping[str, Array]

REACH = 6.0  # how many times its measured error an input is pushed, to find the ties near it
ROUNDS = 5  # pushes in opposite directions; each round finds a tie between two elements half the time
SLACK = 3.0  # a fingerprint can overstate a distance, and a reference is only one sample
NOISE = 0.5  # an output that its inputs' errors can move this far is noise, and proves nothing


class Witness(Protocol):
    """One call, able to run again. Arrays are flat, in logical order, and keyed by slot."""

    def inputs(self) -> Arrays: ...

    def outputs(self) -> Arrays: ...

    def rerun(
        self, inputs: Arrays, *, precise: bool, arguments: Mapping[str, Any] | None = None
    ) -> Arrays | None:
        """With some inputs or arguments replaced; in float64 if ``precise``. None if it cannot be done."""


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

    @property
    def cancellation(self) -> float:
        """Rounding the partial sums does this many times the harm of rounding the inputs."""
        return 8 + 2 * math.sqrt(self.terms)


class Look:
    """``errors`` holds each input's relative error, ``dtypes`` its dtype."""

    def __init__(self, witness: Witness, errors: Mapping[str, float], dtypes: Mapping[str, str], eps: float):
        self._witness, self._errors, self._dtypes, self._eps = witness, errors, dtypes, eps
        self._random = np.random.default_rng(0)
        self._precise = True
        self._envelope: dict[str, Array] = {}
        self._pushes = self._push_ever_further()

    @cached_property
    def _reference(self) -> Arrays | None:
        reference = self._witness.rerun({}, precise=True)
        if reference is None:
            self._precise = False
            reference = self._witness.rerun({}, precise=False)
        return reference

    @cached_property
    def _repeatable(self) -> bool:
        """A kernel that is noisy in float64 too would otherwise explain itself."""
        again, first = self._witness.rerun({}, precise=self._precise), self._reference
        if again is None or first is None:
            return False
        allowed = 1e-9 if self._precise else limits.rounding(self._eps)
        return all(
            norm(_gap(again[slot], first[slot])) <= allowed * norm(_gap(first[slot], 0)) for slot in first
        )

    @cached_property
    def _inputs(self) -> Arrays:
        arrays = self._witness.inputs()
        return {
            slot: array for slot, array in arrays.items() if self._dtypes.get(slot) in FLOATS and array.size
        }

    def _moved(self, inputs: Arrays, base: Arrays | None, *, precise: bool) -> Arrays:
        """How far each output element moves from ``base``."""
        result = self._witness.rerun(inputs, precise=precise)
        if result is None or base is None:
            return {}
        return {s: _gap(result[s], base[s]) for s in base if s in result and result[s].size == base[s].size}

    def _rounded(self, eps: float) -> Arrays:
        return {slot: x * (1 + eps * self._random.uniform(-1, 1, x.size)) for slot, x in self._inputs.items()}

    @cached_property
    def _conditioning(self) -> Arrays:
        """The effect of float32's rounding on every input element: large where sums cancel."""
        return self._moved(self._rounded(min(self._eps, EPS32)), self._reference, precise=self._precise)

    @cached_property
    def _jitter(self) -> Arrays:
        """The noise of the kernel's own arithmetic, seen by changing the last bit of its inputs."""
        return self._moved(self._rounded(self._eps), self._witness.rerun({}, precise=False), precise=False)

    def _disturbance(self, reach: float, *, aligned: bool = False, ties: bool = False) -> Arrays:
        steps = {}
        for slot, x in self._inputs.items():
            if not (error := self._errors.get(slot, 0.0)):
                continue
            body = np.where(np.isfinite(x) & ~is_mask(x), x, 0.0)
            typical = norm(body) / math.sqrt(x.size)
            # However few elements differ, each of them differs by at least its last bit.
            size = max(reach * error, eps_of(self._dtypes[slot]) if ties else 0.0)
            noise = (
                1.0
                if aligned
                else self._random.uniform(0.7, 1.3, x.size) * self._random.choice((-1, 1), x.size)
            )
            steps[slot] = size * noise * (np.abs(body) + typical) / 2
        return steps

    def _unlucky_disturbances(self) -> Iterator[Arrays]:
        """Real errors are not spread evenly, and can lie where they do the most harm."""
        yield self._disturbance(1, aligned=True)  # all leaning one way, they add up in a sum
        steps = dict(self._disturbance(2))
        for slot, step in steps.items():  # or they sit where the other operand is large
            for other, x in self._inputs.items():
                if other != slot and x.size == step.size:
                    weighted = np.sign(step) * np.where(np.isfinite(x) & ~is_mask(x), x, 0.0)
                    steps[slot] = weighted * (norm(step) / (norm(weighted) or 1.0))
        yield steps

    def _displaced(self, steps: Arrays, sign: int = 1) -> Arrays:
        inputs = {slot: self._inputs[slot] + sign * step for slot, step in steps.items()}
        for slot, x in inputs.items():
            if not (self._inputs[slot] < 0).any():
                np.abs(x, out=x)  # stay in the domain of sqrt and log
        return self._moved(inputs, self._reference, precise=self._precise)

    def _push_ever_further(self) -> Iterator[None]:
        """Widen, one run at a time, the envelope of outputs that the inputs' errors can produce."""
        if not any(self._errors.get(slot) for slot in self._inputs):
            return
        random = (self._disturbance(REACH, ties=True) for _ in range(ROUNDS))
        for steps in chain(islice(random, 1), self._unlucky_disturbances(), random):
            for sign in (1, -1):
                for slot, moved in self._displaced(steps, sign).items():
                    self._envelope[slot] = np.maximum(self._envelope.get(slot, 0.0), moved)
                yield

    def _reach(self, slot: str, difference: Difference, like: Array, needed: float) -> float:
        while True:
            reach = 2 * difference.gauge(self._envelope[slot], like) if slot in self._envelope else 0.0
            if reach >= needed or next(self._pushes, "done") == "done":
                return reach

    def examine(
        self, slot: str, golden: Value, difference: Difference, allowed: Allowance
    ) -> Evidence | None:
        """Judge one output. None if the op cannot be run again."""
        output = self._witness.outputs().get(slot)
        reference = (self._reference or {}).get(slot)
        if output is None or reference is None or reference.size != output.size:
            return None
        theirs, floor = (
            _distance(reference, golden),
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

        error, ours = difference.error, difference.gauge(_gap(output, reference), reference)
        if error > floor or ours > floor:
            floor += allowed.cancellation * size(self._conditioning) * self._repeatable
        if allowed.any_sign and len(golden.shape) > 1 and max(error, ours) > 0.1:
            magnitudes = difference.gauge(_gap(np.abs(output), np.abs(reference)), reference)
            if magnitudes <= max(floor, limits.ceiling(self._eps)):
                return Evidence(Ruling(True, error, max(error, floor), "the free sign of each vector"))
        if lost := self._lost_update(reference, golden, error, allowed.update):
            return lost
        own_limit = floor + SLACK * theirs
        if ours > own_limit and allowed.half_sums:
            own_limit += min(allowed.half_sums, SLACK * size(self._jitter))
        if ours > own_limit:
            detail = f"against a rerun in float64, this run is {ours:.1e} off and the golden {theirs:.1e}"
            if not self._precise:
                detail = f"run again on the same inputs, it gives a result {ours:.1e} away"
            return Evidence(Ruling(False, error, floor, "rounding"), detail, reference, own_limit)
        if outliers := self._outliers(slot, output, reference, golden, difference, allowed):
            return outliers
        limit = floor
        if error > limit + allowed.half_sums and self._repeatable:
            limit += self._reach(slot, difference, reference, error - limit - allowed.half_sums)
        if error > limit + allowed.half_sums and self._repeatable and min(ours, theirs) > floor / SLACK:
            limit += SLACK * min(ours, theirs, SLACK * size(self._jitter))
        limit = max(limit, error) if limit >= NOISE else limit + allowed.half_sums
        ruling = Ruling(error <= limit, error, limit, "rounding and the reach of its input error")
        if ruling.passed:
            return Evidence(ruling)
        if not self._repeatable:
            return Evidence(ruling, "it gives another result each time it runs on the same inputs")
        return Evidence(ruling, "neither rounding nor the error of its inputs accounts for the difference")

    def _lost_update(self, reference: Array, golden: Value, error: float, update: float) -> Evidence | None:
        """An optimizer's step can be smaller than the rounding of the half-type tensor that it goes into."""
        if not update or error < update / 2 or eps_of(golden.dtype) <= EPS32 or not self._precise:
            return None
        rounded = reference.astype(numpy_dtype(golden.dtype)).astype(np.float64)
        if _distance(rounded, golden) > update / 8:
            return None
        detail = f"it should change its argument by {update:.1e}, as the golden and a rerun in float64 do"
        return Evidence(
            Ruling(False, error, update / 2, "half of the op's own update"), detail, rounded, update / 4
        )

    def _examine_discrete(
        self, slot: str, output: Array, reference: Array, difference: Difference, theirs: float
    ) -> Evidence:
        # Which of several equal elements wins is each kernel's own choice.
        tied = self._moved(self._rounded(2.0**-40), self._reference, precise=self._precise).get(
            slot, 0.0 * output
        )
        wrong = np.count_nonzero(output != reference)
        limit = 2 * difference.gauge(tied, reference) * (SLACK if wrong else 0) * self._repeatable
        if wrong and not limit and theirs < difference.error / 2:
            detail = f"{wrong} of {output.size} elements differ from a rerun in float64"
            return Evidence(Ruling(False, difference.error, 0.0, "exact match"), detail, reference)
        if difference.error > limit and self._repeatable:
            limit += self._reach(slot, difference, reference, difference.error - limit)
        rule = "exact match, but for near ties" if self._inputs else "exact match"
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
        gap = _gap(output, reference)
        wrong = gap > share * size
        if wrong.any() and (cancelled := self._conditioning.get(slot)) is not None:
            typical = norm(cancelled) / math.sqrt(cancelled.size)
            wrong &= gap > share * size + 4 * allowed.cancellation * (cancelled + typical)
        if not 0 < wrong.mean() <= 0.1:  # many wrong elements show in the norm
            return None
        # They count only if the golden does not share them, and the kernel's own noise is smaller.
        worst = float((gap[wrong] / size[wrong]).max())
        mended = _distance(np.where(wrong, reference, output), golden)
        if mended > _distance(output, golden) / 2 and (
            difference.peak < worst / 2 or any(self._errors.values())
        ):
            return None
        if slot in self._jitter and norm(self._jitter[slot][wrong]) > norm(gap[wrong]) / 8:
            return None
        detail = (
            f"{wrong.sum()} of {output.size} elements are wrong, the first at flat index {wrong.argmax()}"
        )
        ruling = Ruling(False, worst, share, "rounding", "error of the worst element")
        return Evidence(ruling, detail, reference, element_limit=share)

    def forecast(self, slot: str, value: Value, *, ties: bool) -> float | None:
        """The relative error that the inputs' errors give an output which has no golden counterpart."""
        reference = (self._reference or {}).get(slot)
        if reference is None or value.summary is None or value.summary.sketch is None:
            return None
        units = between(value.summary, value.summary, value)
        typical = units.gauge(self._typical.get(slot, 0.0 * reference), reference)
        if not ties:
            return typical
        reach = self._reach(slot, units, reference, math.inf)
        if value.dtype not in FLOATS:
            return reach
        # A smooth op's reach is a fixed multiple of its typical response, and must not compound.
        jumps = reach > 8 * REACH * typical and reach > 8 * self._eps
        cancelled = units.gauge(self._conditioning.get(slot, 0.0 * reference), reference)
        noisy = units.gauge(self._jitter.get(slot, 0.0 * reference), reference) if self._eps <= EPS32 else 0.0
        return math.hypot(reach / limits.GAIN if jumps else typical, 2 * cancelled, noisy * self._repeatable)

    @cached_property
    def _typical(self) -> Arrays:
        steps = self._disturbance(1)
        return self._displaced(steps) if steps else {}

    def own_error(self, slot: str, value: Value, floor: float) -> Evidence | None:
        """The op against its rerun in float64, with no golden to ask. None if they agree."""
        reference = (self._reference or {}).get(slot)
        if reference is None or (ours := _distance(reference, value)) <= floor:
            return None
        again = (self._witness.rerun({}, precise=False) or {}).get(slot)
        if again is None or _distance(again, value) > ours / 2:
            return None  # its inputs have been overwritten since
        detail = f"redone in float64 from the same inputs, this op is {ours:.1e} off"
        return Evidence(Ruling(False, ours, floor, "rounding"), detail, reference, floor)


def arguments_matter(witness: Witness, old: Mapping[str, Any]) -> bool:
    """Whether the old arguments give another result on today's inputs."""
    now, then = witness.rerun({}, precise=True), witness.rerun({}, precise=True, arguments=old)
    if now is None or then is None:
        return False
    return any(
        then[slot].size != array.size or norm(_gap(then[slot], array)) > 4 * EPS32 * norm(_gap(array, 0))
        for slot, array in now.items()
        if slot in then
    )


def _gap(ours: Array, theirs: Array | float) -> Array:
    with np.errstate(all="ignore"):
        gap: Array = np.abs(ours - theirs)
    gap[~np.isfinite(gap)] = 0
    return gap


def _distance(array: Array, golden: Value) -> float:
    """The relative error of a float64 array against a stored fingerprint."""
    if golden.summary is None or golden.summary.sketch is None:
        return math.inf
    if golden.dtype == "float16":
        array = np.where(np.abs(array) >= 65520, np.copysign(np.inf, array), array)
    return between(summarise(array, golden.dtype), golden.summary, golden).error
