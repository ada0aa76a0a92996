"""A process that has both frameworks: tell whose an object is, or else watch both."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import replace
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

from pytest_msprobe.frameworks import nests
from pytest_msprobe.frameworks.cotangents import Cotangents, Returned
from pytest_msprobe.frameworks.protocol import Framework, Recorder, Sink, Surroundings
from pytest_msprobe.trace.builder import Builder

OWNERS = ("torch", "mindspore")


def named_by(function: object) -> list[object]:
    """The object of a method, the arguments of a partial, and the variables that a function reads."""
    if isinstance(function, MethodType):
        return [function.__self__, function.__func__]
    if isinstance(function, partial):
        return [function.func, *function.args, *function.keywords.values()]
    if isinstance(function, FunctionType):
        with suppress(ValueError):  # a variable that has no value yet
            variables = inspect.getclosurevars(function)
            return [*variables.nonlocals.values(), *variables.globals.values()]
    return []


def owner_of(subject: object, depth: int = 3) -> str | None:
    """What a function takes or names decides only if it all belongs to one framework."""
    for _, leaf in nests.leaves(subject, ""):
        homes = [kind.__module__ for kind in (leaf if isinstance(leaf, type) else type(leaf)).__mro__]
        if isinstance(leaf, ModuleType | FunctionType):
            homes.append(leaf.__name__ if isinstance(leaf, ModuleType) else leaf.__module__ or "")
        if owner := next((name for home in homes if (name := home.partition(".")[0]) in OWNERS), None):
            return owner
        named = [item for item in named_by(leaf) if not isinstance(item, dict | list)] if depth else []
        if len(owners := {owner_of(item, depth - 1) for item in named} - {None}) == 1:
            return owners.pop()
    return None


class Both:
    """For what belongs to neither. Ranks and the like are torch's."""

    def __init__(self, torch: Framework, mindspore: Framework) -> None:
        self._torch = torch
        self._mindspore = mindspore

    def __getattr__(self, name: str) -> Any:
        return getattr(self._torch, name)

    def recorder(self, model: object, builder: Builder, sink: Sink, around: Surroundings) -> _Recorders:
        def own(name: str) -> Surroundings:
            custom = [op for op in around.custom if owner_of(getattr(op.owner, op.name)) in (name, None)]
            return replace(around, custom=custom)

        return _Recorders(
            self._torch.recorder(None if callable(model) else model, builder, sink, own("torch")),
            self._mindspore.recorder(model, builder, sink, own("mindspore")),
            builder,
        )

    def unavailable(self, device: str) -> str | None:
        return self._mindspore.unavailable(device) and self._torch.unavailable(device)

    def is_device(self, name: str) -> bool:
        return self._torch.is_device(name) or self._mindspore.is_device(name)

    def on(self, device: str) -> AbstractContextManager[None]:
        return nullcontext() if self._mindspore.unavailable(device) else self._mindspore.on(device)


class _Recorders:
    def __init__(self, torch: Recorder, mindspore: Recorder, builder: Builder) -> None:
        self._torch = torch
        self._mindspore = mindspore
        self._builder = builder
        self._undo = ExitStack()

    def start(self) -> None:
        with ExitStack() as stack:
            for recorder in (self._torch, self._mindspore):
                recorder.start()
                stack.callback(recorder.stop)
            self._undo = stack.pop_all()

    def stop(self) -> None:
        self._undo.close()

    def finish(self) -> None:
        self._torch.finish()
        self._mindspore.finish()

    def unverified_code(self) -> list[Any]:
        return list(getattr(self._torch, "unverified_code", list)())

    def end_step(self) -> None:
        self._torch.end_step()
        self._mindspore.end_step()

    def save(self, value: object, name: str) -> None:
        __tracebackhide__ = True
        leaves = [leaf for _, leaf in nests.leaves(value, "", objects=2)]
        owner = owner_of(leaves) or ("mindspore" if "mindspore" in self._builder.trace.environment else "")
        (self._mindspore if owner == "mindspore" else self._torch).save(value, name)

    def run(self, function: Callable[..., Any], args: Any, kwargs: Mapping[str, Any]) -> Returned:
        __tracebackhide__ = True
        return self._torch.run(function, args, kwargs)

    def call(
        self, op: Callable[..., Any], args: Any, kwargs: Mapping[str, Any], cotangents: Cotangents
    ) -> None:
        self._torch.call(op, args, kwargs, cotangents)
