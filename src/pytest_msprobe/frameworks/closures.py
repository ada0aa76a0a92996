"""Copy a function along with the modules and tensors that it names."""

import inspect
from collections.abc import Callable
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

from pytest_msprobe.frameworks import nests


def with_copies(model: Any, moved: Callable[[Any], Any]) -> Any:
    """Return a copy of a model or function that refers to copies of its modules and tensors.

    ``moved`` copies a module or a tensor, and returns anything else as it is.
    """
    if isinstance(model, MethodType):
        return MethodType(model.__func__, moved(model.__self__))
    if isinstance(model, partial):
        args, kwargs = nests.map_leaves((model.args, model.keywords), "", lambda _, value: moved(value))
        return partial(with_copies(model.func, moved), *args, **kwargs)
    if not isinstance(model, FunctionType):
        return moved(model)
    used = {name: moved(value) for name, value in inspect.getclosurevars(model).globals.items()}
    cells = tuple(CellType(moved(cell.cell_contents)) for cell in model.__closure__ or ())
    defaults = tuple(map(moved, model.__defaults__ or ()))
    function = FunctionType(model.__code__, model.__globals__ | used, model.__name__, defaults, cells)
    function.__kwdefaults__ = model.__kwdefaults__
    return function
