"""Did the results change? Judge values where they surface: what modules return, gradients and state."""

from __future__ import annotations

from collections.abc import Callable

from msgspec.structs import replace

from pytest_msprobe.judge import limits
from pytest_msprobe.judge.codes import Status
from pytest_msprobe.judge.findings import Findings
from pytest_msprobe.judge.limits import NOISE, Ruling
from pytest_msprobe.judge.rules import Rule, RuleBook
from pytest_msprobe.judge.run.agreement import UNLIKE, Agreement
from pytest_msprobe.judge.run.changes import Changes
from pytest_msprobe.judge.run.edits import Edit, call_of
from pytest_msprobe.judge.run.error_tracker import ErrorTracker
from pytest_msprobe.judge.verdict import Finding, Row
from pytest_msprobe.trace.dtypes import EPS32, FLOATS
from pytest_msprobe.trace.records import Op, Value
from pytest_msprobe.trace.unconsumed import RESULTS, is_cache, is_step_of_method, source_of

_CEILING = "the ceiling on a model's outputs"


class ResultJudge:
    """Judges results, and makes faults of the changes that reach them."""

    def __init__(
        self,
        findings: Findings,
        tracker: ErrorTracker,
        agreement: Agreement,
        changes: Changes,
        rules: RuleBook,
        counts: Callable[[str], bool],
    ) -> None:
        """``counts`` says whether the user has chosen a slot of what the model returns."""
        self._findings = findings
        self._tracker = tracker
        self._agreement = agreement
        self._changes = changes
        self._rules = rules
        self._counts = counts
        self._actual = tracker.actual.trace
        self._golden = tracker.golden.trace
        self.furthest = 0.0, ""  # the error and name of the output that is excused from the ceiling the most

    def is_waived(self, op: Op, slot: str, value: Value) -> bool:
        """Whether the user has said that this value does not count."""
        rule = self._rules.for_result(op, slot, value.dtype)
        return (op.kind == "output" and not self._counts(slot)) or bool(rule and rule.ignores)

    def observe(
        self, index: int, slot: str, ours: int, theirs: int, counted: tuple[int, int] | None = None
    ) -> None:
        """Judge a slot of a record, or the output of an op that nothing consumes.

        ``counted`` holds the same two values with zeros in the positions that do not count.
        """
        tracker = self._tracker
        op = self._actual.ops[index]
        value = self._actual.values[ours]
        if value.origin == "python":
            ours, theirs = self._sources(ours, theirs)
        compared = counted or (ours, theirs)
        difference = tracker.difference(*compared)
        rule = self._rule(op, slot, ours)
        is_result = self._is_result(op, slot, ours, theirs, counted)
        waived = self.is_waived(op, slot, value)
        status: Status
        if waived and op.kind in RESULTS:
            status = "ignored"
            ruling = None
        elif difference and rule and not waived and not tracker.standing(ours).faulty:
            ruling = self._agreement.assess_by_rule(rule, *compared, difference)
            status = self._judge_by_rule(index, ours, theirs, ruling)
        else:
            status, ruling = self._changes.meet(
                index, ours, theirs, counted and difference, is_result=is_result
            )
            if is_result and ruling and difference and not difference.identical:
                status = self._judge_result(index, ours, status, ruling)
            if status == "passed" and waived:
                status = "ignored"
        self._findings.rows.append(Row(op, slot, value, status=status, difference=difference, ruling=ruling))

    def _is_result(self, op: Op, slot: str, ours: int, theirs: int, counted: tuple[int, int] | None) -> bool:
        """Whether a difference here is final. Elsewhere it matters only if a later result differs."""
        if op.kind == "output" and is_cache(slot) and self._tracker.standing(ours).padded and not counted:
            return False  # it differs in its padding, and one side has not told where that is
        if is_step_of_method(op):  # the method may ask for fewer logits, or keep its cache in another way
            same_form = self._actual.values[ours].describe() == self._golden.values[theirs].describe()
            return same_form and not is_cache(slot)
        return op.kind != "module"

    def _sources(self, ours: int, theirs: int) -> tuple[int, int]:
        """The tensors that two Python results were read from, if both were. Those have a history."""
        difference = self._tracker.difference(ours, theirs)
        if difference is None or difference.identical or difference.mismatch:
            return ours, theirs
        mine = source_of(self._actual, ours)
        gold = source_of(self._golden, theirs)
        if mine is None or gold is None or self._tracker.error(mine, gold) < difference.error / 4:
            return ours, theirs
        return mine, gold

    def _rule(self, op: Op, slot: str, ours: int) -> Rule | None:
        standing = self._tracker.standing(ours)
        rule = self._rules.for_result(op, slot, self._actual.values[ours].dtype)
        if rule is None or "op" in rule.selectors:
            return rule
        if standing.changes:  # a rule for one module does not accept what has come into it
            return None if "module" in rule.selectors else rule
        return None if standing.measured else rule  # otherwise its op has answered to the rule already

    def _judge_by_rule(self, index: int, ours: int, theirs: int, ruling: Ruling) -> Status:
        tracker = self._tracker
        agreement = self._agreement
        standing = tracker.standing(ours)
        edits = agreement.edits(ours, theirs)
        if ruling.passed:
            if not agreement.assess(ours, theirs).passed:
                tracker.ruled = True
                standing = replace(standing, excused=True, obscured=standing.obscured or bool(edits))
                agreement.accepted.update(call_of(edit.finding) for edit in edits)
            tracker.settle(ours, theirs, standing, self._actual.ops[index].phase)
            return "passed"
        status = self._changes.differ(index, ours, theirs, ruling, edits)
        changes = tracker.standing(ours).changes
        return self._changes.confirm(changes) if changes else status

    def _judge_result(self, index: int, ours: int, status: Status, ruling: Ruling) -> Status:
        op = self._actual.ops[index]
        standing = self._tracker.standing(ours)
        if standing.changes:
            edits = [self._changes.found[number] for number in standing.changes]
            refactor = all(_may_be_refactor(edit, standing.eps) for edit in edits)
            if refactor and ruling.passed and ruling.limit < NOISE and not standing.obscured:
                return "passed"
            return self._changes.confirm(standing.changes)
        if op.phase == "forward" and not standing.faulty:
            return self._judge_growth(index, ours, ruling.error) or status
        return status

    def _judge_growth(self, index: int, ours: int, error: float) -> Status | None:
        """Fail an output whose error has grown too large, though each op accounts for its part."""
        op = self._actual.ops[index]
        value = self._actual.values[ours]
        standing = self._tracker.standing(ours)
        ceiling = limits.ceiling(standing.eps) if value.dtype in FLOATS else 0.0
        if standing.rewrite is not None and not self._tracker.trained and not self._tracker.ruled:
            # A changed program has more to prove, and no near tie excuses it. But one number among many
            # that a block computes may lie near zero by chance.
            ceiling = max(ceiling / 4, UNLIKE if op.kind == "op" and ceiling and value.size == 1 else 0.0)
            if error <= ceiling:
                return None
            finding = self._changes.rewrites[standing.rewrite]
            detail = f"{finding.detail}; it changes only the rounding there, but that has grown by {op.name}"
            ruling = Ruling(passed=False, error=error, limit=ceiling, rule=_CEILING)
            return self._changes.report(
                Finding(
                    finding.op, finding.cause, detail, position=finding.position, value=value, ruling=ruling
                )
            )
        if op.kind != "output" or not 0 < ceiling < error:
            return None
        if standing.excused:
            self.furthest = max(self.furthest, (error, op.name))
            return None
        if any(finding.cause == "drift" for finding in self._findings.faults):
            return "downstream"
        growth = [
            (row.difference.error - row.input_error, row.op)
            for row in self._findings.rows
            if row.difference and row.op.phase == "forward" and row.input_error is not None
        ]
        worst = max(growth, key=lambda step: step[0])[1] if growth else op
        detail = f"no op fails alone, yet the error has grown too large by {op.name}; this op added the most"
        ruling = Ruling(passed=False, error=error, limit=ceiling, rule=_CEILING)
        return self._changes.report(
            Finding(worst, "drift", detail, position=index, value=value, ruling=ruling)
        )


def _may_be_refactor(edit: Edit, eps: float) -> bool:
    """Whether a result that agrees clears an edit. It clears no setting that is known to matter."""
    if edit.effect:  # coarse rounding could hide what it is known to do
        return edit.finding.cause == "structure" and eps <= EPS32
    return edit.finding.cause in ("structure", "arguments")
