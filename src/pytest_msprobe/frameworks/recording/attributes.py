"""Find the tensors that modules hold in plain attributes."""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from pytest_msprobe.frameworks import nests

_NESTS = (list, tuple, deque, dict)
_MAX_DEPTH = 4  # how many levels of containers are searched
_TABLE_LENGTH = 64  # a longer container that begins with a number or a string is not searched


def tensor_attributes(
    modules: Iterable[tuple[str, Any]], tensor_type: type, stock: Collection[str]
) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """Yield the module's path, the attribute's name and its tensors by slot.

    ``stock`` names the attributes that every module of the framework has.
    """
    kinds = (tensor_type, *_NESTS)
    for path, module in modules:
        own = vars(module)
        names = [name for name in own.keys() - stock if issubclass(type(own[name]), kinds)]
        for name in sorted(names):
            if tensors := dict(_find_nested_tensors(own[name], "value", tensor_type, _MAX_DEPTH)):
                yield path, name, tensors


def _find_nested_tensors(value: Any, slot: str, tensor_type: type, depth: int) -> Iterator[tuple[str, Any]]:
    if isinstance(value, tensor_type):
        yield slot, value
    elif depth and isinstance(value, _NESTS) and not _is_table(value):
        if isinstance(value, dict):
            items = [(nests.key_of(key, position), value[key]) for position, key in enumerate(value)]
        else:
            items = list(enumerate(value))
        for key, item in items:
            yield from _find_nested_tensors(item, f"{slot}.{key}", tensor_type, depth - 1)


def _is_table(nest: Any) -> bool:
    """Whether it looks like a vocabulary or the like, which would take long to search at every step."""
    items = nest.values() if isinstance(nest, dict) else nest
    return len(nest) > _TABLE_LENGTH and isinstance(next(iter(items)), int | float | str)
