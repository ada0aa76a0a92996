"""An analysis to attach to a bug report, which is also a CI job's summary. It reads ``Report.to_dict()``."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pytest_msprobe.report import wording
from pytest_msprobe.report.terminal import printable

Document = Mapping[str, Any]
_IN_FULL, _LISTED = 10, 200  # GitHub takes a summary of 1 MiB


def _fence(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def _code(text: object) -> str:
    """Whatever it holds, it stays text."""
    plain = printable(str(text))[:400]
    return f"{_fence(plain, 1)}{(pad := ' ' * ('`' in plain))}{plain}{pad}{_fence(plain, 1)}" if plain else ""


def _block(language: str, text: str) -> list[str]:
    return [_fence(text, 3) + language, *map(printable, text.split("\n")), _fence(text, 3), ""]


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    lines = [header, ["---"] * len(header), *rows]
    return [*("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines), ""]


def render(documents: Sequence[Document]) -> str:
    ordered = sorted(documents, key=lambda document: bool(document["passed"]))
    failed = [document for document in ordered if document.get("culprit")]
    lines = [f"# pytest-msprobe: {wording.tally(documents)}", ""]
    rows = [
        [
            _code(document["test"]),
            "passed" if document["passed"] else "**failed**",
            f"{document['compared']:,}",
            _code(fault["name"]) if (fault := document.get("culprit")) else "",
            fault["cause"]
            if fault
            else _code(document.get("problem") or document.get("text", "").partition("\n")[0]),
        ]
        for document in ordered[:_LISTED]
    ]
    lines += _table(("Check", "Result", "Tensors", "Culprit", "Cause"), rows)
    for document in failed[:_IN_FULL]:
        lines += _analysis(document)
    if len(failed) > _IN_FULL or len(ordered) > _LISTED:
        lines += [
            f"Only the first {_LISTED} checks are listed, and {_IN_FULL} analysed. The HTML report has all.",
            "",
        ]
    return "\n".join(lines)


def _analysis(document: Document) -> Iterator[str]:
    fault = document["culprit"]
    yield from (f"## {_code(document['test'])}", "", "### How to reproduce", "")
    yield from _block("sh", document["command"])
    if command := document["repro_command"]:
        yield from (
            "The op alone, with no model:" if document["repro"] else "To write a test of the op alone:",
            "",
        )
        yield from _block("sh", command)
    if facts := document["environment"]:
        yield from (f"Environment: {', '.join(_code(f'{key} {value}') for key, value in facts.items())}", "")
    yield from ("### Symptom", "", *_symptom(document), "", "### Cause", "")
    yield from (_code(document["text"].partition("\n")[0]), "")
    yield from (f"- {label}: {_code(text)}" for label, text in wording.facts(document))
    yield from ("", "### Evidence", "")
    if spots := fault["error_map"]:
        yield from (wording.worst_element(spots), "")
    if rows := _around(document):
        yield from _table(("Op", "Tensor", "Input error", "Error", "Limit", "Status"), rows)
    if changes := document["environment_changes"]:
        cells = [
            [_code(key), *(_code(change[side] or "unset") for side in ("golden", "now"))]
            for key, change in changes.items()
        ]
        yield from _table(("Setting", "Golden", "Now"), cells)
    yield from (f"- Note: {_code(note)}" for note in document["notes"][:10])
    yield from (
        "",
        "<details><summary>As it was printed</summary>",
        "",
        *_block("text", document["text"]),
        "</details>",
        "",
    )


def _symptom(document: Document) -> Iterator[str]:
    wrong = [row for row in document["ops"] if row["status"] in ("failed", "downstream")]
    if wrong:
        yield f"{len(wrong):,} of {document['compared']:,} tensors are affected."
    elif document["culprit"]["cause"] in ("kernel", "exception"):
        yield "The op gave no result to compare."
    else:
        yield f"The {document['compared']:,} tensors that were compared agree, but the run is not the same."
    for kind, noun in (("output", "output of the model"), ("gradient", "gradient")):
        if rows := [row for row in wrong if row["kind"] == kind and row["error"]]:
            worst = max(rows, key=lambda row: row["error"])
            yield f"The worst {noun}, {_code(worst['name'])}, is off by {worst['error']:.1e} of its size."


def _around(document: Document) -> list[list[str]]:
    """The culprit, with the tensors just before and after it."""
    rows = [row for row in document["ops"] if row["status"] not in ("not compared", "missing")]
    if (place := next((n for n, row in enumerate(rows) if row["status"] == "failed"), None)) is None:
        return []
    return [
        [
            _code(row["name"]),
            _code(f"{row['tensor']} {row['dtype']}{row['shape']}"),
            *(wording.figure(row[key]) for key in ("input_error", "error", "limit")),
            "**failed**" if row["status"] == "failed" else row["status"],
        ]
        for row in rows[max(place - 3, 0) : place + 4]
    ]
