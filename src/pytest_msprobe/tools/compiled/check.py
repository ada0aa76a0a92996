"""The compiled check: which stage of torch.compile is the first to raise or to differ from eager mode."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pytest_msprobe.check.lifecycle import Setup
from pytest_msprobe.errors import MsprobeError, NumericalMismatch
from pytest_msprobe.frameworks.protocol import Baseline
from pytest_msprobe.frameworks.torch.compiling.intercept import is_watched
from pytest_msprobe.report import terminal
from pytest_msprobe.report.model import Report
from pytest_msprobe.tools.compiled.program import Program
from pytest_msprobe.tools.compiled.search import StageSearch
from pytest_msprobe.tools.compiled.stages import Compiler


def compiled(
    model: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    backward: bool,
    compiler: Compiler,
    setup: Setup,
    baseline: Baseline,
) -> Report:
    __tracebackhide__ = True
    if is_watched():
        raise MsprobeError(
            "No compiled code ran: compiled() cannot be called inside another check. Move it out."
        )
    search = StageSearch(
        Program(model, args, kwargs, backward, setup.context.seed), compiler, setup, baseline
    )
    fault = search.first_fault()
    report = search.report
    if fault is not None:
        report.verdict.findings.insert(0, fault.finding)
        report.reproduction = fault.reproduction
        report.advice = fault.advice
    report.stages = search.passed
    setup.on_report(report)
    if fault is not None:
        raise NumericalMismatch(terminal.render(report), report) from fault.error
    if not report.passed:
        raise MsprobeError("The check compared nothing: the model returns no tensor, and changes none.")
    return report
