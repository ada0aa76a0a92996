"""A trace that keeps only its latest op, for checks that judge each op at once and must not grow."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from msgspec import structs

from pytest_msprobe.trace.records import Op, Trace, Value


class _IndexWithValue(int):
    """A value's index that holds the value itself, so that both are freed together."""

    value: Value


class _ValuesInIndexes(list[Value]):
    """Stands in for ``Trace.values``. It stays empty, and reads each value from its index."""

    def __getitem__(self, index: Any) -> Any:
        return index.value


@dataclass
class StreamingTrace(Trace):
    """A trace of constant size: ``ops`` holds only the latest op, and unused values are freed."""

    _op_count: int = 0
    _value_count: int = 0

    def __post_init__(self) -> None:
        self.values = _ValuesInIndexes()

    def add(self, value: Value) -> int:
        index = _IndexWithValue(self._value_count)
        self._value_count += 1
        # Parents are dropped, since each would keep all its ancestors alive.
        index.value = structs.replace(value, parents=()) if value.parents else value
        return index

    def append(self, op: Op) -> int:
        self.ops[:] = [op]
        self._op_count += 1
        return self._op_count - 1
