"""Screen an optimizer's ops, which take lists of tensors and treat each position on its own."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import TypeVar

from msgspec import structs

from pytest_msprobe.frameworks.torch.replay.screen import axes, blocks
from pytest_msprobe.frameworks.torch.replay.screen.operands import Operands
from pytest_msprobe.judge.call.replay import OutputPart

T = TypeVar("T")

_OVER_LISTS = re.compile(r"_foreach_\w+|_fused_(adamw?|sgd|adagrad)_")
# This matches the slot of a tensor in a list, and captures the list's slot and the position.
_IN_A_LIST = re.compile(r"(?!after\.\d+$)(.+)\.(\d+)")


def supports_call(call: Operands) -> bool:
    """Whether the call is a ``_foreach_`` op or a fused optimizer step, outside autograd."""
    snapshot = call.snapshot
    return bool(_OVER_LISTS.fullmatch(call.name)) and not (snapshot.backward or snapshot.needs_grad)


def parts_with_references(call: Operands) -> Iterator[OutputPart]:
    """Yield the pieces of each position of the lists in turn, screened as a call of its own."""
    positions: dict[int | None, dict[str, str]] = defaultdict(dict)
    for slot in (*call.snapshot.tensors, *call.outputs):
        if match := _IN_A_LIST.fullmatch(slot):
            positions[int(match[2])][slot] = f"{match[1]}.0"
        else:
            positions[None][slot] = slot
    shared = positions.pop(None, {})
    if call.snapshot.undeclared_writes or shared.keys() & call.outputs.keys():
        return
    for position, slots in positions.items():
        assert position is not None
        single = _call_at_position(call, position, shared | slots)
        original_slots = {new: old for old, new in slots.items()}
        for piece in blocks.parts_with_references(single, axes.find_best_split(single) or axes.NO_SPLIT):
            yield piece._replace(slot=original_slots[piece.slot])


def _call_at_position(call: Operands, position: int, slots: Mapping[str, str]) -> Operands:
    """Return the call on one position of each list. ``slots`` gives the new name of each slot it keeps."""

    def rename_slots(values: Mapping[str, T]) -> dict[str, T]:
        return {new: values[old] for old, new in slots.items() if old in values}

    snapshot = call.snapshot
    single = structs.replace(
        snapshot,
        arguments={
            key: value[position : position + 1] if isinstance(value, list | tuple) else value
            for key, value in snapshot.arguments.items()
        },
        tensors=rename_slots(snapshot.tensors),
        same={slot: slots[first] for slot, first in rename_slots(snapshot.same).items()},
        written=tuple(slots[slot] for slot in snapshot.written if slot in slots),
    )
    outputs = rename_slots(call.outputs)
    return Operands(single, rename_slots(call.results), rename_slots(call.inputs), outputs, outputs.keys())
