"""What the judge found."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from pytest_msprobe.trace.records import Op, Value
from pytest_msprobe.verdict.limits import Ruling
from pytest_msprobe.verdict.look import Evidence
from pytest_msprobe.verdict.measure import Difference
from pytest_msprobe.verdict.reruns import Witness


@dataclass
class Finding:
    """An op whose own error nothing explains."""

    op: Op
    cause: str
    detail: str
    position: int  # in the order of the run
    value: Value | None = None
    slot: str = ""
    ruling: Ruling | None = None
    input_error: float | None = None
    changes: dict[str, tuple[Any, Any]] = field(default_factory=dict)  # argument: (old, new)
    # The rest serves the repro, and is dropped once that is written.
    witness: Witness | None = None
    evidence: Evidence | None = None
    golden: Value | None = None


@dataclass
class Row:
    """One tensor of one op."""

    op: Op
    slot: str
    value: Value
    status: str  # "passed", "failed", "downstream", "ignored" or "not compared"
    difference: Difference | None = None
    ruling: Ruling | None = None
    input_error: float | None = None


@dataclass
class Verdict:
    findings: list[Finding] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
