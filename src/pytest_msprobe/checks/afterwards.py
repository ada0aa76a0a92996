"""Judge one stored run against another."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace

import numpy as np

from pytest_msprobe.checks import together
from pytest_msprobe.checks.context import Context
from pytest_msprobe.checks.stored import Progress, Stored, open_rank, unseen
from pytest_msprobe.errors import MsprobeError
from pytest_msprobe.report.model import Report, Word, environment_changes
from pytest_msprobe.report.sheet import Table
from pytest_msprobe.store.dump.mappings import MappingFiles
from pytest_msprobe.store.location import quoted
from pytest_msprobe.store.runs import Run, spell
from pytest_msprobe.trace.entries import as_entries
from pytest_msprobe.trace.records import Trace
from pytest_msprobe.trace.renaming import Renaming
from pytest_msprobe.verdict import micro_batches, ranks
from pytest_msprobe.verdict.closing import close
from pytest_msprobe.verdict.dumps.judge import DumpJudge
from pytest_msprobe.verdict.dumps.slots import Link
from pytest_msprobe.verdict.error_map import error_map
from pytest_msprobe.verdict.judge import Judge
from pytest_msprobe.verdict.port.dialects import framework_of
from pytest_msprobe.verdict.port.judge import PortJudge
from pytest_msprobe.verdict.result import Verdict
from pytest_msprobe.verdict.rules import Rule, RuleBook

_BY_STATISTICS = "judged by max, min, mean and norm, which cannot show elements that changed places"


@dataclass(frozen=True)
class Terms:
    rules: RuleBook
    mappings: MappingFiles = field(default_factory=MappingFiles)
    any_dtype: bool = False
    statistics: bool = False


def judge_traces(
    target: Stored, golden: Stored, terms: Terms, progress: Progress = unseen
) -> tuple[Report, Table]:
    with np.errstate(all="ignore"):
        either = _as_dumps if target.is_dump or golden.is_dump or terms.statistics else _as_goldens
        table = either(target.trace, golden.trace, terms, progress)
        verdict = table.verdict
        if (
            verdict.findings
            and (first := verdict.findings[0]).value
            and first.golden
            and not terms.statistics
        ):
            arrays = table.actual.elements(first.value), table.golden.elements(first.golden)
            if first.value.shape == first.golden.shape:
                first.error_map = error_map(*arrays, first.value.shape, "the golden")
    verdict.notes += [*(target.notes | golden.notes)]
    report = Report(verdict, modules=golden.trace.modules | target.trace.modules, rerecords=False)
    if not target.is_dump:
        report.facts = target.trace.environment
        report.environment = None if golden.is_dump else environment_changes(golden.trace, target.trace)
    else:
        report.environment = None
    return report, table


def _as_dumps(actual: Trace, golden: Trace, terms: Terms, progress: Progress) -> Table:
    actual, golden = (trace if trace.options.get("dump") else as_entries(trace) for trace in (actual, golden))
    mappings = terms.mappings.between(actual, golden)
    judge = DumpJudge(
        actual, golden, terms.rules, mappings, any_dtype=terms.any_dtype, statistics=terms.statistics
    )
    verdict = judge.judge(progress("judging", len(actual.ops)))
    verdict.notes += [_BY_STATISTICS] * judge.gauge.used_statistics
    return Table(actual, golden, verdict, judge.order.partner, judge.links, terms.statistics)


def _as_goldens(actual: Trace, golden: Trace, terms: Terms, progress: Progress) -> Table:
    for kind in terms.mappings.shown.keys() & {"data", "api"}:
        raise MsprobeError(f"The {kind} mapping is for dumps, and both sides are goldens. Leave it out.")
    for key in (
        "level",
        "phase",
        "ops",
        "modules",
        "between",
        "exclude",
        "tokens",
        "micro_batches",
        "chosen",
    ):
        if (now := actual.options.get(key)) != (then := golden.options.get(key)):
            raise MsprobeError(
                f"The target was recorded with {key}={now!r}, and the golden with {key}={then!r}. "
                "Record both alike, or pass --statistics to compare what they share."
            )
    rename, rules = terms.mappings.between(actual, golden).module, terms.rules
    renamed = {
        path: new for path in actual.modules if (new := rename(path)) != path and new in golden.modules
    }
    golden = Renaming(renamed).applied(golden)
    if actual.options.get("exact") and golden.options.get("exact"):
        rules = RuleBook([Rule("summary_mode", {}, {"exact": True}), *rules.rules], "")
    ported = {framework_of(actual), framework_of(golden)} == {"torch", "mindspore"}
    judge = (PortJudge if ported else Judge)(actual, golden, rules, any_dtype=terms.any_dtype)
    judge.ledger.stored, advance = True, progress("judging", len(actual.ops))
    for index in range(len(actual.ops)):
        judge.feed(index)
        if index % 256 == 255:
            advance(256)
    verdict = judge.close() if isinstance(judge, PortJudge) else close(judge, strict=False)
    micro_batches.locate(verdict.findings, actual)
    partners = [judge.aligner.partner.get(index, -1) for index in range(len(actual.ops))]

    def links(index: int) -> Iterator[tuple[bool, Link]]:
        op, old = actual.ops[index], golden.ops[partners[index]]
        for output, ours, theirs in ((False, op.inputs, old.inputs), (True, op.outputs, old.outputs)):
            shared = [
                slot
                for slot in ours
                if slot in theirs and (output or op.phase == "forward" or slot.startswith("grad."))
            ]
            yield from ((output, (slot, ours[slot], slot, theirs[slot])) for slot in shared)

    return Table(actual, golden, verdict, partners, links)


def _paired_ranks(target: Run, golden: Run) -> dict[int | None, int | None]:
    if len(golden.ranks) == 1 and (len(target.ranks) == 1 or golden.ranks == [None]):
        return dict.fromkeys(target.ranks, golden.ranks[0])
    if shared := [rank for rank in target.ranks if rank in golden.ranks]:
        return {rank: rank for rank in shared}
    raise MsprobeError(
        f"{target.shown} has {_ranks(target)}, and {golden.shown} has {_ranks(golden)}. "
        "Name the folder of one rank on each side."
    )


def _ranks(run: Run) -> str:
    return "a single process" if run.ranks == [None] else spell("rank", run.ranks)


def _shared_steps(target: Run, golden: Run) -> tuple[Run, Run]:
    if not (target.by_step and golden.by_step):
        return target, golden
    if len(target.steps) == len(golden.steps) == 1:
        return target, replace(golden, parts=[part._replace(step=target.steps[0]) for part in golden.parts])
    if not (shared := {*target.steps} & {*golden.steps}):
        raise MsprobeError(
            f"{target.shown} has {spell('step', target.steps)}, and {golden.shown} has "
            f"{spell('step', golden.steps)}. Name one step folder on each side."
        )
    ours, theirs = (
        replace(run, parts=[p for p in run.parts if p.step in shared]) for run in (target, golden)
    )
    return ours, theirs


def judge_runs(
    target: Run, golden: Run, terms: Terms, context: Context, stack: ExitStack, progress: Progress
) -> tuple[Report, list[Table]]:
    """The report is that of the rank at fault. A run that agrees but is incomplete gets no verdict."""
    whole, target, golden = target, target.like(golden), golden.like(target)
    ours, theirs = _shared_steps(target, golden)
    pairs, reports, tables, gaps = _paired_ranks(ours, theirs), {}, [], list[str]()
    for rank, other in pairs.items():
        sides = [open_rank(*side, context, stack, progress) for side in ((ours, rank), (theirs, other))]
        gaps += [f"{side.broken_off} breaks off. Dump again" for side in sides if side.broken_off]
        report, table = judge_traces(sides[0], sides[1], terms, progress)
        if any(side.broken_off for side in sides):  # the place where it ends is no fault
            report.verdict.findings[:] = [f for f in report.verdict.findings if f.cause != "structure"]
        gaps += _missing_steps(table, target, golden, rank)
        reports[rank] = replace(report, golden=golden.shown, target=target.shown, rank=rank, size=len(pairs))
        reports[rank].suggestion = repro_command(reports[rank], whole)
        tables.append(replace(table, rank=rank))
    unused = [*terms.mappings.unused([t.actual for t in tables], [t.golden for t in tables])]
    report = across_ranks(reports, {table.rank: table.actual for table in tables})
    notes = [*target.notes, *golden.notes, *unused]
    if len(pairs) > 1 and golden.ranks == [None]:
        notes.append("the golden is that of a single process, and every rank was compared with it")
    for ahead, behind, collect in ((golden, target, gaps), (target, golden, notes)):
        lacking = [*_lacking("step", ahead.steps, behind.steps, ahead.by_step and behind.by_step)]
        lacking += _lacking("rank", ahead.ranks, behind.ranks, behind.ranks != [None])
        collect += [f"{behind.shown} lacks {what}, which {ahead.shown} has" for what in lacking]
    if report.culprit is None and not report.compared:
        raise MsprobeError(f"Nothing was compared: {_why_nothing(tables[0], target, golden)}")
    if report.culprit is None and gaps:
        way_out = "" if "Dump again" in gaps[0] else ". Choose what to compare with --step or --rank"
        raise MsprobeError(f"The {report.compared} tensors that both have agree, but {gaps[0]}{way_out}.")
    for told in [word.notes for word in report.words] or [report.verdict.notes]:
        told += [*notes, *(gap for gap in gaps if "Dump again" not in gap)]
    return report, tables


def repro_command(report: Report, run: Run) -> str:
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


def _lacking(noun: str, ahead: Sequence[int | None], behind: Sequence[int | None], counts: bool) -> list[str]:
    missing = [number for number in ahead if number not in behind]
    return [spell(noun, missing)] if missing and counts and len(ahead) > 1 else []


def _missing_steps(table: Table, target: Run, golden: Run, rank: int | None) -> list[str]:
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
    return [f"{target.shown} has nothing in {spell('step', missing)}{where}, and {golden.shown} has"]


def _why_nothing(table: Table, target: Run, golden: Run) -> str:
    for run, trace in ((target, table.actual), (golden, table.golden)):
        if not trace.ops:
            return f"{run.shown} has no entries. Check the step, rank, scope and list that were dumped."
        if not any(value.summary for value in trace.values):
            return f"{run.shown} holds no numbers, as with the task structure. Dump statistics or tensors."
        if not any(v.summary and (v.summary.statistics or v.summary.whole is not None) for v in trace.values):
            return f"{run.shown} has no statistics. Record it again, with the default store and summaries."
    levels = " and ".join(str(trace.options.get("level")) for trace in (table.actual, table.golden))
    return f"no entry has a partner. The levels are {levels}; dump both alike, or give a mapping file."


def across_ranks(reports: dict[int | None, Report], traces: dict[int | None, Trace]) -> Report:
    """One rank's fault reaches the others through the next collective."""
    if len(reports) == 1:
        return next(iter(reports.values()))
    accounts = {rank or 0: _account(report.verdict, traces[rank]) for rank, report in reports.items()}
    words = [
        together.word_of(report, rank or 0, together.settle(report, rank or 0, accounts))
        for rank, report in reports.items()
    ]
    words.sort(key=Word.order)
    return replace(reports[words[0].rank], words=words)


def _account(verdict: Verdict, trace: Trace) -> ranks.Account:
    crossings = [(op.collective.key, index) for index, op in enumerate(trace.ops) if op.collective]
    return ranks.Account(ranks.first_own(verdict), crossings, verdict.shares)
