"""Judge a value that no paired op produced: by the stretch of ops that leads to it.

Such stretches come from refactors and changed arguments, and at the module level from every module.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

from rapidfuzz.distance import Indel

from pytest_msprobe.trace.dtypes import EPS32, FLOATS, eps_of
from pytest_msprobe.trace.records import EXTERNAL, Op, Trace
from pytest_msprobe.verdict import limits
from pytest_msprobe.verdict.ledger import Ledger
from pytest_msprobe.verdict.limits import Ruling
from pytest_msprobe.verdict.look import Look, Witness, arguments_matter
from pytest_msprobe.verdict.result import Finding

KEPT = 128  # witnesses hold their op's tensors, so only the latest are kept
CAUSE_OF = {"input": "inputs", "unwatched": "inputs", "parameter": "parameters", "buffer": "parameters"}


class Chains:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._actual, self._golden = ledger.actual.trace, ledger.golden.trace
        self._witnesses: dict[int, Witness] = {}
        self._forecasts: dict[tuple[int, bool], tuple[float, bool]] = {}
        self._rulings: dict[tuple[int, int], Ruling] = {}

    def remember(self, index: int, witness: Witness | None) -> None:
        if witness is not None:
            self._witnesses[index] = witness
            if len(self._witnesses) > KEPT:
                del self._witnesses[next(iter(self._witnesses))]

    def forget(self) -> None:
        self._witnesses.clear()

    def assess(self, ours: int, theirs: int) -> Ruling:
        """Whether what is known upstream explains the difference between two values."""
        ledger = self._ledger
        difference, standing = ledger.difference(ours, theirs), ledger.standing(ours)
        value = self._actual.values[ours]
        if difference is None:
            return Ruling(not (standing.unpaired and value.origin == "blank"), 0.0, 0.0, "shape and dtype")
        limit, rule = limits.gate(standing.error, value.dtype), "the error inherited from upstream"
        if (ours, theirs) in ledger.paired or difference.identical:
            return Ruling(True, difference.error, max(limit, difference.error), rule)
        if difference.mismatch or value.dtype not in FLOATS:
            return Ruling(False, difference.error, 0.0, "exact match")
        if standing.measured:
            pass
        elif value.origin in EXTERNAL:
            limit, rule = limits.external(value.dtype), "the rounding of inputs and weights"
            if value.origin == "input":  # it may have been computed from earlier results, out of sight
                limit = max(limit, min(16 * ledger.worst, limits.ceiling(ledger.coarsest)))
        elif value.origin == "unwatched":
            limit = limits.ceiling(max(ledger.coarsest, eps_of(value.dtype)))
            rule = "the ceiling for values from unwatched ops"
        elif difference.error > limit:
            if (ours, theirs) not in self._rulings:
                limit = self._allowance(ours, theirs, difference.error)
                self._rulings[ours, theirs] = Ruling(difference.error <= limit, difference.error, limit, rule)
            return self._rulings[ours, theirs]
        return Ruling(difference.error <= limit, difference.error, limit, rule)

    def _stretches(self, ours: int, theirs: int) -> tuple[list[int], list[int]]:
        ledger = self._ledger
        mine = ledger.actual.chain(ours, lambda value: ledger.standing(value).measured)[0]
        return mine, ledger.golden.chain(theirs, ledger.measured_golden.__contains__)[0]

    def _allowance(self, ours: int, theirs: int, error: float) -> float:
        mine, gold = self._stretches(ours, theirs)
        value, inherited = self._actual.values[ours], self._ledger.standing(ours).error
        if self._one_argument_matters(mine, gold):
            return limits.gate(inherited, value.dtype)
        # A cast to a coarser dtype than the golden's is a change, and must not excuse itself.
        eps = max(
            [eps_of(value.dtype), *(limits.eps_behind(self._golden.ops[i], self._golden) for i in gold)]
        )
        limit = limits.gate(inherited, value.dtype) + limits.rounding(eps)
        for ties in (False, True):
            if error > limit:
                for index in mine:
                    self._forecast(index, eps, ties)
                expected, blind = self._expected(ours, ties)
                gain = limits.BLIND_GAIN if blind else limits.GAIN
                limit = max(limit, gain * expected + limits.rounding(eps))
        return limit

    def _expected(self, index: int, ties: bool) -> tuple[float, bool]:
        """A value's forecast error, and whether an op on the way to it could not be run again."""
        standing, parents = self._ledger.standing(index), self._actual.values[index].parents
        if not standing.measured and (index, ties) in self._forecasts:
            return self._forecasts[index, ties]
        if standing.measured or not parents:
            return standing.error, False
        parts = {p: self._forecasts.get((p, ties), (self._ledger.standing(p).error, False)) for p in parents}
        return self._ledger.summed_error(index, lambda p: parts[p][0]), any(b for _, b in parts.values())

    def _forecast(self, index: int, eps: float, ties: bool) -> None:
        op, values = self._actual.ops[index], self._actual.values
        if all((value, ties) in self._forecasts for value in op.outputs.values()):
            return
        expected = {slot: self._expected(value, ties) for slot, value in op.inputs.items()}
        errors = {slot: error for slot, (error, _) in expected.items()}
        blind = any(blind for _, blind in expected.values())
        look = self._look(index, errors)
        own_eps = min(limits.eps_behind(op, self._actual), eps)
        for slot, output in op.outputs.items():
            error = look.forecast(slot, values[output], ties=ties) if look else None
            terms = limits.terms((values[i] for i in op.inputs.values()), values[output])
            noise = (
                limits.rounding(own_eps, terms) + limits.half_sums(values[output], op.phase, terms)
            ) / limits.GAIN
            passed_on = max(errors.values(), default=0.0) if error is None else error
            self._forecasts[output, ties] = math.hypot(passed_on, noise), blind or error is None

    def _look(self, index: int, errors: dict[str, float]) -> Look | None:
        if index not in self._witnesses:
            return None
        op = self._actual.ops[index]
        dtypes = {slot: self._actual.values[value].dtype for slot, value in op.inputs.items()}
        return Look(self._witnesses[index], errors, dtypes, limits.eps_behind(op, self._actual))

    def _one_argument_matters(self, mine: list[int], gold: list[int]) -> bool:
        """One changed call, which changes the result, is no refactor: nothing can make up for it."""
        pairs = [(i, self._actual.ops[i], self._golden.ops[g]) for i, g in zip(mine, gold, strict=False)]
        if len(mine) != len(gold) or any(op.op != old.op for _, op, old in pairs):
            return False
        changed = [
            (i, c)
            for i, op, old in pairs
            if op.phase == "forward" and (c := self._ledger.changes(op, old)[0])
        ]
        if len(changed) != 1 or changed[0][0] not in self._witnesses:
            return False
        index, changes = changed[0]
        return arguments_matter(self._witnesses[index], {key: old for key, (old, _) in changes.items()})

    def blame(self, at: int, ours: int, theirs: int, ruling: Ruling) -> Finding:
        """The first op on the way to a failed value that is not as it was in the golden."""
        value, seen_at = self._actual.values[ours], self._actual.ops[at]
        mine, gold = self._stretches(ours, theirs)
        found = self._first_change(mine, gold, at) or self._first_inaccurate(mine)
        if found is None and value.origin in CAUSE_OF and not self._ledger.standing(ours).measured:
            found = self.outside(at, ours, theirs)
        if found is None and mine:
            working = [i for i in mine if not _moves_only(self._actual.ops[i], self._actual)] or mine
            if len(working) == 1:
                found = Finding(self._actual.ops[working[0]], "kernel", "its inputs agree", working[0])
            else:
                last = self._actual.ops[working[-1]]
                names = ", ".join(dict.fromkeys(self._actual.ops[i].op for i in working))
                detail = f"it is one of {len(working)} ops ({names}); level='mix' tells which"
                kind = self._actual.modules.get(last.scope.module, last.op)
                module = replace(seen_at, op=kind, scope=last.scope, location=last.location)
                found = Finding(module, "kernel", detail, at)
        if found is None and value.parents:
            found = self._bad_parts(at, ours, theirs)
        if found is None and (ours, theirs) in self._ledger.paired:  # it broke a rule set for the record
            maker = self._ledger.actual.producer.get(ours, at)
            found = Finding(
                self._actual.ops[maker], "inputs", "the op is sound, but its result breaks the rule", maker
            )
        found = found or Finding(seen_at, "structure", "it is another tensor than in the golden", at)
        if found.op.name != seen_at.name:
            found.detail += f"; seen at {seen_at.name}"
        found.ruling, found.value = found.ruling or ruling, found.value or value
        found.golden = found.golden or self._golden.values[theirs]
        return found

    def _bad_parts(self, at: int, ours: int, theirs: int) -> Finding:
        """For a derived value that differs although its parents do not."""
        parents = self._actual.values[ours].parents
        writer = self._ledger.actual.producer.get(parents[-1], at)
        op = self._actual.ops[writer]
        if len(parents) != len(self._golden.values[theirs].parents):
            return Finding(
                op, "structure", "its result is combined with other tensors than in the golden", writer
            )
        detail = (
            "the sum that its gradient goes into is wrong"
            if op.phase == "backward"
            else "it wrote outside its output"
        )
        return Finding(op, "kernel", detail, writer)

    def outside(self, at: int, ours: int, theirs: int) -> Finding:
        """For a value that came from outside the watched code."""
        value, golden = self._actual.values[ours], self._golden.values[theirs]
        what = f"{value.origin} {value.name!r}" if value.name else "an input that no watched op made"
        detail = f"{what} already differs before this op runs"
        return Finding(self._actual.ops[at], CAUSE_OF[value.origin], detail, at, value, golden=golden)

    def _first_change(self, mine: list[int], gold: list[int], at: int) -> Finding | None:
        ours, theirs = (
            _effective(mine, self._actual, gold, self._golden),
            _effective(gold, self._golden, mine, self._actual),
        )
        codes: dict[Hashable, int] = {}
        keys = [
            [
                codes.setdefault((trace.ops[i].op, trace.ops[i].phase, trace.ops[i].kernel), len(codes))
                for i in side
            ]
            for trace, side in ((self._actual, ours), (self._golden, theirs))
        ]
        for edit in Indel.opcodes(*keys):
            tag, start, golden_start = edit.tag, edit.src_start, edit.dest_start
            if tag == "equal":
                for index, old in zip(ours[start : edit.src_end], theirs[golden_start:], strict=False):
                    if found := self._compare_calls(index, self._golden.ops[old]):
                        return found
                continue
            new, old_op = next(iter(ours[start:]), None), next(iter(theirs[golden_start:]), None)
            replaced = len(ours) - start == len(theirs) - golden_start
            if new is not None and (tag == "delete" or replaced):
                had = (
                    f", which has {self._golden.ops[old_op].op} here"
                    if replaced and old_op is not None
                    else ""
                )
                return Finding(self._actual.ops[new], "structure", f"this op is not in the golden{had}", new)
            if old_op is not None:
                detail = "the golden has this op and this run does not"
                return Finding(
                    self._golden.ops[old_op], "structure", detail, ours[start] if new is not None else at
                )
        return None

    def _compare_calls(self, index: int, golden: Op) -> Finding | None:
        op, values = self._actual.ops[index], self._actual.values
        changes: dict[str, tuple[Any, Any]] = self._ledger.changes(op, golden)[0]
        for slot in op.inputs.keys() ^ golden.inputs.keys():
            if not slot.startswith("grad."):
                old = self._golden.values[golden.inputs[slot]].describe() if slot in golden.inputs else None
                new = values[op.inputs[slot]].describe() if slot in op.inputs else None
                changes[slot] = old or golden.arguments.get(slot, ...), new or op.arguments.get(slot, ...)
        inputs = [(op.inputs[slot], golden.inputs[slot]) for slot in op.inputs if slot in golden.inputs]
        for ours, theirs in inputs:
            fresh = not self._ledger.standing(ours).measured and values[ours].origin in CAUSE_OF
            if fresh and not (ruling := self.assess(ours, theirs)).passed:
                return replace(self.outside(index, ours, theirs), ruling=ruling)
        outputs = [
            self._ledger.difference(op.outputs[s], golden.outputs[s])
            for s in op.outputs
            if s in golden.outputs
        ]
        if outputs and all(difference and difference.identical for difference in outputs):
            return None
        if changes:
            return Finding(op, "arguments", "it is called with other arguments", index, changes=changes)
        for ours, theirs in inputs:
            known = self._ledger.standing(ours).measured or theirs in self._ledger.measured_golden
            if (known or values[ours].parents) and not self.assess(ours, theirs).passed:
                if not known:
                    return self._bad_parts(index, ours, theirs)
                return Finding(op, "structure", "it is given other tensors than in the golden", index)
        if op.generator != golden.generator:
            return Finding(op, "randomness", "the generator was in another state", index)
        return None

    def _first_inaccurate(self, mine: list[int]) -> Finding | None:
        for index in mine:
            op, values = self._actual.ops[index], self._actual.values
            look = self._look(index, {})
            for slot, output in op.outputs.items():
                terms = limits.terms((values[i] for i in op.inputs.values()), values[output])
                floor = 2 * limits.rounding(max(limits.eps_behind(op, self._actual), EPS32), terms)
                if look and (evidence := look.own_error(slot, values[output], floor)):
                    return Finding(
                        op, "kernel", evidence.detail, index, values[output], slot,
                        witness=self._witnesses[index], evidence=evidence,
                    )  # fmt: skip
        return None


def _effective(ops: list[int], trace: Trace, others: list[int], other_trace: Trace) -> list[int]:
    """Without the ops that change nothing, unless the other side has a working op of that name to spare."""

    def working(indices: list[int], where: Trace) -> Counter[str]:
        return Counter(where.ops[i].op for i in indices if not _changes_nothing(where.ops[i], where))

    spare = working(others, other_trace) - working(ops, trace)
    return [i for i in ops if trace.ops[i].op in spare or not _changes_nothing(trace.ops[i], trace)]


def _changes_nothing(op: Op, trace: Trace) -> bool:
    """Its outputs are its inputs, as with ``x + 0.0``."""

    def form(index: int) -> Hashable:
        value = trace.values[index]
        return (value.summary.digest, value.shape) if value.summary else index

    return {*map(form, op.outputs.values())} <= {*map(form, op.inputs.values())}


def _moves_only(op: Op, trace: Trace) -> bool:
    """Its outputs hold the same numbers as its inputs, as with a reshape or a transpose."""

    def size(index: int) -> float:
        summary = trace.values[index].summary
        return float(f"{summary.norm:.6g}") if summary else math.nan

    return {*map(size, op.outputs.values())} <= {*map(size, op.inputs.values())}
