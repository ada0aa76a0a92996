"""Count a recording's steps both by optimizer updates and by calls of ``step()``, until one way is chosen.

A program may call ``step()`` for the first time after several updates, which then turn out to be one step.
Until that call, the recording watches every op that either count would select. Afterwards it drops the ops
that only the other count selected. "By hand" here means by calls of ``step()``.
"""

from __future__ import annotations

import copy
from typing import Any, cast

from msgspec import structs

from pytest_msprobe.trace import bounds
from pytest_msprobe.trace.builder import Builder
from pytest_msprobe.trace.records import Op, Trace
from pytest_msprobe.trace.selection import Selection
from pytest_msprobe.trace.slots import argument_slot
from pytest_msprobe.trace.step_merging import StepMerger, drop_ops

# Watching extra ops takes time. After this many steps and this many extra ops, counting by updates wins.
PATIENCE_STEPS = 8
PATIENCE_OPS = 20_000


class DualStepCount:
    """Stands in for the builder's ``Selection``, and admits the ops that either way of counting would.

    Create it just before the first step is ended by an update.
    """

    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._first_step = builder.step
        self._by_updates = builder.selection
        self._by_hand = copy.copy(builder.selection)
        self._merger = StepMerger(self._first_step)
        # For each step and op name on which the counts disagree: is it admitted by updates, and by hand?
        self._disagreements: dict[tuple[int, str], tuple[bool, bool]] = {}
        self._step_end_records: set[int] = set()  # the indexes of state records made at a step's end
        self._extra_ops = 0  # how many ops only the count by hand has admitted
        self._unwanted: set[int] = set()  # the indexes of the ops to drop
        self.is_undecided = True  # both counts are still possible
        builder.selection = cast(Selection, self)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._by_updates, name)

    @property
    def in_step(self) -> bool:
        return self._by_updates.in_step or self._by_hand.in_step

    @property
    def may_add_ops(self) -> bool:
        """Whether the two counts can select different ops."""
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
            self._disagreements[step, name] = by_updates, by_hand
            self._extra_ops += by_hand
        return by_updates or by_hand

    def keeps_tensors(self, name: str, op: str, module: str) -> bool:
        by_hand = self._by_hand.keeps_tensors(self._merger.renamed(name, self._builder.step), op, module)
        return self._by_updates.keeps_tensors(name, op, module) or by_hand

    def step_ended(self, first_record: int) -> None:
        """Note that an update has ended a step. Call it before the builder begins the next.

        Ending the step has added the ops from index ``first_record`` on.
        """
        builder = self._builder
        ops = self._builder.trace.ops
        self._step_end_records.update(
            index for index in range(first_record, len(ops)) if ops[index].kind == "state"
        )
        self._merger.step_ended(builder.step, builder.counts)
        step_count = builder.step + 1 - self._first_step
        is_too_slow = step_count >= PATIENCE_STEPS and self._extra_ops > PATIENCE_OPS
        is_too_large = self._extra_ops > 0 and len(ops) > bounds.OPS // 2
        if is_too_slow or is_too_large:
            self.choose_updates()

    def choose_updates(self) -> None:
        """Settle on counting by updates."""
        steps = self._builder.options.steps
        self._commit_to_selection(self._by_updates)
        for index, op in enumerate(self._builder.trace.ops):
            by_updates, _ = self._admitted_by(op)
            if (steps and op.scope.step not in steps) or not by_updates:
                self._unwanted.add(index)

    def choose_hand(self) -> None:
        """Settle on counting by calls of ``step()``. All that has run so far becomes the first step."""
        builder = self._builder
        ops = self._builder.trace.ops
        steps = builder.options.steps
        self._commit_to_selection(self._by_hand)
        for index, op in enumerate(ops):
            _, by_hand = self._admitted_by(op)
            if (steps and self._first_step not in steps) or not by_hand:
                self._unwanted.add(index)
        self._merger.merge(ops, self._step_end_records, self._unwanted)
        builder.step = self._first_step

    def _commit_to_selection(self, selection: Selection) -> None:
        self._builder.selection = selection
        self.is_undecided = False

    def _admitted_by(self, op: Op) -> tuple[bool, bool]:
        """Return whether the op is admitted by updates, and by hand. A backward op follows its call."""
        if op.kind != "op":
            return True, True
        call = op if op.forward is None else self._builder.trace.ops[op.forward]
        return self._disagreements.get((call.scope.step, call.name.partition(".backward")[0]), (True, True))

    def finish(self) -> None:
        """Drop the ops that only the rejected count has selected. The recorder must have stopped."""
        if self.is_undecided:
            self.choose_updates()
        if self._unwanted:
            _mark_ops_unwatched(self._builder.trace, self._unwanted, filtered=self._builder.options.filtered)


def _mark_ops_unwatched(trace: Trace, unwanted: set[int], *, filtered: bool) -> None:
    """Change the trace to what it would be if the ops with these indexes had not been watched."""
    lost = _mark_outputs_unwatched(trace, unwanted)
    changed: set[str] = set()  # the names of the tensors that a watched op has written to
    for index, op in enumerate(trace.ops):
        if index in unwanted:
            continue
        only_observes = op.kind not in ("op", "save")
        if only_observes and (filtered or (op.kind == "state" and op.name not in changed)):
            op.outputs = {slot: value for slot, value in op.outputs.items() if value not in lost}
            op.counted = {slot: value for slot, value in op.counted.items() if slot in op.outputs}
            if not op.outputs:
                unwanted.add(index)
                continue
        if op.kind == "state":
            changed.add(op.name)
    trace.ops[:] = drop_ops(trace.ops, unwanted)


def _mark_outputs_unwatched(trace: Trace, unwanted: set[int]) -> set[int]:
    """Mark the values that these ops made, and those derived from them, as unwatched. Return the indexes."""
    values = trace.values
    lost = set[int]()
    made = set[int]()
    for index, op in enumerate(trace.ops):
        if op.kind != "op":
            continue
        for slot, value in op.outputs.items():
            # A view, or a write that changes nothing, has the value that an earlier op made.
            if index in unwanted and value not in made and values[value].origin == "op":
                written = op.inputs.get(argument_slot(slot), value)
                values[value] = structs.replace(values[value], origin="unwatched", name=values[written].name)
                lost.add(value)
            made.add(value)
    for index, derived in enumerate(values):
        if not lost.isdisjoint(derived.parents):
            values[index] = structs.replace(derived, origin="unwatched", parents=())
            lost.add(index)
    return lost
