"""References for fused norms, matrix products, rotary embedding and transposition."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from pytest_msprobe.frameworks.torch.references.shared import at_least_float32, gradients


def npu_rms_norm(input: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, Tensor]:
    """Return the normalised input, and the reciprocal root mean square that the backward op needs."""
    x = at_least_float32(input)
    rstd = (_mean_square(x, gamma) + epsilon).rsqrt()
    return ((x * rstd).to(input.dtype) * gamma).to(input.dtype), rstd.detach()


def npu_rms_norm_backward(dy: Tensor, input: Tensor, gamma: Tensor, rstd: Tensor) -> tuple[Tensor, Tensor]:
    def forward(x: Tensor, weight: Tensor) -> Tensor:
        # The op is not given epsilon, so the value comes from ``rstd``, and only the derivative from ``x``.
        square = _mean_square(x, weight)
        return (x * (square - square.detach() + rstd**-2).rsqrt()).to(input.dtype) * weight

    dx, dgamma = gradients(forward, dy, at_least_float32(input), at_least_float32(gamma))
    return dx.to(input.dtype), dgamma


def _mean_square(x: Tensor, gamma: Tensor) -> Tensor:
    return x.square().mean(tuple(range(-gamma.dim(), 0)), keepdim=True)


def npu_layer_norm_eval(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    weight, bias = (None if part is None else part.reshape(normalized_shape) for part in (weight, bias))
    return F.layer_norm(input, normalized_shape, weight, bias, eps)


def npu_group_norm_silu(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, group: int, eps: float = 1e-5
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the SiLU of a group norm, and each group's mean and reciprocal standard deviation."""
    variance, mean = torch.var_mean(at_least_float32(input).reshape(len(input), group, -1), -1, correction=0)
    y = F.silu(torch.group_norm(input, group, weight, bias, eps))
    return y, mean.to(input.dtype), (variance + eps).rsqrt().to(input.dtype)


def npu_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return F.linear(input, weight, None if bias is None else bias.to(input.dtype))


def npu_linear_backward(grad: Tensor, input: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
    return gradients(npu_linear, grad, input, weight)


def matmul_backward(
    grad: Tensor, self: Tensor, other: Tensor, mask: Sequence[bool]
) -> tuple[Tensor | None, ...]:
    """Return the gradient of each factor that ``mask`` asks for, or None where its shape is unspecified."""
    batch = torch.broadcast_shapes(self.shape[:-2], other.shape[:-2])
    results = []
    for result, wanted in zip(gradients(torch.matmul, grad, self, other), mask, strict=True):
        # For a vector or a broadcast batch the kernel can return extra axes, which it leaves autograd to sum.
        is_specified = result.dim() == 2 or (result.dim() > 2 and result.shape[:-2] == batch)
        results.append(result if wanted and is_specified else None)
    return tuple(results)


def npu_rotary_mul(
    input: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str = "half", rotate: Tensor | None = None
) -> Tensor:
    """Apply a rotary position embedding, whose cosines are ``r1`` and whose sines are ``r2``."""
    if rotate is not None:
        turned = input @ rotate.detach().to(input.dtype)
    elif rotary_mode == "half":
        first, second = input.unflatten(-1, (2, -1)).unbind(-2)
        turned = torch.cat((-second, first), -1)
    elif rotary_mode == "interleave":
        turned = torch.stack((-input[..., 1::2], input[..., ::2]), -1).flatten(-2)
    else:
        raise NotImplementedError(f"rotary_mode={rotary_mode!r} is not modelled")
    return input * r1.to(input.dtype) + turned * r2.to(input.dtype)


def npu_rotary_mul_backward(
    grad: Tensor, input: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str = "half"
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    dx, dr1, dr2 = gradients(
        lambda x, cos, sin: npu_rotary_mul(x, cos, sin, rotary_mode), grad, input, r1, r2
    )
    if r1.requires_grad and r2.requires_grad:
        return dx, dr1.to(input.dtype), dr2.to(input.dtype)
    return dx, None, None  # The kernel allocates the last two, and may never write them.


def npu_confusion_transpose(
    input: Tensor, perm: Sequence[int], shape: Sequence[int], transpose_first: bool
) -> Tensor:
    """Permute and reshape the input, in the order that ``transpose_first`` says."""
    moved = input.permute(*perm).reshape(shape) if transpose_first else input.reshape(shape).permute(*perm)
    return moved.clone(memory_format=torch.contiguous_format)


def npu_confusion_transpose_backward(
    grad: Tensor, perm: Sequence[int], shape: Sequence[int], transpose_first: bool
) -> Tensor:
    """Return the gradient of ``npu_confusion_transpose``.

    ``shape`` is that of the forward input, and ``transpose_first`` is the opposite of the forward flag.
    """
    sizes = list(grad.shape)
    if transpose_first:
        for axis, size in zip(perm, grad.shape, strict=True):
            sizes[axis] = size
    return gradients(
        lambda x: npu_confusion_transpose(x, perm, sizes, not transpose_first), grad, grad.new_zeros(shape)
    )[0]
