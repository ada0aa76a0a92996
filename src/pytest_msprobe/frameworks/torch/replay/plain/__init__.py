"""Run the plain form of an op, whose error shows how much rounding a sound kernel may have.

The plain form is the op's ATen kernels one by one, in its own dtypes. Most give the correctly rounded result.
A fused kernel is taken through its steps, and a transcendental one may be as far off as the device's is, if
that is within two units in the last place. ``forms.py`` lists the kernels that are known to round on the way.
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
    KernelStep,
    StepValues,
    correctly_rounded,
    correctly_rounded_kernels,
    run_kernel,
    widen_arguments,
    without_fused_rnn,
)
from pytest_msprobe.frameworks.torch.replay.plain.forms import known_rounding_errors
from pytest_msprobe.trace.dtypes import EPS32, FLOATS
from pytest_msprobe.trace.records import Array

_TRANSCENDENTAL = re.compile(
    r"(exp(2|m1)?|log(2|10|1p|it)?|a?(sin|cos|tan)h?|atan2|erf(c|inv)?|r?sqrt|reciprocal|pow|sigmoid|[gsc]?elu"
    r"|silu|mish|softplus|_(log_)?softmax)(_|_backward)?"
)
# Makers of hardware promise such functions to within this many units in the last place.
_TRANSCENDENTAL_ULPS = 2
# In GELU's tail 1 + erf cancels, which leaves the error of erf, here relative to 1, times the input.
_GELU_TAIL_ERROR = 4 * EPS32
# An error of this share of the largest result is float32 arithmetic. It does not make a kernel unsound, and
# needs no allowance.
_ARITHMETIC_NOISE = 16 * EPS32
# The decompositions of these kernels are only wrappers, or casts around one step.
_SINGLE_STEPS = ("convolution", "convolution_backward", "_to_copy", "clone", "sum", "mean", "addmm", "cat")
# The stock kernels of these losses round every step to the half type.
_ROUNDS_EVERY_STEP = re.compile("huber_loss|smooth_l1_loss|margin_loss")
# For half types, these kernels compute in float32 and round once, so they are not decomposed.
_COMPUTES_IN_FLOAT32 = re.compile("(layer|group|batch|vector)_norm|softmax|nll_loss")


@dataclass(frozen=True)
class _PlainRun:
    """What the kernels of one run of a plain form have in common."""

    device: torch.device  # where the op ran
    backward: bool  # If so, the op's forward kernels run only to save what the backward ones need.
    random: np.random.Generator


@contextmanager
def plain_kernels(op: str, device: torch.device, *, backward: bool) -> Iterator[None]:
    """Make each kernel that runs within the block give the result of its plain form.

    ``device`` is where the op ran. A kernel with no float64 form raises CannotReplay.
    """
    with (
        without_fused_rnn(op),
        correctly_rounded_kernels(
            partial(_plain_values, _PlainRun(device, backward, np.random.default_rng(0)))
        ),
    ):
        yield


def _plain_values(run: _PlainRun, step: KernelStep, depth: int = 0) -> dict[str, Array]:
    """Return a kernel's float64 results plus the errors that a sound version of it makes.

    ``depth`` counts the decompositions that this kernel is a part of.
    """
    if step.exact is None:
        return correctly_rounded(step)
    errors = known_rounding_errors(step, run.random)
    if not errors and (decomposition := _find_decomposition(step, depth)):
        step_values: StepValues = partial(_plain_values, run, depth=depth + 1)
        if _ROUNDS_EVERY_STEP.search(step.name) and (first := step.own.get("0")) is not None:
            step_values = partial(_values_in_dtype, step_values, host.numpy_type(first))
        errors = _error_of_decomposition(step, decomposition, step_values)
    values = _with_errors(step, errors)
    if _TRANSCENDENTAL.fullmatch(step.name) and "result" in values:
        values["result"] = values["result"] + _error_on_device(step, run)
    return values


def _values_in_dtype(step_values: StepValues, dtype: Any, step: KernelStep) -> dict[str, Array]:
    """Round a decomposition's step to the kernel's own dtype, where it would take a wider one."""
    return {slot: x.astype(dtype) if x.dtype.kind == "f" else x for slot, x in step_values(step).items()}


def _find_decomposition(step: KernelStep, depth: int) -> Callable[..., Any] | None:
    """Return the kernel in terms of simpler ones, or None if it counts as a single step.

    That is torch's composite kernel if the CPU has no kernel of its own, and otherwise torch's decomposition.
    """
    kernel = step.kernel
    cpu = torch.DispatchKey.CPU
    if step.name.endswith("_") or step.name in _SINGLE_STEPS or kernel.namespace != "aten":
        return None
    on_cpu = "0" in step.own and all(tensor.is_cpu for tensor in step.own.values())
    if on_cpu and torch.Tag.pointwise not in kernel.tags and not kernel.has_kernel_for_dispatch_key(cpu):
        return partial(kernel.redispatch, torch.DispatchKeySet(cpu))  # This finds its composite kernel.
    in_half = any(tensor.is_floating_point() and tensor.element_size() < 4 for tensor in step.own.values())
    rounds_once = torch.Tag.pointwise in kernel.tags or _COMPUTES_IN_FLOAT32.search(step.name)
    if depth or private.schema_of(kernel).is_mutable or (in_half and rounds_once):
        return None
    return private.decompositions().get(kernel)


def _error_of_decomposition(
    step: KernelStep, decomposition: Callable[..., Any], step_values: StepValues
) -> dict[str, Array]:
    """Return the error that rounding each step of a decomposition makes.

    It is measured against the same decomposition in float64, so that a flaw in the decomposition excuses
    nothing.
    """
    try:
        exact = run_kernel(decomposition, widen_arguments(step.named))
        with correctly_rounded_kernels(step_values):
            rounded = run_kernel(decomposition, dict(step.named))
    except Exception:  # Decompositions do not cover every argument.
        return {}
    return {slot: rounded[slot] - exact[slot] for slot in exact if exact[slot].dtype.kind in "fc"}


def _with_errors(step: KernelStep, errors: dict[str, Array]) -> dict[str, Array]:
    """Return a step's float64 values with the finite ones among ``errors`` added."""
    values = dict(step.exact or {})
    for slot, error in errors.items():
        if slot in values and values[slot].dtype.kind in "fc" and error.shape == values[slot].shape:
            values[slot] = values[slot] + np.where(np.isfinite(error), error, 0)
    return values


