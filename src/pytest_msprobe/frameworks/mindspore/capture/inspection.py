"""Tell a check whether rerunning an op by its own code verifies it."""

from __future__ import annotations

from pytest_msprobe.frameworks.mindspore import host
from pytest_msprobe.frameworks.mindspore.replay.call import Replay
from pytest_msprobe.frameworks.protocol import CapturedCall
from pytest_msprobe.judge.skips import Skip, SkipReason


def why_unproven(call: CapturedCall) -> SkipReason | None:
    """Return why rerunning the call by its own code does not verify it, or None if it does.

    A function or a cell is the user's program, and its rerun verifies the primitives in it.
    """
    if not isinstance(call, Replay):
        return SkipReason(Skip.NO_REFERENCE)
    primitive = call.snapshot.callee.primitive
    if primitive is None:
        return None
    if primitive.kind.primitive == "Custom":
        return SkipReason(Skip.NO_REFERENCE)
    # Half types were rerun in float32. An op that is given no floats has no wider form.
    floats = [array for array in call.snapshot.operands.values() if host.is_float_array(array)]
    if floats and all(array.dtype.itemsize >= 4 for array in floats):
        return SkipReason(Skip.NO_WIDER_KERNEL)
    return None
