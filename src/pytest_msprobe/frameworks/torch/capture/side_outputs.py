"""Record what a step leaves behind: tensors from outside that it wrote, and modules' attributes."""

from __future__ import annotations

import gc
import weakref
from dataclasses import dataclass
from functools import cache

import torch
from torch import nn

from pytest_msprobe.frameworks.attributes import tensor_attributes
from pytest_msprobe.frameworks.torch import host
from pytest_msprobe.frameworks.torch.capture import arguments
from pytest_msprobe.frameworks.torch.capture.modules import ModuleTree
from pytest_msprobe.frameworks.torch.capture.reading import Memory, Reading
from pytest_msprobe.frameworks.torch.capture.recorder import Recorder
from pytest_msprobe.trace.dtypes import FLOATS
from pytest_msprobe.trace.records import Op, Scope
from pytest_msprobe.trace.unconsumed import loose_ends


@dataclass
class _Outsider:
    """A tensor that the block did not make."""

    tensor: weakref.ref[torch.Tensor]  # the base, if the block was given a view
    memory: Memory
    lane: str
    view: (
        tuple[tuple[int, ...], tuple[int, ...], int] | None
    )  # the shape, strides and offset of what was seen
    digest: str | None  # of that view, and ``epoch`` of the memory, when the step began
    epoch: int = 0
    name: str = ""
    held: torch.Tensor | None = None  # once it is known to be alive, it stays so


@cache
def _stock_attributes() -> frozenset[str]:
    return frozenset(vars(nn.Module()))


