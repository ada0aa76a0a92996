"""How far sound kernels stray on these very inputs. Each experiment is made only when asked for.

The kernel under test does not set its own limit, but for the last two units of a transcendental one.
"""

from __future__ import annotations

import math
from contextlib import suppress
from functools import cached_property

import numpy as np

from pytest_msprobe.judge import limits
from pytest_msprobe.judge.call.distance import HALF_SLACK, SLACK, AllowedRounding, gap, wide
from pytest_msprobe.judge.call.output import AcceptableAnswer, Answers
from pytest_msprobe.judge.call.replay import Arrays, CannotReplay, ReplayableCall, Way
from pytest_msprobe.judge.op_traits import Trait, traits_of
from pytest_msprobe.trace.dtypes import EPS32, FLOATS, eps_of
from pytest_msprobe.trace.fingerprint import is_mask, norm
from pytest_msprobe.trace.records import Array, Op

# In a small tensor one element can carry the whole error, and one draw may spare it by chance.
_SMALL = 1 << 14
_DRAWS_IF_SMALL = 6
_DRAWS = 2
_PLAIN = "the error of its plain form in this dtype"
SCALARS = "the rounding of its scalar arguments"
_BASELINE = "the baseline's own error in this dtype"
_CONDITIONING = "the effect of rounding on these inputs"


