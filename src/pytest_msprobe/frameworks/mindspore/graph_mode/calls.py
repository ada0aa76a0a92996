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
from pytest_msprobe.frameworks.both import referred_to_by
from pytest_msprobe.frameworks.mindspore import host
from pytest_msprobe.frameworks.mindspore.capture.cells import CellTree, cells_named_by
from pytest_msprobe.frameworks.mindspore.capture.op_recorder import HeldTensors, OpCall, OpRecorder
from pytest_msprobe.frameworks.mindspore.capture.router import BegunCall, CallRouter, parameters_of
from pytest_msprobe.frameworks.mindspore.capture.values import HeldTensor
from pytest_msprobe.frameworks.mindspore.copies import cells_in
from pytest_msprobe.frameworks.mindspore.graph_mode.cell_boundaries import CellFrame, CellVisit
from pytest_msprobe.frameworks.mindspore.graph_mode.kernels import KernelRecorder
from pytest_msprobe.frameworks.mindspore.graph_mode.probes import ProbedGradient, Probes
from pytest_msprobe.frameworks.mindspore.host import Tensor
from pytest_msprobe.frameworks.mindspore.primitives import op_name
from pytest_msprobe.frameworks.mindspore.private import executor
from pytest_msprobe.frameworks.patches import patched
from pytest_msprobe.trace.slots import argument_slot, forward_slot


@dataclass
class _GraphCall:
    """One call of compiled code: what it may use, and then what was seen and recorded inside it."""

    name: str
    function: Any
    cell: Any  # the cell whose ``construct`` the function is, or None
    cells: list[Any] = field(default_factory=list)  # the cells of a watched model that it may call
    weights: dict[str, Tensor] = field(
        default_factory=dict
    )  # the parameters that it may read or write, by slot
    visits: list[CellVisit] = field(default_factory=list)
    calls: list[OpCall] = field(default_factory=list)


