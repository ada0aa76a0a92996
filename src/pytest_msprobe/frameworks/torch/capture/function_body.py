"""Run the body of a torch function that would otherwise hand itself to the mode."""

import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any


def without_mode_check(func: Any) -> Callable[..., Any]:
    """Copy one of torch's Python functions, so that it runs its body instead of calling the mode again.

    ``redispatch_function`` does the same, but only in recent versions of torch.
    """
    func = inspect.unwrap(func)
    guards = dict.fromkeys(
        ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic"), _always_false
    )
    copy = FunctionType(
        func.__code__, func.__globals__ | guards, func.__name__, func.__defaults__, func.__closure__
    )
    copy.__kwdefaults__ = func.__kwdefaults__
    return copy


def _always_false(*_: object) -> bool:
    return False
