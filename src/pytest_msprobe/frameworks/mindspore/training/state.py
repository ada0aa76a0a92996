"""A model and its optimizers, as named tensors."""

from __future__ import annotations

import re
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import mindspore as ms
from mindspore import nn

from pytest_msprobe.frameworks import optimizers
from pytest_msprobe.frameworks.mindspore import environment, host
from pytest_msprobe.frameworks.mindspore.capture.cells import is_optimizer, roots, settings_of
from pytest_msprobe.frameworks.mindspore.copies import cells_in, own_parameters
from pytest_msprobe.frameworks.mindspore.host import Tensor
from pytest_msprobe.frameworks.mindspore.private import executor
from pytest_msprobe.frameworks.patches import patched
from pytest_msprobe.frameworks.protocol import Listener
from pytest_msprobe.trace.records import Array

# An optimizer keeps these among many switches that only say how it is run.
_MATHS = re.compile(
    "^(lr|learning_rate|beta|eps|rho|alpha|decay|weight_decay|momentum|dampening|centered|maximize|loss_scale)"
    "|nesterov|amsgrad"
)


def _groups(optimizer: Any) -> dict[int, int]:
    """The number of each parameter's group, by its id(). Those of ``nn`` list their settings by parameter."""
    found = {id(parameter): 0 for parameter in getattr(optimizer, "parameters", ())}
    for number, group in enumerate(getattr(optimizer, "param_groups", ())):
        found |= {id(parameter): number for parameter in group["params"]}
    return found


def _is_model(cell: Any) -> bool:
    """It can learn, and is no cell that trains a model."""
    cells = [inner for _, inner in cells_in(cell)]
    if any(map(is_optimizer, cells)):
        return False
    return any(parameter.requires_grad for inner in cells for parameter in own_parameters(inner).values())


