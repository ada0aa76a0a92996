"""Try a call on generated inputs in another process, where its kernel may crash or hang."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NoReturn, cast

from pytest_msprobe.check.trial import Trial, TrialResult
from pytest_msprobe.frameworks import isolation
from pytest_msprobe.frameworks.isolation import Crashed, Worker
from pytest_msprobe.frameworks.protocol import Baseline, CapturedCall
from pytest_msprobe.judge.call.replay import CannotReplay
from pytest_msprobe.judge.skips import Skip
from pytest_msprobe.repro.case import Case, NoRepro
from pytest_msprobe.repro.sample import Sample
from pytest_msprobe.trace.records import Array

_HANG_FACTOR = 10  # A call that takes this many times as long as the example counts as hung.
# The values of ``run_op`` in a request to the worker.
_REFERENCE_ONLY = False
_OP_AND_REFERENCE = True


@dataclass(frozen=True)
class _FailedOutputs:
    """What the worker sends back of a call that has failed: its outputs, and source code by failed slot."""

    outputs: Mapping[str, Array]
    cases: Mapping[str, Case | NoRepro]


class _RemoteCall:
    """Stands in for a call that the worker has made, with just what a repro needs of it."""

    def __init__(self, example: CapturedCall, sample: Sample, failed: _FailedOutputs) -> None:
        self._sample = sample
        self._failed = failed
        self.run_unwatched = example.run_unwatched
        self.varied = example.varied

    def sample(self) -> Sample:
        return self._sample

    def outputs(self) -> Mapping[str, Array]:
        return self._failed.outputs

    def case(self, slot: str, root: Path, baseline: Baseline | None = None) -> Case:
        if isinstance(case := self._failed.cases[slot], NoRepro):
            raise case
        return case


class IsolatedTrial:
    """Runs a trial's samples in a worker process, so that a crash or a hang does not end the test.

    Use it with recording paused, and close it afterwards. ``least_seconds`` is the shortest wait before a
    call counts as hung.
    """

    def __init__(self, trial: Trial, root: Path, least_seconds: float) -> None:
        self._trial = trial
        self._root = root
        self._timeout = least_seconds
        self._worker: Worker | None = None
        self.crash: Crashed | None = None  # set if the op has crashed on the example itself

    @property
    def forked(self) -> bool:
        """Whether the worker is a fork, and so is sure to have the same kernels as this process."""
        return self._worker is not None and self._worker.forked

    def start(self, shows_fault: Callable[[TrialResult], bool] = lambda _: True) -> bool:
        """Start a worker that can repeat the example. Return False if no kind of process can.

        A fresh process may lack the test's patches, so its result must also satisfy ``shows_fault``.
        """
        trial = self._trial
        example = self._trial.call.sample()
        for worker in isolation.candidate_workers(
            partial(_attempt_in_worker, trial, self._root), trial.op.device
        ):
            self._worker = worker
            began = time.monotonic()
            try:
                attempt = self._call_worker(example, max(isolation.FIRST_CALL_SECONDS, self._timeout))
                if not worker.forked:  # The first call has paid for the imports, so time a second.
                    began = time.monotonic()
                    attempt = self._call_worker(example, isolation.FIRST_CALL_SECONDS)
            except Crashed as crash:
                self.crash = self.crash or crash
            except Exception:  # The call cannot be sent there, or its device cannot be used there.
                pass
            else:
                if worker.forked or shows_fault(attempt):
                    self._timeout = max(self._timeout, _HANG_FACTOR * (time.monotonic() - began))
                    return True
            self.close()
        return False

    def close(self) -> None:
        if self._worker is not None:
            self._worker.close()
            self._worker = None

    def with_sample(self, sample: Sample) -> TrialResult:
        """Run the op on the sample and judge it. Raises CannotReplay and Crashed."""
        try:
            return self._call_worker(sample, self._timeout)
        except CannotReplay:
            if not self.forked:
                self._require_working_device()
            raise

    def reference_crashes(self, sample: Sample) -> bool:
        """Whether the op's reference, which runs before the op, does not survive the sample."""
        assert self._worker is not None
        if self._trial.op.op not in self._trial.baseline.references:
            return False
        try:
            with suppress(CannotReplay):
                self._worker.call(self._timeout, sample, _REFERENCE_ONLY)
        except Crashed:
            return True
        return False

    def _call_worker(self, sample: Sample, seconds: float) -> TrialResult:
        assert self._worker is not None
        values, outcomes, weak, failed = self._worker.call(seconds, sample, _OP_AND_REFERENCE)
        return TrialResult(
            cast(CapturedCall, _RemoteCall(self._trial.call, sample, failed)), values, outcomes, weak
        )

    def _require_working_device(self) -> None:
        """Raise Crashed if the example no longer runs.

        On an accelerator a kernel that crashes only raises an exception, and so does every later one.
        """
        assert self._worker is not None
        try:
            self._call_worker(self._trial.call.sample(), self._timeout)
        except Exception:
            self._worker.close()
            raise Crashed("crashed (its device was lost)") from None


def _attempt_in_worker(trial: Trial, root: Path, sample: Sample, run_op: bool) -> object:
    """Handle one request in the worker process. Only plain data goes back."""

    def run_trial_or_reference() -> object:
        if not run_op:
            _run_reference(trial, sample)
            return None
        attempt = trial.with_sample(sample)
        return attempt.values, attempt.outcomes, attempt.weak, _failed_outputs(attempt, root, trial.baseline)

    return trial.call.run_unwatched(run_trial_or_reference)


def _failed_outputs(attempt: TrialResult, root: Path, baseline: Baseline) -> _FailedOutputs:
    """Gather what the parent process needs to write a repro of the failed outputs."""
    cases: dict[str, Case | NoRepro] = {}
    for slot, outcome in attempt.outcomes.items():
        if not outcome.failed:
            continue
        try:
            cases[slot] = attempt.call.case(slot, root, baseline)
        except NoRepro as reason:
            cases[slot] = reason
    return _FailedOutputs(dict(attempt.call.outputs()) if cases else {}, cases)


def _run_reference(trial: Trial, sample: Sample) -> None:
    """Run only the op's reference: it is wrapped to refuse the sample before the op's turn comes."""
    name = trial.op.op
    baseline = trial.baseline

    def run_reference_then_raise(*args: Any, **kwargs: Any) -> NoReturn:
        baseline.references[name](*args, **kwargs)
        raise CannotReplay(Skip.REFERENCE_ONLY)

    trial.call.varied(sample, dataclasses.replace(baseline, references={name: run_reference_then_raise}))
