"""Turn the numbers, arrays and text in what a model returns into arrays that can be recorded."""

from __future__ import annotations

import dataclasses
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from enum import Enum
from types import SimpleNamespace
from typing import Any

import numpy as np
import xxhash

from pytest_msprobe.frameworks import nests
from pytest_msprobe.trace.dtypes import NAMES
from pytest_msprobe.trace.records import Array

_NUMBERS = (int, float, complex, np.number, np.bool_)


def walk_returned_leaves(
    value: Any, slot: str = "out", inside: tuple[int, ...] = ()
) -> Iterator[tuple[str, Any]]:
    """Yield each leaf with its slot. Numbers, lists of numbers and hashes of text come as new arrays.

    Only containers and dataclasses are opened: what another object holds is its own bookkeeping.
    ``inside`` has the id() of those that are open, to which a dataclass may refer back.
    """
    if (array := _as_array(value)) is not None:
        yield slot, array
        return
    items = _container_items(value)
    if items is None:
        yield slot, value
        return
    if id(value) not in inside:
        nests.next_depth_or_raise(len(inside))
        for key, item in items:
            yield from walk_returned_leaves(item, f"{slot}.{key}", (*inside, id(value)))


def extract_arrays(
    result: object, tensors: dict[str, Any], is_tensor: Callable[[Any], bool]
) -> dict[str, Array]:
    """Return the arrays in a result, and add to ``tensors`` those that it does not list yet."""
    arrays = {}
    listed = {id(tensor) for tensor in tensors.values()}
    for slot, leaf in walk_returned_leaves(result):
        if isinstance(leaf, np.ndarray):
            arrays[slot] = leaf
        elif is_tensor(leaf) and id(leaf) not in listed:
            tensors[slot] = leaf
    return arrays


def _container_items(value: Any) -> list[tuple[object, Any]] | None:
    """Return the keys and items of a container or a dataclass, or None for anything else."""
    if isinstance(value, np.ndarray):  # of text or objects
        return list(enumerate(value.reshape(-1).tolist()))
    if isinstance(value, list | tuple | deque):
        return list(enumerate(value))
    if isinstance(value, Mapping):
        return [(nests.key_of(key, position), item) for position, (key, item) in enumerate(value.items())]
    if isinstance(value, SimpleNamespace):
        return [(name, item) for name, item in vars(value).items() if not name.startswith("_")]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value) if not field.name.startswith("_")]
        return [(name, getattr(value, name, None)) for name in names]
    return None


def _as_array(value: Any) -> Array | None:
    """Return numbers, or the hash of text, as a new array. None for anything else."""
    if isinstance(value, Enum):
        return _text_hash(value.name)
    if isinstance(value, str | bytes):
        return _text_hash(value)
    if isinstance(value, set | frozenset):
        if all(isinstance(item, int | float) for item in value):
            return _as_array(sorted(value))
        if all(isinstance(item, str) for item in value):
            return _text_hash(repr(sorted(value)))
        return None
    if not isinstance(value, (np.ndarray, *_NUMBERS)) and _shape_of_list(value) is None:
        return None
    array = np.array(value, order="C")
    if array.dtype.name in NAMES:
        return array.astype(array.dtype.newbyteorder("="), copy=False)
    if isinstance(value, int):  # it is too large for 64 bits
        return _text_hash(hex(value))
    return None


def _shape_of_list(value: Any, depth: int = 0) -> tuple[int, ...] | None:
    """Return the shape of a list of numbers, or of equally long such lists. None for anything else."""
    if not isinstance(value, list):
        return None
    if all(isinstance(item, _NUMBERS) for item in value):
        return (len(value),)
    row = _shape_of_list(value[0], nests.next_depth_or_raise(depth))
    if row is None or any(_shape_of_list(item, depth + 1) != row for item in value[1:]):
        return None
    return (len(value), *row)


def _text_hash(text: str | bytes) -> Array:
    """Hash text to eight bytes. The text itself may be private, and must not reach a golden."""
    data = text.encode(errors="surrogatepass") if isinstance(text, str) else text
    return np.frombuffer(xxhash.xxh3_64_digest(data), np.uint8).copy()
