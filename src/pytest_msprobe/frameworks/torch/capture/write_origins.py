"""Hints at what made a write that no op shows: where the memory was allocated, or its address taken."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field

import torch

from pytest_msprobe.frameworks.torch import private
from pytest_msprobe.trace.records import Scope

# An unseen call remembers only this many of its latest inputs and possible outputs.
_MAX_INPUTS = 32
_MAX_OUTPUTS = 8


@dataclass(frozen=True)
class WeakView:
    """A tensor's storage and layout, held without keeping the memory alive."""

    storage: weakref.ref[torch.UntypedStorage]
    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, tensor: torch.Tensor) -> WeakView:
        storage = weakref.ref(tensor.untyped_storage())
        return cls(storage, tensor.dtype, tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))

    def tensor(self) -> torch.Tensor | None:
        """Rebuild the tensor, or return None if its memory has been freed or has shrunk.

        On a storage that has shrunk, ``set_`` would allocate the memory again.
        """
        storage = self.storage()
        # In torch 2.6 the Python object outlives its freed storage while a ``StorageWeakRef`` points to that.
        if storage is None or not private.storage_users(private.storage_id(storage)):
            return None
        last = self.offset + sum(
            (size - 1) * step for size, step in zip(self.shape, self.stride, strict=True)
        )
        if storage.nbytes() < (last + 1) * self.dtype.itemsize:
            return None
        tensor = torch.empty(0, dtype=self.dtype, device=storage.device)
        return tensor.set_(storage, self.offset, self.shape, self.stride)


@dataclass(eq=False)
class UnseenCall:
    """A kernel call that no mode saw, inferred from the addresses that one module call has taken."""

    scope: Scope
    name: str
    inputs: deque[int] = field(default_factory=lambda: deque(maxlen=_MAX_INPUTS))
    candidates: deque[WriteCandidate] = field(default_factory=lambda: deque(maxlen=_MAX_OUTPUTS))
    newest: int = -1  # the newest value whose address it has taken
    finished: bool = False  # it has written something, so later addresses belong to another call


@dataclass
class WriteCandidate:
    """A tensor that an unseen call may write, with the line of code that allocated or exposed it."""

    view: WeakView
    call: UnseenCall
    location: str
    digest: str | None = None  # a hash of what the tensor held when its storage was at ``epoch``
    epoch: int = 0


@dataclass
class WriteHints:
    """The unseen calls that may write one storage."""

    allocation: WriteCandidate | None = (
        None  # set while the storage is uninitialised and filled with ``marker``
    )
    marker: int = 0
    # The views whose address has been taken, by their layout.
    addressed: dict[Hashable, WriteCandidate] = field(default_factory=dict)
    exposed: bool = False  # its address has been taken at some time, and may have been kept
