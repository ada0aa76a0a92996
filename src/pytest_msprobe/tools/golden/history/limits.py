"""How far a healthy run can be from its golden at one step, given how far it was at the last.

Training feeds rounding back into the weights, so no fixed limit holds. docs/internals/tolerances-training.md
explains each.
"""

from __future__ import annotations

import math
import statistics
from collections import defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass

from pytest_msprobe.judge import limits, op_traits
from pytest_msprobe.judge.measure import Difference, measure
from pytest_msprobe.judge.op_traits import Trait, traits_of
from pytest_msprobe.tools.golden.sharded import NOISE
from pytest_msprobe.trace.dtypes import EPS32, eps_of
from pytest_msprobe.trace.history import GRADIENT, STATE, UPDATES, Moment, norm_of, summary_of
from pytest_msprobe.trace.records import Trace, Value

GROWTH = 16.0  # from one step to the next
MEMORY = 3  # steps
_TERMS = 1e4  # a gradient is a sum over the batch
_COARSE = 1e-4  # with more error than this, even a small tensor may have an element that is only noise
Sides = tuple[Moment, Moment]  # this run's and the golden's


@dataclass(frozen=True)
class ModelTraits:
    """What the golden's ops say of the model."""

    eps: float
    ties: int  # the size of the smallest tensor in which a near tie makes the gradient jump; 0 if none
    chooses: bool  # a near tie can change the forward pass too

    @classmethod
    def of(cls, golden: Trace, course: Trace) -> ModelTraits:
        ops = [op for op in golden.ops if op.kind == "op"]
        floats = (eps_of(value.dtype) for value in course.values if value.size > 1)
        eps = max([*floats, *(limits.eps_behind(op, golden) for op in ops)], default=EPS32)
        backward = [op for op in ops if op.phase == "backward"]
        sizes = [
            max((golden.values[index].size for index in op.outputs.values()), default=0)
            for op in backward
            if op_traits.has_jumps(op.op, op.phase)
        ]
        unknown = not backward or any(golden.options.get(key) for key in ("ops", "modules", "between"))
        ties = min(filter(None, sizes), default=1024 * unknown)
        return cls(eps, ties, any(Trait.DISCRETE_CHOICE in traits_of(op.op) for op in ops if op.scope.module))


def distance(ours: Value | None, theirs: Value | None) -> float:
    """0 where there is no figure."""
    difference = measure(ours, theirs) if ours and theirs else None
    return 0.0 if difference is None or difference.mismatch else difference.distance


def relative(ours: Value | None, theirs: Value | None) -> float:
    return (
        distance(ours, theirs) / (max(norm_of(theirs), norm_of(ours) / 2) or 1.0) if ours and theirs else 0.0
    )


