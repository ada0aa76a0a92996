"""Is it the same program? Find the changes that make values differ, and let them travel with those values.

A change is a fault only once it reaches a result. Until then a later op may undo it, or nothing may use it.
"""

from __future__ import annotations

from collections.abc import Iterable

from msgspec.structs import replace

from pytest_msprobe.judge import limits
from pytest_msprobe.judge.codes import Status
from pytest_msprobe.judge.findings import Findings
from pytest_msprobe.judge.limits import NOISE, Ruling
from pytest_msprobe.judge.measure import Difference
from pytest_msprobe.judge.rules import RuleBook
from pytest_msprobe.judge.run.agreement import Agreement, has_vanished
from pytest_msprobe.judge.run.blame import CauseFinder
from pytest_msprobe.judge.run.edits import Edit, call_of
from pytest_msprobe.judge.run.error_tracker import ErrorState, ErrorTracker, merge
from pytest_msprobe.judge.verdict import Finding

_KERNEL_CAUSES = ("kernel", "non-finite", "communication")  # these fail whatever the results are
SUSPECTS_AFTER_FAULT = 256  # once there is a fault the verdict is in, and experiments are slow
_TESTED = "a rerun of the golden's call on this run's tensors"


class Changes:
    """The changes found so far, and the faults that they and wrong kernels have become."""

    def __init__(
        self,
        findings: Findings,
        tracker: ErrorTracker,
        agreement: Agreement,
        blame: CauseFinder,
        rules: RuleBook,
    ) -> None:
        self._findings = findings
        self._tracker = tracker
        self._rules = rules
        self._agreement = agreement
        self._blame = blame
        self._actual = tracker.actual.trace
        self.found: list[Edit] = []  # an ErrorState refers to them by position
        self.rewrites: list[Finding] = []  # and to these, which have changed only the rounding
        self.untested: dict[str, None] = {}  # ops that changed behind another change, to unknown effect
        self._numbers: dict[tuple[str, int], int] = {}
        self._late_suspects = 0

    def report(self, finding: Finding) -> Status:
        """Make it a fault, unless its forward call has been blamed already. Returns the value's status."""
        return self._findings.blame_once(finding, key=call_of(finding)[0])

    def confirm(self, numbers: Iterable[int]) -> Status:
        """Make faults of changes that have reached a result. Returns the status of that result."""
        statuses = [self.report(self.found[number].finding) for number in sorted(numbers)]
        return "failed" if "failed" in statuses else "downstream"

    def charge(self, edit: Edit, standing: ErrorState) -> tuple[Status, ErrorState]:
        """A wrong kernel is a fault at once. Anything else is a change, which may yet do no harm."""
        if edit.finding.cause in _KERNEL_CAUSES or not self._agreement.compares_ops:
            return self.report(edit.finding), replace(standing, faulty=True)
        return "failed", replace(standing, changes=standing.changes | {self._number(edit)})

    def suspend(self, edit: Edit) -> int:
        """Let a wrong op with no partner travel as a change does: the golden's ops may be just as wrong."""
        return self._number(edit)

    def _number(self, edit: Edit) -> int:
        number = self._numbers.setdefault(call_of(edit.finding), len(self.found))
        if number == len(self.found):
            self.found.append(edit)
        return number

    def has_seen_enough(self, cost: int = 1) -> bool:
        """Whether to stop examining suspects. Tracing a value back costs more than a look at one op."""
        if self._findings.faults:
            self._late_suspects += cost
        return self._late_suspects > SUSPECTS_AFTER_FAULT

    def meet(
        self, at: int, ours: int, theirs: int, counted: Difference | None = None, *, is_result: bool = False
    ) -> tuple[Status, Ruling | None]:
        """Judge two values that stand in the same place, by all that lies between them and measured ones.

        ``counted`` is their difference in the positions that count, if some do not.
        """
        tracker = self._tracker
        agreement = self._agreement
        op = self._actual.ops[at]
        standing = tracker.standing(ours)
        difference = tracker.difference(ours, theirs)
        if difference is None or (standing.faulty and not difference.identical):
            tracker.settle(ours, theirs, standing, op.phase)
            return "downstream" if difference else tracker.unmeasured_status, None
        if not standing.measured:
            tracker.link(ours, theirs)
        edits = agreement.edits(ours, theirs)
        ruling = agreement.assess(ours, theirs, experiment=False)
        # An experiment is of no use where values are known to differ, and have not come closer.
        known_to_differ = standing.changes and (counted or difference).error > standing.error / 2
        known_to_differ = known_to_differ or (standing.padded and op.kind == "op")
        if not ruling.passed and (is_result or not known_to_differ):
            if not standing.changes and self.has_seen_enough(8):
                tracker.settle(ours, theirs, replace(standing, faulty=True), op.phase)
                return "not compared", None
            ruling = agreement.assess(ours, theirs, counted=counted)
        if counted and ruling.passed and difference.error > ruling.limit:
            return self._differ_in_padding(at, ours, theirs, ruling, counted, edits), ruling
        made_up_for = bool(edits) and ruling.passed and standing.error > 2 * ruling.limit
        undone = bool(standing.changes) and ruling.limit < NOISE / 2
        undone = undone and (made_up_for or has_vanished(standing.error, ruling))
        if undone:
            edits = edits or [self.found[min(standing.changes)]]  # from here on it counts as a rewrite
            standing = replace(standing, changes=frozenset())
        elif not ruling.passed or agreement.hidden_edit(ours, theirs, ruling):
            if standing.padded and not (is_result or counted):
                return "not compared", None
            return self.differ(at, ours, theirs, ruling, edits), ruling
        in_doubt = agreement.compares_ops and (standing.unpaired or edits or undone) and not is_result
        if in_doubt and op.phase == "forward" and not agreement.is_conclusive(ours, ruling):
            return "not compared", ruling  # the ops that take it will tell
        if edits and not standing.changes:
            standing = replace(standing, rewrite=len(self.rewrites))
            self.rewrites.append(edits[0].finding)
        if not counted:
            standing = replace(standing, padded=frozenset())
        tracker.settle(ours, theirs, standing, op.phase, counted if standing.padded else None)
        return "downstream" if standing.changes else status_of(ruling), ruling

    def _differ_in_padding(
        self, at: int, ours: int, theirs: int, ruling: Ruling, counted: Difference, edits: list[Edit]
    ) -> Status:
        """Set aside the changes behind values that differ only in positions that do not count."""
        standing = self._tracker.standing(ours)
        changes = standing.changes | standing.padded
        hidden = self._agreement.hidden_edit(ours, theirs, ruling)
        if hidden and (changes or not has_vanished(self._tracker.error(ours, theirs), ruling)):
            return self.differ(at, ours, theirs, ruling, [hidden])
        changes = changes or frozenset(map(self._number, self._blame.trace_back(at, ours, theirs, edits)))
        standing = replace(standing, changes=frozenset(), padded=changes)
        self._tracker.settle(ours, theirs, standing, "forward", counted)
        return status_of(ruling)

    def differ(self, at: int, ours: int, theirs: int, ruling: Ruling, edits: list[Edit]) -> Status:
        """Find what makes two values differ, and let that travel with them. Returns their status."""
        tracker = self._tracker
        seen_at = self._actual.ops[at]
        value = self._actual.values[ours]
        standing = tracker.standing(ours)
        # Its sources may have been found to differ since it was computed, as a module's other outputs are.
        sources = merge(map(tracker.standing, tracker.unmeasured_ancestry(ours)[1]))
        standing = replace(standing, changes=standing.changes | sources.changes)
        after_a_tie = standing.diverged or (tracker.forked and (standing.excused or value.origin == "python"))
        if standing.padded and not edits:
            standing = replace(standing, changes=standing.changes | standing.padded)
        if standing.changes or (after_a_tie and not edits):
            # The values cannot tell what an edit does here, so it must have been tested where it is.
            blamed = self._blame.proven(edits)
            self.untested |= {edit.finding.op.name: None for edit in edits if edit.effect is None}
        else:
            blamed = self._blame.trace_back(at, ours, theirs, edits)
        accepted = [edit for edit in blamed if self._is_accepted(edit, ours, theirs)]
        if accepted:
            is_change = accepted[0].finding.cause not in _KERNEL_CAUSES
            standing = replace(standing, obscured=standing.obscured or is_change)
            hidden = [edit for edit in self._blame.hidden_by(accepted, edits) if edit not in blamed]
            blamed = [edit for edit in blamed + hidden if not self._is_accepted(edit, ours, theirs)]
        status: Status = "passed"
        if standing.changes:
            status = "downstream"
        elif after_a_tie:
            status = "not compared"
        for edit in blamed:
            finding = edit.finding = self._blame.as_arguments(edit.finding)
            if finding.op.name != seen_at.name and seen_at.kind != "op":
                finding.detail += f"; seen at {seen_at.name}"
            tested = Ruling(
                passed=False, error=edit.effect or ruling.error, limit=limits.NEGLIGIBLE, rule=_TESTED
            )
            finding.ruling = finding.ruling or (tested if ruling.passed else ruling)
            finding.value = finding.value or value
            finding.golden = finding.golden or tracker.golden.trace.values[theirs]
            status, standing = self.charge(edit, standing)
        if standing.changes:
            self._settle_doubts(ours, standing.changes)
        tracker.settle(
            ours, theirs, replace(standing, excused=standing.excused or not standing.wrong), seen_at.phase
        )
        return status

    def _settle_doubts(self, ours: int, changes: frozenset[int]) -> None:
        """Values on the way that seemed to agree, but had outliers, are now known to differ."""
        tracker = self._tracker
        for index in tracker.unmeasured_ancestry(ours)[0]:
            for value in self._actual.ops[index].outputs.values():
                standing = tracker.standing(value)
                in_doubt = value != ours and value in tracker.partner and not standing.measured
                if in_doubt and (standing.changes or standing.unpaired) and not standing.padded:
                    tracker.settle(value, tracker.partner[value], replace(standing, changes=changes))

    def _is_accepted(self, edit: Edit, ours: int, theirs: int) -> bool:
        """Whether a rule accepts it. One that accepts a changed call accepts its gradient too."""
        call = call_of(edit.finding)
        accepted = self._agreement.accepted
        if call in accepted and edit.finding.cause not in _KERNEL_CAUSES:
            return True
        rule = self._rules.for_op(edit.finding.op, self._actual.values[ours].dtype)
        if self._agreement.rule_accepts(rule, ours, theirs):
            accepted.add(call)
            self._tracker.ruled = True
            return True
        return False


def status_of(ruling: Ruling) -> Status:
    """A value whose limit is near its own size was not compared, though it is within that limit."""
    return "not compared" if ruling.limit >= NOISE and ruling.error > 0 else "passed"
