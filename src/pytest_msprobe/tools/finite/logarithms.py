"""The logarithm of zero is often taken only to be thrown away, as in T5's position buckets."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from typing import Generic, TypeVar

from pytest_msprobe.judge.first_nonfinite import NonFiniteTensor, sort_of
from pytest_msprobe.judge.op_traits import Trait, traits_of
from pytest_msprobe.tools.finite.detector import NonFiniteOrigin
from pytest_msprobe.tools.finite.range_trace import census_of
from pytest_msprobe.trace.dtypes import FLOATS
from pytest_msprobe.trace.records import Op, Value

Case = TypeVar("Case")

_MOST = 16


class Logarithms(Generic[Case]):
    """Each is a fault unless its minus infinity is replaced, or cast to an integer."""

    def __init__(self) -> None:
        self._open: list[tuple[Case, set[str]]] = []  # with the digests of the tensors that it has reached
        self._replaced: deque[tuple[Case, set[str]]] = deque(maxlen=_MOST)

    @property
    def first(self) -> Case | None:
        return self._open[0][0] if self._open else None

    def can_wait(self, op: Op, birth: NonFiniteOrigin) -> bool:
        holes = census_of(birth.value).nonfinite
        zero = (
            Trait.LOGARITHM in traits_of(op.op)
            and op.phase == "forward"
            and holes is not None
            and sort_of(holes) == "mask"
        )
        return zero and birth.way == "computed" and len(self._open) < _MOST

    def add(self, case: Case, birth: NonFiniteOrigin) -> None:
        digest = census_of(birth.value).digest
        self._replaced = deque((entry for entry in self._replaced if digest not in entry[1]), _MOST)
        self._open.append((case, {digest}))

    def follow(
        self, op: Op, given: list[NonFiniteTensor], made: list[NonFiniteTensor], results: Iterable[Value]
    ) -> None:
        digests = {census_of(value).digest for _, value, _ in given}
        traits = traits_of(op.op)
        to_integer = Trait.MAY_CAST_TO_INTEGER in traits and all(v.dtype not in FLOATS for v in results)
        if not made and (to_integer or Trait.REPLACES_INFINITY in traits):
            self._replaced += [entry for entry in self._open if not digests.isdisjoint(entry[1])]
            self._open = [entry for entry in self._open if digests.isdisjoint(entry[1])]
        elif made and Trait.SUMS in traits:  # it was replaced for one use, and not for this one
            # One tensor of nothing but minus infinity is like any other.
            own = {census_of(value).digest for _, value, holes in given if holes.neginf < value.size}
            for entry in [entry for entry in self._replaced if not own.isdisjoint(entry[1])]:
                self._replaced = deque((other for other in self._replaced if other is not entry), _MOST)
                self._open.append(entry)
        for _, reached in self._open:
            if not digests.isdisjoint(reached) and len(reached) < 1024:
                reached.update(census_of(value).digest for _, value, _ in made)
