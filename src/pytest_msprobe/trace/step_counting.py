"""Count a recording's steps both by updates and by hand, until the program shows which it wants.

A program may call ``step()`` for the first time after several updates. Those are then one step, so until that
call a recording watches what either count would, and afterwards it gives up what the other one added.
"""

from __future__ import annotations

import copy
from typing import Any, cast

from msgspec.structs import replace

from pytest_msprobe.trace import bounds
from pytest_msprobe.trace.builder import Builder
from pytest_msprobe.trace.records import Op, Trace
from pytest_msprobe.trace.selection import Selection
from pytest_msprobe.trace.slots import argument_slot
from pytest_msprobe.trace.step_merging import Merger, without

# Watching more than was asked for takes time, so it ends once it has passed both of these.
PATIENCE_STEPS = 8
PATIENCE_OPS = 20_000


class Recount:
    """Make it just before the first step is ended by an update. It stands in for the builder's selection."""

    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._first = builder.step
        self._by_updates = builder.selection
        self._by_hand = copy.copy(builder.selection)
        self._merger = Merger(self._first)
        self._verdicts: dict[tuple[int, str], tuple[bool, bool]] = {}  # by updates, and by hand
        self._interim: set[int] = set()  # the records that only the end of a step has made
        self._extra_ops = 0
        self._unwanted: set[int] = set()
        self.is_open = True  # both counts are still possible
        builder.selection = cast(Selection, self)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._by_updates, name)

    @property
    def in_step(self) -> bool:
        return self._by_updates.in_step or self._by_hand.in_step

    @property
    def adds_ops(self) -> bool:
        """Whether the two counts can choose other ops."""
        return self._builder.options.steps is not None or self._builder.options.filtered

    @property
    def positions_fit(self) -> bool:
        return self._by_updates.positions_fit

    @positions_fit.setter
    def positions_fit(self, fits: bool) -> None:
        self._by_updates.positions_fit = self._by_hand.positions_fit = fits

    def next_model_call(self) -> None:
        self._by_updates.next_model_call()
        self._by_hand.next_model_call()

    def admits(self, name: str, op: str, module: str) -> bool:
        step = self._builder.step
        by_updates = self._by_updates.admits(name, op, module)
        by_hand = self._by_hand.admits(self._merger.renamed(name, step), op, module)
        if by_updates != by_hand:
            self._verdicts[step, name] = by_updates, by_hand
            self._extra_ops += by_hand
        return by_updates or by_hand

    def keeps_tensors(self, name: str, op: str, module: str) -> bool:
        by_hand = self._by_hand.keeps_tensors(self._merger.renamed(name, self._builder.step), op, module)
        return self._by_updates.keeps_tensors(name, op, module) or by_hand

    def step_ended(self, first_record: int) -> None:
        """Call it before the builder goes on. The step's end has added the ops from ``first_record`` on."""
        builder = self._builder
        ops = self._builder.trace.ops
        self._interim.update(index for index in range(first_record, len(ops)) if ops[index].kind == "state")
        self._merger.step_ended(builder.step, builder.counts)
        long = builder.step + 1 - self._first >= PATIENCE_STEPS and self._extra_ops > PATIENCE_OPS
        if long or (self._extra_ops and len(ops) > bounds.OPS // 2):
            self.choose_updates()

    def choose_updates(self) -> None:
        steps = self._builder.options.steps
        self._choose(self._by_updates)
        for index, op in enumerate(self._builder.trace.ops):
            if (steps and op.scope.step not in steps) or not self._verdict(op)[0]:
                self._unwanted.add(index)

    def choose_hand(self) -> None:
        """All that has run so far becomes the first step."""
        builder = self._builder
        ops = self._builder.trace.ops
        steps = builder.options.steps
        self._choose(self._by_hand)
        for index, op in enumerate(ops):
            if (steps and self._first not in steps) or not self._verdict(op)[1]:
                self._unwanted.add(index)
        self._merger.merge(ops, self._interim, self._unwanted)
        builder.step = self._first

    def _choose(self, selection: Selection) -> None:
        self._builder.selection = selection
        self.is_open = False

    def _verdict(self, op: Op) -> tuple[bool, bool]:
        """A backward op is watched if its forward op is."""
        if op.kind != "op":
            return True, True
        call = op if op.forward is None else self._builder.trace.ops[op.forward]
        return self._verdicts.get((call.scope.step, call.name.partition(".backward")[0]), (True, True))

    def finish(self) -> None:
        """Take out what only the other count has watched. The recorder must have stopped."""
        if self.is_open:
            self.choose_updates()
        if self._unwanted:
            _unwatch(self._builder.trace, self._unwanted, filtered=self._builder.options.filtered)


def _unwatch(trace: Trace, unwanted: set[int], *, filtered: bool) -> None:
    """Leave the trace as if these ops had not been watched."""
    values = trace.values
    lost = set[int]()
    made = set[int]()
    for index, op in enumerate(trace.ops):
        for slot, value in op.outputs.items() if op.kind == "op" else ():
            # A view, or a write that changes nothing, has the value that an earlier op made.
            if index in unwanted and value not in made and values[value].origin == "op":
                written = op.inputs.get(argument_slot(slot), value)
                values[value] = replace(values[value], origin="unwatched", name=values[written].name)
                lost.add(value)
            made.add(value)
    for index, derived in enumerate(values):
        if not lost.isdisjoint(derived.parents):
            values[index] = replace(derived, origin="unwatched", parents=())
            lost.add(index)

    changed: set[str] = set()  # the tensors that a watched op has written
    for index, op in enumerate(trace.ops):
        if index in unwanted:
            continue
        if op.kind not in ("op", "save") and (filtered or (op.kind == "state" and op.name not in changed)):
            op.outputs = {slot: value for slot, value in op.outputs.items() if value not in lost}
            op.counted = {slot: value for slot, value in op.counted.items() if slot in op.outputs}
            if not op.outputs:
                unwanted.add(index)
                continue
        if op.kind == "state":
            changed.add(op.name)
    trace.ops[:] = without(trace.ops, unwanted)
