"""How far sound kernels stray on these very inputs. Each experiment is made only when asked for."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from pytest_msprobe.trace.dtypes import EPS32, FLOATS, eps_of
from pytest_msprobe.trace.fingerprint import norm
from pytest_msprobe.trace.records import Array, Op
from pytest_msprobe.verdict.kernel.gaps import Rounding, wide
from pytest_msprobe.verdict.kernel.subject import Arrays, NotRedone, Subject, Way
from pytest_msprobe.verdict.limits import partial_sums
from pytest_msprobe.verdict.reruns import gap

# Their answer at a step is defined, so a nudge across the step excuses nothing.
_DEFINED_AT_STEPS = re.compile(
    r"(eq|ne|[lg][te]|(less|greater|not)(_equal)?|floor|ceil|trunc|to|_to_copy|long|int|bool|type"
    r"|round|frac|sign|sgn|heaviside|bucketize|searchsorted|remainder|fmod|clamp(_m..)?|clip|hardtanh|relu6?"
    r"|leaky_relu|threshold|hardshrink|maximum|minimum|abs)(_|_backward)?"
)
# Sound kernels keep these sums in float32, so noise beyond that is the fault itself.
_SUMS_WIDELY = re.compile(r"sum|mean|mm_?$|mv_?$|matmul|linear|dot|softmax|norm|var|std|conv\d|convolution$")
_SCATTERS_GRADIENT = re.compile("norm|conv")
_SMALL = 1 << 14
_PAIR: tuple[Way, Way] = ("device", "precise")
_LAST_BIT: tuple[Way, Way] = ("high", "low")


class Margin:
    def __init__(self, op: Op, subject: Subject) -> None:
        self._op, self._subject = op, subject
        self._runs: dict[object, Arrays] = {}

    def _run(self, key: object, way: Way, inputs: Arrays | None = None) -> Arrays:
        if key not in self._runs:
            self._runs[key] = {}
            with suppress(NotRedone):
                self._runs[key] = self._subject.redo(way, inputs)
        return self._runs[key]

    def own(self, slot: str) -> Array | None:
        """The baseline's answer in the op's own dtype."""
        return self._run("own", "own").get(slot)

    def _nudged(self, size: float, coarse: float, seed: int, sign: int = 1) -> Arrays:
        """``coarse`` is the rounding that the op may apply to an input that is finer than that."""
        random, found = np.random.default_rng(seed), {}
        for slot, x in self._subject.arguments().items():
            if x.dtype.name in FLOATS and x.size:
                step = max(size, coarse / 2 if coarse > eps_of(x.dtype.name) else 0.0)
                found[slot] = x.astype(np.result_type(x.dtype, np.float64)) * (
                    1 + sign * step * random.uniform(-1, 1, x.shape)
                )
        return found

    def sound(self, slot: str, rounding: Rounding) -> Iterator[tuple[str, Array | None]]:
        """Answers that are as right as a kernel can be asked to be, each with what it stands for."""
        yield "the baseline's own error in this dtype", self.own(slot)
        if any(isinstance(value, float) for value in self._op.arguments.values()):
            yield "the rounding of its scalar arguments", self._run("scalars", "scalars").get(slot)
        if _DEFINED_AT_STEPS.fullmatch(self._op.op):
            return
        # Rounding each partial sum does more harm than rounding each input.
        size = min(rounding.eps or EPS32, EPS32) * (8 + 2 * math.sqrt(rounding.terms)) / 3
        coarse = eps_of(self._op.precision)
        # In a small tensor one element can carry the whole error, and one draw may spare it by chance.
        small = max((x.size for x in self._subject.arguments().values()), default=0) <= _SMALL
        for seed, sign in [(0, 1), (0, -1), *((seed, 1) for seed in range(3, 7) if small)]:
            key = (size, seed, sign)
            inputs = None if key in self._runs else self._nudged(size, coarse, seed, sign)
            yield "the effect of rounding on these inputs", self._run(key, "precise", inputs).get(slot)
        size = min(rounding.eps or EPS32, EPS32) * partial_sums(rounding.terms)
        raised = {slot: x + size * np.abs(x) for slot, x in self._nudged(0.0, 0.0, 0).items()}
        yield "the rounding of a sum that cancels", self._run(("raised", size), "precise", raised).get(slot)
        for way in _LAST_BIT:
            yield "the rounding of its intermediate results", self._run(way, way).get(slot)

    def noise(self, slot: str, ours: Array, exact: Array, rounding: Rounding) -> Array | None:
        """The part of its error that changes with the last bit of its inputs. A wrong formula has none."""
        op = self._op
        scatters = op.phase == "backward" and _SCATTERS_GRADIENT.search(op.op)
        if rounding.eps > EPS32 and _SUMS_WIDELY.search(op.op) and not scatters:
            return None
        again = self._run("again", "device").get(slot)
        if (
            again is None
            or again.size != ours.size
            or norm(gap(wide(again), ours)) > norm(gap(ours, exact)) / 4
        ):
            return None  # a race or a read of stale memory would explain itself
        changes = []
        for seed in (1, 2):
            given = self._subject.arguments()
            inputs = {
                name: x.astype(given[name].dtype).astype(x.dtype)
                for name, x in self._nudged(2 * rounding.eps, 0.0, seed).items()
            }
            got, want = (self._run((way, seed), way, inputs).get(slot) for way in _PAIR)
            if got is None or want is None or not wide(got).size == wide(want).size == ours.size:
                return None
            # Noise is as large as before, and other. A fault at one exact value is simply gone.
            changes += [gap(wide(got) - wide(want), ours - exact), 1.5 * gap(wide(got), wide(want))]
        return min(changes, key=norm)
