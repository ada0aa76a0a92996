"""What has been decided so far about the values of a dump."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from pytest_msprobe.trace.records import Op, Trace, Value
from pytest_msprobe.verdict import limits
from pytest_msprobe.verdict.closing import listed
from pytest_msprobe.verdict.dumps.course import Allowance, Course, is_vague
from pytest_msprobe.verdict.dumps.gauge import Gauge
from pytest_msprobe.verdict.limits import Ruling
from pytest_msprobe.verdict.measure import Difference
from pytest_msprobe.verdict.result import Finding, Row, Verdict
from pytest_msprobe.verdict.rules import Rule

MOST_FINDINGS = 100
AFTER_A_TIE = "a near tie may have chosen other elements"


class Known(NamedTuple):
    partner: int
    error: float
    faulty: bool = False
    unset: Finding | None = None  # the fault, unless it is uninitialised memory that nothing reads


def ruling(difference: Difference, allowance: Allowance) -> Ruling:
    limit = 0.0 if difference.mismatch else allowance.limit
    metric = "relative change in max, min, mean or norm" if difference.rough else "relative L2 error"
    return Ruling(difference.error <= limit, difference.error, limit, allowance.why, metric)


class Book:
    def __init__(self, actual: Trace, golden: Trace, gauge: Gauge, course: Course) -> None:
        self.actual, self.golden, self.gauge, self.course = actual, golden, gauge, course
        self.verdict = Verdict()
        self.known: dict[int, Known] = {}
        self._blamed: set[tuple[int, str]] = set()
        self._spared: dict[str, list[Op]] = defaultdict(list)

    def inputs(self, op: Op) -> list[Value]:
        """A backward op's gradients come first."""
        call = {} if op.forward is None else self.actual.ops[op.forward].inputs
        return [self.actual.values[value] for slots in (op.inputs, call) for value in slots.values()]

    def settle(self, row: Row, ours: int, theirs: int, share: float, prior: float) -> None:
        assert row.difference is not None
        faulty, golden = row.status in ("failed", "downstream"), self.golden.values[theirs]
        error = self.course.take(row.value, golden, row.difference, share * (not faulty), prior)
        faulty = faulty or (bool(self.verdict.findings) and is_vague(row.difference, row.value))
        self.known[ours] = Known(theirs, error, faulty)
        self.verdict.rows.append(row)

    def spare(self, op: Op, why: str) -> str:
        """For a value beyond its limit, which proves nothing. Returns its status."""
        self._spared[why].append(op)
        return "not compared"

    def notes(self) -> list[str]:
        return [f"not compared, as {why}: {listed(ops)}" for why, ops in self._spared.items()]

    def apply(self, rule: Rule, row: Row, golden: Value) -> Ruling | None:
        """None if the rule ignores it."""
        difference = row.difference
        assert difference is not None
        if "ignore" in rule.limits:
            return None
        if difference.mismatch == "bits" and "exact" not in rule.limits:
            difference = self.gauge.by_statistics(row.value, golden) or difference
        arrays = self.gauge.elements(row.value, golden) if difference.elements else (None, None)
        return limits.apply_rule(rule, difference, golden, *arrays)

    def report(self, finding: Finding) -> str:
        """Returns the status. A call is blamed once, be it forward or backward."""
        call = finding.op if finding.op.forward is None else self.actual.ops[finding.op.forward]
        if (name := (call.scope.step, call.name)) in self._blamed or len(self._blamed) >= MOST_FINDINGS:
            return "failed" if self.verdict.findings[-1].op is finding.op else "downstream"
        self._blamed.add(name)
        self.verdict.findings.append(finding)
        return "failed"
