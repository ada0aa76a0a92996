"""Copy a cell. ``copy.deepcopy`` alone fails on some of MindSpore's own, and shares their compiled graphs."""

from __future__ import annotations

import copy
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import mindspore as ms

from pytest_msprobe.frameworks.mindspore.host import Tensor
from pytest_msprobe.frameworks.mindspore.private import native


def cells_in(root: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Unlike ``cells_and_names``, with every path to a shared cell."""
    yield path, root
    for name, child in root._cells.items():
        if child is not None:
            yield from cells_in(child, f"{path}.{name}" if path else name)


def own_parameters(cell: Any) -> dict[str, Tensor]:
    """One that is kept in a tuple is listed under a name that has the cell's path in it."""
    found = {**cell._params, **getattr(cell, "_buffers", {})}
    short = Counter(key.rpartition(".")[2] for key in found)
    return {
        name if short[name := key.rpartition(".")[2]] == 1 else key.replace(".", "_"): parameter
        for key, parameter in found.items()
        if isinstance(parameter, ms.Parameter)
    }


def _copied_or_shared(primitive: Any) -> Any:
    """Some, such as Dropout2D, cannot be built again from the arguments that they keep."""
    try:
        return copy.deepcopy(primitive)
    except TypeError:
        return primitive


def of_cell(cell: Any, replaced: Mapping[int, object]) -> Any:
    """``replaced`` holds what is to stand for some parameters and tensors, by their id()."""
    memo: dict[int, Any] = dict(replaced)
    for _, inner in cells_in(cell):
        shared = (v for v in vars(inner).values() if isinstance(v, native.MetaFuncGraph_ | ms.ops.Custom))
        memo |= {id(value): value for value in shared}
        for primitive in (*inner._primitives.values(), *vars(inner).values()):
            if isinstance(primitive, ms.ops.Primitive) and id(primitive) not in memo:
                memo[id(primitive)] = _copied_or_shared(primitive)
    new = copy.deepcopy(cell, memo)
    for _, inner in cells_in(new):
        vars(inner).update(_create_time=time.time_ns(), compile_cache=set(), phase_cache={})
    return new
