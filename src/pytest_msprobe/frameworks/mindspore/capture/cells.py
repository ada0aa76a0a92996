"""Name the cells and their parameters, and record what crosses their boundaries."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from mindspore import nn
from msgspec.structs import replace

from pytest_msprobe.errors import MsprobeError
from pytest_msprobe.frameworks import nests
from pytest_msprobe.frameworks.both import named_by
from pytest_msprobe.frameworks.mindspore import host
from pytest_msprobe.frameworks.mindspore.capture.recorder import Helds, Recorder
from pytest_msprobe.frameworks.mindspore.capture.results import CellResults
from pytest_msprobe.frameworks.mindspore.capture.values import Held
from pytest_msprobe.frameworks.mindspore.copies import cells_in, own_parameters
from pytest_msprobe.frameworks.mindspore.primitives import literals
from pytest_msprobe.trace.records import Origin, Scope


def is_optimizer(cell: object) -> bool:
    return any(kind.__name__ == "Optimizer" for kind in type(cell).__mro__)


@cache
def stock_attributes() -> frozenset[str]:
    return frozenset(vars(nn.Cell()))


def settings_of(cell: Any) -> dict[str, Any]:
    """The numbers and words that it was built with: the arguments of a cell that is recorded as one op."""
    found: dict[str, Any] = {}
    for key, value in vars(cell).items():
        if not key.startswith("_") and key not in stock_attributes():
            constant = host.is_floating(value) and value.param_info is None and value.size == 1
            value = float(f"{host.read(value).item():.7g}") if constant else value
            found |= {key: value} if type(value) in (bool, int, float, str) else {}
    return literals(found, native=False)


def cells_named_by(function: object, depth: int = 6) -> list[Any]:
    """Through the wrappers of ``jit`` and ``grad``, too."""
    if isinstance(function, nn.Cell):
        return [function]
    named = [leaf for item in named_by(function) for _, leaf in nests.leaves(item, "") if callable(leaf)]
    own = [item for item in named if _may_wrap(item, function)] if depth else []
    return list({id(cell): cell for item in own for cell in cells_named_by(item, depth - 1)}.values())


def _may_wrap(item: object, function: object) -> bool:
    """MindSpore's own functions name each other without end; only its closures hold the user's."""
    stock = str(getattr(item, "__module__", "")).startswith("mindspore") and not isinstance(item, nn.Cell)
    return item is not function and (not stock or bool(getattr(item, "__closure__", None)))


def roots(model: Any) -> dict[str, Any]:
    if model is None:
        return {}
    if isinstance(model, nn.Cell):
        return {"": model}
    if callable(model):
        found = [cell for cell in cells_named_by(model) if not is_optimizer(cell)]
        weighty = [cell for cell in found if next(cell.get_parameters(), None) is not None]
        return roots(weighty[0] if len(weighty) == 1 else weighty)
    models = list(
        model.values()
        if isinstance(model, Mapping)
        else model
        if isinstance(model, list | tuple)
        else [model]
    )
    for item in models:
        if not isinstance(item, nn.Cell):
            raise MsprobeError(
                "The model must be a Cell, a list or dict of them, or a function, not "
                f"{type(item).__name__}. To name a check, use name=."
            )
    if isinstance(model, Mapping):
        return {str(name): item for name, item in model.items()}
    kinds = [type(item).__name__ for item in models]
    return {kind + str(n) * (kinds.count(kind) > 1): models[n] for n, kind in enumerate(kinds)}


class CellTree:
    def __init__(self, model: object, recorder: Recorder) -> None:
        self._recorder = recorder
        self._values = recorder.values
        self.results = CellResults(recorder)
        self.on_learn: Callable[[str, Any], None] | None = None
        self._roots = list(roots(model).items())
        self._given = bool(self._roots)
        self.paths: dict[int, tuple[str, Any]] = {}
        self._boundaries: dict[int, tuple[str, str, Scope]] = {}
        self._refresh()

    def _refresh(self) -> None:
        """Cells and parameters may have been added or replaced since the last call of the model."""
        self.paths.clear()
        self._values.names.clear()
        for name, root in self._roots:
            self._learn(name, root)

    def _learn(self, name: str, root: Any) -> None:
        for path, cell in cells_in(root, name):
            if id(cell) in self.paths or is_optimizer(cell):
                continue
            self.paths[id(cell)] = path, cell
            self._recorder.builder.trace.modules[path] = type(cell).__name__
            if self.on_learn:
                self.on_learn(path, cell)
            for key, parameter in own_parameters(cell).items():
                origin: Origin = "parameter" if parameter.requires_grad else "buffer"
                entry = origin, f"{path}.{key}".lstrip("."), parameter
                self._values.names.setdefault(id(parameter.param_info), entry)

    def adopt(self, cell: Any) -> bool:
        """Whether it is part of a model. A loss is not, nor a cell that trains the model."""
        if id(cell) not in self.paths and not self._recorder.scopes and not is_optimizer(cell):
            inner = [part for _, part in cells_in(cell)]
            wraps = type(cell).__name__.startswith("_") or any(
                is_optimizer(p) or id(p) in self.paths for p in inner
            )
            if not wraps and not (self._given and next(cell.get_parameters(), None) is None):
                self._roots.append((type(cell).__name__, cell))
                self._learn(*self._roots[-1])
            elif not self._given:
                for child in cell.cells():
                    self.adopt(child)
        return id(cell) in self.paths

    def enter(self, cell: Any, outermost: bool) -> Scope:
        builder = self._recorder.builder
        lane = self._recorder.scope().lane
        if outermost and not lane and self._is_root(cell):
            self._refresh()
            builder.selection.next_model_call()
        path = self.paths[id(cell)][0]
        return Scope(path, builder.count("module", lane, path), builder.step, lane)

    def _is_root(self, cell: Any) -> bool:
        return any(root is cell for _, root in self._roots)

    def leave(self, cell: Any, scope: Scope, result: object, outermost: bool) -> Helds:
        """Record what a cell has returned to Python."""
        outermost = outermost and not scope.lane
        helds = self.results.leave_module(scope, result, outermost=outermost, root=self._is_root(cell))
        self._mark_boundary("output", scope, helds)
        return helds

    def wants(self, side: str, outermost: bool) -> bool:
        level = self._recorder.options.level
        wanted = (
            level == "module" and not outermost
            if side == "input"
            else outermost or level in ("module", "mix")
        )
        return wanted and self._recorder.builder.selection.in_step

    def record(self, side: str, scope: Scope, helds: Helds, outermost: bool) -> None:
        """Record what a cell is given, or what it returns inside a compiled graph."""
        recorder = self._recorder
        name = f"{scope.module}.{side}".lstrip(".")
        op = recorder.builder.trace.modules[scope.module]
        root = any(path == scope.module for path, _ in self._roots)
        if kind := self.results.kind_of(outermost=outermost and not scope.lane, root=root):
            recorder.observe(kind, name, op, scope, helds)
            if kind == "output":
                recorder.builder.selection.note_outputs(helds)
        self._mark_boundary(side, scope, helds)

    def _mark_boundary(self, side: str, scope: Scope, helds: Helds) -> None:
        recorder = self._recorder
        if recorder.options.level == "module":
            name = f"{scope.module}.{side}".lstrip(".")
            kind = recorder.builder.trace.modules[scope.module]
            for held in helds.values():
                self._boundaries.setdefault(held.value, (name, kind, scope))

    def gradient_arrived(self, value: int, held: Held) -> None:
        """At the module level, backward is judged where a gradient crosses into or out of a cell."""
        if boundary := self._boundaries.get(value):
            name, kind, scope = boundary
            scope = replace(scope, step=self._recorder.builder.step)
            self._recorder.observe("module", f"{name}.backward", kind, scope, {"grad": held}, "backward")

    def record_gradient(self, name: str, held: Held, *, parameter: bool = True) -> None:
        scope = Scope(name.rpartition(".")[0] * parameter, step=self._recorder.builder.step)
        self._recorder.observe("gradient", f"{name}.grad", "grad", scope, {"grad": held}, "backward")

    def record_state(self) -> None:
        """``set_data`` is no op, so every parameter that the run has used is read again."""
        values = self._values
        if self._recorder.builder.selection.in_step:
            for _, name, parameter in list(values.names.values()):
                if (
                    values.has_seen(name)
                    and values.find(held := values.read(parameter))
                    and name in values.changed
                ):
                    scope = Scope(name.rpartition(".")[0], step=self._recorder.builder.step)
                    self._recorder.observe("state", name, "state", scope, {"value": held})
        values.changed.clear()
