"""Record one call as an op: its inputs before it runs, its outputs and changed arguments after."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

import torch
import xxhash

from pytest_msprobe.frameworks.protocol import Sink
from pytest_msprobe.frameworks.torch import arguments, environment, host, npu, private
from pytest_msprobe.frameworks.torch.catalog import Function
from pytest_msprobe.frameworks.torch.replay import Replay
from pytest_msprobe.frameworks.torch.snapshot import Snapshot, take
from pytest_msprobe.frameworks.torch.values import Reading, ValueTable
from pytest_msprobe.trace.builder import Builder
from pytest_msprobe.trace.records import Array, Kind, Op, Scope
from pytest_msprobe.trace.source import Locator

T = TypeVar("T")

_SMALL = 1 << 13  # inputs up to this size are always copied: BatchNorm writes its statistics undeclared


class ThreadState(threading.local):
    def __init__(self) -> None:
        self.scopes: list[Scope] = []
        self.lane = ""
        self.inside_op = False


@dataclass
class Call:
    """A call in progress."""

    op: Op
    function: Function
    named: dict[str, Any]
    tensors: dict[str, torch.Tensor]
    declared: list[str]
    watched: bool
    inputs: dict[str, Reading] = field(default_factory=dict)
    outputs: dict[str, Reading] = field(default_factory=dict)
    results: dict[str, torch.Tensor] = field(default_factory=dict)
    keeps: bool = False
    snapshot: Snapshot | None = None
    generator: torch.Tensor | None = None
    device: torch.device | None = None
    sizes: dict[str, int] = field(default_factory=dict)
    index: int | None = None
    flag_was_clear: bool = False  # an npu's saturation flag


class Recorder:
    def __init__(self, builder: Builder, sink: Sink, root: Path) -> None:
        self.builder, self.options, self.sink = builder, builder.options, sink
        self.values = ValueTable(builder)
        self.thread = ThreadState()
        self.locator = Locator(root, [Path(torch.__file__).parent])
        self.failure: Exception | None = None
        self.open = False
        self._lock = threading.RLock()
        self._process = os.getpid()

    @property
    def active(self) -> bool:
        """A forked child, such as a DataLoader's worker, inherits the recorder but must not use it."""
        return self.open and self.failure is None and os.getpid() == self._process

    def quietly(self, work: Callable[..., T], *args: Any) -> T | None:
        """Hidden from every mode, one thread at a time. A failure waits for the end of the check."""
        if not self.active:
            return None
        try:
            with (
                self._lock,
                private.no_function_modes(),
                private.no_dispatch_modes(),
                private.no_transforms(),
            ):
                return work(*args)
        except Exception as error:
            self.failure = error
            return None

    def lane(self) -> str:
        return self.thread.lane + "backward" * (private.graph_task() >= 0)

    def scope(self) -> Scope:
        lane, scopes = self.lane(), self.thread.scopes
        if scopes and scopes[-1].lane == lane and scopes[-1].step == self.builder.step:
            return scopes[-1]
        return replace(scopes[-1] if scopes else Scope(), step=self.builder.step, lane=lane)

    def begin(
        self,
        func: Callable[..., Any],
        function: Function,
        named: dict[str, Any],
        backward: bool = False,
        of: Call | None = None,
    ) -> Call:
        """``backward`` marks a kernel of the backward pass, and ``of`` is the call that it belongs to."""
        tensors = arguments.tensors_in(named, "")
        first = next(iter(tensors), "").partition(".")[0]
        declared = [slot for slot in tensors if function.declares_write(slot.partition(".")[0], first, named)]
        op, watched = self._identify(function, backward, of)
        call = Call(op, function, named, tensors, declared, watched)
        if not watched:
            return call
        call.keeps = (
            self.builder.selection.keeps_tensors(op.name, op.op, op.scope.module)
            and self.options.level != "module"
        )
        call.sizes = {slot: tensors[slot].numel() for slot in declared if function.name.startswith("resize_")}
        written = {_storage(tensors[slot]) for slot in declared}
        for slot, tensor in tensors.items():
            if function.reads(slot.partition(".")[0], first, named):
                call.inputs[slot] = reading = self.values.look_up(
                    tensor, trusting=function.view and not call.keeps
                )
                at_risk = (
                    (bool(written) and _storage(tensor) in written)
                    or not function.native
                    or (reading.flat is not None and reading.flat.size <= _SMALL)
                )
                if (
                    at_risk
                    and reading.flat is not None
                    and not function.view
                    and (self.sink.replays or call.keeps)
                ):
                    reading.flat = reading.flat.copy()
        call.device = _device(named, tensors)
        call.flag_was_clear = call.device.type == "npu" and npu.saturates() and not npu.overflowed()
        if function.random:
            call.generator = _generator_state(named, call.device)
        if self.sink.replays:
            before = {
                slot: r.flat for slot, r in call.inputs.items() if r.flat is not None and r.flat.flags.owndata
            }
            call.snapshot = take(
                func, function, named, tensors, declared, before, call.device, _autocast(call)
            )
        return call

    def _identify(self, function: Function, backward: bool, of: Call | None) -> tuple[Op, bool]:
        if of is not None:
            name = self.builder.name(of.op.scope, f"{of.op.name}.backward/{function.name}")
            scope = replace(of.op.scope, step=self.builder.step)
            op = Op(name, of.op.op, scope, phase="backward", location=of.op.location, forward=of.index)
            return op, of.watched and self.options.phase != "forward"
        scope = self.scope()
        name = self.builder.name(scope, f"{scope.module}/{function.name}" if scope.module else function.name)
        watched = self.builder.selection.admits(name, function.name, scope.module)
        watched &= not (backward and self.options.phase == "forward")
        location = self.locator.here() if watched else ""
        return Op(
            name, function.name, scope, phase="backward" if backward else "forward", location=location
        ), watched

    def end(self, call: Call, result: Any) -> None:
        function, tensors = call.function, call.tensors
        written = {id(tensors[slot]) for slot in call.declared}
        results = {slot: t for slot, t in arguments.tensors_in(result, "out").items() if id(t) not in written}
        call.results = results | {f"after.{slot}": tensors[slot] for slot in call.declared}
        if not call.watched or (self.options.phase == "backward" and call.op.phase == "forward"):
            self._skip(call, results)
        else:
            self._read_outputs(call, results)
        if not call.watched:
            return
        assert call.device is not None
        if call.flag_was_clear and npu.overflowed():
            self.builder.note(
                f"{call.op.name.partition('#')[0]} at {call.op.location} overflowed: "
                "the npu clamped a result and set its saturation flag"
            )
        drew = call.generator is not None and _digest(call.generator) != _digest(
            _generator_state(call.named, call.device)
        )
        float32 = any(reading.dtype == "float32" for reading in call.inputs.values())
        call.op = replace(
            call.op,
            arguments=arguments.literals(call.named, function.native) | _forms(call),
            inputs={slot: reading.value for slot, reading in call.inputs.items()},
            outputs={slot: reading.value for slot, reading in call.outputs.items()},
            kernel=function.kernel,
            device=call.device.type,
            autocast=_autocast(call) if any(r.dtype != "int64" for r in call.inputs.values()) else None,
            precision=environment.declared_precision(function.family, call.device.type)
            if function.family and float32
            else None,
            generator=_digest(call.generator) if drew and call.generator is not None else None,
        )
        if call.snapshot is not None:
            changed = tuple(slot for slot in tensors if f"after.{slot}" in call.results)
            strays = tuple(slot for slot in changed if slot not in call.declared)
            own = any(isinstance(value, torch.Generator) for value in call.named.values())
            state = call.generator if drew and not own else None
            call.snapshot = replace(call.snapshot, written=changed, strays=strays, generator=state)
        if call.outputs:
            replay = (
                Replay(call.snapshot, {s: t.detach() for s, t in call.results.items()})
                if call.snapshot
                else None
            )
            # A large input that was overwritten unannounced has no copy of what it held.
            kept = [
                r
                for slot, r in call.inputs.items()
                if f"after.{slot}" not in call.outputs or (r.flat is not None and r.flat.flags.owndata)
            ]
            call.index = self.emit(call.op, replay, [*kept, *call.outputs.values()] if call.keeps else ())

    def _skip(self, call: Call, results: Mapping[str, torch.Tensor]) -> None:
        shared = {_storage(tensor) for tensor in call.tensors.values()}
        for tensor in results.values():
            if _storage(tensor) not in shared:
                self.values.lose_track(tensor, written=False, blank=call.function.blank)
        for slot in call.declared:
            self.values.lose_track(call.tensors[slot], written=True)

    def _read_outputs(self, call: Call, results: Mapping[str, torch.Tensor]) -> None:
        function, values = call.function, self.values
        index = call.named["1"] if function.name == "setitem" else ...
        if index is not ... and call.device != torch.device("cpu"):
            index = arguments.rebuild(
                index, "", lambda _, leaf: leaf.cpu() if isinstance(leaf, torch.Tensor) else leaf
            )
        for slot in call.declared:
            if call.tensors[slot].numel() > call.sizes.get(slot, float("inf")):
                values.grow(call.tensors[slot])
            scattered = function.scatters and slot != "out"
            call.outputs[f"after.{slot}"] = values.overwrite(
                call.tensors[slot], index=index, scattered=scattered
            )
        touched = [reading.memory for reading in call.outputs.values()]
        for slot, reading in call.inputs.items():
            if (
                not function.view
                and not any(reading.memory is memory for memory in touched)
                and not values.is_unchanged(reading)
            ):
                call.outputs[f"after.{slot}"] = values.overwrite(call.tensors[slot])
                call.results[f"after.{slot}"] = call.tensors[slot]
        base = next(iter(call.inputs.values()), None) if not call.outputs else None
        produced = {
            slot: values.produce(tensor, view_of=base, blank=function.blank or slot in function.scratch)
            for slot, tensor in results.items()
        }
        call.outputs = produced | call.outputs

    def emit(self, op: Op, replay: Replay | None, kept: Iterable[Reading]) -> int:
        arrays: dict[int, Array] = {
            r.value: flat for r in kept if (flat := self.values.elements(r)) is not None
        }
        index = self.builder.trace.append(op)
        self.sink.receive(index, replay, arrays)
        return index

    def observe(
        self,
        kind: Kind,
        name: str,
        op: str,
        scope: Scope,
        readings: Mapping[str, Reading],
        phase: str = "forward",
    ) -> None:
        """Add a record that computes nothing. Under a filter, only what watched ops made is of interest."""
        name, values = self.builder.name(scope, name), self.builder.trace.values
        if kind != "save":
            readings = {
                slot: r
                for slot, r in readings.items()
                if values[r.value].origin in ("op", "derived") or not self.options.filtered
            }
        if readings and (kind == "save" or self.options.phase in (None, phase)):
            outputs = {slot: reading.value for slot, reading in readings.items()}
            device = next(iter(readings.values())).tensor.device.type
            keeps = self.builder.selection.keeps_tensors(name, op, scope.module)
            record = Op(name, op, scope, kind, phase, self.locator.here(), outputs=outputs, device=device)
            self.emit(record, None, readings.values() if keeps else ())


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
    devices = [tensor.device for tensor in tensors.values()]
    if arguments.is_device(named.get("device")):
        devices.append(torch.device(named["device"]))
    return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))


def _autocast(call: Call) -> str | None:
    kind = call.device.type if call.device else "cpu"
    if (
        call.function.kernel
        or not torch.amp.is_autocast_available(kind)
        or not torch.is_autocast_enabled(kind)
    ):
        return None
    return str(torch.get_autocast_dtype(kind)).removeprefix("torch.")


def _generator_state(named: Mapping[str, Any], device: torch.device) -> torch.Tensor:
    own = next((value for value in named.values() if isinstance(value, torch.Generator)), None)
    return environment.generator_state(device) if own is None else own.get_state()


def _digest(state: torch.Tensor) -> str:
    return xxhash.xxh3_64_hexdigest(state.numpy().tobytes())
