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

from pytest_msprobe.frameworks.mindspore import host
from pytest_msprobe.frameworks.mindspore.capture import gradient_sums
from pytest_msprobe.frameworks.mindspore.capture.recorder import Call, Helds, Recorder
from pytest_msprobe.frameworks.mindspore.capture.values import Held
from pytest_msprobe.frameworks.mindspore.host import Tensor
from pytest_msprobe.frameworks.mindspore.primitives import op_name
from pytest_msprobe.frameworks.mindspore.private import node_key
from pytest_msprobe.trace.records import Op
from pytest_msprobe.trace.slots import gradient_slot

Edge = tuple[object, int]  # a node's key, and which of its outputs
Sources = dict[Edge, list[str]]  # the slots of a call's arguments, by where their gradients go
Inside = Callable[[Helds, Helds], None]

_CANDIDATES = 64  # of the latest results that nothing has taken up


class Inbox(Struct, eq=False):
    """The gradients sent to each output of a node so far."""

    parts: dict[int, list[Held]] = {}
    owner: Group | None = None
    terms: dict[int, list[tuple[Op, Held]]] = {}  # as they left each node, with the call that sent them


Exit = tuple[int, str, Inbox, int]  # a node's output, its slot, and where it goes


class Group(Struct, eq=False):
    """The nodes of one call. ``inside`` records in its place, for a compiled call that shows its cells."""

    call: Call
    sources: Sources
    inside: Inside | None = None
    entries: dict[Edge, str] = {}
    nodes: int = 0
    fired: int = 0
    replays: bool = True
    discrete: bool = False
    incoming: Helds = {}
    outgoing: dict[str, tuple[list[Held], Inbox, int]] = {}


class _Result(Struct):
    group: Group
    slot: str
    tensor: Tensor


def _resolved(node: Any, number: int) -> tuple[Any, int]:
    """MindSpore copies a view before a kernel reads it, and that copy has a node too."""
    while node is not None and node.name() == "Contiguous":
        node, number = node.next_functions[0]
    return node, number


def _targets(node: Any) -> Iterator[tuple[int, Any, int]]:
    for position, edge in enumerate(node.next_functions):
        target, number = _resolved(*edge)
        if target is not None:
            yield position, target, number


def _place(tensor: Tensor) -> tuple[object, ...]:
    return tensor._data_ptr(), tensor.storage_offset(), tensor.is_contiguous() or tuple(tensor.stride())


def _original(copy: Tensor, views: list[_Result]) -> _Result:
    """Of several views of one tensor. If their elements do not tell, a gradient may go to the wrong one."""
    elements = host.read(copy).tobytes() if len(views) > 1 else None
    alike = [view for view in views if elements and host.read(view.tensor).tobytes() == elements] or views
    for view in alike:
        view.group.replays &= all(other.group is view.group for other in alike)
    return alike[0]


