"""Judge the outputs of one call against its rerun in float64.

docs/internals/tolerances.md explains each number.
"""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from pytest_msprobe.judge import limits
from pytest_msprobe.judge.call import ambiguous_ops, distance, screening
from pytest_msprobe.judge.call.distance import AllowedRounding, wide
from pytest_msprobe.judge.call.experiments import SCALARS, RoundingExperiments
from pytest_msprobe.judge.call.output import Answers, FloatOutput, judge_discrete
from pytest_msprobe.judge.call.replay import Arrays, CannotReplay, Outcome, ReplayableCall, Way, WrongDraws
from pytest_msprobe.judge.findings import rule_on_elements
from pytest_msprobe.judge.limits import Ruling
from pytest_msprobe.judge.measure import exactly
from pytest_msprobe.judge.op_traits import Trait, traits_of
from pytest_msprobe.judge.rules import Rule, RuleBook
from pytest_msprobe.trace.dtypes import FLOATS, eps_of
from pytest_msprobe.trace.fingerprint import digest, flatten, norm
from pytest_msprobe.trace.records import Array, Op, Value, numpy_dtype
from pytest_msprobe.trace.slots import (
    argument_slot,
    forward_slot,
    is_gradient_slot,
    is_written_slot,
    written_slot,
)

Values = Sequence[Value] | Mapping[int, Value]

IGNORED = "a rule says to ignore it"
UNSPECIFIED = "its value is unspecified"
NOISY = "it gives another result each time it runs on the same inputs"
_NO_COPY = "it overwrites a large input, of which no copy was kept"
_FEW_UPDATES = 32  # among fewer changed elements, a few that round the other way are a large share
_DTYPE = re.compile(r"<(torch|mindspore)\.")  # as an argument


