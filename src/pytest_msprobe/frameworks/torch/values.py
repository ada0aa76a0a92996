"""Which value of the trace a tensor holds.

A tensor is known by its place in memory and checked by a hash of its bytes. Neither its identity nor its
version counter will do: both miss writes through ``.data``, NumPy and kernels that do not declare them.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided

from pytest_msprobe.frameworks.torch import host, private
from pytest_msprobe.trace import fingerprint
from pytest_msprobe.trace.builder import Builder
from pytest_msprobe.trace.records import Array, Origin, Value


class _Binding(NamedTuple):
    value: int
    digest: str | None
    epoch: int


@dataclass
class _Memory:
    """One storage."""

    reference: Any = None  # weak; while it exists, no other storage can have this one's address
    views: dict[Hashable, _Binding] = field(default_factory=dict)
    writes: list[tuple[int, int]] = field(
        default_factory=list
    )  # (epoch, value) since it was last written whole
    epoch: int = 0
    unwatched: bool = False
    blank: bool = False
    written: Array | None = None  # which elements of a blank storage have been filled


@dataclass
class Reading:
    """A tensor at one moment."""

    tensor: torch.Tensor
    memory: _Memory
    key: Hashable
    dtype: str
    shape: tuple[int, ...]
    flat: Array | None = None
    digest: str | None = None
    value: int = -1


class ValueTable:
    def __init__(self, builder: Builder) -> None:
        self._builder, self._trace = builder, builder.trace
        self._memories: dict[int, _Memory] = {}
        self._unusual = _Memory()  # sparse, nested and wrapped tensors, which are known by their bytes alone
        self._sweep_at = 1024
        self.names: dict[int, tuple[Origin, str, torch.Tensor]] = {}  # by id()

    def locate(self, tensor: torch.Tensor) -> Reading:
        tensor = host.unwrapped(tensor)
        dtype = host.dtype_name(tensor)
        if not host.is_strided(tensor):
            return self._fill(Reading(tensor, self._unusual, None, dtype, ()))
        storage = tensor.untyped_storage()
        memory = self._memories.get(storage._cdata)
        if memory is None:
            if len(self._memories) >= self._sweep_at:
                self._memories = {key: m for key, m in self._memories.items() if not m.reference.expired()}
                self._sweep_at = 1024 + 2 * len(self._memories)
            memory = self._memories[storage._cdata] = _Memory(private.StorageWeakRef(storage))
        shape = tuple(tensor.shape)
        key = (tensor.storage_offset(), shape, tensor.stride(), dtype, tensor.is_conj(), tensor.is_neg())
        return Reading(tensor, memory, key, dtype, shape)

    def _fill(self, reading: Reading) -> Reading:
        unusual = reading.memory is self._unusual
        if reading.flat is not None or (self._builder.options.store == "structure" and not unusual):
            return reading
        array = None if self._is_blank(reading) else host.read(reading.tensor)
        if array is not None:
            reading.flat = fingerprint.flatten(array)
            reading.digest = fingerprint.digest(reading.flat, reading.dtype)
        if unusual:
            reading.shape = host.shape_of(reading.tensor, array)
            reading.key = (reading.shape, reading.dtype, reading.digest)
        return reading

    def _add(
        self, reading: Reading, origin: Origin, name: str = "", parents: tuple[int, ...] = ()
    ) -> Reading:
        structure = self._builder.options.store == "structure"
        summary = None if structure else self._builder.summary(reading.digest, reading.flat, reading.dtype)
        if self._is_blank(reading):
            origin = "blank"
        reading.value = self._trace.add(Value(reading.dtype, reading.shape, summary, origin, name, parents))
        return self._bind(reading)

    def _bind(self, reading: Reading) -> Reading:
        reading.memory.views[reading.key] = _Binding(reading.value, reading.digest, reading.memory.epoch)
        return reading

    def _recognise(self, reading: Reading) -> bool:
        bound = reading.memory.views.get(reading.key)
        if (
            bound is None
            or bound.digest != reading.digest
            or (bound.digest is None and bound.epoch != reading.memory.epoch)
        ):
            return False
        reading.value = bound.value
        self._bind(reading)
        return True

    def look_up(self, tensor: torch.Tensor, *, trusting: bool = False) -> Reading:
        """The value of a tensor that is being used. ``trusting`` skips the hash if no write has been seen."""
        reading = self.locate(tensor)
        memory = reading.memory
        bound = memory.views.get(reading.key)
        if (
            trusting
            and bound
            and bound.epoch == memory.epoch
            and self._trace.values[bound.value].origin != "input"
        ):
            reading.value, reading.digest = bound.value, bound.digest
            return reading
        if self._recognise(self._fill(reading)):
            return reading
        known = self.names.get(id(reading.tensor))
        name = known[1] if known else ""
        writes = tuple(value for epoch, value in memory.writes if bound is None or epoch > bound.epoch)
        if memory.unwatched:
            return self._add(reading, "unwatched", name)
        if writes and (bound or not name):
            return self._add(reading, "derived", parents=(bound.value, *writes) if bound else writes)
        return self._add(reading, known[0] if known else "input", name)

    def elements(self, reading: Reading) -> Array | None:
        return self._fill(reading).flat

    def is_unchanged(self, before: Reading) -> bool:
        return before.digest is None or self._fill(self.locate(before.tensor)).digest == before.digest

    def produce(
        self, tensor: torch.Tensor, *, view_of: Reading | None = None, blank: bool = False
    ) -> Reading:
        """The value of an op's result."""
        reading = self.locate(tensor)
        memory = reading.memory
        fresh = not memory.views and memory is not self._unusual
        memory.blank |= blank and fresh
        if view_of is not None and _same_elements(view_of, reading):
            summary = self._trace.values[view_of.value].summary
            reading.digest = view_of.digest
            if not self._recognise(reading):
                origin: Origin = "blank" if self._is_blank(reading) else "op"
                reading.value = self._trace.add(Value(reading.dtype, reading.shape, summary, origin))
            return self._bind(reading)
        if not self._recognise(self._fill(reading)):
            self._add(reading, "op")
        if fresh:
            memory.writes.append((0, reading.value))
        return reading

    def overwrite(self, tensor: torch.Tensor, *, index: Any = ..., scattered: bool = False) -> Reading:
        """The value of a written argument. ``scattered`` means that it is not known where."""
        reading = self.locate(tensor)
        memory = reading.memory
        if memory is self._unusual:
            return reading if self._recognise(reading) else self._add(reading, "op")
        whole = (
            reading.tensor.numel() * reading.tensor.element_size()
            >= reading.tensor.untyped_storage().nbytes()
        )
        if memory.blank and not scattered:
            self._mark_written(reading, index, whole)
        memory.epoch += 1
        if not self._recognise(self._fill(reading)):
            self._add(reading, "op")
        if whole:
            memory.writes.clear()
            memory.unwatched = False
        memory.writes.append((memory.epoch, reading.value))
        return reading

    def grow(self, tensor: torch.Tensor) -> None:
        """``resize_`` leaves the new elements unwritten."""
        memory = self.locate(tensor).memory
        memory.blank, memory.written = memory is not self._unusual, None

    def gather(self, tensor: torch.Tensor, parts: list[int], *, complete: bool) -> Reading:
        """The value of a gradient that autograd has put together from ``parts``."""
        reading = self._fill(self.locate(tensor))
        if len(parts) <= 1 and self._recognise(reading):
            return reading
        if len(parts) == 1:
            part = self._trace.values[parts[0]]
            if part.shape == reading.shape and (part.summary and part.summary.digest) == reading.digest:
                reading.value = parts[0]
                return self._bind(reading)
        if not complete:
            return self._add(reading, "unwatched")
        if parts and self._recognise(reading) and reading.value > max(parts):
            return reading
        return self._add(reading, "derived", parents=tuple(parts)) if parts else self.look_up(tensor)

    def lose_track(self, tensor: torch.Tensor, *, written: bool, blank: bool = False) -> None:
        """For a result of an op that a filter left out."""
        tensor = host.unwrapped(tensor)
        if host.is_strided(tensor):
            memory = self.locate(tensor).memory
            memory.unwatched, memory.blank = True, blank or (memory.blank and not written)
            memory.epoch += written

    def was_changed(self, tensor: torch.Tensor, *, in_place: bool = False) -> bool:
        """Whether a watched op wrote it; or made it, unless ``in_place``."""
        writes = self.locate(tensor).memory.writes if host.is_strided(tensor) else []
        return any(epoch or not in_place for epoch, _ in writes)

    def _mark_written(self, reading: Reading, index: Any, whole: bool) -> None:
        memory, tensor = reading.memory, reading.tensor
        if whole and index is ...:
            memory.blank, memory.written = False, None
            return
        if memory.written is None:
            memory.written = np.zeros(tensor.untyped_storage().nbytes() // tensor.element_size(), bool)
        if (flags := self._flags(reading)) is not None:
            torch.from_numpy(flags)[index] = True
            memory.blank = not memory.written.all()

    def _flags(self, reading: Reading) -> Array | None:
        written, tensor = reading.memory.written, reading.tensor
        offset = int(tensor.storage_offset())
        if written is None or host.extent(reading.shape, tensor.stride(), offset) > written.size:
            return None
        return as_strided(written[offset:], reading.shape, tensor.stride())

    def _is_blank(self, reading: Reading) -> bool:
        if not reading.memory.blank or 0 in reading.shape:
            return False
        flags = self._flags(reading)
        return flags is None or not flags.all()


def _same_elements(base: Reading, view: Reading) -> bool:
    """A reshape: the same elements in the same order, and so the same summary."""
    a, b = base.tensor, view.tensor
    if base.memory is not view.memory or base.memory.reference is None or base.dtype != view.dtype:
        return False
    alike = a.storage_offset() == b.storage_offset() and a.numel() == b.numel() and a.is_conj() == b.is_conj()
    return alike and a.is_contiguous() and b.is_contiguous()
