"""Judge the ops of a running model one by one: has this one made a NaN or an infinity that nobody meant?"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from pytest_msprobe.judge.first_nonfinite import NonFiniteTensor, fills, holes_in, made_by, sort_of
from pytest_msprobe.judge.op_traits import Trait, traits_of
from pytest_msprobe.tools.finite.range_trace import census_of
from pytest_msprobe.trace.records import Op, Trace, Value
from pytest_msprobe.trace.slots import is_gradient_slot

HALF_MAX = 65504.0
_FILLED = "that was filled in by"
_REMEMBERED = 1 << 14


@dataclass(frozen=True)
class NonFiniteOrigin:
    """The tensor in which a NaN or an infinity first appears, and how it got there."""

    slot: str
    value: Value
    detail: str  # continues a sentence about the op
    way: str = "computed"  # or "clamped", "summed" by autograd, "received" from the ranks, "given"
    masks: bool = False  # minus infinity in this result is no fault


class NonFiniteDetector:
    """Finds the op that first makes a NaN or an infinity that nobody meant.

    Tensors are known by their digests, as MindSpore's have no other identity.
    """

    def __init__(self, trace: Trace, note: Callable[[str], None]) -> None:
        self._trace = trace
        self._note = note
        # Where each recent tensor with holes has them from; nothing if that is accounted for.
        self._sources: dict[str, str] = {}

    def judge(
        self, op: Op, given: list[NonFiniteTensor], made: list[NonFiniteTensor]
    ) -> NonFiniteOrigin | None:
        if op.kind != "op":
            birth = self._observed(op, made)
        elif op.collective and made and not given:
            slot, value, holes = made[0]
            sort = "NaN" if holes.nan else "infinity"
            detail = f"receives {sort} from another rank, or overflows in adding up the ranks' shares"
            birth = (
                NonFiniteOrigin(slot, value, detail, "received")
                if _bad(made) or op.phase == "backward"
                else None
            )
        elif op.phase == "backward" and not op.kernel and not op.collective:
            birth = self._backward(given, made)
        elif Trait.MOVES_ELEMENTS in traits_of(op.op):
            return self._moved(op, given, made)
        else:
            birth = self._given(op, given, made) or self._computed(op, given, made)
        if birth or op.kind == "op":
            self.accept(made)
        return birth

    def accept(self, made: list[NonFiniteTensor], source: str = "") -> None:
        for _, value, _ in made:
            self._sources.pop(digest := census_of(value).digest, None)
            self._sources[digest] = source
            if len(self._sources) > _REMEMBERED:
                del self._sources[next(iter(self._sources))]

    def _source(self, value: Value) -> str:
        if value.origin in ("parameter", "buffer") and self._sources.get(census_of(value).digest) != "":
            return f"in the {value.origin} {value.name}"
        others = {"input": "in an input", "unwatched": "by an op that is not watched"}
        return self._sources.get(census_of(value).digest, others.get(value.origin, ""))

    def _observed(self, op: Op, made: list[NonFiniteTensor]) -> NonFiniteOrigin | None:
        for slot, value, holes in made:
            if op.phase == "backward" and value.origin == "derived":
                return _summed(slot, value)
            if op.kind == "module" or not holes.nan or not (source := self._source(value)):
                continue
            if op.kind != "output" or not source.startswith(_FILLED):
                return NonFiniteOrigin(slot, value, f"is given NaN {source}", "given")
            self._note(f"the model returns NaN {source}")
        return None

    def _backward(self, given: list[NonFiniteTensor], made: list[NonFiniteTensor]) -> NonFiniteOrigin | None:
        """No gradient is meant to be infinite, whatever masks the forward pass had."""
        incoming = [hole for hole in given if is_gradient_slot(hole[0])]
        for slot, value, holes in incoming:
            if value.origin == "derived":
                return _summed(f"input.{slot}", value)
            if source := self._source(value):
                source = source.replace("in an input", "by a hook or by the caller")
                sort = "NaN" if holes.nan else "infinity"
                return NonFiniteOrigin(
                    f"input.{slot}", value, f"is given a gradient with {sort} {source}", "given"
                )
        for slot, value, holes in () if incoming else made:
            count = f"{holes.nan} NaN" if holes.nan else f"{holes.posinf + holes.neginf} infinite values"
            return NonFiniteOrigin(slot, value, f"turns finite gradients into {count}")
        return None

    def _moved(
        self, op: Op, given: list[NonFiniteTensor], made: list[NonFiniteTensor]
    ) -> NonFiniteOrigin | None:
        """What comes from outside may be padding or unwritten memory, and counts once it is computed with."""
        sources = [self._source(value) for _, value, holes in _bad(given) if holes.nan or value.size > 1]
        sources += [f"{_FILLED} {op.op} at {op.location}"] * ("nan" in fills(op))
        sources += ["in memory that nothing has written"] * self._reads_blank(op)
        source = next(filter(None, sources), "")
        self.accept(made, source)
        if source or (given and not _bad(made)):
            return self._more_infinite(op, given, made)
        return self._computed(op, given, made)

    def _given(
        self, op: Op, given: list[NonFiniteTensor], made: list[NonFiniteTensor]
    ) -> NonFiniteOrigin | None:
        for slot, value, holes in given:
            if not (source := self._source(value)):
                continue
            if holes.nan:
                counts = bool(made) or Trait.HANDLES_NONFINITE not in traits_of(op.op)
            elif value.origin == "parameter":
                counts = bool(holes.posinf or _bad(made))
            else:
                counts = bool(holes.posinf and _bad(made)) and value.origin != "unwatched"
            if counts:
                sort = sort_of(holes).replace("mask", "minus infinity")
                return NonFiniteOrigin(f"input.{slot}", value, f"is given {sort} {source}", "given")
        if _bad(made) and self._reads_blank(op):
            return NonFiniteOrigin(*made[0][:2], "computes with memory that nothing has written", "given")
        return None

    def _computed(
        self, op: Op, given: list[NonFiniteTensor], made: list[NonFiniteTensor]
    ) -> NonFiniteOrigin | None:
        inputs = self._inputs(op)
        masked = _takes_mask(op, inputs) or (
            Trait.LOGARITHM in traits_of(op.op) and all(census_of(value).binary for value in inputs)
        )
        if found := made_by(op, given, made, masked=masked):
            slot, value, _ = found[0]
            masks = bool(value.shape) and (masked or any(holes.neginf for _, _, holes in given))
            return NonFiniteOrigin(slot, value, found[1], masks=masks)
        for slot, value, holes in () if Trait.MOVES_ELEMENTS in traits_of(op.op) else _bad(made):
            varied = any(census_of(v).low != census_of(v).high for v in inputs)
            if fills(op) and not given and (holes.nan or varied):
                return NonFiniteOrigin(slot, value, f"is called with {fills(op)[0]} as an argument", "given")
            reduced = (
                not value.shape
                and any(v.shape for _, v, _ in given)
                and Trait.PICKS_EXTREME not in traits_of(op.op)
            )
            if reduced and not holes.nan:
                return NonFiniteOrigin(slot, value, "reduces infinity to a result, so that was no padding")
        return self._more_infinite(op, given, made)

    def _more_infinite(
        self, op: Op, given: list[NonFiniteTensor], made: list[NonFiniteTensor]
    ) -> NonFiniteOrigin | None:
        """A mask in some elements is no excuse for an overflow in others."""
        in_bias = Trait.ADDS_MATMUL in traits_of(op.op) and [hole[0] for hole in given] == list(op.inputs)[:1]
        if not given or fills(op) or not (in_bias or Trait.ELEMENTWISE_ARITHMETIC in traits_of(op.op)):
            return None
        for slot, value, holes in () if _takes_mask(op, self._inputs(op)) else made:
            inherited = sum((h.nan + h.posinf + h.neginf) * value.size // v.size for _, v, h in given)
            if (new := holes.posinf + holes.neginf - inherited) > 0:
                return NonFiniteOrigin(slot, value, f"turns finite elements into {new} infinite values")
        return None

    def clamped(self, op: Op) -> NonFiniteOrigin | None:
        """On a device that saturates, an overflow shows as the largest float16."""
        inputs = self._inputs(op)
        for slot, index in op.outputs.items():
            value = self._trace.values[index]
            above = census_of(value).high == HALF_MAX and HALF_MAX not in op.arguments.values()
            below = census_of(value).low == -HALF_MAX and not _takes_mask(op, inputs)
            inherited = any(HALF_MAX in (census_of(v).high, -census_of(v).low) for v in inputs)
            if value.dtype == "float16" and (above or below) and not inherited and not fills(op):
                return NonFiniteOrigin(
                    slot, value, "overflows, and the npu clamps the result at 65504", "clamped"
                )
        return None

    def holes(self, op: Op) -> tuple[list[NonFiniteTensor], list[NonFiniteTensor]]:
        return holes_in(self._trace, op.inputs), holes_in(self._trace, op.outputs)

    def _inputs(self, op: Op) -> list[Value]:
        return [self._trace.values[index] for index in op.inputs.values()]

    def _reads_blank(self, op: Op) -> bool:
        return any(value.origin == "blank" for value in self._inputs(op))


def _bad(holes: list[NonFiniteTensor]) -> list[NonFiniteTensor]:
    return [hole for hole in holes if sort_of(hole[2]) != "mask"]


def _summed(slot: str, value: Value) -> NonFiniteOrigin:
    return NonFiniteOrigin(
        slot, value, f"its gradients are each finite, but their sum overflows {value.dtype}", "summed"
    )


def is_mask(low: float) -> bool:
    """The lowest float16, or -1e9 and beyond. A number that is merely large may be on its way to overflow."""
    return low <= -0.99e9 or math.isclose(low, -HALF_MAX, rel_tol=1e-3)


def _takes_mask(op: Op, inputs: list[Value]) -> bool:
    numbers = [value for value in op.arguments.values() if isinstance(value, int | float)]
    return any(map(is_mask, [*numbers, *(census_of(value).low for value in inputs)]))
