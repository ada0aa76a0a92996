"""Keep each forward call's inputs until its backward has run, within a fixed amount of memory.

Most of them autograd keeps anyway. The others move to a temporary file once they fill the buffer, and stay
mapped there, which costs no memory until a rerun reads them.
"""

from __future__ import annotations

import mmap
import shutil
import tempfile
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Protocol

import numpy as np
import torch

from pytest_msprobe.frameworks.torch import host, npu, private
from pytest_msprobe.frameworks.torch.replay.snapshot import Snapshot
from pytest_msprobe.trace.records import Array

BUFFER = 128 << 20
_SEGMENT = 256 << 20
_SPARE = 2 << 30  # of the disk, left for others
_SLIGHT = 4096  # no more than the record of the op itself


class Holder(Protocol):
    snapshot: Snapshot | None


class _Disk:
    """Unnamed files, each of which is gone when the last array in it is."""

    def __init__(self) -> None:
        self._map: mmap.mmap | None = None
        self._used = 0

    def put(self, data: Array) -> Array:
        """Raises OSError if there is no room."""
        if self._map is None or self._used + data.nbytes > len(self._map):
            self.close()
            size = max(_SEGMENT, data.nbytes)
            if shutil.disk_usage(tempfile.gettempdir()).free < size + _SPARE:
                raise OSError("no room")
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
            self._file.truncate(size)
            self._map = mmap.mmap(self._file.fileno(), size)
            self._used = 0
        start = self._used
        self._used = self._used + data.nbytes + -data.nbytes % 64
        self._file.seek(start)
        self._file.write(data.view(np.uint8).data)  # writing through the map would make its pages ours
        self._file.flush()
        return np.frombuffer(self._map, data.dtype, data.size, start)

    def close(self) -> None:
        if self._map is not None:
            self._map = None
            self._file.close()


class Keeper:
    def __init__(self, note: Callable[[str], None], *, spills: bool) -> None:
        self._note = note
        self._spills = spills
        self._holders: list[weakref.ref[Holder]] = []
        self._disk = _Disk()
        self._nothing: memoryview | None = None
        self._room = BUFFER

    def copy(self, flat: Array, so_far: int) -> Array:
        """``so_far`` is how many bytes the same call has copied: an optimizer's writes every parameter."""
        if so_far + flat.nbytes > BUFFER and flat.nbytes > _SLIGHT:
            try:
                return self._disk.put(flat)
            except OSError:
                pass
        return flat.copy()

    def hold(self, holder: Holder, size: int) -> None:
        """``size`` is the most that its snapshot adds."""
        if size > _SLIGHT:
            self._holders.append(weakref.ref(holder))
            self._room -= size
            if self._room < 0:
                self._sweep()

    def close(self) -> None:
        self._holders.clear()
        self._disk.close()

    def _sweep(self) -> None:
        holders = [holder for ref in self._holders if (holder := ref()) and holder.snapshot]
        self._holders = [weakref.ref(holder) for holder in holders]
        places: dict[int, list[tuple[Holder, str]]] = defaultdict(list)
        extras: list[tuple[int, list[tuple[Holder, str]], bool]] = []
        for holder in holders:
            assert holder.snapshot is not None
            for slot, tensor in holder.snapshot.tensors.items():
                if slot not in holder.snapshot.homes:
                    places[tensor.untyped_storage()._cdata].append((holder, slot))
            copies = holder.snapshot.before.items()
            extras += [
                (a.nbytes, [(holder, slot)], True) for slot, a in copies if isinstance(a.base, bytes | None)
            ]
        shared = 0
        idle = _users(torch.empty(1, device="cpu")) - 1
        for slots in places.values():
            tensor = _tensor(*slots[0])
            size = tensor.untyped_storage().nbytes()
            if _users(tensor) - idle > len(slots):
                shared += size
            else:
                extras.append((size, slots, False))
        extras = [extra for extra in extras if extra[0] > _SLIGHT]
        extras.sort(key=lambda extra: (_needless(extra[1]), extra[0]))
        held = sum(size for size, _, _ in extras)
        while held > BUFFER * 3 // 4:
            size, slots, is_copy = extras.pop()
            held -= size
            self._release(slots, is_copy)
        self._room = BUFFER - held + shared // 32  # sweeps grow rarer as they grow longer

    def _release(self, slots: list[tuple[Holder, str]], is_copy: bool) -> None:
        slots = [(holder, slot) for holder, slot in slots if holder.snapshot]
        try:
            if slots and (self._spills or _needless(slots)):
                self._spill(slots, is_copy)
                return
        except OSError:
            self._note(
                "the temporary folder is nearly full, so some backward ops could not be run again; "
                "set TMPDIR to one with more room"
            )
        for holder, _ in slots:
            holder.snapshot = None

    def _spill(self, slots: list[tuple[Holder, str]], is_copy: bool) -> None:
        holder, slot = slots[0]
        assert holder.snapshot is not None
        needless = _needless(slots)
        for other, name in slots if needless else ():
            assert other.snapshot is not None
            other.snapshot.zeroed += (name,)
        if is_copy:
            flat = holder.snapshot.before[slot]
            holder.snapshot.before[slot] = (
                self._zeros(flat.nbytes).view(flat.dtype) if needless else self._disk.put(flat)
            )
            return
        first = _tensor(holder, slot)
        if npu.private_format(first) is not None:  # its bytes mean nothing to the host
            return
        whole = torch.empty(0, dtype=torch.uint8, device=first.device).set_(first.untyped_storage())
        data = self._zeros(whole.numel()) if needless else self._disk.put(np.asarray(host.read(whole)))
        storage = torch.from_numpy(data).untyped_storage()
        for holder, slot in slots:
            assert holder.snapshot is not None
            old = _tensor(holder, slot)
            holder.snapshot.tensors[slot], holder.snapshot.homes[slot] = host.like(old, storage), old.device

    def _zeros(self, size: int) -> Array:
        """Pages that are never written take no memory."""
        if self._nothing is None or len(self._nothing) < size:
            self._nothing = np.zeros(max(size, 64 << 20), np.uint8).data
        return np.frombuffer(self._nothing, np.uint8, size)


def _needless(slots: list[tuple[Holder, str]]) -> bool:
    """Whether no gradient depends on its values, as with the terms of a sum."""
    for holder, slot in slots:
        if (snapshot := holder.snapshot) is not None:
            function = snapshot.function
            tensors = snapshot.tensors
            linear = function.linear or (function.scales and list(tensors) == ["0"])
            if not linear or not tensors[slot].is_floating_point():
                return False
    return True


def _tensor(holder: Holder, slot: str) -> torch.Tensor:
    assert holder.snapshot is not None
    return holder.snapshot.tensors[slot]


def _users(tensor: torch.Tensor) -> int:
    storage = tensor.untyped_storage()
    return private.storage_users(storage._cdata)
