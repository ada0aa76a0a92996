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

_HOME = "torch._dynamo.eval_frame"


def switches(notice: Callable[[FrameType, bool], None]) -> AbstractContextManager[None]:
    """``notice`` gets the frame of each wrapper that turns dynamo on, or off as it is around every graph."""
    choose = private.probe(f"{_HOME}:_callback_from_stance")
    switch = private.probe("torch:_C._dynamo.eval_frame.set_eval_frame")

    def noticing(callback: Any) -> Any:
        prior = switch(None)  # in older versions dynamo is on here, and would trace us
        try:
            frame = sys._getframe(1)
            while frame.f_globals.get("__name__") != _HOME and frame.f_back:  # past another check's patch
                frame = frame.f_back
            notice(frame, bool(callback))
            return choose(callback)
        finally:
            switch(prior)

    private.probe(f"{_HOME}:skip_code")(noticing.__code__)
    return patched(sys.modules[_HOME], "_callback_from_stance", noticing, liftable=False)


def compiled_name(wrapper: FrameType) -> str:
    """Of the function or the module's class that was given to torch.compile."""
    given: Any = wrapper.f_locals.get("fn")
    for candidate in (given, inspect.unwrap(given)):
        if isinstance(owner := getattr(candidate, "__self__", candidate), nn.Module):
            return type(owner).__name__
    return str(getattr(inspect.unwrap(given), "__name__", "a function"))
