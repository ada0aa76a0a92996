"""Checks on the user's own compiled code: that it is not compiled again, and that its graph is whole."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import NamedTuple

from pytest_msprobe.check.lifecycle import Check, Session
from pytest_msprobe.check.setup import Setup
from pytest_msprobe.judge.codes import Cause, Status
from pytest_msprobe.judge.verdict import Finding, Row, Verdict
from pytest_msprobe.report.model import Report
from pytest_msprobe.tools.compiled.dynamo_activity import CompileEvent, DynamoActivity
from pytest_msprobe.trace.records import Op, Scope, Value

_ADVICE = {
    "recompile": "Warm up with every kind of input before the block, or keep constant what the guard names.\n"
    "For a size that varies, use torch._dynamo.mark_dynamic or dynamic=True.",
    "graph break": "Rewrite that line with tensor ops, or move it out of the compiled code.",
}
_WHY_CODE_RUNS_EAGERLY = (
    "Code runs eagerly while dynamo is disabled, and once dynamo has given up "
    "on it, as at the recompile limit. For that, call torch.compiler.reset() at the start of the test. "
    "Nor is anything compiled if the backend fails under suppress_errors, or by Module.compile() on torch's "
    "own layers; use torch.compile(model) for those."
)


class _DynamoFault(NamedTuple):
    """An event that fails the check, with its words."""

    event: CompileEvent
    predicate: str  # it follows the function's name in the headline
    detail: str


def no_recompile(setup: Setup) -> Check:
    """Return a check that fails if Dynamo compiles anything inside its block."""
    return Check(setup, _DynamoSession(setup, "recompile", _recompile_faults))


def no_graph_breaks(setup: Setup) -> Check:
    """Return a check that fails if the compiled code in its block has a graph break."""
    return Check(setup, _DynamoSession(setup, "graph break", _graph_breaks))


def _recompile_faults(activity: DynamoActivity) -> list[_DynamoFault]:
    return [_fault_for_recompile(event) for event in activity.compiles]


def _graph_breaks(activity: DynamoActivity) -> list[_DynamoFault]:
    return [_graph_break(event) for event in activity.breaks()]


def _fault_for_recompile(event: CompileEvent) -> _DynamoFault:
    call = "" if event.caller in ("", event.location) else f", in the call at {event.caller}"
    if event.reason:
        return _DynamoFault(
            event, "is compiled again after the warm-up", f"a guard failed{call}: {event.reason}"
        )
    return _DynamoFault(event, "is compiled after the warm-up", f"the warm-up left no code for it{call}")


def _graph_break(event: CompileEvent) -> _DynamoFault:
    no_reason = "it was compiled before the block; torch.compiler.reset() before it gives the reason"
    return _DynamoFault(event, "breaks the graph", event.reason or no_reason)


def _as_op(event: CompileEvent) -> Op:
    """Describe the function of an event as an op, named by its module's path or else by its class."""
    scope = Scope() if event.module is None else Scope(event.module, 0)
    parts = [event.module or event.kind]
    if event.function != event.kind:
        parts.append(event.function)
    name = ".".join(filter(None, parts)) or event.function
    return Op(name, event.function, scope, location=event.location)


class _DynamoSession(Session):
    """Watches what Dynamo does in a block, and reports the events that ``faults`` picks out."""

    started_by = "no_recompile() or no_graph_breaks()"

    def __init__(
        self, setup: Setup, cause: Cause, faults: Callable[[DynamoActivity], list[_DynamoFault]]
    ) -> None:
        self._cause = cause
        self._faults = faults
        self._activity = DynamoActivity(setup.context.root)
        self._patches = ExitStack()

    def start(self, resources: ExitStack, *, watched: bool) -> None:
        self._patches.enter_context(self._activity.watching())

    def abort(self, error: BaseException) -> None:
        self._patches.close()

    def finish(self) -> Report:
        """Make a report with a row for each compiled function.

        If any call ran no compiled graph, no row counts as compared.
        """
        self._patches.close()
        activity = self._activity
        findings = list[Finding]()
        modules = dict[str, str]()
        for event, predicate, detail in self._faults(activity):
            op = _as_op(event)
            headline = f"{op.name} {predicate}"
            findings.append(
                Finding(op, self._cause, detail, len(findings), stage="dynamo", headline=headline)
            )
            if event.kind:
                modules[op.scope.module] = event.kind
        status: Status = "passed"
        if findings:
            status = "failed"
        elif any(count > 0 for count in activity.idle.values()):
            status = "not compared"
        rows = [
            Row(Op(name, name, Scope()), "", Value("", ()), status, calls=n)
            for name, n in activity.calls.items()
        ]
        return Report(Verdict(findings, _rows=rows), modules=modules, advice=_ADVICE[self._cause])

    def why_nothing_compared(self, report: Report) -> str:
        """Name the first function that ran without its compiled code, or say that none was called."""
        idle_calls = [(name, count) for name, count in self._activity.idle.items() if count > 0]
        if idle_calls:
            name, idle = idle_calls[0]
            calls = self._activity.calls[name]
            share = f"{idle} of {calls} calls" if calls > 1 else "the call"
            problem = f"No compiled code ran in {share} of {name}, so the check cannot pass."
            return f"{problem} {_WHY_CODE_RUNS_EAGERLY}"
        return (
            "No compiled code ran in the block, so the check cannot pass. Call what torch.compile returned "
            "inside it, and see that TORCHDYNAMO_DISABLE is not set."
        )
