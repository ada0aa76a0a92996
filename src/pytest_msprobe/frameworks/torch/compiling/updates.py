"""Tell the plugin's optimizer hooks of an update inside compiled code, once that code has returned.

The hooks are off meanwhile, since Dynamo would trace them.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch.optim import Optimizer

from pytest_msprobe.frameworks.torch import arguments, private
from pytest_msprobe.frameworks.torch.compiling.intercept import optimizer_hooks
from pytest_msprobe.frameworks.torch.compiling.region import Region


@dataclass
class Before:
    """An optimizer before the call."""

    optimizer: Optimizer
    versions: list[int]
    gradients: dict[int, torch.Tensor | None]  # by the id() of their parameters
    copies: list[tuple[torch.Tensor, torch.Tensor]]  # of its tensors, until its first update


def _parameters(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _versions(optimizer: Optimizer) -> list[int]:
    return [parameter._version for parameter in _parameters(optimizer)]


class Updates:
    def __init__(self) -> None:
        self._updated = weakref.WeakSet[Optimizer]()

    def before(self, region: Region) -> list[Before]:
        found = []
        for optimizer in region.state.optimizers if region.may_step else ():
            parameters, copies = _parameters(optimizer), []
            if optimizer not in self._updated:  # a course of training starts from these
                state = arguments.tensors_in(list(optimizer.state.values()), "").values()
                copies = [(tensor, tensor.detach().clone()) for tensor in (*parameters, *state)]
            gradients = {id(parameter): parameter.grad for parameter in parameters}
            found.append(Before(optimizer, _versions(optimizer), gradients, copies))
        return found

    def announce(self, earlier: list[Before], gradients: Mapping[int, torch.Tensor]) -> None:
        """``gradients`` has those that the compiled code itself has computed."""
        for before in earlier:
            optimizer = before.optimizer
            if _versions(optimizer) == before.versions:
                continue
            self._updated.add(optimizer)
            with _as_before_the_update(before, gradients):
                for hook in optimizer_hooks("pre").values():
                    hook(optimizer, (optimizer,), {})
            for hook in optimizer_hooks("post").values():
                hook(optimizer, (optimizer,), {})


@contextmanager
def _as_before_the_update(before: Before, gradients: Mapping[int, torch.Tensor]) -> Iterator[None]:
    with private.no_function_modes(), private.no_dispatch_modes():
        now = [(parameter, parameter.grad) for parameter in _parameters(before.optimizer)]
        data = [(tensor, tensor.data) for tensor, _ in before.copies]
        for tensor, copy in before.copies:
            tensor.data = copy
        for parameter, _ in now:
            parameter.grad = gradients.get(id(parameter), before.gradients.get(id(parameter)))
    try:
        yield
    finally:
        with private.no_function_modes(), private.no_dispatch_modes():
            for tensor, own in data:
                tensor.data = own
            for parameter, gradient in now:
                parameter.grad = gradient
