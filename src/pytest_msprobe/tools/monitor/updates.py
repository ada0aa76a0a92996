"""What an optimizer is given, and what it makes of the weights and its moments."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash

from pytest_msprobe.errors import first_few
from pytest_msprobe.frameworks.optimizers import UpdateSettings
from pytest_msprobe.tools.monitor import samples
from pytest_msprobe.tools.monitor.alarms import SUSPECT
from pytest_msprobe.tools.monitor.log import Log
from pytest_msprobe.tools.monitor.samples import Figures, Place, TensorSample, measure
from pytest_msprobe.tools.monitor.stalls import FIRST_MOMENTS, Stalls, empty_moment
from pytest_msprobe.trace.dtypes import EPS32, FLOATS, eps_of
from pytest_msprobe.trace.records import Array

_UNDONE = 3  # updates


@dataclass(frozen=True)
class _Probe:
    """Some rows of a parameter where its gradient is large. If it moves at all, they do."""

    sample: TensorSample
    rows: slice
    gradient: Array
    weight: Array
    rate: UpdateSettings


def _digest(array: Array) -> int:
    return xxhash.xxh3_64_intdigest(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


class UpdateWatcher:
    """Watches each optimizer update: its gradients, and the weights and moments that it leaves."""

    def __init__(self, log: Log, watch: frozenset[str]) -> None:
        self._log = log
        self._follower = log.follower
        self._alarms = log.alarms
        self._watch = watch
        self._stalls = Stalls()
        self._probes: dict[str, _Probe] = {}
        self._before: dict[str, Array] = {}
        self._signs: dict[str, Array] = {}
        self._first: dict[str, int] = {}  # a digest of each weight as the run found it
        self._earliest: dict[str, TensorSample] = {}  # the first gradient of each parameter
        self._spent: dict[str, bool] = {}  # gradients that an update has used: whether more was added to them
        self._arrivals: dict[str, Figures] = {}  # the latest
        self._given: list[str] = []
        self._steps: dict[str, int] = {}  # of each parameter's latest update
        self._claimed: set[str] = set()  # an update has had a gradient of theirs that was not all zeros
        self._undone: dict[str, list[TensorSample]] = {}  # the updates that all found a weight as the run did
        self._location, self._latest = "", -1  # the latest update's line, and its position
        self.count = 0

    def _weights(self) -> dict[str, Array]:
        arrays = {name: self._follower.read(tensor) for name, tensor in self._follower.parameters().items()}
        return {
            name: array for name, array in arrays.items() if array is not None and array.dtype.name in FLOATS
        }

    def begin(self) -> None:
        weights = self._weights()
        self._first = {name: _digest(array) for name, array in weights.items()}
        self._undone = {name: [] for name, array in weights.items() if array.size > 1}  # or it may be clamped
        first = self._measure_weights(weights, self._follower.location())
        for sample in first:
            self._alarms.see(sample)
        self._alarms.passed(first)
        if not self._follower.optimized():
            self._remember(weights)

    def _remember(self, weights: dict[str, Array]) -> None:
        self._before = {name: array.copy() for name, array in weights.items() if "updates" in self._watch}

    def arrived(self, sample: TensorSample) -> None:
        self._arrivals[sample.name] = sample.figures
        if sample.figures.peak and sample.figures.finite:
            self._earliest.setdefault(sample.name, sample)

    def accumulated(self, name: str, onto_earlier: bool) -> None:
        if not onto_earlier:
            self._spent.pop(name, None)
        elif name in self._spent:
            self._spent[name] = True

    def has_had(self, gradients: dict[str, Any]) -> bool:
        """Whether one of these parameters has been updated in this step already."""
        return any(self._steps.get(name) == self._log.step for name in gradients)

    def before(self, gradients: dict[str, Any]) -> None:
        log = self._log
        follower = self._follower
        watch = self._watch
        weights = self._weights()
        rates = follower.rates(gradients)
        taken = []
        self._location = follower.location()
        self._given = list(gradients)
        self._probes = {}
        self._steps |= dict.fromkeys(gradients, log.step)
        self._remember({name: weights[name] for name in gradients if name in weights})
        for name, gradient in reversed(gradients.items()):
            if (array := follower.read(gradient)) is None:
                continue
            figures = self._figures(name, array)
            sample = log.sample("gradient", name, log.gradient_place(name), array, figures)
            taken.append(log.add(sample))
            if "signs" in watch:
                earlier = self._signs.get(name)
                self._signs[name] = samples.signs(array)
                sample.sign_agreement = samples.agreement(self._signs[name], earlier)
            if self._spent.get(name):
                detail = "the gradient of the last update was never zeroed, and the new one was added to it"
                self._alarms.of_parameter(sample, "stale", "keeps its old gradient", detail, self._location)
            self._spent[name] = False
            if figures.peak or not figures.finite:
                self._claimed.add(name)
            rows = figures.heaviest
            weight = weights.get(name)
            if (
                rows
                and figures.finite
                and weight is not None
                and weight.shape == array.shape
                and name in rates
            ):
                self._note_undone(sample, weight)
                rows = samples.around_peak(array, rows)
                part = samples.real(np.atleast_1d(array)[rows]) / follower.unscaled_by
                self._probes[name] = _Probe(
                    sample, rows, part, np.atleast_1d(weight)[rows].copy(), rates[name]
                )
        self._alarms.passed(taken)
        self._alarms.updated()

    def _note_undone(self, gradient: TensorSample, weight: Array) -> None:
        """Only an update that follows one that moved it can show that something has put it back."""
        if (seen := self._undone.get(gradient.name)) is None:
            return
        if self._stalls.has_moved(gradient.name) and _digest(weight) != self._first[gradient.name]:
            del self._undone[gradient.name]
        elif not seen or self._stalls.has_moved(gradient.name):
            seen.append(gradient)

    def _figures(self, name: str, gradient: Array) -> Figures:
        """Often it is the gradient of the only backward pass, untouched."""
        known = self._arrivals.pop(name, None)
        if (
            known
            and known.peak
            and known.finite
            and self._log.micro_batch == 1
            and samples.unchanged(gradient, known)
        ):
            return known
        return measure(gradient, scale=self._follower.unscaled_by)

    def skipped(self) -> None:
        """The overflow may have come after backward, or backward may not be watched."""
        log = self._log
        for name, gradient in reversed(self._follower.gradients().items()):
            if (array := self._follower.read(gradient)) is not None and not (
                figures := measure(array)
            ).finite:
                self._alarms.see(
                    log.sample("gradient", name, log.gradient_place(name), array, figures), skippable=True
                )
                return

    def after(self) -> None:
        self.count, self._latest = self.count + 1, next(self._log.positions)
        log = self._log
        weights = self._weights()
        moments = defaultdict[str, dict[str, Array]](dict)
        weights = {name: weights[name] for name in self._given if name in weights}
        for (name, key), tensor in self._follower.state().items():
            array = self._follower.read(tensor) if name in weights and key != "step" else None
            if array is not None and array.shape == weights[name].shape and array.dtype.name in FLOATS:
                moments[name][key] = array
        for name, probe in self._probes.items():
            own = {key: np.atleast_1d(array)[probe.rows] for key, array in moments[name].items()}
            if empty := empty_moment(probe.gradient, own):
                headline = f"gets a gradient but its {empty} stays zero"
                detail = f"the update did not write it; {SUSPECT}"
                self._alarms.of_parameter(probe.sample, "stuck", headline, detail, self._location)
            if probe.rate.learning:
                now = np.atleast_1d(weights[name])[probe.rows]
                self._stalls.updated(probe.sample, probe.gradient, probe.weight, now, own, probe.rate)
        for name, own in moments.items() if "moments" in self._watch else ():
            for key, array in own.items():
                place = Place(f"{name}.{key}", "state", name.rpartition(".")[0], "backward", self._location)
                sample = log.add(log.sample("moment", place.name, place, array, measure(array)))
                if key in FIRST_MOMENTS and name in self._signs:
                    sample.sign_agreement = samples.agreement(samples.signs(array), self._signs[name])
        self._log_weights(weights, self._location)
        self._probes = {}
        self._before = {}
        self._given = []

    def unannounced(self) -> None:
        """No optimizer was seen in this step, but the user's own code, or compiled code, may update."""
        self._log_weights(weights := self._weights(), self._follower.location())
        if not self.count:
            self._remember(weights)

    def _measure_weights(self, weights: dict[str, Array], location: str) -> list[TensorSample]:
        found = []
        for name, array in weights.items() if self._watch & {"weights", "updates"} else ():
            place = Place(name, "state", name.rpartition(".")[0], "backward", location)
            found.append(sample := self._log.sample("weight", name, place, array, measure(array)))
            if name in self._before:
                sample.update_ratio = samples.update_ratio(self._before[name], array)
        return found

    def _log_weights(self, weights: dict[str, Array], location: str) -> None:
        self._alarms.passed([self._log.add(sample) for sample in self._measure_weights(weights, location)])

    def conclude(self, *, optimized: bool) -> tuple[bool, list[str]]:
        """Whether any weight was updated, and the notes. ``optimized`` says that an optimizer was given."""
        for stall in self._stalls.conclude():
            self._alarms.stalled(stall, self._location)
        weights = self._weights()
        owned = self._follower.optimized()
        others = {name: array for name, array in weights.items() if name not in self._claimed}
        still = {name for name, array in others.items() if self._first.get(name) == _digest(array)}
        moved = len(still) < len(weights)
        undone = [seen[0] for seen in self._undone.values() if len(seen) >= _UNDONE]
        # A loop that puts all its weights back, as in a search for a learning rate, means to.
        learning = any(
            weights[name].size > 1 for name in (self._claimed & weights.keys()) - self._undone.keys()
        )
        for sample in undone if learning else ():
            why = "the optimizer moves it, and something puts it back before the next update"
            self._alarms.of_parameter(sample, "stuck", "never moves, though it gets a gradient", why)
        largest = max((sample.figures.rms for sample in self._earliest.values()), default=0.0)
        for name, sample in self._earliest.items():
            # Its gradient may have come after the last update, or all updates may have been skipped.
            waiting = sample.position > self._latest if self.count else self._alarms.overflowing
            if name not in still or waiting:
                continue
            if optimized and name not in owned:
                why = "no optimizer has it; give it to one, or freeze it with requires_grad = False"
            elif self.count:
                why = "its gradient reached no update; was it zeroed between backward and step?"
            elif optimized and not moved:
                why = "the optimizer never took a step"
            elif moved and eps_of(sample.dtype) <= EPS32 and sample.figures.rms > 1e-3 * largest:
                why = "other parameters moved"  # with no learning rate to go by, a faint gradient is no proof
            else:
                continue
            self._alarms.of_parameter(sample, "stuck", "never moves, though it gets a gradient", why)
        faint = self._stalls.faint()
        return moved, [f"never moved, as every update was lost in rounding: {first_few(faint)}"] * bool(faint)
