"""What only one of two dumps has, and whether that is harmless."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import accumulate

from pytest_msprobe.judge.findings import Findings
from pytest_msprobe.judge.op_traits import Trait, traits_of
from pytest_msprobe.judge.run.closing import bluntness, listed
from pytest_msprobe.judge.run.stored_results import numbers_of, results_of
from pytest_msprobe.judge.verdict import Finding, Row
from pytest_msprobe.store.msprobe.names import parameter_of
from pytest_msprobe.tools.stored.dump_judge.pairing import EntryPairing
from pytest_msprobe.trace.records import Op, Trace


def close(
    findings: Findings, actual: Trace, golden: Trace, order: EntryPairing, *, loose: bool, forked: bool
) -> None:
    steps = {op.scope.step for index, op in enumerate(golden.ops) if order.owner[index] >= 0}
    added = _unpaired(actual, order.partner, golden, {s for s, old in order.steps.items() if old in steps})
    removed = _unpaired(golden, order.owner, actual, steps)
    for op in (golden.ops[index] for index in removed):
        findings.rows.extend(
            Row(op, slot, golden.values[value], status="missing") for slot, value in op.outputs.items()
        )
    if not findings.faults and not forked:
        first = next(_unverified(actual, golden, order, added, removed, loose), None)
        if first is None:
            first = next(_holes(actual, golden, order, added, removed), None)
        if first is not None:
            findings.blame(first)
    findings.sort_by_position()
    if findings.faults:
        return
    sides = ("this run", [actual.ops[i] for i in added]), ("the golden", [golden.ops[i] for i in removed])
    for side, ops in sides:
        if working := [
            op for op in ops if op.kind != "op" or Trait.OPTIONAL_IN_DUMPS not in traits_of(op.op)
        ]:
            findings.notes.append(f"not compared, as only {side} has them: {listed(working)}")
    findings.notes += bluntness(findings.rows)


def require_figures(findings: Findings, actual: Trace, rows: list[Row]) -> None:
    """``rows`` have figures on one side only. Fail if a result is among them, or much of the run."""
    if findings.faults or not rows or not findings.verdict.compared:
        return
    many = len(rows) > findings.verdict.compared / 10
    is_result = results_of(actual)
    if row := next((row for row in rows if many or is_result(row)), None):
        detail = f"only one side has figures for its {row.slot}, so it cannot be compared; dump again"
        findings.blame(Finding(row.op, "structure", detail, position=len(actual.ops)))
    else:
        findings.notes.append(f"not compared, as one side has no figures: {listed(row.op for row in rows)}")


def without_order(findings: Findings) -> None:
    """For a dump whose keys were sorted: an op that is wrong on the same inputs is at fault in any order."""
    findings.faults.sort(key=lambda finding: finding.input_error is None)
    if findings.faults and findings.faults[0].input_error is None:
        first = findings.faults[0]
        first.detail += "; the dump's keys were sorted, so which entry differs first cannot be known"


def _holes(
    actual: Trace, golden: Trace, order: EntryPairing, added: list[int], removed: list[int]
) -> Iterator[Finding]:
    """Fail if much of either side is neither paired nor replaced by other calls with the same result."""
    added = _working(actual, added)
    removed = _working(golden, removed)
    # A stretch of unpaired entries is known by the golden's paired entry that comes before it.
    ours = list(accumulate(order.partner, _latest))
    theirs = list(
        accumulate((index if owner >= 0 else -1 for index, owner in enumerate(order.owner)), _latest)
    )
    sides = (
        (golden, removed, theirs, order.owner, {ours[index] for index in added}, "this run"),
        (actual, added, ours, order.partner, {theirs[index] for index in removed}, "the golden"),
    )
    for trace, unpaired, stretch, partners, replaced, other in sides:
        if not unpaired:
            continue
        taken = {numbers_of(trace.values[value]) for op in trace.ops for value in op.inputs.values()}
        lacking = []
        for index in unpaired:
            op = trace.ops[index]
            if op.phase == "forward":
                leads_on = any(numbers_of(trace.values[value]) in taken for value in op.outputs.values())
                if stretch[index] not in replaced or not leads_on:
                    lacking.append(op)
            elif order.alike and op.forward is not None and partners[op.forward] >= 0:
                lacking.append(op)
        total = len(unpaired) + len(
            _working(trace, [i for i, partner in enumerate(partners) if partner >= 0])
        )
        # Two tools, or two releases of one, record other calls of the same run.
        if len(lacking) > max(2, total * (0.1 if order.alike else 0.5)):
            detail = f"{other} has nothing for {len(lacking)} of {total} entries, from this one on"
            advice = "dump both alike, or give a mapping file"
            yield Finding(lacking[0], "structure", f"{detail}; {advice}", position=len(actual.ops))


def _latest(before: int, partner: int) -> int:
    return partner if partner >= 0 else before


def _working(trace: Trace, places: list[int]) -> list[int]:
    return [
        index
        for index in places
        if trace.ops[index].kind != "op" or Trait.OPTIONAL_IN_DUMPS not in traits_of(trace.ops[index].op)
    ]


def _unpaired(trace: Trace, partners: Sequence[int], other: Trace, steps: set[int]) -> list[int]:
    """Within the steps and the levels that both sides have."""
    kinds = {op.kind for op in other.ops}
    kinds |= {"gradient"} if "module" in kinds else set()
    return [
        index
        for index, op in enumerate(trace.ops)
        if partners[index] < 0 and op.kind in kinds and op.scope.step in steps and op.outputs
    ]


def _tail(trace: Trace, partners: Sequence[int], unpaired: list[int]) -> list[int]:
    """The calls that no paired entry follows in their step, so that nothing vouches for them."""
    last = {trace.ops[index].scope.step: index for index, partner in enumerate(partners) if partner >= 0}
    return [
        index
        for index in unpaired
        if index > last[(op := trace.ops[index]).scope.step] and op.kind in ("op", "module")
        if op.kind == "module" or Trait.OPTIONAL_IN_DUMPS not in traits_of(op.op)
    ]


def _unverified(
    actual: Trace, golden: Trace, order: EntryPairing, added: list[int], removed: list[int], loose: bool
) -> Iterator[Finding]:
    end = len(actual.ops)
    ours = order.sorts[0]
    alike = order.alike
    (now, then) = (trace.options.get("release", 0) for trace in (actual, golden))
    extra = [
        index for index in _tail(actual, order.partner, added) if actual.ops[index].kind == "op" or alike
    ]
    phases = {op.phase for op in actual.ops}
    chose_forward = "forward" in str(golden.options.get("chosen"))

    def would_be_recorded(op: Op) -> bool:
        if op.phase == "backward" and loose and chose_forward:
            return False  # msprobe keeps to the entries named, and we bring their backward passes along
        if op.phase == "backward":
            return not loose or "backward" not in (
                *phases,
                actual.options.get("phase") == "forward" and "backward",
            )
        filtered = any(actual.options.get(key) for key in ("ops", "modules", "between", "exclude"))
        everything = (
            not actual.options.get("dump")
            and not filtered
            and op.kind == "op"
            and bool(golden.options.get("dump"))
        )
        older = not loose and now <= then  # msprobe 8 records all that 26 does
        return older or order.key(op) in ours or everything or (bool(extra) and not loose)

    lacking = [op for i in _tail(golden, order.owner, removed) if would_be_recorded(op := golden.ops[i])]
    if extra and lacking and actual.ops[extra[0]].phase == lacking[0].phase:
        yield Finding(
            actual.ops[extra[0]],
            "structure",
            f"the golden has {lacking[0].op} in its place",
            position=extra[0],
        )
    elif lacking:
        more = f", nor the {len(lacking) - 1} after it" * (len(lacking) > 1)
        yield Finding(
            lacking[0], "structure", f"this run ends without this entry of the golden{more}", position=end
        )
    elif extra and not loose and then <= now:
        yield Finding(
            actual.ops[extra[0]], "structure", "the golden ends before this entry", position=extra[0]
        )
    weights = {value.name for value in actual.values}  # of one that is tied, only the first name
    for op in (golden.ops[index] for index in removed):
        owned = (
            alike and op.scope.module in actual.modules
        ) or f"{op.scope.module}.{parameter_of(op)}" in weights
        expected = op.kind == "save" or (op.kind == "gradient" and owned and "backward" in phases)
        if expected and order.key(op) not in ours:
            yield Finding(op, "structure", "the golden has this and this run does not", position=end)
    for index in added if alike else ():
        op = actual.ops[index]
        if (
            op.kind == "gradient"
            and op.scope.module in golden.modules
            and order.key(op, ours=True) not in order.sorts[1]
        ):
            yield Finding(
                op, "structure", "this run has this gradient and the golden does not", position=index
            )
