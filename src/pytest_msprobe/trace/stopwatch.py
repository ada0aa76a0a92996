"""When each op ran, and when we did. The stretches between our own work are what ops are charged with."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from time import time_ns  # the clock of both torch.profiler and msPTI
from typing import NamedTuple

from pytest_msprobe.trace.records import Op


class Stretch(NamedTuple):
    start: int
    end: int
    thread: int


class Activity(NamedTuple):
    """What a profiler has seen."""

    name: str
    kind: str  # "kernel", "copy" or "collective"
    start: int
    end: int
    thread: int | None = None  # the one that ran or launched it, if that is known
    stream: str = ""  # on a device
    launched: int = 0  # a moment at which the host was at work on a device's activity


@dataclass
class Charge:
    op: Op
    stretches: list[Stretch] = field(default_factory=list)
    whole: bool = False  # it is the user's own code, whose time lies between the kernels too


class _Thread(threading.local):
    def __init__(self) -> None:
        self.id = threading.get_native_id()
        self.depth = 0
        self.resumed = time_ns()
        self.latest = Stretch(self.resumed, self.resumed, self.id)


class Stopwatch:
    def __init__(self, running: list[Stopwatch]) -> None:
        """``running`` is shared by the checks of a test, so that each leaves out the work of the others."""
        self._running = running
        self._thread = _Thread()
        self.nested = bool(running)
        self.ours: list[Stretch] = []
        self.charges: dict[int, Charge] = {}
        self.activities: list[Activity] = []
        self.notes: dict[str, str] = {}  # each with the device that it concerns, if only one
        self.wait: Callable[[], object] | None = None  # for a device whose kernels are placed by time alone
        self._held: dict[Hashable, list[Stretch]] = {}

    def __enter__(self) -> None:
        """Around work of our own. It adds no frame, since the stack tells who has launched a collective."""
        thread = self._thread
        thread.depth += 1
        if thread.depth == 1:
            thread.latest = Stretch(thread.resumed, self._now(), thread.id)

    def __exit__(self, *_: object) -> None:
        thread = self._thread
        thread.depth -= 1
        if not thread.depth:
            thread.resumed = self._now()
            for stopwatch in self._running:
                stopwatch.ours.append(Stretch(thread.latest.end, thread.resumed, thread.id))

    @property
    def busy(self) -> bool:
        return self._thread.depth > 0

    def _now(self) -> int:
        if self.wait is not None:
            try:
                self.wait()
            except Exception as error:
                self.wait = None
                self.failed("waiting for the device", error)
        return time_ns()

    def charge(self, op: Op, *, whole: bool = False) -> None:
        """With the stretch that our present work has ended."""
        self.charges.setdefault(id(op), Charge(op, whole=whole)).stretches.append(self._thread.latest)

    def hold(self, forward: Op) -> None:
        """The same for the backward op of a call, which has no record until it is over."""
        self._held.setdefault(forward.name, []).append(self._thread.latest)

    def release(self, backward: Op) -> None:
        if held := self._held.pop(backward.name.rpartition(".backward")[0], None):
            self.charges[id(backward)] = Charge(backward, held)

    def forget(self) -> None:
        """What is still held belongs to no record."""
        self._held.clear()

    def failed(self, what: str, error: Exception, device: str = "") -> None:
        self.notes[f"{what} failed ({type(error).__name__}), so times are the host's alone"] = device

    @contextmanager
    def profiling(
        self, what: str, profiler: AbstractContextManager[object], device: str = ""
    ) -> Iterator[None]:
        """Times never fail a test. A process has one profiler, and the outermost check gets it."""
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
