"""The life cycle of every check: enter, step, finish, merge the ranks, publish the report and raise."""

from __future__ import annotations

import dataclasses
import gc
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from types import TracebackType
from typing import Any, Protocol, TypeVar

from pytest_msprobe import frameworks
from pytest_msprobe.check.context import Context
from pytest_msprobe.check.rank_group import Team
from pytest_msprobe.check.rank_merge import RankMerger, ShardedJudge
from pytest_msprobe.check.timing import Timing
from pytest_msprobe.check.unreadable import require_readable
from pytest_msprobe.errors import MsprobeError, NumericalMismatch
from pytest_msprobe.frameworks.protocol import CustomOp, Framework, Network, Offer, Recorder, Surroundings
from pytest_msprobe.judge.rules import RuleBook
from pytest_msprobe.judge.verdict import Verdict
from pytest_msprobe.report import terminal
from pytest_msprobe.report.model import Report
from pytest_msprobe.trace.builder import Builder
from pytest_msprobe.trace.options import Options
from pytest_msprobe.trace.records import COMPILED, Array, Op

AnyCheck = TypeVar("AnyCheck", bound="Handle")

EMPTY_CHECK_ADVICE = (
    "Run the model inside the block, in this process; "
    "and check that the filters and ignore rules leave something over."
)


class CompiledFollowUp(Protocol):
    """Examines the compiled code that a check has met, and changes the check's report to match.

    ``unverified`` holds the compiled calls that nothing has judged yet, each with its region of code.
    """

    def __call__(
        self, report: Report, unverified: Iterable[tuple[Op, Any]], setup: Setup, *, finite: bool
    ) -> None: ...


@dataclass(frozen=True)
class Setup:
    """The options, rules and surroundings that every check is given."""

    options: Options
    rules: RuleBook
    context: Context
    custom: Sequence[CustomOp]  # the user's functions that are each recorded as one op
    on_report: Callable[[Report], None]  # publishes the report, before any failure is raised
    team: Team | None = None  # set if this process is in a process group, even as its only rank
    network: Network | None = None  # set in place of a team where each rank only records
    optimizer: object = None  # the optimizer that the user has named, if any
    timing: Timing | None = None  # set if a timeline is wanted
    # Only a check that merely records can do without it. Any other raises if it meets compiled code.
    follow_up: CompiledFollowUp | None = None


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


class Handle:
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
        if error is not None:
            self._abort(error)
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


class OpReceiver(ABC):
    """A tool's part of a check on ops: it receives each op from the recorder, and makes the report."""

    builder: Builder  # builds the trace of this run
    replays: bool  # whether it wants to rerun calls, for which their tensors must be kept
    explains_errors = False  # whether ``explain`` may have a report for a block that raises
    seeks_nonfinite = False  # whether the faults that it looks for are NaN and infinity

    @abstractmethod
    def receive(self, index: int, offer: Offer, arrays: Mapping[int, Array]) -> None:
        """Take the op that has just joined the trace. ``arrays`` is valid only during this call."""

    @abstractmethod
    def conclude(self) -> Report:
        """Return this rank's report, once the last op has been received."""

    def explain(self, error: Exception) -> Report | None:
        """Return a report on what led to the block's exception, if anything is known."""
        return None

    def sharded_judge(self) -> ShardedJudge | None:
        """Return the function that judges all ranks' shards together, if the golden is of one process."""
        return None

    def after_merge(self, report: Report) -> None:
        """Adjust the report once the results of all ranks are in it."""
        return


class Unwatched(OpReceiver):
    """Ignores every op, on a rank that is not watched."""

    replays = False

    def __init__(self, setup: Setup, *, recorded: bool = False) -> None:
        self.builder = Builder(setup.options)
        self._recorded = recorded
        self.builder.selection.switch_off()

    def receive(self, index: int, offer: Offer, arrays: Mapping[int, Array]) -> None:
        pass

    def conclude(self) -> Report:
        return Report(Verdict(), recorded=self._recorded)


class Steps:
    """Ends the training steps of a recorded run. In this base class, only the user's ``step()`` ends one."""

    def __init__(self, builder: Builder, recorder: Recorder) -> None:
        self._builder = builder
        self._recorder = recorder

    def install_hooks(self, hooks: ExitStack) -> None:
        """Add hooks on top of the recorder's. They are removed before the recorder finishes."""

    def step(self, loss: object) -> None:
        """End a step, because the user says so."""
        __tracebackhide__ = True
        if loss is not None:
            self._recorder.save(loss, "loss")
        self._recorder.end_step()
        self._builder.next_step()

    def end_last_step(self) -> None:
        """End the step that is open at the end of a block which has not raised."""

    def after_recording(self) -> None:
        """Complete the trace, once the recorder has added its last op."""


@contextmanager
def fewer_collections() -> Iterator[None]:
    """Make the garbage collector run less often, unless it is off or the user changes its threshold.

    Watching makes about 30 times the objects that the model does, and each counts towards a collection.
    """
    before = gc.get_threshold()[0]
    raised = max(before, 20_000) if before else 0
    gc.set_threshold(raised)
    try:
        yield
    finally:
        if gc.get_threshold()[0] == raised:
            gc.set_threshold(before)


