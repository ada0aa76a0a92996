"""Find where a traced graph parts from the code that it was traced from."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from pytest_msprobe.frameworks.torch import host
from pytest_msprobe.frameworks.torch.capture import arguments
from pytest_msprobe.frameworks.torch.capture.modes import WatchingMode
from pytest_msprobe.frameworks.torch.replay import dropout
from pytest_msprobe.tools.compiled import stages
from pytest_msprobe.tools.compiled.graph import Node
from pytest_msprobe.tools.compiled.program import Instance
from pytest_msprobe.trace.dtypes import canonical, eps_of

_Sketch = tuple[float, float]


def first_stranger(nodes: Sequence[Node], instance: Instance) -> Node | None:
    """The first call with a value that eager mode never has. Both run with dropout off."""
    known: dict[tuple[torch.dtype, int], set[_Sketch]] = {}

    def on_kernel(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = function(*args, **kwargs)
        for tensor in filter(_has_numbers, arguments.tensors_in([result, args, kwargs], "").values()):
            known.setdefault((tensor.dtype, tensor.numel()), set()).add(_sketch(tensor))
        return result

    def is_known(tensor: torch.Tensor) -> bool:
        (size, total) = _sketch(tensor)
        slack = min(32 * eps_of(canonical(tensor.dtype)), 1e-3)
        others = known.get((tensor.dtype, tensor.numel()), ())
        return any(math.hypot(size - a, total - b) <= slack * size for a, b in others)

    with stages.uncompiled(), dropout.switched_off(), WatchingMode(on_kernel):
        instance.run()
    drawn = set[Node]()
    for node in nodes:
        if node.random or drawn.intersection(node.sources):
            drawn.add(node)
        elif not node.view and not all(map(is_known, filter(_has_numbers, node.tensors.values()))):
            return node
    return None


def _has_numbers(tensor: torch.Tensor) -> bool:
    return host.is_ordinary(tensor) and not tensor.is_complex()


def _sketch(tensor: torch.Tensor) -> _Sketch:
    """The same in any layout."""
    numbers = tensor.detach().cpu().double().nan_to_num(0.0, 0.0, 0.0)
    return float(numbers.abs().sum()), float(numbers.sum())
