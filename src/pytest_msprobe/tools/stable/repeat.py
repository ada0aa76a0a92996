"""Find a call that gives other bits from the same inputs."""

from __future__ import annotations

import math
from collections.abc import Mapping

from pytest_msprobe.judge.call.distance import equal_or_nan, flat_float64
from pytest_msprobe.judge.call.replay import Arrays, CannotReplay, Outcome, ReplayableCall
from pytest_msprobe.judge.findings import rule_on_elements
from pytest_msprobe.judge.limits import Ruling
from pytest_msprobe.judge.measure import measure_elements
from pytest_msprobe.judge.rules import RuleBook
from pytest_msprobe.judge.skips import Skip
from pytest_msprobe.tools.stable.disturb import half_the_digits
from pytest_msprobe.trace.dtypes import FLOATS, eps_of
from pytest_msprobe.trace.records import Array, Op, Value

# How often a call is rerun. Two reruns are the fewest that can be compared with each other. If the first
# differs from the run itself, there are more, since a race may show only now and then.
_REPEATS = 2
_REPEATS_IN_DOUBT = 8
_SAME_BITS = "the rule that the same inputs give the same bits"


def judge_repeatability(
    op: Op, call: ReplayableCall, rules: RuleBook, outputs: Mapping[str, Value]
) -> dict[str, Outcome]:
    """Rerun a call on the same inputs, and fail each output whose bits change. Raises CannotReplay."""
    answers = call.answers()
    found = {}
    for slot, ours in answers.items():
        rule = rules.for_op(op, ours.dtype.name)
        if slot in outputs and outputs[slot].origin == "blank":
            found[slot] = Outcome.skipped(Skip.UNSPECIFIED)
        elif rule and rule.ignores:
            found[slot] = Outcome.skipped(Skip.IGNORED)
    wanted = {slot: ours for slot, ours in answers.items() if slot not in found}
    if not wanted:
        return found
    if not all(call.undeclared_writes().values()):
        raise CannotReplay(Skip.INPUT_NOT_COPIED)
    first = call.redo("again")
    found |= _find_differences(op, call, rules, wanted, first)
    passed = Outcome(Ruling(passed=True, error=0.0, limit=0.0, rule=_SAME_BITS))
    absent = Outcome.skipped(Skip.UNSPECIFIED)
    return {slot: found.get(slot, passed if slot in first else absent) for slot in answers}


def _find_differences(
    op: Op, call: ReplayableCall, rules: RuleBook, recorded: Arrays, first: Arrays
) -> dict[str, Outcome]:
    """Judge the outputs in which the ``first`` rerun differs from further reruns, or from the run itself."""
    found: dict[str, Outcome] = {}
    doubtful = {slot for slot in recorded if slot in first and not _are_equal(first[slot], recorded[slot])}
    for _ in range((_REPEATS_IN_DOUBT if doubtful else _REPEATS) - 1):
        other = call.redo("again")
        for slot in recorded.keys() & first.keys() & other.keys():
            if not _are_equal(other[slot], first[slot]) and not (slot in found and found[slot].failed):
                found[slot] = _judge_difference(op, rules, other[slot], first[slot])
    for slot in doubtful - found.keys():
        # Reruns that agree may still round differently from the run, which had its own threads and addresses.
        outcome = _judge_difference(op, rules, recorded[slot], first[slot])
        eps = eps_of(recorded[slot].dtype.name)
        if outcome.error > half_the_digits(eps) and op.phase == "forward":
            found[slot] = outcome
    return found


def _are_equal(one: Array, other: Array) -> bool:
    return one.shape == other.shape and (
        one.tobytes() == other.tobytes() or bool(equal_or_nan(one, other).all())
    )


def _judge_difference(op: Op, rules: RuleBook, one: Array, other: Array) -> Outcome:
    """Return the outcome for two results that differ. It is a failure unless a rule allows that much."""
    form = Value(one.dtype.name, one.shape)
    if one.shape != other.shape:
        detail = f"two runs give the shapes {list(one.shape)} and {list(other.shape)}"
        return Outcome(
            Ruling(passed=False, error=math.inf, limit=0.0, rule=_SAME_BITS),
            detail,
            cause="nondeterministic",
            error=math.inf,
        )
    got = flat_float64(one)
    want = flat_float64(other)
    difference = measure_elements(got, want, form)
    differ = int((~equal_or_nan(one, other)).sum())
    ruling = Ruling(passed=False, error=difference.error, limit=0.0, rule=_SAME_BITS)
    if form.dtype not in FLOATS:
        ruling = Ruling(
            passed=False,
            error=differ / one.size,
            limit=0.0,
            rule=_SAME_BITS,
            metric="share of wrong elements",
        )
    if rule := rules.for_op(op, form.dtype):
        ruling = rule_on_elements(rule, difference, form, got, want)
    detail = f"two runs on the same inputs differ in {differ:,} of {one.size:,} elements"
    return Outcome(ruling, detail, cause="nondeterministic", error=difference.error)
