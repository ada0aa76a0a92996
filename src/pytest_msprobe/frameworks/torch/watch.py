"""Attach a recorder to torch for the length of a check, and route each call to it."""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from pytest_msprobe.errors import MsprobeError
from pytest_msprobe.frameworks.protocol import CustomOp, Sink
from pytest_msprobe.frameworks.torch import arguments, catalog, environment, host, private
from pytest_msprobe.frameworks.torch.aside import AsideThread
from pytest_msprobe.frameworks.torch.backward import Inbox
from pytest_msprobe.frameworks.torch.dropout import without_dropout
from pytest_msprobe.frameworks.torch.leaves import Leaves
from pytest_msprobe.frameworks.torch.modes import FunctionMode, KernelMode, keeping_fused_paths
from pytest_msprobe.frameworks.torch.modules import ModuleTree
from pytest_msprobe.frameworks.torch.patches import patched, unguarded
from pytest_msprobe.frameworks.torch.recorder import Call, Recorder
from pytest_msprobe.frameworks.torch.threads import follow_threads
from pytest_msprobe.trace.builder import Builder

Args, Kwargs = tuple[Any, ...], dict[str, Any]

_PASSES = (torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad)
_OPENED = (*_PASSES, nn.functional.multi_head_attention_forward)
_ROUNDED_OTHERWISE = ("_linalg_svd", "_linalg_eigh", "prod", "cumprod")


