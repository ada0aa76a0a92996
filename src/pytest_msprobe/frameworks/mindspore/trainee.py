"""A model and its optimizers, as named tensors."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import mindspore as ms
from mindspore import nn

from pytest_msprobe.frameworks import optimizers
from pytest_msprobe.frameworks.mindspore import environment, host
from pytest_msprobe.frameworks.mindspore.cells import is_optimizer, roots, settings_of
from pytest_msprobe.frameworks.mindspore.copies import cells_in, own_parameters
from pytest_msprobe.frameworks.mindspore.host import Tensor
from pytest_msprobe.frameworks.mindspore.private import executor
from pytest_msprobe.frameworks.patches import patched
from pytest_msprobe.trace.records import Array

# An optimizer keeps these among many switches that only say how it is run.
_MATHS = re.compile(
    "^(lr|learning_rate|beta|eps|rho|alpha|decay|weight_decay|momentum|dampening|centered|maximize|loss_scale)"
    "|nesterov|amsgrad"
)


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
            names, own = self._names(optimizer), {id(p) for p in optimizer.parameters}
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
    def unseen(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(setattr, environment.thread, "aside", environment.thread.aside)
            environment.thread.aside = True
            stack.callback(executor.set_enable_grad, executor.enable_grad())
            executor.set_enable_grad(False)
            yield

    def read(self, value: object) -> Array | None:
        return host.array(value)
