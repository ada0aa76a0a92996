"""A model and its optimizers, as named tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.optim import Optimizer

from pytest_msprobe.frameworks import optimizers
from pytest_msprobe.frameworks.torch import host, private
from pytest_msprobe.frameworks.torch.modules import modules_in
from pytest_msprobe.trace.records import Array

_VARIANTS = ("params", "param_names", "foreach", "fused", "capturable", "differentiable")  # not the maths


def innermost(optimizer: object) -> object:
    """Accelerate, Lightning and the like wrap the optimizer that does the work."""
    inner = getattr(optimizer, "optimizer", None)
    return innermost(inner) if isinstance(inner, Optimizer) and inner is not optimizer else optimizer


class Trainee:
    def __init__(self, model: object, optimizer: object) -> None:
        self._model = model
        self._optimizers: dict[str, Optimizer] = optimizers.by_name(
            map(innermost, optimizers.listed(optimizer)), lambda item: isinstance(item, Optimizer), "torch"
        )
        self._named("_parameters")  # a model that is none fails now

    def _named(self, kind: str) -> dict[int, tuple[str, torch.Tensor]]:
        found: dict[int, tuple[str, torch.Tensor]] = {}
        for path, module in modules_in(self._model):
            for name, tensor in getattr(module, kind).items():
                if tensor is not None and not torch.nn.parameter.is_lazy(tensor):
                    found.setdefault(id(tensor), (f"{path}.{name}".lstrip("."), tensor))
        return found

    def parameters(self) -> dict[str, torch.Tensor]:
        groups = (group for optimizer in self._optimizers.values() for group in optimizer.param_groups)
        updated = {id(tensor): tensor for group in groups for tensor in group["params"]}
        named = self._named("_parameters")
        found = {name: t for key, (name, t) in named.items() if key in updated or t.requires_grad}
        others = (t for key, t in updated.items() if key not in named and not torch.nn.parameter.is_lazy(t))
        return found | {f"parameter{number}": tensor for number, tensor in enumerate(others)}

    def buffers(self) -> dict[str, torch.Tensor]:
        return dict(self._named("_buffers").values())

    def gradients(self) -> dict[str, torch.Tensor]:
        return {name: t.grad for name, t in self.parameters().items() if t.grad is not None}

    def state(self) -> dict[tuple[str, str], torch.Tensor]:
        return {
            (name, str(key)): value
            for name, tensor in self.parameters().items()
            for optimizer in self._optimizers.values()
            for key, value in optimizer.state.get(tensor, {}).items()
            if isinstance(value, torch.Tensor)
        }

    def settings(self) -> dict[str, dict[str, Any]]:
        return {
            name: {
                f"{key} of group {number}" if number else key: plain
                for number, group in enumerate(optimizer.param_groups)
                for key, value in group.items()
                if key not in _VARIANTS and (plain := optimizers.setting(value, self.read)) is not None
            }
            for name, optimizer in self._optimizers.items()
        }

    @contextmanager
    def updates(self, before: Callable[[dict[str, Any]], None]) -> Iterator[None]:
        def hook(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            def announce() -> None:
                with self.unseen():
                    own = {id(tensor.grad) for group in optimizer.param_groups for tensor in group["params"]}
                    before({name: grad for name, grad in self.gradients().items() if id(grad) in own})

            def after_closure() -> Any:
                loss = closure()
                if not announced:  # LBFGS calls it again and again
                    announced.append(True)
                    announce()
                return loss

            closure: Any = kwargs.get("closure", args[1] if len(args) > 1 else None)
            announced: list[bool] = []
            if not callable(closure):
                announce()
                return None
            if "closure" in kwargs:
                return args, kwargs | {"closure": after_closure}
            return (args[0], after_closure, *args[2:]), kwargs

        with ExitStack() as stack:
            for optimizer in self._optimizers.values():
                stack.callback(optimizer.register_step_pre_hook(hook).remove)
            yield

    @contextmanager
    def unseen(self) -> Iterator[None]:
        with private.no_function_modes(), private.no_dispatch_modes(), torch.no_grad():
            yield

    def read(self, value: object) -> Array | None:
        return host.read(host.unwrapped(value)) if isinstance(value, torch.Tensor) else None
