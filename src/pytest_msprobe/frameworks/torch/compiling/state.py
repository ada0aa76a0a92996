"""Find the tensors and the Python state that a function can reach, and put that state back for a while.

Compiled code reads more than its arguments, and writes more than its results. To run its eager form later, on
other tensors and with no lasting effect, every container on the way is set to what it held, and reset
afterwards.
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

from pytest_msprobe.frameworks.torch import private
from pytest_msprobe.frameworks.torch.capture import arguments
from pytest_msprobe.frameworks.torch.private import torch_compile
from pytest_msprobe.judge.call.replay import CannotReplay
from pytest_msprobe.judge.skips import Skip
from pytest_msprobe.trace.source import is_library

Items = list[tuple[Any, Any]]

# Objects from these packages hold nothing that a model computes with, and are not searched.
_SKIPPED_PACKAGES = (
    *("pytest", "_pytest", "pluggy", "pytest_msprobe", "logging", "threading", "weakref", "enum", "typing"),
    *torch_compile.PACKAGES,
    "torch.fx",
    "torch.utils.data",
)
_GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
# These attributes are left out of a tensor's path.
_UNNAMED = (*private.MODULE_TABLES, private.COMPILED_CHILD)
_OBJECT_DEPTH = 5  # how many plain objects in a row are looked into
_SMALL_ARRAY = 1 << 16  # a NumPy array up to this size is copied, in case it is written
_MISSING = object()


class _Container:
    """A container of values under keys, with the items that it held when it was found."""

    def __init__(self, owner: Any) -> None:
        self.owner = owner
        self.items = self.read()

    def read(self) -> Items:
        raise NotImplementedError

    def write(self, items: Items) -> None:
        raise NotImplementedError

    def set_to(self, items: Items) -> None:
        """Give the container these items, unless it holds the very same ones already."""
        now = self.read()
        if len(now) != len(items) or any(
            value is not other or (key is not own and not isinstance(key, int))
            for (key, value), (own, other) in zip(items, now, strict=True)
        ):
            self.write(items)


class _Dict(_Container):
    """The items of a dict."""

    def read(self) -> Items:
        return list(self.owner.items())

    def write(self, items: Items) -> None:
        """Write through the built-in base class, since a subclass's own methods may refuse."""
        kind: Any = next(
            base for base in type(self.owner).__mro__ if base.__module__ in ("builtins", "collections")
        )
        kind.clear(self.owner)
        for key, value in items:
            kind.__setitem__(self.owner, key, value)


class _Sequence(_Container):
    """The items of a list, a set or a deque."""

    def read(self) -> Items:
        return list(enumerate(self.owner))

    def write(self, items: Items) -> None:
        self.owner.clear()
        add = self.owner.update if isinstance(self.owner, set) else self.owner.extend
        add(value for _, value in items)


class _Attributes(_Container):
    """Some attributes of a class, a cell or an object with slots."""

    def __init__(self, owner: Any, names: tuple[str, ...]) -> None:
        self._names = names
        super().__init__(owner)

    def _read_raw_attribute(self, name: str) -> Any:
        if isinstance(self.owner, type):
            return vars(self.owner).get(name, _MISSING)
        try:
            return object.__getattribute__(self.owner, name)
        except (AttributeError, ValueError):
            return _MISSING

    def read(self) -> Items:
        return [(name, self._read_raw_attribute(name)) for name in self._names]

    def write(self, items: Items) -> None:
        kind: Any = type if isinstance(self.owner, type) else object
        for name, value in items:
            if self._read_raw_attribute(name) is value:
                continue
            if value is _MISSING:
                kind.__delattr__(self.owner, name)
            else:
                kind.__setattr__(self.owner, name, value)


class _Globals(_Container):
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


class _RefusingIterator:
    """Replaces an iterator that cannot be copied, so that a rerun takes nothing from it."""

    def __iter__(self) -> _RefusingIterator:
        return self

    def __next__(self) -> Any:
        raise CannotReplay(Skip.CONSUMES_ITERATOR)


class _DiscardingFile(io.StringIO):
    """Replaces a file in a rerun. It discards what is written, and cannot be read."""

    def write(self, data: Any) -> int:
        return len(data)

    def read(self, *_: Any) -> str:
        raise CannotReplay(Skip.READS_FILE)

    readline = read  # type: ignore[assignment]


class _InertHandle:
    """Replaces a check's handle in a rerun, and the functions that call one. It does nothing."""

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        pass

    save = step = save_step = start = stop = __call__


