"""The module tree: who is running, what its tensors are called, and what it returns."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from msgspec.structs import replace
from torch import nn

from pytest_msprobe.errors import MsprobeError
from pytest_msprobe.frameworks import nests
from pytest_msprobe.frameworks.torch import host
from pytest_msprobe.frameworks.torch.capture import arguments
from pytest_msprobe.frameworks.torch.capture.reading import Reading
from pytest_msprobe.frameworks.torch.capture.recorder import Recorder
from pytest_msprobe.frameworks.torch.capture.results import TorchResults
from pytest_msprobe.trace.records import Origin, Scope


def _inner(module: nn.Module) -> nn.Module:
    """What compiles, checkpoints or replicates a module is a wrapper, which must not show in the paths."""
    children = module._modules
    for name in ("_orig_mod", "_checkpoint_wrapped_module"):
        if name in children and (child := children[name]) is not None:
            return _inner(child)
    return _inner(module.module) if isinstance(module, nn.parallel.DistributedDataParallel) else module


def _kind(module: nn.Module) -> str:
    if isinstance(module, torch.jit.ScriptModule):
        return str(module.original_name)
    kind = type(module)
    return kind.__bases__[-1].__name__ if kind.__bases__[0].__name__ == "FSDPModule" else kind.__name__


def roots(model: object) -> dict[str, nn.Module]:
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
    kinds = [_kind(_inner(item)) for item in models]
    return {
        kind + (str(n) if kinds.count(kind) > 1 else ""): item
        for n, (kind, item) in enumerate(zip(kinds, models, strict=True))
    }


def modules_in(model: object) -> Iterator[tuple[str, nn.Module]]:
    """Each once, under the path that reports give it."""
    todo = list(roots(model).items())[::-1]
    seen = set()
    while todo:
        path, module = todo.pop()
        if id(module := _inner(module)) not in seen:
            seen.add(id(module))
            yield path, module
            children = reversed(module._modules.items())
            todo += [(f"{path}.{name}".lstrip("."), child) for name, child in children if child is not None]


def _mesh(tensor: Any) -> object:
    return tensor.device_mesh.mesh.shape, tensor.placements


class ModuleTree:
    def __init__(self, model: object, recorder: Recorder) -> None:
        self._recorder = recorder
        self.results = TorchResults(recorder)
        self.on_learn: Callable[[str, nn.Module], None] | None = None
        self._roots: list[tuple[str, nn.Module]] = list(roots(model).items())
        self._given = bool(self._roots)
        self._paths: dict[int, tuple[str, nn.Module]] = {}
        self._boundaries: dict[int, list[tuple[str, str, Scope]]] = {}
        self._finals: dict[str, int] = {}
        self._by_path: dict[str, nn.Module] = {}
        self._shards: dict[str, torch.Tensor] = {}
        self._gathered: dict[int, tuple[str, torch.Tensor, torch.Tensor]] = {}
        self.refresh()

    @property
    def parallel(self) -> bool:
        """Whether the model is plainly spread over ranks."""
        replicated = nn.parallel.DistributedDataParallel
        return bool(self._shards) or any(isinstance(root, replicated) for _, root in self._roots)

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
        self._paths[id(module)] = (path, module)
        self._by_path[path] = module
        self._recorder.builder.trace.modules[path] = _kind(module)
        if self.on_learn:
            self.on_learn(path, module)
        prefix = f"{path}." if path else ""
        owned: Sequence[tuple[Origin, Mapping[str, Any]]] = (
            ("parameter", module._parameters),
            ("buffer", module._buffers),
        )
        for origin, tensors in owned:
            for name, tensor in tensors.items():
                if tensor is not None:
                    if self._recorder.distributed:
                        tensor = self._at_rest(prefix + name, tensor)
                    self._recorder.values.names.setdefault(id(tensor), (origin, prefix + name, tensor))
        for name, child in module._modules.items():
            if child is not None:
                self._learn(prefix + name, child)

    def _at_rest(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        """While a module runs, FSDP puts a gathered parameter in the place of its shard."""
        shard = self._shards.get(name)
        if shard is None or (host.is_distributed(tensor) and _mesh(tensor) == _mesh(shard)):
            if host.is_distributed(tensor):
                self._shards[name] = tensor
            return tensor
        self._gathered.setdefault(id(tensor), (name, shard, tensor))
        return shard

    def shard_of(self, tensor: torch.Tensor) -> tuple[str, torch.Tensor] | None:
        """The name and the shard of a parameter that FSDP has gathered."""
        if (
            not self._shards
            or id(tensor) in self._recorder.values.names
            or not isinstance(tensor, nn.Parameter)
        ):
            return None
        scopes = self._recorder.thread.scopes
        if id(tensor) not in self._gathered and scopes and (running := self._by_path.get(scopes[-1].module)):
            for name, parameter in running.named_parameters(scopes[-1].module):
                if parameter is tensor and name in self._shards:
                    self._at_rest(name, tensor)
        if id(tensor) not in self._gathered:
            self.refresh()
        found = self._gathered.get(id(tensor))
        return found[:2] if found else None

    def knows(self, module: nn.Module) -> bool:
        return id(_inner(module)) in self._paths

    def known(self) -> list[tuple[str, nn.Module]]:
        """Each module with its path."""
        return list(self._paths.values())

    def path_of(self, module: object) -> str | None:
        known = self._paths.get(id(module))
        return known[0] if known else None

    def _is_root(self, module: nn.Module) -> bool:
        return any(_inner(root) is module for _, root in self._roots)

    def enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Scope | None:
        """None for a module that is no part of a model, such as a loss."""
        recorder = self._recorder
        outermost = not self._recorder.thread.scopes
        if _inner(module) is not module:
            return None
        if not self.knows(module):
            if not outermost or (self._given and next(module.parameters(), None) is None):
                return None
            self._roots.append((_kind(module), module))
            self._learn(_kind(module), module)
        lane = recorder.lane()
        if outermost and not lane.endswith("backward") and self._is_root(module):
            self.refresh()
            recorder.builder.selection.next_model_call()
        path = self._paths[id(module)][0] if self.knows(module) else ""
        scope = Scope(path, recorder.builder.count("module", lane, path), recorder.builder.step, lane)
        self.results.enter_module(scope, module, args, kwargs)
        if recorder.options.level == "module" and not outermost and recorder.builder.selection.in_step:
            tensors = arguments.tensors_in(nests.by_name(args, kwargs), "")
            readings = {slot: recorder.values.look_up(t, trusting=True) for slot, t in tensors.items()}
            name = f"{path}.input".lstrip(".")
            recorder.observe("module", name, recorder.builder.trace.modules[path], scope, readings)
            self._mark_boundary(name, scope, readings)
        return scope

    def leave(self, module: nn.Module, scope: Scope, result: object) -> None:
        outermost = not self._recorder.thread.scopes and not scope.lane.endswith("backward")
        root = outermost and self._is_root(module)
        self._recorder.thread.leaving = scope
        readings = self.results.leave_module(scope, result, outermost=outermost, root=root)
        self._recorder.thread.leaving = None
        if self._recorder.options.level == "module":
            self._mark_boundary(f"{scope.module}.output".lstrip("."), scope, readings)

    def _mark_boundary(self, name: str, scope: Scope, readings: Mapping[str, Reading]) -> None:
        kind = self._recorder.builder.trace.modules[scope.module]
        for reading in readings.values():
            self._boundaries.setdefault(reading.value, []).append((name, kind, scope))

    def gradient_arrived(self, value: int, reading: Reading) -> None:
        """At the module level, backward is judged where a gradient crosses into or out of a module."""
        for name, kind, scope in self._boundaries.get(value, ())[:1]:
            scope = replace(scope, step=self._recorder.builder.step)
            self._recorder.observe("module", f"{name}.backward", kind, scope, {"grad": reading}, "backward")

    def record_gradients(self, only: Collection[int] | None = None) -> None:
        """Those changed after the backward pass, as by clipping. ``only`` holds the id() of parameters."""
        recorder = self._recorder
        for _, name, tensor in self._named():
            grad = tensor.grad if tensor.is_leaf and (only is None or id(tensor) in only) else None
            if grad is not None and recorder.values.was_changed(grad, in_place=True):
                reading = recorder.values.look_up(grad)
                if self._finals.get(name) != reading.value:
                    self._finals[name] = reading.value
                    self._record_final(f"{name}.grad.final", name, reading)

    def record_state(self) -> None:
        self.record_gradients()
        self._finals.clear()
        for _, name, tensor in self._named(refresh=False):
            if self._recorder.values.was_changed(tensor):
                self._record_final(name, name, self._recorder.values.look_up(tensor))

    def _named(self, *, refresh: bool = True) -> list[tuple[Origin, str, torch.Tensor]]:
        if not self._recorder.builder.selection.in_step:
            return []
        if refresh:
            self.refresh()
        return [known for known in self._recorder.values.names.values() if not nn.parameter.is_lazy(known[2])]

    def _record_final(self, title: str, name: str, reading: Reading) -> None:
        scope = Scope(name.rpartition(".")[0], step=self._recorder.builder.step)
        self._recorder.observe("state", title, "state", scope, {"value": reading})
