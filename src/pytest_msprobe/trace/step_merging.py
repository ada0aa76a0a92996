"""Make one step of the steps that updates have ended, with the names that its ops would have had."""

from __future__ import annotations

import dataclasses
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Mapping

from msgspec.structs import replace

from pytest_msprobe.errors import MsprobeError
from pytest_msprobe.trace.history import COUNTED, FINDS_OPTIMIZERS
from pytest_msprobe.trace.records import Op, Trace

_CALL = re.compile(r"(.*?)(?:#(\d+))?(\.backward\b.*)?", re.DOTALL)
_RECORD = re.compile(r"(.*?)(?:#(\d+))?()", re.DOTALL)
_TASK = re.compile(r"^task(\d+)")
_INPUT = re.compile(r"^input(\d+)(?=\.grad$)")


def _split(name: str, kind: str) -> tuple[str, int, str]:
    """What the builder counts, the count, and what a backward op adds to that."""
    parts = (_CALL if kind == "op" else _RECORD).fullmatch(name)
    assert parts is not None
    return parts[1], int(parts[2] or 0), parts[3] or ""


def _numbered(base: str, number: int) -> str:
    return f"{base}#{number}" if number else base


class Merger:
    def __init__(self, first_step: int) -> None:
        self._first = first_step
        self._earlier = {first_step: Counter[Hashable]()}  # by step, the builder's counts in all before it

    def step_ended(self, step: int, counts: Mapping[Hashable, int]) -> None:
        self._earlier[step + 1] = self._earlier[step] + Counter(counts)

    def renamed(self, name: str, step: int, lane: str = "", kind: str = "op") -> str:
        """The name that it would have if the earlier steps were part of its own."""
        base, number, rest = _split(name, kind)
        return _numbered(base, number + self._earlier[step]["name", lane, base]) + rest

    def merge(self, ops: list[Op], interim: Collection[int], unwanted: set[int]) -> None:
        """Move the ops to the first step. ``interim`` holds the records that the end of a step has made.

        One step records a changed tensor once, as it was left, so the earlier records become ``unwanted``.
        """
        states = [
            (index, op, _split(op.name, op.kind)[0]) for index, op in enumerate(ops) if op.kind == "state"
        ]
        last = {base: index for index, _, base in states}
        counts = Counter[str]()
        for index, op, base in states:
            if index in interim and (last[base] != index or base.endswith(".grad.final")):
                unwanted.add(index)
            elif index not in unwanted:
                op.name = _numbered(base, counts[base])
                counts[base] += 1
        made_in = [(op if op.forward is None else ops[op.forward]).scope.step for op in ops]
        for op, step in zip(ops, made_in, strict=True):
            self._move(op, step)

    def _move(self, op: Op, made_in: int) -> None:
        """``made_in`` is the step in which the op, or its forward op, got its number."""
        scope = op.scope
        old_name = op.name
        earlier = self._earlier[made_in]
        if _TASK.match(scope.lane):  # each task counts for itself
            lane = _TASK.sub(lambda found: f"task{int(found[1]) + earlier['task', '']}", scope.lane)
            op.scope = replace(scope, step=self._first, lane=lane)
            return
        if op.kind == "gradient":
            op.name = _INPUT.sub(lambda found: f"input{int(found[1]) + earlier[('input',)]}", op.name)
        if op.kind != "state":
            op.name = self.renamed(op.name, made_in, scope.lane, op.kind)
        call = scope.call + earlier["module", scope.lane, scope.module] if scope.call >= 0 else scope.call
        op.scope = replace(scope, step=self._first, call=call)
        if op.collective and op.collective.key == f"{old_name}@{scope.step}":
            op.collective = replace(op.collective, key=f"{op.name}@{self._first}")


def without(ops: list[Op], unwanted: Collection[int]) -> list[Op]:
    """The other ops, each backward op pointing at the new place of its forward op."""
    kept: list[Op] = []
    places: dict[int | None, int] = {}
    for index, op in enumerate(ops):
        if index not in unwanted:
            op.forward = places.get(op.forward)
            places[index] = len(kept)
            kept.append(op)
    return kept


def counted_like(trace: Trace, other: Trace) -> Trace:
    """A stored trace as one step, if updates ended its steps and the other's format knows no such thing."""
    if not trace.options.get(COUNTED) or other.version >= FINDS_OPTIMIZERS:
        return trace
    if any(op.scope.step > other.first_step for op in other.ops):  # its program has called step()
        return trace
    if any(trace.options.get(key) for key in ("steps", "micro_batches", "tokens")):
        raise MsprobeError(
            "One side counts each update as a step, and the other, of an older format, has them all in one, "
            "so steps=, micro_batches= and tokens= chose other ops. Record the older one again."
        )
    ops = [replace(op) for op in trace.ops]
    counts: dict[int, Counter[Hashable]] = defaultdict(Counter)
    ends: dict[int, list[int]] = defaultdict(list)  # by step, the records of state after its last op
    for index, op in enumerate(ops):
        scope = op.scope
        (base, number, _) = _split(op.name, op.kind)
        task = _TASK.match(scope.lane)
        seen: dict[Hashable, int] = {
            ("name", scope.lane, base): number + 1,
            ("module", scope.lane, scope.module): scope.call + 1,
            ("task", ""): int(task[1]) + 1 if task else 0,
        }
        for key, count in seen.items() if op.phase == "forward" or op.kind != "op" else ():
            counts[scope.step][key] = max(counts[scope.step][key], count)
        ends[scope.step] = [*ends[scope.step], index] if op.kind == "state" else []
    merger = Merger(trace.first_step)
    last = max(ends, default=trace.first_step)
    unwanted = set[int]()
    for step in range(trace.first_step, last):
        merger.step_ended(step, counts[step])
    merger.merge(ops, {index for step, own in ends.items() if step < last for index in own}, unwanted)
    return dataclasses.replace(trace, ops=without(ops, unwanted), course=None, version=other.version)
