"""Read a MindSpore model and its optimizers as named tensors, and hear of their passes and updates."""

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
from pytest_msprobe.frameworks.mindspore.capture.cells import is_optimizer, root_models_by_path, settings_of
from pytest_msprobe.frameworks.mindspore.copies import cells_in, own_parameters
from pytest_msprobe.frameworks.mindspore.host import Tensor
from pytest_msprobe.frameworks.mindspore.private import executor
from pytest_msprobe.frameworks.patches import patched
from pytest_msprobe.frameworks.protocol import UpdateListener
from pytest_msprobe.trace.records import Array

# The settings that change an optimizer's result. It keeps them among many that only say how it is run.
_NUMERICAL_SETTINGS = re.compile(
    "^(lr|learning_rate|beta|eps|rho|alpha|decay|weight_decay|momentum|dampening|centered|maximize|loss_scale)"
    "|nesterov|amsgrad"
)


def _group_numbers(optimizer: Any) -> dict[int, int]:
    """Return the number of each parameter's group, by the parameter's id().

    The optimizers of ``nn`` list their settings by parameter, so all of theirs are in group 0.
    """
    found = {id(parameter): 0 for parameter in getattr(optimizer, "parameters", ())}
    for number, group in enumerate(getattr(optimizer, "param_groups", ())):
        found |= {id(parameter): number for parameter in group["params"]}
    return found


