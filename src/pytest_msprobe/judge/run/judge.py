"""The judge: takes the ops of a run one at a time, pairs them with the golden's, and asks three questions.

Is each op right on its own inputs? That is judged here, and one that is not fails at once. Is it the same
program? See ``changes``. Did the results change? See ``results``.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping

from msgspec.structs import replace

from pytest_msprobe.judge import limits
from pytest_msprobe.judge.call.flat_replay import FlatReplay
from pytest_msprobe.judge.codes import Status
from pytest_msprobe.judge.findings import Findings
from pytest_msprobe.judge.limits import Ruling
from pytest_msprobe.judge.measure import Difference
from pytest_msprobe.judge.rules import Rule, RuleBook
from pytest_msprobe.judge.run.agreement import Agreement
from pytest_msprobe.judge.run.align import Aligner
from pytest_msprobe.judge.run.blame import CauseFinder
from pytest_msprobe.judge.run.changes import Changes, status_of
from pytest_msprobe.judge.run.collectives import total_norm
from pytest_msprobe.judge.run.edits import Edit, Edits
from pytest_msprobe.judge.run.error_tracker import ErrorState, ErrorTracker, merge
from pytest_msprobe.judge.run.own_inputs import OwnInputsCheck
from pytest_msprobe.judge.run.pair import OpPair
from pytest_msprobe.judge.run.partners import Partners
from pytest_msprobe.judge.run.results import ResultJudge
from pytest_msprobe.judge.run.rounding import RoundingEstimator
from pytest_msprobe.judge.verdict import Finding, PendingCollective, RankContribution, Row
from pytest_msprobe.trace.records import Array, Op, Trace, Value
from pytest_msprobe.trace.slots import argument_slot, is_written_slot

LOOKS_AFTER_FAULT = 24  # at ops that inherit from a fault or a change, since reruns are slow
_INHERITED = "the error inherited from its inputs"


class RunJudge:
    """Judges a run against its golden: pairs the ops, and holds each to the error of its inputs."""

    _tracker_type = ErrorTracker
    _blame_type = CauseFinder
    _same_framework = True

    def __init__(
        self,
        actual: Trace,
        golden: Trace,
        rules: RuleBook,
        *,
        any_dtype: bool = False,
        rewritten: bool = False,
        counts: Callable[[str], bool] = lambda slot: True,
    ) -> None:
        self.actual = actual
        self.golden = golden
        self.findings = Findings()
        self.verdict = self.findings.verdict  # so far
        self.tracker = self._tracker_type(actual, golden, any_dtype)
        self.aligner = Aligner(golden)
        self.rounding = RoundingEstimator(self.tracker)
        self._edits = Edits(self.tracker, self.aligner, self.rounding)
        self.agreement = Agreement(self.tracker, self.rounding, self._edits if self._same_framework else None)
        self._blame = self._blame_type(self.tracker, self.rounding, self._edits, self.agreement)
        self.changes = Changes(self.findings, self.tracker, self.agreement, self._blame, rules)
        self.results = ResultJudge(self.findings, self.tracker, self.agreement, self.changes, rules, counts)
        self._partners = Partners(self.tracker, self.aligner, self.agreement, rewritten=rewritten)
        self.respelled: list[Op] = []  # other arguments, the same result
        self.met: dict[tuple[int, str], tuple[int, str]] = {}  # the golden's record and slot by the run's
        self.rewritten = rewritten
        self._rules = rules
        self._late_looks = 0

    def feed(
        self, index: int, witness: FlatReplay | None = None, arrays: Mapping[int, Array] | None = None
    ) -> None:
        """Judge the next op. ``arrays`` has the elements of its values, where they are at hand."""
        op = self.actual.ops[index]
        tracker = self.tracker
        tracker.arrays = arrays or {}
        tracker.actual.note(index)
        tracker.trained |= op.phase == "backward"
        self.rounding.remember(index, witness)
        partner = self._partners.pick(op, can_rerun=witness is not None)
        if partner is not None:
            self.aligner.pair(index, op, partner)
        if op.kind != "op":
            self._judge_record(index, op, partner)
        elif partner is not None:
            self._judge_op(index, self.golden.ops[partner], witness)
        else:
            tracker.inherit(op, paired=False)
            if witness is not None and not self.findings.faults and not tracker.any_dtype:
                self._check_unpaired(index, witness)
            for slot in op.outputs:
                self._unmatched(op, slot)
        if op.kind == "op" and all(tracker.standing(value).measured for value in op.outputs.values()):
            self.rounding.release(index)
        if op.collective:
            given = merge(map(tracker.standing, op.inputs.values()))
            norm = total_norm([self.actual.values[value] for value in op.inputs.values()])
            share = RankContribution(given.error, norm, given.wrong or partner is None, given.diverged)
            self.verdict.shares[op.collective.key] = share
        tracker.arrays = {}

    def _check_unpaired(self, index: int, witness: FlatReplay) -> None:
        """An op with no partner is checked on its own inputs. Its fault counts if it reaches a result."""
        op = self.actual.ops[index]
        own = OwnInputsCheck(index, self.actual, witness)
        for slot, value in op.outputs.items():
            if self._rule(op, self.actual.values[value]):
                continue
            if finding := own.fault(slot):
                witness.inputs()  # for the repro
                self.tracker.mark(value, self.changes.suspend(Edit(finding)))
            elif outcome := own.outcome(slot):
                self.rounding.own_errors[value] = outcome.error

    def ignores_every_op(self) -> bool:
        outputs = [(op, v) for op in self.actual.ops if op.kind == "op" for v in op.outputs.values()]
        ignored = (self._rules.ignores(op, self.actual.values[value].dtype) for op, value in outputs)
        return bool(outputs) and all(ignored)

    def _unmatched(self, op: Op, slot: str) -> None:
        value = op.outputs[slot]
        status: Status = "downstream" if self.tracker.standing(value).wrong else "not compared"
        self.findings.rows.append(Row(op, slot, self.actual.values[value], status=status))

    def _rule(self, op: Op, value: Value) -> Rule | None:
        return self._rules.for_op(op, value.dtype)

    def _judge_record(self, index: int, op: Op, partner: int | None) -> None:
        slots = {} if partner is None else self._partners.slots(op, self.golden.ops[partner])
        for slot, ours in op.outputs.items():
            if partner is None or slot not in slots:
                self._unmatched(op, slot)
                continue
            old = self.golden.ops[partner]
            other = slots[slot]
            if op.kind == old.kind == "module" and not self._partners.must_agree(
                op, slot, old.outputs[other]
            ):
                self._blame.misplaced.setdefault((ours, old.outputs[other]), index)
                self._unmatched(op, slot)
                continue
            self.met[index, slot] = partner, other
            counted = (
                (op.counted[slot], old.counted[other])
                if slot in op.counted and other in old.counted
                else None
            )
            self.results.observe(index, slot, ours, old.outputs[other], counted)

    def _admit(self, index: int, slot: str, ours: int, theirs: int) -> None:
        """Measure an input that this pair of ops is the first to share."""
        tracker = self.tracker
        op = self.actual.ops[index]
        value = self.actual.values[ours]
        standing = tracker.standing(ours)
        difference = tracker.difference(ours, theirs)
        if difference is None or not self._partners.from_outside(ours, theirs):
            if self._same_framework:
                self.changes.meet(index, ours, theirs)
            else:
                tracker.settle(ours, theirs, standing)
            return
        ruling = self.agreement.assess(ours, theirs)
        rule = self._rule(op, value)
        status: Status = "passed"
        if ruling.passed:
            pass
        elif self.agreement.rule_accepts(rule, ours, theirs):
            standing = replace(standing, excused=True, obscured=True)
            tracker.ruled = True
        elif (tracker.forked and not value.name) or self._is_trained(op, value, difference):
            status = "not compared"
            standing = replace(standing, excused=True)
        elif self.findings.faults and not value.name:  # it may have been computed from a wrong result
            status = "downstream"
            standing = replace(standing, faulty=True)
        else:
            finding = dataclasses.replace(self._edits.outside(index, ours, theirs), ruling=ruling, slot=slot)
            status, standing = self.changes.charge(Edit(finding), standing)
        self.findings.rows.append(
            Row(op, f"input.{slot}", value, status=status, difference=difference, ruling=ruling)
        )
        tracker.settle(ours, theirs, standing)

    def _is_trained(self, op: Op, value: Value, difference: Difference) -> bool:
        """Whether unwatched steps account for it. If there is a course, that judges what they left."""
        options = self.golden.options
        unwatched = value.origin == "unwatched"
        later = op.scope.step > self.golden.first_step
        followed = self.golden.course is not None and self.actual.course is not None
        if followed and later:
            return (bool(value.name) or unwatched) and not difference.mismatch
        # Moments and biases are filled from gradients that may be nothing but rounding, and a running mean
        # follows such a bias. Its kernel writes it without a trace, so it still counts as a buffer.
        if value.summary is None or value.summary.nonfinite is not None:
            return False
        if not value.name:
            return unwatched and bool(options.get("steps"))
        written = unwatched or (value.origin == "buffer" and later and bool(options.get("steps")))
        small = not difference.mismatch and difference.distance <= limits.NOISY_STEPS * value.size**0.5
        return written and (followed or later) and len(value.shape) < 2 and small

    def _judge_op(self, index: int, golden: Op, witness: FlatReplay | None) -> None:
        tracker = self.tracker
        op = self.actual.ops[index]
        pairs = {slot: (ours, golden.inputs[slot]) for slot, ours in op.inputs.items()}
        for slot, pair in pairs.items():
            if pair not in tracker.paired:
                self._admit(index, slot, *pair)
        changes, drift = tracker.changes(op, golden)
        standings = {slot: tracker.standing(value) for slot, value in op.inputs.items()}
        if changes and op.phase == "forward":
            self.respelled.append(op)
        settled = tracker.paired.issuperset(pairs.values())
        tracker.inherit(op, paired=settled)
        call = OpPair(tracker, index, golden, witness, standings, drift)
        for slot in {**op.outputs, **golden.outputs}:
            # An argument that only one side wrote is compared with the other side's, untouched.
            untouched = argument_slot(slot) if is_written_slot(slot) else ""
            now, then = (side.outputs.get(slot, side.inputs.get(untouched)) for side in (op, golden))
            if now is not None and then is not None:
                self._judge_output(call, slot, now, then, settled=settled)
            elif now is not None:
                self._unmatched(op, slot)

    def _judge_output(self, call: OpPair, slot: str, ours: int, theirs: int, *, settled: bool) -> None:
        tracker = self.tracker
        op = call.op
        value = self.actual.values[ours]
        difference = tracker.difference(ours, theirs)
        inherited = call.inherited(slot)
        if difference is None:
            tracker.settle(ours, theirs, inherited)
            self.findings.rows.append(Row(op, slot, value, status=tracker.unmeasured_status))
            return
        rule = self._rule(op, value)
        if op.collective and not rule and not difference.identical:
            self._await(call, slot, ours, theirs, difference)
            return
        gate = limits.gate(inherited.error, value.dtype)
        peak_gate = limits.GAIN * max(inherited.peak, 4 * limits.gate(0, value.dtype))
        suspect = difference.error > gate or difference.peak > peak_gate
        # These are not the op's alone to answer for, but that of all ops since the last measured values.
        shared = not settled or inherited.unpaired or bool(inherited.padded)
        shared = shared or (suspect and call.has_unmeasured_input)
        vanishing = inherited.changes and inherited.error > 8 * difference.error
        status: Status = "passed"
        ruling = None
        if difference.identical and not rule:
            tracker.settle(ours, theirs, inherited, op.phase)
            ruling = Ruling(passed=True, error=0.0, limit=gate, rule=_INHERITED)
        elif not rule and (fault := self._own_fault(call, slot, theirs, difference, gate)):
            status = self._charge(call, fault, ours, theirs, inherited)
            ruling = fault.ruling
        elif not inherited.faulty and (vanishing or (shared and (not rule or inherited.padded))):
            status, ruling = self.changes.meet(call.index, ours, theirs)
        elif suspect and not inherited.wrong and self.changes.has_seen_enough(int(bool(rule))):
            status = "not compared"
            tracker.settle(ours, theirs, replace(inherited, faulty=True), op.phase)
        else:
            status, ruling = self._judge_kernel(call, slot, ours, theirs, rule, suspect=suspect)
        verified = call.own is not None and call.own.has_passed(slot)
        self.findings.rows.append(
            Row(
                op,
                slot,
                value,
                status=status,
                difference=difference,
                ruling=ruling,
                input_error=inherited.error,
                verified=verified,
            )
        )

    def _own_fault(
        self, call: OpPair, slot: str, theirs: int, difference: Difference, gate: float
    ) -> Finding | None:
        """Check an op on its own inputs, unless the verdict is in and the op is no suspect."""
        if self.findings.faults:
            if difference.error <= gate or self.changes.has_seen_enough():
                return None
            if call.inherited(slot).wrong and not self._worth_a_late_look(difference, gate):
                return None
        elif self.tracker.any_dtype and difference.error <= gate:  # a shadow check runs beside this one
            return None
        return call.own_fault(slot, theirs, difference)

    def _charge(self, call: OpPair, finding: Finding, ours: int, theirs: int, standing: ErrorState) -> Status:
        """Hold a finding against an output, and return its status."""
        status, standing = self.changes.charge(Edit(finding), standing)
        self.tracker.settle(ours, theirs, standing, call.op.phase)
        is_same_call = status == "downstream" and finding.op.name == self.findings.faults[-1].op.name
        return "failed" if is_same_call else status

    def _judge_kernel(
        self, call: OpPair, slot: str, ours: int, theirs: int, rule: Rule | None, *, suspect: bool
    ) -> tuple[Status, Ruling]:
        """Judge an output of an op whose inputs have all been measured."""
        difference = self.tracker.difference(ours, theirs)
        inherited = call.inherited(slot)
        assert difference is not None
        gate = limits.gate(inherited.error, self.actual.values[ours].dtype)
        ruling = Ruling(passed=True, error=difference.error, limit=gate, rule=_INHERITED)
        outcome = None
        ignored = rule is not None and rule.ignores
        if rule and not ignored:
            ruling = self.agreement.assess_by_rule(rule, ours, theirs, difference)
        elif suspect and not rule and not inherited.wrong:
            outcome = call.examine(slot, theirs, difference)
            ruling = outcome.ruling or ruling
        jumped = rule is not None or inherited.diverged or difference.error > limits.ceiling(inherited.eps)
        standing = replace(inherited, excused=inherited.excused or (suspect and jumped))
        self.tracker.ruled |= suspect and rule is not None
        status: Status
        if ignored:
            status = "ignored"
        elif inherited.wrong and not difference.identical:
            status = "downstream"
        elif ruling.passed:
            status = status_of(ruling) if outcome else "passed"
            if outcome and outcome.detail:
                self.findings.note(f"{call.op.op} ({call.op.phase}): {outcome.detail}")
        elif inherited.diverged:
            status = "not compared"
        else:
            by_inputs = not suspect and inherited.error > 0
            finding = call.finding(slot, ours, theirs, ruling, outcome, inherited=by_inputs)
            status = self._charge(call, finding, ours, theirs, standing)
            if rule:
                self.changes.confirm(self.tracker.standing(ours).changes)
            return status, ruling
        self.tracker.settle(ours, theirs, standing, call.op.phase)
        return status, ruling

    def _await(self, call: OpPair, slot: str, ours: int, theirs: int, difference: Difference) -> None:
        """Whatever error it has, other ranks may have brought along. Later ops inherit that."""
        op = call.op
        inherited = call.inherited(slot)
        golden = self.golden.values[theirs]
        row = Row(
            op,
            slot,
            self.actual.values[ours],
            status="not compared",
            difference=difference,
            input_error=inherited.error,
        )
        terms = limits.terms((self.actual.values[value] for value in op.inputs.values()), golden)
        self.findings.rows.append(row)
        self.verdict.awaited.append(PendingCollective(row, call.index, golden, inherited.eps, terms))
        faulty = inherited.faulty or difference.mismatch is not None
        self.tracker.settle(ours, theirs, replace(inherited, faulty=faulty, excused=True), op.phase)

    def _worth_a_late_look(self, difference: Difference, gate: float) -> bool:
        """Downstream of a fault, only a much larger error of its own makes an op a second suspect."""
        if difference.mismatch or difference.error < 4 * gate or self._late_looks >= LOOKS_AFTER_FAULT:
            return False
        self._late_looks += 1
        return True
