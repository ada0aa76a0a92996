"""The end of a check: what only one side has, and whether that is harmless."""

from __future__ import annotations

from collections import OrderedDict, defaultdict, deque
from collections.abc import Hashable, Iterable
from itertools import chain, islice

from pytest_msprobe.errors import first_few
from pytest_msprobe.trace.dtypes import EPS32, eps_of
from pytest_msprobe.trace.ends import RESULTS, End, final_results, loose_ends, outputs
from pytest_msprobe.trace.records import Op, Scope
from pytest_msprobe.verdict.align import WINDOW
from pytest_msprobe.verdict.judge import Judge
from pytest_msprobe.verdict.result import Finding, Row, Verdict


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
        verdict.rows.extend(Row(op, s, judge.golden.values[v], "missing") for s, v in op.outputs.items())
    if judge.golden.options.get("level") == "module":
        verdict.rows[:] = [row for row in verdict.rows if row.op.kind != "op" or row.status == "failed"]
    if not verdict.findings:
        verdict.notes += _notes(judge, [judge.actual.ops[i] for i in added_ops], removed_ops)
    verdict.findings.sort(key=lambda finding: finding.position)
    judge.chains.forget()
    return verdict


def _has_bare_side(judge: Judge) -> bool:
    """Whether a module is being compared with a plain function, which has no record of its output."""
    return judge.rewritten and not (outputs(judge.actual) and outputs(judge.golden))


def _compare_loose_ends(judge: Judge) -> None:
    ledger = judge.ledger
    bare = _has_bare_side(judge)
    ours, theirs = (loose_ends(trace) + outputs(trace) * bare for trace in (judge.actual, judge.golden))
    _find_twins(judge, [end for end in theirs if end.value not in ledger.measured_golden and not end.inner])
    spare = {end: None for end in ours if not ledger.standing(end.value).measured}
    unmet = [end for end in theirs if end.value not in ledger.measured_golden]
    _compare_inner_ends(judge, [end for end in spare if end.inner], [end for end in unmet if end.inner])
    spare = OrderedDict.fromkeys(
        end for end in spare if not end.inner
    )  # a dict gets slow as its front empties
    by_shape: dict[tuple[int, ...], deque[End]] = defaultdict(deque)
    for loose in (*spare, *(end for end in ours if not end.inner and end not in spare)):
        by_shape[judge.actual.values[loose.value].shape].append(loose)
    for golden in unmet:
        if golden.inner or judge.verdict.findings:
            continue
        alike = by_shape[judge.golden.values[golden.value].shape]
        nearby = list(islice(alike, WINDOW))
        agreeing = (end for end in nearby if judge.chains.assess(end.value, golden.value).passed)
        name = judge.golden.ops[golden.op].op
        namesakes = (end for end in islice(spare, WINDOW) if judge.actual.ops[end.op].op == name)
        end = next(chain(agreeing, (end for end in nearby if end in spare), namesakes, spare, nearby), None)
        if end is None:
            judge.verdict.findings.append(_missing(judge, golden.op, golden.value))
            return
        if end in nearby:
            alike.remove(end)
        spare.pop(end, None)
        judge.observe(end.op, end.slot, end.value, golden.value)
    _compare_extensions(
        judge, spare, final_results(judge.golden) | {end.value for end in theirs if not end.inner}
    )


def _find_twins(judge: Judge, theirs: list[End]) -> None:
    """What ends in the golden may be a step on the way now, as a fused optimizer's counter is."""
    twins: dict[Hashable, End] = {}
    for index, op in enumerate(judge.actual.ops) if theirs else ():
        for slot, value in op.outputs.items():
            if op.kind == "op" and index not in judge.aligner.partner:
                twins.setdefault(judge.actual.values[value].content, End(index, slot, value, False))
    for golden in theirs:
        if twin := twins.get(judge.golden.values[golden.value].content):
            judge.observe(twin.op, twin.slot, twin.value, golden.value)


