"""The life cycle of every check: enter, step, finish, merge the ranks, publish the report and raise."""

from __future__ import annotations

from abc import ABC, abstractmethod
from contextlib import ExitStack
from types import TracebackType
from typing import TypeVar

from pytest_msprobe.check.rank_merge import RankMerger
from pytest_msprobe.check.setup import Setup
from pytest_msprobe.errors import MsprobeError, NumericalMismatch
from pytest_msprobe.report import terminal
from pytest_msprobe.report.model import Report

AnyCheck = TypeVar("AnyCheck", bound="Check")

EMPTY_CHECK_ADVICE = (
    "Run the model inside the block, in this process; "
    "and check that the filters and ignore rules leave something over."
)


class Session(ABC):
    """The part of a check that differs between tools: what is watched, and how it is judged.

    The check calls ``start``, then ``step`` and ``save`` for the user, and then either ``end_last_step``
    and ``finish``, or ``abort`` if the block has raised.
    """

    started_by = "msprobe.golden() or msprobe.shadow()"  # for the message about a check that is used twice
    mismatch_cause: BaseException | None = None  # an exception to show as the cause of a mismatch

    @abstractmethod
    def start(self, resources: ExitStack, *, watched: bool) -> None:
        """Begin to watch. What is put on ``resources`` stays open until the ranks' reports are merged.

        ``watched`` is false on a rank that ``ranks=`` leaves out.
        """

    def step(self, loss: object) -> None:
        """End a training step, because the user says so."""
        __tracebackhide__ = True
        raise MsprobeError("This check has no steps. Leave step() out.")

    def save(self, value: object, name: str) -> None:
        """Take a value that the user wants checked."""
        __tracebackhide__ = True
        raise MsprobeError("This check compares no saved values. Leave save() out.")

    def end_last_step(self) -> None:
        """End the step that is open at the end of the block. An exception counts as the block's own."""
        return

    @abstractmethod
    def finish(self) -> Report:
        """Stop watching a block that has run to its end, and return this rank's report."""

    def abort(self, error: BaseException) -> Report | None:
        """Stop watching a block that has raised. Return a report only if it helps to explain the error."""
        return None

    def merge_ranks(self, merger: RankMerger, report: Report) -> Report:
        """Return the report of all ranks, given this rank's. A single process does not call it."""
        return merger.merge(report)

    def why_nothing_compared(self, report: Report) -> str:
        """Return the error message for a report that has no fault, but has compared nothing."""
        coverage = report.verdict.coverage
        if coverage and coverage.skipped:
            return f"The check compared nothing. {'; '.join(coverage.gaps())}."
        return f"The check compared nothing. {EMPTY_CHECK_ADVICE}"


class Check:
    """Runs one session as a context manager, and is the handle that the ``with`` statement yields."""

    def __init__(self, setup: Setup, session: Session) -> None:
        self._setup = setup
        self._session = session
        self._resources = ExitStack()
        self._merger: RankMerger | None = None  # set while other ranks still expect to hear from this one
        self._report: Report | None = None
        self.entered = False
        self.running = False

    @property
    def report(self) -> Report:
        """The report, once the block has ended."""
        __tracebackhide__ = True
        if self._report is None:
            raise MsprobeError("There is no report yet: read it after the with block has ended.")
        return self._report

    def step(self, loss: object = None) -> None:
        """End a training step: record its loss and what it changed, and count anew."""
        __tracebackhide__ = True
        self._require_running("step")
        self._session.step(loss)

    def save(self, value: object, name: str) -> None:
        """Check a tensor, array, number or nest of them under a name of your own."""
        __tracebackhide__ = True
        if not isinstance(name, str) or not name:
            raise MsprobeError("save(value, name) takes the value first, then a name as text.")
        self._require_running("save")
        self._session.save(value, name)

    def _require_running(self, method: str) -> None:
        __tracebackhide__ = True
        if not self.running:
            raise MsprobeError(f"{method}() works only inside the with block of its check.")

    def __enter__(self: AnyCheck) -> AnyCheck:
        __tracebackhide__ = True
        if self.entered:
            raise MsprobeError(f"A check runs once. Call {self._session.started_by} again for another.")
        self.entered = True
        try:
            self._start()
        except MsprobeError as error:
            self._tell_other_ranks(error)
            raise error.with_traceback(None) from None
        return self

    def _start(self) -> None:
        setup = self._setup
        if setup.team is not None and setup.team.size > 1:
            self._merger = RankMerger(setup.team, setup.context.topic, setup.options)
        with ExitStack() as resources:
            self._session.start(resources, watched=self._merger is None or self._merger.watched)
            self._resources = resources.pop_all()
        self.running = True

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        __tracebackhide__ = True
        if not self.running:  # A fixture's check has been ended early if its test did not pass.
            return
        if kind is not None:
            self._abort(kind() if error is None else error)
            return
        try:
            self._session.end_last_step()
        except BaseException as failure:
            self._abort(failure)
            raise
        self._report = report = self._finish()
        self._setup.on_report(report)
        self._raise_unless_passed(report)

    def _finish(self) -> Report:
        """End the session of a block that has run to its end, and merge the reports of the ranks."""
        __tracebackhide__ = True
        self.running = False
        try:
            with self._resources:
                report = self._session.finish()
                merger = self._take_merger()
                return report if merger is None else self._session.merge_ranks(merger, report)
        except MsprobeError as failure:
            self._tell_other_ranks(failure)
            raise failure.with_traceback(None) from failure.__cause__

    def _abort(self, error: BaseException) -> None:
        """End the session of a block that has raised. A report, if there is one, is added to the error."""
        __tracebackhide__ = True
        self.running = False
        try:
            with self._resources:
                self._report = self._session.abort(error)
        except MsprobeError as failure:
            self._tell_other_ranks(failure)
            raise failure.with_traceback(None) from failure.__cause__
        if not isinstance(error, KeyboardInterrupt):
            self._tell_other_ranks(error)
        if self._report is not None:
            self._setup.on_report(self._report)
            _add_note(error, terminal.render(self._report))

    def _raise_unless_passed(self, report: Report) -> None:
        """Raise for a fault, for an op that nothing could judge, or because nothing was compared."""
        __tracebackhide__ = True
        if report.culprit is not None:
            if self._session.mismatch_cause is not None:
                raise NumericalMismatch(terminal.render(report), report) from self._session.mismatch_cause
            raise NumericalMismatch(terminal.render(report), report)
        if report.unverified:
            raise MsprobeError(terminal.render(report))
        if not report.passed:
            raise MsprobeError(self._session.why_nothing_compared(report))

    def _take_merger(self) -> RankMerger | None:
        """Return the merger at most once: a rank sends the others its report or its error, never both."""
        merger = self._merger
        self._merger = None
        return merger

    def _tell_other_ranks(self, error: BaseException) -> None:
        """Tell the other ranks that this one has failed, and note on the error what became of them."""
        merger = self._take_merger()
        if merger is not None and (absences := merger.abandon(error)):
            _add_note(error, absences)


def _add_note(error: BaseException, text: str) -> None:
    """Show the text with the error. Python 3.10 has no notes on exceptions, so there it is printed."""
    getattr(error, "add_note", print)(f"pytest-msprobe: {text}")