class ReachableState:
    """Everything that can be reached from a function and its arguments, as it is now.

    Tensors are not copied.
    """

    def __init__(self, given: dict[str, Any], code: dict[str, Any]) -> None:
        """``given`` holds the arguments by name, and ``code`` the function."""
        self.tensors: dict[str, torch.Tensor] = {}  # by their paths
        self.modules: list[nn.Module] = []
        self.optimizers: list[torch.optim.Optimizer] = []
        self.names: set[str] = set()  # the attributes and globals that the user's code names
        self.has_handle = False  # whether it reaches a check's handle, to save values or end steps with
        self._containers: list[_Container] = []
        # For each object whose state cannot be set, by its id(): a function that makes a replacement.
        self._copies: dict[int, Callable[[], Any]] = {}
        self._seen: dict[int, Any] = {}
        self._given = given
        # The path and the value of what is still to be visited, and how many plain objects lead to it.
        self._todo: deque[tuple[str, Any, int]] = deque()
        self._keep_container("", _Dict(given), 0)
        self._containers.append(_Dict(code))
        self._todo += [("", function, 0) for function in code.values()]
        while self._todo:
            self._visit(*self._todo.popleft())

    def _visit(self, path: str, value: Any, depth: int) -> None:
        """Take note of one value, and queue whatever it holds."""
        if id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, torch.Tensor):
            self._add_tensor(path, value)
        elif isinstance(value, dict):
            self._keep_container(path, _Dict(value), depth)
        elif isinstance(value, list | set | deque):
            self._keep_container(path, _Sequence(value), depth)
        elif isinstance(value, tuple):
            self._queue_items(path, list(enumerate(value)), depth)
        elif _is_handle(value):
            self.has_handle = True
            self._copies[id(value)] = _InertHandle
        elif isinstance(value, FunctionType):
            self._visit_function(value, depth)
        elif parts := _wrapped_by(value):
            self._todo += [(path, part, depth) for part in parts]
        elif isinstance(value, type):
            self._visit_class(value, depth)
        elif (copier := _make_state_copier(value)) is not None:
            self._copies[id(value)] = copier
        elif isinstance(value, nn.Module):
            self.modules.append(value)
            self._visit_object(path, value, 0)
        elif depth < _OBJECT_DEPTH and not isinstance(value, ModuleType) and not _is_skipped(type(value)):
            if isinstance(value, torch.optim.Optimizer):
                self.optimizers.append(value)
            self._visit_object(path, value, depth + 1)

    def _add_tensor(self, path: str, tensor: torch.Tensor) -> None:
        """Store a tensor under a path of its own. Bare numbers are kept for the positions of arguments."""
        while path in self.tensors or not path or (path.isdigit() and path not in self._given):
            path += "_"
        self.tensors[path] = tensor

    def _keep_container(self, path: str, container: _Container, depth: int) -> None:
        """Keep a container so that it can be restored, and queue its items."""
        self._containers.append(container)
        self._queue_items(path, container.items, depth)

    def _queue_items(self, path: str, items: Items, depth: int) -> None:
        for position, (key, value) in enumerate(items):
            if type(value) not in arguments.ATOMS and value is not _MISSING:
                self._todo.append((_extend_path(path, key, position), value, depth))

    def _visit_object(self, path: str, value: Any, depth: int) -> None:
        with suppress(AttributeError):
            self._visit(path, object.__getattribute__(value, "__dict__"), depth)
        if slots := _slot_names(type(value)):  # type: ignore[arg-type]
            self._keep_container(path, _Attributes(value, slots), depth)
        self._todo.append((path, type(value), depth))

    def _visit_class(self, kind: type, depth: int) -> None:
        if _is_users(kind):
            names = tuple(name for name in vars(kind) if name == "__call__" or not name.startswith("__"))
            self._keep_container(kind.__name__, _Attributes(kind, names), depth)
            self._todo += [("", base, depth) for base in kind.__bases__]

    def _visit_function(self, function: FunctionType, depth: int) -> None:
        """Visit a function's closure and, if it is the user's, its defaults and the globals that it names.

        A library's function may wrap one of the user's, so its closure is searched too.
        """
        code = function.__code__
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if id(cell) not in self._seen:
                self._seen[id(cell)] = cell
                self._visit_cell("" if is_library(code.co_filename) else name, cell, depth)
        if is_library(code.co_filename) or _is_skipped(function):
            return
        names = _names_in(code)
        self.names.update(names)
        self._visit_globals("", function.__globals__, names, depth)
        parts = (function.__defaults__, function.__kwdefaults__, vars(function))
        self._todo += [(code.co_name.strip("<>"), part, depth) for part in parts]

    def _visit_cell(self, name: str, cell: CellType, depth: int) -> None:
        self._containers.append(container := _Attributes(cell, ("cell_contents",)))
        self._todo.append((name, container.items[0][1], depth))

    def _visit_globals(self, path: str, space: dict[str, Any], names: tuple[str, ...], depth: int) -> None:
        """Visit the named variables of a Python module, and of the user's modules that it imports."""
        self._keep_container(path, _Globals(space, names), depth)
        if path:  # an imported module, as in settings.SCALE; its own imports are not followed
            return
        for name in names:
            if isinstance(module := space.get(name), ModuleType) and (
                _is_users(module) or module.__name__ == "pytest_msprobe"
            ):
                self._visit_globals(name, vars(module), names, depth)

    def contents(self, stand_ins: Mapping[int, Any]) -> list[Items]:
        """Return what each container held when it was found, with other tensors in place of the originals.

        ``stand_ins`` maps the id() of each original to its replacement.
        """
        replaced = {key: make() for key, make in self._copies.items()} | dict(stand_ins)
        return [
            [
                (replaced.get(id(key), key), _apply_replacements(value, replaced))
                for key, value in container.items
            ]
            for container in self._containers
        ]

    def current(self) -> list[Items]:
        """Return what each container holds now."""
        return [container.read() for container in self._containers]

    @contextmanager
    def holding(self, contents: list[Items]) -> Iterator[None]:
        """Put these contents in the containers. Whatever the block does to them is undone."""
        before = self.current()
        try:
            for container, items in zip(self._containers, contents, strict=True):
                container.set_to(items)
            yield
        finally:
            for container, items in zip(self._containers, before, strict=True):
                container.set_to(items)


