"""A trace that forgets, for checks that judge each op at once and must not grow with the run."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from pytest_msprobe.trace.records import Op, Trace, Value


class _Handle(int):
    """An index that carries its value, which thus lives as long as someone can still ask for it."""

    value: Value


class _Values(list[Value]):
    def __getitem__(self, handle: Any) -> Any:
        return handle.value


@dataclass
class PassingTrace(Trace):
    """``ops`` holds the latest op alone."""

    _ops: int = 0
    _values: int = 0

    def __post_init__(self) -> None:
        self.values = _Values()

    def add(self, value: Value) -> int:
        handle = _Handle(self._values)
        self._values = self._values + 1
        handle.value = replace(value, parents=()) if value.parents else value
        return handle

    def append(self, op: Op) -> int:
        self.ops[:], self._ops = [op], self._ops + 1
        return self._ops - 1
