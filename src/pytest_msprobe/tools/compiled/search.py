"""Run the stages in order, up to the first that is at fault."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from pytest_msprobe.check.lifecycle import Check, Setup
from pytest_msprobe.errors import MsprobeError, NumericalMismatch
from pytest_msprobe.frameworks.protocol import Baseline
from pytest_msprobe.frameworks.torch import Torch
from pytest_msprobe.judge.call.distance import gap, wide
from pytest_msprobe.judge.verdict import Finding, Verdict
from pytest_msprobe.report.model import Report, Repro
from pytest_msprobe.repro.write import write_call
from pytest_msprobe.tools.compiled import call_names, faults, meta_kernels, stages, table, tracing
from pytest_msprobe.tools.compiled.faults import Fault
from pytest_msprobe.tools.compiled.graph import Graph, Node, place_of
from pytest_msprobe.tools.compiled.narrowing import Narrowing, coarsest, ties_in
from pytest_msprobe.tools.compiled.program import Program
from pytest_msprobe.tools.compiled.stage_runner import Attempt, Bench
from pytest_msprobe.tools.compiled.stages import Compiler, Run, Stage
from pytest_msprobe.tools.finite.check import Search
from pytest_msprobe.tools.shadow.check import Shadowing, passing_builder
from pytest_msprobe.trace.dtypes import EPS32
from pytest_msprobe.trace.fingerprint import norm
from pytest_msprobe.trace.records import Array, Op
from pytest_msprobe.trace.slots import is_gradient_slot

_EXCUSED = (
    "its results differ from eager mode's, but no part of its graph does, apart from random numbers and "
    "what rules allow"
)


class StageSearch:
    def __init__(self, program: Program, compiler: Compiler, setup: Setup, baseline: Baseline) -> None:
        self._program = program
        self._compiler = compiler
        self._setup = setup
        self._baseline = baseline
        self._graphs: dict[int, Graph] = {}
        self._seen: list[Op] = []
        self._custom: list[meta_kernels.CustomCall] = []
        self.report = Report(Verdict(), facts=setup.context.environment())
        self.passed: list[str] = []

    def first_fault(self) -> Fault | None:
        instance = self._program.instance()
        try:
            with stages.uncompiled(), meta_kernels.custom_calls(self._setup.context.root) as self._custom:
                eager = instance.run()
        except MsprobeError:
            raise
        except Exception as error:
            return self._in_eager_mode(Search) or self._of_error(error, "eager", None)
        self._program.require_gradients(eager)
        self._random = instance.drew
        self._other_numbers = instance.drew_from_numpy
        self._eager = eager
        if fault := self._in_eager_mode(self._shadowing):
            return fault
        self.passed.append("eager")
        with stages.uncompiled():
            broken = [(call, problem) for call in self._custom if (problem := call.problem())]
        for stage in self._compiler.stages(random=self._random):
            own = (self._of_custom_op(call, *problem) for call, problem in broken if problem[0] == stage.name)
            if fault := next(own, None) or self._in_stage(stage):
                return fault
            self.passed.append(stage.name)
        return None

    def first_nonfinite(self) -> Fault | None:
        """The op that makes NaN or infinity in eager mode, if one does."""
        return self._in_eager_mode(Search)

    def first_stage_that_gives(self, got: Array, right: Array) -> str | None:
        """The first stage with a result that is nearer to ``got`` than to ``right``. Graphs may be cached."""
        self.passed.append("eager")
        for stage in self._compiler.stages(random=False):
            results = self._compiler.run(stage, self._program.instance(), cached=True).results
            alike = (wide(array) for array in results.values() if array.size == got.size)
            if any(norm(gap(array, got)) < norm(gap(right, got)) / 4 for array in alike):
                return stage.name
            self.passed.append(stage.name)
        return None

    def _shadowing(self, setup: Setup) -> Shadowing:
        return Shadowing(passing_builder(setup), setup, self._baseline)

    def _in_eager_mode(self, watch: Callable[[Setup], Shadowing | Search]) -> Fault | None:
        """A shadow check holds every op to float64, and a finite one names an op that raises."""
        reports = list[Report]()
        instance = self._program.instance()
        raised = None
        setup = replace(self._setup, on_report=reports.append)
        try:
            with stages.uncompiled(), Check(instance.model, setup, lambda _: watch(setup), Torch()):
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
            self.report.modules = own.modules
            self.report.facts = own.facts
            return None
        self.report = own
        own.verdict.findings[0].stage = "eager"
        return Fault(own.verdict.findings.pop(0), own.reproduction, raised)

    def _of_custom_op(self, call: meta_kernels.CustomCall, stage: str, detail: str) -> Fault:
        op = call_names.placed(call.op, self._seen)
        finding = Finding(op, "meta", detail, 0, stage=stage)
        finding.headline = f"{op.op} ({op.phase}) tells the compiler something that is not so"
        return Fault(finding, self._repro_of(call, op))

    def _repro_of(self, call: meta_kernels.CustomCall, op: Op) -> Repro | str:
        context = self._setup.context
        return faults.reproduce(
            lambda: write_call(context.repro, op, call.case(context.root)), AssertionError, context
        )

    @cached_property
    def _calls(self) -> list[list[Node]]:
        """Of each graph. One that cannot run on its own is not looked into."""
        found = list[list[Node]]()
        taken = set[str]()
        for graph in self._graphs.values():
            with stages.uncompiled(), suppress(Exception):
                found += graph.calls(self._setup.context.root, taken)
        call_names.place_all([node for nodes in found for node in nodes], self._seen)
        return found

    @cached_property
    def _bench(self) -> Bench:
        return Bench(self._program, self._eager, 0.0)

    def _observe(self, model: object, graph: Any, args: tuple[Any, ...]) -> None:
        if id(graph) not in self._graphs:
            self._graphs[id(graph)] = Graph.of(graph, args, model)

    def _in_stage(self, stage: Stage) -> Fault | None:
        bench = self._bench
        traced = stage.name == "dynamo"
        instance = self._program.instance()
        observer = partial(self._observe, instance.model) if traced else None
        run = self._compiler.run(stage, instance, observer, random=self._random)
        nodes = [node for calls in self._calls for node in calls]
        narrowing = Narrowing(self._calls, self._program, self._compiler, stage, self._setup)
        if run.error is not None:
            return self._of_error(run.error, stage.name, None if traced else narrowing)
        self._require_compiled(run)
        bench.eps = max(bench.eps, coarsest(nodes))
        whole = bench.judge(run, ties_in(nodes, bench.eps))
        if traced and bench.eps > EPS32 and not whole.failed and not whole.same_bits:
            whole = self._traced_precisely(stage, nodes) or whole
        # Then the model's results may differ for a reason, and only pieces of its graph can tell.
        random = self._other_numbers or (self._random and not traced)
        redrawn = random and any(not is_gradient_slot(slot) for slot in whole.wrong)
        excused = redrawn or (not traced and any(map(narrowing.is_ruled, nodes)))
        found = None
        # Eager mode's random numbers take other decompositions than the backend's usual ones.
        if whole.failed or random or any(judged.doubtful for judged in whole.judged.values()):
            found = narrowing.one_call()
        if found is None and whole.failed:
            found = narrowing.stretch(None)
        if found is None and whole.tied:
            found = narrowing.between_ties()
        rows = table.rows(whole, narrowing.screened, found=found is not None, excused=excused)
        self.report.verdict.rows[:] = rows  # those of the last stage that ran
        if found is not None:
            return faults.of_piece(found, stage.name, self._compiler, self._program, self._setup.context)
        if not whole.failed or excused:
            self._note(_EXCUSED, whole.failed)
            return None
        slot = whole.wrong[0]
        if traced and (node := self._stranger()):
            return faults.of_stranger(node, whole, slot, self._compiler)
        finding = faults.differs(faults.of_result(slot), whole, slot, stage.name, self._compiler)
        finding.headline = f"{finding.op.name} differs {faults.where(stage.name, self._compiler)}"
        return Fault(finding, "no part of the graph fails on its own")

    def _traced_precisely(self, stage: Stage, nodes: list[Node]) -> Attempt | None:
        """If it fails in float64, where no rounding of a half type hides what tracing has changed."""
        if self._bench.exact is None:
            return None
        run = self._compiler.run(stage, self._program.instance(precise=True))
        attempt = Bench(self._program, self._bench.exact, EPS32).judge(run, ties_in(nodes, EPS32))
        return attempt if attempt.wrong else None

    def _stranger(self) -> Node | None:
        """Later graphs have got their inputs with random numbers in them."""
        graphs = self._calls[:1] if self._random else self._calls
        with suppress(Exception):
            nodes = [node for nodes in graphs for node in nodes if node.op.phase == "forward"]
            return tracing.first_stranger(nodes, self._program.instance())
        return None

    def _of_error(self, error: Exception, stage: str, narrowing: Narrowing | None) -> Fault:
        context = self._setup.context
        if narrowing is not None and (found := narrowing.stretch(error)):
            return replace(faults.of_piece(found, stage, self._compiler, self._program, context), error=error)
        if stage == "dynamo" and (call := next((c for c in self._custom if c.is_named_in(error)), None)):
            finding = faults.raised(call_names.placed(call.op, self._seen), error, stage, self._compiler)
            return Fault(finding, self._repro_of(call, finding.op), error)
        op = call_names.at_line(place_of(error, context.root), error, self._seen)
        finding = faults.raised(op, error, stage, self._compiler)
        return Fault(finding, "no part of the graph fails on its own" if narrowing else "", error)

    def _require_compiled(self, run: Run) -> None:
        if not run.calls and run.breaks:
            raise MsprobeError(
                "No compiled code ran: graph breaks left it all to eager mode. fullgraph=True shows where."
            )
        if not run.calls:
            raise MsprobeError(
                "No compiled code ran, so there is nothing to check. Call compiled() outside "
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
