"""Write a comparison as a spreadsheet with msprobe's columns, which its users' scripts expect."""

from __future__ import annotations

import csv
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pytest_msprobe.judge.codes import Status
from pytest_msprobe.judge.run.port.dialects import framework_of
from pytest_msprobe.judge.verdict import Row
from pytest_msprobe.report.table import is_formula
from pytest_msprobe.report.terminal import escape_control_chars
from pytest_msprobe.store.msprobe import names
from pytest_msprobe.tools.stored.compare_traces import RankComparison
from pytest_msprobe.tools.stored.dump_judge.slot_pairing import Link
from pytest_msprobe.trace.records import Array, Op, Statistics, Trace, Value
from pytest_msprobe.trace.slots import is_gradient_slot

_FORM = ("Name", "Dtype", "Tensor Shape", "Requires_grad")
_STATISTICS = ("max", "min", "mean", "l2norm")
_BOTH_SIDES = [f"{side} {statistic}" for side in ("NPU", "Bench") for statistic in _STATISTICS]
_METRICS = {  # by msprobe's mode of comparison
    "statistics": [
        *("Max diff", "Min diff", "Mean diff", "L2norm diff"),
        *("MaxRelativeErr", "MinRelativeErr", "MeanRelativeErr", "NormRelativeErr", *_BOTH_SIDES),
    ],
    "tensor": [
        *("Cosine", "EucDist", "MaxAbsErr", "MaxRelativeErr"),
        *("One Thousandth Err Ratio", "Five Thousandths Err Ratio", *_BOTH_SIDES),
    ],
    "md5": ["NPU MD5", "BENCH MD5"],
}
_RESULTS = {"passed": "pass", "ignored": "pass", "failed": "error", "downstream": "warning"}
_COLOURS = {"error": "#f4b6b6", "warning": "#fbe9b7"}
_NONE = "N/A"
_UNKNOWN = Statistics()
_SHEET_ROWS = 1_048_575  # the most that Excel takes below a header

Cells = list[Any]


def _statistics(value: Value | None) -> Statistics:
    if value is None or value.summary is None:
        return _UNKNOWN
    return value.summary.statistics or _UNKNOWN


def _has_tensors(trace: Trace) -> bool:
    kept = trace.options.get("store") == "tensor" or bool(trace.options.get("tensors"))
    return kept or any(_statistics(value).file for value in trace.values)


def _has_checksums(trace: Trace) -> bool:
    return any(_statistics(value).crc for value in trace.values)


def _choose_comparison_mode(comparison: RankComparison) -> str:
    """Return the mode in which msprobe would compare these traces, which decides the columns."""
    if not comparison.statistics_only:
        if _has_tensors(comparison.actual) and _has_tensors(comparison.golden):
            return "tensor"
        if _has_checksums(comparison.actual) and _has_checksums(comparison.golden):
            return "md5"
    return "statistics"


def _header_and_tensor_rows(tables: Sequence[RankComparison]) -> Iterator[Cells]:
    """Yield the header, then a line for each tensor. Several ranks or steps add two columns."""
    mode = _choose_comparison_mode(tables[0])
    several = len(tables) > 1 or len({op.scope.step for op in tables[0].actual.ops}) > 1
    header = [f"{side} {column}" for column in _FORM for side in ("NPU", "Bench")]
    header += [*_METRICS[mode], "Requires_grad Consistent", "Result", "Err_message", "NPU_Stack_Info"]
    if mode == "tensor":
        header.append("Data_name")
    if several:
        header += ["Step", "Rank"]
    yield header
    for comparison in tables:
        for op, cells in _RankLines(comparison, mode):
            if several:
                cells += [op.scope.step, comparison.rank]
            yield cells


