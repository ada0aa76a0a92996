"""A baseline that rounds as it must and errs in no other way.

When the baseline is the device under test, its kernels cannot vouch for themselves: a faulty one would set
its own limit. Here each kernel's result is replaced by the float64 result, rounded to the kernel's dtype.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from pytest_msprobe.frameworks import nests
from pytest_msprobe.frameworks.torch import catalog, host, private
from pytest_msprobe.frameworks.torch.capture import arguments
from pytest_msprobe.frameworks.torch.capture.modes import KernelMode
from pytest_msprobe.frameworks.torch.replay import layouts
from pytest_msprobe.judge.call.replay import NotRedone
from pytest_msprobe.trace.records import Array

# What they compute depends on the dtype, so float64 gives another answer and not a better one.
TIED_TO_DTYPE = re.compile(r"nan_to_num|nextafter|matrix_rank|pinv|lstsq|fake_quantize")
_CPU_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"  # marked as random, but it has no dropout


@dataclass(frozen=True)
class Step:
    """One kernel call within an op, as it was before the kernel ran."""

    kernel: Any
    name: str
    named: dict[str, Any]  # its arguments, with copies of the tensors
    # By slot: the arguments as the kernel leaves them, and its results as "result.<n>".
    own: dict[str, torch.Tensor]  # in the kernel's dtypes
    exact: dict[str, Array] | None  # None if there is no kernel for float64


# It is given a step, and returns the values for its tensors.
Steps = Callable[[Step], dict[str, Array]]


def correctly_rounded(step: Step) -> dict[str, Array]:
    if step.exact is None and any(tensor.is_floating_point() for tensor in step.own.values()):
        raise NotRedone("one of its kernels would have to vouch for itself")
    return step.exact or {}


def unfused(op: str) -> AbstractContextManager[None]:
    """oneDNN runs a whole recurrent layer as one kernel, which has no float64 form."""
    return private.without_mkldnn() if re.search("lstm|gru|rnn|compiled", op) else nullcontext()


def ideal_kernels(values: Steps = correctly_rounded) -> KernelMode:
    return KernelMode(partial(_ideally, values))


def widened(named: dict[str, Any]) -> dict[str, Any]:
    """Arguments with dense float64 copies of their tensors."""

    def widen(_: str, leaf: Any) -> Any:
        if isinstance(leaf, torch.dtype) and (leaf.is_floating_point or leaf.is_complex):
            return torch.complex128 if leaf.is_complex else torch.float64
        if isinstance(leaf, torch.Tensor):
            return leaf.to(widen("", leaf.dtype), copy=True, memory_format=torch.contiguous_format)
        return leaf

    found: dict[str, Any] = nests.rebuild(named, "", widen)
    return found


def outcome_of(kernel: Any, named: dict[str, Any], *, written: bool = False) -> dict[str, Array]:
    """Call a kernel. Returns its results by slot and, if ``written``, its arguments as it leaves them."""
    args, kwargs = nests.split(named)
    tensors = arguments.tensors_in(kernel(*args, **kwargs), "result")
    if written:
        tensors = arguments.tensors_in(named, "") | tensors
    return {slot: array for slot, tensor in tensors.items() if (array := host.read(tensor)) is not None}


def _ideally(values: Steps, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    function = catalog.describe(func, True)
    named = nests.by_name(args, kwargs)
    given = arguments.tensors_in(named, "")
    about_layout = (
        function.view or getattr(func, "is_view", True) or catalog.READS_STRIDES.search(function.name)
    )
    draws = torch.Tag.nondeterministic_seeded in getattr(func, "tags", ()) and function.name != _CPU_ATTENTION
    if layouts.is_involved(function.name, given) and not (about_layout or draws or function.blank):
        return layouts.correctly_rounded(func, function, named)
    tied = function.blank or TIED_TO_DTYPE.search(function.name)
    if about_layout or draws or tied or not all(map(host.is_strided, given.values())):
        return func(*args, **kwargs)
    before = nests.rebuild(
        named, "", lambda _, leaf: leaf.clone() if isinstance(leaf, torch.Tensor) else leaf
    )
    result = func(*args, **kwargs)
    try:
        exact = outcome_of(func, widened(before), written=True)
    except Exception:
        exact = None
    own = given | arguments.tensors_in(result, "result")
    for slot, array in values(Step(func, function.name, before, own, exact)).items():
        if slot in own and tuple(own[slot].shape) == array.shape:
            host.write(own[slot], array)
    return result
