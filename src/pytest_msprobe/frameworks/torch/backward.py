"""Record the backward pass: one op for all the autograd nodes that a forward call created.

Module backward hooks are of no use here: they change gradient bits, and fail on in-place layers.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch

from pytest_msprobe.frameworks.torch import host, private
from pytest_msprobe.frameworks.torch.recorder import Call, Recorder
from pytest_msprobe.frameworks.torch.replay import Replay
from pytest_msprobe.frameworks.torch.snapshot import Snapshot
from pytest_msprobe.frameworks.torch.values import Reading
from pytest_msprobe.trace.records import Op

Edge = tuple[Any, int]  # an autograd node, or a leaf's id(), and which of its inputs
Grads = tuple[torch.Tensor | None, ...]


@dataclass(eq=False)
class Inbox:
    """The gradients sent to each input of a node so far, as values of the trace."""

    parts: dict[int, list[int]] = field(default_factory=dict)
    # For an output that also feeds another output of its call: the gradients from outside that call.
    outer: dict[int, list[torch.Tensor]] = field(default_factory=dict)
    owned: bool = False
    opaque: bool = False  # Python code that belongs to its op, and is not recorded call by call


@dataclass(eq=False)
class _Group:
    """The nodes of one call. Their hooks hold it, so it must hold none of them, nor any tensor that does."""

    op: Op
    forward: int | None
    snapshot: Snapshot | None
    keeps: bool
    nodes: int = 0
    fired: int = 0
    handles: list[Any] = field(default_factory=list)
    incoming: dict[str, Reading] = field(default_factory=dict)
    outgoing: dict[str, list[torch.Tensor]] = field(default_factory=dict)
    targets: dict[str, tuple[Inbox, int]] = field(default_factory=dict)


class Backward:
    def __init__(
        self, recorder: Recorder, leaf_inbox: Callable[[torch.Tensor], Inbox], drain: Callable[[], None]
    ):
        self._recorder, self._leaf_inbox, self._drain = recorder, leaf_inbox, drain
        self._key = object()  # ours alone, in the metadata of nodes
        self._groups: weakref.WeakSet[_Group] = weakref.WeakSet()
        self._pending: dict[_Group, None] = {}
        self._touched: set[Inbox] = set()
        self.on_arrival: Callable[[int, Reading], None] | None = None

    @property
    def idle(self) -> bool:
        return not self._pending

    def inbox(self, node: Any) -> Inbox:
        if hasattr(node, "variable"):
            return self._leaf_inbox(node.variable)
        inbox: Inbox = node.metadata.get(self._key) or node.metadata.setdefault(self._key, Inbox())
        return inbox

    def inside_opaque_node(self) -> bool:
        node = private.current_node()
        return isinstance(node, private.FunctionNode) and self.inbox(node).opaque

    def sources(self, call: Call) -> dict[Edge, str]:
        """Where each argument's gradient will go. Asked before the call, which may redirect it."""
        edges: dict[Edge, str] = {}
        for slot, tensor in call.tensors.items():
            if slot in call.declared and tensor._base is not None:
                slot, tensor = f"base.{slot}", tensor._base
            if tensor.requires_grad:
                try:
                    edges.setdefault((tensor.grad_fn or id(tensor), tensor.output_nr), slot)
                except RuntimeError:  # a view that was written illegally; if that matters, the op says so
                    continue
        return edges

    def wire(self, call: Call, sources: Mapping[Edge, str], created: range) -> None:
        """Hook the nodes whose sequence numbers lie in ``created``."""
        entries: dict[Any, dict[int, str]] = {}
        for slot, tensor in call.results.items():
            if slot.startswith("after.") and tensor._base is not None:
                tensor = (
                    tensor._base
                )  # asking the view for its node would create one, earlier than torch does
            if (
                (node := tensor.grad_fn) is not None
                and node._sequence_nr() in created
                and not self.inbox(node).owned
            ):
                entries.setdefault(node, {}).setdefault(tensor.output_nr, slot)
        if not entries:
            return
        op = replace(call.op, inputs=call.op.inputs | call.op.outputs)
        group = _Group(op, call.index, call.snapshot, call.keeps)
        nodes, todo, others = set(entries), list(entries), 0
        while todo:
            node, exits = todo.pop(), []
            for position, (target, number) in enumerate(node.next_functions):
                if target is None:
                    continue
                leaf = hasattr(target, "variable")
                slot_of = sources.get((id(target.variable) if leaf else target, number))
                if (
                    slot_of is None
                    and not leaf
                    and (
                        target in nodes or (target._sequence_nr() in created and not self.inbox(target).owned)
                    )
                ):
                    if number in entries.get(target, ()):
                        self.inbox(target).outer[number] = []
                    if target not in nodes:
                        nodes.add(target)
                        todo.append(target)
                    continue
                if slot_of is None:  # a tensor that is no argument, such as a weight that autocast has cached
                    slot_of, others, group.snapshot = f"other{others}", others + 1, None
                exits.append((position, f"grad.{slot_of}", self.inbox(target), number))
            self._hook(node, group, entries.get(node, {}), exits)

    def adopt(self, roots: Collection[torch.Tensor]) -> None:
        """Give an op of its own to each node that no recorded call created."""
        recorder, todo = self._recorder, list(dict.fromkeys(root.grad_fn for root in roots if root.grad_fn))
        for root in roots:  # its gradient comes from the caller, and not through the inbox
            if root.grad_fn:
                self.inbox(root.grad_fn).outer.pop(root.output_nr, None)
        seen = set(todo)
        while todo:
            node = todo.pop()
            targets = [
                (n, target, number)
                for n, (target, number) in enumerate(node.next_functions)
                if target is not None
            ]
            todo += [
                target for target in dict.fromkeys(target for _, target, _ in targets) if target not in seen
            ]
            seen.update(target for _, target, _ in targets)
            if not hasattr(node, "variable") and not self.inbox(node).owned:
                name, scope = node.name().rpartition("::")[2].partition("Backward")[0], recorder.scope()
                op = Op(
                    recorder.builder.name(scope, name),
                    name,
                    scope,
                    location=recorder.locator.here(),
                    partial=True,
                )
                exits = [(n, f"grad.{n}", self.inbox(target), number) for n, target, number in targets]
                self._hook(
                    node,
                    _Group(
                        op,
                        None,
                        None,
                        recorder.options.store == "tensor" and recorder.options.level != "module",
                    ),
                    None,
                    exits,
                )

    def _hook(
        self,
        node: Any,
        group: _Group,
        entries: dict[int, str] | None,
        exits: list[tuple[int, str, Inbox, int]],
    ) -> None:
        inbox, quietly = self.inbox(node), self._recorder.quietly
        inbox.owned, inbox.opaque = True, entries is not None
        group.nodes += 1
        group.handles.append(
            node.register_prehook(partial(quietly, self._before_node, group, inbox, entries))
        )
        group.handles.append(node.register_hook(partial(quietly, self._after_node, group, exits)))
        self._groups.add(group)

    def arrive(
        self, inbox: Inbox, number: int, grad: torch.Tensor, *, take: bool = True, earlier: Iterable[int] = ()
    ) -> Reading:
        parts = inbox.parts.pop(number, []) if take else inbox.parts.get(number, [])
        options = self._recorder.options
        return self._recorder.values.gather(grad, [*earlier, *parts], complete=not options.filtered)

    def settle(self, but: _Group | None = None) -> None:
        """Autograd runs a call's nodes back to back, so any other call that has begun is complete."""
        for group in [group for group in self._pending if group is not but]:
            self._emit(group)
        if self.idle:
            self._drain()

    def _before_node(self, group: _Group, inbox: Inbox, entries: dict[int, str] | None, grads: Grads) -> None:
        self.settle(but=group)
        self._pending[group] = None
        for number, grad in enumerate(grads):
            slot = f"out.{number}" if entries is None else entries.get(number)
            if slot is None and number in inbox.parts:  # another call shares this node
                slot, group.snapshot = f"shared{len(group.incoming)}", None
            if number in inbox.outer:
                parts, inbox.outer[number] = inbox.outer[number], []
                grad = _total(parts) if parts else None
            if grad is not None and slot is not None:
                group.incoming[f"grad.{slot}"] = reading = self.arrive(inbox, number, grad)
                if self.on_arrival and slot in group.op.outputs:
                    self.on_arrival(group.op.outputs[slot], reading)

    def _after_node(
        self, group: _Group, exits: list[tuple[int, str, Inbox, int]], grads: Grads, _: Grads
    ) -> None:
        self._pending[group] = None
        for position, slot, inbox, number in exits:
            if (grad := grads[position]) is not None:
                group.outgoing.setdefault(slot, []).append(grad)
                group.targets[slot] = inbox, number
        group.fired += 1
        if group.fired >= group.nodes:
            self.settle()

    def _emit(self, group: _Group) -> None:
        recorder = self._recorder
        del self._pending[group]
        incoming, outgoing, group.incoming, group.outgoing, group.fired = (
            group.incoming,
            group.outgoing,
            {},
            {},
            0,
        )
        # A shadow check asks the baseline whether there should have been a gradient.
        if not outgoing and not (recorder.builder.forgets and group.snapshot and incoming):
            if group.op.partial:  # a checkpoint, still running: the nodes inside it came first
                group.incoming = incoming
            return
        totals = {slot: _total(outgoing[slot]) for slot in sorted(outgoing)}
        readings = {slot: recorder.values.produce(grad) for slot, grad in totals.items()}
        for slot, reading in readings.items():
            inbox, number = group.targets[slot]
            inbox.parts.setdefault(number, []).append(reading.value)
            if number in inbox.outer:
                inbox.outer[number].append(totals[slot])
            self._touched.add(inbox)
        scope = replace(group.op.scope, step=recorder.builder.step)
        op = replace(
            group.op,
            name=recorder.builder.name(scope, f"{group.op.name}.backward"),
            scope=scope,
            phase="backward",
            forward=group.forward,
            inputs={slot: incoming[slot].value for slot in sorted(incoming)} | group.op.inputs,
            outputs={slot: reading.value for slot, reading in readings.items()},
        )
        replay, grads = None, {slot: incoming[slot].tensor for slot in sorted(incoming)}
        if group.snapshot is not None and grads and all(map(host.is_strided, grads.values())):
            tensors = group.snapshot.tensors | {slot: grad.detach() for slot, grad in grads.items()}
            slots = tuple(slot.removeprefix("grad.") for slot in grads)
            replay = Replay(replace(group.snapshot, tensors=tensors, backward=slots), totals)
        recorder.emit(op, replay, [*incoming.values(), *readings.values()] if group.keeps else ())
        if not private.keeps_graph():
            group.snapshot = None  # autograd lets go of its tensors here too

    def end_pass(self) -> None:
        for inbox in self._touched:
            inbox.parts.clear()
            inbox.outer = {number: [] for number in inbox.outer}
        self._touched.clear()

    def close(self) -> None:
        for group in list(self._groups):
            group.snapshot = None
            for handle in group.handles:
                handle.remove()
        self._pending.clear()


def _total(parts: list[torch.Tensor]) -> torch.Tensor:
    """An argument that the call used several times gets several gradients."""
    if len(parts) == 1:
        return host.unwrapped(parts[0]).detach()
    first, *rest = (host.unwrapped(part).detach() for part in parts)
    total = first.to(torch.promote_types(first.dtype, torch.float32))
    for part in rest:
        total = total + part
    return total.to(first.dtype)
