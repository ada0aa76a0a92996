"""Find the golden ops that a running op may correspond to. The judge picks among them by their inputs.

Pairing happens while the model runs, since a rerun needs the op's inputs.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from itertools import chain, islice

from pytest_msprobe.trace.records import Op, Scope, Trace

WINDOW = 8  # candidates of each sort; a fixed number keeps the work linear in the number of ops


class Aligner:
    def __init__(self, golden: Trace) -> None:
        self._ops = golden.ops
        self.partner: dict[int, int] = {}  # golden op by actual op
        self.taken: set[int] = set()
        self._groups: dict[Hashable, list[int]] = defaultdict(list)
        self._cursors: dict[tuple[Scope, str], int] = {}
        self._heads: dict[Hashable, int] = {}  # how much of each group is used up
        self._last = -1
        for index, op in enumerate(golden.ops):
            for key in self._keys(op):
                self._groups[key].append(index)

    @staticmethod
    def _keys(op: Op) -> Iterator[Hashable]:
        yield "anywhere", _sort(op)
        if op.kind != "op":
            yield "name", op.scope.step, op.scope.lane, op.name
            return
        yield "scope", op.scope, _sort(op)
        yield "forward", op.forward, _sort(op)
        for value in set(op.inputs.values()):
            yield "consumer", value, _sort(op)

    def _after(self, key: Hashable, start: int) -> Iterator[int]:
        group = self._groups.get(key, [])
        head = self._heads.get(key, 0)
        while head < len(group) and group[head] in self.taken:
            head += 1
        self._heads[key] = head
        first = bisect_left(group, start, head)
        return (index for index in group[first : first + WINDOW] if index not in self.taken)

    def _before(self, key: Hashable, start: int) -> Iterator[int]:
        group = self._groups.get(key, [])
        end = bisect_left(group, start)
        return (index for index in reversed(group[max(end - WINDOW, 0) : end]) if index not in self.taken)

    def expected(self, op: Op) -> int | None:
        """The golden op that stands where this one does: same module call, same name, next in line."""
        if op.kind != "op":
            return next(self._after(("name", op.scope.step, op.scope.lane, op.name), 0), None)
        if op.forward is not None:
            return next(
                self._after(("forward", self.partner.get(op.forward, -1), _sort(op)), self._at(op)), None
            )
        return next(self._after(("scope", op.scope, _sort(op)), self._at(op)), None)

    def _at(self, op: Op) -> int:
        return self._cursors.get((op.scope, op.phase), 0) if op.forward is None else 0

    def candidates(self, op: Op, golden_inputs: Iterable[int]) -> Iterator[int]:
        """Likeliest first. The later ones cover ops that were reordered or moved to another module."""
        expected = self.expected(op)
        if expected is not None:
            yield expected
        scope = ("scope", op.scope, _sort(op))
        others = chain(
            self._after(scope, self._at(op)),
            self._before(scope, self._at(op)),
            *(self._after(("consumer", value, _sort(op)), 0) for value in sorted(golden_inputs)[::-1][:2]),
            self._after(("anywhere", _sort(op)), self._last),
            self._before(("anywhere", _sort(op)), self._last),
        )
        same_step = (i for i in others if i != expected and self._ops[i].scope.step == op.scope.step)
        yield from islice(dict.fromkeys(same_step), 3 * WINDOW)

    def pair(self, index: int, op: Op, golden: int) -> None:
        self.partner[index] = golden
        self.taken.add(golden)
        self._last = golden
        if op.kind == "op" and self._ops[golden].scope == op.scope:
            self._cursors[op.scope, op.phase] = golden


def _sort(op: Op) -> Hashable:
    return (op.kind, op.phase, op.kernel or op.op) if op.kind == "op" else (op.kind, op.phase)
