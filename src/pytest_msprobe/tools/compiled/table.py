"""The report's rows: the calls that were tried on their own, and then the model's results."""

from __future__ import annotations

from collections.abc import Iterator

from msgspec.structs import replace

from pytest_msprobe.judge.measure import Difference
from pytest_msprobe.judge.verdict import Row
from pytest_msprobe.tools.compiled.faults import of_result
from pytest_msprobe.tools.compiled.stage_runner import Attempt
from pytest_msprobe.trace.slots import is_gradient_slot, is_written_slot


def rows(whole: Attempt, screened: list[Attempt], *, found: bool, excused: bool) -> Iterator[Row]:
    """``found`` says that a culprit has been, and ``excused`` that the results may differ for a reason."""
    for attempt in (*screened, whole):
        for slot, judged in attempt.judged.items():
            op = of_result(slot)
            outcome = judged.outcome
            if attempt.piece is not None:
                node = attempt.piece.owner(slot)
                op = replace(node.op, phase=op.phase) if is_gradient_slot(slot) else node.op
                if is_written_slot(slot) and not node.writes and not outcome.error:
                    continue
            status = "ignored" if outcome.ruling is None else "failed" if outcome.failed else "passed"
            if outcome.failed and attempt is whole and (found or excused):
                status = "downstream" if found else "not compared"
            elif outcome.failed and attempt is not whole and not found:
                status = "not compared"
            yield Row(op, slot, judged.value, status, Difference(outcome.error), outcome.ruling)
