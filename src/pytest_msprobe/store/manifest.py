"""Encode a trace as JSON plus a few flat arrays, and decode it.

docs/reference/format.md is the specification.
"""

from __future__ import annotations

import json
import math
from collections import defaultdict
from collections.abc import Collection
from typing import Any, TypeVar

import msgspec
import numpy as np
from msgspec import Struct, structs

from pytest_msprobe.trace.dtypes import NAMES
from pytest_msprobe.trace.fingerprint import COLUMNS, DRAWS, with_statistics
from pytest_msprobe.trace.records import VERSION, Array, Masked, NonFinite, Op, Origin, Summary, Trace, Value

FORMAT = "pytest-msprobe"

T = TypeVar("T")
_ArraySlice = tuple[str, int, int]  # an array's name, and the start and length of a part of it


class Header(Struct):
    """The two fields that every version of the manifest has."""

    format: str
    version: int


class _Masked(Struct, gc=False):
    """The stored form of ``Masked``."""

    positions: str
    norm: float
    sketch: _ArraySlice


class _Summary(Struct, gc=False, omit_defaults=True):
    """The stored form of ``Summary``, whose arrays are slices of the golden's flat arrays."""

    digest: str
    norm: float = 0.0
    sketch: _ArraySlice | None = None
    whole: _ArraySlice | None = None
    widened: bool = False
    nonfinite: NonFinite | None = None
    holes: _ArraySlice | None = None
    masked: _Masked | None = None
    aliases: tuple[str, ...] = ()
    remote: bool = False


class _Value(Struct, gc=False, omit_defaults=True):
    """The stored form of ``Value``, whose summary is an index into the manifest's summaries."""

    dtype: str
    shape: tuple[int, ...]
    summary: int | None = None
    origin: Origin = "op"
    name: str = ""
    parents: tuple[int, ...] = ()


class _Manifest(Header):
    """The whole of manifest.json."""

    options: dict[str, Any]
    environment: dict[str, str]
    modules: dict[str, str]
    ops: list[Op]
    values: list[_Value]
    summaries: list[_Summary]


class _ArrayPacker:
    """Collects many small arrays, which are stored as one flat array for each dtype."""

    def __init__(self) -> None:
        self.parts: dict[np.dtype[Any], list[Array]] = defaultdict(list)
        self._sizes: dict[np.dtype[Any], int] = defaultdict(int)

    def put(self, array: Array) -> _ArraySlice:
        """Append an array, and return where it will lie in the flat array of its dtype."""
        kind = array.dtype
        self.parts[kind].append(array)
        self._sizes[kind] += array.size
        return kind.type.__name__, self._sizes[kind] - array.size, array.size

    def put_optional(self, array: Array | None) -> _ArraySlice | None:
        return None if array is None else self.put(array)


def encode_trace(trace: Trace, remote: Collection[str]) -> tuple[bytes, dict[str, Array]]:
    """Return the trace's manifest and its flat arrays. ``remote`` holds the digests of remote tensors."""
    ops, value_numbers = _renumber_ops_and_values(trace)
    aliases: dict[str, list[str]] = defaultdict(list)
    for alias, digest in sorted(trace.aliases.items()):
        aliases[digest].append(alias)
    arrays = _ArrayPacker()
    values = []
    summaries = list[_Summary]()
    summary_numbers: dict[str, int] = {}  # by digest
    statistics: list[tuple[float | None, ...]] = []
    for index in value_numbers:
        value = trace.values[index]
        summary = value.summary
        parents = tuple(value_numbers[parent] for parent in value.parents)
        if summary and summary.digest not in summary_numbers:
            summary_numbers[summary.digest] = len(summaries)
            summaries.append(_encode_summary(summary, arrays, tuple(aliases.get(summary.digest, ()))))
            summaries[-1].remote = summary.digest in remote
            known = summary.statistics
            statistics.append((known.max, known.min, known.mean) if known else (None, None, None))
        number = summary_numbers[summary.digest] if summary else None
        values.append(_Value(value.dtype, value.shape, number, value.origin, value.name, parents))
    document = _Manifest(
        format=FORMAT,
        version=VERSION,
        options=trace.options,
        environment=trace.environment,
        modules=dict(sorted(trace.modules.items())),
        ops=ops,
        values=values,
        summaries=summaries,
    )
    flat = {kind.name: np.concatenate(parts) for kind, parts in arrays.parts.items()}
    if any(high is not None for high, _, _ in statistics):
        flat["statistics"] = np.array(statistics, np.float64)
    return _encode_json(document), dict(sorted(flat.items()))


