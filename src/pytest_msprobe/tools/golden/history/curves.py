"""The curves of a training run and of its golden."""

from __future__ import annotations

import statistics
from collections.abc import Callable

from pytest_msprobe.report.model import Curve
from pytest_msprobe.tools.golden.history.limits import relative
from pytest_msprobe.trace.history import GRADIENT, VALUE, Moment, moments
from pytest_msprobe.trace.records import Trace

_FIGURES: dict[str, Callable[[Moment], float | None]] = {
    "loss": lambda moment: moment.loss,
    "gradient norm": lambda moment: moment.total(GRADIENT),
    "parameter norm": lambda moment: moment.total(VALUE),
}


def curves(actual: Trace, golden: Trace | None) -> list[Curve]:
    if actual.course is None:
        return []
    sides = {"golden": moments(golden.course)[1:]} if golden and golden.course else {}
    sides["this run"] = moments(actual.course)[1:]
    steps = [moment.step for moment in min(sides.values(), key=len)]
    found = []
    for title, figure in _FIGURES.items():
        found.append(
            Curve(title, steps, {key: [*map(figure, side[: len(steps)])] for key, side in sides.items()})
        )
    if len(sides) > 1:
        pairs = list(zip(sides["this run"], sides["golden"], strict=False))
        parts = {
            "loss": ("loss", VALUE),
            "gradients": ("parameter", GRADIENT),
            "parameters": ("parameter", VALUE),
        }
        errors = {key: [_median(*pair, *part) for pair in pairs] for key, part in parts.items()}
        found.append(Curve("median relative error", steps, errors))
    return [curve for curve in found if any(any(line) for line in curve.lines.values())]


def _median(ours: Moment, theirs: Moment, sort: str, slot: str) -> float | None:
    pairs = [(ours.get(sort, name, slot), theirs.get(sort, name, slot)) for name in theirs.of(sort)]
    errors = [relative(got, golden) for got, golden in pairs if got and golden]
    return statistics.median_high(errors) if errors else None
