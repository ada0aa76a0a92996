"""Which tensor of an entry is which of its partner's."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from itertools import product

from pytest_msprobe.judge import limits
from pytest_msprobe.judge.op_traits import Trait, traits_of
from pytest_msprobe.judge.run.port.dialects import common
from pytest_msprobe.judge.run.stored_results import numbers_of
from pytest_msprobe.store.msprobe.mappings import Mappings
from pytest_msprobe.store.msprobe.names import position
from pytest_msprobe.tools.stored.dump_judge.measure import DumpMeasurer
from pytest_msprobe.trace.dtypes import eps_of
from pytest_msprobe.trace.records import Op, Trace

Link = tuple[str, int, str, int]  # a slot and its value, in the run and in the golden


class SlotPairing:
    """Pairs the inputs and outputs of an entry with those of its partner."""

    def __init__(
        self, actual: Trace, golden: Trace, mappings: Mappings, *, loose: bool, ported: bool, alike: bool
    ) -> None:
        """``loose`` is for two tools or two frameworks, each with its own idea of a call's arguments."""
        self._actual = actual
        self._golden = golden
        self._ours = actual.values
        self._theirs = golden.values
        self._mappings = mappings
        self._mapped = bool(mappings.ops or mappings.entries)
        self._loose = loose
        self._ported = ported
        self._alike = alike

    def inputs(self, op: Op, old: Op) -> list[Link]:
        if self._mapped and (found := self._as_told(op, op.inputs, old.inputs, "input")) is not None:
            return found
        if op.inputs.keys() == old.inputs.keys() and not self._ported:
            found = [(slot, value, slot, old.inputs[slot]) for slot, value in op.inputs.items()]
        else:
            found = self._by_shape(op.inputs, old.inputs, insist=False)
        if op.kind == "module" and op.phase == "forward" and not self._alike:
            # Of a module that works in place, msprobe 8 lists the input as it was, and 26 as it is left.
            made = [
                {numbers_of(values[v]) for v in side.outputs.values()}
                for values, side in ((self._ours, op), (self._theirs, old))
            ]
            return [
                link
                for link in found
                if (numbers_of(self._ours[link[1]]) in made[0])
                == (numbers_of(self._theirs[link[3]]) in made[1])
            ]
        return found

    def outputs(self, op: Op, old: Op, gauge: DumpMeasurer) -> list[Link]:
        if self._mapped and (found := self._as_told(op, op.outputs, old.outputs, "output")) is not None:
            return found
        if self._loose and op.phase == "backward" and op.kind in ("op", "module"):
            return self._gradients(op, old, gauge)
        if op.outputs.keys() == old.outputs.keys():
            return [(slot, value, slot, old.outputs[slot]) for slot, value in op.outputs.items()]
        return self._by_shape(op.outputs, old.outputs, insist=op.phase == "forward" or op.kind == "save")

    def _as_told(
        self, op: Op, ours: Mapping[str, int], theirs: Mapping[str, int], side: str
    ) -> list[Link] | None:
        told = self._mappings.entries.get(op.name) or (
            op.phase == "forward" and self._mappings.ops.get(op.op)
        )
        if not told or not (told[1] or op.name in self._mappings.entries):
            return None
        places = {f"{side}.{position(slot)}": slot for slot in theirs}
        found = [
            (slot, value, places[wanted], theirs[places[wanted]])
            for slot, value in ours.items()
            if (wanted := told[1].get(f"{side}.{position(slot)}", "")) in places
        ]
        return found or None

    def _by_shape(self, ours: Mapping[str, int], theirs: Mapping[str, int], *, insist: bool) -> list[Link]:
        """By name where the shapes agree, then in order. With ``insist``, even if they do not."""
        found = []
        left = dict(ours)
        spare = dict(theirs)

        def take(fits: Callable[[str, str], bool], *, shaped: bool = True) -> None:
            for slot in list(left):
                shape = self._ours[left[slot]].shape
                alike = (s for s in spare if not shaped or self._theirs[spare[s]].shape == shape)
                if (other := next((s for s in alike if fits(slot, s)), None)) is not None:
                    found.append((slot, left.pop(slot), other, spare.pop(other)))

        take(lambda a, b: common(position(a)) == common(position(b)))
        # Of two named arguments, neither stands for the other.
        take(lambda a, b: not a.startswith("param") and not b.startswith("param") and _unnamed(a, b))
        if insist and len(ours) == len(theirs):
            take(_unnamed, shaped=False)
        return found

    def _gradients(self, op: Op, old: Op, gauge: DumpMeasurer) -> list[Link]:
        """The closest pairs, if known to be the same things or else in agreement. Others show later."""
        certain = not self._ported and self._is_one_node(op, old)
        pairs = []
        for (slot, index), (other, place) in product(op.outputs.items(), old.outputs.items()):
            ours = self._ours[index]
            theirs = self._theirs[place]
            if ours.size == theirs.size and ours.dtype == theirs.dtype:
                difference = gauge.difference(ours, theirs, any_shape=True)
                shaped = ours.shape == theirs.shape or (
                    Trait.LINEAR in traits_of(op.op) and ours.shape == theirs.shape[::-1]
                )
                if difference and (
                    (certain and shaped) or difference.error <= limits.rounding(eps_of(ours.dtype))
                ):
                    pairs.append((difference.error, (slot, index, other, place)))
        found: list[Link] = []
        for _, link in sorted(pairs):
            if not any(link[0] == taken[0] or link[2] == taken[2] for taken in found):
                found.append(link)
        return found

    def _is_one_node(self, op: Op, old: Op) -> bool:
        for trace, side in ((self._actual, op), (self._golden, old)):
            call = None if side.forward is None else trace.ops[side.forward]
            given = [*call.inputs.values()] if call else []
            if any(slot.startswith("grad.after") for slot in side.inputs):
                return False
            if len({*given}) < len(given) and not trace.options.get("dump"):
                return False  # for x * x we record one gradient, and msprobe its two halves
            if Trait.LINEAR in traits_of(side.op) and not (given and len(trace.values[given[0]].shape) == 2):
                return False
        halves = len(op.outputs) != len(old.outputs) and Trait.BINARY_OPERATOR in traits_of(op.op)
        return Trait.ONE_AUTOGRAD_NODE in traits_of(op.op) and not halves


def _unnamed(ours: str, theirs: str) -> bool:
    return position(ours)[0].isdigit() or position(theirs)[0].isdigit()
