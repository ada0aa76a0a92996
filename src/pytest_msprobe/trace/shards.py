"""One rank's piece of a parameter or gradient that several ranks share."""

from __future__ import annotations

from typing import Literal

import numpy as np
from msgspec import Struct

from pytest_msprobe.trace.records import Array, Summary

Role = Literal["initial", "gradient", "parameter"]  # in the order that a step has them


class Piece(Struct, gc=False):
    step: int
    name: str
    role: Role
    dtype: str
    shape: tuple[int, ...]  # of the whole
    sketch: list[float]
    nonfinite: int
    sharers: tuple[int, ...] | None  # the ranks whose pieces add up to one copy; None if this is one


def total_sketch(summary: Summary) -> Array:
    """With the mask-sized elements, which in a gradient are only large."""
    assert summary.sketch is not None
    sketch = summary.sketch.astype(np.float64)
    return sketch + summary.masked.sketch if summary.masked else sketch