def _compare_inner_ends(judge: Judge, ours: list[End], theirs: list[End]) -> None:
    """Dead code may come and go. But what is still computed, and differs, may leave by a side door."""
    by_scope: dict[Scope, deque[End]] = defaultdict(deque)
    for end in ours:
        by_scope[judge.actual.ops[end.op].scope].append(end)
    for golden in theirs:
        old, then = judge.golden.ops[golden.op], judge.golden.values[golden.value]
        alike = [
            end
            for end in islice(by_scope[old.scope], WINDOW)
            if (judge.actual.ops[end.op].op, end.slot) == (old.op, golden.slot)
            or (eps_of(then.dtype) and judge.actual.values[end.value].describe() == then.describe())
        ]
        if alike and not judge.verdict.findings:
            end = next(
                (end for end in alike if judge.chains.assess(end.value, golden.value).passed), alike[0]
            )
            by_scope[old.scope].remove(end)
            judge.observe(end.op, end.slot, end.value, golden.value)


def _compare_extensions(judge: Judge, ends: Iterable[End], finals: set[int]) -> None:
    """New ops on top of what was a final result change that result, unless they only reduce or test it."""
    ledger, values = judge.ledger, judge.actual.values
    for end in ends:
        new = values[end.value]
        for root in sorted(ledger.unmeasured_ancestry(end.value)[1]):
            alike = new.shape == values[root].shape and bool(eps_of(new.dtype)) == bool(
                eps_of(values[root].dtype)
            )
            if alike and ledger.partner[root] in finals and not judge.verdict.findings:
                judge.observe(end.op, end.slot, end.value, ledger.partner[root])
                break


def _missing(judge: Judge, index: int, value: int) -> Finding:
    ops = judge.golden.ops
    ancestors = judge.ledger.unmeasured_golden_ops(value)
    first = next(
        (i for i in ancestors if i not in judge.aligner.taken), ancestors[-1] if ancestors else index
    )
    detail = "the golden has this and this run does not"
    if first != index:
        detail = f"this run lacks {ops[index].name}, which came from this op in the golden"
    return Finding(ops[first], "structure", detail, len(judge.actual.ops))


def _require_results(judge: Judge, added: list[int], removed: list[int]) -> None:
    """A result that one side lacks was not compared, and so cannot pass."""
    actual, golden, findings = judge.actual.ops, judge.golden.ops, judge.verdict.findings
    required = set(RESULTS) - ({"output"} if _has_bare_side(judge) else set())
    for index in removed:
        if golden[index].kind in required:
            findings.append(_missing(judge, index, next(iter(golden[index].outputs.values()))))
            return
    for index in added:
        if actual[index].kind in required:
            value = next(iter(actual[index].outputs.values()))
            ancestors = judge.ledger.unmeasured_ancestry(value)[0]
            first = next((i for i in ancestors if i not in judge.aligner.partner), index)
            findings.append(
                Finding(actual[first], "structure", f"the golden has no {actual[index].name}", first)
            )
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


def listed(ops: Iterable[Op]) -> str:
    names = [*dict.fromkeys([op.name for op in ops if op.phase == "forward"] or [op.name for op in ops])]
    return first_few(names)


def _notes(judge: Judge, added: list[Op], removed: list[Op]) -> list[str]:
    notes = []
    parts = [f"{label} {listed(ops)}" for label, ops in (("added", added), ("removed", removed)) if ops]
    if parts:
        notes.append(f"the ops changed and the results agree: {'; '.join(parts)}")
    if judge.respelled:
        notes.append(f"arguments changed and the results agree: {listed(judge.respelled)}")
    rows = judge.verdict.rows
    if judge.ledger.forked:
        skipped = sum(row.status in ("not compared", "missing") for row in rows)
        notes.append(
            "an index or a shape differs because of a near tie or a rule; "
            f"{skipped} tensors after it were not compared"
        )
    return notes + bluntness(rows)


def bluntness(rows: list[Row]) -> list[str]:
    notes = []
    limits = [
        (row.ruling.limit, eps_of(row.value.dtype))
        for row in rows
        if row.ruling and row.input_error is not None
    ]
    blunt = sum(limit > (1e-3 if eps <= EPS32 else 0.25) for limit, eps in limits)
    if blunt > len(limits) / 10:
        notes.append(
            f"inherited error blunts the check of {blunt} of {len(limits)} tensors (see their limits); "
            "msprobe.shadow, or a golden from this machine, resolves smaller faults"
        )
    return notes
