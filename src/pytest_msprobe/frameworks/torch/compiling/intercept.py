"""Take over the calls of whatever torch.compile has wrapped, and hide the plugin from the compiler.

Wrappers may be older than the check, so there is nothing to patch in them. But each asks a function of its
module for Dynamo's callback just before it calls the user's function. At that moment the function is replaced
in the wrapper's frame, as a debugger would, for that one call.
"""

from __future__ import annotations

import ctypes
import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import FrameType
from typing import Any

from torch import nn

from pytest_msprobe.frameworks.patches import original_function, patched, suspend_patches
from pytest_msprobe.frameworks.torch import private
from pytest_msprobe.frameworks.torch.capture.modes import FunctionMode, WatchingMode
from pytest_msprobe.frameworks.torch.compiling import entry
from pytest_msprobe.frameworks.torch.private import torch_compile

Hooks = dict[int, Callable[..., Any]]
StepHooks = tuple[Hooks, Hooks]  # before and after


class CompiledCall:
    """One call of a compiled function, caught before it begins.

    For that one call, this object takes the function's place in the wrapper.
    """

    def __init__(self, wrapper: FrameType, handler: Callable[[CompiledCall], Any], lock: Any) -> None:
        names = wrapper.f_locals
        self._replaced: Callable[..., Any] = names["fn"]  # this may be the CompiledCall of an enclosing check
        self._context = names.get("self")
        self._wrapper: FrameType | None = wrapper
        self._handler = handler
        self._lock = lock
        self._thread = threading.get_ident()
        self._callback: Any = None
        # The user's own function.
        self.function: Callable[..., Any] = getattr(self._replaced, "function_of_call", self._replaced)
        # The name of the Python module that makes the call.
        self.caller: str = wrapper.f_back.f_globals.get("__name__", "") if wrapper.f_back else ""
        self.args: tuple[Any, ...] = ()
        self.kwargs: dict[str, Any] = {}

    @property
    def function_of_call(self) -> Callable[..., Any]:
        """The user's own function, for the CompiledCall of an inner check that wraps this one."""
        return self.function

    @property
    def module(self) -> nn.Module | None:
        """The module that was given to torch.compile, or None for a function.

        A module that was compiled by ``Module.compile()`` gives None too, as it is entered like any other.
        """
        inner = inspect.unwrap(self.function, stop=lambda function: isinstance(function, nn.Module))
        if private.is_module_call(inner):
            inner = inner.__self__
        return inner if isinstance(inner, nn.Module) else None

    @property
    def backend(self) -> Any:
        """The compiler backend, from beneath Dynamo's own wrappers."""
        return torch_compile.backend_of(self._context)

    @property
    def dynamic(self) -> bool | None:
        """The ``dynamic=`` argument of torch.compile."""
        return torch_compile.dynamic_argument(self._context)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Put the user's function back, and hand the call to the handler.

        The wrapper calls this in place of the user's function, with Dynamo on.
        """
        __tracebackhide__ = True
        callback = torch_compile.set_callback(None)
        try:
            if self._wrapper is None or threading.get_ident() != self._thread:
                return _call_with(callback, self._replaced, args, kwargs)  # another thread's call
            _set_function(self._wrapper, self._replaced)
            self._wrapper = None
            self._lock.release()
            self._callback = callback
            self.args = args
            self.kwargs = kwargs
            return self._handler(self)
        finally:
            torch_compile.set_callback(callback)

    def run(self) -> Any:
        """Make the call as it would be made with no check."""
        __tracebackhide__ = True
        with self.hidden_from_compiler():
            return _call_with(self._callback, self._replaced, self.args, self.kwargs)

    def hidden_from_compiler(self) -> AbstractContextManager[None]:
        """Hide the plugin from the compiler, unless an enclosing check has yet to see the call."""
        return hidden_from_compiler() if self._replaced is self.function else nullcontext()

    def run_eagerly(self) -> Any:
        """Make the call without the compiler, so that its ops can be recorded one by one."""
        __tracebackhide__ = True
        torch_compile.count_compiled_frame()
        module = self.module if self._replaced is self.function else None
        return (self._replaced if module is None else module)(*self.args, **self.kwargs)


def _call_with(callback: Any, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call a function with this Dynamo callback set, and turn Dynamo off afterwards."""
    __tracebackhide__ = True
    torch_compile.set_callback(callback)
    try:
        return function(*args, **kwargs)
    finally:
        torch_compile.set_callback(None)


