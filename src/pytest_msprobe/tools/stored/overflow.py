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
from pytest_msprobe.tools.stored.rank_merge import across_ranks, repro_command
from pytest_msprobe.trace.records import Trace


def search(run: StoredRun, context: Context, progress: Progress) -> Report:
    reports = {}
    traces = {}
    broken_off = ""
    for rank in run.ranks:
        with ExitStack() as stack:
            stored = open_rank(run, rank, context, stack, progress)
        traces[rank], broken_off = stored.trace, broken_off or stored.broken_off
        verdict = _verdict(stored.trace)
        verdict.notes += [*run.notes, *stored.notes]
        report = Report(
            verdict, modules=stored.trace.modules, target=run.shown, rank=rank, size=len(run.ranks)
        )
        report.suggestion = repro_command(report, run)
        reports[rank] = report
    report = across_ranks(reports, traces)
    if report.culprit is None and broken_off:
        raise MsprobeError(f"{broken_off} breaks off, and has no NaN or infinity up to there. Dump again.")
    if report.culprit is None and not report.compared:
        raise MsprobeError(f"{run.shown} holds no figures. Record statistics, fingerprints or tensors.")
    return report


def _verdict(trace: Trace) -> Verdict:
    verdict = Verdict(list(islice(first_nonfinite_faults(trace), 100)))
    born = {finding.position for finding in verdict.findings}
    first = min(born, default=len(trace.ops))
    for index, op in enumerate(trace.ops):
        for slot, value in ((slot, trace.values[place]) for slot, place in op.outputs.items()):
            summary = value.summary
            status: Status = "passed"
            if summary is None or (
                summary.sketch is None and not (summary.statistics and summary.statistics.max is not None)
            ):
                status = "not compared"
            elif summary.nonfinite and index >= first:
                status = "failed" if index in born else "downstream"
            verdict.rows.append(Row(op, slot, value, status))
    return verdict
