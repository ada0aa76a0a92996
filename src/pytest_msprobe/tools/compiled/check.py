"""The compiled check: which stage of torch.compile is the first to raise or to differ from eager mode."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from pytest_msprobe.check.lifecycle import Check, Session
from pytest_msprobe.check.setup import Setup
from pytest_msprobe.errors import MsprobeError
from pytest_msprobe.frameworks.protocol import Baseline
from pytest_msprobe.frameworks.torch.compiling.intercept import is_watched
from pytest_msprobe.report.model import Report
from pytest_msprobe.tools.compiled.program import Program
from pytest_msprobe.tools.compiled.search import StageSearch
from pytest_msprobe.tools.compiled.stages import Compiler


class _StageSession(Session):
    """Runs the search through the stages of compilation. It has no block of the user's to watch."""

    def __init__(self, search: StageSearch) -> None:
        self._search = search

    def start(self, resources: ExitStack, *, watched: bool) -> None:
        """Install nothing, since ``run`` makes all the calls itself."""

    def run(self) -> None:
        """Search for the first fault, and put it at the head of the search's report."""
        __tracebackhide__ = True
        fault = self._search.first_fault()
        report = self._search.report
        report.stages = self._search.passed
        if fault is not None:
            report.verdict.findings.insert(0, fault.finding)
            report.repro_or_reason = fault.repro_or_reason
            report.advice = fault.advice
            self.mismatch_cause = fault.error

    def finish(self) -> Report:
        return self._search.report

    def why_nothing_compared(self, report: Report) -> str:
        return "The check compared nothing: the model returns no tensor, and changes none."


def compiled(
    model: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    backward: bool,
    compiler: Compiler,
    setup: Setup,
    baseline: Baseline,
) -> Report:
    """Run the model through each stage of torch.compile, and raise at the first that is wrong."""
    __tracebackhide__ = True
    if is_watched():
        raise MsprobeError(
            "No compiled code ran: compiled() cannot be called inside another check. Move it out."
        )
    program = Program(model, args, kwargs, backward, setup.context.seed)
    session = _StageSession(StageSearch(program, compiler, setup, baseline))
    with Check(setup, session) as check:
        session.run()
    return check.report
