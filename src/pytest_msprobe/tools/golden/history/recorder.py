"""Note what every step of a training run leaves, whether or not its ops are watched."""

from __future__ import annotations

import sys
from collections import Counter
from pathlib import Path
from typing import Any

from pytest_msprobe.frameworks.both import FRAMEWORK_PACKAGES
from pytest_msprobe.frameworks.optimizers import Update
from pytest_msprobe.frameworks.protocol import DeviceQueue, Trainee
from pytest_msprobe.tools.golden.history.values import HistoryValues
from pytest_msprobe.trace.builder import Builder
from pytest_msprobe.trace.history import GRADIENT, GROUPS, STATE, UPDATES, VALUE, CourseBuilder
from pytest_msprobe.trace.source import Locator


class HistoryRecorder:
    """Records the loss, gradients, optimizer state and parameters of every training step.

    It begins with the parameters as they are now. ``late`` says that the block has begun earlier.
    """

    def __init__(
        self, trainee: Trainee, builder: Builder, root: Path, queue: DeviceQueue | None, *, late: bool
    ) -> None:
        self.trainee = trainee
        self._builder = builder
        homes = (sys.modules[name].__file__ for name in FRAMEWORK_PACKAGES if sys.modules.get(name))
        self._locator = Locator(root, [Path(home).parent for home in homes if home])
        self._course = CourseBuilder(builder.golden and builder.golden.course)
        self._reader = HistoryValues(self._course, trainee, queue)
        self._has_numbers = builder.options.store != "structure"
        self._noted: set[str] = set()  # the parameters that the last step has left
        # Of this step:
        self._gradients: dict[str, tuple[int, dict[str, Any]]] = {}
        self._settings: dict[str, dict[str, Any]] = {}
        self._updates: list[tuple[str, str, dict[str, Any]]] = []  # each one's optimizer, place and facts
        self._rounds: Counter[str] = Counter()  # how often each parameter was updated
        self._location = ""

        builder.trace.course = self._course.trace
        step = builder.step - 1
        here = self._locator.here()
        with trainee.unseen():
            if late:
                self._course.add("start", "start", step, here, {}, {})
            else:
                self._note_buffers(step, here)
            self._note_parameters(step, here)

    @property
    def has_update(self) -> bool:
        return bool(self._settings)

    def before_update(self, update: Update) -> None:
        """A scheduler changes the settings, and zero_grad the gradients, before the step ends."""
        self._settings, self._location = self.trainee.settings(), self._locator.here()
        if not self._noted.issuperset(update.gradients):  # as when a layer is unfrozen
            self._note_parameters(self._builder.step - 1, self._location, only_new=True)
        groups = {name: update.groups[name] for name in update.gradients}
        facts = self._settings[update.optimizer] | {GROUPS: groups}
        self._updates.append((update.optimizer, self._location, facts))
        if not update.nested:
            self._rounds.update(update.gradients.keys())
            self._take(update.gradients)

    def _take(self, gradients: dict[str, Any]) -> None:
        for name, gradient in gradients.items() if self._has_numbers else ():
            if taken := self._reader.gradient(gradient):
                self._gradients[name] = taken

    def read_loss(self, loss: object) -> int | None:
        """The value of its mean. None unless it is a number, a tensor or a nest of them."""
        with self.trainee.unseen():
            return self._reader.mean(loss)

    def end_step(self, loss: int | None = None, *, idle: bool = False) -> None:
        """``idle`` marks what is left of the block after its last step."""
        step = self._builder.step
        here = self._locator.here()
        trainee = self.trainee
        course = self._course
        location = self._location or here
        with trainee.unseen():
            if loss is not None and self._has_numbers:
                course.add("loss", "loss", step, here, {VALUE: loss}, {})
            if not self._settings:  # gradients are accumulating, a scaler skipped it, or it is compiled
                self._take(trainee.gradients())
            rounds = max(self._rounds.values(), default=0)
            count = {UPDATES: rounds} if rounds > 1 or idle else {}
            for name, settings in (self._settings or trainee.settings()).items():
                course.add("optimizer", name, step, location, {}, settings | count)
            for name, place, facts in self._updates:
                course.add("update", name, step, place, {}, facts)
            self._note_parameters(step, location)
            self._note_buffers(step, location)
        self._gradients = {}
        self._settings = {}
        self._updates = []
        self._location = ""
        self._rounds.clear()

    def merge_steps(self) -> None:
        """The steps that were ended so far become part of this one, which keeps the last gradients."""
        ops = self._course.trace.ops
        first = self._builder.options.first_step
        ended = [op for op in ops if op.scope.step >= first]
        ops[:] = [op for op in ops if op.scope.step < first]
        self._updates[:0] = [(op.name, op.location, op.arguments) for op in ended if op.op == "update"]
        gradients = {}
        for op in ended:
            if op.op == "parameter" and GRADIENT in op.outputs:
                gradients[op.name] = op.outputs[GRADIENT], op.arguments
                self._rounds[op.name] += 1
        self._gradients = gradients | self._gradients
        if not self._settings:
            last = [op for op in ended if op.op == "optimizer"]
            self._settings = {op.name: op.arguments for op in last}
            self._location = last[-1].location

    def _values(self, tensors: dict[str, Any]) -> dict[str, int]:
        values = {slot: self._reader.value(tensor) for slot, tensor in tensors.items()}
        return {slot: value for slot, value in values.items() if value is not None}

    def _note_parameters(self, step: int, location: str, *, only_new: bool = False) -> None:
        if not self._has_numbers:
            return
        owned = {name: {VALUE: parameter} for name, parameter in self.trainee.parameters().items()}
        for (name, key), tensor in self.trainee.state().items():
            owned[name][STATE + key] = tensor
        for name, tensors in owned.items():
            if not (only_new and name in self._noted):
                gradient, facts = self._gradients.get(name, (None, {}))
                taken = {} if gradient is None else {GRADIENT: gradient}
                self._course.add("parameter", name, step, location, taken | self._values(tensors), facts)
        self._noted = set(owned)

    def _note_buffers(self, step: int, location: str) -> None:
        for name, buffer in self.trainee.buffers().items() if self._has_numbers else ():
            self._course.add("buffer", name, step, location, self._values({VALUE: buffer}), {})
