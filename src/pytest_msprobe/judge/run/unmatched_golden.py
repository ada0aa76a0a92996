"""Find a counterpart for a value of the golden's at the end of the run, or report that there is none."""

from __future__ import annotations

from collections import defaultdict, deque
from itertools import chain, islice

from pytest_msprobe.judge.rules import result_name
from pytest_msprobe.judge.run.align import WINDOW
from pytest_msprobe.judge.run.judge import RunJudge
from pytest_msprobe.judge.verdict import Finding
from pytest_msprobe.trace.unconsumed import End


class UnmatchedValues:
    """The run's values that are still free to be matched with one of the golden's."""

    def __init__(self, judge: RunJudge, ends: list[End]) -> None:
        self._judge = judge
        self.left = dict.fromkeys(ends)
        self._by_shape: dict[tuple[int, ...], deque[End]] = defaultdict(deque)
        self._by_content: dict[object, list[End]] = defaultdict(list)
        for end in ends:
            self._by_shape[judge.actual.values[end.value].shape].append(end)
            self._by_content[judge.actual.values[end.value].content].append(end)

    def alike(self, theirs: int) -> list[End]:
        """The next few of the same shape."""
        ends = self._by_shape[self._judge.golden.values[theirs].shape]
        while ends and ends[0] not in self.left:
            ends.popleft()
        return list(islice((end for end in ends if end in self.left), WINDOW))

    def agreeing(self, theirs: int) -> End | None:
        same = self._by_content.get(self._judge.golden.values[theirs].content or (), [])
        while same and same[0] not in self.left:
            same.pop(0)
        near = (end for end in self.alike(theirs) if self._judge.agreement.pairs(end.value, theirs))
        return next(chain(same, near), None)

    def take(self, end: End, theirs: int) -> None:
        self.left.pop(end, None)
        self._judge.results.observe(end.op, end.slot, end.value, theirs)


def report_missing(judge: RunJudge, end: End) -> None:
    """Blame what is missing on the first op on the way to it that this run lacks."""
    ops = judge.golden.ops
    tracker = judge.tracker
    op = judge.golden.ops[end.op]
    stretch, roots = tracker.golden.chain(end.value, tracker.measured_golden.__contains__)
    for root in sorted(roots & tracker.counterpart.keys()):
        judge.changes.confirm(tracker.standing(tracker.counterpart[root]).changes)
    maker = tracker.golden.producer.get(end.value)
    if not stretch and maker is not None and maker not in judge.aligner.taken:
        stretch = [maker]  # it copied a tensor that this run has too, as into a cache
    name = op.name if op.kind == "op" else result_name(op, end.slot)
    first = next((i for i in stretch if i not in judge.aligner.taken), (stretch or [end.op])[-1])
    detail = f"this run lacks {name}, which came from this op in the golden"
    if first == end.op:
        detail = f"the golden has {name} and this run does not"
    finding = Finding(ops[first], "structure", detail, position=len(judge.actual.ops))
    finding.lost = op.op if op.kind in ("op", "save") else name
    if not judge.findings.faults:
        judge.changes.report(finding)
