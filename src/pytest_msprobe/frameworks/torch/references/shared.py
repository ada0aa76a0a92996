"""What several references need."""

from collections.abc import Callable

import torch
from torch import Tensor


def gradients(forward: Callable[..., Tensor], grad: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
    """The gradient of `forward(*inputs)` for each input, whatever the caller's grad mode."""
    with torch.inference_mode(False), torch.enable_grad():
        # A node each, or a tensor that is passed twice would get the sum of both gradients, twice.
        nodes = [tensor.clone().requires_grad_() for tensor in inputs]
        graph = any(tensor.requires_grad for tensor in (grad, *inputs))
        return torch.autograd.grad(forward(*nodes), nodes, grad, create_graph=graph)


def at_least_single(tensor: Tensor) -> Tensor:
    """For the statistics that a kernel keeps in float32 even when its inputs are narrower."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
