"""The shadow check: every op is done again on the baseline, from the same inputs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from pytest_msprobe.check.autograd_calls import AutogradCallChecks
from pytest_msprobe.check.op_check import OpCheck, OpReceiver
from pytest_msprobe.check.reproduce import Reproducer
from pytest_msprobe.check.setup import Setup
from pytest_msprobe.check.trial import Trial, TrialResult
from pytest_msprobe.errors import MsprobeError
from pytest_msprobe.frameworks.inspection import Inspection
from pytest_msprobe.frameworks.protocol import Baseline, CapturedCall, LazyReplay
from pytest_msprobe.judge.call.replay import CannotReplay, Outcome
from pytest_msprobe.judge.call.tally import CallTally
from pytest_msprobe.judge.unverified import UNREADABLE, UnverifiedOps
from pytest_msprobe.judge.verdict import Finding
from pytest_msprobe.report.model import Report
from pytest_msprobe.trace.builder import Builder
from pytest_msprobe.trace.records import COMPILED, Array, Op

_NO_REPLAY = "it cannot be run again on its own"


class Shadowing(OpReceiver):
    """Reruns each op on the baseline from the same inputs, and judges the op by that."""

    replays = True
    verifies = True  # off for a check that asks something else of each op than whether it is right

    def __init__(self, builder: Builder, setup: Setup, baseline: Baseline) -> None:
        self.builder = builder
        self._setup = setup
        self._baseline = baseline
        self._tally = CallTally()
        self._reproducer = Reproducer(builder.trace, setup, baseline)
        self._seen: set[str] = set()
        self._weak: dict[str, None] = {}
        self._unproven: dict[tuple[str, ...], str] = {}  # by the op, its phase, place and dtypes
        self.inspection = Inspection(UnverifiedOps(builder.trace, setup.rules))
        self.hidden = (
            AutogradCallChecks(builder, setup.rules, baseline, self._add_fault) if self.verifies else None
        )

    def _add_fault(self, finding: Finding) -> None:
        self._tally.findings.append(finding)
        self._reproducer.follow(self._tally.findings)

    def receive(self, index: int, offer: LazyReplay, arrays: Mapping[int, Array]) -> None:
        trace = self.builder.trace
        op = trace.ops[-1]
        self.inspection.unverified.follow(op)
        if op.kind != "op":
            return
        self._seen.add(op.op)
        if self.hidden and (by_kernels := self.hidden.outcome_of(op)):
            self._count_as(index, op, by_kernels)
        elif (call := offer and offer()) is None:
            self._count_as(index, op, Outcome(None, _NO_REPLAY))
        else:
            trial = Trial(op, trace, call, self._baseline, self._setup.rules)
            try:
                call.run_unwatched(lambda: self._try(index, trial))
            except CannotReplay as reason:
                self._count_as(index, op, Outcome(None, str(reason)))
        self._reproducer.follow(self._tally.findings)

    def _count_as(self, index: int, op: Op, outcome: Outcome) -> None:
        values = {slot: self.builder.trace.values[value] for slot, value in op.outputs.items()}
        self._tally.add(index, op, values, dict.fromkeys(values, outcome))
        if outcome.ruling is None:
            self.inspection.unverified.add(op, values, outcome.detail)

    def _try(self, index: int, trial: Trial) -> None:
        op = trial.op
        attempt = self._as_it_ran(trial)
        if reason := self._count(index, op, attempt):
            self.inspection.unverified.add(op, op.outputs, reason)
        else:
            values = self.builder.trace.values
            unread = [slot for slot, value in op.outputs.items() if values[value].summary is None]
            self.inspection.unverified.add(op, set(unread) - attempt.outcomes.keys(), UNREADABLE)

    def _as_it_ran(self, trial: Trial) -> TrialResult:
        """A user's function may be given another device's tensors once it has shown only torch's kernels."""
        op = trial.op
        baseline = trial.baseline
        try:
            return trial.as_it_ran()
        except CannotReplay as reason:
            if (
                "register_reference" not in str(reason)
                or baseline.portable
                or self._why_unproven(op, trial.call)
            ):
                raise
        portable = replace(baseline, portable=True)
        return Trial(op, self.builder.trace, trial.call, portable, self._setup.rules).as_it_ran()

    def _why_unproven(self, op: Op, call: CapturedCall) -> str:
        dtypes = (self.builder.trace.values[value].dtype for value in op.outputs.values())
        key = op.op, op.phase, op.location, op.device, *dtypes
        if key not in self._unproven:
            self._unproven[key] = self.inspection.why_unproven(call)
        return self._unproven[key]

    def _count(self, index: int, op: Op, attempt: TrialResult) -> str:
        """Returns why a pass of this attempt proves nothing, if that is so. A failure counts anyway."""
        outcomes = attempt.outcomes
        reason = ""
        if attempt.weak:
            reason = self._why_unproven(op, attempt.call)
        if reason:
            unproven = Outcome(None, reason)
            outcomes = {slot: unproven if o.ruling and o.ruling.passed else o for slot, o in outcomes.items()}
        elif attempt.weak and op.op != COMPILED:  # its eager form is other code
            self._weak[op.op] = None
        if finding := self._tally.add(index, op, attempt.values, outcomes):
            finding.witness = attempt.call
        return reason

    def conclude(self) -> Report:
        self.builder.selection.require_all_used()
        verdict = self._tally.verdict()
        if self.hidden:  # as it is whenever ops are verified
            self.hidden.amend(verdict)
            verdict.unverified = self.inspection.unverified.found()
        verdict.notes += self.builder.notes
        compared = {row.op.op for row in verdict.rows if row.ruling}
        for name, _, reason in verdict.coverage.skipped if verdict.coverage and not verdict.findings else ():
            broken = reason.startswith("its reference raised") and "NotImplemented" not in reason
            if broken and name in self._baseline.references.keys() - compared:
                raise MsprobeError(
                    f"No call of {name} was compared: {reason}. A reference must take the op's own "
                    "arguments, keywords too, with its tensors in float64 on the baseline."
                )
        if verdict.coverage and verdict.coverage.skipped:
            verdict.notes.append(f"not compared: {'; '.join(verdict.coverage.gaps())}")
        if self._weak:
            verdict.notes.append(
                f"{', '.join(self._weak)}: redone by the same code, which finds lost precision but no wrong "
                "formula; msprobe.register_reference gives an op other code"
            )
        verdict.notes += [
            f"the reference for {name} was not used: no such op ran; a plain function needs register_op too"
            for name in self._baseline.references.keys() - self._seen
            if COMPILED not in self._seen  # it may have run in there
        ]
        return Report(
            verdict,
            modules=self.builder.trace.modules,
            reproduction=self._reproducer.outcome(verdict.findings),
            baseline=self._baseline.device,
            facts=self._setup.context.environment() | self.builder.trace.environment,
        )


def passing_builder(setup: Setup) -> Builder:
    """Tensors are hashed, to see which an op overwrites, and then forgotten."""
    if setup.options.level == "module":
        raise MsprobeError(
            "A shadow check judges ops, so level='module' has no meaning. Use modules= to choose."
        )
    return Builder(replace(setup.options, store="checksum", tensors=(), summaries="host"), forgets=True)


def shadow(model: object, setup: Setup, baseline: Baseline) -> OpCheck:
    builder = passing_builder(setup)
    return OpCheck(model, setup, lambda _: Shadowing(builder, setup, baseline))
