"""Time the ops of a run, leaving out the plugin's own work.

The recorder wraps its own work in ``with stopwatch:``. The time between two such blocks is the model's, and
is charged to the op that ran then. All times are in nanoseconds.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from time import time_ns  # the clock of both torch.profiler and msPTI
from typing import NamedTuple

from pytest_msprobe.trace.records import Op


class TimeSpan(NamedTuple):
    """A span of time on one thread."""

    start: int
    end: int
    thread: int


class Activity(NamedTuple):
    """A kernel, copy or collective that a profiler has seen."""

    name: str
    kind: str  # "kernel", "copy" or "collective"
    start: int
    end: int
    thread: int | None = None  # the one that ran or launched it, if that is known
    stream: str = ""  # on a device
    launched: int = 0  # for an activity on a device, a time at which the host was launching it


@dataclass
class OpTimeSpans:
    """An op, and the spans of time that are attributed to it."""

    op: Op
    stretches: list[TimeSpan] = field(default_factory=list)
    whole: bool = False  # whether the time between its kernels counts too, as it does for the user's code


class _ThreadState(threading.local):
    """The stopwatch's state on one thread."""

    def __init__(self) -> None:
        self.id = threading.get_native_id()
        self.depth = 0  # how many ``with stopwatch`` blocks are open
        self.resumed = time_ns()  # when our own work last ended
        # The model's latest span of time, which ended when our current work began.
        self.latest = TimeSpan(self.resumed, self.resumed, self.id)


class Stopwatch:
    """Collects the times of one check: the ops', our own, and those that a profiler reports.

    ``running`` lists the stopwatches of a test's open checks, so that each can leave out the others' work.
    """

    def __init__(self, running: list[Stopwatch]) -> None:
        self._running = running
        self._thread = _ThreadState()
        self.nested = bool(running)
        self.ours: list[TimeSpan] = []  # the plugin's own work
        self.charges: dict[int, OpTimeSpans] = {}  # by the op's id()
        self.activities: list[Activity] = []
        self.notes: dict[str, str] = {}  # maps each note to the one device that it concerns, or to ""
        # Waits for the device. It is set where only their times tell which op launched which kernels.
        self.wait: Callable[[], object] | None = None
        self._held: dict[Hashable, list[TimeSpan]] = {}

    def __enter__(self) -> None:
        """Begin work of our own.

        This is a context manager and not a wrapper, so that it adds no frame: the call stack is used to tell
        who has launched a collective.
        """
        thread = self._thread
        thread.depth += 1
        if thread.depth == 1:
            thread.latest = TimeSpan(thread.resumed, self._time_after_device_wait(), thread.id)

    def __exit__(self, *_: object) -> None:
        thread = self._thread
        thread.depth -= 1
        if not thread.depth:
            thread.resumed = self._time_after_device_wait()
            for stopwatch in self._running:
                stopwatch.ours.append(TimeSpan(thread.latest.end, thread.resumed, thread.id))

    @property
    def busy(self) -> bool:
        """Whether this thread is doing the plugin's own work."""
        return self._thread.depth > 0

    def _time_after_device_wait(self) -> int:
        """Return the time, after waiting for the device if that is needed."""
        if self.wait is not None:
            try:
                self.wait()
            except Exception as error:
                self.wait = None
                self.failed("waiting for the device", error)
        return time_ns()

    def charge(self, op: Op, *, whole: bool = False) -> None:
        """Attribute to an op the span of time that ended when our current work began."""
        self.charges.setdefault(id(op), OpTimeSpans(op, whole=whole)).stretches.append(self._thread.latest)

    def hold(self, forward: Op) -> None:
        """Keep that same span for the backward op of this call, which has no record until it is over."""
        self._held.setdefault(forward.name, []).append(self._thread.latest)

    def release(self, backward: Op) -> None:
        """Attribute to a backward op the spans that ``hold`` has kept for it."""
        if held := self._held.pop(backward.name.rpartition(".backward")[0], None):
            self.charges[id(backward)] = OpTimeSpans(backward, held)

    def forget(self) -> None:
        """Drop the spans that ``hold`` has kept and no backward op has claimed."""
        self._held.clear()

    def failed(self, what: str, error: Exception, device: str = "") -> None:
        """Note that some part of timing has raised an error. The test goes on without it."""
        self.notes[f"{what} failed ({type(error).__name__}), so times are the host's alone"] = device

    @contextmanager
    def profiling(
        self, what: str, profiler: AbstractContextManager[object], device: str = ""
    ) -> Iterator[None]:
        """Run a profiler around the block. Its errors become notes, since timing never fails a test.

        A process can run only one profiler, and the outermost check gets it.
        """
        started = False
        try:
            if self.nested:
                self.notes["the enclosing check has the profiler, so times are the host's alone"] = device
            else:
                profiler.__enter__()
                started = True
        except Exception as error:
            self.failed(what, error, device)
        try:
            yield
        finally:
            try:
                if started:
                    profiler.__exit__(None, None, None)
            except Exception as error:
                self.failed(what, error, device)
