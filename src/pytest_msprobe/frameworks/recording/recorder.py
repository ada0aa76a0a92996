"""What every adapter's recorder does when a check saves a value, finishes or stops."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, Generic

import numpy as np

from pytest_msprobe.errors import MsprobeError
from pytest_msprobe.frameworks import nests
from pytest_msprobe.frameworks.protocol import CustomOp, Recorder
from pytest_msprobe.frameworks.recording.op_recorder import BaseOpRecorder, Seen
from pytest_msprobe.trace.records import Scope

_NUMBER_KINDS = "biufc"  # NumPy's codes for booleans, integers, floats and complex numbers


class BaseRecorder(Recorder, Generic[Seen]):
    """The shared part of a ``Recorder``. A subclass's ``start`` puts its patches on ``_undo``."""

    def __init__(self, ops: BaseOpRecorder[Seen], custom: Sequence[CustomOp]) -> None:
        self._ops = ops
        self._builder = ops.builder
        self._options = ops.options
        self._custom = tuple(custom)
        self._uncalled = {op.name for op in custom}
        self._undo = ExitStack()

    @abstractmethod
    def _is_tensor(self, value: object) -> bool:
        """Whether the value is one of the framework's tensors, and holds numbers."""

    @abstractmethod
    def _save(self, found: dict[str, Any], name: str) -> None:
        """Record these tensors, arrays and numbers, and later the gradients of the tensors."""

    @abstractmethod
    def _record_last_step(self) -> None:
        """Record how the run left its state, and hand every op that still waits to the sink."""

    @abstractmethod
    def _describe_failure(self, failure: Exception) -> str:
        """Word the error for an exception in our own recording code."""

    def _require_support(self) -> None:
        """Raise if the run has asked for something that this framework cannot do. ``finish`` calls it."""

    def _on_call_of(self, op: CustomOp) -> Callable[[], None]:
        """Return what the patch of a custom op is to call, so that the op is not reported as never called."""
        return partial(self._uncalled.discard, op.name)

    def finish(self) -> None:
        """Record the last step, note the registered ops that never ran, and raise any error of watching."""
        self._record_last_step()
        for name in sorted(self._uncalled):
            self._builder.note(
                f"the registered op {name} was never called through the name it was registered under"
            )
        self._require_support()
        failure = self._ops.failure
        if isinstance(failure, MsprobeError):
            raise failure
        if failure is not None:
            raise MsprobeError(self._describe_failure(failure)) from failure
        self._builder.selection.require_chosen_results()

    def stop(self) -> None:
        self._undo.close()
        self._ops.values.names.clear()

    def save(self, value: object, name: str) -> None:
        __tracebackhide__ = True
        leaves = nests.leaves(value, "value", objects=2)
        found = {slot: leaf for slot, leaf in leaves if self._is_tensor(leaf) or _is_number_or_array(leaf)}
        if not found:
            raise MsprobeError(
                f"save({name!r}) found no tensor, array or number in a {type(value).__name__}."
            )
        self._save(found, name)

    def _record_saved(self, name: str, scope: Scope, tensors: Mapping[str, Seen]) -> None:
        self._ops.observe("save", name, name, scope, tensors)

    def _record_saved_gradient(self, name: str, scope: Scope, slot: str, gradient: Seen) -> None:
        self._ops.observe("save", f"{name}.grad", name, scope, {slot: gradient}, "backward")


def _is_number_or_array(value: object) -> bool:
    if not isinstance(value, int | float | complex | np.generic | np.ndarray):
        return False
    return np.asarray(value).dtype.kind in _NUMBER_KINDS
