"""Do a call again, on the baseline or where it ran."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace

from pytest_msprobe.frameworks import nests
from pytest_msprobe.frameworks.protocol import Baseline
from pytest_msprobe.frameworks.torch import catalog, devices, host, npu, private
from pytest_msprobe.frameworks.torch.capture import triton_launches
from pytest_msprobe.frameworks.torch.capture.arguments import from_literal
from pytest_msprobe.frameworks.torch.capture.modes import KernelMode
from pytest_msprobe.frameworks.torch.compiling.region import Region
from pytest_msprobe.frameworks.torch.references import BUILT_IN
from pytest_msprobe.frameworks.torch.replay import dropout, dropout_masks, execute, kernel_survey, screen
from pytest_msprobe.frameworks.torch.replay.correctly_rounded import TIED_TO_DTYPE, ideal_kernels, unfused
from pytest_msprobe.frameworks.torch.replay.execute import AS_IT_WAS, Manner, Tensors
from pytest_msprobe.frameworks.torch.replay.numpy_kernels import numpy_kernels
from pytest_msprobe.frameworks.torch.replay.plain import plain_kernels
from pytest_msprobe.frameworks.torch.replay.screen.operands import Operands
from pytest_msprobe.frameworks.torch.replay.screen.parts import parts
from pytest_msprobe.frameworks.torch.replay.snapshot import Frozen, Snapshot, freeze
from pytest_msprobe.frameworks.torch.replay.without_float64 import reference_of
from pytest_msprobe.frameworks.torch.unwatched import aside
from pytest_msprobe.judge.call.replay import Arrays, NotRedone, Opaque, Piece, Way
from pytest_msprobe.trace.fingerprint import digest, flatten
from pytest_msprobe.trace.records import Array, Value
from pytest_msprobe.trace.slots import written_slot

_NEEDS_REFERENCE = "the baseline has no kernel for it; give it one with msprobe.register_reference"


def reference_for(snapshot: Snapshot, baseline: Baseline) -> Callable[..., Any] | None:
    name = snapshot.function.name
    reference = baseline.references.get(name) or (None if snapshot.function.foreign else BUILT_IN.get(name))
    if snapshot.function.raw:
        return triton_launches.reference_for(snapshot, reference)
    return reference or reference_of(snapshot)


def _without_narrowing(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if func is torch.ops.aten.view.dtype:
        raise NotRedone("it reads the bits of a tensor")
    if getattr(func, "_name", "") in private.probe("torch._library.custom_ops:OPDEFS", {}):
        with KernelMode(_without_narrowing):  # its kernel is Python, and a mode is off within an op
            return func.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args, **kwargs)

    return execute.without_narrow_dtypes(func, args, kwargs)


def _function_named(name: str) -> Callable[..., Any] | None:
    """torch's function for an op of a golden. A golden can name only ATen ops that return new tensors."""
    packet = getattr(torch.ops.aten, name, None)
    if not isinstance(packet, private.OpPacket) or name.startswith("_") or name.endswith("_"):
        return None
    if name in ("save", "from_file"):
        return None
    homes = (torch.nn.functional, torch, torch.Tensor)
    return next((getattr(home, name) for home in homes if callable(getattr(home, name, None))), None)


def _in_own_memory(tensors: Tensors) -> Tensors:
    """NumPy aligns memory less strictly than torch, and the order of a BLAS's sums goes with the address."""
    storages = {t.untyped_storage()._cdata: t.untyped_storage() for t in tensors.values() if t.is_cpu}
    copies = {key: storage.clone() for key, storage in storages.items()}
    return {
        s: host.like(t, copies[t.untyped_storage()._cdata]) if t.is_cpu else t for s, t in tensors.items()
    }


