"""Recover the order in which a dump's entries ran, after a tool has sorted its keys by name."""

from __future__ import annotations

import heapq
import math
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from itertools import pairwise
from typing import Any

from pytest_msprobe.store.msprobe import names

_DIGITS = re.compile(r"(\d+)")
_DEEPEST = 64  # modules within modules
_GIVEN = ("input_args", "input_kwargs", "input", "parameters")


def is_sorted(data: dict[str, Any]) -> bool:
    return len(data) > 1 and all(a < b for a, b in pairwise(data))


def recovered(data: dict[str, Any], stacks: dict[str, Any], parents: dict[str, Any]) -> list[str]:
    """The names of the entries, in an order that agrees with all that the dump's files say."""
    return _Sequence(data, stacks, parents).names()


class _Sequence:
    """A topological sort. An entry waits for entries that must precede it, and for its inputs to be made."""

    def __init__(self, data: dict[str, Any], stacks: dict[str, Any], parents: dict[str, Any]) -> None:
        self._entries = {name: names.parse(name) for name in data}
        self._calls = {(e.stem, e.number): n for n, e in self._entries.items() if e.phase == "forward"}
        self._parents = {
            name: parent
            for name, listed in parents.items()
            if isinstance(parent := listed[0] if listed and type(listed) is list else listed, str)
        }
        self._needs: dict[str, set[Hashable]] = {name: set() for name in data}
        self._gives: dict[str, set[Hashable]] = {name: {name} for name in data}
        self._guess: dict[str, tuple[float, int]] = {}  # how far into the pass a forward call may be
        self._starts: dict[str, int] = {}  # where each forward call began
        self._closing: set[str] = set()  # modules that end as soon as their results have been made
        self._by_call_numbers()
        self._by_nesting()
        self._outer = set(self._parents.values())
        self._by_stacks(stacks)
        self._by_dataflow(data)
        self._by_weights(data)
        if not is_sorted(parents):  # construct.json has kept its order
            self._chain([name for name in parents if name in data and self._entries[name].kind == "op"])

    def _chain(self, ordered: list[str]) -> None:
        for earlier, later in pairwise(ordered):
            self._needs[later].add(earlier)

    def _by_call_numbers(self) -> None:
        by_stem: dict[tuple[str, str], list[str]] = defaultdict(list)
        for name, entry in self._entries.items():
            if entry.phase == "forward" or entry.kind == "gradient":
                by_stem[entry.stem, entry.kind].append(name)
            if entry.phase == "backward" and (call := self._call_of(name)):
                self._needs[name].add(call)
        for calls in by_stem.values():
            calls.sort(key=_natural)
            self._chain(calls)
            self._guess |= {name: (place / len(calls), 0) for place, name in enumerate(calls)}

    def _call_of(self, name: str) -> str | None:
        """The forward call that a backward entry or a gradient belongs to."""
        entry = self._entries[name]
        return self._calls.get((entry.stem, entry.number or "0"))

    def _by_nesting(self) -> None:
        """A module's entry follows those inside it. Without construct.json, its path says which they are."""
        modules = {
            (names.module_of(entry.stem)[0], entry.number, entry.phase): name
            for name, entry in self._entries.items()
            if entry.kind == "module"
        }
        for (path, number, phase), name in modules.items():
            while "." in path and name not in self._parents:
                path = path.rpartition(".")[0]
                if (path, number, phase) in modules:
                    self._parents[name] = modules[path, number, phase]
        for name, parent in self._parents.items():
            if name in self._needs and parent in self._needs and self._entries[name].phase == "forward":
                self._needs[parent].add(name)

    def _by_stacks(self, stacks: dict[str, Any]) -> None:
        """Stacks are numbered as they first occur, and each lists its calls in order."""
        outer = self._outer
        firsts = []
        for number, key in enumerate(sorted(stacks, key=_natural)):
            stack = stacks[key]
            if not (type(stack) is list and stack and type(stack[0]) is list):
                continue
            calls = [name for name in map(str, stack[0]) if name in self._guess]
            self._guess |= {name: (place / len(calls), number) for place, name in enumerate(calls)}
            self._chain([name for name in calls if name not in outer])
            firsts += [name for name in calls[:1] if name not in outer]
        for kind in ("op", "module"):
            self._chain([name for name in firsts if self._entries[name].kind == kind])

    def _by_dataflow(self, data: dict[str, Any]) -> None:
        taken: dict[str, set[Hashable]] = {}
        made: dict[str, set[Hashable]] = {}
        for name, content in data.items():
            parts = content if type(content) is dict else {}
            taken[name] = {*_tensors([parts.get(key) for key in _GIVEN])}
            results = parts if self._entries[name].kind == "gradient" else parts.get("output")
            made[name] = {*_tensors(results)} - taken[name]
        by_ops = {key for name in data if self._entries[name].kind == "op" for key in made[name]}
        for name in data:
            if self._entries[name].kind != "op":  # it only hands on what an op inside it has made
                self._needs[name] |= made[name] & by_ops
                if made[name] & by_ops:
                    self._closing.add(name)
                made[name] -= by_ops
            self._gives[name] |= made[name]
        by_any = {key for keys in made.values() for key in keys}
        for name in data:
            if self._entries[name].phase == "forward" or not self._call_of(name):
                self._needs[name] |= taken[name] & by_any

    def _by_weights(self, data: dict[str, Any]) -> None:
        """A module whose weights have moved since its last call has had that call's gradients."""
        for name, entry in self._entries.items():
            if entry.kind != "gradient" or not entry.number.isdecimal():
                continue
            calls = [self._calls.get((entry.stem, str(int(entry.number) + n))) for n in (0, 1)]
            weights = [data[call].get("parameters") for call in calls if call and type(data[call]) is dict]
            if calls[1] and len(weights) == 2 and {*_tensors(weights[0])} != {*_tensors(weights[1])}:
                self._needs[calls[1]].add(name)

    def _priority(self, name: str) -> tuple[Any, ...]:
        """Among entries that may come next: forward calls, backward ones in reverse, then the optimizer."""
        entry = self._entries[name]
        if entry.phase == "backward":
            call = self._call_of(name)
            start = (
                self._starts.get(call, -1) if call else int(entry.number) if entry.number.isdecimal() else 0
            )
            return 1, -start, ("op", "gradient", "module", "save").index(entry.kind), -len(name), name
        if self._parents.get(name) == "optimizer":
            return 2, *self._guess.get(name, (0, 0)), _natural(name), name
        if name in self._closing and name not in self._outer:
            return -1, name
        return 0, self._path(name), name

    def _path(self, name: str) -> list[tuple[Any, ...]]:
        """The places of a forward call and of the modules around it. A module ends after its calls."""
        path: list[tuple[Any, ...]] = [(math.inf,)]
        while (parent := self._parents.get(name)) in self._guess and len(path) < _DEEPEST:
            share, stack = self._guess[name]
            path.append((stack, share, _natural(name)))
            name = parent
        return [(*self._guess[name], _natural(name)), *reversed(path)]

    def _after_backward(self, waiting: dict[Hashable, list[str]]) -> set[str]:
        """The backward entries, the optimizer's, and all that depend on them."""
        makers = Counter(given for gives in self._gives.values() for given in gives)
        todo = [
            name
            for name, entry in self._entries.items()
            if entry.phase == "backward" or self._parents.get(name) == "optimizer"
        ]
        late = set(todo)
        while todo:
            for given in self._gives[todo.pop()]:
                makers[given] -= 1
                if not makers[given]:
                    found = [name for name in waiting.get(given, ()) if name not in late]
                    late.update(found)
                    todo += found
        return late

    def names(self) -> list[str]:
        waiting: dict[Hashable, list[str]] = defaultdict(list)
        for name, needs in self._needs.items():
            for need in needs:
                waiting[need].append(name)
        late = self._after_backward(waiting)
        queue: list[tuple[Any, ...]] = []
        done: dict[str, None] = {}

        def offer(name: str) -> None:
            # Equal statistics can make a cycle by chance, so dataflow gives way when nothing else can go.
            needs = self._needs[name]
            if not any(type(need) is str for need in needs):
                heapq.heappush(queue, (name in late, bool(needs), *self._priority(name)))

        for name in self._needs:
            offer(name)
        others = iter(self._needs)  # for files that contradict each other
        while len(done) < len(self._needs):
            name = heapq.heappop(queue)[-1] if queue else next(others)
            if name in done:
                continue
            start = self._starts.setdefault(name, len(done))
            if name in self._parents:
                self._starts.setdefault(self._parents[name], start)
            done[name] = None
            for given in self._gives[name]:
                for other in waiting.pop(given, ()):
                    self._needs[other].discard(given)
                    offer(other)
        return list(done)


def _natural(name: str) -> list[tuple[int, str]]:
    """A sort key under which 2 comes before 10."""
    return [(len(part) if part.isdigit() else 0, part) for part in _DIGITS.split(name)]


def _tensors(item: Any) -> Iterator[Hashable]:
    """The extremes of each tensor within an item. Whole numbers tell no tensors apart."""
    if type(item) is dict and "shape" in item:
        extremes = [x for x in (item.get("Max"), item.get("Min")) if isinstance(x, int | float)]
        if any(x % 1 != 0 for x in extremes) and type(shape := item["shape"]) is list:
            yield *map(str, extremes), math.prod(size for size in shape if type(size) is int)
    elif type(item) in (dict, list):
        for part in item.values() if type(item) is dict else item:
            yield from _tensors(part)
