"""What modules return, the gradients that cross their boundaries, and who answers for each."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from msgspec.structs import replace

from pytest_msprobe.tools.monitor.log import Log
from pytest_msprobe.tools.monitor.samples import Place, TensorSample, measure


@dataclass
class Crossing:
    """A tensor that has entered or left a module. Whoever used it last sends its gradient back."""

    name: str
    user: Place
    tensor: weakref.ref[Any]
    version: int


def _within(place: Place, part: str, phase: str = "forward") -> Place:
    return replace(place, name=f"{place.module}.{part}".lstrip("."), phase=phase)


class Activations:
    def __init__(self, log: Log, on_gradient: Callable[[Crossing, Any], None]) -> None:
        self._log = log
        self._follower = log.follower
        self._on_gradient = on_gradient
        self._crossings: dict[int, Crossing] = {}
        self._pass: list[TensorSample] = []
        self._learning = False
        self.calls: list[tuple[Place, object]] = []

    def entered(self, path: str, kind: str, inputs: object, learning: bool) -> None:
        place = Place(path, kind, path, "forward", self._follower.location())
        self._log.locations[path] = place.location
        if not self.calls:
            self._learning = learning
        self.calls.append((place, inputs))
        for tensor in self._follower.floats(inputs, "").values():
            self._cross(tensor, _within(place, "input").name, place)

    def left(self, result: object) -> None:
        log = self._log
        (place, inputs) = self.calls.pop()
        outer = self.calls[-1][0] if self.calls else Place("loss", "loss", "", "backward", place.location)
        for slot, tensor in self._follower.floats(result, "output").items():
            own = _within(place, slot)
            if (array := self._follower.read(tensor)) is not None:
                figures = measure(array, masks=True)
                maker = own if figures.finite else self._maker(inputs, own)
                self._pass.append(log.add(log.sample("activation", own.name, maker, array, figures)))
            self._cross(tensor, own.name, replace(outer, location=place.location))
        if not self.calls:
            log.alarms.passed(self._pass if self._learning else ())
            self._pass = []
            self._crossings = {}

    def _maker(self, inputs: object, own: Place) -> Place:
        """A module that was given NaN did not make it: its caller did, or whoever made the batch."""
        maker = own
        given = inputs
        for caller, its_inputs in reversed(self.calls):
            if self._finite(given):
                return maker
            maker = replace(_within(caller, "output"), location=maker.location)
            given = its_inputs
        return maker if self._finite(given) else _within(maker, "input")

    def _finite(self, nest: object) -> bool:
        arrays = map(self._follower.read, self._follower.floats(nest, "").values())
        return all(array is None or measure(array, masks=True).finite for array in arrays)

    def _cross(self, tensor: Any, name: str, user: Place) -> None:
        if (version := self._follower.version(tensor)) is None:
            return
        user = user if user.op == "loss" else _within(user, "backward", "backward")
        known = self._crossings.get(id(tensor))
        if known and known.tensor() is tensor and known.version == version:
            known.user = user
            return
        crossing = self._crossings[id(tensor)] = Crossing(name, user, weakref.ref(tensor), version)
        self._follower.on_gradient(tensor, partial(self._on_gradient, crossing))

    def gradient(self, crossing: Crossing, gradient: Any) -> None:
        if (array := self._follower.read(gradient)) is not None:
            log = self._log
            figures = measure(array, scale=self._follower.scale)
            log.add(log.sample("activation_gradient", crossing.name, crossing.user, array, figures))
