"""Do a call again on the baseline: with a NumPy reference, or else with MindSpore's CPU kernels."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

import mindspore as ms
import numpy as np

from pytest_msprobe.frameworks import nests
from pytest_msprobe.frameworks.mindspore import devices, host
from pytest_msprobe.frameworks.mindspore.environment import aside
from pytest_msprobe.frameworks.mindspore.references import built_in_references
from pytest_msprobe.frameworks.mindspore.replay.snapshot import Arrays, Snapshot, run, run_reference
from pytest_msprobe.frameworks.protocol import Baseline
from pytest_msprobe.judge.call.replay import NotRedone, Piece, Way
from pytest_msprobe.trace.records import Array, Value
from pytest_msprobe.trace.slots import argument_slot, is_written_slot

_NEEDS_REFERENCE = "the baseline has no kernel for it; give it one with msprobe.register_reference"


class Redo:
    def __init__(self, snapshot: Snapshot, results: Arrays, baseline: Baseline) -> None:
        self._snapshot = snapshot
        self._results = results
        self._baseline = baseline.device
        self._settings = baseline
        self._given = baseline.references.get(snapshot.name)
        # Looked up here, since ``redo`` would turn the error for a missing ``autograd`` into "not compared".
        self._built_in = None if self._given else _built_in_reference(snapshot)
        self._narrow = False  # whether float64 has failed

    @property
    def independent(self) -> bool:
        return (
            bool(self._given or self._built_in) or self._baseline.partition(":")[0] != self._snapshot.device
        )

    @property
    def weak(self) -> bool:
        own_code = self._snapshot.callee.primitive is None and self._snapshot.name not in (
            "getitem",
            "setitem",
        )
        primitive = self._snapshot.callee.primitive
        own_code |= primitive is not None and primitive.kind.primitive == "Custom"
        # A float that is made from no float is not made any wider by its inputs.
        made = any(map(host.is_float, self._results.values())) and not any(
            map(host.is_float, self._snapshot.operands.values())
        )
        return not self.independent and (own_code or self._narrow or made)

    saturates = False

    def arguments(self) -> Arrays:
        return self._snapshot.arrays

    def answers(self) -> Arrays:
        return self._results

    def strays(self) -> Mapping[str, bool]:
        """MindSpore does not declare what an op writes, so the baseline has to write the same."""
        return {argument_slot(slot): True for slot in self._results if is_written_slot(slot)}

    def changed_since(self, recorded: Mapping[str, Value]) -> set[str]:
        return set()  # they are copies

    def overwritten_by_backward(self) -> list[str]:
        return []

    def parts(self) -> Iterator[Redo]:
        return iter(())

    def screen(self, slots: Collection[str], *, rough: bool) -> Iterator[Piece]:
        return iter(())

    def redo(self, way: Way, inputs: Arrays | None = None) -> Arrays:
        snapshot = self._snapshot
        inputs = inputs or {}
        try:
            if way in ("device", "again"):
                return aside(lambda: run(_with(snapshot, inputs, None)))
            if way == "own" and self.independent:
                return self._own(inputs)
            if way == "scalars":
                return self._on_baseline(_with(_with_rounded_scalars(snapshot), inputs, np.float64))
            if way == "precise":
                return self._precisely(inputs)
            if way == "float64" or (way == "other code" and (self._given or self._built_in)):
                return self._in_float64(inputs)
            if way == "wide":
                return self._widely(inputs)
        except NotRedone:
            raise
        except Exception as error:
            raise NotRedone(self._reason(error)) from None
        raise NotRedone("the op cannot vouch for itself")

    def altered(self, arguments: Mapping[str, Any], op: str) -> Redo:
        if op:
            raise NotRedone("a primitive cannot be told from the name of its op")
        return Redo(_with_arguments(self._snapshot, arguments), self._results, self._settings)

    def _in_float64(self, inputs: Arrays) -> Arrays:
        return self._on_baseline(_with(self._snapshot, inputs, np.float64))

    def _widely(self, inputs: Arrays) -> Arrays:
        snapshot = _with(self._snapshot, inputs, np.float64)
        if snapshot.callee.function is None or snapshot.wanted or self._given:
            return self._on_baseline(snapshot)

        def uncast() -> Arrays:
            with devices.on(self._baseline), _without_narrowing():
                return run(snapshot)

        return aside(uncast)

    def _precisely(self, inputs: Arrays) -> Arrays:
        if not self._narrow:
            try:
                return self._in_float64(inputs)
            except Exception:
                if inputs or self._given:
                    raise
                self._narrow = True
        return self._on_baseline(_with(self._snapshot, inputs, np.float32))

    def _own(self, inputs: Arrays) -> Arrays:
        """Sound kernels work in float32 for the half types too, and round once."""
        snapshot = self._snapshot
        primitive = self._snapshot.callee.primitive
        is_log_softmax = primitive is not None and primitive.kind.primitive == "LogSoftmax"
        if snapshot.saved is not None and primitive and is_log_softmax and not inputs:
            # Its backward pass goes on from the forward result, whose rounding it makes several times larger.
            grad = snapshot.grads["out"]
            saved = snapshot.saved.astype(np.float64)
            total = grad.astype(np.float64).sum(primitive.settings["axis"], keepdims=True)
            return {"grad.0": (grad - np.exp(saved) * total).astype(grad.dtype)}
        wide = any(array.dtype.name in ("float64", "complex128") for array in self._snapshot.arrays.values())
        found = self._on_baseline(_with(self._snapshot, inputs, np.float64 if wide else np.float32))
        return {slot: found[slot].astype(ours.dtype) for slot, ours in self._results.items() if slot in found}

    def _on_baseline(self, snapshot: Snapshot) -> Arrays:
        if self._built_in is not None:
            try:
                with np.errstate(all="ignore"):
                    return run_reference(snapshot, self._built_in)
            except NotImplementedError:
                self._built_in = None
        given = self._given
        primitive = snapshot.callee.primitive

        def natively() -> Arrays:
            with devices.on(self._baseline):
                return run(snapshot if given is None or primitive is None else _bare(snapshot), given)

        return aside(natively)

    def _reason(self, error: Exception) -> str:
        """An error's own text may hold a path or a user's data."""
        if self._given is not None:
            return f"its reference raised {type(error).__name__}"
        return f"the baseline raised {type(error).__name__}" if self._built_in else _NEEDS_REFERENCE


def _built_in_reference(snapshot: Snapshot) -> Callable[..., Any] | None:
    """Return our NumPy reference for the call, if there is one. They cover only real floating-point ops."""
    primitive = snapshot.callee.primitive
    if primitive is None:
        return None
    arrays = snapshot.arrays.values()
    if arrays and not any(map(host.is_float, arrays)):
        return None
    if any(array.dtype.kind == "c" for array in arrays):
        return None
    return built_in_references().get(primitive.kind.primitive)


def _without_narrowing() -> Any:
    class Wide(ms.MsDispatchMode):  # type: ignore[misc]
        def __ms_dispatch__(self, func: Any, args: Any, kwargs: Any = None) -> Any:
            result = func(*args)
            narrowed = func.name == "Cast" and result.dtype in (ms.float32, ms.float16, ms.bfloat16)
            return args[0] if narrowed and getattr(args[0], "dtype", None) == ms.float64 else result

    return Wide()


def _bare(snapshot: Snapshot) -> Snapshot:
    """A user's reference takes a primitive's settings as keywords."""
    callee = snapshot.callee
    assert callee.primitive is not None
    return replace(snapshot, callee=replace(callee, arguments=callee.arguments | callee.primitive.settings))


def _with(snapshot: Snapshot, inputs: Arrays, floats: type[np.generic] | None) -> Snapshot:
    def converted(array: Array, like: Array) -> Array:
        dtype = like.dtype if floats is None or not host.is_float(like) else np.dtype(floats)
        with np.errstate(all="ignore"):
            return np.asarray(array).astype(
                np.result_type(dtype, np.complex64) if like.dtype.kind == "c" else dtype
            )

    arrays = {slot: converted(inputs.get(slot, array), array) for slot, array in snapshot.arrays.items()}
    unread = {
        slot: (shape, converted(blank := np.zeros((), dtype), blank).dtype.name)
        for slot, (shape, dtype) in snapshot.callee.unread.items()
    }
    return replace(snapshot, arrays=arrays, callee=replace(snapshot.callee, unread=unread))


def _with_rounded_scalars(snapshot: Snapshot) -> Snapshot:
    dtype = next((array.dtype for array in snapshot.arrays.values() if host.is_float(array)), np.dtype("f"))

    def rounded(_: str, leaf: Any) -> Any:
        return float(np.asarray(leaf).astype(dtype).real) if isinstance(leaf, float) else leaf

    arguments = nests.rebuild(snapshot.callee.arguments, "", rounded)
    return replace(snapshot, callee=replace(snapshot.callee, arguments=arguments))


def with_settings(snapshot: Snapshot, given: Mapping[str, Any]) -> Snapshot:
    """With other arguments, of the call or of the primitive's constructor."""
    callee = snapshot.callee
    primitive = snapshot.callee.primitive
    if (
        primitive
        and (settings := {k: given.get(k, v) for k, v in primitive.settings.items()}) != primitive.settings
    ):
        primitive = replace(primitive, settings=settings, instance=None)
    arguments = {key: given.get(key, value) for key, value in callee.arguments.items()}
    return replace(snapshot, callee=replace(callee, arguments=arguments, primitive=primitive))


def _with_arguments(snapshot: Snapshot, literals: Mapping[str, Any]) -> Snapshot:
    """Raises NotRedone for what a golden does not keep as it was."""
    if any(leaf is ... or str(leaf).startswith("<") for _, leaf in nests.leaves(dict(literals), "")):
        raise NotRedone("an argument of the golden's cannot be restored")
    primitive = snapshot.callee.primitive
    slots = {primitive.kind.title(slot): slot for slot in snapshot.callee.arguments} if primitive else {}
    given = {slots.get(key, key): tuple(v) if isinstance(v, list) else v for key, v in literals.items()}
    return with_settings(snapshot, given) if given else snapshot
