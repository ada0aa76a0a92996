"""The context manager behind every check, and the handle that it yields."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from types import TracebackType
from typing import Any, Protocol, runtime_checkable

from pytest_msprobe import frameworks
from pytest_msprobe.check.context import Context
from pytest_msprobe.check.rank_group import Team
from pytest_msprobe.check.rank_merge import Together
from pytest_msprobe.check.timing import Timing
from pytest_msprobe.check.unreadable import require_readable
from pytest_msprobe.errors import MsprobeError, NumericalMismatch
from pytest_msprobe.frameworks.protocol import (
    CustomOp,
    Framework,
    Network,
    Offer,
    Recorder,
    Sink,
    Surroundings,
)
from pytest_msprobe.judge.rules import RuleBook
from pytest_msprobe.judge.verdict import Verdict
from pytest_msprobe.report import terminal
from pytest_msprobe.report.model import Report
from pytest_msprobe.trace.builder import Builder
from pytest_msprobe.trace.options import Options
from pytest_msprobe.trace.records import COMPILED, Array

NOTHING = (
    "Run the model inside the block, in this process; "
    "and check that the filters and ignore rules leave something over."
)


@dataclass(frozen=True)
class Setup:
    """What every check is given."""

    options: Options
    rules: RuleBook
    context: Context
    custom: Sequence[CustomOp]
    on_report: Callable[[Report], None]
    team: Team | None = None  # if this process is one of several ranks, or the only one in a process group
    network: Network | None = None  # in place of a team, where each rank only records
    optimizer: object = None  # if the course of the training is to be followed
    timing: Timing | None = None  # if a timeline is wanted


class Run(Sink, Protocol):
    builder: Builder

    def conclude(self) -> Report: ...


@runtime_checkable
class Inquest(Protocol):
    """A run that has something to say even if its block raises."""

    def explain(self, error: Exception) -> Report | None: ...

    def amend(self, report: Report) -> None:
        """The last word, once all ranks have been heard."""


class Idle:
    """On a rank that is not watched."""

    replays = False

    def __init__(self, setup: Setup, *, recorded: bool = False) -> None:
        self.builder = Builder(setup.options)
        self._recorded = recorded
        self.builder.selection.switch_off()

    def receive(self, index: int, offer: Offer, arrays: Mapping[int, Array]) -> None:
        pass

    def conclude(self) -> Report:
        return Report(Verdict(), recorded=self._recorded)


@contextmanager
def fewer_collections() -> Iterator[None]:
    """Watching makes about 30 times the objects that the model does, and each counts towards a collection."""
    before = gc.get_threshold()
    gc.set_threshold(ours := before[0] and max(before[0], 20_000))
    try:
        yield
    finally:
        if gc.get_threshold()[0] == ours:
            gc.set_threshold(before[0])


class Handle:
    """What a ``with`` block yields."""

    _report: Report | None = None

    @property
    def report(self) -> Report:
        __tracebackhide__ = True
        if self._report is None:
            raise MsprobeError("There is no report yet: read it after the with block has ended.")
        return self._report


class Check(Handle):
    """``begin`` makes the run; what it puts on the stack lasts until the run is concluded."""

    def __init__(
        self,
        model: object,
        setup: Setup,
        begin: Callable[[ExitStack], Run],
        framework: Framework | None = None,
    ) -> None:
        self._model = model
        self._setup = setup
        self._begin = begin
        self._framework = framework
        self._resources = ExitStack()
        self._running: tuple[Run, Recorder] | None = None
        self._together: Together | None = None
        self.entered = False

    @property
    def running(self) -> bool:
        return self._running is not None

    def step(self, loss: object = None) -> None:
        """End a training step: record its loss and what it changed, and count anew."""
        __tracebackhide__ = True
        if loss is not None:
            self.recorder("step").save(loss, "loss")
        self.recorder("step").end_step()
        self.builder.next_step()

    def save(self, value: object, name: str) -> None:
        """Check a tensor, array, number or nest of them under a name of your own, with its gradient."""
        __tracebackhide__ = True
        if not isinstance(name, str) or not name:
            raise MsprobeError("save(value, name) takes the value first, then a name as text.")
        self.recorder("save").save(value, name)

    @property
    def builder(self) -> Builder:
        assert self._running is not None
        return self._running[0].builder

    def recorder(self, method: str) -> Recorder:
        __tracebackhide__ = True
        if self._running is None:
            raise MsprobeError(f"{method}() works only inside the with block of its check.")
        return self._running[1]

    def __enter__(self) -> Check:
        __tracebackhide__ = True
        if self.entered:
            raise MsprobeError(
                "A check runs once. Call msprobe.golden() or msprobe.shadow() again for another."
            )
        self.entered = True
        try:
            self._start()
        except MsprobeError as error:
            self._abandon(error)
            raise error.with_traceback(None) from None
        return self

    def _start(self) -> None:
        framework = self._framework or frameworks.require(self._model)
        setup = self._setup
        team = setup.team
        context = setup.context
        if team is not None and team.size > 1:
            self._together = Together(team, context.topic, setup.options)
        with ExitStack() as stack:
            stack.enter_context(fewer_collections())
            run = self._begin(stack) if self._together is None or self._together.watched else Idle(setup)
            if setup.timing:
                stack.enter_context(setup.timing.attached(run.builder))
            around = Surroundings(
                setup.custom, context.root, context.dumps, team.network if team else setup.network
            )
            recorder = framework.recorder(self._model, run.builder, run, around)
            recorder.start()
            try:
                self._started(run.builder, recorder)
            except BaseException:
                self._stopping()
                recorder.stop()
                raise
            self._running = (run, recorder)
            self._resources = stack.pop_all()
            self._model = None

    def _started(self, builder: Builder, recorder: Recorder) -> None:
        """For a check whose own hooks go on top of the recorder's."""

    def _stopping(self) -> None:
        """Take those hooks off."""

    def _stopped(self) -> None:
        """The recorder has added its last op, and the run is about to be concluded."""

    def _abandon(self, error: BaseException) -> None:
        together = self._together
        self._together = None
        if together and (others := together.abandon(error)):
            _attach(error, others)

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        __tracebackhide__ = True
        if not self.running:  # a fixture's check ends early if its test does not pass
            return
        try:
            self._stop(completed=kind is None, error=error)
        except MsprobeError as failure:
            self._abandon(failure)
            raise failure.with_traceback(None) from failure.__cause__
        if kind is not None and not issubclass(kind, KeyboardInterrupt):
            self._abandon(error or kind())
        if (report := self._report) is None:
            return
        self._setup.on_report(report)
        if error is not None:
            _attach(error, terminal.render(report))
            return
        if report.culprit is not None:
            raise NumericalMismatch(terminal.render(report), report)
        if report.unverified:
            raise MsprobeError(terminal.render(report))
        if not report.passed:
            coverage = report.verdict.coverage
            why = f"{'; '.join(coverage.gaps())}." if coverage and coverage.skipped else NOTHING
            raise MsprobeError(f"The check compared nothing. {why}")

    def _follow_compiled_code(self, run: Run, recorder: Recorder, report: Report) -> None:
        unverified: list[Any] = [] if report.recorded else getattr(recorder, "unverified_code", list)()
        if unverified or any(finding.op.op == COMPILED for finding in report.verdict.findings[:1]):
            from pytest_msprobe.tools.compiled.follow_up import follow_up  # it needs torch

            follow_up(report, unverified, self._setup, finite=isinstance(run, Inquest))

    def _stop(self, *, completed: bool, error: BaseException | None = None) -> None:
        assert self._running is not None
        (run, recorder) = self._running
        self._running = None
        timing = self._setup.timing
        with self._resources:
            try:
                self._stopping()
                if completed:
                    recorder.finish()
                    require_readable(run.builder, self._setup.rules)
                elif isinstance(run, Inquest) and isinstance(error, Exception):
                    with suppress(MsprobeError):  # the test's own error matters more
                        recorder.finish()
            finally:
                recorder.stop()
            self._stopped()
            if completed:
                report = run.conclude()
                self._follow_compiled_code(run, recorder, report)
                if timing:
                    timing.conclude(run.builder, report.verdict)
                together = self._together
                self._together = None
                whole = getattr(run, "judge_whole", None)
                self._report = together.conclude(report, run.builder, whole) if together else report
                if isinstance(run, Inquest):
                    run.amend(self._report)
            elif isinstance(run, Inquest) and isinstance(error, Exception) and (own := run.explain(error)):
                team = self._together and self._together.team
                self._report = replace(own, rank=team.rank, size=team.size) if team else own
            if timing and not completed:
                timing.conclude(run.builder, self._report.verdict if self._report else None)


def _attach(error: BaseException, text: str) -> None:
    getattr(error, "add_note", print)(f"pytest-msprobe: {text}")  # Python 3.10 has no notes
