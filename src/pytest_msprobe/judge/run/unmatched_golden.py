"""Find a counterpart for a value of the golden's at the end of the run, or report that there is none."""

from __future__ import annotations

from collections import defaultdict, deque
from itertools import chain, islice

from pytest_msprobe.judge.reasons import Reason, Why
from pytest_msprobe.judge.rules import result_name
from pytest_msprobe.judge.run.align import WINDOW
from pytest_msprobe.judge.run.judge import RunJudge
from pytest_msprobe.judge.verdict import Finding
from pytest_msprobe.trace.unconsumed import OpOutput


class UnmatchedValues:
    """Holds the run's values that are still free to be matched with one of the golden's."""

    def __init__(self, judge: RunJudge, ends: list[OpOutput]) -> None:
        self._judge = judge
        self.left = dict.fromkeys(ends)
        self._by_shape: dict[tuple[int, ...], deque[OpOutput]] = defaultdict(deque)
        self._by_content: dict[object, list[OpOutput]] = defaultdict(list)
        for end in ends:
            self._by_shape[judge.actual.values[end.value].shape].append(end)
            self._by_content[judge.actual.values[end.value].content].append(end)

    def alike(self, theirs: int) -> list[OpOutput]:
        """Return the next few free values that have the shape of the golden's value."""
        ends = self._by_shape[self._judge.golden.values[theirs].shape]
        while ends and ends[0] not in self.left:
            ends.popleft()
        return list(islice((end for end in ends if end in self.left), WINDOW))

    def agreeing(self, theirs: int) -> OpOutput | None:
        """Return a free value that has the bits of the golden's value, or else one that agrees with it."""
        same = self._by_content.get(self._judge.golden.values[theirs].content or (), [])
        while same and same[0] not in self.left:
            same.pop(0)
        near = (end for end in self.alike(theirs) if self._judge.agreement.can_pair(end.value, theirs))
        return next(chain(same, near), None)

    def take(self, end: OpOutput, theirs: int) -> None:
        """Match a value with the golden's, and judge it as a result."""
        self.left.pop(end, None)
        self._judge.results.observe(end.op, end.slot, end.value, theirs)


def report_missing(judge: RunJudge, end: OpOutput) -> None:
    """Blame a lost result on the first op on the way to it that this run lacks."""
    ops = judge.golden.ops
    tracker = judge.tracker
    op = judge.golden.ops[end.op]
    behind, roots = tracker.golden.ops_behind(end.value, tracker.measured_golden.__contains__)
    for root in sorted(roots & tracker.counterpart.keys()):
        judge.changes.confirm(tracker.state_of(tracker.counterpart[root]).changes)
    producer = tracker.golden.producer.get(end.value)
    if not behind and producer is not None and producer not in judge.aligner.taken:
        behind = [producer]  # It has copied a tensor that this run has too, as into a cache.
    name = op.name if op.kind == "op" else result_name(op, end.slot)
    first = next((i for i in behind if i not in judge.aligner.taken), (behind or [end.op])[-1])
    reason = Reason(Why.RESULT_LOST if first == end.op else Why.RESULT_LOST_WITH_OP, name=name)
    finding = Finding.because(ops[first], "structure", reason, position=len(judge.actual.ops))
    finding.lost_result = op.op if op.kind in ("op", "save") else name
    if not judge.findings.faults:
        judge.changes.report_fault(finding)
