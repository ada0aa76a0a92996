"""The golden check: record a run, or judge it against the recording."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from types import TracebackType

import numpy as np

from pytest_msprobe import frameworks
from pytest_msprobe.checks.context import Context
from pytest_msprobe.checks.reproduce import Reproducer
from pytest_msprobe.errors import MsprobeError, NumericalMismatch
from pytest_msprobe.frameworks.protocol import Call, CustomOp, Framework, Recorder
from pytest_msprobe.report import terminal
from pytest_msprobe.report.model import Report
from pytest_msprobe.store.golden import GoldenWriter, open_golden
from pytest_msprobe.trace.builder import Builder
from pytest_msprobe.trace.ends import boundaries_only
from pytest_msprobe.trace.options import Options
from pytest_msprobe.trace.records import Array, Op, Trace
from pytest_msprobe.verdict.closing import close
from pytest_msprobe.verdict.first_nonfinite import first_nonfinite
from pytest_msprobe.verdict.judge import Judge
from pytest_msprobe.verdict.result import Row, Verdict
from pytest_msprobe.verdict.rules import RuleBook

_NOTHING = (
    "Run the model inside the block, in this process, as model(x) and not model.forward(x); "
    "and check that the filters and ignore rules leave something over."
)


class _Run:
    """What recording and checking share."""

    def __init__(self, builder: Builder, rules: RuleBook, context: Context) -> None:
        self.builder, self._rules, self._context = builder, rules, context
        self._trace, self._shown = builder.trace, context.show(context.golden)
        self._trace.environment = context.environment()

    def _require_store(self, op: Op, arrays: Mapping[int, Array]) -> None:
        store = self.builder.options.store
        for index in op.outputs.values():
            value = self._trace.values[index]
            if (rule := self._rules.for_op(op, value.dtype)) and value.origin != "blank":
                rule.require_store(store, store == "tensor" or index in arrays, op.name)


class _Recording(_Run):
    replays = False

    def __init__(self, writer: GoldenWriter, options: Options, rules: RuleBook, context: Context) -> None:
        super().__init__(Builder(options), rules, context)
        self._writer = writer

    def receive(self, index: int, call: Call | None, arrays: Mapping[int, Array]) -> None:
        self._require_store(self._trace.ops[index], arrays)
        for value, flat in arrays.items():
            if (summary := self._trace.values[value].summary) and summary.whole is None:
                self._writer.add_tensor(summary.digest, flat)

    def conclude(self) -> Report:
        trace = self._trace
        self.builder.selection.require_all_used()
        boundaries = self.builder.options.level == "module"
        ops = [op for op in trace.ops if op.kind != "op" or not boundaries]
        rows = [
            Row(op, slot, trace.values[value], "recorded") for op in ops for slot, value in op.outputs.items()
        ]
        if not any(row.value.summary or self.builder.options.store == "structure" for row in rows):
            raise MsprobeError(f"The check recorded nothing, so it would compare nothing. {_NOTHING}")
        if birth := first_nonfinite(trace):
            self.builder.note(message := f"the golden {self._shown} holds non-finite values: {birth}")
            warnings.warn(f"pytest-msprobe: {message}", RuntimeWarning, stacklevel=4)
        self._writer.finish(boundaries_only(trace) if boundaries else trace)
        return Report(Verdict(rows=rows, notes=list(self.builder.notes)), self._shown, True, trace.modules)


class _Checking(_Run):
    replays = True

    def __init__(
        self,
        golden: Trace,
        options: Options,
        rules: RuleBook,
        context: Context,
        framework: Framework,
        strict: bool,
    ):
        super().__init__(
            Builder(options, (value.summary for value in golden.values if value.summary)), rules, context
        )
        for key, now in options.recorded().items():
            if (then := golden.options.get(key)) != now:
                raise MsprobeError(
                    f"The golden {self._shown} was recorded with {key}={then!r}, and the check asks for "
                    f"{key}={now!r}. Change the check back, or record again with --msprobe-golden."
                )
        self._golden, self._strict = golden, strict
        self._judge = Judge(self._trace, golden, rules)
        self._reproducer = Reproducer(framework, context, golden)

    def receive(self, index: int, call: Call | None, arrays: Mapping[int, Array]) -> None:
        self._require_store(self._trace.ops[index], arrays)
        with np.errstate(all="ignore"):  # infinities are data here, whatever the test makes of warnings
            self._judge.feed(index, call, arrays)
            self._reproducer.follow(self._judge.verdict.findings)

    def conclude(self) -> Report:
        with np.errstate(all="ignore"):
            verdict = close(self._judge, strict=self._strict)
            self._reproducer.follow(verdict.findings)
        verdict.notes += self.builder.notes
        then, now = self._golden.environment, self._trace.environment
        changes = {
            key: (then.get(key), now.get(key)) for key in {**then, **now} if then.get(key) != now.get(key)
        }
        modules = self._golden.modules | self._trace.modules
        return Report(
            verdict, self._shown, False, modules, changes, self._reproducer.outcome(verdict.findings)
        )


class GoldenCheck:
    """The context manager behind ``msprobe.golden``, and the handle that it yields."""

    def __init__(
        self,
        model: object,
        options: Options,
        rules: RuleBook,
        context: Context,
        *,
        record: bool,
        strict: bool,
        custom: Sequence[CustomOp],
        on_close: Callable[[Report | None, GoldenWriter | None], None],
    ) -> None:
        self._model, self._options, self._rules, self._context = model, options, rules, context
        self._record, self._strict, self._custom, self._on_close = record, strict, custom, on_close
        self._resources = ExitStack()
        self._running: tuple[_Recording | _Checking, Recorder] | None = None
        self._writer: GoldenWriter | None = None
        self._report: Report | None = None
        self.entered = False

    @property
    def running(self) -> bool:
        return self._running is not None

    @property
    def report(self) -> Report:
        __tracebackhide__ = True
        if self._report is None:
            raise MsprobeError("There is no report yet: read it after the with block has ended.")
        return self._report

    def step(self) -> None:
        """End a training step: record the parameters and buffers that it changed, and count anew."""
        __tracebackhide__ = True
        self._recorder("step").step()

    def save(self, value: object, name: str) -> None:
        """Check a tensor, array, number or nest of them under a name of your own, with its gradient."""
        __tracebackhide__ = True
        if not isinstance(name, str) or not name:
            raise MsprobeError("save(value, name) takes the value first, then a name as text.")
        self._recorder("save").save(value, name)

    def _recorder(self, method: str) -> Recorder:
        __tracebackhide__ = True
        if self._running is None:
            raise MsprobeError(f"{method}() works only inside the with block of its check.")
        return self._running[1]

    def __enter__(self) -> GoldenCheck:
        __tracebackhide__ = True
        if self.entered:
            raise MsprobeError("A check runs once. Call msprobe.golden() again for another.")
        self.entered = True
        try:
            self._start()
        except MsprobeError as error:
            raise error.with_traceback(None) from None
        return self

    def _start(self) -> None:
        framework, context = frameworks.require(), self._context
        shown = context.show(context.golden)
        with ExitStack() as stack:
            run: _Recording | _Checking
            if self._record:
                self._writer = GoldenWriter(context.golden, shown)
                stack.callback(self._discard_unless_reported)
                run = _Recording(self._writer, self._options, self._rules, context)
            elif not context.golden.exists():
                raise MsprobeError(
                    f"The golden {shown} is missing. Record it with --msprobe-golden-missing, or record "
                    "every golden again with --msprobe-golden."
                )
            else:
                golden = stack.enter_context(open_golden(context.golden, shown))
                run = _Checking(golden, self._options, self._rules, context, framework, self._strict)
            recorder = framework.recorder(self._model, run.builder, run, self._custom, context.root)
            recorder.start()
            self._running, self._resources, self._model = (run, recorder), stack.pop_all(), None

    def _discard_unless_reported(self) -> None:
        if self._writer is not None and self._report is None:
            self._writer.discard()
            self._writer = None

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        __tracebackhide__ = True
        try:
            self._stop(completed=kind is None)
        except MsprobeError as failure:
            raise failure.with_traceback(None) from failure.__cause__
        finally:
            self._on_close(self._report, self._writer)
        if self._report is not None and self._report.culprit is not None:
            raise NumericalMismatch(terminal.render(self._report), self._report)
        if self._report is not None and not self._report.passed:
            raise MsprobeError(f"The check compared nothing. {_NOTHING}")

    def _stop(self, *, completed: bool) -> None:
        assert self._running is not None
        (run, recorder), self._running = self._running, None
        with self._resources:
            try:
                if completed:
                    recorder.finish()
            finally:
                recorder.stop()
            if completed:
                self._report = run.conclude()
