"""A trace as JSON plus a few flat arrays, and back. docs/format.md is the specification."""

from __future__ import annotations

import json
import math
from collections import defaultdict
from collections.abc import Collection
from typing import Any, TypeVar

import msgspec
import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from pytest_msprobe.trace.dtypes import NAMES
from pytest_msprobe.trace.fingerprint import COLUMNS, DRAWS, with_statistics
from pytest_msprobe.trace.records import VERSION, Array, Masked, NonFinite, Op, Origin, Summary, Trace, Value

FORMAT = "pytest-msprobe"

T = TypeVar("T")
_Place = tuple[str, int, int]  # an array's name, and the start and length of a part of it


class Header(Struct):
    format: str
    version: int


class _Masked(Struct, gc=False):
    positions: str
    norm: float
    sketch: _Place


class _Summary(Struct, gc=False, omit_defaults=True):
    digest: str
    norm: float = 0.0
    sketch: _Place | None = None
    whole: _Place | None = None
    widened: bool = False
    nonfinite: NonFinite | None = None
    holes: _Place | None = None
    masked: _Masked | None = None
    aliases: tuple[str, ...] = ()
    remote: bool = False


class _Value(Struct, gc=False, omit_defaults=True):
    dtype: str
    shape: tuple[int, ...]
    summary: int | None = None
    origin: Origin = "op"
    name: str = ""
    parents: tuple[int, ...] = ()


class _Manifest(Header):
    options: dict[str, Any]
    environment: dict[str, str]
    modules: dict[str, str]
    ops: list[Op]
    values: list[_Value]
    summaries: list[_Summary]


class _Arrays:
    def __init__(self) -> None:
        self.parts: dict[np.dtype[Any], list[Array]] = defaultdict(list)
        self._sizes: dict[np.dtype[Any], int] = defaultdict(int)

    def put(self, array: Array) -> _Place:
        kind = array.dtype
        self.parts[kind].append(array)
        self._sizes[kind] += array.size
        return kind.type.__name__, self._sizes[kind] - array.size, array.size

    def put_any(self, array: Array | None) -> _Place | None:
        return None if array is None else self.put(array)


def encode(trace: Trace, remote: Collection[str]) -> tuple[bytes, dict[str, Array]]:
    """Everything is numbered in order of use, thread by thread, so that timing leaves no mark."""
    order = sorted(
        range(len(trace.ops)), key=lambda index: trace.ops[index].scope.lane.removesuffix("backward")
    )
    op_numbers = {old: new for new, old in enumerate(order)}
    numbers: dict[int, int] = {}

    def number(index: int) -> int:
        todo = [] if index in numbers else [index]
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
        counted = {slot: number(value) for slot, value in op.counted.items()}
        ops.append(replace(op, inputs=inputs, outputs=outputs, counted=counted, forward=forward))
    aliases: dict[str, list[str]] = defaultdict(list)
    for alias, digest in sorted(trace.aliases.items()):
        aliases[digest].append(alias)
    arrays = _Arrays()
    values = []
    summaries = list[_Summary]()
    digests: dict[str, int] = {}
    statistics: list[tuple[float | None, ...]] = []
    for value in (trace.values[index] for index in numbers):
        summary = value.summary
        parents = tuple(numbers[parent] for parent in value.parents)
        if summary and summary.digest not in digests:
            digests[summary.digest] = len(summaries)
            summaries.append(_encode_summary(summary, arrays, tuple(aliases.get(summary.digest, ()))))
            summaries[-1].remote = summary.digest in remote
            figures = summary.statistics
            statistics.append((figures.max, figures.min, figures.mean) if figures else (None,) * 3)
        place = digests[summary.digest] if summary else None
        values.append(_Value(value.dtype, value.shape, place, value.origin, value.name, parents))
    modules = dict(sorted(trace.modules.items()))
    document = _Manifest(FORMAT, VERSION, trace.options, trace.environment, modules, ops, values, summaries)
    flat = {kind.name: np.concatenate(parts) for kind, parts in arrays.parts.items()}
    if any(high is not None for high, _, _ in statistics):
        flat["statistics"] = np.array(statistics, np.float64)
    return _json(document), dict(sorted(flat.items()))


def _json(document: _Manifest) -> bytes:
    try:
        return msgspec.json.encode(document)
    except (UnicodeEncodeError, OverflowError):  # a file name that is not Unicode; a huge integer
        return json.dumps(msgspec.to_builtins(document), separators=(",", ":")).encode()


def _parse(text: bytes, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(text, type=kind)
    except msgspec.DecodeError:
        return msgspec.convert(json.loads(text), kind)


def _encode_summary(summary: Summary, arrays: _Arrays, aliases: tuple[str, ...]) -> _Summary:
    masked = summary.masked
    return _Summary(
        summary.digest,
        summary.norm,
        arrays.put_any(summary.sketch),
        arrays.put_any(summary.whole),
        summary.widened,
        summary.nonfinite,
        arrays.put_any(summary.holes),
        None if masked is None else _Masked(masked.positions, masked.norm, arrays.put(masked.sketch)),
        aliases,
    )


def header(text: bytes) -> Header:
    return _parse(text, Header)


def decode(text: bytes, arrays: dict[str, Array]) -> tuple[Trace, set[str]]:
    """The trace, and the digests of its tensors that are in a remote store.

    Raises ValueError or LookupError if the parts do not fit. Older versions only lack some optional fields.
    """
    manifest = _parse(text, _Manifest)

    def take(place: _Place, length: int | None = None) -> Array:
        name, start, size = place
        part = arrays[name][start : start + size]
        if start < 0 or part.shape != (size,) or length not in (None, size):
            raise ValueError("an array lies outside the stored numbers, or has the wrong length")
        return part

    trace = Trace(manifest.ops, [], manifest.modules, manifest.options, manifest.environment)
    trace.version = manifest.version
    summaries = []
    length = COLUMNS * DRAWS
    for entry in manifest.summaries:
        masked = entry.masked
        summaries.append(
            Summary(
                entry.digest,
                entry.norm,
                take(entry.sketch, length) if entry.sketch else None,
                take(entry.whole) if entry.whole else None,
                entry.nonfinite,
                Masked(masked.positions, masked.norm, take(masked.sketch, length)) if masked else None,
                entry.widened,
                take(entry.holes, length) if entry.holes else None,
            )
        )
        for alias in entry.aliases:
            trace.aliases[alias] = entry.digest
    for index, (high, low, mean) in enumerate(arrays.get("statistics", np.empty((0, 3))).tolist()):
        if not math.isnan(high) or ((found := summaries[index].nonfinite) and found.nan):
            summaries[index] = with_statistics(summaries[index], high, low, mean)
    for index, value in enumerate(manifest.values):
        summary = None if value.summary is None else summaries[value.summary]
        if value.parents:
            _require(0 <= min(value.parents) <= max(value.parents) < index, "a value comes before its parent")
        _require(value.dtype in NAMES or not summary, "a value is of an unknown sort")
        trace.values.append(Value(value.dtype, value.shape, summary, value.origin, value.name, value.parents))
    sides = (side for op in trace.ops for side in (op.inputs, op.outputs, op.counted))
    used = [index for side in sides for index in side.values()]
    _require(not used or 0 <= min(used) <= max(used) < len(trace.values), "an op refers to no value")
    return trace, {entry.digest for entry in manifest.summaries if entry.remote}


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise ValueError(problem)
