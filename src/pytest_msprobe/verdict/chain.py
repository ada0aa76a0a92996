"""Judge a value that no paired op produced: by the stretch of ops that leads to it.

Such stretches come from refactors and changed arguments, and at the module level from every module.
"""

from __future__ import annotations

import math

from pytest_msprobe.trace.dtypes import FLOATS, eps_of
from pytest_msprobe.trace.records import EXTERNAL
from pytest_msprobe.verdict import limits
from pytest_msprobe.verdict.ledger import Ledger
from pytest_msprobe.verdict.limits import Ruling
from pytest_msprobe.verdict.look import Look, arguments_matter
from pytest_msprobe.verdict.reruns import Reruns, Witness

UNLIKE = 0.05  # beyond this and the ceiling, two values are not worth a forecast to see if they are a pair
MISSES = 64  # forecasts that may fail to make a pair, and one more for every 1,024 ops
_ONLY_NOISE = 2.0  # a value with this limit is nothing but rounding, and even its size is chance
KEPT = 128  # witnesses hold their op's tensors, so only the latest are kept


class Chains:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._actual, self._golden = ledger.actual.trace, ledger.golden.trace
        self.witnesses: dict[int, Witness] = {}
        self._forecasts: dict[tuple[int, bool], tuple[float, bool]] = {}
        self._exact: set[int] = set()  # constants that nothing has rounded
        self._misses = 0
        self._rulings: dict[tuple[int, int], Ruling] = {}

    def remember(self, index: int, witness: Witness | None) -> None:
        if witness is not None:
            self.witnesses[index] = witness
            if len(self.witnesses) > KEPT:
                del self.witnesses[next(iter(self.witnesses))]

    def forget(self) -> None:
        self.witnesses.clear()

    def pairs(self, ours: int, theirs: int) -> bool:
        """``assess`` for a search among candidates, in which a miss only puts the verdict off."""
        ruling = self.assess(ours, theirs, forecast=False)
        if ruling.passed or (ours, theirs) in self._rulings:
            return ruling.passed
        unlike = ruling.error > max(UNLIKE, limits.ceiling(self._ledger.standing(ours).eps))
        if unlike or self._misses > MISSES + len(self._actual.ops) // 1024:
            return False
        passed = self.assess(ours, theirs).passed
        self._misses += not passed and (ours, theirs) in self._rulings
        return passed

    def assess(self, ours: int, theirs: int, *, forecast: bool = True) -> Ruling:
        """Whether what is known upstream explains the difference between two values."""
        ledger = self._ledger
        difference, standing = ledger.difference(ours, theirs), ledger.standing(ours)
        value = self._actual.values[ours]
        if difference is None:
            return Ruling(not (standing.unpaired and value.origin == "blank"), 0.0, 0.0, "shape and dtype")
        limit, rule = limits.gate(standing.error, value.dtype), "the error inherited from upstream"
        if (ours, theirs) in ledger.paired or difference.identical:
            return Ruling(True, difference.error, max(limit, difference.error), rule)
        computed = value.origin in ("op", "derived") and not standing.measured
        if difference.mismatch or not (value.dtype in FLOATS or computed):
            return Ruling(False, difference.error, 0.0, "exact match")
        if standing.measured:
            pass
        elif value.origin in EXTERNAL:
            limit = limits.external(limits.drawn_as(value, self._golden.values[theirs]))
            rule = "the rounding of inputs and weights"
            if value.origin == "input":  # it may have been computed from earlier results, out of sight
                limit = max(limit, min(16 * ledger.worst, limits.ceiling(ledger.coarsest)))
        elif value.origin == "unwatched":
            limit = limits.ceiling(max(ledger.coarsest, eps_of(value.dtype)))
            rule = "the ceiling for values from unwatched ops"
        elif difference.error > limit and (forecast or (ours, theirs) in self._rulings):
            if (ours, theirs) not in self._rulings:
                limit = self._allowance(ours, theirs, difference.error)
                self._rulings[ours, theirs] = Ruling(difference.error <= limit, difference.error, limit, rule)
            return self._rulings[ours, theirs]
        return Ruling(difference.error <= limit, difference.error, limit, rule)

    def stretches(self, ours: int, theirs: int) -> tuple[list[int], list[int]]:
        ledger = self._ledger
        mine = ledger.unmeasured_ancestry(ours)[0]
        return mine, ledger.unmeasured_golden_ops(theirs)

    def _allowance(self, ours: int, theirs: int, error: float) -> float:
        mine, gold = self.stretches(ours, theirs)
        value, inherited = self._actual.values[ours], self._ledger.standing(ours).error
        if self._one_argument_matters(mine, gold):
            return limits.gate(inherited, value.dtype)
        # A cast to a coarser dtype than the golden's is a change, and must not excuse itself.
        eps = max(
            [eps_of(value.dtype), *(limits.eps_behind(self._golden.ops[i], self._golden) for i in gold)]
        )
        if self._ledger.any_dtype:
            eps = max([eps, *(limits.eps_behind(self._actual.ops[i], self._actual) for i in mine)])
        floor = limits.rounding(eps) if value.dtype in FLOATS else 0.0
        limit = limits.gate(inherited, value.dtype) + floor
        for ties in (False, True):
            if error > limit:
                for index in mine:
                    self._forecast(index, eps, ties)
                expected, blind = self._expected(ours, ties)
                gain = limits.BLIND_GAIN if blind else limits.GAIN
                limit = max(limit, gain * expected + floor)
        if self._ledger.any_dtype and value.dtype in FLOATS:  # a half type's forecast can excuse anything
            return min(limit, max(limits.ceiling(eps) / 2, limits.gate(inherited, value.dtype) + floor))
        if self._ledger.any_dtype and value.dtype == "bool" and value.summary:
            trues = value.summary.norm**2  # near ties flip some of a mask, and never most of it
            return min(limit, 0.7) if trues >= 16 else limit
        return limit * 8 if limit >= _ONLY_NOISE and value.dtype in FLOATS else limit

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
        look = self.look(index, errors)
        own_eps = min(limits.eps_behind(op, self._actual), eps)
        # Another way to the same result may round where two tensors meet, even if this one does not.
        floats = {v for v in op.inputs.values() if values[v].dtype in FLOATS and values[v].size > 1}
        floats -= self._exact
        for slot, output in op.outputs.items():
            if look and len(floats) < 2 and not any(errors.values()) and look.is_exact(slot):
                self._forecasts[output, ties] = 0.0, blind  # so the zeros of a mask are no near ties
                self._exact.update([output] * (not floats))
                continue
            error = look.forecast(slot, values[output], ties=ties) if look else None
            inputs = [values[i] for i in op.inputs.values()]
            terms = limits.terms(inputs, values[output])
            noise = limits.rounding(own_eps, terms) + limits.half_sums(op, inputs, values[output])
            noise = noise / limits.GAIN if values[output].dtype in FLOATS else 0.0
            # A rerun cannot disturb an index, so an index that may have jumped passes its error on.
            unseen = [
                e for s, e in errors.items() if error is None or values[op.inputs[s]].dtype not in FLOATS
            ]
            passed_on = max([error or 0.0, *unseen])
            self._forecasts[output, ties] = math.hypot(passed_on, noise), blind or error is None

    def look(self, index: int, errors: dict[str, float]) -> Look | None:
        if index not in self.witnesses:
            return None
        op = self._actual.ops[index]
        dtypes = {slot: self._actual.values[value].dtype for slot, value in op.inputs.items()}
        return Look(Reruns(self.witnesses[index], errors, dtypes, limits.eps_behind(op, self._actual)))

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
        if len(changed) != 1 or changed[0][0] not in self.witnesses:
            return False
        index, changes = changed[0]
        return arguments_matter(self.witnesses[index], {key: old for key, (old, _) in changes.items()})
