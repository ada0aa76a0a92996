"""Find the ops that leave a check without a verdict: they lead to a result, and nothing judged them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

from msgspec import structs

from pytest_msprobe.judge.op_traits import Trait, traits_of
from pytest_msprobe.judge.rules import RuleBook
from pytest_msprobe.judge.skips import Skip, SkipReason
from pytest_msprobe.trace.records import Op, Trace
from pytest_msprobe.trace.slots import is_written_slot

_PLACEHOLDER = "_nested_get_jagged_dummy"  # a kernel that gives a tensor with no elements, to dispatch on
_MOST_FOLLOWED = 4096  # values; beyond that, whatever is still held counts as a result

Key = tuple[str, str, SkipReason]  # an op's name, its phase, and why it was not judged


@dataclass
class Unverified:
    """The calls of one op, in one phase, that were neither verified nor compared."""

    op: Op  # the call that a report shows
    skip_reason: SkipReason
    calls: int = 0


class UnverifiedOps:
    """Collects the ops that were not judged, and follows their outputs to see which reach a result.

    Show it every op in turn. What it keeps grows with the model's code, and not with the run.

    An op inside a model needs no verdict if all that came of its outputs is gone when the model returns.
    That is known only if the recorder has set ``alive``, which returns the values that someone still holds.
    """

    def __init__(self, trace: Trace, rules: RuleBook) -> None:
        self._trace = trace
        self._rules = rules
        self.alive: Callable[[], Collection[int]] | None = None
        self._all: dict[Key, Unverified] = {}
        self._reaching: set[Key] = set()  # the ops that lead to a result
        self._followed: dict[int, set[Key]] = {}  # the unjudged ops that each value comes from

    @property
    def is_following(self) -> bool:
        """Whether any value of an unjudged op may yet reach a result."""
        return bool(self._followed)

    def add(self, op: Op, slots: Iterable[str], reason: SkipReason) -> None:
        """Note that these outputs of the op were not judged."""
        values = [op.outputs[slot] for slot in slots if self._needs_verdict(op, op.outputs[slot])]
        if not values:
            return
        key = op.op, op.phase, reason
        if key not in self._all:
            self._all[key] = Unverified(structs.replace(op, inputs={}, outputs={}), reason)
        self._all[key].calls += 1
        if key in self._reaching:
            return
        if self.alive is None or _may_be_result(op) or not set(values).issubset(self.alive()):
            self._reaching.add(key)
            self._all[key].op = structs.replace(op, inputs={}, outputs={})  # Earlier calls may be unused.
            return
        for value in values:
            self._followed.setdefault(value, set()).add(key)

    def add_if_unread(self, op: Op) -> None:
        """Follow an op, and note its outputs that cannot be read. A golden compares all the others."""
        self.follow(op)
        if op.kind != "op":
            return
        values = self._trace.values
        unread = [slot for slot, index in op.outputs.items() if values[index].summary is None]
        if unread:
            self.add(op, unread, SkipReason(Skip.UNREADABLE_RESULT))

    def _needs_verdict(self, op: Op, index: int) -> bool:
        """Whether the op has computed this output, and no rule waives it or its forward call."""
        value = self._trace.values[index]
        if op.collective or op.device == "meta" or value.origin == "blank" or not value.size:
            return False
        traits = traits_of(op.op)
        exempt = Trait.RANDOM_DRAW in traits or Trait.VIEW in traits or _PLACEHOLDER in op.kernel
        if exempt and not op.foreign:
            return False
        if self._rules.ignores(op, value.dtype):
            return False
        return not self._rules.ignores(structs.replace(op, phase="forward"), value.dtype)

    def follow(self, op: Op) -> None:
        """Pass the unjudged sources of an op's inputs on to its outputs. Call it before ``add``."""
        if not self._followed:
            return
        read = op.inputs.values() if op.kind == "op" else op.outputs.values()
        if op.kind != "module" and (keys := self._unjudged_source_ops(read)):
            if op.kind != "op" or _may_be_result(op):
                self._reaching |= keys
            else:
                for value in op.outputs.values():
                    self._followed.setdefault(value, set()).update(keys)
        if op.kind == "output" or len(self._followed) > _MOST_FOLLOWED:
            assert self.alive is not None
            self._reaching |= self._unjudged_source_ops(self.alive())
            self._followed.clear()

    def note_python_read(self, value: int | None) -> None:
        """Count a value as a result, since Python code has read it. None means that it may be any."""
        self._reaching |= self._unjudged_source_ops(self._followed if value is None else [value])

    def _unjudged_source_ops(self, values: Iterable[int]) -> set[Key]:
        """Return the unjudged ops that these values come from."""
        return {key for value in values for key in self._followed.get(value, ())}

    def found(self) -> list[Unverified]:
        """Return the unjudged ops that reach a result, or still may."""
        reaching = self._reaching | self._unjudged_source_ops(self._followed)
        return [unverified for key, unverified in self._all.items() if key in reaching]


def _may_be_result(op: Op) -> bool:
    """Whether an op's outputs may reach the user in a way that no later op shows."""
    outside = op.scope.call < 0 or op.phase == "backward" or op.collective is not None
    return outside or any(is_written_slot(slot) for slot in op.outputs)
