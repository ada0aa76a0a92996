"""Temporary patches."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType, SimpleNamespace
from typing import Any

_ABSENT = object()


@contextmanager
def patched(owner: Any, name: str, replacement: Any) -> Iterator[None]:
    """Afterwards the attribute is what it was, and inherited again if it was inherited."""
    original = vars(owner).get(name, _ABSENT)
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        if vars(owner).get(name) is replacement:  # else a monkeypatch has been undone beneath us
            delattr(owner, name) if original is _ABSENT else setattr(owner, name, original)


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
