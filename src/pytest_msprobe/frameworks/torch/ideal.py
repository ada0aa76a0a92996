"""A baseline that rounds as it must and errs in no other way.

When the baseline is the device under test, its kernels cannot vouch for themselves: a faulty one would set
its own limit. Here each kernel's result is replaced by the float64 result, rounded to the kernel's dtype.
"""

from __future__ import annotations

import re
from functools import partial
from typing import Any

import numpy as np
import torch

from pytest_msprobe.frameworks import nests
from pytest_msprobe.frameworks.torch import arguments, catalog, host
from pytest_msprobe.frameworks.torch.modes import KernelMode
from pytest_msprobe.trace.dtypes import EPS32, eps_of

# What they compute depends on the dtype, so float64 gives another answer and not a better one.
TIED_TO_DTYPE = re.compile(r"nan_to_num|nextafter|matrix_rank|pinv|lstsq|fake_quantize")
_CPU_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"  # marked as random, but it has no dropout


def ideal_kernels(sign: int, *, backward: bool) -> KernelMode:
    """With a ``sign``, each result is also off in its last bit or two; the other sign mirrors the errors."""
    return KernelMode(partial(_ideally, sign, backward, np.random.default_rng(0)))


def _widen(_: str, leaf: Any) -> Any:
    if isinstance(leaf, torch.dtype) and (leaf.is_floating_point or leaf.is_complex):
        return torch.complex128 if leaf.is_complex else torch.float64
    if isinstance(leaf, torch.Tensor):
        return leaf.to(_widen("", leaf.dtype), copy=True, memory_format=torch.contiguous_format)
    return leaf


def _ideally(
    sign: int,
    backward: bool,
    random: np.random.Generator,
    func: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    function, named = catalog.describe(func, True), nests.by_name(args, kwargs)
    given = arguments.tensors_in(named, "")
    about_layout = (
        function.view or getattr(func, "is_view", True) or catalog.READS_STRIDES.search(function.name)
    )
    draws = torch.Tag.nondeterministic_seeded in getattr(func, "tags", ()) and function.name != _CPU_ATTENTION
    tied = function.blank or TIED_TO_DTYPE.search(function.name)
    if about_layout or draws or tied or not all(map(host.is_strided, given.values())):
        return func(*args, **kwargs)
    wide = nests.rebuild(named, "", _widen)
    result = func(*args, **kwargs)
    try:
        wide_args, wide_kwargs = nests.split(wide)
        better = func(*wide_args, **wide_kwargs)
    except Exception:  # it has no float64 kernel
        return result
    ours = given | arguments.tensors_in(result, "result")
    for slot, tensor in (arguments.tensors_in(wide, "") | arguments.tensors_in(better, "result")).items():
        if slot in ours and ours[slot].shape == tensor.shape and (values := host.read(tensor)) is not None:
            if sign and slot not in given and values.dtype.kind in "fc":
                eps = eps_of(host.dtype_name(ours[slot]))
                # Half types are computed in float32, but stock backward kernels round on the way.
                unit = max(min(eps, EPS32), eps / 2 if backward else 0.0)
                values = values * (1 + sign * unit * random.choice((-1.0, 1.0), values.shape))
            host.write(ours[slot], values)
    return result
