"""Put a stage's failure into words, with its repro."""

from __future__ import annotations

import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from pytest_msprobe.check.context import Context
from pytest_msprobe.check.reproduce import attempt_repro, repro_in
from pytest_msprobe.errors import first_few
from pytest_msprobe.judge.call.distance import wide
from pytest_msprobe.judge.error_map import error_map
from pytest_msprobe.judge.verdict import Finding
from pytest_msprobe.report.model import Repro
from pytest_msprobe.repro import expect
from pytest_msprobe.repro.write import load_test, write_call, write_repro
from pytest_msprobe.tools.compiled.graph import Node
from pytest_msprobe.tools.compiled.program import Program
from pytest_msprobe.tools.compiled.stage_runner import Attempt
from pytest_msprobe.tools.compiled.stages import Compiler, afresh
from pytest_msprobe.tools.explain.known_failures import advice_for
from pytest_msprobe.trace.records import Op, Scope
from pytest_msprobe.trace.slots import is_gradient_slot

_WHERE = {
    "eager": "in eager mode",
    "dynamo": "once Dynamo has traced it",
    "aot": "after AOTAutograd and its decompositions",
    "convert": "as {} converts the graph",
    "backend": "under {}",
}
_MEANS = {
    "eager": "The compiler is not to blame: this happens without it.",
    "dynamo": "Eager mode is right. Look at meta kernels, and at Python code that tracing cannot follow.",
    "aot": "The traced graph is right. Look at the op's decomposition, its schema and its backward formula.",
    "convert": "The ATen graph is right. Look at the op's converter, and at the passes over the FX graph.",
    "backend": "The graph that the backend is given is right. Look at its passes, lowerings and kernels.",
}


@dataclass
class Fault:
    finding: Finding
    reproduction: Repro | str = ""
    error: Exception | None = None

    @property
    def advice(self) -> str:
        known = advice_for(self.error) if self.error else []
        return "\n".join([_MEANS[self.finding.stage or "eager"], *known])


def where(stage: str, compiler: Compiler) -> str:
    return _WHERE[stage].format(compiler.name)


def innermost(error: BaseException) -> BaseException:
    """The compiler wraps what a backend raises."""
    inner = getattr(error, "inner_exception", None)
    return innermost(inner) if isinstance(inner, BaseException) else error


def phase_of(error: BaseException) -> str:
    frames = traceback.walk_tb(error.__traceback__)
    return (
        "backward"
        if any(frame.f_code.co_name == "_engine_run_backward" for frame, _ in frames)
        else "forward"
    )


def raised(op: Op, error: Exception, stage: str, compiler: Compiler) -> Finding:
    """The exception's own text stays out of the report: it may hold a path or a user's data."""
    op = op if op.phase == "backward" else replace(op, phase=phase_of(error))
    kind = type(innermost(error)).__name__
    headline = f"{op.op} ({op.phase}) raises {kind} {where(stage, compiler)}"
    return Finding(op, "exception", kind, 0, headline=headline, stage=stage)


def differs(op: Op, attempt: Attempt, slot: str, stage: str, compiler: Compiler) -> Finding:
    judged = attempt.judged[slot]
    outcome = judged.outcome
    op = replace(op, phase="backward") if is_gradient_slot(slot) else op
    finding = Finding(op, outcome.cause, outcome.detail, 0, judged.value, slot, outcome.ruling, stage=stage)
    finding.headline = f"{op.op} ({op.phase}) computes another result {where(stage, compiler)}"
    if (ours := attempt.run.results.get(slot)) is not None and outcome.want is not None:
        finding.error_map = error_map(wide(ours), outcome.want.reshape(-1), ours.shape, "float64")
    return finding


def of_result(slot: str) -> Op:
    """For a result of the whole model."""
    kind, _, name = slot.partition(".")
    if kind == "grad":
        return Op(f"{name}.grad", "grad", Scope(name.rpartition(".")[0]), "gradient", "backward")
    if kind == "after":
        return Op(name, "state", Scope(name.rpartition(".")[0]), "state")
    return Op(f"output.{name}".rstrip("."), "output", Scope(), "output")


def of_stranger(node: Node, whole: Attempt, slot: str, compiler: Compiler) -> Fault:
    op = replace(node.op, kernel=f"graph node {node.label}")
    finding = differs(op, whole, slot, "dynamo", compiler)
    finding.op = op
    finding.headline = f"{op.op} (forward) is where the traced graph parts from eager mode"
    finding.detail += "; the error is that of the model's result"
    return Fault(finding, "the graph is not what the model's code does, so no part of it fails on its own")


def _blamed(nodes: list[Node]) -> Node:
    """Of several calls, a write is the likeliest to have been moved."""
    return next((node for node in nodes if node.writes), nodes[-1])


def of_piece(attempt: Attempt, stage: str, compiler: Compiler, whole: Program, context: Context) -> Fault:
    piece = attempt.piece
    error = attempt.run.error
    assert piece is not None
    node = _blamed(piece.nodes)
    slot = None if error else attempt.wrong[0]
    op = replace(node.op, kernel=f"graph node {node.label}")
    finding = (
        raised(op, error, stage, compiler) if error else differs(op, attempt, slot or "", stage, compiler)
    )
    if others := [f"{other.op.op} at {other.op.location}" for other in piece.nodes if other is not node]:
        finding.detail += f"; only together with {first_few(others)}"

    def write() -> Path:
        case = piece.case(slot, compiler, whole)
        if slot is None:
            return write_call(context.repro, finding.op, case)
        judged = attempt.judged[slot]
        return write_repro(
            context.repro, finding.op, case, expect.from_baseline(judged.outcome, judged.value, case)
        )

    return Fault(finding, reproduce(write, type(error) if error else AssertionError, context))


def reproduce(write: Callable[[], Path], failure: type[Exception], context: Context) -> Repro | str:
    """The repro, if it fails in that way; or else the reason that there is none."""

    def fails() -> bool:
        test = load_test(write())
        try:
            with afresh():
                test()
        except failure:
            return True
        return False

    problem = attempt_repro(
        context.repro,
        fails,
        passes="it passes in a file of its own",
        running="running it in a file of its own",
    )
    return problem or repro_in(context)
