"""Record one call as an op: its inputs before it runs, its outputs and changed arguments after."""

from __future__ import annotations

import dataclasses
import os
import threading
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import torch
import xxhash
from msgspec import Struct
from msgspec.structs import replace

from pytest_msprobe.frameworks import nests
from pytest_msprobe.frameworks.protocol import Sink
from pytest_msprobe.frameworks.results import OuterCall
from pytest_msprobe.frameworks.torch import environment, host, npu, private
from pytest_msprobe.frameworks.torch.capture import arguments, unreadable
from pytest_msprobe.frameworks.torch.capture.deferred import Deferred
from pytest_msprobe.frameworks.torch.capture.out_arguments import Destinations
from pytest_msprobe.frameworks.torch.capture.reading import Reading
from pytest_msprobe.frameworks.torch.capture.saved_inputs import Keeper
from pytest_msprobe.frameworks.torch.capture.unseen_writes import POINTERS, UnseenWrites, is_called_by_torch
from pytest_msprobe.frameworks.torch.capture.values import ValueTable
from pytest_msprobe.frameworks.torch.catalog import Function
from pytest_msprobe.frameworks.torch.distributed import callers
from pytest_msprobe.frameworks.torch.replay.call import Replay
from pytest_msprobe.frameworks.torch.replay.snapshot import Snapshot, take
from pytest_msprobe.trace.builder import Builder
from pytest_msprobe.trace.records import Array, Collective, Kind, Op, Scope
from pytest_msprobe.trace.slots import written_slot

if TYPE_CHECKING:
    from pytest_msprobe.frameworks.torch.capture.device_graphs import Graph
    from pytest_msprobe.frameworks.torch.capture.triton_launches import Launch

T = TypeVar("T")

_CPU = torch.device("cpu")
_SMALL = 1 << 13  # inputs up to this size are always copied: BatchNorm writes its statistics undeclared


class _Process:
    """Asking the system for the process's id would cost a call at every op."""

    id = os.getpid()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: setattr(_Process, "id", os.getpid()))


class ThreadState(threading.local):
    def __init__(self) -> None:
        self.scopes: list[Scope] = []
        self.outer: OuterCall | None = None
        self.lane = ""
        self.inside_op = False
        self.functional = False  # the op is a functional collective
        self.collective: Collective | None = None  # the first that the running op has launched
        self.running: Op | None = None  # for a recorder that keeps time
        self.users_own = False
        self.used_extensions = False  # the running op has called a custom op of torch.ops
        self.used_addresses = False  # the running op has launched a kernel that takes them
        self.launch: Launch | None = None  # if the running op is a Triton kernel
        self.leaving: Scope | None = None  # the module call whose outputs are being read


class Call(Struct, gc=False):
    """A call in progress."""

    op: Op
    function: Function
    named: dict[str, Any]
    tensors: dict[str, torch.Tensor]
    declared: list[str]
    watched: bool
    inputs: dict[str, Reading] = {}
    outputs: dict[str, Reading] = {}
    results: dict[str, torch.Tensor] = {}
    before: dict[str, Array] = {}  # copies of the inputs that it may overwrite
    keeps: bool = False
    snapshot: Snapshot | None = None
    generator: torch.Tensor | None = None
    device: torch.device = _CPU
    sizes: dict[str, int] | None = None
    index: int | None = None
    flag_was_clear: bool = False  # an npu's saturation flag


