"""Find the first NaN or infinity of a stored run."""

from __future__ import annotations

from contextlib import ExitStack
from itertools import islice

from pytest_msprobe.check.context import Context
from pytest_msprobe.check.progress import Progress
from pytest_msprobe.errors import MsprobeError
from pytest_msprobe.judge.codes import Status
from pytest_msprobe.judge.first_nonfinite import first_nonfinite_faults
from pytest_msprobe.judge.verdict import Row, Verdict
from pytest_msprobe.report.model import Report
from pytest_msprobe.store.runs import StoredRun
from pytest_msprobe.tools.stored.open_run import open_rank
from pytest_msprobe.tools.stored.rank_merge import merge_reports, repro_command
from pytest_msprobe.trace.records import Summary, Trace

_MOST_FINDINGS = 100


def find_first_nonfinite(run: StoredRun, context: Context, progress: Progress) -> Report:
    """Report the op that first made a NaN or infinity, on any rank.

    A run that is cut short or holds no numbers cannot be called clean, and raises instead.
    """
    reports = {}
    traces = {}
    broken_off = ""
    for rank in run.ranks:
        with ExitStack() as stack:
            stored = open_rank(run, rank, context, stack, progress)
        traces[rank] = stored.trace
        broken_off = broken_off or stored.broken_off
        verdict = _find_nonfinite_sources(stored.trace)
        verdict.notes += [*run.notes, *stored.notes]
        report = Report(
            verdict, modules=stored.trace.modules, target=run.shown, rank=rank, size=len(run.ranks)
        )
        report.suggestion = repro_command(report, run)
        reports[rank] = report
    report = merge_reports(reports, traces)
    if report.culprit is None and broken_off:
        raise MsprobeError(f"{broken_off} breaks off, and has no NaN or infinity up to there. Dump again.")
    if report.culprit is None and not report.compared:
        raise MsprobeError(f"{run.shown} holds no figures. Record statistics, fingerprints or tensors.")
    return report


def _find_nonfinite_sources(trace: Trace) -> Verdict:
    """Return the ops that made non-finite values, with a row for every output of the trace."""
    verdict = Verdict(list(islice(first_nonfinite_faults(trace), _MOST_FINDINGS)))
    sources = {finding.position for finding in verdict.findings}
    first = min(sources, default=len(trace.ops))
    for index, op in enumerate(trace.ops):
        for slot, value_index in op.outputs.items():
            value = trace.values[value_index]
            summary = value.summary
            status: Status = "passed"
            if summary is None or not _shows_nonfinite(summary):
                status = "not compared"
            elif summary.nonfinite and index >= first:
                status = "failed" if index in sources else "downstream"
            verdict.rows.append(Row(op, slot, value, status))
    return verdict


def _shows_nonfinite(summary: Summary) -> bool:
    """Whether a NaN or infinity would show in what was stored: a fingerprint, or the extremes."""
    return summary.sketch is not None or (
        summary.statistics is not None and summary.statistics.max is not None
    )
