"""Record communication between ranks.

A collective that the model calls is an op. One that runs inside an op belongs to that op. Those of DDP and
FSDP become one op for each tensor that they deliver: a reduced gradient, a gathered weight, a buffer.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from functools import partial

import torch
from msgspec.structs import replace

from pytest_msprobe.errors import MsprobeError
from pytest_msprobe.frameworks.torch import host, private
from pytest_msprobe.frameworks.torch.capture import arguments
from pytest_msprobe.frameworks.torch.capture.leaf_gradients import Leaves
from pytest_msprobe.frameworks.torch.capture.modules import ModuleTree
from pytest_msprobe.frameworks.torch.capture.reading import Memory, Reading
from pytest_msprobe.frameworks.torch.capture.recorder import Call, Recorder
from pytest_msprobe.frameworks.torch.distributed import callers
from pytest_msprobe.frameworks.torch.distributed.network import Launch
from pytest_msprobe.trace.dtypes import eps_of
from pytest_msprobe.trace.records import Collective, Op, Scope
from pytest_msprobe.trace.slots import written_slot

_REDUCING = ("all_reduce", "reduce_scatter")


class Collectives:
    def __init__(self, recorder: Recorder, modules: ModuleTree, leaves: Leaves) -> None:
        self._recorder = recorder
        self._modules = modules
        self._leaves = leaves
        self._builder = recorder.builder
        self._values = recorder.values
        self._awaited: dict[str, tuple[Launch, Op, list[Reading]]] = {}
        self._latest: dict[str, tuple[int, ...]] = {}  # the group of each sort of collective of a wrapper
        self._reduction: tuple[str, tuple[int, ...], str] | None = None  # a wrapper's, in this backward pass
        self._counts: Counter[str] = Counter()
        self._functional: tuple[Launch, Collective] | None = None
        self._values.on_stranger = self._delivered
        self._builder.communicates |= modules.parallel

    def on_launch(self, launch: Launch) -> Callable[[], object] | None:
        return self._recorder.quietly(self._begin, launch)

    def _begin(self, launch: Launch) -> Callable[[], object] | None:
        recorder = self._recorder
        builder = self._builder
        if launch.name == "barrier":
            return None
        if recorder.options.level == "kernel":
            raise MsprobeError(
                "level='kernel' cannot follow collectives. Use the default level across ranks."
            )
        builder.communicates = True
        self._counts[launch.channel] += 1
        collective = Collective(launch.name, launch.group, f"{launch.channel}#{self._counts[launch.channel]}")
        builder.crossings.append((collective.key, len(builder.trace.ops)))
        caller = callers.caller()
        api = callers.python_api_frame()
        backward = self._leaves.backward
        in_python_op = recorder.thread.inside_op or (
            private.graph_task() >= 0 and backward.inside_opaque_node()
        )
        if caller == "model" and api and not in_python_op:
            return self._begin_op(launch, collective, waits=not api.f_locals.get("async_op", False))
        if caller != "wrapper":
            if recorder.thread.functional:
                self._functional = launch, collective
                return None
            collective = replace(collective, alone=False)
            if recorder.thread.inside_op:
                recorder.thread.collective = recorder.thread.collective or collective
                return launch.wait  # its result is about to be read
            if backward.attach(collective):
                return launch.wait
        self._latest[launch.name] = launch.group
        if launch.name in _REDUCING and private.graph_task() >= 0 and caller != "subclass":
            sent = next(iter(launch.reads.values())).dtype  # a hook may have compressed it
            self._reduction = self._reduction or (launch.name, launch.group, host.name_of(sent))
        return None

    def _begin_op(self, launch: Launch, collective: Collective, *, waits: bool) -> Callable[[], object]:
        recorder = self._recorder
        scope = self._recorder.scope()
        name = self._builder.name(scope, f"{scope.module}/{launch.name}" if scope.module else launch.name)
        watched = self._builder.selection.admits(name, launch.name, scope.module)
        if not watched or recorder.options.phase == "backward":
            for tensor in launch.writes.values():
                self._values.lose_track(tensor, written=True)
            return lambda: None
        op = Op(name, launch.name, scope, location=recorder.locator.here(), arguments=launch.arguments)
        op.collective = collective
        recorder.thread.running = op
        op.device = next(iter((launch.reads | launch.writes).values()), torch.empty(0)).device.type
        op.inputs = {slot: self._values.look_up(tensor).value for slot, tensor in launch.reads.items()}
        return partial(self._launched, launch, op, waits)

    def end_functional(self, call: Call, result: object) -> bool:
        """A functional collective returns at once, with a tensor that is filled later. Whether it was one."""
        found = self._functional
        self._functional = None
        if found is None or not call.watched or self._recorder.options.phase == "backward":
            return False
        (launch, call.op.collective) = found
        op = call.op
        launch.writes = arguments.tensors_in(result, "out")
        op.arguments = launch.arguments
        op.inputs = {slot: reading.value for slot, reading in call.inputs.items()}
        self._await(launch, op, waits=False)
        return True

    def _launched(self, launch: Launch, op: Op, waits: bool) -> None:
        if waits and launch.name != "send":
            launch.wait()  # not while holding the recorder, which other threads may need
        self._recorder.quietly(self._await, launch, op, waits)

    def _await(self, launch: Launch, op: Op, waits: bool) -> None:
        """The result of an asynchronous collective is read when it is first used."""
        readings = [self._values.locate(tensor) for tensor in launch.writes.values()]
        assert op.collective is not None
        self._awaited[op.collective.key] = launch, op, readings
        for reading in readings:
            reading.memory.awaited = partial(self._arrived, reading.memory)
        if waits or not readings:
            self._complete(op.collective.key)

    def _filling(self, memory: Memory) -> list[str]:
        return [key for key, (_, _, into) in self._awaited.items() if any(r.memory is memory for r in into)]

    def _arrived(self, memory: Memory) -> None:
        for key in self._filling(memory):
            self._complete(key)

    def _complete(self, key: str, *, anyway: bool = False) -> None:
        if key not in self._awaited:
            return
        launch, op, readings = self._awaited[key]
        if readings and not launch.wait() and not anyway:
            return
        del self._awaited[key]
        for reading in readings:
            reading.memory.awaited = None
        outputs = {
            written_slot(slot): self._values.overwrite(tensor) for slot, tensor in launch.writes.items()
        }
        for reading in readings:  # others may be filling other parts of the same buffer
            if self._filling(reading.memory):
                reading.memory.awaited = partial(self._arrived, reading.memory)
        op.outputs = {slot: reading.value for slot, reading in outputs.items()}
        self._emit(op, outputs)

    def settle(self) -> None:
        """At the end of a step."""
        for key in list(self._awaited):
            self._complete(key, anyway=True)

    def _emit(self, op: Op, outputs: dict[str, Reading]) -> None:
        keeps = self._builder.selection.keeps_tensors(op.name, op.op, op.scope.module)
        self._recorder.emit(
            op, None, outputs.values() if keeps and self._builder.options.level != "module" else ()
        )

    def _deliver(
        self,
        name: str,
        sort: str,
        group: tuple[int, ...],
        inputs: list[int],
        reading: Reading,
        phase: str,
        sent: str | None = None,
    ) -> None:
        builder = self._builder
        recorder = self._recorder
        scope = Scope(name.removesuffix(".grad").rpartition(".")[0], -1, builder.step)
        title = builder.name(scope, f"{name}/{sort}")
        op = Op(title, sort, scope, "op", phase, recorder.locator.here(), {"group": list(group)})
        op.inputs = {str(position): value for position, value in enumerate(inputs)}
        op.outputs = {"out": reading.value}
        op.device = reading.tensor.device.type
        op.precision = sent if eps_of(sent) > eps_of(reading.form.dtype) else None
        op.collective = Collective(sort, group, f"{title}@{builder.step}")
        self._emit(op, {"out": reading})

    def _delivered(self, tensor: torch.Tensor, reading: Reading) -> Reading | None:
        """For a tensor that holds something new, and not by any op."""
        bound = reading.memory.views.get(reading.form.key)
        known = self._values.names.get(id(tensor))
        if (shard := self._modules.shard_of(tensor)) is not None:
            name = shard[0]
            sort = "all_gather"
            inputs = [self._values.look_up(shard[1]).value]
        elif known and known[0] == "buffer" and bound and "broadcast" in self._latest:
            name = known[1]
            sort = "broadcast"
            inputs = [bound.value]
        else:
            return None
        reading = self._values.replaced(tensor, name)
        self._deliver(name, sort, self._latest.get(sort, ()), inputs, reading, "forward")
        return reading

    def end_pass(self) -> None:
        reduction = self._reduction
        self._reduction = None
        if reduction is None or not self._builder.selection.in_step:
            return
        self._modules.refresh()
        own = self._leaves.take_latest()
        recorder = self._recorder
        for _, name, tensor in list(self._values.names.values()):
            if name in own and tensor.grad is not None:
                # FSDP adds to the shard of the gradient that earlier micro-batches have left.
                earlier = self._values.last_value(tensor.grad) if hasattr(tensor, "placements") else None
                inputs = [own[name]] if earlier is None else [own[name], earlier]
                reading = self._values.replaced(tensor.grad)
                self._deliver(f"{name}.grad", *reduction[:2], inputs, reading, "backward", reduction[2])
                scope = Scope(name.rpartition(".")[0], -1, self._builder.step)
                recorder.observe(
                    "gradient", f"{name}.grad.reduced", "grad", scope, {"grad": reading}, "backward"
                )
