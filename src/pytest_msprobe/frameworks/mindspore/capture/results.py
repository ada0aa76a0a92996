"""Read the results of a MindSpore model."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from pytest_msprobe.frameworks.mindspore import host
from pytest_msprobe.frameworks.mindspore.capture.recorder import Recorder
from pytest_msprobe.frameworks.mindspore.capture.values import Held
from pytest_msprobe.frameworks.mindspore.host import Tensor
from pytest_msprobe.frameworks.results import Results
from pytest_msprobe.trace.records import Array, Op, Scope


class CellResults(Results[Held]):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder.builder, recorder)
        self._recorder = recorder
        self._values = recorder.values
        self.bridge: Callable[[Tensor], Held | None] = lambda tensor: None  # for ops that no mode shows

    def _is_tensor(self, value: object) -> bool:
        return host.is_numeric(value)

    def _code_of(self, module: Any) -> Any:
        return module.construct

    def _read(self, tensor: Tensor) -> Array:
        return host.read(tensor)

    def _look_up(self, tensor: Tensor, *, afresh: bool) -> Held:
        return self.bridge(tensor) or self._values.look_up(tensor, "python" if afresh else "input")

    def _add_array(self, array: Array) -> Held:
        return self._values.add_apart(array, "python")

    def _add_masked(self, seen: Held, keep: Array) -> Held:
        zeroed = np.where(keep, seen.array, np.zeros((), seen.array.dtype))
        return self._values.add_apart(zeroed, "derived", (seen.value,))

    def _emit(self, record: Op, outputs: Mapping[str, Held], counted: Mapping[str, Held]) -> None:
        self._recorder.add_record(record, outputs, counted)

    def _quietly(self, work: Callable[..., Any], *args: Any) -> Any:
        return self._recorder.quietly(work, *args)

    def _scope(self) -> Scope:
        return self._recorder.scope()

    def _weights(self) -> Collection[Tensor]:
        return [parameter for _, _, parameter in self._values.names.values()]