def _wrapped_by(value: Any) -> tuple[Any, ...]:
    """Return the parts of a bound method, a partial or a descriptor, and nothing for any other value."""
    if isinstance(value, MethodType):
        return value.__self__, value.__func__
    if isinstance(value, partial):
        return value.func, value.args, value.keywords
    if isinstance(value, property):
        return (value.fget,)
    if isinstance(value, staticmethod | classmethod):
        return (value.__func__,)
    return ()


def _apply_replacements(value: Any, replaced: Mapping[int, Any]) -> Any:
    """Return the replacement for a value. A tuple or a partial is rebuilt around replaced items."""
    if id(value) in replaced:
        return replaced[id(value)]
    if isinstance(value, tuple):
        items = [_apply_replacements(item, replaced) for item in value]
        if any(new is not old for new, old in zip(items, value, strict=True)):
            return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    elif isinstance(value, partial) and (args := _apply_replacements(value.args, replaced)) is not value.args:
        return partial(
            value.func, *args, **{k: _apply_replacements(v, replaced) for k, v in value.keywords.items()}
        )
    return value


def _is_handle(value: Any) -> bool:
    """Whether the value is a check's handle, or one of the plugin's functions that save through one."""
    if isinstance(value, FunctionType | MethodType):
        home = value.__module__ or ""
        is_named = value.__name__ in ("save", "save_step")
    else:
        kind = value if isinstance(value, type) else type(value)
        home = kind.__module__
        is_named = hasattr(kind, "save") or hasattr(kind, "step")
    return is_named and home.startswith("pytest_msprobe.")


def _make_state_copier(value: Any) -> Callable[[], Any] | None:
    """For an object that changes as it is used, return a function that makes one in its present state.

    Returns None for any other object.
    """
    if isinstance(value, torch.Generator):
        return value.clone_state().clone_state
    if isinstance(value, _GENERATORS) and not isinstance(value, random.SystemRandom):
        return partial(copy.deepcopy, copy.deepcopy(value))
    if isinstance(value, np.ndarray) and value.size <= _SMALL_ARRAY:
        return value.copy().copy
    if isinstance(value, io.IOBase):
        return _DiscardingFile
    if hasattr(type(value), "__next__") and not _is_users(type(value)):
        if type(value).__module__ == "builtins" or type(value).__name__ == "count":
            with suppress(TypeError):
                return partial(copy.deepcopy, copy.deepcopy(value))
        return _RefusingIterator
    return None


def _extend_path(path: str, key: Any, position: int) -> str:
    """Extend a path by a key. A key that is no plain name may be a user's data, so its position is used."""
    if isinstance(key, str) and key in _UNNAMED:
        return path
    is_name = isinstance(key, str) and (key.isidentifier() or key.isdigit()) and len(key) <= 48
    part = key if is_name else position
    return f"{path}.{part}" if path else str(part)


def _is_skipped(code: type | FunctionType) -> bool:
    return _is_skipped_module(code.__module__ or "")


@lru_cache(maxsize=1024)
def _is_skipped_module(name: str) -> bool:
    return any(name == package or name.startswith(f"{package}.") for package in _SKIPPED_PACKAGES)


def _is_users(value: type | ModuleType) -> bool:
    """Whether a class or a Python module is the user's code, and not a library's."""
    if _is_skipped_module(value.__module__ if isinstance(value, type) else value.__name__):
        return False
    try:
        return not is_library(inspect.getfile(value))
    except (TypeError, OSError):  # it is built in, or its module has no file
        return isinstance(value, type) and any(isinstance(v, FunctionType) for v in vars(value).values())


@lru_cache(maxsize=1024)
def _slot_names(kind: type) -> tuple[str, ...]:
    """Return the names in the ``__slots__`` of a class and of its bases."""
    members = ((name, value) for base in kind.__mro__ for name, value in vars(base).items())
    if not any("__slots__" in vars(base) for base in kind.__mro__):
        return ()
    return tuple(name for name, value in members if inspect.ismemberdescriptor(value))


@lru_cache(maxsize=4096)
def _names_in(code: CodeType) -> tuple[str, ...]:
    """Return the globals and attributes that the code names, in its nested functions too."""
    inner = (name for item in code.co_consts if isinstance(item, CodeType) for name in _names_in(item))
    return tuple(dict.fromkeys((*code.co_names, *inner)))
