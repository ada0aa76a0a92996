"""Pair the entries of two dumps. msprobe's own call numbers will not do: one more call shifts them all."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cached_property, lru_cache

from rapidfuzz.distance import Indel, Levenshtein

from pytest_msprobe.judge.op_traits import Trait, traits_of
from pytest_msprobe.judge.run.port.dialects import torch_style_name
from pytest_msprobe.store.msprobe.mappings import Mappings
from pytest_msprobe.store.msprobe.names import parameter_of
from pytest_msprobe.trace.records import Op, Trace

_NEARBY = 64  # how many entries from its place an op's real partner is looked for
_FURTHEST_BACK = 8 * _NEARBY  # the same for an earlier entry of the run that was left without a partner
_WRAPPERS = re.compile(r"(?<![^.])(module|_orig_mod|_(checkpoint|fsdp)_wrapped_module)(\.|$)")
_SYNONYMS = {
    "multiply": "mul", "truedivide": "div", "divide": "div", "realdiv": "div", "subtract": "sub",
    "concat": "cat", "concatenate": "cat", "negative": "neg", "absolute": "abs", "clip": "clamp",
    "dense": "linear", "reducesum": "sum", "reducemean": "mean", "batchmatmul": "bmm",
}  # fmt: skip
_LARGEST_TABLE = 4 * 10**8  # bits; longer sequences are paired without a table of all against all


def is_optional(op: Op) -> bool:
    """Whether this is a view or the like, which one dump may record and another leave out."""
    return Trait.OPTIONAL_IN_DUMPS in traits_of(op.op)


class EntryPairing:
    """Pairs the entries of a dump with the golden's.

    Two entries can be paired if they have the same *key*: the step, the phase, and the op or module.
    ``partners`` holds the index of the golden's entry for each of the run's, or -1. ``golden_partners`` is
    the reverse.
    """

    def __init__(self, actual: Trace, golden: Trace, mappings: Mappings, *, cross_tool: bool) -> None:
        self.cross_tool = cross_tool
        # Only one release of one tool is sure to record the same calls on both sides.
        self.same_release = not cross_tool and actual.options.get("release") == golden.options.get("release")
        self._actual = actual
        self._golden = golden
        self._mappings = mappings
        self.partners = [-1] * len(actual.ops)
        self.golden_partners = [-1] * len(golden.ops)
        self.golden_steps = _pair_steps(actual, golden)
        self._keys = [self._pairing_key(op, ours=True) for op in actual.ops]
        self._golden_keys = [self._pairing_key(op, ours=False) for op in golden.ops]
        if mappings.entries:
            self._pair_as_mapped()
        if actual.options.get("sorted") or golden.options.get("sorted"):
            self._pair_by_count()
        self._pair_forward_calls()
        self._golden_backward = self._unpaired_backward_by_call()
        self._pair_in_turn()

    def find_partner(self, index: int) -> int:
        """Return an entry's partner, or -1.

        A backward entry is paired only now, since the partner of its forward call may have changed.
        """
        forward = self._actual.ops[index].forward
        passes = None if forward is None else self._golden_backward.get(self.partners[forward])
        if passes and self.partners[index] < 0:
            self._set_partners(index, passes.pop(0))
        return self.partners[index]

    def alternatives(self, index: int) -> Iterator[tuple[int, int]]:
        """Yield other pairs of like calls nearby, in case one side has an extra call or another order."""
        theirs = self.partners[index]
        for other in range(max(theirs - _NEARBY, 0), min(theirs + _NEARBY, len(self._golden_keys))):
            already_judged = 0 <= self.golden_partners[other] < index
            if (
                other != theirs
                and not already_judged
                and self._golden_keys[other] == self._golden_keys[theirs]
            ):
                yield index, other
        for other in range(max(index - _FURTHEST_BACK, 0), min(index + _NEARBY, len(self._keys))):
            if self._keys[other] == self._keys[index] and (other > index or self.partners[other] < 0):
                yield other, theirs

    def exchange(self, ours: int, theirs: int) -> None:
        """Pair these two, and give their old partners to each other."""
        self._set_partners(self.golden_partners[theirs], self.partners[ours])
        self._set_partners(ours, theirs)

    def unpair(self, index: int) -> None:
        """Leave an entry of the run, and its partner, without one."""
        self._set_partners(-1, self.partners[index])
        self._set_partners(index, -1)

    def golden_has_any_like(self, op: Op) -> bool:
        """Whether the golden has any entry with the key of this entry of the run."""
        return self._pairing_key(op, ours=True) in self._golden_key_set

    def run_has_any_like(self, golden_op: Op) -> bool:
        """Whether the run has any entry with the key of this entry of the golden."""
        return self._pairing_key(golden_op, ours=False) in self._key_set

    @cached_property
    def _key_set(self) -> set[Hashable]:
        return set(self._keys)

    @cached_property
    def _golden_key_set(self) -> set[Hashable]:
        return set(self._golden_keys)

    def _pairing_key(self, op: Op, *, ours: bool) -> Hashable:
        """Return an entry's key. For an entry of the run, steps and names are mapped to the golden's."""
        step = self.golden_steps.get(op.scope.step, -1) if ours else op.scope.step
        if op.kind == "op":
            mapped = self._mappings.ops.get(op.op) if ours else None
            return step, op.phase, _canonical_op(mapped.name if mapped else op.op)
        if op.kind == "save":
            return step, op.phase, op.kind, op.op
        path = _canonical_path(self._mappings.module(op.scope.module) if ours else op.scope.module)
        parameter = torch_style_name(parameter_of(op)) if op.kind == "gradient" else None
        return step, op.phase, op.kind, path, parameter

    def _set_partners(self, ours: int, theirs: int) -> None:
        if ours >= 0:
            self.partners[ours] = theirs
        if theirs >= 0:
            self.golden_partners[theirs] = ours

    def _pair_as_mapped(self) -> None:
        """Pair the entries that the user's data mapping names."""
        by_name = {(op.scope.step, op.name): index for index, op in enumerate(self._golden.ops)}
        for index, op in enumerate(self._actual.ops):
            if mapped := self._mappings.entries.get(op.name):
                step = self.golden_steps.get(op.scope.step, -1)
                self._set_partners(index, by_name.get((step, mapped.name), -1))

    def _pair_by_count(self) -> None:
        """Where the order is in doubt, pair in turn the forward calls that both sides make equally often."""

        def group_unpaired_calls(
            trace: Trace, keys: list[Hashable], partners: list[int]
        ) -> dict[Hashable, list[int]]:
            groups: dict[Hashable, list[int]] = defaultdict(list)
            for index in self._unpaired_calls(trace, partners):
                groups[keys[index], _output_shape(trace, index)].append(index)
            return groups

        our_groups = group_unpaired_calls(self._actual, self._keys, self.partners)
        their_groups = group_unpaired_calls(self._golden, self._golden_keys, self.golden_partners)
        for key, calls in our_groups.items():
            if len(calls) == len(their_groups[key]):
                for ours, theirs in zip(calls, their_groups[key], strict=True):
                    self._set_partners(ours, theirs)

    def _unpaired_calls(self, trace: Trace, partners: list[int]) -> list[int]:
        """Return the forward calls that still need a partner. Between tools, common views get none."""
        return [
            index
            for index, op in enumerate(trace.ops)
            if op.phase == "forward"
            and op.kind != "save"
            and partners[index] < 0
            and (self.same_release or Trait.COMMON_VIEW not in traits_of(op.op))
        ]

    def _pair_forward_calls(self) -> None:
        """Pair the longest common sequence of forward calls.

        Calls that also agree in shape and module are paired first. The gaps between them go by key alone.
        """
        ours = self._unpaired_calls(self._actual, self.partners)
        theirs = self._unpaired_calls(self._golden, self.golden_partners)
        our_keys = [self._keys[index] for index in ours]
        their_keys = [self._golden_keys[index] for index in theirs]
        if our_keys == their_keys:
            for index, other in zip(ours, theirs, strict=True):
                self._set_partners(index, other)
            return
        by_module = _share_module_paths(self._actual, self._golden)

        def key_with_shape_and_path(
            trace: Trace, index: int, key: Hashable, rename: Callable[[str], str]
        ) -> Hashable:
            path = _canonical_path(rename(trace.ops[index].scope.module)) if by_module else None
            return key, _output_shape(trace, index), path

        anchors = _common_subsequence(
            [
                key_with_shape_and_path(self._actual, index, self._keys[index], self._mappings.module)
                for index in ours
            ],
            [key_with_shape_and_path(self._golden, index, self._golden_keys[index], str) for index in theirs],
        )
        our_start = their_start = 0
        for our_end, their_end in [*anchors, (len(ours), len(theirs))]:
            if our_end > our_start and their_end > their_start:
                in_gap = _common_subsequence(our_keys[our_start:our_end], their_keys[their_start:their_end])
                for our_offset, their_offset in in_gap:
                    self._set_partners(ours[our_start + our_offset], theirs[their_start + their_offset])
            if our_end < len(ours):
                self._set_partners(ours[our_end], theirs[their_end])
            our_start = our_end + 1
            their_start = their_end + 1

    def _unpaired_backward_by_call(self) -> dict[int, list[int]]:
        """Return the golden's backward entries that have no partner yet, by their forward call."""
        found: dict[int, list[int]] = defaultdict(list)
        for index, op in enumerate(self._golden.ops):
            if op.forward is not None and self.golden_partners[index] < 0:
                found[op.forward].append(index)
        return found

    def _pair_in_turn(self) -> None:
        """Pair first with first, and so on: gradients, saved values, and backward entries without calls."""
        their_groups: dict[Hashable, list[int]] = defaultdict(list)
        for index, op in enumerate(self._golden.ops):
            if self.golden_partners[index] < 0 and _is_paired_in_turn(op):
                their_groups[self._golden_keys[index]].append(index)
        if not their_groups:
            return
        our_groups: dict[Hashable, list[int]] = defaultdict(list)
        for index, key in enumerate(self._keys):
            if self.partners[index] < 0 and key in their_groups:
                our_groups[key].append(index)
        only_one_is_8 = (self._actual.options.get("release") == 8) != (
            self._golden.options.get("release") == 8
        )
        for key, ours in our_groups.items():
            theirs = their_groups[key]
            if only_one_is_8 and (
                _is_accumulated(self._actual, ours) or _is_accumulated(self._golden, theirs)
            ):
                continue  # msprobe 8 has only the last pass's share of such a gradient
            for index, other in zip(ours, theirs, strict=False):
                self._set_partners(index, other)


