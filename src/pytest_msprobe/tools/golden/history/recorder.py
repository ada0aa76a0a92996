"""Record what every step of a training run leaves, whether or not its ops are watched."""

from __future__ import annotations

import sys
from collections import Counter
from pathlib import Path
from typing import Any

from pytest_msprobe.frameworks.both import FRAMEWORK_PACKAGES
from pytest_msprobe.frameworks.optimizers import Update
from pytest_msprobe.frameworks.protocol import DeviceQueue, TrainingState
from pytest_msprobe.tools.golden.history.values import HistoryValues
from pytest_msprobe.trace.builder import Builder
from pytest_msprobe.trace.history import GRADIENT, GROUPS, STATE, UPDATES, VALUE, HistoryBuilder
from pytest_msprobe.trace.source import Locator


class HistoryRecorder:
    """Records the loss, gradients, optimizer state and parameters of every training step.

    It begins with the parameters as they are now. ``late`` says that the block has been running for a while,
    as it has when an optimizer is only found by its first update.
    """

    def __init__(
        self,
        training_state: TrainingState,
        builder: Builder,
        root: Path,
        queue: DeviceQueue | None,
        *,
        late: bool,
    ) -> None:
        self.training_state = training_state
        self._builder = builder
        package_files = (sys.modules[name].__file__ for name in FRAMEWORK_PACKAGES if sys.modules.get(name))
        self._locator = Locator(root, [Path(file).parent for file in package_files if file])
        self._history = HistoryBuilder(builder.golden and builder.golden.history)
        self._reader = HistoryValues(self._history, training_state, queue)
        self._has_numbers = builder.options.store != "structure"
        self._known_parameters: set[str] = set()  # the parameters that the last step has left
        # What has been collected in the current step:
        self._gradients: dict[str, tuple[int, dict[str, Any]]] = {}  # each one's index and near-zero shares
        self._settings: dict[str, dict[str, Any]] = {}  # by optimizer
        self._updates: list[tuple[str, str, dict[str, Any]]] = []  # optimizer, location and settings
        self._update_counts: Counter[str] = Counter()  # how often each parameter was updated
        self._location = ""

        builder.trace.history = self._history.trace
        step = builder.step - 1
        here = self._locator.here()
        with training_state.unseen():
            if late:
                self._history.add("start", "start", step, here, {}, {})
            else:
                self._record_buffers(step, here)
            self._record_parameters(step, here)

    @property
    def has_update(self) -> bool:
        """Whether an optimizer has updated in the current step."""
        return bool(self._settings)

    def before_update(self, update: Update) -> None:
        """Read the settings and gradients that an update is about to use.

        The end of the step is too late: by then a scheduler has changed the settings, and ``zero_grad`` the
        gradients.
        """
        self._settings = self.training_state.settings()
        self._location = self._locator.here()
        if not self._known_parameters.issuperset(update.gradients):  # as when a layer is unfrozen
            self._record_parameters(self._builder.step - 1, self._location, only_new=True)
        groups = {name: update.groups[name] for name in update.gradients}
        arguments = self._settings[update.optimizer] | {GROUPS: groups}
        self._updates.append((update.optimizer, self._location, arguments))
        if not update.nested:
            self._update_counts.update(update.gradients.keys())
            self._read_gradients(update.gradients)

    def _read_gradients(self, gradients: dict[str, Any]) -> None:
        if not self._has_numbers:
            return
        for name, gradient in gradients.items():
            if taken := self._reader.gradient(gradient):
                self._gradients[name] = taken

    def read_loss(self, loss: object) -> int | None:
        """Add the mean of a loss and return its index. None unless it is numbers or tensors."""
        with self.training_state.unseen():
            return self._reader.mean(loss)

    def end_step(self, loss: int | None = None, *, after_last_step: bool = False) -> None:
        """Write the current step's records. ``loss`` is an index from ``read_loss``.

        ``after_last_step`` marks the rest of the block after its last update, which is no real step.
        """
        step = self._builder.step
        here = self._locator.here()
        training_state = self.training_state
        history = self._history
        location = self._location or here
        with training_state.unseen():
            if loss is not None and self._has_numbers:
                history.add("loss", "loss", step, here, {VALUE: loss}, {})
            # With no update seen, gradients are accumulating, or a scaler skipped it, or it was compiled.
            if not self._settings:
                self._read_gradients(training_state.gradients())
            update_count = max(self._update_counts.values(), default=0)
            count = {UPDATES: update_count} if update_count > 1 or after_last_step else {}
            for name, settings in (self._settings or training_state.settings()).items():
                history.add("optimizer", name, step, location, {}, settings | count)
            for name, place, arguments in self._updates:
                history.add("update", name, step, place, {}, arguments)
            self._record_parameters(step, location)
            self._record_buffers(step, location)
        self._gradients = {}
        self._settings = {}
        self._updates = []
        self._location = ""
        self._update_counts.clear()

    def merge_steps(self) -> None:
        """Make the steps that have ended so far part of the current one, keeping the last gradients."""
        ops = self._history.trace.ops
        first = self._builder.options.first_step
        ended = [op for op in ops if op.scope.step >= first]
        ops[:] = [op for op in ops if op.scope.step < first]
        self._updates[:0] = [(op.name, op.location, op.arguments) for op in ended if op.op == "update"]
        gradients = {}
        for op in ended:
            if op.op == "parameter" and GRADIENT in op.outputs:
                gradients[op.name] = op.outputs[GRADIENT], op.arguments
                self._update_counts[op.name] += 1
        self._gradients = gradients | self._gradients
        if not self._settings:
            last = [op for op in ended if op.op == "optimizer"]
            self._settings = {op.name: op.arguments for op in last}
            self._location = last[-1].location

    def _read_values(self, tensors: dict[str, Any]) -> dict[str, int]:
        """Add tensors to the history, and return the index of each readable one by its slot."""
        values = {slot: self._reader.value(tensor) for slot, tensor in tensors.items()}
        return {slot: value for slot, value in values.items() if value is not None}

    def _record_parameters(self, step: int, location: str, *, only_new: bool = False) -> None:
        """Write a record for each parameter, with its gradient and its optimizer state."""
        if not self._has_numbers:
            return
        tensors_by_parameter = {
            name: {VALUE: parameter} for name, parameter in self.training_state.parameters().items()
        }
        for (name, key), tensor in self.training_state.state().items():
            tensors_by_parameter[name][STATE + key] = tensor
        for name, tensors in tensors_by_parameter.items():
            if not (only_new and name in self._known_parameters):
                gradient, arguments = self._gradients.get(name, (None, {}))
                taken = {} if gradient is None else {GRADIENT: gradient}
                self._history.add(
                    "parameter", name, step, location, taken | self._read_values(tensors), arguments
                )
        self._known_parameters = set(tensors_by_parameter)

    def _record_buffers(self, step: int, location: str) -> None:
        if not self._has_numbers:
            return
        for name, buffer in self.training_state.buffers().items():
            self._history.add("buffer", name, step, location, self._read_values({VALUE: buffer}), {})