def _set_function(wrapper: FrameType, function: Any) -> None:
    """Replace the function that the wrapper running in this frame is about to call."""
    wrapper.f_locals["fn"] = function
    if sys.version_info < (3, 13):  # from then on, f_locals writes through
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(wrapper), ctypes.c_int(0))


@contextmanager
def intercept_compiled_calls(handler: Callable[[CompiledCall], Any]) -> Iterator[None]:
    """Within the block, have ``handler`` make each call of compiled code and return its result."""
    lock = threading.Lock()  # all threads share a wrapper's function, so one replaces it at a time

    def replace_function(wrapper: FrameType, compiling: bool) -> None:
        if (
            compiling
            and "fn" in wrapper.f_code.co_freevars
            and torch_compile.current_stance() != "force_eager"
        ):
            lock.acquire()
            _set_function(wrapper, CompiledCall(wrapper, handler, lock))

    context = torch_compile.context_class()
    wrap = context.__call__
    initialize = torch_compile.module_initializer()

    # A wrapper that is made during the check must not keep a patch as the function to compile.
    @functools.wraps(wrap)
    def wrap_unpatched(self: Any, function: Any) -> Any:
        function = original_function(function)
        with suspend_patches():
            return wrap(self, function)

    def initialize_unpatched(self: Any) -> None:
        with suspend_patches():
            initialize(self)

    torch_compile.skip_code(CompiledCall.__call__.__code__)
    with (
        entry.watch_dynamo_switches(replace_function),
        patched(context, "__call__", wrap_unpatched),
        torch_compile.patch_module_initializer(initialize_unpatched),
    ):
        yield


@contextmanager
def hidden_from_compiler() -> Iterator[None]:
    """Remove the plugin's patches, modes and hooks for the length of the block.

    Dynamo would otherwise trace them, compile anew because of them, or give up.
    """
    with suspend_patches(), without_our_hooks(private.global_step_hooks()), _without_our_modes():
        yield


def is_watched() -> bool:
    """Whether a check is recording this thread's ops."""
    return any(isinstance(mode, FunctionMode) for mode in private.function_modes())


def our_hooks(table: Hooks) -> Hooks:
    """Return the hooks in the table that this plugin has registered."""
    return {key: hook for key, hook in table.items() if _is_ours(hook)}


def _is_ours(hook: Callable[..., Any]) -> bool:
    function = getattr(hook, "func", hook)  # beneath a partial
    module = getattr(function, "__module__", "") or ""
    return module.startswith("pytest_msprobe.")


@contextmanager
def without_our_hooks(tables: Sequence[Hooks]) -> Iterator[None]:
    """Take our hooks out of these tables for the length of the block, and put them back in order."""
    removed = [our_hooks(table) for table in tables]
    for table, hooks in zip(tables, removed, strict=True):
        for key in hooks:
            table.pop(key, None)
    try:
        yield
    finally:
        for table, hooks in zip(tables, removed, strict=True):
            if not hooks:
                continue
            for key, hook in sorted((table | hooks).items()):  # the keys rise in the order of registration
                table.pop(key, None)
                table[key] = hook


@contextmanager
def _without_our_modes() -> Iterator[None]:
    """Take the modes that only watch off both mode stacks, and leave all others on."""
    functions = private.function_modes()
    kernels = private.dispatch_modes()
    other_functions = [mode for mode in functions if not isinstance(mode, FunctionMode)]
    other_kernels = [mode for mode in kernels if not isinstance(mode, WatchingMode)]
    _change_function_modes(functions, other_functions)
    _change_dispatch_modes(kernels, other_kernels)
    try:
        yield
    finally:
        _change_dispatch_modes(other_kernels, kernels)
        _change_function_modes(other_functions, functions)


def _change_function_modes(old: list[Any], new: list[Any]) -> None:
    for _ in old:
        private.pop_mode()
    for mode in new:
        private.push_mode(mode)


def _change_dispatch_modes(old: list[Any], new: list[Any]) -> None:
    """Leave the ``old`` dispatch modes, and enter the ``new`` ones.

    Popping them would not do: entering a mode also sets flags, and those turn the compiler off.
    """
    if len(old) != len(new):
        for mode in reversed(old):
            private.DispatchMode.__exit__(mode, None, None, None)
        for mode in new:
            private.DispatchMode.__enter__(mode)
