"""Find the first step at which a loss, a gradient, an optimizer's state or a parameter departs."""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Container, Iterable
from dataclasses import dataclass

from pytest_msprobe.judge import limits
from pytest_msprobe.judge.codes import Cause, Status
from pytest_msprobe.judge.findings import Findings, rule_on_summaries
from pytest_msprobe.judge.limits import Ruling
from pytest_msprobe.judge.measure import Difference, measure_difference
from pytest_msprobe.judge.rules import NEED_ELEMENTS, Rule, RuleBook
from pytest_msprobe.judge.verdict import Finding, Row, Verdict
from pytest_msprobe.tools.golden.history import symptoms, updates
from pytest_msprobe.tools.golden.history.limits import ModelTraits, Sides, TrainingLimits
from pytest_msprobe.tools.golden.history.pairing import align_first_steps
from pytest_msprobe.trace.dtypes import EPS32, FLOATS
from pytest_msprobe.trace.history import (
    FIRST_FORMAT_WITH_UPDATES,
    GRADIENT,
    STATE,
    VALUE,
    has_named_optimizer,
    norm_of,
    summary_of,
)
from pytest_msprobe.trace.records import Kind, Op, Scope, Trace, Value

_AUTOMATIC_RULE = "rounding, and how far the runs had drifted apart"
_FORWARD_DIFFERS = "the forward pass or its data differ, and no earlier step accounts for that"
# Halving a tensor is a typical fault. Where a relative error this large would pass, the report says so.
_GROSS_ERROR = 0.5
# A skipped update is named only if the gradient's relative error is below this. With a gradient that is
# further off, a much smaller update may be the right one.
_AGREEING_GRADIENT_ERROR = 0.25


@dataclass(frozen=True)
class _Comparison:
    """One tensor of the history to judge. One side is None if only the other run has the tensor."""

    op: Op  # stands for the tensor in the report, and in the user's rules
    ours: Value | None
    theirs: Value | None
    allowed: float  # the automatic limit, as an absolute L2 distance
    detail: str  # what the report says if it fails
    symptom: symptoms.Symptom | None = None  # a pattern in the difference, which fails it whatever the limit
    update: Difference | None = None  # for a parameter, the error of its change, which is what gets judged