class Recorder:
    def __init__(self, builder: Builder, sink: Sink, root: Path, *, distributed: bool) -> None:
        self.builder = builder
        self.options = builder.options
        self.sink = sink
        self.distributed = distributed
        self.values = ValueTable(builder, samples=not distributed)
        self.keeper = Keeper(builder.note, spills=self.values.on_device is None)
        self._deferred = Deferred(sink) if self.values.on_device else None
        self._destinations = Destinations(builder)
        self.thread = ThreadState()
        self.locator = callers.locator(root)
        self.failure: Exception | None = None
        self.open = self.used = False
        self.capture: Graph | None = None  # the graph that is being captured; nothing is open meanwhile
        self.unseen = UnseenWrites(self)
        self.values.unseen = self.unseen if self.unseen.enabled else None
        self._lock = threading.RLock()
        self._process = _Process.id

    @property
    def active(self) -> bool:
        """A forked child, such as a DataLoader's worker, inherits the recorder but must not use it."""
        return self.open and self.failure is None and _Process.id == self._process

    def quietly(self, work: Callable[..., T], *args: Any) -> T | None:
        """Hidden from every mode, one thread at a time. A failure waits for the end of the check."""
        if not self.open or self.failure is not None or _Process.id != self._process:
            return None
        try:
            with self._lock, private.no_function_modes():
                if not (
                    private.count_dispatch_modes() or private.transforms_active() or private.is_tracing()
                ):
                    return work(*args)
                with private.no_dispatch_modes(), private.no_transforms(), private.no_tracing():
                    return work(*args)
        except Exception as error:
            self.failure = error
            return None

    def note_address(self, tensor: object, how: str, *, listening: bool) -> None:
        """The block asks for a tensor's memory, by the method ``how``."""
        if not isinstance(tensor, torch.Tensor) or (how in POINTERS and is_called_by_torch()):
            return
        if listening:
            self.quietly(self.unseen.exposed, tensor, how)
        elif how == "data_ptr" and self.thread.inside_op:
            self.thread.used_addresses = True

    def note_unrecorded(self, name: str, *, listening: bool) -> None:
        """A launch or a replay is no op of its own: it is part of another, or the golden is too old."""
        self.thread.used_addresses |= self.thread.inside_op
        if listening and not self.unseen.enabled:
            self.builder.note(
                f"the golden is too old to hold what {name} writes; record it again to compare that"
            )

    def lane(self) -> str:
        return self.thread.lane + "backward" if private.graph_task() >= 0 else self.thread.lane

    def scope(self) -> Scope:
        lane = self.lane()
        scopes = self.thread.scopes
        step = self.builder.step
        if not scopes:
            return Scope("", -1, step, lane)
        scope = scopes[-1]
        return scope if scope.lane == lane and scope.step == step else replace(scope, step=step, lane=lane)

    def begin(
        self,
        func: Callable[..., Any],
        function: Function,
        named: dict[str, Any],
        backward: bool = False,
        of: Call | None = None,
    ) -> Call:
        """``backward`` marks a kernel of the backward pass, and ``of`` is the call that it belongs to."""
        tensors, template = arguments.separate(named)
        declared = []
        read = tensors
        if not function.simple or "out" in named or "inplace" in named:
            first = next(iter(tensors), "").partition(".")[0]
            declared = [s for s in tensors if function.declares_write(s.partition(".")[0], first, named)]
            read = {s: t for s, t in tensors.items() if function.reads(s.partition(".")[0], first, named)}
        if self._deferred and function.tracks:  # with no hash to tell, take it that its statistics change
            declared = declared + [
                s for s, t in tensors.items() if s in function.tracks and t.ndim == 1 and _trains(named)
            ]
        op, watched = self._identify(function, backward, of)
        op.foreign = function.foreign or (of is not None and of.op.foreign)
        call = Call(op, function, named, tensors, declared, watched)
        if not watched:
            return call
        call.keeps = (
            self.builder.selection.keeps_tensors(op.name, op.op, op.scope.module)
            and self.options.level != "module"
        )
        if not function.native:
            self.thread.used_addresses = self.thread.used_extensions = False
            for tensor in tensors.values():
                self.unseen.claim(tensor)
        self._read_inputs(call, read)
        call.device = device = _device(named, tensors)
        if device is not _CPU:
            op.device = device.type
            call.flag_was_clear = (
                op.device == "npu" and not self._deferred and npu.saturates() and not npu.overflowed()
            )
        if function.random:
            call.generator = _generator_state(named, device)
        autocast = None if function.kernel else _autocast(op.device)
        if autocast and any(reading.form.dtype != "int64" for reading in call.inputs.values()):
            op.autocast = autocast
        if self.sink.replays:
            call.snapshot = take(
                func, function, template, tensors, call.inputs, declared, call.before, device, autocast
            )
        return call

    def _read_inputs(self, call: Call, read: Mapping[str, torch.Tensor]) -> None:
        function = call.function
        look_up = self.values.look_up
        if function.view:
            for slot, tensor in read.items():
                call.inputs[slot] = look_up(tensor, trusting=not call.keeps)
            return
        if function.name.startswith("resize_"):
            call.sizes = {slot: call.tensors[slot].numel() for slot in call.declared}
        written = {_storage(call.tensors[slot]) for slot in call.declared} if call.declared else ()
        copies = self.sink.replays or call.keeps
        copied = 0
        for slot, tensor in read.items():
            at_risk = not function.native or (bool(written) and _storage(tensor) in written)
            call.inputs[slot] = reading = look_up(tensor, again=not at_risk)
            if not copies or not reading.digest:
                continue
            if reading.form.size <= _SMALL and reading.address:
                call.before[slot] = reading.flat = reading.copy()
            elif (at_risk or reading.form.size <= _SMALL) and (flat := reading.elements()) is not None:
                call.before[slot] = reading.flat = self.keeper.copy(flat, copied)
                copied += flat.nbytes

    def _identify(self, function: Function, backward: bool, of: Call | None) -> tuple[Op, bool]:
        if of is not None:
            name = self.builder.name(of.op.scope, f"{of.op.name}.backward/{function.name}")
            scope = replace(of.op.scope, step=self.builder.step)
            op = Op(name, of.op.op, scope, phase="backward", location=of.op.location, forward=of.index)
            return op, of.watched and self.options.phase != "forward" and self.builder.selection.in_step
        scope = self.scope()
        name = self.builder.name(scope, f"{scope.module}/{function.name}" if scope.module else function.name)
        watched = self.builder.selection.admits(name, function.name, scope.module)
        watched &= not (backward and self.options.phase == "forward")
        location = self.locator.here(skip=4) if watched else ""
        op = Op(name, function.name, scope, "op", "backward" if backward else "forward", location)
        if scope.call < 0 and (outer := self.thread.outer) is not None:
            op.method = outer.method
            outer.ran_ops = True
        return op, watched

    def end(self, call: Call, result: Any) -> None:
        tensors = call.tensors
        op = call.op
        call.results = results = arguments.tensors_in(result, "out")
        if call.declared:
            written = {id(tensors[slot]) for slot in call.declared}
            results = {slot: t for slot, t in results.items() if id(t) not in written}
            call.results = results | {written_slot(slot): tensors[slot] for slot in call.declared}
        if self.distributed:
            op.collective = self.thread.collective
            self.thread.collective = None
            call.snapshot = None if op.collective else call.snapshot
        if not call.watched or (self.options.phase == "backward" and op.phase == "forward"):
            self._skip(call, results)
        else:
            self._read_outputs(call, results)
        if call.function.blank:
            for tensor in results.values():
                self.unseen.allocated(tensor, op.location)
        if not call.watched:
            return
        self._describe(call)
        if self.values.has_met_unreadable:
            unreadable.note(self.builder, op, call.inputs | call.outputs)
        if (snapshot := call.snapshot) is not None:
            if not call.function.native and self.thread.used_addresses:
                snapshot.function = dataclasses.replace(call.function, raw=True)
            elif not call.function.native and self.thread.used_extensions:
                snapshot.function = dataclasses.replace(call.function, partly_unseen=True)
            if call.results is not results:
                snapshot.written = tuple(slot for slot in tensors if written_slot(slot) in call.results)
                snapshot.strays = tuple(slot for slot in snapshot.written if slot not in call.declared)
            if op.generator and not any(isinstance(v, torch.Generator) for v in call.named.values()):
                snapshot.generator = call.generator
            if snapshot.written:
                self._destinations.forget_junk(op, snapshot, call.results)
        if call.outputs:
            kept: list[Reading] = []
            if call.keeps:  # a large input that was overwritten unannounced has no copy of what it held
                kept = [
                    r
                    for s, r in call.inputs.items()
                    if written_slot(s) not in call.outputs or s in call.before
                ]
                kept += call.outputs.values()
            call.index = self.emit(op, partial(Replay, snapshot, call.results) if snapshot else None, kept)
            if call.declared and not call.function.native:
                self.note_raw_writes(call.index, (tensors[slot] for slot in call.declared))

    def _describe(self, call: Call) -> None:
        function = call.function
        op = call.op
        op.arguments = arguments.literals(call.named, function.native)
        op.kernel = function.kernel
        if not call.tensors and any(tensor.is_meta for tensor in call.results.values()):
            op.device = "meta"  # a mode beneath ours has chosen it
        if len(call.inputs) < len(call.tensors):
            op.arguments |= _forms(call)
        for slot, reading in call.inputs.items():
            op.inputs[slot] = reading.value
        for slot, reading in call.outputs.items():
            op.outputs[slot] = reading.value
        if function.family and any(reading.form.dtype == "float32" for reading in call.inputs.values()):
            op.precision = environment.declared_precision(function.family, op.device)
        if call.generator is not None:
            state = _digest(call.generator)
            op.generator = None if state == _digest(_generator_state(call.named, call.device)) else state
        if call.flag_was_clear and npu.overflowed():
            self.builder.note(
                f"{op.name.partition('#')[0]} at {op.location} overflowed: "
                "the npu clamped a result and set its saturation flag"
            )

    def _skip(self, call: Call, results: Mapping[str, torch.Tensor]) -> None:
        shared = {_storage(tensor) for tensor in call.tensors.values()}
        for tensor in results.values():
            if _storage(tensor) not in shared:
                self.values.lose_track(tensor, written=False, blank=call.function.blank)
        for slot in call.declared:
            self.values.lose_track(call.tensors[slot], written=True)

    def _read_outputs(self, call: Call, results: Mapping[str, torch.Tensor]) -> None:
        function = call.function
        values = self.values
        changed = self._read_written(call) if call.declared else {}
        if not function.view:
            touched = {id(reading.memory) for reading in changed.values()} if changed else ()
            for slot, reading in call.inputs.items():
                if id(reading.memory) not in touched and not values.is_unchanged(reading):
                    reading.memory.doubtful = True
                    changed[written_slot(slot)] = values.overwrite(call.tensors[slot])
                    call.results = call.results | {written_slot(slot): call.tensors[slot]}
        base = None if changed else next(iter(call.inputs.values()), None)
        for slot, tensor in results.items():
            blank = function.blank or slot in function.scratch
            call.outputs[slot] = values.produce(tensor, view_of=base, blank=blank)
        if changed:
            call.outputs |= changed

    def _read_written(self, call: Call) -> dict[str, Reading]:
        index = call.named["1"] if call.function.name == "setitem" else ...
        changed = {}
        if index is not ... and call.device is not _CPU:
            index = nests.rebuild(
                index, "", lambda _, leaf: leaf.cpu() if isinstance(leaf, torch.Tensor) else leaf
            )
        for slot in call.declared:
            tensor = call.tensors[slot]
            scattered = call.function.scatters and slot != "out"
            if call.sizes and tensor.numel() > call.sizes[slot]:
                self.values.grow(tensor)
            changed[written_slot(slot)] = self.values.overwrite(tensor, index=index, scattered=scattered)
        return changed

    def emit(self, op: Op, replay: Callable[[], Replay | None] | None, kept: Iterable[Reading]) -> int:
        arrays = (
            {r.value: flat for r in kept if r.digest and (flat := r.elements()) is not None} if kept else {}
        )
        index = self.builder.append(op)
        self.used = True
        if self._deferred is None:
            self.sink.receive(index, replay, arrays)
        else:
            self._deferred.add(index, replay and replay())
        return index

    def note_raw_writes(self, index: int, tensors: Iterable[torch.Tensor]) -> None:
        """Ops that still wait to be judged cannot be redone from these tensors any more."""
        if self._deferred is not None:
            for tensor in tensors:
                self._deferred.note_write(tensor, index)

    def flush(self) -> None:
        """At the end of a step, the ops whose summaries are made on the device reach the sink."""
        if self.values.on_device and self._deferred:
            self.values.on_device.fetch()
            self._deferred.deliver()

    def observe(
        self,
        kind: Kind,
        name: str,
        op: str,
        scope: Scope,
        readings: Mapping[str, Reading],
        phase: str = "forward",
    ) -> None:
        """Add a record that computes nothing, and number its name."""
        if self.builder.selection.in_step:
            record = Op(self.builder.name(scope, name), op, scope, kind, phase)
            if readings:
                self.add_record(record, readings)

    def add_record(
        self, record: Op, readings: Mapping[str, Reading], counted: Mapping[str, Reading] | None = None
    ) -> None:
        """Under a filter, only what watched ops made is of interest."""
        if record.kind != "save" and self.options.phase not in (None, record.phase):
            return
        if record.kind != "save" and self.options.filtered:
            values = self.builder.trace.values
            readings = {s: r for s, r in readings.items() if values[r.value].origin in ("op", "derived")}
            if not readings:
                return
        record.location = self.locator.here(skip=2)
        kept = list(readings.values())
        if self.values.has_met_unreadable:
            unreadable.note(self.builder, record, readings)
        for slot, reading in readings.items():
            record.outputs[slot] = reading.value
            if counted and slot in counted:
                record.counted[slot] = counted[slot].value
                kept.append(counted[slot])
        if kept and not kept[0].tensor.is_cpu:
            record.device = kept[0].tensor.device.type
        keeps = self.builder.selection.keeps_tensors(record.name, record.op, record.scope.module)
        self.emit(record, None, kept if keeps else ())


