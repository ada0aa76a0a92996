"""The logarithm of zero is often taken only to be thrown away, as in T5's position buckets."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Iterable
from typing import Generic, TypeVar

from pytest_msprobe.judge.first_nonfinite import Hole, sort_of
from pytest_msprobe.tools.finite.detector import LOGARITHMS, Birth
from pytest_msprobe.tools.finite.range_trace import census_of
from pytest_msprobe.trace.dtypes import FLOATS
from pytest_msprobe.trace.records import Op, Value

Case = TypeVar("Case")

_REPLACES = re.compile("(where|select|masked_fill|nan_to_num|clamp|clip|max)(_min|_scalar|_tensor|imum)?_?")
_CASTS = re.compile("to|to_copy|_to_copy|type|type_as|cast|long|int")
_SPREADS = re.compile("(reduce_)?(sum|mean)|cumsum|matmul|b?mm|linear|einsum")
_MOST = 16


class Logarithms(Generic[Case]):
    """Each is a fault unless its minus infinity is replaced, or cast to an integer."""

    def __init__(self) -> None:
        self._open: list[tuple[Case, set[str]]] = []  # with the digests of the tensors that it has reached
        self._replaced: deque[tuple[Case, set[str]]] = deque(maxlen=_MOST)

    @property
    def first(self) -> Case | None:
        return self._open[0][0] if self._open else None

    def can_wait(self, op: Op, birth: Birth) -> bool:
        holes = census_of(birth.value).nonfinite
        zero = (
            op.op in LOGARITHMS and op.phase == "forward" and holes is not None and sort_of(holes) == "mask"
        )
        return zero and birth.way == "computed" and len(self._open) < _MOST

    def add(self, case: Case, birth: Birth) -> None:
        digest = census_of(birth.value).digest
        self._replaced = deque((entry for entry in self._replaced if digest not in entry[1]), _MOST)
        self._open.append((case, {digest}))

    def follow(self, op: Op, given: list[Hole], made: list[Hole], results: Iterable[Value]) -> None:
        digests = {census_of(value).digest for _, value, _ in given}
        whole = _CASTS.fullmatch(op.op) and all(value.dtype not in FLOATS for value in results)
        if not made and (whole or _REPLACES.fullmatch(op.op)):
            self._replaced += [entry for entry in self._open if not digests.isdisjoint(entry[1])]
            self._open = [entry for entry in self._open if digests.isdisjoint(entry[1])]
        elif made and _SPREADS.fullmatch(op.op):  # it was replaced for one use, and not for this one
            # One tensor of nothing but minus infinity is like any other.
            own = {census_of(value).digest for _, value, holes in given if holes.neginf < value.size}
            for entry in [entry for entry in self._replaced if not own.isdisjoint(entry[1])]:
                self._replaced = deque((other for other in self._replaced if other is not entry), _MOST)
                self._open.append(entry)
        for _, reached in self._open:
            if not digests.isdisjoint(reached) and len(reached) < 1024:
                reached.update(census_of(value).digest for _, value, _ in made)
