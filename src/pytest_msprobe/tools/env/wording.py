"""What ``pytest-msprobe env`` prints."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import asdict
from typing import Any

from pytest_msprobe.report.terminal import printable
from pytest_msprobe.tools.env.differences import Comparison, Difference, kind_of_fact
from pytest_msprobe.tools.env.survey import Survey

_LISTED = 40
_TITLES = {
    "system": "System",
    "framework": "Frameworks",
    "package": "Packages",
    "device": "Devices",
    "driver": "Drivers",
    "switch": "Switches",
    "variable": "Variables",
}


def listing(survey: Survey) -> str:
    facts = survey.machine.facts if survey.machine else {}
    lines = list[str]()
    for kind, title in _TITLES.items():
        lines += _section(title, {name: text for name, text in facts.items() if kind_of_fact(name) == kind})
    for name, settings in survey.launch.items():
        lines += _section(name, settings)
    for name, golden in survey.goldens.items():
        parts = {"weights": golden.weights, "inputs": golden.inputs, "random calls": golden.draws}
        lines += _section(name, {kind: str(len(part)) for kind, part in parts.items()})
    return _text(lines, survey.notes)


def _section(title: str, rows: Mapping[str, str]) -> list[str]:
    return [title] * bool(rows) + [f"  {name:<26} {text}" for name, text in rows.items()]


def _text(lines: Iterable[str], notes: Iterable[str]) -> str:
    return "\n".join(map(printable, [*lines, *(f"note: {note}" for note in notes)]))


def render(found: Comparison, target: str, bench: str) -> str:
    if not found.differences:
        return _text([f"{target} agrees with {bench}: {found.compared} facts compared"], found.notes)
    first, *others = found.differences
    entries = [
        ("target", f"{_value(first, first.target)}  ({target})"),
        ("bench", f"{_value(first, first.bench)}  ({bench})"),
        ("kind", first.kind + f", from {first.source}" * bool(first.source)),
        *[("how", first.detail)] * bool(first.detail),
        *(("also" * (not n), _brief(other)) for n, other in enumerate(others[:_LISTED])),
        *[("", f"and {len(others) - _LISTED} more; --json lists them")] * (len(others) > _LISTED),
    ]
    headline = f"{first.name} is the {'likeliest cause' if others else 'only difference'}"
    return _text([headline, *(f"{label:<12} {text}" for label, text in entries)], found.notes)


def _value(difference: Difference, text: str | None) -> str:
    if text is not None:
        return text[:200] or "empty"
    there = ("package", "framework", "driver", "device", "weights", "inputs", "random calls")
    return "absent" if difference.kind in there else "not set"


def _brief(difference: Difference) -> str:
    values = " against ".join(_value(difference, text) for text in (difference.target, difference.bench))
    return f"{difference.name} ({difference.kind}): {difference.detail or values}"


def to_dict(found: Comparison, target: str, bench: str) -> dict[str, Any]:
    differences = [asdict(difference) for difference in found.differences]
    return {
        "passed": not differences,
        "compared": found.compared,
        "target": target,
        "bench": bench,
        "culprit": differences[0] if differences else None,
        "other_differences": differences[1:],
        "notes": found.notes,
    }