class TrainingLimits:
    """Sets the limits of each training step from how far the runs have drifted apart.

    Ask about a step's gradients before its state and parameters. Limits are distances.
    """

    def __init__(self, nature: ModelTraits) -> None:
        self._nature = nature
        self._errors: dict[str, deque[tuple[float, float]]] = defaultdict(lambda: deque(maxlen=MEMORY))
        self._typical: deque[float] = deque(maxlen=MEMORY)  # the median error of each step's gradients
        self._frail: dict[str, float] = defaultdict(float)
        self._updates: dict[str, float] = defaultdict(float)
        self._losses: deque[float] = deque(maxlen=MEMORY)
        self._steps = 0

    def begin(self, now: Sides, before: Sides, *, exact: bool) -> None:
        """``exact`` says that the kernels are the golden's, so that no near tie can have fallen otherwise."""
        self._now = now
        self._before = before
        self._exact = exact
        gradients = {name: v for name, v in now[1].gradients().items() if not summary_of(v).nonfinite}
        self._largest = max((norm_of(v) / math.sqrt(v.size or 1) for v in gradients.values()), default=0.0)
        # The error of each parameter counts by its gradient: a bias before a norm may wander freely.
        self._shift = self._reach = self._spread = 0.0
        several = any(op.arguments.get(UPDATES) for op in now[1].of("optimizer").values())
        for name in now[1].of("parameter"):
            ours, theirs = (side.get("parameter", name) for side in before)
            if theirs is not None:
                slope = norm_of(gradients[name]) if name in gradients else float(not gradients)
                self._shift += slope * (off := distance(ours, theirs))
                self._reach += slope * norm_of(theirs)
                if several:  # the buffers have seen what this step's earlier updates left
                    off = max(off, distance(*(side.get("parameter", name) for side in now)))
                self._spread = max(self._spread, off / math.sqrt(theirs.size or 1))
        self._drift = self._shift / self._reach if self._reach else 0.0
        self.inherited = max([self._drift, *self._typical])

    def end(self) -> None:
        ours, theirs = (side.gradients() for side in self._now)
        errors = {name: relative(ours.get(name), golden) for name, golden in theirs.items()}
        for name, error in errors.items():
            self._errors[name].append((error, distance(ours.get(name), theirs[name])))
        self._typical += [statistics.median_low(errors.values())] if errors else []
        self._losses.append(distance(*(side.get("loss", "loss") for side in self._now)))
        self._steps += 1

    @property
    def _floor(self) -> float:
        """Nothing is known yet of how much the first step's passes amplify rounding."""
        rounding = limits.blind(0.0, self._nature.eps, _TERMS)
        return rounding if self._steps or self._exact else max(rounding, limits.ceiling(self._nature.eps))

    @property
    def ties(self) -> float:
        """The relative error of a gradient when some near ties fall the other way."""
        if self._exact or not self._nature.ties:
            return 0.0
        return 8 * math.sqrt(max(self._drift, self._nature.eps)) + 8 / math.sqrt(self._nature.ties)

    def loss(self, golden: Value) -> float:
        """To first order, it moves by no more than the gradients times the errors of their parameters."""
        size = norm_of(golden)
        eps = self._nature.eps
        rounding = self._floor * size + limits.rounding(min(eps, EPS32)) * self._reach
        jumps = self.ties * size * self._nature.chooses
        return rounding + jumps + limits.GAIN * max([self._shift, self.inherited * size, *self._losses])

    def gradient(self, name: str, golden: Value, *, shaped: bool = False) -> float:
        """``shaped`` is for an error with a pattern that neither a near tie nor fresh rounding has."""
        size = norm_of(golden)
        eps = self._nature.eps
        floor = self._floor + (0.0 if shaped else self.ties)
        if shaped and self._exact:
            floor = limits.blind(0.0, eps := min(eps, EPS32), _TERMS)
        noise = (NOISE if eps <= EPS32 else 1) * eps * self._largest * math.sqrt(golden.size)
        own = (max(error * size, off) for error, off in self._errors[name])
        return floor * size + noise + GROWTH * max([self.inherited * size, *own])

    def buffer(self, name: str, golden: Value) -> float:
        earlier = distance(*(side.get("buffer", name) for side in self._before))
        inherited = earlier + self._spread * math.sqrt(golden.size) + self.inherited * norm_of(golden)
        jumps = self.ties * self._nature.chooses
        return (self._floor + jumps) * norm_of(golden) + GROWTH * inherited

    def gradient_error(self, name: str) -> float:
        return relative(*(side.get("parameter", name, GRADIENT) for side in self._now))

    def _stepped(self, name: str, slots: Iterable[tuple[Sides, str]]) -> float:
        """The relative error of what an optimizer makes of a gradient, and of its state in ``slots``."""
        error = self.gradient_error(name)
        if not self._now[1].gradients() and not self._exact:  # compiled code has hidden them
            error = self._floor + self.ties + GROWTH * self.inherited
        if error:
            # An element's step goes by its sign, and those that are no larger than their error have any.
            ours, theirs = (side.of("parameter")[name].arguments for side in self._now)
            changed = abs(ours.get("zeros", 0.0) - theirs.get("zeros", 0.0)) + theirs.get("faint", 0.0)
            share = changed / max(1 - theirs.get("zeros", 0.0), changed, 1e-9)
            self._frail[name] = max(self._frail[name], share)
        pairs = ((side.get("parameter", name, slot) for side in sides) for sides, slot in slots)
        error = max([error, *(relative(*pair) for pair in pairs)])
        size = golden.size if (golden := self._now[1].get("parameter", name)) else 1
        frail = self._frail[name] + (error > _COARSE) / (size or 1)
        return error and limits.GAIN * (math.sqrt(error + frail) + error) + self._floor

    def state(self, name: str, slot: str, golden: Value) -> float:
        earlier = self._before[1].get("parameter", name, slot)
        size = max(norm_of(golden), norm_of(earlier) if earlier else 0.0)
        given = self._stepped(name, ((self._before, key) for key in self._slots(name)))
        return (given + limits.blind(0.0, eps_of(golden.dtype))) * size

    def update(self, name: str, golden: Value, change: Difference) -> float:
        """Some optimizers, such as Muon, amplify errors by their own factor, which the last step shows."""
        last = self._updates[name]
        self._updates[name] = change.error
        eps = eps_of(golden.dtype)
        slots = self._slots(name)
        given = self._stepped(name, ((sides, key) for sides in (self._before, self._now) for key in slots))
        share = max(given + limits.blind(0.0, eps), limits.GAIN * min(last, given))
        decayed = distance(*(side.get("parameter", name) for side in self._before)) / 8
        return limits.rounding(eps) * norm_of(golden) + share * change.scale + decayed

    def _slots(self, name: str) -> list[str]:
        return [slot for slot in self._now[1].of("parameter")[name].outputs if slot.startswith(STATE)]
