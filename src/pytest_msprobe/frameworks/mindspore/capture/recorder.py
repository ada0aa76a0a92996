"""Record one call as an op, and hand the ops to the check when that is safe."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import mindspore as ms
from msgspec import Struct
from msgspec.structs import replace

from pytest_msprobe.frameworks.autograd_calls import hidden_sink
from pytest_msprobe.frameworks.mindspore import devices, environment, host
from pytest_msprobe.frameworks.mindspore.capture.values import Held, ValueTable
from pytest_msprobe.frameworks.mindspore.host import Tensor
from pytest_msprobe.frameworks.mindspore.private import executor
from pytest_msprobe.frameworks.mindspore.replay.call import Replay
from pytest_msprobe.frameworks.mindspore.replay.snapshot import Callee, Snapshot
from pytest_msprobe.frameworks.nonfinite_events import HearsErrors
from pytest_msprobe.frameworks.protocol import Offer, Sink
from pytest_msprobe.frameworks.results import OuterCall
from pytest_msprobe.trace.builder import Builder, Dropout
from pytest_msprobe.trace.fingerprint import flatten
from pytest_msprobe.trace.records import Kind, Op, Scope
from pytest_msprobe.trace.slots import written_slot
from pytest_msprobe.trace.source import Locator

T = TypeVar("T")
Helds = dict[str, Held]

_QUEUE = 128 << 20  # bytes of tensors, at which waiting ops are judged even in the middle of a cell
_RECORD = 4096  # what an op counts for, apart from its tensors


class Call(Struct, eq=False):
    op: Op
    watched: bool
    callee: Callee | None = None
    keeps: bool = False
    inputs: Helds = {}
    outputs: Helds = {}
    index: int | None = None
    written: str | None = None  # the slot of an argument that it fills without reading
    updates: tuple[str, ...] = ()  # the slots of those that it is meant to change

    def offer(self, grads: Helds | None = None, results: Helds | None = None) -> Offer:
        """Of the backward pass, if it is given the gradients that went in and came out."""
        return None if self.callee is None else partial(self._replay, self.callee, grads or {}, results)

    def _replay(self, callee: Callee, grads: Helds, results: Helds | None) -> Replay:
        arrays = {slot: held.array for slot, held in (self.inputs | grads).items()}
        answers = {slot: held.array for slot, held in (self.outputs if results is None else results).items()}
        saved = self.outputs["out"].array if results and "out" in self.outputs else None
        return Replay(
            Snapshot(self.op.op, callee, arrays, tuple(results or ()), self.op.device, saved), answers
        )


class Recorder:
    def __init__(self, builder: Builder, sink: Sink, root: Path) -> None:
        self.builder = builder
        self.options = builder.options
        self._sink = sink
        self.replays = sink.replays
        self.stopwatch = builder.stopwatch
        self.hidden = hidden_sink(sink)
        keeps = self.options.store == "tensor" or bool(self.options.tensors)
        self.values = ValueTable(builder, copies=sink.replays or keeps)
        self.locator = Locator(root, [Path(ms.__file__).parent])
        self.scopes: list[Scope] = []
        self.outer: OuterCall | None = None
        self.failure: Exception | None = None
        self.open = self.used = self.inside_op = False
        self.passes = 0  # backward passes that are running
        self.awaited = False  # a forward pass has ended, and its backward pass may follow
        self._thread = threading.get_ident()
        self._queue: list[tuple[Op, Call | None, Offer, Iterable[Held]] | Callable[[], None]] = []
        self._queued = 0

    @property
    def listening(self) -> bool:
        """In a backward pass, only code that is run again to be differentiated is recorded call by call."""
        return (
            self.open and not self.inside_op and (not self.passes or executor.requires_grad()) and self.active
        )

    @property
    def active(self) -> bool:
        return self.open and self.failure is None and self.in_own_thread and not environment.thread.aside

    @property
    def in_own_thread(self) -> bool:
        return threading.get_ident() == self._thread

    def quietly(self, work: Callable[..., T], *args: Any) -> T | None:
        """A failure waits for the end of the check."""
        if not self.active:
            return None
        inside = self.inside_op
        self.inside_op = True
        try:
            if self.stopwatch is None:
                return work(*args)
            with self.stopwatch:
                return work(*args)
        except Exception as error:
            self.failure = error
            return None
        finally:
            self.inside_op = inside

    def scope(self) -> Scope:
        lane = "backward" if self.passes else ""
        step = self.builder.step
        scope = self.scopes[-1] if self.scopes else Scope("", -1, step, lane)
        return scope if scope.lane == lane and scope.step == step else replace(scope, step=step, lane=lane)

    def identify(self, name: str, scope: Scope, location: str | None = None, part: str = "") -> Call:
        builder = self.builder
        module = scope.module
        title = builder.name(scope, (f"{module}/{name}" if module else name) + part)
        call = Call(Op(title, name, scope), builder.selection.admits(title, name, module))
        if scope.call < 0 and self.outer is not None:
            call.op.method = self.outer.method
            self.outer.ran_ops = True
        self.values.missed |= not call.watched
        if call.watched:
            call.op.location = self.locator.here(skip=1) if location is None else location
            call.op.device = device = devices.current()
            call.op.precision = devices.declared_precision(name) if device == "npu" else None
            call.keeps = (
                builder.selection.keeps_tensors(title, name, module) and self.options.level != "module"
            )
        return call

    def note_dropout(self, rate: float, tensor: Tensor) -> None:
        """Keep the rate of a call that is about to lose it."""
        if self.builder.dropouts is not None and rate and not self.passes:
            scope = self.scope()
            op = Op(f"{scope.module}/dropout".lstrip("/"), "dropout", scope, location=self.locator.here())
            self.builder.dropouts.append(Dropout(op, round(float(rate), 6), tensor.size))

    def changed(self, call: Call, tensors: Mapping[str, Tensor]) -> Helds:
        """The arguments that the call has written, whether or not it is meant to."""
        values = self.values
        found = {}
        for slot, tensor in tensors.items():
            before = call.inputs.get(slot)
            if slot == call.written:
                found[written_slot(slot)] = values.read(tensor)
            if before is None or (call.op.device != "cpu" and not _may_write(call, tensor)):
                continue  # to read it again would take a second copy from the device
            if values.content(host.read(tensor)) != before.content:
                found[written_slot(slot)] = values.read(tensor)
        return found

    def conclude(self, call: Call, outputs: Helds) -> None:
        """Outputs that are values already stay what they are."""
        op = call.op
        hidden = self.options.phase == "backward" and call.op.phase == "forward"
        for held in outputs.values():
            if held.value < 0:
                self.values.add(held, "unwatched" if hidden else "op")
            if held.name:
                self.values.changed[held.name] = None
        call.outputs = outputs
        op.inputs = {slot: held.value for slot, held in call.inputs.items()}
        op.outputs = {slot: held.value for slot, held in outputs.items()}
        if outputs and not hidden:
            self.emit(op, call, call.offer(), [*call.inputs.values(), *outputs.values()], call.keeps)

    def raised(self, call: Call, error: Exception) -> None:
        if call.watched and isinstance(self._sink, HearsErrors):
            self._sink.raised(call.op, error, call.offer(), ["out"])

    def emit_backward(self, call: Call, incoming: Helds, outgoing: Helds, *, replays: bool = True) -> None:
        forward = call.op
        step = self.builder.step
        for held in outgoing.values():
            self.values.add(held, "op")
        scope = forward.scope if forward.scope.step == step else replace(forward.scope, step=step)
        op = replace(
            forward,
            name=self.builder.name(scope, f"{forward.name}.backward"),
            scope=scope,
            phase="backward",
            inputs={slot: held.value for slot, held in incoming.items()} | forward.inputs | forward.outputs,
            outputs={slot: held.value for slot, held in outgoing.items()},
        )
        if self.stopwatch:
            self.stopwatch.release(op)
        offer = call.offer(incoming, outgoing) if replays and incoming else None
        self.emit(op, call, offer, [*incoming.values(), *outgoing.values()], call.keeps)

    def observe(
        self, kind: Kind, name: str, op: str, scope: Scope, helds: Helds, phase: str = "forward"
    ) -> None:
        """Add a record that computes nothing, and number its name."""
        if self.builder.selection.in_step:
            record = Op(self.builder.name(scope, name), op, scope, kind, phase)
            if helds:
                self.add_record(record, helds)

    def add_record(
        self, record: Op, helds: Mapping[str, Held], counted: Mapping[str, Held] | None = None
    ) -> None:
        """Under a filter, only what watched ops made is of interest."""
        if record.kind != "save" and self.options.phase not in (None, record.phase):
            return
        if record.kind != "save" and self.options.filtered:
            values = self.builder.trace.values
            helds = {s: held for s, held in helds.items() if values[held.value].origin in ("op", "derived")}
            if not helds:
                return
        counted = {slot: held for slot, held in (counted or {}).items() if slot in helds}
        record.location = self.locator.here()
        record.device = devices.current()
        record.outputs = {slot: held.value for slot, held in helds.items()}
        record.counted = {slot: held.value for slot, held in counted.items()}
        keeps = self.builder.selection.keeps_tensors(record.name, record.op, record.scope.module)
        self.emit(record, None, None, [*counted.values(), *helds.values()], keeps)

    def emit(self, op: Op, call: Call | None, offer: Offer, helds: list[Held], keeps: bool) -> None:
        if not self.used:
            self.used = True
            self.builder.trace.environment |= environment.describe()
        self._queue.append((op, call, offer if self._sink.replays else None, helds if keeps else ()))
        self._queued += _RECORD + (helds[-1].array.nbytes if helds else 0)

    def in_turn(self, work: Callable[[], None]) -> None:
        """Do it when the ops so far have been handed to the check."""
        self._queue.append(work)

    def flush_if_full(self) -> None:
        if self._queued > _QUEUE:
            self.flush()

    def flush(self) -> None:
        """A rerun runs ops and backward passes of its own, which must not meet the model's."""
        if (self._queued > _QUEUE or not self.awaited) and not self.passes and not executor.grad_flag():
            self.deliver()

    def deliver(self) -> None:
        queue = self._queue[::-1]
        self._queue = []
        self._queued = 0
        while queue:
            if callable(entry := queue.pop()):
                entry()
                continue
            op, call, offer, kept = entry
            if call is not None and op is not call.op:
                op.forward = call.index
            index = self.builder.append(op)
            if call is not None and op is call.op:
                call.index = index
            self._sink.receive(index, offer, {held.value: flatten(held.array) for held in kept})


def _may_write(call: Call, tensor: Tensor) -> bool:
    name = call.op.op
    layer = name in ("linear", "matmul", "conv2d", "gather", "embedding", "transpose", "cast")
    return name.endswith("_") or name == "setitem" or (tensor.param_info is not None and not layer)