class CallJudge:
    """Judges one call on its own inputs, against a rerun in float64.

    Use it with recording paused. Its methods raise ``CannotReplay`` if the call cannot be rerun.

    ``values`` are those of the op's trace. ``as_recorded`` says that the call's inputs should still be the
    recorded ones, which they are not if the call was made anew with others.
    """

    _way: Way = "precise"  # by which the reference is made

    def __init__(
        self,
        op: Op,
        values: Values,
        subject: ReplayableCall,
        rules: RuleBook,
        *,
        as_recorded: bool = True,
        tail: float = distance.TAIL,
    ) -> None:
        self._op = op
        self._values = values
        self._subject = subject
        self._rules = rules
        self._forms = {slot: values[index] for slot, index in (op.inputs | op.outputs).items()}
        self._blank = [slot for slot, index in op.outputs.items() if values[index].origin == "blank"]
        self._recorded = {slot: values[index] for slot, index in op.inputs.items()} if as_recorded else {}
        self._margin = RoundingExperiments(op, subject)
        self._tail = tail
        self.answers = dict(subject.answers())

    @cached_property
    def _exact(self) -> Arrays:
        return self._subject.redo("precise")

    @cached_property
    def _cleared(self) -> Mapping[str, Outcome]:
        """The outputs that a screening shows to be right, which spares the rerun of a large call."""
        if not screening.is_worthwhile(self.answers, self._subject.arguments()):
            return {}
        if not all(self._subject.undeclared_writes().values()):
            return {}
        roundings = {
            slot: self._rounding(ours)
            for slot, ours in self.answers.items()
            if slot not in self._blank and self._rule(slot) is None and not self._is_too_coarse(ours)
        }
        cleared = screening.clear(self._subject, roundings)
        if len(cleared) < len(roundings) == len(self.answers):
            return self._cleared_in_parts() or cleared
        return cleared

    def _cleared_in_parts(self) -> dict[str, Outcome]:
        """The worst outcome of each output, if every part of a huge call passes as a call of its own."""
        worst: dict[str, Outcome] = {}
        try:
            for part in self._subject.parts():
                found = type(self)(self._op, self._values, part, self._rules, as_recorded=False).outcomes()
                if found.keys() != self.answers.keys() or any(
                    o.failed or not o.ruling for o in found.values()
                ):
                    return {}
                worst |= {s: o for s, o in found.items() if s not in worst or o.error > worst[s].error}
        except CannotReplay:
            return {}
        return worst

    def outcomes(self) -> dict[str, Outcome]:
        """Judge every output, and what the op writes and leaves out."""
        wanted = [slot for slot in self.answers if not self._ignores(slot) and slot not in self._blank]
        found = {
            slot: Outcome(None, UNSPECIFIED if slot in self._blank else IGNORED) for slot in self.answers
        }
        if self.answers and not wanted:
            return found
        if spoiled := self._spoiled_by_backward():
            return spoiled
        if wanted and all(slot in self._cleared for slot in wanted):
            return found | {slot: self._cleared[slot] for slot in wanted}
        if misdrawn := self._misdrawn():
            return found | dict.fromkeys(wanted, misdrawn)
        undeclared_writes = {
            written_slot(slot): known for slot, known in self._subject.undeclared_writes().items()
        }
        unwanted = [slot for slot in undeclared_writes if slot in wanted and slot not in self._exact]
        if overwritten := [
            slot for slot in unwanted if not (undeclared_writes[slot] and self._only_rounded(slot))
        ]:
            return {slot: _overwritten(slot) for slot in overwritten}
        if not all(undeclared_writes.values()):
            raise CannotReplay(_NO_COPY)
        absent = [slot for slot in self._exact if slot not in self.answers and slot not in self._blank]
        for slot in absent:
            if (stand_in := self._stand_in(slot)) is not None:
                self.answers[slot] = stand_in
                wanted += [slot] * (not self._ignores(slot))
        found |= {slot: self._judge(slot) for slot in wanted}
        for slot in absent:
            if slot in found and found[slot].failed and not is_written_slot(slot):
                detail = f"it gives no {slot}, and the baseline does"
                found[slot] = Outcome(found[slot].ruling, detail, error=found[slot].error)
        if any(outcome.failed for outcome in found.values()):
            self._require_one_answer()
            self._require_fresh_inputs()
        return found

    def outcome(self, slot: str) -> Outcome:
        """Judge the elements of one output."""
        if slot not in self.answers or slot in self._blank:
            return Outcome(None, UNSPECIFIED)
        if not all(self._subject.undeclared_writes().values()):
            raise CannotReplay(_NO_COPY)
        found = self._cleared.get(slot) or self._judge(slot)
        if found.failed:
            self._require_one_answer()
            self._require_fresh_inputs()
        return found

    def limit(self, slot: str, needed: float) -> float:
        """How far from float64 another sound kernel can be. The experiments stop once that is ``needed``."""
        ours = self.answers[slot]
        exact = self._exact.get(slot)
        if exact is None or exact.shape != ours.shape:
            return 0.0
        rounding = self._rounding(ours)
        floats = self._floats(ours, exact, rounding)
        answers = self._sound(slot, rounding)
        while floats.limit < needed and (sound := next(answers, None)):
            if sound.source != SCALARS:  # a fault that float64 shares may hang on a scalar's very value
                floats.widen(sound)
        return floats.limit

    def is_confirmed(self, slot: str) -> bool:
        """Whether the float64 result is known to be right, since other code than the op's gives it."""
        try:
            other = self._subject.redo("other code").get(slot)
            exact = self._exact[slot]
        except CannotReplay:
            return False
        if other is None or other.shape != exact.shape:
            return False
        return norm(distance.gap(wide(other), wide(exact))) <= limits.NEGLIGIBLE * norm(
            distance.gap(wide(exact), 0.0)
        )

    def _misdrawn(self) -> Outcome | None:
        try:
            _ = self._exact
        except WrongDraws as fault:
            return Outcome(
                Ruling(passed=False, error=math.inf, limit=0.0, rule="its rate"), str(fault), error=math.inf
            )
        return None

    def _only_rounded(self, slot: str) -> bool:
        """instance_norm, for one, writes back the mean of several copies of its statistics."""
        ours = self.answers[slot]
        before = self._subject.arguments().get(argument_slot(slot))
        if before is None:  # the baseline was given zeros for it, and so shows no write of zeros
            return not ours.any()
        moved = distance.gap(wide(ours), wide(before))
        eps = eps_of(ours.dtype.name)
        return bool(eps and np.isfinite(ours).all() and (moved <= 4 * eps * np.abs(wide(before))).all())

    def _stand_in(self, slot: str) -> Array | None:
        """What it comes to that the op lacks an output; None if it is free to."""
        if is_written_slot(slot):
            return self._subject.arguments()[argument_slot(slot)]
        if is_gradient_slot(slot):  # unless this backward pass had no use for it
            missing = slot not in self._subject.redo("device")
            return np.zeros_like(self._subject.arguments()[forward_slot(slot)]) if missing else None
        # An argument that is returned counts as written, and a kernel's workspace is its own affair.
        free = (
            self._op.kernel
            or Trait.PRIVATE in traits_of(self._op.op)
            or any(is_written_slot(s) for s in self.answers)
        )
        return None if free or not self._subject.independent else np.zeros((0, 0), self._exact[slot].dtype)

    @cached_property
    def _changed_inputs(self) -> set[str]:
        return self._subject.changed_since(self._recorded) if self._op.phase == "backward" else set()

    def _spoiled_by_backward(self) -> dict[str, Outcome]:
        """Any op since the forward call may have changed an input; a rerun has to show that this did."""
        if self._op.kernel:  # it is checked right after it has run, with the inputs that it had
            return {}
        slots = self._subject.overwritten_by_backward() if self._changed_inputs else []
        self.answers |= {written_slot(slot): self._subject.arguments()[slot] for slot in slots}
        return {
            written_slot(s): _overwritten(written_slot(s))
            for s in slots
            if not self._ignores(written_slot(s))
        }

    def _require_fresh_inputs(self) -> None:
        """Backward is redone from the forward call's large inputs, of which no copies are kept."""
        for slot, array in self._subject.arguments().items():
            then = self._recorded[slot].summary if slot in self._changed_inputs else None
            if then is not None and then.digest != digest(flatten(array), self._recorded[slot].dtype):
                raise CannotReplay("one of its inputs has been overwritten since it was read")

    def _require_one_answer(self) -> None:
        op = self._op
        first = next(iter(self._subject.arguments().values()), None)
        if op.phase == "backward" and Trait.FREE_SIGN in traits_of(op.op):
            raise CannotReplay("its gradient depends on the free sign of its vectors")
        if Trait.LAYER_NORM in traits_of(op.op) and first is not None and first.shape[-1:] == (1,):
            raise CannotReplay("it normalises single elements, which leaves nothing but rounding")

    def _rule(self, slot: str) -> Rule | None:
        return self._rules.for_op(self._op, self.answers[slot].dtype.name)

    def _ignores(self, slot: str) -> bool:
        return self._rules.ignores(self._op, self.answers[slot].dtype.name)

    def _rounding(self, ours: Array) -> AllowedRounding:
        op = self._op
        dtype = ours.dtype.name
        eps = max(eps_of(dtype), eps_of(op.precision))
        # Under autocast and in fused attention, a float32 output can come from half arithmetic.
        results = [form.dtype for slot, form in self._forms.items() if slot.startswith("out")]
        narrow = max(results, key=eps_of, default=dtype)
        if Trait.ATTENTION in traits_of(op.op) or (op.autocast and self._may_be_cast_from(narrow, ours)):
            eps = max(eps, eps_of(narrow))
        given = self._subject.arguments().values()
        if "after.out" in self.answers and eps:  # it computes in the dtype of its inputs, and then casts
            eps = max(
                eps,
                min((eps_of(x.dtype.name) for x in given if x.dtype.name in FLOATS and x.ndim), default=0.0),
            )
        terms = limits.terms(given, ours)
        if Trait.HIDDEN_SUM in traits_of(op.op):
            terms = max([terms, *(size for array in given for size in array.shape)])
        return AllowedRounding(dtype, eps, terms, eps_of(op.precision), self._tail)

    def _may_be_cast_from(self, narrow: str, ours: Array) -> bool:
        """Whether an output may have been computed in a half type. Another device has its own cast lists."""
        if narrow not in FLOATS or ours.dtype.kind != "f":
            return False
        sample = ours.flat[:: 1 + 2 * (ours.size >> 12)]
        return self._subject.independent or np.array_equal(
            sample.astype(numpy_dtype(narrow)), sample, equal_nan=True
        )

    def _sound(self, slot: str, rounding: AllowedRounding) -> Answers:
        if self._margin.is_repeatable(self._exact, self._way):
            yield from self._margin.sound(slot, rounding)

    def _judge(self, slot: str) -> Outcome:
        ours = self.answers[slot]
        exact = self._exact.get(slot)
        if exact is None:
            return Outcome(None, UNSPECIFIED)
        if wrong := self._wrong_form(ours, exact):
            ruling = Ruling(passed=False, error=math.inf, limit=0.0, rule="its shape and dtype")
            return Outcome(ruling, wrong, error=math.inf, shape=exact.shape)
        rounding = self._rounding(ours)
        if rule := self._rule(slot):
            return self._by_rule(rule, slot, ours, exact, rounding)
        if lost := self._lost_update(slot, ours, exact, rounding):
            return lost
        if (
            rounding.dtype in FLOATS
            and (error := distance.within_rounding(ours, exact, rounding)) is not None
        ):
            return Outcome(
                Ruling(passed=True, error=error, limit=rounding.limit(error), rule="rounding"), error=error
            )
        outcome = self._closely(slot, ours, exact, rounding)
        if outcome.failed and (other := self._as_another_right_answer(ours, exact, rounding)):
            return other
        if outcome.failed and not self._margin.is_repeatable(self._exact, self._way):
            return replace(outcome, detail=NOISY, want=None)  # the reference is no right answer either
        return outcome

    def _wrong_form(self, ours: Array, exact: Array) -> str:
        if ours.shape != exact.shape:
            return f"its shape is {list(ours.shape)} and should be {list(exact.shape)}"
        coarser = exact.dtype == np.float64 and self._is_too_coarse(ours)
        if coarser or (ours.dtype.name in FLOATS) != (exact.dtype.name in FLOATS):
            return f"its dtype is {ours.dtype.name}, which its inputs do not call for"
        return ""

    def _is_too_coarse(self, ours: Array) -> bool:
        """Whether an output has a coarser dtype than every input, and nothing asked for that."""
        op = self._op
        if op.autocast or op.phase == "backward" or any(_DTYPE.search(str(v)) for v in op.arguments.values()):
            return False
        coarsest = max((eps_of(x.dtype.name) for x in self._subject.arguments().values()), default=0)
        return coarsest > 0 and eps_of(ours.dtype.name) > max(coarsest, eps_of("float32"))

    def _closely(self, slot: str, ours: Array, exact: Array, rounding: AllowedRounding) -> Outcome:
        sound = self._sound(slot, rounding)
        if rounding.dtype not in FLOATS:
            return judge_discrete(ours, exact, sound)
        return self._floats(ours, exact, rounding).judge(sound)

    def _floats(self, ours: Array, exact: Array, rounding: AllowedRounding) -> FloatOutput:
        got = wide(ours)
        want = distance.overflowed(wide(exact), got, rounding.dtype, self._subject.saturates)
        return FloatOutput(got, want, ours.shape, rounding)

    def _as_another_right_answer(
        self, ours: Array, exact: Array, rounding: AllowedRounding
    ) -> Outcome | None:
        first = next(iter(self._subject.arguments().values()), None)
        discrete = rounding.dtype not in FLOATS
        got, want = ambiguous_ops.canonical(self._op, first, ours, exact, discrete)
        if got is ours:
            return None
        if discrete:
            outcome = judge_discrete(got, want, iter(()))
        else:
            # Vectors of near-equal eigenvalues turn easily.
            free = Trait.FREE_SIGN in traits_of(self._op.op) and first is not None and ours.ndim == first.ndim
            loose = replace(rounding, declared=limits.ceiling(rounding.eps)) if free else rounding
            outcome = self._floats(got, want, loose).outcome()
        return None if outcome.failed else outcome

    def _lost_update(self, slot: str, ours: Array, exact: Array, rounding: AllowedRounding) -> Outcome | None:
        """An optimizer's step can weigh less than the rounding of the tensor that it goes into."""
        before = self._subject.arguments().get(argument_slot(slot)) if is_written_slot(slot) else None
        if before is None or ours.dtype.name not in FLOATS or Trait.OVERWRITES in traits_of(self._op.op):
            return None
        if before.shape != ours.shape:
            return None
        if not np.array_equal(before, ours):
            return self._wrong_update(slot, wide(before), wide(ours), wide(exact), rounding)
        (eps, tiny) = FLOATS[ours.dtype.name]
        want = wide(exact)
        step = eps * np.maximum(np.abs(want), tiny / eps)
        update = np.nan_to_num(np.abs(want - wide(ours)))
        if not (due := update > step).any():
            return None
        error = norm(update) / (norm(np.nan_to_num(want)) or 1.0)
        detail = f"it left its argument as it was, and should have changed {due.sum()} of {due.size} elements"
        ruling = Ruling(
            passed=False,
            error=float(due.mean()),
            limit=0.0,
            rule="its own update",
            metric="share of wrong elements",
        )
        return Outcome(
            ruling,
            detail,
            cause="kernel",
            error=error,
            want=want,
            limit=0.0,
            allowed=np.where(due, np.maximum(step, update / 2), np.inf),
        )

    def _wrong_update(
        self, slot: str, before: Array, ours: Array, exact: Array, rounding: AllowedRounding
    ) -> Outcome | None:
        """An op that is off by half of its own update is wrong, however small that is."""
        want = rounding.rounded(exact)
        update = distance.gap(want, before)
        off = norm(distance.gap(ours, want))
        limit = norm(update) / 2
        if off <= limit or np.count_nonzero(update) < _FEW_UPDATES:
            return None
        for answer in self._margin.of_own_steps(slot):
            limit = max(limit, distance.HALF_SLACK * norm(distance.gap(rounding.rounded(wide(answer)), want)))
        if off <= limit or not self._margin.is_repeatable(self._exact, self._way):
            return None
        size = norm(distance.gap(want, 0.0)) or 1.0
        ruling = Ruling(passed=False, error=off / size, limit=limit / size, rule="half of its own update")
        detail = f"it should change its argument by {norm(update) / size:.1e}"
        return Outcome(ruling, detail, cause="kernel", error=ruling.error, want=want, limit=ruling.limit)

    def _by_rule(
        self, rule: Rule, slot: str, ours: Array, exact: Array, rounding: AllowedRounding
    ) -> Outcome:
        got = wide(ours)
        want = wide(exact)
        if rounding.dtype in FLOATS:
            want = distance.overflowed(want, got, rounding.dtype, self._subject.saturates)
        rounded = wide(want.astype(flatten(ours).dtype))
        form = Value(rounding.dtype, ours.shape)
        needs_baseline = rule.is_bitwise or rule.limits.get("standard") in ("ulp", "benchmark")
        own = self._margin.own(slot) if needs_baseline else None
        baseline = rounded if own is None or own.shape != ours.shape else wide(own)
        want = baseline if rule.is_bitwise else want
        difference = exactly(got, want, form)
        ruling = rule_on_elements(rule, difference, form, got, want, baseline=baseline)
        limit = rule.limits.get("rel_l2", difference.error / 2 if math.isfinite(difference.error) else 1.0)
        return Outcome(
            ruling,
            "",
            cause="kernel",
            error=difference.error,
            want=None if ruling.passed else want,
            limit=float(limit),
        )


def _overwritten(slot: str) -> Outcome:
    detail = f"it overwrites its argument {argument_slot(slot)}, which the baseline leaves alone"
    return Outcome(
        Ruling(passed=False, error=math.inf, limit=0.0, rule="what the op may write"), detail, error=math.inf
    )
