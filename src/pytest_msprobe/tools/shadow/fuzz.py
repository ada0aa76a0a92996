"""A shadow check of one op, on an example and on shapes, strides and values near it."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

from pytest_msprobe import frameworks
from pytest_msprobe.check.isolated_trial import IsolatedTrial
from pytest_msprobe.check.op_check import OpCheck
from pytest_msprobe.check.reproduce import attempt_repro, describe_repro
from pytest_msprobe.check.setup import Setup
from pytest_msprobe.check.trial import Trial, TrialResult
from pytest_msprobe.frameworks.cotangents import Cotangents
from pytest_msprobe.frameworks.isolation import Crashed
from pytest_msprobe.frameworks.protocol import Baseline
from pytest_msprobe.judge.call.replay import CannotReplay
from pytest_msprobe.judge.verdict import Finding
from pytest_msprobe.report.model import Report, Repro
from pytest_msprobe.repro import search
from pytest_msprobe.repro.sample import Sample
from pytest_msprobe.repro.write import write_crash_search
from pytest_msprobe.tools.shadow.check import Shadowing, passing_builder

# A call has hung after this long, or after some times the example's first call, which may have compiled.
HANG_SECONDS = 30.0
_SLOWER = 3


class _Fuzzing(Shadowing):
    def __init__(self, setup: Setup, baseline: Baseline, examples: int) -> None:
        super().__init__(passing_builder(setup), setup, baseline)
        self._examples = examples
        self._crash_repro: Repro | str | None = None
        self._began = time.monotonic()

    def _try(self, index: int, trial: Trial) -> None:
        super()._try(index, trial)
        # What hooks and kernels written in Python call during the backward pass is not the op in question.
        if self._tally.findings or "backward" in trial.op.scope.lane:
            return
        try:
            sample = trial.call.sample()
        except CannotReplay as reason:
            self.builder.note(f"{trial.op.op} was tried on the example alone: {reason}")
            return
        seconds = max(HANG_SECONDS, _SLOWER * (time.monotonic() - self._began))
        with closing(IsolatedTrial(trial, self._setup.context.root, seconds)) as isolated:
            if isolated.start():
                self._explore(index, trial, sample, isolated)
            elif isolated.crash and not isolated.crash.hung:
                self._blame_crash(index, trial, sample, isolated.crash)
            else:
                self.builder.note(
                    f"{trial.op.op} ({trial.op.phase}) cannot run in another process, so it was fuzzed in "
                    "this one, with no guard against a crash or a hang"
                )
                self._explore(index, trial, sample, None)
        self._began = time.monotonic()

    def _explore(self, index: int, trial: Trial, sample: Sample, isolated: IsolatedTrial | None) -> None:
        tried = 0
        refusals = Counter[str]()

        def fails(candidate: Sample) -> bool:
            nonlocal tried
            try:
                attempt = _attempt(trial, isolated, candidate)
            except CannotReplay as reason:
                refusals[str(reason)] += 1
                return False
            except Crashed as crash:
                self._blame_crash(index, trial, candidate, crash)
                return True
            tried += 1
            self._count(index, trial.op, attempt)
            return attempt.failed

        examples = -(-self._examples // 10) if sample.freedom == "values" else self._examples
        search.explore(sample, fails, examples, self._setup.context.seed)
        for why, times in refusals.items():
            if why.startswith("the op") or (tried < examples / 10 and not self._tally.findings):
                self.builder.note(
                    f"{times} examples of {trial.op.op} ({trial.op.phase}) were passed over: {why}"
                )

    def _blame_crash(self, index: int, trial: Trial, sample: Sample, crash: Crashed) -> None:
        op = trial.op
        context = self._setup.context
        headline = f"{op.op} ({op.phase}) {crash} on a generated input"
        detail = f"it was given {sample.describe_layouts()}"
        self._tally.findings.append(Finding(op, "kernel", detail, index, headline=headline))

        def write() -> bool:
            case = trial.call.case(next(iter(op.outputs)), context.root, self._baseline)
            write_crash_search(context.repro, op, case, self._examples)
            return True

        self._crash_repro = attempt_repro(context.repro, write) or describe_repro(context)

    def conclude(self) -> Report:
        report = super().conclude()
        return report if self._crash_repro is None else replace(report, reproduction=self._crash_repro)


def _attempt(trial: Trial, isolated: IsolatedTrial | None, sample: Sample) -> TrialResult:
    """Judge one sample. Raises CannotReplay, and Crashed if the op does not survive it."""
    if isolated is None:
        return trial.with_sample(sample)
    try:
        attempt = isolated.with_sample(sample)
    except Crashed as crash:
        if isolated.reference_crashes(sample):
            raise CannotReplay(f"the op's reference {crash}") from None
        raise
    # A fresh process may lack the test's patches and switches. It shows only that the sample is safe to run.
    return attempt if isolated.forked else trial.with_sample(sample)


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
    with OpCheck(None, setup, lambda _: _Fuzzing(setup, baseline, examples), framework) as check:
        check.recorder("fuzz").call(op, args, kwargs, Cotangents())
    return check.report
