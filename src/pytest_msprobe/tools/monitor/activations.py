"""Watch what modules return and the gradients that they send back, and say whom to blame for each."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from msgspec import structs

from pytest_msprobe.tools.monitor.log import SampleLog
from pytest_msprobe.tools.monitor.samples import Place, TensorSample, compute_tensor_stats


@dataclass
class BoundaryTensor:
    """A tensor that has entered or left a module. Its last user is blamed for its gradient."""

    name: str
    last_user: Place
    tensor: weakref.ref[Any]
    version: int


def _part_of(place: Place, part: str, phase: str = "forward") -> Place:
    """Return the place of a module's input, output or backward pass."""
    return structs.replace(place, name=f"{place.module}.{part}".lstrip("."), phase=phase)


class ActivationWatcher:
    """Samples the output of each module call, and hooks the gradients at the module's boundaries."""

    def __init__(self, log: SampleLog, on_gradient: Callable[[BoundaryTensor, Any], None]) -> None:
        self._log = log
        self._observed_training = log.observed_training
        self._on_gradient = on_gradient
        self._boundary_tensors: dict[int, BoundaryTensor] = {}
        self._forward_samples: list[TensorSample] = []
        self._learning = False
        self.call_stack: list[tuple[Place, object]] = []  # the open module calls, each with its inputs

    def enter_module(self, path: str, kind: str, inputs: object, learning: bool) -> None:
        """Note the start of a call. ``kind`` is the module's class, and ``learning`` means training."""
        place = Place(path, kind, path, "forward", self._observed_training.location())
        self._log.locations[path] = place.location
        if not self.call_stack:
            self._learning = learning
        self.call_stack.append((place, inputs))
        for tensor in self._observed_training.floats(inputs, "").values():
            self._hook_gradient(tensor, _part_of(place, "input").name, place)

    def leave_module(self, result: object) -> None:
        """Sample a call's outputs. After the outermost call, check the forward pass for jumps."""
        log = self._log
        (place, inputs) = self.call_stack.pop()
        outer = (
            self.call_stack[-1][0]
            if self.call_stack
            else Place("loss", "loss", "", "backward", place.location)
        )
        for slot, tensor in self._observed_training.floats(result, "output").items():
            own = _part_of(place, slot)
            if (array := self._observed_training.read(tensor)) is not None:
                stats = compute_tensor_stats(array, masks=True)
                source = own if stats.finite else self._find_nonfinite_source(inputs, own)
                self._forward_samples.append(
                    log.add(log.make_sample("activation", own.name, source, array, stats))
                )
            self._hook_gradient(tensor, own.name, structs.replace(outer, location=place.location))
        if not self.call_stack:
            log.alarms.check_growth(self._forward_samples if self._learning else ())
            self._forward_samples = []
            self._boundary_tensors = {}

    def _find_nonfinite_source(self, inputs: object, own: Place) -> Place:
        """Return the place that made the NaN or infinity in a module's output.

        A module that was given NaN did not make it: one of its callers did, or whoever made the batch.
        """
        source = own
        given = inputs
        for caller, its_inputs in reversed(self.call_stack):
            if self._is_finite(given):
                return source
            source = structs.replace(_part_of(caller, "output"), location=source.location)
            given = its_inputs
        return source if self._is_finite(given) else _part_of(source, "input")

    def _is_finite(self, nest: object) -> bool:
        arrays = map(self._observed_training.read, self._observed_training.floats(nest, "").values())
        return all(array is None or compute_tensor_stats(array, masks=True).finite for array in arrays)

    def _hook_gradient(self, tensor: Any, name: str, last_user: Place) -> None:
        """Hook the tensor's gradient, or only update its last user if it is hooked already."""
        if (version := self._observed_training.version(tensor)) is None:
            return
        if last_user.op != "loss":
            last_user = _part_of(last_user, "backward", "backward")
        known = self._boundary_tensors.get(id(tensor))
        if known and known.tensor() is tensor and known.version == version:
            known.last_user = last_user
            return
        boundary = self._boundary_tensors[id(tensor)] = BoundaryTensor(
            name, last_user, weakref.ref(tensor), version
        )
        self._observed_training.on_gradient(tensor, partial(self._on_gradient, boundary))

    def sample_gradient(self, boundary: BoundaryTensor, gradient: Any) -> None:
        if (array := self._observed_training.read(gradient)) is not None:
            log = self._log
            stats = compute_tensor_stats(array, scale=self._observed_training.scale)
            log.add(log.make_sample("activation_gradient", boundary.name, boundary.last_user, array, stats))
