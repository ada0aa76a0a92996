"""Take a call's arguments and results apart into slots, and put them together again."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator, Mapping
from itertools import count
from types import EllipsisType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
import xxhash

from pytest_msprobe.errors import MsprobeError
from pytest_msprobe.frameworks.torch import host
from pytest_msprobe.trace import bounds

CONSTANTS = (torch.dtype, torch.layout, torch.memory_format, torch.qscheme)
_SIMPLE = (
    bool,
    int,
    float,
    complex,
    str,
    type(None),
    EllipsisType,
    slice,
    range,
    torch.device,
    np.number,
    np.bool_,
    *CONSTANTS,
)
_DEVICE = re.compile(r"(cpu|cuda|npu|xpu|mps|hpu|mtia|meta)(:\d+)?")
_HARMLESS_TEXT = re.compile(r"[A-Za-z_]{0,16}")
_LONGEST_LIST = 32
_POSITIONS = tuple(map(str, range(16)))
_AS_THEY_ARE = frozenset((int, bool, type(None)))
# Telling these from a tensor by their type is several times quicker than isinstance().
ATOMS = _AS_THEY_ARE | {float, str, slice, EllipsisType, torch.Size, torch.device, *CONSTANTS}


def by_name(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    named = dict(zip(_POSITIONS if len(args) <= len(_POSITIONS) else map(str, count()), args, strict=False))
    if kwargs:
        named.update(kwargs)
    return named


def split(arguments: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    args = [value for key, value in arguments.items() if key.isdigit()]
    return args, {key: value for key, value in arguments.items() if not key.isdigit()}


def _deeper(depth: int) -> int:
    if depth >= bounds.NESTING:
        raise MsprobeError(
            f"An argument or result has lists, tuples or dicts more than {bounds.NESTING} deep, or contains "
            "itself. Pass or return its tensors in a flatter form."
        )
    return depth + 1


def leaves(value: Any, slot: str, objects: int = 0, depth: int = 0) -> Iterator[tuple[str, Any]]:
    """``objects`` is how many levels of plain objects, such as a key-value cache, to look into."""
    prefix = f"{slot}." if slot else ""
    if isinstance(value, list | tuple):
        for position, item in enumerate(value):
            yield from leaves(item, f"{prefix}{position}", objects, _deeper(depth))
    elif isinstance(value, dict):
        for position, (key, item) in enumerate(value.items()):
            yield from leaves(item, f"{prefix}{_key(key, position)}", objects, _deeper(depth))
    elif (
        objects
        and not isinstance(
            value, torch.Tensor | torch.nn.Module | type | ModuleType | FunctionType | MethodType
        )
        and hasattr(value, "__dict__")
    ):
        yield from leaves(vars(value), slot, objects - 1, depth)
    else:
        yield slot, value


def _key(key: object, position: int) -> object:
    return key if isinstance(key, str | int) else position


def tensors_in(value: Any, slot: str, objects: int = 0) -> dict[str, torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return {slot: value}
    return {name: leaf for name, leaf in leaves(value, slot, objects) if isinstance(leaf, torch.Tensor)}


def separate(named: Mapping[str, Any]) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
    """A call's tensors by slot, and a copy of its arguments with None in their places."""
    tensors: dict[str, torch.Tensor] = {}
    rest: dict[str, Any] = {}

    def take(slot: str, leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            tensors[slot] = leaf
            return None
        return leaf

    for key, value in named.items():
        kind = type(value)
        if kind in host.PLAIN:
            tensors[key], rest[key] = value, None
        elif kind in ATOMS or (kind is tuple and ATOMS.issuperset(map(type, value))):
            rest[key] = value
        else:
            rest[key] = rebuild(value, key, take)
    return tensors, rest


def rebuild(value: Any, slot: str, change: Callable[[str, Any], Any], depth: int = 0) -> Any:
    """The same nest of lists, tuples and dicts, with ``change`` applied to each leaf."""
    prefix = f"{slot}." if slot else ""
    if isinstance(value, dict):
        return {
            key: rebuild(item, f"{prefix}{_key(key, n)}", change, _deeper(depth))
            for n, (key, item) in enumerate(value.items())
        }
    if not isinstance(value, list | tuple):
        return change(slot, value)
    items = [
        rebuild(item, f"{prefix}{position}", change, _deeper(depth)) for position, item in enumerate(value)
    ]
    if isinstance(value, list):
        return items
    return type(value)(*items) if hasattr(value, "_fields") else tuple(items)


def is_simple(leaf: object) -> bool:
    """Whether a call can be repeated with it, with no risk of changing the user's state."""
    return isinstance(leaf, (*_SIMPLE, torch.Tensor, torch.Generator))


def is_device(leaf: object) -> bool:
    if not isinstance(leaf, str):
        return isinstance(leaf, torch.device)
    return bool(_DEVICE.fullmatch(leaf)) or leaf.partition(":")[0] == torch._C._get_privateuse1_backend_name()


def may_be_private(leaf: object, native: bool) -> bool:
    """Text that a user's own function takes may be a path or a key, unless it is one plain word."""
    return isinstance(leaf, str) and not (native or is_device(leaf) or _HARMLESS_TEXT.fullmatch(leaf))


def literals(arguments: Mapping[str, Any], native: bool) -> dict[str, Any]:
    """The arguments that are not tensors, as JSON. Devices are left out: a golden travels between them."""
    found = {}
    for key, value in arguments.items():
        if type(value) in host.PLAIN or key == "device" or key == "pin_memory":
            continue
        if type(value) in _AS_THEY_ARE:
            found[key] = value
        elif type(value) in ATOMS or not _all_tensors(value):
            found[key] = _literal(value, native)
    return dict(sorted(found.items())) if len(found) > 1 else found


def _all_tensors(value: Any) -> bool:
    if not isinstance(value, (list, tuple)):
        return isinstance(value, torch.Tensor)
    return bool(value) and type(value[0]) not in ATOMS and all(isinstance(v, torch.Tensor) for v in value)


def _literal(value: Any, native: bool) -> Any:
    kind = type(value)
    if kind in _AS_THEY_ARE or (kind is float and math.isfinite(value)):
        return value
    if isinstance(value, (list, tuple)):
        items = [item if type(item) is int else _literal(item, native) for item in value]
        return items if len(items) <= _LONGEST_LIST else _hashed(repr(items))
    if kind is torch.dtype or kind is EllipsisType:
        return f"<{value}>"
    if kind is slice:
        start, stop, step = (
            "" if x is None else _literal(x, native) for x in (value.start, value.stop, value.step)
        )
        return f"<{start}:{stop}:{step}>"
    if isinstance(value, np.number | np.bool_):
        value = value.item()
    if is_device(value):
        return "<device>"
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(value)
    if isinstance(value, str):
        return _hashed(value) if may_be_private(value, native) else str(value)
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, int):
        return int(value)
    if isinstance(value, dict):
        return _hashed(repr([(_key(k, n), _literal(v, native)) for n, (k, v) in enumerate(value.items())]))
    if isinstance(value, (complex, range, *CONSTANTS)):
        return f"<{value}>"
    return "<tensor>" if isinstance(value, torch.Tensor) else f"<{type(value).__name__}>"


def _hashed(text: str) -> str:
    return f"<#{xxhash.xxh3_64_hexdigest(text.encode(errors='replace'))[:8]}>"


def from_literal(value: Any) -> Any:
    """The inverse, for numbers, text and lists of them. Raises ValueError for the rest."""
    if isinstance(value, list):
        return [from_literal(item) for item in value]
    if isinstance(value, str) and value.startswith("<"):
        raise ValueError(value)
    return float(value) if value in ("inf", "-inf", "nan") else value
