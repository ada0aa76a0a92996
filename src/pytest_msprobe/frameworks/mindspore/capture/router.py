"""Decide, for each call that MindSpore shows us, whether and how it is recorded."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import mindspore as ms

from pytest_msprobe.frameworks import nests
from pytest_msprobe.frameworks.mindspore import host, primitives
from pytest_msprobe.frameworks.mindspore.capture.backward import Backward, Inside, Sources
from pytest_msprobe.frameworks.mindspore.capture.cells import CellTree, is_optimizer, settings_of
from pytest_msprobe.frameworks.mindspore.capture.recorder import Call, Recorder
from pytest_msprobe.frameworks.mindspore.capture.values import Held
from pytest_msprobe.frameworks.mindspore.copies import cells_in, own_parameters
from pytest_msprobe.frameworks.mindspore.graph_mode.cell_boundaries import Frame, Outline
from pytest_msprobe.frameworks.mindspore.host import Tensor
from pytest_msprobe.frameworks.mindspore.primitives import Primitive
from pytest_msprobe.frameworks.mindspore.private import context, executor, has_op_mode, seeds
from pytest_msprobe.frameworks.mindspore.replay.snapshot import Callee
from pytest_msprobe.trace.records import Scope

Tensors = dict[str, Tensor]
Begun = tuple[Call, Tensors, Sources]

_PLAIN = (bool, int, float, str, slice, type(None), type(...), ms.Type)


def _without_tensors(_: str, leaf: Any) -> Any:
    return None if isinstance(leaf, host.TENSOR) else leaf


def parameters_of(cell: Any) -> Tensors:
    """By slot. An optimizer's are numbered as its gradients are, so that each is judged with its own."""
    found: Tensors = {}
    for path, inner in cells_in(cell):
        own: Tensors = {}
        for key, value in vars(inner).items() if is_optimizer(inner) else ():
            own |= host.tensors_in(value, key.lstrip("_")) if isinstance(value, ms.ParameterTuple) else {}
        prefix = f"{path.replace('.', '_')}_" * bool(path)
        found |= {prefix + key: parameter for key, parameter in (own | own_parameters(inner)).items()}
    slots = {id(parameter): slot for slot, parameter in reversed(found.items())}
    return {slot: parameter for slot, parameter in found.items() if slots[id(parameter)] == slot}


