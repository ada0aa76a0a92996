"""The history of a monitored run, and its count of steps and micro-batches."""

from __future__ import annotations

from itertools import count

from pytest_msprobe.frameworks.protocol import Follower
from pytest_msprobe.tools.monitor.alarms import Alarms
from pytest_msprobe.tools.monitor.samples import Figures, Kind, Place, TensorSample
from pytest_msprobe.trace.records import Array

_OF_A_PASS = ("activation", "activation_gradient", "micro_gradient", "collective")


class Log:
    def __init__(self, follower: Follower, alarms: Alarms) -> None:
        self.follower = follower
        self.alarms = alarms
        self.samples: list[TensorSample] = []
        self.step = self.micro_batch = 0
        self.locations: dict[str, str] = {}  # where each module was last called
        self.positions = count()
        self._backward: list[TensorSample] = []
        self._reached: set[str] = set()

    def sample(self, kind: Kind, name: str, place: Place, array: Array, figures: Figures) -> TensorSample:
        when = self.step, self.micro_batch if kind in _OF_A_PASS else None, next(self.positions)
        return TensorSample(kind, name, place, *when, array.dtype.name, array.shape, figures)

    def add(self, sample: TensorSample) -> TensorSample:
        self.samples.append(sample)
        self.alarms.see(sample, skippable=self.follower.may_skip and sample.kind != "gradient")
        if sample.kind in ("activation_gradient", "micro_gradient"):
            self._backward.append(sample)
        return sample

    def gradient_place(self, name: str) -> Place:
        module = name.rpartition(".")[0]
        location = self.locations.get(module) or self.follower.location()
        return Place(f"{name}.grad", "grad", module, "backward", location)

    def reach(self, name: str) -> None:
        """A backward pass reaches each parameter once, so a second time belongs to the next."""
        if name in self._reached:
            self.end_pass()
        self._reached.add(name)

    def end_pass(self) -> None:
        self.alarms.passed(self._backward)
        self.micro_batch += bool(self._reached)
        self._backward = []
        self._reached = set()

    def next_step(self) -> None:
        self.end_pass()
        self.step = self.step + 1
        self.micro_batch = 0
