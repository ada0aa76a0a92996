"""Set up one side of a comparison, on copies: the user's model and inputs stay as they were."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from pytest_msprobe.errors import MsprobeError
from pytest_msprobe.frameworks.protocol import Side
from pytest_msprobe.frameworks.torch import arguments, host, private


def _copied(model: nn.Module) -> nn.Module:
    # deepcopy refuses a tensor that has a history, such as the weight that weight_norm leaves behind.
    computed = {
        id(value): value.detach().clone()
        for module in model.modules()
        for value in vars(module).values()
        if isinstance(value, torch.Tensor) and not value.is_leaf
    }
    try:
        return copy.deepcopy(model, computed)
    except Exception as error:
        raise MsprobeError(
            f"compare() runs a copy of the {type(model).__name__}, and copy.deepcopy fails on it: {error}. "
            "Remove what cannot be copied, or use msprobe.shadow, which needs no copy."
        ) from None


def prepare(
    model: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], side: Side, backward: bool
) -> tuple[object, Callable[[], None]]:
    """The model to watch, and the step to run while it is watched."""
    dtype = getattr(torch, side.dtype) if side.dtype else None
    moved: dict[int, torch.Tensor] = {}

    def move(_: str, leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf if arguments.is_simple(leaf) or callable(leaf) else copy.deepcopy(leaf)
        if id(leaf) not in moved:
            floating = leaf.is_floating_point()
            moved[id(leaf)] = leaf.detach().to(side.device, dtype if floating else None, copy=True)
            moved[id(leaf)].requires_grad_(leaf.requires_grad or (backward and floating and not has_weights))
        return moved[id(leaf)]

    has_weights = isinstance(model, nn.Module) and any(p.requires_grad for p in model.parameters())
    if isinstance(model, nn.Module):
        model = _copied(model)
        for module in model.modules():  # Module.to leaves plain tensor attributes behind
            vars(module).update(
                {k: move("", v) for k, v in vars(module).items() if isinstance(v, torch.Tensor)}
            )
        for parameter in model.parameters():
            parameter.grad = None
        model = model.to(side.device)
        if dtype is not None:
            model._apply(lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor)
    new_args, new_kwargs = arguments.rebuild((list(args), dict(kwargs)), "", move)

    def step() -> None:
        result = model(*new_args, **new_kwargs)
        if backward:
            backpropagate(result)

    return model if isinstance(model, nn.Module) else None, step


def copied_arguments(
    args: Sequence[Any], kwargs: Mapping[str, Any], writes: bool
) -> tuple[list[Any], dict[str, Any]]:
    """With the strides, offsets and aliasing of the originals."""
    given = arguments.tensors_in([args, kwargs], "").values()
    originals = {id(tensor): tensor for tensor in given if host.is_strided(tensor)}
    copies = copy.deepcopy([tensor.detach() for tensor in originals.values()])
    made = {}
    for (key, old), new in zip(originals.items(), copies, strict=True):
        made[key] = new.requires_grad_(old.requires_grad)
        if old.requires_grad and writes and len(made) == 1:  # autograd forbids writing to a leaf
            made[key] = new.clone()
    new_args, new_kwargs = arguments.rebuild(
        [list(args), dict(kwargs)], "", lambda _, leaf: made.get(id(leaf), leaf)
    )
    return new_args, new_kwargs


def backpropagate(result: object) -> None:
    """From fixed random gradients: those of a plain sum vanish behind a softmax or a norm."""
    __tracebackhide__ = True
    with private.no_function_modes(), private.no_dispatch_modes():
        roots = [t for t in arguments.tensors_in(result, "out", objects=1).values() if t.requires_grad]
        random, grads = np.random.default_rng(0), []
        for root in roots:
            values = (
                random.standard_normal(tuple(root.shape), np.float32) if root.dim() else np.ones((), "f4")
            )
            grads.append(host.to_torch(values).to(root.device, root.dtype))
    if not roots:
        raise MsprobeError(
            "backward=True needs an output that has a gradient. Check for no_grad, detach and frozen weights."
        )
    torch.autograd.backward(roots, grads)
