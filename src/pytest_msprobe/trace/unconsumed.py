"""Where a trace ends: the values that no op takes up."""

from __future__ import annotations

import dataclasses
import re
from typing import NamedTuple

from msgspec.structs import replace

from pytest_msprobe.trace.dtypes import EPS32, FLOATS
from pytest_msprobe.trace.fingerprint import spread
from pytest_msprobe.trace.op_names import UNSEEN_WRITE
from pytest_msprobe.trace.options import FILTERS
from pytest_msprobe.trace.records import COMPILED, EXTERNAL, Op, Trace

RESULTS = ("output", "gradient", "state", "save")
_RECENT = 256  # values among which the source of a Python result is looked for


class End(NamedTuple):
    op: int
    slot: str
    value: int
    inner: bool  # made inside the model, so it may be dead code


def taken_up(trace: Trace) -> set[int]:
    used = {parent for value in trace.values for parent in value.parents}
    for op in trace.ops:
        if op.kind == "op" and op.phase == "forward" and op.op != UNSEEN_WRITE:  # whose inputs are a guess
            used.update(set(op.inputs.values()) - set(op.outputs.values()))
    return used


def _results(trace: Trace) -> set[int]:
    return {value for op in trace.ops if op.kind in RESULTS for value in op.outputs.values()}


def final_results(trace: Trace) -> set[int]:
    """The model outputs, gradients and other recorded results that nothing is computed from."""
    return _results(trace) - taken_up(trace)


def results(trace: Trace) -> list[End]:
    """Every slot of every record of a result."""
    records = ((index, op) for index, op in enumerate(trace.ops) if op.kind in RESULTS)
    return [End(index, slot, value, False) for index, op in records for slot, value in op.outputs.items()]


def is_cache(slot: str) -> bool:
    """Whether an output is keys and values that a model keeps for its next call."""
    return re.search(r"past_key_values|cache|mems", slot) is not None


def is_step_of_method(op: Op) -> bool:
    """Whether it records a call of the model that one of its methods has made, as generate() does."""
    return op.kind == "output" and bool(op.method) and op.scope.call >= 0


def source_of(trace: Trace, index: int) -> int | None:
    """The latest tensor that holds the same numbers as a result in Python, such as that of ``tolist()``."""
    value = trace.values[index]
    if value.summary is None or value.summary.sketch is None:
        return None
    for earlier in range(index - 1, max(index - _RECENT, -1), -1):
        other = trace.values[earlier]
        sketch = other.summary.sketch if other.summary else None
        if other.origin != "op" or other.size != value.size or sketch is None:
            continue
        if spread(sketch - value.summary.sketch) <= 4 * EPS32 * value.summary.norm:
            return earlier
    return None


def loose_ends(trace: Trace) -> list[End]:
    """What is computed and neither used nor returned: a loss, a function's result, a number to log."""
    used = taken_up(trace) | _results(trace)
    filtered = any(trace.options.get(key) for key in FILTERS)
    ends: dict[int, End] = {}
    for index, op in enumerate(trace.ops):
        forward = op.phase == "forward" and "backward" not in op.scope.lane
        if op.kind != "op" or not (forward or filtered):
            continue
        # The outputs of compiled code have nothing to do with each other, as a sort's two have.
        if op.op == COMPILED or used.isdisjoint(op.outputs.values()):
            inner = (op.scope.call >= 0 or bool(op.method)) and not filtered and not op.held
            for slot, value in op.outputs.items():
                if trace.values[value].summary and value not in used:
                    ends.setdefault(value, End(index, slot, value, inner))
    return list(ends.values())


def tested_ends(trace: Trace) -> list[End]:
    """Floats from outside the model of which only tests or indexes are made, as by an assert or an argmax."""
    used = _results(trace) | {parent for value in trace.values for parent in value.parents}
    tested = set[int]()
    outside = []
    for index, op in enumerate(trace.ops):
        if op.kind == "op" and op.phase == "forward":
            is_outside = op.scope.call < 0 and not op.method
            is_test = is_outside and not any(trace.values[v].dtype in FLOATS for v in op.outputs.values())
            (tested if is_test else used).update(set(op.inputs.values()) - set(op.outputs.values()))
            outside += [End(index, slot, value, False) for slot, value in op.outputs.items() if is_outside]
    tested -= used
    return [end for end in outside if end.value in tested and trace.values[end.value].dtype in FLOATS]


def boundaries_only(trace: Trace) -> Trace:
    """The same ops, with summaries only at the edges of modules and of the run."""
    kept = {value for op in trace.ops if op.kind != "op" for value in op.outputs.values()}
    kept |= {value for op in trace.ops for value in op.counted.values()}
    kept |= {end.value for end in loose_ends(trace) + tested_ends(trace)}
    values = [
        value if index in kept or value.origin in EXTERNAL else replace(value, summary=None)
        for index, value in enumerate(trace.values)
    ]
    return dataclasses.replace(trace, values=values)
