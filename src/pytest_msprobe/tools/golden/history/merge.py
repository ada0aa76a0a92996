"""One verdict from that on a run's ops and that on its course."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from pytest_msprobe.judge.findings import Findings
from pytest_msprobe.judge.rules import RuleBook
from pytest_msprobe.judge.run.port.dialects import framework_of
from pytest_msprobe.judge.verdict import Finding, Verdict
from pytest_msprobe.tools.golden.history import updates
from pytest_msprobe.tools.golden.history.judge import HistoryJudge
from pytest_msprobe.trace.history import FINDS_OPTIMIZERS, moments, was_named
from pytest_msprobe.trace.options import FILTERS
from pytest_msprobe.trace.records import Op, Trace


def with_course(verdict: Verdict, actual: Trace, golden: Trace, rules: RuleBook) -> Verdict:
    """At least one of the two has a course."""
    if {framework_of(actual), framework_of(golden)} == {"torch", "mindspore"}:
        verdict.notes.append("the two frameworks' optimizers keep other state, so only ops were compared")
        return verdict
    if actual.course is None or golden.course is None:
        return _with_one_course(verdict, actual, golden, rules)
    options = golden.options
    watched = {op.scope.step for op in golden.ops if op.kind == "op"}
    whole = not any(options.get(key) for key in (*FILTERS, "phase"))
    judge = HistoryJudge(actual, golden, rules, judged_by_ops=watched if whole else ())
    with np.errstate(all="ignore"):
        course = judge.judge()
    if not course.findings and not verdict.findings:
        both = Verdict.deferred(verdict.compared + course.compared, lambda: verdict.rows + course.rows)
        return replace(
            both, notes=verdict.notes + course.notes, awaited=verdict.awaited, shares=verdict.shares
        )
    leads = bool(course.findings) and _comes_first(course.findings[0], verdict, judge)
    shown_by_op = leads and verdict.findings and _says_the_same(verdict.findings[0], course.findings[0])
    if shown_by_op and not was_named(golden.course):
        _explain_by_setting(verdict.findings[0], course.findings[0])
        leads = False
    if leads:
        first = course.findings[0]
        step = course.findings[0].op.scope.step
        end_of_step = sum(op.scope.step <= step for op in actual.ops)
        for finding in course.findings:  # all are of that step, and ranks order their faults by position
            finding.position = end_of_step
        if first.cause in ("training", "non-finite") and step not in watched and first not in judge.plain:
            first.detail += f"; to find the op, add {step} to steps= and record again"
        own = [f for f in verdict.findings if f.cause == "kernel" and not _follows_setting(f, first)]
        verdict.findings[:], verdict.notes[:] = [*course.findings, *own], []
    merged = Findings(verdict)
    if leads:
        merged.mark_unblamed_downstream(verdict.rows)
    merged.mark_unblamed_downstream(course.rows)
    merged.rows.extend(course.rows)
    return verdict


def _with_one_course(verdict: Verdict, actual: Trace, golden: Trace, rules: RuleBook) -> Verdict:
    course = actual.course or golden.course
    assert course is not None
    if (golden if actual.course else actual).version < FINDS_OPTIMIZERS:
        verdict.notes.append("only one side was recorded with its optimizer, so only ops were compared")
        return verdict
    steps = moments(course)[1:]
    used = [op for step in steps for op in step.updates] or [
        op for s in steps for op in s.of("optimizer").values()
    ]
    for op in used[:1]:
        if not updates.is_ignored(op, rules):
            _lead_with(updates.one_sided(op, in_golden=course is golden.course), verdict, actual)
    return verdict


def add_changed_settings(verdict: Verdict, actual: Trace, golden: Trace, rules: RuleBook) -> None:
    """For a rank against a single process, whose tensors are other ones."""
    if actual.course is None or golden.course is None:
        return
    theirs = {moment.step: moment for moment in moments(golden.course)}
    for moment in moments(actual.course):
        pairs = updates.paired(moment, theirs[moment.step]) if moment.step in theirs else []
        for pair in pairs:
            finding = updates.changed_settings(pair, 0.0) if pair.ours and pair.theirs else None
            if finding and not updates.is_ignored(finding.op, rules):
                _lead_with(finding, verdict, actual)
                return


def _lead_with(finding: Finding, verdict: Verdict, actual: Trace) -> None:
    """Only a fault of an earlier step, or inside the model, comes before one of the optimizer."""
    step = finding.op.scope.step
    finding.position = sum(op.scope.step <= step for op in actual.ops)
    first = verdict.findings[0].op if verdict.findings else None
    earlier = first and (first.scope.step < step or (first.scope.step == step and _is_in_model(first)))
    verdict.findings.insert(len(verdict.findings) if earlier else 0, finding)


def _is_in_model(op: Op) -> bool:
    return op.kind == "op" and op.phase == "forward" and op.scope.call >= 0


def _comes_first(finding: Finding, verdict: Verdict, judge: HistoryJudge) -> bool:
    """Within a step the op goes first, unless it only shows what the course can put into words."""
    if not verdict.findings:
        return True
    op = verdict.findings[0].op
    step = finding.op.scope.step
    if op.scope.step != step:
        return step < op.scope.step
    if op.collective:
        return False
    plain = finding in judge.plain and verdict.findings[0].cause not in ("kernel", "non-finite")
    return (plain and not _is_in_model(op)) or _follows_setting(verdict.findings[0], finding)


def _says_the_same(found: Finding, setting: Finding) -> bool:
    """Whether an optimizer that runs as one op, as MindSpore's do, has shown the setting itself.

    It takes some settings as arguments, and others, such as the learning rate, as tensors.
    """
    same_call = found.op.scope.step == setting.op.scope.step and found.op.location == setting.op.location
    same_name = found.op.op.replace("_", "") == setting.op.op.lower()
    is_given = found.cause in ("arguments", "inputs", "parameters")
    return same_call and same_name and is_given and setting.cause == "arguments"


def _explain_by_setting(found: Finding, setting: Finding) -> None:
    """Name the old and the new setting, where the op only shows a tensor that differs."""
    if found.cause != setting.cause:
        found.cause = setting.cause
        found.detail = setting.detail
        found.changes = setting.changes


def _follows_setting(found: Finding, setting: Finding) -> bool:
    """An update that runs as one op hides its schedule, and so looks like a wrong kernel."""
    outside = found.op.phase == "forward" and found.op.location == setting.op.location
    return setting.cause == "arguments" and outside and not found.is_wrong
