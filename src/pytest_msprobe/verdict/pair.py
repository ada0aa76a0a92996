"""An op and its golden partner: what it inherits, what a second look says, and the cause if it fails."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from functools import cached_property

from msgspec.structs import replace

from pytest_msprobe.trace.dtypes import EPS32, FLOATS, eps_of
from pytest_msprobe.trace.records import Op, Value
from pytest_msprobe.verdict import limits, stored_op
from pytest_msprobe.verdict.ledger import Lanes, Ledger, Standing, merge
from pytest_msprobe.verdict.limits import Ruling
from pytest_msprobe.verdict.look import Allowance, Evidence, Look
from pytest_msprobe.verdict.measure import Difference, measure
from pytest_msprobe.verdict.reruns import Reruns, Witness
from pytest_msprobe.verdict.result import Finding

ANY_SIGN = re.compile(r"svd|(^|_)eig|(^|_)qr|lowrank|lobpcg")  # each vector is as right as its negative


class Pair:
    def __init__(
        self,
        ledger: Ledger,
        index: int,
        golden: Op,
        witness: Witness | None,
        inputs: Mapping[str, Standing],
        drift: float,
    ) -> None:
        self.index, self.op, self.witness = index, ledger.actual.trace.ops[index], witness
        self._ledger, self._golden, self._inputs, self._drift = ledger, golden, inputs, drift
        self._values = ledger.actual.trace.values

    @cached_property
    def _eps(self) -> float:
        ledger = self._ledger
        own = (
            limits.eps_behind(self.op, ledger.actual.trace) if ledger.any_dtype else eps_of(self.op.precision)
        )
        return max(limits.eps_behind(self._golden, ledger.golden.trace), own)

    @cached_property
    def _merged(self) -> Standing:
        return merge(self._inputs.values())

    @cached_property
    def _lanes(self) -> Lanes:
        return Lanes(self.op, self._inputs)

    @cached_property
    def has_unmeasured_input(self) -> bool:
        """As at the module level, where an error may have arisen anywhere since the last boundary."""
        own = set(self.op.outputs.values())
        return any(
            not self._inputs[slot].measured
            and value not in own
            and self._values[value].origin != "blank"
            and self._values[value].summary is not None
            for slot, value in self.op.inputs.items()
        )

    def inherited(self, slot: str) -> Standing:
        merged = self._lanes.merged(slot) or self._merged
        hidden = self._ledger.worst if self.op.partial else 0.0
        return replace(merged, error=max(merged.error, self._drift, hidden), eps=max(merged.eps, self._eps))

    @cached_property
    def _look(self) -> Look | None:
        if self.witness is None:
            return None
        errors = {slot: min(standing.error, 1.0) for slot, standing in self._inputs.items()}
        dtypes = {slot: self._values[value].dtype for slot, value in self.op.inputs.items()}
        return Look(Reruns(self.witness, errors, dtypes, self._eps))

    def _redrawn(self) -> bool:
        return self.op.generator != self._golden.generator or bool(
            self.op.generator and self.op.device != self._golden.device
        )

    def _stray_write(self, slot: str) -> bool:
        return slot.startswith("after.") and slot not in self._golden.outputs

    def _update(self, slot: str, theirs: int) -> float:
        """How far an in-place op moved its argument in the golden, if that exceeds inherited error."""
        argument, values = slot.removeprefix("after."), self._ledger.golden.trace.values
        if slot == argument or not self.op.op.endswith("_") or argument not in self._golden.inputs:
            return 0.0
        moved = measure(values[self._golden.inputs[argument]], values[theirs])
        return (
            moved.error
            if moved and not moved.mismatch and moved.error > 8 * self._inputs[argument].error
            else 0.0
        )

    def examine(self, slot: str, theirs: int, difference: Difference) -> Evidence:
        golden = self._ledger.golden.trace.values[theirs]
        inputs = [self._values[value] for value in self.op.inputs.values()]
        terms, half_sums = limits.terms(inputs, golden), limits.half_sums(self.op, inputs, golden)
        # The second look cannot disturb a number among the arguments, or a result saved for backward.
        saved = [
            s.error
            for name, s in self._inputs.items()
            if name.startswith(("out", "after.")) and self.op.forward is not None
        ]
        if (
            self._look
            and not self._redrawn()
            and not self._stray_write(slot)
            and difference.mismatch not in ("shape", "dtype")
        ):
            unseen = limits.BLIND_GAIN * self._drift + limits.GAIN * max(saved, default=0.0)
            unseen += (self._near_certainty(inputs, golden) + self._offsets(slot, golden)) / difference.scale
            allowed = Allowance(
                terms,
                unseen,
                half_sums,
                self._update(slot, theirs),
                bool(ANY_SIGN.search(self.op.op)),
                bool(self.op.precision or self._golden.precision),
            )
            if evidence := self._look.examine(slot, golden, difference, allowed):
                return evidence
        if self._ledger.stored and not difference.mismatch and not self._stray_write(slot):
            return Evidence(self._as_stored(slot, golden, difference))
        if difference.mismatch or golden.dtype not in FLOATS:
            return Evidence(Ruling(False, difference.error, 0.0, "exact match"))
        limit = limits.blind(self.inherited(slot).error, self._eps, terms) + half_sums
        return Evidence(
            Ruling(
                difference.error <= limit, difference.error, limit, "rounding and the gain of its input error"
            )
        )

    def _near_certainty(self, inputs: list[Value], output: Value) -> float:
        given = self._values[self.op.inputs["grad.out"]].summary if "grad.out" in self.op.inputs else None
        weight = given.norm if given else output.size**0.5
        return limits.near_certainty(self.op, (value.size for value in inputs), weight, EPS32)

    def _offsets(self, slot: str, output: Value) -> float:
        """A norm's input may be off by one number in each channel, and its running mean takes that in."""
        if not slot.startswith("after.") or not re.search("(batch|instance)_norm", self.op.op):
            return 0.0
        name, given = next(iter(self.op.inputs.items()))
        value = self._values[given]
        share = math.sqrt(output.size / (value.size or 1))
        return self._inputs[name].error * stored_op.norm_of(value) * share

    def _as_stored(self, slot: str, golden: Value, difference: Difference) -> Ruling:
        slots = sorted(self.op.inputs, key=lambda name: not name.startswith("grad."))
        inputs = [self._values[self.op.inputs[name]] for name in slots]
        at_ties = max(
            (self._inputs[name].error for name in slots if not name.startswith("grad.")), default=0.0
        )
        return stored_op.judge(
            self.op,
            inputs,
            golden,
            difference,
            inherited=self.inherited(slot).error,
            at_ties=at_ties,
            level=self._ledger.worst,
            eps=self._eps,
        )

    def finding(
        self, slot: str, ours: int, theirs: int, ruling: Ruling, evidence: Evidence | None, *, inherited: bool
    ) -> Finding:
        value, golden = self._values[ours], self._ledger.golden.trace.values[theirs]
        difference = self._ledger.difference(ours, theirs)
        assert difference is not None
        changes = self._ledger.changes(self.op, self._golden)[0]
        cause, detail = "kernel", evidence.detail if evidence else ""
        if changes:
            cause, detail = "arguments", "the call is not the one in the golden"
        elif self._golden.collective and not self.op.collective:
            lacking = self._golden.collective
            cause, detail = (
                "communication",
                f"it lacks the golden's {lacking.name} with ranks {list(lacking.group)}",
            )
        elif self._redrawn():
            cause, detail = (
                "randomness",
                "the generator was in another state: something else drew from it first",
            )
            if self.op.device != self._golden.device:
                detail = f"{self.op.device} and {self._golden.device} draw other numbers from one seed"
        elif self._stray_write(slot):
            detail = (
                f"it overwrote its argument {slot.removeprefix('after.')}, which it left alone in the golden"
            )
        elif difference.mismatch == "non-finite":
            now, then = (side.summary.nonfinite if side.summary else None for side in (value, golden))
            had_none = all(
                (s := self._values[v].summary) is None or not s.nonfinite for v in self.op.inputs.values()
            )
            cause = "non-finite" if now and (had_none or not then or now[:3] != then[:3]) else cause
            detail = "NaN or infinity in other places than in the golden"
        elif inherited:
            cause, detail = (
                "inputs",
                "the op is sound: the error that its inputs brought along breaks the rule",
            )
        if cause in ("kernel", "non-finite") and any(
            self._values[v].origin == "blank" for v in self.op.inputs.values()
        ):
            detail += "; one of its inputs is uninitialised memory"
        if evidence is None and cause in ("kernel", "non-finite"):
            evidence = self.examine(
                slot, theirs, difference
            )  # a rule decided, but the repro needs a reference
        error = self.inherited(slot).error
        return Finding(
            self.op,
            cause,
            detail,
            self.index,
            value,
            slot,
            ruling,
            error,
            changes,
            self.witness,
            evidence,
            golden,
        )
