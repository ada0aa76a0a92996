"""Find which tensor of an entry is which of its partner's."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from itertools import product

from pytest_msprobe.judge import limits
from pytest_msprobe.judge.op_traits import Trait, traits_of
from pytest_msprobe.judge.run.port.dialects import torch_style_name
from pytest_msprobe.store.msprobe.mappings import Mappings
from pytest_msprobe.store.msprobe.names import position_of
from pytest_msprobe.tools.stored.dump_judge.measure import DumpMeasurer
from pytest_msprobe.tools.stored.stored_results import content_key
from pytest_msprobe.trace.dtypes import eps_of
from pytest_msprobe.trace.records import Op, Trace

# The run's slot and the index of its value, then the golden's. It is a bare tuple, for speed.
Link = tuple[str, int, str, int]


class SlotPairing:
    """Pairs the inputs and outputs of an entry with those of its partner."""

    def __init__(
        self,
        actual: Trace,
        golden: Trace,
        mappings: Mappings,
        *,
        cross_tool: bool,
        ported: bool,
        same_release: bool,
    ) -> None:
        """``cross_tool`` is for two tools or two frameworks, which list a call's arguments differently."""
        self._actual = actual
        self._golden = golden
        self._ours = actual.values
        self._theirs = golden.values
        self._mappings = mappings
        self._has_mappings = bool(mappings.ops or mappings.entries)
        self._cross_tool = cross_tool
        self._ported = ported
        self._same_release = same_release

    def inputs(self, op: Op, partner: Op) -> list[Link]:
        """Pair the inputs. Those that have no counterpart are left out."""
        if self._has_mappings and (links := self._as_mapped(op, op.inputs, partner.inputs, "input")):
            return links
        if op.inputs.keys() == partner.inputs.keys() and not self._ported:
            links = [(slot, value, slot, partner.inputs[slot]) for slot, value in op.inputs.items()]
        else:
            links = self._by_name_and_shape(op.inputs, partner.inputs, or_any_shape=False)
        if op.kind == "module" and op.phase == "forward" and not self._same_release:
            return self._without_overwritten(links, op, partner)
        return links

    def outputs(self, op: Op, partner: Op, measurer: DumpMeasurer) -> list[Link]:
        """Pair the outputs. Those that have no counterpart are left out."""
        if self._has_mappings and (links := self._as_mapped(op, op.outputs, partner.outputs, "output")):
            return links
        if self._cross_tool and op.phase == "backward" and op.kind in ("op", "module"):
            return self._gradients_across_tools(op, partner, measurer)
        if op.outputs.keys() == partner.outputs.keys():
            return [(slot, value, slot, partner.outputs[slot]) for slot, value in op.outputs.items()]
        or_any_shape = op.phase == "forward" or op.kind == "save"
        return self._by_name_and_shape(op.outputs, partner.outputs, or_any_shape=or_any_shape)

    def _without_overwritten(self, links: list[Link], op: Op, partner: Op) -> list[Link]:
        """Leave out a module's inputs that equal an output on one side only.

        Of a module that works in place, msprobe 8 lists the input as it was, and 26 as it is left.
        """
        our_outputs = {content_key(self._ours[value]) for value in op.outputs.values()}
        their_outputs = {content_key(self._theirs[value]) for value in partner.outputs.values()}
        kept = []
        for link in links:
            _, ours, _, theirs = link
            if (content_key(self._ours[ours]) in our_outputs) == (
                content_key(self._theirs[theirs]) in their_outputs
            ):
                kept.append(link)
        return kept

    def _as_mapped(self, op: Op, ours: Mapping[str, int], theirs: Mapping[str, int], side: str) -> list[Link]:
        """Return the pairs that the user's mapping files give. ``side`` is "input" or "output"."""
        mapped = self._mappings.entries.get(op.name)
        if mapped is None and op.phase == "forward":
            mapped = self._mappings.ops.get(op.op)
        if mapped is None or not mapped.slots:
            return []
        their_slots = {f"{side}.{position_of(slot)}": slot for slot in theirs}
        links = []
        for slot, value in ours.items():
            other = their_slots.get(mapped.slots.get(f"{side}.{position_of(slot)}", ""))
            if other is not None:
                links.append((slot, value, other, theirs[other]))
        return links

    def _by_name_and_shape(
        self, ours: Mapping[str, int], theirs: Mapping[str, int], *, or_any_shape: bool
    ) -> list[Link]:
        """Pair tensors of equal shape: first by name, then in order.

        With ``or_any_shape``, the rest are then paired in order, if both sides have equally many.
        """
        links = []
        ours_left = dict(ours)
        theirs_left = dict(theirs)

        def pair_remaining_slots(fits: Callable[[str, str], bool], *, same_shape: bool) -> None:
            for slot, value in list(ours_left.items()):
                shape = self._ours[value].shape
                for other, golden in theirs_left.items():
                    if (not same_shape or self._theirs[golden].shape == shape) and fits(slot, other):
                        links.append((slot, ours_left.pop(slot), other, theirs_left.pop(other)))
                        break

        pair_remaining_slots(_have_same_name, same_shape=True)
        pair_remaining_slots(_may_be_same_argument, same_shape=True)
        if or_any_shape and len(ours) == len(theirs):
            pair_remaining_slots(_either_is_positional, same_shape=False)
        return links

    def _gradients_across_tools(self, op: Op, partner: Op, measurer: DumpMeasurer) -> list[Link]:
        """Pair the gradients of a backward entry, the closest first.

        Two tools may list gradients of different things. So two are paired only if they agree, or are known
        to be of the same thing. A wrong one that stays unpaired shows in a later entry.
        """
        same_things = not self._ported and self._is_one_autograd_node(op, partner)
        candidates = []
        for (slot, ours), (other, theirs) in product(op.outputs.items(), partner.outputs.items()):
            value = self._ours[ours]
            golden = self._theirs[theirs]
            if value.size != golden.size or value.dtype != golden.dtype:
                continue
            difference = measurer.difference(value, golden, any_shape=True)
            if difference is None:
                continue
            shapes_fit = value.shape == golden.shape or (
                Trait.LINEAR in traits_of(op.op) and value.shape == golden.shape[::-1]
            )
            if (same_things and shapes_fit) or difference.error <= limits.rounding_error_limit(
                eps_of(value.dtype)
            ):
                candidates.append((difference.error, (slot, ours, other, theirs)))
        links: list[Link] = []
        for _, link in sorted(candidates):
            slot, _, other, _ = link
            if not any(slot == taken or other == other_taken for taken, _, other_taken, _ in links):
                links.append(link)
        return links

    def _is_one_autograd_node(self, op: Op, partner: Op) -> bool:
        """Whether a call's backward pass is a single node, which is all of it that msprobe records."""
        for trace, side in ((self._actual, op), (self._golden, partner)):
            inputs = [] if side.forward is None else list(trace.ops[side.forward].inputs.values())
            if any(slot.startswith("grad.after") for slot in side.inputs):  # the call worked in place
                return False
            if len(set(inputs)) < len(inputs) and not trace.options.get("dump"):
                return False  # for x * x we record one gradient, and msprobe its two halves
            if Trait.LINEAR in traits_of(side.op) and not (
                inputs and len(trace.values[inputs[0]].shape) == 2
            ):
                return False
        traits = traits_of(op.op)
        if Trait.BINARY_OPERATOR in traits and len(op.outputs) != len(partner.outputs):
            return False
        return Trait.ONE_AUTOGRAD_NODE in traits


def _have_same_name(ours: str, theirs: str) -> bool:
    return torch_style_name(position_of(ours)) == torch_style_name(position_of(theirs))


def _may_be_same_argument(ours: str, theirs: str) -> bool:
    """Whether two slots may hold one argument. Parameters, and two named arguments, go by name alone."""
    return (
        not ours.startswith("param")
        and not theirs.startswith("param")
        and _either_is_positional(ours, theirs)
    )


def _either_is_positional(ours: str, theirs: str) -> bool:
    return position_of(ours)[0].isdigit() or position_of(theirs)[0].isdigit()
