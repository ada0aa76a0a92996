"""Tell a check whether rerunning an op by its own code verifies it."""

from __future__ import annotations

from pytest_msprobe.frameworks.inspection import NO_REFERENCE, NO_WIDER_KERNEL
from pytest_msprobe.frameworks.mindspore import host
from pytest_msprobe.frameworks.mindspore.replay.call import Replay
from pytest_msprobe.frameworks.protocol import CapturedCall


def why_unproven(call: CapturedCall) -> str:
    """Return why rerunning the call by its own code does not verify it, or an empty string if it does.

    A function or a cell is the user's program, and its rerun verifies the primitives in it.
    """
    if not isinstance(call, Replay):
        return NO_REFERENCE
    primitive = call.snapshot.callee.primitive
    if primitive is None:
        return ""
    if primitive.kind.primitive == "Custom":
        return NO_REFERENCE
    # Half types were rerun in float32. An op that is given no floats has no wider form.
    floats = [array for array in call.snapshot.operands.values() if host.is_float_array(array)]
    return NO_WIDER_KERNEL if floats and all(array.dtype.itemsize >= 4 for array in floats) else ""
