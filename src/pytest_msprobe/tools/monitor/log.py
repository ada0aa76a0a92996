"""The history of a monitored run, and its count of steps and micro-batches."""

from __future__ import annotations

from itertools import count

from pytest_msprobe.frameworks.protocol import ObservedTraining
from pytest_msprobe.tools.monitor.alarms import Alarms
from pytest_msprobe.tools.monitor.samples import Kind, Place, TensorSample, TensorStats
from pytest_msprobe.trace.records import Array

_KINDS_WITH_MICRO_BATCH = ("activation", "activation_gradient", "micro_gradient", "collective")


class SampleLog:
    """Keeps every sample of a run, passes each to the alarms, and counts steps and micro-batches."""

    def __init__(self, observed_training: ObservedTraining, alarms: Alarms) -> None:
        self.observed_training = observed_training
        self.alarms = alarms
        self.samples: list[TensorSample] = []
        self.step = 0
        self.micro_batch = 0
        self.locations: dict[str, str] = {}  # where each module was last called
        self.positions = count()
        # These two describe the backward pass that is under way.
        self._backward_samples: list[TensorSample] = []
        self._parameters_reached: set[str] = set()

    def make_sample(
        self, kind: Kind, name: str, place: Place, array: Array, stats: TensorStats
    ) -> TensorSample:
        """Make a sample with the current step and the next position. It is not added to the log."""
        return TensorSample(
            kind=kind,
            name=name,
            place=place,
            step=self.step,
            micro_batch=self.micro_batch if kind in _KINDS_WITH_MICRO_BATCH else None,
            position=next(self.positions),
            dtype=array.dtype.name,
            shape=array.shape,
            stats=stats,
        )

    def add(self, sample: TensorSample) -> TensorSample:
        """Keep the sample, and check it for NaN, infinity and huge values."""
        self.samples.append(sample)
        self.alarms.check_values(
            sample, skippable=self.observed_training.may_skip and sample.kind != "gradient"
        )
        if sample.kind in ("activation_gradient", "micro_gradient"):
            self._backward_samples.append(sample)
        return sample

    def gradient_place(self, name: str) -> Place:
        """Return the place that is blamed for the gradient of the parameter ``name``."""
        module = name.rpartition(".")[0]
        location = self.locations.get(module) or self.observed_training.location()
        return Place(f"{name}.grad", "grad", module, "backward", location)

    def note_gradient(self, name: str) -> None:
        """Note that a parameter got a gradient. A second one means that a new backward pass has begun."""
        if name in self._parameters_reached:
            self.end_backward_pass()
        self._parameters_reached.add(name)

    def end_backward_pass(self) -> None:
        """Check the pass's gradients for jumps, and count it as a micro-batch if it reached a parameter."""
        self.alarms.check_growth(self._backward_samples)
        if self._parameters_reached:
            self.micro_batch += 1
        self._backward_samples = []
        self._parameters_reached = set()

    def next_step(self) -> None:
        self.end_backward_pass()
        self.step += 1
        self.micro_batch = 0
