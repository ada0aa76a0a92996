"""Pair the entries of two dumps. msprobe's own call numbers will not do: one more call shifts them all."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from functools import cached_property, lru_cache

from rapidfuzz.distance import Indel, Levenshtein

from pytest_msprobe.judge.op_traits import Trait, traits_of
from pytest_msprobe.judge.run.port.dialects import common
from pytest_msprobe.store.msprobe.mappings import Mappings
from pytest_msprobe.store.msprobe.names import parameter_of
from pytest_msprobe.trace.records import Op, Trace

NEARBY = 64  # how far from its place an op's real partner is looked for
_WRAPPERS = re.compile(r"(?<![^.])(module|_orig_mod|_(checkpoint|fsdp)_wrapped_module)(\.|$)")
_SYNONYMS = {
    "multiply": "mul", "truedivide": "div", "divide": "div", "realdiv": "div", "subtract": "sub",
    "concat": "cat", "concatenate": "cat", "negative": "neg", "absolute": "abs", "clip": "clamp",
    "dense": "linear", "reducesum": "sum", "reducemean": "mean", "batchmatmul": "bmm",
}  # fmt: skip
_TABLE = 4 * 10**8  # bits; longer sequences are paired without a table of all against all


@lru_cache(maxsize=65536)
def _path(module: str) -> str:
    return common(_WRAPPERS.sub("", module)).rstrip(".")


@lru_cache(maxsize=4096)
def spelling(op: str) -> str:
    name = op.lower().replace("_", "")
    return _SYNONYMS.get(name, name)


class EntryPairing:
    """Pairs the entries of a dump with the golden's.

    ``partner`` holds the golden's entry for each of the run's, or -1.
    """

    def __init__(self, actual: Trace, golden: Trace, mappings: Mappings, *, loose: bool) -> None:
        self.alike = not loose and actual.options.get("release") == golden.options.get("release")
        self._actual = actual
        self._golden = golden
        self._mappings = mappings
        self.partner = [-1] * len(actual.ops)
        self.owner = [-1] * len(golden.ops)
        ours, theirs = (sorted({op.scope.step for op in trace.ops}) for trace in (actual, golden))
        self.steps = dict(zip(ours, theirs if {*ours}.isdisjoint(theirs) else ours, strict=False))
        self._keys = [self.key(op, ours=True) for op in actual.ops], [self.key(op) for op in golden.ops]
        self._force()
        if actual.options.get("sorted") or golden.options.get("sorted"):
            self._pair_by_count()
        self._pair_calls()
        self._by_forward = self._backward_passes()
        self._pair_by_turn()

    def key(self, op: Op, *, ours: bool = False) -> Hashable:
        step = op.scope.step
        path = op.scope.module
        if ours:
            step = self.steps.get(step, -1)
        if op.kind == "op":
            mapped = self._mappings.ops.get(op.op) if ours else None
            return step, op.phase, spelling(mapped[0] if mapped else op.op)
        if op.kind == "save":
            return step, op.phase, op.kind, op.op
        path = _path(self._mappings.module(path) if ours else path)
        return step, op.phase, op.kind, path, op.kind == "gradient" and common(parameter_of(op))

    def link(self, ours: int, theirs: int) -> None:
        if ours >= 0:
            self.partner[ours] = theirs
        if theirs >= 0:
            self.owner[theirs] = ours

    def _force(self) -> None:
        if forced := self._mappings.entries:
            places = {(op.scope.step, op.name): index for index, op in enumerate(self._golden.ops)}
            for index, op in enumerate(self._actual.ops):
                if op.name in forced:
                    self.link(index, places.get((self.steps.get(op.scope.step, -1), forced[op.name][0]), -1))

    def _pair_by_count(self) -> None:
        """Where the order is in doubt, pair in turn the forward calls that both sides make equally often."""
        ours: dict[Hashable, list[int]] = defaultdict(list)
        theirs: dict[Hashable, list[int]] = defaultdict(list)
        sides = (
            (self._actual, self._keys[0], self.partner, ours),
            (self._golden, self._keys[1], self.owner, theirs),
        )
        for trace, keys, taken, calls in sides:
            for index in self._open_calls(trace, taken):
                calls[keys[index], _shape(trace, index)].append(index)
        for key, mine in ours.items():
            if len(mine) == len(theirs[key]):
                for index, other in zip(mine, theirs[key], strict=True):
                    self.link(index, other)

    def _open_calls(self, trace: Trace, taken: list[int]) -> list[int]:
        return [
            index
            for index, op in enumerate(trace.ops)
            if op.phase == "forward"
            and op.kind != "save"
            and taken[index] < 0
            and (self.alike or Trait.COMMON_VIEW not in traits_of(op.op))
        ]

    def _pair_calls(self) -> None:
        """The longest common sequence of forward calls; by shape and module, then in the gaps without."""
        sides = (self._actual, self._keys[0], self.partner), (self._golden, self._keys[1], self.owner)
        calls = [self._open_calls(trace, taken) for trace, _, taken in sides]
        plain = [[keys[i] for i in found] for found, (_, keys, _) in zip(calls, sides, strict=True)]
        if plain[0] == plain[1]:
            for ours, theirs in zip(*calls, strict=True):
                self.link(ours, theirs)
            return
        paths = [{*map(_path, trace.modules)} - {""} for trace, *_ in sides]
        placed = all(paths) and (paths[0] <= paths[1] or paths[1] <= paths[0])  # no module has been renamed
        shaped = [
            [(keys[i], _shape(trace, i), placed and _path(rename(trace.ops[i].scope.module))) for i in found]
            for found, (trace, keys, _), rename in zip(
                calls, sides, (self._mappings.module, str), strict=True
            )
        ]
        start = 0, 0
        for end in [*_common(*shaped), (len(calls[0]), len(calls[1]))]:
            if end[0] > start[0] and end[1] > start[1]:
                for a, b in _common(plain[0][start[0] : end[0]], plain[1][start[1] : end[1]]):
                    self.link(calls[0][start[0] + a], calls[1][start[1] + b])
            if end[0] < len(calls[0]):
                self.link(calls[0][end[0]], calls[1][end[1]])
            start = end[0] + 1, end[1] + 1

    def _backward_passes(self) -> dict[int, list[int]]:
        found: dict[int, list[int]] = defaultdict(list)
        for index, op in enumerate(self._golden.ops):
            if op.forward is not None and self.owner[index] < 0:
                found[op.forward].append(index)
        return found

    def _pair_by_turn(self) -> None:
        """Gradients, saved values, and backward entries that come without their forward calls."""
        waiting: dict[Hashable, list[int]] = defaultdict(list)
        for index in range(len(self.owner)):
            if self.owner[index] < 0 and _goes_by_turn(self._golden.ops[index]):
                waiting[self._keys[1][index]].append(index)
        ours: dict[Hashable, list[int]] = defaultdict(list)
        for index in range(len(self.partner)) if waiting else ():
            if self.partner[index] < 0 and self._keys[0][index] in waiting:
                ours[self._keys[0][index]].append(index)
        older = [trace.options.get("release") == 8 for trace in (self._actual, self._golden)]
        for key, mine in ours.items():
            sides = (self._actual, mine), (self._golden, waiting[key])
            if older[0] != older[1] and any(_adds_up(trace, places) for trace, places in sides):
                continue
            for index, other in zip(mine, waiting[key], strict=False):
                self.link(index, other)

    def settle(self, index: int) -> int:
        """A backward entry follows its forward call, whose partner may have changed until now."""
        forward = self._actual.ops[index].forward
        passes = None if forward is None else self._by_forward.get(self.partner[forward])
        if passes and self.partner[index] < 0:
            self.link(index, passes.pop(0))
        return self.partner[index]

    def alternatives(self, index: int) -> Iterator[tuple[int, int]]:
        """Other pairs of like calls nearby, in case one side has an extra call or another order."""
        theirs = self.partner[index]
        keys = self._keys
        for other in range(max(theirs - NEARBY, 0), min(theirs + NEARBY, len(self.owner))):
            if other != theirs and keys[1][other] == keys[1][theirs] and not 0 <= self.owner[other] < index:
                yield index, other
        for other in range(max(index - 8 * NEARBY, 0), min(index + NEARBY, len(self.partner))):
            if keys[0][other] == keys[0][index] and (other > index or self.partner[other] < 0):
                yield other, theirs

    def exchange(self, ours: int, theirs: int) -> None:
        """Pair these two, and give their old partners to each other."""
        self.link(self.owner[theirs], self.partner[ours])
        self.link(ours, theirs)

    @cached_property
    def sorts(self) -> tuple[set[Hashable], set[Hashable]]:
        """The keys that occur in the run, and in the golden."""
        return set(self._keys[0]), set(self._keys[1])


def _adds_up(trace: Trace, places: list[int]) -> bool:
    """Whether a gradient is the sum of several passes. msprobe 8 has only the last one's share."""
    if (op := trace.ops[places[0]]).kind != "gradient":
        return False
    parents = trace.values[op.outputs["grad"]].parents
    return len(places) > 1 or any(trace.values[parent].origin == "input" for parent in parents)


def _goes_by_turn(op: Op) -> bool:
    return op.kind in ("gradient", "save") or (op.phase == "backward" and op.forward is None)


def _shape(trace: Trace, index: int) -> Hashable:
    return next((trace.values[value].shape for value in trace.ops[index].outputs.values()), None)


def _common(ours: Sequence[Hashable], theirs: Sequence[Hashable]) -> list[tuple[int, int]]:
    codes = {key: code for code, key in enumerate({*ours} & {*theirs})}
    places = [[n for n, key in enumerate(side) if key in codes] for side in (ours, theirs)]
    a, b = ([codes[side[n]] for n in kept] for side, kept in zip((ours, theirs), places, strict=True))
    blocks = Indel.opcodes(a, b) if len(a) * len(b) <= _TABLE else Levenshtein.opcodes(a, b, score_hint=64)
    return [
        (places[0][block.src_start + n], places[1][block.dest_start + n])
        for block in blocks
        if block.tag == "equal"
        for n in range(block.src_end - block.src_start)
    ]
