"""Temporary patches."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder
from types import MethodType, ModuleType, SimpleNamespace
from typing import Any

_ABSENT = object()


@dataclass(eq=False)
class _Patch:
    owner: Any
    name: str
    original: Any
    replacement: Any

    def put_on(self) -> None:
        setattr(self.owner, self.name, self.replacement)

    def take_off(self) -> bool:
        """False if it is gone already, as when a monkeypatch has been undone beneath it."""
        if vars(self.owner).get(self.name) is not self.replacement:
            return False
        if self.original is _ABSENT:
            delattr(self.owner, self.name)
        else:
            setattr(self.owner, self.name, self.original)
        return True


class _Patches:
    """The patches that are on. They belong to the process, as the classes and modules that they change do."""

    def __init__(self) -> None:
        self.liftable: dict[_Patch, None] = {}
        self.lifted: list[_Patch] = []
        self.lifters = 0
        self.lock = threading.RLock()


_PATCHES = _Patches()


@contextmanager
def patched(owner: Any, name: str, replacement: Any, *, liftable: bool = True) -> Iterator[None]:
    """Afterwards the attribute is what it was, and inherited again if it was inherited.

    A patch that has to work inside compiled code, or on the compiler itself, is not ``liftable``.
    """
    patch = _Patch(owner, name, vars(owner).get(name, _ABSENT), replacement)
    patch.put_on()
    if liftable:
        _PATCHES.liftable[patch] = None
    try:
        yield
    finally:
        _PATCHES.liftable.pop(patch, None)
        patch.take_off()


@contextmanager
def lifted() -> Iterator[None]:
    """Take the patches off for a while, so that a compiler neither traces them nor guards against them."""
    with _PATCHES.lock:
        if not _PATCHES.lifters:
            _PATCHES.lifted = [patch for patch in reversed(list(_PATCHES.liftable)) if patch.take_off()]
        _PATCHES.lifters += 1
    try:
        yield
    finally:
        with _PATCHES.lock:
            _PATCHES.lifters -= 1
            while _PATCHES.lifted and not _PATCHES.lifters:
                patch = _PATCHES.lifted.pop()
                untouched = vars(patch.owner).get(patch.name, _ABSENT) is patch.original
                if untouched and patch in _PATCHES.liftable:
                    patch.put_on()


def unpatched(function: Any) -> Any:
    """What a patch stands in for, if the function or the method is one."""
    if isinstance(function, MethodType):
        inner = unpatched(function.__func__)
        return function if inner is function.__func__ else MethodType(inner, function.__self__)
    for patch in list(_PATCHES.liftable):
        if patch.replacement is function and patch.original is not _ABSENT:
            return unpatched(patch.original)
    return function


@contextmanager
def after_import(package: str, follow: Callable[[], None]) -> Iterator[None]:
    def find_spec(name: str, *_: object) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name) if name == package else None
        if spec is not None and (loader := spec.loader) is not None:

            def exec_module(module: ModuleType) -> None:
                del loader.exec_module
                loader.exec_module(module)
                follow()

            vars(loader)["exec_module"] = exec_module
        return spec

    sys.meta_path.insert(0, finder := SimpleNamespace(find_spec=find_spec))
    try:
        yield
    finally:
        with suppress(ValueError):
            sys.meta_path.remove(finder)
