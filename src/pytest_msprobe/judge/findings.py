"""The bookkeeping that all judges share: apply a user's rule, blame a fault once, and make the verdict.

Each judge decides for itself whether a tensor is within its automatic limit, and whether its inputs were
already wrong. It comes here for two things:

- The ``rule_on_*`` functions hold a difference to a user's rule. They differ in what is known of the tensors.
- ``Findings`` takes the faults, and decides which of them only follow from an earlier one.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Hashable, Iterable
from functools import cached_property

import numpy as np

from pytest_msprobe.judge import standards
from pytest_msprobe.judge.codes import Status
from pytest_msprobe.judge.limits import Ruling
from pytest_msprobe.judge.measure import Difference, allclose_ratio
from pytest_msprobe.judge.rules import ELEMENT_METRICS, HIGHER_IS_BETTER, Rule
from pytest_msprobe.judge.verdict import Finding, Note, Row, Verdict
from pytest_msprobe.trace.records import Array, Value


class Findings:
    """Collects one judge's faults, rows and notes in a verdict.

    The ``blame*`` methods are the ways to tell a new fault from the effect of an earlier one. Those that
    return a status give "failed" for a fault that was recorded, and "downstream" for one that was not.
    """

    def __init__(self, verdict: Verdict | None = None) -> None:
        """Pass a ``verdict`` to amend one that a judge has made already."""
        self.verdict = Verdict() if verdict is None else verdict
        self.faults = self.verdict.findings
        self.notes = self.verdict.notes
        self.fault_by_key: dict[Hashable, Finding] = {}

    @cached_property
    def rows(self) -> list[Row]:
        """The verdict's table. It is fetched only when needed, since a deferred one is slow to make."""
        return self.verdict.rows

    def note(self, note: Note) -> None:
        """Add a note, unless the verdict has it already."""
        if note not in self.notes:
            self.notes.append(note)

    def blame(self, finding: Finding) -> None:
        """Record a fault that stands by itself, as each tensor of a checkpoint does."""
        self.faults.append(finding)

    def blame_once(self, finding: Finding, key: Hashable, *, most: float = math.inf) -> Status:
        """Record the first fault of each key, for at most ``most`` keys.

        This is for judges that follow errors from op to op. They can tell a second fault from an inherited
        error, so they only have to avoid naming one call, which is the key, twice.
        """
        if key in self.fault_by_key or len(self.fault_by_key) >= most:
            return "downstream"
        self.fault_by_key[key] = finding
        self.faults.append(finding)
        return "failed"

    def blame_if_like_first(self, finding: Finding, key_of: Callable[[Finding], Hashable]) -> Status:
        """Record the first fault, and later ones only if they have the same key.

        This is for judges that do not know the dataflow, and so must put all else down to the first fault.
        """
        if self.faults and key_of(finding) != key_of(self.faults[0]):
            return "downstream"
        self.faults.append(finding)
        return "failed"

    def blame_earliest(self, finding: Finding, key: Hashable) -> None:
        """Keep the fault with the lowest position for each key. This is for faults that come out of order."""
        known = self.fault_by_key.get(key)
        if known is None:
            self.faults.append(finding)
        elif finding.position < known.position:
            self.faults[:] = [finding if fault is known else fault for fault in self.faults]
        else:
            return
        self.fault_by_key[key] = finding

    def sort_by_position(self) -> None:
        """Put the faults in the order of the run. The first one is the culprit that a report names."""
        self.faults.sort(key=lambda finding: finding.position)

    def withdraw(self, effects: Iterable[Finding]) -> None:
        """Take back faults that have turned out to follow from another. Their rows become downstream."""
        withdrawn = {id(finding): finding.op for finding in effects}
        if not withdrawn:
            return
        self.faults[:] = [fault for fault in self.faults if id(fault) not in withdrawn]
        ops = {id(op) for op in withdrawn.values()}
        for row in self.rows:
            if row.status == "failed" and id(row.op) in ops:
                row.status = "downstream"

    def mark_unblamed_downstream(self, rows: Iterable[Row]) -> None:
        """Mark failed rows as downstream if no fault names their op, as after two verdicts were merged."""
        blamed = {id(fault.op) for fault in self.faults}
        for row in rows:
            if row.status == "failed" and id(row.op) not in blamed:
                row.status = "downstream"


def rule_on_elements(
    rule: Rule,
    difference: Difference,
    form: Value,
    ours: Array,
    reference: Array,
    *,
    baseline: Array | None = None,
) -> Ruling:
    """Hold two tensors to a rule when all their elements are at hand, so that every limit can be evaluated.

    ``form`` gives their dtype and shape. ``baseline`` is a sound answer in our dtype, which some of msprobe's
    standards need. Without it, the reference stands in.
    """
    return _apply_rule(rule, difference, form, (ours, reference), baseline)


