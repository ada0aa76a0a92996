"""Finding and naming optimizers and their settings, in either framework."""

from __future__ import annotations

import gc
import math
from collections.abc import Callable, Container, Iterable
from typing import Any, NamedTuple

import numpy as np

from pytest_msprobe.errors import MsprobeError
from pytest_msprobe.frameworks.recording.names import number_repeats
from pytest_msprobe.trace.records import Array


class Update(NamedTuple):
    """Describes an optimizer's step that is about to be made. Tensors go by their parameter's name."""

    optimizer: str
    groups: dict[str, int]  # the number of the group of each parameter that it holds
    gradients: dict[str, Any]
    nested: bool = False  # another optimizer is having this one do its work
    skipped: bool = False  # a scaler has found gradients that are not finite


def find_on_heap(is_kind: Callable[[type], bool]) -> list[Any]:
    """Find every object in the process whose class passes ``is_kind``.

    No framework keeps a list of its optimizers, so this searches the heap, which takes a moment.
    """
    objects = gc.get_objects()
    classes = {id(type(item)): type(item) for item in objects}  # by id(), since a class may be unhashable
    wanted = {key for key, cls in classes.items() if is_kind(cls)}
    return [item for item in objects if id(type(item)) in wanted]


def free_name(kind: str, taken: Container[str]) -> str:
    """Return the name of a class, with a number if it is taken."""
    name = kind
    number = 0
    while name in taken:
        number += 1
        name = f"{kind}{number}"
    return name


def register_optimizer(
    known: dict[str, Any], optimizer: object, held: Callable[[Any], Container[int]]
) -> str:
    """Add an optimizer to the ``known`` ones, unless it is there, and return its name.

    One made anew for the same parameters takes the old one's place. ``held`` gives an optimizer's parameters.
    """
    for name, other in known.items():
        if other is optimizer:
            return name
    for name, other in known.items():
        if type(other) is type(optimizer) and held(other) == held(optimizer):
            known[name] = optimizer
            return name
    name = free_name(type(optimizer).__name__, known)
    known[name] = optimizer
    return name


def as_list(given: object) -> list[object]:
    """Return the argument ``optimizer=``, which may be one, several or None, as a list."""
    if given is None:
        return []
    return list(given) if isinstance(given, list | tuple) else [given]


def name_optimizers(
    given: Iterable[object], is_one: Callable[[object], bool], framework: str
) -> dict[str, Any]:
    """Name the optimizers by their classes. Raise if ``is_one`` says that an item is no optimizer."""
    items = list(given)
    kinds = [type(item).__name__ for item in items]
    for kind, item in zip(kinds, items, strict=True):
        if not is_one(item):
            raise MsprobeError(f"optimizer takes one of {framework}'s, or a list of them, not {kind}.")
    return dict(zip(number_repeats(kinds), items, strict=True))


def json_setting(value: object, read: Callable[[object], Array | None]) -> Any:
    """Return an optimizer's setting as a number, a boolean or a list of them, for JSON.

    It is None for anything else, since text may be private.
    """
    if isinstance(value, list | tuple):
        items = [json_setting(item, read) for item in value]
        return items if items and None not in items else None
    array = np.asarray(value) if isinstance(value, np.generic) else read(value)
    if array is not None and array.size == 1:
        value = array.item()
        if isinstance(value, float) and array.itemsize < 8:
            value = float(f"{value:.7g}")  # float32 has no more digits than that
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return value if isinstance(value, bool | int | float) else None


class UpdateSettings(NamedTuple):
    """The settings of one parameter's update."""

    learning: float  # the learning rate
    decay: float = 0.0  # the weight decay
    epsilon: float = 1e-8
