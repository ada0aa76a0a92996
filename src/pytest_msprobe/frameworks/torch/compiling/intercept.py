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
from types import CodeType, FrameType
from typing import Any

from torch import nn

from pytest_msprobe.frameworks.patches import lifted, patched, unpatched
from pytest_msprobe.frameworks.torch import private
from pytest_msprobe.frameworks.torch.capture.modes import FunctionMode, WatchingMode
from pytest_msprobe.frameworks.torch.compiling import entry

Hooks = dict[int, Callable[..., Any]]
StepHooks = tuple[Hooks, Hooks]  # before and after

_HOME = "torch._dynamo.eval_frame"
_DYNAMO = "torch:_C._dynamo.eval_frame"
_set_callback: Callable[[Any], Any] = private.probe(f"{_DYNAMO}.set_eval_frame")
_dispatch_modes: Callable[[], list[Any]] = private.probe(
    "torch.utils._python_dispatch:_get_current_dispatch_mode_stack"
)


class CompiledCall:
    """One call of a compiled function, which has not begun."""

    def __init__(self, wrapper: FrameType, handler: Callable[[CompiledCall], Any], lock: Any) -> None:
        names = wrapper.f_locals
        self._given: Callable[..., Any] = names["fn"]  # it may be the stand-in of an enclosing check
        self._context = names.get("self")
        self._wrapper: FrameType | None = wrapper
        self._handler = handler
        self._lock = lock
        self._thread = threading.get_ident()
        self._callback: Any = None
        self.function: Callable[..., Any] = getattr(self._given, "function_of_call", self._given)
        self.caller: str = wrapper.f_back.f_globals.get("__name__", "") if wrapper.f_back else ""
        self.args: tuple[Any, ...] = ()
        self.kwargs: dict[str, Any] = {}

    @property
    def function_of_call(self) -> Callable[..., Any]:
        return self.function

    @property
    def module(self) -> nn.Module | None:
        """The module that was given to torch.compile. ``Module.compile()`` is entered as usual."""
        inner = inspect.unwrap(self.function, stop=lambda function: isinstance(function, nn.Module))
        if getattr(inner, "__func__", None) is nn.Module._wrapped_call_impl:
            inner = inner.__self__
        return inner if isinstance(inner, nn.Module) else None

    @property
    def backend(self) -> Any:
        found = getattr(self._context, "callback", None)
        while inner := vars(found).get("_torchdynamo_orig_backend") or vars(found).get(
            "_torchdynamo_orig_callable"
        ):
            found = inner
        return found

    @property
    def dynamic(self) -> bool | None:
        return getattr(self._context, "_dynamic", None)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """The wrapper calls this in place of the user's function, with Dynamo on."""
        __tracebackhide__ = True
        callback = _set_callback(None)
        try:
            if self._wrapper is None or threading.get_ident() != self._thread:
                return _call_with(callback, self._given, args, kwargs)  # another thread's call
            _set_function(self._wrapper, self._given)
            self._wrapper = None
            self._lock.release()
            self._callback = callback
            self.args = args
            self.kwargs = kwargs
            return self._handler(self)
        finally:
            _set_callback(callback)

    def run(self) -> Any:
        """Make the call as it would be made with no check."""
        __tracebackhide__ = True
        with self.out_of_sight():
            return _call_with(self._callback, self._given, self.args, self.kwargs)

    def out_of_sight(self) -> AbstractContextManager[None]:
        """Unless an enclosing check has yet to see the call."""
        return out_of_sight() if self._given is self.function else nullcontext()

    def run_eagerly(self) -> Any:
        __tracebackhide__ = True
        # Otherwise fullgraph=True raises, as no frame was compiled.
        count = private.probe(f"{_DYNAMO}.set_fullgraph_compiled_frame_count", None)
        if count is not None and (before := count(-1)) >= 0:
            count(before + 1)
        module = self.module if self._given is self.function else None
        return (self._given if module is None else module)(*self.args, **self.kwargs)