def _renumber_ops_and_values(trace: Trace) -> tuple[list[Op], dict[int, int]]:
    """Order the ops thread by thread, and number the values by first use, so that timing changes no byte.

    Returns the renumbered ops, and the new number of each value that they use, by its old index.
    """
    order = sorted(
        range(len(trace.ops)), key=lambda index: trace.ops[index].scope.lane.removesuffix("backward")
    )
    op_numbers = {old: new for new, old in enumerate(order)}
    numbers: dict[int, int] = {}

    def assign_value_number(index: int) -> int:
        """Return a value's new number. Its parents are numbered before it."""
        todo = [] if index in numbers else [index]
        while todo:
            if missing := [parent for parent in trace.values[todo[-1]].parents if parent not in numbers]:
                todo.extend(missing)
            else:
                numbers.setdefault(todo.pop(), len(numbers))
        return numbers[index]

    ops = []
    for index in order:
        op = trace.ops[index]
        inputs = {slot: assign_value_number(value) for slot, value in op.inputs.items()}
        outputs = {slot: assign_value_number(value) for slot, value in op.outputs.items()}
        counted = {slot: assign_value_number(value) for slot, value in op.counted.items()}
        forward = None if op.forward is None else op_numbers[op.forward]
        ops.append(structs.replace(op, inputs=inputs, outputs=outputs, counted=counted, forward=forward))
    return ops, numbers


def _encode_json(document: _Manifest) -> bytes:
    """Encode with msgspec, or with the slower json module where msgspec refuses a value."""
    try:
        return msgspec.json.encode(document)
    except (UnicodeEncodeError, OverflowError):  # a file name that is not Unicode; a huge integer
        return json.dumps(msgspec.to_builtins(document), separators=(",", ":")).encode()


def _decode_json(text: bytes, kind: type[T]) -> T:
    """Decode what ``_encode_json`` wrote, by either of its encoders."""
    try:
        return msgspec.json.decode(text, type=kind)
    except msgspec.DecodeError:
        return msgspec.convert(json.loads(text), kind)


def _encode_summary(summary: Summary, arrays: _ArrayPacker, aliases: tuple[str, ...]) -> _Summary:
    """Return the stored form of a summary, and add its arrays to ``arrays``."""
    masked = summary.masked
    return _Summary(
        digest=summary.digest,
        norm=summary.norm,
        sketch=arrays.put_optional(summary.sketch),
        whole=arrays.put_optional(summary.whole),
        widened=summary.widened,
        nonfinite=summary.nonfinite,
        holes=arrays.put_optional(summary.holes),
        masked=None if masked is None else _Masked(masked.positions, masked.norm, arrays.put(masked.sketch)),
        aliases=aliases,
    )


def decode_header(text: bytes) -> Header:
    return _decode_json(text, Header)


def decode_trace(text: bytes, arrays: dict[str, Array]) -> tuple[Trace, set[str]]:
    """Return the trace, and the digests of those of its tensors that are in a remote store.

    Raises ValueError or LookupError if the parts do not fit. Older versions only lack some optional fields.
    """
    manifest = _decode_json(text, _Manifest)
    trace = Trace(manifest.ops, [], manifest.modules, manifest.options, manifest.environment)
    trace.version = manifest.version
    for entry in manifest.summaries:
        for alias in entry.aliases:
            trace.aliases[alias] = entry.digest
    summaries = _decode_summaries(manifest.summaries, arrays)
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


def _decode_summaries(entries: list[_Summary], arrays: dict[str, Array]) -> list[Summary]:
    """Rebuild the summaries, with their arrays cut from the golden's flat arrays."""

    def slice_stored_array(place: _ArraySlice, length: int | None = None) -> Array:
        name, start, size = place
        part = arrays[name][start : start + size]
        if start < 0 or part.shape != (size,) or length not in (None, size):
            raise ValueError("an array lies outside the stored numbers, or has the wrong length")
        return part

    summaries = []
    length = COLUMNS * DRAWS  # of a sketch
    for entry in entries:
        masked = entry.masked
        summaries.append(
            Summary(
                entry.digest,
                entry.norm,
                sketch=slice_stored_array(entry.sketch, length) if entry.sketch else None,
                whole=slice_stored_array(entry.whole) if entry.whole else None,
                nonfinite=entry.nonfinite,
                masked=Masked(masked.positions, masked.norm, slice_stored_array(masked.sketch, length))
                if masked
                else None,
                widened=entry.widened,
                holes=slice_stored_array(entry.holes, length) if entry.holes else None,
            )
        )
    for index, (high, low, mean) in enumerate(arrays.get("statistics", np.empty((0, 3))).tolist()):
        # A max of NaN stands for "no statistics", unless the tensor really holds NaN.
        nonfinite = summaries[index].nonfinite
        if not math.isnan(high) or (nonfinite and nonfinite.nan):
            summaries[index] = with_statistics(summaries[index], high, low, mean)
    return summaries


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise ValueError(problem)
