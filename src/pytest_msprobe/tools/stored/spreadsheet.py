"""A comparison as a spreadsheet with msprobe's columns, which its users' scripts expect."""

from __future__ import annotations

import csv
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pytest_msprobe.judge.run.port.dialects import framework_of
from pytest_msprobe.judge.verdict import Row, Verdict
from pytest_msprobe.report.table import is_formula
from pytest_msprobe.report.terminal import printable
from pytest_msprobe.store.msprobe import names
from pytest_msprobe.tools.stored.dump_judge.slot_pairing import Link
from pytest_msprobe.trace.records import Array, Op, Statistics, Trace, Value
from pytest_msprobe.trace.slots import is_gradient_slot

_FORM = ("Name", "Dtype", "Tensor Shape", "Requires_grad")
_FIGURES = ("max", "min", "mean", "l2norm")
_BOTH = [f"{side} {figure}" for side in ("NPU", "Bench") for figure in _FIGURES]
_METRICS = {
    "statistics": [
        *("Max diff", "Min diff", "Mean diff", "L2norm diff"),
        *("MaxRelativeErr", "MinRelativeErr", "MeanRelativeErr", "NormRelativeErr", *_BOTH),
    ],
    "tensor": [
        *("Cosine", "EucDist", "MaxAbsErr", "MaxRelativeErr"),
        *("One Thousandth Err Ratio", "Five Thousandths Err Ratio", *_BOTH),
    ],
    "md5": ["NPU MD5", "BENCH MD5"],
}
_RESULTS = {"passed": "pass", "ignored": "pass", "failed": "error", "downstream": "warning"}
_COLOURS = {"error": "#f4b6b6", "warning": "#fbe9b7"}
_NONE = "N/A"
_UNKNOWN = Statistics()
_SHEET_ROWS = 1_048_575

Cells = list[Any]


@dataclass(frozen=True)
class Table:
    """One rank's traces, and what the judge paired in them."""

    actual: Trace
    golden: Trace
    verdict: Verdict
    partners: Sequence[int]
    links: Callable[[int], Iterable[tuple[bool, Link]]]
    statistics_only: bool = False
    rank: int | None = None


def _figures(value: Value | None) -> Statistics:
    return (value and value.summary and value.summary.statistics) or _UNKNOWN


def _mode(table: Table) -> str:
    def has(trace: Trace, field: str) -> bool:
        kept = trace.options.get("store") == "tensor" or bool(trace.options.get("tensors"))
        return (field == "file" and kept) or any(getattr(_figures(value), field) for value in trace.values)

    for mode, field in () if table.statistics_only else (("tensor", "file"), ("md5", "crc")):
        if has(table.actual, field) and has(table.golden, field):
            return mode
    return "statistics"


def rows(tables: Sequence[Table]) -> Iterator[Cells]:
    """The header comes first. With several ranks or steps, two more columns tell them apart."""
    mode = _mode(tables[0])
    many = len(tables) > 1 or len({op.scope.step for op in tables[0].actual.ops}) > 1
    yield [
        *(f"{side} {column}" for column in _FORM for side in ("NPU", "Bench")),
        *_METRICS[mode],
        *("Requires_grad Consistent", "Result", "Err_message", "NPU_Stack_Info"),
        *["Data_name"] * (mode == "tensor"),
        *["Step", "Rank"] * many,
    ]
    for table in tables:
        for op, cells in _Rows(table, mode):
            yield [*cells, *[op.scope.step, table.rank] * many]


