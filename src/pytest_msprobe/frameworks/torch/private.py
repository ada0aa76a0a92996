"""The private parts of torch that the adapter relies on, probed in one place."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import reduce
from typing import Any

import torch

from pytest_msprobe.errors import MsprobeError

_REQUIRED = object()


def probe(path: str, default: Any = _REQUIRED) -> Any:
    """Return the object at ``path``, which is written as ``module:attribute``.

    If torch lacks it, this returns ``default``, or raises MsprobeError if none is given.
    """
    module, _, attribute = path.partition(":")
    try:
        return reduce(getattr, attribute.split("."), importlib.import_module(module))
    except (ImportError, AttributeError):
        if default is not _REQUIRED:
            return default
        raise MsprobeError(
            f"torch {torch.__version__} has no {path.replace(':', '.')}, which pytest-msprobe needs. "
            "It works with torch 2.6 to 2.13; for a later one, upgrade pytest-msprobe."
        ) from None


Guard = Callable[[], AbstractContextManager[Any]]

sequence_number: Callable[[], int] = probe("torch.autograd:_get_sequence_nr")
graph_task: Callable[[], int] = probe("torch:_C._current_graph_task_id")
current_node: Callable[[], Any] = probe("torch:_C._current_autograd_node")
keeps_graph: Callable[[], bool] = probe("torch:_C._autograd._get_current_graph_task_keep_graph", lambda: True)
function_modes: Callable[[], list[Any]] = probe("torch.overrides:_get_current_function_mode_stack")
count_modes: Callable[[], int] = probe("torch:_C._len_torch_function_stack")
mode_at: Callable[[int], Any] = probe("torch:_C._get_function_stack_at")
count_dispatch_modes: Callable[[], int] = probe("torch:_C._len_torch_dispatch_stack")
push_dispatch_mode: Callable[[Any], None] = probe("torch:_C._push_on_torch_dispatch_stack")
pop_dispatch_mode: Callable[[None], Any] = probe("torch:_C._pop_torch_dispatch_stack")
transforms_active: Callable[[], bool] = probe("torch:_C._are_functorch_transforms_active")
push_mode: Callable[[Any], None] = probe("torch.overrides:_push_mode")
pop_mode: Callable[[], Any] = probe("torch.overrides:_pop_mode")
no_function_modes: Guard = probe("torch:_C.DisableTorchFunction")
no_dispatch_modes: Guard = probe("torch:_C._DisableTorchDispatch")
popped_dispatch_modes: Guard = probe("torch.utils._python_dispatch:_disable_current_modes")
no_transforms: Guard = probe("torch:_C._DisableFuncTorch", nullcontext)
is_wrapped: Callable[[Any], bool] = probe("torch:_C._functorch.is_functorch_wrapped_tensor", lambda _: False)
unwrap: Callable[[Any], Any] = probe("torch:_C._functorch.get_unwrapped", None)
mkldnn_enabled: Callable[[], bool] = probe("torch:_C._get_mkldnn_enabled")
cudnn_enabled: Callable[[], bool] = probe("torch:_C._get_cudnn_enabled")
storage_users: Callable[[int], int] = probe("torch:_C._storage_Use_Count", lambda _: 1)
has_kernel: Callable[[str, Any], bool] = probe("torch:_C._dispatch_has_kernel_for_dispatch_key")
resolve_packet: Callable[..., str] = probe("torch:_C._jit_resolve_packet")
DispatchMode: Any = probe("torch.utils._python_dispatch:TorchDispatchMode")
SEES_HIGHER_ORDER_OPS = hasattr(DispatchMode, "supports_higher_order_operators")
FakeTensor: Any = probe("torch._subclasses.fake_tensor:FakeTensor")
no_torch_function: Any = probe("torch:_C._disabled_torch_function_impl")
asks_subclasses: Callable[[], bool] = probe("torch:_C._is_torch_function_enabled")
OpOverload: Any = probe("torch._ops:OpOverload")
OpPacket: Any = probe("torch._ops:OpOverloadPacket")
HigherOrderOp: Any = probe("torch._ops:HigherOrderOperator")
FunctionBase: Any = probe("torch.autograd.function:_SingleLevelFunction")
LeafNode: Any = probe("torch:_C._functions.AccumulateGrad")
FunctionNode: Any = probe("torch.autograd.function:BackwardCFunction")
is_tracing: Callable[[], bool] = probe("torch:_C._is_tracing", lambda: False)


@contextmanager
def no_tracing() -> Iterator[None]:
    """Hide from ``torch.jit.trace``, which would trace our own calls and hand us sizes as tensors."""
    if not is_tracing():
        yield
        return
    state = probe("torch:_C._get_tracing_state")()
    set_state = probe("torch:_C._set_tracing_state")
    set_state(None)
    try:
        yield
    finally:
        set_state(state)


def decompositions() -> dict[Any, Callable[..., Any]]:
    """Return torch's table of kernels written in terms of simpler ones. It takes a second to import."""
    table: dict[Any, Callable[..., Any]] = probe("torch._decomp:decomposition_table", {})
    return table


@contextmanager
def without_mkldnn() -> Iterator[None]:
    """Turn oneDNN off within the block. ``torch.backends.mkldnn.flags`` would set other switches too."""
    was = mkldnn_enabled()
    switch = probe("torch:_C._set_mkldnn_enabled")
    switch(False)
    try:
        yield
    finally:
        switch(was)
