"""Judge one call against the baseline, and try it with other tensors."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from pytest_msprobe.frameworks.protocol import Baseline, CapturedCall
from pytest_msprobe.judge.call.judge import CallJudge
from pytest_msprobe.judge.call.replay import Outcome
from pytest_msprobe.judge.rules import RuleBook
from pytest_msprobe.repro.sample import Sample
from pytest_msprobe.trace.records import Op, Trace, Value


@dataclass(frozen=True)
class TrialResult:
    """One run of a call, with the judgement of each of its outputs."""

    call: CapturedCall
    values: Mapping[str, Value]  # the dtype and shape of each output, by slot
    outcomes: Mapping[str, Outcome]  # by slot
    weak: bool  # whether the baseline ran the op's own code, and so would share a wrong formula

    @property
    def failed(self) -> bool:
        return any(outcome.failed for outcome in self.outcomes.values())


class Trial:
    """Judges one call against the baseline, on its own inputs or on others.

    Use it with recording paused. Its methods raise CannotReplay if the call cannot be rerun.
    """

    def __init__(
        self,
        op: Op,
        trace: Trace,
        call: CapturedCall,
        baseline: Baseline,
        rules: RuleBook,
        examine: type[CallJudge] = CallJudge,
    ) -> None:
        self._examine = examine
        self.op = op
        self.call = call
        self.baseline = baseline
        self._rules = rules
        self._values = {index: trace.values[index] for index in (*op.inputs.values(), *op.outputs.values())}
        self._outputs = {slot: trace.values[index] for slot, index in op.outputs.items()}

    def as_it_ran(self) -> TrialResult:
        """Judge the results that the call gave in the model."""
        return self._judge_against_baseline(self.call, as_recorded=True)

    def with_sample(self, sample: Sample) -> TrialResult:
        """Run the op on other tensors, and judge those results."""
        with np.errstate(all="ignore"):
            return self._judge_against_baseline(self.call.varied(sample, self.baseline), as_recorded=False)

    def _judge_against_baseline(self, call: CapturedCall, *, as_recorded: bool) -> TrialResult:
        subject = call.against(self.baseline)
        with np.errstate(all="ignore"):
            examination = self._examine(self.op, self._values, subject, self._rules, as_recorded=as_recorded)
            outcomes = examination.outcomes()
        values = {slot: Value(array.dtype.name, array.shape) for slot, array in examination.answers.items()}
        return TrialResult(call, self._outputs | values, outcomes, subject.weak)
