"""Finding and naming optimizers and their settings, in either framework."""

from __future__ import annotations

import gc
import math
from collections.abc import Callable, Container, Iterable
from typing import Any, NamedTuple

import numpy as np

from pytest_msprobe.errors import MsprobeError
from pytest_msprobe.trace.records import Array


class Update(NamedTuple):
    """An optimizer is about to step. Tensors go by their parameter's name."""

    optimizer: str
    groups: dict[str, int]  # the number of the group of each parameter that it holds
    gradients: dict[str, Any]
    nested: bool = False  # another optimizer is having this one do its work
    skipped: bool = False  # a scaler has found gradients that are not finite


def alive(is_kind: Callable[[type], bool]) -> list[Any]:
    """Every optimizer in the process. No framework keeps a list of them, and this takes a moment."""
    objects = gc.get_objects()
    kinds = {id(kind) for kind in {id(type(item)): type(item) for item in objects}.values() if is_kind(kind)}
    return [item for item in objects if id(type(item)) in kinds]


def free_name(kind: str, taken: Container[str]) -> str:
    """The name of a class, with a number if another has it."""
    name = kind
    number = 0
    while name in taken:
        number += 1
        name = f"{kind}{number}"
    return name


def take_on(known: dict[str, Any], optimizer: object, held: Callable[[Any], Container[int]]) -> str:
    """Its name among the ``known``. One made anew for the same parameters takes the old one's place."""
    for name, other in known.items():
        if other is optimizer:
            return name
    twins = (
        n for n, other in known.items() if type(other) is type(optimizer) and held(other) == held(optimizer)
    )
    name = next(twins, None) or free_name(type(optimizer).__name__, known)
    known[name] = optimizer
    return name


def listed(given: object) -> list[object]:
    return [] if given is None else list(given) if isinstance(given, list | tuple) else [given]


def by_name(given: Iterable[object], is_one: Callable[[object], bool], framework: str) -> dict[str, Any]:
    items = list(given)
    kinds = [type(item).__name__ for item in items]
    for kind, item in zip(kinds, items, strict=True):
        if not is_one(item):
            raise MsprobeError(f"optimizer takes one of {framework}'s, or a list of them, not {kind}.")
    return {kind + str(n) * (kinds.count(kind) > 1): items[n] for n, kind in enumerate(kinds)}


def setting(value: object, read: Callable[[object], Array | None]) -> Any:
    """A number, a switch or a list of them. None for anything else, since text may be private."""
    if isinstance(value, list | tuple):
        items = [setting(item, read) for item in value]
        return items if items and None not in items else None
    array = np.asarray(value) if isinstance(value, np.generic) else read(value)
    if array is not None and array.size == 1:
        value = array.item()
        value = float(f"{value:.7g}") if isinstance(value, float) and array.itemsize < 8 else value
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return value if isinstance(value, bool | int | float) else None


class UpdateSettings(NamedTuple):
    """The settings of one parameter's update."""

    learning: float
    decay: float = 0.0
    epsilon: float = 1e-8
