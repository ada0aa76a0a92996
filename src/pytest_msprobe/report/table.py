"""The table of a check, with one row for each tensor. It is ``Report.to_dataframe()``, and "ops" in JSON.

To add a column:

1. Add its name to ``FIGURES`` if it holds floats, and otherwise to ``COLUMNS``. That sets its place.
2. Fill it in ``row_cells``, and convert it in ``json_cells`` if JSON cannot hold it. If ``judge.verdict.Row``
   lacks the data, give it a field with a default, and set that in each judge that has the data. A search for
   ``Row(`` finds them.
3. Describe it in docs/reference/api.md. A test looks for every column there.

The HTML page shows a choice of the columns: see ``page/__init__.py``, ``page.html`` and ``table.js``.
So does ``markdown.py``. The files of ``--csv`` and ``--xlsx`` have msprobe's columns instead, from
``tools/stored/spreadsheet.py``.
"""

from __future__ import annotations

import math
from dataclasses import fields
from typing import Any

from pytest_msprobe.judge.measure import Elementwise
from pytest_msprobe.judge.verdict import Row
from pytest_msprobe.trace.dtypes import eps_of
from pytest_msprobe.trace.records import Value

_ELEMENTWISE = tuple(field.name for field in fields(Elementwise))
FIGURES = ("norm", "error", "input_error", "gain", "limit", *_ELEMENTWISE, "time")  # the columns of floats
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


def row_cells(row: Row) -> dict[str, Any]:
    """Return a row's cell in each column. A cell that does not apply is None."""
    op = row.op
    value = row.value
    found: dict[str, Any] = dict.fromkeys(COLUMNS)
    found |= {
        "name": op.name,
        "kind": op.kind,
        "op": op.op,
        "module": op.scope.module,
        "phase": op.phase,
        "step": op.scope.step,
        "location": op.location,
        "group": op.collective.group if op.collective and op.collective.group else None,
        "tensor": row.slot,
        "dtype": value.dtype,
        "shape": value.shape,
        "status": row.status,
        "calls": row.calls,
        "norm": _stored_norm(value),
        "input_error": row.input_error,
        "time": op.time,
    }
    if ruling := row.ruling:
        found |= {"limit": ruling.limit, "metric": ruling.metric, "rule": ruling.rule}
    if difference := row.difference:
        found["error"] = difference.error
        if row.input_error is not None and (base := max(row.input_error, eps_of(value.dtype))):
            found["gain"] = difference.error / base
        if difference.elements:
            found |= vars(difference.elements)
    return found


def _stored_norm(value: Value) -> float | None:
    """Return the norm from a tensor's fingerprint, or else from a dump's statistics. A checksum has none."""
    summary = value.summary
    if not summary:
        return None
    if summary.sketch is not None:
        return abs(summary.norm)
    if summary.statistics and summary.statistics.norm is not None:
        return abs(summary.statistics.norm)
    return None


def json_cells(row: Row) -> dict[str, Any]:
    """Return a row's cells as strict JSON, with lists for tuples and None for NaN or infinity."""
    found = row_cells(row)
    found["shape"] = list(row.value.shape)
    if found["group"]:
        found["group"] = list(found["group"])
    for key in FIGURES:
        if (figure := found[key]) is not None:
            found[key] = float(figure) if math.isfinite(figure) else None
    return found


def is_formula(text: str) -> bool:
    """Return whether a spreadsheet would run this text as a formula, so that it needs an apostrophe first."""
    return text.lstrip()[:1] in ("=", "+", "-", "@")
