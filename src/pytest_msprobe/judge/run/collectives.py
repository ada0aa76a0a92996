"""Judge what one rank cannot judge alone: the results of collectives, and whose fault came first."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

from msgspec import Struct

from pytest_msprobe.judge import limits
from pytest_msprobe.judge.codes import Cause
from pytest_msprobe.judge.findings import Findings
from pytest_msprobe.judge.limits import Ruling
from pytest_msprobe.judge.reasons import Reason, Why
from pytest_msprobe.judge.verdict import Finding, PendingCollective, RankContribution, Verdict
from pytest_msprobe.trace.dtypes import FLOATS
from pytest_msprobe.trace.records import Trace, Value

# A result whose norm is within this share of n or 1/n times the golden's is explained as a sum for a mean, or
# the reverse. That leaves room for bfloat16's rounding. It chooses only the wording, never the verdict.
_SAME_FACTOR = 0.02
# The other ranks' errors are estimates from fingerprints too, so a reduction gets twice the usual gain.
_GAIN_OF_REDUCTION = 2 * limits.GAIN


class RankSummary(Struct):
    """What a rank tells the others once its own ops are judged."""

    first_fault: int | None  # the position in its run of the first fault of its own
    crossings: list[tuple[str, int]]  # each collective, and the position at which it was launched
    shares: dict[str, RankContribution]  # what it has put into each collective


def first_own_fault(verdict: Verdict) -> int | None:
    """Return the position of a rank's first fault, leaving out what collectives have delivered to it."""
    own = (f for f in verdict.findings if not (f.op.collective and f.slot.startswith(("out", "after"))))
    return next((finding.position for finding in own), None)


def exact_contributions(trace: Trace) -> dict[str, RankContribution]:
    """Return the contributions to collectives of a run that has the very bits of its golden."""
    return {
        op.collective.key: RankContribution(
            0.0, total_norm([trace.values[index] for index in op.inputs.values()])
        )
        for op in trace.ops
        if op.collective
    }


def total_norm(values: Sequence[Value]) -> float:
    """Return the L2 norm of these tensors taken together."""
    return math.hypot(*(value.summary.norm for value in values if value.summary))


def _first_affected_positions(summaries: Mapping[int, RankSummary]) -> dict[int, float]:
    """Return for each rank the position from which another's fault may have reached it."""
    launches: dict[str, list[tuple[int, int]]] = defaultdict(list)
    for rank, summary in summaries.items():
        for key, position in summary.crossings:
            launches[key].append((rank, position))
    own = {rank: math.inf if a.first_fault is None else a.first_fault for rank, a in summaries.items()}
    reached = dict.fromkeys(summaries, math.inf)
    spreading = any(position < math.inf for position in own.values())
    while spreading:
        spreading = False
        for key, members in launches.items():
            sources = {rank for rank, at in members if own[rank] <= at or reached[rank] < at}
            if ">" in key:  # The key of a send is "source>target...", and a message goes one way.
                sources &= {int(key.partition(">")[0])}
            for rank, at in members:
                if sources - {rank} and at < reached[rank]:
                    reached[rank] = at
                    spreading = True
    return reached


def judge_collectives(verdict: Verdict, rank: int, summaries: Mapping[int, RankSummary]) -> float:
    """Judge this rank's collectives, and drop what follows from other ranks' faults.

    Returns the position from which those may have had an effect.
    """
    reached = _first_affected_positions(summaries)[rank]
    findings = Findings(verdict)
    for pending in verdict.awaited:
        row = pending.row
        collective = pending.row.op.collective
        assert collective is not None and row.difference is not None
        shares = {r: a.shares[collective.key] for r, a in summaries.items() if collective.key in a.shares}
        row.ruling = _judge_collective(
            pending, list(shares.values()), complete=len(shares) >= len(collective.group)
        )
        if row.ruling.passed:
            row.status = "passed"
        elif pending.position >= reached or any(share.faulty for share in shares.values()):
            row.status = "downstream"
        elif any(share.unbounded for share in shares.values()):
            row.status = "not compared"
        else:
            row.status = "failed"
            unwatched = sorted(set(collective.group) - summaries.keys())
            findings.blame_once(_explain_failure(pending, unwatched), key=row.op.name)
    findings.sort_by_position()
    if findings.faults and findings.faults[0].op.name in findings.fault_by_key:
        # Behind a faulty collective, a gradient, a loss or a parameter that differs is no fault of its own.
        findings.withdraw(f for f in findings.faults if f.op.kind != "op" and not f.op.collective)
    return reached


def _judge_collective(
    pending: PendingCollective, shares: list[RankContribution], *, complete: bool
) -> Ruling:
    """Hold a collective's result to the errors that the ranks have put in.

    ``complete`` says that every rank of its group was watched.
    """
    difference = pending.row.difference
    collective = pending.row.op.collective
    assert difference is not None and collective is not None
    if difference.mismatch or pending.golden.dtype not in FLOATS:
        return Ruling(passed=False, error=difference.error, limit=0.0, rule="exact match")
    inherited = max((share.error for share in shares), default=0.0)
    if collective.alone:  # Absolute errors add up, however much the ranks' contributions cancel.
        cancelling = max(1.0, sum(share.norm for share in shares) / difference.scale)
        limit = cancelling * (
            _GAIN_OF_REDUCTION * inherited + limits.rounding_error_limit(pending.eps, len(shares))
        )
    else:
        limit = limits.without_rerun(inherited, pending.eps, pending.terms * len(shares))
    rule = "rounding and the errors that the ranks brought along"
    if not complete and limit < (ceiling := limits.output_drift_ceiling(pending.eps)):
        limit = ceiling
        rule = "the ceiling for values from unwatched ranks"
    return Ruling(passed=difference.error <= limit, error=difference.error, limit=limit, rule=rule)


def _explain_failure(pending: PendingCollective, unwatched: list[int]) -> Finding:
    """Make the finding for a collective that has failed, with the likeliest reason."""
    row = pending.row
    golden = pending.golden
    assert row.op.collective is not None and row.difference is not None
    size = len(row.op.collective.group)
    cause: Cause = "communication"
    reason = Reason(Why.CONTRIBUTIONS_AGREE)
    if unwatched := [rank for rank in unwatched if rank >= 0]:
        cause = "inputs"
        reason = Reason(Why.UNWATCHED_RANKS, ranks=tuple(unwatched))
    elif row.value.summary and golden.summary and golden.summary.norm and size > 1:
        ratio = row.value.summary.norm / golden.summary.norm
        if math.isclose(ratio, size, rel_tol=_SAME_FACTOR):
            reason = Reason(Why.SUM_FOR_MEAN, size=size)
        elif math.isclose(ratio, 1 / size, rel_tol=_SAME_FACTOR):
            reason = Reason(Why.MEAN_FOR_SUM, size=size)
    return Finding.because(
        row.op,
        cause,
        reason,
        position=pending.position,
        value=row.value,
        slot=row.slot,
        ruling=row.ruling,
        golden=golden,
    )
