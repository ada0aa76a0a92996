"""The judge: takes the ops of a run one at a time, and decides which errors are an op's own."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from msgspec.structs import replace

from pytest_msprobe.trace.dtypes import FLOATS
from pytest_msprobe.trace.records import Array, Op, Trace, Value
from pytest_msprobe.verdict import limits
from pytest_msprobe.verdict.align import Aligner
from pytest_msprobe.verdict.blame import Blame
from pytest_msprobe.verdict.chain import Chains
from pytest_msprobe.verdict.ledger import Ledger, Standing, merge
from pytest_msprobe.verdict.limits import Ruling
from pytest_msprobe.verdict.measure import Difference
from pytest_msprobe.verdict.pair import Pair
from pytest_msprobe.verdict.partners import Partners
from pytest_msprobe.verdict.ranks import total_norm
from pytest_msprobe.verdict.reruns import Witness
from pytest_msprobe.verdict.result import Awaited, Finding, Row, Share, Verdict
from pytest_msprobe.verdict.rules import Rule, RuleBook

# Once there is a fault the verdict is in, and second looks are slow.
LOOKS_AFTER_FAULT = 24  # at ops that inherit from it
SUSPECTS_AFTER_FAULT = 256  # that do not


class Judge:
    _ledger_type = Ledger
    _blame_type = Blame

    def __init__(
        self,
        actual: Trace,
        golden: Trace,
        rules: RuleBook,
        *,
        any_dtype: bool = False,
        rewritten: bool = False,
    ) -> None:
        self.actual, self.golden, self.rewritten = actual, golden, rewritten
        self.verdict = Verdict()
        self.ledger, self.aligner = self._ledger_type(actual, golden, any_dtype), Aligner(golden)
        self.chains = Chains(self.ledger)
        self._partners = Partners(self.ledger, self.aligner, self.chains, rewritten=rewritten)
        self._blame = self._blame_type(self.ledger, self.chains)
        self.respelled: list[Op] = []  # other arguments, the same result
        self._rules = rules
        self._blamed: set[str] = set()
        self._late_looks = self._late_suspects = 0

    def feed(
        self, index: int, witness: Witness | None = None, arrays: Mapping[int, Array] | None = None
    ) -> None:
        """Judge the next op. ``arrays`` has the elements of its values, where they are at hand."""
        op = self.actual.ops[index]
        self.ledger.arrays = arrays or {}
        self.ledger.actual.note(index)
        partner = self._partners.pick(op)
        if partner is not None:
            self.aligner.pair(index, op, partner)
        if op.kind != "op":
            theirs = {} if partner is None else self.golden.ops[partner].outputs
            for slot, value in op.outputs.items():
                if slot in theirs:
                    self.observe(index, slot, value, theirs[slot])
                else:
                    self._unmatched(op, slot)
        elif partner is None:
            if (expected := self.aligner.expected(op)) is not None:
                self._blame.stand_ins[index] = expected
            self.ledger.inherit(op, paired=False)
            self.chains.remember(index, witness)
            for slot in op.outputs:
                self._unmatched(op, slot)
        else:
            self._judge(index, self.golden.ops[partner], witness)
        if op.collective:
            given = merge(map(self.ledger.standing, op.inputs.values()))
            norm = total_norm([self.actual.values[value] for value in op.inputs.values()])
            share = Share(given.error, norm, given.faulty or partner is None, given.diverged)
            self.verdict.shares[op.collective.key] = share
        self.ledger.arrays = {}

    def _unmatched(self, op: Op, slot: str) -> None:
        value = op.outputs[slot]
        status = "downstream" if self.ledger.standing(value).faulty else "not compared"
        self.verdict.rows.append(Row(op, slot, self.actual.values[value], status))

    def _rule(self, op: Op, value: Value) -> Rule | None:
        return self._rules.for_op(op, value.dtype)

    def _accepts(self, rule: Rule | None, ours: int, theirs: int) -> bool:
        """Whether a rule lets a difference pass that the automatic limits do not."""
        difference = self.ledger.difference(ours, theirs)
        if rule is None or difference is None or "ignore" in rule.limits:
            return rule is not None
        if difference.elements is None and rule.limits.keys() & {"cosine", "ulp"}:
            return False
        return self._apply(rule, ours, theirs, difference).passed

    def _apply(self, rule: Rule, ours: int, theirs: int, difference: Difference) -> Ruling:
        arrays = (None, None) if difference.elements is None else self.ledger.elements(ours, theirs)
        return limits.apply_rule(rule, difference, self.golden.values[theirs], *arrays)

    def _report(self, finding: Finding) -> bool:
        """False if the op, or the forward call it belongs to, has been blamed already."""
        name = finding.op.name.partition(".backward")[0]
        if name in self._blamed:
            return False
        self._blamed.add(name)
        self.verdict.findings.append(finding)
        return True

    def observe(self, index: int, slot: str, ours: int, theirs: int) -> None:
        """Judge a value where it surfaces: a module's output, a gradient, the end of the run."""
        ledger, op, value = self.ledger, self.actual.ops[index], self.actual.values[ours]
        standing, difference = ledger.standing(ours), ledger.difference(ours, theirs)
        rule, ruling = self._rule(op, value), None
        if rule and op.kind != "save" and rule.selectors.get("op", op.op) != op.op:
            rule = None  # a glob over ops is not meant for "grad" or "Linear"
        if rule and standing.measured and "op" not in rule.selectors and "ignore" not in rule.limits:
            rule = None  # the op that made this value has answered to the rule already
        if difference is None:
            status = self._unmeasured()
        elif standing.faulty and not difference.identical:
            status = "downstream"
        elif rule and "ignore" in rule.limits:
            status, standing = "ignored", replace(standing, excused=True)
        elif not self.chains.assess(ours, theirs, forecast=False).passed and self._has_seen_enough(8):
            status, standing = "not compared", replace(standing, faulty=True)
        else:
            ruling = automatic = self.chains.assess(ours, theirs)
            if rule:
                ruling = self._apply(rule, ours, theirs, difference)
                standing = replace(standing, excused=standing.excused or not automatic.passed)
            status = "passed"
            if not ruling.passed:
                status, standing = self._trace_back(
                    index, ours, theirs, ruling, standing, ruled=rule is not None
                )
            elif op.kind == "output" and not rule and not standing.excused:
                status = self._check_ceiling(index, value, difference, standing)
        self.verdict.rows.append(Row(op, slot, value, status, difference, ruling))
        ledger.settle(ours, theirs, standing, op.phase)

    def _trace_back(
        self, index: int, ours: int, theirs: int, ruling: Ruling, standing: Standing, *, ruled: bool
    ) -> tuple[str, Standing]:
        if standing.diverged or (standing.excused and self.ledger.forked):
            return "not compared", standing
        finding = self._blame.trace_back(index, ours, theirs, ruling)
        if not ruled and self._accepts(self._rule(finding.op, self.actual.values[ours]), ours, theirs):
            return "passed", replace(standing, excused=True)
        return "failed" if self._report(finding) else "downstream", replace(standing, faulty=True)

    def _check_ceiling(self, index: int, value: Value, difference: Difference, standing: Standing) -> str:
        limit = limits.ceiling(standing.eps)
        if difference.error <= limit or value.dtype not in FLOATS:
            return "passed"
        if any(finding.cause == "drift" for finding in self.verdict.findings):
            return "downstream"
        steps = [(row.difference.error - (row.input_error or 0.0), row) for row in self.verdict.rows
                 if row.difference and row.op.phase == "forward" and row.input_error is not None]  # fmt: skip
        op = self.actual.ops[index]
        worst = max(steps, key=lambda step: step[0])[1].op if steps else op
        detail = f"no op fails alone, yet the error has grown too large by {op.name}; this op added the most"
        ruling = Ruling(False, difference.error, limit, "the ceiling on a model's outputs")
        return (
            "failed"
            if self._report(Finding(worst, "drift", detail, index, value, ruling=ruling))
            else "downstream"
        )

    def _unmeasured(self) -> str:
        return "passed" if self.golden.options.get("store") == "structure" else "not compared"

    def _judge(self, index: int, golden: Op, witness: Witness | None) -> None:
        ledger, op = self.ledger, self.actual.ops[index]
        for slot, ours in op.inputs.items():
            if (ours, golden.inputs[slot]) not in ledger.paired:
                self._admit(index, slot, ours, golden.inputs[slot])
        changes, drift = ledger.changes(op, golden)
        standings = {slot: ledger.standing(value) for slot, value in op.inputs.items()}
        if changes and op.phase == "forward" and not merge(standings.values()).faulty:
            self.respelled.append(op)
        ledger.inherit(op, paired=True)
        call = Pair(ledger, index, golden, witness, standings, drift)
        for slot in {**op.outputs, **golden.outputs}:
            # An argument that only one side wrote is compared with the other side's, untouched.
            untouched = slot.removeprefix("after.") if slot.startswith("after.") else ""
            now, then = (side.outputs.get(slot, side.inputs.get(untouched)) for side in (op, golden))
            if now is not None and then is not None:
                self._judge_output(call, slot, now, then)
            elif now is not None:
                self._unmatched(op, slot)

    def _admit(self, index: int, slot: str, ours: int, theirs: int) -> None:
        """Measure an input that this pair of ops is the first to share."""
        ledger, op, value = self.ledger, self.actual.ops[index], self.actual.values[ours]
        standing, difference = ledger.standing(ours), ledger.difference(ours, theirs)
        if difference is not None and self._partners.from_outside(ours, theirs):
            ruling, status = self.chains.assess(ours, theirs), "passed"
            if ruling.passed:
                pass
            elif self._accepts(self._rule(op, value), ours, theirs):
                standing = replace(standing, excused=True)
            elif (ledger.forked and not value.name) or self._is_trained(op, value, difference):
                status, standing = "not compared", replace(standing, excused=True)
            else:
                finding = dataclasses.replace(
                    self._blame.outside(index, ours, theirs), ruling=ruling, slot=slot
                )
                knock_on = bool(self.verdict.findings) and not value.name
                status = "failed" if not knock_on and self._report(finding) else "downstream"
                standing = replace(standing, faulty=True)
            self.verdict.rows.append(Row(op, f"input.{slot}", value, status, difference, ruling))
        ledger.settle(ours, theirs, standing)

    def _is_trained(self, op: Op, value: Value, difference: Difference) -> bool:
        """Whether unwatched steps account for it. If there is a course, that judges what they left."""
        options, unwatched = self.golden.options, value.origin == "unwatched"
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

    def _judge_output(self, call: Pair, slot: str, ours: int, theirs: int) -> None:
        ledger, op, value = self.ledger, call.op, self.actual.values[ours]
        difference, inherited = ledger.difference(ours, theirs), call.inherited(slot)
        if difference is None:
            ledger.settle(ours, theirs, inherited)
            self.chains.remember(call.index, call.witness)
            self.verdict.rows.append(Row(op, slot, value, self._unmeasured()))
            return
        rule, status = self._rule(op, value), "passed"
        if op.collective and not rule and not difference.identical:
            self._await(call, slot, ours, theirs, difference)
            return
        gate = limits.gate(inherited.error, value.dtype)
        suspect = difference.error > gate or difference.peak > limits.GAIN * max(
            inherited.peak, 4 * limits.gate(0, value.dtype)
        )
        if suspect and not inherited.faulty and self._has_seen_enough():
            self.verdict.rows.append(Row(op, slot, value, "not compared", difference, None, inherited.error))
            ledger.settle(ours, theirs, replace(inherited, faulty=True), op.phase)
            return
        if suspect and not rule and not inherited.faulty and call.has_unmeasured_input:
            self.chains.remember(call.index, call.witness)
            self.observe(call.index, slot, ours, theirs)
            return
        ruling = Ruling(True, difference.error, gate, "the error inherited from its inputs")
        evidence = None
        if rule and "ignore" in rule.limits:
            status = "ignored"
        elif rule:
            ruling = self._apply(rule, ours, theirs, difference)
        elif suspect and (not inherited.faulty or self._worth_a_late_look(difference, gate)):
            evidence = call.examine(slot, theirs, difference)
            ruling = evidence.ruling
        own_fault = evidence is not None and evidence.reference is not None and not difference.mismatch
        if status == "ignored" or difference.identical:
            pass
        elif inherited.faulty and not own_fault:
            status = "downstream"
        elif not ruling.passed and inherited.diverged and not own_fault:
            status = "not compared"
        elif not ruling.passed:
            finding = call.finding(
                slot, ours, theirs, ruling, evidence, inherited=not suspect and inherited.error > 0
            )
            status = (
                "failed"
                if self._report(finding) or finding.op.name == self.verdict.findings[-1].op.name
                else "downstream"
            )
        jumped = suspect and (
            rule is not None or inherited.diverged or difference.error > limits.ceiling(inherited.eps)
        )
        flags = replace(
            inherited, faulty=status in ("failed", "downstream"), excused=inherited.excused or jumped
        )
        self.verdict.rows.append(Row(op, slot, value, status, difference, ruling, inherited.error))
        ledger.settle(ours, theirs, flags, op.phase)

    def _await(self, call: Pair, slot: str, ours: int, theirs: int, difference: Difference) -> None:
        """Whatever error it has, other ranks may have brought along. Later ops inherit that."""
        op, inherited, golden = call.op, call.inherited(slot), self.golden.values[theirs]
        row = Row(op, slot, self.actual.values[ours], "not compared", difference, None, inherited.error)
        terms = limits.terms((self.actual.values[value] for value in op.inputs.values()), golden)
        self.verdict.rows.append(row)
        self.verdict.awaited.append(Awaited(row, call.index, golden, inherited.eps, terms))
        faulty = inherited.faulty or difference.mismatch is not None
        self.ledger.settle(ours, theirs, replace(inherited, faulty=faulty, excused=True), op.phase)

    def _has_seen_enough(self, cost: int = 1) -> bool:
        """Tracing a value back takes a second look at every op on the way, and so costs more."""
        self._late_suspects += cost * bool(self.verdict.findings)
        return self._late_suspects > SUSPECTS_AFTER_FAULT

    def _worth_a_late_look(self, difference: Difference, gate: float) -> bool:
        """Downstream of a fault, only a much larger error of its own makes an op a second suspect."""
        if difference.mismatch or difference.error < 4 * gate or self._late_looks >= LOOKS_AFTER_FAULT:
            return False
        self._late_looks += 1
        return True
