"""A shadow check of one op, on an example and on shapes, strides and values near it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pytest_msprobe import frameworks
from pytest_msprobe.checks.check import Check, Setup
from pytest_msprobe.checks.shadow import Shadowing, passing_builder
from pytest_msprobe.checks.trial import Attempt, Trial
from pytest_msprobe.frameworks.cotangents import Cotangents
from pytest_msprobe.frameworks.protocol import Baseline
from pytest_msprobe.report.model import Report
from pytest_msprobe.repro import search
from pytest_msprobe.verdict.shadow.subject import NotRedone


class _Fuzzing(Shadowing):
    def __init__(self, setup: Setup, baseline: Baseline, examples: int) -> None:
        super().__init__(passing_builder(setup), setup, baseline)
        self._examples = examples

    def _try(self, index: int, trial: Trial) -> None:
        super()._try(index, trial)
        # What hooks and kernels written in Python call during the backward pass is not the op in question.
        if self._tally.findings or "backward" in trial.op.scope.lane:
            return
        tried = 0

        def count(attempt: Attempt) -> bool:
            nonlocal tried
            tried += 1
            self._count(index, trial.op, attempt)
            return attempt.failed

        try:
            sample = trial.call.sample()
        except NotRedone as reason:
            self.builder.note(f"{trial.op.op} was tried on the example alone: {reason}")
            return
        examples = -(-self._examples // 10) if sample.freedom == "values" else self._examples
        search.explore(sample, trial.failing(count), examples, self._setup.context.seed)
        for why, times in trial.refusals.items():
            if why.startswith("the op") or (tried < examples / 10 and not self._tally.findings):
                self.builder.note(
                    f"{times} examples of {trial.op.op} ({trial.op.phase}) were passed over: {why}"
                )


def fuzz(
    op: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    setup: Setup,
    baseline: Baseline,
    examples: int,
) -> Report:
    __tracebackhide__ = True
    framework = frameworks.require(args, kwargs, op)
    with Check(None, setup, lambda _: _Fuzzing(setup, baseline, examples), framework) as check:
        check.recorder("fuzz").call(op, args, kwargs, Cotangents())
    return check.report
