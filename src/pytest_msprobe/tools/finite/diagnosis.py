"""Why an op gave NaN or infinity: found by running it again."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from pytest_msprobe.judge.call.flat_replay import FlatReplay
from pytest_msprobe.judge.op_traits import Trait, traits_of
from pytest_msprobe.tools.finite.detector import NonFiniteOrigin, is_mask
from pytest_msprobe.tools.finite.range_trace import census_of
from pytest_msprobe.trace.records import Array, Op, Value, numpy_dtype
from pytest_msprobe.trace.slots import is_gradient_slot

_WIDER = "Run this op in a wider dtype, or make its inputs smaller."
_SMALL_GRADIENT = 2.0**-10


def _largest(dtype: str) -> float:
    import ml_dtypes  # slow to import, and a run that passes has no use for it

    return float(ml_dtypes.finfo(numpy_dtype(dtype)).max)  # type: ignore[no-untyped-call]


def diagnose(
    op: Op, birth: NonFiniteOrigin, inputs: Sequence[Value], call: FlatReplay | None
) -> tuple[str, str]:
    """The reason, and what to do about it."""
    dtype = min({birth.value.dtype, op.autocast or birth.value.dtype}, key=_largest)
    top = _largest(dtype)
    beyond = f"and {dtype} ends at {top:.5g}"
    ranges = [census_of(value) for value in inputs]
    peak = max((max(r.high, 0 if is_mask(r.low) else -r.low) for r in ranges), default=0.0)
    precise = call.rerun("float64") if call else None
    if call is not None and precise is not None and birth.slot in precise:
        ours = call.outputs()[birth.slot]
        wide = precise[birth.slot]
        wrong = ~(np.abs(ours) < top) & ~((ours < 0) & birth.masks)
        if wide.shape == ours.shape and any(r.nonfinite for r in ranges) and np.isfinite(wide[wrong]).any():
            wrong &= np.isfinite(wide)  # the others were not finite before
        if wide.shape == ours.shape and np.isfinite(wide[wrong]).all():
            if (reached := np.abs(wide[wrong]).max(initial=0.0)) > top:
                return f"overflow: in float64 the result reaches {reached:.3g}, {beyond}", _WIDER
            if peak <= top:
                return (
                    f"in float64 the result is finite and fits {dtype}: the kernel is wrong, or a step "
                    "inside it leaves the dtype's range",
                    "Run this op in a wider dtype, or take the repro to the kernel's authors.",
                )
        elif peak <= top or Trait.CASTS_TO_NAMED_FLOAT not in traits_of(op.op):
            if birth.masks and Trait.SOFTMAX in traits_of(op.op):
                return "a row is masked completely", "Leave something of each row, or mask with finfo.min."
            return (
                "it is not finite in float64 either, so the inputs are outside the op's domain",
                "Look at what makes its inputs: a clamp or an epsilon may be missing.",
            )
    if peak > top:
        return f"overflow: an input reaches {peak:.3g}, {beyond}", _WIDER
    return "it could not be run again in float64", ""


def scaled_down(inputs: Mapping[str, Array]) -> dict[str, Array]:
    """The gradients among a backward op's inputs, as a far lower loss scale would leave them."""
    grads = {slot: array for slot, array in inputs.items() if is_gradient_slot(slot)}
    peak = max((float(np.abs(array).max(initial=0.0)) for array in grads.values()), default=0.0)
    return {slot: array * (_SMALL_GRADIENT / max(1.0, peak)) for slot, array in grads.items()}


def yields_to_scale(birth: NonFiniteOrigin, call: FlatReplay | None) -> bool | None:
    """Whether a backward op is finite with smaller gradients, so that a loss scaler will get past it."""
    grads = scaled_down(call.inputs()) if call else {}
    if call is None or not grads:
        return None
    again = call.rerun("device", grads)
    if again is None or birth.slot not in again:
        return None
    return bool((np.abs(again[birth.slot]) < _largest(birth.value.dtype)).all())
