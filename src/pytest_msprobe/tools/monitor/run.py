"""One monitored run: it receives the framework's events, and ends in a report."""

from __future__ import annotations

import glob
import threading
from collections.abc import Callable
from functools import wraps
from typing import Any, Concatenate, ParamSpec

import numpy as np

from pytest_msprobe.errors import MsprobeError
from pytest_msprobe.frameworks import nests
from pytest_msprobe.frameworks.protocol import ObservedTraining
from pytest_msprobe.judge.rules import to_string_literal
from pytest_msprobe.judge.verdict import Finding
from pytest_msprobe.report.model import Report
from pytest_msprobe.tools.monitor import history
from pytest_msprobe.tools.monitor.activations import ActivationWatcher, BoundaryTensor
from pytest_msprobe.tools.monitor.alarms import Alarms
from pytest_msprobe.tools.monitor.log import SampleLog
from pytest_msprobe.tools.monitor.samples import Place, compute_tensor_stats
from pytest_msprobe.tools.monitor.updates import UpdateWatcher

P = ParamSpec("P")

_ADVICE = {
    "non-finite": "To find the op, run that step under msprobe.finite(model).",
    "huge": "If such values are meant, pass a larger huge=.",
    "jump": "To test the kernels, run that step under msprobe.shadow(model). If it is meant, raise jump=.",
    "stale": "Call optimizer.zero_grad() after each update.",
}


def _defer_handler_errors(
    method: Callable[Concatenate[MonitoredRun, P], None],
) -> Callable[Concatenate[MonitoredRun, P], None]:
    """Wrap an event handler so that its errors are kept for the end, and never reach the model.

    The handler runs with recording paused, and under a lock, since backward passes have threads of their own.
    """

    @wraps(method)
    def guarded(self: MonitoredRun, /, *args: P.args, **kwargs: P.kwargs) -> None:
        with self.lock:
            if self.open and self.failure is None:
                try:
                    with self.observed_training.unseen():
                        method(self, *args, **kwargs)
                except Exception as error:
                    self.failure = error

    return guarded


