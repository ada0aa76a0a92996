"""The commonest pointwise ops in float32, whose correctly rounded results NumPy gives with no wider type."""

from __future__ import annotations

import numpy as np

from pytest_msprobe.frameworks.torch.replay.screen.operands import Operands
from pytest_msprobe.judge.call.replay import Arrays
from pytest_msprobe.trace.records import Array
from pytest_msprobe.trace.slots import gradient_slot

_BINARY = {"add": np.add, "sub": np.subtract, "mul": np.multiply}
_RELU = ("relu", "threshold_backward")


def covers(call: Operands) -> bool:
    snapshot = call.snapshot
    name = call.name.removesuffix("_")
    if name not in _BINARY and name not in _RELU:
        return False
    if snapshot.same or any(x.dtype != np.float32 for x in (*call.given.values(), *call.answers.values())):
        return False
    options = {key: value for key, value in snapshot.arguments.items() if key not in call.given}
    if name == "relu":
        plain = "0" in call.given and options.keys() <= {"inplace"}
    elif name == "threshold_backward":
        plain = options == {"2": 0} and not snapshot.backward
    else:
        numbers = all(type(value) in (int, float) and _fits(value) for value in options.values())
        plain = snapshot.arguments.keys() == {"0", "1"} and numbers
    if not plain or not snapshot.backward:
        return plain
    shape = call.given[gradient_slot(snapshot.backward[0])].shape  # a smaller gradient would be a sum
    return call.has_every_gradient() and all(call.given[slot].shape == shape for slot in snapshot.needs_grad)


def _fits(number: float) -> bool:
    """Whether rounding it to float32 changes no more than its last bit."""
    return number == 0 or 1e-30 < abs(number) < 1e30


def evaluate(call: Operands, inputs: Arrays) -> dict[str, Array]:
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
    factors = {"0": right, "1": left} if name == "mul" else {"0": 1, "1": 1 if name == "add" else -1}
    return {gradient_slot(slot): incoming * factors[slot] for slot in snapshot.needs_grad}


def _where_positive(values: Array, gradient: Array) -> Array:
    """Branch-free. A NaN in the gradient stays, and so makes a suspect."""
    return np.asarray(gradient * ~(values <= 0))
