"""One verdict from that on a run's ops and that on its course."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from pytest_msprobe.errors import MsprobeError
from pytest_msprobe.trace.options import FILTERS
from pytest_msprobe.trace.records import Trace
from pytest_msprobe.verdict.course.judge import CourseJudge
from pytest_msprobe.verdict.port.dialects import framework_of
from pytest_msprobe.verdict.result import Finding, Verdict
from pytest_msprobe.verdict.rules import RuleBook


def with_course(verdict: Verdict, actual: Trace, golden: Trace, rules: RuleBook) -> Verdict:
    if {framework_of(actual), framework_of(golden)} == {"torch", "mindspore"}:
        raise MsprobeError("The two frameworks' optimizers keep other state. Record without optimizer=.")
    options, watched = golden.options, {op.scope.step for op in golden.ops if op.kind == "op"}
    whole = not any(options.get(key) for key in (*FILTERS, "phase"))
    judge = CourseJudge(actual, golden, rules, first_by_ops=whole and golden.first_step in watched)
    with np.errstate(all="ignore"):
        course = judge.judge()
    if not course.findings and not verdict.findings:
        both = Verdict.deferred(verdict.compared + course.compared, lambda: verdict.rows + course.rows)
        return replace(
            both, notes=verdict.notes + course.notes, awaited=verdict.awaited, shares=verdict.shares
        )
    if leads := bool(course.findings) and _comes_first(course.findings[0], verdict, judge):
        first, step = course.findings[0], course.findings[0].op.scope.step
        first.position = sum(op.scope.step <= step for op in actual.ops)
        if first.cause in ("training", "non-finite") and step not in watched and first not in judge.plain:
            first.detail += f"; to find the op, add {step} to steps= and record again"
        own = [f for f in verdict.findings if f.cause == "kernel" and not _follows_setting(f, first)]
        verdict.findings[:], verdict.notes[:] = [*course.findings, *own], []
    shown = {id(finding.op) for finding in verdict.findings}
    for row in [*(verdict.rows if leads else ()), *course.rows]:
        row.status = "downstream" if row.status == "failed" and id(row.op) not in shown else row.status
    verdict.rows.extend(course.rows)
    return verdict


def _comes_first(finding: Finding, verdict: Verdict, judge: CourseJudge) -> bool:
    """Within a step the op goes first, unless it only shows what the course can put into words."""
    if not verdict.findings:
        return True
    op, step = verdict.findings[0].op, finding.op.scope.step
    if op.scope.step != step:
        return step < op.scope.step
    in_model = op.kind == "op" and op.phase == "forward" and op.scope.call >= 0
    plain = finding in judge.plain and verdict.findings[0].cause not in ("kernel", "non-finite")
    return (plain and not in_model) or _follows_setting(verdict.findings[0], finding)


def _follows_setting(found: Finding, setting: Finding) -> bool:
    """An update that runs as one op hides its schedule, and so looks like a wrong kernel."""
    outside = found.op.phase == "forward" and found.op.location == setting.op.location
    proven = found.evidence is not None and found.evidence.reference is not None
    return setting.cause == "arguments" and outside and not proven
