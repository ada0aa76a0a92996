"""One recorded call, able to run again."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from pytest_msprobe.frameworks.protocol import Baseline
from pytest_msprobe.frameworks.torch import host
from pytest_msprobe.frameworks.torch.replay import execute, source_code, vary
from pytest_msprobe.frameworks.torch.replay.rerun import Redo
from pytest_msprobe.frameworks.torch.replay.snapshot import Frozen, Snapshot, at_home, freeze, view_of
from pytest_msprobe.frameworks.torch.unwatched import aside
from pytest_msprobe.judge.call.replay import NotRedone
from pytest_msprobe.repro.case import Case, NoRepro
from pytest_msprobe.repro.sample import Sample
from pytest_msprobe.trace.fingerprint import flatten
from pytest_msprobe.trace.records import Array

_SHARDED = "it cannot be run on one rank's part of its tensors"


class Replay:
    """Holds the call's tensors, detached, and copies them only when it is run again."""

    aside = staticmethod(aside)

    def __init__(self, snapshot: Snapshot, results: Mapping[str, torch.Tensor]) -> None:
        self._snapshot = snapshot
        self.results = {slot: host.detached(t) for slot, t in results.items()}

    @cached_property
    def snapshot(self) -> Snapshot:
        return aside(lambda: at_home(self._snapshot)) if self._snapshot.homes else self._snapshot

    @cached_property
    def _frozen(self) -> Frozen:
        snapshot = self.snapshot
        return aside(lambda: freeze(snapshot))

    def inputs(self) -> Mapping[str, Array]:
        memories, layouts = self._frozen
        return {
            slot: _wide(view_of(memories, layout))
            for slot, layout in layouts.items()
            if slot not in self.snapshot.same
        }

    def outputs(self) -> Mapping[str, Array]:
        return self._outputs

    @cached_property
    def _outputs(self) -> Mapping[str, Array]:
        return aside(lambda: _arrays(self.results))

    @cached_property
    def _faithful(self) -> bool:
        """A call on DTensors is often the same call on their local parts, and then gives the same bits."""
        snapshot = self.snapshot
        if not snapshot.sharded:
            return True
        frozen = self._frozen

        def same() -> bool:
            again = execute.run(snapshot, execute.laid_out(*frozen, {}, execute.AS_IT_WAS), execute.AS_IT_WAS)
            ours = execute.arrays(self.results)
            theirs = execute.arrays(again)
            return all(
                a.shape == theirs[slot].shape and a.tobytes() == theirs[slot].tobytes()
                for slot, a in ours.items()
            )

        try:
            return aside(same)
        except Exception:
            return False

    def against(self, baseline: Baseline) -> Redo:
        if not self._faithful:
            raise NotRedone(_SHARDED)
        return Redo(self.snapshot, self.results, lambda: self._frozen, baseline)

    def sample(self) -> Sample:
        return vary.sample_of(self.snapshot, *self._frozen)

    def varied(self, sample: Sample, baseline: Baseline) -> Replay:
        return Replay(*vary.perform(self.snapshot, sample, baseline))

    def case(self, slot: str, root: Path, baseline: Baseline | None = None) -> Case:
        if not self._faithful:
            raise NoRepro(_SHARDED)
        return source_code.write_case(self.snapshot, *self._frozen, slot, root, baseline)


def _wide(array: Array) -> Array:
    with np.errstate(all="ignore"):
        return flatten(array).astype(np.float64)


def _arrays(tensors: Mapping[str, torch.Tensor]) -> dict[str, Array]:
    return {slot: _wide(array) for slot, array in execute.arrays(tensors).items()}
