"""Phrases and layouts that the terminal, the HTML page and the Markdown analysis share."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from pytest_msprobe.judge.rules import HIGHER_IS_BETTER
from pytest_msprobe.trace.records import Op

Document = Mapping[str, Any]  # the result of ``Report.to_dict()``
_OTHER_FAULTS_SHOWN = 5


def tally(documents: Sequence[Document]) -> str:
    """Say how many checks have failed and how many have passed."""
    failed = sum(not document["passed"] for document in documents)
    counts = ((failed, "failed"), (len(documents) - failed, "passed"))
    return ", ".join(f"{count} {outcome}" for count, outcome in counts if count) or "no checks"


def figure(number: float | None) -> str:
    """Show an error or a limit with two digits. None gives an empty text."""
    if number is None:
        return ""
    return f"{number:.1e}" if number else "0"


def is_relative(metric: str) -> bool:
    """Return whether a metric is an error relative to the tensor's size, unlike a cosine or an ulp count."""
    return metric.startswith("relative")


def labelled_lines(facts: Iterable[tuple[str, str]]) -> list[str]:
    """Set labels and texts in two columns. Empty texts are left out, and a repeated label is shown once."""
    lines = []
    previous = ""
    for label, text in facts:
        if text:
            shown = "" if label == previous else label
            lines.append(f"{shown:<12} {text}")
            previous = label
    return lines


def module_line(op: Op, modules: Mapping[str, str]) -> str:
    """Name the module that an op has run in, with its class. ``modules`` has the class of each path."""
    path = op.scope.module
    kind = modules.get(path) if op.scope.call >= 0 or path else None
    if kind:
        return f"{path or 'the model itself'} ({kind})"
    return path or "none"


def cause_line(cause: str, detail: str) -> str:
    """Join a fault's cause and its detail, which may consist only of clauses that were added to it."""
    return f"{cause}: {detail.lstrip('; ')}" if detail else cause


def facts(document: Document) -> Iterator[tuple[str, str]]:
    """Return the labels and texts that describe the culprit of a failed check."""
    fault = document["culprit"]
    others = document["other_faults"]
    kind = fault["module"] and document["modules"].get(fault["module"])
    place = [
        f"{key.replace('_', '-')} {fault[key]}"
        for key in ("step", "micro_batch", "rank")
        if fault[key] is not None
    ]
    found = [
        ("Op", fault["name"]),
        ("Module", f"{fault['module']} ({kind})" if kind else fault["module"]),
        ("Stage", fault["stage"]),
        ("Source", fault["location"]),
        ("Where", "" if place == ["step 0"] else ", ".join(place)),
        ("Cause", cause_line(fault["cause"], fault["detail"])),
        *(
            ("Changed", f"{key}: {change['golden']!r} -> {change['now']!r}")
            for key, change in fault["changed_arguments"].items()
        ),
        (
            "Tensor",
            f"{fault['tensor']} {fault['dtype']}{fault['shape']}".strip() if fault.get("dtype") else "",
        ),
    ]
    if fault["error"] is not None and fault["limit"] is not None:
        style = ".9g" if fault["metric"] in HIGHER_IS_BETTER else ".1e"
        figures = f"{fault['error']:{style}} against a limit of {fault['limit']:{style}}"
        found += [("Error", f"{figures} ({fault['metric']})"), ("Limit from", fault["rule"])]
    for other in others[:_OTHER_FAULTS_SHOWN]:
        found.append(("Also", f"{other['name']} ({other['cause']}) at {other['location']}"))
    if len(others) > _OTHER_FAULTS_SHOWN:
        found.append(("Also", f"{len(others) - _OTHER_FAULTS_SHOWN} more"))
    found += [("Golden", document["golden"]), ("Baseline", document["baseline"])]
    return ((label, text) for label, text in found if text)


def worst_element(error_map: Mapping[str, Any]) -> str:
    """Say which element is furthest off, and how many others come near it."""
    return (
        f"The worst element, {list(error_map['index'])}, is {error_map['got']} "
        f"where {error_map['against']} has {error_map['wanted']}. "
        f"{error_map['count']:,} of {math.prod(error_map['shape']):,} have at least 1% of its error."
    )
