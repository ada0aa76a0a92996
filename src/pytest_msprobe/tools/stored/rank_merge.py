"""One report from those of the ranks of a stored run."""

from __future__ import annotations

from dataclasses import replace

from pytest_msprobe.check import rank_merge
from pytest_msprobe.judge.run import collectives
from pytest_msprobe.judge.verdict import Verdict
from pytest_msprobe.report.model import RankResult, Report
from pytest_msprobe.store.location import quoted
from pytest_msprobe.store.runs import StoredRun
from pytest_msprobe.trace.records import Trace


def repro_command(report: Report, run: StoredRun) -> str:
    """For the fault of one rank."""
    first = report.verdict.findings[0] if report.verdict.findings else None
    if (
        first is None
        or first.cause not in ("kernel", "non-finite")
        or first.op.kind != "op"
        or first.op.collective
    ):
        return ""
    words = ["pytest-msprobe", "repro", quoted(run.shown), quoted(first.op.name)]
    words += ["--step", str(first.op.scope.step)] * (
        len(run.steps) > 1 or first.op.scope.step not in run.steps
    )
    return " ".join(words + ["--rank", str(report.rank)] * (len(run.ranks) > 1))


def across_ranks(reports: dict[int | None, Report], traces: dict[int | None, Trace]) -> Report:
    """One rank's fault reaches the others through the next collective."""
    if len(reports) == 1:
        return next(iter(reports.values()))
    accounts = {rank or 0: _account(report.verdict, traces[rank]) for rank, report in reports.items()}
    results = []
    for rank, report in reports.items():
        inherited_from = rank_merge.attribute_faults(report, rank or 0, accounts)
        results.append(rank_merge.result_of(report, rank or 0, inherited_from))
    results.sort(key=RankResult.order)
    return replace(reports[results[0].rank], rank_results=results)


def _account(verdict: Verdict, trace: Trace) -> collectives.RankSummary:
    crossings = [(op.collective.key, index) for index, op in enumerate(trace.ops) if op.collective]
    return collectives.RankSummary(collectives.first_own(verdict), crossings, verdict.shares)
