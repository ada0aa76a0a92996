"""Judge compiled results. Fused code rounds differently from eager code, so both are held to float64."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from pytest_msprobe.judge import limits, op_traits
from pytest_msprobe.judge.call.distance import AllowedRounding, abs_diff, flat_float64, with_overflow
from pytest_msprobe.judge.call.output import AcceptableAnswer, Answers, FloatOutput, judge_discrete
from pytest_msprobe.judge.call.replay import Outcome
from pytest_msprobe.judge.findings import rule_on_elements
from pytest_msprobe.judge.limits import Ruling
from pytest_msprobe.judge.measure import measure_elements
from pytest_msprobe.judge.op_traits import Trait, traits_of
from pytest_msprobe.judge.rules import Rule
from pytest_msprobe.judge.skips import Skip
from pytest_msprobe.tools.golden.sharded import GRADIENT_NOISE_EPSILONS
from pytest_msprobe.trace.dtypes import EPS32, FLOATS, eps_of
from pytest_msprobe.trace.fingerprint import norm
from pytest_msprobe.trace.records import Array, Op, Value
from pytest_msprobe.trace.slots import is_gradient_slot

Arrays = Mapping[str, Array]
NEAR_TIES = "near ties"
SAME_BITS = "eager mode's bits"
# How many runs with randomly rounded inputs measure the effect of rounding. One may show little by chance.
_NUDGED_RUNS = 3
# A limit wider than this could hide a fault in one call, so each call is then judged by itself too.
_SHARP_LIMIT = 1e-4
# Rounding flips a share of about eps of the near ties, which is a relative L2 error of sqrt(eps). One flip
# among n elements is one of 1 / sqrt(n). The ops that follow may magnify either this many times.
_TIE_GAIN = 8
# In a small tensor, 1 / sqrt(n) would excuse anything. But flips leave most of a result as it is, so they
# explain no more than this error of a gradient, or this share of wrong integers.
_TIE_CAP = 0.5
# Even without an op that chooses, a cast or comparison may flip this many epsilons' share of its elements.
_FLIPPED_EPSILONS = 8
# The sums inside a model cannot be seen from its results, so each is taken to have at least this many terms.
_LEAST_TERMS = 1e3


@dataclass(frozen=True)
class TieAllowance:
    """How far a near tie in one call can move what comes after it, as a relative error."""

    forward: float = 0.0
    backward: float = 0.0

    @classmethod
    def of(cls, calls: Sequence[tuple[Op, int]], eps: float) -> TieAllowance:
        """Work out the allowance for these calls, each of which comes with the size of its result."""
        of_many_flips = _TIE_GAIN * math.sqrt(eps)

        def allowance(sizes: list[int]) -> float:
            if not sizes:
                return 0.0
            return of_many_flips + _TIE_GAIN / math.sqrt(min(sizes) or 1)

        forward = allowance([size for op, size in calls if Trait.DISCRETE_CHOICE in traits_of(op.op)])
        backward = allowance([size for op, size in calls if op_traits.has_jumps(op.op, "backward")])
        return cls(forward, max(forward, min(backward, _TIE_CAP + of_many_flips)))

    def for_slot(self, slot: str) -> float:
        """Return the allowance for one result, which is a gradient or a result of the forward pass."""
        return self.backward if is_gradient_slot(slot) else self.forward


@dataclass(frozen=True)
class JudgedResult:
    """One result of compiled code, with the outcome of its check."""

    value: Value
    outcome: Outcome
    doubtful: bool = False  # it passes, but only a look at each call can tell whether it should


class CompiledJudge:
    """Judges compiled results against float64, allowing as much error as eager mode has.

    ``eager`` and ``exact`` hold the results of eager mode and of float64, by slot. ``exact`` is None if the
    model cannot run in float64. ``nudged`` takes a seed, and runs the model with its inputs moved by as much
    as rounding could. ``eps`` is the epsilon of the dtype that the model computes in.
    """

    def __init__(
        self, eager: Arrays, exact: Arrays | None, nudged: Callable[[int], Arrays | None], eps: float
    ) -> None:
        self._eager = eager
        self._exact = exact or {}
        self._run_nudged = nudged
        self._eps = eps
        self._nudged_results: dict[int, Arrays] = {}
        sizes = (_rms(array) for slot, array in eager.items() if is_gradient_slot(slot))
        self._largest_gradient = max(sizes, default=0.0)
        self._largest_size = max((array.size for array in eager.values()), default=1)

    def _acceptable_answers(self, slot: str) -> Answers:
        """Yield other answers that count as right, the cheapest first. Their errors widen the limit."""
        yield AcceptableAnswer("eager mode's own error", self._eager[slot], limits.SLACK)
        for draw in range(_NUDGED_RUNS):
            if draw not in self._nudged_results:
                self._nudged_results[draw] = self._run_nudged(draw) or {}
            yield AcceptableAnswer(
                "the effect of rounding on these inputs",
                self._nudged_results[draw].get(slot),
                slack=limits.SLACK,
            )

    def judge(
        self,
        ours: Arrays,
        ties: TieAllowance | None,
        rule_of: Callable[[str, str], Rule | None] = lambda *_: None,
    ) -> dict[str, JudgedResult]:
        """Judge each result that either compiled code or eager mode gives.

        ``ties`` is None if each result is of one call on exact inputs, so that no error is inherited.
        ``rule_of`` takes a slot and a dtype, and returns the user's rule for them.
        """
        found = {}
        with np.errstate(all="ignore"):
            for slot in {**self._eager, **ours}:
                got = ours.get(slot)
                eager = self._eager.get(slot)
                form = eager if got is None else got
                assert form is not None
                if is_gradient_slot(slot):  # A missing gradient is the same as one of zeros.
                    got = np.zeros_like(form) if got is None else got
                    eager = np.zeros_like(form) if eager is None else eager
                value = Value(form.dtype.name, form.shape)
                rule = rule_of(slot, value.dtype)
                if rule and rule.ignores:
                    found[slot] = JudgedResult(value, Outcome.skipped(Skip.IGNORED))
                elif wrong := _wrong_form(got, eager):
                    ruling = Ruling(passed=False, error=math.inf, limit=0.0, rule="its shape and dtype")
                    shape = () if eager is None else eager.shape
                    found[slot] = JudgedResult(value, Outcome(ruling, wrong, error=math.inf, shape=shape))
                else:
                    assert got is not None and eager is not None
                    found[slot] = JudgedResult(value, *self._judge_elements(slot, got, eager, ties, rule))
        return found

    def _judge_elements(
        self, slot: str, ours: Array, eager: Array, ties: TieAllowance | None, rule: Rule | None
    ) -> tuple[Outcome, bool]:
        """Judge a result of the right shape and dtype. Also return whether a pass would be doubtful."""
        if ours.tobytes() == eager.tobytes():
            return Outcome(Ruling(passed=True, error=0.0, limit=0.0, rule=SAME_BITS)), False
        exact = self._exact.get(slot, eager)
        if exact.shape != eager.shape:
            exact = eager
        if rule is not None:
            return _judge_by_rule(rule, ours, eager, exact), False
        acceptable = self._acceptable_answers(slot) if slot in self._eager else iter(())
        if ours.dtype.name in FLOATS:
            return self._compare_floats(slot, ours, exact, acceptable, ties, has_float64=exact is not eager)
        outcome = judge_discrete(ours, exact, acceptable)
        if ties is None:
            return outcome, False
        allowed_share = max(min(ties.for_slot(slot), _TIE_CAP), _FLIPPED_EPSILONS * self._eps)
        if outcome.failed and outcome.error <= allowed_share:
            outcome = _as_passed(outcome, outcome.error, NEAR_TIES)
        return outcome, True

    def _compare_floats(
        self,
        slot: str,
        ours: Array,
        exact: Array,
        acceptable: Answers,
        ties: TieAllowance | None,
        *,
        has_float64: bool,
    ) -> tuple[Outcome, bool]:
        """Judge a floating-point result. Also return whether a pass would be doubtful."""
        dtype = ours.dtype.name
        eps = eps_of(dtype)
        if ties is not None or is_gradient_slot(slot):  # It may have been through the model's narrower dtype.
            eps = max(eps, self._eps)
        terms = max(_LEAST_TERMS, self._largest_size / max(ours.size, 1))
        reference_error = eps if has_float64 else limits.without_rerun(0.0, eps, terms)
        rounding = AllowedRounding(dtype, eps, terms, eps + reference_error)
        got = flat_float64(ours)
        want = with_overflow(flat_float64(exact), got, dtype, saturates=False)
        outcome = FloatOutput(got, want, ours.shape, rounding).judge(acceptable)
        if ties is None or outcome.ruling is None or not math.isfinite(outcome.error):
            return outcome, False

        noise = (GRADIENT_NOISE_EPSILONS if eps <= EPS32 else 1) * eps * self._largest_gradient
        if is_gradient_slot(slot) and max(_rms(ours), _rms(exact)) <= noise:
            return _as_passed(outcome, outcome.error, "the noise of the largest gradient"), False
        if not outcome.failed:
            return outcome, outcome.ruling.limit > _SHARP_LIMIT

        # A whole model may be further off than one call, provided that each of its calls then passes.
        of_ties = ties.for_slot(slot)
        limit = limits.GAIN * outcome.limit + of_ties
        elements_pass = outcome.allowed is None or outcome.ruling.error <= limits.GAIN * outcome.ruling.limit
        if outcome.error <= limit and (of_ties or elements_pass):
            return _as_passed(outcome, limit, NEAR_TIES if of_ties else outcome.ruling.rule), True
        return outcome, True


def _judge_by_rule(rule: Rule, ours: Array, eager: Array, exact: Array) -> Outcome:
    """Hold a result to a user's rule: against eager mode if it asks for exact bits, else against float64."""
    got = flat_float64(ours)
    want = flat_float64(eager if "exact" in rule.limits else exact)
    form = Value(ours.dtype.name, ours.shape)
    difference = measure_elements(got, want, form)
    ruling = rule_on_elements(rule, difference, form, got, want, baseline=flat_float64(eager))
    # The repro asserts a relative L2 limit. If the rule has none, half of the error makes it fail.
    limit = rule.limits.get("rel_l2", min(difference.error / 2, 1.0))
    return Outcome(ruling, "", cause="kernel", error=difference.error, want=want, limit=limit)


def _as_passed(outcome: Outcome, limit: float, why: str) -> Outcome:
    return dataclasses.replace(
        outcome, ruling=Ruling(passed=True, error=outcome.error, limit=limit, rule=why), detail=""
    )


def _rms(array: Array) -> float:
    return norm(abs_diff(flat_float64(array), 0.0)) / math.sqrt(array.size or 1)


def _wrong_form(ours: Array | None, eager: Array | None) -> str:
    """Say how a result is missing or has the wrong shape or dtype. Return "" if it has the right form."""
    if ours is None or eager is None:
        return f"only {'eager mode' if ours is None else 'compiled code'} gives this result"
    if ours.shape != eager.shape:
        return f"its shape is {list(ours.shape)} and should be {list(eager.shape)}"
    if ours.dtype != eager.dtype:
        return f"its dtype is {ours.dtype.name} and should be {eager.dtype.name}"
    return ""