class OpSession(Session):
    """Records a model's ops with its framework's recorder, and hands each to a tool's receiver."""

    def __init__(
        self,
        model: object,
        setup: Setup,
        make_receiver: Callable[[ExitStack], Any],
        framework: Framework | None,
        make_steps: Callable[[Builder, Recorder], Steps],
    ) -> None:
        self._model = model
        self._setup = setup
        self._make_receiver = make_receiver
        self._framework = framework
        self._make_steps = make_steps

    def start(self, resources: ExitStack, *, watched: bool) -> None:
        """Start the recorder, and then the hooks that go on top of it."""
        setup = self._setup
        framework = self._framework or frameworks.require(self._model)
        resources.enter_context(fewer_collections())
        self.receiver: OpReceiver = self._make_receiver(resources) if watched else Unwatched(setup)
        builder = self.receiver.builder
        if setup.timing:
            resources.enter_context(setup.timing.attached(builder))
        network = setup.team.network if setup.team else setup.network
        surroundings = Surroundings(setup.custom, setup.context.root, setup.context.dumps, network)
        self.recorder = framework.recorder(self._model, builder, self.receiver, surroundings)
        self.recorder.start()
        try:
            with ExitStack() as hooks:
                make_steps = self._make_steps if watched else Steps
                self._steps = make_steps(builder, self.recorder)
                self._steps.install_hooks(hooks)
                self._hooks = hooks.pop_all()
        except BaseException:
            self.recorder.stop()
            raise
        del self._model, self._make_steps  # The handle must not keep the model alive.
        resources.callback(self._release_run)

    def _release_run(self) -> None:
        """Let go of the recorder and the trace, since the user may keep the handle for its report."""
        del self.receiver, self.recorder, self._steps

    def step(self, loss: object) -> None:
        __tracebackhide__ = True
        self._steps.step(loss)

    def save(self, value: object, name: str) -> None:
        __tracebackhide__ = True
        self.recorder.save(value, name)

    def end_last_step(self) -> None:
        __tracebackhide__ = True
        self._steps.end_last_step()

    def finish(self) -> Report:
        """Stop the recorder, have the receiver conclude, and then examine any compiled code."""
        builder = self.receiver.builder
        try:
            self._hooks.close()
            self.recorder.finish()
            require_readable(builder, self._setup.rules)
        finally:
            self.recorder.stop()
        self._steps.after_recording()
        report = self.receiver.conclude()
        self._follow_up_compiled_code(report)
        if self._setup.timing:
            self._setup.timing.conclude(builder, report.verdict)
        return report

    def _follow_up_compiled_code(self, report: Report) -> None:
        """Judge the compiled code that is still unverified, and look into a compiled call that failed."""
        # Only torch's recorder can meet compiled code that it cannot judge by itself.
        unverified: list[Any] = [] if report.recorded else getattr(self.recorder, "unverified_code", list)()
        findings = report.verdict.findings
        if not unverified and not (findings and findings[0].op.op == COMPILED):
            return
        if self._setup.follow_up is None:
            raise RuntimeError("This check has met compiled code, and its Setup has no follow_up for that.")
        self._setup.follow_up(report, unverified, self._setup, finite=self.receiver.seeks_nonfinite)

    def abort(self, error: BaseException) -> Report | None:
        """Stop the recorder, and let a receiver that can do so explain the error."""
        explains = isinstance(self.receiver, OpReceiver) and self.receiver.explains_errors
        try:
            self._hooks.close()
            if explains and isinstance(error, Exception):
                with suppress(MsprobeError):  # The test's own error matters more.
                    self.recorder.finish()
        finally:
            self.recorder.stop()
        self._steps.after_recording()
        report = self.receiver.explain(error) if explains and isinstance(error, Exception) else None
        team = self._setup.team
        if report is not None and team is not None and team.size > 1:
            report = dataclasses.replace(report, rank=team.rank, size=team.size)
        if self._setup.timing:
            self._setup.timing.conclude(self.receiver.builder, report.verdict if report else None)
        return report

    def merge_ranks(self, merger: RankMerger, report: Report) -> Report:
        merged = merger.merge(report, self.receiver.builder, self.receiver.sharded_judge())
        self.receiver.after_merge(merged)
        return merged


class Check(Handle):
    """A check that records ops. It gives its tool access to the recorder and the trace while it runs.

    ``make_receiver`` is called as the block is entered, with a stack that is closed after the report is made.
    """

    def __init__(
        self,
        model: object,
        setup: Setup,
        make_receiver: Callable[[ExitStack], Any],
        framework: Framework | None = None,
        make_steps: Callable[[Builder, Recorder], Steps] = Steps,
    ) -> None:
        self._op_session = OpSession(model, setup, make_receiver, framework, make_steps)
        super().__init__(setup, self._op_session)

    @property
    def builder(self) -> Builder:
        return self._op_session.receiver.builder

    def recorder(self, method: str) -> Recorder:
        """Return the recorder. ``method`` names the caller in the error, if the check is not running."""
        __tracebackhide__ = True
        self._require_running(method)
        return self._op_session.recorder
