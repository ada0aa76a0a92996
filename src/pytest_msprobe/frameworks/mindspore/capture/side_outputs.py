"""Record what a step leaves behind: tensors from outside that it wrote, and cells' attributes."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import wraps
from typing import Any

import mindspore as ms

from pytest_msprobe.frameworks.attributes import tensor_attributes
from pytest_msprobe.frameworks.mindspore import host
from pytest_msprobe.frameworks.mindspore.capture.cells import CellTree, stock_attributes
from pytest_msprobe.frameworks.mindspore.capture.recorder import Recorder
from pytest_msprobe.frameworks.mindspore.capture.values import Content
from pytest_msprobe.frameworks.mindspore.host import Tensor
from pytest_msprobe.frameworks.patches import patched
from pytest_msprobe.trace.records import Op, Scope

_WRITING_OPERATORS = ("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "assign_value")


@dataclass
class _Met:
    tensor: weakref.ref[Tensor]
    content: Content | None  # when the step began; None if the block has made the tensor
    written: bool = False
    name: str = ""
    held: Tensor | None = None  # once it is known to be alive, it stays so


class Leftovers:
    def __init__(self, recorder: Recorder, cells: CellTree) -> None:
        self._recorder = recorder
        self._values = recorder.values
        self._cells = cells
        self._met: dict[int, _Met] = {}  # by id(), in the order of first use
        self._attributes: dict[tuple[int, str, str], Content] = {}
        self._known_cells: set[int] = set()
        cells.on_learn = self._learn
        for path, cell in cells.paths.values():
            self._learn(path, cell)

    def _content(self, tensor: Tensor) -> Content:
        return self._values.content(host.read(tensor))

    def _held_by(self, path: str, cell: Any) -> Iterator[tuple[str, dict[str, Tensor]]]:
        for _, name, tensors in tensor_attributes([(path, cell)], host.TENSOR, stock_attributes()):
            yield name, {slot: t for slot, t in tensors.items() if _is_plain(t)}

    def _learn(self, path: str, cell: Any) -> None:
        """Remember what its attributes hold before it runs."""
        if id(cell) not in self._known_cells:
            self._known_cells.add(id(cell))
            for name, tensors in self._held_by(path, cell):
                for slot, tensor in tensors.items():
                    self._attributes[id(cell), name, slot] = self._content(tensor)

    @contextmanager
    def watching_writes(self) -> Iterator[None]:
        """The dispatch mode is shown copies, and so cannot tell which tensor a method writes."""

        def noting(write: Any) -> Any:
            @wraps(write)
            def method(tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
                __tracebackhide__ = True
                if self._recorder.listening:
                    self._recorder.quietly(self.meet, tensor, True)
                return write(tensor, *args, **kwargs)

            return method

        in_place = [name for name in dir(ms.Tensor) if name.endswith("_") and not name.startswith("_")]
        with ExitStack() as stack:
            stack.callback(self._met.clear)
            for name in (*in_place, *_WRITING_OPERATORS):
                if name != "requires_grad_" and callable(write := getattr(ms.Tensor, name, None)):
                    stack.enter_context(patched(ms.Tensor, name, noting(write)))
            yield

    def meet(self, tensor: Tensor, written: bool = False) -> None:
        """The block is about to use the tensor, or to write it."""
        while getattr(tensor, "parent_tensor_", None) is not None:
            tensor = tensor.parent_tensor_
        if not _is_plain(tensor):
            return
        met = self._met.get(id(tensor))
        if met is None or met.tensor() is not tensor:
            self._met.pop(id(tensor), None)
            array = host.read(tensor)
            content = self._values.content(array)
            # An empty cache has the same elements as any other zeros that an op has made.
            made_inside = self._values.was_computed(content) and array.any()
            met = _Met(weakref.ref(tensor), None if made_inside else content)
            self._met[id(tensor)] = met
        met.written |= written

    def record(self) -> None:
        """Call it at the end of a step."""
        recorded = self._record_attributes()
        builder = self._recorder.builder
        written = [
            met for key, met in list(self._met.items()) if self._was_written(met) and key not in recorded
        ]
        if builder.selection.in_step:
            if any(met.held is None for met in written):
                gc.collect()  # or it would be up to the collector's timing whether garbage counts as alive
            named = sum(bool(met.name) for met in self._met.values())
            for met in written:
                met.held = met.tensor()
                if met.held is not None:
                    if not met.name:
                        met.name = f"written{named}"
                        named = named + 1
                    record = Op(met.name, "written", Scope(step=builder.step), "state")
                    self._recorder.add_record(record, {"value": self._values.look_up(met.held, "python")})
        for key in [key for key, met in self._met.items() if met.tensor() is None]:
            del self._met[key]

    def _was_written(self, met: _Met) -> bool:
        """Whether it has changed since this was last asked."""
        tensor = met.tensor()
        if tensor is None or met.content is None:
            return False
        before = met.content
        met.content = self._content(tensor)
        written = met.written
        met.written = False
        return written or met.content != before

    def _record_attributes(self) -> set[int]:
        """Returns the id() of each tensor that is in an attribute."""
        before = self._attributes
        self._attributes = {}
        found = set[int]()
        builder = self._recorder.builder
        for path, cell in list(self._cells.paths.values()):
            for name, tensors in self._held_by(path, cell):
                changed = {}
                for slot, tensor in tensors.items():
                    found.add(id(tensor))
                    content = self._attributes[id(cell), name, slot] = self._content(tensor)
                    if content != before.get((id(cell), name, slot)):
                        changed[slot] = tensor
                if changed and builder.selection.in_step:
                    helds = {slot: self._values.look_up(tensor, "python") for slot, tensor in changed.items()}
                    scope = Scope(path, step=builder.step)
                    self._recorder.add_record(
                        Op(f"{path}.{name}".lstrip("."), "attribute", scope, "state"), helds
                    )
        return found


def _is_plain(tensor: Tensor) -> bool:
    """Whether it holds numbers already, and is no parameter."""
    return host.is_numeric(tensor) and tensor.param_info is None and not tensor.has_init
