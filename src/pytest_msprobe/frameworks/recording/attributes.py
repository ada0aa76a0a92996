"""The tensors that modules hold in plain attributes."""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from pytest_msprobe.frameworks import nests

_NESTS = (list, tuple, deque, dict)
_DEEPEST = 4
_LONG = 64


def tensor_attributes(
    modules: Iterable[tuple[str, Any]], tensor_type: type, stock: Collection[str]
) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """Yield the module's path, the attribute's name and its tensors by slot.

    ``stock`` names the attributes that every module of the framework has.
    """
    kinds = (tensor_type, *_NESTS)
    for path, module in modules:
        own = vars(module)
        for name in sorted(name for name in own.keys() - stock if issubclass(type(own[name]), kinds)):
            if tensors := dict(_tensors(own[name], "value", tensor_type, _DEEPEST)):
                yield path, name, tensors


def _tensors(value: Any, slot: str, tensor_type: type, depth: int) -> Iterator[tuple[str, Any]]:
    if isinstance(value, tensor_type):
        yield slot, value
    elif depth and isinstance(value, _NESTS) and not _is_table(value):
        for position, item in enumerate(value):
            key, item = (
                (nests.key_of(item, position), value[item]) if isinstance(value, dict) else (position, item)
            )
            yield from _tensors(item, f"{slot}.{key}", tensor_type, depth - 1)


def _is_table(nest: Any) -> bool:
    """A vocabulary or the like, which would take long to search at every step."""
    items = nest.values() if isinstance(nest, dict) else nest
    return len(nest) > _LONG and isinstance(next(iter(items)), int | float | str)