@lru_cache(maxsize=65536)
def _canonical_path(module: str) -> str:
    """Return a module's path without wrappers such as DDP's, in the spelling that both frameworks share."""
    return torch_style_name(_WRAPPERS.sub("", module)).rstrip(".")


@lru_cache(maxsize=4096)
def _canonical_op(op: str) -> str:
    """Return one spelling for an op's names: ``true_divide`` and ``RealDiv`` both become ``div``."""
    name = op.lower().replace("_", "")
    return _SYNONYMS.get(name, name)


def _pair_steps(actual: Trace, golden: Trace) -> dict[int, int]:
    """Map each step of the run to the same of the golden, or in order if they have no step in common."""
    ours = sorted({op.scope.step for op in actual.ops})
    theirs = sorted({op.scope.step for op in golden.ops})
    return dict(zip(ours, theirs if set(ours).isdisjoint(theirs) else ours, strict=False))


def _share_module_paths(actual: Trace, golden: Trace) -> bool:
    """Whether both sides have modules, and none has been renamed."""
    ours = {_canonical_path(path) for path in actual.modules} - {""}
    theirs = {_canonical_path(path) for path in golden.modules} - {""}
    return bool(ours and theirs) and (ours <= theirs or theirs <= ours)


def _is_accumulated(trace: Trace, entries: list[int]) -> bool:
    """Whether these entries are of a gradient that is the sum of several backward passes."""
    op = trace.ops[entries[0]]
    if op.kind != "gradient":
        return False
    parents = trace.values[op.outputs["grad"]].parents
    return len(entries) > 1 or any(trace.values[parent].origin == "input" for parent in parents)