class MonitoredRun:
    """Receives a framework's events during training, and hands them to the watchers and the log.

    The event handlers are those of the ``Observer`` protocol, which says when each is called.
    """

    def __init__(self, observed_training: ObservedTraining, alarms: Alarms, watch: frozenset[str]) -> None:
        self.observed_training = observed_training
        self._alarms = alarms
        self.log = SampleLog(observed_training, alarms)
        self._activations = ActivationWatcher(self.log, self._on_activation_gradient)
        self._updates = UpdateWatcher(self.log, watch)
        self._optimizers: set[str] = set()
        self._optimizers_done: set[str] = set()  # the optimizers that have stepped or skipped in this step
        self._user_counts_steps = False
        self.lock = threading.RLock()
        self.open = True  # events are ignored once this is cleared
        self.failure: Exception | None = None  # the first error of our own

    @_defer_handler_errors
    def begin(self) -> None:
        """Note the optimizers, and measure the weights before any update."""
        self._optimizers = set(self.observed_training.settings())
        self._updates.begin()

    def _start_step_if_due(self, *, force: bool = False) -> None:
        """Begin the next step if all optimizers have stepped, or with ``force`` if any has.

        This does nothing once the user has called ``step()``.
        """
        if (
            self._optimizers_done
            and not self._user_counts_steps
            and (force or self._optimizers_done >= self._optimizers)
        ):
            self.log.next_step()
            self._optimizers_done.clear()

    @_defer_handler_errors
    def entered(self, path: str, kind: str, inputs: object, learning: bool) -> None:
        if not self._activations.call_stack:
            self.log.end_backward_pass()
            if learning:
                self._start_step_if_due()
        self._activations.enter_module(path, kind, inputs, learning)

    @_defer_handler_errors
    def left(self, result: object) -> None:
        self._activations.leave_module(result)

    @_defer_handler_errors
    def _on_activation_gradient(self, boundary: BoundaryTensor, gradient: Any) -> None:
        self._activations.sample_gradient(boundary, gradient)

    @_defer_handler_errors
    def arrived(self, name: str, gradient: Any) -> None:
        self._start_step_if_due()
        if (array := self.observed_training.read(gradient)) is not None:
            log = self.log
            stats = compute_tensor_stats(array, scale=self.observed_training.scale)
            log.note_gradient(name)
            sample = log.make_sample("micro_gradient", name, log.gradient_place(name), array, stats)
            self._updates.note_micro_gradient(log.add(sample))

    @_defer_handler_errors
    def accumulated(self, name: str, onto_earlier: bool) -> None:
        self._updates.note_accumulation(name, onto_earlier)

    @_defer_handler_errors
    def updating(self, gradients: dict[str, Any]) -> None:
        self._start_step_if_due(force=self._updates.was_updated_in_this_step(gradients))
        self.log.end_backward_pass()
        if self.observed_training.unscaled_by:
            self._updates.before_update(gradients)

    @_defer_handler_errors
    def updated(self, optimizer: str, skipped: bool) -> None:
        if skipped:
            self._start_step_if_due(force=optimizer in self._optimizers_done)
            self._updates.after_skipped_update()
        else:
            self._updates.after_update()
        self._optimizers_done.add(optimizer)

    @_defer_handler_errors
    def communicated(self, name: str, tensor: Any) -> None:
        if (
            self.observed_training.floats(tensor, "")
            and (array := self.observed_training.read(tensor)) is not None
        ):
            place = Place(name, name.partition(".")[0], "", "forward", self.observed_training.location())
            self.log.add(
                self.log.make_sample(
                    "collective", name, place, array, compute_tensor_stats(array, masks=True)
                )
            )

    @_defer_handler_errors
    def end_step(self) -> None:
        """End a step because the user says so. From now on, updates no longer end steps."""
        self.log.end_backward_pass()
        if not self._optimizers_done:
            self._updates.end_step_without_optimizer()
        self._user_counts_steps = True
        self._optimizers_done.clear()
        self.log.next_step()

    def save(self, value: object, name: str) -> None:
        """Log every tensor, array and number in ``value``. Raises MsprobeError if there is none."""
        with self.lock, self.observed_training.unseen():
            arrays = {}
            for slot, leaf in nests.leaves(value, name):
                is_plain = isinstance(leaf, int | float | np.generic | np.ndarray)
                array = np.asarray(leaf) if is_plain else self.observed_training.read(leaf)
                if array is not None and array.dtype.kind not in "OSUMm":  # objects, text and times
                    arrays[slot] = array
            if not arrays:
                raise MsprobeError(f"{name!r} must be a tensor, array or number, not {type(value).__name__}.")
            for slot, array in arrays.items():
                place = Place(slot, name, "", "forward", self.observed_training.location())
                stats = compute_tensor_stats(array, masks=array.size > 1)
                self.log.add(self.log.make_sample("saved", slot, place, array, stats))

    def conclude(self, facts: dict[str, str]) -> Report:
        """Make the report. Raises MsprobeError if monitoring itself failed, or saw no training."""
        if isinstance(self.failure, MsprobeError):
            raise self.failure
        if self.failure is not None:
            raise MsprobeError(
                f"Monitoring failed at step {self.log.step}: {self.failure!r}. The training ran unharmed. "
                "Watch less with watch=, and please report this."
            ) from self.failure
        self.log.end_backward_pass()
        samples = self.log.samples
        with self.observed_training.unseen():
            moved, notes = self._updates.conclude(optimized=bool(self._optimizers))
        verdict = self._alarms.verdict(samples)
        ran_without_optimizer = not self._optimizers and any(
            sample.kind not in ("weight", "saved") for sample in samples
        )
        if not verdict.findings and not (samples and (ran_without_optimizer or moved or self._updates.count)):
            raise MsprobeError(
                "The monitor saw no training. Run the model and its optimizer inside the block. "
                "If the whole step is compiled, call the handle's step() after each."
            )
        verdict.notes += [*notes, *self._notes_on_missing_updates(moved)]
        first = verdict.findings[0] if verdict.findings else None
        culprit = next((sample for sample in samples if first and sample.position == first.position), None)
        return Report(
            verdict,
            modules=self.observed_training.modules(),
            facts=facts,
            curves=history.build_report_curves(samples, culprit),
            advice=_advice(first) if first else "",
        )

    def _notes_on_missing_updates(self, weights_moved: bool) -> list[str]:
        """Return notes on the updates that were hidden from the monitor, and on those that were skipped."""
        notes = []
        if self._optimizers and weights_moved and not self._updates.count:
            notes.append("no update was seen, as when the whole step is compiled, so none was judged")
        if skipped := self._alarms.skipped_steps:
            noun = "steps" if skipped > 1 else "step"
            notes.append(f"gradients overflowed in {skipped} {noun}, and no update used them")
        return notes


def _advice(finding: Finding) -> str:
    """Say what to do about a finding, and give the rule that would accept it."""
    op = finding.op
    selectors = {"module": op.scope.module, "op": op.op}
    rule = ", ".join(
        f'"{key}": {to_string_literal(glob.escape(text))}' for key, text in selectors.items() if text
    )
    return (
        f'{_ADVICE.get(finding.cause, "")}\nTo accept it, pass tolerance={{{rule}, "ignore": True}}.'.lstrip()
    )
