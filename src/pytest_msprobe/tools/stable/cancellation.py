"""Find a subtraction that is exact in itself, and leaves only the rounding of the ops before it.

That terms cancel is no fault: ``x - x.mean()`` loses only what the rounding of ``x`` has lost already. It is
one if the terms come from the same data, and rounding them does far more harm than rounding that data.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import numpy as np

from pytest_msprobe.judge.call.distance import gap, wide
from pytest_msprobe.judge.call.replay import CannotReplay, Outcome
from pytest_msprobe.judge.findings import rule_on_elements
from pytest_msprobe.judge.limits import Ruling
from pytest_msprobe.judge.measure import exactly
from pytest_msprobe.judge.op_traits import Trait, traits_of
from pytest_msprobe.judge.rules import RuleBook
from pytest_msprobe.tools.stable.disturb import half_the_digits, is_real, shaken
from pytest_msprobe.tools.stable.lineage import CallNode, TensorNode, ancestry, in_order, replay
from pytest_msprobe.trace.dtypes import EPS64, eps_of
from pytest_msprobe.trace.fingerprint import norm
from pytest_msprobe.trace.records import Array, Value

CANCELS = "its terms cancel"
_GAIN = 8.0  # terms that are at most this many times their sum are not looked at
_AVOIDABLE = 4.0  # how many times more harm the rounding of the terms must do than that of the data
_NORM_EPSILON = 1e-5  # what is commonly added before a root or a division
_DRAWS = 3

Source = Callable[[TensorNode, Array], Array]


def cancellation(
    step: CallNode, rules: RuleBook, blame: Callable[[dict[str, Outcome]], None]
) -> dict[str, Outcome]:
    """Only outputs at fault, or under a rule, have an outcome. ``blame`` takes those that show only later."""
    _follow(step)
    if Trait.ADDS not in traits_of(step.op.op):
        return {}
    found = {}
    for slot, ours in step.subject.answers().items():
        if not is_real(ours) or not step.reads:
            continue
        with suppress(CannotReplay):
            outcome, harmless = _examine(step, slot, ours, rules)
            if outcome and outcome.failed and harmless:
                for node in step.makes:
                    node.blame = partial(blame, {slot: outcome})
            elif outcome:
                found[slot] = outcome
    return found


def _examine(step: CallNode, slot: str, ours: Array, rules: RuleBook) -> tuple[Outcome | None, bool]:
    """Also whether the loss is harmless unless it is magnified."""
    got = wide(ours)
    if _gain(step, ours, _sizes(got)) > _GAIN:
        formula = _Formula(step, slot)
        if outcome := formula.judge(ours, rules, _sizes):
            return outcome, formula.is_on_a_fixed_scale()
    # One channel may vary far less than the others. A variance is below zero by rounding only.
    if len(step.reads) > 1 and got.min() > -got.mean() / _GAIN and _gain(step, ours, _own(got)) > _GAIN:
        formula = _Formula(step, slot)
        return None if formula.alone else formula.judge(ours, rules, _own), True
    return None, True


def _follow(step: CallNode) -> None:
    """A loss near zero has no use for its last digits, until it is divided by or otherwise magnified."""
    for position, (slot, node) in enumerate(step.reads.items()):
        if (blame := node.blame) is None:
            continue
        size = _peak(step.subject.arguments()[slot])
        result = max((_peak(x) for x in step.subject.answers().values() if is_real(x)), default=0.0)
        divides = Trait.PLAIN_DIVISION in traits_of(step.op.op) and (position > 0 or result > _GAIN * size)
        if divides or Trait.MAGNIFIES_NEAR_ZERO in traits_of(step.op.op):
            node.blame = None
            blame()
        elif result <= _GAIN * size + 10 * _NORM_EPSILON:
            for made in step.makes:
                if made.value.size >= node.value.size:
                    made.blame = blame


def _peak(array: Array) -> float:
    return float(gap(wide(array), 0.0).max())


def _shared(terms: set[TensorNode]) -> set[TensorNode]:
    counts = Counter(node for term in terms for node in ancestry(term))
    return {node for node, count in counts.items() if count > 1}


def _data(terms: set[TensorNode], past: set[TensorNode]) -> set[TensorNode]:
    """What the terms share. Sums that are packed into one tensor, and picked from it again, are no data."""
    shared = _shared(terms)
    reads = [
        (step, node) for step in in_order(past - shared) for node in step.reads.values() if node in shared
    ]
    if len({node for _, node in reads}) == 1 and all(
        Trait.SLICES in traits_of(step.op.op) for step, _ in reads
    ):
        maker = reads[0][1].step
        while maker and len(maker.reads) == 1:
            maker = next(iter(maker.reads.values())).step
        if maker and Trait.CONCATENATES in traits_of(maker.op.op):
            return _shared(set(maker.reads.values())) or shared
    return shared


def _sizes(flat: Array) -> Array:
    """What each element's error is measured against: some are near zero by chance."""
    size = gap(flat, 0.0)
    found: Array = np.maximum((size + size.mean()) / 2, 1e-300)
    return found


