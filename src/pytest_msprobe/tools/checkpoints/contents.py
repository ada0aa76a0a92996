"""What a checkpoint holds, whatever its format. No elements are in memory until they are read."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

import numpy as np

from pytest_msprobe.trace.records import Array, Value, numpy_dtype


@dataclass(frozen=True)
class Tensor:
    dtype: str
    shape: tuple[int, ...]
    read: Callable[[], Array]
    file: str
    memory: Hashable = None  # equal for tied tensors
    copies: tuple[Tensor, ...] = ()  # what other ranks or files hold under its name
    may_be_split: bool = False  # the copies could be parts instead, cut in an unknown way
    words: tuple[int, int] | None = None  # the fewest and the most rows that are not padding
    layout: str = ""  # the parallel sizes, if it means nothing under others

    @property
    def form(self) -> Value:
        return Value(self.dtype, self.shape, origin="parameter")


@dataclass
class Checkpoint:
    shown: str
    kind: str
    tensors: dict[str, Tensor] = field(default_factory=dict)
    numbers: dict[str, float] = field(default_factory=dict)  # those outside tensors, such as the epoch
    notes: list[str] = field(default_factory=list)
    megatron: bool = False
    mindspore: bool = False

    def add(self, name: str, tensor: Tensor) -> None:
        """Keys such as 0 and "0" spell the same name, and neither may hide the other."""
        while name in self.tensors:
            name += "'"
        self.tensors[name] = tensor


def joined(parts: Sequence[Tensor], axis: int, blocks: int = 1) -> Tensor:
    """Parts of one dtype and shape. With ``blocks``, each has a share of every block of the whole."""
    first = parts[0]
    before = first.shape[:axis]
    length = first.shape[axis]
    after = first.shape[axis + 1 :]
    shape = (*before, length * len(parts), *after)

    def read() -> Array:
        whole = np.empty((*before, blocks, len(parts), length // blocks, *after), numpy_dtype(first.dtype))
        for slot, part in zip(np.moveaxis(whole, axis + 1, 0), parts, strict=True):
            slot[...] = part.read().reshape(slot.shape)
        return whole.reshape(shape)

    return Tensor(first.dtype, shape, read, f"{first.file} and {len(parts) - 1} more")


def reshaped(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    return Tensor(tensor.dtype, shape, lambda: tensor.read().reshape(shape), tensor.file)


def first_rows(tensor: Tensor, rows: int) -> Tensor:
    return Tensor(tensor.dtype, (rows, *tensor.shape[1:]), lambda: tensor.read()[:rows], tensor.file)
