"""Judge what only one of two dumps has: whole entries, or the statistics of a tensor."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from pytest_msprobe.judge.findings import Findings
from pytest_msprobe.judge.run.closing import list_op_names, note_on_wide_limits
from pytest_msprobe.judge.verdict import Finding, Row
from pytest_msprobe.store.msprobe.names import parameter_of
from pytest_msprobe.tools.stored.dump_judge.pairing import EntryPairing, is_optional
from pytest_msprobe.tools.stored.stored_results import content_key, result_test
from pytest_msprobe.trace.records import Op, Trace

# A pass must stand for most of the run. So it fails if more than this share of its tensors or entries could
# not be compared, as when the two sides were dumped with another ``list`` or ``scope``.
_MOST_UNCOMPARED = 0.1
# Two tools, or two releases of one, record other calls of the same run, so more may be left over.
_MOST_UNCOMPARED_ACROSS_RELEASES = 0.5
# A short dump would reach those shares with a stray call or two, such as a norm that was only logged.
_STRAY_ENTRIES = 2


def judge_unpaired_entries(
    findings: Findings, actual: Trace, golden: Trace, pairing: EntryPairing, *, diverged_at_tie: bool
) -> None:
    """Fail the run for entries that only one side has, or list them in a note if they are harmless."""
    unpaired = _UnpairedEntries(actual, golden, pairing)
    added = [actual.ops[index] for index in unpaired.added]
    removed = [golden.ops[index] for index in unpaired.removed]
    for op in removed:
        for slot, value in op.outputs.items():
            findings.rows.append(Row(op, slot, golden.values[value], status="missing"))
    if not findings.faults and not diverged_at_tie and (fault := unpaired.first_fault()):
        findings.blame(fault)
    findings.sort_by_position()
    if findings.faults:
        return
    for side, ops in (("this run", added), ("the golden", removed)):
        if significant := [op for op in ops if _is_significant(op)]:
            findings.notes.append(f"not compared, as only {side} has them: {list_op_names(significant)}")
    findings.notes += note_on_wide_limits(findings.rows)


def require_statistics(findings: Findings, actual: Trace, rows: list[Row]) -> None:
    """Fail the run if these rows, which have statistics on one side only, are many or include a result."""
    if findings.faults or not rows or not findings.verdict.compared:
        return
    many = len(rows) > _MOST_UNCOMPARED * findings.verdict.compared
    is_result = result_test(actual)
    if row := next((row for row in rows if many or is_result(row)), None):
        detail = f"only one side has figures for its {row.slot}, so it cannot be compared; dump again"
        findings.blame(Finding(row.op, "structure", detail, position=len(actual.ops)))
    else:
        findings.notes.append(
            f"not compared, as one side has no figures: {list_op_names(row.op for row in rows)}"
        )


def rank_without_order(findings: Findings) -> None:
    """For a dump whose keys were sorted, put first the ops that are wrong on the same inputs.

    Those are at fault in whatever order the entries ran.
    """
    findings.faults.sort(key=lambda finding: finding.input_error is None)
    if findings.faults and findings.faults[0].input_error is None:
        first = findings.faults[0]
        first.detail += "; the dump's keys were sorted, so which entry differs first cannot be known"


class _Side(NamedTuple):
    """The run or the golden, as the search for gaps sees it."""

    trace: Trace
    partners: list[int]
    unpaired: list[int]  # without views and the like
    gap_of: list[int]  # for each entry, the index in the golden of the latest pair up to there


class _UnpairedEntries:
    """The entries that only the run has (``added``) or only the golden (``removed``), and their faults."""

    def __init__(self, actual: Trace, golden: Trace, pairing: EntryPairing) -> None:
        self._actual = actual
        self._golden = golden
        self._pairing = pairing
        self._end = len(actual.ops)
        self._phases = {op.phase for op in actual.ops}
        golden_steps = {
            op.scope.step for index, op in enumerate(golden.ops) if pairing.golden_partners[index] >= 0
        }
        steps = {step for step, golden_step in pairing.golden_steps.items() if golden_step in golden_steps}
        self.added = _find_unpaired_entries(actual, pairing.partners, golden, steps)
        self.removed = _find_unpaired_entries(golden, pairing.golden_partners, actual, golden_steps)

    def first_fault(self) -> Finding | None:
        return self._other_ending() or self._missing_result() or self._added_gradient() or self._large_gaps()

    def _other_ending(self) -> Finding | None:
        """Find calls at the end of a step that only one side has. No later tensor shows what they did."""
        actual = self._actual
        golden = self._golden
        pairing = self._pairing
        extra = [
            index
            for index in _after_last_pair(actual, pairing.partners, self.added)
            if actual.ops[index].kind == "op" or pairing.same_release
        ]
        lacking = [
            golden.ops[index]
            for index in _after_last_pair(golden, pairing.golden_partners, self.removed)
            if self._run_would_record(golden.ops[index], has_extra_calls=bool(extra))
        ]
        if extra and lacking and actual.ops[extra[0]].phase == lacking[0].phase:
            detail = f"the golden has {lacking[0].op} in its place"
            return Finding(actual.ops[extra[0]], "structure", detail, position=extra[0])
        if lacking:
            detail = "this run ends without this entry of the golden"
            if len(lacking) > 1:
                detail += f", nor the {len(lacking) - 1} after it"
            return Finding(lacking[0], "structure", detail, position=self._end)
        if extra and not pairing.cross_tool and _records_as_much(golden, actual):
            detail = "the golden ends before this entry"
            return Finding(actual.ops[extra[0]], "structure", detail, position=extra[0])
        return None

    def _run_would_record(self, golden_op: Op, *, has_extra_calls: bool) -> bool:
        """Whether the run's dump would list this entry of the golden, had the call been made."""
        options = self._actual.options
        cross_tool = self._pairing.cross_tool
        if golden_op.phase == "backward":
            if not cross_tool:
                return True
            if "forward" in str(self._golden.options.get("chosen")):
                return False  # msprobe keeps to the entries named, and we bring their backward passes along
            return "backward" not in self._phases and options.get("phase") != "forward"
        if not cross_tool and (has_extra_calls or _records_as_much(self._actual, self._golden)):
            return True
        filtered = any(options.get(key) for key in ("ops", "modules", "between", "exclude"))
        records_every_op = not options.get("dump") and not filtered
        if records_every_op and golden_op.kind == "op" and self._golden.options.get("dump"):
            return True
        return self._pairing.run_has_any_like(golden_op)

    def _missing_result(self) -> Finding | None:
        """Find a saved value or a parameter's gradient that the golden has, and the run should have."""
        weights = {value.name for value in self._actual.values}  # a tied weight has only its first name
        for index in self.removed:
            op = self._golden.ops[index]
            expected = op.kind == "save"
            if op.kind == "gradient" and "backward" in self._phases:
                has_module = self._pairing.same_release and op.scope.module in self._actual.modules
                expected = has_module or f"{op.scope.module}.{parameter_of(op)}" in weights
            if expected and not self._pairing.run_has_any_like(op):
                return Finding(
                    op, "structure", "the golden has this and this run does not", position=self._end
                )
        return None

    def _added_gradient(self) -> Finding | None:
        """Find the gradient of a parameter that gets none in the golden."""
        if not self._pairing.same_release:
            return None
        for index in self.added:
            op = self._actual.ops[index]
            in_shared_module = op.kind == "gradient" and op.scope.module in self._golden.modules
            if in_shared_module and not self._pairing.golden_has_any_like(op):
                detail = "this run has this gradient and the golden does not"
                return Finding(op, "structure", detail, position=index)
        return None

    def _large_gaps(self) -> Finding | None:
        """Find that much of either side is neither paired nor replaced by other calls, as by a fused op."""
        pairing = self._pairing
        run = _Side(
            self._actual,
            pairing.partners,
            unpaired=_filter_significant(self._actual, self.added),
            gap_of=_fill_forward(pairing.partners),
        )
        paired = (index if partner >= 0 else -1 for index, partner in enumerate(pairing.golden_partners))
        golden = _Side(
            self._golden,
            pairing.golden_partners,
            unpaired=_filter_significant(self._golden, self.removed),
            gap_of=_fill_forward(paired),
        )
        share = _MOST_UNCOMPARED if pairing.same_release else _MOST_UNCOMPARED_ACROSS_RELEASES
        for side, other, other_name in ((golden, run, "this run"), (run, golden, "the golden")):
            if not side.unpaired:
                continue
            lacking = self._not_replaced(side, other)
            paired = (index for index, partner in enumerate(side.partners) if partner >= 0)
            total = len(side.unpaired) + len(_filter_significant(side.trace, paired))
            if len(lacking) > max(_STRAY_ENTRIES, total * share):
                detail = f"{other_name} has nothing for {len(lacking)} of {total} entries, from this one on"
                advice = "dump both alike, or give a mapping file"
                return Finding(lacking[0], "structure", f"{detail}; {advice}", position=self._end)
        return None

    def _not_replaced(self, side: _Side, other: _Side) -> list[Op]:
        """Return a side's unpaired entries for which the other side has nothing.

        A call counts as replaced if the other side has calls in the same gap, and an entry takes its result.
        """
        trace = side.trace
        filled_gaps = {other.gap_of[index] for index in other.unpaired}
        taken = {content_key(trace.values[value]) for op in trace.ops for value in op.inputs.values()}
        lacking = []
        for index in side.unpaired:
            op = trace.ops[index]
            if op.phase == "forward":
                is_used = any(content_key(trace.values[value]) in taken for value in op.outputs.values())
                if side.gap_of[index] not in filled_gaps or not is_used:
                    lacking.append(op)
            elif self._pairing.same_release and op.forward is not None and side.partners[op.forward] >= 0:
                lacking.append(op)
        return lacking


