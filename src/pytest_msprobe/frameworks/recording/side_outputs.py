"""Name and record side outputs: the tensors that a step writes without returning them.

They are the tensors in modules' plain attributes, and tensors from outside the block, such as a cache.
Parameters, buffers and gradients have records of their own.
"""

from __future__ import annotations

import gc
import weakref
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from pytest_msprobe.frameworks.recording.modules import BaseModuleTree
from pytest_msprobe.frameworks.recording.names import join_module_path
from pytest_msprobe.frameworks.recording.op_recorder import BaseOpRecorder, Seen
from pytest_msprobe.trace.records import Op, Scope


@dataclass(kw_only=True)
class OutsideTensor:
    """A tensor that the block has used, and which may outlive it. An adapter adds how to tell a write."""

    tensor: weakref.ref[Any]
    name: str = ""  # "written0" and so on, given when it is first recorded
    kept_alive: Any = None  # the tensor, once it has been recorded


Outside = TypeVar("Outside", bound=OutsideTensor)


class BaseSideOutputs(ABC, Generic[Seen, Outside]):
    """Records the side outputs at the end of a step. A subclass finds out which tensors have been written."""

    def __init__(self, recorder: BaseOpRecorder[Seen], modules: BaseModuleTree[Seen]) -> None:
        """Call this last in a subclass: it calls ``_remember_attributes`` for the modules known so far."""
        self._ops = recorder
        self._builder = recorder.builder
        self._modules = modules
        self._outside: dict[int, Outside] = {}  # by the tensor's id(), in the order of first use
        self._known_modules: set[int] = set()
        modules.on_module = self._note_module
        for path, module in modules.known():
            self._note_module(path, module)

    @abstractmethod
    def _remember_attributes(self, path: str, module: Any) -> None:
        """Note what the module's attributes hold before it first runs."""

    @abstractmethod
    def _look_up_written(self, outside: Outside) -> Seen:
        """Read the tensor ``outside.kept_alive`` for its record."""

    def _note_module(self, path: str, module: Any) -> None:
        if id(module) not in self._known_modules:
            self._known_modules.add(id(module))
            self._remember_attributes(path, module)

    def _record_attribute(self, path: str, name: str, tensors: Mapping[str, Seen]) -> None:
        record = Op(join_module_path(path, name), "attribute", Scope(path, step=self._builder.step), "state")
        self._ops.add_record(record, tensors)

    def _record_written(self, written: Sequence[Outside]) -> None:
        """Record those of the written tensors that are still alive."""
        if any(outside.kept_alive is None for outside in written):
            gc.collect()  # or it would be up to the collector's timing whether garbage counts as alive
        next_number = sum(1 for outside in self._outside.values() if outside.name)
        for outside in written:
            outside.kept_alive = outside.tensor()
            if outside.kept_alive is None:
                continue
            if not outside.name:
                outside.name = f"written{next_number}"
                next_number += 1
            record = Op(outside.name, "written", Scope(step=self._builder.step), "state")
            self._ops.add_record(record, {"value": self._look_up_written(outside)})

    def _forget_freed(self) -> None:
        for key, outside in list(self._outside.items()):
            if outside.tensor() is None:
                del self._outside[key]
