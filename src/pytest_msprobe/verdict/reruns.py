"""Experiments on one call: in float64, and with its inputs disturbed. Each is made only when asked for."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from pytest_msprobe.trace.dtypes import EPS32, FLOATS, eps_of
from pytest_msprobe.trace.fingerprint import is_mask, norm
from pytest_msprobe.trace.records import Array
from pytest_msprobe.verdict import limits
from pytest_msprobe.verdict.measure import Difference

Arrays = Mapping[str, Array]

REACH = 6.0  # how many times its measured error an input is pushed, to find the ties near it
ROUNDS = 5  # pushes in opposite directions; each round finds a tie between two elements half the time


class Witness(Protocol):
    """One call, able to run again. Arrays are flat, in logical order, and keyed by slot."""

    def inputs(self) -> Arrays: ...

    def outputs(self) -> Arrays: ...

    def rerun(
        self, inputs: Arrays, *, precise: bool, arguments: Mapping[str, Any] | None = None, op: str = ""
    ) -> Arrays | None:
        """Run it with some inputs or arguments replaced, or run ``op`` in its place.

        It runs in float64 if ``precise``. Returns None if it cannot be done.
        """


class Reruns:
    """``errors`` holds each input's relative error, ``dtypes`` its dtype."""

    def __init__(self, witness: Witness, errors: Mapping[str, float], dtypes: Mapping[str, str], eps: float):
        self.witness, self._errors, self._dtypes, self.eps = witness, errors, dtypes, eps
        self._random = np.random.default_rng(0)
        self.precise = True
        self._envelope: dict[str, Array] = {}
        self._steps: Arrays = {}
        self._pushes = 0

    @cached_property
    def reference(self) -> Arrays | None:
        reference = self.witness.rerun({}, precise=True)
        if reference is None:
            self.precise = False
            reference = self.witness.rerun({}, precise=False)
        return reference

    @cached_property
    def repeatable(self) -> bool:
        """A kernel that is noisy in float64 too would otherwise explain itself."""
        again, first = self.witness.rerun({}, precise=self.precise), self.reference
        if again is None or first is None:
            return False
        allowed = 1e-9 if self.precise else limits.rounding(self.eps)
        return all(
            norm(gap(again[slot], first[slot])) <= allowed * norm(gap(first[slot], 0)) for slot in first
        )

    @cached_property
    def inputs(self) -> Arrays:
        arrays = self.witness.inputs()
        return {
            slot: array for slot, array in arrays.items() if self._dtypes.get(slot) in FLOATS and array.size
        }

    def _moved(self, inputs: Arrays, base: Arrays | None, *, precise: bool) -> Arrays:
        """How far each output element moves from ``base``."""
        result = self.witness.rerun(inputs, precise=precise)
        if result is None or base is None:
            return {}
        return {s: gap(result[s], base[s]) for s in base if s in result and result[s].size == base[s].size}

    def _rounded(self, eps: float) -> Arrays:
        return {
            slot: np.where(x <= limits.ABSORBING, x, x * (1 + eps * self._random.uniform(-1, 1, x.size)))
            for slot, x in self.inputs.items()
        }

    @cached_property
    def conditioning(self) -> Arrays:
        """The effect of float32's rounding on every input element: large where sums cancel."""
        return self._moved(self._rounded(min(self.eps, EPS32)), self.reference, precise=self.precise)

    @cached_property
    def magnitudes(self) -> Arrays:
        """The effect of raising every input by that rounding: large where the partial sums are."""
        raised = {slot: x + min(self.eps, EPS32) * np.abs(x) for slot, x in self.inputs.items()}
        return self._moved(raised, self.reference, precise=self.precise)

    @cached_property
    def shortened(self) -> Arrays:
        """The effect of rounding the inputs to the op's own precision, as TF32 does."""
        return self._moved(self._rounded(self.eps / 2), self.reference, precise=self.precise)

    @cached_property
    def jitter(self) -> Arrays:
        """The noise of the kernel's own arithmetic, seen by changing the last bit of its inputs."""
        return self._moved(self._rounded(self.eps), self.witness.rerun({}, precise=False), precise=False)

    def _disturbance(self, reach: float, *, aligned: bool = False, ties: bool = False) -> Arrays:
        steps = {}
        for slot, x in self.inputs.items():
            if not (error := self._errors.get(slot, 0.0)):
                continue
            body = np.where(np.isfinite(x) & ~is_mask(x), x, 0.0)
            # Below the smallest normal number, an error is measured against that number.
            typical = max(norm(body) / math.sqrt(x.size), FLOATS[self._dtypes[slot]].tiny)
            # However few elements differ, each of them differs by at least its last bit.
            size = max(reach * error, eps_of(self._dtypes[slot]) if ties else 0.0)
            noise = (
                1.0
                if aligned
                else self._random.uniform(0.7, 1.3, x.size) * self._random.choice((-1, 1), x.size)
            )
            steps[slot] = size * noise * (np.abs(body) + typical) / 2
        return steps

    def _concentrated(self) -> Arrays:
        """Errors that lie where another operand is large."""
        steps = dict(self._disturbance(2))
        for slot, step in steps.items():
            for other, x in self.inputs.items():
                if other != slot and x.size == step.size:
                    weighted = np.sign(step) * np.where(np.isfinite(x) & ~is_mask(x), x, 0.0)
                    steps[slot] = weighted * (norm(step) / (norm(weighted) or 1.0))
        return steps

    def _displaced(self, steps: Arrays, sign: int = 1) -> Arrays:
        inputs = {slot: self.inputs[slot] + sign * step for slot, step in steps.items()}
        for slot, x in inputs.items():
            if not (self.inputs[slot] < 0).any():
                np.abs(x, out=x)  # stay in the domain of sqrt and log
        return self._moved(inputs, self.reference, precise=self.precise)

    def _push(self) -> None:
        """Widen, by one run, the envelope of outputs that the inputs' errors can produce."""
        turn, backwards = divmod(self._pushes, 2)
        self._pushes += 1
        if backwards:
            pass
        elif turn == 1:  # real errors are not spread evenly: they may all lean one way, and add up in a sum
            self._steps = self._disturbance(1, aligned=True)
        elif turn == 2:
            self._steps = self._concentrated()
        else:
            self._steps = self._disturbance(REACH, ties=True)
        for slot, moved in self._displaced(self._steps, -1 if backwards else 1).items():
            self._envelope[slot] = np.maximum(self._envelope.get(slot, 0.0), moved)

    def reach(self, slot: str, difference: Difference, like: Array, needed: float) -> float:
        """The relative error that the inputs' errors can cause; the search stops once it is ``needed``."""
        while True:
            reach = 2 * difference.gauge(self._envelope[slot], like) if slot in self._envelope else 0.0
            if reach >= needed or self._pushes >= 2 * (ROUNDS + 2) or not self.inherits:
                return reach
            self._push()

    @property
    def inherits(self) -> bool:
        return any(self._errors.get(slot) for slot in self.inputs)

    def tied(self) -> Arrays:
        """How far outputs move when exact ties between input elements are broken."""
        return self._moved(self._rounded(2.0**-40), self.reference, precise=self.precise)


def gap(ours: Array, theirs: Array | float) -> Array:
    with np.errstate(all="ignore"):
        found: Array = np.abs(ours - theirs)
    found[~np.isfinite(found)] = 0
    return found
