"""Find the first NaN or infinity of a trace that is not a mask."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from pytest_msprobe.judge.op_traits import Trait, traits_of
from pytest_msprobe.judge.verdict import Finding
from pytest_msprobe.trace.records import NonFinite, Op, Trace, Value

_FILLS = ("inf", "-inf", "nan")  # how a non-finite argument is spelled
NonFiniteTensor = tuple[str, Value, NonFinite]


def first_nonfinite_faults(trace: Trace) -> Iterator[Finding]:
    """The first, and those that owe nothing to it. A ``detail`` continues a sentence about the op."""
    meant: set[str] = set()  # the sorts that earlier ops have made
    first = True
    for index, op in enumerate(trace.ops):
        given = holes_in(trace, op.inputs)
        made = holes_in(trace, op.outputs)
        if made or given:
            if first:
                found = _from_outside(trace, given, meant) or _born_in(trace, op, given, made, meant)
            elif op.kind == "op" and op.phase == "forward" and not given and not op.collective:
                found = _born_in(trace, op, given, made, meant)
            else:
                continue
            if found:
                (slot, value, _), detail, first = *found, False
                yield Finding(op, "non-finite", detail, position=index, value=value, slot=slot)
            meant.update(sort_of(holes) for _, _, holes in made)


def holes_in(trace: Trace, slots: Mapping[str, int]) -> list[NonFiniteTensor]:
    values = ((slot, trace.values[index]) for slot, index in slots.items())
    return [(slot, v, v.summary.nonfinite) for slot, v in values if v.summary and v.summary.nonfinite]


def sort_of(holes: NonFinite) -> str:
    return "NaN" if holes.nan else "infinity" if holes.posinf else "mask"


def _from_outside(
    trace: Trace, given: list[NonFiniteTensor], meant: set[str]
) -> tuple[NonFiniteTensor, str] | None:
    """A dump does not say where a tensor came from, so there it takes a sort that no op has made yet."""
    for slot, value, holes in given:
        if trace.options.get("dump"):
            new = sort_of(holes) not in (*meant, "mask")
        else:
            new = bool(holes.nan) and value.origin != "op" and not value.parents
        if new:
            return (f"input.{slot}", value, holes), f"is given {sort_of(holes)} in {value.name or 'an input'}"
    return None


def _born_in(
    trace: Trace, op: Op, given: list[NonFiniteTensor], made: list[NonFiniteTensor], meant: set[str]
) -> tuple[NonFiniteTensor, str] | None:
    if op.kind != "op" or (
        trace.options.get("dump") and not op.inputs and not op.arguments
    ):  # what made it, or from what, is not in the trace
        new = (hole for hole in made if sort_of(hole[2]) not in (*meant, "mask"))
        return next(((hole, f"is the first to hold {sort_of(hole[2])}") for hole in new), None)
    if op.forward is not None:
        given = given + holes_in(trace, trace.ops[op.forward].inputs)
    masked = any(_has_mask(trace.values[index]) for index in op.inputs.values())
    return made_by(op, given, made, masked=masked, counted=not trace.options.get("dump"))


def fills(op: Op) -> list[str]:
    return [fill for fill in _FILLS if fill in op.arguments.values()]


def made_by(
    op: Op, given: list[NonFiniteTensor], made: list[NonFiniteTensor], *, masked: bool, counted: bool = True
) -> tuple[NonFiniteTensor, str] | None:
    """The result that neither its inputs nor its arguments account for. ``masked``: it takes a mask."""
    filled = fills(op)
    for hole in made:
        nan, posinf, neginf, _ = hole[2]
        count = f"{nan or posinf + neginf} " * counted
        if nan and "nan" not in filled and not any(holes.nan for _, _, holes in given):
            return hole, f"turns inputs without NaN into {count}NaN"
        if not nan and not given and not filled and (posinf or not masked):
            return hole, f"turns finite inputs into {count}infinite values"
        if given and not nan and all(sort_of(holes) == "mask" for _, _, holes in given):
            if posinf and Trait.MAY_FLIP_SIGN not in traits_of(op.op):
                return hole, "turns minus infinity, which may be a mask, into infinity"
            reduces = not hole[1].shape and any(value.shape for _, value, _ in given)
            if reduces and Trait.PICKS_MINIMUM not in traits_of(op.op):
                return hole, "reduces minus infinity to a result, so that was no mask"
    return None


def _has_mask(value: Value) -> bool:
    """Two masks that are added give minus infinity. A dump shows a mask as the lowest number of a type."""
    if value.summary is None or value.summary.sketch is not None:
        return bool(value.summary and value.summary.masked)
    low = value.summary.statistics.min if value.summary.statistics else None
    return low is not None and (low < -1e30 or low == -65504)
