"""Judge the results that have found no counterpart by the end of the run."""

from __future__ import annotations

from functools import cached_property
from pathlib import Path

from pytest_msprobe.errors import first_few
from pytest_msprobe.judge.rules import result_name
from pytest_msprobe.judge.run.error_tracker import Dataflow
from pytest_msprobe.judge.run.judge import RunJudge
from pytest_msprobe.judge.run.unconsumed_results import UnconsumedResults
from pytest_msprobe.judge.run.unmatched_golden import UnmatchedValues, report_missing
from pytest_msprobe.judge.verdict import Finding
from pytest_msprobe.trace.records import VERSION, Op, Trace
from pytest_msprobe.trace.slots import forward_slot
from pytest_msprobe.trace.unconsumed import End, is_cache, is_step_of_method, loose_ends, results, taken_up


class UnmatchedResults:
    """Judges the records of results that only the run, or only the golden, has."""

    def __init__(self, judge: RunJudge, root: Path | None) -> None:
        self._judge = judge
        self._loose_ends = UnconsumedResults(judge, root)
        self.notes: list[str] = []
        self._actual = judge.actual
        self._golden = judge.golden
        self._tracker = judge.tracker
        self._is_old = judge.golden.version < VERSION

    def judge(self) -> None:
        """Match what is left by content, and then judge what only one side has."""
        judge = self._judge
        met = set(self._judge.met.values())
        ours = UnmatchedValues(judge, [end for end in results(self._actual) if end[:2] not in judge.met])
        lost = []
        ends = loose_ends(self._golden)
        for end in results(self._golden):
            op = self._golden.ops[end.op]
            value = self._golden.values[end.value]
            if judge.results.is_waived(op, end.slot, value):
                continue
            is_part = op.kind == "output" and op.scope.module and not op.name.endswith(self._methods)
            is_part = is_part or (op.kind == "output" and self._loose_ends.may_be_compiled(end))
            if is_part and end.op not in self._results_of_both:
                if end.value not in self._used:  # a part of a model, called by itself
                    ends.append(end)
            elif end[:2] not in met and not (end.op in self._steps and self._may_vary(end)):
                if (match := ours.agreeing(end.value)) and self._actual.ops[match.op].kind == op.kind:
                    ours.take(match, end.value)
                else:
                    lost.append(end)
        if not judge.rewritten:  # a compared function has returned all that counts
            self._loose_ends.compare(ends, ours)
        added = [end for end in ours.left if not is_step_of_method(self._actual.ops[end.op])]
        if self._tracker.forked:  # after a near tie, other modules may be called, and more or less often
            lost = [end for end in lost if end.op in judge.aligner.taken]
            added = []
        self._judge_lost(lost)
        self._judge_added(added, ends)

    def _unchanged_gradient(self, record: Op, trace: Trace) -> int | None:
        """For the record of a gradient that only one side changed later: the other side's, as it arrived."""
        if not record.name.partition("#")[0].endswith(".grad.final"):
            return None
        key = record.name.partition(".final")[0], record.scope.step
        return self._gradients[trace is self._golden].get(key)

    @cached_property
    def _gradients(self) -> list[dict[tuple[str, int], int]]:
        """The last gradient of each leaf and step, in the run and in the golden."""
        return [
            {
                (op.name.partition("#")[0], op.scope.step): op.outputs["grad"]
                for op in trace.ops
                if op.kind == "gradient" and "grad" in op.outputs
            }
            for trace in (self._actual, self._golden)
        ]

    @cached_property
    def _results_of_both(self) -> set[int]:
        pairs = self._judge.aligner.partner.items()
        return {theirs for ours, theirs in pairs if self._actual.ops[ours].kind == "output"}

    @cached_property
    def _without_cache(self) -> set[int]:
        """The golden's outputs for which the run returns no cache at all. A part of one must not be lost."""
        pairs = ((self._actual.ops[ours], theirs) for ours, theirs in self._judge.aligner.partner.items())
        return {theirs for op, theirs in pairs if op.kind == "output" and not any(map(is_cache, op.outputs))}

    @cached_property
    def _steps(self) -> set[int]:
        """The golden's records of the calls that a method of the model has made."""
        pairs = self._judge.aligner.partner.items()
        paired = {theirs for ours, theirs in pairs if is_step_of_method(self._actual.ops[ours])}
        return paired | {index for index, op in enumerate(self._golden.ops) if is_step_of_method(op)}

    def _may_vary(self, end: End) -> bool:
        """A method need not ask the model for what it does not use. It may make fewer calls, too."""
        return end.op in self._judge.aligner.taken or not self._is_old

    @cached_property
    def _methods(self) -> tuple[str, ...]:
        names = (op for op in self._golden.ops if op.kind == "output")
        return tuple({op.name for op in names if not op.name.startswith(f"{op.scope.module}.output")})

    @cached_property
    def _used(self) -> set[int]:
        return taken_up(self._golden)

    def _judge_lost(self, lost: list[End]) -> None:
        noted = []
        for end in lost:
            op = self._golden.ops[end.op]
            value = self._golden.values[end.value]
            hidden = any(part.startswith("_") for part in f"{op.name}.{end.slot}".split("."))
            if (
                (is_cache(end.slot) and end.op in self._without_cache and self._is_still_computed(end.value))
                or (hidden and (op.kind == "output" or op.op == "attribute"))
                or (op.op == "written" and value.size == 1 and self._is_still_computed(end.value))
                or _is_inner_gradient(self._tracker.golden, end)
            ):
                noted.append(result_name(op, end.slot))
                continue
            mine = self._unchanged_gradient(op, self._actual)
            if mine is None or not self._judge.agreement.pairs(mine, end.value):
                report_missing(self._judge, end)
        if noted:
            self.notes.append(f"only the golden has {first_few(list(dict.fromkeys(noted)))}")

    def _is_still_computed(self, theirs: int) -> bool:
        summary = self._golden.values[theirs].summary
        return summary is not None and summary.digest in self._computed

    @cached_property
    def _computed(self) -> set[str]:
        values = [*self._actual.values, *(self._golden.values[v] for v in self._tracker.counterpart)]
        return {value.summary.digest for value in values if value.summary}

    def _judge_added(self, added: list[End], ends: list[End]) -> None:
        """A new output does no harm. A new gradient, state or saved value cannot pass uncompared."""
        tracker = self._tracker
        noted = []
        unrecorded = [end for end in ends if end.value not in tracker.measured_golden]
        for end in added:
            op = self._actual.ops[end.op]
            value = self._actual.values[end.value]
            if self._judge.results.is_waived(op, end.slot, value) or _is_inner_gradient(tracker.actual, end):
                continue
            is_new = op.kind == "output" or op.op in ("attribute", "written")
            if self._is_old and is_new:
                self._loose_ends.compare_unrecorded(end, unrecorded)
            elif op.kind == "output" or op.op == "attribute" or (op.op == "written" and value.size == 1):
                noted.append(result_name(op, end.slot))
            elif (theirs := self._unchanged_gradient(op, self._golden)) is not None:
                self._judge.results.observe(end.op, end.slot, end.value, theirs)
            elif op.kind == "gradient" and self._golden.version < 4 and not self._golden_has_leaf(op.name):
                noted.append(op.name)
            elif not self._judge.findings.faults:
                stretch = tracker.unmeasured_ancestry(end.value)[0]
                first = next((i for i in stretch if i not in self._judge.aligner.partner), end.op)
                detail = f"the golden has no {op.name}"
                self._judge.changes.report(
                    Finding(self._actual.ops[first], "structure", detail, position=first)
                )
        if noted:
            self.notes.append(f"only this run has {first_few(list(dict.fromkeys(noted)))}")

    def _golden_has_leaf(self, gradient: str) -> bool:
        """At the kernel level, older goldens lack the gradient of a tensor that no kernel was given."""
        if self._golden.options.get("level") != "kernel":
            return True
        return any(value.name == gradient.rpartition(".grad")[0] for value in self._golden.values)


def _is_inner_gradient(graph: Dataflow, end: End) -> bool:
    """Whether it is the gradient of a leaf that the model has made for itself, as checkpointing needs one."""
    trace = graph.trace
    record = graph.trace.ops[end.op]
    if record.kind != "gradient" or record.scope.module or not record.name.rpartition(".grad")[0]:
        return False
    parts = {end.value, *trace.values[end.value].parents}
    for op in reversed(trace.ops[: end.op]):
        if op.kind != "op" or op.phase != "backward":
            continue
        for slot, value in op.outputs.items():
            if value in parts and (leaf := op.inputs.get(forward_slot(slot))) is not None:
                maker = graph.producer.get(leaf)
                return maker is not None and trace.ops[maker].scope.call >= 0
    return False
