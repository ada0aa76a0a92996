"""Record code that shows only its cells: compiled code, or any code in a MindSpore with no op mode.

A cell with no cells inside is one op. What a cell computes between its children is an op too, ``construct``,
which is known only by its result and by the values that came before it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from pytest_msprobe.frameworks.mindspore.capture.cells import CellTree, settings_of
from pytest_msprobe.frameworks.mindspore.capture.recorder import Call, Helds, Recorder
from pytest_msprobe.frameworks.mindspore.capture.values import Held
from pytest_msprobe.frameworks.mindspore.copies import cells_in, own_parameters
from pytest_msprobe.frameworks.mindspore.primitives import op_name
from pytest_msprobe.frameworks.mindspore.replay.snapshot import Callee
from pytest_msprobe.trace.records import Scope
from pytest_msprobe.trace.slots import gradient_slot, written_slot

_RECENT = 4  # of the values within a cell, besides its arguments


@dataclass
class Frame:
    """One call of a cell that has children; or with no cell, a compiled function."""

    scope: Scope
    cell: Any
    arguments: list[Held]
    recent: list[Held] = field(default_factory=list)
    name: str = "construct"

    def remember(self, helds: Iterable[Held]) -> None:
        self.recent = [*self.recent, *helds][-_RECENT:]


@dataclass
class Visit:
    """One call of a cell inside compiled code. ``plain`` means that it took nothing but these tensors."""

    cell: Any
    inputs: Helds
    outputs: Helds
    plain: bool


class Outline:
    def __init__(self, recorder: Recorder, cells: CellTree) -> None:
        self._recorder = recorder
        self._cells = cells
        self._values = recorder.values
        self._weights: Mapping[int, Held] = {}  # as they were before the compiled call, by id()
        self._calls: list[Call] | None = None  # its ops so far

    def _own(self, cell: Any) -> Helds:
        found = own_parameters(cell) if cell is not None else {}
        return {key: self._weights.get(id(p)) or self._values.look_up(p) for key, p in found.items()}

    def bridge(self, frame: Frame, held: Held) -> Held:
        """The value of a tensor that surfaces within the frame."""
        if not self._values.find(held):
            self.between(frame, {"out": held})
        return held if held.value >= 0 else self._values.admit(held)

    def between(self, frame: Frame, outputs: Helds, weights: Helds | None = None) -> None:
        call = self._recorder.identify(frame.name, frame.scope)
        if call.watched:
            call.inputs = {f"seen.{n}": held for n, held in enumerate([*frame.arguments, *frame.recent])}
            call.inputs |= self._own(frame.cell) | (weights or {})
            call.op.partial = True
            call.op.arguments = {} if frame.cell is None else settings_of(frame.cell)
            self._recorder.conclude(call, outputs)
            if self._calls is not None:
                self._calls.append(call)
            frame.remember(list(outputs.values())[:_RECENT])

    def forward(
        self, outer: Frame, visits: Sequence[Visit], weights: Mapping[int, Held], after: dict[int, Held]
    ) -> list[Call]:
        """Cells report when they end, so a cell's parent is the next one to report that contains it.

        ``after`` holds the parameters that the call has changed. Each cell takes its own out.
        """
        self._weights = weights
        self._calls = []
        parents = self._parents(visits)
        frames = dict[int, Frame]()

        def frame_of(index: int | None) -> Frame:
            if index is not None and index not in frames:
                frames[index] = self._enter(visits[index], frame_of(parents[index]), parents[index] is None)
            return outer if index is None else frames[index]

        last = {id(visit.cell): index for index, visit in enumerate(visits)}
        for index, visit in enumerate(visits):
            leaf = index not in frames
            frame = frame_of(index)
            if leaf:
                once = sum(other.cell is visit.cell for other in visits) == 1 if after else True
                self._whole(visit, frame, after if last[id(visit.cell)] == index else {}, once)
            outputs = {
                slot: h if h.value >= 0 else self.bridge(frame, h) for slot, h in visit.outputs.items()
            }
            outermost = parents[index] is None and not self._recorder.scopes
            if self._cells.wants("output", outermost):
                self._cells.record("output", frame.scope, outputs, outermost)
            frame_of(parents[index]).remember(outputs.values())
        return self._calls

    def close(self) -> None:
        self._weights = {}
        self._calls = None

    def _parents(self, visits: Sequence[Visit]) -> list[int | None]:
        upcoming: dict[str, int] = {}
        parents: list[int | None] = []
        for index in reversed(range(len(visits))):
            path = above = self._cells.paths[id(visits[index].cell)][0]
            while above and (above := above.rpartition(".")[0]) not in upcoming:
                pass
            parents.append(upcoming.get(above) if above != path else None)
            upcoming[path] = index
        return parents[::-1]

    def _enter(self, visit: Visit, parent: Frame, top: bool) -> Frame:
        outermost = top and not self._recorder.scopes
        inputs = {slot: self.bridge(parent, held) for slot, held in visit.inputs.items()}
        scope = self._cells.enter(visit.cell, outermost)
        if self._cells.wants("input", outermost):
            self._cells.record("input", scope, inputs, False)
        return Frame(scope, visit.cell, list(inputs.values()))

    def _whole(self, visit: Visit, frame: Frame, after: dict[int, Held], once: bool) -> None:
        cell = visit.cell
        call = self._recorder.identify(op_name(type(visit.cell).__name__), frame.scope)
        if not call.watched:
            return
        own = {
            f"{path}_{key}".lstrip("_"): p
            for path, inner in cells_in(cell)
            for key, p in own_parameters(inner).items()
        }
        call.inputs = visit.inputs | {slot: self._weights[id(p)] for slot, p in own.items()}
        call.op.arguments = settings_of(cell)
        written = {written_slot(slot): after.pop(id(p)) for slot, p in own.items() if id(p) in after}
        if visit.plain and not ("Dropout" in type(cell).__name__ and cell.training):
            call.callee = Callee(dict.fromkeys(visit.inputs), cell=cell, own=own, exact=once or not written)
        self._recorder.conclude(call, visit.outputs | written)
        assert self._calls is not None
        self._calls.append(call)

    def backward(self, calls: Sequence[Call], grads: Mapping[int, Held], given: Helds) -> None:
        """``grads`` has the gradients of values; each is put down to the first op that took its value.

        ``given`` are those that came from outside, and have their values.
        """
        takers: dict[int, list[tuple[Call, str]]] = defaultdict(list)
        for call in sorted(calls, key=lambda call: call.op.partial):
            for slot, held in call.inputs.items():
                takers[held.value].append((call, slot))
        recent = list(given.values())
        for call in reversed(calls):
            own = {
                gradient_slot(slot): grads[held.value]
                for slot, held in call.inputs.items()
                if held.value in grads
                and takers[held.value][0] == (call, slot)
                and grads[held.value].value < 0
            }
            incoming = {
                gradient_slot(s): grads[held.value] for s, held in call.outputs.items() if held.value in grads
            }
            for value, held in ((call.outputs[slot[5:]].value, held) for slot, held in incoming.items()):
                if held.value < 0:
                    self._values.admit(held, "unwatched" if recent else "input")
                self._cells.gradient_arrived(value, held)
            if own:
                known = bool(incoming) and not call.op.partial
                incoming |= {} if known else {f"grad.seen.{n}": held for n, held in enumerate(recent)}
                if call.callee is not None:  # what its parent does with the same tensor adds to the gradient
                    call.callee = replace(call.callee, exact=False)
                self._recorder.emit_backward(call, incoming, own, replays=known)
            recent = [*recent, *incoming.values(), *own.values()][-_RECENT:]
