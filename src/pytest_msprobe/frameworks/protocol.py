"""What a check needs from a framework."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, TypeVar

from pytest_msprobe.repro.case import Case
from pytest_msprobe.trace.builder import Builder
from pytest_msprobe.trace.records import Array
from pytest_msprobe.verdict.reruns import Witness

T = TypeVar("T")


class Call(Witness, Protocol):
    def case(self, slot: str, root: Path) -> Case:
        """The call as source code that ends with the output ``slot``. Raises NoRepro."""


class Sink(Protocol):
    replays: bool  # whether it wants the calls, which hold on to their tensors

    def receive(self, index: int, call: Call | None, arrays: Mapping[int, Array]) -> None:
        """An op has joined the trace. ``arrays``, the tensors that the options keep, is valid only now."""


@dataclass(frozen=True)
class CustomOp:
    """A user's function, the attribute ``name`` of ``owner``, to record as one op."""

    owner: object
    name: str


class Recorder(Protocol):
    def start(self) -> None: ...

    def stop(self) -> None:
        """Undo every patch, whatever has happened."""

    def finish(self) -> None:
        """Record how the run left its state, and raise whatever went wrong while watching."""

    def step(self) -> None: ...

    def save(self, value: object, name: str) -> None: ...


class Framework(Protocol):
    def seeded(self) -> AbstractContextManager[Callable[[int], None]]:
        """Yields a function that seeds every generator; their states are restored afterwards."""

    def recorder(
        self, model: object, builder: Builder, sink: Sink, custom: Sequence[CustomOp], root: Path
    ) -> Recorder: ...

    def aside(self, work: Callable[[], T]) -> T:
        """Run out of sight of every recorder, and without a trace in the test's own state."""
