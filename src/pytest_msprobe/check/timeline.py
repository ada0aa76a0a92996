"""Give each kernel to its op, and cut our own work out of the time axis."""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import accumulate

from pytest_msprobe.trace.records import Op
from pytest_msprobe.trace.stopwatch import Activity, Charge, Stopwatch

Span = tuple[int, int]


class _Spans:
    """A set of moments."""

    def __init__(self, spans: Iterable[Span] = ()) -> None:
        self._starts = list[int]()
        self._ends = list[int]()
        for start, end in sorted(spans):
            if self._ends and start <= self._ends[-1]:
                self._ends[-1] = max(self._ends[-1], end)
            elif start < end:
                self._starts.append(start)
                self._ends.append(end)
        self._totals = [0, *accumulate(e - s for s, e in zip(self._starts, self._ends, strict=True))]

    def before(self, moment: int) -> int:
        count = bisect_right(self._starts, moment)
        return count and self._totals[count] - max(self._ends[count - 1] - moment, 0)

    def meets(self, start: int, end: int) -> bool:
        return self.before(end + 1) > self.before(start)

    def outside(self, start: int, end: int) -> Iterator[Span]:
        index = bisect_right(self._ends, start)
        while index < len(self._starts) and self._starts[index] < end:
            if start < self._starts[index]:
                yield start, self._starts[index]
            start = self._ends[index]
            index = index + 1
        if start < end:
            yield start, end


@dataclass
class Timed:
    op: Op
    thread: int
    spans: list[Span] = field(default_factory=list)  # on the host
    on_device: int = 0

    @property
    def seconds(self) -> float:
        return (self.on_device or sum(end - start for start, end in self.spans)) / 1e9


@dataclass
class _Part:
    """A stretch of an op that nothing of ours interrupts."""

    start: int
    end: int
    timed: Timed
    kernels: list[Span] = field(default_factory=list)


class Timeline:
    def __init__(self, stopwatch: Stopwatch) -> None:
        ours: dict[int, list[Span]] = defaultdict(list)
        for start, end, thread in stopwatch.ours:
            ours[thread].append((start, end))
        self._ours = {thread: _Spans(spans) for thread, spans in ours.items()}
        self._parts: dict[int, list[_Part]] = {thread: [] for thread in ours}
        charged = [(charge, self._split(charge)) for charge in stopwatch.charges.values()]
        for parts in self._parts.values():
            parts.sort(key=lambda part: part.start)
        self.activities: list[tuple[Activity, Op | None]] = []
        for activity in stopwatch.activities:
            self._place(activity)
        for charge, parts in charged:
            _trim(parts, whole=charge.whole)
        self.ops = sorted((parts[0].timed for _, parts in charged if parts), key=lambda timed: timed.spans)
        shown = [(activity.start, activity.end) for activity, _ in self.activities]
        kept = _Spans([*shown, *(span for timed in self.ops for span in timed.spans)])
        spent = [(part.start, part.end) for parts in self._parts.values() for part in parts]
        spent += [(start, end) for start, end, _ in stopwatch.ours]
        self._cut = _Spans(span for start, end in spent for span in kept.outside(start, end))
        first = min([start for start, _ in shown] + [timed.spans[0][0] for timed in self.ops], default=0)
        self._origin = first - self._cut.before(first)

    def moment(self, stamp: int) -> int:
        """Nanoseconds from the start, had the run not been watched. Nothing that is shown gets shorter."""
        return stamp - self._cut.before(stamp) - self._origin

    def _split(self, charge: Charge) -> list[_Part]:
        timed = Timed(charge.op, charge.stretches[0].thread)
        parts = []
        for start, end, thread in charge.stretches:
            if thread in self._ours:
                more = [_Part(*span, timed) for span in self._ours[thread].outside(start, end)]
                self._parts[thread] += more
                parts += more
        return parts

    def _place(self, activity: Activity) -> None:
        start, end = (activity.launched,) * 2 if activity.stream else (activity.start, activity.end)
        threads = [thread for thread in self._ours if activity.thread in (thread, None)]
        communicates = activity.kind == "collective"  # we start none, and it may outlast its op
        part = next(filter(None, (self._part(thread, start) for thread in threads)), None)
        # A kernel that merely encloses our work goes too. The kernels inside it remain.
        mine = threads if part is None or not activity.stream else ()
        if not communicates and any(self._ours[thread].meets(start, end) for thread in mine):
            return
        self.activities.append((activity, part.timed.op if part else None))
        if part and activity.stream:
            part.timed.on_device += activity.end - activity.start
        elif part and not communicates:
            part.kernels.append((start, end))

    def _part(self, thread: int, moment: int) -> _Part | None:
        parts = self._parts[thread]
        count = bisect_right(parts, moment, key=lambda part: part.start)
        return parts[count - 1] if count and moment < parts[count - 1].end else None


def _trim(parts: list[_Part], *, whole: bool) -> None:
    """Before an op's first kernel and after its last lies the way from our code into torch, and back."""
    if not parts:
        return
    timed = parts[0].timed
    if whole or timed.op.collective or not any(part.kernels for part in parts):
        timed.spans = sorted((part.start, part.end) for part in parts)
    else:
        kernels = [part.kernels for part in parts if part.kernels]
        timed.spans = sorted((min(some)[0], max(end for _, end in some)) for some in kernels)
