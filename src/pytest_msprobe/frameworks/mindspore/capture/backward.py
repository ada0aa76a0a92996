"""Record the backward pass: one op for all the autograd nodes that a forward call created.

Most primitives are dispatched below autograd, and what they return there never gets a node. So a call's
node is found when the next op, or the end of the forward pass, takes up its result.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
from msgspec import Struct

from pytest_msprobe.frameworks.mindspore import host, private
from pytest_msprobe.frameworks.mindspore.capture import gradient_sums
from pytest_msprobe.frameworks.mindspore.capture.op_recorder import HeldTensors, OpCall, OpRecorder
from pytest_msprobe.frameworks.mindspore.capture.values import HeldTensor
from pytest_msprobe.frameworks.mindspore.host import Tensor
from pytest_msprobe.frameworks.mindspore.primitives import op_name
from pytest_msprobe.frameworks.mindspore.private import node_key
from pytest_msprobe.trace.records import Op
from pytest_msprobe.trace.slots import gradient_slot

Edge = tuple[object, int]  # a node's key, and which of its outputs
Sources = dict[Edge, list[str]]  # the slots of a call's arguments, by where their gradients go
# Given the gradients that go into a compiled call and come out of it, records the backward ops of its cells.
RecordInside = Callable[[HeldTensors, HeldTensors], None]

_CANDIDATES = 64  # how many of the latest unclaimed results a tensor is compared with


class PendingGradients(Struct, eq=False):
    """The gradients that have been sent to each output of one autograd node so far."""

    parts: dict[int, list[HeldTensor]] = {}  # one for each recorded backward op that sent any
    owner: NodeGroup | None = None  # the group that this node belongs to
    terms: dict[int, list[tuple[Op, HeldTensor]]] = {}  # as they left each node, with the call that sent them


# A gradient that leaves a call: its position among those that the node sends, its slot, and the node and
# the output of that node that it goes to.
Exit = tuple[int, str, PendingGradients, int]


class NodeGroup(Struct, eq=False):
    """The autograd nodes that one forward call created, which are recorded as one backward op.

    For a compiled call that shows its cells, ``inside`` does the recording instead.
    """

    call: OpCall
    sources: Sources
    inside: RecordInside | None = None
    entries: dict[Edge, str] = {}  # the slot of the call's result behind each node output that has one
    nodes: int = 0
    nodes_run: int = 0  # in the backward pass under way
    replays: bool = True  # whether running the call again would give these same gradients
    discrete: bool = False  # whether none of its results is a float
    incoming: HeldTensors = {}
    outgoing: dict[str, tuple[list[HeldTensor], PendingGradients, int]] = {}  # by slot, with where they go


class _UnclaimedResult(Struct):
    """A call's result whose autograd node has not been found yet."""

    group: NodeGroup
    slot: str
    tensor: Tensor


def _skip_copies(node: Any, number: int) -> tuple[Any, int]:
    """Follow an edge past the nodes of the copies that MindSpore makes of views before kernels read them."""
    while node is not None and node.name() == "Contiguous":
        node, number = node.next_functions[0]
    return node, number


def _next_nodes(node: Any) -> Iterator[tuple[int, Any, int]]:
    """Yield where a node sends its gradients: the gradient's position, the node, and that node's output."""
    for position, edge in enumerate(node.next_functions):
        target, number = _skip_copies(*edge)
        if target is not None:
            yield position, target, number


def _memory_of(tensor: Tensor) -> tuple[object, ...]:
    """Return a key that is equal for tensors that view the same memory in the same way."""
    return (
        private.storage_address(tensor),
        tensor.storage_offset(),
        tensor.is_contiguous() or tuple(tensor.stride()),
    )


def _view_that_was_copied(copy: Tensor, views: list[_UnclaimedResult]) -> _UnclaimedResult:
    """Choose, among several views of one tensor, the one whose elements the copy has.

    If the elements do not tell, a gradient may go to the wrong view, and then the calls are not run again.
    """
    elements = host.read(copy).tobytes() if len(views) > 1 else None
    alike = [view for view in views if elements and host.read(view.tensor).tobytes() == elements] or views
    for view in alike:
        view.group.replays &= all(other.group is view.group for other in alike)
    return alike[0]


