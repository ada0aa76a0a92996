"""Judge compiled results. Fusion rounds otherwise than eager code does, so both are held to float64."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from pytest_msprobe.judge import limits, op_traits
from pytest_msprobe.judge.call.distance import AllowedRounding, gap, overflowed, wide
from pytest_msprobe.judge.call.judge import IGNORED
from pytest_msprobe.judge.call.output import AcceptableAnswer, Answers, FloatOutput, judge_discrete
from pytest_msprobe.judge.call.replay import Outcome
from pytest_msprobe.judge.findings import rule_on_elements
from pytest_msprobe.judge.limits import Ruling
from pytest_msprobe.judge.measure import exactly
from pytest_msprobe.judge.op_traits import Trait, traits_of
from pytest_msprobe.judge.rules import Rule
from pytest_msprobe.tools.golden.sharded import NOISE
from pytest_msprobe.trace.dtypes import EPS32, FLOATS, eps_of
from pytest_msprobe.trace.fingerprint import norm
from pytest_msprobe.trace.records import Array, Op, Value
from pytest_msprobe.trace.slots import is_gradient_slot

Arrays = Mapping[str, Array]
NEAR_TIES = "near ties"
SAME_BITS = "eager mode's bits"
_NUDGES = 3
_SHARP = 1e-4  # a result with a wider limit than this could hide a fault


@dataclass(frozen=True)
class Ties:
    """How far a near tie in one call can move what comes after it, as a relative error."""

    forward: float = 0.0
    backward: float = 0.0

    @classmethod
    def of(cls, calls: Sequence[tuple[Op, int]], eps: float) -> Ties:
        """Each call comes with the size of its result."""

        def reach(sizes: list[int]) -> float:
            return 8 * math.sqrt(eps) + 8 / math.sqrt(min(sizes) or 1) if sizes else 0.0

        forward = reach([size for op, size in calls if Trait.DISCRETE_CHOICE in traits_of(op.op)])
        jumping = [size for op, size in calls if op_traits.has_jumps(op.op, "backward")]
        return cls(forward, max(forward, min(reach(jumping), 0.5 + 8 * math.sqrt(eps))))


@dataclass(frozen=True)
class JudgedResult:
    """One result of compiled code, with the outcome of its check."""

    value: Value
    outcome: Outcome
    doubtful: bool = False  # it passes, but only a look at each call can tell whether it should


class CompiledJudge:
    """Judges compiled results against float64, allowing as much error as eager mode has.

    ``exact`` is None if float64 cannot be had. ``nudged`` runs it with other rounding in every input.
    """

    def __init__(
        self, eager: Arrays, exact: Arrays | None, nudged: Callable[[int], Arrays | None], eps: float
    ) -> None:
        self._eager = eager
        self._exact = exact or {}
        self._nudge = nudged
        self._eps = eps
        self._nudged: dict[int, Arrays] = {}
        sizes = (_typical(array) for slot, array in eager.items() if is_gradient_slot(slot))
        self._largest = max(sizes, default=0.0)
        self._terms = max((array.size for array in eager.values()), default=1)

    def _sound(self, slot: str) -> Answers:
        yield AcceptableAnswer("eager mode's own error", self._eager[slot], limits.SLACK)
        for draw in range(_NUDGES):
            if draw not in self._nudged:
                self._nudged[draw] = self._nudge(draw) or {}
            yield AcceptableAnswer("the effect of rounding on these inputs", self._nudged[draw].get(slot))

    def judge(
        self, ours: Arrays, ties: Ties | None, rule_of: Callable[[str, str], Rule | None] = lambda *_: None
    ) -> dict[str, JudgedResult]:
        """``ties`` is None for calls that each have exact inputs. ``rule_of`` takes a slot and a dtype."""
        found = {}
        with np.errstate(all="ignore"):
            for slot in {**self._eager, **ours}:
                got = ours.get(slot)
                due = self._eager.get(slot)
                if is_gradient_slot(slot):  # zeros do what None does
                    got, due = (np.zeros_like(b) if a is None else a for a, b in ((got, due), (due, got)))
                form = due if got is None else got
                assert form is not None
                value = Value(form.dtype.name, form.shape)
                rule = rule_of(slot, value.dtype)
                if rule and rule.ignores:
                    found[slot] = JudgedResult(value, Outcome(None, IGNORED))
                elif wrong := _wrong_form(got, due):
                    ruling = Ruling(passed=False, error=math.inf, limit=0.0, rule="its shape and dtype")
                    shape = () if due is None else due.shape
                    found[slot] = JudgedResult(value, Outcome(ruling, wrong, error=math.inf, shape=shape))
                else:
                    assert got is not None and due is not None
                    found[slot] = JudgedResult(value, *self._compare(slot, got, due, ties, rule))
        return found

    def _compare(
        self, slot: str, ours: Array, eager: Array, ties: Ties | None, rule: Rule | None
    ) -> tuple[Outcome, bool]:
        if ours.tobytes() == eager.tobytes():
            return Outcome(Ruling(passed=True, error=0.0, limit=0.0, rule=SAME_BITS)), False
        exact = self._exact.get(slot, eager)
        dtype = ours.dtype.name
        exact = exact if exact.shape == eager.shape else eager
        sound = self._sound(slot) if slot in self._eager else iter(())
        jumps = 0.0 if ties is None else ties.backward if is_gradient_slot(slot) else ties.forward
        if rule is not None:
            got = wide(ours)
            want = wide(eager if "exact" in rule.limits else exact)
            form = Value(dtype, ours.shape)
            difference = exactly(got, want, form)
            ruling = rule_on_elements(rule, difference, form, got, want, baseline=wide(eager))
            limit = rule.limits.get("rel_l2", min(difference.error / 2, 1.0))
            return Outcome(ruling, "", cause="kernel", error=difference.error, want=want, limit=limit), False
        if dtype not in FLOATS:
            outcome = judge_discrete(ours, exact, sound)
            near = (
                ties is not None and outcome.failed and outcome.error <= max(min(jumps, 0.5), 8 * self._eps)
            )
            return (_passed(outcome, outcome.error, NEAR_TIES) if near else outcome), ties is not None
        eps = max(eps_of(dtype), self._eps if ties is not None or is_gradient_slot(slot) else 0.0)
        terms = max(1e3, self._terms / max(ours.size, 1))
        known = eps + (eps if exact is not eager else limits.blind(0.0, eps, terms))
        got = wide(ours)
        floats = FloatOutput(
            got,
            overflowed(wide(exact), got, dtype, False),
            ours.shape,
            AllowedRounding(dtype, eps, terms, known),
        )
        outcome = floats.judge(sound)
        if ties is None or outcome.ruling is None or not math.isfinite(outcome.error):
            return outcome, False
        noise = (NOISE if eps <= EPS32 else 1) * eps * self._largest
        if is_gradient_slot(slot) and max(_typical(ours), _typical(exact)) <= noise:
            return _passed(outcome, outcome.error, "the noise of the largest gradient"), False
        if not outcome.failed:
            return outcome, outcome.ruling.limit > _SHARP
        limit = limits.GAIN * outcome.limit + jumps
        if outcome.error <= limit and (
            jumps or outcome.allowed is None or outcome.ruling.error <= limits.GAIN * outcome.ruling.limit
        ):
            return _passed(outcome, limit, NEAR_TIES if jumps else outcome.ruling.rule), True
        return outcome, True


def _passed(outcome: Outcome, limit: float, why: str) -> Outcome:
    return replace(outcome, ruling=Ruling(passed=True, error=outcome.error, limit=limit, rule=why), detail="")


def _typical(array: Array) -> float:
    return norm(gap(wide(array), 0.0)) / math.sqrt(array.size or 1)


def _wrong_form(ours: Array | None, eager: Array | None) -> str:
    if ours is None or eager is None:
        return f"only {'eager mode' if ours is None else 'compiled code'} gives this result"
    if ours.shape != eager.shape:
        return f"its shape is {list(ours.shape)} and should be {list(eager.shape)}"
    return (
        ""
        if ours.dtype == eager.dtype
        else f"its dtype is {ours.dtype.name} and should be {eager.dtype.name}"
    )
