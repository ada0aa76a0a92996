"""The latest forward calls and what each was computed from, so that several can be redone as one."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass, field

from pytest_msprobe.judge.call.replay import Arrays, CannotReplay, ReplayableCall
from pytest_msprobe.judge.op_traits import Trait, traits_of
from pytest_msprobe.tools.stable.disturb import is_real
from pytest_msprobe.trace.dtypes import FLOATS
from pytest_msprobe.trace.fingerprint import digest, flatten
from pytest_msprobe.trace.records import Array, Op, Trace, Value

_FEWEST, _MOST = 16, 256  # calls that are remembered
_BYTES = 256 << 20  # of their inputs, beyond the fewest


@dataclass(eq=False)
class TensorNode:
    """A tensor. ``step`` is None if it is not known, or no longer, what made it."""

    value: Value
    step: CallNode | None = None
    slot: str = ""
    blame: Callable[[], None] | None = None  # for digits that it has lost, should a later op need them


@dataclass(eq=False)
class CallNode:
    """One forward call, with the tensors that it reads and makes."""

    op: Op
    subject: ReplayableCall
    reads: dict[str, TensorNode]
    number: int
    size: int
    makes: list[TensorNode] = field(default_factory=list)
    keys: list[Hashable] = field(default_factory=list)


class Lineage:
    """A tensor is known by its place in the trace; or, where the recorder forgets that, by its elements."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._steps: deque[CallNode] = deque()
        self._known: dict[Hashable, list[tuple[CallNode, TensorNode]]] = {}
        self._count = self._size = 0

    def add(self, op: Op, subject: ReplayableCall) -> CallNode:
        given = subject.arguments()
        values = self._trace.values
        self._count += 1
        step = CallNode(op, subject, {}, self._count, sum(array.nbytes for array in given.values()))
        for slot, index in op.inputs.items():
            if slot in given and is_real(given[slot]):
                step.reads[slot] = self._find(index, step) or TensorNode(values[index])
                self._note(step, step.reads[slot], index)
        for slot, index in op.outputs.items():
            if (value := values[index]).dtype in FLOATS:
                self._note(step, self._made(step, slot, value), index)
        self._steps.append(step)
        self._size += step.size
        while len(self._steps) > (_FEWEST if self._size > _BYTES else _MOST):
            self._forget(self._steps.popleft())
        return step

    def _alike(self, value: Value) -> list[TensorNode]:
        """The latest first."""
        return list(dict.fromkeys(node for _, node in self._known.get(value.content, [])[::-1]))

    def _find(self, index: int, reader: CallNode) -> TensorNode | None:
        if entries := self._known.get(int(index)):
            return entries[-1][1]
        alike = self._alike(self._trace.values[index])
        # Two results that cancel entirely have the same elements, and are two tensors all the same.
        unread = [node for node in alike if node not in reader.reads.values()]
        return next(iter(unread or alike), None)

    def _made(self, step: CallNode, slot: str, value: Value) -> TensorNode:
        for node in self._alike(value):
            twice = node.step and node.step.op.op == step.op.op and node.step.reads == step.reads
            if twice or node in step.reads.values():
                return node
        step.makes.append(node := TensorNode(value, step, slot))
        return node

    def _note(self, step: CallNode, node: TensorNode, index: int) -> None:
        for key in (int(index), node.value.content):
            if key is not None:
                self._known.setdefault(key, []).append((step, node))
                step.keys.append(key)

    def _forget(self, step: CallNode) -> None:
        self._size -= step.size
        for node in step.makes:
            node.step = None
        for key in step.keys:
            del self._known[key][0]
            if not self._known[key]:
                del self._known[key]


def ancestry(node: TensorNode) -> set[TensorNode]:
    """It includes the node itself."""
    found = {node}
    todo = [node]
    while todo:
        if step := todo.pop().step:
            todo += (new := set(step.reads.values()) - found)
            found |= new
    return found


def in_order(nodes: Iterable[TensorNode]) -> list[CallNode]:
    return sorted({node.step for node in nodes if node.step}, key=lambda step: step.number)


def replay(
    inner: Collection[TensorNode], last: CallNode, source: Callable[[TensorNode, Array], Array]
) -> Arrays:
    """Redo in float64 what made ``inner``, and then ``last``.

    ``source`` gives the other tensors that they read. Raises CannotReplay.
    """
    known: dict[TensorNode, Array] = {}
    results: Mapping[str, Array] = {}
    for step in (*in_order(inner), last):
        for slot, node in step.reads.items():
            if node not in known:
                known[node] = source(node, _unspoilt(node, step.subject.arguments()[slot]))
        inputs = {slot: known[node] for slot, node in step.reads.items()}
        # MindSpore's cast has its dtype for an argument, and would round again.
        cast = Trait.MINDSPORE_CAST in traits_of(step.op.op) and len(inputs) == 1
        results = {"out": next(iter(inputs.values()))} if cast else step.subject.redo("wide", inputs)
        for node in step.makes:
            if node in inner and node.slot in results:
                known[node] = results[node.slot]
    return results


def _unspoilt(node: TensorNode, array: Array) -> Array:
    if node.value.summary and node.value.summary.digest != digest(flatten(array), node.value.dtype):
        raise CannotReplay("one of its inputs has been overwritten since it was read")
    return array
