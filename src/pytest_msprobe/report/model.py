"""The report of one check."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pytest_msprobe.report import table
from pytest_msprobe.verdict.result import Finding, Verdict

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class Culprit:
    name: str
    op: str
    module: str
    phase: str
    location: str
    cause: str
    step: int
    rank: int | None = None
    stage: str | None = None

    @classmethod
    def of(cls, finding: Finding) -> Culprit:
        op = finding.op
        return cls(op.name, op.op, op.scope.module, op.phase, op.location, finding.cause, op.scope.step)


@dataclass(frozen=True)
class Repro:
    folder: Path
    shown: str
    command: str
    shrunk: str = ""


@dataclass(repr=False, eq=False)
class Report:
    """docs/reference.md lists the members that are public."""

    verdict: Verdict
    golden: str = ""
    recorded: bool = False
    modules: dict[str, str] = field(default_factory=dict)
    environment: dict[str, tuple[str | None, str | None]] = field(
        default_factory=dict
    )  # changes, as (old, new)
    reproduction: Repro | str = ""  # or why there is none
    baseline: str = ""  # the device, in a check that has no golden
    sides: str = ""  # of a comparison

    @property
    def repro(self) -> Path | None:
        return self.reproduction.folder if isinstance(self.reproduction, Repro) else None

    @property
    def passed(self) -> bool:
        return not self.verdict.findings and (self.recorded or self.compared > 0)

    @property
    def compared(self) -> int:
        return self.verdict.compared

    @property
    def culprit(self) -> Culprit | None:
        return Culprit.of(self.verdict.findings[0]) if self.verdict.findings else None

    @property
    def notes(self) -> list[str]:
        return self.verdict.notes

    @property
    def coverage(self) -> dict[str, Any] | None:
        if (coverage := self.verdict.coverage) is None:
            return None
        gaps = [
            dict(zip(("op", "phase", "reason", "calls"), (*key, n), strict=True))
            for key, n in coverage.skipped.items()
        ]
        return {
            "calls": coverage.calls,
            "compared": coverage.compared,
            "operators": coverage.operators,
            "not_compared": gaps,
        }

    def to_dataframe(self) -> pd.DataFrame:
        import pandas as pd

        frame = pd.DataFrame(map(table.cells, self.verdict.rows), columns=list(table.COLUMNS))
        return frame.astype(dict.fromkeys(table.FIGURES, float))

    def to_dict(self) -> dict[str, Any]:
        """Strict JSON, with paths relative to the project."""
        findings = [_describe(finding) for finding in self.verdict.findings]
        document = {
            "passed": self.passed,
            "compared": self.compared,
            "golden": self.golden or None,
            "baseline": self.baseline or None,
            "coverage": self.coverage,
            "culprit": findings[0] if findings else None,
            "other_faults": findings[1:],
            "repro": self.reproduction.shown if isinstance(self.reproduction, Repro) else None,
            "notes": self.notes,
            "environment_changes": {
                key: {"golden": old, "now": new} for key, (old, new) in self.environment.items()
            },
            "modules": self.modules,
            "ops": [table.cells(row) for row in self.verdict.rows],
        }
        return {key: _strict(value) for key, value in document.items()}

    def __repr__(self) -> str:
        outcome = (
            "recorded"
            if self.recorded
            else "passed"
            if self.passed
            else f"failed at {self.culprit and self.culprit.name}"
        )
        return f"<Report: {outcome}, {self.compared} tensors compared>"


def _describe(finding: Finding) -> dict[str, Any]:
    changes = {key: {"golden": old, "now": new} for key, (old, new) in finding.changes.items()}
    figures = asdict(finding.ruling) if finding.ruling else {}
    judged = {key: figures.get(key) for key in ("error", "limit", "metric", "rule")}
    judged |= {"count": finding.count, "worst": finding.worst and asdict(finding.worst)}
    return asdict(Culprit.of(finding)) | {"detail": finding.detail, "changed_arguments": changes} | judged


def _strict(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    return None if value is ... else value
