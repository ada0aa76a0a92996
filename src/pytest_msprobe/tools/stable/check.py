"""The stability check: every op is done again, unchanged or disturbed, with no benchmark but itself."""

from __future__ import annotations

import pickle
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial

import numpy as np

from pytest_msprobe.check.op_check import OpCheck
from pytest_msprobe.check.setup import Setup
from pytest_msprobe.check.trial import Trial, TrialResult
from pytest_msprobe.errors import MsprobeError
from pytest_msprobe.frameworks import nonfinite_events
from pytest_msprobe.frameworks.protocol import Baseline, CapturedCall
from pytest_msprobe.judge.call.replay import CannotReplay, Outcome
from pytest_msprobe.report.model import Report
from pytest_msprobe.tools.shadow.check import Shadowing, passing_builder
from pytest_msprobe.tools.stable.cancellation import cancellation
from pytest_msprobe.tools.stable.disturb import CHANGES, chosen, disturbed
from pytest_msprobe.tools.stable.lineage import Lineage
from pytest_msprobe.tools.stable.precision import LossScaledJudge, PrecisionAndRangeJudge, PrecisionJudge
from pytest_msprobe.tools.stable.repeat import repeat
from pytest_msprobe.tools.stable.wording import StableReproducer, explain
from pytest_msprobe.trace.builder import Builder
from pytest_msprobe.trace.records import Op, Value
from pytest_msprobe.trace.selection import Selection

_ABOUT_ROUNDING = {"precision", "noise", "bit"}


class _NoticesScaler(Selection):
    """It is asked about every op, so no filter hides that the loss was scaled."""

    scaled = False

    def admits(self, name: str, op: str, module: str) -> bool:
        self.scaled = self.scaled or nonfinite_events.scales_the_loss(op)
        return super().admits(name, op, module)


class Disturbing(Shadowing):
    verifies = False

    def __init__(self, builder: Builder, setup: Setup, baseline: Baseline, ways: tuple[str, ...]) -> None:
        super().__init__(builder, setup, baseline)
        builder.selection = self._selection = _NoticesScaler(setup.options)
        self._ways = ways
        self._lineage = Lineage(builder.trace)
        self._reproducer = StableReproducer(builder.trace, setup, baseline)

    def _try(self, index: int, trial: Trial) -> None:
        """The first way that fails decides, and else the one that leaves the call furthest off."""
        attempts = []
        refusals = []
        with np.errstate(all="ignore"), _undrawn():
            for experiment in list(self._experiments(index, trial)):
                try:
                    attempts.append(experiment())
                except CannotReplay as refusal:
                    refusals.append(refusal)
                if attempts and attempts[-1].failed:
                    break
        if refusals and not any(o.ruling for attempt in attempts for o in attempt.outcomes.values()):
            raise refusals[0]
        if refusals:
            self.builder.note(f"{trial.op.op} was not redone in every way: {refusals[0]}")
        self._count(index, trial.op, replace(max(attempts, key=_gravity), weak=False))

    def _experiments(self, index: int, trial: Trial) -> Iterator[Callable[[], TrialResult]]:
        op = trial.op
        call = trial.call
        rules = self._setup.rules
        for way in self._ways:
            yield partial(self._repeated, op, call) if way == "repeat" else partial(self._redone, trial, way)
        if op.phase == "forward" and _ABOUT_ROUNDING.intersection(self._ways):
            with suppress(CannotReplay):
                step = self._lineage.add(op, call.against(self._baseline))
                attempt = partial(TrialResult, call, self._outputs(op), weak=False)

                def later(outcomes: dict[str, Outcome]) -> None:
                    self._count(index, op, attempt(outcomes))

                yield lambda: attempt(cancellation(step, rules, later))

    def _outputs(self, op: Op) -> dict[str, Value]:
        return {slot: self.builder.trace.values[index] for slot, index in op.outputs.items()}

    def _repeated(self, op: Op, call: CapturedCall) -> TrialResult:
        subject = call.against(self._baseline)
        values = {slot: Value(array.dtype.name, array.shape) for slot, array in subject.answers().items()}
        return TrialResult(
            call, values, repeat(op, subject, self._setup.rules, self._outputs(op)), weak=False
        )

    def _redone(self, trial: Trial, way: str) -> TrialResult:
        """Changed inputs may change the result, so it is held to the float64 result of the same inputs."""
        anew = partial(Trial, trial.op, self.builder.trace, trial.call, self._baseline, self._setup.rules)
        if way in CHANGES:
            sample = trial.call.sample()
            attempt = anew(PrecisionJudge).with_sample(replace(sample, values=disturbed(sample.values, way)))
        elif trial.op.phase == "backward" and self._selection.scaled:
            attempt = anew(LossScaledJudge).as_it_ran()
        else:
            attempt = anew(PrecisionJudge if way == "cpu" else PrecisionAndRangeJudge).as_it_ran()
        return replace(attempt, outcomes={slot: _unstable(o, way) for slot, o in attempt.outcomes.items()})

    def conclude(self) -> Report:
        return explain(super().conclude())


@contextmanager
def _undrawn() -> Iterator[None]:
    """A user's op may draw from generators that are not the framework's. Raises CannotReplay if it does."""
    python = random.getstate()
    numpy = np.random.get_state()
    yield
    if random.getstate() != python or pickle.dumps(np.random.get_state()) != pickle.dumps(numpy):
        random.setstate(python)
        np.random.set_state(numpy)
        raise CannotReplay("it draws random numbers from Python's or NumPy's generator")


def _gravity(attempt: TrialResult) -> tuple[bool, int, float]:
    judged = [outcome for outcome in attempt.outcomes.values() if outcome.ruling]
    return attempt.failed, len(judged), max((outcome.error for outcome in judged), default=0.0)


def _unstable(outcome: Outcome, way: str) -> Outcome:
    if not outcome.failed:
        return outcome
    detail = outcome.detail or f"it is far from its own result in float64{' on the CPU' * (way == 'cpu')}"
    return replace(
        outcome, cause="unstable", detail=f"{CHANGES[way]}, {detail}" if way in CHANGES else detail
    )


def stable(model: object, setup: Setup, baseline: Baseline, perturb: object) -> OpCheck:
    ways = chosen(perturb)
    if setup.options.level == "module":
        raise MsprobeError(
            "A stability check judges ops, so level='module' has no meaning. Use modules= to choose."
        )
    builder = passing_builder(setup)
    return OpCheck(model, setup, lambda _: Disturbing(builder, setup, baseline, ways))
