"""Temporary patches."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FunctionType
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


def unguarded(func: Any) -> Callable[..., Any]:
    """A copy of one of torch's Python functions that runs its body instead of calling the mode again.

    ``redispatch_function`` does the same, but only in recent versions of torch.
    """
    func = inspect.unwrap(func)
    guards = dict.fromkeys(
        ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic"), _never
    )
    copy = FunctionType(
        func.__code__, func.__globals__ | guards, func.__name__, func.__defaults__, func.__closure__
    )
    copy.__kwdefaults__ = func.__kwdefaults__
    return copy


def _never(*_: object) -> bool:
    return False
