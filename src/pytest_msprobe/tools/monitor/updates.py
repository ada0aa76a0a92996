"""Watch the gradients that an optimizer takes, and what it does to the weights and its moments."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash

from pytest_msprobe.errors import first_few
from pytest_msprobe.frameworks.optimizers import UpdateSettings
from pytest_msprobe.tools.monitor import samples
from pytest_msprobe.tools.monitor.alarms import SUSPECT_OPTIMIZER
from pytest_msprobe.tools.monitor.log import SampleLog
from pytest_msprobe.tools.monitor.samples import Place, TensorSample, TensorStats, compute_tensor_stats
from pytest_msprobe.tools.monitor.stalls import FIRST_MOMENTS, StallDetector, find_empty_moment
from pytest_msprobe.trace.dtypes import EPS32, FLOATS, eps_of
from pytest_msprobe.trace.records import Array

# A weight is being put back if this many updates find it as it began. A reset or two may be meant.
_UNDONE_UPDATES = 3
# Without an optimizer there is no learning rate to go by. A gradient below this share of the largest may
# then be too small to move its weight.
_FAINT_GRADIENT_SHARE = 1e-3
_NEVER_MOVES = "never moves, though it gets a gradient"


@dataclass(frozen=True)
class _WatchedRows:
    """A copy of some rows of a parameter where its gradient is large. If it moves at all, they do."""

    sample: TensorSample
    rows: slice
    gradient: Array
    weight: Array
    settings: UpdateSettings


def _hash_elements(array: Array) -> int:
    return xxhash.xxh3_64_intdigest(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


class UpdateWatcher:
    """Watches each optimizer update: its gradients, and the weights and moments that it leaves."""

    def __init__(self, log: SampleLog, watch: frozenset[str]) -> None:
        self._log = log
        self._observed_training = log.observed_training
        self._alarms = log.alarms
        self._watch = watch
        self._stalls = StallDetector()
        self.count = 0  # of the updates so far
        self._location = ""  # the source line of the latest update
        self._last_update_position = -1

        # These describe the update that is under way. All keys, here and below, are names of parameters.
        self._being_updated: list[str] = []
        self._watched_rows: dict[str, _WatchedRows] = {}
        self._weights_before: dict[str, Array] = {}

        self._initial_digests: dict[str, int] = {}
        self._first_gradients: dict[str, TensorSample] = {}
        self._latest_micro_stats: dict[str, TensorStats] = {}
        self._gradient_signs: dict[str, Array] = {}
        self._last_update_steps: dict[str, int] = {}
        # For each gradient that an update has used and nobody has zeroed: whether more was added to it.
        self._stale: dict[str, bool] = {}
        # The parameters for which an update has had a gradient that was not all zeros.
        self._had_real_update: set[str] = set()
        # For each weight that every update has found as it began: the gradients of those updates.
        self._undone: dict[str, list[TensorSample]] = {}

    def _read_weights(self) -> dict[str, Array]:
        arrays = {
            name: self._observed_training.read(tensor)
            for name, tensor in self._observed_training.parameters().items()
        }
        return {
            name: array for name, array in arrays.items() if array is not None and array.dtype.name in FLOATS
        }

    def begin(self) -> None:
        """Measure and check the weights as they are before the first update."""
        weights = self._read_weights()
        self._initial_digests = {name: _hash_elements(array) for name, array in weights.items()}
        # A single number, such as a temperature, may be clamped back to where it began on purpose.
        self._undone = {name: [] for name, array in weights.items() if array.size > 1}
        first = self._measure_weights(weights, self._observed_training.location())
        for sample in first:
            self._alarms.check_values(sample)
        self._alarms.check_growth(first)
        if not self._observed_training.optimized():
            self._copy_weights(weights)

    def _copy_weights(self, weights: dict[str, Array]) -> None:
        """Keep copies from which to compute update ratios, if those are wanted."""
        if "updates" in self._watch:
            self._weights_before = {name: array.copy() for name, array in weights.items()}

    def note_micro_gradient(self, sample: TensorSample) -> None:
        """Note the gradient that one backward pass has made for a parameter."""
        self._latest_micro_stats[sample.name] = sample.stats
        if sample.stats.peak and sample.stats.finite:
            self._first_gradients.setdefault(sample.name, sample)

    def note_accumulation(self, name: str, onto_earlier: bool) -> None:
        """Note whether a new gradient was added onto an earlier one, to find a missing ``zero_grad()``."""
        if not onto_earlier:
            self._stale.pop(name, None)
        elif name in self._stale:
            self._stale[name] = True

    def was_updated_in_this_step(self, gradients: dict[str, Any]) -> bool:
        """Whether one of these parameters has been updated in this step already."""
        return any(self._last_update_steps.get(name) == self._log.step for name in gradients)

    def before_update(self, gradients: dict[str, Any]) -> None:
        """Check the gradients that an optimizer is about to take, and copy rows that should then move."""
        weights = self._read_weights()
        settings = self._observed_training.rates(gradients)
        self._location = self._observed_training.location()
        self._being_updated = list(gradients)
        self._watched_rows = {}
        self._last_update_steps |= dict.fromkeys(gradients, self._log.step)
        self._copy_weights({name: weights[name] for name in gradients if name in weights})
        taken = []
        for name, gradient in reversed(gradients.items()):  # in the order of the backward pass
            array = self._observed_training.read(gradient)
            if array is None:
                continue
            sample = self._log_gradient(name, array)
            taken.append(sample)
            if name in weights and name in settings:
                self._watch_rows(sample, array, weights[name], settings[name])
        self._alarms.check_growth(taken)
        self._alarms.note_update()

    def _log_gradient(self, name: str, gradient: Array) -> TensorSample:
        """Log a gradient as the optimizer takes it, and raise an alarm if it is stale."""
        log = self._log
        stats = self._gradient_stats(name, gradient)
        sample = log.add(log.make_sample("gradient", name, log.gradient_place(name), gradient, stats))
        if "signs" in self._watch:
            earlier = self._gradient_signs.get(name)
            self._gradient_signs[name] = samples.signs(gradient)
            sample.sign_agreement = samples.sign_agreement(self._gradient_signs[name], earlier)
        if self._stale.get(name):
            detail = "the gradient of the last update was never zeroed, and the new one was added to it"
            self._alarms.blame_parameter(sample, "stale", "keeps its old gradient", detail, self._location)
        self._stale[name] = False
        if stats.peak or not stats.finite:
            self._had_real_update.add(name)
        return sample

    def _watch_rows(
        self, sample: TensorSample, gradient: Array, weight: Array, settings: UpdateSettings
    ) -> None:
        """Copy the rows of a weight where its gradient is largest, to see whether the update moves them."""
        heaviest = sample.stats.heaviest_rows
        if heaviest is None or not sample.stats.finite or weight.shape != gradient.shape:
            return
        self._note_undone(sample, weight)
        rows = samples.rows_around_peak(gradient, heaviest)
        self._watched_rows[sample.name] = _WatchedRows(
            sample=sample,
            rows=rows,
            gradient=samples.as_fast_floats(np.atleast_1d(gradient)[rows])
            / self._observed_training.unscaled_by,
            weight=np.atleast_1d(weight)[rows].copy(),
            settings=settings,
        )

    def _note_undone(self, gradient: TensorSample, weight: Array) -> None:
        """Count this update if it finds the weight as the run began.

        Only an update that follows one that moved the weight can show that something has put it back.
        """
        if (seen := self._undone.get(gradient.name)) is None:
            return
        if (
            self._stalls.has_moved(gradient.name)
            and _hash_elements(weight) != self._initial_digests[gradient.name]
        ):
            del self._undone[gradient.name]
        elif not seen or self._stalls.has_moved(gradient.name):
            seen.append(gradient)

    def _gradient_stats(self, name: str, gradient: Array) -> TensorStats:
        """Measure a gradient, or reuse its statistics if it is that of the only backward pass, untouched."""
        known = self._latest_micro_stats.pop(name, None)
        if (
            known
            and known.peak
            and known.finite
            and self._log.micro_batch == 1
            and samples.matches_stats(gradient, known)
        ):
            return known
        return compute_tensor_stats(gradient, scale=self._observed_training.unscaled_by)

    def after_skipped_update(self) -> None:
        """Note the first gradient that has overflowed, since a loss scaler has skipped the update.

        It may be unknown so far: the overflow may have come after backward, or backward may not be watched.
        """
        log = self._log
        for name, gradient in reversed(self._observed_training.gradients().items()):
            array = self._observed_training.read(gradient)
            if array is None:
                continue
            stats = compute_tensor_stats(array)
            if not stats.finite:
                sample = log.make_sample("gradient", name, log.gradient_place(name), array, stats)
                self._alarms.check_values(sample, skippable=True)
                return

    def after_update(self) -> None:
        """Check that the update has moved the weights and written the moments, and log both."""
        self.count += 1
        self._last_update_position = next(self._log.positions)
        all_weights = self._read_weights()
        weights = {name: all_weights[name] for name in self._being_updated if name in all_weights}
        moments = self._read_moments(weights)
        for name, watched in self._watched_rows.items():
            moment_rows = {key: np.atleast_1d(array)[watched.rows] for key, array in moments[name].items()}
            if empty := find_empty_moment(watched.gradient, moment_rows):
                headline = f"gets a gradient but its {empty} stays zero"
                detail = f"the update did not write it; {SUSPECT_OPTIMIZER}"
                self._alarms.blame_parameter(watched.sample, "stuck", headline, detail, self._location)
            if watched.settings.learning:
                after = np.atleast_1d(weights[name])[watched.rows]
                self._stalls.note_update(
                    watched.sample, watched.gradient, watched.weight, after, moment_rows, watched.settings
                )
        if "moments" in self._watch:
            self._log_moments(moments)
        self._log_weights(weights, self._location)
        self._watched_rows = {}
        self._weights_before = {}
        self._being_updated = []

    def _read_moments(self, weights: dict[str, Array]) -> defaultdict[str, dict[str, Array]]:
        """Return the optimizer's float tensors that have their weight's shape, by parameter and key."""
        moments = defaultdict[str, dict[str, Array]](dict)
        for (name, key), tensor in self._observed_training.state().items():
            if name not in weights or key == "step":
                continue
            array = self._observed_training.read(tensor)
            if array is not None and array.shape == weights[name].shape and array.dtype.name in FLOATS:
                moments[name][key] = array
        return moments

    def _log_moments(self, moments: dict[str, dict[str, Array]]) -> None:
        log = self._log
        for name, by_key in moments.items():
            for key, array in by_key.items():
                place = Place(f"{name}.{key}", "state", name.rpartition(".")[0], "backward", self._location)
                sample = log.add(
                    log.make_sample("moment", place.name, place, array, compute_tensor_stats(array))
                )
                if key in FIRST_MOMENTS and name in self._gradient_signs:
                    signs = samples.signs(array)
                    sample.sign_agreement = samples.sign_agreement(signs, self._gradient_signs[name])

    def end_step_without_optimizer(self) -> None:
        """Log the weights after a step with no optimizer, as the user's or compiled code may update them."""
        weights = self._read_weights()
        self._log_weights(weights, self._observed_training.location())
        if not self.count:
            self._copy_weights(weights)

    def _measure_weights(self, weights: dict[str, Array], location: str) -> list[TensorSample]:
        """Make a sample of each weight, with its update ratio if a copy from before is at hand."""
        if not self._watch & {"weights", "updates"}:
            return []
        found = []
        for name, array in weights.items():
            place = Place(name, "state", name.rpartition(".")[0], "backward", location)
            sample = self._log.make_sample("weight", name, place, array, compute_tensor_stats(array))
            found.append(sample)
            if name in self._weights_before:
                sample.update_ratio = samples.update_ratio(self._weights_before[name], array)
        return found

    def _log_weights(self, weights: dict[str, Array], location: str) -> None:
        self._alarms.check_growth(
            [self._log.add(sample) for sample in self._measure_weights(weights, location)]
        )

    def conclude(self, *, optimized: bool) -> tuple[bool, list[str]]:
        """Raise the alarms for stuck parameters. Return whether any weight was updated, and the notes.

        ``optimized`` says that the monitor was given an optimizer.
        """
        for stall in self._stalls.conclude():
            self._alarms.blame_stall(stall, self._location)
        weights = self._read_weights()
        untouched = {
            name
            for name, array in weights.items()
            if name not in self._had_real_update and self._initial_digests.get(name) == _hash_elements(array)
        }
        moved = len(untouched) < len(weights)
        self._blame_undone(weights)
        self._blame_untouched(untouched, optimized=optimized, others_moved=moved)
        notes = []
        if lost := self._stalls.lost_in_rounding():
            notes.append(f"never moved, as every update was lost in rounding: {first_few(lost)}")
        return moved, notes

    def _blame_undone(self, weights: dict[str, Array]) -> None:
        """Blame the weights that something puts back after each update, while others learn."""
        learning = (self._had_real_update & weights.keys()) - self._undone.keys()
        if not any(weights[name].size > 1 for name in learning):
            return  # A loop that puts all its weights back, as in a search for a learning rate, means to.
        why = "the optimizer moves it, and something puts it back before the next update"
        for gradients in self._undone.values():
            if len(gradients) >= _UNDONE_UPDATES:
                self._alarms.blame_parameter(gradients[0], "stuck", _NEVER_MOVES, why)

    def _blame_untouched(self, untouched: set[str], *, optimized: bool, others_moved: bool) -> None:
        """Blame the weights that got a gradient, which no update ever took."""
        owned = self._observed_training.optimized()
        largest = max((sample.stats.rms for sample in self._first_gradients.values()), default=0.0)
        for name, sample in self._first_gradients.items():
            # Its gradient may have come after the last update, or all updates may have been skipped.
            waiting = sample.position > self._last_update_position if self.count else self._alarms.overflowing
            if name not in untouched or waiting:
                continue
            large_enough = (
                eps_of(sample.dtype) <= EPS32 and sample.stats.rms > _FAINT_GRADIENT_SHARE * largest
            )
            if optimized and name not in owned:
                why = "no optimizer has it; give it to one, or freeze it with requires_grad = False"
            elif self.count:
                why = "its gradient reached no update; was it zeroed between backward and step?"
            elif optimized and not others_moved:
                why = "the optimizer never took a step"
            elif others_moved and large_enough:
                why = "other parameters moved"
            else:
                continue
            self._alarms.blame_parameter(sample, "stuck", _NEVER_MOVES, why)
