"""torch's ops and constants, as a stored run names them."""

from __future__ import annotations

import importlib
import re
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch

from pytest_msprobe.frameworks.torch import catalog, host
from pytest_msprobe.frameworks.torch.capture.arguments import CONSTANTS
from pytest_msprobe.trace.records import Array

_HOMES: dict[str, Any] = {
    "Functional": torch.nn.functional,
    "Torch": torch,
    "Tensor": torch.Tensor,
    "VF": torch,
    "Aten": torch,
}
_NO_ARITHMETIC = re.compile(
    "^(apply_|map2?_|backward|cuda|xpu|cpu|pin_memory|module_load|type)$|hook|^__(get|set)__"
)


@cache
def _ops() -> set[object]:
    """They take tensors and compute. None of them reads a file or runs code."""
    return {f for functions in torch.overrides.get_overridable_functions().values() for f in functions}


def function(stem: str, op: str, arguments: dict[str, Any]) -> Callable[..., Any] | None:
    prefix, _, api = stem.partition(".")
    if op.startswith("npu_") and op.isidentifier() and find_spec("torch_npu"):
        importlib.import_module("torch_npu")
        return getattr(torch.ops.npu, op, None)
    places = [(_HOMES[prefix], api)] if prefix in _HOMES else []
    places += [(home, name) for name in (op, f"__{op}__") for home in _HOMES.values()]
    places += [(getattr(torch, part), op.removeprefix(f"{part}_")) for part in ("linalg", "fft", "special")]
    for home, name in places:
        found = getattr(home, name, None) if name.isidentifier() else None
        if (
            callable(found)
            and not isinstance(found, type)
            and found in _ops()
            and not _NO_ARITHMETIC.search(name)
        ):
            return None if catalog.given(found).ignored else found
    return None


def constant(text: str) -> object:
    if not isinstance(found := vars(torch).get(text.removeprefix("torch.")), CONSTANTS):
        raise LookupError(text)
    return found


def tensor(array: Array, device: str, gradient: bool) -> torch.Tensor:
    return host.to_torch(np.array(array, order="C")).to(device).requires_grad_(gradient)
