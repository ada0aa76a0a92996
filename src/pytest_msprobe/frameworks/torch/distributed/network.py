"""The other ranks: a store through which to reach them, and every collective that is launched.

Nothing here uses a collective itself. One that a failed rank never joins would hang the others.
"""

from __future__ import annotations

import os
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from pytest_msprobe.frameworks.torch import private
from pytest_msprobe.frameworks.torch.capture import arguments
from pytest_msprobe.frameworks.torch.distributed import callers, communication

# The operator, the name that torch.distributed gives it, and the positions of what it reads and writes.
_OPERATORS = {
    "allreduce_": ("all_reduce", 0, 0),
    "allreduce_coalesced_": ("all_reduce", 0, 0),
    "reduce_": ("reduce", 0, 0),
    "broadcast_": ("broadcast", 0, 0),
    "allgather_": ("all_gather", 1, 0),
    "_allgather_base_": ("all_gather", 1, 0),
    "allgather_coalesced_": ("all_gather", 1, 0),
    "allgather_into_tensor_coalesced_": ("all_gather", 1, 0),
    "gather_": ("gather", 1, 0),
    "scatter_": ("scatter", 1, 0),
    "reduce_scatter_": ("reduce_scatter", 1, 0),
    "_reduce_scatter_base_": ("reduce_scatter", 1, 0),
    "reduce_scatter_tensor_coalesced_": ("reduce_scatter", 1, 0),
    "alltoall_": ("all_to_all", 1, 0),
    "alltoall_base_": ("all_to_all", 1, 0),
    "send": ("send", 0, None),
    "recv_": ("recv", None, 0),
    "recv_any_source_": ("recv", None, 0),
    "barrier": ("barrier", None, None),
}
_REDUCTIONS = ("sum", "avg", "product", "min", "max", "band", "bor", "bxor", "premul_sum")
_UNUSED_TAG = 2**31 - 7


@dataclass
class Launch:
    """One collective, from just before it starts."""

    name: str
    group: tuple[int, ...]
    channel: str  # its group, as in 0,1; or its sender and receiver, as in 0>1
    arguments: dict[str, Any]
    reads: dict[str, torch.Tensor]
    writes: dict[str, torch.Tensor]
    work: Any = None

    def wait(self) -> bool:
        """Whether it is complete. A second wait for a point-to-point message would never return."""
        if self.work is None:
            return True
        if self.name in ("send", "recv"):
            return bool(self.work.is_completed())
        with suppress(RuntimeError):  # the caller's own wait raises it again
            self.work.wait()
            return True
        return False


Listener = Callable[[Launch], Callable[[], object] | None]  # what it returns is called once that has started


