"""The end of a check: what only one side has, and whether that is harmless."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterable
from itertools import islice

from pytest_msprobe.trace.dtypes import EPS32, eps_of
from pytest_msprobe.trace.records import Op, Trace
from pytest_msprobe.verdict.align import WINDOW
from pytest_msprobe.verdict.judge import Judge
from pytest_msprobe.verdict.result import Finding, Row, Verdict

RESULTS = ("output", "gradient", "state", "save")


def close(judge: Judge, *, strict: bool) -> Verdict:
    verdict, aligner = judge.verdict, judge.aligner
    added = [i for i in range(len(judge.actual.ops)) if i not in aligner.partner]
    removed = [i for i in range(len(judge.golden.ops)) if i not in aligner.taken]
    if not verdict.findings and not judge.ledger.forked:
        _compare_loose_ends(judge)
    if not verdict.findings and not judge.ledger.forked:
        _require_results(judge, added, removed)
    added_ops = [i for i in added if judge.actual.ops[i].kind == "op"]
    removed_ops = [judge.golden.ops[i] for i in removed if judge.golden.ops[i].kind == "op"]
    if not verdict.findings and (strict or judge.golden.options.get("store") == "structure"):
        _require_same_ops(judge, added_ops, removed_ops, arguments=strict)
    for op in (judge.golden.ops[i] for i in removed):
        verdict.rows += [Row(op, slot, judge.golden.values[v], "missing") for slot, v in op.outputs.items()]
    if judge.golden.options.get("level") == "module":
        verdict.rows = [row for row in verdict.rows if row.op.kind != "op" or row.status == "failed"]
    if not verdict.findings:
        verdict.notes += _notes(judge, [judge.actual.ops[i] for i in added_ops], removed_ops)
    verdict.findings.sort(key=lambda finding: finding.position)
    judge.chains.forget()
    return verdict


def _loose_ends(trace: Trace) -> list[tuple[int, str, int]]:
    """Results that no op takes up and no model returns: the loss, or what a plain function computes."""
    used = {parent for value in trace.values for parent in value.parents}
    for op in trace.ops:
        if op.kind in RESULTS:
            used.update(op.outputs.values())
        elif op.kind == "op" and op.phase == "forward":
            used.update(set(op.inputs.values()) - set(op.outputs.values()))
    everywhere = any(trace.options.get(key) for key in ("ops", "modules", "between", "tokens"))
    ends: dict[int, tuple[int, str, int]] = {}
    for index, op in enumerate(trace.ops):
        outside = everywhere or (
            op.scope.call < 0 and op.phase == "forward" and "backward" not in op.scope.lane
        )
        if op.kind == "op" and outside and used.isdisjoint(op.outputs.values()):
            ends |= {
                v: (index, slot, v)
                for slot, v in op.outputs.items()
                if v not in ends and trace.values[v].summary
            }
    return list(ends.values())


def _compare_loose_ends(judge: Judge) -> None:
    ledger = judge.ledger
    ours, theirs = _loose_ends(judge.actual), _loose_ends(judge.golden)
    by_shape: dict[tuple[int, ...], deque[tuple[int, str, int]]] = defaultdict(deque)
    for loose in sorted(ours, key=lambda end: ledger.standing(end[2]).measured):
        by_shape[judge.actual.values[loose[2]].shape].append(loose)
    spare = {end: None for end in ours if not ledger.standing(end[2]).measured}
    for index, _, value in theirs:
        if value in ledger.measured_golden or judge.verdict.findings:
            continue
        alike = by_shape[judge.golden.values[value].shape]
        nearby = list(islice(alike, WINDOW))
        end = next((end for end in nearby if judge.chains.assess(end[2], value).passed), None)
        end = (
            end or next((end for end in nearby if end in spare), None) or next(iter([*spare, *nearby]), None)
        )
        if end is None:
            judge.verdict.findings.append(_missing(judge, index, value))
            return
        if end in nearby:
            alike.remove(end)
        spare.pop(end, None)
        judge.observe(*end, value)
    # New ops on top of what used to be a final result change that result, unless they only look at it.
    finals = {value for _, _, value in theirs}
    for index, slot, value in spare:
        for root in ledger.actual.chain(value, lambda v: ledger.standing(v).measured)[1]:
            ends_there, new, old = (
                ledger.partner[root] in finals,
                judge.actual.values[value],
                judge.actual.values[root],
            )
            if ends_there and new.shape == old.shape and bool(eps_of(new.dtype)) == bool(eps_of(old.dtype)):
                judge.observe(index, slot, value, ledger.partner[root])
                break


def _missing(judge: Judge, index: int, value: int) -> Finding:
    ops = judge.golden.ops
    chain = judge.ledger.golden.chain(value, judge.ledger.measured_golden.__contains__)[0]
    first = next((i for i in chain if i not in judge.aligner.taken), chain[-1] if chain else index)
    detail = "the golden has this and this run does not"
    if first != index:
        detail = f"this run lacks {ops[index].name}, which came from this op in the golden"
    return Finding(ops[first], "structure", detail, len(judge.actual.ops))


def _require_results(judge: Judge, added: list[int], removed: list[int]) -> None:
    """A result that one side lacks was not compared, and so cannot pass."""
    actual, golden, findings = judge.actual.ops, judge.golden.ops, judge.verdict.findings
    for index in removed:
        if golden[index].kind in RESULTS:
            findings.append(_missing(judge, index, next(iter(golden[index].outputs.values()))))
            return
    for index in added:
        if actual[index].kind in RESULTS:
            findings.append(Finding(actual[index], "structure", "the golden has no such result", index))
            return
    for index, partner in judge.aligner.partner.items():
        if actual[index].kind in RESULTS and (
            slots := actual[index].outputs.keys() ^ golden[partner].outputs.keys()
        ):
            detail = f"only one of this run and the golden has {', '.join(sorted(slots)[:4])}"
            findings.append(Finding(actual[index], "structure", detail, index))
            return


def _require_same_ops(judge: Judge, added: list[int], removed: list[Op], *, arguments: bool) -> None:
    findings, why = judge.verdict.findings, "strict=True" if arguments else "store='structure'"
    if added:
        findings.append(
            Finding(judge.actual.ops[added[0]], "structure", f"this op is not in the golden ({why})", 0)
        )
    elif removed:
        findings.append(
            Finding(removed[0], "structure", f"the golden has this op and this run does not ({why})", 0)
        )
    elif judge.respelled and arguments:
        findings.append(
            Finding(judge.respelled[0], "arguments", f"it is called with other arguments ({why})", 0)
        )


def _list(ops: Iterable[Op]) -> str:
    names = [op.name for op in ops if op.phase == "forward"] or [op.name for op in ops]
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def _notes(judge: Judge, added: list[Op], removed: list[Op]) -> list[str]:
    notes = []
    parts = [f"{label} {_list(ops)}" for label, ops in (("added", added), ("removed", removed)) if ops]
    if parts:
        notes.append(f"the ops changed and the results agree: {'; '.join(parts)}")
    if judge.respelled:
        notes.append(f"arguments changed and the results agree: {_list(judge.respelled)}")
    rows = judge.verdict.rows
    if judge.ledger.forked:
        skipped = sum(row.status in ("not compared", "missing") for row in rows)
        notes.append(
            "an index or a shape differs because of a near tie or a rule; "
            f"{skipped} tensors after it were not compared"
        )
    limits = [
        (row.ruling.limit, eps_of(row.value.dtype))
        for row in rows
        if row.ruling and row.input_error is not None
    ]
    blunt = sum(limit > (1e-3 if eps <= EPS32 else 0.25) for limit, eps in limits)
    if blunt > len(limits) / 10:
        notes.append(
            f"inherited error blunts the check of {blunt} of {len(limits)} tensors (see their limits); "
            "a golden from this machine resolves smaller faults"
        )
    return notes
