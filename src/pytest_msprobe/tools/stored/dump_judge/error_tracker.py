"""What has been decided so far about the values of a dump."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

from pytest_msprobe.judge.codes import Status
from pytest_msprobe.judge.findings import Findings, rule_on_stored
from pytest_msprobe.judge.limits import Ruling
from pytest_msprobe.judge.rules import Rule
from pytest_msprobe.judge.run.stored_op import UNEXPLAINED
from pytest_msprobe.judge.verdict import Finding, Row
from pytest_msprobe.tools.stored.dump_judge.drift import DriftTracker, may_understate
from pytest_msprobe.tools.stored.dump_judge.measure import DumpMeasurer, statistics_difference, statistics_of
from pytest_msprobe.trace.records import Op, Trace, Value

MOST_FINDINGS = 100


class DumpErrorState(NamedTuple):
    """What is known of one value of a dump: its partner in the golden, and its error."""

    partner: int  # the index of the golden's value, or -1 for a state that sums up several values
    error: float
    faulty: bool = False  # it is wrong, or comes from a value that is
    # It differs, but may be uninitialised memory that is being filled in. This is reported if an op reads it.
    fault_if_read: Finding | None = None
    unexplained: bool = False  # it is beyond its limit, and the op may not be the cause


class DumpErrorTracker:
    """Tracks the error of each value of a dump, and holds the findings so far."""

    def __init__(self, actual: Trace, golden: Trace, measurer: DumpMeasurer, drift: DriftTracker) -> None:
        self.actual = actual
        self.golden = golden
        self.drift = drift
        self.measurer = measurer
        self.findings = Findings()
        self.states: dict[int, DumpErrorState] = {}  # by the index of the run's value
        self.one_sided_rows: list[Row] = []  # outputs for which only one dump has statistics

    def inputs_of(self, op: Op) -> list[Value]:
        """Return an op's inputs. For a backward op, those of its forward call follow the gradients."""
        of_call = {} if op.forward is None else self.actual.ops[op.forward].inputs
        return [self.actual.values[value] for slots in (op.inputs, of_call) for value in slots.values()]

    def add_measured(self, row: Row, ours: int, theirs: int, hidden_error: float, *, typical: bool) -> None:
        """Add a judged row, and record the error of its value.

        ``typical`` means that its error, if it passes, tells how far the whole run has drifted.
        ``hidden_error`` is assumed for it if its statistics may understate its error.
        """
        assert row.difference is not None
        faulty = row.status in ("failed", "downstream")
        golden = self.golden.values[theirs]
        unexplained = row.ruling is not None and row.ruling.unexplained
        healthy = typical and not (faulty or unexplained)
        error = self.drift.record(row.value, golden, row.difference, hidden_error, healthy=healthy)
        if unexplained and row.op.phase == "forward" and len(row.value.shape) > 1:
            self.drift.unexplained_error = max(self.drift.unexplained_error, error)
        if not faulty and self.findings.faults:  # its statistics may hide what an earlier fault did to it
            faulty = may_understate(row.difference, row.value)
        self.states[ours] = DumpErrorState(theirs, error, faulty, None, unexplained)
        self.findings.rows.append(row)

    def add_unmeasured(self, row: Row, golden: Value, ours: int, state: DumpErrorState) -> None:
        """Add the row of a value that could not be measured, and note if only one side has its numbers."""
        self.states[ours] = state
        self.findings.rows.append(row)
        new = statistics_of(row.value)
        old = statistics_of(golden)
        if new and old and (new.max is None) != (old.max is None) and not row.slot.startswith("input."):
            empty = new if new.max is None else old
            if not (empty.crc or empty.file):
                self.one_sided_rows.append(row)

    def excuse_as_tie(self, row: Row) -> Status:
        """Pass a value beyond its limit, as a near tie may have chosen other elements. The results decide."""
        assert row.ruling is not None
        self.drift.diverged_at_tie = True
        row.ruling = dataclasses.replace(row.ruling, passed=True, rule=UNEXPLAINED, unexplained=True)
        return "passed"

    def ruling_by_rule(self, rule: Rule, row: Row, golden: Value) -> Ruling | None:
        """Hold a row to a user's rule. Returns None if the rule says to ignore it."""
        difference = row.difference
        assert difference is not None
        if rule.ignores:
            return None
        if difference.mismatch == "bits" and "exact" not in rule.limits:
            difference = statistics_difference(row.value, golden) or difference
        return rule_on_stored(rule, difference, golden, lambda: self.measurer.elements(row.value, golden))

    def blame_call(self, finding: Finding) -> Status:
        """Blame a call once, be it forward or backward, and return the status of its tensor."""
        call = finding.op if finding.op.forward is None else self.actual.ops[finding.op.forward]
        status = self.findings.blame_once(finding, key=(call.scope.step, call.name), most=MOST_FINDINGS)
        # Every wrong output of the entry that was just blamed has failed, and not only its first.
        return "failed" if self.findings.faults[-1].op is finding.op else status
