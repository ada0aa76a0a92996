"""NumPy references for ops that only choose and rearrange elements. See the package for how to add one."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy
from autograd import numpy as np

from pytest_msprobe.frameworks.mindspore.references.arithmetic import only_if


def _from_arrangement(arrange: Callable[..., Any]) -> Callable[..., Any]:
    """Make a reference from a plain NumPy function that rearranges an array.

    The function is applied to the elements' positions, and the input is then indexed with the result. So
    autograd needs no gradient rule for the function itself.
    """

    def reference(x: Any, *args: Any, **kwargs: Any) -> Any:
        positions = arrange(numpy.arange(np.size(x)).reshape(np.shape(x)), *args, **kwargs)
        return (
            [np.ravel(x)[part] for part in positions]
            if isinstance(positions, list)
            else np.ravel(x)[positions]
        )

    return reference


def _gather(x: Any, indices: Any, axis: int, batch_dims: int) -> Any:
    only_if(not batch_dims)
    return numpy.take(x, indices, int(axis))


def _gather_elements(x: Any, dim: int, index: Any) -> Any:
    positions = list(numpy.indices(index.shape, sparse=True))
    positions[int(dim)] = index
    return x[tuple(positions)]


def _embedding(ids: Any, weight: Any, padding_idx: Any, max_norm: Any, _: float, by_frequency: bool) -> Any:
    only_if(padding_idx is None and max_norm is None and not by_frequency)
    return weight[ids]


def _broadcast(x: Any, shape: Any) -> Any:
    """Like ``broadcast_to``, where a size of -1 keeps the array's own size."""
    own = (1,) * (len(shape) - x.ndim) + x.shape
    return numpy.broadcast_to(x, [old if new == -1 else new for old, new in zip(own, shape, strict=True)])


def _slice(x: Any, begin: Any, size: Any) -> Any:
    return x[
        tuple(slice(start, None if n == -1 else start + n) for start, n in zip(begin, size, strict=True))
    ]


def _cast(x: Any, dtype: Any) -> Any:
    """A cast between floats changes nothing in a reference, which stays in float64."""
    only_if("Float" in str(dtype))
    return x


def _constant(value: int, shape: Any, dtype: Any = None) -> Any:
    only_if(dtype is None or "Float" in str(dtype))
    return numpy.full(shape, float(value))


# These may use plain NumPy. A key lists, with spaces between them, the primitives that share the function.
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
    **{
        name: _from_arrangement(arrange) for names, arrange in _ARRANGEMENTS.items() for name in names.split()
    },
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