class Leftovers:
    def __init__(self, recorder: Recorder, modules: ModuleTree) -> None:
        self._recorder = recorder
        self._values = recorder.values
        self._modules = modules
        self._outsiders: dict[int, _Outsider] = {}  # by id(), in the order of first use
        self._attributes: dict[tuple[int, str, str], tuple[weakref.ref[torch.Tensor], int]] = {}
        self._optimizer_state: dict[int, torch.Tensor] = {}
        self._known_modules: set[int] = set()
        self._values.on_outsider = self._meet
        modules.on_learn = self._learn
        for path, module in modules.known():
            self._learn(path, module)

    def _learn(self, path: str, module: nn.Module) -> None:
        """Remember what its attributes hold before it runs."""
        if id(module) not in self._known_modules:
            self._known_modules.add(id(module))
            for _, name, tensors in tensor_attributes([(path, module)], torch.Tensor, _stock_attributes()):
                for slot, tensor in tensors.items():
                    self._attributes[id(module), name, slot] = weakref.ref(tensor), 0

    def _meet(self, tensor: torch.Tensor, reading: Reading) -> None:
        if id(tensor) in self._values.names or id(tensor) in self._optimizer_state:
            return
        base = tensor if tensor._base is None or tensor._base.dtype != tensor.dtype else tensor._base
        known = self._outsiders.get(id(base))
        if known is not None and known.tensor() is base:
            return
        self._outsiders.pop(id(base), None)
        view = (
            None if base is tensor else (tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))
        )
        lane = self._recorder.thread.lane
        self._outsiders[id(base)] = _Outsider(
            weakref.ref(base), reading.memory, lane, view, self._values.digest(reading), reading.memory.epoch
        )

    def leave_out(self, optimizer: torch.optim.Optimizer) -> None:
        """The state of an optimizer that steps is part of the training's course."""
        state = arguments.tensors_in(list(optimizer.state.values()), "")
        self._optimizer_state |= {id(tensor): tensor for tensor in state.values()}

    def record(self) -> None:
        """Call it at the end of a step."""
        written = [outsider for outsider in list(self._outsiders.values()) if self._was_written(outsider)]
        recorded = self._record_attributes({id(outsider.memory) for outsider in written})
        if written and self._recorder.builder.selection.in_step:
            recorded |= self._memories_of_weights()
            self._record_written([outsider for outsider in written if id(outsider.memory) not in recorded])
        self._optimizer_state.clear()
        self._outsiders = {key: known for key, known in self._outsiders.items() if known.tensor() is not None}

    def mark_held(self) -> None:
        """Mark the ops whose output has left a module by another way: a hook, or a dict of the caller's."""
        trace = self._recorder.builder.trace
        ends = [e for e in loose_ends(trace) if e.inner and trace.values[e.value].dtype in FLOATS]
        if not self._values.alive().isdisjoint(end.value for end in ends):
            gc.collect()  # or it would be up to the collector's timing whether garbage counts as alive
            alive = self._values.alive()
            for end in ends:
                trace.ops[end.op].held |= end.value in alive

    def close(self) -> None:
        self._outsiders.clear()
        self._optimizer_state.clear()
        self._values.on_outsider = self._modules.on_learn = None

    def _was_written(self, outsider: _Outsider) -> bool:
        """Whether it has changed since this was last asked."""
        tensor = outsider.tensor()
        memory = outsider.memory
        if tensor is None or id(tensor) in self._optimizer_state:
            return False
        if self._values.memory_of(tensor) is not memory:  # it has been given other ``data``
            outsider.memory = self._values.locate(tensor).memory
            outsider.view = None
            outsider.digest = None
            outsider.epoch = outsider.memory.epoch
            return True
        written = memory.epoch != outsider.epoch
        outsider.epoch = memory.epoch
        # NumPy's hold makes a storage fixed in size.
        if memory.doubtful or not host.unwrapped(tensor).untyped_storage().resizable():
            seen = tensor if outsider.view is None else tensor.detach().as_strided(*outsider.view)
            before = outsider.digest
            outsider.digest = self._values.digest(self._values.locate(seen))
            return written or before not in (None, outsider.digest)
        if written:
            outsider.digest = None
        return written

    def _memories_of_weights(self) -> set[int]:
        """Parameters, buffers and gradients have records of their own."""
        weights = [tensor for _, _, tensor in self._values.names.values()]
        gradients = [weight.grad for weight in weights if weight.is_leaf and weight.grad is not None]
        return {id(memory) for tensor in weights + gradients if (memory := self._values.memory_of(tensor))}

    def _record_attributes(self, written: set[int]) -> set[int]:
        """Returns the id() of each memory that it has recorded, as ``written`` holds them."""
        before = self._attributes
        self._attributes = {}
        recorded = set[int]()
        modules = dict(self._modules.known())
        builder = self._recorder.builder
        for path, name, tensors in tensor_attributes(modules.items(), torch.Tensor, _stock_attributes()):
            changed = {}
            for slot, tensor in tensors.items():
                if id(tensor) in self._values.names or isinstance(tensor, nn.Parameter):
                    continue
                key = (id(modules[path]), name, slot)
                memory = self._values.memory_of(tensor)
                epoch = memory.epoch if memory else 0
                self._attributes[key] = weakref.ref(tensor), epoch
                old = before.get(key)
                if old is None or old[0]() is not tensor or old[1] != epoch or id(memory) in written:
                    changed[slot] = tensor
            if changed and builder.selection.in_step:
                readings = {slot: self._values.look_up_result(tensor) for slot, tensor in changed.items()}
                recorded |= {id(reading.memory) for reading in readings.values()}
                record = Op(
                    f"{path}.{name}".lstrip("."), "attribute", Scope(path, step=builder.step), "state"
                )
                self._recorder.add_record(record, readings)
        return recorded

    def _record_written(self, written: list[_Outsider]) -> None:
        builder = self._recorder.builder
        if any(outsider.held is None for outsider in written):
            gc.collect()  # or it would be up to the collector's timing whether garbage counts as alive
        named = sum(bool(outsider.name) for outsider in self._outsiders.values())
        for outsider in sorted(written, key=lambda outsider: outsider.lane):
            outsider.held = outsider.tensor()
            if outsider.held is not None:
                if not outsider.name:
                    outsider.name = f"written{named}"
                    named = named + 1
                record = Op(outsider.name, "written", Scope(step=builder.step), "state")
                reading = self._values.look_up_result(outsider.held)
                outsider.view = None
                outsider.digest = reading.digest
                self._recorder.add_record(record, {"value": reading})
