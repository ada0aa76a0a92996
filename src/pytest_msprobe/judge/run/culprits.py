"""Move the blame from where a change was first measured to where the user would mend it."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import islice

from msgspec import structs

from pytest_msprobe.judge.op_traits import Trait, traits_of
from pytest_msprobe.judge.reasons import Reason, Why
from pytest_msprobe.judge.run.align import WINDOW
from pytest_msprobe.judge.run.blame import moves_only
from pytest_msprobe.judge.verdict import Finding
from pytest_msprobe.trace.records import Op, Trace


def move_findings_to_culprits(
    findings: list[Finding], actual: Trace, golden: Trace, partners: Mapping[int, int]
) -> list[Finding]:
    """Return the findings with each moved to the op or module that the user would have to mend.

    ``partners`` holds the golden's op for each op of the run that has one.
    """
    in_backward = [f for f in findings if f.cause == "structure" and f.op.phase == "backward"]
    if in_backward and (cut := _cut_gradient(in_backward[0], actual, golden, partners)):
        # One detach explains all the changes to the backward pass, and takes the place of the first.
        explained = {id(finding) for finding in in_backward[1:]}
        findings = [finding for finding in findings if id(finding) not in explained]
        findings = [cut if finding is in_backward[0] else finding for finding in findings]
    findings = findings[:1] + _really_changed(findings[1:], actual, golden)
    shared_modules = actual.modules.keys() & golden.modules.keys()
    called_by_one = shared_modules & (_called_modules(actual.ops) ^ _called_modules(golden.ops))
    return [
        _move_to_caller(_move_to_first_use(finding, actual), golden, called_by_one) for finding in findings
    ]


def _really_changed(findings: list[Finding], actual: Trace, golden: Trace) -> list[Finding]:
    """Leave out ops that both sides have, and that have only failed to pair behind the first change."""
    ours = Counter((op.scope, op.op, op.phase) for op in actual.ops)
    theirs = Counter((op.scope, op.op, op.phase) for op in golden.ops)
    kept = []
    for finding in findings:
        key = finding.op.scope, finding.op.op, finding.op.phase
        if not finding.has_reason(Why.OP_ADDED, Why.OP_REMOVED, Why.DETACH_ADDED) or ours[key] != theirs[key]:
            kept.append(finding)
    return kept


def _move_to_first_use(finding: Finding, trace: Trace) -> Finding:
    """Move the blame for an input past the ops that only collate it, to the first that uses it."""
    ops = trace.ops
    index = finding.position
    if finding.cause != "inputs" or finding.op is not ops[index]:
        return finding
    while ops[index].kind == "op" and ops[index].scope.call < 0 and moves_only(ops[index], trace):
        if not (users := _consumer_ops(trace, index)):
            break
        index = users[0]
    if index == finding.position:
        return finding
    reason = Reason(Why.COMES_IN_THROUGH, op=finding.op.op, location=finding.op.location)
    return dataclasses.replace(finding, op=ops[index], reasons=finding.reasons_with(reason), slot="")


def _consumer_ops(trace: Trace, index: int) -> list[int]:
    """Return the next few ops that take an op's outputs."""
    made = set(trace.ops[index].outputs.values())
    later = range(index + 1, len(trace.ops))
    return list(islice((i for i in later if not made.isdisjoint(trace.ops[i].inputs.values())), WINDOW))


def _cut_gradient(
    finding: Finding, actual: Trace, golden: Trace, partners: Mapping[int, int]
) -> Finding | None:
    """Find a detach that only one side has, behind which only the other side sends a gradient back."""
    sides = (
        (actual, golden, partners, Why.DETACH_ADDED),
        (golden, actual, {b: a for a, b in partners.items()}, Why.DETACH_REMOVED),
    )
    for own, other, partner, code in sides:
        cuts = [
            i for i, op in enumerate(own.ops) if Trait.STOPS_GRADIENT in traits_of(op.op) and i not in partner
        ]
        sent = _gradients_sent(own)
        sent_there = _gradients_sent(other)
        for index in cuts:
            for user in _consumer_ops(own, index):
                if user in partner and sent_there.get(partner[user], set()) - sent.get(user, set()):
                    return dataclasses.replace(finding, op=own.ops[index], reasons=(Reason(code),))
    return None


def _gradients_sent(trace: Trace) -> dict[int, set[str]]:
    """Return for each forward op the slots for which its backward op has made a gradient."""
    return {op.forward: set(op.outputs) for op in trace.ops if op.forward is not None}


def _called_modules(ops: list[Op]) -> set[str]:
    """Return the paths of the modules in which these ops have run, and of those around them."""
    paths = {""}
    for path in {op.scope.module for op in ops}:
        while path not in paths:
            paths.add(path)
            path = path.rpartition(".")[0]
    return paths


def _enclosing_modules(path: str, trace: Trace) -> Iterator[str]:
    """Yield a module and those around it, but for containers that have no code of their own."""
    while path:
        if trace.modules.get(path) not in ("ModuleList", "ModuleDict", "CellList", "CellDict"):
            yield path
        path = path.rpartition(".")[0]
    yield ""


def _caller_of(path: str, trace: Trace) -> str | None:
    """Return the path of the module that calls this one, or None for the model itself."""
    return next(islice(_enclosing_modules(path, trace), 1, None), None)


def _move_to_caller(finding: Finding, golden: Trace, called_by_one: set[str]) -> Finding:
    """Name a module further out, if one run does not call it, or it has passed in the wrong tensor."""
    own = path = finding.op.scope.module
    if finding.given_value is not None:
        touching = (
            op for op in golden.ops if finding.given_value in (*op.inputs.values(), *op.outputs.values())
        )
        holders = _called_modules([op for op in touching if op.kind == "op" and op.phase == "forward"])
        path = next(outer for outer in _enclosing_modules(own, golden) if outer in holders)
        reason = Reason(Why.PASSED_IN_BY_MODULE, module=path) if path else Reason(Why.PASSED_IN_BY_MODEL)
    elif finding.cause == "structure" and own in called_by_one:
        path = [outer for outer in _enclosing_modules(own, golden) if outer in called_by_one][-1]
        reason = Reason(Why.CALLED_BY_ONE_RUN, module=path)
        caller = _caller_of(path, golden)
        if caller is not None and any(
            other != path and _caller_of(other, golden) == caller for other in called_by_one
        ):
            path = caller  # The caller leaves out several of its children.
    if path == own:
        return finding
    op = structs.replace(finding.op, scope=structs.replace(finding.op.scope, module=path))
    return dataclasses.replace(finding, op=op, reasons=finding.reasons_with(reason))
