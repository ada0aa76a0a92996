"""Judge a dump's entries in the order they ran: each by the error that its inputs brought along."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

from pytest_msprobe.trace.dtypes import EPS32, FLOATS, eps_of
from pytest_msprobe.trace.records import Op, Trace, Value
from pytest_msprobe.verdict import hindsight, limits
from pytest_msprobe.verdict.dumps import closing
from pytest_msprobe.verdict.dumps.blame import Blame, numbers_of
from pytest_msprobe.verdict.dumps.gauge import Gauge
from pytest_msprobe.verdict.dumps.order import Mappings, Order
from pytest_msprobe.verdict.dumps.slots import Link, Slots
from pytest_msprobe.verdict.limits import Ruling
from pytest_msprobe.verdict.measure import Difference
from pytest_msprobe.verdict.port.dialects import framework_of
from pytest_msprobe.verdict.result import Finding, Row, Verdict
from pytest_msprobe.verdict.rules import Rule, RuleBook

MOST_FINDINGS = 100
_UNSEEN_SUM = 4096  # the terms behind a value whose op is not in the dump
_SO_FAR = "rounding and the largest healthy error so far"
_ROUGH = "relative change in max, min, mean or norm"
_RANKING = ("topk", "sort", "argsort", "argmax", "argmin", "max", "min")


class _Known(NamedTuple):
    partner: int
    error: float
    faulty: bool = False


class DumpJudge:
    def __init__(
        self,
        actual: Trace,
        golden: Trace,
        rules: RuleBook,
        mappings: Mappings | None = None,
        *,
        any_dtype: bool = False,
        statistics: bool = False,
    ) -> None:
        """Both traces are in the shape of a dump. With ``statistics``, tensors and checksums do not count."""
        self.actual, self.golden, self._rules = actual, golden, rules
        mappings, ported = mappings or Mappings(), framework_of(actual) != framework_of(golden)
        self.loose = ported or _recorded_by_us(actual) != _recorded_by_us(golden)
        self.gauge = Gauge(actual, golden, any_dtype=any_dtype, ported=ported, statistics=statistics)
        self.order = Order(actual, golden, mappings)
        self._slots = Slots(actual, golden, mappings, loose=self.loose, ported=ported)
        self.verdict = Verdict()
        self._known: dict[int, _Known] = {}
        self._blame = Blame(actual, golden, self.order, self._known.__contains__, loose=self.loose)
        self._calls: dict[int, tuple[float, bool]] = {}  # a forward call's error, and whether it is faulty
        self._noise: dict[Hashable, float] = {}  # the errors that ``_level`` has not taken up
        self._level = 0.0  # the largest healthy error so far; it stands in for the ops that no dump shows
        self._eps = 0.0  # the coarsest rounding so far
        self._gradient = 0.0  # the norm of the latest one
        self._trained = self._excused = self._tie = False
        self.forked = False  # a near tie may have changed which elements are used
        self._blamed: set[str] = set()

    def judge(self, advance: Callable[[int], None] = lambda _: None) -> Verdict:
        for index, op in enumerate(self.actual.ops):
            if index % 1024 == 1023:
                advance(1024)
            if (partner := self.order.settle(index)) >= 0 and not self._judge(index, op, partner):
                partner = self.order.partner[index]
                if partner >= 0:
                    self._judge(index, op, partner, final=True)
            if partner < 0:
                self._unmatched(op, op.outputs)
        closing.close(
            self.verdict, self.actual, self.golden, self.order, loose=self.loose, forked=self.forked
        )
        return self.verdict

    def links(self, index: int) -> Iterator[tuple[bool, Link]]:
        """The tensors that an entry shares with its partner, and whether each is an output."""
        op, old = self.actual.ops[index], self.golden.ops[self.order.partner[index]]
        yield from ((False, link) for link in self._slots.inputs(op, old))
        yield from ((True, link) for link in self._slots.outputs(op, old, self._agree))

    def _unmatched(self, op: Op, slots: dict[str, int]) -> None:
        for slot, value in slots.items():
            self.verdict.rows.append(Row(op, slot, self.actual.values[value], "not compared"))

    def _agree(self, ours: Value, theirs: Value) -> bool:
        difference = self.gauge.difference(ours, theirs, any_shape=True)
        return difference is not None and difference.error <= self._upstream(ours)

    def _upstream(self, value: Value) -> float:
        if value.dtype not in FLOATS:
            return 0.0
        return limits.blind(self._level, max(self._eps, FLOATS[value.dtype].eps))

    def _mend(self, index: int) -> bool:
        """The inputs differ. Whether that was because two like calls had been mistaken for each other."""
        for ours, theirs in self.order.alternatives(index):
            links = self._slots.inputs(self.actual.ops[ours], self.golden.ops[theirs])
            pairs = [(self.actual.values[a], self.golden.values[b]) for _, a, _, b in links]
            if pairs and all(
                a.origin == "blank" or (a.shape == b.shape and self._agree(a, b)) for a, b in pairs
            ):
                self.order.exchange(ours, theirs)
                return True
        return False

    def _judge(self, index: int, op: Op, partner: int, *, final: bool = False) -> bool:
        """False if the entry has been given another partner."""
        old, known = self.golden.ops[partner], self._known
        links = self._slots.inputs(op, old)
        fresh = [
            (slot, ours, theirs, self.gauge.difference(self.actual.values[ours], self.golden.values[theirs]))
            for slot, ours, _, theirs in links
            if (seen := known.get(ours)) is None or seen.partner != theirs
        ]
        if fresh and not final and op.phase == "forward" and not self.verdict.findings and not self.forked:
            odd = any(d and d.error > self._upstream(self.actual.values[ours]) for _, ours, _, d in fresh)
            if odd and self._mend(index):
                return False
        for slot, ours, theirs, difference in fresh:
            self._observe(index, f"input.{slot}", ours, theirs, difference)
        inherited, faulty = 0.0, False
        if len(links) < max(len(op.inputs), len(old.inputs)) or not links or op.kind != "op":
            inherited, faulty = self._level, bool(self.verdict.findings)
        for _, ours, _, _ in links:
            seen = known[ours]
            inherited, faulty = max(inherited, seen.error), faulty or seen.faulty
        at_ties = inherited
        if op.phase == "backward":
            unknown = self._level, bool(self.verdict.findings)
            at_ties, was_faulty = unknown if op.forward is None else self._calls.get(op.forward, unknown)
            inherited, faulty = max(inherited, at_ties), faulty or was_faulty
            self._trained = True
            if links and op.kind != "gradient":
                self._gradient = hindsight.norm_of(self.actual.values[links[0][1]])
        outputs = self._slots.outputs(op, old, self._agree)
        for slot, ours, _, theirs in outputs:
            if op.kind == "op":
                self._judge_output(index, slot, ours, theirs, inherited, at_ties, faulty)
            elif not self._blame.accumulates(op, ours):
                values = self.actual.values[ours], self.golden.values[theirs]
                self._observe(index, slot, ours, theirs, self.gauge.difference(*values))
        if len(outputs) < len(op.outputs):
            taken = {link[0] for link in outputs}
            self._unmatched(op, {slot: value for slot, value in op.outputs.items() if slot not in taken})
        if op.phase == "forward":
            results = [known[ours] for _, ours, _, _ in outputs if ours in known]
            self._calls[index] = inherited, faulty or any(result.faulty for result in results)
            if op.op in _RANKING and op.inputs:
                ranked = self.actual.values[next(iter(op.inputs.values()))]
                indexes = any(self.actual.values[v].dtype not in FLOATS for v in op.outputs.values())
                rough = self.gauge.used_statistics  # they do not show which elements were chosen
                self._tie |= indexes and rough and inherited * ranked.size >= 1
        return True

    def _settle(
        self, ours: int, theirs: int, difference: Difference, *, faulty: bool, share: float = 1.0
    ) -> None:
        """``share`` is how much of the error tells of the run as a whole, and not of noise in this value."""
        value = self.actual.values[ours]
        eps, error = eps_of(value.dtype), min(difference.error, 1.0)
        self._eps = max(self._eps, eps, eps_of(self.golden.values[theirs].dtype))
        if not faulty and eps:
            self._level = max(self._level, error * share)
            if error > self._level:
                self._noise[numbers_of(value)] = error
        if difference.rough and (not difference.identical or eps > EPS32):
            error, faulty = max(error, self._level), faulty or bool(self.verdict.findings)
        self._known[ours] = _Known(theirs, error * bool(eps), faulty)

    def _observe(self, index: int, slot: str, ours: int, theirs: int, difference: Difference | None) -> None:
        """For an input, or a module's result: a value that no paired op has made."""
        op, value, rows = self.actual.ops[index], self.actual.values[ours], self.verdict.rows
        after_fault, seen = bool(self.verdict.findings), self._known.get(ours)
        if difference is None:
            blank = "blank" in (value.origin, self.golden.values[theirs].origin)
            self._known[ours] = _Known(theirs, self._level * (not blank), after_fault and not blank)
            rows.append(Row(op, slot, value, "not compared"))
            return
        if difference.identical or (seen is not None and seen.partner == theirs):
            status = "downstream" if seen and seen.faulty and not difference.identical else "passed"
            rows.append(Row(op, slot, value, status, difference))
            if difference.identical:
                self._settle(ours, theirs, difference, faulty=False)
            return
        weight = self._blame.is_weight(slot, value)
        limit, share, why = self._allowance(op, value, difference, weight)
        ruling = Ruling(difference.error <= limit, difference.error, limit, why, _metric(difference))
        status = "passed"
        if after_fault and (self._trained or not weight):
            status = "downstream"
        elif not ruling.passed:
            status, share = self._explain(index, slot, ours, theirs, difference, ruling, weight)
        rows.append(Row(op, slot, value, status, difference, ruling))
        self._settle(ours, theirs, difference, faulty=status in ("failed", "downstream"), share=share)

    def _allowance(
        self, op: Op, value: Value, difference: Difference, weight: bool
    ) -> tuple[float, float, str]:
        if difference.mismatch or value.dtype not in FLOATS:
            return 0.0, 1.0, "exact match"
        eps = max(self._eps, FLOATS[value.dtype].eps)
        if weight and not self._trained:
            return (
                max(limits.external(value.dtype), eps * (self._eps > 0)),
                1.0,
                "the rounding of inputs and weights",
            )
        if (noise := self._noise.get(numbers_of(value)) if self._noise else None) is not None:
            return limits.BLIND_GAIN * noise, 0.0, "the error of the same numbers in another shape"
        limit = max(limits.blind(self._level, eps, _UNSEEN_SUM), limits.external(value.dtype))
        if op.phase == "forward" and self._trained:  # no dump shows what an optimizer's fused kernels do
            return max(limit, limits.ceiling(eps) * weight), 1.0, _SO_FAR
        if op.phase == "forward":
            return limit if self._excused else min(limit, limits.ceiling(eps)), 1.0, _SO_FAR
        cancelled = (
            max(self._gradient / (hindsight.norm_of(value) or 1e-300), 1.0) if len(value.shape) < 2 else 1.0
        )
        if op.kind != "op" and not self._blame.has_ops:  # any op inside the module may have met a tie
            limit += hindsight.near_ties(self._level, value.size, value)
        return limit * cancelled, 1 / cancelled, _SO_FAR

    def _explain(
        self,
        index: int,
        slot: str,
        ours: int,
        theirs: int,
        difference: Difference,
        ruling: Ruling,
        weight: bool,
    ) -> tuple[str, float]:
        """The status of a value beyond its limit, and its share in the level."""
        op, value = self.actual.ops[index], self.actual.values[ours]
        finite = difference.mismatch != "non-finite"
        if finite and (self.forked or (self._tie and not weight)):
            self.forked = True
            return "not compared", 0.0
        # Adam makes full steps of a gradient that is only noise, as a bias has before a norm or a softmax.
        if weight and self._trained and len(value.shape) == 1 and not difference.mismatch:
            return "not compared", 0.0
        finding = self._blame.of_value(index, slot, ours, theirs, weight=weight)
        if rule := self._rules.for_op(finding.op, value.dtype) or self._rules.for_op(op, value.dtype):
            if "ignore" not in rule.limits:
                ruling = self._apply(rule, value, self.golden.values[theirs], difference)
            if "ignore" in rule.limits or ruling.passed:
                self._excused = True
                return "ignored" if "ignore" in rule.limits else "passed", 1.0
        finding.ruling = ruling
        return self._report(finding), 0.0

    def _apply(self, rule: Rule, ours: Value, theirs: Value, difference: Difference) -> Ruling:
        if difference.mismatch == "bits" and "exact" not in rule.limits:
            difference = self.gauge.by_statistics(ours, theirs) or difference
        arrays = self.gauge.elements(ours, theirs) if difference.elements else (None, None)
        return limits.apply_rule(rule, difference, theirs, *arrays)

    def _report(self, finding: Finding) -> str:
        call = finding.op if finding.op.forward is None else self.actual.ops[finding.op.forward]
        name = f"{call.scope.step}/{call.name}"
        if name in self._blamed and self.verdict.findings[-1].op is finding.op:
            return "failed"
        if name in self._blamed or len(self._blamed) >= MOST_FINDINGS:
            return "downstream"
        self._blamed.add(name)
        self.verdict.findings.append(finding)
        return "failed"

    def _judge_output(
        self, index: int, slot: str, ours: int, theirs: int, inherited: float, at_ties: float, faulty: bool
    ) -> None:
        op, value, golden = self.actual.ops[index], self.actual.values[ours], self.golden.values[theirs]
        difference = self.gauge.difference(value, golden, any_shape=self.loose and op.phase == "backward")
        if difference is None:
            self._known[ours] = _Known(theirs, inherited, faulty)
            self.verdict.rows.append(Row(op, slot, value, "not compared", None, None, inherited))
            return
        if op.collective:  # the other ranks' inputs are as far off as ours have been
            inherited = max(inherited, self._level)
        eps = max(eps_of(value.dtype), eps_of(golden.dtype))
        limit, share = limits.blind(inherited, eps) * bool(eps), 1.0
        if difference.error > limit / 8 and not faulty:  # most ops are spared the closer estimate
            limit, share = self._limit(op, golden, inherited, at_ties)
        if difference.mismatch:
            limit = 0.0
        ruling = Ruling(
            difference.error <= limit, difference.error, limit, hindsight.RULE, _metric(difference)
        )
        rule, status = self._rules.for_op(op, value.dtype), "passed"
        if rule and "ignore" not in rule.limits:
            ruling = self._apply(rule, value, golden, difference)
        if rule and "ignore" in rule.limits:
            status = "ignored"
        elif difference.identical:
            pass
        elif faulty:
            status = "downstream"
        elif not ruling.passed and difference.mismatch != "non-finite" and self._may_follow_a_tie(difference):
            status, share, self.forked = "not compared", 0.0, True
        elif not ruling.passed:
            old = self.golden.ops[self.order.partner[index]]
            finding = self._blame.of_call(index, old, slot, value, golden, difference)
            finding.ruling, finding.input_error = ruling, inherited
            status = self._report(finding)
        elif not eps:
            self.forked = True
        self._excused |= rule is not None and not difference.identical
        if difference.rough and op.phase == "backward" and hindsight.sort_of(op.op, op.phase).jumps:
            # A few flipped elements hardly move the statistics, until the next product spreads them.
            self._level = max(self._level, math.sqrt(at_ties) * (at_ties * value.size >= hindsight.LIKELY))
        self.verdict.rows.append(Row(op, slot, value, status, difference, ruling, inherited))
        self._settle(ours, theirs, difference, faulty=status in ("failed", "downstream"), share=share)

    def _may_follow_a_tie(self, difference: Difference) -> bool:
        return self.forked or (self._tie and difference.mismatch == "shape")

    def _limit(self, op: Op, golden: Value, inherited: float, at_ties: float) -> tuple[float, float]:
        values = self.actual.values
        inputs = [values[value] for value in op.inputs.values()]
        if op.forward is not None:
            inputs += [values[value] for value in self.actual.ops[op.forward].inputs.values()]
        eps = max(eps_of(value.dtype) for value in (golden, *inputs))
        limit = hindsight.limit(op, inputs, golden, inherited, at_ties, eps)
        noisy = max(inherited / self._level, 1.0) if self._level else 1.0
        return limit, 1 / (hindsight.cancellation(op, inputs, golden) * noisy)


def _recorded_by_us(trace: Trace) -> bool:
    return not trace.options.get("dump") or bool(trace.options.get("exported"))


def _metric(difference: Difference) -> str:
    return _ROUGH if difference.rough else "relative L2 error"
