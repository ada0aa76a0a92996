"""Ops that wait for the end of their step, when their summaries come from the device."""

from __future__ import annotations

from collections import deque

import torch

from pytest_msprobe.frameworks.protocol import Sink
from pytest_msprobe.frameworks.torch import host
from pytest_msprobe.frameworks.torch.capture.saved_inputs import BUFFER
from pytest_msprobe.frameworks.torch.replay.call import Replay


class Deferred:
    """Calls are kept for a rerun as long as they fit the buffer and their tensors stay as they were."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self._ops: deque[tuple[int, Replay | None, list[int]]] = deque()
        self._storages: set[int] = set()
        self._room = BUFFER
        self._overwritten: dict[int, int] = {}  # for a storage, the last op to write it

    def note_write(self, tensor: torch.Tensor, index: int) -> None:
        """The op ``index`` has written the tensor through its address, which leaves its version as it was."""
        if host.is_strided(tensor):
            self._overwritten[tensor.untyped_storage()._cdata] = index

    def add(self, index: int, replay: Replay | None) -> None:
        if replay is not None and not replay.snapshot.written and self._fits(replay):
            self._ops.append((index, replay, _versions(replay)))
        else:
            self._ops.append((index, None, []))

    def _fits(self, replay: Replay) -> bool:
        if not all(map(host.is_strided, replay.results.values())):
            return False
        storages = (tensor.untyped_storage() for tensor in _tensors(replay))
        new = {s._cdata: s.nbytes() for s in storages if s._cdata not in self._storages}
        if sum(new.values()) > self._room:
            return False
        self._room -= sum(new.values())
        self._storages.update(new)
        return True

    def deliver(self) -> None:
        self._storages = set()
        self._room = BUFFER
        while self._ops:
            index, replay, versions = self._ops.popleft()
            intact = (
                replay is not None and _versions(replay) == versions and not self._is_stale(index, replay)
            )
            self._sink.receive(index, (lambda call=replay: call) if intact else None, {})  # type: ignore[misc]
        self._overwritten.clear()

    def _is_stale(self, index: int, replay: Replay) -> bool:
        storages = (tensor.untyped_storage()._cdata for tensor in _tensors(replay))
        return any(index < self._overwritten.get(storage, -1) for storage in storages)


def _tensors(replay: Replay) -> list[torch.Tensor]:
    return [*replay.snapshot.tensors.values(), *replay.results.values()]


def _versions(replay: Replay) -> list[int]:
    """FSDP frees and refills storages without a new version."""
    tensors = _tensors(replay)
    versions = [0 if tensor.is_inference() else tensor._version for tensor in tensors]
    return versions + [tensor.untyped_storage().data_ptr() for tensor in tensors]
