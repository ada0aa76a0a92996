"""Fingerprints: 32 numbers per tensor whose difference estimates the distance between two tensors.

The weights and the layout are part of the golden format (docs/format.md). The arithmetic is NumPy's,
because the framework's own kernels are the suspects.
"""

import hashlib
from functools import lru_cache

import numpy as np
import xxhash

from pytest_msprobe.trace.dtypes import EPS32, FLOATS, eps_of
from pytest_msprobe.trace.records import Array, Masked, NonFinite, Summary

WIDTH = 1024  # a tensor is read as rows of this many elements
BLOCK = 256  # rows per block of row weights; one float32 block fits a core's cache
COLUMNS, DRAWS = 8, 4
VARIANCE = 13 / 12  # of one weight
WHOLE_FLOATS, WHOLE_INTEGERS = 64, 512
MASK_BELOW, MASK_ABOVE = -9e3, 1e30  # -1e4 is the smallest mask in common use


def _weights(label: str, *shape: int) -> Array:
    """A random sign times a size in [0.5, 1.5).

    Plain signs are blind to half of all swaps, and Gaussian weights near zero hide single elements.
    """
    stream = hashlib.shake_128(f"pytest-msprobe/1/{label}".encode()).digest(2 * int(np.prod(shape)))
    words = np.frombuffer(stream, "<u2").astype(np.int64)
    weights: Array = ((1 - 2 * (words & 1)) * (0.5 + (words >> 1) / 32768)).reshape(shape)
    return weights


@lru_cache(maxsize=2)
def column_weights(dtype: str) -> Array:
    return _weights("columns", WIDTH, COLUMNS).astype(dtype)


@lru_cache(maxsize=512)
def row_weights(block: int) -> Array:
    return np.ascontiguousarray(_weights(f"rows/{block}", BLOCK, COLUMNS, DRAWS).transpose(1, 0, 2))


def flatten(array: Array) -> Array:
    """The elements in logical order; a complex number becomes two real ones."""
    flat = np.ascontiguousarray(array).reshape(-1)
    return flat.view(flat.real.dtype) if flat.dtype.kind == "c" else flat


def digest(flat: Array, dtype: str) -> str:
    hasher = xxhash.xxh3_128(dtype.encode())
    hasher.update(flat.view(np.uint8).data)
    return hasher.hexdigest()


def is_mask(flat: Array) -> Array:
    masked: Array = np.isfinite(flat) & ((flat <= MASK_BELOW) | (flat >= MASK_ABOVE))
    return masked


def norm(flat: Array) -> float:
    """The L2 norm of finite float64 numbers, safe from overflow and underflow."""
    peak = float(np.abs(flat).max(initial=0.0))
    if peak == 0 or not np.isfinite(peak):
        return peak
    scaled = flat / peak
    return min(peak * float(np.sqrt(np.einsum("i,i", scaled, scaled))), float(np.finfo("float64").max))


def spread(sketch: Array) -> float:
    """The norm that a sketch, or a difference of two, stands for."""
    return norm(sketch.astype(np.float64)) / (VARIANCE * float(np.sqrt(sketch.size)))


def _project(flat: Array, work: str) -> tuple[Array, float]:
    """The sketch and the sum of squares, in one pass over cache-sized blocks."""
    sketch, squares = np.zeros((COLUMNS, 1, DRAWS)), 0.0
    columns = column_weights(work)
    for block, start in enumerate(range(0, flat.size, BLOCK * WIDTH)):
        part = flat[start : start + BLOCK * WIDTH].astype(work, copy=False)
        if part.size % WIDTH:
            part = np.concatenate([part, np.zeros(-part.size % WIDTH, work)])
        rows = part.reshape(-1, 1, WIDTH)
        squares += float((rows @ rows.transpose(0, 2, 1)).sum(dtype=np.float64))
        # Small products keep BLAS on one thread: its pool would fight the framework's for the cores.
        stacked = part.reshape(-1, 16 if len(rows) % 16 == 0 else 1, WIDTH)
        reduced = (stacked @ columns).reshape(-1, COLUMNS).T.astype(np.float64)
        sketch += reduced[:, None, :] @ row_weights(block)[:, : len(rows)]
    return sketch.reshape(-1), squares


def _positions(*flags: Array) -> str:
    return xxhash.xxh3_64_hexdigest(b"".join(np.packbits(flag).tobytes() for flag in flags))


def _set_apart(flat: Array) -> tuple[Array, NonFinite | None, Masked | None]:
    """Zero the non-finite and the mask-sized elements, and describe each group."""
    body = flat.astype(np.float64)
    nonfinite = masked = None
    if not (finite := np.isfinite(body)).all():
        kinds = np.isnan(body), body == np.inf, body == -np.inf
        nan, posinf, neginf = (int(kind.sum()) for kind in kinds)
        nonfinite = NonFinite(nan, posinf, neginf, _positions(*kinds))
        body[~finite] = 0
    if (large := is_mask(body)).any():
        # Float64's own minimum is a mask too, and sums of it must stay finite.
        part = np.where(large, body, 0).clip(-1e290, 1e290)
        masked = Masked(_positions(large), norm(part), _project(part, "float64")[0])
        body[large] = 0
    return body, nonfinite, masked


def summarise(flat: Array, dtype: str, checksum: str = "") -> Summary:
    floating = dtype in FLOATS
    work = "float32" if eps_of(dtype) >= EPS32 and flat.dtype != np.float64 else "float64"
    nonfinite = masked = None
    with np.errstate(all="ignore"):
        sketch, squares = _project(flat, work)
        size = squares**0.5
        plain = 1e-20 < squares < np.inf and (size < -MASK_BELOW or not _has_mask(flat, work))
        if floating and not plain and (squares != 0 or flat.any()):
            body, nonfinite, masked = _set_apart(flat)
            sketch, size = _project(body, "float64")[0], norm(body)
    whole = None
    if flat.size <= (WHOLE_FLOATS if floating else WHOLE_INTEGERS):
        whole = flat.astype(work if floating else np.int64)
    widened = (
        floating
        and flat.dtype == np.float64
        and not (flat[:WIDTH].view(np.uint64) & np.uint64(2**29 - 1)).any()
    )
    return Summary(checksum, size, sketch.astype(work), whole, nonfinite, masked, widened)


def _has_mask(flat: Array, work: str) -> bool:
    step = BLOCK * WIDTH
    parts = (flat[start : start + step].astype(work, copy=False) for start in range(0, flat.size, step))
    return any(part.min() <= MASK_BELOW or part.max() >= MASK_ABOVE for part in parts)