class BackwardRecorder:
    """Hooks the autograd nodes of recorded calls, and records a backward op for each call as they run.

    ``on_arrival`` is told the index of a value and its gradient, when that has been summed.
    """

    def __init__(self, recorder: OpRecorder, on_arrival: Callable[[int, HeldTensor], None]) -> None:
        self._recorder = recorder
        self._on_arrival = on_arrival
        self._pending: dict[object, PendingGradients] = {}
        self._unclaimed: dict[tuple[int, ...], list[_UnclaimedResult]] = {}  # by shape
        self._parameter_gradients: dict[int, PendingGradients] = {}  # by the id() of a parameter's info
        self._argument_gradients: list[PendingGradients | None] = []  # of the function under grad
        self._running: NodeGroup | None = None

    def begin_graph(self) -> None:
        """Forget the nodes of the previous forward pass, whose hooks hold all that they need."""
        self._pending = {}
        self._unclaimed = {}
        self._argument_gradients = []
        if self._recorder.stopwatch:
            self._recorder.stopwatch.forget()

    def _pending_at(self, key: object) -> PendingGradients:
        if (pending := self._pending.get(key)) is None:
            pending = self._pending[key] = PendingGradients()
        return pending

    def pending_gradients_of(self, tensor: Tensor) -> tuple[PendingGradients, int] | None:
        """Return where a tensor's gradients collect, and which output of that node the tensor is."""
        edge = self._find_and_claim_edge(tensor)
        if edge is None:
            return None
        key, number = edge
        return self._pending_at(key), number

    def _find_and_claim_edge(self, tensor: Tensor) -> Edge | None:
        """Return the tensor's node and output. A node that is new to us is claimed for its call."""
        if (own := private.grad_node(tensor)) is None:
            return None
        node, number = _skip_copies(own, private.output_index(tensor))
        if node is None:
            return None
        key = node_key(node)
        pending = self._pending_at(key)
        if node.is_leaf():
            if (info := tensor.param_info) is not None:
                self._parameter_gradients[id(info)] = pending
        elif pending.owner is None or (key, number) not in pending.owner.entries:
            self._claim_node_for_call(tensor, node, number, copied=own.name() == "Contiguous")
        return key, number

    def sources(self, tensors: Mapping[str, Tensor]) -> Sources:
        """Return the slots of a call's arguments, by the edge that their gradients go to."""
        found: Sources = {}
        for slot, tensor in tensors.items():
            if edge := self._find_and_claim_edge(tensor):
                # Integers and booleans get nodes too, and gradients that mean nothing.
                found.setdefault(edge, []).append(slot if host.is_float_tensor(tensor) else "")
        return found

    def expect(
        self, call: OpCall, sources: Sources, results: Mapping[str, Tensor], inside: RecordInside | None
    ) -> None:
        """Remember a call's results, so that their nodes can be claimed when something uses them."""
        group = NodeGroup(call, sources, inside)
        group.discrete = not any(map(host.is_float_tensor, results.values()))
        for slot, tensor in results.items():
            self._unclaimed.setdefault(tensor.shape, []).append(_UnclaimedResult(group, slot, tensor))

    def _claim_node_for_call(self, tensor: Tensor, node: Any, number: int, *, copied: bool) -> None:
        """Find the call that made this tensor, and give it the tensor's node.

        A result is recognised by its memory, which cannot be reused while we hold the result. A copy of one
        is recognised by its node, which leads to the call's arguments.
        """
        waiting = self._unclaimed.get(tensor.shape, [])
        memory = _memory_of(tensor)
        key = node_key(node)
        owner = self._pending_at(key).owner
        targets = {(node_key(t), n) for _, t, n in _next_nodes(node)}

        def rank_candidate(result: _UnclaimedResult) -> tuple[bool, ...]:
            """Rank a candidate. The first element says whether it can be this tensor at all."""
            same_memory = _memory_of(result.tensor) == memory
            direct = targets <= result.group.sources.keys()
            possible = (same_memory or (copied and direct)) and owner in (None, result.group)
            return possible, direct, same_memory, result.slot in ("out", f"out.{number}")

        fits = []
        for result in reversed(waiting[-_CANDIDATES:]):
            fits.append((rank_candidate(result), result))
            if all(fits[-1][0]):
                break
        best = max((rank for rank, _ in fits), default=(False,))
        if not best[0]:
            return
        _, _, in_same_memory, _ = best
        equal = [result for rank, result in fits if rank == best]
        result = equal[0] if in_same_memory else _view_that_was_copied(tensor, equal)
        # By identity, since ``list.remove`` would compare the tensors.
        del waiting[next(n for n in reversed(range(len(waiting))) if waiting[n] is result)]
        result.group.entries[key, number] = result.slot
        if owner is None:
            self._take_nodes(result.group, node)

    def _take_nodes(self, group: NodeGroup, first: Any) -> None:
        """Give the group this node and all those between it and the call's arguments, and hook them."""
        self._pending_at(node_key(first)).owner = group
        todo = [first]
        while todo:
            node = todo.pop()
            exits = []
            uses: dict[Edge, int] = {}  # a tensor that is given twice has two slots, which take turns
            for position, target, number in _next_nodes(node):
                key = node_key(target)
                pending = self._pending_at(key)
                slots = group.sources.get((key, number))
                if slots is None and not target.is_leaf() and pending.owner in (None, group):
                    group.replays &= (key, number) not in group.entries  # one result is made from another
                    if pending.owner is None:
                        pending.owner = group
                        todo.append(target)
                    continue
                turn = uses.get((key, number), 0)
                uses[key, number] = turn + 1
                is_only_node = not (todo or group.nodes)
                group.replays &= slots is not None and (len(slots) == 1 or is_only_node)
                slot = slots[turn % len(slots)] if slots else f"other{group.nodes}.{position}"
                if slot:
                    exits.append((position, gradient_slot(slot), pending, number))
            self._hook(node, group, exits)

    def _hook(self, node: Any, group: NodeGroup, exits: list[Exit]) -> None:
        """Add a node to the group, and hear of the gradients that it takes and sends when it runs."""
        group.nodes += 1
        key = node_key(node)
        node.register_hook(
            _returning_none(
                partial(
                    self._recorder.run_guarded, self._on_node_run, group, key, self._pending_at(key), exits
                )
            )
        )

    def end_graph(self, outputs: object, arguments: object) -> None:
        """Claim the nodes of a forward pass's outputs, and hook the nodes that no recorded call created."""
        roots = list(host.tensors_in(outputs, "").values())
        for tensor in roots:
            self._find_and_claim_edge(tensor)
        recorder = self._recorder
        if not recorder.passes:
            self._unclaimed = {}
            targets = map(self.pending_gradients_of, host.tensors_in(arguments, "").values())
            self._argument_gradients = [target[0] if target else None for target in targets]
        if not recorder.options.filtered and recorder.builder.selection.in_step:
            self._hook_unowned_nodes(roots)

    def _hook_unowned_nodes(self, roots: list[Tensor]) -> None:
        """Walk the whole graph, and give an op of its own to each node that belongs to no call."""
        recorder = self._recorder
        nodes = [_skip_copies(private.grad_node(tensor), 0)[0] for tensor in roots]
        todo = {node_key(node): node for node in nodes if node is not None}
        seen = set(todo)
        while todo:
            key, node = todo.popitem()
            targets = list(_next_nodes(node))
            for _, target, _ in targets:
                if (other := node_key(target)) not in seen:
                    seen.add(other)
                    todo[other] = target
            if node.is_leaf() or self._pending_at(key).owner is not None:
                continue
            name = op_name(re.sub(r"[\d_]*\d[\d_]*", "", node.name()))
            op = recorder.new_op_for_node(name)
            group = NodeGroup(OpCall(op, watched=True), sources={}, replays=False)
            self._pending_at(key).owner = group
            exits = [
                (position, gradient_slot(position), self._pending_at(node_key(target)), number)
                for position, target, number in targets
            ]
            self._hook(node, group, exits)

    def _on_node_run(
        self,
        group: NodeGroup,
        key: object,
        pending: PendingGradients,
        exits: list[Exit],
        sent: Any,
        got: Any,
    ) -> None:
        """Collect the gradients that a node ``got`` and ``sent``. After the group's last, record it."""
        values = self._recorder.values
        if self._running is not group:
            self.finish_running_group()
        self._running = group
        if (stopwatch := self._recorder.stopwatch) and not self._recorder.options.filtered:
            stopwatch.hold(group.call.op)  # under a filter, nodes without a hook have run meanwhile too
        for number, grad in enumerate(got):
            slot = group.entries.get((key, number)) if group.sources else f"out.{number}"
            if slot is not None and host.is_float_tensor(grad):
                held = values.value_of_sum(values.read(grad), pending.parts.pop(number, []))
                group.incoming[gradient_slot(slot)] = held
                self.check_sum(pending.terms.pop(number, []), held)
                if slot in group.call.op.outputs:
                    self._on_arrival(group.call.op.outputs[slot], held)
        for position, slot, target, number in self._without_parameter_exits(group, exits, len(sent)):
            group.replays &= position < len(sent)
            if position < len(sent) and host.is_float_tensor(sent[position]):
                array = host.read(sent[position])
                # A later node of the group may overwrite this memory before the op is recorded.
                held = values.hold(np.array(array) if group.nodes > 1 else array)
                group.outgoing.setdefault(slot, ([], target, number))[0].append(held)
                if self._recorder.hidden:
                    target.terms.setdefault(number, []).append((group.call.op, held))
        group.nodes_run += 1
        if group.nodes_run >= group.nodes:
            self.finish_running_group()

    def _without_parameter_exits(self, group: NodeGroup, exits: list[Exit], count: int) -> list[Exit]:
        """Renumber the exits of a jit function, which sends no gradient for a Parameter argument.

        ``count`` is the number of gradients that it did send.
        """
        callee = group.call.callee
        given = group.call.inputs
        if callee is None or callee.primitive or self._recorder.builder.has_old_golden:
            return exits
        slots = [gradient_slot(slot) for slot in given if slot not in callee.parameters]
        if not count == len(slots) < len(given):
            return exits
        return [
            (slots.index(slot), slot, pending, number) for _, slot, pending, number in exits if slot in slots
        ]

    def check_sum(self, terms: list[tuple[Op, HeldTensor]], total: HeldTensor) -> None:
        """Have autograd's addition of these terms judged, if ``total`` is not their rounded sum."""
        recorder = self._recorder
        parts = [held.array for _, held in terms]
        if recorder.hidden and not recorder.options.ops and gradient_sums.is_in_doubt(total.array, parts):
            recorder.in_turn(partial(gradient_sums.check_sum, recorder.hidden, terms[-1][0], parts))

    def finish_running_group(self) -> None:
        """Record the backward op of the group that has been running.

        Autograd runs a call's nodes back to back, so a group is complete once anything else happens.
        """
        group = self._running
        self._running = None
        if group is None:
            return
        recorder = self._recorder
        incoming = dict(sorted(group.incoming.items()))
        sent = group.outgoing
        group.incoming = {}
        group.outgoing = {}
        group.nodes_run = 0
        outgoing = {slot: self._sum_gradients(sent[slot][0]) for slot in sorted(sent)}
        if outgoing and not group.discrete and recorder.builder.selection.in_step:
            if group.inside is not None:
                group.inside(incoming, outgoing)
            else:
                recorder.emit_backward(group.call, incoming, outgoing, replays=group.replays)
            for slot, (_, pending, number) in sent.items():
                pending.parts.setdefault(number, []).append(
                    recorder.values.find_or_add(outgoing[slot])
                    if outgoing[slot].value < 0
                    else outgoing[slot]
                )

    def _sum_gradients(self, parts: list[HeldTensor]) -> HeldTensor:
        """Sum the gradients of an argument that the call used several times."""
        if len(parts) == 1:
            return parts[0]
        dtype = parts[0].array.dtype
        total = np.sum([part.array.astype(np.result_type(dtype, np.float32)) for part in parts], 0)
        return self._recorder.values.hold(np.asarray(total).astype(dtype))

    def parts_for(self, parameter: Tensor, grad: HeldTensor) -> list[HeldTensor]:
        """Take the gradients that were sent to a parameter, and check that ``grad`` is their sum."""
        pending = self._parameter_gradients.pop(id(parameter.param_info), None)
        if pending:
            self.check_sum(pending.terms.pop(0, []), grad)
        return pending.parts.pop(0, []) if pending else []

    def parts_for_arguments(self, grads: list[HeldTensor]) -> list[list[HeldTensor]]:
        """Take the gradients sent to each argument of the differentiated function that got any."""
        for pending in filter(None, self._argument_gradients):
            terms = pending.terms.pop(0, [])
            arrays = [held.array for _, held in terms]
            alike = [grad for grad in grads if arrays and grad.array.shape == arrays[0].shape]
            if alike and all(gradient_sums.is_in_doubt(grad.array, arrays) for grad in alike):
                self.check_sum(terms, alike[0])
        taken = (pending.parts.pop(0, None) for pending in self._argument_gradients if pending)
        return [parts for parts in taken if parts]


def _returning_none(listener: Callable[..., object]) -> Callable[..., None]:
    """Wrap a listener as a hook that returns nothing, since a result would replace the gradients."""

    def hook(*grads: object) -> None:
        listener(*grads)

    return hook
