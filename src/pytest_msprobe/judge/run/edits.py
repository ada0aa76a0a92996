"""Find how two stretches of ops differ as programs, and test each difference where it is."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from rapidfuzz.distance import Indel

from pytest_msprobe.judge import limits
from pytest_msprobe.judge.call.distance import gap
from pytest_msprobe.judge.call.replay import Arrays
from pytest_msprobe.judge.codes import Cause
from pytest_msprobe.judge.measure import distance, measure
from pytest_msprobe.judge.run.align import Aligner
from pytest_msprobe.judge.run.error_tracker import ErrorTracker
from pytest_msprobe.judge.run.rounding import RoundingEstimator
from pytest_msprobe.judge.verdict import Finding
from pytest_msprobe.trace.dtypes import EPS32, FLOATS
from pytest_msprobe.trace.fingerprint import norm
from pytest_msprobe.trace.records import Array, Op, Trace
from pytest_msprobe.trace.slots import is_gradient_slot

CAUSE_OF: dict[str, Cause] = {
    "input": "inputs",
    "unwatched": "inputs",
    "parameter": "parameters",
    "buffer": "parameters",
}
ADDED = "this op is not in the golden"
REMOVED = "the golden has this op and this run does not"
OTHER_CALL = "the call is not the one in the golden"


@dataclass(eq=False)
class Edit:
    """One difference between the programs."""

    finding: Finding
    effect: float | None = None  # how far it moves its op's result; None if that could not be tested


def call_of(finding: Finding) -> tuple[str, int]:
    """The name and step of the forward call that a finding is about."""
    return finding.op.name.partition(".backward")[0], finding.op.scope.step


class Edits:
    """Lines up the unpaired ops of the run and of the golden, as a diff does."""

    def __init__(self, tracker: ErrorTracker, aligner: Aligner, rounding: RoundingEstimator) -> None:
        self._tracker = tracker
        self._aligner = aligner
        self._rounding = rounding
        self._actual = tracker.actual.trace
        self._golden = tracker.golden.trace
        self._effects: dict[tuple[int, int], float | None] = {}
        self._lines: tuple[set[tuple[str, str]], ...] = (
            set(),
            set(),
        )  # the ops of each side, with their source
        self._lines_read = 0
        self._same_bits: set[int] = set()  # calls that are spelled otherwise, and give the golden call's bits

    def behind(self, ours: int, theirs: int, *, keep_idle: bool = False) -> list[Edit]:
        """The edits on the way to two values, in order, since the last values that were measured.

        ``keep_idle`` includes those that seem to change no bit.
        """
        mine, gold = self._tracker.stretches(ours, theirs)
        mine = [index for index in mine if index not in self._aligner.partner]
        gold = [index for index in gold if index not in self._aligner.taken]
        # A gradient's stretch also holds the forward ops whose values it needs, and those have been judged.
        backward = [
            [index for index in side if trace.ops[index].phase == "backward"]
            for trace, side in ((self._actual, mine), (self._golden, gold))
        ]
        edits = self._compare(backward[0], backward[1], keep_idle) or self._compare(mine, gold, keep_idle)
        return [edit for edit in edits if not self._follows_from_a_tie(edit)]

    def _follows_from_a_tie(self, edit: Edit) -> bool:
        """Whether the same code may only have taken another path, or other sizes, after a near tie."""
        finding = edit.finding
        tracker = self._tracker
        if not tracker.forked or finding.cause == "parameters":
            return False
        for op in self._actual.ops[self._lines_read :]:
            self._lines[0].add((op.op, op.location))
        self._lines_read = len(self._actual.ops)
        if not self._lines[1]:
            self._lines[1].update((op.op, op.location) for op in self._golden.ops)
        same_code = all((finding.op.op, finding.op.location) in lines for lines in self._lines)
        return same_code and (
            tracker.reshaped or finding.detail in (ADDED, REMOVED) or finding.cause == "inputs"
        )

    def _compare(self, mine: list[int], gold: list[int], keep_idle: bool) -> list[Edit]:
        if not mine and not gold:
            return []
        if not keep_idle:
            mine, gold = self._working(mine, gold)
        links: dict[int, int] = {}  # the golden's value that each of ours stands for
        edits = []
        for new, old in self._blocks(mine, gold):
            same = new and old and self._actual.ops[new[0]].op == self._golden.ops[old[0]].op
            edit = self._other_call(new[0], old[0], links) if same else None
            if edit is None and not (same and len(new) == len(old) == 1):
                edit = self._other_ops(new, old, links)
            elif edit is not None and len(new) + len(old) > 2:
                edit.effect = None
            if edit is not None and (keep_idle or edit.effect != 0 or new[0] not in self._same_bits):
                edits.append(edit)
            if new and old:
                now = self._actual.ops[new[-1]].outputs
                then = self._golden.ops[old[-1]].outputs
                links |= {value: then[slot] for slot, value in now.items() if slot in then}
        return edits

    def _key(self, op: Op) -> Hashable:
        module = op.scope.module
        shared = module in self._actual.modules and module in self._golden.modules
        return op.op, op.phase, op.kernel, module if shared else None, *op.inputs

    def _working(self, mine: list[int], gold: list[int]) -> tuple[list[int], list[int]]:
        """Leave out ops that change nothing, such as ``x + 0.0``, unless the other side has them too."""
        sides = (self._actual, mine), (self._golden, gold)
        counts = [Counter(self._key(trace.ops[index]) for index in side) for trace, side in sides]
        kept = []
        for (trace, side), spare in zip(sides, (counts[1], counts[0]), strict=True):
            idle = {index for index in side if changes_nothing(trace.ops[index], trace)}
            spare = spare - Counter(self._key(trace.ops[index]) for index in side if index not in idle)
            kept.append([index for index in side if index not in idle or spare[self._key(trace.ops[index])]])
        return kept[0], kept[1]

    def _blocks(self, mine: list[int], gold: list[int]) -> Iterator[tuple[list[int], list[int]]]:
        """The ops of both sides in order: like ones in pairs, and each run of others as one block."""
        codes: dict[Hashable, int] = {}
        keys = [
            [codes.setdefault(self._key(trace.ops[index]), len(codes)) for index in side]
            for trace, side in ((self._actual, mine), (self._golden, gold))
        ]
        ours = theirs = 0
        for match in Indel.opcodes(*keys).as_matching_blocks():
            if ours < match.a or theirs < match.b:
                yield mine[ours : match.a], gold[theirs : match.b]
            for offset in range(match.size):
                yield [mine[match.a + offset]], [gold[match.b + offset]]
            ours = match.a + match.size
            theirs = match.b + match.size

    def _other_ops(self, new: list[int], old: list[int], links: dict[int, int]) -> Edit:
        if not old:
            finding = Finding(self._actual.ops[new[0]], "structure", ADDED, position=new[0])
            return Edit(finding, _effect_of_running(new, self._actual))
        lacking = self._golden.ops[old[0]]
        if not new:
            position = len(self._actual.ops) - 1
            return Edit(
                Finding(lacking, "structure", REMOVED, position=position),
                _effect_of_running(old, self._golden),
            )
        op = self._actual.ops[new[0]]
        finding = Finding(op, "structure", f"the golden has {lacking.op} in its place", position=new[0])
        one_for_one = len(new) == len(old) == 1 and not self._rewired(op, lacking, links)
        return Edit(finding, self._effect_of_calling(new[0], old[0]) if one_for_one else None)

    def _other_call(self, index: int, golden: int, links: dict[int, int]) -> Edit | None:
        """How two calls of one op differ. None if they are the same call."""
        tracker = self._tracker
        op = self._actual.ops[index]
        old = self._golden.ops[golden]
        outputs = [tracker.difference(v, old.outputs[s]) for s, v in op.outputs.items() if s in old.outputs]
        if outputs and all(difference and difference.identical for difference in outputs):
            return None
        changes = tracker.changes(op, old)[0]
        for slot in sorted(op.inputs.keys() ^ old.inputs.keys()):
            if not is_gradient_slot(slot):
                changes[slot] = _argument(old, slot, self._golden), _argument(op, slot, self._actual)
        rewired = self._rewired(op, old, links)
        for slot in rewired:
            ours = op.inputs[slot]
            theirs = old.inputs[slot]
            if self._is_from_outside(ours, theirs):
                is_weight = bool(self._actual.values[ours].name)
                return Edit(
                    self.outside(index, ours, theirs), tracker.error(ours, theirs) if is_weight else None
                )
        if changes:
            finding = Finding(op, "arguments", OTHER_CALL, position=index, changes=changes)
            effect = None if rewired else self._effect_of_calling(index, golden)
            if effect is None and index not in self._rounding.witnesses:
                effect = _change_of_numbers(changes)
            return Edit(finding, effect)
        if rewired:
            finding = Finding(op, "structure", "it is given other tensors than in the golden", position=index)
            finding.given = tracker.partner.get(op.inputs[rewired[0]])
            skipped = self._skipped_update(index, op.inputs[rewired[0]], old.inputs[rewired[0]])
            return Edit(skipped or finding, self._effect_of_calling(index, golden, rewired))
        if op.generator != old.generator:
            return Edit(Finding(op, "randomness", "the generator was in another state", position=index))
        return None

    def _rewired(self, op: Op, old: Op, links: dict[int, int]) -> list[str]:
        """The slots in which the op is given a tensor that is known not to be the golden's."""
        tracker = self._tracker
        slots = []
        for slot in op.inputs.keys() & old.inputs.keys():
            ours = op.inputs[slot]
            theirs = old.inputs[slot]
            known = links.get(ours, tracker.partner.get(ours))
            placed = known is not None or self._actual.values[ours].origin in CAUSE_OF
            taken = theirs in tracker.counterpart or theirs in links.values()
            if known == theirs or not placed or not (taken or self._golden.values[theirs].origin in CAUSE_OF):
                continue
            dtype = self._actual.values[ours].dtype
            difference = tracker.difference(ours, theirs)
            allowed = max(limits.gate(tracker.standing(ours).noise, dtype), limits.external(dtype))
            if difference is None or difference.error > allowed or tracker.stands_for_another(ours, theirs):
                slots.append(slot)
        return sorted(slots)

    def _is_from_outside(self, ours: int, theirs: int) -> bool:
        """Whether both come from outside, and one of them has not been met in another place."""
        origins = self._actual.values[ours].origin, self._golden.values[theirs].origin
        fresh = ours not in self._tracker.partner or theirs not in self._tracker.counterpart
        return fresh and origins[0] in CAUSE_OF and origins[1] in CAUSE_OF

    def outside(self, at: int, ours: int, theirs: int) -> Finding:
        """The finding for a value that came from outside the watched code, and differs."""
        value = self._actual.values[ours]
        golden = self._golden.values[theirs]
        trained = value.origin == "unwatched" and bool(value.name)  # by steps that were left out
        what = "an input that no watched op made"
        if value.name:
            what = f"{'weight' if trained else value.origin} {value.name!r}"
        detail = f"{what} already differs before this op runs"
        later = self._actual.ops[at].scope.step > self._golden.first_step
        if value.name and later and self._golden.options.get("steps") and self._golden.course is None:
            detail += "; to find the unwatched step that did it, record again"
        cause: Cause = "parameters" if trained else CAUSE_OF[value.origin]
        return Finding(self._actual.ops[at], cause, detail, position=at, value=value, golden=golden)

    def _skipped_update(self, at: int, ours: int, theirs: int) -> Finding | None:
        """The finding for a parameter that a step of the golden changed, and that of this run did not."""
        if not self._actual.values[ours].name:
            return None
        step = self._actual.ops[at].scope.step
        left = (op for op in self._golden.ops if op.kind == "state" and theirs in op.outputs.values())
        state = next((op for op in left if op.scope.step < step), None)
        if state is None or any(
            (op.kind, op.name, op.scope.step) == ("state", state.name, state.scope.step)
            for op in self._actual.ops
        ):
            return None
        return Finding(
            state, "training", "it did not move as in the golden: its update was skipped", position=at
        )

    def _effect_of_calling(self, index: int, golden: int, rewired: list[str] | None = None) -> float | None:
        if (index, golden) not in self._effects:
            self._effects[index, golden] = self._call_as_in_golden(index, golden, rewired or [])
        return self._effects[index, golden]

    def _call_as_in_golden(self, index: int, golden: int, rewired: list[str]) -> float | None:
        """How far the golden's call is from this one, both made on this run's tensors in float64."""
        op = self._actual.ops[index]
        old = self._golden.ops[golden]
        witness = self._rounding.witnesses.get(index)
        if witness is None or op.phase != "forward" or op.inputs.keys() != old.inputs.keys():
            return None
        arguments = {key: then for key, (then, _) in self._tracker.changes(op, old)[0].items()}
        name = "" if old.op == op.op else old.op
        inputs = {}
        for slot in rewired:  # it can be done if the operands have only changed places
            wanted = self._tracker.counterpart.get(old.inputs[slot])
            source = next((other for other, value in op.inputs.items() if value == wanted), None)
            if source is None or (array := witness.inputs().get(source)) is None:
                return None
            inputs[slot] = array
        now = witness.rerun("float64")
        then = witness.rerun("float64", inputs, arguments, name)
        if not now or not then or _shapes(now) != _shapes(then):
            return None
        for slot, value in old.outputs.items():  # torch may have several functions of one name
            form = self._golden.values[value]
            if name and slot in now and distance(then[slot], form) > 2 * distance(now[slot], form) + EPS32:
                return None
        effect = max(_relative_gap(now[slot], then[slot]) for slot in now)
        rounded = witness.rerun("device", inputs, arguments, name) or {}
        if all(np.array_equal(rounded.get(slot, ()), array) for slot, array in witness.outputs().items()):
            self._same_bits.add(index)
            return 0.0
        return effect if effect > limits.NEGLIGIBLE else 0.0


