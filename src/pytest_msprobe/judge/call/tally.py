"""Count the calls of a shadow check. What is kept grows with the model's code, and not with the run."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Mapping

from msgspec import structs

from pytest_msprobe.judge.call.replay import Outcome
from pytest_msprobe.judge.codes import Status
from pytest_msprobe.judge.findings import Findings
from pytest_msprobe.judge.measure import Difference
from pytest_msprobe.judge.skips import Skip, SkipReason
from pytest_msprobe.judge.verdict import Coverage, Finding, Row, Verdict, WorstCall
from pytest_msprobe.trace.records import Op, Value

_NEEDS_NO_VERDICT = (Skip.IGNORED, Skip.UNSPECIFIED)  # Such outputs are no gap in the coverage.


class CallTally:
    """Sums up the outcomes of many calls: one finding for each faulty op, and one row for each call site."""

    def __init__(self) -> None:
        self._findings = Findings()
        self.findings = self._findings.faults
        self.skipped: Counter[tuple[str, str, SkipReason]] = Counter()  # calls by op, phase and reason
        self._compared: Counter[tuple[str, str]] = Counter()  # calls by op and phase
        self._rows: dict[Hashable, Row] = {}
        self._faulty_calls: set[int] = set()

    def add(
        self, index: int, op: Op, values: Mapping[str, Value], outcomes: Mapping[str, Outcome]
    ) -> Finding | None:
        """Count one call. Return its finding if it is the first faulty call of its op."""
        # A backward kernel reads what its forward kernel left, and is not to blame if that was wrong.
        is_downstream = op.forward in self._faulty_calls
        for slot, outcome in outcomes.items():
            self._add_to_row(op, slot, values[slot], outcome, _report_status(outcome, is_downstream))
        self._add_to_coverage(op, outcomes)
        failed = [slot for slot, outcome in outcomes.items() if outcome.failed]
        if not failed or is_downstream:
            return None
        self._faulty_calls.add(index)
        slot = max(failed, key=lambda slot: outcomes[slot].error)
        return self._count_faulty_call(index, op, slot, values[slot], outcomes[slot])

    def _add_to_coverage(self, op: Op, outcomes: Mapping[str, Outcome]) -> None:
        """Count the call as compared if any output was, and otherwise under the first reason that matters."""
        if any(outcome.ruling for outcome in outcomes.values()):
            self._compared[op.op, op.phase] += 1
            return
        for outcome in outcomes.values():
            reason = outcome.skip_reason
            if reason is not None and reason.code not in _NEEDS_NO_VERDICT:
                self.skipped[op.op, op.phase, reason] += 1
                return

    def _count_faulty_call(
        self, index: int, op: Op, slot: str, value: Value, outcome: Outcome
    ) -> Finding | None:
        """Count a faulty call in the finding of its op. Return that finding if it is new."""
        new = Finding(
            op, outcome.cause, outcome.detail, position=index, value=value, slot=slot, ruling=outcome.ruling
        )
        new.outcome = outcome
        new.count = 0
        self._findings.blame_once(new, key=(op.op, op.phase))
        finding = self._findings.fault_by_key[op.op, op.phase]
        finding.count += 1
        if finding.worst is None or outcome.error > finding.worst.error:
            finding.worst = WorstCall(op.name, op.location, f"{slot} {value.describe()}", outcome.error)
        return new if finding is new else None

    def _add_to_row(self, op: Op, slot: str, value: Value, outcome: Outcome, status: Status) -> None:
        """Count an output in the row of its call site, which shows the call with the largest error."""
        key = (op.op, op.scope.module, op.phase, op.location, slot, value.dtype, status)
        row = self._rows.get(key)
        if row is None or (row.difference and outcome.error > row.difference.error):
            row = self._rows[key] = Row(
                structs.replace(op, inputs={}, outputs={}),
                slot,
                value,
                status=status,
                difference=Difference(outcome.error) if outcome.ruling else None,
                ruling=outcome.ruling,
                input_error=0.0,
                calls=row.calls if row else 0,
            )
        row.calls += 1

    def verdict(self, describe: Callable[[SkipReason], str]) -> Verdict:
        """Return the verdict on all calls so far. ``describe`` words the reasons for its coverage."""
        for finding in self._findings.fault_by_key.values():
            finding.calls = self._compared[finding.op.op, finding.op.phase]
        self._findings.rows[:] = self._rows.values()
        skipped: Counter[tuple[str, str, str]] = Counter()
        for (name, phase, reason), calls in self.skipped.items():
            skipped[name, phase, describe(reason)] += calls
        verdict = self._findings.verdict
        verdict.coverage = Coverage(
            compared=sum(self._compared.values()),
            operators=len({name for name, _ in self._compared}),
            skipped=dict(skipped),
        )
        return verdict


def _report_status(outcome: Outcome, is_downstream: bool) -> Status:
    """Return the status that the report's table shows for an outcome."""
    if outcome.ruling is None:
        is_ignored = outcome.skip_reason is not None and outcome.skip_reason.code is Skip.IGNORED
        return "ignored" if is_ignored else "not compared"
    if outcome.ruling.passed:
        return "passed"
    return "downstream" if is_downstream else "failed"
