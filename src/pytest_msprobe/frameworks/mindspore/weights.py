"""Carry weights and settings between MindSpore and another framework."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from pytest_msprobe.frameworks.mindspore import copies, host
from pytest_msprobe.frameworks.mindspore.capture.cells import roots
from pytest_msprobe.frameworks.mindspore.host import Tensor
from pytest_msprobe.frameworks.protocol import Weight
from pytest_msprobe.judge.run.port.dialects import is_statistic
from pytest_msprobe.trace.records import Array, numpy_dtype


def _cells(model: object) -> Iterator[tuple[str, Any]]:
    for prefix, root in roots(model).items():
        yield from copies.cells_in(root, prefix)


def _named(model: object) -> Iterator[tuple[str, Tensor, Any]]:
    for path, cell in _cells(model):
        yield from ((f"{path}.{key}".lstrip("."), p, cell) for key, p in copies.own_parameters(cell).items())


def weights(model: object) -> list[Weight]:
    tied: dict[int, tuple[Tensor, list[str], bool]] = {}
    for name, parameter, cell in _named(model):
        tracked = is_statistic(name) and not getattr(cell, "use_batch_statistics", None)
        tied.setdefault(id(parameter), (parameter, [], parameter.requires_grad or tracked))[1].append(name)
    return [Weight(tuple(names), np.array(host.read(p)), required) for p, names, required in tied.values()]


def load(model: object, arrays: Mapping[str, Array]) -> None:
    for name, parameter, _ in _named(model):
        if name in arrays:
            dtype = numpy_dtype(host.dtype_name(parameter.dtype))
            parameter.set_data(host.tensor(arrays[name].astype(dtype)))


def dropouts(model: object) -> dict[str, float]:
    return {
        path: 1 - cell.keep_prob if cell.p is None else cell.p
        for path, cell in _cells(model)
        if type(cell).__module__.startswith("mindspore")
        and "Dropout" in type(cell).__name__
        and hasattr(cell, "p")
    }


def training(model: object, mode: bool | None = None) -> bool | None:
    found = list(roots(model).values())
    before = bool(found[0].training) if found else None
    for root in found if mode not in (None, before) else ():
        root.set_train(mode)
    return before