class Router:
    def __init__(self, recorder: Recorder, cells: CellTree, backward: Backward) -> None:
        self._recorder = recorder
        self._cells = cells
        self._backward = backward
        self._values = recorder.values
        self.on_tensor: Callable[[Tensor], None] | None = (
            None  # for those that a model is given, or an op updates
        )
        self.outline = Outline(recorder, cells)
        self._frames: list[Frame] = []  # with no op mode to show what happens between the cells
        cells.results.bridge = self._bridge

    def on_primitive(self, func: Any, args: Sequence[Any]) -> Any:
        __tracebackhide__ = True
        recorder = self._recorder
        if not recorder.listening or primitives.is_ignored(name := func.name):
            return func(*args)
        if not recorder.options.dropout and name == "Dropout":
            recorder.quietly(recorder.note_dropout, 1 - args[2][1], args[2][0])
            args = (*args[:2], (args[2][0], 1.0, *args[2][2:]))
        elif name == "Dropout" and not any(args[2][2:]):  # that of the stock attention takes no seed
            settings = args[2][1], *seeds._get_graph_seed(0, "unseeded dropout")
            args = ms.ops.Dropout(*settings), name, (args[2][0], *settings)
        recorder.quietly(recorder.flush_if_full)
        primitive = recorder.quietly(Primitive.of, name, args)
        begun = recorder.quietly(self._begin_primitive, primitive)
        try:
            result = self.unseen(func, args, {})
            if begun and primitive:
                self.end(begun, primitive.kind.results(result))
        except Exception as error:
            self._raised(begun, error)
            raise
        return result

    def _raised(self, begun: Begun | None, error: Exception) -> None:
        if begun:
            self._recorder.quietly(self._recorder.raised, begun[0], error)

    def unseen(self, run: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        __tracebackhide__ = True
        self._recorder.inside_op = True
        try:
            return run(*args, **kwargs)
        finally:
            self._recorder.inside_op = False

    def _begin_primitive(self, primitive: Primitive) -> Begun:
        kind = primitive.kind
        tensors = host.tensors_in(primitive.operands, "")
        call = self._recorder.identify(kind.name, self._recorder.scope())
        if kind.updates and self.on_tensor and "0" in tensors:
            self.on_tensor(tensors["0"])
        if not call.watched:
            return self._begun(call, tensors)
        arguments = primitive.arguments()
        unread = dict[str, Any]()
        if kind.random and arguments.get("keep_prob") != 1 and arguments.get("p") != 0:
            call.op.generator, seeds = primitive.take_seeds(arguments)
            tensors = {slot: tensor for slot, tensor in tensors.items() if slot not in seeds}
        elif kind.random:
            primitive.take_seeds(arguments)
        if kind.unread in tensors:
            blank = tensors[kind.unread]
            unread[kind.unread] = blank.shape, host.dtype_name(blank.dtype)
            arguments["shape"] = blank.shape
        call.op.arguments = primitives.literals(arguments, native=kind.primitive != "Custom")
        call.updates = ("0",) if kind.updates else ()
        if not kind.random and self._recorder.replays:  # to run it again would move its generator on
            template = nests.rebuild(primitive.operands, "", _without_tensors)
            parameters = tuple(slot for slot, tensor in tensors.items() if tensor.param_info is not None)
            call.callee = Callee(
                template, replace(primitive, operands={}), parameters=parameters, unread=unread
            )
        return self._begun(call, tensors, kind.unread)

    def _begun(self, call: Call, tensors: Tensors, unread: str | None = None) -> Begun:
        if call.watched:
            call.inputs = {slot: self._take(tensor) for slot, tensor in tensors.items() if slot != unread}
            if unread in tensors and not call.op.op.endswith("_like") and not call.op.op.startswith("new_"):
                call.written = unread
        differentiated = executor.requires_grad() and self._recorder.options.phase != "forward"
        return call, tensors, self._backward.sources(tensors) if differentiated else {}

    def _take(self, tensor: Tensor) -> Held:
        return self._bridge(tensor) or self._values.look_up(tensor)

    def _bridge(self, tensor: Tensor) -> Held | None:
        if self._frames and tensor.param_info is None:
            return self.outline.bridge(self._frames[-1], self._values.read(tensor))
        return None

    def begin(
        self,
        name: str,
        named: dict[str, Any],
        function: Any = None,
        cell: Any = None,
        own: Tensors | None = None,
    ) -> Begun:
        """For a function or a cell that is recorded as one op. ``own`` holds the parameters that it uses."""
        call = self._recorder.identify(name, self._recorder.scope())
        tensors = host.tensors_in(named, "")
        own = own or (parameters_of(cell) if cell is not None else {})
        template = nests.rebuild(named, "", _without_tensors)
        call.op.arguments = primitives.literals(named, native=False) | (
            {} if cell is None else settings_of(cell)
        )
        home = getattr(function if cell is None else type(cell), "__module__", None) or ""
        call.op.foreign = not home.startswith(("mindspore.", "pytest_msprobe."))
        call.op.foreign |= inspect.ismethod(function) and isinstance(function.__self__, type)  # a Function
        call.updates = tuple(own) if is_optimizer(cell) else ()
        if all(isinstance(leaf, _PLAIN) for _, leaf in nests.leaves(template, "")):
            parameters = tuple(slot for slot, tensor in tensors.items() if tensor.param_info is not None)
            call.callee = Callee(template, None, function, cell, own, parameters)
        if cell is not None and any(
            "Dropout" in type(part).__name__ and part.training for _, part in cells_in(cell)
        ):
            call.callee = None
        return self._begun(call, tensors | own)

    def end(self, begun: Begun, result: Any, inside: Inside | None = None) -> None:
        __tracebackhide__ = True
        if begun[0].watched or inside:
            results = host.tensors_in(result, "out")
            if results and self._recorder.open:
                executor.sync()  # a kernel's error is the model's to raise
            self._recorder.quietly(self._end, *begun, results, inside)

    def _end(
        self, call: Call, tensors: Tensors, sources: Sources, results: Tensors, inside: Inside | None
    ) -> None:
        if self._recorder.stopwatch and call.watched and self._recorder.options.phase != "backward":
            self._recorder.stopwatch.charge(call.op)
        if inside is None:
            outputs = {slot: self._values.hold(host.read(tensor)) for slot, tensor in results.items()}
            self._recorder.conclude(call, outputs | self._recorder.changed(call, tensors))
            if call.updates:
                self._values.mark_changed(h for s, h in call.inputs.items() if s in call.updates)
        if self._frames:
            self._frames[-1].remember(call.outputs.values())
        if sources:
            self._backward.expect(call, sources, results, inside)

    def record(
        self, name: str, run: Any, args: Sequence[Any], kwargs: Mapping[str, Any], **callee: Any
    ) -> Any:
        """``run`` is called now, and the ``function`` or the ``cell`` by a replay."""
        __tracebackhide__ = True
        recorder = self._recorder
        if not recorder.listening:
            return run(*args, **kwargs)
        named = nests.by_name(tuple(args), kwargs)
        if is_optimizer(callee.get("cell")) and "0" in named:
            named = {"gradients": named.pop("0"), **named}
        begun = recorder.quietly(lambda: self.begin(name, named, **callee))
        try:
            result = self.unseen(run, args, kwargs)
            if begun:
                self.end(begun, result)
        except Exception as error:
            self._raised(begun, error)
            raise
        return result

    @contextmanager
    def writing_through(self, view: Tensor) -> Iterator[None]:
        """``a[0][1] = b`` changes ``a`` too, which is then made of what it was and of what was written."""
        recorder = self._recorder
        values = self._values
        bases = [view]
        while recorder.listening and bases[-1].parent_tensor_ is not None:
            bases.append(bases[-1].parent_tensor_)
        before = [recorder.quietly(values.look_up, base) for base in bases[1:]]
        yield
        for base, old in zip(bases[1:], before, strict=True):
            recorder.quietly(values.derive, base, old, view)

    def on_cell(self, run: Any, cell: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        __tracebackhide__ = True
        recorder = self._recorder
        if not recorder.listening:
            return run(*args, **kwargs)
        kind = type(cell).__name__
        outermost = not recorder.scopes
        if is_optimizer(cell):
            return self.record(primitives.op_name(kind), run, args, kwargs, cell=cell)
        scope = recorder.quietly(self._enter, cell, nests.by_name(args, kwargs))
        try:
            if self._is_one_op(cell, scope is not None):
                result = self.record(primitives.op_name(kind), run, args, kwargs, cell=cell)
            else:
                result = run(*args, **kwargs)
            if scope is not None:
                recorder.quietly(self._leave, cell, scope, result, outermost)
        finally:
            if scope is not None:
                recorder.scopes.pop()
                del self._frames[-1:]
        if outermost:
            recorder.quietly(recorder.flush)
        return result

    def _is_one_op(self, cell: Any, known: bool) -> bool:
        if context.get_mode() == ms.GRAPH_MODE or type(cell).__name__ == "_RecomputeCell":
            return False
        return bool(cell.has_bprop) or (not has_op_mode() and known and not cell._cells)

    def _enter(self, cell: Any, named: dict[str, Any]) -> Scope | None:
        recorder = self._recorder
        cells = self._cells
        outermost = not self._recorder.scopes
        if not cells.adopt(cell):
            return None
        if outermost and self.on_tensor:
            for tensor in host.tensors_in(named, "").values():
                self.on_tensor(tensor)
        scope = cells.enter(cell, outermost)
        wanted = cells.wants("input", outermost)
        given = host.tensors_in(named, "") if wanted or not has_op_mode() else {}
        helds = {slot: self._take(tensor) for slot, tensor in given.items()}
        if wanted:
            cells.record("input", scope, helds, False)
        args, kwargs = nests.split(named)
        cells.results.enter_module(scope, cell, tuple(args), kwargs)
        recorder.scopes.append(scope)
        if not has_op_mode():
            self._frames.append(Frame(scope, cell, list(helds.values())))
        return scope

    def _leave(self, cell: Any, scope: Scope, result: object, outermost: bool) -> None:
        helds = self._cells.leave(cell, scope, result, outermost)
        if len(self._frames) > 1:
            self._frames[-2].remember(helds.values())

    def wants_method(self, module: Any) -> bool:
        recorder = self._recorder
        if recorder.scopes or recorder.passes or (recorder.outer is not None and recorder.outer.method):
            return False
        return id(module) in self._cells.paths and recorder.listening

    def call_method(
        self,
        module: Any,
        name: str,
        method: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        __tracebackhide__ = True
        return self._cells.results.run_method(self._cells.paths[id(module)][0], name, method, args, kwargs)

    def on_gradients(self, result: Any, weights: Any) -> None:
        """A backward pass has returned those of its function's arguments, and then those of ``weights``."""
        backward = self._backward
        values = self._values
        if self._recorder.options.phase == "forward" or not self._recorder.builder.selection.in_step:
            return
        grads, parameters = (list(host.tensors_in(nest, "").values()) for nest in (result, weights))
        first = max(len(grads) - len(parameters), 0)
        for parameter, grad in zip(parameters, grads[first:], strict=False):
            held = values.hold(host.read(grad))
            parts = backward.parts_for(parameter, held)
            known = values.names.get(id(parameter.param_info))
            if parts or held.array.any():  # one that has no part in the result gets zeros
                name = known[1] if known else f"input{self._recorder.builder.count('input')}"
                self._cells.record_gradient(name, values.gather(held, parts), parameter=bool(known))
        helds = [values.hold(host.read(grad)) for grad in grads[:first]]
        waiting = backward.parts_for_arguments(helds)
        for held in helds:
            alike = next(
                (n for n, parts in enumerate(waiting) if parts[0].array.shape == held.array.shape), None
            )
            if alike is not None or held.array.any():
                held = values.gather(held, [] if alike is None else waiting.pop(alike))
                self._cells.record_gradient(
                    f"input{self._recorder.builder.count('input')}", held, parameter=False
                )
