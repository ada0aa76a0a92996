"""The two torch modes through which calls reach the recorder."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from pytest_msprobe.frameworks.torch import host, private, subclasses
from pytest_msprobe.frameworks.torch.capture import arguments

Handler = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]

# The layers in these modules take their fused fast path only if no torch function mode is on.
_FAST_PATH_MODULES = ("torch.nn.modules.transformer", "torch.nn.modules.activation")
# An op that has a kernel for the CPU stays whole on every device, so that devices can share a golden.
_BEFORE_DECOMPOSITION = ("CPU", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")


class FunctionMode(TorchFunctionMode):
    """A torch function mode that hands every call to ``handler``."""

    def __init__(self, handler: Handler) -> None:
        super().__init__()
        self._handler = handler

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        __tracebackhide__ = True
        return self._handler(func, args, kwargs or {})

    def __exit__(self, *_: object) -> None:
        """Remove only this mode. One that the test entered later, and has not left yet, stays on."""
        for mode in [private.pop_mode() for _ in private.function_modes()][::-1]:
            if mode is not self:
                private.push_mode(mode)


class KernelMode(private.DispatchMode):  # type: ignore[misc]
    """A dispatch mode that hands every kernel call to ``handler``.

    With ``opens_wrappers``, a call on a wrapper subclass is left to that class, and the handler gets the
    plain kernels that the class runs.
    """

    supports_higher_order_operators = True

    def __init__(self, handler: Handler, *, opens_wrappers: bool = True) -> None:
        super().__init__()
        self._handler = handler
        self._opens_wrappers = opens_wrappers

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        __tracebackhide__ = True
        kwargs = kwargs or {}
        keys = torch.DispatchKey
        with private.no_function_modes():
            eligible = isinstance(func, private.OpOverload) and (
                self._opens_wrappers or func.namespace == "aten"
            )
            decomposes = eligible and _needs_decomposing(func, args, kwargs)
            opens = bool(types) and self._opens_wrappers and _can_be_opened(func, args, kwargs)
        if opens:
            return NotImplemented  # the subclass then runs the call, with this mode still on
        if decomposes:
            # Under inference_mode, composite ops arrive whole. op.decompose() would change the bits of their
            # results, so the dispatcher's own decomposition is called.
            with self:
                return private.caller_by_key(func)(keys.CompositeImplicitAutograd, *args, **kwargs)
        # Without these keys a kernel's inner calls ignore lazy conjugation, and complex pinv is wrong.
        excluded = private.excluded_keys().remove(keys.Conjugate).remove(keys.Negative)
        included = private.included_keys()
        with private.forced_keys(included, excluded), private.no_function_modes():
            return self._handler(func, args, kwargs)


class WatchingMode(KernelMode):
    """A kernel mode that changes no result, and is removed while compiled code runs.

    Other kernel modes change what a rerun computes, so they stay on for the eager form of that code.
    """


def _can_be_opened(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether the call takes a wrapper subclass, other than DTensor, that holds plain tensors."""
    tensors = arguments.tensors_in([args, kwargs], "").values()
    if isinstance(func, private.HigherOrderOp) or any(map(host.is_distributed, tensors)):
        return False
    return any(map(subclasses.holds_tensors, tensors))


def _needs_decomposing(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether the dispatcher would answer this call with torch's decomposition, and no kernel of its own."""
    if not torch.is_inference_mode_enabled():
        return False
    name = func.name()
    if not private.is_dispatched(name):
        return False
    has_kernel = partial(private.has_kernel, name)
    if not has_kernel("CompositeImplicitAutograd") or any(map(has_kernel, _BEFORE_DECOMPOSITION)):
        return False
    backends: list[object] = []
    if kwargs.get("device") is not None:
        backends.append(private.key_of_device(torch.device(kwargs["device"]).type))
    for tensor in arguments.tensors_in([args, kwargs], "").values():
        if subclasses.is_wrapper(tensor):  # the subclass is asked first, and may have a kernel
            return False
        if tensor.is_nested:
            backends.append("CompositeImplicitAutogradNestedTensor")
        backends.append((private.keys_of_tensor(tensor) & private.BACKEND_KEYS).highestPriorityTypeId())
    return not any(map(has_kernel, backends))


@contextmanager
def _without_recorders() -> Iterator[None]:
    """Remove our function modes for a while, and leave the user's on."""
    modes = [private.pop_mode() for _ in private.function_modes()][::-1]
    others = [mode for mode in modes if not isinstance(mode, FunctionMode)]
    for mode in others:
        private.push_mode(mode)
    try:
        yield
    finally:
        for _ in others:
            private.pop_mode()
        for mode in modes:
            private.push_mode(mode)


def hide_modes_from_attention(has_torch_function: Callable[[Any], bool]) -> Callable[[Any], bool]:
    """Wrap ``has_torch_function`` so that attention layers do not see our modes.

    If they found a mode they would give up their fused kernel, which is the one that users ship.
    """

    def check_torch_function(tensors: Any) -> bool:
        if sys._getframe(1).f_globals.get("__name__") not in (*_FAST_PATH_MODULES, __name__):
            return has_torch_function(tensors)
        with _without_recorders():
            return has_torch_function(tensors)

    return check_torch_function
