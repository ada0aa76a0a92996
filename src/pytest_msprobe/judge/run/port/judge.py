"""The judge of a port. The two frameworks split a layer into other ops, so values are paired, and not ops.

A value with no counterpart is no fault. One is only if a layer that both sides have ends in another result.
"""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Mapping

from msgspec.structs import replace

from pytest_msprobe.judge.call.flat_replay import FlatReplay
from pytest_msprobe.judge.rules import RuleBook
from pytest_msprobe.judge.run.agreement import UNLIKE
from pytest_msprobe.judge.run.judge import RunJudge
from pytest_msprobe.judge.run.port import dialects
from pytest_msprobe.judge.run.port.blame import PortCauseFinder
from pytest_msprobe.judge.run.port.values import PortErrorTracker, SimilarValues
from pytest_msprobe.judge.verdict import Finding, Row, Verdict
from pytest_msprobe.trace.dtypes import FLOATS
from pytest_msprobe.trace.records import EXTERNAL, Array, Op, Trace
from pytest_msprobe.trace.slots import is_written_slot
from pytest_msprobe.trace.unconsumed import RESULTS, loose_ends


class PortJudge(RunJudge):
    """Judges a run against a golden from the other framework, by pairing values instead of ops."""

    _tracker_type = PortErrorTracker
    _blame_type = PortCauseFinder
    _same_framework = False

    def __init__(self, actual: Trace, golden: Trace, rules: RuleBook, *, any_dtype: bool = False) -> None:
        super().__init__(actual, golden, rules, any_dtype=any_dtype)
        self._lookalikes = SimilarValues(self.tracker)
        self._admitted: set[int] = set()
        self._weights: dict[str, deque[int]] = defaultdict(deque)
        self._their_names: dict[str, str] = {}
        self._records: dict[tuple[int, str], int] = {}
        self._layers: dict[tuple[int, str], list[int]] = defaultdict(list)
        for index, value in enumerate(golden.values):
            if value.name and value.origin != "op":
                self._weights[value.name].append(index)
        for index, op in enumerate(golden.ops):
            if op.kind != "op":
                self._records[op.scope.step, op.name] = index
                self._records.setdefault((op.scope.step, dialects.common(op.name)), index)
            elif op.phase == "forward":
                self._layers[op.scope.step, op.op].append(index)
        self._common = {dialects.common(name): name for name in self._weights}
        self._weighty = {
            name[:end] for name in self._common for end in range(len(name)) if name[end] == "." or not end
        }

    def feed(
        self, index: int, witness: FlatReplay | None = None, arrays: Mapping[int, Array] | None = None
    ) -> None:
        op = self.actual.ops[index]
        tracker = self.tracker
        tracker.arrays = arrays or {}
        tracker.actual.note(index)
        tracker.trained |= op.phase == "backward"
        if op.kind == "op":
            for slot, value in op.inputs.items():
                self._meet_input(index, slot, value)
            tracker.inherit(op, paired=False)
            self.rounding.remember(index, witness)
            wrong = op.phase == "forward" and self._has_other_settings(index, op)
            for slot, value in op.outputs.items():
                self._place(op, slot, value, wrong)
        else:
            self._judge_port_record(index, op)
        tracker.arrays = {}

    def _pair(self, ours: int, theirs: int, phase: str, *, excused: bool = False) -> None:
        standing = self.tracker.standing(ours)
        self.tracker.settle(ours, theirs, replace(standing, excused=standing.excused or excused), phase)
        self.tracker.measured_golden.update(self._lookalikes.copies(theirs))

    def _meet_input(self, index: int, slot: str, ours: int) -> None:
        """An input that no op has made: a weight, the batch, a constant, or a sum of gradients."""
        value = self.actual.values[ours]
        tracker = self.tracker
        if ours in self._admitted or value.origin == "op" or tracker.standing(ours).faulty:
            return
        self._admitted.add(ours)
        name = (
            value.name if value.name in self._weights else self._common.get(dialects.common(value.name), "")
        )
        if value.name and (namesakes := self._weights.get(name)):
            self._their_names[value.name] = name
            self._admit(index, slot, ours, namesakes.popleft() if len(namesakes) > 1 else namesakes[0])
            return
        for external in (True, False) if value.origin in EXTERNAL else (False,):
            theirs = self._lookalikes.nearest(ours, external=external)
            if theirs is not None and self.agreement.pairs(ours, theirs):
                self._their_names[value.name] = self.golden.values[theirs].name
                self._pair(ours, theirs, "")
                return
        if value.origin == "parameter" and not self.findings.faults:
            detail = f"the golden has no weight to pair with {value.name!r}; name one with mapping="
            self.changes.report(Finding(self.actual.ops[index], "parameters", detail, position=index))
            tracker.condemn(ours)

    def _has_other_settings(self, index: int, op: Op) -> bool:
        """An epsilon or a momentum is compared as a number, since its effect may hide behind rounding."""
        tracker = self.tracker
        first = next(iter(op.inputs.values()), None)
        if first not in tracker.partner or not dialects.settings(op, "") or first is None:
            return False
        same = self._lookalikes.copies(tracker.partner[first]) or [tracker.partner[first]]
        namesakes = [self.golden.ops[n] for n in self._layers[op.scope.step, op.op]]
        twins = [
            old
            for old in namesakes
            if next(iter(old.inputs.values()), None) in (*same, tracker.partner[first])
        ]
        changes = [tracker.changes(op, old)[0] for old in twins]
        if not changes or not all(changes) or self._rule(op, self.actual.values[first]):
            return False
        hint = dialects.hint_for_settings(op, changes[0])
        detail = "; ".join(filter(None, ["the golden has other settings", hint]))
        self.changes.report(Finding(op, "arguments", detail, position=index, changes=changes[0]))
        return True

    def _place(self, op: Op, slot: str, ours: int, wrong: bool) -> None:
        tracker = self.tracker
        value = self.actual.values[ours]
        standing = self.tracker.standing(ours)
        if wrong:
            tracker.condemn(ours)
            self.findings.rows.append(Row(op, slot, value, status="failed"))
            return
        theirs = None if standing.faulty else self._lookalikes.nearest(ours, external=False)
        if theirs is None or not self.agreement.pairs(ours, theirs):
            if theirs is None or not self.agreement.rule_accepts(self._rule(op, value), ours, theirs):
                self._unmatched(op, slot)
                return
            self._pair(ours, theirs, op.phase, excused=True)
        ruling = self.agreement.assess(ours, theirs)
        self.findings.rows.append(
            Row(
                op,
                slot,
                value,
                status="passed",
                difference=tracker.difference(ours, theirs),
                ruling=ruling,
                input_error=standing.error,
            )
        )
        self._pair(ours, theirs, op.phase)

    def _record_for(self, op: Op) -> Op | None:
        weight, dot, rest = op.name.partition(".grad") if op.kind == "gradient" else (op.name, "", "")
        for name in (self._their_names.get(weight, weight) + dot + rest, dialects.common(op.name)):
            index = self._records.get((op.scope.step, name))
            if (
                index is not None
                and index not in self.aligner.taken
                and self.golden.ops[index].kind == op.kind
            ):
                self.aligner.taken.add(index)
                return self.golden.ops[index]
        return None

    def _judge_port_record(self, index: int, op: Op) -> None:
        old = self._record_for(op)
        theirs = old.outputs if old else {}
        if (
            not theirs.keys() & op.outputs.keys()
        ):  # one side returns a tuple or a dict, and the other does not
            theirs = dict(zip(op.outputs, theirs.values(), strict=False))
        for slot, value in op.outputs.items():
            if (
                old
                and slot in theirs
                and (op.kind != "module" or self._must_agree(op, old, value, theirs[slot]))
            ):
                self.results.observe(index, slot, value, theirs[slot])
                self.tracker.measured_golden.update(self._lookalikes.copies(theirs[slot]))
            else:
                self._unmatched(op, slot)
        if op.kind in RESULTS and not self.findings.faults and not self.tracker.forked:
            self._require_same_form(index, op, old, theirs)

    def _must_agree(self, op: Op, old: Op, ours: int, theirs: int) -> bool:
        """Modules of one name need not be one layer; and a layer may be given its data in another layout."""
        path = dialects.common(op.scope.module)
        if self.tracker.standing(ours).measured:
            return self.agreement.assess(ours, theirs).passed
        if path not in self._weighty and op.op.lower() != old.op.lower():
            return False
        mine = self.actual.values[ours]
        gold = self.golden.values[theirs]
        if mine.size == gold.size:
            return mine.shape == gold.shape and not self._may_be_permuted(ours, theirs)
        stretches = zip((self.actual, self.golden), self.tracker.stretches(ours, theirs), strict=True)
        return all(
            f"{dialects.common(trace.ops[index].scope.module)}.".startswith(f"{path}.")
            for trace, stretch in stretches
            for index in stretch
        )

    def _may_be_permuted(self, ours: int, theirs: int) -> bool:
        """Two axes of one length can be swapped without a change of shape."""
        mine = self.actual.values[ours]
        gold = self.golden.values[theirs]
        difference = self.tracker.difference(ours, theirs)
        if not (mine.summary and gold.summary and difference) or len({*mine.shape}) == len(mine.shape):
            return False
        return difference.error > UNLIKE and math.isclose(mine.summary.norm, gold.summary.norm, rel_tol=1e-5)

    def _require_same_form(self, index: int, op: Op, old: Op | None, theirs: Mapping[str, int]) -> None:
        """Which arguments get a gradient is a choice of the test's, and not of the model's."""
        detail = ""
        if old is None:
            optional = op.kind == "gradient" and (not op.scope.module and op.name.startswith("input"))
            optional |= op.kind == "state" and all(v in self.tracker.partner for v in op.outputs.values())
            detail = "" if optional or self._is_bookkeeping(op) else f"the golden has no {op.name}"
        elif len(old.outputs) != len(op.outputs) or theirs.keys() != op.outputs.keys():
            detail = f"it has {', '.join(op.outputs)}, and the golden {', '.join(old.outputs)}"
        elif op.kind == "output":
            forms = [
                (self.actual.values[v].shape, self.golden.values[theirs[s]].shape)
                for s, v in op.outputs.items()
            ]
            detail = next(
                (f"its shape is {list(a)}, and the golden's {list(b)}" for a, b in forms if a != b), ""
            )
        if detail:
            self.changes.report(Finding(op, "structure", detail, position=index))

    def _is_bookkeeping(self, op: Op) -> bool:
        """MindSpore's norms keep statistics even where they are told not to use them."""
        unused = dialects.is_statistic(op.name) and dialects.common(op.name) not in self._common
        return op.kind == "state" and (unused or op.name.endswith(("num_batches_tracked", "global_step")))

    def close(self) -> Verdict:
        if not self.findings.faults and not self.tracker.forked:
            self._compare_ends()
        for index, old in enumerate(self.golden.ops):
            if old.kind in RESULTS and index not in self.aligner.taken and not self.findings.faults:
                spare = self._is_bookkeeping(old) or old.name.startswith("input") or ".grad.final" in old.name
                # torch records a changed weight in every later step too.
                spare |= old.kind == "state" and self.tracker.measured_golden >= {*old.outputs.values()}
                if not spare and not self.tracker.forked:
                    self.changes.report(
                        Finding(
                            old,
                            "structure",
                            "the golden has this and the port does not",
                            position=len(self.actual.ops),
                        )
                    )
        if self.golden.options.get("level") == "module":
            self.findings.rows[:] = [
                row for row in self.findings.rows if row.op.kind != "op" or row.status == "failed"
            ]
        self.findings.sort_by_position()
        self.rounding.forget()
        return self.verdict

    def _compare_ends(self) -> None:
        """A loss, or the result of a plain function. Each side's libraries leave unused values too."""
        ours, theirs = (
            [e for e in loose_ends(t) if not e.inner and t.values[e.value].dtype in FLOATS]
            for t in (self.actual, self.golden)
        )
        modelled = any(op.kind == "output" for op in self.golden.ops)
        for golden in theirs:
            then = self.golden.values[golden.value]
            old = self.golden.ops[golden.op]
            if (
                golden.value in self.tracker.measured_golden
                or self.findings.faults
                or is_written_slot(golden.slot)
            ):
                continue
            if modelled and not self._follows_model(golden.value):
                continue
            alike = [
                end
                for end in ours
                if self.actual.values[end.value].size == then.size and not is_written_slot(end.slot)
            ]
            spare = [end for end in alike if not self.tracker.standing(end.value).measured]
            if end := next(reversed(spare or alike), None):
                self.results.observe(end.op, end.slot, end.value, golden.value)
            else:
                self.changes.report(
                    Finding(
                        old,
                        "structure",
                        "the golden has this and the port does not",
                        position=len(self.actual.ops),
                    )
                )

    def _follows_model(self, theirs: int) -> bool:
        """Unlike an optimizer's step counter."""
        roots = self.tracker.golden.chain(theirs, self.tracker.measured_golden.__contains__)[1]
        return any(
            self.golden.values[root].origin == "op" and self.golden.values[root].size > 1 for root in roots
        )