def _trains(named: Mapping[str, Any]) -> bool:
    return bool(named.get("training", named.get("use_input_stats", named.get("5", False))))


def _forms(call: Call) -> dict[str, str]:
    """``zeros_like(x)`` and ``view_as(x)`` do not read ``x``, but its shape is an argument."""
    unread = call.tensors.keys() - call.inputs.keys() - set(call.declared)
    if not call.function.name.endswith(("_like", "_as")):
        return {}
    return {slot: f"<like {list(host.shape_of(call.tensors[slot], None))}>" for slot in sorted(unread)}


def _storage(tensor: torch.Tensor) -> int:
    tensor = host.unwrapped(tensor)
    return int(tensor.untyped_storage()._cdata) if host.is_strided(tensor) else id(tensor)


def _device(named: Mapping[str, Any], tensors: Mapping[str, torch.Tensor]) -> torch.device:
    for tensor in tensors.values():
        if not tensor.is_cpu:
            return tensor.device
    if "device" in named and arguments.is_device(named["device"]):
        return device if (device := torch.device(named["device"])).type != "cpu" else _CPU
    return _CPU


def _autocast(kind: str) -> str | None:
    if (kind == "cpu" or torch.amp.is_autocast_available(kind)) and torch.is_autocast_enabled(kind):
        return str(torch.get_autocast_dtype(kind)).removeprefix("torch.")
    return None


def _generator_state(named: Mapping[str, Any], device: torch.device) -> torch.Tensor:
    own = next((value for value in named.values() if isinstance(value, torch.Generator)), None)
    return environment.generator_state(device) if own is None else own.get_state()


def _digest(state: torch.Tensor) -> str:
    return xxhash.xxh3_64_hexdigest(state.numpy().tobytes())
