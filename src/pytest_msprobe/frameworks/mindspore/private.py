"""Every private name of MindSpore's that the adapter needs, and the traps of its first use."""

from __future__ import annotations

import io
import os
import sys
from contextlib import ExitStack, redirect_stderr, suppress
from typing import Any

import mindspore as ms
from mindspore import _c_expression as native
from mindspore.ops import auto_generate as generated

from pytest_msprobe.errors import MsprobeError

__all__ = ["api", "executor", "generated", "native", "seeds"]

api: Any = sys.modules[ms.jit.__module__]  # it has moved between releases
if not hasattr(native, "BackwardNodePy"):
    raise MsprobeError(f"MindSpore {ms.__version__} is too old to be watched. Install 2.7.2 or later.")
seeds: Any = sys.modules[ms.set_seed.__module__]
executor: Any = api._pynative_executor
context: Any = ms.context._context()
settings: Any = native.MSContext.get_instance()


def has_op_mode() -> bool:
    return hasattr(ms, "MsDispatchMode")


def node_key(node: Any) -> object:
    """Each look at an autograd node gives a new Python object."""
    if not node.is_leaf():
        return node._sequence_nr()
    return "leaf", node._unique_id() if hasattr(node, "_unique_id") else node.name()


def _meet_numpy() -> None:
    """MindSpore 2.10 is built for NumPy 1. Under NumPy 2, the first call that parses a number raises.

    This call is refused before any kernel runs, which leaves the test free to choose its device.
    """
    with ExitStack() as stack:
        stack.callback(os.close, saved := os.dup(2))
        stack.callback(os.dup2, saved, 2)
        os.dup2(stack.enter_context(open(os.devnull, "w")).fileno(), 2)  # noqa: PTH123
        with redirect_stderr(io.StringIO()), suppress(Exception):
            ms.Tensor([1.0]).add(object())


_meet_numpy()
