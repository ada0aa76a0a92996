"""Write a timeline in the Trace Event Format, which Perfetto and Chrome read."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pytest_msprobe.check.timeline import Timeline

# Of slices with the same start and end, a module encloses an op, and an op encloses anything else.
_NESTING = {"module": 0, "op": 1}


@dataclass
class _Slice:
    """One bar of the timeline: a module, an op, a kernel or a collective. Times are in nanoseconds."""

    name: str
    kind: str
    start: int
    end: int
    details: dict[str, Any]


def render(timeline: Timeline, modules: Mapping[str, str], title: str) -> dict[str, Any]:
    """Return the timeline as a JSON document. ``modules`` gives the class of each module by its path."""
    events = [{"ph": "M", "name": "process_name", "pid": 1, "tid": 0, "args": {"name": title}}]
    rows = [
        (name, row)
        for name, slices in _sort_into_tracks(timeline, modules).items()
        for row in _lay_out_rows(slices)
    ]
    for number, (name, row) in enumerate(rows, 1):
        place = {"pid": 1, "tid": number}
        events.append({"ph": "M", "name": "thread_name", **place, "args": {"name": name}})
        for each in row:
            times = {"ts": each.start / 1000, "dur": (each.end - each.start) / 1000}
            events.append(
                {"ph": "X", "name": each.name, "cat": each.kind, **place, **times, "args": each.details}
            )
    return {"traceEvents": events, "displayTimeUnit": "ns"}


def _sort_into_tracks(timeline: Timeline, modules: Mapping[str, str]) -> dict[str, list[_Slice]]:
    """Sort the slices into tracks: one for each thread, one for each stream, and one for collectives.

    Threads are numbered in the order of their first op, so that the file holds no id from the machine.
    """
    threads: dict[int | None, str] = {}
    tracks: dict[str, list[_Slice]] = defaultdict(list)

    def track_of(thread: int | None) -> str:
        return threads.setdefault(thread, f"thread {len(threads)}")

    for timed in timeline.ops:
        op = timed.op
        start = timeline.moment(timed.spans[0][0])
        end = timeline.moment(timed.spans[-1][1])
        details = {
            "op": op.op,
            "module": op.scope.module,
            "call": op.scope.call,
            "phase": op.phase,
            "step": op.scope.step,
            "location": op.location,
            "time": timed.seconds,
        }
        tracks[track_of(timed.thread)].append(_Slice(op.name, "op", start, end, details))
    for ops in tracks.values():
        ops[:0] = _module_slices(ops, modules)
    for activity, owner in timeline.activities:
        if activity.stream:
            track = activity.stream
        elif activity.kind == "collective":
            track = "collectives"
        else:
            track = track_of(activity.thread)
        start = timeline.moment(activity.start)
        end = timeline.moment(activity.end)
        details = {"op": owner.name} if owner else {}
        tracks[track].append(_Slice(activity.name, activity.kind, start, end, details))
    return tracks


def _module_slices(ops: Sequence[_Slice], classes: Mapping[str, str]) -> list[_Slice]:
    """Return a slice for each call of a module, forward or backward.

    A call lasts as long as its ops and those of its children follow one another.
    """
    found: list[_Slice] = []
    running: dict[tuple[str, str, int], _Slice] = {}  # the slices around the last op, by path, phase and step
    for op in ops:
        module, call, phase, step = (op.details[key] for key in ("module", "call", "phase", "step"))
        earlier = running
        running = {}
        if call < 0:  # The op is outside every module.
            continue
        for path in _path_and_ancestors(module):
            if path not in classes:
                continue
            key = (path, phase, step)
            around = earlier.get(key)
            # A module's slice learns its call's number from the first op that is the module's own.
            if around is None or (path == module and around.details.setdefault("call", call) != call):
                name = path or classes[path]
                if phase == "backward":
                    name += ".backward"
                details = {"module": path, "class": classes[path], "phase": phase, "step": step}
                if path == module:
                    details["call"] = call
                around = _Slice(name, "module", op.start, op.end, details)
                found.append(around)
            around.end = max(around.end, op.end)
            running[key] = around
    return found


def _path_and_ancestors(module: str) -> Iterator[str]:
    """Yield the paths from the model itself, which is the empty one, down to the module."""
    parts = module.split(".") if module else []
    return (".".join(parts[:count]) for count in range(len(parts) + 1))


def _lay_out_rows(slices: Sequence[_Slice]) -> list[list[_Slice]]:
    """Lay a track's slices out in rows. Those of a row must nest, so one that would not gets a new row."""
    rows: list[tuple[list[_Slice], list[int]]] = []  # each with the ends of its slices that are still open
    for each in sorted(slices, key=lambda each: (each.start, -each.end, _NESTING.get(each.kind, 2))):
        for row, ends in rows:
            while ends and ends[-1] <= each.start:
                ends.pop()
            if not ends or each.end <= ends[-1]:
                row.append(each)
                ends.append(each.end)
                break
        else:
            rows.append(([each], [each.end]))
    return [row for row, _ in rows]