def _call_with(callback: Any, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    __tracebackhide__ = True
    _set_callback(callback)
    try:
        return function(*args, **kwargs)
    finally:
        _set_callback(None)


def _set_function(wrapper: FrameType, function: Any) -> None:
    wrapper.f_locals["fn"] = function
    if sys.version_info < (3, 13):  # from then on, f_locals writes through
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(wrapper), ctypes.c_int(0))


@contextmanager
def intercepting(handler: Callable[[CompiledCall], Any]) -> Iterator[None]:
    """``handler`` makes each call of compiled code, and returns its result."""
    lock = threading.Lock()  # all threads share a wrapper's function, so one replaces it at a time

    def replace_function(wrapper: FrameType, compiling: bool) -> None:
        if compiling and "fn" in wrapper.f_code.co_freevars and _stance() != "force_eager":
            lock.acquire()
            _set_function(wrapper, CompiledCall(wrapper, handler, lock))

    context, module = (
        private.probe(f"{_HOME}:{name}") for name in ("_TorchDynamoContext", "OptimizedModule")
    )
    wrap = context.__call__
    initialize = module._initialize

    # A wrapper that is made during the check must not keep a patch as the function to compile.
    @functools.wraps(wrap)
    def wrap_unpatched(self: Any, function: Any) -> Any:
        function = unpatched(function)
        with lifted():
            return wrap(self, function)

    def initialize_unpatched(self: Any) -> None:
        with lifted():
            initialize(self)

    private.probe(f"{_HOME}:skip_code")(CompiledCall.__call__.__code__)
    with (
        entry.switches(replace_function),
        patched(context, "__call__", wrap_unpatched),
        patched(module, "_initialize", initialize_unpatched),
    ):
        yield


def _stance() -> str:
    return str(sys.modules[_HOME]._stance.stance)


def never_trace(code: CodeType) -> None:
    """Have Dynamo leave this code alone, and all that it calls."""
    set_strategy = private.probe(f"{_DYNAMO}.set_code_exec_strategy", None)
    if set_strategy is None:
        private.probe(f"{_HOME}:skip_code")(code)
        return
    skip = private.probe(f"{_DYNAMO}._FrameAction.SKIP")
    set_strategy(code, private.probe(f"{_DYNAMO}._FrameExecStrategy")(skip, skip))


@contextmanager
def out_of_sight() -> Iterator[None]:
    """Without the plugin's patches, modes and hooks. Dynamo would trace them, or compile anew, or give up."""
    with lifted(), without_our_hooks(global_step_hooks()), _without_our_modes():
        yield


def is_watched() -> bool:
    """Whether a check is recording this thread's ops."""
    return any(isinstance(mode, FunctionMode) for mode in private.function_modes())


def global_step_hooks() -> StepHooks:
    """The tables of hooks that run before and after every optimizer's step."""
    home = vars(sys.modules["torch.optim.optimizer"])
    return home["_global_optimizer_pre_hooks"], home["_global_optimizer_post_hooks"]


def our_hooks(table: Hooks) -> Hooks:
    homes = {key: getattr(getattr(hook, "func", hook), "__module__", "") or "" for key, hook in table.items()}
    return {key: table[key] for key, home in homes.items() if home.startswith("pytest_msprobe.")}


@contextmanager
def without_our_hooks(tables: Sequence[Hooks]) -> Iterator[None]:
    removed = [our_hooks(table) for table in tables]
    for table, hooks in zip(tables, removed, strict=True):
        for key in hooks:
            table.pop(key, None)
    try:
        yield
    finally:
        for table, hooks in zip(tables, removed, strict=True):
            for key, hook in sorted((table | hooks).items()) if hooks else ():  # keys go by age
                table.pop(key, None)
                table[key] = hook


@contextmanager
def _without_our_modes() -> Iterator[None]:
    functions = private.function_modes()
    kernels = _dispatch_modes()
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
    """Not by popping: entering a mode also sets flags, and those turn the compiler off."""
    if len(old) != len(new):
        for mode in reversed(old):
            private.DispatchMode.__exit__(mode, None, None, None)
        for mode in new:
            private.DispatchMode.__enter__(mode)
