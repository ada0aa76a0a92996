"""The finite check: the first op that makes NaN or infinity, or that raises."""

from __future__ import annotations

import shutil
import sys
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace

from msgspec import structs

from pytest_msprobe.check.op_check import OpCheck, OpReceiver
from pytest_msprobe.check.setup import Setup
from pytest_msprobe.errors import MsprobeError
from pytest_msprobe.frameworks import nonfinite_events
from pytest_msprobe.frameworks.protocol import Baseline, LazyReplay, as_flat_replay
from pytest_msprobe.judge.codes import Status
from pytest_msprobe.judge.first_nonfinite import NonFiniteTensor
from pytest_msprobe.judge.verdict import Row, Verdict
from pytest_msprobe.report.model import Report
from pytest_msprobe.tools.finite.detector import NonFiniteDetector, NonFiniteOrigin
from pytest_msprobe.tools.finite.diagnosis import yields_to_scale
from pytest_msprobe.tools.finite.faults import FOLLOWS, Born, Fault, Raised, of_birth, of_error
from pytest_msprobe.tools.finite.logarithms import Logarithms
from pytest_msprobe.tools.finite.loss_scaling import LossScaling
from pytest_msprobe.tools.finite.range_trace import CensusBuilder, census_of
from pytest_msprobe.trace.builder import Builder
from pytest_msprobe.trace.records import Array, Op
from pytest_msprobe.trace.selection import Selection


class _WithScalers(Selection):
    def admits(self, name: str, op: str, module: str) -> bool:
        """No filter may hide that a step was skipped."""
        return super().admits(name, op, module) or (
            self.in_step and bool(nonfinite_events.SCALER_CHECK.search(op))
        )


