"""Judge one stored trace against another."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from pytest_msprobe.check.progress import Progress, no_progress
from pytest_msprobe.errors import MsprobeError
from pytest_msprobe.judge.error_map import error_map
from pytest_msprobe.judge.rules import Rule, RuleBook
from pytest_msprobe.judge.run import micro_batches, stored_results
from pytest_msprobe.judge.run.closing import close
from pytest_msprobe.judge.run.judge import RunJudge
from pytest_msprobe.judge.run.port.dialects import framework_of
from pytest_msprobe.judge.run.port.judge import PortJudge
from pytest_msprobe.judge.verdict import Finding, Row
from pytest_msprobe.report.model import Report, environment_changes
from pytest_msprobe.store.msprobe.mappings import MappingFiles
from pytest_msprobe.tools.golden.history.curves import curves
from pytest_msprobe.tools.golden.history.merge import with_course
from pytest_msprobe.tools.stored.dump_judge.judge import DumpJudge
from pytest_msprobe.tools.stored.dump_judge.slot_pairing import Link
from pytest_msprobe.tools.stored.open_run import Stored
from pytest_msprobe.tools.stored.spreadsheet import Table
from pytest_msprobe.trace.dump_entries import as_entries, in_order_of
from pytest_msprobe.trace.options import FILTERS
from pytest_msprobe.trace.records import Trace
from pytest_msprobe.trace.renaming import Renaming
from pytest_msprobe.trace.slots import is_gradient_slot
from pytest_msprobe.trace.step_merging import counted_like

_BY_STATISTICS = "judged by max, min, mean and norm, which cannot show elements that changed places"


@dataclass(frozen=True)
class Terms:
    rules: RuleBook
    mappings: MappingFiles = field(default_factory=MappingFiles)
    any_dtype: bool = False
    statistics: bool = False


def judge_traces(
    target: Stored, golden: Stored, terms: Terms, progress: Progress = no_progress
) -> tuple[Report, Table]:
    dumped = target.is_dump or golden.is_dump
    with np.errstate(all="ignore"):
        table = (_as_dumps if dumped or terms.statistics else _as_goldens)(
            target.trace, golden.trace, terms, progress
        )
    verdict = table.verdict
    for first in () if terms.statistics else verdict.findings[:1]:
        if first.value and first.golden and first.value.shape == first.golden.shape:
            arrays = table.actual.elements(first.value), table.golden.elements(first.golden)
            first.error_map = error_map(*arrays, first.value.shape, "the golden")
    verdict.notes += [*(target.notes | golden.notes)]
    report = Report(verdict, modules=golden.trace.modules | target.trace.modules, rerecords=False)
    report.facts = {} if target.is_dump else target.trace.environment
    report.environment = None if dumped else environment_changes(golden.trace, target.trace)
    report.curves = curves(target.trace, golden.trace) if golden.trace.course else []
    return report, table


def _as_dumps(actual: Trace, golden: Trace, terms: Terms, progress: Progress) -> Table:
    actual, golden = (trace if trace.options.get("dump") else as_entries(trace) for trace in (actual, golden))
    if golden.options.get("sorted"):
        golden = in_order_of(golden, actual)
    elif actual.options.get("sorted"):
        actual = in_order_of(actual, golden)
    mappings = terms.mappings.between(actual, golden)
    judge = DumpJudge(
        actual, golden, terms.rules, mappings, any_dtype=terms.any_dtype, statistics=terms.statistics
    )
    verdict = judge.judge(progress("judging", len(actual.ops)))
    verdict.notes += [_BY_STATISTICS] * judge.gauge.used_statistics
    return Table(actual, golden, verdict, judge.order.partner, judge.links, terms.statistics)


def _finding(actual: Trace, row: Row) -> Finding:
    position = next((index for index, op in enumerate(actual.ops) if op is row.op), len(actual.ops))
    return Finding(row.op, "kernel", "", position, row.value, row.slot, input_error=row.input_error)


def _as_goldens(actual: Trace, golden: Trace, terms: Terms, progress: Progress) -> Table:
    for kind in terms.mappings.shown.keys() & {"data", "api"}:
        raise MsprobeError(f"The {kind} mapping is for dumps, and both sides are goldens. Leave it out.")
    for key in ("level", "phase", "chosen", *FILTERS):
        if (now := actual.options.get(key)) != (then := golden.options.get(key)):
            raise MsprobeError(
                f"The target was recorded with {key}={now!r}, and the golden with {key}={then!r}. "
                "Record both alike, or pass --statistics to compare what they share."
            )
    actual, golden = counted_like(actual, golden), counted_like(golden, actual)
    rename = terms.mappings.between(actual, golden).module
    rules = terms.rules
    renamed = {
        path: new for path in actual.modules if (new := rename(path)) != path and new in golden.modules
    }
    golden = Renaming(renamed).applied(golden)
    if actual.options.get("exact") and golden.options.get("exact"):
        rules = RuleBook([Rule("summary_mode", {}, {"exact": True}), *rules.rules], "")
    ported = {framework_of(actual), framework_of(golden)} == {"torch", "mindspore"}
    judge = (PortJudge if ported else RunJudge)(actual, golden, rules, any_dtype=terms.any_dtype)
    judge.tracker.stored = True
    advance = progress("judging", len(actual.ops))
    for index in range(len(actual.ops)):
        judge.feed(index)
        if index % 256 == 255:
            advance(256)
    verdict = judge.close() if isinstance(judge, PortJudge) else close(judge, strict=False)
    stored_results.close(verdict, actual, rules, partial(_finding, actual))
    micro_batches.locate(verdict.findings, actual)
    if actual.course or golden.course:
        verdict = with_course(verdict, actual, golden, rules)
    partners = [judge.aligner.partner.get(index, -1) for index in range(len(actual.ops))]

    def links(index: int) -> Iterator[tuple[bool, Link]]:
        op = actual.ops[index]
        old = golden.ops[partners[index]]
        for output, ours, theirs in ((False, op.inputs, old.inputs), (True, op.outputs, old.outputs)):
            shared = [
                slot
                for slot in ours
                if slot in theirs and (output or op.phase == "forward" or is_gradient_slot(slot))
            ]
            yield from ((output, (slot, ours[slot], slot, theirs[slot])) for slot in shared)

    return Table(actual, golden, verdict, partners, links)
