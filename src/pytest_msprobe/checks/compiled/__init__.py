"""The compiled check: which stage of torch.compile is the first to raise or to differ from eager mode."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from msgspec import structs

from pytest_msprobe.checks.check import Check, Setup
from pytest_msprobe.checks.compiled import faults
from pytest_msprobe.checks.compiled.bench import Attempt, Bench
from pytest_msprobe.checks.compiled.faults import Fault
from pytest_msprobe.checks.compiled.narrowing import Narrowing, coarsest, ties_in
from pytest_msprobe.checks.finite import Search
from pytest_msprobe.checks.shadow import Shadowing, passing_builder
from pytest_msprobe.errors import MsprobeError, NumericalMismatch
from pytest_msprobe.frameworks.protocol import Baseline
from pytest_msprobe.frameworks.torch import Torch
from pytest_msprobe.frameworks.torch.compiling import meta, stages
from pytest_msprobe.frameworks.torch.compiling.graph import Graph, Node, place_of
from pytest_msprobe.frameworks.torch.compiling.program import Program
from pytest_msprobe.frameworks.torch.compiling.stages import Compiler, Run, Stage
from pytest_msprobe.report import terminal
from pytest_msprobe.report.model import Report
from pytest_msprobe.repro.write import write_call
from pytest_msprobe.trace.records import Op, Scope
from pytest_msprobe.verdict.measure import Difference
from pytest_msprobe.verdict.result import Finding, Row, Verdict

_EXCUSED = (
    "its results differ from eager mode's, but no part of its graph does, apart from random numbers and "
    "what rules allow"
)


class _Search:
    def __init__(self, program: Program, compiler: Compiler, setup: Setup, baseline: Baseline) -> None:
        self._program, self._compiler, self._setup, self._baseline = program, compiler, setup, baseline
        self._graphs: dict[int, Graph] = {}
        self._seen: list[Op] = []
        self.report = Report(Verdict(), facts=setup.context.environment())
        self.passed: list[str] = []

    def first_fault(self) -> Fault | None:
        instance = self._program.instance()
        try:
            with stages.uncompiled(), meta.custom_calls(self._setup.context.root) as custom:
                eager = instance.run()
        except MsprobeError:
            raise
        except Exception as error:
            return self._in_eager_mode(Search) or self._of_error(error, "eager", None)
        self._program.require_gradients(eager)
        self._compiler.random, self._eager = instance.drew, eager
        if fault := self._in_eager_mode(self._shadowing):
            return fault
        self.passed.append("eager")
        with stages.uncompiled():
            broken = [(call, problem) for call in custom if (problem := call.problem())]
        for stage in self._compiler.stages():
            own = (self._of_custom_op(call, *problem) for call, problem in broken if problem[0] == stage.name)
            if fault := next(own, None) or self._in_stage(stage):
                return fault
            self.passed.append(stage.name)
        return None

    def _shadowing(self, setup: Setup) -> Shadowing:
        return Shadowing(passing_builder(setup), setup, self._baseline)

    def _in_eager_mode(self, watch: Callable[[Setup], Shadowing | Search]) -> Fault | None:
        """A shadow check holds every op to float64, and a finite one names an op that raises."""
        reports, instance, raised = list[Report](), self._program.instance(), None
        setup = replace(self._setup, on_report=reports.append)
        try:
            with Check(instance.model, setup, lambda _: watch(setup), Torch()):
                instance.run()
        except (NumericalMismatch, MsprobeError):
            if not reports:
                raise
        except Exception as error:
            vars(raised := error).pop("__notes__", None)  # they hold the report
        if not reports:
            return None
        own = reports[0]
        self._seen = [row.op for row in own.verdict.rows if row.op.phase == "forward"]
        if not own.verdict.findings:
            self.report.modules, self.report.facts = own.modules, own.facts
            return None
        self.report, own.verdict.findings[0].stage = own, "eager"
        return Fault(own.verdict.findings.pop(0), own.reproduction, raised)

    def _placed(self, op: Op) -> Op:
        """As the recorder has seen it, which knows every module's path and the test's own lines."""

        def likeness(seen: Op) -> tuple[bool, ...]:
            named, there = seen.op == op.op, seen.location == op.location
            inside = seen.scope.module == op.scope.module
            return named and there, named and inside, there, named, inside

        seen = max(self._seen, key=likeness, default=None)
        if seen is None or not any(likeness(seen)[:4]) or (op.scope.call >= 0 and seen.op != op.op):
            return op
        module, location = seen.scope.module, op.location or seen.location
        name = seen.name.partition("#")[0]
        return structs.replace(op, name=name, op=seen.op, scope=Scope(module, 0), location=location)

    def _of_custom_op(self, call: meta.CustomCall, stage: str, detail: str) -> Fault:
        op, context = self._placed(call.op), self._setup.context
        finding = Finding(op, "meta", detail, 0, stage=stage)
        finding.headline = f"{op.op} ({op.phase}) tells the compiler something that is not so"
        repro = faults.reproduce(
            lambda: write_call(context.repro, op, call.case(context.root)),
            AssertionError,
            self._compiler,
            context,
        )
        return Fault(finding, repro)

    @cached_property
    def _calls(self) -> list[list[Node]]:
        """Of each graph. One that cannot run on its own is not looked into."""
        found = []
        for graph in self._graphs.values():
            with stages.uncompiled(), suppress(Exception):
                found.append(graph.calls(self._setup.context.root))
        placed = {node: self._placed(node.op) for nodes in found for node in nodes}
        for node, op in placed.items():
            node.op = op
        return found

    @cached_property
    def _bench(self) -> Bench:
        return Bench(self._program, self._eager, 0.0)

    def _observe(self, model: object, graph: Any, args: tuple[Any, ...]) -> None:
        if id(graph) not in self._graphs:
            self._graphs[id(graph)] = Graph.of(graph, args, model)

    def _in_stage(self, stage: Stage) -> Fault | None:
        bench, tracing, instance = self._bench, stage.name == "dynamo", self._program.instance()
        run = self._compiler.run(stage, instance, partial(self._observe, instance.model) if tracing else None)
        nodes = [node for calls in self._calls for node in calls]
        narrowing = Narrowing(self._calls, self._program, self._compiler, stage, self._setup)
        if run.error is not None:
            return self._of_error(run.error, stage.name, None if tracing else narrowing)
        self._require_compiled(run)
        bench.eps = max(bench.eps, coarsest(nodes))
        whole = bench.judge(run, ties_in(nodes, bench.eps))
        # Then the model's results may differ for a reason, and only pieces of its graph can tell.
        excused = any(map(narrowing.is_ruled, nodes)) or (self._compiler.random and not tracing)
        found = None
        if whole.failed or any(judged.doubtful for judged in whole.judged.values()):
            found = narrowing.one_call() or (narrowing.stretch(None) if whole.failed else None)
        self._tabulate(whole, narrowing.screened, found, excused)
        if found is not None:
            return faults.of_piece(found, stage.name, self._compiler, self._program, self._setup.context)
        if not whole.failed or excused:
            self._note(_EXCUSED, whole.failed)
            return None
        slot = whole.wrong[0]
        finding = faults.differs(faults.of_result(slot), whole, slot, stage.name, self._compiler)
        finding.headline = f"{finding.op.name} differs {faults.where(stage.name, self._compiler)}"
        return Fault(finding, "no part of the graph fails on its own")

    def _of_error(self, error: Exception, stage: str, narrowing: Narrowing | None) -> Fault:
        context = self._setup.context
        if narrowing is not None and (found := narrowing.stretch(error)):
            return replace(faults.of_piece(found, stage, self._compiler, self._program, context), error=error)
        op = self._placed(Op("model", "model", Scope(), location=place_of(error, context.root)))
        finding = faults.raised(op, error, stage, self._compiler)
        return Fault(finding, "no part of the graph fails on its own" if narrowing else "", error)

    def _require_compiled(self, run: Run) -> None:
        if not run.calls and run.breaks:
            raise MsprobeError(
                "No compiled code ran: graph breaks left it all to eager mode. fullgraph=True shows where."
            )
        if not run.calls:
            raise MsprobeError(
                "No compiled code ran, so there is nothing to check. Call compiled() outside other checks, "
                "dispatch modes and torch.compiler.disable or set_stance, and unset TORCHDYNAMO_DISABLE."
            )
        self._note("some code ran eagerly between the graphs; msprobe.no_graph_breaks finds it", run.breaks)
        self._note("a function was recompiled too often, and then ran eagerly", run.gave_up)
        self._note(
            "it does not run on the CPU in float64, so eager mode is the reference", not self._bench.exact
        )

    def _note(self, text: str, applies: object) -> None:
        notes = self.report.verdict.notes
        notes += [text] * (bool(applies) and text not in notes)

    def _tabulate(
        self, whole: Attempt, screened: list[Attempt], found: Attempt | None, excused: bool
    ) -> None:
        """The table is that of the last stage that ran."""
        rows = self.report.verdict.rows
        rows.clear()
        for attempt in (*screened, whole):
            for slot, judged in attempt.judged.items():
                op, outcome = faults.of_result(slot), judged.outcome
                if attempt.piece is not None:
                    op = structs.replace(attempt.piece.owner(slot).op, phase=op.phase)
                    if (
                        slot.startswith("after.")
                        and not attempt.piece.owner(slot).writes
                        and not outcome.error
                    ):
                        continue
                status = "ignored" if outcome.ruling is None else "failed" if outcome.failed else "passed"
                if outcome.failed and attempt is whole and (found or excused):
                    status = "downstream" if found else "not compared"
                elif outcome.failed and attempt is not whole and not found:
                    status = "not compared"
                rows.append(Row(op, slot, judged.value, status, Difference(outcome.error), outcome.ruling))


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
    search = _Search(Program(model, args, kwargs, backward, setup.context.seed), compiler, setup, baseline)
    fault, report = search.first_fault(), search.report
    if fault is not None:
        report.verdict.findings.insert(0, fault.finding)
        report.reproduction, report.advice = fault.reproduction, fault.advice
    report.stages = search.passed
    setup.on_report(report)
    if fault is not None:
        raise NumericalMismatch(terminal.render(report), report) from fault.error
    if not report.passed:
        raise MsprobeError("The check compared nothing: the model returns no tensor, and changes none.")
    return report
