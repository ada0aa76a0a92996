"""Find where a traced graph first differs from the code that it was traced from."""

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
from pytest_msprobe.tools.compiled.graph import GraphNode
from pytest_msprobe.tools.compiled.program import ProgramCopy
from pytest_msprobe.trace.dtypes import canonical_dtype, eps_of

_Sums = tuple[float, float]


def first_divergent_call(nodes: Sequence[GraphNode], instance: ProgramCopy) -> GraphNode | None:
    """Return the graph's first call whose value never occurs when the code runs in eager mode.

    Both run with dropout off. Tensors are compared by their sums, since the two runs need not line up op by
    op.
    """
    known: dict[tuple[torch.dtype, int], set[_Sums]] = {}

    def on_kernel(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = function(*args, **kwargs)
        for tensor in filter(_has_numbers, arguments.tensors_in([result, args, kwargs], "").values()):
            known.setdefault((tensor.dtype, tensor.numel()), set()).add(_absolute_and_plain_sums(tensor))
        return result

    def is_known(tensor: torch.Tensor) -> bool:
        size, total = _absolute_and_plain_sums(tensor)
        tolerance = min(32 * eps_of(canonical_dtype(tensor.dtype)), 1e-3)
        others = known.get((tensor.dtype, tensor.numel()), ())
        return any(math.hypot(size - a, total - b) <= tolerance * size for a, b in others)

    with stages.force_eager_mode(), dropout.dropout_switched_off(), WatchingMode(on_kernel):
        instance.run()
    drawn: set[GraphNode] = set()  # the calls that depend on random numbers, which cannot be compared
    for node in nodes:
        if node.random or drawn.intersection(node.sources):
            drawn.add(node)
        elif not node.view and not all(map(is_known, filter(_has_numbers, node.tensors.values()))):
            return node
    return None


def _has_numbers(tensor: torch.Tensor) -> bool:
    return host.is_ordinary(tensor) and not tensor.is_complex()


def _absolute_and_plain_sums(tensor: torch.Tensor) -> _Sums:
    """Return the sum of a tensor's absolute values and its plain sum, which are the same in any layout."""
    numbers = tensor.detach().cpu().double().nan_to_num(0.0, 0.0, 0.0)
    return float(numbers.abs().sum()), float(numbers.sum())
