"""One monitored run: it hears the framework's events, and ends in a report."""

from __future__ import annotations

import glob
import threading
from collections.abc import Callable
from functools import wraps
from typing import Any, Concatenate, ParamSpec

import numpy as np

from pytest_msprobe.errors import MsprobeError
from pytest_msprobe.frameworks import nests
from pytest_msprobe.frameworks.protocol import Follower
from pytest_msprobe.judge.rules import quote
from pytest_msprobe.judge.verdict import Finding
from pytest_msprobe.report.model import Report
from pytest_msprobe.tools.monitor import history
from pytest_msprobe.tools.monitor.activations import Activations, Crossing
from pytest_msprobe.tools.monitor.alarms import Alarms
from pytest_msprobe.tools.monitor.log import Log
from pytest_msprobe.tools.monitor.samples import Place, measure
from pytest_msprobe.tools.monitor.updates import UpdateWatcher

P = ParamSpec("P")

_ADVICE = {
    "non-finite": "To find the op, run that step under msprobe.finite(model).",
    "huge": "If such values are meant, pass a larger huge=.",
    "jump": "To test the kernels, run that step under msprobe.shadow(model). If it is meant, raise jump=.",
    "stale": "Call optimizer.zero_grad() after each update.",
}


def _quiet(method: Callable[Concatenate[Training, P], None]) -> Callable[Concatenate[Training, P], None]:
    """Nothing that goes wrong in watching may reach the model. Backward passes have threads of their own."""

    @wraps(method)
    def guarded(self: Training, /, *args: P.args, **kwargs: P.kwargs) -> None:
        with self.lock:
            if self.open and self.failure is None:
                try:
                    with self.follower.unseen():
                        method(self, *args, **kwargs)
                except Exception as error:
                    self.failure = error

    return guarded


class Training:
    def __init__(self, follower: Follower, alarms: Alarms, watch: frozenset[str]) -> None:
        self.follower = follower
        self._alarms = alarms
        self.log = Log(follower, alarms)
        self._activations, self._updates = (
            Activations(self.log, self._crossed),
            UpdateWatcher(self.log, watch),
        )
        self._optimizers: set[str] = set()
        self._done: set[str] = set()  # the optimizers that have had their turn in this step
        self._by_hand = False
        self.lock = threading.RLock()
        self.open = True
        self.failure: Exception | None = None

    @_quiet
    def begin(self) -> None:
        self._optimizers = set(self.follower.settings())
        self._updates.begin()

    def _resume(self, *, anyway: bool = False) -> None:
        """Until the user counts the steps, one begins with the first work after the updates."""
        if self._done and not self._by_hand and (anyway or self._done >= self._optimizers):
            self.log.next_step()
            self._done.clear()

    @_quiet
    def entered(self, path: str, kind: str, inputs: object, learning: bool) -> None:
        if not self._activations.calls:
            self.log.end_pass()
            if learning:
                self._resume()
        self._activations.entered(path, kind, inputs, learning)

    @_quiet
    def left(self, result: object) -> None:
        self._activations.left(result)

    @_quiet
    def _crossed(self, crossing: Crossing, gradient: Any) -> None:
        self._activations.gradient(crossing, gradient)

    @_quiet
    def arrived(self, name: str, gradient: Any) -> None:
        self._resume()
        if (array := self.follower.read(gradient)) is not None:
            log = self.log
            figures = measure(array, scale=self.follower.scale)
            log.reach(name)
            self._updates.arrived(
                log.add(log.sample("micro_gradient", name, log.gradient_place(name), array, figures))
            )

    @_quiet
    def accumulated(self, name: str, onto_earlier: bool) -> None:
        self._updates.accumulated(name, onto_earlier)

    @_quiet
    def updating(self, gradients: dict[str, Any]) -> None:
        self._resume(anyway=self._updates.has_had(gradients))
        self.log.end_pass()
        if self.follower.unscaled_by:
            self._updates.before(gradients)

    @_quiet
    def updated(self, optimizer: str, skipped: bool) -> None:
        if skipped:
            self._resume(anyway=optimizer in self._done)
            self._updates.skipped()
        else:
            self._updates.after()
        self._done.add(optimizer)

    @_quiet
    def communicated(self, name: str, tensor: Any) -> None:
        if self.follower.floats(tensor, "") and (array := self.follower.read(tensor)) is not None:
            place = Place(name, name.partition(".")[0], "", "forward", self.follower.location())
            self.log.add(self.log.sample("collective", name, place, array, measure(array, masks=True)))

    @_quiet
    def end_step(self) -> None:
        self.log.end_pass()
        if not self._done:
            self._updates.unannounced()
        self._by_hand = True
        self._done.clear()
        self.log.next_step()

    def save(self, value: object, name: str) -> None:
        with self.lock, self.follower.unseen():
            numbers = int | float | np.generic | np.ndarray
            found = {
                slot: array
                for slot, leaf in nests.leaves(value, name)
                if (array := np.asarray(leaf) if isinstance(leaf, numbers) else self.follower.read(leaf))
                is not None
                and array.dtype.kind not in "OSUMm"
            }
            if not found:
                raise MsprobeError(f"{name!r} must be a tensor, array or number, not {type(value).__name__}.")
            for slot, array in found.items():
                place = Place(slot, name, "", "forward", self.follower.location())
                self.log.add(
                    self.log.sample("saved", slot, place, array, measure(array, masks=array.size > 1))
                )

    def conclude(self, facts: dict[str, str]) -> Report:
        if isinstance(self.failure, MsprobeError):
            raise self.failure
        if self.failure is not None:
            raise MsprobeError(
                f"Monitoring failed at step {self.log.step}: {self.failure!r}. The training ran unharmed. "
                "Watch less with watch=, and please report this."
            ) from self.failure
        self.log.end_pass()
        samples = self.log.samples
        with self.follower.unseen():
            moved, notes = self._updates.conclude(optimized=bool(self._optimizers))
        verdict = self._alarms.verdict(samples)
        ran = not self._optimizers and any(sample.kind not in ("weight", "saved") for sample in samples)
        if not verdict.findings and not (samples and (ran or moved or self._updates.count)):
            raise MsprobeError(
                "The monitor saw no training. Run the model and its optimizer inside the block. "
                "If the whole step is compiled, call the handle's step() after each."
            )
        if self._optimizers and moved and not self._updates.count:
            notes.append("no update was seen, as when the whole step is compiled, so none was judged")
        if skipped := self._alarms.skipped:
            notes.append(
                f"gradients overflowed in {skipped} step{'s' * (skipped > 1)}, and no update used them"
            )
        verdict.notes += notes
        first = verdict.findings[0] if verdict.findings else None
        culprit = next((sample for sample in samples if first and sample.position == first.position), None)
        return Report(
            verdict,
            modules=self.follower.modules(),
            facts=facts,
            curves=history.curves(samples, culprit),
            advice=_advice(first) if first else "",
        )


def _advice(finding: Finding) -> str:
    op = finding.op
    selectors = {"module": op.scope.module, "op": op.op}
    rule = ", ".join(f'"{key}": {quote(glob.escape(text))}' for key, text in selectors.items() if text)
    return (
        f'{_ADVICE.get(finding.cause, "")}\nTo accept it, pass tolerance={{{rule}, "ignore": True}}.'.lstrip()
    )
