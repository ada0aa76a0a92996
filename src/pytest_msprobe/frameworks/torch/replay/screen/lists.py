"""An optimizer's ops, which take lists of tensors and treat each position on its own."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import TypeVar

from msgspec.structs import replace

from pytest_msprobe.frameworks.torch.replay.screen import axes, blocks
from pytest_msprobe.frameworks.torch.replay.screen.operands import Operands
from pytest_msprobe.judge.call.replay import Piece

T = TypeVar("T")

_OVER_LISTS = re.compile(r"_foreach_\w+|_fused_(adamw?|sgd|adagrad)_")
_IN_A_LIST = re.compile(r"(?!after\.\d+$)(.+)\.(\d+)")


def covers(call: Operands) -> bool:
    snapshot = call.snapshot
    return bool(_OVER_LISTS.fullmatch(call.name)) and not (snapshot.backward or snapshot.needs_grad)


def pieces(call: Operands) -> Iterator[Piece]:
    positions: dict[int | None, dict[str, str]] = defaultdict(dict)
    for slot in (*call.snapshot.tensors, *call.answers):
        if match := _IN_A_LIST.fullmatch(slot):
            positions[int(match[2])][slot] = f"{match[1]}.0"
        else:
            positions[None][slot] = slot
    shared = positions.pop(None, {})
    if call.snapshot.strays or shared.keys() & call.answers.keys():
        return
    for position, slots in positions.items():
        assert position is not None
        single = _single(call, position, shared | slots)
        own_slots = {new: old for old, new in slots.items()}
        for piece in blocks.pieces(single, axes.find(single) or axes.UNCUT):
            yield piece._replace(slot=own_slots[piece.slot])


def _single(call: Operands, position: int, slots: Mapping[str, str]) -> Operands:
    """The call on one position of each list. ``slots`` gives the new name of each slot that it keeps."""

    def renamed(values: Mapping[str, T]) -> dict[str, T]:
        return {new: values[old] for old, new in slots.items() if old in values}

    snapshot = call.snapshot
    single = replace(
        snapshot,
        arguments={
            key: value[position : position + 1] if isinstance(value, list | tuple) else value
            for key, value in snapshot.arguments.items()
        },
        tensors=renamed(snapshot.tensors),
        same={slot: slots[first] for slot, first in renamed(snapshot.same).items()},
        written=tuple(slots[slot] for slot in snapshot.written if slot in slots),
    )
    answers = renamed(call.answers)
    return Operands(single, renamed(call.results), renamed(call.given), answers, answers.keys())
