"""Judge a value that no paired op has made: an input, a weight, a module's result or a gradient."""

from __future__ import annotations

from pytest_msprobe.judge import limits
from pytest_msprobe.judge.codes import Status
from pytest_msprobe.judge.measure import Difference
from pytest_msprobe.judge.op_traits import Trait, traits_of
from pytest_msprobe.judge.rules import RuleBook
from pytest_msprobe.judge.verdict import Row
from pytest_msprobe.tools.stored.dump_judge.blame import DumpCauseFinder
from pytest_msprobe.tools.stored.dump_judge.error_tracker import DumpErrorState, DumpErrorTracker
from pytest_msprobe.trace.dtypes import FLOATS
from pytest_msprobe.trace.records import Value


class UnpairedValues:
    """Judges the values that no paired op has made, by how far the runs have drifted apart."""

    def __init__(self, tracker: DumpErrorTracker, blame: DumpCauseFinder, rules: RuleBook) -> None:
        self._tracker = tracker
        self._blame = blame
        self._rules = rules
        # The golden's value at each place in its latest step, and how far it had moved by then.
        self._history: dict[tuple[str, str], tuple[int, Value, float | None]] = {}
        self._several_steps = len({op.scope.step for op in tracker.actual.ops}) > 1

    def observe(self, index: int, slot: str, ours: int, theirs: int, difference: Difference | None) -> None:
        tracker = self._tracker
        course = self._tracker.course
        op = tracker.actual.ops[index]
        value = tracker.actual.values[ours]
        golden = tracker.golden.values[theirs]
        after_fault = bool(tracker.findings.faults)
        seen = tracker.known.get(ours)
        row = Row(op, slot, value, status="passed", difference=difference)
        given = slot.startswith("input.")
        travelled = (
            self._travel(row, golden) if given and self._several_steps and op.phase == "forward" else None
        )
        if (
            not given
            and op.kind == "module"
            and difference
            and (difference.rough or not difference.identical)
        ):
            course.returned(value)
        if difference is None:
            read = "blank" not in (value.origin, golden.origin)
            row.status = "not compared"
            tracker.unmeasured(row, golden)
            tracker.known[ours] = DumpErrorState(theirs, course.level * read, after_fault and read)
            tracker.findings.rows.append(row)
        elif seen is not None and seen.partner == theirs and not difference.identical:
            row.status = (
                "downstream" if seen.faulty else "not compared" if seen.unset or seen.doubtful else "passed"
            )
            tracker.findings.rows.append(row)
        elif difference.identical or (after_fault and course.trained):
            row.status = "passed" if difference.identical else "downstream"
            tracker.settle(
                row, ours, theirs, course.prior(value) * difference.rough, typical=difference.identical
            )
        else:
            self._judge(index, row, ours, theirs, travelled)

    def _travel(self, row: Row, golden: Value) -> float | None:
        """Entries have the same names in every step, so a weight is found again by its place."""
        place = (row.op.name, row.slot)
        step = row.op.scope.step
        travelled = None
        if (earlier := self._history.get(place)) and earlier[0] < step and earlier[1].shape == golden.shape:
            moved = self._tracker.gauge.by_statistics(earlier[1], golden)
            if moved and not moved.mismatch and (earlier[2] is not None or not earlier[0]):
                travelled = (earlier[2] or 0.0) + moved.error * (step - earlier[0])
        self._history[place] = step, golden, travelled
        return travelled

    def _judge(self, index: int, row: Row, ours: int, theirs: int, travelled: float | None) -> None:
        tracker = self._tracker
        course = self._tracker.course
        op = row.op
        value = row.value
        difference = row.difference
        assert difference is not None
        given = row.slot.startswith("input.")
        weight = given and difference.error > limits.external(value.dtype) and op.phase == "forward"
        # Running statistics look like any other vector, and take up the noise of the bias before them.
        weight = weight and (
            self._blame.is_weight(row.slot, value)
            or (course.trained and Trait.NORM in traits_of(op.op) and len(value.shape) == 1)
        )
        if weight and value.dtype in FLOATS:
            row.ruling = course.of_weight(value, difference, travelled)
            typical = not course.trained or difference.error <= course.upstream(value) / 4
        else:
            sources = (
                [] if given else [tracker.known[v].error for v in op.inputs.values() if v in tracker.known]
            )
            inputs = [] if given else tracker.inputs(op)
            row.ruling = course.of_sight(op, inputs, value, difference, max(sources, default=0.0))
            typical = course.prior(value) <= course.level and (op.phase == "forward" or len(value.shape) > 1)
        if tracker.findings.faults and not weight:
            row.status = "downstream"
        elif not row.ruling.passed and row.slot == "input.0" and Trait.FILLS_IN in traits_of(op.op):
            row.status, finding = (
                "not compared",
                self._blame.of_value(index, row.slot, ours, theirs, weight=False),
            )
            finding.ruling, tracker.known[ours] = row.ruling, DumpErrorState(theirs, 0.0, False, finding)
            tracker.findings.rows.append(row)
            return
        elif not row.ruling.passed:
            row.status = self._explain(index, row, ours, theirs, weight=weight)
            typical = True
        tracker.settle(row, ours, theirs, 0.0 if weight else course.prior(value), typical=typical)

    def _explain(self, index: int, row: Row, ours: int, theirs: int, *, weight: bool) -> Status:
        """The status of a value beyond its limit."""
        tracker = self._tracker
        course = self._tracker.course
        op = row.op
        dtype = row.value.dtype
        assert row.difference is not None
        if row.difference.mismatch != "non-finite" and (course.forked or (course.tie and not weight)):
            return tracker.doubt(row)
        finding = self._blame.of_value(index, row.slot, ours, theirs, weight=weight)
        if rule := self._rules.for_op(finding.op, dtype) or self._rules.for_op(op, dtype):
            row.ruling = tracker.apply(rule, row, tracker.golden.values[theirs])
            if row.ruling is None or row.ruling.passed:
                course.excused = True
                return "passed" if row.ruling else "ignored"
        finding.ruling = row.ruling
        return tracker.report(finding)
