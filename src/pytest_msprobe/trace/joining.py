"""Make one trace of the parts that were recorded one after another, or take some steps out of one."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Hashable, Sequence

from msgspec.structs import replace

from pytest_msprobe.trace.ranges import Ranges
from pytest_msprobe.trace.records import EXTERNAL, Array, Summary, Trace


def joined(parts: Sequence[tuple[int, Trace]]) -> Trace:
    """Each part comes with the number of its first step."""
    first = parts[0][1]
    if len(parts) == 1 and not parts[0][0]:
        return first

    def tensor(summary: Summary, dtype: str) -> Array | None:
        found = (part.tensor(summary, dtype) for _, part in parts)
        return next((array for array in found if array is not None), None)

    whole = Trace(options=first.options | {"steps": "joined"}, environment=first.environment, tensor=tensor)
    made: dict[Hashable, int] = {}
    earlier: Counter[int] = Counter()
    for step, part in parts:
        places = _add_values(whole, part, made, later=step > 0)
        start = len(whole.ops)
        lane = f"part{earlier[step]}." if earlier[step] else ""  # each part counts its names from 0
        earlier[step] += 1
        whole.modules |= part.modules
        for op in part.ops:
            inputs, outputs = (
                {slot: places[v] for slot, v in side.items()} for side in (op.inputs, op.outputs)
            )
            scope = replace(op.scope, step=step + op.scope.step, lane=lane + op.scope.lane)
            forward = None if op.forward is None else start + op.forward
            op = replace(op, scope=scope, inputs=inputs, outputs=outputs, forward=forward)
            if op.collective:
                op.collective = replace(op.collective, key=f"{op.collective.key}/{step}/{lane}")
            whole.append(op)
    return whole


def only_steps(trace: Trace, steps: Ranges) -> Trace:
    """What the other steps have made counts as unwatched."""
    places = {
        old: new for new, old in enumerate(i for i, op in enumerate(trace.ops) if op.scope.step in steps)
    }
    ops = [
        replace(op := trace.ops[index], forward=places.get(-1 if op.forward is None else op.forward))
        for index in places
    ]
    others = {
        v for op in trace.ops if op.scope.step not in steps and op.kind == "op" for v in op.outputs.values()
    }
    others -= {value for op in ops if op.kind == "op" for value in op.outputs.values()}
    values = [
        replace(v, origin="unwatched") if index in others else v for index, v in enumerate(trace.values)
    ]
    options = trace.options | {"steps": str(steps)}
    return dataclasses.replace(trace, ops=ops, values=values, options=options, course=None)


def _optimizer_state(part: Trace) -> set[int]:
    """What comes from outside only once the last backward pass is over."""
    end = max((index for index, op in enumerate(part.ops) if op.phase == "backward"), default=len(part.ops))
    early, late = ({v for op in ops for v in op.inputs.values()} for ops in (part.ops[:end], part.ops[end:]))
    return {value for value in late - early if part.values[value].origin == "input"}


def _add_values(whole: Trace, part: Trace, made: dict[Hashable, int], *, later: bool) -> list[int]:
    """What a part takes from outside is an earlier part's result, or a weight that training has moved."""
    places: list[int] = []
    new: dict[Hashable, int] = {}
    state = _optimizer_state(part) if later else set()
    for index, value in enumerate(part.values):
        if value.origin in EXTERNAL and value.content in made:
            places.append(made[value.content])
            continue
        trained = later and (value.origin in ("parameter", "buffer") or index in state)
        origin = "unwatched" if trained else value.origin
        parents = tuple(places[parent] for parent in value.parents)
        places.append(whole.add(replace(value, origin=origin, parents=parents)))
        if value.content and value.origin not in EXTERNAL and value.summary and value.summary.norm:
            new[value.content] = places[-1]
    made |= new
    return places
