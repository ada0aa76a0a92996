"""Helpers that several references use."""

from collections.abc import Callable

import torch
from torch import Tensor


def gradients(forward: Callable[..., Tensor], grad: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
    """Return the gradient of ``forward(*inputs)`` for each input, whatever the caller's grad mode."""
    with torch.inference_mode(False), torch.enable_grad():
        # Each input is cloned, or a tensor that is passed twice would get the sum of both gradients, twice.
        leaves = [tensor.clone().requires_grad_() for tensor in inputs]
        create_graph = any(tensor.requires_grad for tensor in (grad, *inputs))
        return torch.autograd.grad(forward(*leaves), leaves, grad, create_graph=create_graph)


def at_least_float32(tensor: Tensor) -> Tensor:
    """Widen a half-precision tensor to float32, as kernels do for the statistics that they keep."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
