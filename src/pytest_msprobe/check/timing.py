"""Time a check's ops, write its timeline, and put the times in its table."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from msgspec import structs

from pytest_msprobe.check import chrome_trace
from pytest_msprobe.check.timeline import Timeline
from pytest_msprobe.judge.verdict import Verdict
from pytest_msprobe.trace.builder import Builder
from pytest_msprobe.trace.records import Op
from pytest_msprobe.trace.stopwatch import Stopwatch


@dataclass(frozen=True)
class Timing:
    """Times one check. ``title`` heads its timeline, which is handed to ``write``."""

    title: str
    running: list[Stopwatch]  # the stopwatches of all the test's open checks
    write: Callable[[dict[str, Any]], None]

    @contextmanager
    def attached(self, builder: Builder) -> Iterator[None]:
        """Give the builder a stopwatch for the length of the block."""
        builder.stopwatch = stopwatch = Stopwatch(self.running)
        self.running.append(stopwatch)
        try:
            yield
        finally:
            self.running.remove(stopwatch)

    def conclude(self, builder: Builder, verdict: Verdict | None) -> None:
        """Write the timeline and add the times to the verdict, which a block that has raised may lack."""
        stopwatch = builder.stopwatch
        builder.stopwatch = None
        if stopwatch is None or not stopwatch.charges:
            return
        try:
            timeline = Timeline(stopwatch)
            self.write(chrome_trace.render(timeline, builder.trace.modules, self.title))
        except Exception as error:  # Timing must never fail a test.
            if verdict is not None:
                verdict.notes.append(f"timeline: there is none, because of {error!r}")
            return
        if verdict is None:
            return
        devices = {"", *(timed.op.device for timed in timeline.ops)}
        verdict.notes += [
            f"timeline: {note}" for note, device in stopwatch.notes.items() if device in devices
        ]
        _add_times_to_rows(verdict, timeline)


def _add_times_to_rows(verdict: Verdict, timeline: Timeline) -> None:
    """Give each op's row its time. A row that stands for several calls gets their mean."""
    times: dict[Hashable, list[float]] = defaultdict(list)
    for timed in timeline.ops:
        for key in (_call_key(timed.op), _call_site_key(timed.op)):
            times[key].append(timed.seconds)
    means = {key: fmean(seconds) for key, seconds in times.items()}
    for row in verdict.rows:
        if row.op.kind == "op" and row.status != "missing":
            key = _call_site_key(row.op) if row.calls > 1 else _call_key(row.op)
            row.op = structs.replace(row.op, time=means.get(key))


def _call_key(op: Op) -> Hashable:
    """Identify one call of an op."""
    return op.name, op.scope.step, op.scope.lane


def _call_site_key(op: Op) -> Hashable:
    """Identify all calls from one place, for which a shadow check has a single row."""
    return op.op, op.scope.module, op.phase, op.location
