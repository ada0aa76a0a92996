"""The tensors and the Python state that a function can reach, and a way to put that state back for a while.

Compiled code reads more than its arguments, and writes more than its results. To run its eager form later, on
other tensors and with no lasting effect, every container on the way is set to what it held, and reset after.
"""

from __future__ import annotations

import copy
import inspect
import io
import random
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn

from pytest_msprobe.frameworks.torch.capture import arguments
from pytest_msprobe.judge.call.replay import NotRedone
from pytest_msprobe.trace.source import is_library

Items = list[tuple[Any, Any]]

# Their objects hold nothing that a model computes with.
_CLOSED = (
    *("pytest", "_pytest", "pluggy", "pytest_msprobe", "logging", "threading", "weakref", "enum", "typing"),
    *("torch._dynamo", "torch._inductor", "torch._ops", "torch._library", "torch.fx", "torch.utils.data"),
)
_DRAWING = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
_UNNAMED = ("_parameters", "_buffers", "_modules", "_orig_mod")  # they are no part of a tensor's path
_OBJECT_DEPTH = 5  # how many plain objects in a row are looked into
_SMALL_ARRAY = 1 << 16  # a NumPy array up to this size is copied, in case it is written
_MISSING = object()


class _Holder:
    """Something that holds values under keys, and what it held when it was found."""

    def __init__(self, owner: Any) -> None:
        self.owner = owner
        self.items = self.read()

    def read(self) -> Items:
        raise NotImplementedError

    def write(self, items: Items) -> None:
        raise NotImplementedError

    def set_to(self, items: Items) -> None:
        now = self.read()
        if len(now) != len(items) or any(
            value is not other or (key is not own and not isinstance(key, int))
            for (key, value), (own, other) in zip(items, now, strict=True)
        ):
            self.write(items)


class _Dict(_Holder):
    def read(self) -> Items:
        return list(self.owner.items())

    def write(self, items: Items) -> None:
        """Past a subclass's own methods, which may refuse."""
        kind: Any = next(
            base for base in type(self.owner).__mro__ if base.__module__ in ("builtins", "collections")
        )
        kind.clear(self.owner)
        for key, value in items:
            kind.__setitem__(self.owner, key, value)


class _Sequence(_Holder):
    def read(self) -> Items:
        return list(enumerate(self.owner))

    def write(self, items: Items) -> None:
        self.owner.clear()
        add = self.owner.update if isinstance(self.owner, set) else self.owner.extend
        add(value for _, value in items)


class _Attributes(_Holder):
    """Some attributes of a class, a cell or an object with slots."""

    def __init__(self, owner: Any, names: tuple[str, ...]) -> None:
        self._names = names
        super().__init__(owner)

    def _get(self, name: str) -> Any:
        if isinstance(self.owner, type):
            return vars(self.owner).get(name, _MISSING)
        try:
            return object.__getattribute__(self.owner, name)
        except (AttributeError, ValueError):
            return _MISSING

    def read(self) -> Items:
        return [(name, self._get(name)) for name in self._names]

    def write(self, items: Items) -> None:
        kind: Any = type if isinstance(self.owner, type) else object
        for name, value in items:
            if self._get(name) is value:
                continue
            if value is _MISSING:
                kind.__delattr__(self.owner, name)
            else:
                kind.__setattr__(self.owner, name, value)


class _Globals(_Holder):
    """Some variables of a module."""

    def __init__(self, owner: dict[str, Any], names: tuple[str, ...]) -> None:
        self._names = names
        super().__init__(owner)

    def read(self) -> Items:
        return [(name, self.owner.get(name, _MISSING)) for name in self._names]

    def write(self, items: Items) -> None:
        for name, value in items:
            if value is _MISSING:
                self.owner.pop(name, None)
            else:
                self.owner[name] = value


class _Spent:
    """Stands in for an iterator that cannot be copied, so that a second run takes nothing from it."""

    def __iter__(self) -> _Spent:
        return self

    def __next__(self) -> Any:
        raise NotRedone("it takes from an iterator, which cannot be turned back")


class _Discarding(io.StringIO):
    """Stands in for a file."""

    def write(self, data: Any) -> int:
        return len(data)

    def read(self, *_: Any) -> str:
        raise NotRedone("it reads from a file, which cannot be turned back")

    readline = read  # type: ignore[assignment]


class _Inert:
    """Stands in for a check's handle, and for the functions that call one."""

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        pass

    save = step = save_step = start = stop = __call__