def _error_on_device(step: KernelStep, run: _PlainRun) -> Array | float:
    """Return errors as large as those of the device's transcendental kernel, or 0 if those are too large.

    Where that kernel is under test, the errors get random signs, so that they excuse no bias.
    """
    assert step.exact is not None

    def to_device(_: str, leaf: Any) -> Any:
        return leaf.to(run.device, copy=True) if isinstance(leaf, torch.Tensor) else leaf

    exact = step.exact["result"]
    try:
        got = run_kernel(step.kernel, nests.map_leaves(step.named, "", to_device))["result"]
    except Exception:  # The device has no such kernel.
        return 0.0
    if exact.dtype.kind != "f" or got.shape != exact.shape or got.dtype.name not in FLOATS:
        return 0.0
    eps, tiny = FLOATS[host.dtype_name(step.own["result"])]
    rounded = exact.astype(got.dtype).astype(np.float64)
    distance = np.nan_to_num(np.abs(got.astype(np.float64) - rounded), posinf=0.0)
    ulp = eps * np.exp2(np.floor(np.log2(np.maximum(np.abs(rounded) + distance, tiny))))
    is_allowed = distance <= _TRANSCENDENTAL_ULPS * ulp
    if "gelu" in step.name:
        is_allowed |= distance <= _GELU_TAIL_ERROR * _product_of_magnitudes(step)
    noise = _ARITHMETIC_NOISE * np.abs(rounded[np.isfinite(rounded)]).max(initial=0.0)
    if not (is_allowed | (distance <= noise)).all():
        return 0.0
    if run.backward and private.graph_task() < 0:
        # This is a forward kernel of a backward op. It has been judged already, so its real errors are used.
        signs = np.sign(np.nan_to_num(got.astype(np.float64) - rounded))
    else:
        signs = run.random.choice((-1.0, 1.0), distance.shape)
    errors: Array = np.where(is_allowed, distance, 0.0) * signs
    return errors


def _product_of_magnitudes(step: KernelStep) -> Array:
    """Return the product of the absolute values of a pointwise kernel's inputs."""
    given = (host.read_as_array(leaf) for leaf in step.named.values() if isinstance(leaf, torch.Tensor))
    return np.asarray(math.prod(np.abs(array.astype(np.float64)) for array in given if array is not None))
