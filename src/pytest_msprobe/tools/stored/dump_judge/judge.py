"""Judge a dump's entries in the order they ran: each by the error that its inputs brought along."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import cached_property

from pytest_msprobe.judge import limits
from pytest_msprobe.judge.codes import Status
from pytest_msprobe.judge.op_traits import Trait, traits_of
from pytest_msprobe.judge.rules import RuleBook
from pytest_msprobe.judge.run import stored_op, stored_results
from pytest_msprobe.judge.run.port.dialects import framework_of
from pytest_msprobe.judge.verdict import Finding, Row, Verdict
from pytest_msprobe.store.msprobe.mappings import Mappings
from pytest_msprobe.tools.stored.dump_judge import unpaired_entries
from pytest_msprobe.tools.stored.dump_judge.blame import DumpCauseFinder
from pytest_msprobe.tools.stored.dump_judge.drift import DriftTracker
from pytest_msprobe.tools.stored.dump_judge.error_tracker import DumpErrorState, DumpErrorTracker
from pytest_msprobe.tools.stored.dump_judge.measure import DumpMeasurer
from pytest_msprobe.tools.stored.dump_judge.pairing import EntryPairing
from pytest_msprobe.tools.stored.dump_judge.slot_pairing import Link, SlotPairing
from pytest_msprobe.tools.stored.dump_judge.unpaired_values import UnpairedValues
from pytest_msprobe.trace.dtypes import FLOATS, eps_of
from pytest_msprobe.trace.options import FILTERS
from pytest_msprobe.trace.records import Op, Trace, Value


class DumpJudge:
    """Judges one msprobe dump against another, entry by entry, without rerunning anything."""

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
        self.actual = actual
        self.golden = golden
        self._rules = rules
        sides = (actual, golden)
        mappings = mappings or Mappings()
        ported = framework_of(actual) != framework_of(golden)
        self._loose = loose = ported or _recorded_by_us(actual) != _recorded_by_us(golden)
        self.gauge = DumpMeasurer(
            actual, golden, any_dtype=any_dtype, ported=ported, loose=loose, statistics=statistics
        )
        self.order = EntryPairing(actual, golden, mappings, loose=loose)
        self._slots = SlotPairing(
            actual, golden, mappings, loose=loose, ported=ported, alike=self.order.alike
        )
        has_ops = all(any(op.kind == "op" for op in trace.ops) for trace in sides)
        partial = any(trace.options.get(key) for trace in sides for key in (*FILTERS, "partial"))
        self._course = DriftTracker(has_ops=has_ops, partial=partial)
        self._tracker = tracker = DumpErrorTracker(actual, golden, self.gauge, self._course)
        self._blame = DumpCauseFinder(
            actual, golden, self.order, tracker.known.__contains__, loose=loose, has_ops=has_ops
        )
        self._unpaired = UnpairedValues(tracker, self._blame, rules)
        self._calls: dict[int, tuple[float, bool]] = {}  # a forward call's error, and whether it is faulty

    def judge(self, advance: Callable[[int], None] = lambda _: None) -> Verdict:
        order = self.order
        findings = self._tracker.findings
        for index, op in enumerate(self.actual.ops):
            if index % 1024 == 1023:
                advance(1024)
            if op.scope.step or op.phase == "backward":
                self._course.trained = True
            if order.settle(index) >= 0 and not self._judge(index, final=False) and order.partner[index] >= 0:
                self._judge(index, final=True)
            if order.partner[index] < 0:
                self._unmatched(op, op.outputs)
        unpaired_entries.close(
            findings, self.actual, self.golden, order, loose=self._loose, forked=self._course.forked
        )
        unpaired_entries.require_figures(findings, self.actual, self._tracker.without_figures)
        stored_results.close(findings.verdict, self.actual, self._rules, self._finding)
        if self.actual.options.get("sorted"):
            unpaired_entries.without_order(findings)
        return findings.verdict

    def links(self, index: int) -> Iterator[tuple[bool, Link]]:
        """The tensors that an entry shares with its partner, and whether each is an output."""
        op = self.actual.ops[index]
        old = self.golden.ops[self.order.partner[index]]
        yield from ((False, link) for link in self._slots.inputs(op, old))
        yield from ((True, link) for link in self._slots.outputs(op, old, self.gauge))

    def _unmatched(self, op: Op, slots: dict[str, int]) -> None:
        for slot, value in slots.items():
            self._tracker.findings.rows.append(
                Row(op, slot, self.actual.values[value], status="not compared")
            )

    def _agree(self, ours: Value, theirs: Value) -> bool:
        difference = self.gauge.difference(ours, theirs, any_shape=True)
        return difference is not None and difference.error <= self._course.upstream(ours)

    def _mend(self, index: int) -> bool:
        """The inputs differ. Whether that was because two like calls had been mistaken for each other."""
        for ours, theirs in self.order.alternatives(index):
            op = self.actual.ops[ours]
            links = self._slots.inputs(op, self.golden.ops[theirs])
            pairs = [(self.actual.values[a], self.golden.values[b]) for _, a, _, b in links]
            if pairs and all(
                a.origin == "blank" or (a.shape == b.shape and self._agree(a, b)) for a, b in pairs
            ):
                self.order.exchange(ours, theirs)
                if ours < index:  # it had been passed over
                    rows = self._tracker.findings.rows
                    rows[:] = [row for row in rows if row.op is not op]
                    self._judge(ours, final=True)
                return True
        if not self.order.alike and Trait.OPTIONAL_IN_DUMPS in traits_of(
            self.actual.ops[index].op
        ):  # each side has its own views
            self.order.link(-1, self.order.partner[index])
            self.order.link(index, -1)
            return True
        return False

    def _judge(self, index: int, *, final: bool) -> bool:
        """False if the entry has been given another partner."""
        op = self.actual.ops[index]
        old = self.golden.ops[self.order.partner[index]]
        known = self._tracker.known
        course = self._course
        faults = self._tracker.findings.faults
        values = self.actual.values
        links = self._slots.inputs(op, old)
        fresh = [
            (slot, ours, theirs, self.gauge.difference(values[ours], self.golden.values[theirs]))
            for slot, ours, _, theirs in links
            if (seen := known.get(ours)) is None or seen.partner != theirs
        ]
        if fresh and not final and op.phase == "forward" and not faults and not course.forked:
            odd = any(d and d.error and d.error > course.upstream(values[ours]) for _, ours, _, d in fresh)
            if odd and self._mend(index):
                return False
        for slot, ours, theirs, difference in fresh:
            self._unpaired.observe(index, f"input.{slot}", ours, theirs, difference)
        given = self._given(op, old, links)
        at_ties = given.error
        if op.phase == "backward":
            call = self._calls.get(-1 if op.forward is None else op.forward)
            at_ties, was_faulty = call or (course.unknown(), bool(faults))
            given = DumpErrorState(-1, max(given.error, at_ties), given.faulty or was_faulty)
            course.gradient = [values[links[0][1]]] if links else course.gradient
        outputs = self._slots.outputs(op, old, self.gauge)
        for slot, ours, _, theirs in outputs:
            if op.kind == "op":
                self._judge_output(index, slot, ours, theirs, given, at_ties)
            else:
                difference = self.gauge.difference(values[ours], self.golden.values[theirs])
                self._unpaired.observe(index, slot, ours, theirs, difference)
        if len(outputs) < len(op.outputs):
            linked = {link[0] for link in outputs}
            self._unmatched(op, {slot: value for slot, value in op.outputs.items() if slot not in linked})
        if op.outputs.keys() != old.outputs.keys() and not faults and not course.forked:
            self._require_outputs(index, op, old)
        if op.phase == "forward":
            wrong = faults and any(known[v].faulty for _, v, _, _ in outputs if v in known)
            self._calls[index] = given.error, given.faulty or bool(wrong)
        return True

    def _given(self, op: Op, old: Op, links: list[Link]) -> DumpErrorState:
        """The inputs, taken together."""
        tracker = self._tracker
        error = 0.0
        faulty = False
        unset = None
        if not (links and len(links) == len(op.inputs) == len(old.inputs) and op.kind == "op"):
            error = self._course.level if links else self._course.unknown()
            faulty = bool(tracker.findings.faults)
        for slot, ours, _, _ in links:
            seen = tracker.known[ours]
            if seen.unset and slot == "0" and Trait.FILLS_IN in traits_of(op.op):
                unset = seen.unset
            elif (
                seen.unset and op.kind == "op" and Trait.OPTIONAL_IN_DUMPS not in traits_of(op.op)
            ):  # so it was read after all
                tracker.report(seen.unset)
                seen = tracker.known[ours] = DumpErrorState(seen.partner, 1.0, True)
            error = max(error, seen.error)
            faulty = faulty or seen.faulty
        return DumpErrorState(-1, error, faulty, unset)

    @cached_property
    def _phases_with_outputs(self) -> set[str]:
        """msprobe's ``data_mode`` can leave out all outputs of a phase."""
        ours, theirs = (
            {op.phase for op in side.ops if op.outputs and op.kind != "gradient"}
            for side in (self.actual, self.golden)
        )
        return ours & theirs

    def _require_outputs(self, index: int, op: Op, old: Op) -> None:
        """Fail an entry that gives None, or nothing, where its partner gives a tensor."""
        if op.kind != "save" and op.phase not in self._phases_with_outputs:
            return
        same_tool = self.order.alike or (op.phase == "backward" and not self._loose)
        if op.kind == "save" or (op.kind == "op" and op.op == old.op and same_tool):
            differs = len(op.outputs) != len(old.outputs)
        elif op.phase == "forward" and not op.collective and (op.kind == "op" or not self._loose):
            # Each tool has its own idea of further results, and of numbers such as that of item().
            values = [
                trace.values[value]
                for trace, side in ((self.actual, op), (self.golden, old))
                for slot, value in side.outputs.items()
                if slot.startswith("out")
            ]
            differs = not (op.outputs and old.outputs) and any(v.shape and v.summary for v in values)
        else:
            differs = False
        if differs:
            slots = sorted(old.outputs.keys() ^ op.outputs.keys())
            side = "the golden" if len(old.outputs) > len(op.outputs) else "this run"
            advice = "; check for frozen weights and detach" if op.phase == "backward" else ""
            self._tracker.report(
                Finding(op, "structure", f"only {side} gives its {slots[-1]}{advice}", position=index)
            )

    def _judge_output(
        self, index: int, slot: str, ours: int, theirs: int, given: DumpErrorState, at_ties: float
    ) -> None:
        op = self.actual.ops[index]
        value = self.actual.values[ours]
        golden = self.golden.values[theirs]
        tracker = self._tracker
        course = self._course
        inherited = given.error
        difference = self.gauge.difference(value, golden, any_shape=self._loose and op.phase == "backward")
        row = Row(op, slot, value, status="not compared", difference=difference, input_error=inherited)
        if difference is None:
            tracker.unmeasured(row, golden)
            tracker.known[ours] = given._replace(partner=theirs)
            tracker.findings.rows.append(row)
            return
        if op.collective:  # the other ranks' inputs are as far off as ours have been
            inherited = row.input_error = max(inherited, course.level)
        eps = max(eps_of(value.dtype), eps_of(golden.dtype))
        row.ruling = stored_op.ruling(
            difference, limits.blind(inherited, eps) if eps else 0.0, stored_op.GAIN
        )
        if (difference.error > row.ruling.limit / 8 or difference.peak) and not given.faulty:
            inputs = tracker.inputs(op)
            coarsest = max([eps, *(eps_of(source.dtype) for source in inputs)])
            row.ruling = stored_op.judge(
                op,
                inputs,
                golden,
                difference,
                inherited=inherited,
                at_ties=at_ties,
                level=course.level,
                eps=coarsest,
            )
        if (
            not row.ruling.passed
            and course.jumped
            and op.phase == "backward"
            and difference.rough
            and inherited
        ):
            row.ruling = stored_op.ruling(difference, row.ruling.limit, row.ruling.rule, math.inf)
        if (rule := self._rules.for_op(op, value.dtype)) is not None:
            course.excused |= not difference.identical
            row.ruling = tracker.apply(rule, row, golden)
        if given.unset and row.ruling and not row.ruling.passed:
            note = f"not compared, as it fills in a tensor that may be uninitialised: {op.op}"
            tracker.findings.note(note)
            tracker.known[ours] = given._replace(partner=theirs)
            tracker.findings.rows.append(row)
            return
        row.status = self._status(index, row, golden, faulty=given.faulty)
        prior = inherited / 2  # each op whose statistics do not show it makes an error less likely
        if at_ties and (op.phase == "backward" or (difference.rough and not eps)):
            course.note_ties(op, value, at_ties)
        if inherited > course.level:  # it is noise, and may be all gone
            prior = min(prior, max(limits.GAIN * difference.error, course.level))
        summed = op.phase == "backward" and len(value.shape) < 2  # it leads nowhere else
        tracker.settle(row, ours, theirs, prior, typical=inherited <= course.level and not summed)

    def _finding(self, row: Row) -> Finding:
        """Name the entry behind a row that the results have shown to matter."""
        index = next(index for index, op in enumerate(self.actual.ops) if op is row.op)
        ours, theirs = next(
            (a, b) for _, (_, a, _, b) in self.links(index) if self.actual.values[a] is row.value
        )
        if row.input_error is None or row.difference is None:
            return self._blame.of_value(index, row.slot, ours, theirs, weight=False)
        old = self.golden.ops[self.order.partner[index]]
        finding = self._blame.of_call(
            index, old, row.slot, row.value, self.golden.values[theirs], row.difference
        )
        finding.input_error = row.input_error
        return finding

    def _status(self, index: int, row: Row, golden: Value, *, faulty: bool) -> Status:
        course = self._course
        difference = row.difference
        discrete = row.value.dtype not in FLOATS
        assert difference is not None
        if row.ruling is None or difference.identical:
            return "passed" if row.ruling else "ignored"
        if faulty:
            return "downstream"
        if row.ruling.passed:
            course.forked |= discrete
            return "passed"
        chosen = difference.mismatch == "shape" or (discrete and (row.input_error or 0.0) >= 1)
        if chosen and (course.forked or course.tie):
            return self._tracker.doubt(row)
        old = self.golden.ops[self.order.partner[index]]
        finding = self._blame.of_call(index, old, row.slot, row.value, golden, difference)
        finding.ruling = row.ruling
        finding.input_error = row.input_error
        return self._tracker.report(finding)


def _recorded_by_us(trace: Trace) -> bool:
    return not trace.options.get("dump") or bool(trace.options.get("exported"))
