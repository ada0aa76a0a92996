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
_DEEPEST_NESTING = 64  # modules within modules
_INPUT_FIELDS = ("input_args", "input_kwargs", "input", "parameters")


def is_sorted(data: dict[str, Any]) -> bool:
    """Whether there are several keys, and they are in alphabetical order."""
    return len(data) > 1 and all(a < b for a, b in pairwise(data))


def recover_order(data: dict[str, Any], stacks: dict[str, Any], parents: dict[str, Any]) -> list[str]:
    """Return the names of the entries in an order that agrees with all that the dump's files say.

    The arguments are the contents of dump.json's "data", of stack.json and of construct.json.
    """
    return _EntrySorter(data, stacks, parents).sort()


class _EntrySorter:
    """Sorts entries topologically.

    An entry *needs* the names of the entries that must precede it, and the keys of the tensors that it takes.
    It *gives* its own name, and the keys of the tensors that it makes.
    """

    def __init__(self, data: dict[str, Any], stacks: dict[str, Any], parents: dict[str, Any]) -> None:
        self._entries = {name: names.parse_entry_name(name) for name in data}
        self._forward_calls = {
            (entry.stem, entry.number): name
            for name, entry in self._entries.items()
            if entry.phase == "forward"
        }
        self._parents: dict[str, str] = {}
        for name, listed in parents.items():
            parent = listed[0] if listed and type(listed) is list else listed  # Megatron adds the micro step
            if isinstance(parent, str):
                self._parents[name] = parent
        self._needs: dict[str, set[Hashable]] = {name: set() for name in data}
        self._gives: dict[str, set[Hashable]] = {name: {name} for name in data}
        # For a forward call: how far into the pass it may be, from 0 to 1, and the number of its stack.
        self._guessed_places: dict[str, tuple[float, int]] = {}
        self._starts: dict[str, int] = {}  # the place in the order where each call began
        self._ends_with_result: set[str] = set()  # modules that end as soon as their results have been made
        self._order_by_call_numbers()
        self._order_by_nesting()
        self._has_children = set(self._parents.values())
        self._order_by_stacks(stacks)
        self._order_by_dataflow(data)
        self._order_by_weights(data)
        if not is_sorted(parents):  # construct.json has kept its order
            self._require_order(
                [name for name in parents if name in data and self._entries[name].kind == "op"]
            )

    def _require_order(self, ordered: list[str]) -> None:
        for earlier, later in pairwise(ordered):
            self._needs[later].add(earlier)

    def _order_by_call_numbers(self) -> None:
        """Order the calls of one op or module by their numbers, and each backward entry after its call."""
        by_stem: dict[tuple[str, str], list[str]] = defaultdict(list)
        for name, entry in self._entries.items():
            if entry.phase == "forward" or entry.kind == "gradient":
                by_stem[entry.stem, entry.kind].append(name)
            if entry.phase == "backward" and (call := self._call_of(name)):
                self._needs[name].add(call)
        for calls in by_stem.values():
            calls.sort(key=_natural_key)
            self._require_order(calls)
            self._guessed_places |= {name: (place / len(calls), 0) for place, name in enumerate(calls)}

    def _call_of(self, name: str) -> str | None:
        """Return the forward call that a backward entry or a gradient belongs to."""
        entry = self._entries[name]
        return self._forward_calls.get((entry.stem, entry.number or "0"))

    def _order_by_nesting(self) -> None:
        """Order a module's entry after those inside it. Without construct.json, paths tell which they are."""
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

    def _order_by_stacks(self, stacks: dict[str, Any]) -> None:
        """Order calls by stack.json. It numbers stacks as they first occur, and lists calls in order."""
        firsts = []
        for number, key in enumerate(sorted(stacks, key=_natural_key)):
            stack = stacks[key]
            if not (type(stack) is list and stack and type(stack[0]) is list):
                continue
            calls = [name for name in map(str, stack[0]) if name in self._guessed_places]
            self._guessed_places |= {name: (place / len(calls), number) for place, name in enumerate(calls)}
            self._require_order([name for name in calls if name not in self._has_children])
            if calls and calls[0] not in self._has_children:
                firsts.append(calls[0])
        for kind in ("op", "module"):
            self._require_order([name for name in firsts if self._entries[name].kind == kind])

    def _order_by_dataflow(self, data: dict[str, Any]) -> None:
        """Order an entry after one that makes a tensor with the statistics of its input."""
        taken: dict[str, set[Hashable]] = {}
        made: dict[str, set[Hashable]] = {}
        for name, content in data.items():
            parts = content if type(content) is dict else {}
            taken[name] = {*_tensor_keys([parts.get(key) for key in _INPUT_FIELDS])}
            results = parts if self._entries[name].kind == "gradient" else parts.get("output")
            made[name] = {*_tensor_keys(results)} - taken[name]
        made_by_ops = {key for name in data if self._entries[name].kind == "op" for key in made[name]}
        for name in data:
            if self._entries[name].kind != "op":  # it only hands on what an op inside it has made
                self._needs[name] |= made[name] & made_by_ops
                if made[name] & made_by_ops:
                    self._ends_with_result.add(name)
                made[name] -= made_by_ops
            self._gives[name] |= made[name]
        made_by_any = {key for keys in made.values() for key in keys}
        for name in data:
            if self._entries[name].phase == "forward" or not self._call_of(name):
                self._needs[name] |= taken[name] & made_by_any

    def _order_by_weights(self, data: dict[str, Any]) -> None:
        """Order a module's call after the gradients of its last call, if its weights have moved since."""
        for name, entry in self._entries.items():
            if entry.kind != "gradient" or not entry.number.isdecimal():
                continue
            call = self._forward_calls.get((entry.stem, str(int(entry.number))))
            next_call = self._forward_calls.get((entry.stem, str(int(entry.number) + 1)))
            if call and next_call and type(data[call]) is dict and type(data[next_call]) is dict:
                before = set(_tensor_keys(data[call].get("parameters")))
                after = set(_tensor_keys(data[next_call].get("parameters")))
                if before != after:
                    self._needs[next_call].add(name)

    def _entry_sort_key(self, name: str) -> tuple[Any, ...]:
        """Return the sort key among the entries that may come next. It ends with the name.

        First come modules whose result is there, then forward calls, then backward entries in the reverse
        order of their calls, then the optimizer's.
        """
        entry = self._entries[name]
        if entry.phase == "backward":
            call = self._call_of(name)
            if call:
                start = self._starts.get(call, -1)
            else:
                start = int(entry.number) if entry.number.isdecimal() else 0
            return 1, -start, ("op", "gradient", "module", "save").index(entry.kind), -len(name), name
        if self._parents.get(name) == "optimizer":
            return 2, *self._guessed_places.get(name, (0, 0)), _natural_key(name), name
        if name in self._ends_with_result and name not in self._has_children:
            return -1, name
        return 0, self._nested_places(name), name

    def _nested_places(self, name: str) -> list[tuple[Any, ...]]:
        """Return the guessed places of the modules around a forward call, from the outermost, and its own.

        The list ends with infinity, so that a module sorts after the calls inside it.
        """
        path: list[tuple[Any, ...]] = [(math.inf,)]
        while (parent := self._parents.get(name)) in self._guessed_places and len(path) < _DEEPEST_NESTING:
            share, stack = self._guessed_places[name]
            path.append((stack, share, _natural_key(name)))
            name = parent
        return [(*self._guessed_places[name], _natural_key(name)), *reversed(path)]

    def _after_backward(self, waiting: dict[Hashable, list[str]]) -> set[str]:
        """Return the backward entries, the optimizer's, and all that depend on them."""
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

    def sort(self) -> list[str]:
        """Return the names of all entries in order."""
        waiting: dict[Hashable, list[str]] = defaultdict(list)
        for name, needs in self._needs.items():
            for need in needs:
                waiting[need].append(name)
        late = self._after_backward(waiting)
        queue: list[tuple[Any, ...]] = []
        done: dict[str, None] = {}

        def enqueue_if_ready(name: str) -> None:
            """Queue an entry once it waits for no other by name.

            One that still waits for a tensor is queued behind the others, since equal statistics can make a
            cycle by chance.
            """
            needs = self._needs[name]
            if not any(type(need) is str for need in needs):
                heapq.heappush(queue, (name in late, bool(needs), *self._entry_sort_key(name)))

        for name in self._needs:
            enqueue_if_ready(name)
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
                    enqueue_if_ready(other)
        return list(done)


def _natural_key(name: str) -> list[tuple[int, str]]:
    """Return a sort key under which 2 comes before 10."""
    return [(len(part) if part.isdigit() else 0, part) for part in _DIGITS.split(name)]


def _tensor_keys(item: Any) -> Iterator[Hashable]:
    """Yield the extremes and size of each tensor within an item.

    Tensors whose extremes are whole numbers are left out, since too many share those.
    """
    if type(item) is dict and "shape" in item:
        extremes = [x for x in (item.get("Max"), item.get("Min")) if isinstance(x, int | float)]
        if any(x % 1 != 0 for x in extremes) and type(shape := item["shape"]) is list:
            yield *map(str, extremes), math.prod(size for size in shape if type(size) is int)
    elif type(item) in (dict, list):
        for part in item.values() if type(item) is dict else item:
            yield from _tensor_keys(part)