def _own(flat: Array) -> Array:
    found: Array = gap(flat, 0.0) + _NORM_EPSILON
    return found


def _gain(step: CallNode, ours: Array, sizes: Array) -> float:
    gains = []
    slots = list(step.reads)
    if Trait.ADDS_PRODUCT in traits_of(step.op.op):
        slots = slots[:1]  # the others are factors
    for term in (step.subject.arguments()[slot] for slot in slots):
        size = gap(wide(term), 0.0)
        gains.append(float(((size if term.shape == ours.shape else size.mean()) / sizes).max()))
    return max(gains)


class _Formula:
    """The ops from the data that a sum's terms share, up to that sum."""

    def __init__(self, step: CallNode, slot: str) -> None:
        self._step = step
        self._slot = slot
        self._random = np.random.default_rng(0)
        terms = {node for node in step.reads.values() if node.step or node.value.size > 1}
        past = {node for term in terms for node in ancestry(term)}
        self._shared = _data(terms, past)
        self.alone = len(terms) == 1  # as in exp(x) - 1
        self._inner = {
            term
            for term in terms
            if self.alone and term.step and Trait.ADDS not in traits_of(term.step.op.op)
        }
        reached = set(self._shared)
        for earlier in in_order(past - self._shared):
            if reached.intersection(earlier.reads.values()):
                reached.update(earlier.makes)
        self._inner |= (reached - self._shared) & past
        self._eps = max((eps_of(node.value.dtype) for node in self._inner), default=0.0)

    def is_on_a_fixed_scale(self) -> bool:
        """As a difference of logarithms is, or 1 less a similarity. For ``exp(x) - 1`` there is ``expm1``."""
        names = [step.op.op for step in in_order(self._inner)]
        if self.alone:
            return not any(Trait.EXPONENTIAL in traits_of(name) for name in names)
        return any(Trait.FIXED_SCALE in traits_of(name) for name in names)

    def judge(self, ours: Array, rules: RuleBook, size_of: Callable[[Array], Array]) -> Outcome | None:
        rule = rules.for_op(self._step.op, ours.dtype.name)
        if self._eps <= EPS64 or (rule and rule.ignores):
            return None
        got = wide(ours)
        exact = self._redo(lambda _, array: array.astype(np.float64))
        terms = max(norm(gap(wide(self._step.subject.arguments()[slot]), 0.0)) for slot in self._step.reads)
        if exact.size != got.size or norm(gap(exact, 0.0)) <= 1024 * EPS64 * terms:
            return None  # the terms are one thing computed twice, and their difference is meant to be noise
        # Taking a probability from 1 is common, and harmless until little is left.
        sizes = size_of(exact)
        limit = half_the_digits(self._eps) * (4 if self.alone else 1)
        errors = gap(got, exact) / sizes
        if size_of is _own:  # as is the distance of a point from itself
            errors[gap(exact, 0.0) <= 1024 * EPS64 * terms] = 0.0
        if not (lost := errors > limit).any():
            return None
        of_terms = self._harm(self._round_terms, lost)
        if of_terms <= _AVOIDABLE * self._harm(lambda: gap(self._redo(self._round_data), exact), lost):
            return None
        form = Value(ours.dtype.name, ours.shape)
        worst = int(errors.argmax())
        difference = exactly(got, exact, form)
        ruling = Ruling(
            passed=False,
            error=float(errors[worst]),
            limit=limit,
            rule="half of its digits",
            metric="error of the worst element",
        )
        if rule:
            ruling = rule_on_elements(rule, difference, form, got, exact)
        names = list(dict.fromkeys(step.op.op for step in in_order(self._inner)))
        detail = (
            f"{CANCELS} and leave the rounding of {', '.join(names[-6:])}; "
            f"{list(map(int, np.unravel_index(worst, ours.shape)))} is {got[worst]:.6g}, "
            f"and {exact[worst]:.6g} with those in float64"
        )
        return Outcome(
            ruling,
            detail,
            cause="unstable",
            error=difference.error,
            want=exact,
            limit=limit,
            allowed=limit * sizes,
        )

    def _redo(self, source: Source, inner: set[TensorNode] | None = None) -> Array:
        results = replay(self._inner if inner is None else inner, self._step, source)
        if self._slot not in results:
            raise CannotReplay("its value is unspecified")
        return wide(results[self._slot])

    def _harm(self, moved: Callable[[], Array], lost: Array) -> float:
        return max(norm(moved()[lost]) for _ in range(_DRAWS))

    def _round_terms(self) -> Array:
        rounded = self._redo(lambda _, array: shaken(array, self._eps, self._random), set())
        return gap(rounded, self._redo(lambda _, array: array.astype(np.float64), set()))

    def _round_data(self, node: TensorNode, array: Array) -> Array:
        """Counts, masks and a factor that all terms have in common are exact."""
        x = array.astype(np.float64)
        if node in self._shared:
            exact = x.size == 1 and any(other.value.size > 1 for other in self._shared)
        else:
            exact = bool(((x == np.round(x)) & ((np.abs(x) <= 1) | (x == x.flat[0]))).all())
        return x if exact else shaken(x, self._eps, self._random)
