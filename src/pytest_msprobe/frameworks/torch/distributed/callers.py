"""Who makes a call in a distributed run: the model, or one of torch's libraries that parallelise it.

Their buckets, padding and copies change from release to release, so a trace holds only what they deliver.
"""

from __future__ import annotations

import sys
from functools import lru_cache
from importlib.machinery import PathFinder
from pathlib import Path
from types import FrameType
from typing import Literal

import torch

from pytest_msprobe.frameworks.torch import private
from pytest_msprobe.trace.source import Locator

Caller = Literal["model", "wrapper", "subclass"]  # a wrapper is DDP or FSDP, and a subclass DTensor

_TORCH = Path(torch.__file__).parent
_ADAPTER = Path(private.__file__).parent
# The folders whose frames lie between a caller and the recorder. Ours in any other, such as a reference
# or the eager form of compiled code, make calls of their own.
_OURS = {_ADAPTER / folder for folder in ("", "capture", "distributed", "replay", "training")}
_WRAPPERS = (
    "nn/parallel/distributed.py",
    "distributed/algorithms/ddp_comm_hooks/",
    "distributed/algorithms/join.py",
    "distributed/fsdp/_fully_shard/_fsdp_collectives.py",
    "distributed/fsdp/_fully_shard/_fsdp_init.py",
    "distributed/fsdp/_fully_shard/_fsdp_param",
    "distributed/utils.py",
)
_SUBCLASSES = ("distributed/tensor/_dispatch.py", "distributed/tensor/_sharding_prop.py")


@lru_cache(maxsize=4096)
def _role(file: str, function: str) -> str:
    path = Path(file)
    if path.parent in _OURS:
        return "module" if function == "call_module" else "between"
    if not path.is_relative_to(_TORCH):
        return "between" if path.name == "contextlib.py" else "user"
    inner = path.relative_to(_TORCH).as_posix()
    if inner.startswith(_WRAPPERS) or (inner == "distributed/distributed_c10d.py" and "object" in function):
        return "wrapper"
    if inner.startswith(_SUBCLASSES) or (
        inner.startswith("distributed/") and function == "__torch_dispatch__"
    ):
        return "subclass"
    return "engine" if function == "_engine_run_backward" else "between"


def caller() -> Caller:
    frame: FrameType | None = sys._getframe(1)
    in_hook = type(private.current_node()) is private.LeafNode
    outermost = None
    while frame is not None:
        role = _role(frame.f_code.co_filename, frame.f_code.co_name)
        if role == "wrapper" or role == "subclass":
            return role  # type: ignore[return-value]
        if role in ("module", "engine") or (role == "user" and not in_hook):
            break
        outermost = frame if role == "user" else outermost
        frame = frame.f_back
    # A communication hook is the user's code, but it works on DDP's buckets.
    if outermost and any(type(value).__name__ == "GradBucket" for value in outermost.f_locals.values()):
        return "wrapper"
    return "model"


def python_api_frame() -> FrameType | None:
    """The function of torch.distributed that has launched a collective, unless C++ has."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and Path(frame.f_code.co_filename).parent in _OURS:
        frame = frame.f_back
    return frame if frame and frame.f_code.co_filename.endswith("distributed_c10d.py") else None


def locator(root: Path) -> Locator:
    triton = PathFinder.find_spec("triton")
    return Locator(root, [_TORCH, *map(Path, (triton and triton.submodule_search_locations) or ())])
