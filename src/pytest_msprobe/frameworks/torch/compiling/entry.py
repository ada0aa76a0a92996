"""Notice when code enters what torch.compile made, or leaves it for a graph."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any

from torch import nn

from pytest_msprobe.frameworks.torch.private import torch_compile


def watch_dynamo_switches(notice: Callable[[FrameType, bool], None]) -> AbstractContextManager[None]:
    """Return a patch that calls ``notice`` whenever a wrapper turns Dynamo on or off.

    ``notice`` gets the wrapper's frame, and True for on. torch.compile's wrapper turns it on, and the wrapper
    around each compiled graph turns it off.
    """
    original = torch_compile.callback_chooser()

    def noticing(callback: Any) -> Any:
        """Find the wrapper's frame and report it, with Dynamo off meanwhile."""
        prior = torch_compile.set_callback(None)  # in older versions dynamo is on here, and would trace us
        try:
            frame = sys._getframe(1)
            # Skip the frames of another check's patch.
            while frame.f_globals.get("__name__") != torch_compile.EVAL_FRAME and frame.f_back:
                frame = frame.f_back
            notice(frame, bool(callback))
            return original(callback)
        finally:
            torch_compile.set_callback(prior)

    torch_compile.skip_code(noticing.__code__)
    return torch_compile.patch_callback_chooser(noticing)


def compiled_name(wrapper: FrameType) -> str:
    """Return the name of the function, or of the module's class, that was given to torch.compile."""
    given: Any = wrapper.f_locals.get("fn")
    for candidate in (given, inspect.unwrap(given)):
        if isinstance(owner := getattr(candidate, "__self__", candidate), nn.Module):
            return type(owner).__name__
    return str(getattr(inspect.unwrap(given), "__name__", "a function"))
