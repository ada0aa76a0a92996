"""Render reports as one HTML file that loads nothing else."""

from __future__ import annotations

import base64
import hashlib
from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from typing import Any

import jinja2
from markupsafe import Markup

from pytest_msprobe.report import wording
from pytest_msprobe.report.page import figures, plots, tree
from pytest_msprobe.report.wording import Document

# The columns of ``report/table.py`` that the page's script is given, beside the shape and the step.
_TEXTS = ("name", "tensor", "dtype", "module", "location", "status", "phase")
_NUMBERS = ("input_error", "error", "limit", "time")


def _read_asset(name: str) -> str:
    return files(__name__).joinpath(name).read_text("utf-8")


@cache
def _load_template() -> jinja2.Template:
    """Return the page's template, with its style and script built in."""
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    script = _read_asset("table.js")
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    helpers = {
        "wording": wording,
        "figures": figures,
        "plots": plots,
        "tree": tree.module_tree,
        "columns": _table_by_columns,
    }
    assets = {"script": Markup(script), "digest": digest, "style": Markup(_read_asset("page.css"))}
    return environment.from_string(_read_asset("page.html"), helpers | assets)


def _table_by_columns(document: Document) -> dict[str, Any]:
    """Return the table by columns, for the page's script, which builds only the rows in view.

    A text is stored once, in "words", and its cells hold its number. "focus" is the row to show first.
    """
    rows = document["ops"]
    fault = document["culprit"]
    words = dict[str, int]()
    culprit_rows = [
        n
        for n, row in enumerate(rows)
        if fault and (row["name"], row["step"]) == (fault["name"], fault["step"])
    ]
    focus = min(culprit_rows, key=lambda n: rows[n]["status"] != "failed", default=-1)
    found: dict[str, Any] = {key: [words.setdefault(row[key], len(words)) for row in rows] for key in _TEXTS}
    found["shape"] = [words.setdefault(str(row["shape"]), len(words)) for row in rows]
    found |= {key: [row[key] and float(f"{row[key]:.3g}") for row in rows] for key in _NUMBERS}
    return found | {"step": [row["step"] for row in rows], "words": list(words), "focus": focus}


def render(documents: Sequence[Document]) -> str:
    """Return the page for these checks, each a ``Report.to_dict()``. The failed ones come first.

    A check that passed needs only ``test``, ``passed`` and ``compared``.
    """
    return _load_template().render(documents=sorted(documents, key=lambda document: bool(document["passed"])))
