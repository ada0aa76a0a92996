"""A recorded MindSpore call that can be run again, given other tensors, or written as a repro."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

from pytest_msprobe.frameworks import nests
from pytest_msprobe.frameworks.mindspore.environment import run_unwatched
from pytest_msprobe.frameworks.mindspore.replay import source_code
from pytest_msprobe.frameworks.mindspore.replay.rerun import BaselineRerun, with_settings
from pytest_msprobe.frameworks.mindspore.replay.snapshot import Arrays, Snapshot, run_snapshot
from pytest_msprobe.frameworks.protocol import Baseline
from pytest_msprobe.judge.call.replay import CannotReplay
from pytest_msprobe.judge.skips import Skip
from pytest_msprobe.repro.case import Case
from pytest_msprobe.repro.sample import Sample, StridePattern
from pytest_msprobe.trace.fingerprint import flatten
from pytest_msprobe.trace.records import Array
from pytest_msprobe.trace.slots import gradient_slot, is_gradient_slot

_MOST_AXES = 8  # a lone integer up to this is more likely an axis than a size


class Replay:
    """A recorded call with its results. It is MindSpore's form of the call in ``frameworks/protocol.py``."""

    run_unwatched = staticmethod(run_unwatched)

    def __init__(self, snapshot: Snapshot, results: Arrays) -> None:
        self._snapshot = snapshot
        self._results = results

    @property
    def snapshot(self) -> Snapshot:
        return self._snapshot

    def inputs(self) -> Arrays:
        return _flat_float64(self._snapshot.arrays)

    def outputs(self) -> Arrays:
        return _flat_float64(self._results)

    def against(self, baseline: Baseline) -> BaselineRerun:
        if not self._snapshot.callee.exact:
            raise CannotReplay(Skip.INPUTS_HIDDEN_BY_COMPILER)
        return BaselineRerun(self._snapshot, self._results, baseline)

    def sample(self) -> Sample:
        """Return the call's tensors and sizes, as the start of a search for a smaller failing case."""
        arrays = self._snapshot.arrays
        callee = self._snapshot.callee
        if callee.cell is not None or callee.unread:
            raise CannotReplay(Skip.TIED_TO_SIZES)
        sizes = {
            slot: leaf
            for slot, leaf in nests.leaves(_resizable_arguments(self._snapshot), "")
            if _is_size(slot, leaf)
        }
        return Sample(dict(arrays), {slot: StridePattern.dense(a.ndim) for slot, a in arrays.items()}, sizes)

    def varied(self, sample: Sample, baseline: Baseline) -> Replay:
        """Run the op on another sample, and return that call. Raises CannotReplay.

        MindSpore hands its kernels dense tensors, so the sample's arrangements do not matter.
        """
        original = self._snapshot
        arrays = {s: a for s, a in sample.values.items() if not is_gradient_slot(s)}
        given = nests.map_leaves(_resizable_arguments(original), "", sample.sizes.get)
        snapshot = dataclasses.replace(with_settings(original, given), arrays=arrays, wanted=())
        # The baseline goes first: where it raises for an index out of range, a device may be lost for good.
        BaselineRerun(snapshot, {}, baseline).redo("precise")
        try:
            results = run_snapshot(snapshot)
            if original.wanted:
                for output in original.grads:
                    grad = sample.values[gradient_slot(output)]
                    for axis, size in enumerate(results[output].shape):
                        grad = np.take(grad, np.arange(size), axis, mode="wrap")
                    arrays[gradient_slot(output)] = grad
                snapshot = dataclasses.replace(snapshot, wanted=original.wanted, saved=results.get("out"))
                results = run_snapshot(snapshot)
        except Exception as error:
            raise CannotReplay(Skip.OP_RAISED, type(error).__name__) from None
        return Replay(snapshot, results)

    def case(self, slot: str, root: Path, baseline: Baseline | None = None) -> Case:
        return source_code.write_case(self._snapshot, slot, root, baseline)


def _resizable_arguments(snapshot: Snapshot) -> dict[str, Any]:
    """Return the call's arguments and ``out_channel``, the one setting that follows a tensor's size."""
    settings = snapshot.callee.primitive.settings if snapshot.callee.primitive else {}
    return snapshot.callee.arguments | {key: settings[key] for key in settings.keys() & {"out_channel"}}


def _is_size(slot: str, argument: object) -> bool:
    """Whether an argument is likely a size, which has to change along with the tensors."""
    if type(argument) is not int:
        return False
    in_a_sequence = "." in slot
    return slot == "out_channel" or argument > (1 if in_a_sequence else _MOST_AXES)


def _flat_float64(arrays: Arrays) -> dict[str, Array]:
    with np.errstate(all="ignore"):
        return {slot: flatten(array).astype(np.float64) for slot, array in arrays.items()}
