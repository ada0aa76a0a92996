"""An op and its golden partner: what it inherits, what accounts for a difference, or else its cause."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import cached_property

from msgspec.structs import replace

from pytest_msprobe.judge import limits
from pytest_msprobe.judge.call.flat_replay import FlatReplay
from pytest_msprobe.judge.call.replay import Outcome
from pytest_msprobe.judge.codes import Cause
from pytest_msprobe.judge.limits import Ruling
from pytest_msprobe.judge.measure import Difference, measure
from pytest_msprobe.judge.op_traits import Trait, traits_of
from pytest_msprobe.judge.run import stored_op
from pytest_msprobe.judge.run.error_tracker import ErrorState, ErrorTracker, ListOpInputs, merge
from pytest_msprobe.judge.run.gain import GainJudge, OutputTraits
from pytest_msprobe.judge.run.own_inputs import OwnInputsCheck
from pytest_msprobe.judge.run.sensitivity import InputSensitivity
from pytest_msprobe.judge.verdict import Finding
from pytest_msprobe.trace.dtypes import EPS32, FLOATS, eps_of
from pytest_msprobe.trace.op_names import UNSEEN_WRITE
from pytest_msprobe.trace.records import COMPILED, Op, Value
from pytest_msprobe.trace.slots import argument_slot, is_gradient_slot, is_written_slot

_OPAQUE = (
    "it cannot be run again; if it only amplifies the error of its inputs, "
    "msprobe.register_reference will show that"
)


class OpPair:
    """One op of the run with its partner in the golden."""

    def __init__(
        self,
        tracker: ErrorTracker,
        index: int,
        golden: Op,
        witness: FlatReplay | None,
        inputs: Mapping[str, ErrorState],
        drift: float,
    ) -> None:
        self.index = index
        self.op = tracker.actual.trace.ops[index]
        self.witness = witness
        self._tracker = tracker
        self._golden = golden
        self._inputs = inputs
        self._drift = drift
        self._values = tracker.actual.trace.values
        self.own = None if witness is None else OwnInputsCheck(index, tracker.actual.trace, witness)

    @cached_property
    def _eps(self) -> float:
        tracker = self._tracker
        own = (
            limits.eps_behind(self.op, tracker.actual.trace)
            if tracker.any_dtype
            else eps_of(self.op.precision)
        )
        return max(limits.eps_behind(self._golden, tracker.golden.trace), own)

    @cached_property
    def _merged(self) -> ErrorState:
        return merge(self._inputs.values())

    @cached_property
    def _lanes(self) -> ListOpInputs:
        return ListOpInputs(self.op, self._inputs)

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

    def inherited(self, slot: str) -> ErrorState:
        merged = self._lanes.merged(slot) or self._merged
        hidden = self._tracker.worst if self.op.partial else 0.0
        return replace(merged, error=max(merged.error, self._drift, hidden), eps=max(merged.eps, self._eps))

    @cached_property
    def _gain(self) -> GainJudge | None:
        if self.witness is None or self.own is None:
            return None
        errors = {slot: min(standing.error, 1.0) for slot, standing in self._inputs.items()}
        dtypes = {slot: self._values[value].dtype for slot, value in self.op.inputs.items()}
        return GainJudge(self.witness, self.own, InputSensitivity(self.witness, errors, dtypes, self._eps))

    def _redrawn(self) -> bool:
        return self.op.generator != self._golden.generator or bool(
            self.op.generator and self.op.device != self._golden.device
        )

    def _stray_write(self, slot: str) -> bool:
        return is_written_slot(slot) and slot not in self._golden.outputs

    def own_fault(self, slot: str, theirs: int, difference: Difference) -> Finding | None:
        """The finding, if the op is wrong on its own inputs. In float32, the golden may be near enough."""
        if self.own is None or slot not in self.op.outputs or self._stray_write(slot):
            return None
        golden = self._tracker.golden.trace.values[theirs]
        if eps_of(golden.dtype) <= EPS32 and golden.dtype in FLOATS and not difference.mismatch:
            arithmetic = limits.rounding(eps_of(golden.dtype), self._terms(golden))
            is_near = max(difference.error, difference.peak / 64) <= arithmetic
            if is_near and difference.error <= self._update(slot, golden) / 4:
                return None
        if found := self.own.fault(slot, golden, difference):
            found.input_error = self.inherited(slot).error
        return found

    def _update(self, slot: str, golden: Value) -> float:
        """How far an op that works in place moved its argument in the golden."""
        before = self._golden.inputs.get(argument_slot(slot)) if is_written_slot(slot) else None
        moved = None if before is None else measure(self._tracker.golden.trace.values[before], golden)
        return math.inf if moved is None else moved.error

    def _terms(self, output: Value) -> float:
        return limits.terms((self._values[value] for value in self.op.inputs.values()), output)

    def examine(self, slot: str, theirs: int, difference: Difference) -> Outcome:
        """Whether rounding and the errors of its inputs account for a difference from the golden."""
        golden = self._tracker.golden.trace.values[theirs]
        comparable = not (
            self._redrawn() or self._stray_write(slot) or difference.mismatch in ("shape", "dtype")
        )
        if self._gain and comparable:
            allowed = self._allowance(slot, golden, difference)
            if outcome := self._gain.judge(slot, golden, difference, allowed):
                return outcome
        if self._tracker.stored and not difference.mismatch and not self._stray_write(slot):
            ruling = self._as_stored(slot, golden, difference)
        elif difference.mismatch or golden.dtype not in FLOATS:
            ruling = Ruling(passed=False, error=difference.error, limit=0.0, rule="exact match")
        else:
            return self._by_gain_alone(slot, golden, difference)
        return Outcome(ruling, limit=ruling.limit)

    def _by_gain_alone(self, slot: str, golden: Value, difference: Difference) -> Outcome:
        """For an op that cannot be run again, so that nothing shows how much it amplifies an error."""
        inherited = self.inherited(slot).error
        terms = self._terms(golden)
        detail = ""
        limit = limits.blind(inherited, self._eps, terms)
        if self.op.op == UNSEEN_WRITE or (self.witness is not None and self.witness.is_opaque()):
            ordinary = limits.GAIN * inherited + limits.blind(0.0, self._eps, terms)
            limit = min(limit, max(ordinary, limits.MOST_UNEXPLAINED))
            if inherited:
                detail = _OPAQUE
        rule = "rounding and the gain of its input error"
        return Outcome(
            Ruling(passed=difference.error <= limit, error=difference.error, limit=limit, rule=rule),
            detail,
            limit=limit,
        )

    def _allowance(self, slot: str, golden: Value, difference: Difference) -> OutputTraits:
        # A rerun cannot disturb a number among the arguments, or a result saved for backward.
        saved = [
            standing.error
            for name, standing in self._inputs.items()
            if name.startswith(("out", "after.")) and self.op.forward is not None
        ]
        unseen = limits.BLIND_GAIN * self._drift + limits.GAIN * max(saved, default=0.0)
        unseen += self._offsets(slot, golden) / difference.scale
        own_eps = limits.eps_behind(self.op, self._tracker.actual.trace)
        coarser = bool(self.op.precision or self._golden.precision) or self._eps > own_eps
        return OutputTraits(
            self._eps,
            self._terms(golden),
            unseen,
            Trait.FREE_SIGN in traits_of(self.op.op),
            coarser,
            1.0 if self.op.phase == "backward" else limits.ceiling(self._eps) / 4,
            self.op.op == COMPILED,
        )

    def _offsets(self, slot: str, output: Value) -> float:
        """A norm's input may be off by one number in each channel, and its running mean takes that in."""
        if not is_written_slot(slot) or Trait.RUNNING_STATISTICS not in traits_of(self.op.op):
            return 0.0
        name, given = next(iter(self.op.inputs.items()))
        value = self._values[given]
        share = math.sqrt(output.size / (value.size or 1))
        return self._inputs[name].error * stored_op.norm_of(value) * share

    def _as_stored(self, slot: str, golden: Value, difference: Difference) -> Ruling:
        slots = sorted(self.op.inputs, key=lambda name: not is_gradient_slot(name))
        inputs = [self._values[self.op.inputs[name]] for name in slots]
        at_ties = max((self._inputs[name].error for name in slots if not is_gradient_slot(name)), default=0.0)
        return stored_op.judge(
            self.op,
            inputs,
            golden,
            difference,
            inherited=self.inherited(slot).error,
            at_ties=at_ties,
            level=self._tracker.worst,
            eps=self._eps,
        )

    def finding(
        self, slot: str, ours: int, theirs: int, ruling: Ruling, outcome: Outcome | None, *, inherited: bool
    ) -> Finding:
        value = self._values[ours]
        golden = self._tracker.golden.trace.values[theirs]
        difference = self._tracker.difference(ours, theirs)
        assert difference is not None
        changes = self._tracker.changes(self.op, self._golden)[0]
        cause: Cause = "kernel"
        detail = outcome.detail if outcome else ""
        if changes:
            cause = "arguments"
            detail = "the call is not the one in the golden"
        elif self._golden.collective and not self.op.collective:
            lacking = self._golden.collective
            cause = "communication"
            detail = f"it lacks the golden's {lacking.name} with ranks {list(lacking.group)}"
        elif self._redrawn():
            cause = "randomness"
            detail = "the generator was in another state: something else drew from it first"
            if self.op.device != self._golden.device:
                detail = f"{self.op.device} and {self._golden.device} draw other numbers from one seed"
        elif self._stray_write(slot):
            detail = f"it overwrote its argument {argument_slot(slot)}, which it left alone in the golden"
        elif difference.mismatch == "non-finite":
            now, then = (side.summary.nonfinite if side.summary else None for side in (value, golden))
            had_none = all(
                (s := self._values[v].summary) is None or not s.nonfinite for v in self.op.inputs.values()
            )
            cause = "non-finite" if now and (had_none or not then or now[:3] != then[:3]) else cause
            detail = "NaN or infinity in other places than in the golden"
        elif inherited:
            cause = "inputs"
            detail = "the op is sound: the error that its inputs brought along breaks the rule"
        if cause in ("kernel", "non-finite") and any(
            self._values[v].origin == "blank" for v in self.op.inputs.values()
        ):
            detail += "; one of its inputs is uninitialised memory"
        if outcome is None and cause in (
            "kernel",
            "non-finite",
        ):  # a rule decided, but the repro needs a limit
            own = self.own_fault(slot, theirs, difference)
            outcome = own.outcome if own else self.examine(slot, theirs, difference)
        found = Finding(
            self.op,
            cause,
            detail,
            position=self.index,
            value=value,
            slot=slot,
            ruling=ruling,
            input_error=self.inherited(slot).error,
            changes=changes,
        )
        found.witness = self.witness.call if self.witness else None
        found.outcome = outcome
        found.golden = golden
        found.is_wrong = outcome is not None and outcome.want is not None
        return found
