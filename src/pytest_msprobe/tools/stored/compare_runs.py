"""Judge one stored run against another: pair their steps and ranks, and say what either lacks."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import replace

from pytest_msprobe.check.context import Context
from pytest_msprobe.check.progress import Progress
from pytest_msprobe.errors import MsprobeError
from pytest_msprobe.report.model import Report
from pytest_msprobe.store.runs import StoredRun, describe_numbers
from pytest_msprobe.tools.stored.compare_traces import Terms, judge_traces
from pytest_msprobe.tools.stored.open_run import open_rank
from pytest_msprobe.tools.stored.rank_merge import across_ranks, repro_command
from pytest_msprobe.tools.stored.spreadsheet import Table


def judge_runs(
    target: StoredRun, golden: StoredRun, terms: Terms, context: Context, stack: ExitStack, progress: Progress
) -> tuple[Report, list[Table]]:
    """The report is that of the rank at fault. A run that agrees but is incomplete gets no verdict."""
    whole, target, golden = target, target.narrowed_to(golden), golden.narrowed_to(target)
    ours, theirs = _shared_steps(target, golden)
    pairs = _paired_ranks(ours, theirs)
    reports = {}
    tables = []
    broken = ""
    gaps = _lacking(target, golden)
    for rank, other in pairs.items():
        sides = [open_rank(*side, context, stack, progress) for side in ((ours, rank), (theirs, other))]
        report, table = judge_traces(sides[0], sides[1], terms, progress)
        if cut := sides[0].broken_off or sides[1].broken_off:  # the place where it ends is no fault
            report.verdict.findings[:] = [f for f in report.verdict.findings if f.cause != "structure"]
            broken = broken or cut
        gaps += _missing_steps(table, target, golden, rank)
        if len(pairs) > 1 and not report.compared and not report.verdict.findings:
            gaps.append(f"nothing of rank {rank} could be compared")
        reports[rank] = replace(report, golden=golden.shown, target=target.shown, rank=rank, size=len(pairs))
        reports[rank].suggestion = repro_command(reports[rank], whole)
        tables.append(replace(table, rank=rank))
    notes = [*target.notes, *golden.notes, *gaps, *_lacking(golden, target)]
    notes += terms.mappings.unused([table.actual for table in tables], [table.golden for table in tables])
    if len(pairs) > 1 and golden.ranks == [None]:
        notes.append("the golden is that of a single process, and every rank was compared with it")
    for own in reports.values():
        own.verdict.notes += notes
    report = across_ranks(reports, {table.rank: table.actual for table in tables})
    if report.culprit is None and not report.compared:
        raise MsprobeError(f"Nothing was compared: {_why_nothing(tables[0], target, golden)}")
    if report.culprit is None and (broken or gaps):
        problem = f"{broken} breaks off. Dump again" if broken else f"{gaps[0]}. Choose with --step or --rank"
        raise MsprobeError(f"The {report.compared} tensors that both have agree, but {problem}.")
    return report, tables


def _paired_ranks(target: StoredRun, golden: StoredRun) -> dict[int | None, int | None]:
    if len(golden.ranks) == 1 and (len(target.ranks) == 1 or golden.ranks == [None]):
        return dict.fromkeys(target.ranks, golden.ranks[0])
    if shared := [rank for rank in target.ranks if rank in golden.ranks]:
        return {rank: rank for rank in shared}
    raise MsprobeError(
        f"{target.shown} has {_ranks(target)}, and {golden.shown} has {_ranks(golden)}. "
        "Name the folder of one rank on each side."
    )


def _ranks(run: StoredRun) -> str:
    return "a single process" if run.ranks == [None] else describe_numbers("rank", run.ranks)


def _shared_steps(target: StoredRun, golden: StoredRun) -> tuple[StoredRun, StoredRun]:
    if not (target.by_step and golden.by_step):
        return target, golden
    if len(target.steps) == len(golden.steps) == 1:
        return target, replace(golden, parts=[part._replace(step=target.steps[0]) for part in golden.parts])
    if not (shared := {*target.steps} & {*golden.steps}):
        raise MsprobeError(
            f"{target.shown} has {describe_numbers('step', target.steps)}, and {golden.shown} has "
            f"{describe_numbers('step', golden.steps)}. Name one step folder on each side."
        )
    ours, theirs = (
        replace(run, parts=[p for p in run.parts if p.step in shared]) for run in (target, golden)
    )
    return ours, theirs


def _lacking(run: StoredRun, other: StoredRun) -> list[str]:
    steps = [step for step in other.steps if step not in run.steps and run.by_step and other.by_step]
    ranks = [rank for rank in other.ranks if rank not in run.ranks and run.ranks != [None]]
    missing = [describe_numbers("step", steps)] if steps and len(other.steps) > 1 else []
    missing += [describe_numbers("rank", ranks)] if ranks and len(other.ranks) > 1 else []
    return [f"{run.shown} lacks {what}, which {other.shown} has" for what in missing]


def _missing_steps(table: Table, target: StoredRun, golden: StoredRun, rank: int | None) -> list[str]:
    """Those that have a folder and no entries, or that a golden holds within itself."""
    if table.verdict.findings:
        return []
    paired = {table.golden.ops[partner].scope.step for partner in table.partners if partner >= 0}
    missing = sorted({op.scope.step for op in table.golden.ops} - paired)
    if (
        not missing
        or not paired
        or not (table.actual.options.get("dump") or table.golden.options.get("dump"))
    ):
        return []
    where = "" if rank is None else f" on rank {rank}"
    return [
        f"{target.shown} has nothing in {describe_numbers('step', missing)}{where}, and {golden.shown} has"
    ]


def _why_nothing(table: Table, target: StoredRun, golden: StoredRun) -> str:
    for run, trace in ((target, table.actual), (golden, table.golden)):
        if not trace.ops:
            return f"{run.shown} has no entries. Check the step, rank, scope and list that were dumped."
        if not any(value.summary for value in trace.values):
            return f"{run.shown} holds no numbers, as with the task structure. Dump statistics or tensors."
        if not any(v.summary and (v.summary.statistics or v.summary.whole is not None) for v in trace.values):
            return f"{run.shown} has no statistics. Record it again, with the default store and summaries."
    levels = " and ".join(str(trace.options.get("level")) for trace in (table.actual, table.golden))
    return f"no entry has a partner. The levels are {levels}; dump both alike, or give a mapping file."
