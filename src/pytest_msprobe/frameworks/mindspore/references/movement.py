"""Ops that only choose and rearrange elements."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy
from autograd import numpy as np

from pytest_msprobe.frameworks.mindspore.references.arithmetic import only_if


def _moving(arrange: Callable[..., Any]) -> Callable[..., Any]:
    """NumPy arranges the elements' positions, so the gradient needs no rule of its own."""

    def reference(x: Any, *args: Any, **kwargs: Any) -> Any:
        places = arrange(numpy.arange(np.size(x)).reshape(np.shape(x)), *args, **kwargs)
        return [np.ravel(x)[part] for part in places] if isinstance(places, list) else np.ravel(x)[places]

    return reference


def _gather(x: Any, indices: Any, axis: int, batch_dims: int) -> Any:
    only_if(not batch_dims)
    return numpy.take(x, indices, int(axis))


def _gather_elements(x: Any, dim: int, index: Any) -> Any:
    places = list(numpy.indices(index.shape, sparse=True))
    places[int(dim)] = index
    return x[tuple(places)]


def _embedding(ids: Any, weight: Any, padding_idx: Any, max_norm: Any, _: float, by_frequency: bool) -> Any:
    only_if(padding_idx is None and max_norm is None and not by_frequency)
    return weight[ids]


def _broadcast(x: Any, shape: Any) -> Any:
    own = (1,) * (len(shape) - x.ndim) + x.shape
    return numpy.broadcast_to(x, [old if new == -1 else new for old, new in zip(own, shape, strict=True)])


def _slice(x: Any, begin: Any, size: Any) -> Any:
    return x[
        tuple(slice(start, None if n == -1 else start + n) for start, n in zip(begin, size, strict=True))
    ]


def _cast(x: Any, dtype: Any) -> Any:
    only_if("Float" in str(dtype))
    return x


def _constant(value: int, shape: Any, dtype: Any = None) -> Any:
    only_if(dtype is None or "Float" in str(dtype))
    return numpy.full(shape, float(value))


_ARRANGEMENTS: dict[str, Callable[..., Any]] = {
    "Reshape View": numpy.reshape,
    "Contiguous": numpy.asarray,
    "Flatten": lambda x: x.reshape(len(x), -1),
    "Transpose TransposeView": numpy.transpose,
    "TransposeExtView": numpy.swapaxes,
    "ExpandDims ExpandDimsView": numpy.expand_dims,
    "Squeeze": lambda x, axis: x.squeeze(tuple(n for n in axis or range(x.ndim) if x.shape[n] == 1)),
    "BroadcastTo": _broadcast,
    "Tile": numpy.tile,
    "Slice": _slice,
    "ReverseV2": numpy.flip,
    "Split": lambda x, axis, output_num: numpy.split(x, output_num, axis),
    "SplitTensorView": lambda x, size, dim: numpy.split(x, range(size, x.shape[dim], size), dim),
    "Gather": _gather,
    "GatherD": _gather_elements,
}
TABLE: dict[str, Callable[..., Any]] = {
    **{name: _moving(arrange) for names, arrange in _ARRANGEMENTS.items() for name in names.split()},
    "Concat": lambda tensors, axis: np.concatenate(tensors, axis),
    "Stack": lambda tensors, axis: np.stack(tensors, axis),
    "StackExt": lambda tensors, dim: np.stack(tensors, dim),
    "Triu": lambda x, diagonal: np.triu(x, diagonal),
    "Tril": lambda x, diagonal: np.tril(x, diagonal),
    "Embedding": _embedding,
    "Cast": _cast,
    "Zeros": partial(_constant, 0),
    "Ones": partial(_constant, 1),
}
