"""Trace a value that differs, with no paired op of its own, back to what made it differ."""

from __future__ import annotations

import math

from msgspec import structs

from pytest_msprobe.judge.run.agreement import Agreement
from pytest_msprobe.judge.run.edits import ADDED, CAUSE_OF, OTHER_CALL, REMOVED, Edit, Edits, changes_nothing
from pytest_msprobe.judge.run.error_tracker import ErrorTracker
from pytest_msprobe.judge.run.own_inputs import OwnInputsCheck
from pytest_msprobe.judge.run.rounding import RoundingEstimator
from pytest_msprobe.judge.verdict import Finding
from pytest_msprobe.trace.dtypes import FLOATS
from pytest_msprobe.trace.records import Op, Scope, Trace

WRONG_SUM = "the sum that its gradient goes into is wrong"
LEFT_OVER = "it still holds the gradient of step {}, as it does when zero_grad is missing"


class CauseFinder:
    """Chooses the edit, the wrong op or the input that a difference comes from."""

    def __init__(
        self, tracker: ErrorTracker, rounding: RoundingEstimator, edits: Edits, agreement: Agreement
    ) -> None:
        self._tracker = tracker
        self._rounding = rounding
        self._edits = edits
        self._agreement = agreement
        self._actual = tracker.actual.trace
        self._golden = tracker.golden.trace
        self.misplaced: dict[tuple[int, int], int] = {}  # the first module to return one value for another

    def trace_back(self, at: int, ours: int, theirs: int, edits: list[Edit]) -> list[Edit]:
        """What is to blame for a difference that surfaced at the op or record ``at``."""
        only_moved = all(edit.finding.cause == "structure" for edit in edits)
        if only_moved and (returned := self._other_tensor_returned(ours, theirs)):
            return [Edit(returned)]
        if proven := self.proven(edits):
            return proven
        mine = self._tracker.unmeasured_ancestry(ours)[0]
        if inaccurate := self._first_inaccurate(mine):
            return [Edit(inaccurate)]
        suspects = [edit for edit in edits if edit.effect != 0] or edits
        if not suspects and not self._tracker.standing(ours).excused:
            suspects = self._edits.behind(ours, theirs, keep_idle=True)  # as when max and min choose inputs
        if not suspects:
            return [Edit(self._by_elimination(at, ours, theirs, mine))]
        # The module call that is nearest to the difference. Helpers further up build masks and the like.
        scopes = [edit.finding.op.scope for edit in suspects]
        nearest = self._actual.ops[at].scope if self._actual.ops[at].scope in scopes else scopes[-1]
        return [Edit(suspects[scopes.index(nearest)].finding)]

    def proven(self, edits: list[Edit]) -> list[Edit]:
        """The edits that were tested where they are and matter, in modules that have no untested one."""
        untested: set[Scope] = {edit.finding.op.scope for edit in edits if edit.effect is None}
        tested = [edit for edit in edits if edit.effect and edit.finding.op.scope not in untested]
        return (
            tested
            if not untested
            else [e for e in tested if e.finding.cause == "parameters" or self._has_data(e.finding.op)]
        )

    def hidden_by(self, accepted: list[Edit], edits: list[Edit]) -> list[Edit]:
        """The other forward edits in the module calls of accepted ones, whose error would hide them."""
        scopes = {edit.finding.op.scope for edit in accepted}
        forward = [edit for edit in edits if edit.effect != 0 and edit.finding.op.phase == "forward"]
        return [edit for edit in forward if edit.finding.op.scope in scopes]

    def _other_tensor_returned(self, ours: int, theirs: int) -> Finding | None:
        """A module on the way that has returned a sound tensor, but not the one that the golden's did."""
        mine = self._tracker.unmeasured_ancestry(ours)[1]
        gold = self._tracker.golden.chain(theirs, self._tracker.measured_golden.__contains__)[1]
        # By their summaries, which a tensor shares with its reshaped views.
        now = {id(self._actual.values[value].summary) for value in mine}
        then = {id(self._golden.values[value].summary) for value in gold}
        for (value, other), index in self.misplaced.items():
            if (
                id(self._actual.values[value].summary) in now
                and id(self._golden.values[other].summary) in then
            ):
                detail = "it returns another tensor than in the golden"
                return Finding(self._actual.ops[index], "structure", detail, position=index)
        return None

    def _has_data(self, op: Op) -> bool:
        """Whether it takes floats that were measured, unlike an op that builds a constant."""
        values = self._actual.values
        return any(
            value < len(values) and values[value].dtype in FLOATS and self._tracker.standing(value).measured
            for value in op.inputs.values()
        )

    def _by_elimination(self, at: int, ours: int, theirs: int, mine: list[int]) -> Finding:
        ops = self._actual.ops
        value = self._actual.values[ours]
        if value.origin in CAUSE_OF and not self._tracker.standing(ours).measured:
            return self._edits.outside(at, ours, theirs)
        if value.origin == "python":
            return Finding(
                ops[at], "structure", "Python code that no op shows computes another result", position=at
            )
        if found := self._bad_sum(at, ours, theirs):
            return found
        working = [i for i in mine if not moves_only(ops[i], self._actual)] or mine
        if len(working) == 1:
            return Finding(ops[working[0]], "kernel", "its inputs agree", position=working[0])
        if working:
            last = ops[working[-1]]
            names = ", ".join(dict.fromkeys(ops[i].op for i in working))
            kind = self._actual.modules.get(last.scope.module, last.op)
            module = structs.replace(ops[at], op=kind, scope=last.scope, location=last.location)
            return Finding(
                module, "kernel", f"one of its ops ({names}); level='mix' tells which", position=at
            )
        if (ours, theirs) in self._tracker.paired:
            maker = self._tracker.actual.producer.get(ours, at)
            return Finding(
                ops[maker], "inputs", "the op is sound, but its result breaks the rule", position=maker
            )
        return Finding(ops[at], "structure", "it is another tensor than in the golden", position=at)

    def _bad_sum(self, at: int, ours: int, theirs: int) -> Finding | None:
        """The first derived value on the way, such as a sum of gradients, that differs unlike its parts."""
        mine, gold = self._tracker.stretches(ours, theirs)
        pairs = [(ours, theirs)]
        for index, golden in zip(mine, gold, strict=False):
            op = self._actual.ops[index]
            old = self._golden.ops[golden]
            pairs += [(value, old.inputs[slot]) for slot, value in op.inputs.items() if slot in old.inputs]
        for value, other in pairs:
            derived = self._actual.values[value].parents and not self._tracker.unmeasured_ancestry(value)[0]
            if derived and not self._agreement.assess(value, other).passed:
                return self._bad_parts(at, value, other)
        return None

    def _bad_parts(self, at: int, ours: int, theirs: int) -> Finding:
        parents = self._actual.values[ours].parents
        writer = self._tracker.actual.producer.get(parents[-1], at)
        op = self._actual.ops[writer]
        if len(parents) != len(self._golden.values[theirs].parents):
            if found := self._left_over(at, ours, theirs):
                return found
            return Finding(
                op, "structure", "its result is combined with other tensors than before", position=writer
            )
        for part, golden in zip(parents, self._golden.values[theirs].parents, strict=True):
            outside = self._actual.values[part].origin in CAUSE_OF
            if outside and not self._agreement.assess(part, golden).passed:
                return self._edits.outside(at, part, golden)  # a gradient left from before the check
        if op.phase == "backward":
            return Finding(op, "kernel", WRONG_SUM, position=writer)
        return Finding(op, "kernel", "it wrote outside its output", position=writer)

    def _left_over(self, at: int, ours: int, theirs: int) -> Finding | None:
        """For a gradient that has a part from an earlier step, where the golden's has none."""
        op = self._actual.ops[at]
        earliest = []
        for side, value in ((self._tracker.actual, ours), (self._tracker.golden, theirs)):
            makers = [side.producer[p] for p in side.trace.values[value].parents if p in side.producer]
            earliest.append(min((side.trace.ops[i].scope.step for i in makers), default=op.scope.step))
        if op.kind != "gradient" or not earliest[0] < earliest[1] == op.scope.step:
            return None
        return Finding(op, "training", LEFT_OVER.format(earliest[0]), position=at)

    def _first_inaccurate(self, mine: list[int]) -> Finding | None:
        """The first of these ops that is wrong on its own inputs."""
        for index in mine:
            if (witness := self._rounding.witnesses.get(index)) is None:
                continue
            own = OwnInputsCheck(index, self._actual, witness)
            for slot, value in self._actual.ops[index].outputs.items():
                if (
                    value not in self._rounding.own_errors
                    and (found := own.fault(slot))
                    and own.is_intact(slot)
                ):
                    return found
        return None

    def as_arguments(self, finding: Finding) -> Finding:
        """An op that seems added or removed may be on both sides, with arguments that make it idle on one."""
        if finding.detail not in (ADDED, REMOVED):
            return finding
        op = finding.op
        other = self._golden if finding.detail == ADDED else self._actual
        for twin in other.ops:
            if (twin.name, twin.scope, twin.inputs.keys()) == (op.name, op.scope, op.inputs.keys()):
                new, old = (op, twin) if other is self._golden else (twin, op)
                if changes_nothing(twin, other) and (changes := self._tracker.changes(new, old)[0]):
                    return Finding(new, "arguments", OTHER_CALL, position=finding.position, changes=changes)
        return finding


def moves_only(op: Op, trace: Trace) -> bool:
    """Whether its outputs hold the same numbers as its inputs, as with a transpose or a stack."""

    def size(*indexes: int) -> float:
        summaries = [trace.values[index].summary for index in indexes]
        return float(f"{math.hypot(*(s.norm if s else math.nan for s in summaries)):.6g}")

    inputs = {*map(size, op.inputs.values()), size(*op.inputs.values())}
    return {*map(size, op.outputs.values())} <= inputs