class Redo:
    """Use it aside."""

    def __init__(
        self, snapshot: Snapshot, results: Tensors, frozen: Callable[[], Frozen], baseline: Baseline
    ) -> None:
        self._snapshot = snapshot
        self._results = results
        self._frozen = frozen
        self._baseline = torch.device(baseline.device)
        self._portable = baseline.portable
        self._settings = baseline
        if isinstance(snapshot.func, Region):  # its eager form fits itself to the baseline
            snapshot.func.references = baseline.references
            self._portable = True
        self._reference = reference_for(snapshot, baseline)
        self._elsewhere = self._baseline.type != snapshot.device.type
        self._manner: Manner | None = None  # the most precise one that works
        if self._reference is None and self._takes_addresses():
            raise Opaque(triton_launches.NEEDS_REFERENCE)

    @property
    def independent(self) -> bool:
        return self._elsewhere or self._reference is not None

    @property
    def weak(self) -> bool:
        snapshot = self._snapshot
        manner = self._manner
        if self.independent or manner is None or snapshot.function.view:
            return False
        if snapshot.generator is not None:  # torch's own kernels around the draws are made exact
            return not snapshot.function.native
        floats = any(t.is_floating_point() or t.is_complex() for t in self._results.values())
        return not snapshot.function.native or (floats and manner.floats is None)

    @property
    def saturates(self) -> bool:
        return self._snapshot.device.type == "npu" and npu.saturates()

    @cached_property
    def _given(self) -> dict[str, Array]:
        snapshot = self._snapshot
        found = {}
        for slot, tensor in snapshot.tensors.items():
            if slot in snapshot.same:
                continue
            if slot in snapshot.before:
                found[slot] = snapshot.before[slot].view(host.numpy_type(tensor)).reshape(tuple(tensor.shape))
            elif (array := host.read(tensor)) is not None:
                found[slot] = array
            else:
                raise NotRedone("one of its inputs has been freed, or has a dtype that cannot be read")
        return found

    def arguments(self) -> Arrays:
        snapshot = self._snapshot
        unread = set(snapshot.written) - set(snapshot.strays) - snapshot.before.keys()
        return {slot: array for slot, array in self._given.items() if slot not in unread}

    def answers(self) -> Arrays:
        return self._answers

    @cached_property
    def _answers(self) -> Arrays:
        scratch = self._snapshot.function.scratch
        return execute.arrays({slot: t for slot, t in self._results.items() if slot not in scratch})

    def strays(self) -> Mapping[str, bool]:
        snapshot = self._snapshot
        return {} if snapshot.backward else {slot: slot in snapshot.before for slot in snapshot.strays}

    def changed_since(self, recorded: Mapping[str, Value]) -> set[str]:
        snapshot = self._snapshot
        changed = set()
        for slot in self._given.keys() & recorded.keys() - {*snapshot.written, *snapshot.zeroed}:
            now = host.read(snapshot.tensors[slot]) if slot in snapshot.before else self._given[slot]
            if (then := recorded[slot].summary) and now is not None:
                changed |= {slot} if then.digest != digest(flatten(now), recorded[slot].dtype) else set()
        return changed

    def overwritten_by_backward(self) -> list[str]:
        snapshot = self._snapshot
        if not snapshot.backward or not snapshot.function.native:  # a user's op may save memory that way
            return []
        tensors = execute.laid_out(*self._frozen(), {}, AS_IT_WAS)
        before = {slot: array.tobytes() for slot, array in execute.arrays(tensors).items()}
        try:
            execute.run(snapshot, tensors, AS_IT_WAS)
        except Exception as error:
            raise NotRedone(self._reason(error)) from None
        after = execute.arrays(tensors)
        kept = [] if self._aliased else [slot for slot in self.arguments() if slot not in snapshot.written]
        return [slot for slot in kept if after[slot].tobytes() != before[slot]]

    def redo(self, way: Way, inputs: Arrays | None = None) -> Arrays:
        try:
            if way == "device":
                return self._run(self._snapshot, AS_IT_WAS, inputs or {})
            if way == "again":
                return self._run(self._snapshot, AS_IT_WAS, inputs or {}, aligned=True)
            if way == "wide":
                return self._widely(inputs or {})
            if way == "float64":
                return self._run(self._on_baseline, Manner("cpu", torch.float64), inputs or {})
            if way == "other code":
                return self._by_other_code()
            if way in ("own", "plain"):
                return self._in_own_dtypes(way, inputs or {})
            if self._manner is None:
                return self._first(inputs or {})
            snapshot = self._on_baseline if way == "precise" else self._with_rounded_scalars()
            return self._precisely(snapshot, self._manner, inputs or {})
        except NotRedone:
            raise
        except Exception as error:
            raise NotRedone(self._reason(error)) from None

    def screen(self, slots: Collection[str], *, rough: bool) -> Iterator[Piece]:
        try:
            if self._can_be_split:
                yield from screen.pieces(self._operands(slots), rough=rough)
        except Exception as error:
            raise NotRedone(self._reason(error)) from error

    def parts(self) -> Iterator[Redo]:
        try:
            for part, results in parts(self._operands(self._answers.keys())) if self._can_be_split else ():
                yield Redo(part, results, partial(freeze, part), self._settings)
        except Exception as error:
            raise NotRedone(self._reason(error)) from error

    @cached_property
    def _can_be_split(self) -> bool:
        """Whether it is one of torch's own ops on real numbers, with no random draws and no aliasing."""
        snapshot = self._snapshot
        if not snapshot.function.native or self._reference is not None or snapshot.generator is not None:
            return False
        if self._baseline.type != "cpu" or any(slot.startswith("base.") for slot in snapshot.tensors):
            return False
        arrays = (*self._given.values(), *self._answers.values())
        return not self._aliased and all(array.dtype.kind != "c" for array in arrays)

    def _operands(self, slots: Collection[str]) -> Operands:
        return Operands(self._on_baseline, self._results, self._given, self._answers, slots)

    def altered(self, arguments: Mapping[str, Any], op: str) -> Redo:
        snapshot = self._snapshot
        named = dict(self._snapshot.arguments)
        if op:
            if (function := _function_named(op)) is None or snapshot.written:
                raise NotRedone("the golden's op cannot be told from its name")
            snapshot = replace(snapshot, func=function, function=catalog.describe(function))
        for key, value in arguments.items():
            if value is ...:
                named.pop(key, None)
                continue
            try:
                named[key] = from_literal(value)
            except Exception:
                raise NotRedone("an argument of the golden's cannot be restored") from None
        return Redo(replace(snapshot, arguments=named), self._results, self._frozen, self._settings)

    def _reason(self, error: Exception) -> str:
        """An error's own text may hold a path or a user's data, unless it is ours."""
        if self._reference is None:
            absent = isinstance(error, NotImplementedError) and self._elsewhere
            return _NEEDS_REFERENCE if absent else f"the baseline raised {type(error).__name__}"
        if isinstance(error, NotImplementedError) and self._reference in BUILT_IN.values():
            return str(error).rstrip(".")
        return f"its reference raised {type(error).__name__}"

    def _first(self, inputs: Arrays) -> Arrays:
        snapshot = self._on_baseline
        failure = Exception()
        for manner in self._manners():
            try:
                found = self._precisely(snapshot, manner, inputs)
            except Exception as error:
                failure = error
            else:
                self._manner = manner
                return found
        raise failure

    def _precisely(self, snapshot: Snapshot, manner: Manner, inputs: Arrays) -> Arrays:
        """A random op keeps its dtype, but the kernels around its draws can still be made exact."""
        if manner is not AS_IT_WAS:
            return self._run(snapshot, manner, inputs)
        with unfused(snapshot.function.name), ideal_kernels():
            return self._run(snapshot, manner, inputs)

    def _widely(self, inputs: Arrays) -> Arrays:
        if self._on_baseline.generator is not None:
            raise NotRedone("another dtype draws other numbers")
        with KernelMode(_without_narrowing):
            return self._run(self._on_baseline, Manner("cpu", torch.float64), inputs)

    def _manners(self) -> Iterator[Manner]:
        snapshot = self._snapshot
        name = self._snapshot.function.name
        home = str(self._baseline)
        if self._on_baseline.generator is not None and not (
            "attention" in name and snapshot.device.type == "cpu"
        ):
            yield AS_IT_WAS  # another dtype draws other numbers
            return
        reinterprets = name == "view" and any(isinstance(v, torch.dtype) for v in snapshot.arguments.values())
        copies = snapshot.function.view and not snapshot.backward  # its gradient takes a kernel
        if self._reference or not (copies or reinterprets or TIED_TO_DTYPE.search(name)):
            yield Manner(home if devices.has_float64(self._baseline) else "cpu", torch.float64)
            if any(t.is_floating_point() and t.element_size() < 4 for t in snapshot.tensors.values()):
                yield Manner(home, torch.float32)
        yield Manner(home)

    @cached_property
    def _on_baseline(self) -> Snapshot:
        snapshot = self._snapshot
        if snapshot.generator is not None and dropout.is_masking(snapshot.function):
            return replace(snapshot, func=self._same_mask(), generator=None)
        if snapshot.generator is not None and self._elsewhere:
            hint = "; dropout=False turns that off" * dropout.has_rate(snapshot.function.name)
            raise NotRedone(f"it draws random numbers, and the baseline draws others{hint}")
        if self._reference is not None:
            return replace(snapshot, func=self._reference)
        dispatched = isinstance(snapshot.func, private.OpOverload | private.OpPacket)
        if self._elsewhere and not snapshot.function.native and not (dispatched or self._portable):
            raise NotRedone(_NEEDS_REFERENCE)  # it may hand the baseline's memory to the device
        if (
            snapshot.function.name == "rms_norm"
            and snapshot.function.native
            and snapshot.tensors[next(iter(snapshot.tensors))].element_size() < 8
        ):
            key = "3" if "3" in snapshot.arguments else "eps"
            if snapshot.arguments.get(key) is None:  # the default is the dtype's own epsilon
                return replace(snapshot, arguments=snapshot.arguments | {key: torch.finfo(torch.float32).eps})
        return snapshot

    def _takes_addresses(self) -> bool:
        """Whether the kernel of a custom op works by address, which cannot be seen while it is recorded."""
        snapshot = self._snapshot
        if not (catalog.is_extension(snapshot.func) or snapshot.function.partly_unseen):
            return False
        # A kernel that the dispatcher has for the baseline's device is other code, and checks its dtypes.
        return aside(
            lambda: kernel_survey.takes_addresses(snapshot, self._frozen(), only_in_python=self._elsewhere)
        )

    def _same_mask(self) -> Callable[..., Any]:
        """The device's dropout on ones shows which elements it keeps."""
        snapshot = replace(self._snapshot, backward=(), needs_grad=())
        first = next(iter(snapshot.tensors))
        ones = {first: np.ones(tuple(snapshot.tensors[first].shape))}
        kept = execute.run(snapshot, execute.laid_out(*self._frozen(), ones, AS_IT_WAS), AS_IT_WAS)
        mask = next(iter(execute.arrays(kept).values())) != 0
        if not self._snapshot.backward:
            dropout_masks.require_plausible(snapshot, np.asarray(mask))
        return dropout.with_mask(snapshot.function.name, np.asarray(mask), bool(snapshot.written))

    def _with_rounded_scalars(self) -> Snapshot:
        snapshot = self._on_baseline
        floats = [t.dtype for t in snapshot.tensors.values() if t.is_floating_point()] or [torch.float32]

        def rounded(_: str, leaf: Any) -> Any:
            return torch.tensor(leaf, dtype=floats[0]).item() if isinstance(leaf, float) else leaf

        return replace(snapshot, arguments=nests.rebuild(snapshot.arguments, "", rounded))

    def _by_other_code(self) -> Arrays:
        if self._reference is None and not self._snapshot.function.native:
            raise NotRedone("a user's own code may have changed, and would agree with itself")
        with nullcontext() if self.independent else numpy_kernels():
            return self._run(self._on_baseline, Manner("cpu", torch.float64), {})

    def _in_own_dtypes(self, way: Way, inputs: Arrays) -> Arrays:
        """Where the baseline is the device under test, its kernels cannot vouch for themselves."""
        snapshot = self._on_baseline
        kernels: AbstractContextManager[object] = nullcontext() if self.independent else ideal_kernels()
        if way == "plain":
            kernels = plain_kernels(snapshot.function.name, snapshot.device, backward=bool(snapshot.backward))
        with kernels:
            return self._run(snapshot, Manner(str(self._baseline)), inputs)

    @cached_property
    def _aliased(self) -> bool:
        snapshot = self._snapshot
        places = {
            s: t.untyped_storage()._cdata for s, t in snapshot.tensors.items() if s not in snapshot.same
        }
        return any(
            places.get(slot) == place
            for slot in snapshot.written
            for other, place in places.items()
            if other != slot
        )

    def _run(self, snapshot: Snapshot, manner: Manner, inputs: Arrays, *, aligned: bool = False) -> Arrays:
        """The baseline gets dense tensors where it can, so that a fault with strides cannot be shared."""
        strided = catalog.READS_STRIDES.search(snapshot.function.name) or snapshot.generator is not None
        if manner is AS_IT_WAS or strided or self._aliased:
            tensors = execute.laid_out(*self._frozen(), inputs, manner)
            tensors = _in_own_memory(tensors) if aligned else tensors
        else:
            tensors = {
                slot: self._dense(slot, inputs.get(slot, array), manner)
                for slot, array in self._given.items()
            }
        # BatchNorm, for one, writes arguments that it does not declare.
        declared = {snapshot.same.get(slot, slot) for slot in snapshot.written if slot not in snapshot.strays}
        watched = (
            {}
            if snapshot.backward
            else {
                slot: np.array(host.read(tensors[snapshot.same.get(slot, slot)]))
                for slot in snapshot.tensors
                if (slot in snapshot.strays or (slot in snapshot.before and not self._aliased))
                and snapshot.same.get(slot, slot) not in declared
            }
        )
        found = execute.arrays(execute.run(snapshot, tensors, manner))
        for slot, before in watched.items():
            found[written_slot(slot)] = after = np.asarray(host.read(tensors[slot]))
            if before.tobytes() == after.tobytes():
                del found[written_slot(slot)]
        return found

    def _dense(self, slot: str, values: Array, manner: Manner) -> torch.Tensor:
        """A tensor that the call was given on the host, such as the lengths of a CTC loss, stays there."""
        own = self._snapshot.tensors[slot]
        tensor = host.to_torch(np.array(values, manner.dtype(self._given[slot].dtype), order="C"))
        return tensor if own.device.type != self._snapshot.device.type else tensor.to(manner.device)
