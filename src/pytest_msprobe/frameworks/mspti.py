"""Kernels and collectives on Ascend, from msPTI's monitors. They serve either framework.

A monitor returns its failures, hands over its records when it stops, and does not say which call launched
a kernel. So the stopwatch waits for the device, and a kernel belongs to the op during which it ran.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from pytest_msprobe.trace.stopwatch import Activity, Stopwatch

# A stop flushes every kind, but only the last one has the device's queue emptied first. Kernels stop last.
_MONITORS = {"KernelMonitor": "kernel", "CommunicationMonitor": "collective"}


def time_npu_activity(stopwatch: Stopwatch, wait: Callable[[], object]) -> AbstractContextManager[None]:
    """Time the npu's kernels and collectives during a block. ``wait`` waits for the device."""
    stopwatch.wait = wait
    return stopwatch.profiling("msPTI", _run_available_monitors(stopwatch), "npu")


@contextmanager
def _run_available_monitors(stopwatch: Stopwatch) -> Iterator[None]:
    """Run each monitor that this release of msPTI has."""
    try:
        mspti = importlib.import_module("mspti")
    except ImportError:
        stopwatch.notes["mspti cannot be imported, so times are the host's alone. It comes with CANN"] = "npu"
        mspti = None
    with ExitStack() as stack:
        for name, kind in _MONITORS.items():
            if hasattr(mspti, name):
                stack.enter_context(_run_monitor(stopwatch, getattr(mspti, name)(), kind))
        yield


@contextmanager
def _run_monitor(stopwatch: Stopwatch, monitor: Any, kind: str) -> Iterator[None]:
    """Run one monitor, and add its records to the stopwatch."""

    def add_activity(record: Any) -> None:
        stream = f"npu:{record.device_id} stream {record.stream_id}"
        middle = (record.start + record.end) // 2
        if 0 < record.start <= record.end:
            activity = Activity(
                record.name, kind, record.start, record.end, thread=None, stream=stream, launched=middle
            )
            stopwatch.activities.append(activity)

    started = monitor.start(add_activity)
    try:
        yield
    finally:
        stopped = monitor.stop()  # msPTI counts the starts that fail too
        failures = [result for result in (started, stopped) if result.value]
        if failures:
            note = f"msPTI returned {failures[0].name}, so the npu's {kind}s may be missing"
            stopwatch.notes[note] = "npu"
