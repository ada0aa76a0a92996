"""Measure how far the errors of a call's inputs can move its outputs, by disturbing them as much."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import cached_property

import numpy as np

from pytest_msprobe.judge import limits
from pytest_msprobe.judge.call.distance import gap
from pytest_msprobe.judge.call.flat_replay import FlatReplay
from pytest_msprobe.judge.call.replay import Arrays, Way
from pytest_msprobe.judge.measure import Difference
from pytest_msprobe.trace.dtypes import FLOATS, eps_of
from pytest_msprobe.trace.fingerprint import is_mask, norm
from pytest_msprobe.trace.records import Array

REACH = 6.0  # how many times its measured error an input is pushed, to find the ties near it
ROUNDS = 5  # pushes in opposite directions; each round finds a tie between two elements half the time


class InputSensitivity:
    """Measures how far the errors of a call's inputs can move its outputs.

    ``errors`` holds each input's relative error, ``dtypes`` its dtype. Runs are made only when needed.
    """

    def __init__(
        self, witness: FlatReplay, errors: Mapping[str, float], dtypes: Mapping[str, str], eps: float
    ):
        self._witness = witness
        self._errors = errors
        self._dtypes = dtypes
        self._eps = eps
        self._random = np.random.default_rng(0)
        self._way: Way = "float64"
        self._envelope: dict[str, Array] = {}
        self._steps: Arrays = {}
        self._pushes = 0

    @cached_property
    def undisturbed(self) -> Arrays | None:
        """The outputs in float64 or, failing that, as the device gives them again."""
        found = self._witness.rerun(self._way)
        if found is None:
            self._way = "device"
            found = self._witness.rerun(self._way)
        return found

    @cached_property
    def repeatable(self) -> bool:
        """A kernel that is noisy in float64 too would otherwise explain itself."""
        first = self.undisturbed
        if first is None or (again := self._witness.rerun(self._way)) is None:
            return False
        allowed = 1e-9 if self._way == "float64" else limits.rounding(self._eps)
        return all(
            norm(gap(again[slot], first[slot])) <= allowed * norm(gap(first[slot], 0)) for slot in first
        )

    def of_errors(self, slot: str, difference: Difference, needed: float) -> float:
        """The relative error that the inputs' errors can cause; the search stops once it is ``needed``."""
        if not any(self._errors.get(name) for name in self._floats) or not self.repeatable:
            return 0.0
        while True:
            reach = 2 * self._size(self._envelope, slot, difference)
            if reach >= needed or self._pushes >= 2 * (ROUNDS + 2):
                return reach
            self._push()

    def of_rounding(self, slot: str, difference: Difference, eps: float) -> float:
        """The relative error that changing each input element by up to ``eps`` of itself causes."""
        if not self.repeatable:
            return 0.0
        inputs = {
            name: np.where(x <= limits.ABSORBING, x, x * (1 + eps * self._random.uniform(-1, 1, x.size)))
            for name, x in self._inputs.items()
        }
        return self._size(self._moved(inputs), slot, difference)

    def _size(self, moved: Arrays, slot: str, difference: Difference) -> float:
        return (
            difference.gauge(moved[slot], self.undisturbed[slot])
            if self.undisturbed and slot in moved
            else 0.0
        )

    @property
    def _floats(self) -> list[str]:
        return [slot for slot, dtype in self._dtypes.items() if dtype in FLOATS]

    @cached_property
    def _inputs(self) -> Arrays:
        arrays = self._witness.inputs()
        return {slot: arrays[slot] for slot in arrays if slot in self._floats and arrays[slot].size}

    def _moved(self, inputs: Arrays) -> Arrays:
        """How far each output element moves with these inputs."""
        base = self.undisturbed
        if base is None or (result := self._witness.rerun(self._way, inputs)) is None:
            return {}
        return {s: gap(result[s], base[s]) for s in base if s in result and result[s].size == base[s].size}

    def _disturbance(self, reach: float, *, aligned: bool = False, ties: bool = False) -> Arrays:
        steps = {}
        for slot, x in self._inputs.items():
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
            for other, x in self._inputs.items():
                if other != slot and x.size == step.size:
                    weighted = np.sign(step) * np.where(np.isfinite(x) & ~is_mask(x), x, 0.0)
                    steps[slot] = weighted * (norm(step) / (norm(weighted) or 1.0))
        return steps

    def _displaced(self, steps: Arrays, sign: int = 1) -> Arrays:
        inputs = {slot: self._inputs[slot] + sign * step for slot, step in steps.items()}
        for slot, x in inputs.items():
            if not (self._inputs[slot] < 0).any():
                np.abs(x, out=x)  # stay in the domain of sqrt and log
        return self._moved(inputs)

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