class _Rows:
    def __init__(self, table: Table, mode: str) -> None:
        self._table = table
        self._mode = mode
        self._judged = {(id(row.op), row.slot): row for row in table.verdict.rows}
        # A fault may show only further on, and have been traced back to an op that has no failed row.
        failed = {id(row.op) for row in table.verdict.rows if row.status == "failed"}
        findings = table.verdict.findings
        self._traced = {id(f.op): f"{f.cause}: {f.detail}" for f in findings if id(f.op) not in failed}
        culprits = {(finding.op.name, finding.op.scope.step) for finding in findings}
        self._blamed = (
            {id(op) for op in table.actual.ops if (op.name, op.scope.step) in culprits} if findings else set()
        )
        self._latest: dict[int, Row] = {}  # by value, for an input that was judged where it was made
        self._torch = [framework_of(trace) != "mindspore" for trace in (table.actual, table.golden)]

    def __iter__(self) -> Iterator[tuple[Op, Cells]]:
        table = self._table
        for index, op in enumerate(table.actual.ops):
            old = table.golden.ops[table.partners[index]] if table.partners[index] >= 0 else None
            links = {(output, link[0]): link for output, link in table.links(index)} if old else {}
            stack = op.location
            for output, slots in ((False, op.inputs), (True, op.outputs)):
                for slot, value in slots.items():
                    if output or op.phase == "forward" or is_gradient_slot(slot):
                        yield op, self._cells(op, old, output, slot, value, links.get((output, slot)), stack)
                        stack = ""

    def _cells(
        self, op: Op, old: Op | None, output: bool, slot: str, index: int, link: Link | None, stack: str
    ) -> Cells:
        ours = self._table.actual.values[index]
        theirs = self._table.golden.values[link[3]] if link else None
        now = _figures(ours)
        then = _figures(theirs)
        own = self._judged.get((id(op), slot if output else f"input.{slot}"))
        row = own or (self._latest.get(index) if link else None)
        if own:
            self._latest[index] = own
        status = (
            "not compared"
            if row is None
            else "downstream"
            if row.status == "failed" and not own
            else row.status
        )
        if traced := self._traced.get(id(op)) if output else None:
            status = "failed"
            row = None
        elif status == "failed" and self._blamed and id(op) not in self._blamed:
            status = "downstream"
        message = "" if status == "passed" else traced or status
        if status == "failed" and row and row.ruling:
            message = f"{row.ruling.metric} {row.ruling.error:.3g}, limit {row.ruling.limit:.3g}"
        cells = [
            names.of_value(op, slot, output=output),
            names.of_value(old, link[2], output=output) if old and link else None,
            *(
                names.of_dtype(v.dtype, torch) if v else None
                for v, torch in zip((ours, theirs), self._torch, strict=True)
            ),
            *(str(list(value.shape)) if value else None for value in (ours, theirs)),
            now.requires_grad,
            then.requires_grad,
            *self._metrics(ours, theirs, now, then),
            None
            if None in (now.requires_grad, then.requires_grad)
            else now.requires_grad == then.requires_grad,
            _RESULTS.get(status),
            str([message] if message else []),
            str([stack]) if stack else None,
        ]
        if self._mode == "tensor":
            cells.append(str([Path(figures.file).name or "-1" for figures in (now, then)]))
        return cells

    def _metrics(self, ours: Value, theirs: Value | None, now: Statistics, then: Statistics) -> Cells:
        if self._mode == "md5":
            return [now.crc or None, then.crc or None]
        new, old = ([figures.max, figures.min, figures.mean, figures.norm] for figures in (now, then))
        if self._mode == "statistics":
            gaps = [None if a is None or b is None else a - b for a, b in zip(new, old, strict=True)]
            return [*gaps, *map(_percent, gaps, old), *new, *old]
        found: Cells = [None] * 6
        if theirs is not None and theirs.shape == ours.shape and ours.size:
            arrays = self._table.actual.elements(ours), self._table.golden.elements(theirs)
            if arrays[0] is not None and arrays[1] is not None and arrays[0].size == arrays[1].size:
                found = tensor_metrics(arrays[0], arrays[1], scalar=not ours.shape)
        return [*found, *new, *old]


def _percent(gap: float | None, base: float | None) -> object:
    if gap is None or base is None or (gap and not base):
        return None
    return f"{abs(gap / base) * 100}%" if gap else 0


def tensor_metrics(ours: Array, theirs: Array, *, scalar: bool) -> Cells:
    """By msprobe's definitions. They differ from the report's only where the golden is 0 or a mask."""
    a = ours.astype(np.float64)
    b = theirs.astype(np.float64)
    if not all(np.array_equal(test(a), test(b)) for test in (np.isnan, np.isinf)):
        return [None] * 6
    a[~np.isfinite(a)] = b[~np.isfinite(b)] = 0
    with np.errstate(all="ignore"):
        gap = np.abs(a - b)
        sizes = (float(np.linalg.norm(a)), float(np.linalg.norm(b)))
        relative = gap / np.where(b == 0, np.finfo(np.float64).eps, np.abs(b))
        cosine = float(a @ b / sizes[0] / sizes[1]) if all(sizes) else math.nan if any(sizes) else 1.0
    worst = [float(gap.max()), float(relative.max())]
    if scalar:
        return [None, None, *worst, None, None]
    shares = (float(np.mean(relative < limit)) for limit in (1e-3, 5e-3))
    return [min(cosine, 1.0) if cosine == cosine else cosine, float(np.linalg.norm(gap)), *worst, *shares]


def _text(cell: Any) -> Any:
    if isinstance(cell, float) and not math.isfinite(cell):
        return str(cell)
    return (
        _NONE
        if cell is None
        else cell
        if not isinstance(cell, str) or cell.isprintable()
        else printable(cell)
    )


def _guarded(cell: Any) -> Any:
    return f"'{_text(cell)}" if type(cell) is str and is_formula(cell) else _text(cell)


def write_csv(path: Path, tables: Sequence[Table]) -> None:
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        lines = (
            [cell if type(cell) is float else _guarded(cell) for cell in cells] for cells in rows(tables)
        )
        csv.writer(file).writerows(lines)


def write_xlsx(path: Path, tables: Sequence[Table]) -> None:
    import xlsxwriter

    options = {"constant_memory": True, "strings_to_formulas": False, "strings_to_urls": False}
    with path.open("wb") as file, xlsxwriter.Workbook(file, options) as book:
        styles = {result: book.add_format({"bg_color": colour}) for result, colour in _COLOURS.items()}
        header = next(lines := rows(tables))
        result = header.index("Result")
        sheet = None
        for number, cells in enumerate(lines):
            if sheet is None or not number % _SHEET_ROWS:
                sheet = book.add_worksheet()
                sheet.freeze_panes(1, 1)
                sheet.set_column(0, 1, 48)
                sheet.write_row(0, 0, header, book.add_format({"bold": True}))
            for column, cell in enumerate(map(_text, cells)):
                write = sheet.write_string if isinstance(cell, str) else sheet.write  # write() runs "{=...}"
                write(number % _SHEET_ROWS + 1, column, cell, styles.get(cells[result]))
