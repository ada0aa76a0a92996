"""Where a trace ends: the values that no op takes up."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

from msgspec.structs import replace

from pytest_msprobe.trace.options import FILTERS
from pytest_msprobe.trace.records import EXTERNAL, Trace

RESULTS = ("output", "gradient", "state", "save")


class End(NamedTuple):
    op: int
    slot: str
    value: int
    inner: bool  # made inside a module, so it may be dead code


def _taken_up(trace: Trace) -> set[int]:
    used = {parent for value in trace.values for parent in value.parents}
    for op in trace.ops:
        if op.kind == "op" and op.phase == "forward":
            used.update(set(op.inputs.values()) - set(op.outputs.values()))
    return used


def _results(trace: Trace) -> set[int]:
    return {value for op in trace.ops if op.kind in RESULTS for value in op.outputs.values()}


def final_results(trace: Trace) -> set[int]:
    """The model outputs, gradients and other recorded results that nothing is computed from."""
    return _results(trace) - _taken_up(trace)


def outputs(trace: Trace) -> list[End]:
    """What the models returned."""
    records = ((index, op) for index, op in enumerate(trace.ops) if op.kind == "output")
    return [End(index, slot, value, False) for index, op in records for slot, value in op.outputs.items()]


def loose_ends(trace: Trace) -> list[End]:
    """What is computed and neither used nor returned: a loss, a function's result, a number to log."""
    used = _taken_up(trace) | _results(trace)
    filtered = any(trace.options.get(key) for key in FILTERS)
    ends: dict[int, End] = {}
    for index, op in enumerate(trace.ops):
        forward = op.phase == "forward" and "backward" not in op.scope.lane
        if op.kind == "op" and (forward or filtered) and used.isdisjoint(op.outputs.values()):
            for slot, value in op.outputs.items():
                if trace.values[value].summary:
                    ends.setdefault(value, End(index, slot, value, op.scope.call >= 0 and not filtered))
    return list(ends.values())


def boundaries_only(trace: Trace) -> Trace:
    """The same ops, with summaries only at the edges of modules and of the run."""
    kept = {value for op in trace.ops if op.kind != "op" for value in op.outputs.values()}
    kept |= {value for op in trace.ops for value in op.counted.values()}
    kept |= {end.value for end in loose_ends(trace)}
    values = [
        value if index in kept or value.origin in EXTERNAL else replace(value, summary=None)
        for index, value in enumerate(trace.values)
    ]
    return dataclasses.replace(trace, values=values)
