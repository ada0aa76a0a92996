"""Compute an op without torch's float64 kernels: products and sums by NumPy, and norms by formula.

A fault in one of torch's kernels may be in its float64 form too, and this is a second opinion on that.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from pytest_msprobe.frameworks.torch import catalog, host, private
from pytest_msprobe.frameworks.torch.capture.modes import KernelMode
from pytest_msprobe.judge.call.replay import CannotReplay
from pytest_msprobe.judge.skips import Skip
from pytest_msprobe.trace.records import Array

# torch's decompositions of these ops use quite different kernels, and so count as other code.
_DECOMPOSED = re.compile("^native_.*_norm|^embedding(_dense_backward)?$")
_COPIES = ("clone", "_to_copy", "detach", "alias")


def _addmm(term: Array, left: Array, right: Array, *, beta: float = 1, alpha: float = 1) -> Any:
    return alpha * (left @ right) + (beta * term if beta else 0)


def _wrap_numpy_reduction(function: Callable[..., Any]) -> Callable[..., Any]:
    """Give one of NumPy's reductions the signature of torch's kernel."""

    def reduce(x: Array, axes: list[int] | None = None, keep: bool = False, dtype: object = None) -> Any:
        return function(x, tuple(axes) if axes else None, keepdims=keep)

    return reduce


_KERNELS: dict[str, Callable[..., Any]] = {
    "mm": np.matmul,
    "bmm": np.matmul,
    "mv": np.matmul,
    "dot": np.matmul,
    "addmm": _addmm,
    "addmv": _addmm,
    "baddbmm": _addmm,
    "sum": _wrap_numpy_reduction(np.sum),
    "mean": _wrap_numpy_reduction(np.mean),
    "add": lambda left, right, alpha=1: left + alpha * right,
    "mul": np.multiply,
    "div": np.divide,
}


def numpy_kernels() -> KernelMode:
    """Return a dispatch mode that runs kernels in NumPy, and raises CannotReplay for one that it lacks."""
    return KernelMode(_run_in_numpy)


def _run_in_numpy(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    function = catalog.describe_function(func, True)
    if function.view or function.ignored or function.name in _COPIES or getattr(func, "is_view", False):
        return func(*args, **kwargs)
    if _DECOMPOSED.search(function.name) and (decomposition := private.decompositions().get(func)):
        return decomposition(*args, **kwargs)
    if function.name not in _KERNELS or not function.native:
        raise CannotReplay(Skip.NO_OTHER_CODE)
    given = [host.read_as_array(arg) if isinstance(arg, torch.Tensor) else arg for arg in args]
    return host.to_torch(np.array(_KERNELS[function.name](*given, **kwargs), order="C"))
