"""The plain form of an op: its kernels one by one in its own dtypes, each as good as it can be asked to be.

Most kernels give the correctly rounded result. A fused one is taken through its steps, and a transcendental
one may be as far off as the device's is, if that is within two units in the last place.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch

from pytest_msprobe.frameworks import nests
from pytest_msprobe.frameworks.torch import host, private
from pytest_msprobe.frameworks.torch.ideal import Step, ideal_kernels, outcome_of, widened
from pytest_msprobe.frameworks.torch.plain_steps import error_of_steps
from pytest_msprobe.trace.dtypes import FLOATS
from pytest_msprobe.trace.records import Array
from pytest_msprobe.verdict.kernel.subject import NotRedone

_TRANSCENDENTAL = re.compile(
    r"(exp(2|m1)?|log(2|10|1p|it)?|a?(sin|cos|tan)h?|atan2|erf(c|inv)?|r?sqrt|reciprocal|pow|sigmoid|[gsc]?elu"
    r"|silu|mish|softplus|_(log_)?softmax)(_|_backward)?"
)
_UNITS = 2  # in the last place: what makers of hardware promise of such functions
# Their decompositions are only wrappers, or casts around one step.
_SINGLE_STEPS = ("convolution", "convolution_backward", "_to_copy", "clone", "sum", "mean", "addmm", "cat")
_RECURRENT = re.compile("lstm|gru|rnn")


@contextmanager
def plain_kernels(op: str, device: torch.device) -> Iterator[None]:
    """``device`` is where the op ran. A kernel with no float64 form raises NotRedone."""
    # oneDNN runs a whole recurrent layer as one kernel, which has no float64 form.
    unfused = private.without_mkldnn() if _RECURRENT.search(op) else nullcontext()
    with unfused, ideal_kernels(partial(_plainly, device, np.random.default_rng(0))):
        yield


def _plainly(device: torch.device, random: np.random.Generator, step: Step) -> dict[str, Array]:
    if step.exact is None:
        if any(tensor.is_floating_point() for tensor in step.own.values()):
            raise NotRedone("one of its kernels would have to vouch for itself")
        return {}
    values = _with_errors(step, error_of_steps(step, random) or _error_of_decomposition(step))
    if _TRANSCENDENTAL.fullmatch(step.name) and "result" in values:
        values["result"] = values["result"] + _error_on_device(step, device, random)
    return values


def _decomposition(step: Step) -> Callable[..., Any] | None:
    kernel, composite = step.kernel, torch._C.DispatchKey.CompositeExplicitAutograd
    if kernel._schema.is_mutable or step.name in _SINGLE_STEPS:
        return None
    if kernel.has_kernel_for_dispatch_key(composite):
        return partial(kernel._op_dk, composite)
    in_half = any(tensor.is_floating_point() and tensor.element_size() < 4 for tensor in step.own.values())
    if in_half and torch.Tag.pointwise in kernel.tags:  # it computes in float32, and rounds once
        return None
    return private.decompositions().get(kernel)


def _error_of_decomposition(step: Step) -> dict[str, Array]:
    """What a kernel loses when it is made of simpler ones, as torch makes it or says that it can be made."""
    if (decomposition := _decomposition(step)) is None:
        return {}
    try:
        with ideal_kernels(partial(_by_steps, np.random.default_rng(0))):
            rounded = outcome_of(decomposition, dict(step.named))
        exact = outcome_of(decomposition, widened(step.named))
    except Exception:  # decompositions do not cover every argument
        return {}
    return {slot: rounded[slot] - exact[slot] for slot in exact if exact[slot].dtype.kind in "fc"}


def _by_steps(random: np.random.Generator, step: Step) -> dict[str, Array]:
    return _with_errors(step, error_of_steps(step, random))


def _with_errors(step: Step, errors: dict[str, Array]) -> dict[str, Array]:
    values = dict(step.exact or {})
    for slot, error in errors.items():
        if slot in values and values[slot].dtype.kind in "fc" and error.shape == values[slot].shape:
            values[slot] = values[slot] + np.where(np.isfinite(error), error, 0)
    return values


def _error_on_device(step: Step, device: torch.device, random: np.random.Generator) -> Array | float:
    """Errors as large as those of the device's kernel, but of random sign, so that they excuse no bias."""
    assert step.exact is not None

    def moved(_: str, leaf: Any) -> Any:
        return leaf.to(device, copy=True) if isinstance(leaf, torch.Tensor) else leaf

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
    # Where a formula cancels, as gelu's does in its tail, float32 arithmetic is further off than that.
    arithmetic = 16 * FLOATS["float32"].eps * np.abs(rounded[np.isfinite(rounded)]).max(initial=0.0)
    within = off <= _UNITS * unit
    if not (within | (off <= arithmetic)).all():
        return 0.0
    errors: Array = np.where(within, off, 0.0) * random.choice((-1.0, 1.0), off.shape)
    return errors
