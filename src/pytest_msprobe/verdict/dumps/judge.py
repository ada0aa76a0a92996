"""Judge a dump's entries in the order they ran: each by the error that its inputs brought along."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from pytest_msprobe.trace.dtypes import FLOATS, eps_of
from pytest_msprobe.trace.options import FILTERS
from pytest_msprobe.trace.records import Op, Trace, Value
from pytest_msprobe.verdict import hindsight, limits
from pytest_msprobe.verdict.closing import listed
from pytest_msprobe.verdict.dumps import closing
from pytest_msprobe.verdict.dumps.blame import MOVERS, Blame
from pytest_msprobe.verdict.dumps.course import Course, is_vague
from pytest_msprobe.verdict.dumps.gauge import Gauge
from pytest_msprobe.verdict.dumps.order import Mappings, Order
from pytest_msprobe.verdict.dumps.slots import Link, Slots
from pytest_msprobe.verdict.limits import Ruling
from pytest_msprobe.verdict.measure import Difference
from pytest_msprobe.verdict.port.dialects import framework_of
from pytest_msprobe.verdict.result import Finding, Row, Verdict
from pytest_msprobe.verdict.rules import Rule, RuleBook

MOST_FINDINGS = 100
_ROUGH = "relative change in max, min, mean or norm"
_AFTER_A_TIE = "a near tie may have chosen other elements"
# They write some elements of their first argument. The others may never have been set.
_FILLS_IN = re.compile(r"^(index_(copy|put|fill)|(masked_|slice_|select_)?scatter|put)_?$")


class _Known(NamedTuple):
    partner: int
    error: float
    faulty: bool = False
    unset: bool = False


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
        self.order = Order(actual, golden, mappings, loose=self.loose)
        self._slots = Slots(actual, golden, mappings, loose=self.loose, ported=ported, alike=self.order.alike)
        self.verdict = Verdict()
        self._known: dict[int, _Known] = {}
        self._blame = Blame(actual, golden, self.order, self._known.__contains__, loose=self.loose)
        self._course = Course(has_ops=self._blame.has_ops, partial=_is_partial(actual) or _is_partial(golden))
        self._calls: dict[int, tuple[float, bool]] = {}  # a forward call's error, and whether it is faulty
        self._blamed: set[str] = set()
        self._spared: dict[str, list[Op]] = defaultdict(
            list
        )  # beyond their limits, by why that proves nothing

    def judge(self, advance: Callable[[int], None] = lambda _: None) -> Verdict:
        order, verdict = self.order, self.verdict
        for index, op in enumerate(self.actual.ops):
            if index % 1024 == 1023:
                advance(1024)
            if (
                order.settle(index) >= 0
                and not self._judge(index, op, final=False)
                and order.partner[index] >= 0
            ):
                self._judge(index, op, final=True)
            if order.partner[index] < 0:
                self._unmatched(op, op.outputs)
        closing.close(verdict, self.actual, self.golden, order, loose=self.loose, forked=self._course.forked)
        verdict.notes += [f"not compared, as {why}: {listed(ops)}" for why, ops in self._spared.items()]
        return verdict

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
        return difference is not None and difference.error <= self._course.upstream(ours)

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
        if not self.order.alike and MOVERS.search(self.actual.ops[index].op):  # each side has its own views
            self.order.link(-1, self.order.partner[index])
            self.order.link(index, -1)
            return True
        return False

    def _judge(self, index: int, op: Op, *, final: bool) -> bool:
        """False if the entry has been given another partner."""
        old, known, course = self.golden.ops[self.order.partner[index]], self._known, self._course
        values, links = self.actual.values, self._slots.inputs(op, old)
        fresh = [
            (slot, ours, theirs, self.gauge.difference(values[ours], self.golden.values[theirs]))
            for slot, ours, _, theirs in links
            if (seen := known.get(ours)) is None or seen.partner != theirs
        ]
        if fresh and not final and op.phase == "forward" and not self.verdict.findings and not course.forked:
            odd = any(d and d.error and d.error > course.upstream(values[ours]) for _, ours, _, d in fresh)
            if odd and self._mend(index):
                return False
        for slot, ours, theirs, difference in fresh:
            self._observe(index, f"input.{slot}", ours, theirs, difference)
        inherited, faulty, unset = unknown = course.level, bool(self.verdict.findings), False
        if links and len(links) == len(op.inputs) == len(old.inputs) and op.kind == "op":
            inherited, faulty = 0.0, False
        for _, ours, _, _ in links:
            seen = known[ours]
            inherited, faulty, unset = max(inherited, seen.error), faulty or seen.faulty, unset or seen.unset
        at_ties = inherited
        if op.phase == "backward":
            at_ties, was_faulty = self._calls.get(-1 if op.forward is None else op.forward, unknown[:2])
            inherited, faulty, course.trained = max(inherited, at_ties), faulty or was_faulty, True
            if links:
                course.gradient = hindsight.norm_of(values[links[0][1]])
        outputs = self._slots.outputs(op, old, self._agree)
        for slot, ours, _, theirs in outputs:
            if op.kind == "op":
                self._judge_output(index, slot, ours, theirs, _Known(-1, inherited, faulty, unset), at_ties)
            else:
                difference = self.gauge.difference(values[ours], self.golden.values[theirs])
                self._observe(index, slot, ours, theirs, difference, inherited)
        if len(outputs) < len(op.outputs):
            taken = {link[0] for link in outputs}
            self._unmatched(op, {slot: value for slot, value in op.outputs.items() if slot not in taken})
        if op.phase == "forward":
            wrong = self.verdict.findings and any(known[v].faulty for _, v, _, _ in outputs if v in known)
            self._calls[index] = inherited, faulty or bool(wrong)
        return True

    def _inputs(self, op: Op) -> list[Value]:
        """A backward op's gradients come first."""
        call = {} if op.forward is None else self.actual.ops[op.forward].inputs
        return [self.actual.values[value] for slots in (op.inputs, call) for value in slots.values()]

    def _settle(self, row: Row, ours: int, theirs: int, share: float, *, unset: bool = False) -> None:
        assert row.difference is not None
        faulty = row.status in ("failed", "downstream")
        error = self._course.take(row.value, self.golden.values[theirs], row.difference, share * (not faulty))
        faulty = faulty or (bool(self.verdict.findings) and is_vague(row.difference, row.value))
        self._known[ours] = _Known(theirs, error, faulty, unset)
        self.verdict.rows.append(row)

    def _spare(self, op: Op, why: str) -> str:
        self._spared[why].append(op)
        return "not compared"

    def _observe(
        self,
        index: int,
        slot: str,
        ours: int,
        theirs: int,
        difference: Difference | None,
        inherited: float = 0.0,
    ) -> None:
        """For an input, or a module's result: a value that no paired op has made."""
        op, value, course = self.actual.ops[index], self.actual.values[ours], self._course
        after_fault, seen = bool(self.verdict.findings), self._known.get(ours)
        row = Row(op, slot, value, "passed", difference)
        if difference is None:
            read = "blank" not in (value.origin, self.golden.values[theirs].origin)
            self._known[ours], row.status = (
                _Known(theirs, course.level * read, after_fault and read),
                "not compared",
            )
            self.verdict.rows.append(row)
        elif difference.identical:
            if difference.rough and op.kind == "module" and not slot.startswith("input."):
                course.returned(value)
            self._settle(row, ours, theirs, 1.0)
        elif seen is not None and seen.partner == theirs:
            row.status = "downstream" if seen.faulty else "not compared" if seen.unset else "passed"
            self.verdict.rows.append(row)
        elif after_fault and course.trained:
            row.status = "downstream"
            self._settle(row, ours, theirs, 0.0)
        else:
            given, telling = slot.startswith("input."), difference.error > limits.external(value.dtype)
            weight = given and telling and self._blame.is_weight(slot, value)
            if not given:
                course.returned(value)
            limit, share, why = course.of_sight(
                op, [] if given else self._inputs(op), value, inherited, weight=weight
            )
            row.ruling = Ruling(difference.error <= limit, difference.error, limit, why, _metric(difference))
            unset = not row.ruling.passed and slot == "input.0" and bool(_FILLS_IN.search(op.op))
            if after_fault and not weight:
                row.status = "downstream"
            elif unset:
                row.status, share = self._spare(op, "they fill in a tensor that may be uninitialised"), 0.0
            elif not row.ruling.passed:
                row.status, share = self._explain(index, row, ours, theirs, weight=weight)
            self._settle(row, ours, theirs, share, unset=unset)

    def _explain(self, index: int, row: Row, ours: int, theirs: int, *, weight: bool) -> tuple[str, float]:
        """The status of a value beyond its limit, and its share in the level."""
        op, value, difference, course = row.op, row.value, row.difference, self._course
        assert difference is not None
        if difference.mismatch != "non-finite" and (course.forked or (course.tie and not weight)):
            course.forked = True
            return self._spare(op, _AFTER_A_TIE), 0.0
        if weight and course.trained and course.level and len(value.shape) == 1 and not difference.mismatch:
            return self._spare(op, "an optimizer may have moved a bias by a gradient that is only noise"), 0.0
        finding = self._blame.of_value(index, row.slot, ours, theirs, weight=weight)
        if rule := self._rules.for_op(finding.op, value.dtype) or self._rules.for_op(op, value.dtype):
            ignored = "ignore" in rule.limits
            row.ruling = None if ignored else self._apply(rule, value, self.golden.values[theirs], difference)
            if row.ruling is None or row.ruling.passed:
                course.excused = True
                return "ignored" if ignored else "passed", 1.0
        finding.ruling = row.ruling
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
        self, index: int, slot: str, ours: int, theirs: int, given: _Known, at_ties: float
    ) -> None:
        op, value, golden = self.actual.ops[index], self.actual.values[ours], self.golden.values[theirs]
        course, inherited = self._course, given.error
        difference = self.gauge.difference(value, golden, any_shape=self.loose and op.phase == "backward")
        if difference is None:
            self._known[ours] = given._replace(partner=theirs)
            self.verdict.rows.append(Row(op, slot, value, "not compared", None, None, inherited))
            return
        if op.collective:  # the other ranks' inputs are as far off as ours have been
            inherited = max(inherited, course.level)
        eps = max(eps_of(value.dtype), eps_of(golden.dtype))
        limit, share = limits.blind(inherited, eps) if eps else 0.0, 1.0
        if (difference.error > limit / 8 or inherited > course.level) and not given.faulty:
            limit, share, _ = course.of_result(op, self._inputs(op), golden, inherited, at_ties)
        limit = 0.0 if difference.mismatch else limit
        ruling = Ruling(
            difference.error <= limit, difference.error, limit, hindsight.RULE, _metric(difference)
        )
        if difference.peak and inherited <= eps / 4:
            ruling = hindsight.worst_element(op, self._inputs(op), value, difference, ruling)
        row = Row(op, slot, value, "passed", difference, ruling, inherited)
        if (rule := self._rules.for_op(op, value.dtype)) is not None:
            course.excused |= not difference.identical
            row.ruling = None if "ignore" in rule.limits else self._apply(rule, value, golden, difference)
        if row.ruling is None:
            row.status = "ignored"
        elif not difference.identical:
            row.status = self._status(index, row, golden, given)
        if difference.rough and at_ties and (not eps or op.phase == "backward"):
            course.passed_through(op, self._inputs(op), value, at_ties)
        share *= row.status != "not compared"
        self._settle(row, ours, theirs, share, unset=given.unset and row.status == "not compared")

    def _status(self, index: int, row: Row, golden: Value, given: _Known) -> str:
        """Of an op's result that is not the golden's."""
        course, difference = self._course, row.difference
        assert difference is not None and row.ruling is not None
        if given.faulty:
            return "downstream"
        if row.ruling.passed:
            course.forked |= row.value.dtype not in FLOATS
            return "passed"
        if given.unset:
            return "not compared"
        if (course.forked and difference.mismatch != "non-finite") or (
            course.tie and difference.mismatch == "shape"
        ):
            course.forked = True
            return self._spare(row.op, _AFTER_A_TIE)
        old = self.golden.ops[self.order.partner[index]]
        finding = self._blame.of_call(index, old, row.slot, row.value, golden, difference)
        finding.ruling, finding.input_error = row.ruling, row.input_error
        return self._report(finding)


def _recorded_by_us(trace: Trace) -> bool:
    return not trace.options.get("dump") or bool(trace.options.get("exported"))


def _is_partial(trace: Trace) -> bool:
    return any(trace.options.get(key) for key in (*FILTERS, "partial"))


def _metric(difference: Difference) -> str:
    return _ROUGH if difference.rough else "relative L2 error"