class _RankLines:
    """Iterates over the lines of one rank: the cells for each input and output, with its op."""

    def __init__(self, comparison: RankComparison, mode: str) -> None:
        self._comparison = comparison
        self._mode = mode
        verdict = comparison.verdict
        self._rows = {(id(row.op), row.slot): row for row in verdict.rows}
        # A fault may show only further on, and have been traced back to an op that has no failed row.
        failed = {id(row.op) for row in verdict.rows if row.status == "failed"}
        self._traced_faults = {
            id(finding.op): f"{finding.cause}: {finding.detail}"
            for finding in verdict.findings
            if id(finding.op) not in failed
        }
        culprits = {(finding.op.name, finding.op.scope.step) for finding in verdict.findings}
        self._blamed = {id(op) for op in comparison.actual.ops if (op.name, op.scope.step) in culprits}
        self._latest_rows: dict[int, Row] = {}  # by value, for an input that was judged where it was made
        self._ours_is_torch = framework_of(comparison.actual) != "mindspore"
        self._theirs_is_torch = framework_of(comparison.golden) != "mindspore"

    def __iter__(self) -> Iterator[tuple[Op, Cells]]:
        comparison = self._comparison
        for index, op in enumerate(comparison.actual.ops):
            partner = None
            links = {}
            if comparison.partners[index] >= 0:
                partner = comparison.golden.ops[comparison.partners[index]]
                links = {(output, link[0]): link for output, link in comparison.links(index)}
            stack = op.location  # only an entry's first line shows it
            for output, slots in ((False, op.inputs), (True, op.outputs)):
                for slot in slots:
                    if output or op.phase == "forward" or is_gradient_slot(slot):
                        link = links.get((output, slot))
                        yield op, self._build_tensor_row(op, slot, partner, link, output=output, stack=stack)
                        stack = ""

    def _build_tensor_row(
        self, op: Op, slot: str, partner: Op | None, link: Link | None, *, output: bool, stack: str
    ) -> Cells:
        """Return the line of one tensor. ``link`` pairs it with the partner's, if that has one."""
        index = op.outputs[slot] if output else op.inputs[slot]
        ours = self._comparison.actual.values[index]
        theirs = None
        their_name = None
        if partner and link:
            _, _, their_slot, their_index = link
            theirs = self._comparison.golden.values[their_index]
            their_name = names.tensor_name(partner, their_slot, output=output)
        new = _statistics(ours)
        old = _statistics(theirs)
        same_requires_grad = None
        if new.requires_grad is not None and old.requires_grad is not None:
            same_requires_grad = new.requires_grad == old.requires_grad
        status, message = self._status_and_message(op, slot, index, output=output, paired=link is not None)
        cells = [
            names.tensor_name(op, slot, output=output),
            their_name,
            names.dtype_name(ours.dtype, torch=self._ours_is_torch),
            names.dtype_name(theirs.dtype, torch=self._theirs_is_torch) if theirs else None,
            str(list(ours.shape)),
            str(list(theirs.shape)) if theirs else None,
            new.requires_grad,
            old.requires_grad,
            *self._metric_cells(ours, theirs, new, old),
            same_requires_grad,
            _RESULTS.get(status),
            str([message] if message else []),
            str([stack]) if stack else None,
        ]
        if self._mode == "tensor":
            cells.append(str([Path(statistics.file).name or "-1" for statistics in (new, old)]))
        return cells

    def _status_and_message(
        self, op: Op, slot: str, index: int, *, output: bool, paired: bool
    ) -> tuple[Status, str]:
        """Return a tensor's status and message. Only the tensors of an op that was blamed have failed."""
        own_row = self._rows.get((id(op), slot if output else f"input.{slot}"))
        if own_row:
            self._latest_rows[index] = own_row
        if output and id(op) in self._traced_faults:
            return "failed", self._traced_faults[id(op)]
        row = self._latest_rows.get(index) if own_row or paired else None
        if row is None:
            return "not compared", "not compared"
        if row.status == "passed":
            return "passed", ""
        if row.status == "failed":
            if not own_row or (self._blamed and id(op) not in self._blamed):
                return "downstream", "downstream"
            if row.ruling:
                return "failed", f"{row.ruling.metric} {row.ruling.error:.3g}, limit {row.ruling.limit:.3g}"
        return row.status, row.status

    def _metric_cells(self, ours: Value, theirs: Value | None, new: Statistics, old: Statistics) -> Cells:
        """Return the cells under the columns that ``_METRICS`` lists for the mode."""
        if self._mode == "md5":
            return [new.crc or None, old.crc or None]
        our_numbers = [new.max, new.min, new.mean, new.norm]
        their_numbers = [old.max, old.min, old.mean, old.norm]
        if self._mode == "statistics":
            gaps = [
                None if number is None or base is None else number - base
                for number, base in zip(our_numbers, their_numbers, strict=True)
            ]
            return [*gaps, *map(_format_relative_error, gaps, their_numbers), *our_numbers, *their_numbers]
        metrics: Cells = [None] * 6
        if theirs is not None and theirs.shape == ours.shape and ours.size:
            actual = self._comparison.actual.elements(ours)
            golden = self._comparison.golden.elements(theirs)
            if actual is not None and golden is not None and actual.size == golden.size:
                metrics = _tensor_metrics(actual, golden, scalar=not ours.shape)
        return [*metrics, *our_numbers, *their_numbers]