class Backward:
    def __init__(self, recorder: Recorder, on_arrival: Callable[[int, Held], None]) -> None:
        self._recorder = recorder
        self._on_arrival = on_arrival
        self._inboxes: dict[object, Inbox] = {}
        self._results: dict[tuple[int, ...], list[_Result]] = {}  # by shape
        self._leaves: dict[int, Inbox] = {}  # by the id() of a parameter's info
        self._arguments: list[Inbox | None] = []  # of the function that is being differentiated
        self._running: Group | None = None

    def begin_graph(self) -> None:
        """The hooks of an earlier graph hold all that they need."""
        self._inboxes = {}
        self._results = {}
        self._arguments = []
        if self._recorder.stopwatch:
            self._recorder.stopwatch.forget()

    def _inbox(self, key: object) -> Inbox:
        if (inbox := self._inboxes.get(key)) is None:
            inbox = self._inboxes[key] = Inbox()
        return inbox

    def inbox_of(self, tensor: Tensor) -> tuple[Inbox, int] | None:
        edge = self._edge(tensor)
        return edge and (self._inbox(edge[0]), edge[1])

    def _edge(self, tensor: Tensor) -> Edge | None:
        if (own := tensor._grad_node) is None:
            return None
        node, number = _resolved(own, tensor._output_index)
        if node is None:
            return None
        inbox = self._inbox(key := node_key(node))
        if node.is_leaf():
            if (info := tensor.param_info) is not None:
                self._leaves[id(info)] = inbox
        elif inbox.owner is None or (key, number) not in inbox.owner.entries:
            self._claim(tensor, node, number, copied=own.name() == "Contiguous")
        return key, number

    def sources(self, tensors: Mapping[str, Tensor]) -> Sources:
        found: Sources = {}
        for slot, tensor in tensors.items():
            if edge := self._edge(tensor):
                # Integers and booleans get nodes too, and gradients that mean nothing.
                found.setdefault(edge, []).append(slot if host.is_floating(tensor) else "")
        return found

    def expect(
        self, call: Call, sources: Sources, results: Mapping[str, Tensor], inside: Inside | None
    ) -> None:
        group = Group(call, sources, inside)
        group.discrete = not any(map(host.is_floating, results.values()))
        for slot, tensor in results.items():
            self._results.setdefault(tensor.shape, []).append(_Result(group, slot, tensor))

    def _claim(self, tensor: Tensor, node: Any, number: int, *, copied: bool) -> None:
        """A result is known by its memory, which we keep taken; a copy of it by where its node leads."""
        waiting = self._results.get(tensor.shape, [])
        place = _place(tensor)
        owner = self._inbox(key := node_key(node)).owner
        targets = {(node_key(t), n) for _, t, n in _targets(node)}

        def fit(result: _Result) -> tuple[bool, ...]:
            here = _place(result.tensor) == place
            direct = targets <= result.group.sources.keys()
            possible = (here or (copied and direct)) and owner in (None, result.group)
            return possible, direct, here, result.slot in ("out", f"out.{number}")

        fits = []
        for result in reversed(waiting[-_CANDIDATES:]):
            fits.append((fit(result), result))
            if all(fits[-1][0]):
                break
        best = max((rank for rank, _ in fits), default=(False,))
        if best[0]:
            equal = [result for rank, result in fits if rank == best]
            result = equal[0] if best[2] else _original(tensor, equal)
            del waiting[next(n for n in range(len(waiting) - 1, -1, -1) if waiting[n] is result)]
            result.group.entries[key, number] = result.slot
            if owner is None:
                self._own(result.group, node)

    def _own(self, group: Group, first: Any) -> None:
        self._inbox(node_key(first)).owner = group
        todo = [first]
        while todo:
            node = todo.pop()
            exits = []
            used = dict[Edge, int]()
            for position, target, number in _targets(node):
                inbox = self._inbox(key := node_key(target))
                slots = group.sources.get((key, number))
                if slots is None and not target.is_leaf() and inbox.owner in (None, group):
                    group.replays &= (key, number) not in group.entries  # one result is made from another
                    if inbox.owner is None:
                        inbox.owner = group
                        todo.append(target)
                    continue
                turn = used[key, number] = used.get((key, number), -1) + 1
                group.replays &= slots is not None and (len(slots) == 1 or not (todo or group.nodes))
                slot = slots[turn % len(slots)] if slots else f"other{group.nodes}.{position}"
                exits += [(position, gradient_slot(slot), inbox, number)] * bool(slot)
            self._hook(node, group, exits)

    def _hook(self, node: Any, group: Group, exits: list[Exit]) -> None:
        group.nodes += 1
        key = node_key(node)
        node.register_hook(
            _hook(partial(self._recorder.quietly, self._fired, group, key, self._inbox(key), exits))
        )

    def end_graph(self, outputs: object, arguments: object) -> None:
        """Give an op of its own to each node that no recorded call created."""
        roots = list(host.tensors_in(outputs, "").values())
        for tensor in roots:
            self._edge(tensor)
        recorder = self._recorder
        if not recorder.passes:
            self._results = {}
            self._arguments = [
                found and found[0] for found in map(self.inbox_of, host.tensors_in(arguments, "").values())
            ]
        whole = not recorder.options.filtered and recorder.builder.selection.in_step
        nodes = [_resolved(tensor._grad_node, 0)[0] for tensor in roots]
        todo = {node_key(node): node for node in nodes if node is not None and whole}
        seen = set(todo)
        while todo:
            key, node = todo.popitem()
            targets = list(_targets(node))
            for _, target, _ in targets:
                if (other := node_key(target)) not in seen:
                    seen.add(other)
                    todo[other] = target
            if not node.is_leaf() and self._inbox(key).owner is None:
                name = op_name(re.sub(r"[\d_]*\d[\d_]*", "", node.name()))
                scope = recorder.scope()
                op = Op(
                    recorder.builder.name(scope, name),
                    name,
                    scope,
                    location=recorder.locator.here(),
                    partial=True,
                )
                group = self._inbox(key).owner = Group(Call(op, True), {}, replays=False)
                self._hook(
                    node, group, [(p, gradient_slot(p), self._inbox(node_key(t)), n) for p, t, n in targets]
                )

    def _fired(
        self,
        group: Group,
        key: object,
        inbox: Inbox,
        exits: list[Exit],
        sent: Any,
        got: Any,
    ) -> None:
        values = self._recorder.values
        if self._running is not group:
            self.settle()
        self._running = group
        if (stopwatch := self._recorder.stopwatch) and not self._recorder.options.filtered:
            stopwatch.hold(group.call.op)  # under a filter, nodes without a hook have run meanwhile too
        for number, grad in enumerate(got):
            slot = group.entries.get((key, number)) if group.sources else f"out.{number}"
            if slot is not None and host.is_floating(grad):
                held = group.incoming[gradient_slot(slot)] = values.gather(
                    values.read(grad), inbox.parts.pop(number, [])
                )
                self.check_sum(inbox.terms.pop(number, []), held)
                if slot in group.call.op.outputs:
                    self._on_arrival(group.call.op.outputs[slot], held)
        for position, slot, target, number in self._aligned(group, exits, len(sent)):
            group.replays &= position < len(sent)
            if position < len(sent) and host.is_floating(sent[position]):
                held = values.hold(
                    np.array(host.read(sent[position])) if group.nodes > 1 else host.read(sent[position])
                )
                group.outgoing.setdefault(slot, ([], target, number))[0].append(held)
                if self._recorder.hidden:
                    target.terms.setdefault(number, []).append((group.call.op, held))
        group.fired += 1
        if group.fired >= group.nodes:
            self.settle()

    def _aligned(self, group: Group, exits: list[Exit], count: int) -> list[Exit]:
        """A jit function sends ``count`` gradients, and none for an argument that is a Parameter."""
        callee = group.call.callee
        given = group.call.inputs
        if callee is None or callee.primitive or self._recorder.builder.has_old_golden:
            return exits
        slots = [gradient_slot(slot) for slot in given if slot not in callee.parameters]
        if not count == len(slots) < len(given):
            return exits
        return [(slots.index(slot), slot, inbox, number) for _, slot, inbox, number in exits if slot in slots]

    def check_sum(self, terms: list[tuple[Op, Held]], total: Held) -> None:
        recorder = self._recorder
        parts = [held.array for _, held in terms]
        if recorder.hidden and not recorder.options.ops and gradient_sums.is_in_doubt(total.array, parts):
            recorder.in_turn(partial(gradient_sums.check_sum, recorder.hidden, terms[-1][0], parts))

    def settle(self) -> None:
        """Autograd runs a call's nodes back to back, so a call that has begun is complete."""
        group = self._running
        self._running = None
        if group is None:
            return
        recorder = self._recorder
        incoming = dict(sorted(group.incoming.items()))
        sent = group.outgoing
        group.incoming = {}
        group.outgoing = {}
        group.fired = 0
        outgoing = {slot: self._total(sent[slot][0]) for slot in sorted(sent)}
        if outgoing and not group.discrete and recorder.builder.selection.in_step:
            if group.inside is not None:
                group.inside(incoming, outgoing)
            else:
                recorder.emit_backward(group.call, incoming, outgoing, replays=group.replays)
            for slot, (_, inbox, number) in sent.items():
                inbox.parts.setdefault(number, []).append(
                    recorder.values.admit(outgoing[slot]) if outgoing[slot].value < 0 else outgoing[slot]
                )

    def _total(self, parts: list[Held]) -> Held:
        """An argument that the call used several times gets several gradients."""
        if len(parts) == 1:
            return parts[0]
        dtype = parts[0].array.dtype
        total = np.sum([part.array.astype(np.result_type(dtype, np.float32)) for part in parts], 0)
        return self._recorder.values.hold(np.asarray(total).astype(dtype))

    def parts_for(self, parameter: Tensor, grad: Held) -> list[Held]:
        inbox = self._leaves.pop(id(parameter.param_info), None)
        if inbox:
            self.check_sum(inbox.terms.pop(0, []), grad)
        return inbox.parts.pop(0, []) if inbox else []

    def parts_for_arguments(self, grads: list[Held]) -> list[list[Held]]:
        for inbox in filter(None, self._arguments):
            terms = inbox.terms.pop(0, [])
            arrays = [held.array for _, held in terms]
            alike = [grad for grad in grads if arrays and grad.array.shape == arrays[0].shape]
            if alike and all(gradient_sums.is_in_doubt(grad.array, arrays) for grad in alike):
                self.check_sum(terms, alike[0])
        return [parts for inbox in self._arguments if inbox and (parts := inbox.parts.pop(0, None))]


def _hook(listener: Callable[..., object]) -> Callable[..., None]:
    """What a hook returns would replace the gradients."""

    def hook(*grads: object) -> None:
        listener(*grads)

    return hook
