"""Find the ops that leave a check without a verdict: they lead to a result, and nothing judged them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

from msgspec.structs import replace

from pytest_msprobe.judge.op_traits import Trait, traits_of
from pytest_msprobe.judge.rules import RuleBook
from pytest_msprobe.trace.records import Op, Trace
from pytest_msprobe.trace.slots import is_written_slot

_PLACEHOLDER = "_nested_get_jagged_dummy"  # a kernel that gives a tensor with no elements, to dispatch on
UNREADABLE = "its result cannot be read"
_MOST_FOLLOWED = 4096  # values; beyond that, whatever is still held counts as a result

Key = tuple[str, str, str]  # an op, its phase and a reason


@dataclass
class Unverified:
    """The calls of one op, in one phase, that were neither verified nor compared."""

    op: Op  # the first
    reason: str
    calls: int = 0


class UnverifiedOps:
    """Shown every op in turn. What it keeps grows with the model's code, and not with the run.

    An op inside a model needs no verdict if all that came of its outputs is gone when the model returns.
    That is known only where ``alive`` is set, to tell which values someone still holds.
    """

    def __init__(self, trace: Trace, rules: RuleBook) -> None:
        self._trace = trace
        self._rules = rules
        self.alive: Callable[[], Collection[int]] | None = None
        self._all: dict[Key, Unverified] = {}
        self._reaching: set[Key] = set()  # those that lead to a result
        self._followed: dict[int, set[Key]] = {}  # values, with the ops that they come from

    @property
    def is_following(self) -> bool:
        return bool(self._followed)

    def add(self, op: Op, slots: Iterable[str], reason: str) -> None:
        """Note that these outputs of the op were not judged."""
        values = [op.outputs[slot] for slot in slots if self._needs_verdict(op, op.outputs[slot])]
        if not values:
            return
        key = op.op, op.phase, reason
        if key not in self._all:
            self._all[key] = Unverified(replace(op, inputs={}, outputs={}), reason)
        self._all[key].calls += 1
        if key in self._reaching:
            return
        if self.alive is None or _may_be_result(op) or not set(values).issubset(self.alive()):
            self._reaching.add(key)
            self._all[key].op = replace(op, inputs={}, outputs={})  # an earlier call may have led nowhere
            return
        for value in values:
            self._followed.setdefault(value, set()).add(key)

    def add_if_unread(self, op: Op) -> None:
        """For a golden, which compares every output that can be read. It follows the op too."""
        self.follow(op)
        values = self._trace.values
        if op.kind == "op" and (slots := [s for s, v in op.outputs.items() if values[v].summary is None]):
            self.add(op, slots, UNREADABLE)

    def _needs_verdict(self, op: Op, index: int) -> bool:
        value = self._trace.values[index]
        if op.collective or op.device == "meta" or value.origin == "blank" or not value.size:
            return False
        traits = traits_of(op.op)
        exempt = Trait.RANDOM_DRAW in traits or Trait.VIEW in traits or _PLACEHOLDER in op.kernel
        if exempt and not op.foreign:
            return False
        if self._rules.ignores(op, value.dtype):
            return False
        return not self._rules.ignores(replace(op, phase="forward"), value.dtype)

    def follow(self, op: Op) -> None:
        """Pass on what the op's inputs come from. Call it for every op and record, before ``add``."""
        if not self._followed:
            return
        read = op.inputs.values() if op.kind == "op" else op.outputs.values()
        if op.kind != "module" and (keys := self._sources(read)):
            if op.kind != "op" or _may_be_result(op):
                self._reaching |= keys
            else:
                for value in op.outputs.values():
                    self._followed.setdefault(value, set()).update(keys)
        if op.kind == "output" or len(self._followed) > _MOST_FOLLOWED:
            assert self.alive is not None
            self._reaching |= self._sources(self.alive())
            self._followed.clear()

    def note_python_read(self, value: int | None) -> None:
        """Python code has read a value, to whatever end. None stands for one that is not known."""
        self._reaching |= self._sources(self._followed if value is None else [value])

    def _sources(self, values: Iterable[int]) -> set[Key]:
        return {key for value in values for key in self._followed.get(value, ())}

    def found(self) -> list[Unverified]:
        reaching = self._reaching | self._sources(self._followed)
        return [unverified for key, unverified in self._all.items() if key in reaching]


def _may_be_result(op: Op) -> bool:
    """Whether its outputs may reach the user in a way that no later op shows."""
    outside = op.scope.call < 0 or op.phase == "backward" or op.collective is not None
    return outside or any(is_written_slot(slot) for slot in op.outputs)
