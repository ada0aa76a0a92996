"""A trace as JSON plus a few flat arrays, and back. docs/format.md is the specification."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import MISSING, fields, replace
from typing import Any, get_args

import numpy as np

from pytest_msprobe.trace.dtypes import NAMES
from pytest_msprobe.trace.fingerprint import COLUMNS, DRAWS
from pytest_msprobe.trace.records import (
    Array,
    Kind,
    Masked,
    NonFinite,
    Op,
    Origin,
    Scope,
    Summary,
    Trace,
    Value,
)

FORMAT, VERSION = "pytest-msprobe", 1


def _plain(record: Any) -> dict[str, Any]:
    """The fields that differ from their defaults."""
    pairs = ((f.name, getattr(record, f.name), f.default) for f in fields(record))
    return {
        name: value
        for name, value, default in pairs
        if value != {} and (default is MISSING or value != default)
    }


class _Arrays:
    def __init__(self) -> None:
        self.parts: dict[str, list[Array]] = defaultdict(list)
        self._sizes: dict[str, int] = defaultdict(int)

    def put(self, array: Array) -> list[Any]:
        name = array.dtype.name
        self.parts[name].append(array)
        self._sizes[name] += array.size
        return [name, self._sizes[name] - array.size, array.size]


def encode(trace: Trace) -> tuple[dict[str, Any], dict[str, Array]]:
    """Everything is numbered in order of use, thread by thread, so that timing leaves no mark."""
    order = sorted(
        range(len(trace.ops)), key=lambda index: trace.ops[index].scope.lane.removesuffix("backward")
    )
    op_numbers = {old: new for new, old in enumerate(order)}
    numbers: dict[int, int] = {}

    def number(index: int) -> int:
        todo = [index]
        while todo:
            if missing := [parent for parent in trace.values[todo[-1]].parents if parent not in numbers]:
                todo.extend(missing)
            else:
                numbers.setdefault(todo.pop(), len(numbers))
        return numbers[index]

    ops = []
    for op in (trace.ops[index] for index in order):
        inputs, outputs = ({slot: number(v) for slot, v in side.items()} for side in (op.inputs, op.outputs))
        forward = None if op.forward is None else op_numbers[op.forward]
        ops.append(
            _plain(replace(op, inputs=inputs, outputs=outputs, forward=forward)) | {"scope": _plain(op.scope)}
        )
    arrays, values = _Arrays(), []
    summaries: list[dict[str, Any]] = []
    digests: dict[str, int] = {}
    for value in (trace.values[index] for index in numbers):
        entry = _plain(
            replace(value, summary=None, parents=tuple(numbers[parent] for parent in value.parents))
        )
        if summary := value.summary:
            if summary.digest not in digests:
                digests[summary.digest] = len(summaries)
                summaries.append(_encode_summary(summary, arrays))
            entry["summary"] = digests[summary.digest]
        values.append(entry)
    header = {
        "format": FORMAT,
        "version": VERSION,
        "options": trace.options,
        "environment": trace.environment,
    }
    body = {
        "modules": dict(sorted(trace.modules.items())),
        "ops": ops,
        "values": values,
        "summaries": summaries,
    }
    return header | body, {name: np.concatenate(parts) for name, parts in sorted(arrays.parts.items())}


def _encode_summary(summary: Summary, arrays: _Arrays) -> dict[str, Any]:
    entry: dict[str, Any] = {"digest": summary.digest}
    if summary.sketch is not None:
        entry |= {"norm": summary.norm, "sketch": arrays.put(summary.sketch)}
    if summary.whole is not None:
        entry["whole"] = arrays.put(summary.whole)
    if summary.widened:
        entry["widened"] = True
    if summary.nonfinite:
        entry["nonfinite"] = summary.nonfinite
    if masked := summary.masked:
        entry["masked"] = {
            "positions": masked.positions,
            "norm": masked.norm,
            "sketch": arrays.put(masked.sketch),
        }
    return entry


def decode(manifest: dict[str, Any], arrays: dict[str, Array]) -> Trace:
    """Raises ValueError, TypeError or LookupError if the parts do not fit together."""

    def take(name: str, start: int, size: int) -> Array:
        part = arrays[name][start : start + size]
        _require(start >= 0 and part.shape == (size,), "an array lies outside the stored numbers")
        return part

    def sketch(place: list[Any]) -> Array:
        _require(place[2] == COLUMNS * DRAWS, "a fingerprint has the wrong length")
        return take(*place)

    summaries = [
        Summary(
            str(entry["digest"]),
            float(entry.get("norm", 0.0)),
            sketch(entry["sketch"]) if "sketch" in entry else None,
            take(*entry["whole"]) if "whole" in entry else None,
            NonFinite(*entry["nonfinite"]) if "nonfinite" in entry else None,
            Masked(m["positions"], float(m["norm"]), sketch(m["sketch"]))
            if (m := entry.get("masked"))
            else None,
            bool(entry.get("widened")),
        )
        for entry in manifest["summaries"]
    ]
    trace = Trace(
        modules=dict(manifest["modules"]),
        options=dict(manifest["options"]),
        environment=dict(manifest["environment"]),
    )
    for entry in manifest["values"]:
        summary = summaries[entry["summary"]] if "summary" in entry else None
        shape, parents = tuple(map(int, entry["shape"])), tuple(entry.get("parents", ()))
        value = Value(**entry | {"shape": shape, "summary": summary, "parents": parents})
        _require(
            all(0 <= parent < len(trace.values) for parent in parents), "a value comes before its parent"
        )
        _require(
            value.origin in get_args(Origin) and (value.dtype in NAMES or not summary),
            "a value is of an unknown sort",
        )
        trace.add(value)
    for entry in manifest["ops"]:
        op = Op(**entry | {"scope": Scope(**entry["scope"])})
        used = (*op.inputs.values(), *op.outputs.values())
        _require(all(0 <= index < len(trace.values) for index in used), f"{op.name} refers to no value")
        _require(
            op.kind in get_args(Kind) and isinstance(op.arguments, dict), f"{op.name} is of an unknown sort"
        )
        trace.ops.append(op)
    return trace


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise ValueError(problem)
