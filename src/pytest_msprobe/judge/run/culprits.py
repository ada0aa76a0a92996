"""Move the blame from where a change was first measured to where the user would mend it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import islice

from msgspec import structs

from pytest_msprobe.judge.op_traits import Trait, traits_of
from pytest_msprobe.judge.run.align import WINDOW
from pytest_msprobe.judge.run.blame import moves_only
from pytest_msprobe.judge.run.edits import ADDED, REMOVED
from pytest_msprobe.judge.verdict import Finding
from pytest_msprobe.trace.records import Op, Trace


def culprits(
    findings: list[Finding], actual: Trace, golden: Trace, partners: Mapping[int, int]
) -> list[Finding]:
    """``partners`` holds the golden's op for each op of the run that has one."""
    in_backward = [f for f in findings if f.cause == "structure" and f.op.phase == "backward"]
    if in_backward and (cut := _cut_gradient(in_backward[0], actual, golden, partners)):
        findings = [
            cut if f is in_backward[0] else f for f in findings if not any(f is g for g in in_backward[1:])
        ]
    findings = findings[:1] + _really_changed(findings[1:], actual, golden)
    skipped = (actual.modules.keys() & golden.modules.keys()) & (_called(actual.ops) ^ _called(golden.ops))
    return [_in_caller(_first_use(finding, actual), golden, skipped) for finding in findings]


def _really_changed(findings: list[Finding], actual: Trace, golden: Trace) -> list[Finding]:
    """Leave out ops that both sides have, and that have only failed to pair behind the first change."""
    counts = [Counter((op.scope, op.op, op.phase) for op in trace.ops) for trace in (actual, golden)]
    return [
        finding
        for finding in findings
        if not finding.detail.startswith((ADDED, REMOVED))
        or len({count[finding.op.scope, finding.op.op, finding.op.phase] for count in counts}) > 1
    ]


def _first_use(finding: Finding, trace: Trace) -> Finding:
    """For an input, pass over the ops that only collate it, to the first that uses it."""
    ops = trace.ops
    index = finding.position
    if finding.cause != "inputs" or finding.op is not ops[index]:
        return finding
    while ops[index].kind == "op" and ops[index].scope.call < 0 and moves_only(ops[index], trace):
        if not (users := _users(trace, index)):
            break
        index = users[0]
    if index == finding.position:
        return finding
    detail = f"{finding.detail}; it comes in through {finding.op.op} at {finding.op.location}"
    return replace(finding, op=ops[index], detail=detail, slot="")


def _users(trace: Trace, index: int) -> list[int]:
    """The next few ops that take an op's outputs."""
    made = set(trace.ops[index].outputs.values())
    later = range(index + 1, len(trace.ops))
    return list(islice((i for i in later if not made.isdisjoint(trace.ops[i].inputs.values())), WINDOW))


def _cut_gradient(
    finding: Finding, actual: Trace, golden: Trace, partners: Mapping[int, int]
) -> Finding | None:
    """A detach that only one side has, behind which only the other side sends a gradient back."""
    sides = (
        (actual, golden, partners, "this op is not in the golden, and it cuts off a gradient"),
        (golden, actual, {b: a for a, b in partners.items()}, "the golden cuts off a gradient here"),
    )
    for own, other, partner, detail in sides:
        cuts = [
            i for i, op in enumerate(own.ops) if Trait.STOPS_GRADIENT in traits_of(op.op) and i not in partner
        ]
        sent = _gradients_sent(own)
        sent_there = _gradients_sent(other)
        for index in cuts:
            for user in _users(own, index):
                if user in partner and sent_there.get(partner[user], set()) - sent.get(user, set()):
                    return replace(finding, op=own.ops[index], detail=detail)
    return None


def _gradients_sent(trace: Trace) -> dict[int, set[str]]:
    return {op.forward: set(op.outputs) for op in trace.ops if op.forward is not None}


def _called(ops: list[Op]) -> set[str]:
    """The modules that have run, and those that hold them."""
    paths = {""}
    for path in {op.scope.module for op in ops}:
        while path not in paths:
            paths.add(path)
            path = path.rpartition(".")[0]
    return paths


def _outwards(path: str, trace: Trace) -> Iterator[str]:
    """A module and those around it, but for containers that have no code of their own."""
    while path:
        if trace.modules.get(path) not in ("ModuleList", "ModuleDict", "CellList", "CellDict"):
            yield path
        path = path.rpartition(".")[0]
    yield ""


def _in_caller(finding: Finding, golden: Trace, skipped: set[str]) -> Finding:
    """Name a module further out, if that is not called at all, or has chosen which tensor to pass in."""
    own = path = finding.op.scope.module
    if finding.given is not None:
        touching = (op for op in golden.ops if finding.given in (*op.inputs.values(), *op.outputs.values()))
        holders = _called([op for op in touching if op.kind == "op" and op.phase == "forward"])
        path = next(outer for outer in _outwards(own, golden) if outer in holders)
        detail = f"the tensor is passed in by {path or 'the model or its caller'}"
    elif finding.cause == "structure" and own in skipped:
        path = [outer for outer in _outwards(own, golden) if outer in skipped][-1]
        detail = f"only one of the runs calls {path}"
        caller = [*_outwards(path, golden)][:2][-1]
        if any(other != path and [*_outwards(other, golden)][1:2] == [caller] for other in skipped):
            path = caller  # it leaves out several of its children
    if path == own:
        return finding
    op = structs.replace(finding.op, scope=structs.replace(finding.op.scope, module=path))
    return replace(finding, op=op, detail=f"{finding.detail}; {detail}")