class Watch:
    def __init__(
        self, model: object, builder: Builder, sink: Sink, custom: Sequence[CustomOp], root: Path
    ) -> None:
        self._builder, self._options, self._custom = builder, builder.options, custom
        self._recorder = Recorder(builder, sink, root)
        self._modules = ModuleTree(model, self._recorder)
        self._leaves = Leaves(self._recorder)
        self._backward = self._leaves.backward
        if self._options.level == "module":
            self._backward.on_arrival = self._modules.gradient_arrived
        self._kernels = self._options.level == "kernel"
        self._mode = FunctionMode(self._on_function)
        self._opened = {id(func): unguarded(func) for func in _OPENED}
        self._owners: dict[int, Call] = {}  # at the kernel level, the call behind each autograd node
        self._uncalled = {op.name for op in custom}
        self._undo = ExitStack()

    def start(self) -> None:
        recorder = self._recorder
        with ExitStack() as stack:
            # Compiled code would trace the recorder, or stay uncompiled for good. This also imports the
            # compiler, which must not happen later, while there are patches for it to remember.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            self._notice_compiled_code(stack)
            stack.enter_context(environment.deterministic() if self._options.deterministic else nullcontext())
            stack.enter_context(
                patched(
                    torch.overrides,
                    "has_torch_function",
                    keeping_fused_paths(torch.overrides.has_torch_function),
                )
            )
            self._patch_modules(stack)
            if not self._kernels:
                self._patch_autograd_functions(stack)
                for op in self._custom:
                    self._patch_custom_op(stack, op)
            follow_threads(stack, recorder, self._watching)
            stack.callback(self._leaves.close)
            stack.callback(self._owners.clear)
            stack.enter_context(self._watching())
            recorder.open = True
            stack.callback(setattr, recorder, "open", False)
            self._undo = stack.pop_all()

    def finish(self) -> None:
        recorder = self._recorder
        recorder.quietly(self._backward.settle)
        recorder.quietly(self._modules.record_state)
        self._builder.trace.environment |= environment.describe()
        for name in sorted(self._uncalled) if not self._kernels else ():
            self._builder.note(
                f"the registered op {name} was never called; a name imported earlier still means the plain function"
            )
        if (failure := recorder.failure) is not None:
            recorder.failure = None
            if isinstance(failure, MsprobeError):
                raise failure
            ops = self._builder.trace.ops
            raise MsprobeError(
                f"Watching failed {f'after {ops[-1].name}' if ops else 'at the first op'}: {failure!r}. The model "
                "itself ran unharmed. Leave that op out with ops= or modules=, and please report this."
            ) from failure

    def stop(self) -> None:
        self._undo.close()
        self._recorder.values.names.clear()

    def step(self) -> None:
        self._recorder.quietly(self._modules.record_state)
        self._recorder.quietly(self._builder.next_step)

    def save(self, value: object, name: str) -> None:
        with private.no_function_modes(), private.no_dispatch_modes():
            found = {
                slot: leaf if isinstance(leaf, torch.Tensor) else host.to_torch(np.array(leaf, order="C"))
                for slot, leaf in arguments.leaves(value, "value", objects=2)
                if isinstance(leaf, torch.Tensor | int | float | complex | np.number | np.bool_)
                or (isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc")
            }
        if not found:
            raise MsprobeError(
                f"save({name!r}) found no tensor, array or number in the {type(value).__name__} it was given."
            )
        self._recorder.quietly(self._save, found, name)

    def _save(self, tensors: dict[str, torch.Tensor], name: str) -> None:
        recorder = self._recorder
        scope, readings = recorder.scope(), {slot: recorder.values.look_up(t) for slot, t in tensors.items()}
        recorder.observe("save", name, name, scope, readings)

        def gradient(slot: str, inbox: Inbox, number: int, grad: torch.Tensor | None) -> None:
            self._backward.settle()
            if grad is not None:
                reading = self._backward.arrive(inbox, number, grad, take=False)
                recorder.observe("save", f"{name}.grad", name, scope, {slot: reading}, "backward")

        for slot, tensor in tensors.items():
            if tensor.requires_grad and self._options.phase != "forward":
                inbox = self._leaves.inbox(tensor) if tensor.is_leaf else self._backward.inbox(tensor.grad_fn)
                hook = functools.partial(recorder.quietly, gradient, slot, inbox, tensor.output_nr)
                self._undo.callback(tensor.register_hook(hook).remove)

    @contextmanager
    def _watching(self) -> Iterator[None]:
        with self._mode, KernelMode(self._on_kernel) if self._kernels else nullcontext():
            yield

    def _listening(self) -> bool:
        recorder = self._recorder
        if not recorder.active or recorder.thread.inside_op:
            return False
        return self._kernels or private.graph_task() < 0 or not self._backward.inside_opaque_node()

    def _in_watched_thread(self) -> bool:
        return any(mode is self._mode for mode in private.function_modes())

    def _on_function(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        __tracebackhide__ = True
        function = catalog.describe(func)
        if function.ignored or not self._recorder.active:
            return func(*args, **kwargs)
        if not self._options.dropout:
            positional, kwargs = arguments.split(
                without_dropout(function.name, arguments.by_name(args, kwargs))
            )
            args = tuple(positional)
        if id(func) in self._opened:
            return self._open_up(func, args, kwargs)
        if self._kernels or not self._listening():
            return func(*args, **kwargs)
        if function.constructor and not any(
            isinstance(value, torch.Tensor) for value in args[function.name == "new_tensor" :]
        ):
            return func(*args, **kwargs)
        return self._record(func, function, func, args, kwargs)

    def _open_up(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        """Run the function's body with the mode on, so that the calls inside it are seen."""
        __tracebackhide__ = True
        quietly = self._recorder.quietly
        if func not in _PASSES[1:] or not self._listening():
            with self._mode:
                return self._opened[id(func)](*args, **kwargs)
        if not self._kernels and not self._options.filtered and self._options.phase is None:
            quietly(
                lambda: self._backward.adopt(
                    t.grad_fn for t in arguments.tensors_in(args[:1], "").values() if t.grad_fn
                )
            )
        try:
            with self._mode:
                result = self._opened[id(func)](*args, **kwargs)
            quietly(self._backward.settle)
            if func is torch.autograd.grad:
                quietly(self._captured, args[1] if len(args) > 1 else kwargs["inputs"], result)
            return result
        finally:
            if private.graph_task() < 0:
                quietly(self._backward.end_pass)

    def _captured(self, inputs: Any, grads: Any) -> None:
        for (_, tensor), (_, grad) in zip(
            arguments.leaves(inputs, ""), arguments.leaves(grads, ""), strict=False
        ):
            if isinstance(tensor, torch.Tensor) and tensor.grad_fn is not None and grad is not None:
                self._backward.arrive(self._backward.inbox(tensor.grad_fn), tensor.output_nr, grad)

    def _record(
        self,
        func: Any,
        function: catalog.Function,
        run: Any,
        args: Args,
        kwargs: Kwargs,
        hidden: Kwargs | None = None,
    ) -> Any:
        """``func`` is what a replay calls, ``run`` what is called now; ``hidden`` adds a module's own tensors."""
        __tracebackhide__ = True
        recorder = self._recorder
        call = recorder.quietly(
            recorder.begin, func, function, arguments.by_name(args, kwargs) | (hidden or {})
        )
        if call is None:
            return run(*args, **kwargs)
        call.snapshot = None if hidden is not None else call.snapshot
        differentiable = call.watched and self._options.phase != "forward" and torch.is_grad_enabled()
        sources = recorder.quietly(self._backward.sources, call) if differentiable else None
        first = private.sequence_number()
        recorder.thread.inside_op = True
        try:
            result = run(*args, **kwargs)
        finally:
            recorder.thread.inside_op = False
        created = range(first, private.sequence_number())
        recorder.quietly(recorder.end, call, result)
        if sources is not None and created:
            recorder.quietly(self._backward.wire, call, sources, created)
        return result

    def _on_kernel(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        __tracebackhide__ = True
        recorder, function = self._recorder, catalog.describe(func, True)
        if function.ignored or not self._listening():
            return func(*args, **kwargs)
        if function.name in _ROUNDED_OTHERWISE:
            self._builder.note(
                f"watching kernels changes how torch rounds {function.name} or its gradient; level='mix' does not"
            )
        node = private.current_node()
        owner = None if node is None else self._owners.get(node._sequence_nr())
        call = recorder.quietly(recorder.begin, func, function, arguments.by_name(args, kwargs), owner)
        result = func(*args, **kwargs)
        if call is not None:
            recorder.quietly(recorder.end, call, result)
            if node is None:
                recorder.quietly(self._own_node, call)
        return result

    def _own_node(self, call: Call) -> None:
        """Autograd numbers a kernel's node just before the kernel runs."""
        needing = [tensor for tensor in call.tensors.values() if tensor.requires_grad]
        if needing:
            light = Call(call.op, call.function, {}, {}, [], call.watched, index=call.index)
            self._owners.setdefault(private.sequence_number() - 1, light)
        for tensor in needing:
            if tensor._base is None and tensor.is_leaf and self._options.phase != "forward":
                self._leaves.inbox(tensor)

    def _patch_modules(self, stack: ExitStack) -> None:
        """Hooks miss keyword arguments, survive in copies and turn fused layers off; this does none of that."""
        original, recorder, modules = nn.Module.__call__, self._recorder, self._modules

        def call_module(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            if not self._listening() or isinstance(threading.current_thread(), AsideThread):
                return original(module, *args, **kwargs)
            if not self._in_watched_thread():
                if not modules.knows(module):
                    return original(module, *args, **kwargs)
                with self._watching():
                    return call_module(module, *args, **kwargs)
            scope = recorder.quietly(modules.enter, module, arguments.by_name(args, kwargs))
            if scope is not None:
                recorder.thread.scopes.append(scope)
            try:
                if isinstance(module, torch.jit.ScriptModule) and not self._kernels:
                    result = self._record_scripted(module, functools.partial(original, module), args, kwargs)
                else:
                    result = original(module, *args, **kwargs)
            finally:
                if scope is not None:
                    recorder.thread.scopes.pop()
            if scope is not None:
                recorder.quietly(modules.leave, scope, result)
            return result

        stack.enter_context(patched(nn.Module, "__call__", call_module))

    def _record_scripted(self, module: Any, run: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        __tracebackhide__ = True
        self._builder.note(
            f"the TorchScript module {module.original_name} is recorded as one op; level='kernel' sees inside it"
        )
        own = {"own": dict(module.named_parameters()) | dict(module.named_buffers())}
        return self._record(run, catalog.custom(module.original_name), run, args, kwargs, own)

    def _patch_autograd_functions(self, stack: ExitStack) -> None:
        """Beneath ``Function.apply``, so that an alias taken before the check is seen too."""
        base = private.FunctionBase
        original = inspect.getattr_static(base, "apply")

        def apply(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            run = original.__get__(None, cls)
            # One that is given code, as a checkpoint is, is a wrapper: the ops inside it are what counts.
            wrapper = cls.__module__.startswith("torch.") or any(callable(value) for value in args)
            if wrapper or not self._listening() or not self._in_watched_thread():
                return run(*args, **kwargs)
            return self._record(cls.apply, catalog.custom(cls.__name__), run, args, kwargs)

        stack.enter_context(patched(base, "apply", classmethod(apply)))

    def _patch_custom_op(self, stack: ExitStack, op: CustomOp) -> None:
        static = inspect.getattr_static(op.owner, op.name)
        descriptor = isinstance(op.owner, type) and isinstance(static, staticmethod | classmethod)
        func = static.__func__ if descriptor else getattr(op.owner, op.name)
        function = catalog.custom(op.name)

        @functools.wraps(func)
        def as_one_op(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            self._uncalled.discard(op.name)
            if not self._listening() or not self._in_watched_thread():
                return func(*args, **kwargs)
            return self._record(func, function, func, args, kwargs)

        stack.enter_context(patched(op.owner, op.name, type(static)(as_one_op) if descriptor else as_one_op))

    def _notice_compiled_code(self, stack: ExitStack) -> None:
        choose = private.probe("torch._dynamo.eval_frame:_callback_from_stance", None)

        def noticing(callback: Any) -> Any:
            if callback:
                self._builder.note(
                    "code under torch.compile ran eagerly while it was watched, so the compiler was not checked"
                )
            return choose(callback)

        if choose is not None:
            stack.enter_context(patched(inspect.getmodule(choose), "_callback_from_stance", noticing))
