"""Decide, for each call that torch shows us, whether and how it is recorded."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch

from pytest_msprobe.frameworks import nests
from pytest_msprobe.frameworks.torch import catalog, npu, private
from pytest_msprobe.frameworks.torch.capture import arguments, raised
from pytest_msprobe.frameworks.torch.capture.backward import Edge
from pytest_msprobe.frameworks.torch.capture.backward_hooks import Passes
from pytest_msprobe.frameworks.torch.capture.function_body import unguarded
from pytest_msprobe.frameworks.torch.capture.inspection import Inspector
from pytest_msprobe.frameworks.torch.capture.leaf_gradients import Leaves
from pytest_msprobe.frameworks.torch.capture.modes import FunctionMode, WatchingMode
from pytest_msprobe.frameworks.torch.capture.recorder import Call, Recorder
from pytest_msprobe.frameworks.torch.capture.subclass_ops import Wrappers
from pytest_msprobe.frameworks.torch.capture.unseen_writes import EXPOSING
from pytest_msprobe.frameworks.torch.distributed import callers, communication
from pytest_msprobe.frameworks.torch.replay.dropout import (
    elements_dropped,
    has_rate,
    rate_of,
    without_dropout,
)
from pytest_msprobe.store.location import file_stem
from pytest_msprobe.trace.builder import Dropout
from pytest_msprobe.trace.records import Op

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Sources = dict[Edge, str]

_PASSES = (torch.autograd.backward, torch.autograd.grad)
_OPENED = (*_PASSES, torch.Tensor.backward, torch.nn.functional.multi_head_attention_forward)
_ALIASING = ("data", "numpy", "array")  # they are no ops, but a tensor can be written through them
_OWNERS = 1 << 15  # a check that must not grow keeps this many; older nodes' kernels go by their own names
_ROUNDED_OTHERWISE = ("_linalg_svd", "_linalg_eigh", "prod", "cumprod")


class Router:
    def __init__(self, recorder: Recorder, leaves: Leaves, dumps: Path) -> None:
        self._dumps = dumps
        self._recorder = recorder
        self._options = recorder.options
        self._leaves = leaves
        self._backward = leaves.backward
        self.passes = Passes(recorder, leaves.backward)
        self._inspector = Inspector(recorder)
        self.kernels = recorder.options.level == "kernel"
        self._mode = FunctionMode(self._on_function)
        self._wrappers = Wrappers(recorder, self._mode, self._on_kernel)
        self._opened = {id(func): unguarded(func) for func in _OPENED}
        self.after_pass: list[Callable[[], None]] = []
        self.end_functional: Callable[[Call, object], bool] | None = None
        self._owners: dict[int, Call] = {}  # at the kernel level, the call behind each autograd node
        self._exchanges = 0  # the calls within other ops that have talked to other ranks

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Turn the modes on in this thread."""
        kernels = WatchingMode(self._on_kernel, opens_wrappers=False) if self.kernels else nullcontext()
        with self._mode, kernels:
            yield

    def is_watching(self) -> bool:
        return self._mode in map(private.mode_at, range(private.count_modes()))

    def is_listening(self) -> bool:
        """False inside a call that is being recorded as one op, forward or backward."""
        recorder = self._recorder
        if not recorder.active or recorder.thread.inside_op:
            return False
        return private.graph_task() < 0 or not self._backward.inside_opaque_node()

    def is_plumbing(self) -> bool:
        """Whether DDP, FSDP or DTensor makes this call for its own ends."""
        return self._recorder.distributed and callers.caller() != "model"

    def _on_function(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        __tracebackhide__ = True
        function = catalog.describe(func)
        values = self._recorder.values
        if function.ignored or not self._recorder.open:
            if (capture := self._recorder.capture) is not None:
                capture.note_call(function, nests.by_name(args, kwargs), result := func(*args, **kwargs))
                return result
            if function.name in EXPOSING and args:
                self._recorder.note_address(args[0], function.name, listening=self.is_listening())
            self._inspector.note_unrecorded(function.name, args)
            if function.name in _ALIASING and values.on_outsider and args:
                self._recorder.quietly(values.note_alias, args[0])
            return func(*args, **kwargs)
        if not self._options.dropout and self._recorder.active and has_rate(function.name):
            self._recorder.quietly(self._note_dropout, function.name, nests.by_name(args, kwargs))
            positional, kwargs = nests.split(without_dropout(function.name, nests.by_name(args, kwargs)))
            args = tuple(positional)
        if body := self._opened.get(id(func)):  # run it with the mode on, so that the calls inside are seen
            with self._mode:
                return self.run_pass(body, args, kwargs) if func in _PASSES else body(*args, **kwargs)
        if self.kernels and isinstance(func, private.HigherOrderOp) and not private.SEES_HIGHER_ORDER_OPS:
            with private.popped_dispatch_modes():
                return self.record(func, function, func, args, kwargs)
        from_python = function.constructor and not any(
            isinstance(value, torch.Tensor) for value in args[function.name == "new_tensor" :]
        )
        if from_python:
            result = func(*args, **kwargs)
            if values.on_outsider and not any(isinstance(value, torch.Tensor) for value in kwargs.values()):
                self._recorder.quietly(values.note_constructed, result)
            return result
        if function.communicates and not self.is_listening() and communication.has_peers():
            self._note_exchange()
        if function.foreign and self._recorder.thread.inside_op:
            self._recorder.thread.used_extensions = True
        if self.kernels:
            return self._wrappers.pass_to_kernels(func, args, kwargs)
        if not self.is_listening() or self.is_plumbing():
            return func(*args, **kwargs)
        return self.record(func, function, func, args, kwargs)

    def _note_exchange(self) -> None:
        """The op that is running, forward or backward, talks to other ranks, and so must not run again."""
        self._exchanges += 1
        for group in self._backward.pending:
            group.snapshot = None

    def _note_dropout(self, name: str, named: Kwargs) -> None:
        """Keep the rate of a call that is about to lose it."""
        recorder = self._recorder
        calls = self._recorder.builder.dropouts
        if calls is None or private.graph_task() >= 0 or not (rate := rate_of(name, named)):
            return
        scope = recorder.scope()
        elements = elements_dropped(name, named)
        content = None
        if "dropout" in name and isinstance(tensor := named.get("0"), torch.Tensor):
            content = recorder.values.digest(recorder.values.locate(tensor))
        op = Op(f"{scope.module}/{name}".lstrip("/"), name, scope, location=recorder.locator.here())
        calls.append(Dropout(op, rate, elements, content))

    def run_pass(self, run: Any, args: Args, kwargs: Kwargs) -> Any:
        """``autograd.backward`` or ``autograd.grad``."""
        __tracebackhide__ = True
        quietly = self._recorder.quietly
        if not self.is_listening():
            return run(*args, **kwargs)
        whole = not self._options.filtered and self._recorder.builder.selection.in_step
        if (whole or self.kernels) and self._options.phase != "forward":
            prepare = self._backward.find_leaves if self.kernels else self._backward.adopt
            quietly(prepare, arguments.tensors_in(args[:1] or kwargs, "").values())
        try:
            grads = self.passes.run(run, args, kwargs)
            quietly(self._backward.settle)
            for follower in self.after_pass if private.graph_task() < 0 else ():
                quietly(follower)
            if grads is not None:
                quietly(self._captured, args[1] if len(args) > 1 else kwargs["inputs"], grads)
            return grads
        except Exception as error:
            quietly(raised.in_backward, self._recorder, self._backward, error)
            raise
        finally:
            if private.graph_task() < 0:
                quietly(self._backward.end_pass)

    def _captured(self, inputs: Any, grads: Any) -> None:
        """A gradient that was asked for by tensor reaches no node and no leaf."""
        pairs = zip(nests.leaves(inputs, ""), nests.leaves(grads, ""), strict=False)
        for (_, tensor), (_, grad) in pairs:
            if isinstance(tensor, torch.Tensor) and tensor.grad_fn is not None and grad is not None:
                self._backward.arrive(self._backward.inbox(tensor.grad_fn), tensor.output_nr, grad)

    def record(
        self,
        func: Any,
        function: catalog.Function,
        run: Any,
        args: Args,
        kwargs: Kwargs,
        hidden: Kwargs | None = None,
    ) -> Any:
        """``run`` is called now and ``func`` by a replay; ``hidden`` adds a module's own tensors."""
        __tracebackhide__ = True
        recorder = self._recorder
        exchanges = self._exchanges
        if not function.native and recorder.builder.has_old_golden:
            function = catalog.as_in_format_4(func, function)
        elif function.overloaded:
            function = catalog.of_overload(func, args, kwargs)
        begun = recorder.quietly(self._begin, func, function, nests.by_name(args, kwargs), hidden)
        if begun is None:
            return run(*args, **kwargs)
        call, sources = begun
        first = private.sequence_number()
        thread = recorder.thread
        thread.inside_op = True
        thread.functional = function.functional
        try:
            result = self._run(call, run, args, kwargs)
        except Exception as error:
            recorder.quietly(raised.in_forward, recorder, call, error)
            raise
        finally:
            thread.inside_op = thread.functional = False
        if self._exchanges != exchanges:
            call.snapshot = None
        recorder.quietly(self._end, call, result, sources, range(first, private.sequence_number()))
        return result

    def _begin(
        self, func: Any, function: catalog.Function, named: Kwargs, hidden: Kwargs | None
    ) -> tuple[Call, Sources | None]:
        call = self._recorder.begin(func, function, named | hidden if hidden else named)
        if hidden is not None:
            call.snapshot = None
        differentiable = call.watched and self._options.phase != "forward" and torch.is_grad_enabled()
        return call, self._backward.sources(call) if differentiable else None

    def _end(self, call: Call, result: Any, sources: Sources | None, created: range) -> None:
        if call.function.functional and self.end_functional and self.end_functional(call, result):
            return
        self._end_op(call, result)
        if call.snapshot is not None and call.snapshot.forward_only:
            call.snapshot = None  # so that its backward is verified kernel by kernel
        if sources is not None and created:
            self._backward.wire(call, sources, created)

    def _end_op(self, call: Call, result: Any) -> None:
        if call.function.blank:
            self._wrappers.fill_new(result)
        self._recorder.end(call, result)
        self._wrappers.note(call)

    def _run(self, call: Call | None, run: Any, args: Args, kwargs: Kwargs) -> Any:
        __tracebackhide__ = True
        if call is not None and self._wrappers.concerns(call):
            run = partial(self._wrappers.run, call, run)
        if call is None or not self._options.kernel_dump:
            return run(*args, **kwargs)
        dumping = ExitStack()
        self._recorder.quietly(self._start_dump, call, dumping)
        try:
            return run(*args, **kwargs)
        finally:
            with private.no_function_modes(), private.no_dispatch_modes():
                dumping.close()

    def _start_dump(self, call: Call, dumping: ExitStack) -> None:
        op = call.op
        builder = self._recorder.builder
        if not call.watched or not builder.selection.dumps_kernels(op.name, op.op, op.scope.module):
            return
        if call.device.type == "npu":
            dumping.enter_context(npu.kernel_dump(self._dumps / f"step{op.scope.step}" / file_stem(op.name)))
        else:
            builder.note(f"kernel_dump= needs an npu, and {op.op} ran on {call.device.type}")

    def _on_kernel(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        __tracebackhide__ = True
        recorder = self._recorder
        function = catalog.describe(func, True)
        if function.ignored or not self.is_listening():
            return func(*args, **kwargs)
        if function.name in _ROUNDED_OTHERWISE or function.kernel == "aten.masked_fill.Tensor":
            recorder.builder.note(
                f"level='kernel' changes how torch rounds {function.name} or its gradient; 'mix' does not"
            )
        node = private.current_node()
        # A checkpoint runs forward code during the backward pass, and turns gradients on for it.
        again = (
            torch.is_grad_enabled() and (isinstance(node, private.FunctionNode) or not private.keeps_graph())
            if node
            else False
        )
        backward = node is not None and not again
        owner = self._owners.get(node._sequence_nr()) if backward else None
        call = recorder.quietly(recorder.begin, func, function, nests.by_name(args, kwargs), backward, owner)
        try:
            result = self._run(call, func, args, kwargs)
        except Exception as error:
            recorder.quietly(raised.in_forward, recorder, call, error)
            raise
        if call is not None:
            recorder.quietly(self._end_op, call, result)
            if not backward:
                recorder.quietly(self._own_node, call)
        return result

    def _own_node(self, call: Call) -> None:
        """Autograd numbers a kernel's node just before the kernel runs."""
        if len(self._owners) > _OWNERS and self._recorder.builder.forgets:
            del self._owners[next(iter(self._owners))]
        needing = [tensor for tensor in call.tensors.values() if tensor.requires_grad]
        if needing and torch.is_grad_enabled():
            without_tensors = Call(call.op, call.function, {}, {}, [], call.watched, index=call.index)
            self._owners.setdefault(private.sequence_number() - 1, without_tensors)
        for tensor in needing:
            if tensor._base is None and tensor.is_leaf and self._options.phase != "forward":
                self._leaves.inbox(tensor)