class Trainee:
    def __init__(self, model: object, optimizer: object) -> None:
        self._roots = roots(model)
        self._optimizers = optimizers.by_name(optimizers.listed(optimizer), is_optimizer, "MindSpore")

    def _named(self) -> dict[int, tuple[str, Tensor]]:
        found: dict[int, tuple[str, Tensor]] = {}
        for prefix, root in self._roots.items():
            for path, cell in cells_in(root, prefix):
                for key, parameter in {} if is_optimizer(cell) else own_parameters(cell).items():
                    found.setdefault(id(parameter), (f"{path}.{key}".lstrip("."), parameter))
        return found

    def parameters(self) -> dict[str, Tensor]:
        updated = {id(p): p for optimizer in self._optimizers.values() for p in optimizer.parameters}
        named = self._named()
        found = {name: p for key, (name, p) in named.items() if key in updated or p.requires_grad}
        others = (p for key, p in updated.items() if key not in named)
        return found | {f"parameter{number}": parameter for number, parameter in enumerate(others)}

    def buffers(self) -> dict[str, Tensor]:
        learned = self.parameters()
        return {name: parameter for name, parameter in self._named().values() if name not in learned}

    def gradients(self) -> dict[str, Tensor]:
        return {}

    def _names(self, optimizer: Any) -> list[str]:
        names = {id(parameter): name for name, parameter in self.parameters().items()}
        return [names[id(parameter)] for parameter in optimizer.parameters]

    def state(self) -> dict[tuple[str, str], Tensor]:
        found: dict[tuple[str, str], Tensor] = {}
        for optimizer in self._optimizers.values():
            names = self._names(optimizer)
            own = {id(p) for p in optimizer.parameters}
            for key, value in vars(optimizer).items():
                if isinstance(value, ms.ParameterTuple) and len(value) == len(names):
                    pairs = zip(names, value, optimizer.parameters, strict=True)
                    found |= {
                        (name, key.lstrip("_")): moment
                        for name, moment, parameter in pairs
                        if id(moment) not in own and moment.shape == parameter.shape
                    }
        return found

    def settings(self) -> dict[str, dict[str, Any]]:
        return {name: self._settings(optimizer) for name, optimizer in self._optimizers.items()}

    def _now(self, optimizer: Any, value: Any) -> Any:
        """A setting for the coming update. It may be a schedule, or one for each parameter."""
        if isinstance(value, list | tuple | nn.CellList):
            return [self._now(optimizer, item) for item in value]
        if not isinstance(value, nn.Cell):
            return value
        try:
            rate = value(optimizer.global_step)
            return rate if self.read(rate) is not None else float(rate)
        except (IndexError, RuntimeError, ValueError):  # a list of rates has run out
            return None

    def _settings(self, optimizer: Any) -> dict[str, Any]:
        given = {key: getattr(optimizer, key, None) for key in ("learning_rate", "weight_decay")} | {
            f"{key} of group {number}" if number else key: value
            for number, group in enumerate(getattr(optimizer, "param_groups", ()))
            for key, value in group.items()
            if key != "params"
        }
        found = {key: optimizers.setting(self._now(optimizer, v), self.read) for key, v in given.items()}
        found = settings_of(optimizer) | found
        return {key: value for key, value in found.items() if value is not None and _MATHS.search(key)}

    @contextmanager
    def updates(self, before: Callable[[dict[str, Any]], None]) -> Iterator[None]:
        """Compiled code calls no ``__call__``, so its updates go unannounced."""
        own = {id(optimizer) for optimizer in self._optimizers.values()}

        def announcing(kind: Any) -> Callable[..., Any]:
            own_call = vars(kind).get("__call__")

            def on_call(cell: Any, /, *args: Any, **kwargs: Any) -> Any:
                __tracebackhide__ = True
                parent: Any = super(kind, cell)
                grads = args[0] if args else next(iter(kwargs.values()), ())
                if id(cell) in own and not environment.thread.aside and isinstance(grads, list | tuple):
                    with self.unseen():
                        pairs = zip(self._names(cell), grads, strict=False)
                        before({name: grad for name, grad in pairs if host.is_numeric(grad)})
                return (own_call.__get__(cell) if own_call else parent.__call__)(*args, **kwargs)

            return on_call

        with ExitStack() as stack:
            for kind in {type(optimizer) for optimizer in self._optimizers.values()}:
                stack.enter_context(patched(kind, "__call__", announcing(kind)))
            yield

    @contextmanager
    def listening(self, listener: Listener, *, only_named: bool) -> Iterator[None]:
        """Compiled code calls no ``__call__``, so its passes and updates go unannounced."""
        call = nn.Cell.__call__
        thread = threading.get_ident()
        adopts = not self._roots and not only_named
        inside_model: list[Any] = []
        inside_update: list[Any] = []

        def on_call(cell: Any, /, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            if inside_model or environment.thread.aside or threading.get_ident() != thread:
                return call(cell, *args, **kwargs)
            updates = is_optimizer(cell) and (not only_named or cell in self._optimizers.values())
            nested = bool(inside_update)
            if updates:
                self._announce(listener, cell, args[0] if args else next(iter(kwargs.values()), ()), nested)
            outermost = _is_model(cell)
            if outermost:
                if adopts and cell not in self._roots.values():
                    self._roots[optimizers.free_name(type(cell).__name__, self._roots)] = cell
                if executor.requires_grad() and not inside_update:
                    listener.before_pass()
            stack = inside_update if is_optimizer(cell) else inside_model if outermost else []
            stack.append(cell)
            try:
                result = call(cell, *args, **kwargs)
            finally:
                stack.pop()
            if updates and not nested:
                listener.after_update()
            return result

        with patched(nn.Cell, "__call__", on_call):
            yield

    def _announce(self, listener: Listener, optimizer: Any, grads: object, nested: bool) -> None:
        with self.unseen():
            name = optimizers.take_on(self._optimizers, optimizer, _groups)
            names = self._names(optimizer)
            numbers = _groups(optimizer)
            groups = {key: numbers[id(p)] for key, p in zip(names, optimizer.parameters, strict=True)}
            pairs = zip(names, grads if isinstance(grads, list | tuple) else (), strict=False)
            gradients = {key: grad for key, grad in pairs if host.is_numeric(grad)}
            listener.before_update(self, optimizers.Update(name, groups, gradients, nested))

    def has_other_optimizer(self, updated: Collection[str]) -> bool:
        waiting = {id(parameter) for name, parameter in self.parameters().items() if name not in updated}
        if not waiting:
            return False
        others = optimizers.alive(lambda kind: issubclass(kind, nn.Cell))
        return any(is_optimizer(other) and not waiting.isdisjoint(_groups(other)) for other in others)

    @contextmanager
    def unseen(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(setattr, environment.thread, "aside", environment.thread.aside)
            environment.thread.aside = True
            stack.callback(executor.set_enable_grad, executor.enable_grad())
            executor.set_enable_grad(False)
            yield

    def read(self, value: object) -> Array | None:
        return host.array(value)