class Network:
    def __init__(self) -> None:
        self.rank = dist.get_rank()
        self.size = dist.get_world_size()
        self._store = private.probe("torch.distributed.distributed_c10d:_get_default_store")()
        self._world = private.probe("torch.distributed.distributed_c10d:_world")
        self._group = weakref.ref(dist.group.WORLD)
        self._launched: Counter[str] = Counter()
        self._latest: dict[str, Any] = {}  # the work last started on each channel, until it is done
        self._listeners: list[Listener] = []
        self._library = torch.library.Library("c10d", "IMPL")
        # The last stop before a backend. DDP's reducer passes it too, although it never enters Python.
        below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
        for name in _OPERATORS:
            if (packet := getattr(torch.ops.c10d, name, None)) is not None:
                kernel = partial(self._pass_on, name, packet.default, below)
                self._library.impl(name, kernel, "BackendSelect", with_keyset=True)

    def is_current(self) -> bool:
        return dist.is_initialized() and self._group() is dist.group.WORLD

    def close(self) -> None:
        self._library._destroy()
        self._latest.clear()

    def put(self, key: str, data: bytes) -> None:
        with _store_errors():
            self._store.set(key, data)

    def get(self, key: str) -> bytes | None:
        with _store_errors():
            return bytes(self._store.get(key)) if self._store.check([key]) else None

    def launched(self) -> dict[str, int]:
        return dict(self._launched)

    def unfinished(self) -> list[str]:
        for channel, work in list(self._latest.items()):
            with suppress(RuntimeError):
                if work.is_completed() and self._latest.get(channel) is work:
                    del self._latest[channel]
        return list(self._latest)

    def sever(self) -> None:
        for group, (backend, _) in list(self._world.pg_map.items()):
            with suppress(Exception):
                if "gloo" in str(backend) or str(backend) == "undefined":
                    # gloo cannot abort, but after a timeout it closes all its connections.
                    group.recv_anysource([torch.empty(1)], _UNUSED_TAG).wait(timedelta(milliseconds=1))
            with suppress(Exception):
                group.abort()

    @contextmanager
    def listening(self, listener: Listener) -> Iterator[None]:
        self._listeners.append(listener)
        try:
            yield
        finally:
            self._listeners.remove(listener)

    def _pass_on(self, name: str, op: Any, below: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        communication.refuse_in_rerun(_OPERATORS[name][0])
        with private.no_function_modes():
            launch = self._describe(name, op, args)
        followers = [listener(launch) for listener in self._listeners]
        with private.no_function_modes():
            result = op.redispatch(keys & below, *args, **kwargs)
        boxed = result[-1] if isinstance(result, tuple) else result
        if boxed is not None:
            launch.work = self._latest[launch.channel] = dist.Work.unbox(boxed)
        for follow in filter(None, followers):
            follow()
        return result

    def _describe(self, operator: str, op: Any, args: tuple[Any, ...]) -> Launch:
        name, read, written = _OPERATORS[operator]
        given = {argument.name: value for argument, value in zip(op._schema.arguments, args, strict=False)}
        process_group = dist.ProcessGroup.unbox(given["process_group"])
        try:
            ranks = tuple(dist.get_process_group_ranks(process_group))
        except (KeyError, ValueError):  # a group that was made without torch.distributed
            ranks = tuple(range(self.size))
        found: dict[str, Any] = {}
        if "reduce_op" in given and (kind := _reduction(given["reduce_op"])) is not None:
            found["op"] = _REDUCTIONS[min(kind, len(_REDUCTIONS) - 1)]
        for key in given.keys() & {"root_rank", "src", "dst"}:
            found[key.removesuffix("_rank")] = ranks[given[key]]
        if name in ("send", "recv"):
            ranks = (self.rank, found["dst"]) if name == "send" else (found.get("src", -1), self.rank)
        channel = (">" if name in ("send", "recv") else ",").join(map(str, ranks))
        self._launched[channel] += 1
        reads, writes = (
            {} if position is None else _tensors(args[position], str(position))
            for position in (read, written)
        )
        if name == "broadcast":
            reads, writes = (reads, {}) if found["root"] == self.rank else ({}, writes)
        return Launch(
            name, ranks, channel, {"group": list(ranks), **dict(sorted(found.items()))}, reads, writes
        )


def _reduction(boxed: Any) -> int | None:
    """In older torch the boxed one does not say, and only a call through torch.distributed can."""
    if hasattr(boxed, "op"):
        return int(boxed.op())
    asked: Any = frame.f_locals.get("op") if (frame := callers.python_api_frame()) else None
    return getattr(getattr(asked, "op", asked), "value", None)  # a ReduceOp, or a member of its enum


def _tensors(value: Any, slot: str) -> dict[str, torch.Tensor]:
    while isinstance(value, list) and len(value) == 1:
        value = value[0]
    return arguments.tensors_in(value, slot)


@contextmanager
def _store_errors() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise ConnectionError(str(error)) from None


def connect() -> Network | None:
    return Network() if dist.is_available() and dist.is_initialized() else None


@contextmanager
def joined(rank: int, size: int, folder: Path, backend: str, seconds: float) -> Iterator[None]:
    """Be one of ``size`` ranks on this machine."""
    if backend == "gloo":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    elif kind := {"nccl": "cuda", "hccl": "npu", "xccl": "xpu"}.get(backend):
        getattr(torch, kind).set_device(rank)
    torch.set_num_threads(max(1, torch.get_num_threads() // size))
    store = private.probe("torch.distributed:FileStore")(str(folder / "store"), size)
    dist.init_process_group(
        backend, store=store, rank=rank, world_size=size, timeout=timedelta(seconds=seconds)
    )
    yield


def backends() -> list[str]:
    known = dist.Backend.backend_list if dist.is_available() else []
    return [name for name in known if name not in ("undefined", "fake") and dist.is_backend_available(name)]