def _is_paired_in_turn(op: Op) -> bool:
    return op.kind in ("gradient", "save") or (op.phase == "backward" and op.forward is None)


def _output_shape(trace: Trace, index: int) -> Hashable:
    return next((trace.values[value].shape for value in trace.ops[index].outputs.values()), None)


def _common_subsequence(ours: Sequence[Hashable], theirs: Sequence[Hashable]) -> list[tuple[int, int]]:
    """Return the positions, in both sequences, of each item of a longest common subsequence."""
    codes = {key: code for code, key in enumerate(set(ours) & set(theirs))}
    our_positions = [position for position, key in enumerate(ours) if key in codes]
    their_positions = [position for position, key in enumerate(theirs) if key in codes]
    our_codes = [codes[ours[position]] for position in our_positions]
    their_codes = [codes[theirs[position]] for position in their_positions]
    if len(our_codes) * len(their_codes) <= _LARGEST_TABLE:
        blocks = Indel.opcodes(our_codes, their_codes)
    else:
        blocks = Levenshtein.opcodes(our_codes, their_codes, score_hint=64)
    return [
        (our_positions[block.src_start + offset], their_positions[block.dest_start + offset])
        for block in blocks
        if block.tag == "equal"
        for offset in range(block.src_end - block.src_start)
    ]
