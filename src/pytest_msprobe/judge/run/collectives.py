"""What one rank cannot judge alone: the results of collectives, and which fault came first."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

from msgspec import Struct

from pytest_msprobe.judge import limits
from pytest_msprobe.judge.codes import Cause
from pytest_msprobe.judge.findings import Findings
from pytest_msprobe.judge.limits import Ruling
from pytest_msprobe.judge.verdict import Finding, PendingCollective, RankContribution, Verdict
from pytest_msprobe.trace.dtypes import FLOATS
from pytest_msprobe.trace.records import Trace, Value


class RankSummary(Struct):
    """What a rank tells the others once its own ops are judged."""

    first_fault: int | None  # a position in its run
    crossings: list[tuple[str, int]]  # each collective, and the position at which it was launched
    shares: dict[str, RankContribution]


def first_own(verdict: Verdict) -> int | None:
    """Where a rank has its first fault, other than in what a collective has brought it."""
    own = (f for f in verdict.findings if not (f.op.collective and f.slot.startswith(("out", "after"))))
    return next((finding.position for finding in own), None)


def untouched_shares(trace: Trace) -> dict[str, RankContribution]:
    """For a run that has the very bits of its golden."""
    return {
        op.collective.key: RankContribution(
            0.0, total_norm([trace.values[index] for index in op.inputs.values()])
        )
        for op in trace.ops
        if op.collective
    }


def total_norm(values: Sequence[Value]) -> float:
    return math.hypot(*(value.summary.norm for value in values if value.summary))


def tainted_from(accounts: Mapping[int, RankSummary]) -> dict[int, float]:
    """For each rank, the position from which a fault of another rank may have reached it."""
    launches: dict[str, list[tuple[int, int]]] = defaultdict(list)
    for rank, account in accounts.items():
        for key, position in account.crossings:
            launches[key].append((rank, position))
    own = {rank: math.inf if a.first_fault is None else a.first_fault for rank, a in accounts.items()}
    reached = dict.fromkeys(accounts, math.inf)
    spreading = any(position < math.inf for position in own.values())
    while spreading:
        spreading = False
        for key, members in launches.items():
            sources = {rank for rank, at in members if own[rank] <= at or reached[rank] < at}
            if ">" in key:  # a message goes one way
                sources &= {int(key.partition(">")[0])}
            for rank, at in members:
                if sources - {rank} and at < reached[rank]:
                    reached[rank] = at
                    spreading = True
    return reached


def settle(verdict: Verdict, rank: int, accounts: Mapping[int, RankSummary]) -> float:
    """Judge this rank's collectives, and drop what follows from other ranks' faults.

    Returns the position from which those may have had an effect.
    """
    reached = tainted_from(accounts)[rank]
    findings = Findings(verdict)
    for awaited in verdict.awaited:
        row = awaited.row
        collective = awaited.row.op.collective
        assert collective is not None and row.difference is not None
        shares = {r: a.shares[collective.key] for r, a in accounts.items() if collective.key in a.shares}
        row.ruling = _ruling(awaited, list(shares.values()), complete=len(shares) >= len(collective.group))
        if row.ruling.passed:
            row.status = "passed"
        elif awaited.position >= reached or any(share.faulty for share in shares.values()):
            row.status = "downstream"
        elif any(share.unbounded for share in shares.values()):
            row.status = "not compared"
        else:
            row.status = "failed"
            unwatched = sorted(set(collective.group) - accounts.keys())
            findings.blame_once(_finding(awaited, unwatched), key=row.op.name)
    findings.sort_by_position()
    if findings.faults and findings.faults[0].op.name in findings.fault_by_key:
        # Behind a faulty collective, a gradient, a loss or a parameter that differs is no fault of its own.
        findings.withdraw(f for f in findings.faults if f.op.kind != "op" and not f.op.collective)
    return reached


def _ruling(awaited: PendingCollective, shares: list[RankContribution], *, complete: bool) -> Ruling:
    difference = awaited.row.difference
    collective = awaited.row.op.collective
    assert difference is not None and collective is not None
    if difference.mismatch or awaited.golden.dtype not in FLOATS:
        return Ruling(passed=False, error=difference.error, limit=0.0, rule="exact match")
    inherited = max((share.error for share in shares), default=0.0)
    if collective.alone:  # errors add up, however much the ranks' shares cancel
        cancelling = max(1.0, sum(share.norm for share in shares) / difference.scale)
        limit = cancelling * (2 * limits.GAIN * inherited + limits.rounding(awaited.eps, len(shares)))
    else:
        limit = limits.blind(inherited, awaited.eps, awaited.terms * len(shares))
    rule = "rounding and the errors that the ranks brought along"
    if not complete and limit < (ceiling := limits.ceiling(awaited.eps)):
        limit = ceiling
        rule = "the ceiling for values from unwatched ranks"
    return Ruling(passed=difference.error <= limit, error=difference.error, limit=limit, rule=rule)


def _finding(awaited: PendingCollective, unwatched: list[int]) -> Finding:
    row = awaited.row
    golden = awaited.golden
    assert row.op.collective is not None and row.difference is not None
    size = len(row.op.collective.group)
    cause: Cause = "communication"
    detail = "what every rank put in agrees with its golden"
    if unwatched := [rank for rank in unwatched if rank >= 0]:
        cause = "inputs"
        detail = f"it may come from a rank that is not watched: {', '.join(map(str, unwatched))}"
    elif row.value.summary and golden.summary and golden.summary.norm and size > 1:
        ratio = row.value.summary.norm / golden.summary.norm
        if math.isclose(ratio, size, rel_tol=0.02):
            detail = f"it is {size} times the golden, as with a sum in place of a mean"
        elif math.isclose(ratio, 1 / size, rel_tol=0.02):
            detail = f"it is 1/{size} of the golden, as with a mean in place of a sum"
    return Finding(
        row.op,
        cause,
        detail,
        position=awaited.position,
        value=row.value,
        slot=row.slot,
        ruling=row.ruling,
        golden=golden,
    )
