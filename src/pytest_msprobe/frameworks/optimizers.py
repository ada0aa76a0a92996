"""Naming optimizers and their settings, in either framework."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from pytest_msprobe.errors import MsprobeError
from pytest_msprobe.trace.records import Array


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
