"""A trace in the shape and order of a msprobe dump."""

from __future__ import annotations

import dataclasses
from collections import defaultdict

from msgspec.structs import replace

from pytest_msprobe.trace.records import Op, Trace, Value
from pytest_msprobe.trace.slots import is_gradient_slot


def _is_python(value: Value) -> bool:
    """Whether it is a number, list or array, which a dump does not list."""
    return value.origin == "python" and not value.parents


def in_order_of(trace: Trace, other: Trace) -> Trace:
    """Give a dump whose keys were sorted the order of another, if that has the very same entries."""
    places = {(op.scope.step, op.name): index for index, op in enumerate(other.ops)}
    moved = [places.get((op.scope.step, op.name), -1) for op in trace.ops]
    if sorted(moved) != list(range(len(other.ops))):
        return trace
    ops = list(other.ops)
    for op, place in zip(trace.ops, moved, strict=True):
        ops[place] = replace(op, forward=None if op.forward is None else moved[op.forward])
    return dataclasses.replace(
        trace, ops=ops, options=trace.options | {"sorted": other.options.get("sorted")}
    )


def as_entries(trace: Trace) -> Trace:
    """A module lists its inputs and parameters, a backward op only gradients, and no op any state."""
    ops: list[Op] = []
    places: dict[int, int] = {}
    weights: dict[str, dict[str, int]] = defaultdict(dict)
    given: dict[tuple[str, int, int], dict[str, int]] = {}
    boundaries = trace.options.get("level") == "module"
    for index, op in enumerate(trace.ops):
        call = op.scope.module, op.scope.call, op.scope.step
        if op.kind == "op" and op.phase == "forward":
            for value in op.inputs.values():
                if trace.values[value].origin == "parameter" or trace.values[value].name:
                    owner, _, name = trace.values[value].name.rpartition(".")
                    if owner == op.scope.module and op.scope.call >= 0:  # and not in the optimizer
                        weights[owner][f"parameters.{name}"] = value
        if op.kind == "output" and op.scope.call < 0:  # a dump knows no methods
            continue
        if op.kind in ("module", "output"):
            if op.name.partition("#")[0].endswith("input"):
                given[call] = op.outputs
            if op.phase == "backward" or (call in given and given[call] is op.outputs):
                continue
            inputs = given.pop(call, {}) | weights.pop(op.scope.module, {})
            outputs = {slot: v for slot, v in op.outputs.items() if not _is_python(trace.values[v])}
            op = replace(op, kind="module", inputs=inputs, outputs=outputs)
        elif op.kind == "state" or (op.kind == "op" and boundaries):
            continue
        elif op.kind == "op" and op.phase == "backward":
            gradients = {slot: value for slot, value in op.inputs.items() if is_gradient_slot(slot)}
            op = replace(op, inputs=gradients, forward=None if op.forward is None else places.get(op.forward))
        places[index] = len(ops)
        ops.append(op)
    return dataclasses.replace(trace, ops=ops)