class Search(OpReceiver):
    """Follows the ops of a run to find the first that makes NaN or infinity, or that raises."""

    replays = True
    explains_errors = True
    seeks_nonfinite = True

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._phase = setup.options.phase
        options = replace(setup.options, phase=None) if self._phase == "backward" else setup.options
        self.builder: Builder = CensusBuilder(options)  # a scaler's ops are forward ones
        self.builder.selection = _WithScalers(options)
        self._births = NonFiniteDetector(self.builder.trace, self.builder.note)
        self._scaling = LossScaling[Fault]()
        self._logarithms = Logarithms[Born]()
        self._rows: dict[Hashable, Row] = {}
        self._fault: Fault | None = None
        self._raised: Raised | None = None

    def receive(self, index: int, offer: LazyReplay, arrays: Mapping[int, Array]) -> None:
        if self._raised is not None and sys.exc_info()[1] is None:
            self._raised = None  # the model has caught it, and we must not keep its tensors
        op = self.builder.trace.ops[-1]
        values = self.builder.trace.values
        given, made = self._births.holes(op)
        ignored = self._ignored(op)
        if op.phase == "backward":
            self._scaling.note_backward()
        if op.kind == "op" and nonfinite_events.SCALER_CHECK.search(op.op):
            self._scaling.check(given, made)
            self._births.accept([*given, *made])
            status: Status = "passed"
        elif self._fault is not None or ((given or made) and self._scaling.explains(op, given, made)):
            self._births.accept(made)
            status = "downstream" if any(h.nan or h.posinf for _, _, h in made) else "passed"
        else:
            if given:
                self._logarithms.follow(op, given, made, (values[place] for place in op.outputs.values()))
            status = "passed"
            if (birth := self._birth(op, given, made)) and not ignored:
                inputs = [values[place] for place in op.inputs.values()]
                status = self._blame(Born(index, op, birth, inputs, offer() if offer else None), made)
        self._count(op, "ignored" if ignored else status)

    def _ignored(self, op: Op) -> bool:
        values = self.builder.trace.values
        book = self._setup.rules
        rules = (book.for_op(op, values[index].dtype) for index in op.outputs.values() if book.rules)
        return any(rule and rule.ignores for rule in rules) or self._phase not in (None, op.phase)

    def _birth(
        self, op: Op, given: list[NonFiniteTensor], made: list[NonFiniteTensor]
    ) -> NonFiniteOrigin | None:
        if op.device == "npu" and op.kind == "op" and not made:
            clamped = self._births.clamped(op)
            if clamped and nonfinite_events.has_saturated(op):
                return None if op.phase == "backward" and self._scaling.held else clamped
        return self._births.judge(op, given, made) if given or made else None

    def _blame(self, born: Born, made: list[NonFiniteTensor]) -> Status:
        """Returns the op's status."""
        context = self._setup.context
        scaling = self._scaling
        op = born.op
        birth = born.birth
        call = born.call
        if self._logarithms.can_wait(op, birth):
            if call is not None:  # it keeps copies from now on
                call.inputs(), call.outputs()
            self._logarithms.add(born, birth)
            return "passed"
        if self._blame_logarithm():
            return "downstream"
        own = op.phase == "backward" and birth.way in ("computed", "clamped")
        if own and scaling.held and _within_backward(scaling.held.finding.op):
            scaling.held = None  # that call was part of this op's kernel
        curable = yields_to_scale(birth, as_flat_replay(call, Baseline())) if own else None
        if curable is False or not self._may_be_scaled(op, birth):
            # The folder may hold the repro of an overflow on which the last word has not been said.
            place = context.with_suffix("-2") if scaling.held else context
            self._fault = of_birth(born, place)
            if curable is False:
                self._fault.reasons.append("No loss scale would help: smaller gradients end in the same way.")
        elif scaling.held is None:
            holes = census_of(birth.value).nonfinite
            doubtful = curable is None and birth.way != "received" and bool(holes and holes.nan)
            scaling.hold(of_birth(born, context), made, doubtful=doubtful)
        else:
            scaling.spoil(made)
            return "downstream"
        return "failed"

    def _blame_logarithm(self) -> bool:
        if self._fault is None and (born := self._logarithms.first):
            self._fault = of_birth(born, self._setup.context.with_suffix("-2" * bool(self._scaling.held)))
            self._count(born.op, "failed")
        return self._fault is not None

    def _may_be_scaled(self, op: Op, birth: NonFiniteOrigin) -> bool:
        if op.phase == "backward" or _within_backward(op) or birth.way == "received":
            return True
        outside = birth.way == "given" and op.scope.call < 0  # gradients may have been moved out of sight
        return (outside and self._scaling.held is not None) or nonfinite_events.is_scaling(op)

    def _count(self, op: Op, status: Status) -> None:
        """A row stands for all the calls from one place."""
        for slot, index in op.outputs.items():
            value = self.builder.trace.values[index]
            own: Status = "not compared" if value.summary is None else status
            if own in ("failed", "downstream") and len(op.outputs) > 1 and not census_of(value).nonfinite:
                own = "passed"
            key = (op.op, op.scope.module, op.phase, op.location, slot, value.dtype, own)
            if (row := self._rows.get(key)) is None:
                bare = structs.replace(op, inputs={}, outputs={})
                row = self._rows[key] = Row(bare, slot, structs.replace(value, summary=None), own, calls=0)
            row.calls += 1

    def raised(self, op: Op, error: Exception, offer: LazyReplay, slots: Sequence[str]) -> None:
        if self._raised is None or self._raised.error is not error:  # the innermost op is the first to tell
            self._raised = Raised(op, error, offer, slots)

    def _first(self) -> Fault | None:
        scaling = self._scaling
        self._blame_logarithm()
        unexcused = scaling.verdict()
        earlier = scaling.held is not None and (scaling.escaped or not scaling.steps)
        if unexcused is None or (self._fault is not None and not earlier):
            return self._fault
        fault, remark = unexcused
        fault.finding.detail += f"; {remark}" * bool(remark)
        return fault

    def conclude(self) -> Report:
        self._raised = None
        self.builder.selection.require_all_used()
        return self._report(self._first())

    def explain(self, error: Exception) -> Report | None:
        """A NaN that came before an exception is most likely its cause."""
        if self._scaling.steps and not self._scaling.escaped:
            self._scaling.held = None  # the scaler has not had its turn in this step
        raised, self._raised, first = self._raised, None, self._first()
        faults = [first] if first else []
        if raised is not None and raised.error in (error, error.__cause__):
            place = self._setup.context.with_suffix("-raised" * bool(first))
            faults.append(of_error(raised, place))
        if not faults:
            self._report(None)
            return None
        report = self._report(faults[0])
        for fault in faults[1:]:
            report.verdict.findings.append(fault.finding)
            if not isinstance(repro := fault.reproduction, str):
                report.advice += f"\nThe exception has a repro of its own: {repro.command}"
        return report

    def after_merge(self, report: Report) -> None:
        """Mark the faults that other ranks have only received through a collective."""
        for result in report.rank_results[1:]:
            result.follows |= result.position >= FOLLOWS

    def _report(self, fault: Fault | None) -> Report:
        context = self._setup.context
        scaling = self._scaling
        rows = list(self._rows.values())
        for folder in (context.repro, context.with_suffix("-2").repro):
            if fault is None or folder != getattr(fault.reproduction, "folder", None):
                shutil.rmtree(folder, ignore_errors=True)
        for row in rows if fault is None else ():  # what is left are the overflows of skipped steps
            row.status = "ignored" if row.status in ("failed", "downstream") else row.status
        verdict = Verdict([fault.finding] if fault else [], [*self.builder.notes], _rows=rows)
        if scaling.skipped and fault is None:
            verdict.notes.append(
                f"gradients overflowed in {scaling.skipped} of {scaling.steps} steps, under a loss scaler"
                + "; no step got through, so run more or lower its scale" * (scaling.skipped == scaling.steps)
            )
        return Report(
            verdict,
            modules=self.builder.trace.modules,
            reproduction=fault.reproduction if fault else "",
            facts=context.environment() | self.builder.trace.environment,
            advice=fault.advice() if fault else "",
        )


def _within_backward(op: Op) -> bool:
    """A call from a hook, or from a kernel that is written in Python."""
    return op.phase == "forward" and op.scope.lane.endswith("backward")


def _require_sense(setup: Setup) -> None:
    if setup.options.level == "module":
        raise MsprobeError("finite() judges ops, so level='module' has no meaning. Use modules= to choose.")
    for rule in setup.rules.rules:
        if rule.source.startswith("tolerance=") and (limits := rule.limits.keys() - {"ignore"}):
            raise MsprobeError(
                f"{rule.source}: finite() has no use for {min(limits)}. To let an op give NaN or infinity, "
                "write ignore=True."
            )


def finite(model: object, setup: Setup) -> OpCheck:
    _require_sense(setup)
    return OpCheck(model, setup, lambda _: Search(setup))
