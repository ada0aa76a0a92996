"""What a search for NaN needs from the frameworks beyond their ops: exceptions, loss scalers, saturation."""

from __future__ import annotations

import re
import sys
import traceback
from collections.abc import Sequence
from typing import Protocol, runtime_checkable

from pytest_msprobe.frameworks.protocol import Offer
from pytest_msprobe.trace.records import Op

# With one of these, a loss scaler asks whether to skip the step.
SCALER_CHECK = re.compile("non_finite_check|all_finite$|float_status")
_SCALING = ("_grad_scale_map", "_grad_unscale_map")  # MindSpore's


@runtime_checkable
class HearsErrors(Protocol):
    """A sink that wants to know of the ops that raise."""

    def raised(self, op: Op, error: Exception, offer: Offer, slots: Sequence[str]) -> None:
        """``slots`` names the results that it was to give. The offer stays valid."""


def scales_the_loss(op: str) -> bool:
    """Ask while the call is being made."""
    return op == _SCALING[0] or (op == "mul" and _within_scaler())


def _within_scaler() -> bool:
    callers = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
    return any(str(name).endswith("grad_scaler") for name in callers)


def is_scaling(op: Op) -> bool:
    """Whether a loss scaler made this call. Torch's ops are judged while their callers are on the stack."""
    return op.op in _SCALING or _within_scaler()


def has_saturated(op: Op) -> bool:
    """Whether the op's device clamps in place of giving infinity, and has done so."""
    npu = sys.modules.get("pytest_msprobe.frameworks.torch.npu")
    return op.device == "npu" and npu is not None and bool(npu.overflowed())
