"""Screen the commonest pointwise ops in float32, which NumPy rounds correctly with no wider type."""

from __future__ import annotations

from typing import Any

import numpy as np

from pytest_msprobe.frameworks.torch.replay.screen.operands import Operands
from pytest_msprobe.judge.call.replay import Arrays
from pytest_msprobe.trace.records import Array
from pytest_msprobe.trace.slots import gradient_slot

_BINARY = {"add": np.add, "sub": np.subtract, "mul": np.multiply}
_RELU = ("relu", "threshold_backward")
_NORMAL_RANGE = (1e-30, 1e30)  # These magnitudes are well within float32's normal numbers.


def supports_call(call: Operands) -> bool:
    """Whether the call is a float32 add, sub, mul or ReLU with no special options, or its gradient."""
    snapshot = call.snapshot
    name = call.name.removesuffix("_")
    if name not in _BINARY and name not in _RELU:
        return False
    if snapshot.same or any(x.dtype != np.float32 for x in (*call.inputs.values(), *call.outputs.values())):
        return False
    if not _has_simple_arguments(call, name):
        return False
    if not snapshot.backward:
        return True
    # The gradient of an input that was broadcast would be a sum.
    shape = call.inputs[gradient_slot(snapshot.backward[0])].shape
    return call.has_every_gradient() and all(call.inputs[slot].shape == shape for slot in snapshot.needs_grad)


def _has_simple_arguments(call: Operands, name: str) -> bool:
    """Whether the call has only the arguments that ``compute_block_results`` takes into account."""
    snapshot = call.snapshot
    options = {key: value for key, value in snapshot.arguments.items() if key not in call.inputs}
    if name == "relu":
        return "0" in call.inputs and options.keys() <= {"inplace"}
    if name == "threshold_backward":
        return options == {"2": 0} and not snapshot.backward
    are_numbers = all(type(value) in (int, float) and _fits_float32(value) for value in options.values())
    return snapshot.arguments.keys() == {"0", "1"} and are_numbers


def _fits_float32(number: float) -> bool:
    """Whether rounding it to float32 changes no more than its last bit."""
    smallest, largest = _NORMAL_RANGE
    return number == 0 or smallest < abs(number) < largest


def compute_block_results(call: Operands, inputs: Arrays) -> dict[str, Array]:
    """Return the call's outputs, or its gradients if it is backward, for one block of its inputs."""
    snapshot = call.snapshot
    name = call.name.removesuffix("_")
    if name == "threshold_backward":
        return {"out": _where_positive(inputs["1"], inputs["0"])}
    result = "after.0" if snapshot.written else "out"
    incoming = inputs[gradient_slot(snapshot.backward[0])] if snapshot.backward else None
    if name == "relu" and incoming is None:
        return {result: np.maximum(inputs["0"], np.zeros_like(inputs["0"]))}
    if name == "relu" and incoming is not None:
        return {"grad.0": _where_positive(inputs["0"], incoming)}
    left, right = (inputs[slot] if slot in inputs else np.float32(snapshot.arguments[slot]) for slot in "01")
    if incoming is None:
        return {result: _BINARY[name](left, right)}
    derivatives: dict[str, tuple[Any, Any]] = {"add": (1, 1), "sub": (1, -1), "mul": (right, left)}
    return {gradient_slot(slot): incoming * derivatives[name][int(slot)] for slot in snapshot.needs_grad}


def _where_positive(values: Array, gradient: Array) -> Array:
    """Return ReLU's gradient, by a multiplication that needs no branch.

    A NaN in the incoming gradient stays even where the input is negative, and so sends the call to the full
    check.
    """
    return np.asarray(gradient * ~(values <= 0))
