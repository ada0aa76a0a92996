"""A golden check that also follows the optimizer: it notes what every step leaves, watched or not."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from types import TracebackType
from typing import Any

import numpy as np

from pytest_msprobe import frameworks
from pytest_msprobe.checks.check import Check, Run, Setup
from pytest_msprobe.errors import MsprobeError
from pytest_msprobe.frameworks import nests
from pytest_msprobe.frameworks.both import OWNERS
from pytest_msprobe.trace.builder import Builder
from pytest_msprobe.trace.course import GRADIENT, STATE, UPDATES, VALUE, CourseBuilder
from pytest_msprobe.trace.records import Array
from pytest_msprobe.trace.source import Locator


class _Follower:
    def __init__(self, model: object, setup: Setup) -> None:
        self._trainee = frameworks.require(setup.optimizer, model).trainee(model, setup.optimizer)
        homes = (sys.modules[name].__file__ for name in OWNERS if sys.modules.get(name))
        self._locator = Locator(setup.context.root, [Path(home).parent for home in homes if home])
        self._gradients: dict[str, tuple[int, dict[str, Any]]] = {}
        self._settings: dict[str, dict[str, Any]] = {}
        self._updates: Counter[str] = Counter()  # of each parameter, in this step
        self._location = ""

    @property
    def _rounds(self) -> int:
        return max(self._updates.values(), default=0)

    def start(self, builder: Builder, stack: ExitStack) -> None:
        self._builder, self._course = builder, CourseBuilder(builder.golden and builder.golden.course)
        builder.trace.course = self._course.trace
        stack.enter_context(self._trainee.updates(self._before_update))
        with self._trainee.unseen():
            self._note(builder.step - 1, self._locator.here())

    def _before_update(self, gradients: dict[str, Any]) -> None:
        """A scheduler changes the settings, and zero_grad the gradients, before the step ends."""
        self._updates.update(gradients.keys())
        self._settings, self._location = self._trainee.settings(), self._locator.here()
        self._take(gradients)

    def _take(self, gradients: dict[str, Any]) -> None:
        for name, gradient in gradients.items():
            if (array := self._trainee.read(gradient)) is not None:
                value = self._course.value(array)
                self._gradients[name] = value, self._course.frailty(array, value)

    def end_step(self, loss: object) -> None:
        __tracebackhide__ = True
        step, here, trainee = self._builder.step, self._locator.here(), self._trainee
        with trainee.unseen():
            if loss is not None:
                self._course.add(
                    "loss", "loss", step, here, {VALUE: self._course.value(self._mean(loss))}, {}
                )
            if not self._settings:  # gradients are accumulating, a scaler skipped it, or it is compiled
                self._take(trainee.gradients())
            several = {UPDATES: self._rounds} if self._rounds > 1 else {}
            for name, settings in (self._settings or trainee.settings()).items():
                self._course.add("optimizer", name, step, self._location or here, {}, settings | several)
            self._note(step, self._location or here)
        self._gradients, self._settings, self._updates, self._location = {}, {}, Counter(), ""

    def _mean(self, loss: object) -> Array:
        __tracebackhide__ = True
        parts = [
            np.asarray(leaf) if (array := self._trainee.read(leaf)) is None else array
            for _, leaf in nests.leaves(loss, "")
        ]
        if not parts or any(not part.size or part.dtype.kind in "OSUc" for part in parts):
            raise MsprobeError(
                f"step() takes the loss as a number, a tensor or a list of them, not {type(loss).__name__}."
            )
        with np.errstate(all="ignore"):
            return np.asarray(np.mean([part.astype(np.float64).mean() for part in parts]))

    def _note(self, step: int, location: str) -> None:
        trainee, course = self._trainee, self._course

        def values(tensors: dict[str, Any]) -> dict[str, int]:
            arrays = ((slot, trainee.read(tensor)) for slot, tensor in tensors.items())
            return {slot: course.value(array) for slot, array in arrays if array is not None}

        owned = {name: {VALUE: parameter} for name, parameter in trainee.parameters().items()}
        for (name, key), tensor in trainee.state().items():
            owned[name][STATE + key] = tensor
        for name, tensors in owned.items():
            gradient, facts = self._gradients.get(name, (None, {}))
            taken = {} if gradient is None else {GRADIENT: gradient}
            course.add("parameter", name, step, location, taken | values(tensors), facts)
        for name, buffer in trainee.buffers().items():
            course.add("buffer", name, step, location, values({VALUE: buffer}), {})

    def finish(self) -> None:
        builder = self._builder
        if self._rounds > 1 and builder.step == builder.options.first_step:
            builder.note(f"{self._rounds} updates count as one step: call the handle's step() after each")
        if self._settings or builder.selection.ran:
            self.end_step(None)


class TrainingCheck(Check):
    def __init__(self, model: object, setup: Setup, begin: Callable[[ExitStack], Run]) -> None:
        if setup.options.store == "structure":
            raise MsprobeError(
                "optimizer= compares numbers, and store='structure' keeps none. Leave one out."
            )
        follower = _Follower(model, setup)
        self._follower: _Follower | None = None  # it stays so on a rank that is not watched

        def follow(stack: ExitStack) -> Run:
            run, self._follower = begin(stack), follower
            follower.start(run.builder, stack)
            return run

        super().__init__(model, setup, follow, frameworks.require(setup.optimizer, model))

    def step(self, loss: object = None) -> None:
        __tracebackhide__ = True
        self.recorder("step")
        if self._follower is not None:
            self._follower.end_step(loss)
        super().step()

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        __tracebackhide__ = True
        follower, self._follower = self._follower, None
        try:
            if follower is not None and kind is None:
                follower.finish()
        except BaseException as failure:
            super().__exit__(type(failure), failure, None)
            raise
        super().__exit__(kind, error, trace)
