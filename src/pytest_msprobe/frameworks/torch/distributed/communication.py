"""Tell whether one rank may run a user's op again by itself, without leaving the others waiting."""

from __future__ import annotations

import re
import threading
from typing import Any

import torch.distributed as dist

from pytest_msprobe.frameworks.torch import private
from pytest_msprobe.frameworks.torch.unwatched import UnwatchedThread

# Some kernels call HCCL or NCCL themselves, where no listener sees them. Only their names and schemas tell.
_COLLECTIVE_NAME = re.compile(r"all_?(reduce|gather|to_?all)|reduce_?scatter|moe_distribute|^symm_mem::")
_GROUP_ARGUMENT = re.compile(r"hcom\w*|comm|communicator|group_(name|ep|tp)|process_group")


def names_collective(name: str) -> bool:
    """Whether an op's name suggests that it talks to other ranks."""
    return bool(_COLLECTIVE_NAME.search(name))


def declares_collective(schema: Any) -> bool:
    """Whether the op is named after a collective, or takes a group of ranks."""
    return names_collective(schema.name) or any(_GROUP_ARGUMENT.fullmatch(a.name) for a in schema.arguments)


def has_peers() -> bool:
    """Whether this process is one of several ranks."""
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def is_listened_to() -> bool:
    """Whether collectives pass through a check's listener.

    They do not if the process group was made during the check.
    """
    return bool(private.has_kernel("c10d::allreduce_", "BackendSelect"))


def refuse_in_rerun(name: str) -> None:
    """Raise if an op launches a collective while it is being rerun, since no other rank would join it."""
    if isinstance(threading.current_thread(), UnwatchedThread):
        raise RuntimeError(f"An op that is run again on one rank cannot call {name}.")
