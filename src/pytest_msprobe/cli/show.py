"""List what a golden or a dump holds."""

from __future__ import annotations

import argparse
import json
import math
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack

from pytest_msprobe.cli import common
from pytest_msprobe.errors import MsprobeError, suggest
from pytest_msprobe.judge.verdict import Row, Verdict
from pytest_msprobe.report.model import Report
from pytest_msprobe.report.terminal import printable
from pytest_msprobe.store.runs import Run, spell
from pytest_msprobe.tools.stored.open_run import open_rank
from pytest_msprobe.trace.records import Op, Statistics, Trace, Value
from pytest_msprobe.trace.selection import is_named

_FIGURES = ("max", "min", "mean", "norm")


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", type=common.path, metavar="RUN", help=common.RUN)
    parser.add_argument(
        "pattern", nargs="?", metavar="GLOB", help="only these names, ops or modules, with their inputs"
    )
    common.declare_choice(parser)
    parser.add_argument("--json", action="store_true", help="print it as JSON")


def run(given: argparse.Namespace) -> int:
    call = common.Invocation(given)
    found = call.find(given.path)
    with ExitStack() as stack, common.progress() as progress:
        stored = open_rank(found, rank := found.ranks[0], call.context, stack, progress)
    trace = stored.trace
    notes = [*found.notes, *stored.notes]
    if len(found.ranks) > 1:
        notes.append(f"this is rank {rank}, of {spell('rank', found.ranks)}; choose another with --rank")
    ops = [
        op
        for op in trace.ops
        if given.pattern is None or is_named(given.pattern, op.name, op.op, op.scope.module)
    ]
    if not ops and given.pattern is not None:
        hint = suggest(given.pattern, {op.op for op in trace.ops})
        raise MsprobeError(f"{found.shown} has nothing like {given.pattern!r}. {hint}")
    rows = [row for op in ops for row in _rows(trace, op, inputs=given.pattern is not None)]
    if given.json:
        report = Report(Verdict(notes=notes, _rows=rows), found.shown, True, trace.modules, rank=rank)
        document = report.to_dict()
        document["environment"] = trace.environment
        for cells, row in zip(document["ops"], rows, strict=True):
            cells |= {
                key: x if x is None or math.isfinite(x) else str(x) for key, x in _figures(row.value).items()
            }
        common.say(json.dumps(document, allow_nan=False))
    else:
        lines = [
            *_header(found, trace),
            *(f"note: {note}" for note in notes),
            "",
            *_table(rows, given.pattern is not None),
        ]
        common.say("\n".join(map(printable, lines)))
    return 0


def _rows(trace: Trace, op: Op, *, inputs: bool) -> Iterator[Row]:
    slots = {f"input.{slot}": value for slot, value in op.inputs.items() if inputs} | op.outputs
    return (Row(op, slot, trace.values[value], "recorded") for slot, value in slots.items())


def _figures(value: Value) -> dict[str, float | None]:
    summary = value.summary
    only_norm = Statistics(norm=summary.norm if summary and summary.sketch is not None else None)
    return {key: getattr((summary and summary.statistics) or only_norm, key) for key in _FIGURES}


def _header(found: Run, trace: Trace) -> Iterator[str]:
    options = trace.options
    steps = sorted({op.scope.step for op in trace.ops})
    yield f"{found.shown}: {'a msprobe dump' if options.get('dump') else 'a golden'}"
    shown = {key: value for key, value in options.items() if value and key not in ("dump", "release", "run")}
    counts = Counter(f"{op.phase} ops" if op.kind == "op" else f"{op.kind} records" for op in trace.ops)
    yield "options      " + ", ".join(f"{key} {value}" for key, value in shown.items() if value != "joined")
    yield "environment  " + ", ".join(f"{key} {value}".strip() for key, value in trace.environment.items())
    yield "holds        " + (
        ", ".join([spell("step", steps), *(f"{n} {what}" for what, n in counts.items())])
        if steps
        else "nothing"
    )


def _table(rows: list[Row], arguments: bool) -> Iterator[str]:
    lines: list[tuple[str, ...]] = [("step", "name", "tensor", "form", *_FIGURES, "source")]
    for row in rows:
        figures = ("" if x is None else f"{x:.6g}" for x in _figures(row.value).values())
        lines.append(
            (str(row.op.scope.step), row.op.name, row.slot, row.value.describe(), *figures, row.op.location)
        )
    widths = [min(max(map(len, column)), 72) for column in zip(*lines, strict=True)]
    header, *body = ("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
    yield header
    for number, (row, line) in enumerate(zip(rows, body, strict=True)):
        if arguments and row.op.arguments and (not number or rows[number - 1].op is not row.op):
            listed = ", ".join(f"{key}={value!r}" for key, value in row.op.arguments.items())
            yield f"{'':{widths[0]}}  {row.op.name} with {listed}"
        yield line
