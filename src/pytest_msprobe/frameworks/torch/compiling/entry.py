"""Notice when code enters what torch.compile made, or leaves it for a graph."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any

from torch import nn

from pytest_msprobe.frameworks.patches import patched
from pytest_msprobe.frameworks.torch import private

_EVAL_FRAME = "torch._dynamo.eval_frame"


def watch_dynamo_switches(notice: Callable[[FrameType, bool], None]) -> AbstractContextManager[None]:
    """Return a patch that calls ``notice`` whenever a wrapper turns Dynamo on or off.

    ``notice`` gets the wrapper's frame, and True for on. torch.compile's wrapper turns it on, and the wrapper
    around each compiled graph turns it off.
    """
    original = private.probe(f"{_EVAL_FRAME}:_callback_from_stance")
    set_callback = private.probe("torch:_C._dynamo.eval_frame.set_eval_frame")

    def noticing(callback: Any) -> Any:
        """Find the wrapper's frame and report it, with Dynamo off meanwhile."""
        prior = set_callback(None)  # in older versions dynamo is on here, and would trace us
        try:
            frame = sys._getframe(1)
            while (
                frame.f_globals.get("__name__") != _EVAL_FRAME and frame.f_back
            ):  # skip another check's patch
                frame = frame.f_back
            notice(frame, bool(callback))
            return original(callback)
        finally:
            set_callback(prior)

    private.probe(f"{_EVAL_FRAME}:skip_code")(noticing.__code__)
    return patched(sys.modules[_EVAL_FRAME], "_callback_from_stance", noticing, liftable=False)


def compiled_name(wrapper: FrameType) -> str:
    """Return the name of the function, or of the module's class, that was given to torch.compile."""
    given: Any = wrapper.f_locals.get("fn")
    for candidate in (given, inspect.unwrap(given)):
        if isinstance(owner := getattr(candidate, "__self__", candidate), nn.Module):
            return type(owner).__name__
    return str(getattr(inspect.unwrap(given), "__name__", "a function"))