class State:
    """All that can be reached from a function and its arguments, as it is now. Tensors are not copied."""

    def __init__(self, given: dict[str, Any], code: dict[str, Any]) -> None:
        """``given`` holds the arguments by name, and ``code`` the function."""
        self.tensors: dict[str, torch.Tensor] = {}  # by their paths
        self.modules: list[nn.Module] = []
        self.optimizers: list[torch.optim.Optimizer] = []
        self.names: set[str] = set()  # the attributes and globals that the user's code names
        self.has_handle = False  # of a check, to save values or end steps with
        self._holders: list[_Holder] = []
        self._copies: dict[int, Callable[[], Any]] = {}  # for objects whose state cannot be set
        self._seen: dict[int, Any] = {}
        self._given = given
        self._todo: deque[tuple[str, Any, int]] = deque()
        self._hold("", _Dict(given), 0)
        self._holders.append(_Dict(code))
        self._todo += [("", function, 0) for function in code.values()]
        while self._todo:
            self._visit(*self._todo.popleft())

    def _visit(self, path: str, value: Any, depth: int) -> None:
        if id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, torch.Tensor):
            # A bare number is the position of an argument.
            while path in self.tensors or not path or (path.isdigit() and path not in self._given):
                path += "_"
            self.tensors[path] = value
        elif isinstance(value, dict):
            self._hold(path, _Dict(value), depth)
        elif isinstance(value, list | set | deque):
            self._hold(path, _Sequence(value), depth)
        elif isinstance(value, tuple):
            self._follow(path, list(enumerate(value)), depth)
        elif _is_handle(value):
            self.has_handle = True
            self._copies[id(value)] = _Inert
        elif isinstance(value, FunctionType):
            self._visit_function(value, depth)
        elif isinstance(value, MethodType):
            self._todo += [(path, value.__self__, depth), (path, value.__func__, depth)]
        elif isinstance(value, partial):
            self._todo += [(path, part, depth) for part in (value.func, value.args, value.keywords)]
        elif isinstance(value, staticmethod | classmethod | property):
            self._todo.append((path, value.fget if isinstance(value, property) else value.__func__, depth))
        elif isinstance(value, type):
            self._visit_class(value, depth)
        elif (copier := _copier(value)) is not None:
            self._copies[id(value)] = copier
        elif isinstance(value, nn.Module):
            self.modules.append(value)
            self._visit_object(path, value, 0)
        elif depth < _OBJECT_DEPTH and not isinstance(value, ModuleType) and not _is_closed(type(value)):
            if isinstance(value, torch.optim.Optimizer):
                self.optimizers.append(value)
            self._visit_object(path, value, depth + 1)

    def _hold(self, path: str, holder: _Holder, depth: int) -> None:
        self._holders.append(holder)
        self._follow(path, holder.items, depth)

    def _follow(self, path: str, items: Items, depth: int) -> None:
        for position, (key, value) in enumerate(items):
            if type(value) not in arguments.ATOMS and value is not _MISSING:
                self._todo.append((_joined(path, key, position), value, depth))

    def _visit_object(self, path: str, value: Any, depth: int) -> None:
        with suppress(AttributeError):
            self._visit(path, object.__getattribute__(value, "__dict__"), depth)
        if slots := _slots(type(value)):  # type: ignore[arg-type]
            self._hold(path, _Attributes(value, slots), depth)
        self._todo.append((path, type(value), depth))

    def _visit_class(self, kind: type, depth: int) -> None:
        if _is_users(kind):
            names = tuple(name for name in vars(kind) if name == "__call__" or not name.startswith("__"))
            self._hold(kind.__name__, _Attributes(kind, names), depth)
            self._todo += [("", base, depth) for base in kind.__bases__]

    def _visit_function(self, function: FunctionType, depth: int) -> None:
        """A library's function may wrap the user's, but its globals are its own affair."""
        code = function.__code__
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if id(cell) not in self._seen:
                self._seen[id(cell)] = cell
                self._visit_cell("" if is_library(code.co_filename) else name, cell, depth)
        if is_library(code.co_filename) or _is_closed(function):
            return
        names = _names_in(code)
        self.names.update(names)
        self._visit_globals("", function.__globals__, names, depth)
        parts = (function.__defaults__, function.__kwdefaults__, vars(function))
        self._todo += [(code.co_name.strip("<>"), part, depth) for part in parts]

    def _visit_cell(self, name: str, cell: CellType, depth: int) -> None:
        self._holders.append(holder := _Attributes(cell, ("cell_contents",)))
        self._todo.append((name, holder.items[0][1], depth))

    def _visit_globals(self, path: str, space: dict[str, Any], names: tuple[str, ...], depth: int) -> None:
        self._hold(path, _Globals(space, names), depth)
        for name in names if not path else ():  # as in settings.SCALE
            if isinstance(module := space.get(name), ModuleType) and (
                _is_users(module) or module.__name__ == "pytest_msprobe"
            ):
                self._visit_globals(name, vars(module), names, depth)

    def contents(self, stand_ins: Mapping[int, Any]) -> list[Items]:
        """What each container held, with other tensors. ``stand_ins`` goes by the id() of the originals."""
        replaced = {key: make() for key, make in self._copies.items()} | dict(stand_ins)
        return [
            [(replaced.get(id(key), key), _replace(value, replaced)) for key, value in holder.items]
            for holder in self._holders
        ]

    def current(self) -> list[Items]:
        """What each container holds now."""
        return [holder.read() for holder in self._holders]

    @contextmanager
    def holding(self, contents: list[Items]) -> Iterator[None]:
        """Put these contents in the containers. Whatever the block does to them is undone."""
        before = self.current()
        try:
            for holder, items in zip(self._holders, contents, strict=True):
                holder.set_to(items)
            yield
        finally:
            for holder, items in zip(self._holders, before, strict=True):
                holder.set_to(items)