class HistoryJudge:
    """Judges a training run's losses, gradients and updates against the golden's, step by step.

    ``judged_by_ops`` holds the steps in which every op is judged too. If the first step is among them, its
    limits here fail nothing, since those on its ops are sharper.
    """

    def __init__(
        self, actual: Trace, golden: Trace, rules: RuleBook, *, judged_by_ops: Container[int]
    ) -> None:
        assert actual.history is not None and golden.history is not None
        self._ours, self._theirs, self._early_updates = align_first_steps(actual.history, golden.history)
        self._has_update_records = min(actual.version, golden.version) >= FIRST_FORMAT_WITH_UPDATES
        self._ours_is_named = has_named_optimizer(actual.history)
        self._theirs_is_named = has_named_optimizer(golden.history)
        self._traits = ModelTraits.of(golden, golden.history)
        self._rules = rules
        self._limits = TrainingLimits(self._traits)
        self._bitwise = golden.options.get("store") == "checksum"
        self._same_machine = actual.environment == golden.environment
        # By module, the location of its first op.
        self._locations = {op.scope.module: op.location for op in reversed(golden.ops) if op.scope.module}
        self._defers_to_ops = self._theirs[0].step + 1 in judged_by_ops
        self._all_identical = True  # whether every tensor so far has had the golden's bits
        self._optimizer_differs = False
        self._loose_steps: list[int] = []  # those at which most gradients could be grossly wrong and pass
        self._missing_state: dict[str, None] = {}  # an ordered set of the state's keys
        self._findings = Findings()
        # The findings that name the mistake itself, such as a changed setting, and so say more than an op.
        self.diagnosed: list[Finding] = []

    def judge(self) -> Verdict:
        """Judge the initial weights, and then each step in the order in which it computes its tensors."""
        steps: list[Sides] = list(zip(self._ours, self._theirs, strict=False))
        if self._early_updates:
            first = self._early_updates[0]
            self._blame_optimizer(updates.one_sided_finding(first.op, in_golden=first.in_golden))
        self._judge_initial_state(steps[0])
        for before, now in itertools.pairwise(steps):
            same_kernels = self._has_same_kernels(now, is_first_step=before is steps[0])
            self._limits.begin_step(now, before, same_kernels=same_kernels)
            self._judge_settings(now, before)
            self._judge_loss(now)
            self._judge_buffers(now)
            self._judge_gradients(now, before)
            self._judge_parameters(now, before)
            self._limits.end_step()
            self._defers_to_ops = False
        if not self._findings.faults:
            self._judge_step_count()
        if not self._findings.faults:
            self._note_weak_spots()
        return self._findings.verdict

    def _has_same_kernels(self, now: Sides, *, is_first_step: bool) -> bool:
        """Whether the bits so far show that this run rounds exactly as the golden did."""
        if not self._all_identical:
            return False
        if self._traits.eps > EPS32 and not self._same_machine:
            return False  # Rounding to a half type can hide other kernels for a while.
        if not is_first_step:
            return True
        # Equal initial weights say nothing about kernels. It takes a real gradient with the same bits.
        ours, theirs = (side.gradients() for side in now)
        return any(
            golden.size > 1 and norm_of(golden) and name in ours and ours[name].content == golden.content
            for name, golden in theirs.items()
        )

    def _judge_initial_state(self, start: Sides) -> None:
        """Judge the parameters, buffers and optimizer state from before the first step."""
        defers_to_ops = self._defers_to_ops
        # Without optimizer=, a history begins after some ops have run, which may have made these tensors.
        if self._ours_is_named and self._theirs_is_named:
            self._defers_to_ops = False
        earlier_faults = len(self._findings.faults)
        for category in ("parameter", "buffer"):
            for name, record in start[1].of(category).items():
                for slot in record.outputs:
                    ours, theirs = (side.get(category, name, slot) for side in start)
                    if ours and theirs:
                        op = self._op_for(start, category, name, slot)
                        op.name = f"{op.name}.initial"
                        allowed = limits.for_inputs(limits.original_dtype(ours, theirs)) * norm_of(theirs)
                        self._judge_tensor(
                            _Comparison(op, ours, theirs, allowed, "it differs before the first step")
                        )
        for finding in self._findings.faults[earlier_faults:]:
            finding.cause = "parameters"
        self._defers_to_ops = defers_to_ops

    def _judge_settings(self, now: Sides, before: Sides) -> None:
        """Check that the same optimizers have updated in this step, with the same settings."""
        by_parameter = self._can_pair_updates(now)
        pairs = updates.pair_by_parameter(*now) if by_parameter else updates.pair_by_position(*now)
        for pair in pairs:
            if pair.ours is None or pair.theirs is None:
                update = pair.ours or pair.theirs
                assert update is not None
                self._blame_optimizer(updates.one_sided_finding(update, in_golden=pair.ours is None))
            elif by_parameter and pair.has_other_class and not _updates_agree(pair.parameters, now, before):
                self._blame_optimizer(updates.other_class_finding(pair))
            elif finding := updates.changed_settings_finding(pair, self._limits.inherited):
                self._blame_optimizer(finding)

    def _can_pair_updates(self, now: Sides) -> bool:
        """Whether this step's update records can be compared. If not, its optimizer records are."""
        ours, theirs = now
        if not self._has_update_records or not (ours.updates or theirs.updates):
            return False
        if ours.updates and theirs.updates:
            return True
        # Compiled code hides its updates, but an optimizer that was named still shows its settings.
        return not (self._theirs_is_named if ours.updates else self._ours_is_named)

    def _judge_loss(self, now: Sides) -> None:
        for name in {**now[1].of("loss"), **now[0].of("loss")}:
            ours, theirs = (side.get("loss", name) for side in now)
            allowed = self._limits.for_loss(theirs) if theirs else 0.0
            op = self._op_for(now, "loss", name, VALUE)
            self._judge_tensor(_Comparison(op, ours, theirs, allowed, _FORWARD_DIFFERS))

    def _judge_buffers(self, now: Sides) -> None:
        for name in now[1].of("buffer"):
            ours, theirs = (side.get("buffer", name) for side in now)
            if ours and theirs:  # A buffer may be a cache, which comes and goes.
                op = self._op_for(now, "buffer", name, VALUE)
                allowed = self._limits.for_buffer(name, theirs)
                self._judge_tensor(_Comparison(op, ours, theirs, allowed, _FORWARD_DIFFERS))

    def _judge_gradients(self, now: Sides, before: Sides) -> None:
        """Judge the gradients from the last parameter to the first, as the backward pass mostly goes."""
        ours, theirs = (side.gradients() for side in now)
        detail = "no earlier step accounts for it"
        is_loose = []
        for name in reversed({**theirs, **ours}):
            actual = ours.get(name)
            golden = theirs.get(name)
            allowed = 0.0
            symptom = None
            if actual and golden:
                allowed = self._limits.for_gradient(name, golden)
                is_loose.append(allowed / (norm_of(golden) or math.inf) > _GROSS_ERROR)
                tight = self._limits.for_gradient(name, golden, has_symptom=True)
                symptom = _gradient_symptom(name, actual, golden, before, tight)
                if symptom:
                    allowed = tight
            elif self._may_be_one_sided(actual or theirs[name], now):
                continue
            op = self._op_for(now, "parameter", name, GRADIENT)
            self._judge_tensor(_Comparison(op, actual, golden, allowed, detail, symptom))
            detail = f"no earlier step accounts for it; {name}.grad still agrees"
        if self._findings.faults and self._findings.faults[0].op.scope.step == now[0].step:
            pairs = {name: (ours[name], theirs[name]) for name in reversed(theirs) if name in ours}
            self._explain_gradients(pairs)
        if sum(is_loose) > len(is_loose) / 2 and not self._all_identical:
            self._loose_steps.append(now[0].step)

    def _may_be_one_sided(self, gradient: Value, now: Sides) -> bool:
        """Whether it is no fault that only one run has this gradient."""
        if not norm_of(gradient):  # A gradient of zeros has the effect of none.
            return True
        # An older format has only the gradients of the optimizers that were named.
        return not self._has_update_records and len(now[0].of("optimizer")) != len(now[1].of("optimizer"))

    def _explain_gradients(self, pairs: dict[str, tuple[Value, Value]]) -> None:
        """Improve the first finding with what all the step's gradients show.

        The first gradient to fail may be too small to show a symptom, or may only be scaled by clipping.
        """
        faults = self._findings.faults
        if (faults[0].op.op, faults[0].cause) != ("grad", "training"):
            return
        if len(self.diagnosed) >= min(2, len(faults)):  # Two gradients with a symptom speak for all.
            faults[0].detail = self.diagnosed[0].detail
            self.diagnosed.append(faults[0])
            return
        clipping = symptoms.find_clipping(pairs)
        if clipping is None:
            return
        unexplained = [f for f in faults if f.op.name.removesuffix(".grad") not in clipping.only_scaled]
        if unexplained:
            faults[:] = unexplained
            example = next(name for name in pairs if name in clipping.only_scaled)
            faults[0].detail = (
                f"it is the first that clipping does not account for, which makes {example}.grad "
                f"{clipping.factor:.4g} times the golden's"
            )

    def _judge_parameters(self, now: Sides, before: Sides) -> None:
        """Judge each parameter's optimizer state, and then its update."""
        detail = "the optimizer makes another update from a gradient that agrees"
        if self._optimizer_differs:
            detail += "; its settings are not the golden's"
        for name in now[1].of("parameter"):
            ours, theirs = (side.get("parameter", name) for side in now)
            if theirs is None:
                continue
            difference = None
            symptom = None
            if update := updates.measure_update(name, now, before):
                difference = update.difference
                allowed = self._limits.for_update(name, theirs, difference)
                gradient_agrees = self._limits.gradient_error(name) < _AGREEING_GRADIENT_ERROR
                if gradient_agrees and not self._optimizer_differs:
                    symptom = symptoms.in_update(update.our_norm, update.golden_norm, theirs)
            else:
                allowed = limits.for_inputs(theirs.dtype) * norm_of(theirs)
            if ours:
                self._judge_optimizer_state(name, now)
            op = self._op_for(now, "parameter", name, VALUE)
            self._judge_tensor(_Comparison(op, ours, theirs, allowed, detail, symptom, difference))

    def _judge_optimizer_state(self, name: str, now: Sides) -> None:
        for slot in now[1].of("parameter")[name].outputs:
            if not slot.startswith(STATE):
                continue
            ours, theirs = (side.get("parameter", name, slot) for side in now)
            if ours and theirs and ours.shape == theirs.shape:
                op = self._op_for(now, "parameter", name, slot)
                allowed = self._limits.for_state(name, slot, theirs)
                self._judge_tensor(_Comparison(op, ours, theirs, allowed, "its gradient agrees"))
            else:
                self._missing_state[slot.removeprefix(STATE)] = None

    def _judge_step_count(self) -> None:
        """Blame the first step that only one of the runs has."""
        ours = len(self._ours) - 1
        theirs = len(self._theirs) - 1
        if ours == theirs:
            return
        extra = max(self._ours, self._theirs, key=len)[min(ours, theirs) + 1]
        optimizer = next(iter(extra.of("optimizer").values()))
        detail = f"this run has {ours} steps and the golden {theirs}"
        finding = Finding(updates.as_call(optimizer), "structure", detail, position=0)
        finding.headline = f"only one of this run and the golden has step {extra.step}"
        self._blame_unless_downstream(finding)

    def _note_weak_spots(self) -> None:
        """Tell the user of a run that passes which faults could have gone unnoticed."""
        if self._loose_steps:
            self._findings.notes.append(
                f"rounding has grown so far that at {len(self._loose_steps)} of {len(self._ours) - 1} steps, "
                f"the first being {self._loose_steps[0]}, most gradients could be off by half and pass; "
                "train for fewer steps, or watch those with steps= or msprobe.shadow"
            )
        if self._missing_state:
            self._findings.notes.append(
                f"not compared: the optimizer's {', '.join(self._missing_state)}, which this run lacks"
            )

    def _op_for(self, now: Sides, category: str, name: str, slot: str) -> Op:
        """Make the op that stands for one tensor of the history."""
        record = now[0].of(category).get(name) or now[1].of(category)[name]
        first_step = self._ours[0].step + 1  # The initial state is reported as part of the first step.
        scope = Scope(record.scope.module, step=max(now[0].step, first_step))
        if slot == GRADIENT:
            location = self._locations.get(scope.module, record.location)
            return Op(f"{name}.grad", "grad", scope, kind="gradient", phase="backward", location=location)
        title = name if slot == VALUE else f"{name}.{slot.removeprefix(STATE)}"
        kind: Kind = "save" if category == "loss" else "state"
        return Op(title, "loss" if category == "loss" else "state", scope, kind, location=record.location)

    def _judge_tensor(self, comparison: _Comparison) -> None:
        """Judge one tensor: add its row to the table, and a finding if it is at fault."""
        op = comparison.op
        value = comparison.ours or comparison.theirs
        assert value is not None
        row = Row(op, "grad" if op.op == "grad" else VALUE, value, status="passed")
        rule = self._rules.for_op(op, value.dtype)
        if rule and rule.ignores:
            row.status = "ignored"
        elif comparison.theirs is None:
            row.status = self._blame_unless_downstream(
                Finding(op, "structure", "the golden has none", position=0)
            )
        elif comparison.ours is None:
            detail = "the golden has this and this run does not"
            row.status = self._blame_unless_downstream(Finding(op, "structure", detail, position=0))
        else:
            self._judge_numbers(comparison, comparison.theirs, rule, row)
        self._findings.rows.append(row)

    def _judge_numbers(self, comparison: _Comparison, golden: Value, rule: Rule | None, row: Row) -> None:
        """Measure a tensor that both runs have, and fill in its row."""
        whole = measure_difference(
            row.value, golden
        )  # the difference of the tensor itself, and not of its update
        assert whole is not None
        self._all_identical &= whole.identical
        if (
            whole.mismatch == "non-finite"
            and summary_of(row.value).nonfinite
            and summary_of(golden).nonfinite
        ):
            row.status = "not compared"  # Both runs have overflowed, as at a step that a loss scaler skips.
            return
        difference = whole
        if comparison.update and not whole.identical and not whole.mismatch:
            difference = comparison.update
            row.slot = "update"
        limit = 0.0
        if golden.dtype in FLOATS and not whole.identical:
            limit = comparison.allowed / difference.scale
        if rule and _replaces_automatic_limit(rule):
            difference = whole
            ruling = rule_on_summaries(rule, whole, golden)
        elif self._bitwise:
            ruling = Ruling(passed=whole.identical, error=whole.error, limit=0.0, rule="store='checksum'")
        else:
            ruling = _automatic_ruling(difference, limit, whole, rule, comparison.symptom)
        row.difference = difference
        row.ruling = ruling
        row.status = self._decide_status(comparison, row, ruling, whole)
        if row.status == "passed" and limit >= 1 and difference.error > _GROSS_ERROR:
            row.status = "not compared"  # A limit of 1 would pass a tensor of zeros, so it proves nothing.

    def _decide_status(self, comparison: _Comparison, row: Row, ruling: Ruling, whole: Difference) -> Status:
        """Return a tensor's status, and blame it if it has failed and nothing earlier accounts for that."""
        faults = self._findings.faults
        if faults and faults[0].op.scope.step < row.op.scope.step:
            return "passed" if whole.identical else "downstream"
        if ruling.passed:
            return "passed"
        if self._defers_to_ops and not comparison.symptom and not whole.mismatch:
            return "not compared"
        return self._blame_tensor(comparison, row, ruling, has_mismatch=bool(whole.mismatch))

    def _blame_tensor(
        self, comparison: _Comparison, row: Row, ruling: Ruling, *, has_mismatch: bool
    ) -> Status:
        """Record the finding for a tensor that has failed, and return its status."""
        symptom = comparison.symptom
        cause: Cause = "training"
        if has_mismatch:
            cause = "non-finite" if summary_of(row.value).nonfinite else "structure"
        fails_only_by_symptom = symptom is not None and ruling.error <= ruling.limit
        finding = Finding(
            row.op,
            cause,
            symptom.detail if symptom else comparison.detail,
            position=0,
            value=row.value,
            slot=row.slot,
            ruling=None if fails_only_by_symptom else ruling,
            golden=comparison.theirs,
        )
        return self._blame_unless_downstream(
            finding, is_diagnosed=symptom is not None and symptom.names_the_mistake
        )

    def _blame_optimizer(self, finding: Finding) -> None:
        """Record a fault of an optimizer, unless it is blamed already or a rule ignores it."""
        self._optimizer_differs = True
        is_blamed = any(other.op.name == finding.op.name for other in self._findings.faults)
        if not is_blamed and not updates.is_ignored(finding.op, self._rules):
            self._blame_unless_downstream(finding, is_diagnosed=True)

    def _blame_unless_downstream(self, finding: Finding, *, is_diagnosed: bool = False) -> Status:
        """Record a fault if it has the first one's step, op and cause. Otherwise it is downstream."""
        status = self._findings.blame_if_like_first(finding, lambda f: (f.op.scope.step, f.op.op, f.cause))
        if status == "failed":
            finding.headline = finding.headline or (
                f"{finding.op.name} is the first to depart from the golden, at step {finding.op.scope.step}"
            )
            if is_diagnosed:
                self.diagnosed.append(finding)
        return status


