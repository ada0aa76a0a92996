"""The timeline of a check, and the times in its table."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from msgspec.structs import replace

from pytest_msprobe.check import chrome_trace
from pytest_msprobe.check.timeline import Timeline
from pytest_msprobe.judge.verdict import Verdict
from pytest_msprobe.trace.builder import Builder
from pytest_msprobe.trace.records import Op
from pytest_msprobe.trace.stopwatch import Stopwatch


@dataclass(frozen=True)
class Timing:
    title: str
    running: list[Stopwatch]  # those of the test's open checks
    write: Callable[[dict[str, Any]], None]

    @contextmanager
    def attached(self, builder: Builder) -> Iterator[None]:
        builder.stopwatch = stopwatch = Stopwatch(self.running)
        self.running.append(stopwatch)
        try:
            yield
        finally:
            self.running.remove(stopwatch)

    def conclude(self, builder: Builder, verdict: Verdict | None) -> None:
        """A block that has raised has no verdict, but still a timeline."""
        stopwatch = builder.stopwatch
        builder.stopwatch = None
        if stopwatch is None or not stopwatch.charges:
            return
        try:
            timeline = Timeline(stopwatch)
            self.write(chrome_trace.render(timeline, builder.trace.modules, self.title))
        except Exception as error:  # times never fail a test
            if verdict is not None:
                verdict.notes.append(f"timeline: there is none, because of {error!r}")
            return
        if verdict is None:
            return
        devices = {"", *(timed.op.device for timed in timeline.ops)}
        verdict.notes += [
            f"timeline: {note}" for note, device in stopwatch.notes.items() if device in devices
        ]
        times: dict[Hashable, list[float]] = defaultdict(list)
        for timed in timeline.ops:
            for key in (_call(timed.op), _place(timed.op)):
                times[key].append(timed.seconds)
        means = {key: fmean(some) for key, some in times.items()}
        for row in verdict.rows:
            if row.op.kind == "op" and row.status != "missing":
                row.op = replace(row.op, time=means.get(_place(row.op) if row.calls > 1 else _call(row.op)))


def _call(op: Op) -> Hashable:
    return op.name, op.scope.step, op.scope.lane


def _place(op: Op) -> Hashable:
    """A shadow check has one row for all the calls from here."""
    return op.op, op.scope.module, op.phase, op.location
