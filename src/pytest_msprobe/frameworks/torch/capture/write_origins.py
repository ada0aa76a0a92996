"""What points to the author of a write that no op shows: where memory was allocated or its address taken."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field

import torch

from pytest_msprobe.trace.records import Scope

_INPUTS, _OUTPUTS = 32, 8  # of one call, the latest that are remembered


@dataclass(frozen=True)
class View:
    """Where a tensor lies. It does not keep the memory alive."""

    storage: weakref.ref[torch.UntypedStorage]
    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, tensor: torch.Tensor) -> View:
        storage = weakref.ref(tensor.untyped_storage())
        return cls(storage, tensor.dtype, tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))

    def tensor(self) -> torch.Tensor | None:
        """None once the memory has been freed. ``set_`` would allocate it again if it had only shrunk."""
        storage = self.storage()
        last = self.offset + sum(
            (size - 1) * step for size, step in zip(self.shape, self.stride, strict=True)
        )
        if storage is None or storage.nbytes() < (last + 1) * self.dtype.itemsize:
            return None
        tensor = torch.empty(0, dtype=self.dtype, device=storage.device)
        return tensor.set_(storage, self.offset, self.shape, self.stride)


@dataclass(eq=False)
class UnseenCall:
    """A call that may have been made out of sight, known by the addresses that one module call took."""

    scope: Scope
    name: str
    inputs: deque[int] = field(default_factory=lambda: deque(maxlen=_INPUTS))
    suspects: deque[Suspect] = field(default_factory=lambda: deque(maxlen=_OUTPUTS))
    newest: int = -1  # of the values whose address it has taken
    over: bool = False  # it has written something, so later addresses are another call's


@dataclass
class Suspect:
    """A tensor that such a call may write."""

    view: View
    call: UnseenCall
    location: str
    digest: str | None = None  # of what it held at ``epoch``
    epoch: int = 0


@dataclass
class Leads:
    """All that is known of one storage."""

    allocation: Suspect | None = None  # while it is blank, and filled with ``marker``
    marker: int = 0
    addressed: dict[Hashable, Suspect] = field(default_factory=dict)  # by layout
    exposed: bool = False  # its address has been taken at some time, and may have been kept
