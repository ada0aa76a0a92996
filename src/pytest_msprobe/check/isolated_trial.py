"""Try a call on generated inputs in another process, where its kernel may crash or hang."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NoReturn, cast

from pytest_msprobe.check.trial import Attempt, Trial
from pytest_msprobe.frameworks import isolation
from pytest_msprobe.frameworks.isolation import Crashed, Worker
from pytest_msprobe.frameworks.protocol import Baseline, Call
from pytest_msprobe.judge.call.replay import NotRedone
from pytest_msprobe.repro.case import Case, NoRepro
from pytest_msprobe.repro.sample import Sample
from pytest_msprobe.trace.records import Array

_SLOWER = 10  # a call that takes this many times as long as the example may have hung


@dataclass(frozen=True)
class _Evidence:
    """What a report needs of the outputs that failed, by slot."""

    outputs: Mapping[str, Array]
    cases: Mapping[str, Case | NoRepro]


class _RemoteCall:
    """Stands for a call that another process has made, as far as its repro needs one."""

    def __init__(self, example: Call, sample: Sample, evidence: _Evidence) -> None:
        self._sample = sample
        self._evidence = evidence
        self.aside = example.aside
        self.varied = example.varied

    def sample(self) -> Sample:
        return self._sample

    def outputs(self) -> Mapping[str, Array]:
        return self._evidence.outputs

    def case(self, slot: str, root: Path, baseline: Baseline | None = None) -> Case:
        if isinstance(case := self._evidence.cases[slot], NoRepro):
            raise case
        return case


class IsolatedTrial:
    """Use it aside, and close it. ``least_seconds`` is the shortest wait before a call counts as hung."""

    def __init__(self, trial: Trial, root: Path, least_seconds: float) -> None:
        self._trial = trial
        self._root = root
        self._seconds = least_seconds
        self._worker: Worker | None = None
        self.crash: Crashed | None = None  # on the example itself

    @property
    def forked(self) -> bool:
        """Whether the other process is sure to have the kernels of this one."""
        return self._worker is not None and self._worker.forked

    def start(self, shows_fault: Callable[[Attempt], bool] = lambda _: True) -> bool:
        """Find a process that can repeat the example, and if it is a fresh one, show its fault too."""
        trial = self._trial
        example = self._trial.call.sample()
        for worker in isolation.workers(partial(_attempt, trial, self._root), trial.op.device):
            self._worker = worker
            began = time.monotonic()
            try:
                attempt = self._ask(example, max(isolation.FIRST_CALL_SECONDS, self._seconds))
                if not worker.forked:  # time it without its imports
                    began = time.monotonic()
                    attempt = self._ask(example, isolation.FIRST_CALL_SECONDS)
            except Crashed as crash:
                self.crash = self.crash or crash
            except Exception:  # the call cannot be sent there, or its device cannot be used there
                pass
            else:
                if worker.forked or shows_fault(attempt):
                    self._seconds = max(self._seconds, _SLOWER * (time.monotonic() - began))
                    return True
            self.close()
        return False

    def close(self) -> None:
        if self._worker is not None:
            self._worker.close()
            self._worker = None

    def with_sample(self, sample: Sample) -> Attempt:
        """Raises NotRedone and Crashed."""
        try:
            return self._ask(sample, self._seconds)
        except NotRedone:
            if not self.forked:
                self._require_working_device()
            raise

    def reference_crashes(self, sample: Sample) -> bool:
        """Whether the op's reference, which runs before the op, does not survive the sample."""
        assert self._worker is not None
        if self._trial.op.op not in self._trial.baseline.references:
            return False
        try:
            with suppress(NotRedone):
                self._worker.call(self._seconds, sample, False)
        except Crashed:
            return True
        return False

    def _ask(self, sample: Sample, seconds: float) -> Attempt:
        assert self._worker is not None
        values, outcomes, weak, evidence = self._worker.call(seconds, sample, True)
        return Attempt(cast(Call, _RemoteCall(self._trial.call, sample, evidence)), values, outcomes, weak)

    def _require_working_device(self) -> None:
        """On an accelerator, a kernel that crashes raises an exception, and so does every later one."""
        assert self._worker is not None
        try:
            self._ask(self._trial.call.sample(), self._seconds)
        except Exception:
            self._worker.close()
            raise Crashed("crashed (its device was lost)") from None


def _attempt(trial: Trial, root: Path, sample: Sample, run_op: bool) -> object:
    """The other process's part. Only plain data goes back."""

    def work() -> object:
        if not run_op:
            _run_reference(trial, sample)
            return None
        attempt = trial.with_sample(sample)
        return attempt.values, attempt.outcomes, attempt.weak, _evidence(attempt, root, trial.baseline)

    return trial.call.aside(work)


def _evidence(attempt: Attempt, root: Path, baseline: Baseline) -> _Evidence:
    cases: dict[str, Case | NoRepro] = {}
    for slot in (slot for slot, outcome in attempt.outcomes.items() if outcome.failed):
        try:
            cases[slot] = attempt.call.case(slot, root, baseline)
        except NoRepro as reason:
            cases[slot] = reason
    return _Evidence(dict(attempt.call.outputs()) if cases else {}, cases)


def _run_reference(trial: Trial, sample: Sample) -> None:
    """Run the reference, and then let it refuse the sample, so that the op is not run."""
    name = trial.op.op
    baseline = trial.baseline

    def refusing(*args: Any, **kwargs: Any) -> NoReturn:
        baseline.references[name](*args, **kwargs)
        raise NotRedone("only the reference was to run")

    trial.call.varied(sample, replace(baseline, references={name: refusing}))
