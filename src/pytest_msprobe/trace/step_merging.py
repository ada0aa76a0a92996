"""Merge several steps into one, and renumber their ops as if they had been recorded in one step."""

from __future__ import annotations

import dataclasses
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Mapping

from msgspec import structs

from pytest_msprobe.errors import MsprobeError
from pytest_msprobe.trace.history import COUNTED_BY_UPDATES, FIRST_FORMAT_WITH_UPDATES
from pytest_msprobe.trace.records import Op, Trace

_CALL_NAME = re.compile(r"(.*?)(?:#(\d+))?(\.backward\b.*)?", re.DOTALL)
_RECORD_NAME = re.compile(r"(.*?)(?:#(\d+))?()", re.DOTALL)
_TASK_LANE = re.compile(r"^task(\d+)")
_INPUT_GRADIENT = re.compile(r"^input(\d+)(?=\.grad$)")


def _split_name(name: str, kind: str) -> tuple[str, int, str]:
    """Split a name such as ``fc/linear#2.backward`` into its base, its number and its backward suffix."""
    parts = (_CALL_NAME if kind == "op" else _RECORD_NAME).fullmatch(name)
    assert parts is not None
    return parts[1], int(parts[2] or 0), parts[3] or ""


def _append_call_number(base: str, number: int) -> str:
    return f"{base}#{number}" if number else base


class StepMerger:
    """Renames and moves the ops of later steps, so that they continue the first step."""

    def __init__(self, first_step: int) -> None:
        self._first_step = first_step
        # For each step, the sum of ``Builder.counts`` over all the steps before it.
        self._counts_before = {first_step: Counter[Hashable]()}

    def step_ended(self, step: int, counts: Mapping[Hashable, int]) -> None:
        self._counts_before[step + 1] = self._counts_before[step] + Counter(counts)

    def renamed(self, name: str, step: int, lane: str = "", kind: str = "op") -> str:
        """Return the name that an op would have if the earlier steps were part of its own."""
        base, number, rest = _split_name(name, kind)
        return _append_call_number(base, number + self._counts_before[step]["name", lane, base]) + rest

    def merge(self, ops: list[Op], step_end_records: Collection[int], unwanted: set[int]) -> None:
        """Move the ops to the first step, in place.

        ``step_end_records`` holds the indexes of the state records that were made at the end of a step. A
        single step records a changed tensor once, as it was left, so the earlier records are added to
        ``unwanted``.
        """
        states = [
            (index, op, _split_name(op.name, op.kind)[0])
            for index, op in enumerate(ops)
            if op.kind == "state"
        ]
        last = {base: index for index, _, base in states}
        counts = Counter[str]()
        for index, op, base in states:
            if index in step_end_records and (last[base] != index or base.endswith(".grad.final")):
                unwanted.add(index)
            elif index not in unwanted:
                op.name = _append_call_number(base, counts[base])
                counts[base] += 1
        numbered_in = [(op if op.forward is None else ops[op.forward]).scope.step for op in ops]
        for op, step in zip(ops, numbered_in, strict=True):
            self._move_op_to_merged_step(op, step)

    def _move_op_to_merged_step(self, op: Op, numbered_in: int) -> None:
        """Move one op. ``numbered_in`` is the step in which it, or its forward op, got its number."""
        scope = op.scope
        old_name = op.name
        earlier = self._counts_before[numbered_in]
        if _TASK_LANE.match(scope.lane):  # each task counts for itself
            lane = _TASK_LANE.sub(lambda found: f"task{int(found[1]) + earlier['task', '']}", scope.lane)
            op.scope = structs.replace(scope, step=self._first_step, lane=lane)
            return
        if op.kind == "gradient":
            op.name = _INPUT_GRADIENT.sub(
                lambda found: f"input{int(found[1]) + earlier[('input',)]}", op.name
            )
        if op.kind != "state":
            op.name = self.renamed(op.name, numbered_in, scope.lane, op.kind)
        call = scope.call + earlier["module", scope.lane, scope.module] if scope.call >= 0 else scope.call
        op.scope = structs.replace(scope, step=self._first_step, call=call)
        if op.collective and op.collective.key == f"{old_name}@{scope.step}":
            op.collective = structs.replace(op.collective, key=f"{op.name}@{self._first_step}")


def drop_ops(ops: list[Op], unwanted: Collection[int]) -> list[Op]:
    """Return the ops but for those with the given indexes, and update each ``Op.forward`` to match."""
    kept: list[Op] = []
    places: dict[int | None, int] = {}
    for index, op in enumerate(ops):
        if index not in unwanted:
            op.forward = places.get(op.forward)
            places[index] = len(kept)
            kept.append(op)
    return kept


def merge_steps_to_match(trace: Trace, other: Trace) -> Trace:
    """Return a stored trace with its steps merged into one, if that is needed to compare it with ``other``.

    It is needed if updates ended its steps, and the other is of a format in which only ``step()`` does.
    """
    if not trace.options.get(COUNTED_BY_UPDATES) or other.version >= FIRST_FORMAT_WITH_UPDATES:
        return trace
    if any(op.scope.step > other.first_step for op in other.ops):  # The other's program has called step().
        return trace
    if any(trace.options.get(key) for key in ("steps", "micro_batches", "tokens")):
        raise MsprobeError(
            "One side counts each update as a step, and the other, of an older format, has them all in one, "
            "so steps=, micro_batches= and tokens= chose other ops. Record the older one again."
        )
    ops = [structs.replace(op) for op in trace.ops]  # Merging changes the ops, so it gets copies.
    end_records: dict[int, list[int]] = defaultdict(list)  # by step, the state records after its last op
    for index, op in enumerate(ops):
        if op.kind == "state":
            end_records[op.scope.step].append(index)
        else:
            end_records[op.scope.step] = []
    last_step = max(end_records, default=trace.first_step)
    counts = _recover_counts(ops)
    merger = StepMerger(trace.first_step)
    for step in range(trace.first_step, last_step):
        merger.step_ended(step, counts[step])
    inner_ends = {index for step, records in end_records.items() if step < last_step for index in records}
    unwanted = set[int]()
    merger.merge(ops, inner_ends, unwanted)
    return dataclasses.replace(trace, ops=drop_ops(ops, unwanted), history=None, version=other.version)


def _recover_counts(ops: list[Op]) -> dict[int, Counter[Hashable]]:
    """Work out from the ops' names and scopes what ``Builder.counts`` held at the end of each step."""
    counts: dict[int, Counter[Hashable]] = defaultdict(Counter)
    for op in ops:
        if op.kind == "op" and op.phase != "forward":
            continue
        scope = op.scope
        base, number, _ = _split_name(op.name, op.kind)
        task = _TASK_LANE.match(scope.lane)
        seen: dict[Hashable, int] = {
            ("name", scope.lane, base): number + 1,
            ("module", scope.lane, scope.module): scope.call + 1,
            ("task", ""): int(task[1]) + 1 if task else 0,
        }
        for key, count in seen.items():
            counts[scope.step][key] = max(counts[scope.step][key], count)
    return counts
