"""The report of one check."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from pytest_msprobe.judge.verdict import Finding, Verdict
from pytest_msprobe.report import no_verdict, table
from pytest_msprobe.trace.records import Trace

if TYPE_CHECKING:
    import pandas as pd

Changes = dict[str, tuple[str | None, str | None]]  # as (old, new)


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
    micro_batch: int | None = None


class RankResult(Struct):
    """One rank's verdict, as plain data that is sent to the other ranks."""

    rank: int
    compared: int
    notes: list[str]
    faults: list[dict[str, Any]] = []
    position: int = 0  # of its first fault
    follows: bool = False  # another rank's fault may have reached it by then
    text: str = ""
    recorded: bool = False
    repro: tuple[str, str, str] | None = None  # the folder, how it is shown, and the command
    unverified: list[dict[str, Any]] = []  # if it has no fault, ``text`` is about these

    def order(self) -> tuple[int, ...]:
        """Return a sort key that puts the rank with the earliest fault of its own first."""
        step = self.faults[0]["step"] if self.faults else 0
        return not self.faults, self.follows, step, self.position, self.rank


@dataclass(frozen=True)
class Repro:
    folder: Path
    shown: str
    command: str
    shrunk: str = ""


@dataclass(frozen=True)
class Curve:
    """A plot over training steps. A line has a figure, or None, for each step."""

    title: str
    steps: list[int]
    lines: dict[str, list[float | None]]


@dataclass(repr=False, eq=False)
class Report:
    """docs/reference/api.md lists the members that are public."""

    verdict: Verdict
    golden: str = ""
    recorded: bool = False
    modules: dict[str, str] = field(default_factory=dict)
    environment: Changes | None = field(default_factory=dict)  # None if one side's is unknown
    reproduction: Repro | str = ""  # or why there is none
    baseline: str = ""  # the device, in a check that has no golden
    sides: str = ""  # of a comparison
    rank: int | None = None
    size: int = 1  # how many ranks there are
    rank_results: list[RankResult] = field(default_factory=list)  # the rank at fault comes first
    absences: str = ""  # what became of the ranks that gave none
    target: str = ""  # if the run that was judged is a stored one
    suggestion: str = ""  # a command that would write a repro
    rerecords: bool = True  # whether --msprobe-golden would replace the golden
    facts: dict[str, str] = field(default_factory=dict)  # this run's environment
    curves: list[Curve] = field(default_factory=list)
    stages: list[str] = field(default_factory=list)  # of compilation, that have passed
    advice: str = ""  # closes a failure's text, in place of the usual ways to accept it

    @property
    def repro(self) -> Path | None:
        return Path(place[0]) if (place := self._repro) else None

    @property
    def _repro(self) -> tuple[str, str, str] | None:
        if self.rank_results:
            return self.rank_results[0].repro
        own = self.reproduction
        return (str(own.folder), own.shown, own.command) if isinstance(own, Repro) else None

    @property
    def passed(self) -> bool:
        return self.culprit is None and not self.unverified and (self.recorded or self.compared > 0)

    @property
    def unverified(self) -> list[dict[str, Any]]:
        """The ops that compute part of a result, and that nothing has judged."""
        if self.rank_results:
            return next((result.unverified for result in self.rank_results if result.unverified), [])
        return [no_verdict.describe(one) for one in self.verdict.unverified]

    @property
    def compared(self) -> int:
        return (
            sum(result.compared for result in self.rank_results)
            if self.rank_results
            else self.verdict.compared
        )

    @property
    def culprit(self) -> Culprit | None:
        if self.rank_results and self.rank_results[0].faults:
            return Culprit(*(self.rank_results[0].faults[0][key.name] for key in fields(Culprit)))
        return self._culprit(self.verdict.findings[0]) if self.verdict.findings else None

    def _culprit(self, finding: Finding) -> Culprit:
        op = finding.op
        place = op.name, op.op, op.scope.module, op.phase, op.location
        return Culprit(*place, finding.cause, op.scope.step, self.rank, finding.stage, finding.micro_batch)

    def faults(self) -> list[dict[str, Any]]:
        if not self.rank_results:
            return [_strict(_describe(finding, self._culprit(finding))) for finding in self.verdict.findings]
        return [
            fault
            for result in self.rank_results
            if result is self.rank_results[0] or not result.follows
            for fault in result.faults
        ]

    @property
    def notes(self) -> list[str]:
        if not self.rank_results:
            return self.verdict.notes
        ranks: dict[str, list[int]] = {}
        for result in self.rank_results:
            for note in result.notes:
                ranks.setdefault(note, []).append(result.rank)
        return [
            note
            if len(some) == len(self.rank_results)
            else f"rank {', '.join(map(str, sorted(some)))}: {note}"
            for note, some in ranks.items()
        ]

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
        findings = self.faults()
        document = {
            "passed": self.passed,
            "compared": self.compared,
            "golden": self.golden or None,
            "target": self.target or None,
            "baseline": self.baseline or None,
            "coverage": self.coverage,
            "culprit": findings[0] if findings else None,
            "other_faults": findings[1:],
            "unverified": self.unverified,
            "repro": self._repro and self._repro[1],
            "repro_command": self._repro[2] if self._repro else self.suggestion or None,
            "rank": self.rank,
            "notes": self.notes,
            "environment_changes": {
                key: {"golden": old, "now": new} for key, (old, new) in (self.environment or {}).items()
            },
            "environment": self.facts,
            "modules": self.modules,
            "curves": [asdict(curve) for curve in self.curves],
        }
        rows = [table.strict_cells(row) for row in self.verdict.rows]
        return {key: _strict(value) for key, value in document.items()} | {"ops": rows}

    def __repr__(self) -> str:
        outcome = (
            "recorded"
            if self.recorded
            else "passed"
            if self.passed
            else f"failed at {self.culprit.name}"
            if self.culprit
            else "no verdict"
        )
        return f"<Report: {outcome}, {self.compared} tensors compared>"


def environment_changes(golden: Trace, run: Trace) -> Changes:
    then = golden.environment
    now = run.environment
    return {key: (then.get(key), now.get(key)) for key in {**then, **now} if then.get(key) != now.get(key)}


def _describe(finding: Finding, culprit: Culprit) -> dict[str, Any]:
    changes = {key: {"golden": old, "now": new} for key, (old, new) in finding.changes.items()}
    figures = asdict(finding.ruling) if finding.ruling else {}
    judged = {key: figures.get(key) for key in ("error", "limit", "metric", "rule")}
    judged |= {"count": finding.count, "worst": finding.worst and asdict(finding.worst)}
    if finding.value is not None:
        judged |= {"tensor": finding.slot, "dtype": finding.value.dtype, "shape": finding.value.shape}
    judged["error_map"] = finding.error_map and asdict(finding.error_map)
    return asdict(culprit) | {"detail": finding.detail, "changed_arguments": changes} | judged


def _strict(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    return None if value is ... else value
