"""Reach the other ranks through torch's store, and see every collective that this rank launches.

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

# For each c10d operator: its name in torch.distributed, and the positions of the arguments that it reads and
# writes.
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
# In the order of torch's ReduceOp enum.
_REDUCTIONS = ("sum", "avg", "product", "min", "max", "band", "bor", "bxor", "premul_sum")
_UNUSED_TAG = 2**31 - 7  # no rank ever sends a message with this tag


@dataclass
class CollectiveLaunch:
    """One collective or point-to-point message, described just before it starts."""

    name: str
    group: tuple[int, ...]  # the ranks that take part
    channel: str  # its group, as in 0,1; or its sender and receiver, as in 0>1
    arguments: dict[str, Any]
    reads: dict[str, torch.Tensor]
    writes: dict[str, torch.Tensor]
    work: Any = None  # torch's handle, once it has started

    def wait(self) -> bool:
        """Wait for a collective, and return whether it has completed without an error.

        A point-to-point message is only polled, since a second wait for it would never return.
        """
        if self.work is None:
            return True
        if self.name in ("send", "recv"):
            return bool(self.work.is_completed())
        with suppress(RuntimeError):  # the caller's own wait raises it again
            self.work.wait()
            return True
        return False


# A listener is called before a collective starts. What it returns, if anything, is called just after.
Listener = Callable[[CollectiveLaunch], Callable[[], object] | None]


class TorchNetwork:
    """This rank's link to the others. It implements the ``Network`` protocol for torch.distributed."""

    def __init__(self) -> None:
        self.rank = dist.get_rank()
        self.size = dist.get_world_size()
        self._store = private.default_store()
        self._world = private.process_groups()
        self._group = weakref.ref(dist.group.WORLD)
        self._launched: Counter[str] = Counter()
        self._latest: dict[str, Any] = {}  # the work last started on each channel, until it is done
        self._listeners: list[Listener] = []
        self._library = torch.library.Library("c10d", "IMPL")
        # BackendSelect is the last dispatch key before a backend. DDP's reducer passes it too, although that
        # never enters Python.
        for name in _OPERATORS:
            if (packet := getattr(torch.ops.c10d, name, None)) is not None:
                kernel = partial(self._dispatch_and_notify, name, packet.default, private.BACKEND_KEYS)
                self._library.impl(name, kernel, "BackendSelect", with_keyset=True)

    def is_current(self) -> bool:
        """Whether the process group for which this was made is still the default one."""
        return dist.is_initialized() and self._group() is dist.group.WORLD

    def close(self) -> None:
        private.destroy_library(self._library)
        self._latest.clear()

    def put(self, key: str, data: bytes) -> None:
        with _store_errors():
            self._store.set(key, data)

    def get(self, key: str) -> bytes | None:
        """Return what is stored under the key, or None if nothing is yet. It does not wait."""
        with _store_errors():
            return bytes(self._store.get(key)) if self._store.check([key]) else None

    def launched(self) -> dict[str, int]:
        """Return how many collectives this rank has started on each channel."""
        return dict(self._launched)

    def unfinished(self) -> list[str]:
        """Return the channels on which this rank's latest collective is still under way."""
        for channel, work in list(self._latest.items()):
            with suppress(RuntimeError):
                if work.is_completed() and self._latest.get(channel) is work:
                    del self._latest[channel]
        return list(self._latest)

    def sever(self) -> None:
        """Abort every process group, so that no rank goes on waiting for a collective with this one."""
        for group, (backend, _) in list(self._world.pg_map.items()):
            with suppress(Exception):
                if "gloo" in str(backend) or str(backend) == "undefined":
                    # gloo cannot abort, but after a timeout it closes all its connections.
                    group.recv_anysource([torch.empty(1)], _UNUSED_TAG).wait(timedelta(milliseconds=1))
            with suppress(Exception):
                group.abort()

    @contextmanager
    def listening(self, listener: Listener) -> Iterator[None]:
        """Tell ``listener`` of each collective that is launched within the block."""
        self._listeners.append(listener)
        try:
            yield
        finally:
            self._listeners.remove(listener)

    def _dispatch_and_notify(
        self, name: str, op: Any, below: Any, keys: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Run a c10d operator on its backend, and tell the listeners before and after it starts."""
        __tracebackhide__ = True
        communication.refuse_in_rerun(_OPERATORS[name][0])
        with private.no_function_modes():
            launch = self._describe_and_count_call(name, op, args)
        callbacks = [listener(launch) for listener in self._listeners]
        with private.no_function_modes():
            result = op.redispatch(keys & below, *args, **kwargs)
        boxed = result[-1] if isinstance(result, tuple) else result
        if boxed is not None:
            launch.work = self._latest[launch.channel] = dist.Work.unbox(boxed)
        for callback in filter(None, callbacks):
            callback()
        return result

    def _describe_and_count_call(self, operator: str, op: Any, args: tuple[Any, ...]) -> CollectiveLaunch:
        """Describe a call of a c10d operator, and count it on its channel."""
        name, read_position, write_position = _OPERATORS[operator]
        given = {
            argument.name: value
            for argument, value in zip(private.schema_of(op).arguments, args, strict=False)
        }
        ranks = self._ranks_of(dist.ProcessGroup.unbox(given["process_group"]))
        settings: dict[str, Any] = {}
        if "reduce_op" in given and (kind := _reduce_op_number(given["reduce_op"])) is not None:
            settings["op"] = _REDUCTIONS[min(kind, len(_REDUCTIONS) - 1)]
        for key in given.keys() & {"root_rank", "src", "dst"}:
            settings[key.removesuffix("_rank")] = ranks[given[key]]
        if name == "send":
            ranks = self.rank, settings["dst"]
        elif name == "recv":
            ranks = settings.get("src", -1), self.rank
        separator = ">" if name in ("send", "recv") else ","
        channel = separator.join(map(str, ranks))
        self._launched[channel] += 1
        reads = _tensors_at(args, read_position)
        writes = _tensors_at(args, write_position)
        if name == "broadcast":  # the root only sends, and the others only receive
            if settings["root"] == self.rank:
                writes = {}
            else:
                reads = {}
        literals = {"group": list(ranks), **dict(sorted(settings.items()))}
        return CollectiveLaunch(
            name, group=ranks, channel=channel, arguments=literals, reads=reads, writes=writes
        )

    def _ranks_of(self, group: Any) -> tuple[int, ...]:
        try:
            return tuple(dist.get_process_group_ranks(group))
        except (KeyError, ValueError):  # the group was made without torch.distributed
            return tuple(range(self.size))


def _reduce_op_number(boxed: Any) -> int | None:
    """Return the number of a collective's ``ReduceOp``, or None if it cannot be told.

    In older torch the boxed argument does not say, so it is read from the frame of the Python call.
    """
    if hasattr(boxed, "op"):
        return int(boxed.op())
    frame = callers.python_api_frame()
    asked: Any = frame.f_locals.get("op") if frame else None  # a ReduceOp, or a member of its enum
    return getattr(getattr(asked, "op", asked), "value", None)


def _tensors_at(args: tuple[Any, ...], position: int | None) -> dict[str, torch.Tensor]:
    """Return the tensors of one argument by slot. A list of one item counts as that item."""
    if position is None:
        return {}
    value = args[position]
    while isinstance(value, list) and len(value) == 1:
        value = value[0]
    return arguments.tensors_in(value, str(position))


@contextmanager
def _store_errors() -> Iterator[None]:
    """Turn an error of the store into the ConnectionError that the protocol promises."""
    try:
        yield
    except RuntimeError as error:
        raise ConnectionError(str(error)) from None


def connect() -> TorchNetwork | None:
    """Return the link to the other ranks, or None if there is no process group."""
    return TorchNetwork() if dist.is_available() and dist.is_initialized() else None


@contextmanager
def joined(rank: int, size: int, folder: Path, backend: str, seconds: float) -> Iterator[None]:
    """Join a process group as one of ``size`` ranks on this machine, which meet through ``folder``."""
    if backend == "gloo":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    elif kind := {"nccl": "cuda", "hccl": "npu", "xccl": "xpu"}.get(backend):
        getattr(torch, kind).set_device(rank)
    torch.set_num_threads(max(1, torch.get_num_threads() // size))
    store = private.file_store(str(folder / "store"), size)
    dist.init_process_group(
        backend, store=store, rank=rank, world_size=size, timeout=timedelta(seconds=seconds)
    )
    yield


def available_backends() -> list[str]:
    """List the distributed backends that this torch can use."""
    known = dist.Backend.backend_list if dist.is_available() else []
    return [name for name in known if name not in ("undefined", "fake") and dist.is_backend_available(name)]
