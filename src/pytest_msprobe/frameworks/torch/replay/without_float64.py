"""References for common ops of torch's own that cannot simply be run again in float64."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from pytest_msprobe.frameworks.torch.replay.snapshot import Snapshot


def reference_of(snapshot: Snapshot) -> Callable[..., Any] | None:
    """Return the reference for a call of one of these ops, or None for any other call."""
    function = snapshot.function
    if not function.native:
        return None
    if function.name in ("nan_to_num", "nan_to_num_"):
        dtype = next(iter(snapshot.tensors.values())).dtype
        if dtype.is_floating_point:
            return partial(_nan_to_num, torch.finfo(dtype).max, function.name.endswith("_"))
    if function.name == "histc" and not next(iter(snapshot.tensors.values())).is_floating_point():
        return _histc_of_integers
    return _REFERENCES.get(function.name)


def _nan_to_num(
    largest: float,
    in_place: bool,
    input: Tensor,
    nan: float | None = None,
    posinf: float | None = None,
    neginf: float | None = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """Compute ``nan_to_num``, whose default for infinity is ``largest``, the extreme of the op's dtype."""
    result = input.masked_fill(input.isnan(), nan or 0.0)
    result = result.masked_fill(input.isposinf(), largest if posinf is None else posinf)
    result = result.masked_fill(input.isneginf(), -largest if neginf is None else neginf)
    target = input if in_place else out
    return result if target is None else target.copy_(result)


def _histc_of_integers(input: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    """Compute ``histc`` on integers, which accelerators can and the CPU cannot.

    The router of a mixture of experts counts its tokens this way.
    """
    return torch.histc(input.double(), bins, min, max).to(input.dtype)


def _grouped_mm(
    input: Tensor,
    mat2: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Compute one matrix product for each group.

    ``offs`` holds the end of each group, along an axis of whichever operands are two-dimensional.
    """
    if bias is not None:
        raise NotImplementedError
    if offs is None:
        return (input @ mat2).to(out_dtype or input.dtype)
    groups = [slice(start, end) for start, end in pairwise([0, *offs.tolist()])]
    if input.ndim == mat2.ndim == 2:
        result = torch.stack([input[:, group] @ mat2[group] for group in groups])
    elif input.ndim == 2:
        result = torch.cat([input[group] @ matrix for group, matrix in zip(groups, mat2, strict=True)])
    else:
        result = torch.cat([matrix @ mat2[:, group] for group, matrix in zip(groups, input, strict=True)], 1)
    if result.shape[-2:] != (input.shape[-2], mat2.shape[-1]):
        raise NotImplementedError  # The kernel leaves what lies beyond the last group unwritten.
    return result.to(out_dtype or input.dtype)


def _unscale_and_flag_inf(self: Sequence[Tensor], found_inf: Tensor, inv_scale: Tensor) -> None:
    """Unscale the gradients as a ``GradScaler`` does, and set ``found_inf`` if one is not finite."""
    for grad in self:
        if not grad.isfinite().all():
            found_inf.fill_(1.0)
        grad.mul_(inv_scale.reshape(()))


def _update_scale(
    self: Tensor,
    growth_tracker: Tensor,
    found_inf: Tensor,
    scale_growth_factor: float,
    scale_backoff_factor: float,
    growth_interval: int,
) -> Tensor:
    """Shrink a ``GradScaler``'s scale after an overflow, or grow it after enough steps without one."""
    if found_inf.any():
        growth_tracker.zero_()
        return self.mul_(scale_backoff_factor)
    if growth_tracker.add_(1).item() != growth_interval:
        return self
    growth_tracker.zero_()
    grown = self * scale_growth_factor
    return self.copy_(grown) if grown.float().isfinite().all() else self


_REFERENCES: dict[str, Callable[..., Any]] = {
    "_grouped_mm": _grouped_mm,
    "_amp_foreach_non_finite_check_and_unscale_": _unscale_and_flag_inf,
    "_amp_update_scale_": _update_scale,
}
