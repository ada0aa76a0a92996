"""Find the first step at which a loss, a gradient, an optimizer's state or a parameter departs."""

from __future__ import annotations

import math
import statistics
from collections.abc import Container, Iterable
from dataclasses import replace

from pytest_msprobe.judge import limits
from pytest_msprobe.judge.codes import Cause, Status
from pytest_msprobe.judge.findings import Findings, rule_on_summaries
from pytest_msprobe.judge.limits import Ruling
from pytest_msprobe.judge.measure import Difference, measure
from pytest_msprobe.judge.rules import RuleBook
from pytest_msprobe.judge.verdict import Finding, Row, Verdict
from pytest_msprobe.tools.golden.history import symptoms, updates
from pytest_msprobe.tools.golden.history.limits import ModelTraits, Sides, TrainingLimits
from pytest_msprobe.tools.golden.history.pairing import aligned
from pytest_msprobe.trace.dtypes import EPS32, FLOATS
from pytest_msprobe.trace.fingerprint import spread
from pytest_msprobe.trace.history import (
    FINDS_OPTIMIZERS,
    GRADIENT,
    STATE,
    VALUE,
    Moment,
    norm_of,
    summary_of,
    was_named,
)
from pytest_msprobe.trace.records import Array, Kind, Op, Scope, Trace, Value
from pytest_msprobe.trace.shards import total_sketch

_GROWN = "rounding, and how far the runs had drifted apart"
_BLUNT = 0.5  # a step at which most gradients may be this far off proves little


def _sketch(value: Value) -> Array:
    return total_sketch(summary_of(value))


def _moved_alike(parameters: Iterable[str], now: Sides, before: Sides) -> bool:
    """Whether the two runs made the same update of most of these."""
    errors = []
    for name in parameters:
        ours, theirs, old, golden_old = (side.get("parameter", name) for side in (*now, *before))
        if ours and theirs and old and golden_old:
            moved = _sketch(ours) - _sketch(old)
            due = _sketch(theirs) - _sketch(golden_old)
            errors.append(spread(moved - due) / (spread(due) or spread(moved) or 1.0))
    return bool(errors) and statistics.median_high(errors) <= limits.ceiling(EPS32)