def _first_argument(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Return the gradients that an optimizer is called with, by position or by keyword."""
    return args[0] if args else next(iter(kwargs.values()), ())


def _is_model(cell: Any) -> bool:
    """Whether a cell has weights to learn and, unlike ``TrainOneStepCell``, no optimizer inside."""
    cells = [inner for _, inner in cells_in(cell)]
    if any(map(is_optimizer, cells)):
        return False
    return any(parameter.requires_grad for inner in cells for parameter in own_parameters(inner).values())


class MindSporeTrainingState:
    """A MindSpore model and its optimizers. ``frameworks/protocol.py`` describes the methods."""

    def __init__(self, model: object, optimizer: object) -> None:
        self._roots = root_models_by_path(model)
        self._optimizers = optimizers.name_optimizers(
            optimizers.as_list(optimizer), is_optimizer, "MindSpore"
        )

    def _cell_parameters(self) -> dict[int, tuple[str, Tensor]]:
        """Return the model's parameters and buffers by id(), each with its first dotted name."""
        found: dict[int, tuple[str, Tensor]] = {}
        for prefix, root in self._roots.items():
            for path, cell in cells_in(root, prefix):
                if is_optimizer(cell):
                    continue
                for key, parameter in own_parameters(cell).items():
                    found.setdefault(id(parameter), (f"{path}.{key}".lstrip("."), parameter))
        return found

    def parameters(self) -> dict[str, Tensor]:
        updated = {id(p): p for optimizer in self._optimizers.values() for p in optimizer.parameters}
        named = self._cell_parameters()
        found = {name: p for key, (name, p) in named.items() if key in updated or p.requires_grad}
        others = (p for key, p in updated.items() if key not in named)
        return found | {f"parameter{number}": parameter for number, parameter in enumerate(others)}

    def buffers(self) -> dict[str, Tensor]:
        learned = self.parameters()
        return {
            name: parameter for name, parameter in self._cell_parameters().values() if name not in learned
        }

    def gradients(self) -> dict[str, Tensor]:
        return {}

    def _parameter_names(self, optimizer: Any) -> list[str]:
        """Return our names for an optimizer's parameters, in its own order."""
        names = {id(parameter): name for name, parameter in self.parameters().items()}
        return [names[id(parameter)] for parameter in optimizer.parameters]

    def state(self) -> dict[tuple[str, str], Tensor]:
        """Return the optimizers' moments, by the parameter's name and the moment's."""
        found: dict[tuple[str, str], Tensor] = {}
        for optimizer in self._optimizers.values():
            names = self._parameter_names(optimizer)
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
        return {
            name: self._read_optimizer_settings(optimizer) for name, optimizer in self._optimizers.items()
        }

    def _current_value(self, optimizer: Any, value: Any) -> Any:
        """Return a setting's value for the coming update. It may be a schedule, or a list of them."""
        if isinstance(value, list | tuple | nn.CellList):
            return [self._current_value(optimizer, item) for item in value]
        if not isinstance(value, nn.Cell):
            return value
        try:
            rate = value(optimizer.global_step)
            return rate if self.read(rate) is not None else float(rate)
        except (IndexError, RuntimeError, ValueError):  # a list of rates has run out
            return None

    def _read_optimizer_settings(self, optimizer: Any) -> dict[str, Any]:
        """Return the settings that change this optimizer's result, as JSON can hold them."""
        given = {key: getattr(optimizer, key, None) for key in ("learning_rate", "weight_decay")}
        for number, group in enumerate(getattr(optimizer, "param_groups", ())):
            for key, value in group.items():
                if key != "params":
                    given[f"{key} of group {number}" if number else key] = value
        found = {
            key: optimizers.json_setting(self._current_value(optimizer, v), self.read)
            for key, v in given.items()
        }
        found = settings_of(optimizer) | found
        return {
            key: value
            for key, value in found.items()
            if value is not None and _NUMERICAL_SETTINGS.search(key)
        }

    @contextmanager
    def updates(self, before: Callable[[dict[str, Any]], None]) -> Iterator[None]:
        """Call ``before`` with the gradients by name, whenever one of the optimizers is called.

        Compiled code calls no ``__call__``, so its updates go unannounced.
        """
        own = {id(optimizer) for optimizer in self._optimizers.values()}

        def make_announcing_call(kind: Any) -> Callable[..., Any]:
            """Make the ``__call__`` that stands in for that of this class of optimizers."""
            own_call = vars(kind).get("__call__")

            def on_call(cell: Any, /, *args: Any, **kwargs: Any) -> Any:
                __tracebackhide__ = True
                parent: Any = super(kind, cell)
                grads = _first_argument(args, kwargs)
                if id(cell) in own and not environment.thread.unrecorded and isinstance(grads, list | tuple):
                    with self.unseen():
                        pairs = zip(self._parameter_names(cell), grads, strict=False)
                        before({name: grad for name, grad in pairs if host.is_numeric(grad)})
                return (own_call.__get__(cell) if own_call else parent.__call__)(*args, **kwargs)

            return on_call

        with ExitStack() as stack:
            for kind in {type(optimizer) for optimizer in self._optimizers.values()}:
                stack.enter_context(patched(kind, "__call__", make_announcing_call(kind)))
            yield

    @contextmanager
    def listening(self, listener: UpdateListener, *, only_named: bool) -> Iterator[None]:
        """Tell the listener of each forward pass that needs gradients, and of each update.

        Compiled code calls no ``__call__``, so its passes and updates go unannounced.
        """
        call = nn.Cell.__call__
        thread = threading.get_ident()
        adopts = not self._roots and not only_named  # with no model given, follow each one that is called
        inside_model: list[Any] = []
        inside_update: list[Any] = []

        def on_call(cell: Any, /, *args: Any, **kwargs: Any) -> Any:
            """Announce an optimizer or an outermost model. The cells inside a model just run."""
            __tracebackhide__ = True
            if inside_model or environment.thread.unrecorded or threading.get_ident() != thread:
                return call(cell, *args, **kwargs)
            updates = is_optimizer(cell) and (not only_named or cell in self._optimizers.values())
            nested = bool(inside_update)
            if updates:
                self._announce_optimizer_step(listener, cell, _first_argument(args, kwargs), nested)
            outermost = _is_model(cell)
            if outermost:
                if adopts and cell not in self._roots.values():
                    self._roots[optimizers.free_name(type(cell).__name__, self._roots)] = cell
                if executor.requires_grad() and not inside_update:
                    listener.before_pass()
            stack = []
            if is_optimizer(cell):
                stack = inside_update
            elif outermost:
                stack = inside_model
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

    def _announce_optimizer_step(
        self, listener: UpdateListener, optimizer: Any, grads: object, nested: bool
    ) -> None:
        """Tell the listener that an optimizer is about to step. ``nested`` says that it is inside another."""
        with self.unseen():
            name = optimizers.register_optimizer(self._optimizers, optimizer, _group_numbers)
            names = self._parameter_names(optimizer)
            numbers = _group_numbers(optimizer)
            groups = {key: numbers[id(p)] for key, p in zip(names, optimizer.parameters, strict=True)}
            pairs = zip(names, grads if isinstance(grads, list | tuple) else (), strict=False)
            gradients = {key: grad for key, grad in pairs if host.is_numeric(grad)}
            listener.before_update(self, optimizers.Update(name, groups, gradients, nested))

    def has_other_optimizer(self, updated: Collection[str]) -> bool:
        waiting = {id(parameter) for name, parameter in self.parameters().items() if name not in updated}
        if not waiting:
            return False
        others = optimizers.find_on_heap(lambda kind: issubclass(kind, nn.Cell))
        return any(is_optimizer(other) and not waiting.isdisjoint(_group_numbers(other)) for other in others)

    @contextmanager
    def unseen(self) -> Iterator[None]:
        """Run the block without gradients, and unseen by any recorder."""
        with ExitStack() as stack:
            stack.callback(setattr, environment.thread, "unrecorded", environment.thread.unrecorded)
            environment.thread.unrecorded = True
            stack.callback(executor.set_enable_grad, executor.enable_grad())
            executor.set_enable_grad(False)
            yield

    def read(self, value: object) -> Array | None:
        return host.array(value)
