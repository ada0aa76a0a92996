"""The HTML report: one file that loads nothing. It reads ``Report.to_dict()``."""

from __future__ import annotations

import base64
import hashlib
from collections.abc import Mapping, Sequence
from functools import cache
from importlib.resources import files
from typing import Any

import jinja2
from markupsafe import Markup

from pytest_msprobe.report import wording
from pytest_msprobe.report.page import figures, plots, tree

Document = Mapping[str, Any]
_TEXTS = ("name", "tensor", "dtype", "module", "location", "status", "phase")
_NUMBERS = ("step", "input_error", "error", "limit", "time")


def _asset(name: str) -> str:
    return files(__name__).joinpath(name).read_text("utf-8")


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    script = _asset("table.js")
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    helpers = {"wording": wording, "figures": figures, "plots": plots, "tree": tree.of, "columns": _columns}
    assets = {"script": Markup(script), "digest": digest, "style": Markup(_asset("page.css"))}
    return environment.from_string(_asset("page.html"), helpers | assets)


def _columns(document: Document) -> dict[str, Any]:
    """The table by columns, with each text once. The page builds only the rows in view."""
    rows = document["ops"]
    fault = document["culprit"]
    words = dict[str, int]()
    own = [
        n
        for n, row in enumerate(rows)
        if fault and (row["name"], row["step"]) == (fault["name"], fault["step"])
    ]
    focus = min(own, key=lambda n: rows[n]["status"] != "failed", default=-1)
    found: dict[str, Any] = {key: [words.setdefault(row[key], len(words)) for row in rows] for key in _TEXTS}
    found["shape"] = [words.setdefault(str(row["shape"]), len(words)) for row in rows]
    found |= {key: [row[key] and float(f"{row[key]:.3g}") for row in rows] for key in _NUMBERS[1:]}
    return found | {"step": [row["step"] for row in rows], "words": list(words), "focus": focus}


def render(documents: Sequence[Document]) -> str:
    """A check that passed needs only ``test``, ``passed`` and ``compared``."""
    return _template().render(documents=sorted(documents, key=lambda document: bool(document["passed"])))