def _replaces_automatic_limit(rule: Rule) -> bool:
    """Whether a user's rule selects this tensor by ``op``, and has limits that summaries can answer."""
    return "op" in rule.selectors and not rule.limits.keys() & NEED_ELEMENTS


def _automatic_ruling(
    difference: Difference,
    limit: float,
    whole: Difference,
    rule: Rule | None,
    symptom: symptoms.Symptom | None,
) -> Ruling:
    """Hold a difference to its automatic limit. A broader rule, such as a module's, can only widen that."""
    passed = difference.error <= limit
    if rule and whole.error <= rule.limits.get("rel_l2", rule.limits.get("rtol", 0.0)):
        passed = True
    return Ruling(passed=passed and not symptom, error=difference.error, limit=limit, rule=_AUTOMATIC_RULE)


def _gradient_symptom(
    name: str, ours: Value, golden: Value, before: Sides, allowed: float
) -> symptoms.Symptom | None:
    """Look for a pattern in a gradient's error, if that is more than ``allowed``."""
    difference = measure_difference(ours, golden)
    if difference and not difference.mismatch and difference.distance > allowed:
        return symptoms.in_gradient(ours, golden, before[0].get("parameter", name, GRADIENT), before[0].step)
    return None


def _updates_agree(parameters: Iterable[str], now: Sides, before: Sides) -> bool:
    """Whether the two runs have changed most of these parameters alike."""
    measured = (updates.measure_update(name, now, before) for name in parameters)
    errors = [update.difference.error for update in measured if update]
    return bool(errors) and statistics.median_high(errors) <= limits.output_drift_ceiling(EPS32)
