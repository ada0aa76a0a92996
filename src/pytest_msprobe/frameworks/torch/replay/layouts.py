"""Rerun a call on sparse or nested tensors from strided stand-ins, which can be widen and perturbed.

A stand-in holds what ``host.read_as_array`` gives for the tensor. Inside the rerun it is converted back to
the layout of the original tensor, which is called its pattern here.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch

from pytest_msprobe.frameworks import nests
from pytest_msprobe.frameworks.torch import host, private
from pytest_msprobe.frameworks.torch.capture import arguments
from pytest_msprobe.frameworks.torch.catalog import OpDescription


def has_layout(tensor: torch.Tensor) -> bool:
    """Whether the tensor is sparse, nested or in MKL-DNN's layout."""
    return tensor.is_nested or tensor.layout is not torch.strided


def involves_layout(kernel: str, tensors: Mapping[str, torch.Tensor]) -> bool:
    """Whether a kernel takes or makes a sparse, nested or MKL-DNN tensor."""
    return any(map(has_layout, tensors.values())) or "sparse" in kernel or "nested" in kernel


def call_correctly_rounded(kernel: Any, function: OpDescription, named: dict[str, Any]) -> Any:
    """Call such a kernel, and replace its results and its writes by its float64 ones, rounded."""

    def widen_to_float64(_: str, leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return leaf.to(torch.float64, copy=True) if leaf.is_floating_point() else leaf.clone()
        return torch.float64 if isinstance(leaf, torch.dtype) and leaf.is_floating_point else leaf

    def call_kernel(given: dict[str, Any]) -> Any:
        args, kwargs = nests.split_args_and_kwargs(given)
        return kernel(*args, **kwargs)

    try:
        wide = nests.map_leaves(named, "", widen_to_float64)
        exact = arguments.tensors_in(call_kernel(wide), "")
    except RuntimeError:  # The layout or the kernel does not support float64.
        return call_kernel(named)
    result = call_kernel(named)
    own = arguments.tensors_in(named, "")
    for slot, after in arguments.tensors_in(wide, "").items():
        if slot.partition(".")[0] in function.writes:
            own[slot].copy_(after.to(own[slot].dtype))

    def round_exact(slot: str, leaf: Any) -> Any:
        is_new = isinstance(leaf, torch.Tensor) and not any(leaf is tensor for tensor in own.values())
        # Indices are kept: for the widen tensors, a kernel may leave out those that its backward needs.
        return exact[slot].to(leaf.dtype) if is_new and leaf.is_floating_point() and slot in exact else leaf

    return nests.map_leaves(result, "", round_exact)


def _sparse_like(pattern: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """Build a sparse tensor with the layout and the indices of ``pattern``, from a stand-in's values."""
    if pattern.layout is torch.sparse_coo:
        indices = pattern.coalesce().indices().to(values.device)
        stored = values if host.is_too_large_to_fill(pattern) else values[tuple(indices)]
        return torch.sparse_coo_tensor(indices, stored, pattern.shape, is_coalesced=pattern.is_coalesced())
    by_rows = pattern.layout in (torch.sparse_csr, torch.sparse_bsr)
    starts = (pattern.crow_indices() if by_rows else pattern.ccol_indices()).to(values.device)
    places = (pattern.col_indices() if by_rows else pattern.row_indices()).to(values.device)

    def with_values(stored: torch.Tensor) -> torch.Tensor:
        stored = stored.reshape(pattern.values().shape)
        return torch.sparse_compressed_tensor(starts, places, stored, pattern.shape, layout=pattern.layout)

    if host.is_too_large_to_fill(pattern):
        return with_values(values)
    # Number the stored elements from 1, and see where each number lands in the dense form.
    numbers = with_values(torch.arange(1, pattern.values().numel() + 1, device=values.device)).to_dense()
    return with_values(values[numbers > 0][numbers[numbers > 0].argsort()])


def _jagged_like(pattern: Any, values: torch.Tensor, moved_parts: dict[int, torch.Tensor]) -> torch.Tensor:
    """Build a jagged tensor with the offsets of ``pattern``, from a stand-in's values.

    torch knows that two jagged tensors fit each other only if they have the very same offsets tensor. So
    ``moved_parts`` keeps each one that has been moved to the rerun's device, by the id of its original.
    """
    names, details = pattern.__tensor_flatten__()
    parts = {private.JAGGED_VALUES: values}
    for name in set(names) - {private.JAGGED_VALUES}:
        part = getattr(pattern, name)
        parts[name] = moved_parts.setdefault(id(part), part.to(values.device))
    found: torch.Tensor = pattern.__tensor_unflatten__(parts, details | {"requires_grad": False}, None, None)
    return found


def _in_layout_of(
    pattern: torch.Tensor, values: torch.Tensor, moved_parts: dict[int, torch.Tensor]
) -> torch.Tensor:
    """Return a stand-in's values in the layout of ``pattern``, outside autograd."""
    values = values.detach().clone()
    if pattern.layout is torch.jagged:
        return _jagged_like(pattern, values, moved_parts)
    if pattern.is_mkldnn:  # This layout has no float64, and means the same as the strided tensor.
        return values if values.dtype == torch.float64 else values.to_mkldnn()
    return _sparse_like(pattern, values)


def _is_strided_nested(tensor: torch.Tensor) -> bool:
    """Whether it is a nested tensor in the strided layout, as opposed to the jagged one.

    No autograd Function can return such a tensor, but torch's own conversions to and from it have gradients.
    """
    return tensor.is_nested and tensor.layout is torch.strided


def _into_layout(
    pattern: torch.Tensor, values: torch.Tensor, moved_parts: dict[int, torch.Tensor]
) -> torch.Tensor:
    """Return a stand-in's values in the layout of ``pattern``, so that gradients flow back to it."""
    if not _is_strided_nested(pattern):
        build = partial(_in_layout_of, pattern, moved_parts=moved_parts)
        return cast(torch.Tensor, _IntoLayout.apply(values, build))  # type: ignore[no-untyped-call]
    pieces = pattern.unbind()
    runs = values.reshape(-1).split([piece.numel() for piece in pieces])
    return torch.nested.as_nested_tensor(
        [run.view(piece.shape) for run, piece in zip(runs, pieces, strict=True)]
    )


def stand_in(tensor: torch.Tensor) -> torch.Tensor | None:
    """Return a strided copy on the host, or None if the tensor cannot be read."""
    array = host.read_as_array(tensor)
    return None if array is None else host.to_torch(array.copy())


def _stand_in_on(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    if (copy := stand_in(tensor)) is None:
        raise ValueError("a tensor cannot be read")
    return copy.to(device)


class _IntoLayout(torch.autograd.Function):
    """Converts a stand-in to a layout going forward, and its gradient to a stand-in going backward."""

    @staticmethod
    def forward(
        ctx: Any, values: torch.Tensor, build: Callable[[torch.Tensor], torch.Tensor]
    ) -> torch.Tensor:
        ctx.device = values.device
        return build(values)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor, None]:
        return _stand_in_on(grads[0], ctx.device), None


class _OutOfLayout(torch.autograd.Function):
    """Converts an output to a stand-in going forward, and its gradient to a layout going backward."""

    @staticmethod
    def forward(
        ctx: Any, output: torch.Tensor, build: Callable[[torch.Tensor], torch.Tensor]
    ) -> torch.Tensor:
        ctx.build = build
        return _stand_in_on(output, output.device)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor, None]:
        return ctx.build(grads[0]), None


@dataclass(frozen=True)
class CallOnStandIns:
    """Wraps an op so that it takes stand-ins in the slots of ``patterns``.

    What the op writes to the slots in ``written`` is copied back into their stand-ins.
    """

    func: Callable[..., Any]
    patterns: Mapping[str, torch.Tensor]
    written: tuple[str, ...]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        moved_parts: dict[int, torch.Tensor] = {}
        pairs: dict[str, tuple[torch.Tensor, torch.Tensor]] = {}

        def restore_layout(slot: str, leaf: Any) -> Any:
            if slot not in self.patterns:
                return leaf
            tensor = _into_layout(self.patterns[slot], leaf, moved_parts)
            pairs[slot] = leaf, tensor
            return tensor

        positional, keywords = nests.split_args_and_kwargs(
            nests.map_leaves(nests.by_name(args, kwargs), "", restore_layout)
        )
        result = self.func(*positional, **keywords)
        for slot in self.written:
            given, tensor = pairs[slot]
            given.copy_(_stand_in_on(tensor, given.device))
        return result


@dataclass(frozen=True)
class CallWithStandInGradients:
    """Wraps an op so that its backward pass takes stand-ins for the incoming gradients.

    ``gradients`` holds the original gradients, by the slot of the output that each belongs to.
    """

    func: Callable[..., Any]
    gradients: Mapping[str, torch.Tensor]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return nests.map_leaves(self.func(*args, **kwargs), "out", self._prepare_for_gradient)

    def _prepare_for_gradient(self, slot: str, output: Any) -> Any:
        if slot not in self.gradients:
            return output
        if _is_strided_nested(output):
            pieces = output.unbind()
            return pieces[0] if len(pieces) == 1 else torch.cat([piece.reshape(-1) for piece in pieces])
        pattern = output if output.layout is torch.jagged else self.gradients[slot]
        return _OutOfLayout.apply(output, partial(_in_layout_of, pattern, moved_parts={}))  # type: ignore[no-untyped-call]