class RoundingExperiments:
    """Reruns one call in several ways, to measure how far a correct kernel can be from float64."""

    def __init__(self, op: Op, subject: ReplayableCall) -> None:
        self._op = op
        self._subject = subject
        self._runs: dict[object, Arrays] = {}
        self._repeatable: bool | None = None

    def own(self, slot: str) -> Array | None:
        """The baseline's answer in the op's own dtype."""
        return self._run("own", "own").get(slot)

    def is_repeatable(self, exact: Arrays, way: Way) -> bool:
        """A kernel that is noisy in float64 too would make every experiment explain its noise."""
        if self._repeatable is None:
            try:
                again = self._subject.redo(way)
            except CannotReplay:
                again = {}
            self._repeatable = all(slot in again and _repeats(again[slot], exact[slot]) for slot in exact)
        return self._repeatable

    def sound(self, slot: str, rounding: AllowedRounding, *, plain: bool = True) -> Answers:
        """Answers that are as right as a kernel can be asked to be, the likeliest explanations first."""
        in_half = rounding.is_half or bool(self._op.autocast)
        slack = HALF_SLACK if in_half else SLACK
        if plain and in_half:
            yield AcceptableAnswer(_PLAIN, self._run("plain", "plain").get(slot), slack)
        if self._subject.independent or not plain:
            yield AcceptableAnswer(_BASELINE, self.own(slot), slack)
        if any(isinstance(value, float) for value in self._op.arguments.values()):
            yield AcceptableAnswer(SCALARS, self._run("scalars", "scalars").get(slot), slack)
        if Trait.DEFINED_AT_JUMPS not in traits_of(self._op.op) and not self._counts_whole_numbers():
            yield from self._conditioning(slot, rounding)
        if not plain:
            return
        if slot not in self._run("plain", "plain"):
            yield from self._without_a_plain_form(slot, rounding, slack)
            for seed in range(self._draws if self._subject.independent else 0):
                yield self._nearby(slot, rounding, "own", AcceptableAnswer(_BASELINE, None, slack), seed)
            return
        if self._op.generator:  # its reference keeps its dtype, and so shows no rounding
            yield from self._without_a_plain_form(slot, rounding, slack)
        if not in_half:
            yield AcceptableAnswer(_PLAIN, self._run("plain", "plain")[slot], slack)
        for seed in range(self._draws):
            yield self._nearby(slot, rounding, "plain", AcceptableAnswer(_PLAIN, None, slack), seed)

    def of_own_steps(self, slot: str) -> list[Array]:
        """The answers that differ only in how the op's own steps are rounded."""
        ways: tuple[Way, ...] = ("plain", "own", "scalars")
        return [answer for way in ways if (answer := self._run(way, way).get(slot)) is not None]

    def _counts_whole_numbers(self) -> bool:
        """A histogram of ids has them on the edges of its bins, where no rounding moves them."""
        given = self._floats.values()
        return Trait.HISTOGRAM in traits_of(self._op.op) and all(
            np.array_equal(x, np.round(x)) for x in given
        )

    def _run(self, key: object, way: Way, inputs: Arrays | None = None) -> Arrays:
        if key not in self._runs:
            self._runs[key] = {}
            with suppress(CannotReplay):
                self._runs[key] = self._subject.redo(way, inputs)
        return self._runs[key]

    @cached_property
    def _floats(self) -> Arrays:
        given = self._subject.arguments()
        return {slot: x for slot, x in given.items() if x.dtype.name in FLOATS and x.size}

    @property
    def _draws(self) -> int:
        smallest = min((x.size for x in self._subject.answers().values()), default=0)
        largest = max((x.size for x in self._floats.values()), default=0)
        return _DRAWS_IF_SMALL if largest <= _SMALL or smallest <= _DRAWS_IF_SMALL**2 else _DRAWS

    def _nudged(self, size: float, seed: int, sign: int = 1) -> dict[str, Array]:
        """The inputs in float64, each element changed by up to this share of itself."""
        random = np.random.default_rng(seed)
        shortcut = eps_of(self._op.precision)
        found = {}
        for slot, x in self._floats.items():
            step = max(size, shortcut / 2 if shortcut > eps_of(x.dtype.name) else 0.0)
            values = x.astype(np.result_type(x.dtype, np.float64))
            moved = values * (1 + sign * step * random.uniform(-1, 1, x.shape))
            found[slot] = np.where(values.real <= limits.ABSORBING, values, moved)
        return found

    def _precisely_nudged(self, slot: str, size: float, seed: int, sign: int) -> Array | None:
        key = (size, seed, sign)
        return self._run(key, "precise", None if key in self._runs else self._nudged(size, seed, sign)).get(
            slot
        )

    def _conditioning(self, slot: str, rounding: AllowedRounding) -> Answers:
        """What the rounding of float32 arithmetic does where sums cancel, and near jumps."""
        unit = min(rounding.eps or EPS32, EPS32)
        # Rounding each partial sum does more harm than rounding each input.
        size = unit * (8 + 2 * math.sqrt(rounding.terms)) / 3
        for draw in range(self._draws):
            yield AcceptableAnswer(_CONDITIONING, self._precisely_nudged(slot, size, draw // 2, (-1) ** draw))
        size = unit * limits.partial_sums(rounding.terms)
        raised = {name: x + size * np.abs(x) for name, x in self._nudged(0.0, 0).items()}
        yield AcceptableAnswer(
            "the rounding of a sum that cancels", self._run(("raised", size), "precise", raised).get(slot)
        )

    def _nearby(
        self, slot: str, rounding: AllowedRounding, way: Way, kind: AcceptableAnswer, seed: int
    ) -> AcceptableAnswer:
        """Another sample of one kind of sound error, from inputs whose last bits are changed."""
        key = (rounding.eps, seed)
        inputs = {}
        if (way, key) not in self._runs:
            finest = min((eps_of(x.dtype.name) for x in self._floats.values()), default=0.0)
            for name, x in self._nudged(
                4 * max(rounding.eps, finest, eps_of(self._op.autocast)), seed
            ).items():
                given = self._floats[name]
                inputs[name] = np.where(is_mask(x.real), given, x.astype(given.dtype)).astype(x.dtype)
        answer = self._run((way, key), way, inputs).get(slot)
        exact = self._run(("precise", key), "precise", inputs).get(slot)
        return kind._replace(answer=None if exact is None else answer, exact=exact)

    def _without_a_plain_form(self, slot: str, rounding: AllowedRounding, slack: float) -> Answers:
        """A kernel whose steps are unknown may be the exact op on inputs that are off in their last bit."""
        eps = max(rounding.eps, eps_of(self._op.autocast))
        if eps <= EPS32 or Trait.DEFINED_AT_JUMPS in traits_of(self._op.op):
            return
        for draw in range(self._draws):
            yield AcceptableAnswer(
                _CONDITIONING,
                self._precisely_nudged(slot, eps if self._op.generator else eps / 2, draw // 2, (-1) ** draw),
                slack,
            )


def _repeats(again: Array, first: Array) -> bool:
    if again.shape != first.shape or first.dtype.name not in FLOATS:
        return np.array_equal(again, first)
    allowed = max(1e-9, limits.rounding(eps_of(first.dtype.name), first.size))
    return np.array_equal(again, first) or norm(gap(wide(again), wide(first))) <= allowed * norm(
        gap(wide(first), 0.0)
    )