def rule_on_summaries(rule: Rule, difference: Difference, golden: Value) -> Ruling:
    """Hold two tensors to a rule when only their summaries are known.

    ``rtol`` and ``atol`` are applied to norms. A limit that needs the elements raises MsprobeError.
    """
    return _apply_rule(rule, difference, golden, None, None)


def rule_on_stored(
    rule: Rule,
    difference: Difference,
    golden: Value,
    load: Callable[[], tuple[Array | None, Array | None]],
) -> Ruling:
    """Hold a tensor to a rule against a stored one, whose elements may or may not have been kept.

    ``load`` gives our elements and the golden's. It is called only if the difference was measured on them.
    """
    if difference.elements is not None:
        ours, theirs = load()
        if ours is not None and theirs is not None:
            return rule_on_elements(rule, difference, golden, ours, theirs)
    return rule_on_summaries(rule, difference, golden)


def _apply_rule(
    rule: Rule,
    difference: Difference,
    form: Value,
    arrays: tuple[Array, Array] | None,
    baseline: Array | None,
) -> Ruling:
    """Judge a value by one of the user's rules."""
    return dataclasses.replace(_deciding_ruling(rule, difference, form, arrays, baseline), by_user=True)


def _deciding_ruling(
    rule: Rule,
    difference: Difference,
    form: Value,
    arrays: tuple[Array, Array] | None,
    baseline: Array | None,
) -> Ruling:
    """Return the ruling of the rule's first limit that fails, or else that of its last limit."""
    source = rule.describe()
    limits = rule.limits
    if difference.identical:
        return Ruling(
            passed=True, error=0.0, limit=limits.get("rel_l2", limits.get("rtol", 0.0)), rule=source
        )
    if rule.is_bitwise or difference.mismatch:
        return Ruling(passed=False, error=difference.error, limit=0.0, rule=source)
    rulings = []
    if "standard" in limits:
        rulings += _apply_standard(rule, form, arrays, baseline)
    if "rel_l2" in limits:
        rulings.append(
            Ruling(
                passed=difference.error <= limits["rel_l2"],
                error=difference.error,
                limit=limits["rel_l2"],
                rule=source,
            )
        )
    if "rtol" in limits or "atol" in limits:
        rulings.append(_apply_rtol_and_atol(rule, difference, form, arrays))
    for metric in ELEMENT_METRICS:
        if metric in limits:
            rulings.append(_apply_elementwise_metric(rule, metric, difference, form))
    return next((ruling for ruling in rulings if not ruling.passed), rulings[-1])


def _apply_standard(
    rule: Rule, form: Value, arrays: tuple[Array, Array] | None, baseline: Array | None
) -> list[Ruling]:
    """Return a ruling for each figure of one of msprobe's precision standards."""
    rule.require_store("fingerprint", arrays is not None, form.name or form.describe())
    assert arrays is not None
    ours, reference = (np.asarray(array, np.float64) for array in arrays)
    sound = reference if baseline is None else np.asarray(baseline, np.float64)
    figures = standards.compute_standard_figures(rule.limits["standard"], ours, reference, sound, form.dtype)
    source = rule.describe()
    return [
        Ruling(
            passed=figure.passed, error=figure.value, limit=figure.limit, rule=source, metric=figure.metric
        )
        for figure in figures
    ]


def _apply_rtol_and_atol(
    rule: Rule, difference: Difference, form: Value, arrays: tuple[Array, Array] | None
) -> Ruling:
    """Test each element as ``allclose`` does, or the norms if the elements are not known."""
    rtol = rule.limits.get("rtol", 0.0)
    atol = rule.limits.get("atol", 0.0)
    if arrays is not None:
        ratio = allclose_ratio(*arrays, rtol, atol)
        return Ruling(
            passed=ratio <= 1,
            error=ratio,
            limit=1.0,
            rule=rule.describe(),
            metric="worst |Δ| / (atol + rtol·|golden|)",
        )
    limit = rtol + atol * math.sqrt(form.size) / difference.scale
    on_norms = f"{rule.describe()}, applied to norms: ‖Δ‖ ≤ atol·√n + rtol·‖golden‖"
    return Ruling(passed=difference.error <= limit, error=difference.error, limit=limit, rule=on_norms)


def _apply_elementwise_metric(rule: Rule, metric: str, difference: Difference, form: Value) -> Ruling:
    """Test a figure of ``Difference.elements``. The cosine has a lower limit, and the ulp an upper one."""
    rule.require_store("fingerprint", difference.elements is not None, form.name or form.describe())
    figure = getattr(difference.elements, metric)
    limit = rule.limits[metric]
    passed = figure >= limit if metric in HIGHER_IS_BETTER else figure <= limit
    return Ruling(passed=passed, error=figure, limit=limit, rule=rule.describe(), metric=metric)
