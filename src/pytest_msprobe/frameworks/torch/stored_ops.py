"""Find torch's ops and constants by the names that a stored run gives them, without running its text."""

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

# Where to look for an op, by the prefix of its name in a msprobe dump.
_NAMESPACES: dict[str, Any] = {
    "Functional": torch.nn.functional,
    "Torch": torch,
    "Tensor": torch.Tensor,
    "VF": torch,
    "Aten": torch,
}
# These functions move a tensor or run a callback, and are never looked up.
_NO_ARITHMETIC = re.compile(
    "^(apply_|map2?_|backward|cuda|xpu|cpu|pin_memory|module_load|type)$|hook|^__(get|set)__"
)


@cache
def _tensor_functions() -> set[object]:
    """Return torch's functions that take tensors and compute. None of them reads a file or runs code."""
    return {f for functions in torch.overrides.get_overridable_functions().values() for f in functions}


def function(stem: str, op: str, arguments: dict[str, Any]) -> Callable[..., Any] | None:
    """Return torch's function for a stored op, or None if there is none that is safe to call.

    ``stem`` is msprobe's name for the op, such as "Functional.gelu", if it has one. ``op`` is our own name.
    """
    prefix, _, api = stem.partition(".")
    if op.startswith("npu_") and op.isidentifier() and find_spec("torch_npu"):
        importlib.import_module("torch_npu")
        return getattr(torch.ops.npu, op, None)
    places = [(_NAMESPACES[prefix], api)] if prefix in _NAMESPACES else []
    places += [(namespace, name) for name in (op, f"__{op}__") for namespace in _NAMESPACES.values()]
    places += [(getattr(torch, part), op.removeprefix(f"{part}_")) for part in ("linalg", "fft", "special")]
    for namespace, name in places:
        found = getattr(namespace, name, None) if name.isidentifier() else None
        if (
            callable(found)
            and not isinstance(found, type)
            and found in _tensor_functions()
            and not _NO_ARITHMETIC.search(name)
        ):
            return None if catalog.describe_any(found).ignored else found
    return None


def constant(text: str) -> object:
    """Return the dtype, layout or the like that ``text`` names. Raises LookupError."""
    if not isinstance(found := vars(torch).get(text.removeprefix("torch.")), CONSTANTS):
        raise LookupError(text)
    return found


def tensor(array: Array, device: str, gradient: bool) -> torch.Tensor:
    """Copy an array into a tensor on the device, which requires a gradient if ``gradient`` is true."""
    return host.to_torch(np.array(array, order="C")).to(device).requires_grad_(gradient)
