"""What the judge found."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from pytest_msprobe.judge.call.replay import Outcome
from pytest_msprobe.judge.codes import Cause, Status
from pytest_msprobe.judge.error_map import ErrorMap
from pytest_msprobe.judge.limits import Ruling
from pytest_msprobe.judge.measure import Difference
from pytest_msprobe.judge.unverified import Unverified
from pytest_msprobe.trace.records import Op, Value

if TYPE_CHECKING:  # it imports the judge of a call, which needs this module
    from pytest_msprobe.judge.call.flat_replay import RecordedCall

COMPARED = ("passed", "failed", "downstream")


@dataclass(frozen=True)
class WorstCall:
    """The call of a faulty op that is furthest off."""

    name: str
    location: str
    tensor: str
    error: float


@dataclass
class Finding:
    """An op whose own error nothing explains."""

    op: Op
    cause: Cause
    detail: str
    position: int  # in the order of the run
    value: Value | None = None
    slot: str = ""
    ruling: Ruling | None = None
    input_error: float | None = None
    changes: dict[str, tuple[Any, Any]] = field(default_factory=dict)  # argument: (old, new)
    # These serve the repro, and all but ``golden`` are dropped once that is written.
    witness: RecordedCall | None = None
    golden: Value | None = None
    outcome: Outcome | None = None
    # A shadow check has one finding for all the faulty calls of an op; the fields above are of the first.
    count: int = 1
    calls: int = 0
    worst: WorstCall | None = None
    micro_batch: int | None = None  # if its step has several
    error_map: ErrorMap | None = None
    stage: str | None = None  # of compilation
    headline: str = ""  # a whole sentence, where the one for its cause does not fit
    lost: str = ""  # what a rule calls the result that this run lacks
    given: int | None = None  # for an op that is given the wrong tensor: which of the golden's that is
    is_wrong: bool = False  # float64 shows that the kernel is wrong, and not merely unlike the golden's


class Row(Struct, gc=False):
    """One tensor of one op."""

    op: Op
    slot: str
    value: Value
    status: Status
    difference: Difference | None = None
    ruling: Ruling | None = None
    input_error: float | None = None
    calls: int = 1  # a shadow check keeps the worst of the calls from one place
    verified: bool = False  # a golden check has found it right on its own inputs


@dataclass(frozen=True)
class PendingCollective:
    """A collective's result that differs. Only with the other ranks' inputs can it be judged."""

    row: Row
    position: int
    golden: Value
    eps: float
    terms: float


class RankContribution(Struct, array_like=True):
    """What one rank put into a collective."""

    error: float
    norm: float
    faulty: bool = False
    unbounded: bool = False  # a near tie has changed it in a way that no error figure describes


@dataclass(frozen=True)
class Coverage:
    compared: int  # calls
    operators: int
    skipped: dict[tuple[str, str, str], int]  # calls by op, phase and reason

    @property
    def calls(self) -> int:
        return self.compared + sum(self.skipped.values())

    def gaps(self) -> list[str]:
        """The ops that were not compared, grouped by the reason."""
        groups: dict[str, Counter[str]] = {}
        for (op, _, reason), count in self.skipped.items():
            groups.setdefault(reason, Counter())[op] += count
        return [
            f"{', '.join(f'{op} ({count}x)' for op, count in ops.items())}: {reason}"
            for reason, ops in groups.items()
        ]


@dataclass
class Verdict:
    """All that a check has found: its faults, a row for each tensor, and notes."""

    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    coverage: Coverage | None = None
    unverified: list[Unverified] = field(default_factory=list)
    awaited: list[PendingCollective] = field(default_factory=list)
    shares: dict[str, RankContribution] = field(default_factory=dict)  # by the collective's key
    _rows: list[Row] = field(default_factory=list)
    _later: tuple[int, Callable[[], list[Row]]] | None = None

    @classmethod
    def deferred(cls, compared: int, rows: Callable[[], list[Row]]) -> Verdict:
        """Few people read the table of a check that passed, so it is made when someone does."""
        return cls(_later=(compared, rows))

    @property
    def rows(self) -> list[Row]:
        if self._later is not None:
            self._rows = self._later[1]()
            self._later = None
        return self._rows

    @property
    def compared(self) -> int:
        if self._later is not None:
            return self._later[0]
        return sum(row.calls for row in self._rows if row.status in COMPARED)
