"""A timeline in the Trace Event Format, which Perfetto and Chrome read."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pytest_msprobe.check.timeline import Timeline

_DEPTH = {"module": 0, "op": 1}


@dataclass
class _Slice:
    name: str
    kind: str
    start: int
    end: int
    facts: dict[str, Any]


def render(timeline: Timeline, modules: Mapping[str, str], title: str) -> dict[str, Any]:
    """Threads are numbered in the order of their first op, so nothing tells of the machine."""
    threads: dict[int | None, str] = {}
    tracks: dict[str, list[_Slice]] = defaultdict(list)

    def track(thread: int | None) -> str:
        return threads.setdefault(thread, f"thread {len(threads)}")

    for timed in timeline.ops:
        op = timed.op
        start = timeline.moment(timed.spans[0][0])
        end = timeline.moment(timed.spans[-1][1])
        facts = {"op": op.op, "module": op.scope.module, "call": op.scope.call, "phase": op.phase}
        facts |= {"step": op.scope.step, "location": op.location, "time": timed.seconds}
        tracks[track(timed.thread)].append(_Slice(op.name, "op", start, end, facts))
    for ops in tracks.values():
        ops[:0] = _modules(ops, modules)
    for activity, owner in timeline.activities:
        apart = "collectives" if activity.kind == "collective" else ""
        start = timeline.moment(activity.start)
        end = timeline.moment(activity.end)
        tracks[activity.stream or apart or track(activity.thread)].append(
            _Slice(activity.name, activity.kind, start, end, {"op": owner.name} if owner else {})
        )
    events = [{"ph": "M", "name": "process_name", "pid": 1, "tid": 0, "args": {"name": title}}]
    rows = [(name, row) for name, slices in tracks.items() for row in _rows(slices)]
    for number, (name, row) in enumerate(rows, 1):
        place = {"pid": 1, "tid": number}
        events.append({"ph": "M", "name": "thread_name", **place, "args": {"name": name}})
        for each in row:
            times = {"ts": each.start / 1000, "dur": (each.end - each.start) / 1000}
            events.append(
                {"ph": "X", "name": each.name, "cat": each.kind, **place, **times, "args": each.facts}
            )
    return {"traceEvents": events, "displayTimeUnit": "ns"}


def _modules(ops: Sequence[_Slice], kinds: Mapping[str, str]) -> list[_Slice]:
    """A module lasts while its ops and those of its children follow one another, backward too."""
    found: list[_Slice] = []
    running: dict[tuple[str, str, int], _Slice] = {}
    for op in ops:
        module, call, phase, step = (op.facts[key] for key in ("module", "call", "phase", "step"))
        earlier = running
        running = {}
        for path in _paths(module) if call >= 0 else ():
            around = earlier.get(key := (path, phase, step))
            if around is None or (path == module and around.facts.setdefault("call", call) != call):
                if path not in kinds:
                    continue
                name = (path or kinds[path]) + ".backward" * (phase == "backward")
                facts = {"module": path, "class": kinds[path], "phase": phase, "step": step}
                around = _Slice(
                    name, "module", op.start, op.end, facts | ({"call": call} if path == module else {})
                )
                found.append(around)
            around.end = max(around.end, op.end)
            running[key] = around
    return found


def _paths(module: str) -> Iterator[str]:
    parts = module.split(".") if module else []
    return (".".join(parts[:count]) for count in range(len(parts) + 1))


def _rows(slices: Sequence[_Slice]) -> list[list[_Slice]]:
    """The slices of one row must nest. One that would not gets a further row."""
    rows: list[tuple[list[_Slice], list[int]]] = []
    for each in sorted(slices, key=lambda each: (each.start, -each.end, _DEPTH.get(each.kind, 2))):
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
