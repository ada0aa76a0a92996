"""Hold back a logarithm of zero, which is often taken only to be thrown away, as in T5's positions."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Generic, TypeVar

from pytest_msprobe.judge.first_nonfinite import NonFiniteTensor, worst_kind
from pytest_msprobe.judge.op_traits import Trait, traits_of
from pytest_msprobe.tools.finite.detector import NonFiniteOrigin
from pytest_msprobe.tools.finite.range_trace import range_of
from pytest_msprobe.trace.dtypes import FLOATS
from pytest_msprobe.trace.records import Op, Value

CallT = TypeVar("CallT")

# These bound the memory: each logarithm keeps copies of its tensors.
_MAX_LOGARITHMS = 16
_MAX_DIGESTS = 1024


@dataclass(eq=False)
class _Logarithm(Generic[CallT]):
    """One call that took the logarithm of zero."""

    call: CallT
    reached: set[str]  # the digests of the tensors that its minus infinity has spread to


class PendingLogarithms(Generic[CallT]):
    """Follows logarithms of zero. Each is a fault unless its result is replaced, or cast to an integer."""

    def __init__(self) -> None:
        self._pending: list[_Logarithm[CallT]] = []
        self._replaced: deque[_Logarithm[CallT]] = deque(maxlen=_MAX_LOGARITHMS)

    @property
    def first(self) -> CallT | None:
        """The earliest logarithm that nothing has excused so far."""
        return self._pending[0].call if self._pending else None

    def can_wait(self, op: Op, origin: NonFiniteOrigin) -> bool:
        """Whether this is a logarithm of zero in the forward pass, and there is room to follow it."""
        counts = range_of(origin.value).nonfinite
        is_log_of_zero = (
            Trait.LOGARITHM in traits_of(op.op)
            and op.phase == "forward"
            and counts is not None
            and worst_kind(counts) == "mask"
        )
        return is_log_of_zero and origin.how == "computed" and len(self._pending) < _MAX_LOGARITHMS

    def add(self, call: CallT, origin: NonFiniteOrigin) -> None:
        """Begin to follow a logarithm. It takes the place of an earlier one with the same result."""
        digest = range_of(origin.value).digest
        others = (entry for entry in self._replaced if digest not in entry.reached)
        self._replaced = deque(others, _MAX_LOGARITHMS)
        self._pending.append(_Logarithm(call, {digest}))

    def follow(
        self, op: Op, given: list[NonFiniteTensor], made: list[NonFiniteTensor], results: Iterable[Value]
    ) -> None:
        """See whether an op with non-finite inputs removes a logarithm's minus infinity, or spreads it."""
        digests = {range_of(value).digest for _, value, _ in given}
        traits = traits_of(op.op)
        to_integer = Trait.MAY_CAST_TO_INTEGER in traits and all(v.dtype not in FLOATS for v in results)
        if not made and (to_integer or Trait.REPLACES_INFINITY in traits):
            self._replaced += [entry for entry in self._pending if digests & entry.reached]
            self._pending = [entry for entry in self._pending if not digests & entry.reached]
        elif made and Trait.SUMS in traits:
            self._revoke_excuses(given)
        for entry in self._pending:
            if digests & entry.reached and len(entry.reached) < _MAX_DIGESTS:
                entry.reached.update(range_of(value).digest for _, value, _ in made)

    def _revoke_excuses(self, summed: list[NonFiniteTensor]) -> None:
        """Take back the excuse of a logarithm that was replaced for one use, and goes into a sum as it is."""
        # All tensors of nothing but minus infinity have one digest, which so says nothing of their origin.
        digests = {range_of(value).digest for _, value, counts in summed if counts.neginf < value.size}
        for entry in list(self._replaced):
            if digests & entry.reached:
                self._replaced.remove(entry)
                self._pending.append(entry)