class CompiledCallRecorder:
    """Records calls of compiled code, by the cells inside them or by their kernels."""

    def __init__(self, recorder: OpRecorder, cells: CellTree, router: CallRouter, root: Path) -> None:
        self._recorder = recorder
        self._cells = cells
        self._router = router
        self._values = recorder.values
        self._boundaries = router.boundaries
        self._kernels = KernelRecorder(recorder, cells, root) if recorder.options.level == "kernel" else None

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
        """Call ``run``, which runs the compiled ``function``, and record what happens inside.

        ``owner`` is the object that the function is a method of; ``args`` leaves it out.
        """
        __tracebackhide__ = True
        recorder = self._recorder
        if not recorder.listening:
            return run()
        graph = recorder.run_guarded(self._find_cells_and_parameters, function, owner, [args, kwargs])
        begun = graph and recorder.run_guarded(
            self._begin_graph_call, graph, nests.by_name(tuple(args), kwargs)
        )
        with ExitStack() as stack:
            if graph and begun:
                stack.enter_context(self._start_probes_or_dump(graph))
            result = self._router.run_as_one_op(run, (), {})
        if graph and begun:
            executor.sync()
            if recorder.run_guarded(self._record_graph_contents, graph, begun, result):
                self._router.end(begun, result, partial(self._backward, graph, begun[0]))
            else:
                self._router.end(begun, result)
        return result

    def _find_cells_and_parameters(self, function: Any, owner: Any, arguments: object) -> _GraphCall:
        """Find the cells and parameters that a function may use: its owner's, those it names or is given."""
        cell = owner if isinstance(owner, nn.Cell) and function.__name__ == "construct" else None
        name = op_name(type(cell).__name__) if cell is not None else function.__name__
        graph = _GraphCall(name, function if owner is None else partial(function, owner), cell)
        given = [leaf for _, leaf in nests.leaves(arguments, "") if isinstance(leaf, nn.Cell)]
        owners = [owner] if isinstance(owner, nn.Cell) else []
        for top in owners + cells_named_by(function) + given:
            self._cells.adopt(top)
            own = parameters_of(top).items()
            prefix = "" if top is cell else f"{op_name(type(top).__name__)}{len(graph.weights)}_"
            known = set(map(id, graph.weights.values()))
            graph.weights |= {prefix + slot: p for slot, p in own if id(p) not in known}
            graph.cells += [c for _, c in cells_in(top) if id(c) in self._cells.paths and c is not cell]
        known = set(map(id, graph.weights.values()))
        loose = [
            item
            for item in referred_to_by(function)
            if isinstance(item, ms.Parameter) and id(item) not in known
        ]
        graph.weights |= {f"parameter{n}": parameter for n, parameter in enumerate(loose)}
        graph.cells = list({id(c): c for c in graph.cells}.values())
        return graph

    def _begin_graph_call(self, graph: _GraphCall, named: dict[str, Any]) -> BegunCall:
        function = None if graph.cell is not None else graph.function
        call, tensors, sources = self._router.begin(graph.name, named, function, graph.cell, graph.weights)
        if graph.cell is None and graph.weights:
            call.callee = None  # to run it again would use the model's own parameters
        # A filter may leave out the call and still admit cells inside it, which need its inputs.
        if not call.watched and self._recorder.builder.selection.in_step:
            call.inputs = {slot: self._values.look_up(tensor) for slot, tensor in tensors.items()}
        return call, tensors, sources

    def _start_probes_or_dump(self, graph: _GraphCall) -> AbstractContextManager[object]:
        """Turn on the probes or the dump for this call. Leaving the returned context turns them off."""
        with ExitStack() as stack:
            if not self._recorder.options.dropout:
                for cell in graph.cells:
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

    def _record_graph_contents(self, graph: _GraphCall, begun: BegunCall, result: Any) -> bool:
        """Record what ran inside the call. Returns False if nothing showed, and it is to be one op."""
        call, tensors, _ = begun
        if self._kernels:
            self._kernels.record(call.inputs, required=True)
            changed = self._recorder.changed(call, tensors)
            self._values.mark_changed(
                [self._values.find_or_add(held, "unwatched") for held in changed.values()]
            )
            self._mark_updates(call, tensors, changed)
            return True
        grads: list[ProbedGradient] = []
        if graph.cells:
            graph.visits, grads = self._probes.take()
        if not graph.visits or not self._recorder.builder.selection.in_step:
            return not call.watched
        self._record_cells(graph, begun, result, grads)
        return True

    def _record_cells(
        self, graph: _GraphCall, begun: BegunCall, result: Any, grads: Sequence[ProbedGradient]
    ) -> None:
        """Record the visited cells, and the backward pass and the update if the graph has those inside."""
        call, tensors, _ = begun
        before = {id(tensors[slot]): call.inputs[slot] for slot in graph.weights}
        changed = self._recorder.changed(call, tensors)
        self._mark_updates(call, tensors, changed)
        written = [(tensors[argument_slot(slot)], held) for slot, held in changed.items()]
        # Where there are gradients, it is an optimizer that has changed the weights, and not their cell.
        after = {id(tensor): held for tensor, held in written if not (grads and tensor.requires_grad)}
        given = [held for slot, held in call.inputs.items() if slot not in graph.weights]
        name = graph.name if graph.cell is None else "construct"
        frame = CellFrame(call.op.scope, graph.cell, given, name=name)
        try:
            graph.calls = self._boundaries.forward(frame, graph.visits, before, after)
            call.outputs = self._record_results(frame, result, grads)
            if grads:
                self._record_gradients(graph, grads, before)
            updated = {slot: held for slot, held in changed.items() if held.value < 0}
            self._record_updates(frame, grads, updated, begun)
        finally:
            self._boundaries.close()

    def _record_results(self, frame: CellFrame, result: Any, grads: Sequence[ProbedGradient]) -> HeldTensors:
        """Return the call's results. Any that no cell made, gradients apart, are put down to the frame."""
        values = self._values
        results = {slot: values.hold(host.read(t)) for slot, t in host.tensors_in(result, "out").items()}
        gradients = {grad.held.content for grad in grads}
        new = {
            s: held for s, held in results.items() if held.content not in gradients and not values.find(held)
        }
        if new:
            self._boundaries.record_between(frame, new)
        return {slot: held for slot, held in results.items() if held.value >= 0}

    def _mark_updates(self, call: OpCall, tensors: Mapping[str, Tensor], changed: HeldTensors) -> None:
        """Mark all the learned weights as updated, if the graph has changed one.

        Such a graph has an optimizer inside, which is meant to change them all.
        """
        learned = {slot for slot, t in tensors.items() if isinstance(t, ms.Parameter) and t.requires_grad}
        if any(argument_slot(slot) in learned for slot in changed):
            self._values.mark_changed(held for slot, held in call.inputs.items() if slot in learned)

    def _output_gradients(self, graph: _GraphCall, grads: Sequence[ProbedGradient]) -> dict[int, HeldTensor]:
        """Return the gradients of cells' outputs, by the output's value.

        Those of one cell arrive in the reverse order of its calls.
        """
        waiting: dict[tuple[int, int], list[HeldTensor]] = {}
        for visit in graph.visits:
            for position, held in enumerate(visit.outputs.values()):
                waiting.setdefault((id(visit.cell), position), []).append(held)
        found = {}
        for cell, position, grad in grads:
            outputs = waiting.get((id(cell), position), [])
            while outputs and outputs[-1].array.shape != grad.array.shape:
                outputs.pop()
            if outputs:
                found[outputs.pop().value] = grad
        return found

    def _record_gradients(
        self, graph: _GraphCall, grads: Sequence[ProbedGradient], before: Mapping[int, HeldTensor]
    ) -> None:
        """Record the backward ops and the weights' gradients of a graph with its backward pass inside."""
        weights = [(before[id(grad.owner)], grad.held) for grad in grads if id(grad.owner) in before]
        by_value = self._output_gradients(graph, grads) | {weight.value: grad for weight, grad in weights}
        self._boundaries.backward(graph.calls, by_value, {})
        for weight, grad in sorted(weights, key=lambda pair: pair[0].name):
            if grad.value >= 0 or grad.array.any():
                self._cells.record_gradient(
                    weight.name, grad if grad.value >= 0 else self._values.find_or_add(grad, "unwatched")
                )

    def _record_updates(
        self, frame: CellFrame, grads: Sequence[ProbedGradient], written: HeldTensors, begun: BegunCall
    ) -> None:
        """Record the work of an optimizer inside the graph, as one op for each weight.

        A weight's op also writes its moments, which are recognised because their names end with the
        weight's.
        """
        call, tensors, _ = begun
        gradients = {s.name: held for s, _, held in grads if isinstance(s, ms.Parameter) and held.value >= 0}
        groups: dict[str, HeldTensors] = {}
        for slot, held in written.items():
            name = getattr(tensors[argument_slot(slot)], "name", "")
            owners = (weight for weight in gradients if f".{name}".endswith(f".{weight}"))
            groups.setdefault(max(owners, key=len, default=""), {})[slot] = held
        for owner, outputs in groups.items():
            read = {slot: call.inputs[slot] for slot in (argument_slot(name) for name in outputs)}
            given = [gradients[owner]] if owner else gradients.values()
            read |= {f"gradient{n}": held for n, held in enumerate(given)}
            self._boundaries.record_between(CellFrame(frame.scope, None, [], name="update"), outputs, read)

    def _backward(
        self, graph: _GraphCall, call: OpCall, incoming: HeldTensors, outgoing: HeldTensors
    ) -> None:
        """Record the graph's backward pass, which has just run as one node of a PyNative pass."""
        executor.sync()
        if self._kernels:
            self._kernels.record(incoming, required=False)
        elif graph.calls:
            grads = self._output_gradients(graph, self._probes.take()[1])
            for slots, helds in ((call.outputs, incoming), (call.inputs, outgoing)):
                for slot, grad in helds.items():
                    if forward_slot(slot) in slots:
                        grads[slots[forward_slot(slot)].value] = grad
            self._boundaries.backward(graph.calls, grads, incoming)