def _records_as_much(trace: Trace, other: Trace) -> bool:
    """Whether one dump's release records all that the other's does, as msprobe 8 does for 26."""
    return bool(trace.options.get("release", 0) <= other.options.get("release", 0))


def _fill_forward(indexes: Iterable[int]) -> list[int]:
    """Replace each -1 by the latest index before it."""
    filled = []
    latest = -1
    for index in indexes:
        if index >= 0:
            latest = index
        filled.append(latest)
    return filled


def _is_significant(op: Op) -> bool:
    """Whether an entry is more than a view or the like, which a dump may leave out."""
    return op.kind != "op" or not is_optional(op)


def _filter_significant(trace: Trace, indexes: Iterable[int]) -> list[int]:
    return [index for index in indexes if _is_significant(trace.ops[index])]


def _find_unpaired_entries(trace: Trace, partners: Sequence[int], other: Trace, steps: set[int]) -> list[int]:
    """Return the entries without a partner, within the steps and the levels that both sides have."""
    kinds = {op.kind for op in other.ops}
    if "module" in kinds:
        kinds.add("gradient")
    return [
        index
        for index, op in enumerate(trace.ops)
        if partners[index] < 0 and op.kind in kinds and op.scope.step in steps and op.outputs
    ]


def _after_last_pair(trace: Trace, partners: Sequence[int], unpaired: list[int]) -> list[int]:
    """Return the unpaired calls that no paired entry follows in their step."""
    last_pair = {trace.ops[index].scope.step: index for index, partner in enumerate(partners) if partner >= 0}
    found = []
    for index in unpaired:
        op = trace.ops[index]
        if index > last_pair[op.scope.step] and op.kind in ("op", "module") and _is_significant(op):
            found.append(index)
    return found
