"""What ``pytest-msprobe env`` prints."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import asdict
from typing import Any

from pytest_msprobe.report.terminal import escape_control_chars
from pytest_msprobe.tools.env.differences import EnvComparison, EnvDifference, kind_of_fact
from pytest_msprobe.tools.env.survey import EnvSurvey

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


def render_survey(survey: EnvSurvey) -> str:
    """List one survey's facts, settings and goldens, in sections."""
    facts = survey.machine.facts if survey.machine else {}
    lines = list[str]()
    for kind, title in _TITLES.items():
        lines += _format_section(
            title, {name: text for name, text in facts.items() if kind_of_fact(name) == kind}
        )
    for name, settings in survey.launch.items():
        lines += _format_section(name, settings)
    for name, golden in survey.goldens.items():
        parts = {"weights": golden.weights, "inputs": golden.inputs, "random calls": golden.draws}
        lines += _format_section(name, {kind: str(len(part)) for kind, part in parts.items()})
    return _with_notes(lines, survey.notes)


def _format_section(title: str, rows: Mapping[str, str]) -> list[str]:
    if not rows:
        return []
    return [title, *(f"  {name:<26} {text}" for name, text in rows.items())]


def _with_notes(lines: Iterable[str], notes: Iterable[str]) -> str:
    return "\n".join(map(escape_control_chars, [*lines, *(f"note: {note}" for note in notes)]))


def render(found: EnvComparison, target: str, bench: str) -> str:
    """Describe a comparison: the likeliest cause in full, and the other differences briefly."""
    if not found.differences:
        return _with_notes([f"{target} agrees with {bench}: {found.compared} facts compared"], found.notes)
    first, *others = found.differences
    entries = [
        ("target", f"{_format_value(first, first.target)}  ({target})"),
        ("bench", f"{_format_value(first, first.bench)}  ({bench})"),
        ("kind", f"{first.kind}, from {first.source}" if first.source else first.kind),
    ]
    if first.detail:
        entries.append(("how", first.detail))
    for number, other in enumerate(others[:_LISTED]):
        entries.append(("also" if number == 0 else "", _describe_briefly(other)))
    if len(others) > _LISTED:
        entries.append(("", f"and {len(others) - _LISTED} more; --json lists them"))
    headline = f"{first.name} is the {'likeliest cause' if others else 'only difference'}"
    return _with_notes([headline, *(f"{label:<12} {text}" for label, text in entries)], found.notes)


def _format_value(difference: EnvDifference, text: str | None) -> str:
    if text is not None:
        return text[:200] or "empty"
    can_be_absent = ("package", "framework", "driver", "device", "weights", "inputs", "random calls")
    return "absent" if difference.kind in can_be_absent else "not set"


def _describe_briefly(difference: EnvDifference) -> str:
    values = " against ".join(
        _format_value(difference, text) for text in (difference.target, difference.bench)
    )
    return f"{difference.name} ({difference.kind}): {difference.detail or values}"


def to_dict(found: EnvComparison, target: str, bench: str) -> dict[str, Any]:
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
