"""One recorded call, able to run again."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from pytest_msprobe.frameworks import nests
from pytest_msprobe.frameworks.mindspore import script
from pytest_msprobe.frameworks.mindspore.environment import aside
from pytest_msprobe.frameworks.mindspore.redo import Redo
from pytest_msprobe.frameworks.mindspore.snapshot import Arrays, Snapshot, run
from pytest_msprobe.frameworks.protocol import Baseline
from pytest_msprobe.repro.case import Case
from pytest_msprobe.repro.sample import Arrangement, Sample
from pytest_msprobe.trace.fingerprint import flatten
from pytest_msprobe.trace.records import Array
from pytest_msprobe.verdict.kernel.subject import NotRedone

_MOST_AXES = 8  # a lone integer up to this is more likely an axis than a size


class Replay:
    aside = staticmethod(aside)

    def __init__(self, snapshot: Snapshot, results: Arrays) -> None:
        self._snapshot, self._results = snapshot, results

    def inputs(self) -> Arrays:
        return _wide(self._snapshot.arrays)

    def outputs(self) -> Arrays:
        return _wide(self._results)

    def rerun(
        self, inputs: Arrays, *, precise: bool, arguments: Mapping[str, Any] | None = None, op: str = ""
    ) -> Arrays | None:
        if op:  # a primitive cannot be told from the name of its op
            return None
        snapshot, arrays = self._snapshot, self._snapshot.arrays
        shaped = {slot: _like(flat, arrays[slot]) for slot, flat in inputs.items()}
        try:
            redo = Redo(_with_arguments(snapshot, arguments or {}), self._results, Baseline())
            found = redo.in_float64(shaped) if precise else redo.redo("device", shaped)
        except Exception:  # no kernel, an argument that cannot be restored: the judge does without
            return None
        written = {slot: arrays[name] for slot in self._results if (name := slot[len("after.") :]) in arrays}
        return _wide({**{s: a for s, a in written.items() if s.startswith("after.")}, **found})

    def against(self, baseline: Baseline) -> Redo:
        if not self._snapshot.callee.exact:
            raise NotRedone("compiled code does not show all that went into it")
        return Redo(self._snapshot, self._results, baseline)

    def sample(self) -> Sample:
        arrays, callee = self._snapshot.arrays, self._snapshot.callee
        if callee.cell is not None or callee.unread:
            raise NotRedone("its arguments are tied to their sizes")
        sizes = {
            slot: leaf
            for slot, leaf in nests.leaves(_variable(self._snapshot), "")
            if type(leaf) is int and (leaf > (1 if "." in slot else _MOST_AXES) or slot == "out_channel")
        }
        return Sample(dict(arrays), {slot: Arrangement.dense(a.ndim) for slot, a in arrays.items()}, sizes)

    def varied(self, sample: Sample, baseline: Baseline) -> Replay:
        """MindSpore hands its kernels dense tensors, so the sample's arrangements do not matter."""
        original, arrays = (
            self._snapshot,
            {s: a for s, a in sample.values.items() if not s.startswith("grad.")},
        )
        given = nests.rebuild(_variable(original), "", sample.sizes.get)
        snapshot = replace(_with(original, given), arrays=arrays, wanted=())
        # The baseline goes first: where it raises for an index out of range, a device may be lost for good.
        Redo(snapshot, {}, baseline).redo("precise")
        try:
            results = run(snapshot)
            if original.wanted:
                for output in original.grads:
                    grad = sample.values[f"grad.{output}"]
                    for axis, size in enumerate(results[output].shape):
                        grad = np.take(grad, np.arange(size), axis, mode="wrap")
                    arrays[f"grad.{output}"] = grad
                snapshot = replace(snapshot, wanted=original.wanted, saved=results.get("out"))
                results = run(snapshot)
        except Exception as error:
            raise NotRedone(f"the op raised {type(error).__name__}") from None
        return Replay(snapshot, results)

    def case(self, slot: str, root: Path, baseline: Baseline | None = None) -> Case:
        return script.write_case(self._snapshot, slot, root, baseline)


def _variable(snapshot: Snapshot) -> dict[str, Any]:
    """The arguments of the call, and the one of a constructor's that follows a tensor's size."""
    settings = snapshot.callee.primitive.settings if snapshot.callee.primitive else {}
    return snapshot.callee.arguments | {key: settings[key] for key in settings.keys() & {"out_channel"}}


def _with(snapshot: Snapshot, given: Mapping[str, Any]) -> Snapshot:
    """With other arguments, of the call or of the primitive's constructor."""
    callee, primitive = snapshot.callee, snapshot.callee.primitive
    if (
        primitive
        and (settings := {k: given.get(k, v) for k, v in primitive.settings.items()}) != primitive.settings
    ):
        primitive = replace(primitive, settings=settings, instance=None)
    arguments = {key: given.get(key, value) for key, value in callee.arguments.items()}
    return replace(snapshot, callee=replace(callee, arguments=arguments, primitive=primitive))


def _with_arguments(snapshot: Snapshot, literals: Mapping[str, Any]) -> Snapshot:
    """Raises ValueError for what a golden does not keep as it was."""
    if any(leaf is ... or str(leaf).startswith("<") for _, leaf in nests.leaves(dict(literals), "")):
        raise ValueError(literals)
    primitive = snapshot.callee.primitive
    slots = {primitive.kind.title(slot): slot for slot in snapshot.callee.arguments} if primitive else {}
    given = {slots.get(key, key): tuple(v) if isinstance(v, list) else v for key, v in literals.items()}
    return _with(snapshot, given) if given else snapshot


def _like(flat: Array, like: Array) -> Array:
    return (flat.view(np.complex128) if like.dtype.kind == "c" else flat).reshape(like.shape)


def _wide(arrays: Arrays) -> dict[str, Array]:
    with np.errstate(all="ignore"):
        return {slot: flatten(array).astype(np.float64) for slot, array in arrays.items()}
