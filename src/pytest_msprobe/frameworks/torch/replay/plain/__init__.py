"""The plain form of an op: its kernels one by one in its own dtypes, each as good as it can be asked to be.

Most kernels give the correctly rounded result. A fused one is taken through its steps, and a transcendental
one may be as far off as the device's is, if that is within two units in the last place.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from pytest_msprobe.frameworks import nests
from pytest_msprobe.frameworks.torch import host, private
from pytest_msprobe.frameworks.torch.replay.correctly_rounded import (
    Step,
    Steps,
    correctly_rounded,
    ideal_kernels,
    outcome_of,
    unfused,
    widened,
)
from pytest_msprobe.frameworks.torch.replay.plain.forms import error_of_steps
from pytest_msprobe.trace.dtypes import EPS32, FLOATS
from pytest_msprobe.trace.records import Array

_TRANSCENDENTAL = re.compile(
    r"(exp(2|m1)?|log(2|10|1p|it)?|a?(sin|cos|tan)h?|atan2|erf(c|inv)?|r?sqrt|reciprocal|pow|sigmoid|[gsc]?elu"
    r"|silu|mish|softplus|_(log_)?softmax)(_|_backward)?"
)
_UNITS = 2  # in the last place: what makers of hardware promise of such functions
# Their decompositions are only wrappers, or casts around one step.
_SINGLE_STEPS = ("convolution", "convolution_backward", "_to_copy", "clone", "sum", "mean", "addmm", "cat")
_IN_HALF_STEPS = re.compile("huber_loss|smooth_l1_loss|margin_loss")
_IN_FLOAT32 = re.compile("(layer|group|batch|vector)_norm|softmax|nll_loss")  # decomposed, for half types too


@dataclass(frozen=True)
class _Run:
    device: torch.device
    backward: bool  # the op's forward kernels run only to give the backward ones what they saved
    random: np.random.Generator


@contextmanager
def plain_kernels(op: str, device: torch.device, *, backward: bool) -> Iterator[None]:
    """``device`` is where the op ran. A kernel with no float64 form raises NotRedone."""
    with unfused(op), ideal_kernels(partial(_plainly, _Run(device, backward, np.random.default_rng(0)))):
        yield


def _plainly(run: _Run, step: Step, depth: int = 0) -> dict[str, Array]:
    if step.exact is None:
        return correctly_rounded(step)
    errors = error_of_steps(step, run.random)
    if not errors and (decomposition := _decomposition(step, depth)):
        parts: Steps = partial(_plainly, run, depth=depth + 1)
        if _IN_HALF_STEPS.search(step.name) and (first := step.own.get("0")) is not None:
            parts = partial(_narrowly, parts, host.numpy_type(first))
        errors = _error_of_parts(step, decomposition, parts)
    values = _with_errors(step, errors)
    if _TRANSCENDENTAL.fullmatch(step.name) and "result" in values:
        values["result"] = values["result"] + _error_on_device(step, run)
    return values


def _narrowly(parts: Steps, dtype: Any, step: Step) -> dict[str, Array]:
    """A decomposition's step in the kernel's own dtype, where the decomposition would take a wider one."""
    return {slot: x.astype(dtype) if x.dtype.kind == "f" else x for slot, x in parts(step).items()}


def _decomposition(step: Step, depth: int) -> Callable[..., Any] | None:
    """The kernel in terms of simpler ones: as torch makes it, or else as torch says that it can be made."""
    kernel = step.kernel
    cpu = torch.DispatchKey.CPU
    if step.name.endswith("_") or step.name in _SINGLE_STEPS or kernel.namespace != "aten":
        return None
    on_cpu = "0" in step.own and all(tensor.is_cpu for tensor in step.own.values())
    if on_cpu and torch.Tag.pointwise not in kernel.tags and not kernel.has_kernel_for_dispatch_key(cpu):
        return partial(kernel.redispatch, torch.DispatchKeySet(cpu))  # which finds its composite kernel
    in_half = any(tensor.is_floating_point() and tensor.element_size() < 4 for tensor in step.own.values())
    rounds_once = torch.Tag.pointwise in kernel.tags or _IN_FLOAT32.search(step.name)
    if depth or kernel._schema.is_mutable or (in_half and rounds_once):
        return None
    return private.decompositions().get(kernel)


def _error_of_parts(step: Step, decomposition: Callable[..., Any], parts: Steps) -> dict[str, Array]:
    """It is measured against the same decomposition in float64, so that a flaw in that excuses nothing."""
    try:
        exact = outcome_of(decomposition, widened(step.named))
        with ideal_kernels(parts):
            rounded = outcome_of(decomposition, dict(step.named))
    except Exception:  # decompositions do not cover every argument
        return {}
    return {slot: rounded[slot] - exact[slot] for slot in exact if exact[slot].dtype.kind in "fc"}


def _with_errors(step: Step, errors: dict[str, Array]) -> dict[str, Array]:
    values = dict(step.exact or {})
    for slot, error in errors.items():
        if slot in values and values[slot].dtype.kind in "fc" and error.shape == values[slot].shape:
            values[slot] = values[slot] + np.where(np.isfinite(error), error, 0)
    return values


def _error_on_device(step: Step, run: _Run) -> Array | float:
    """The errors of the device's kernel. Where it is under test their signs are random, to excuse no bias."""
    assert step.exact is not None

    def moved(_: str, leaf: Any) -> Any:
        return leaf.to(run.device, copy=True) if isinstance(leaf, torch.Tensor) else leaf

    exact = step.exact["result"]
    try:
        got = outcome_of(step.kernel, nests.rebuild(step.named, "", moved))["result"]
    except Exception:  # the device has no such kernel
        return 0.0
    if exact.dtype.kind != "f" or got.shape != exact.shape or got.dtype.name not in FLOATS:
        return 0.0
    eps, tiny = FLOATS[host.dtype_name(step.own["result"])]
    rounded = exact.astype(got.dtype).astype(np.float64)
    off = np.nan_to_num(np.abs(got.astype(np.float64) - rounded), posinf=0.0)
    unit = eps * np.exp2(np.floor(np.log2(np.maximum(np.abs(rounded) + off, tiny))))
    within = off <= _UNITS * unit
    if "gelu" in step.name:  # in its tail 1 + erf cancels, and leaves the error of erf times the input
        within |= off <= 4 * EPS32 * _size_of_inputs(step)
    # A few float32 epsilons of the largest result do not make a kernel unsound, and need no allowance.
    arithmetic = 16 * EPS32 * np.abs(rounded[np.isfinite(rounded)]).max(initial=0.0)
    if not (within | (off <= arithmetic)).all():
        return 0.0
    if run.backward and private.graph_task() < 0:  # the forward op has answered for these errors already
        signs = np.sign(np.nan_to_num(got.astype(np.float64) - rounded))
    else:
        signs = run.random.choice((-1.0, 1.0), off.shape)
    errors: Array = np.where(within, off, 0.0) * signs
    return errors


def _size_of_inputs(step: Step) -> Array:
    """The product of the sizes of a pointwise kernel's inputs."""
    given = (host.read(leaf) for leaf in step.named.values() if isinstance(leaf, torch.Tensor))
    return np.asarray(math.prod(np.abs(array.astype(np.float64)) for array in given if array is not None))
