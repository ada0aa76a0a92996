"""Patch attributes of classes and modules for a while, and run code right after a package is imported."""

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
    """One replaced attribute. ``original`` is ``_ABSENT`` if the owner had inherited it, or had none."""

    owner: Any
    name: str
    original: Any
    replacement: Any

    def apply(self) -> None:
        setattr(self.owner, self.name, self.replacement)

    def undo(self) -> bool:
        """Restore the attribute, and return whether the patch was still on.

        It is gone already if a monkeypatch has been undone beneath it.
        """
        if vars(self.owner).get(self.name) is not self.replacement:
            return False
        if self.original is _ABSENT:
            delattr(self.owner, self.name)
        else:
            setattr(self.owner, self.name, self.original)
        return True


class _Patches:
    """The list of the patches that are on in this process.

    Patches nest without it, since each remembers what it has replaced. It is there for ``lifted`` and
    ``original_function``. A compiler sees the classes of the whole process, so it must be shielded from the
    patches of every running check and monitor, in any thread, and none of those knows of the others.
    """

    def __init__(self) -> None:
        self.liftable: dict[_Patch, None] = {}  # in the order in which they were applied
        self.lifted: list[_Patch] = []  # those that ``lifted`` has undone for now
        self.lift_depth = 0  # how many ``lifted`` blocks are running, in all threads
        self.lock = threading.RLock()


_PATCHES = _Patches()


@contextmanager
def patched(owner: Any, name: str, replacement: Any, *, liftable: bool = True) -> Iterator[None]:
    """Replace an attribute during a block. Afterwards it is what it was, or inherited again if it was.

    A patch that has to work inside compiled code, or on the compiler itself, is not ``liftable``.
    """
    patch = _Patch(owner, name, vars(owner).get(name, _ABSENT), replacement)
    patch.apply()
    if liftable:
        _PATCHES.liftable[patch] = None
    try:
        yield
    finally:
        _PATCHES.liftable.pop(patch, None)
        patch.undo()


@contextmanager
def suspend_patches() -> Iterator[None]:
    """Take the patches off for a while, so that a compiler neither traces them nor guards against them."""
    with _PATCHES.lock:
        if not _PATCHES.lift_depth:
            _PATCHES.lifted = [patch for patch in reversed(list(_PATCHES.liftable)) if patch.undo()]
        _PATCHES.lift_depth += 1
    try:
        yield
    finally:
        with _PATCHES.lock:
            _PATCHES.lift_depth -= 1
            while _PATCHES.lifted and not _PATCHES.lift_depth:
                patch = _PATCHES.lifted.pop()
                untouched = vars(patch.owner).get(patch.name, _ABSENT) is patch.original
                if untouched and patch in _PATCHES.liftable:
                    patch.apply()


def original_function(function: Any) -> Any:
    """Return the original of a function or method that is one of our patches; any other as it is."""
    if isinstance(function, MethodType):
        inner = original_function(function.__func__)
        return function if inner is function.__func__ else MethodType(inner, function.__self__)
    for patch in list(_PATCHES.liftable):
        if patch.replacement is function and patch.original is not _ABSENT:
            return original_function(patch.original)
    return function


@contextmanager
def after_import(package: str, callback: Callable[[], None]) -> Iterator[None]:
    """Call ``callback`` as soon as the package has been imported, if that happens during the block."""

    def find_spec(name: str, *_: object) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name) if name == package else None
        if spec is not None and (loader := spec.loader) is not None:

            def exec_module(module: ModuleType) -> None:
                del loader.exec_module  # this uncovers the method of its class
                loader.exec_module(module)
                callback()

            vars(loader)["exec_module"] = exec_module
        return spec

    finder = SimpleNamespace(find_spec=find_spec)
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        with suppress(ValueError):
            sys.meta_path.remove(finder)
