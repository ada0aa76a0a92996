"""The end of a check: the last results, what strict=True asks for, and the notes."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from pytest_msprobe.errors import first_few
from pytest_msprobe.judge.run.culprits import culprits
from pytest_msprobe.judge.run.judge import RunJudge
from pytest_msprobe.judge.run.unmatched_results import UnmatchedResults
from pytest_msprobe.judge.verdict import Finding, Row, Verdict
from pytest_msprobe.trace.dtypes import EPS32, eps_of
from pytest_msprobe.trace.records import Op


def close(judge: RunJudge, *, strict: bool, root: Path | None = None) -> Verdict:
    """``root`` is the project's folder, which tells its own code from that of libraries."""
    findings = judge.findings
    aligner = judge.aligner
    leftovers = UnmatchedResults(judge, root)
    leftovers.judge()
    added = [op for i, op in enumerate(judge.actual.ops) if i not in aligner.partner and op.kind == "op"]
    missing = [op for i, op in enumerate(judge.golden.ops) if i not in aligner.taken]
    removed = [op for op in missing if op.kind == "op"]
    if strict:
        judge.changes.confirm(range(len(judge.changes.found)))
    if not findings.faults and (strict or judge.golden.options.get("store") == "structure"):
        _require_same_ops(judge, added, removed, arguments=strict)
    for op in missing:
        findings.rows.extend(
            Row(op, s, judge.golden.values[v], status="missing") for s, v in op.outputs.items()
        )
    if findings.faults:
        judge.findings.sort_by_position()
        findings.faults[:] = culprits(findings.faults, judge.actual, judge.golden, aligner.partner)
        findings.notes += _untested(judge)
    else:
        nothing_counts = judge.ignores_every_op()
        for row in findings.rows:
            if row.status in ("failed", "downstream"):  # it differs, but has reached no result
                row.status = "not compared"
            elif row.status == "passed" and nothing_counts:
                row.status = "ignored"
        findings.notes += leftovers.notes + _notes(judge, added, removed)
    if judge.golden.options.get("level") == "module":
        findings.rows[:] = [row for row in findings.rows if row.op.kind != "op" or row.status == "failed"]
    judge.rounding.forget()
    return findings.verdict


def _untested(judge: RunJudge) -> list[str]:
    blamed = {finding.op.name for finding in judge.findings.faults}
    names = [name for name in judge.changes.untested if name not in blamed and ".backward" not in name]
    if not names:
        return []
    return [f"these changed too, and what that does cannot be measured behind the fault: {first_few(names)}"]


def _require_same_ops(judge: RunJudge, added: list[Op], removed: list[Op], *, arguments: bool) -> None:
    findings = judge.findings
    why = "strict=True" if arguments else "store='structure'"
    if added:
        findings.blame(Finding(added[0], "structure", f"this op is not in the golden ({why})", position=0))
    elif removed:
        findings.blame(
            Finding(
                removed[0], "structure", f"the golden has this op and this run does not ({why})", position=0
            )
        )
    elif judge.respelled and arguments:
        findings.blame(
            Finding(judge.respelled[0], "arguments", f"it is called with other arguments ({why})", position=0)
        )


def listed(ops: Iterable[Op]) -> str:
    names = [*dict.fromkeys([op.name for op in ops if op.phase == "forward"] or [op.name for op in ops])]
    return first_few(names)


def _notes(judge: RunJudge, added: list[Op], removed: list[Op]) -> list[str]:
    notes = []
    # An op that both sides have under one name was called with other arguments, or behind another change.
    theirs = {(op.name, op.scope.step): op for op in removed}
    ours = {(op.name, op.scope.step) for op in added}
    respelled = [*judge.respelled]
    for op in added:
        if (old := theirs.get((op.name, op.scope.step))) and old.arguments != op.arguments:
            respelled.append(op)
    sides = {
        "added": [op for op in added if (op.name, op.scope.step) not in theirs],
        "removed": [op for op in removed if (op.name, op.scope.step) not in ours],
    }
    parts = [f"{label} {listed(ops)}" for label, ops in sides.items() if ops]
    if parts or (added and not respelled):
        notes.append(f"the ops changed and the results agree: {'; '.join(parts) or listed(added)}")
    if respelled:
        notes.append(f"arguments changed and the results agree: {listed(respelled)}")
    outside = [e.finding.op for e in judge.changes.found if e.finding.cause in ("inputs", "parameters")]
    if outside:
        notes.append(f"inputs or weights changed and the results agree: at {listed(outside)}")
    error, output = judge.results.furthest
    if error:
        notes.append(
            f"{output} is {error:.1e} off, which a near tie, training or a rule accounts for op by op"
        )
    rows = judge.findings.rows
    if judge.tracker.forked:
        skipped = sum(row.status in ("not compared", "missing") for row in rows)
        notes.append(
            "an index or a shape differs because of a near tie or a rule; "
            f"{skipped} tensors after it were not compared"
        )
    return notes + bluntness(rows)


def bluntness(rows: list[Row]) -> list[str]:
    """A note, if inherited error widens the limits of many ops that were not checked on their own inputs."""
    notes = []
    ruled = [(row, row.ruling.limit) for row in rows if row.ruling and row.input_error is not None]
    blunt = sum(
        limit > (1e-3 if eps_of(row.value.dtype) <= EPS32 else 0.25)
        for row, limit in ruled
        if not row.verified
    )
    if blunt > len(ruled) / 10:
        notes.append(
            f"inherited error blunts the check of {blunt} of {len(ruled)} tensors (see their limits); "
            "msprobe.shadow, or a golden from this machine, resolves smaller faults"
        )
    return notes
