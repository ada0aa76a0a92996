"""The module tree: who is running, what its tensors are called, and what it returns."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from msgspec.structs import replace
from torch import nn

from pytest_msprobe.errors import MsprobeError
from pytest_msprobe.frameworks.torch import arguments
from pytest_msprobe.frameworks.torch.reading import Reading
from pytest_msprobe.frameworks.torch.recorder import Recorder
from pytest_msprobe.trace.records import Origin, Scope


def _inner(module: nn.Module) -> nn.Module:
    """A compiled module is a wrapper, which must not show in the paths."""
    inner = module._modules["_orig_mod"] if "_orig_mod" in module._modules else None  # noqa: SIM401
    return module if inner is None else inner


def _roots(model: object) -> dict[str, nn.Module]:
    if model is None:
        return {}
    if isinstance(model, nn.Module):
        return {"": model}
    models: list[Any] = list(
        model.values()
        if isinstance(model, Mapping)
        else model
        if isinstance(model, list | tuple)
        else [model]
    )
    for item in models:
        if not isinstance(item, nn.Module):
            raise MsprobeError(
                f"The model must be a torch.nn.Module, or a list or dict of them, not {type(item).__name__}. "
                "To watch plain functions, pass no model; to name a check, use name=."
            )
    if isinstance(model, Mapping):
        return {str(name): item for name, item in model.items()}
    kinds = [type(_inner(item)).__name__ for item in models]
    return {
        kind + (str(n) if kinds.count(kind) > 1 else ""): item
        for n, (kind, item) in enumerate(zip(kinds, models, strict=True))
    }


class ModuleTree:
    def __init__(self, model: object, recorder: Recorder) -> None:
        self._recorder = recorder
        self._roots: list[tuple[str, nn.Module]] = list(_roots(model).items())
        self._given = bool(self._roots)
        self._paths: dict[int, tuple[str, nn.Module]] = {}
        self._boundaries: dict[int, list[tuple[str, str, Scope]]] = {}
        self.refresh()

    def refresh(self) -> None:
        """Modules and tensors may have been added or replaced since the last call of the model."""
        self._paths.clear()
        self._recorder.values.names.clear()
        for name, root in self._roots:
            self._learn(name, root)

    def _learn(self, path: str, module: nn.Module) -> None:
        module = _inner(module)
        if id(module) in self._paths:
            return
        self._paths[id(module)] = path, module
        scripted = isinstance(module, torch.jit.ScriptModule)
        self._recorder.builder.trace.modules[path] = (
            str(module.original_name) if scripted else type(module).__name__
        )
        prefix = f"{path}." if path else ""
        owned: Sequence[tuple[Origin, Mapping[str, Any]]] = (
            ("parameter", module._parameters),
            ("buffer", module._buffers),
        )
        for origin, tensors in owned:
            for name, tensor in tensors.items():
                if tensor is not None:
                    self._recorder.values.names.setdefault(id(tensor), (origin, prefix + name, tensor))
        for name, child in module._modules.items():
            if child is not None:
                self._learn(prefix + name, child)

    def knows(self, module: nn.Module) -> bool:
        return id(_inner(module)) in self._paths

    def enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Scope | None:
        """None for a module that is no part of a model, such as a loss."""
        recorder, outermost = self._recorder, not self._recorder.thread.scopes
        if _inner(module) is not module:
            return None
        if not self.knows(module):
            if not outermost or (self._given and next(module.parameters(), None) is None):
                return None
            self._roots.append((type(module).__name__, module))
            self._learn(type(module).__name__, module)
        lane = recorder.lane()
        if (
            outermost
            and not lane.endswith("backward")
            and any(_inner(root) is module for _, root in self._roots)
        ):
            self.refresh()
            recorder.builder.selection.next_model_call()
        path = self._paths[id(module)][0] if self.knows(module) else ""
        scope = Scope(path, recorder.builder.count("module", lane, path), recorder.builder.step, lane)
        if recorder.options.level == "module" and not outermost:
            self._record(
                "input", scope, arguments.tensors_in(arguments.by_name(args, kwargs), ""), outermost=False
            )
        return scope

    def leave(self, scope: Scope, result: object) -> None:
        outermost = not self._recorder.thread.scopes and not scope.lane.endswith("backward")
        if outermost or self._recorder.options.level in ("module", "mix"):
            self._record(
                "output",
                scope,
                arguments.tensors_in(result, "out", objects=3 * outermost),
                outermost=outermost,
            )

    def _record(
        self, side: str, scope: Scope, tensors: Mapping[str, torch.Tensor], *, outermost: bool
    ) -> None:
        recorder = self._recorder
        if not recorder.builder.selection.in_step:
            return
        readings = {slot: recorder.values.look_up(tensor, trusting=True) for slot, tensor in tensors.items()}
        name, kind = f"{scope.module}.{side}".lstrip("."), recorder.builder.trace.modules[scope.module]
        recorder.observe("output" if outermost else "module", name, kind, scope, readings)
        if recorder.options.level == "module":
            for reading in readings.values():
                self._boundaries.setdefault(reading.value, []).append((name, kind, scope))

    def gradient_arrived(self, value: int, reading: Reading) -> None:
        """At the module level, backward is judged where a gradient crosses into or out of a module."""
        for name, kind, scope in self._boundaries.get(value, ())[:1]:
            scope = replace(scope, step=self._recorder.builder.step)
            self._recorder.observe("module", f"{name}.backward", kind, scope, {"grad": reading}, "backward")

    def record_state(self) -> None:
        recorder = self._recorder
        if not recorder.builder.selection.in_step:
            return
        self.refresh()
        for _, name, tensor in list(recorder.values.names.values()):
            if nn.parameter.is_lazy(tensor):
                continue
            scope = Scope(name.rpartition(".")[0], step=recorder.builder.step)
            grad = tensor.grad if tensor.is_leaf else None
            if grad is not None and recorder.values.was_changed(grad, in_place=True):  # as by clipping
                recorder.observe(
                    "state", f"{name}.grad.final", "state", scope, {"value": recorder.values.look_up(grad)}
                )
            if recorder.values.was_changed(tensor):
                recorder.observe("state", name, "state", scope, {"value": recorder.values.look_up(tensor)})