def _replace(value: Any, replaced: Mapping[int, Any]) -> Any:
    if id(value) in replaced:
        return replaced[id(value)]
    if isinstance(value, tuple):
        items = [_replace(item, replaced) for item in value]
        if any(new is not old for new, old in zip(items, value, strict=True)):
            return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    elif isinstance(value, partial) and (args := _replace(value.args, replaced)) is not value.args:
        return partial(value.func, *args, **{k: _replace(v, replaced) for k, v in value.keywords.items()})
    return value


def _is_handle(value: Any) -> bool:
    if isinstance(value, FunctionType | MethodType):
        home = value.__module__ or ""
        is_named = value.__name__ in ("save", "save_step")
    else:
        kind = value if isinstance(value, type) else type(value)
        home = kind.__module__
        is_named = hasattr(kind, "save") or hasattr(kind, "step")
    return is_named and home.startswith("pytest_msprobe.")


def _copier(value: Any) -> Callable[[], Any] | None:
    """For an object that changes as it is used: a function that gives one in the state that it has now."""
    if isinstance(value, torch.Generator):
        return value.clone_state().clone_state
    if isinstance(value, _DRAWING) and not isinstance(value, random.SystemRandom):
        return partial(copy.deepcopy, copy.deepcopy(value))
    if isinstance(value, np.ndarray) and value.size <= _SMALL_ARRAY:
        return value.copy().copy
    if isinstance(value, io.IOBase):
        return _Discarding
    if hasattr(type(value), "__next__") and not _is_users(type(value)):
        if type(value).__module__ == "builtins" or type(value).__name__ == "count":
            with suppress(TypeError):
                return partial(copy.deepcopy, copy.deepcopy(value))
        return _Spent
    return None


def _joined(path: str, key: Any, position: int) -> str:
    """A key that is no plain name may be a user's data, and stays out of the path."""
    if isinstance(key, str) and key in _UNNAMED:
        return path
    is_name = isinstance(key, str) and (key.isidentifier() or key.isdigit()) and len(key) <= 48
    part = key if is_name else position
    return f"{path}.{part}" if path else str(part)


def _is_closed(code: type | FunctionType) -> bool:
    return _is_closed_module(code.__module__ or "")


@lru_cache(maxsize=1024)
def _is_closed_module(name: str) -> bool:
    return any(name == closed or name.startswith(f"{closed}.") for closed in _CLOSED)


def _is_users(value: type | ModuleType) -> bool:
    if _is_closed_module(value.__module__ if isinstance(value, type) else value.__name__):
        return False
    try:
        return not is_library(inspect.getfile(value))
    except (TypeError, OSError):  # it is built in, or its module has no file
        return isinstance(value, type) and any(isinstance(v, FunctionType) for v in vars(value).values())


@lru_cache(maxsize=1024)
def _slots(kind: type) -> tuple[str, ...]:
    members = ((name, value) for base in kind.__mro__ for name, value in vars(base).items())
    if not any("__slots__" in vars(base) for base in kind.__mro__):
        return ()
    return tuple(name for name, value in members if inspect.ismemberdescriptor(value))


@lru_cache(maxsize=4096)
def _names_in(code: CodeType) -> tuple[str, ...]:
    inner = (name for item in code.co_consts if isinstance(item, CodeType) for name in _names_in(item))
    return tuple(dict.fromkeys((*code.co_names, *inner)))
