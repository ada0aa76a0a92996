"""The private names of MindSpore that the adapter needs.

Importing this module also gets an error of MindSpore's first use out of the way.
"""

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
    """Whether this MindSpore has ``MsDispatchMode``, without which single ops cannot be watched."""
    return hasattr(ms, "MsDispatchMode")


def node_key(node: Any) -> object:
    """Return a key that identifies an autograd node. Each look at a node gives a new Python object."""
    if not node.is_leaf():
        return node._sequence_nr()
    return "leaf", node._unique_id() if hasattr(node, "_unique_id") else node.name()


def _absorb_first_numpy_error() -> None:
    """Trigger, in silence, the one error that MindSpore 2.10 raises under NumPy 2.

    It is built for NumPy 1, and the first call that parses a number raises. The call made here is refused
    before any kernel runs, which leaves the test free to choose its device.
    """
    with ExitStack() as stack:
        saved = os.dup(2)  # C++ code prints the error straight to this descriptor
        stack.callback(os.close, saved)
        stack.callback(os.dup2, saved, 2)
        os.dup2(stack.enter_context(open(os.devnull, "w")).fileno(), 2)  # noqa: PTH123
        with redirect_stderr(io.StringIO()), suppress(Exception):
            ms.Tensor([1.0]).add(object())


_absorb_first_numpy_error()