class HistoryJudge:
    """Judges a training run's losses, gradients and updates against the golden's, step by step.

    ``judged_by_ops`` holds the steps of which every op is judged. In the first, that is sharper.
    """

    def __init__(
        self, actual: Trace, golden: Trace, rules: RuleBook, *, judged_by_ops: Container[int]
    ) -> None:
        assert actual.course is not None and golden.course is not None
        self._ours, self._theirs, self._skipped = aligned(actual.course, golden.course)
        self._lists_updates = min(actual.version, golden.version) >= FINDS_OPTIMIZERS
        self._is_named = was_named(actual.course), was_named(golden.course)
        first_by_ops = self._theirs[0].step + 1 in judged_by_ops
        self._nature = ModelTraits.of(golden, golden.course)
        self._rules = rules
        self._allowance = TrainingLimits(self._nature)
        self._lenient = first_by_ops
        self._bitwise = golden.options.get("store") == "checksum"
        self._same_machine = actual.environment == golden.environment
        self._locations = {op.scope.module: op.location for op in reversed(golden.ops) if op.scope.module}
        self._identical = True  # everything so far
        self._reset = False  # an optimizer has had other settings
        self._blunt: list[int] = []
        self._lacking: dict[str, None] = {}
        self._findings = Findings()
        self.plain: list[Finding] = []  # those that say more than any op would

    def judge(self) -> Verdict:
        pairs: list[Sides] = list(zip(self._ours, self._theirs, strict=False))
        for update, in_golden in self._skipped[:1]:
            self._blame_optimizer(updates.one_sided(update, in_golden=in_golden))
        self._judge_start(pairs[0])
        for before, now in zip(pairs, pairs[1:], strict=False):  # noqa: RUF007
            self._allowance.begin(now, before, exact=self._is_exact(now, before is pairs[0]))
            self._judge_settings(now, before)
            self._judge_forward(now)
            self._judge_gradients(now, before)
            self._judge_updates(now, before)
            self._allowance.end()
            self._lenient = False
        self._require_all_steps()
        return self._findings.verdict

    def _is_exact(self, now: Sides, first: bool) -> bool:
        """Rounding to a half type can hide other kernels for a while."""
        ours, theirs = (side.gradients() for side in now)
        shown = not first or any(
            golden.size > 1 and norm_of(golden) and name in ours and ours[name].content == golden.content
            for name, golden in theirs.items()
        )
        return self._identical and shown and (self._nature.eps <= EPS32 or self._same_machine)

    def _op(self, now: Sides, sort: str, name: str, slot: str) -> Op:
        source = now[0].of(sort).get(name) or now[1].of(sort)[name]
        scope = Scope(source.scope.module, step=max(now[0].step, self._ours[0].step + 1))
        if slot == GRADIENT:
            location = self._locations.get(scope.module, source.location)
            return Op(f"{name}.grad", "grad", scope, "gradient", "backward", location)
        kind: Kind = "save" if sort == "loss" else "state"
        title = name if slot == VALUE else f"{name}.{slot.removeprefix(STATE)}"
        return Op(title, "loss" if sort == "loss" else "state", scope, kind, location=source.location)

    def _blame(self, finding: Finding, *, plain: bool = False) -> Status:
        """Record a fault if it has the first one's step, op and cause. Otherwise it is downstream."""
        status = self._findings.blame_if_like_first(finding, lambda f: (f.op.scope.step, f.op.op, f.cause))
        if status == "failed":
            finding.headline = finding.headline or (
                f"{finding.op.name} is the first to depart from the golden, at step {finding.op.scope.step}"
            )
            if plain:
                self.plain.append(finding)
        return status

    def _compare(
        self,
        op: Op,
        ours: Value | None,
        theirs: Value | None,
        allowed: float,
        detail: str,
        sign: symptoms.Symptom | None = None,
        change: Difference | None = None,
    ) -> None:
        """``sign`` is a finding that no limit excuses. ``change`` is judged in place of the whole."""
        value = ours or theirs
        assert value is not None
        slot = "grad" if op.op == "grad" else VALUE
        rule = self._rules.for_op(op, value.dtype)
        if rule and rule.ignores:
            self._findings.rows.append(Row(op, slot, value, status="ignored"))
            return
        if ours is None or theirs is None:
            why = "the golden has this and this run does not" if theirs else "the golden has none"
            status = self._blame(Finding(op, "structure", why, position=0))
            self._findings.rows.append(Row(op, slot, value, status=status))
            return
        whole = measure(ours, theirs)
        assert whole is not None
        self._identical &= whole.identical
        difference = whole if whole.identical or whole.mismatch else change or whole
        cause: Cause = "training"
        limit = allowed / difference.scale if theirs.dtype in FLOATS and not whole.identical else 0.0
        slot = "update" if difference is change else slot
        ruling = Ruling(
            passed=difference.error <= limit and not sign, error=difference.error, limit=limit, rule=_GROWN
        )
        if whole.mismatch == "non-finite" and summary_of(ours).nonfinite and summary_of(theirs).nonfinite:
            self._findings.rows.append(
                Row(op, slot, ours, status="not compared")
            )  # as at a step that a scaler skips
            return
        if rule and not rule.limits.keys() & {"cosine", "ulp", "standard"} and "op" in rule.selectors:
            difference = whole
            ruling = rule_on_summaries(rule, whole, theirs)
        elif self._bitwise:
            ruling = Ruling(passed=whole.identical, error=whole.error, limit=0.0, rule="store='checksum'")
        elif rule and not sign:
            most = rule.limits.get("rel_l2", rule.limits.get("rtol", 0.0))  # of a rule for a module's ops
            ruling = replace(ruling, passed=ruling.passed or whole.error <= most)
        if whole.mismatch:
            cause = "non-finite" if summary_of(ours).nonfinite else "structure"
        status = "passed"
        if self._findings.faults and self._findings.faults[0].op.scope.step < op.scope.step:
            status = "passed" if whole.identical else "downstream"
        elif not ruling.passed and (sign or whole.mismatch or not self._lenient):
            finding = Finding(
                op,
                cause,
                sign.detail if sign else detail,
                position=0,
                value=ours,
                slot=slot,
                ruling=ruling,
                golden=theirs,
            )
            if sign and ruling.error <= ruling.limit:
                finding.ruling = None
            status = self._blame(finding, plain=bool(sign and sign.telling))
        elif not ruling.passed or (limit >= 1 and difference.error > _BLUNT):
            status = "not compared"
        self._findings.rows.append(Row(op, slot, ours, status=status, difference=difference, ruling=ruling))

    def _judge_start(self, start: Sides) -> None:
        """One that the block has run on may hold what watched ops have made, and those are judged."""
        lenient = self._lenient
        earlier = len(self._findings.faults)
        self._lenient &= not all(self._is_named)
        for sort in ("parameter", "buffer"):
            for name, source in start[1].of(sort).items():
                for slot in source.outputs:
                    ours, theirs = (side.get(sort, name, slot) for side in start)
                    if ours and theirs:
                        op = self._op(start, sort, name, slot)
                        op.name = f"{op.name}.initial"
                        size = norm_of(theirs)
                        allowed = limits.external(limits.drawn_as(ours, theirs)) * size
                        self._compare(op, ours, theirs, allowed, "it differs before the first step")
        for finding in self._findings.faults[earlier:]:
            finding.cause = "parameters"
        self._lenient = lenient

    def _judge_settings(self, now: Sides, before: Sides) -> None:
        # Compiled code hides its updates, though a named optimizer still shows its settings.
        hidden = not all(side.updates for side in now) and self._is_named[bool(now[0].updates)]
        listed = self._lists_updates and not hidden and any(side.updates for side in now)
        for pair in updates.paired(*now) if listed else updates.by_position(*now):
            if pair.ours is None or pair.theirs is None:
                update = pair.ours or pair.theirs
                assert update is not None
                self._blame_optimizer(updates.one_sided(update, in_golden=pair.ours is None))
            elif listed and updates.other_kind(pair) and not _moved_alike(pair.parameters, now, before):
                self._blame_optimizer(updates.replaced(pair))
            elif finding := updates.changed_settings(pair, self._allowance.inherited):
                self._blame_optimizer(finding)

    def _blame_optimizer(self, finding: Finding) -> None:
        self._reset = True
        named = any(other.op.name == finding.op.name for other in self._findings.faults)
        if not named and not updates.is_ignored(finding.op, self._rules):
            self._blame(finding, plain=True)

    def _judge_forward(self, now: Sides) -> None:
        for sort in ("loss", "buffer"):
            for name in {**now[1].of(sort), **now[0].of(sort)}:
                ours, theirs = (side.get(sort, name) for side in now)
                if sort == "loss" or (ours and theirs):  # a buffer may be a cache, and come and go
                    allowed = 0.0
                    if theirs is not None:
                        allowance = self._allowance
                        allowed = allowance.loss(theirs) if sort == "loss" else allowance.buffer(name, theirs)
                    detail = "the forward pass or its data differ, and no earlier step accounts for that"
                    self._compare(self._op(now, sort, name, VALUE), ours, theirs, allowed, detail)

    def _judge_gradients(self, now: Sides, before: Sides) -> None:
        """From the last parameter to the first, as the backward pass mostly goes."""
        (ours, theirs) = (side.gradients() for side in now)
        earlier = before[0].gradients()
        agreed = ""
        shares = []
        for name in reversed({**theirs, **ours}):
            got = ours.get(name)
            golden = theirs.get(name)
            allowed = 0.0
            sign = None
            if got and golden:
                allowed = self._allowance.gradient(name, golden)
                shares.append(allowed / (norm_of(golden) or math.inf))
                least = self._allowance.gradient(name, golden, shaped=True)
                if (found := measure(got, golden)) and not found.mismatch and found.distance > least:
                    sign = symptoms.of_gradient(got, golden, earlier.get(name), before[0].step)
                    allowed = least if sign else allowed
            elif not norm_of(got or theirs[name]):  # zeros do what None does
                continue
            elif not self._lists_updates and len({len(side.of("optimizer")) for side in now}) > 1:
                continue  # an older format has only those of the optimizers that were named
            detail = "no earlier step accounts for it" + f"; {agreed}.grad still agrees" * bool(agreed)
            self._compare(self._op(now, "parameter", name, GRADIENT), got, golden, allowed, detail, sign)
            agreed = name
        if self._findings.faults and self._findings.faults[0].op.scope.step == now[0].step:
            self._explain_gradients({n: (ours[n], theirs[n]) for n in reversed(theirs) if n in ours})
        if sum(share > _BLUNT for share in shares) > len(shares) / 2 and not self._identical:
            self._blunt.append(now[0].step)

    def _explain_gradients(self, pairs: dict[str, tuple[Value, Value]]) -> None:
        """The gradients of a step together say more than the first of them, which may be tiny or sound."""
        findings = self._findings.faults
        if (findings[0].op.op, findings[0].cause) != ("grad", "training"):
            return
        if len(self.plain) >= min(2, len(findings)):
            findings[0].detail = self.plain[0].detail
            self.plain.append(findings[0])
            return
        factor, sound = symptoms.clipped(pairs)
        if sound and (rest := [f for f in findings if f.op.name.removesuffix(".grad") not in sound]):
            findings[:], witness = rest, next(name for name in pairs if name in sound)
            rest[0].detail = (
                f"it is the first that clipping does not account for, which makes {witness}.grad "
                f"{factor:.4g} times the golden's"
            )

    def _judge_updates(self, now: Sides, before: Sides) -> None:
        for name, source in now[1].of("parameter").items():
            ours, theirs = (side.get("parameter", name) for side in now)
            old, golden_old = (side.get("parameter", name) for side in before)
            if theirs is None:
                continue
            change = None
            sign = None
            allowed = limits.external(theirs.dtype) * norm_of(theirs)
            if ours and old and golden_old:
                moved = _sketch(ours) - _sketch(old)
                due = _sketch(theirs) - _sketch(golden_old)
                size = spread(due) or spread(moved)
                off = spread(moved - due)
                change = Difference(off / (size or 1.0), off, size or 1.0)
                allowed = self._allowance.update(name, theirs, change)
                if self._allowance.gradient_error(name) < _BLUNT / 2 and not self._reset:
                    sign = symptoms.of_update(spread(moved), spread(due), theirs)
            for slot in (slot for slot in source.outputs if slot.startswith(STATE) and ours):
                got, golden = (side.get("parameter", name, slot) for side in now)
                if got and golden and got.shape == golden.shape:
                    limit = self._allowance.state(name, slot, golden)
                    detail = "its gradient agrees"
                    self._compare(self._op(now, "parameter", name, slot), got, golden, limit, detail)
                else:
                    self._lacking[slot.removeprefix(STATE)] = None
            detail = "the optimizer makes another update from a gradient that agrees"
            detail += "; its settings are not the golden's" * self._reset
            self._compare(
                self._op(now, "parameter", name, VALUE), ours, theirs, allowed, detail, sign, change
            )

    def _require_all_steps(self) -> None:
        ours = len(self._ours) - 1
        theirs = len(self._theirs) - 1
        notes = self._findings.notes
        if ours != theirs and not self._findings.faults:
            extra: Moment = max(self._ours, self._theirs, key=len)[min(ours, theirs) + 1]
            source = next(iter(extra.of("optimizer").values()))
            op = Op(source.name, source.name, source.scope, location=source.location)
            finding = Finding(
                op, "structure", f"this run has {ours} steps and the golden {theirs}", position=0
            )
            finding.headline = f"only one of this run and the golden has step {extra.step}"
            self._blame(finding)
        if self._blunt and not self._findings.faults:
            notes.append(
                f"rounding has grown so far that at {len(self._blunt)} of {ours} steps, the first being "
                f"{self._blunt[0]}, most gradients could be off by half and pass; train for fewer steps, "
                "or watch those with steps= or msprobe.shadow"
            )
        if self._lacking and not self._findings.faults:
            notes.append(f"not compared: the optimizer's {', '.join(self._lacking)}, which this run lacks")
