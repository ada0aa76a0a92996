"""Put compiled code through the stages of compilation, after a check that has watched it.

That names the stage and the node of a call that has failed. It also judges the code that the check could not
hold against its eager form.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from msgspec import structs

from pytest_msprobe.check.setup import Setup
from pytest_msprobe.errors import MsprobeError
from pytest_msprobe.frameworks.protocol import Baseline
from pytest_msprobe.frameworks.torch.compiling.region import Region
from pytest_msprobe.judge.reasons import Why
from pytest_msprobe.judge.verdict import Finding
from pytest_msprobe.report.model import Report, Repro
from pytest_msprobe.tools.compiled import faults, from_region, stale_numbers
from pytest_msprobe.tools.compiled.search import StageSearch
from pytest_msprobe.trace.options import Options
from pytest_msprobe.trace.records import COMPILED, Array, Op, Scope

_EARLIER_CALLS = "compiled anew, this call is right: the fault takes earlier calls"
_STALE = "Look at the compiler's guards and caches. torch.compiler.reset() between the calls should hide it."


@dataclass
class _LocatedFault:
    """A fault in compiled code whose stage has been found, with its repro and advice."""

    finding: Finding
    repro_or_reason: Repro | str
    advice: str
    passed: list[str]  # the stages that have passed before the one at fault


def follow_up(report: Report, unverified: Iterable[tuple[Op, Region]], setup: Setup, *, finite: bool) -> None:
    """Amend a report with what the stages show of its culprit, or of the code that is ``unverified``.

    ``finite`` says that the check looks for NaN and infinity.
    """
    options = Options(deterministic=setup.options.deterministic)
    setup = dataclasses.replace(setup, options=options, custom=(), team=None, timing=None, optimizer=None)
    findings = report.verdict.findings
    if findings:
        finding = findings[0]
        if finding.op.op == COMPILED and not finding.has_reason(Why.COMPILED_CODE_CHANGED):
            _name_node(report, finding, setup, finite=finite)
        finding.recorded_call = None
    for op, region in unverified:
        if not findings and not _is_waived(op, setup):
            _recompile_and_check(report, op, region, setup)


def _is_waived(op: Op, setup: Setup) -> bool:
    rule = setup.rules.for_op(op, "float32")
    return rule is not None and rule.ignores


def _name_node(report: Report, culprit: Finding, setup: Setup, *, finite: bool) -> None:
    """Replace a fault of compiled code by one of a stage and a node. If that fails, the report stays."""
    call = culprit.recorded_call
    with suppress(Exception):
        region = from_region.region_of(call)
        if call is None or region is None:
            return
        backward = culprit.op.phase == "backward"
        located = from_region.run_isolated(
            partial(_find_faulty_stage, region, setup, backward, finite), culprit.op.device
        )
        if located is None and (culprit.is_wrong or culprit.worst) and not backward:
            got = from_region.output_of(call, culprit.slot)
            located = from_region.run_isolated(
                partial(_search_by_result, region, culprit, got, setup), culprit.op.device
            )
        if located is not None:
            _put_in_report(report, culprit.op, region, located, culprit)


def _recompile_and_check(report: Report, op: Op, region: Region, setup: Setup) -> None:
    """Compile a region anew and check each stage, since the check could not compare it with eager code."""
    backward = region.grad_enabled and bool(region.leaves) and not region.trains
    try:
        located = from_region.run_isolated(
            partial(_find_faulty_stage, region, setup, backward, False), region.device
        )
    except Exception as error:
        raise MsprobeError(
            f"The compiled code of {region.name} at {op.location} could not be verified: "
            f"{type(error).__name__}. msprobe.compiled tells more. To waive it, pass "
            f"tolerance={{'op': '{COMPILED}', 'ignore': True}}."
        ) from error
    if located is not None:
        _put_in_report(report, op, region, located, None)
    else:
        report.verdict.notes.append(f"{region.name} was compiled anew for one call, and passed every stage")
        report.verdict.unverified = [
            one for one in report.verdict.unverified if not (one.op.op == COMPILED and one.op.generator)
        ]


def _find_faulty_stage(region: Region, setup: Setup, backward: bool, finite: bool) -> _LocatedFault | None:
    """Return the fault of the first stage of compilation that is wrong, if there is one."""
    with from_region.program_of(region, setup.context.seed, backward=backward) as program:
        search = StageSearch(
            program, from_region.compiler_of(region), setup, Baseline(references=region.references)
        )
        fault = (search.first_nonfinite() if finite else None) or search.first_fault()
    if fault is None:
        return None
    finding = dataclasses.replace(fault.finding, recorded_call=None, outcome=None)
    return _LocatedFault(finding, fault.repro_or_reason, search.report.advice or fault.advice, search.passed)


def _search_by_result(region: Region, culprit: Finding, got: Array, setup: Setup) -> _LocatedFault | None:
    """Find the stage that gives the same wrong result, for a fault that no subgraph shows alone."""
    if not culprit.slot.startswith("out.") or region.drew:
        return None
    compiler = from_region.compiler_of(region)
    right = stale_numbers.eager_output(region, culprit.slot)
    finding = dataclasses.replace(culprit, recorded_call=None, outcome=None)

    def first_stage(earlier: Sequence[Mapping[str, Any]]) -> tuple[str | None, list[str]]:
        """Return the first stage that gives the result after these earlier calls, and those before it."""
        with from_region.program_of(region, setup.context.seed, backward=False) as program:
            search = StageSearch(dataclasses.replace(program, earlier=earlier), compiler, setup, Baseline())
            return search.first_stage_that_gives(got, right), search.passed

    stage, passed = first_stage(())
    if stage is not None:
        why_no_repro = "no part of the graph fails on its own"
        advice = ""
    else:
        why_no_repro = "the fault takes earlier calls"
        advice = _STALE
        finding.reasons = ()
        finding.detail = _EARLIER_CALLS
        stage, passed = first_stage(region.earlier) if region.earlier else (None, [])
    if stage is None:  # No stage gives it now, so Dynamo has reused code that no longer fits.
        stage = "dynamo"
        passed = ["eager"]
    if number := stale_numbers.stale_number(region, culprit.slot, got, setup.context.root):
        finding.op = number.op
        finding.reasons = ()
        finding.detail = f"it is given {number.new}, and computes with {number.old} from an earlier call"
    finding.stage = stage
    finding.headline = (
        f"{finding.op.op} (forward) computes another result {faults.stage_phrase(stage, compiler)}"
    )
    return _LocatedFault(finding, why_no_repro, advice, passed)


def _put_in_report(
    report: Report, compiled_op: Op, region: Region, located: _LocatedFault, culprit: Finding | None
) -> None:
    """Make a located fault the report's culprit, in place of ``culprit`` if there was one."""
    finding = located.finding
    op = located.finding.op
    if op.op != COMPILED:  # The search knows modules only by their paths within the compiled code.
        prefix = compiled_op.scope.module if region.module is not None or not op.scope.module else ""
        module = f"{prefix}.{op.scope.module}".strip(".")
        name = f"{module}/{op.name.rpartition('/')[2]}".lstrip("/") if op.kind == "op" else op.name
        scope = Scope(module, 0, compiled_op.scope.step, compiled_op.scope.lane)
        finding.op = structs.replace(op, name=name, scope=scope, location=op.location or compiled_op.location)
    if culprit is not None:
        finding.position = culprit.position
        finding.micro_batch = culprit.micro_batch
        finding.count = culprit.count
        finding.calls = culprit.calls
        finding.worst = culprit.worst
    report.verdict.findings[:1] = [finding]
    report.repro_or_reason = located.repro_or_reason
    report.advice = located.advice
    report.stages = located.passed
