"""Summaries of the shards of a parameter or gradient that is split across ranks."""

from __future__ import annotations

from typing import Literal

import numpy as np
from msgspec import Struct

from pytest_msprobe.trace.records import Array, Summary

Role = Literal["initial", "gradient", "parameter"]  # in the order that a step has them


class ShardSummary(Struct, gc=False):
    """Summarises one rank's shard of a parameter or gradient, at one step.

    The sketch is that of the whole tensor with zeros outside the shard, so the shards' sketches add up to the
    whole's.
    """

    step: int
    name: str
    role: Role
    dtype: str
    shape: tuple[int, ...]  # of the whole tensor
    sketch: list[float]
    nonfinite: int  # how many elements are NaN or infinite
    sharers: tuple[int, ...] | None  # the ranks whose shards make up one copy; None if this is a whole copy


def total_sketch(summary: Summary) -> Array:
    """Return the float64 sketch of all finite elements. In a gradient, a "mask" is only a large number."""
    assert summary.sketch is not None
    sketch = summary.sketch.astype(np.float64)
    return sketch + summary.masked.sketch if summary.masked else sketch
