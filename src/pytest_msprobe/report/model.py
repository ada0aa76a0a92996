"""The report of one check, which the user gets and every renderer reads."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from pytest_msprobe.judge.verdict import Finding, Verdict
from pytest_msprobe.report import no_verdict, reasons, table
from pytest_msprobe.trace.records import Trace

if TYPE_CHECKING:
    import pandas as pd

Changes = dict[str, tuple[str | None, str | None]]  # as (old, new)


@dataclass(frozen=True)
class Culprit:
    """The op that a failed check blames first: which it is, where it ran, and the cause."""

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
    follows: bool = False  # another rank's fault may have reached it by old
    text: str = ""
    recorded: bool = False
    repro: tuple[str, str, str] | None = None  # the folder, how it is shown, and the command
    unverified: list[dict[str, Any]] = []  # if it has no fault, ``text`` is about these
    ways_to_accept: list[str] = []  # the last lines of ``text``

    def order(self) -> tuple[int, ...]:
        """Return a sort key that puts the rank with the earliest fault of its own first."""
        step = self.faults[0]["step"] if self.faults else 0
        return not self.faults, self.follows, step, self.position, self.rank


@dataclass(frozen=True)
class Repro:
    """A test of the faulty op alone, which has been written to a folder."""

    folder: Path
    shown: str  # the folder as the report prints it
    command: str  # that runs it
    shrunk: str = ""  # what the search for a smaller case has achieved


@dataclass(frozen=True)
class Curve:
    """A plot over training steps. A line has a figure, or None, for each step."""

    title: str
    steps: list[int]
    lines: dict[str, list[float | None]]


@dataclass(repr=False, eq=False)
class Report:
    """The result of one check: its verdict, and all else that is shown with it.

    docs/reference/api.md lists the members that are public. In a check across ranks, the properties speak for
    all ranks, from ``rank_results``, while ``verdict`` is this rank's alone.
    """

    verdict: Verdict
    golden: str = ""  # its path, as the report prints it
    recorded: bool = False  # the run was recorded as a golden, and not judged
    modules: dict[str, str] = field(default_factory=dict)  # the class of each module, by its path
    environment: Changes | None = field(default_factory=dict)  # None if one side's is unknown
    repro_or_reason: Repro | str = ""  # the repro, or else the reason that there is none
    baseline: str = ""  # the device, in a check that has no golden
    sides: str = ""  # which device and dtype a comparison has held against which
    rank: int | None = None
    size: int = 1  # how many ranks there are
    rank_results: list[RankResult] = field(default_factory=list)  # the rank at fault comes first
    absences: str = ""  # what became of the ranks that sent no result
    target: str = ""  # the path of the run that was judged, if it is a stored one
    suggestion: str = ""  # a command that would write a repro
    rerecords: bool = True  # whether --msprobe-golden would replace the golden
    facts: dict[str, str] = field(default_factory=dict)  # this run's environment
    curves: list[Curve] = field(default_factory=list)
    stages: list[str] = field(default_factory=list)  # of compilation, that have passed
    advice: str = ""  # closes a failure's text, in place of the usual ways to accept it
    other_side: str = reasons.GOLDEN  # what the sentences call the run that this one was compared with

    def __post_init__(self) -> None:
        self.word_findings()

    def word_findings(self) -> None:
        """Write the ``detail`` of each finding that so far has only reasons."""
        for finding in self.verdict.findings:
            if not finding.detail:
                finding.detail = reasons.join_reason_sentences(finding.reasons, self.other_side)

    def name_other_side(self, name: str) -> None:
        """Word all reasons anew, with this name for the run that this one was compared with."""
        self.other_side = name
        for finding in self.verdict.findings:
            if finding.reasons:
                finding.detail = reasons.join_reason_sentences(finding.reasons, name)

    @property
    def repro(self) -> Path | None:
        """The folder of the repro, if one was written."""
        return Path(place[0]) if (place := self._repro_texts) else None

    @property
    def _repro_texts(self) -> tuple[str, str, str] | None:
        """The repro's folder, that folder as it is shown, and the command that runs it."""
        if self.rank_results:
            return self.rank_results[0].repro
        own = self.repro_or_reason
        return (str(own.folder), own.shown, own.command) if isinstance(own, Repro) else None

    @property
    def passed(self) -> bool:
        """Whether the check has no fault and no unverified op, and has compared or recorded something."""
        return self.culprit is None and not self.unverified and (self.recorded or self.compared > 0)

    @property
    def unverified(self) -> list[dict[str, Any]]:
        """The ops that compute part of a result, and that nothing has judged."""
        if self.rank_results:
            return next((result.unverified for result in self.rank_results if result.unverified), [])
        return [no_verdict.unverified_op_entry(one) for one in self.verdict.unverified]

    @property
    def compared(self) -> int:
        """How many tensors were compared."""
        if self.rank_results:
            return sum(result.compared for result in self.rank_results)
        return self.verdict.compared

    @property
    def culprit(self) -> Culprit | None:
        """The first fault, if there is one."""
        if self.rank_results and self.rank_results[0].faults:
            return Culprit(*(self.rank_results[0].faults[0][key.name] for key in fields(Culprit)))
        return self._culprit_from_finding(self.verdict.findings[0]) if self.verdict.findings else None

    def _culprit_from_finding(self, finding: Finding) -> Culprit:
        """Return the op and the cause of one of this rank's findings."""
        op = finding.op
        return Culprit(
            name=op.name,
            op=op.op,
            module=op.scope.module,
            phase=op.phase,
            location=op.location,
            cause=finding.cause,
            step=op.scope.step,
            rank=self.rank,
            stage=finding.stage,
            micro_batch=finding.micro_batch,
        )

    def faults(self) -> list[dict[str, Any]]:
        """Return every fault as JSON data, the culprit first. Ranks that only inherit one are left out."""
        if not self.rank_results:
            return [
                _as_json(_describe_fault(finding, self._culprit_from_finding(finding)))
                for finding in self.verdict.findings
            ]
        return [
            fault
            for result in self.rank_results
            if result is self.rank_results[0] or not result.follows
            for fault in result.faults
        ]

    @property
    def notes(self) -> list[str]:
        """The remarks that do not fail the check. One that only some ranks have made names those ranks."""
        if not self.rank_results:
            return [reasons.format_reason(note, self.other_side) for note in self.verdict.notes]
        ranks: dict[str, list[int]] = {}
        for result in self.rank_results:
            for note in result.notes:
                ranks.setdefault(note, []).append(result.rank)
        notes = []
        for note, its_ranks in ranks.items():
            if len(its_ranks) == len(self.rank_results):
                notes.append(note)
            else:
                notes.append(f"rank {', '.join(map(str, sorted(its_ranks)))}: {note}")
        return notes

    @property
    def coverage(self) -> dict[str, Any] | None:
        """How many calls a shadow check has compared, and which it has not. None for other checks."""
        if (coverage := self.verdict.coverage) is None:
            return None
        gaps = [
            {"op": op, "phase": phase, "reason": reason, "calls": calls}
            for (op, phase, reason), calls in coverage.skipped.items()
        ]
        return {
            "calls": coverage.calls,
            "compared": coverage.compared,
            "operators": coverage.operators,
            "not_compared": gaps,
        }

    def to_dataframe(self) -> pd.DataFrame:
        """Return the table with a row for each tensor. ``report/table.py`` defines its columns."""
        import pandas as pd

        frame = pd.DataFrame(map(table.row_cells, self.verdict.rows), columns=list(table.COLUMNS))
        return frame.astype(dict.fromkeys(table.FIGURES, float))

    def to_dict(self) -> dict[str, Any]:
        """Return the whole report as strict JSON data, with paths relative to the project."""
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
            "repro": self._repro_texts and self._repro_texts[1],
            "repro_command": self._repro_texts[2] if self._repro_texts else self.suggestion or None,
            "rank": self.rank,
            "notes": self.notes,
            "environment_changes": {
                key: {"golden": old, "now": new} for key, (old, new) in (self.environment or {}).items()
            },
            "environment": self.facts,
            "modules": self.modules,
            "curves": [asdict(curve) for curve in self.curves],
        }
        rows = [table.json_cells(row) for row in self.verdict.rows]
        return {key: _as_json(value) for key, value in document.items()} | {"ops": rows}

    def __repr__(self) -> str:
        if self.recorded:
            outcome = "recorded"
        elif self.passed:
            outcome = "passed"
        elif self.culprit:
            outcome = f"failed at {self.culprit.name}"
        else:
            outcome = "no verdict"
        return f"<Report: {outcome}, {self.compared} tensors compared>"


