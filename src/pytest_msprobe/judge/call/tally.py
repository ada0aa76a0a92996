"""Count the calls of a shadow check. What is kept grows with the model's code, and not with the run."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Mapping

from msgspec import structs

from pytest_msprobe.judge.call.judge import IGNORED, UNSPECIFIED
from pytest_msprobe.judge.call.replay import Outcome
from pytest_msprobe.judge.codes import Status
from pytest_msprobe.judge.findings import Findings
from pytest_msprobe.judge.measure import Difference
from pytest_msprobe.judge.verdict import Coverage, Finding, Row, Verdict, WorstCall
from pytest_msprobe.trace.records import Op, Value


class CallTally:
    """Sums up the outcomes of many calls: one finding for each faulty op, and one row for each call site."""

    def __init__(self) -> None:
        self._findings = Findings()
        self.findings = self._findings.faults
        self._rows: dict[Hashable, Row] = {}
        self._compared: Counter[tuple[str, str]] = Counter()
        self._skipped: Counter[tuple[str, str, str]] = Counter()
        self._faulty: set[int] = set()

    def add(
        self, index: int, op: Op, values: Mapping[str, Value], outcomes: Mapping[str, Outcome]
    ) -> Finding | None:
        """Returns the finding, if this is the first faulty call of its op."""
        # A backward kernel reads what its forward kernel left, and is not to blame for that.
        inherited = op.forward in self._faulty
        for slot, outcome in outcomes.items():
            self._count(op, slot, values[slot], outcome, inherited)
        if any(outcome.ruling for outcome in outcomes.values()):
            self._compared[op.op, op.phase] += 1
        elif reason := next(
            (o.detail for o in outcomes.values() if o.detail not in (UNSPECIFIED, IGNORED)), ""
        ):
            self._skipped[op.op, op.phase, reason] += 1
        failed = {slot: outcome for slot, outcome in outcomes.items() if outcome.failed}
        if not failed or inherited:
            return None
        self._faulty.add(index)
        slot = max(failed, key=lambda slot: failed[slot].error)
        outcome = failed[slot]
        new = Finding(
            op,
            outcome.cause,
            outcome.detail,
            position=index,
            value=values[slot],
            slot=slot,
            ruling=outcome.ruling,
        )
        new.outcome = outcome
        new.count = 0
        self._findings.blame_once(new, key=(op.op, op.phase))
        finding = self._findings.fault_by_key[op.op, op.phase]
        finding.count += 1
        if finding.worst is None or outcome.error > finding.worst.error:
            finding.worst = WorstCall(
                op.name, op.location, f"{slot} {values[slot].describe()}", outcome.error
            )
        return new if finding is new else None

    def _count(self, op: Op, slot: str, value: Value, outcome: Outcome, inherited: bool) -> None:
        status: Status
        if outcome.ruling is None:
            status = "ignored" if outcome.detail == IGNORED else "not compared"
        elif outcome.ruling.passed:
            status = "passed"
        else:
            status = "downstream" if inherited else "failed"
        difference = Difference(outcome.error) if outcome.ruling else None
        key = (op.op, op.scope.module, op.phase, op.location, slot, value.dtype, status)
        row = self._rows.get(key)
        if row is None or (row.difference and outcome.error > row.difference.error):
            bare = structs.replace(op, inputs={}, outputs={})
            calls = row.calls if row else 0
            row = self._rows[key] = Row(
                bare,
                slot,
                value,
                status=status,
                difference=difference,
                ruling=outcome.ruling,
                input_error=0.0,
                calls=calls,
            )
        row.calls += 1

    def verdict(self) -> Verdict:
        for finding in self._findings.fault_by_key.values():
            finding.calls = self._compared[finding.op.op, finding.op.phase]
        operators = len({name for name, _ in self._compared})
        self._findings.rows[:] = self._rows.values()
        verdict = self._findings.verdict
        verdict.coverage = Coverage(sum(self._compared.values()), operators, dict(self._skipped))
        return verdict
