"""MindSpore's tensors as NumPy arrays, and back."""

from __future__ import annotations

from functools import cache
from typing import Any

import mindspore as ms
import numpy as np

from pytest_msprobe.frameworks import nests
from pytest_msprobe.frameworks.mindspore.private import native
from pytest_msprobe.trace import dtypes
from pytest_msprobe.trace.records import Array, numpy_dtype

Tensor = Any
TENSOR: type = native.TensorPy


@cache
def dtype_name(dtype: Any) -> str:
    return dtypes.canonical(str(dtype))


def dtype_of(name: str) -> Any:
    return getattr(ms, "bool_" if name == "bool" else name)


def tensors_in(value: Any, slot: str, objects: int = 0) -> dict[str, Tensor]:
    """Those that hold numbers."""
    found = ((slot, value),) if isinstance(value, TENSOR) else nests.leaves(value, slot, objects)
    return {name: leaf for name, leaf in found if is_numeric(leaf)}


def is_numeric(value: Any) -> bool:
    tensor: Tensor = value
    return isinstance(value, TENSOR) and dtype_name(tensor.dtype) in dtypes.NAMES


def is_floating(value: Any) -> bool:
    tensor: Tensor = value
    return isinstance(value, TENSOR) and dtype_name(tensor.dtype) in dtypes.FLOATS


def is_float(array: Array) -> bool:
    return array.dtype.kind not in "biu"


def read(tensor: Tensor) -> Array:
    """On the CPU this may be the tensor's own memory."""
    name = dtype_name(tensor.dtype)
    if name == "bfloat16" or name.startswith("float8"):  # asnumpy() refuses them under NumPy 2
        return np.frombuffer(tensor.get_bytes(), numpy_dtype(name)).reshape(tensor.shape)
    array: Array = tensor.asnumpy()
    return array


def portable(array: Array) -> Array:
    """In a dtype that NumPy has by itself."""
    return array if array.dtype.isbuiltin == 1 else array.astype(np.float32)


def tensor(array: Array) -> Tensor:
    return ms.Tensor(np.array(portable(array), order="C"), dtype_of(array.dtype.name))


def clear(blank: Tensor) -> None:
    if is_numeric(blank) and blank.size and str(blank.device).lower() != "meta":
        blank.copy_(tensor(np.zeros(blank.shape, numpy_dtype(dtype_name(blank.dtype)))))


def array(value: object) -> Array | None:
    return read(value) if is_numeric(value) else None
