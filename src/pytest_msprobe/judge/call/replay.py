"""A call that can be done again, and what the check says of each of its outputs."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

from pytest_msprobe.judge.codes import Cause
from pytest_msprobe.judge.limits import Ruling
from pytest_msprobe.trace.records import Array, Value

Arrays = Mapping[str, Array]

Way = Literal[
    "precise",  # on the baseline, in the widest dtype that it has
    "float64",  # the same, but in float64 or not at all
    "scalars",  # as "precise", with Python numbers rounded to the op's dtype
    "own",  # as the baseline does it in the op's own dtypes
    "plain",  # in the op's own dtypes, step by step, and with every step correctly rounded
    "other code",  # in float64, by code that shares nothing with the op's
    "device",  # where and as it ran
    "again",  # the same, from memory that is aligned alike every time
    "wide",  # in float64 throughout: views too, and as far as can be seen, the casts within it
]

LEAST_WEIGHT = 0.7  # of an element in a folded sum


class OutputPart(NamedTuple):
    """A part of one output, with its reference."""

    slot: str
    ours: Array
    exact: Array
    # The reference has float32 noise of its own, and both may be folded: sums of elements, under weights
    # whose mean square is 1.
    rough: bool = False
    before: Array | None = None  # if the output is an argument that was written


class CannotReplay(Exception):
    """The call cannot be done again in that way; the message says why."""


class Opaque(CannotReplay):
    """The call hands its tensors to a kernel by address, and has no reference."""


class WrongDraws(CannotReplay):
    """Chance cannot explain the random numbers that the call has drawn; the message says how they are off."""


class ReplayableCall(Protocol):
    """One recorded call that can be rerun on the baseline, in float64 or in other ways.

    Arrays are keyed by slot, and keep their shape and dtype.
    """

    @property
    def independent(self) -> bool:
        """Whether the baseline has other code for it than the device."""

    @property
    def weak(self) -> bool:
        """Whether it was redone by the user's own code, or in its own precision on its own device."""

    @property
    def saturates(self) -> bool:
        """Whether its device clamps at the largest number, where others give infinity."""

    def arguments(self) -> Arrays:
        """The tensors that it was given, as they were before the call."""

    def answers(self) -> Arrays:
        """What it returned, and the arguments that it changed."""

    def undeclared_writes(self) -> Mapping[str, bool]:
        """The arguments that it changed unannounced, and whether their old values are still known."""

    def changed_since(self, recorded: Mapping[str, Value]) -> set[str]:
        """The arguments that no longer hold what they did, though the forward call does not write them."""

    def overwritten_by_backward(self) -> list[str]:
        """The arguments that a rerun of the backward pass changes."""

    def redo(self, way: Way, inputs: Arrays | None = None) -> Arrays:
        """With some inputs replaced by float64 arrays. Raises CannotReplay."""

    def screen(self, slots: Collection[str], *, rough: bool) -> Iterator[OutputPart]:
        """Cheap references for those of ``slots`` that have one. ``rough`` allows rough pieces.

        Raises CannotReplay, and the pieces so far are then void.
        """

    def parts(self) -> Iterator[ReplayableCall]:
        """Smaller calls that together give all its outputs, if it is huge and has such.

        Raises CannotReplay.
        """

    def altered(self, arguments: Mapping[str, Any], op: str) -> ReplayableCall:
        """The call with some of a golden's arguments, or with ``op`` in its place. Raises CannotReplay."""


@dataclass(frozen=True)
class Outcome:
    """``ruling`` is None if the output was not compared, and ``detail`` then says why."""

    ruling: Ruling | None
    detail: str = ""
    cause: Cause = "kernel"
    error: float = 0.0  # relative L2, whichever measure the ruling used
    # For the repro of a failure: the right answer, and how far a sound kernel can be from it.
    want: Array | None = None
    limit: float = 0.0  # relative L2
    # At most one of the following is set, and takes the place of the plain L2 error.
    allowed: Array | None = None  # for each element
    weights: Array | None = None  # ``limit`` is for the norm of the errors times these
    pattern: Array | None = None  # ``limit`` is for the sum of the errors times these
    bits: int = 0  # the results keep only this many
    shape: tuple[int, ...] | None = None  # the right one, if the shape or the dtype is what is wrong

    @property
    def failed(self) -> bool:
        return self.ruling is not None and not self.ruling.passed
