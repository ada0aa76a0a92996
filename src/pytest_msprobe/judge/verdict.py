"""The data that every judge produces: findings, the rows of the table, and the verdict that holds them."""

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
from pytest_msprobe.judge.reasons import Reason, Why, reason_from_sentence
from pytest_msprobe.judge.unverified import Unverified
from pytest_msprobe.trace.records import Op, Value

if TYPE_CHECKING:  # That module imports the judge of a call, which needs this one.
    from pytest_msprobe.judge.call.flat_replay import RecordedCall

COMPARED = ("passed", "failed", "downstream")  # the statuses of tensors that count as compared

Note = str | Reason  # a tool's ready sentence, or a reason that the report will word


@dataclass(frozen=True)
class WorstCall:
    """The call of a faulty op that is furthest off."""

    name: str
    location: str
    tensor: str
    error: float


@dataclass
class Finding:
    """A fault: the op that is to blame, its cause, and the evidence.

    The judge of a run gives ``reasons``, which the report words into ``detail``. A tool with a judge of its
    own writes ``detail`` itself. Code may test the reasons, and never the detail.
    """

    op: Op
    cause: Cause
    detail: str  # what the report prints after the cause
    position: int  # of the op, in the order of the run
    value: Value | None = None  # the tensor that is wrong
    slot: str = ""  # which of the op's tensors that is
    ruling: Ruling | None = None
    input_error: float | None = None
    changes: dict[str, tuple[Any, Any]] = field(default_factory=dict)  # argument: (old, new)
    # These serve the repro, and all but ``golden`` are dropped once that is written.
    recorded_call: RecordedCall | None = None
    golden: Value | None = None  # the golden's counterpart of ``value``
    outcome: Outcome | None = None
    # A shadow check has one finding for all the faulty calls of an op; the fields above are of the first.
    count: int = 1  # how many calls are faulty
    calls: int = 0  # how many were checked
    worst: WorstCall | None = None
    micro_batch: int | None = None  # if its step has several
    error_map: ErrorMap | None = None
    stage: str | None = None  # of compilation
    headline: str = ""  # a whole sentence, where the one for its cause does not fit
    lost_result: str = ""  # the name by which a rule can ignore the result that this run lacks
    given_value: int | None = None  # if the op is given the wrong tensor: that tensor's index in the golden
    is_wrong: bool = False  # float64 shows that the kernel is wrong, and not merely unlike the golden's
    reasons: tuple[Reason, ...] = ()  # the main one comes first, and the others add to it

    @classmethod
    def because(cls, op: Op, cause: Cause, *reasons: Reason, position: int, **fields: Any) -> Finding:
        """Make a finding from reasons, and leave its ``detail`` for the report to write."""
        return cls(op, cause, "", position, reasons=reasons, **fields)

    def has_reason(self, *codes: Why) -> bool:
        """Return whether one of its reasons has one of these codes."""
        return any(reason.code in codes for reason in self.reasons)

    def reasons_with(self, further: Reason) -> tuple[Reason, ...]:
        """Return its reasons followed by a further one, which never becomes the main reason."""
        return (*(self.reasons or [reason_from_sentence(self.detail)]), further)


class Row(Struct, gc=False):
    """One line of the report's table: a tensor of an op, and how it was judged."""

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
    """A collective's result that differs, and that waits for the other ranks' inputs to be judged."""

    row: Row
    position: int
    golden: Value
    eps: float
    terms: float


class RankContribution(Struct, array_like=True):
    """The relative error and the norm of what one rank has put into a collective."""

    error: float
    norm: float
    faulty: bool = False
    unbounded: bool = False  # a near tie has changed it in a way that no error figure describes


@dataclass(frozen=True)
class Coverage:
    """How many calls a shadow check has compared, and which it has skipped."""

    compared: int  # calls
    operators: int  # how many different ops those calls are of
    skipped: dict[tuple[str, str, str], int]  # how many calls were not compared, by op, phase and reason

    @property
    def calls(self) -> int:
        return self.compared + sum(self.skipped.values())

    def gaps(self) -> list[str]:
        """Return a line for each reason that ops were not compared, with those ops."""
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
    notes: list[Note] = field(default_factory=list)
    coverage: Coverage | None = None
    unverified: list[Unverified] = field(default_factory=list)
    awaited: list[PendingCollective] = field(default_factory=list)  # to be judged with the other ranks
    shares: dict[str, RankContribution] = field(default_factory=dict)  # by the collective's key
    _rows: list[Row] = field(default_factory=list)
    _deferred: tuple[int, Callable[[], list[Row]]] | None = None  # the count of tensors, and what makes rows

    @classmethod
    def deferred(cls, compared: int, rows: Callable[[], list[Row]]) -> Verdict:
        """Make a passing verdict whose rows are built only when they are first read.

        Few people read the table of a check that passed. ``compared`` is the number of tensors in it.
        """
        return cls(_deferred=(compared, rows))

    @property
    def rows(self) -> list[Row]:
        if self._deferred is not None:
            self._rows = self._deferred[1]()
            self._deferred = None
        return self._rows

    @property
    def compared(self) -> int:
        """How many tensors were compared."""
        if self._deferred is not None:
            return self._deferred[0]
        return sum(row.calls for row in self._rows if row.status in COMPARED)
