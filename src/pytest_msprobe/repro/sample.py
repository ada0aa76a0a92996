"""A call's arguments in a form that can be cut down and rearranged, whatever the framework."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.lib.stride_tricks import as_strided

from pytest_msprobe.trace.records import Array

_FILLER = 7  # between and before the elements, for a kernel that reads the wrong ones to find


@dataclass(frozen=True)
class Arrangement:
    """What is unusual about a tensor's place in memory, said so that it holds for any sizes."""

    order: tuple[int, ...]  # axes, the outermost first
    gaps: frozenset[int] = frozenset()  # axes that skip some memory at each step
    repeats: frozenset[int] = frozenset()  # axes of stride 0
    offset: int = 0

    @classmethod
    def dense(cls, ndim: int) -> Arrangement:
        return cls(tuple(range(ndim)))

    @classmethod
    def of(cls, shape: tuple[int, ...], stride: tuple[int, ...], offset: int) -> Arrangement:
        repeats = frozenset(axis for axis, step in enumerate(stride) if not step and shape[axis] > 1)
        moving = [axis for axis, size in enumerate(shape) if size > 1 and axis not in repeats]
        inside_out = sorted(moving, key=stride.__getitem__)
        gaps = set()
        expected = 1
        for axis in inside_out:
            gaps |= {axis} if stride[axis] != expected else set()
            expected = stride[axis] * shape[axis]
        order = tuple(inside_out.pop() if axis in moving else axis for axis in range(len(shape)))
        return cls(order, frozenset(gaps), repeats, offset and (offset % 64 or 64))

    def store(self, values: Array) -> tuple[Array, tuple[int, ...]]:
        """Memory that holds the values from ``offset`` on, and their strides."""
        stride = [0] * values.ndim
        span = 1
        for axis in reversed(self.order):
            if axis not in self.repeats:
                stride[axis] = span + (axis in self.gaps)
                span = stride[axis] * max(values.shape[axis], 1)
        memory = np.full(self.offset + span, 0 if values.dtype.kind in "biu" else _FILLER, values.dtype)
        as_strided(memory[self.offset :], values.shape, [step * values.itemsize for step in stride])[...] = (
            values
        )
        return memory, tuple(stride)


@dataclass(frozen=True)
class Sample:
    values: dict[str, Array]
    arrangements: dict[str, Arrangement]
    sizes: dict[str, int]  # integer arguments that may be the size of an axis
    # A kernel that does not check its arguments would crash on the wrong sizes.
    freedom: Literal["any", "batch", "values"] = "any"

    @property
    def elements(self) -> int:
        return sum(array.size for array in self.values.values())

    def describe(self) -> str:
        forms = [f"{a.dtype.name}[{', '.join(map(str, a.shape))}]" for a in self.values.values()]
        return ", ".join(forms[:4]) + ", ..." * (len(forms) > 4)

    def describe_layouts(self) -> str:
        """Like ``describe``, with the strides and offset of each tensor that is not dense."""
        forms = []
        for slot, array in self.values.items():
            form = f"{array.dtype.name}{list(array.shape)}"
            arrangement = self.arrangements[slot]
            if arrangement != Arrangement.dense(array.ndim):
                form += f" with strides {arrangement.store(array)[1]} and offset {arrangement.offset}"
            forms.append(form)
        return ", ".join(forms)
