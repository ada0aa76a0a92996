"""Record a call of compiled code: by its cells, or at the kernel level by MindSpore's own dump."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import mindspore as ms
from mindspore import nn

from pytest_msprobe.frameworks import nests
from pytest_msprobe.frameworks.both import named_by
from pytest_msprobe.frameworks.mindspore import host
from pytest_msprobe.frameworks.mindspore.capture.cells import CellTree, cells_named_by
from pytest_msprobe.frameworks.mindspore.capture.recorder import Call, Helds, Recorder
from pytest_msprobe.frameworks.mindspore.capture.router import Begun, Router, parameters_of
from pytest_msprobe.frameworks.mindspore.capture.values import Held
from pytest_msprobe.frameworks.mindspore.copies import cells_in
from pytest_msprobe.frameworks.mindspore.graph_mode.cell_boundaries import Frame, Visit
from pytest_msprobe.frameworks.mindspore.graph_mode.kernels import Kernels
from pytest_msprobe.frameworks.mindspore.graph_mode.probes import Probes
from pytest_msprobe.frameworks.mindspore.host import Tensor
from pytest_msprobe.frameworks.mindspore.primitives import op_name
from pytest_msprobe.frameworks.mindspore.private import executor
from pytest_msprobe.frameworks.patches import patched
from pytest_msprobe.trace.slots import argument_slot


@dataclass
class _Graph:
    """One call of it."""

    name: str
    function: Any
    cell: Any  # whose construct it is
    cells: list[Any] = field(default_factory=list)  # that it may call, and are part of a model
    weights: dict[str, Tensor] = field(default_factory=dict)  # that it may read or write, by slot
    visits: list[Visit] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)


class Compiled:
    def __init__(self, recorder: Recorder, cells: CellTree, router: Router, root: Path) -> None:
        self._recorder = recorder
        self._cells = cells
        self._router = router
        self._values = recorder.values
        self._outline = router.outline
        self._kernels = Kernels(recorder, cells, root) if recorder.options.level == "kernel" else None

    @cached_property
    def _probes(self) -> Probes:
        return Probes(self._values, gradients=self._recorder.options.phase != "forward")

    def close(self) -> None:
        if self._kernels:
            self._kernels.close()

    def on_call(
        self,
        run: Callable[..., Any],
        function: Any,
        owner: Any,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> Any:
        """``owner`` is the object that the function is a method of; ``args`` leaves it out."""
        __tracebackhide__ = True
        recorder = self._recorder
        if not recorder.listening:
            return run()
        graph = recorder.quietly(self._describe, function, owner, [args, kwargs])
        begun = graph and recorder.quietly(self._begin, graph, nests.by_name(tuple(args), kwargs))
        with ExitStack() as stack:
            if graph and begun:
                stack.enter_context(self._watching(graph))
            result = self._router.unseen(run, (), {})
        if graph and begun:
            executor.sync()
            if recorder.quietly(self._end, graph, begun, result):
                self._router.end(begun, result, partial(self._backward, graph, begun[0]))
            else:
                self._router.end(begun, result)
        return result

    def _describe(self, function: Any, owner: Any, arguments: object) -> _Graph:
        cell = owner if isinstance(owner, nn.Cell) and function.__name__ == "construct" else None
        name = op_name(type(cell).__name__) if cell is not None else function.__name__
        graph = _Graph(name, function if owner is None else partial(function, owner), cell)
        given = [leaf for _, leaf in nests.leaves(arguments, "") if isinstance(leaf, nn.Cell)]
        for top in [owner] * isinstance(owner, nn.Cell) + cells_named_by(function) + given:
            self._cells.adopt(top)
            own = parameters_of(top).items()
            prefix = "" if top is cell else f"{op_name(type(top).__name__)}{len(graph.weights)}_"
            known = set(map(id, graph.weights.values()))
            graph.weights |= {prefix + slot: p for slot, p in own if id(p) not in known}
            graph.cells += [c for _, c in cells_in(top) if id(c) in self._cells.paths and c is not cell]
        known = set(map(id, graph.weights.values()))
        loose = [
            item for item in named_by(function) if isinstance(item, ms.Parameter) and id(item) not in known
        ]
        graph.weights |= {f"parameter{n}": parameter for n, parameter in enumerate(loose)}
        graph.cells = list({id(c): c for c in graph.cells}.values())
        return graph

    def _begin(self, graph: _Graph, named: dict[str, Any]) -> Begun:
        function = None if graph.cell is not None else graph.function
        call, tensors, sources = begun = self._router.begin(
            graph.name, named, function, graph.cell, graph.weights
        )
        if graph.cell is None and graph.weights:
            call.callee = None  # to run it again would use the model's own parameters
        return begun if call.watched else (self._without_filters(call, tensors), tensors, sources)

    def _without_filters(self, call: Call, tensors: dict[str, Tensor]) -> Call:
        """The filters are for what is inside."""
        if self._recorder.builder.selection.in_step:
            call.inputs = {slot: self._values.look_up(tensor) for slot, tensor in tensors.items()}
        return call

    def _watching(self, graph: _Graph) -> AbstractContextManager[object]:
        with ExitStack() as stack:
            for cell in () if self._recorder.options.dropout else graph.cells:
                if "Dropout" in type(cell).__name__:
                    stack.enter_context(patched(cell, "training", False))
            if self._kernels:
                stack.enter_context(
                    self._kernels.dumping([c for c in (graph.cell, *graph.cells) if c is not None])
                )
            elif graph.cells:
                # In PyNative mode, the gradients of the parameters come out of the call.
                named = [p for p in graph.weights.values() if id(p.param_info) in self._values.names]
                hooked = [] if executor.requires_grad() else [p for p in named if p.requires_grad]
                stack.enter_context(self._probes.inserted(graph.cells, hooked))
            return stack.pop_all()

    def _end(self, graph: _Graph, begun: Begun, result: Any) -> bool:
        """False if nothing inside has shown, and the call is one op."""
        call, tensors, _ = begun
        values = self._values
        grads = list[tuple[Any, int, Held]]()
        if self._kernels:
            self._kernels.record(call.inputs, required=True)
            changed = self._recorder.changed(call, tensors)
            values.mark_changed([values.admit(held, "unwatched") for held in changed.values()])
            self._mark_updates(call, tensors, changed)
            return True
        if graph.cells:
            graph.visits, grads = self._probes.take()
        if not graph.visits or not self._recorder.builder.selection.in_step:
            return not call.watched
        before = {id(tensors[slot]): call.inputs[slot] for slot in graph.weights}
        changed = self._recorder.changed(call, tensors)
        self._mark_updates(call, tensors, changed)
        written = [(tensors[argument_slot(slot)], held) for slot, held in changed.items()]
        # Where there are gradients, it is an optimizer that has changed the weights, and not their cell.
        after = {id(tensor): held for tensor, held in written if not (grads and tensor.requires_grad)}
        given = [held for slot, held in call.inputs.items() if slot not in graph.weights]
        frame = Frame(
            call.op.scope, graph.cell, given, name="construct" if graph.cell is not None else graph.name
        )
        try:
            graph.calls = self._outline.forward(frame, graph.visits, before, after)
            results = {slot: values.hold(host.read(t)) for slot, t in host.tensors_in(result, "out").items()}
            gradients = {held.content for _, _, held in grads}
            new = {
                s: held
                for s, held in results.items()
                if held.content not in gradients and not values.find(held)
            }
            if new:
                self._outline.between(frame, new)
            call.outputs = {slot: held for slot, held in results.items() if held.value >= 0}
            if grads:
                self._record_gradients(graph, grads, before)
            self._record_updates(
                frame, grads, {slot: held for slot, held in changed.items() if held.value < 0}, begun
            )
        finally:
            self._outline.close()
        return True

    def _mark_updates(self, call: Call, tensors: Mapping[str, Tensor], changed: Helds) -> None:
        """A graph that changes one learned weight has an optimizer, and is meant to change them all."""
        learned = {slot for slot, t in tensors.items() if isinstance(t, ms.Parameter) and t.requires_grad}
        if any(argument_slot(slot) in learned for slot in changed):
            self._values.mark_changed(held for slot, held in call.inputs.items() if slot in learned)

    def _by_value(self, graph: _Graph, grads: Sequence[tuple[Any, int, Held]]) -> dict[int, Held]:
        """The gradients of a cell's outputs arrive in the reverse order of its calls."""
        waiting: dict[tuple[int, int], list[Held]] = {}
        for visit in graph.visits:
            for position, held in enumerate(visit.outputs.values()):
                waiting.setdefault((id(visit.cell), position), []).append(held)
        found = {}
        for subject, position, grad in grads:
            outputs = waiting.get((id(subject), position), [])
            while outputs and outputs[-1].array.shape != grad.array.shape:
                outputs.pop()
            if outputs:
                found[outputs.pop().value] = grad
        return found

    def _record_gradients(
        self, graph: _Graph, grads: Sequence[tuple[Any, int, Held]], before: Mapping[int, Held]
    ) -> None:
        """The graph has its backward pass inside."""
        weights = [(before[id(subject)], grad) for subject, _, grad in grads if id(subject) in before]
        self._outline.backward(
            graph.calls, self._by_value(graph, grads) | {w.value: g for w, g in weights}, {}
        )
        for weight, grad in sorted(weights, key=lambda pair: pair[0].name):
            if grad.value >= 0 or grad.array.any():
                self._cells.record_gradient(
                    weight.name, grad if grad.value >= 0 else self._values.admit(grad, "unwatched")
                )

    def _record_updates(
        self, frame: Frame, grads: Sequence[tuple[Any, int, Held]], written: Helds, begun: Begun
    ) -> None:
        """Those of an optimizer inside the graph: an op for each weight, with the moments named after it."""
        call, tensors, _ = begun
        gradients = {s.name: held for s, _, held in grads if isinstance(s, ms.Parameter) and held.value >= 0}
        groups: dict[str, Helds] = {}
        for slot, held in written.items():
            name = getattr(tensors[argument_slot(slot)], "name", "")
            owners = (weight for weight in gradients if f".{name}".endswith(f".{weight}"))
            groups.setdefault(max(owners, key=len, default=""), {})[slot] = held
        for owner, outputs in groups.items():
            read = {slot: call.inputs[slot] for slot in (argument_slot(name) for name in outputs)}
            given = [gradients[owner]] if owner else gradients.values()
            read |= {f"gradient{n}": held for n, held in enumerate(given)}
            self._outline.between(Frame(frame.scope, None, [], name="update"), outputs, read)

    def _backward(self, graph: _Graph, call: Call, incoming: Helds, outgoing: Helds) -> None:
        """The graph's backward pass has run as one node of a PyNative pass."""
        executor.sync()
        if self._kernels:
            self._kernels.record(incoming, required=False)
        elif graph.calls:
            grads = self._by_value(graph, self._probes.take()[1])
            for slots, helds in ((call.outputs, incoming), (call.inputs, outgoing)):
                grads |= {slots[s[5:]].value: held for s, held in helds.items() if s[5:] in slots}
            self._outline.backward(graph.calls, grads, incoming)
