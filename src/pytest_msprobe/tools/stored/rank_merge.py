"""Merge the reports of a stored run's ranks into one, and suggest the command that writes a repro."""

from __future__ import annotations

import dataclasses

from pytest_msprobe.check import rank_merge
from pytest_msprobe.judge.run import collectives
from pytest_msprobe.judge.verdict import Verdict
from pytest_msprobe.report.model import RankResult, Report
from pytest_msprobe.store.location import shell_quote_path
from pytest_msprobe.store.runs import StoredRun
from pytest_msprobe.trace.records import Trace


def repro_command(report: Report, run: StoredRun) -> str:
    """Return the command that writes a repro of one rank's first fault, or "" if no single op is at fault."""
    if not report.verdict.findings:
        return ""
    first = report.verdict.findings[0]
    if first.cause not in ("kernel", "non-finite") or first.op.kind != "op" or first.op.collective:
        return ""
    words = ["pytest-msprobe", "repro", shell_quote_path(run.shown), shell_quote_path(first.op.name)]
    if len(run.steps) > 1 or first.op.scope.step not in run.steps:
        words += ["--step", str(first.op.scope.step)]
    if len(run.ranks) > 1:
        words += ["--rank", str(report.rank)]
    return " ".join(words)


def merge_reports(reports: dict[int | None, Report], traces: dict[int | None, Trace]) -> Report:
    """Return the report of the rank at fault, with the results of all ranks.

    A fault that has only reached a rank through a collective is put down to the rank where it began.
    """
    if len(reports) == 1:
        return next(iter(reports.values()))
    summaries = {
        rank or 0: _build_rank_summary(report.verdict, traces[rank]) for rank, report in reports.items()
    }
    results = []
    for rank, report in reports.items():
        inherited_from = rank_merge.attribute_faults(report, rank or 0, summaries)
        results.append(rank_merge.result_of(report, rank or 0, inherited_from))
    results.sort(key=RankResult.order)
    return dataclasses.replace(reports[results[0].rank], rank_results=results)


def _build_rank_summary(verdict: Verdict, trace: Trace) -> collectives.RankSummary:
    positions = [(op.collective.key, index) for index, op in enumerate(trace.ops) if op.collective]
    return collectives.RankSummary(collectives.first_own_fault(verdict), positions, verdict.shares)
