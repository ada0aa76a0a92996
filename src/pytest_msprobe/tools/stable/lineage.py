"""Remember the latest forward calls and their dataflow, so that several can be rerun as one formula."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass, field

from pytest_msprobe.judge.call.replay import Arrays, CannotReplay, ReplayableCall
from pytest_msprobe.judge.op_traits import Trait, traits_of
from pytest_msprobe.judge.skips import Skip
from pytest_msprobe.tools.stable.disturb import is_real_float
from pytest_msprobe.trace.dtypes import FLOATS
from pytest_msprobe.trace.fingerprint import digest, flatten
from pytest_msprobe.trace.records import Array, Op, Trace, Value

# These bound the memory. Of the latest calls, at most _MAX_CALLS are kept. While their inputs take more than
# _MAX_BYTES, the oldest are dropped, down to _MIN_CALLS.
_MIN_CALLS = 16
_MAX_CALLS = 256
_MAX_BYTES = 256 << 20


@dataclass(eq=False)
class TensorNode:
    """One tensor in the dataflow graph."""

    value: Value
    producer: CallNode | None = None  # None if the call that made it is unknown or forgotten
    slot: str = ""  # among the producer's outputs
    # If it has lost digits, this reports the op that lost them. It is called once a later op needs them.
    blame: Callable[[], None] | None = None


@dataclass(eq=False)
class CallNode:
    """One forward call, with the tensors that it reads and makes."""

    op: Op
    replayable: ReplayableCall
    reads: dict[str, TensorNode]
    number: int  # in the order of the run
    size: int  # of its inputs, in bytes
    makes: list[TensorNode] = field(default_factory=list)
    keys: list[Hashable] = field(default_factory=list)  # under which it has registered tensors


class Lineage:
    """The dataflow graph of the latest forward calls.

    A tensor is known by its index in the trace or, where the recorder has forgotten that, by its elements.
    """

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._calls: deque[CallNode] = deque()
        self._known: dict[Hashable, list[tuple[CallNode, TensorNode]]] = {}
        self._count = 0
        self._size = 0

    def add(self, op: Op, replayable: ReplayableCall) -> CallNode:
        """Add a call and link it to the tensors that it reads. Forget old calls to stay within the bounds."""
        given = replayable.arguments()
        values = self._trace.values
        self._count += 1
        call = CallNode(
            op, replayable, reads={}, number=self._count, size=sum(array.nbytes for array in given.values())
        )
        for slot, index in op.inputs.items():
            if slot in given and is_real_float(given[slot]):
                call.reads[slot] = self._find_input(index, call) or TensorNode(values[index])
                self._index_tensor_node(call, call.reads[slot], index)
        for slot, index in op.outputs.items():
            if (value := values[index]).dtype in FLOATS:
                self._index_tensor_node(call, self._node_for_output(call, slot, value), index)
        self._calls.append(call)
        self._size += call.size
        while len(self._calls) > (_MIN_CALLS if self._size > _MAX_BYTES else _MAX_CALLS):
            self._forget(self._calls.popleft())
        return call

    def _with_same_elements(self, value: Value) -> list[TensorNode]:
        """Return the known tensors that have this value's elements, the latest first."""
        return list(dict.fromkeys(node for _, node in self._known.get(value.content, [])[::-1]))

    def _find_input(self, index: int, reader: CallNode) -> TensorNode | None:
        """Return the known tensor that ``reader`` takes as the trace's value ``index``, if there is one."""
        if entries := self._known.get(int(index)):
            return entries[-1][1]
        candidates = self._with_same_elements(self._trace.values[index])
        # Two results that cancel entirely have the same elements, and are two tensors all the same.
        unread = [node for node in candidates if node not in reader.reads.values()]
        return next(iter(unread or candidates), None)

    def _node_for_output(self, call: CallNode, slot: str, value: Value) -> TensorNode:
        """Return the node of a call's result. An unchanged input, or a repeated result, keeps its node."""
        for node in self._with_same_elements(value):
            computed_before = (
                node.producer and node.producer.op.op == call.op.op and node.producer.reads == call.reads
            )
            if computed_before or node in call.reads.values():
                return node
        node = TensorNode(value, call, slot)
        call.makes.append(node)
        return node

    def _index_tensor_node(self, call: CallNode, node: TensorNode, index: int) -> None:
        """Make the tensor findable by its index and by its elements, until ``call`` is forgotten."""
        for key in (int(index), node.value.content):
            if key is not None:
                self._known.setdefault(key, []).append((call, node))
                call.keys.append(key)

    def _forget(self, call: CallNode) -> None:
        self._size -= call.size
        for node in call.makes:
            node.producer = None
        for key in call.keys:
            del self._known[key][0]
            if not self._known[key]:
                del self._known[key]


def tensor_and_ancestors(node: TensorNode) -> set[TensorNode]:
    """Return the tensor, and all the known tensors that it was computed from."""
    found = {node}
    todo = [node]
    while todo:
        if call := todo.pop().producer:
            new = set(call.reads.values()) - found
            todo += new
            found |= new
    return found


def producers_in_order(nodes: Iterable[TensorNode]) -> list[CallNode]:
    """Return the calls that made these tensors, in the order of the run."""
    return sorted({node.producer for node in nodes if node.producer}, key=lambda call: call.number)


def replay_in_float64(
    inner: Collection[TensorNode], last: CallNode, source: Callable[[TensorNode, Array], Array]
) -> Arrays:
    """Rerun the calls that made ``inner``, and then ``last``, all in float64. Return the last results.

    ``source`` gives the other tensors that those calls read. Raises CannotReplay.
    """
    known: dict[TensorNode, Array] = {}
    results: Mapping[str, Array] = {}
    for call in (*producers_in_order(inner), last):
        for slot, node in call.reads.items():
            if node not in known:
                known[node] = source(node, _require_unchanged(node, call.replayable.arguments()[slot]))
        inputs = {slot: known[node] for slot, node in call.reads.items()}
        # MindSpore's cast has its dtype for an argument, and would round again.
        cast = Trait.MINDSPORE_CAST in traits_of(call.op.op) and len(inputs) == 1
        results = {"out": next(iter(inputs.values()))} if cast else call.replayable.redo("wide", inputs)
        for node in call.makes:
            if node in inner and node.slot in results:
                known[node] = results[node.slot]
    return results


def _require_unchanged(node: TensorNode, array: Array) -> Array:
    """Return the array if it still has the recorded elements, and else raise CannotReplay."""
    if node.value.summary and node.value.summary.digest != digest(flatten(array), node.value.dtype):
        raise CannotReplay(Skip.INPUT_OVERWRITTEN)
    return array
