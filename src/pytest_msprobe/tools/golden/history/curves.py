"""Make the report's training curves: the loss and norms of both runs, and their errors, by step."""

from __future__ import annotations

import statistics
from collections.abc import Callable

from pytest_msprobe.report.model import Curve
from pytest_msprobe.tools.golden.history.limits import relative_error
from pytest_msprobe.trace.history import GRADIENT, VALUE, StepRecord, step_records
from pytest_msprobe.trace.records import Trace

_FIGURES: dict[str, Callable[[StepRecord], float | None]] = {
    "loss": lambda record: record.loss,
    "gradient norm": lambda record: record.total_norm(GRADIENT),
    "parameter norm": lambda record: record.total_norm(VALUE),
}
# The category and the slot of the tensors behind each line of the error plot.
_ERROR_LINES = {
    "loss": ("loss", VALUE),
    "gradients": ("parameter", GRADIENT),
    "parameters": ("parameter", VALUE),
}


def build_training_curves(actual: Trace, golden: Trace | None) -> list[Curve]:
    """Return the curves of a run, and of its golden if there is one. Curves without data are left out."""
    if actual.history is None:
        return []
    runs = {}
    if golden and golden.history:
        runs["golden"] = step_records(golden.history)[1:]
    runs["this run"] = step_records(actual.history)[1:]
    steps = [record.step for record in min(runs.values(), key=len)]
    found = []
    for title, figure in _FIGURES.items():
        lines = {
            label: [figure(record) for record in records[: len(steps)]] for label, records in runs.items()
        }
        found.append(Curve(title, steps, lines))
    if "golden" in runs:
        pairs = list(zip(runs["this run"], runs["golden"], strict=False))
        errors = {
            label: [_median_error(ours, theirs, category, slot) for ours, theirs in pairs]
            for label, (category, slot) in _ERROR_LINES.items()
        }
        found.append(Curve("median relative error", steps, errors))
    return [curve for curve in found if any(any(line) for line in curve.lines.values())]


def _median_error(ours: StepRecord, theirs: StepRecord, category: str, slot: str) -> float | None:
    """Return the median relative error of one kind of tensor in a step, or None if there is none."""
    pairs = [
        (ours.get(category, name, slot), theirs.get(category, name, slot)) for name in theirs.of(category)
    ]
    errors = [relative_error(actual, golden) for actual, golden in pairs if actual and golden]
    return statistics.median_high(errors) if errors else None
