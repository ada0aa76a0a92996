"""Write the value of an op's argument as Python source code, for the repros of every framework."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from pytest_msprobe.repro.case import NoRepro

# A framework's function that is given a value and its slot. It returns source code for a value of one of the
# framework's own types, returns None for any other, and raises NoRepro for one that must not be written.
FrameworkLiteral = Callable[[Any, str], str | None]


def value_to_source(
    value: Any, slot: str, names: Mapping[str, str], framework_literal: FrameworkLiteral
) -> str:
    """Return an expression for ``value``, which is the argument in ``slot``.

    ``names`` gives the variable that holds each tensor, by its slot. Only known types are written, so that no
    object's own ``repr`` becomes code. Any other type raises NoRepro.
    """

    def item_source(key: object, item: Any) -> str:
        return value_to_source(item, f"{slot}.{key}", names, framework_literal)

    if isinstance(value, list | tuple):
        items = ", ".join(item_source(index, item) for index, item in enumerate(value))
        if isinstance(value, list):
            return f"[{items}]"
        return f"({items},)" if len(value) == 1 else f"({items})"
    if isinstance(value, dict) and all(type(key) in (str, int) for key in value):
        entries = [
            f"{_scalar_to_source(key, slot, framework_literal)}: {item_source(key, item)}"
            for key, item in value.items()
        ]
        return "{" + ", ".join(entries) + "}"
    if slot in names:
        return names[slot]
    if isinstance(value, slice | range):
        bounds = [
            value_to_source(bound, "", {}, framework_literal)
            for bound in (value.start, value.stop, value.step)
        ]
        return f"{type(value).__name__}({', '.join(bounds)})"
    return _scalar_to_source(value, slot, framework_literal)


def _scalar_to_source(value: Any, slot: str, framework_literal: FrameworkLiteral) -> str:
    """Return an expression for a value that contains no others."""
    if isinstance(value, np.number | np.bool_):
        value = value.item()
    if (source := framework_literal(value, slot)) is not None:
        return source
    if value is None or value is ... or isinstance(value, bool):
        return str(value)
    if isinstance(value, complex):
        return f"complex({_float_to_source(value.real)}, {_float_to_source(value.imag)})"
    if isinstance(value, float):
        return _float_to_source(value)
    # A subclass, such as an enum, is written as its built-in type would be.
    if isinstance(value, int):
        return int.__repr__(value)
    if isinstance(value, str):
        return str.__repr__(value)
    raise NoRepro(f"its argument {slot} is a {type(value).__name__}, which cannot be written down")


def _float_to_source(value: float) -> str:
    text = float.__repr__(value)
    return text if math.isfinite(value) else f"float('{text}')"