def _change_of_numbers(changes: dict[str, tuple[Any, Any]]) -> float | None:
    """For a call that cannot be run again: how far its arguments have moved, if they are all floats."""
    if not all(isinstance(old, float) and isinstance(new, float) for old, new in changes.values()):
        return None
    change = max(abs(new - old) / max(abs(new), abs(old)) for old, new in changes.values())
    return change if change > limits.NEGLIGIBLE else 0.0


def _shapes(arrays: Arrays) -> dict[str, int]:
    return {slot: array.size for slot, array in arrays.items()}


def _relative_gap(now: Array, then: Array) -> float:
    if not np.array_equal(np.isfinite(now), np.isfinite(then)):
        return math.inf
    return norm(gap(now, then)) / (norm(gap(then, 0)) or 1e-300)


def _effect_of_running(block: list[int], trace: Trace) -> float | None:
    """How far ops that only one side has take their result from the nearest of their own inputs."""
    ops = [trace.ops[index] for index in block]
    made = {value for op in ops for value in op.outputs.values()}
    if len(ops[-1].outputs) != 1 or any(op.phase != "forward" for op in ops):
        return None
    [output] = (trace.values[value] for value in ops[-1].outputs.values())
    inputs = {value for op in ops for value in op.inputs.values()} - made
    differences = [measure(trace.values[value], output) for value in inputs]
    effect = min((d.error for d in differences if d and not d.mismatch), default=0.0)
    # Several ops on one tensor may undo each other but for their rounding.
    allowed = limits.gate(0.0, output.dtype)
    if len(ops) > 1 and len(inputs) == 1 and output.dtype in FLOATS:
        allowed += limits.rounding(FLOATS[output.dtype].eps)
    return effect if effect > allowed else None


def _argument(op: Op, slot: str, trace: Trace) -> object:
    if slot in op.inputs:
        return f"<{trace.values[op.inputs[slot]].describe()}>"
    return op.arguments.get(slot, ...)


def changes_nothing(op: Op, trace: Trace) -> bool:
    """Whether its outputs are its inputs."""

    def content(index: int) -> Hashable:
        return trace.values[index].content or index

    return {*map(content, op.outputs.values())} <= {*map(content, op.inputs.values())}
