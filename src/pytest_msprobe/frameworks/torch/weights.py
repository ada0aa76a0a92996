"""Carry tensors and weights between torch and another framework."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np
import torch

from pytest_msprobe.frameworks.protocol import Weight
from pytest_msprobe.frameworks.torch import host
from pytest_msprobe.frameworks.torch.capture.modules import roots
from pytest_msprobe.judge.run.port.dialects import is_statistic
from pytest_msprobe.trace.records import Array


def array(value: object) -> Array | None:
    return host.read(value) if isinstance(value, torch.Tensor) else None


def tensor(array: Array) -> torch.Tensor:
    """MindSpore's indices are int32, which torch's losses and gathers refuse."""
    return host.to_torch(np.array(array, np.int64 if array.dtype == np.int32 else None, order="C"))


def _named(model: object) -> Iterator[tuple[str, torch.Tensor]]:
    for prefix, root in roots(model).items():
        yield from root.named_parameters(prefix, remove_duplicate=False)
        yield from root.named_buffers(prefix, remove_duplicate=False)


def weights(model: object) -> list[Weight]:
    tied: dict[torch.Tensor, list[str]] = {}
    for name, own in _named(model):
        tied.setdefault(own, []).append(name)
    saved = {
        name
        for prefix, root in roots(model).items()
        for name in root.state_dict(prefix=f"{prefix}." * bool(prefix))
    }
    found = []
    for own, names in tied.items():
        required = isinstance(own, torch.nn.Parameter) or is_statistic(names[0])
        found.append(Weight(tuple(names), np.array(host.read(own)), required, required or names[0] in saved))
    return found


def dropouts(model: object) -> dict[str, float]:
    return {
        path: module.p
        for prefix, root in roots(model).items()
        for path, module in root.named_modules(prefix=prefix)
        if isinstance(module, torch.nn.modules.dropout._DropoutNd)
    }


def load(model: object, arrays: Mapping[str, Array]) -> None:
    for name, own in _named(model):
        if name in arrays:
            own.detach().copy_(tensor(arrays[name]))


def training(model: object, mode: bool | None = None) -> bool | None:
    found = [] if callable(model) and not isinstance(model, torch.nn.Module) else list(roots(model).values())
    before = found[0].training if found else None
    for root in found if mode not in (None, before) else ():
        root.train(bool(mode))
    return before