def _format_relative_error(gap: float | None, base: float | None) -> object:
    if gap is None or base is None or (gap and not base):
        return None
    return f"{abs(gap / base) * 100}%" if gap else 0


def _tensor_metrics(ours: Array, theirs: Array, *, scalar: bool) -> Cells:
    """Return msprobe's six metrics of two flat arrays, by its own definitions.

    They differ from the report's only where the golden is 0 or a mask.
    """
    actual = ours.astype(np.float64)
    golden = theirs.astype(np.float64)
    if not all(np.array_equal(test(actual), test(golden)) for test in (np.isnan, np.isinf)):
        return [None] * 6
    actual[~np.isfinite(actual)] = 0
    golden[~np.isfinite(golden)] = 0
    with np.errstate(all="ignore"):
        gap = np.abs(actual - golden)
        relative = gap / np.where(golden == 0, np.finfo(np.float64).eps, np.abs(golden))
        cosine = _cosine(actual, golden)
    worst = [float(gap.max()), float(relative.max())]
    if scalar:
        return [None, None, *worst, None, None]
    shares = [float(np.mean(relative < limit)) for limit in (1e-3, 5e-3)]
    return [cosine, float(np.linalg.norm(gap)), *worst, *shares]


def _cosine(actual: Array, golden: Array) -> float:
    """Return the cosine similarity: 1 if both arrays are zero, and NaN if only one is."""
    actual_norm = float(np.linalg.norm(actual))
    golden_norm = float(np.linalg.norm(golden))
    if not actual_norm or not golden_norm:
        return 1.0 if actual_norm == golden_norm else math.nan
    cosine = float(actual @ golden / actual_norm / golden_norm)
    return 1.0 if cosine > 1 else cosine


def _format_cell(cell: Any) -> Any:
    """Return a cell as it is shown: None and non-finite numbers as text, and text without control codes."""
    if cell is None:
        return _NONE
    if isinstance(cell, float) and not math.isfinite(cell):
        return str(cell)
    if isinstance(cell, str) and not cell.isprintable():
        return escape_control_chars(cell)
    return cell


def _without_formula(cell: Any) -> Any:
    """Return a cell for a CSV file, with a quote before text that a spreadsheet would run as a formula."""
    return f"'{_format_cell(cell)}" if type(cell) is str and is_formula(cell) else _format_cell(cell)


def write_csv(path: Path, tables: Sequence[RankComparison]) -> None:
    """Write the comparisons of all ranks as one CSV file, with a byte order mark for Excel."""
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        lines = (
            [cell if type(cell) is float else _without_formula(cell) for cell in cells]
            for cells in _header_and_tensor_rows(tables)
        )
        csv.writer(file).writerows(lines)


def write_xlsx(path: Path, tables: Sequence[RankComparison]) -> None:
    """Write the comparisons of all ranks as a workbook, with errors and warnings coloured."""
    import xlsxwriter

    options = {"constant_memory": True, "strings_to_formulas": False, "strings_to_urls": False}
    with path.open("wb") as file, xlsxwriter.Workbook(file, options) as workbook:
        styles = {result: workbook.add_format({"bg_color": colour}) for result, colour in _COLOURS.items()}
        lines = _header_and_tensor_rows(tables)
        header = next(lines)
        result = header.index("Result")
        sheet = None
        for number, cells in enumerate(lines):
            if sheet is None or not number % _SHEET_ROWS:
                sheet = workbook.add_worksheet()
                sheet.freeze_panes(1, 1)
                sheet.set_column(0, 1, 48)
                sheet.write_row(0, 0, header, workbook.add_format({"bold": True}))
            for column, cell in enumerate(map(_format_cell, cells)):
                write = sheet.write_string if isinstance(cell, str) else sheet.write  # write() runs "{=...}"
                write(number % _SHEET_ROWS + 1, column, cell, styles.get(cells[result]))
