"""Make one trace of the parts that were recorded one after another, or take some steps out of one."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Hashable, Sequence

from msgspec import structs

from pytest_msprobe.trace.ranges import Ranges
from pytest_msprobe.trace.records import EXTERNAL, Array, Op, Summary, Trace


def join_traces(parts: Sequence[tuple[int, Trace]]) -> Trace:
    """Return one trace that holds all the parts. Each part comes with the number of its first step."""
    first = parts[0][1]
    if len(parts) == 1 and not parts[0][0]:
        return first

    def find_tensor_in_parts(summary: Summary, dtype: str) -> Array | None:
        found = (part.tensor(summary, dtype) for _, part in parts)
        return next((array for array in found if array is not None), None)

    whole = Trace(
        options=first.options | {"steps": "joined"},
        environment=first.environment,
        tensor=find_tensor_in_parts,
    )
    made: dict[Hashable, int] = {}
    parts_in_step: Counter[int] = Counter()
    for step, part in parts:
        new_indexes = _add_values(whole, part, made, later=step > 0)
        start = len(whole.ops)
        lane = (
            f"part{parts_in_step[step]}." if parts_in_step[step] else ""
        )  # Each part numbers its ops from 0.
        parts_in_step[step] += 1
        whole.modules |= part.modules
        for op in part.ops:
            inputs = {slot: new_indexes[value] for slot, value in op.inputs.items()}
            outputs = {slot: new_indexes[value] for slot, value in op.outputs.items()}
            scope = structs.replace(op.scope, step=step + op.scope.step, lane=lane + op.scope.lane)
            forward = None if op.forward is None else start + op.forward
            op = structs.replace(op, scope=scope, inputs=inputs, outputs=outputs, forward=forward)
            if op.collective:
                op.collective = structs.replace(op.collective, key=f"{op.collective.key}/{step}/{lane}")
            whole.append(op)
    return whole


def only_steps(trace: Trace, steps: Ranges) -> Trace:
    """Return a trace with only these steps' ops. Values that other steps have made become unwatched."""
    kept = [index for index, op in enumerate(trace.ops) if op.scope.step in steps]
    new_indexes: dict[int | None, int] = {old: new for new, old in enumerate(kept)}
    ops = [structs.replace(trace.ops[old], forward=new_indexes.get(trace.ops[old].forward)) for old in kept]
    unwatched = _computed_values([op for op in trace.ops if op.scope.step not in steps]) - _computed_values(
        ops
    )
    values = [
        structs.replace(value, origin="unwatched") if index in unwatched else value
        for index, value in enumerate(trace.values)
    ]
    options = trace.options | {"steps": str(steps)}
    return dataclasses.replace(trace, ops=ops, values=values, options=options, history=None)


def _computed_values(ops: list[Op]) -> set[int]:
    return {value for op in ops if op.kind == "op" for value in op.outputs.values()}


def _optimizer_state(part: Trace) -> set[int]:
    """Return the inputs that are first used after the last backward op, which are the optimizer's."""
    end = max((index for index, op in enumerate(part.ops) if op.phase == "backward"), default=len(part.ops))
    early = {value for op in part.ops[:end] for value in op.inputs.values()}
    late = {value for op in part.ops[end:] for value in op.inputs.values()}
    return {value for value in late - early if part.values[value].origin == "input"}


def _add_values(whole: Trace, part: Trace, made: dict[Hashable, int], *, later: bool) -> list[int]:
    """Add a part's values to the joined trace, and return their indexes there.

    ``made`` holds the results of earlier parts by their content, and is updated. An input with the same
    content is such a result. In a ``later`` step than the first, weights and optimizer state count as
    unwatched, since training has moved them.
    """
    new_indexes: list[int] = []
    new: dict[Hashable, int] = {}
    state = _optimizer_state(part) if later else set()
    for index, value in enumerate(part.values):
        if value.origin in EXTERNAL and value.content in made:
            new_indexes.append(made[value.content])
            continue
        trained = later and (value.origin in ("parameter", "buffer") or index in state)
        origin = "unwatched" if trained else value.origin
        parents = tuple(new_indexes[parent] for parent in value.parents)
        new_indexes.append(whole.add(structs.replace(value, origin=origin, parents=parents)))
        if value.content and value.origin not in EXTERNAL and value.summary and value.summary.norm:
            new[value.content] = new_indexes[-1]
    made |= new
    return new_indexes
