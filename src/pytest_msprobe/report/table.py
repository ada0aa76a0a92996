"""The table of every op: one row for each tensor."""

from __future__ import annotations

import math
from dataclasses import fields
from typing import Any

from pytest_msprobe.judge.measure import Elementwise
from pytest_msprobe.judge.verdict import Row
from pytest_msprobe.trace.dtypes import eps_of

_ELEMENTWISE = (field.name for field in fields(Elementwise))
FIGURES = ("norm", "error", "input_error", "gain", "limit", *_ELEMENTWISE, "time")
COLUMNS = (
    "name",
    "kind",
    "op",
    "module",
    "phase",
    "step",
    "location",
    "group",
    "tensor",
    "dtype",
    "shape",
    "status",
    "calls",
    *FIGURES,
    "metric",
    "rule",
)


def cells(row: Row) -> dict[str, Any]:
    op = row.op
    value = row.value
    difference = row.difference
    ruling = row.ruling
    found: dict[str, Any] = dict.fromkeys(COLUMNS)
    found |= {"name": op.name, "kind": op.kind, "op": op.op, "module": op.scope.module, "phase": op.phase}
    found |= {"step": op.scope.step, "location": op.location, "tensor": row.slot, "status": row.status}
    found |= {"dtype": value.dtype, "shape": value.shape, "input_error": row.input_error, "calls": row.calls}
    found["time"] = op.time
    found["group"] = op.collective.group if op.collective and op.collective.group else None
    if (summary := value.summary) and (summary.sketch is not None or summary.statistics):
        found["norm"] = (
            summary.statistics.norm if summary.statistics and summary.sketch is None else summary.norm
        )
        found["norm"] = found["norm"] and abs(found["norm"])
    if ruling:
        found |= {"limit": ruling.limit, "metric": ruling.metric, "rule": ruling.rule}
    if difference:
        found["error"] = difference.error
        if row.input_error is not None and (base := max(row.input_error, eps_of(value.dtype))):
            found["gain"] = difference.error / base
        if difference.elements:
            found |= vars(difference.elements)
    return found


def strict_cells(row: Row) -> dict[str, Any]:
    """As JSON can hold them."""
    found = cells(row)
    found["shape"], found["group"] = list(row.value.shape), found["group"] and list(found["group"])
    for key in FIGURES:
        if (figure := found[key]) is not None:
            found[key] = float(figure) if math.isfinite(figure) else None
    return found


def is_formula(text: str) -> bool:
    """A spreadsheet would run a name that starts like a formula, so an apostrophe goes before it."""
    return text.lstrip()[:1] in ("=", "+", "-", "@")
