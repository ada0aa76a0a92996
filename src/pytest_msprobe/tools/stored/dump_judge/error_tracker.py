"""What has been decided so far about the values of a dump."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from pytest_msprobe.judge.codes import Status
from pytest_msprobe.judge.findings import Findings, rule_on_stored
from pytest_msprobe.judge.limits import Ruling
from pytest_msprobe.judge.rules import Rule
from pytest_msprobe.judge.run.stored_op import UNEXPLAINED
from pytest_msprobe.judge.verdict import Finding, Row
from pytest_msprobe.tools.stored.dump_judge.drift import DriftTracker, is_vague
from pytest_msprobe.tools.stored.dump_judge.measure import DumpMeasurer
from pytest_msprobe.trace.records import Op, Trace, Value

MOST_FINDINGS = 100


class DumpErrorState(NamedTuple):
    """What is known of one value of a dump: its partner in the golden, and its error."""

    partner: int
    error: float
    faulty: bool = False
    unset: Finding | None = None  # the fault, unless it is uninitialised memory that nothing reads
    doubtful: bool = False


class DumpErrorTracker:
    """Tracks the error of each value of a dump, and holds the findings so far."""

    def __init__(self, actual: Trace, golden: Trace, gauge: DumpMeasurer, course: DriftTracker) -> None:
        self.actual = actual
        self.golden = golden
        self.gauge = gauge
        self.course = course
        self.findings = Findings()
        self.known: dict[int, DumpErrorState] = {}
        self.without_figures: list[Row] = []

    def inputs(self, op: Op) -> list[Value]:
        """A backward op's gradients come first."""
        call = {} if op.forward is None else self.actual.ops[op.forward].inputs
        return [self.actual.values[value] for slots in (op.inputs, call) for value in slots.values()]

    def settle(self, row: Row, ours: int, theirs: int, prior: float, *, typical: bool) -> None:
        """Enter a row. ``typical`` means that its error, if it passes, tells of the run as a whole."""
        assert row.difference is not None
        faulty = row.status in ("failed", "downstream")
        golden = self.golden.values[theirs]
        doubtful = row.ruling is not None and row.ruling.rule == UNEXPLAINED
        healthy = typical and not (faulty or doubtful)
        error = self.course.take(row.value, golden, row.difference, prior, healthy=healthy)
        if doubtful and row.op.phase == "forward" and len(row.value.shape) > 1:
            self.course.doubt = max(self.course.doubt, error)
        faulty = faulty or (bool(self.findings.faults) and is_vague(row.difference, row.value))
        self.known[ours] = DumpErrorState(theirs, error, faulty, None, doubtful)
        self.findings.rows.append(row)

    def unmeasured(self, row: Row, golden: Value) -> None:
        """Note an output that has figures on one side, and in the other dump none."""
        now, then = (value.summary.statistics if value.summary else None for value in (row.value, golden))
        if now and then and (now.max is None) != (then.max is None) and not row.slot.startswith("input."):
            bare = now if now.max is None else then
            if not (bare.crc or bare.file):
                self.without_figures.append(row)

    def doubt(self, row: Row) -> Status:
        """Leave a value beyond its limit to the results, as a near tie may have chosen other elements."""
        assert row.ruling is not None
        self.course.forked = True
        row.ruling = replace(row.ruling, passed=True, rule=UNEXPLAINED)
        return "passed"

    def apply(self, rule: Rule, row: Row, golden: Value) -> Ruling | None:
        """Hold a row to a user's rule. Returns None if the rule says to ignore it."""
        difference = row.difference
        assert difference is not None
        if rule.ignores:
            return None
        if difference.mismatch == "bits" and "exact" not in rule.limits:
            difference = self.gauge.by_statistics(row.value, golden) or difference
        return rule_on_stored(rule, difference, golden, lambda: self.gauge.elements(row.value, golden))

    def report(self, finding: Finding) -> Status:
        """Blame a call once, be it forward or backward, and return the status of its tensor."""
        call = finding.op if finding.op.forward is None else self.actual.ops[finding.op.forward]
        status = self.findings.blame_once(finding, key=(call.scope.step, call.name), most=MOST_FINDINGS)
        # Every wrong output of the entry that was just blamed has failed, and not only its first.
        return "failed" if self.findings.faults[-1].op is finding.op else status
