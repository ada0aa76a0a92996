"""List the ops and tensors of a golden or a dump, for ``pytest-msprobe show``."""

from __future__ import annotations

import math
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from pytest_msprobe.check.context import Context
from pytest_msprobe.check.progress import Progress
from pytest_msprobe.errors import MsprobeError, suggest_choice
from pytest_msprobe.judge.verdict import Row, Verdict
from pytest_msprobe.report.model import Report
from pytest_msprobe.report.terminal import escape_control_chars
from pytest_msprobe.store.runs import StoredRun, describe_numbers
from pytest_msprobe.tools.stored.open_run import open_rank
from pytest_msprobe.trace.records import Op, Statistics, Trace, Value
from pytest_msprobe.trace.selection import is_named

_STATISTICS = ("max", "min", "mean", "norm")
_WIDEST_COLUMN = 72


@dataclass(frozen=True)
class Listing:
    """The tensors of one rank of a stored run, one in each row."""

    shown: str  # the run's path, as the user sees it
    rank: int | None
    trace: Trace
    rows: list[Row]
    notes: list[str]
    detailed: bool  # whether the inputs and arguments of ops are listed too

    def to_dict(self) -> dict[str, Any]:
        """Return the listing in the form of a report, with each tensor's statistics added."""
        verdict = Verdict(notes=[*self.notes], _rows=self.rows)
        document = Report(verdict, self.shown, True, self.trace.modules, rank=self.rank).to_dict()
        document["environment"] = self.trace.environment
        for cells, row in zip(document["ops"], self.rows, strict=True):
            for key, number in _statistics(row.value).items():
                cells[key] = number if number is None or math.isfinite(number) else str(number)
        return document

    def render(self) -> str:
        lines = [*self._header_lines(), *(f"note: {note}" for note in self.notes), "", *self._table_lines()]
        return "\n".join(map(escape_control_chars, lines))

    def _header_lines(self) -> list[str]:
        """Return the lines on what kind of run this is, and what it holds."""
        trace = self.trace
        options = [
            f"{key} {value}"
            for key, value in trace.options.items()
            if value and value != "joined" and key not in ("dump", "release", "run")
        ]
        environment = [f"{key} {value}".strip() for key, value in trace.environment.items()]
        contents = ["nothing"]
        if trace.ops:
            counts = Counter(
                f"{op.phase} ops" if op.kind == "op" else f"{op.kind} records" for op in trace.ops
            )
            contents = [describe_numbers("step", sorted({op.scope.step for op in trace.ops}))]
            contents += [f"{count} {what}" for what, count in counts.items()]
        return [
            f"{self.shown}: {'a msprobe dump' if trace.options.get('dump') else 'a golden'}",
            f"options      {', '.join(options)}",
            f"environment  {', '.join(environment)}",
            f"holds        {', '.join(contents)}",
        ]

    def _table_lines(self) -> list[str]:
        """Return the aligned lines of the table. In detail, each op's arguments precede its tensors."""
        table = [
            ["step", "name", "tensor", "form", *_STATISTICS, "source"],
            *map(_format_row_cells, self.rows),
        ]
        widths = [min(max(map(len, column)), _WIDEST_COLUMN) for column in zip(*table, strict=True)]
        heading, *body = ("  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table)
        lines = [heading]
        previous = None
        for row, line in zip(self.rows, body, strict=True):
            if self.detailed and row.op.arguments and row.op is not previous:
                arguments = ", ".join(f"{key}={value!r}" for key, value in row.op.arguments.items())
                lines.append(f"{'':{widths[0]}}  {row.op.name} with {arguments}")
            lines.append(line)
            previous = row.op
        return lines


def list_run(run: StoredRun, pattern: str | None, context: Context, progress: Progress) -> Listing:
    """List the outputs of the run's first rank. With a pattern, list the ops that it names, in detail."""
    rank = run.ranks[0]
    with ExitStack() as stack:
        stored = open_rank(run, rank, context, stack, progress)
    trace = stored.trace
    notes = [*run.notes, *stored.notes]
    if len(run.ranks) > 1:
        notes.append(
            f"this is rank {rank}, of {describe_numbers('rank', run.ranks)}; choose another with --rank"
        )
    ops = list(trace.ops)
    if pattern is not None:
        ops = [op for op in ops if is_named(pattern, op.name, op.op, op.scope.module)]
        if not ops:
            hint = suggest_choice(pattern, {op.op for op in trace.ops})
            raise MsprobeError(f"{run.shown} has nothing like {pattern!r}. {hint}")
    detailed = pattern is not None
    rows = [row for op in ops for row in _rows_for_op(trace, op, with_inputs=detailed)]
    return Listing(run.shown, rank, trace, rows, notes, detailed)


def _rows_for_op(trace: Trace, op: Op, *, with_inputs: bool) -> list[Row]:
    slots = op.outputs
    if with_inputs:
        slots = {f"input.{slot}": index for slot, index in op.inputs.items()} | slots
    return [Row(op, slot, trace.values[index], "recorded") for slot, index in slots.items()]


def _format_row_cells(row: Row) -> list[str]:
    numbers = ["" if number is None else f"{number:.6g}" for number in _statistics(row.value).values()]
    return [str(row.op.scope.step), row.op.name, row.slot, row.value.describe(), *numbers, row.op.location]


def _statistics(value: Value) -> dict[str, float | None]:
    """Return the max, min, mean and norm of a tensor, with None for those that were not stored."""
    summary = value.summary
    if summary and summary.statistics:
        known = summary.statistics
    elif summary and summary.sketch is not None:
        known = Statistics(norm=summary.norm)
    else:
        known = Statistics(norm=None)
    return {key: getattr(known, key) for key in _STATISTICS}
