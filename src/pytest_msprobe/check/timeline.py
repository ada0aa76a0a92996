"""Assign each kernel to its op, and cut the check's own overhead out of the time axis."""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import accumulate

from pytest_msprobe.trace.records import Op
from pytest_msprobe.trace.stopwatch import Activity, OpTimeSpans, Stopwatch

Span = tuple[int, int]  # a start and an end, in nanoseconds


class _SpanSet:
    """A union of time spans, kept sorted and disjoint."""

    def __init__(self, spans: Iterable[Span] = ()) -> None:
        self._starts: list[int] = []
        self._ends: list[int] = []
        for start, end in sorted(spans):
            if self._ends and start <= self._ends[-1]:
                self._ends[-1] = max(self._ends[-1], end)
            elif start < end:
                self._starts.append(start)
                self._ends.append(end)
        self._totals = [0, *accumulate(e - s for s, e in zip(self._starts, self._ends, strict=True))]

    def length_before(self, moment: int) -> int:
        """Return how much of the time up to ``moment`` the set covers."""
        count = bisect_right(self._starts, moment)
        if count == 0:
            return 0
        return self._totals[count] - max(self._ends[count - 1] - moment, 0)

    def overlaps(self, start: int, end: int) -> bool:
        """Whether the set covers any moment from ``start`` to ``end``, both included."""
        return self.length_before(end + 1) > self.length_before(start)

    def gaps_within(self, start: int, end: int) -> Iterator[Span]:
        """Yield the parts of a span that the set does not cover."""
        index = bisect_right(self._ends, start)
        while index < len(self._starts) and self._starts[index] < end:
            if start < self._starts[index]:
                yield start, self._starts[index]
            start = self._ends[index]
            index += 1
        if start < end:
            yield start, end


@dataclass
class TimedOp:
    """An op with the times at which it ran."""

    op: Op
    thread: int
    spans: list[Span] = field(default_factory=list)  # on the host
    on_device: int = 0  # the nanoseconds of its kernels on the device

    @property
    def seconds(self) -> float:
        """The op's time on the device, or on the host if it launched nothing there."""
        return (self.on_device or sum(end - start for start, end in self.spans)) / 1e9


@dataclass
class _Part:
    """A stretch of an op that no overhead interrupts, with the host kernels that began in it."""

    start: int
    end: int
    timed: TimedOp
    kernels: list[Span] = field(default_factory=list)


class Timeline:
    """The ops, kernels and collectives of a run, on a time axis that leaves out the check's overhead."""

    def __init__(self, stopwatch: Stopwatch) -> None:
        overhead: dict[int, list[Span]] = defaultdict(list)
        for start, end, thread in stopwatch.ours:
            overhead[thread].append((start, end))
        self._overhead = {thread: _SpanSet(spans) for thread, spans in overhead.items()}
        self._parts: dict[int, list[_Part]] = {thread: [] for thread in overhead}
        charged = [(charge, self._cut_out_overhead(charge)) for charge in stopwatch.charges.values()]
        for parts in self._parts.values():
            parts.sort(key=lambda part: part.start)
        self.activities: list[tuple[Activity, Op | None]] = []
        for activity in stopwatch.activities:
            self._assign_activity_to_op(activity)
        for charge, parts in charged:
            _set_spans(parts, whole=charge.whole)
        self.ops = sorted((parts[0].timed for _, parts in charged if parts), key=lambda timed: timed.spans)
        self._remove_overhead(stopwatch)

    def _remove_overhead(self, stopwatch: Stopwatch) -> None:
        """Find the time to cut out of the axis: what the check has spent while nothing shown was running."""
        shown = [(activity.start, activity.end) for activity, _ in self.activities]
        kept = _SpanSet([*shown, *(span for timed in self.ops for span in timed.spans)])
        spent = [(part.start, part.end) for parts in self._parts.values() for part in parts]
        spent += [(start, end) for start, end, _ in stopwatch.ours]
        self._removed = _SpanSet(span for start, end in spent for span in kept.gaps_within(start, end))
        first = min([start for start, _ in shown] + [timed.spans[0][0] for timed in self.ops], default=0)
        self._origin = first - self._removed.length_before(first)

    def moment(self, stamp: int) -> int:
        """Convert a clock reading to nanoseconds from the start of the run, as if it had not been watched.

        Nothing that is shown gets shorter.
        """
        return stamp - self._removed.length_before(stamp) - self._origin

    def _cut_out_overhead(self, charge: OpTimeSpans) -> list[_Part]:
        """Cut the overhead out of an op's time, and return the parts that remain."""
        timed = TimedOp(charge.op, charge.stretches[0].thread)
        parts = []
        for start, end, thread in charge.stretches:
            if thread in self._overhead:
                more = [_Part(*span, timed) for span in self._overhead[thread].gaps_within(start, end)]
                self._parts[thread] += more
                parts += more
        return parts

    def _assign_activity_to_op(self, activity: Activity) -> None:
        """Give a kernel or a collective to the op that started it, or drop it if it is the check's own."""
        if activity.stream:  # A kernel on a device belongs to what the host was doing at its launch.
            start = end = activity.launched
        else:
            start = activity.start
            end = activity.end
        threads = [thread for thread in self._overhead if activity.thread in (thread, None)]
        part = next(filter(None, (self._part_at(thread, start) for thread in threads)), None)
        # The check starts no collective of its own, and one may outlast the op that started it.
        communicates = activity.kind == "collective"
        launched_by_op = part is not None and bool(activity.stream)
        # A host kernel that merely encloses the check's work is dropped too. The kernels inside it remain.
        overlaps_overhead = any(self._overhead[thread].overlaps(start, end) for thread in threads)
        if overlaps_overhead and not communicates and not launched_by_op:
            return
        self.activities.append((activity, part.timed.op if part else None))
        if part and activity.stream:
            part.timed.on_device += activity.end - activity.start
        elif part and not communicates:
            part.kernels.append((start, end))

    def _part_at(self, thread: int, moment: int) -> _Part | None:
        """Return the part of an op that the thread was running at that moment, if any."""
        parts = self._parts[thread]
        count = bisect_right(parts, moment, key=lambda part: part.start)
        return parts[count - 1] if count and moment < parts[count - 1].end else None


def _set_spans(parts: list[_Part], *, whole: bool) -> None:
    """Set an op's spans from its parts, each trimmed to its kernels unless ``whole`` is set.

    The time before the first kernel and after the last is spent going from our code into torch, and back.
    """
    if not parts:
        return
    timed = parts[0].timed
    if whole or timed.op.collective or not any(part.kernels for part in parts):
        timed.spans = sorted((part.start, part.end) for part in parts)
    else:
        kernels = [part.kernels for part in parts if part.kernels]
        timed.spans = sorted((min(some)[0], max(end for _, end in some)) for some in kernels)