def environment_changes(golden: Trace, run: Trace) -> Changes:
    """Return the facts of the environment that differ, with the golden's value and the run's."""
    old = golden.environment
    new = run.environment
    return {key: (old.get(key), new.get(key)) for key in {**old, **new} if old.get(key) != new.get(key)}


def _describe_fault(finding: Finding, culprit: Culprit) -> dict[str, Any]:
    """Return a finding as an entry of ``Report.faults()``."""
    changes = {key: {"golden": old, "now": new} for key, (old, new) in finding.changes.items()}
    figures = asdict(finding.ruling) if finding.ruling else {}
    judged = {key: figures.get(key) for key in ("error", "limit", "metric", "rule")}
    judged |= {"count": finding.count, "worst": finding.worst and asdict(finding.worst)}
    if finding.value is not None:
        judged |= {"tensor": finding.slot, "dtype": finding.value.dtype, "shape": finding.value.shape}
    judged["error_map"] = finding.error_map and asdict(finding.error_map)
    return asdict(culprit) | {"detail": finding.detail, "changed_arguments": changes} | judged


def _as_json(value: Any) -> Any:
    """Return a value with lists for tuples, and with None for NaN, infinity and an absent argument."""
    if isinstance(value, dict):
        return {key: _as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    return None if value is ... else value
