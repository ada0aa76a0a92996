"""Trace a value that failed, with no paired op of its own, back to the first op that is not as it was."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import replace

from msgspec import structs
from rapidfuzz.distance import Indel

from pytest_msprobe.trace.dtypes import EPS32
from pytest_msprobe.trace.records import Op, Trace
from pytest_msprobe.verdict import limits
from pytest_msprobe.verdict.chain import Chains
from pytest_msprobe.verdict.ledger import Ledger
from pytest_msprobe.verdict.limits import Ruling
from pytest_msprobe.verdict.result import Finding

CAUSE_OF = {"input": "inputs", "unwatched": "inputs", "parameter": "parameters", "buffer": "parameters"}
LEFT_OVER = "it still holds the gradient of step {}, as it does when zero_grad is missing"


class Blame:
    def __init__(self, ledger: Ledger, chains: Chains) -> None:
        self._ledger, self._chains = ledger, chains
        self._actual, self._golden = ledger.actual.trace, ledger.golden.trace
        self.stand_ins: dict[int, int] = {}  # for an unpaired op, the golden op in whose place it ran

    def trace_back(self, at: int, ours: int, theirs: int, ruling: Ruling) -> Finding:
        """``at`` is the op or record where the difference surfaced."""
        value, seen_at = self._actual.values[ours], self._actual.ops[at]
        mine, gold = self._chains.stretches(ours, theirs)
        found = self._first_change(mine, gold, at) or self._first_inaccurate(mine)
        found = found or self._by_elimination(at, ours, theirs, mine)
        if found.op.name != seen_at.name:
            found.detail += f"; seen at {seen_at.name}"
        found.ruling, found.value = found.ruling or ruling, found.value or value
        found.golden = found.golden or self._golden.values[theirs]
        return found

    def outside(self, at: int, ours: int, theirs: int) -> Finding:
        """For a value that came from outside the watched code."""
        value, golden = self._actual.values[ours], self._golden.values[theirs]
        trained = value.origin == "unwatched" and bool(value.name)  # by steps that were left out
        what = (
            f"{'weight' if trained else value.origin} {value.name!r}"
            if value.name
            else "an input that no watched op made"
        )
        detail = f"{what} already differs before this op runs"
        cause, options = "parameters" if trained else CAUSE_OF[value.origin], self._golden.options
        later = self._actual.ops[at].scope.step > self._golden.first_step
        if value.name and later and options.get("steps") and self._golden.course is None:
            detail += "; to find the unwatched step that did it, pass optimizer= and record again"
        return Finding(self._actual.ops[at], cause, detail, at, value, golden=golden)

    def _by_elimination(self, at: int, ours: int, theirs: int, mine: list[int]) -> Finding:
        ops, value = self._actual.ops, self._actual.values[ours]
        if value.origin in CAUSE_OF and not self._ledger.standing(ours).measured:
            return self.outside(at, ours, theirs)
        working = [i for i in mine if not moves_only(ops[i], self._actual)] or mine
        if len(working) == 1:
            return Finding(ops[working[0]], "kernel", "its inputs agree", working[0])
        if working:
            last, names = ops[working[-1]], ", ".join(dict.fromkeys(ops[i].op for i in working))
            kind = self._actual.modules.get(last.scope.module, last.op)
            module = structs.replace(ops[at], op=kind, scope=last.scope, location=last.location)
            return Finding(module, "kernel", f"one of its ops ({names}); level='mix' tells which", at)
        if (ours, theirs) in self._ledger.paired:
            maker = self._ledger.actual.producer.get(ours, at)
            return Finding(ops[maker], "inputs", "the op is sound, but its result breaks the rule", maker)
        if value.parents:
            return self._bad_parts(at, ours, theirs)
        return Finding(ops[at], "structure", "it is another tensor than in the golden", at)

    def _bad_parts(self, at: int, ours: int, theirs: int) -> Finding:
        """For a derived value that differs although its parents do not."""
        parents = self._actual.values[ours].parents
        writer = self._ledger.actual.producer.get(parents[-1], at)
        op = self._actual.ops[writer]
        if len(parents) != len(self._golden.values[theirs].parents):
            if found := self._left_over(at, ours, theirs):
                return found
            return Finding(op, "structure", "its result is combined with other tensors than before", writer)
        for part, golden in zip(parents, self._golden.values[theirs].parents, strict=True):
            if self._actual.values[part].origin in CAUSE_OF and not self._chains.assess(part, golden).passed:
                return self.outside(at, part, golden)  # as a gradient left over from before the check is
        if op.phase == "backward":
            return Finding(op, "kernel", "the sum that its gradient goes into is wrong", writer)
        return Finding(op, "kernel", "it wrote outside its output", writer)

    def _left_over(self, at: int, ours: int, theirs: int) -> Finding | None:
        """For a gradient that has a part from an earlier step, where the golden's has none."""
        op, sides = self._actual.ops[at], ((self._ledger.actual, ours), (self._ledger.golden, theirs))
        mine, gold = (
            min(
                (side.trace.ops[side.producer[part]].scope.step for part in parts if part in side.producer),
                default=op.scope.step,
            )
            for side, value in sides
            for parts in [side.trace.values[value].parents]
        )
        if op.kind != "gradient" or not mine < gold == op.scope.step:
            return None
        return Finding(op, "training", LEFT_OVER.format(mine), at)

    def _skipped(self, at: int, ours: int, theirs: int) -> Finding | None:
        """For a parameter that a step of the golden changed, and the same step of this run did not."""
        step = self._actual.ops[at].scope.step
        left = (op for op in self._golden.ops if op.kind == "state" and theirs in op.outputs.values())
        state = next((op for op in left if op.scope.step < step), None)
        if state is None or not self._actual.values[ours].name:
            return None
        key = state.kind, state.name, state.scope.step
        if any((op.kind, op.name, op.scope.step) == key for op in self._actual.ops):
            return None
        return Finding(state, "training", "it did not move as in the golden: its update was skipped", at)

    def _first_change(self, mine: list[int], gold: list[int], at: int) -> Finding | None:
        ours = [i for i in mine if not _changes_nothing(self._actual.ops[i], self._actual)]
        theirs = [i for i in gold if not _changes_nothing(self._golden.ops[i], self._golden)]
        codes: dict[Hashable, int] = {}
        keys = [
            [
                codes.setdefault((op.op, op.phase, op.kernel), len(codes))
                for op in (trace.ops[i] for i in side)
            ]
            for trace, side in ((self._actual, ours), (self._golden, theirs))
        ]
        for edit in Indel.opcodes(*keys):
            new, old = ours[edit.src_start :], theirs[edit.dest_start :]
            if edit.tag == "equal":
                for index, golden in zip(new[: edit.src_end - edit.src_start], old, strict=False):
                    if found := self._compare_calls(index, self._golden.ops[golden]):
                        return found
            elif len(new) == len(old):
                detail = f"the golden has {self._golden.ops[old[0]].op} in its place"
                return Finding(self._actual.ops[new[0]], "structure", detail, new[0])
            elif edit.tag == "delete":
                return self._added(new[0])
            else:
                return self._removed(old[0], new[0] if new else at)
        return None

    def _added(self, index: int) -> Finding:
        golden = self._golden.ops[self.stand_ins[index]] if index in self.stand_ins else None
        if (
            golden
            and _changes_nothing(golden, self._golden)
            and (found := self._compare_calls(index, golden))
        ):
            return found
        return Finding(self._actual.ops[index], "structure", "this op is not in the golden", index)

    def _removed(self, golden: int, position: int) -> Finding:
        for index, stand_in in self.stand_ins.items():
            idle = stand_in == golden and _changes_nothing(self._actual.ops[index], self._actual)
            if idle and (found := self._compare_calls(index, self._golden.ops[golden])):
                return found
        detail = "the golden has this op and this run does not"
        return Finding(self._golden.ops[golden], "structure", detail, position)

    def _compare_calls(self, index: int, golden: Op) -> Finding | None:
        ledger, op, values = self._ledger, self._actual.ops[index], self._actual.values
        inputs = [(op.inputs[slot], golden.inputs[slot]) for slot in op.inputs if slot in golden.inputs]
        for ours, theirs in inputs:
            fresh = not ledger.standing(ours).measured and values[ours].origin in CAUSE_OF
            if fresh and not (ruling := self._chains.assess(ours, theirs)).passed:
                return replace(self.outside(index, ours, theirs), ruling=ruling)
        outputs = [
            ledger.difference(op.outputs[s], golden.outputs[s]) for s in op.outputs if s in golden.outputs
        ]
        if outputs and all(difference and difference.identical for difference in outputs):
            return None
        changes = ledger.changes(op, golden)[0]
        for slot in sorted(op.inputs.keys() ^ golden.inputs.keys()):
            if not slot.startswith("grad."):
                changes[slot] = _argument(golden, slot, self._golden), _argument(op, slot, self._actual)
        if changes:
            return Finding(op, "arguments", "the call is not the one in the golden", index, changes=changes)
        for ours, theirs in inputs:
            known = ledger.standing(ours).measured or theirs in ledger.measured_golden
            if (known or values[ours].parents) and not self._chains.assess(ours, theirs).passed:
                if known:
                    detail = "it is given other tensors than in the golden"
                    return self._skipped(index, ours, theirs) or Finding(op, "structure", detail, index)
                if not self._chains.stretches(ours, theirs)[0]:
                    return self._bad_parts(index, ours, theirs)
        if op.generator != golden.generator:
            return Finding(op, "randomness", "the generator was in another state", index)
        return None

    def _first_inaccurate(self, mine: list[int]) -> Finding | None:
        for index in mine:
            op, values = self._actual.ops[index], self._actual.values
            look, eps = self._chains.look(index, {}), max(limits.eps_behind(op, self._actual), EPS32)
            for slot, output in op.outputs.items():
                terms = limits.terms((values[i] for i in op.inputs.values()), values[output])
                if look and (
                    evidence := look.own_error(slot, values[output], terms, 2 * limits.rounding(eps, terms))
                ):
                    found = Finding(
                        op, "kernel", evidence.detail, index, values[output], slot, evidence.ruling
                    )
                    witness = self._chains.witnesses[index]
                    return replace(found, witness=witness, evidence=evidence, golden=values[output])
        return None


def _argument(op: Op, slot: str, trace: Trace) -> object:
    return (
        f"<{trace.values[op.inputs[slot]].describe()}>" if slot in op.inputs else op.arguments.get(slot, ...)
    )


def _changes_nothing(op: Op, trace: Trace) -> bool:
    """Its outputs are its inputs, as with ``x + 0.0``."""

    def form(index: int) -> Hashable:
        return trace.values[index].content or index

    return {*map(form, op.outputs.values())} <= {*map(form, op.inputs.values())}


def moves_only(op: Op, trace: Trace) -> bool:
    """Its outputs hold the same numbers as its inputs, as with a reshape or a transpose."""

    def size(index: int) -> float:
        summary = trace.values[index].summary
        return float(f"{summary.norm:.6g}") if summary else math.nan

    return {*map(size, op.outputs.values())} <= {*map(size, op.inputs.values())}
