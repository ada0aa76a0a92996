"""Fingerprints: 32 numbers per tensor whose difference estimates the distance between two tensors.

The weights and the layout are part of the golden format (docs/reference/format.md). The arithmetic is
NumPy's, because the framework's own kernels are the suspects.
"""

import hashlib
import math
import sys
from collections.abc import Iterator
from functools import lru_cache

import numpy as np
import xxhash
from msgspec.structs import replace

from pytest_msprobe.trace.dtypes import EPS32, FLOATS, eps_of
from pytest_msprobe.trace.records import Array, Masked, NonFinite, Statistics, Summary

WIDTH = 1024  # a tensor is read as rows of this many elements
BLOCK = 256  # rows per block of row weights; one float32 block fits a core's cache
COLUMNS = 8
DRAWS = 4
VARIANCE = 13 / 12  # of one weight
WHOLE_FLOATS = 64
WHOLE_INTEGERS = 512
MASK_BELOW, MASK_ABOVE = -9e3, 1e30  # -1e4 is the smallest mask in common use
Figures = list[tuple[float, float, float]]  # the max, min and sum of each block


def _weights(label: str, *shape: int) -> Array:
    """A random sign times a size in [0.5, 1.5).

    Plain signs are blind to half of all swaps, and Gaussian weights near zero hide single elements.
    """
    stream = hashlib.shake_128(f"pytest-msprobe/1/{label}".encode()).digest(2 * int(np.prod(shape)))
    words = np.frombuffer(stream, "<u2").astype(np.int64)
    weights: Array = ((1 - 2 * (words & 1)) * (0.5 + (words >> 1) / 32768)).reshape(shape)
    return weights


@lru_cache(maxsize=2)
def column_weights(itemsize: int) -> Array:
    return _weights("columns", WIDTH, COLUMNS).astype(f"f{itemsize}")


@lru_cache(maxsize=512)
def row_weights(block: int) -> Array:
    return np.ascontiguousarray(_weights(f"rows/{block}", BLOCK, COLUMNS, DRAWS).transpose(1, 0, 2))


def flatten(array: Array) -> Array:
    """The elements in logical order; a complex number becomes two real ones."""
    flat = np.ascontiguousarray(array).reshape(-1)
    return flat.view(flat.real.dtype) if flat.dtype.kind == "c" else flat


def digest(flat: Array, dtype: str) -> str:
    return digest_bytes(flat.view(np.uint8).data, dtype.encode())


def digest_bytes(data: memoryview | bytes, label: bytes) -> str:
    hasher = xxhash.xxh3_128(label)
    hasher.update(data)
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


def _blocks(flat: Array, work: str) -> Iterator[tuple[int, Array]]:
    for block, start in enumerate(range(0, flat.size, BLOCK * WIDTH)):
        yield block, flat[start : start + BLOCK * WIDTH].astype(work, copy=False)


def _rows(part: Array) -> Array:
    if part.size % WIDTH:
        part = np.concatenate([part, np.zeros(-part.size % WIDTH, part.dtype)])
    return part.reshape(-1, WIDTH)


def _project(rows: Array, block: int) -> Array:
    """One block's share of the sketch."""
    # Small products keep BLAS on one thread: its pool would fight the framework's for the cores.
    stacked = rows.reshape(-1, math.gcd(len(rows), 16), WIDTH)
    reduced = (stacked @ column_weights(rows.itemsize)).reshape(-1, COLUMNS).T
    share: Array = reduced[:, None, :] @ row_weights(block)[:, : len(rows)]
    return share.reshape(-1)


def _extremes_and_sum(part: Array) -> tuple[float, float, float]:
    total = float(part.sum())
    return (
        float(part.max()),
        float(part.min()),
        total if math.isfinite(total) else float(part.sum(dtype=np.float64)),
    )


def _plain(flat: Array, work: str, figures: Figures | None, *, floating: bool) -> tuple[Array, float] | None:
    """The sketch and the norm, in one pass over cache-sized blocks. None if elements need setting apart.

    ``figures`` is given those of each block, while that is in the cache.
    """
    sketch = np.zeros(COLUMNS * DRAWS)
    total = 0.0
    for block, part in _blocks(flat, work):
        rows = _rows(part)
        squares = float((rows[:, None, :] @ rows[:, :, None]).sum(dtype=np.float64))
        small = squares < MASK_BELOW**2
        if (
            floating
            and not small
            and not (squares < math.inf and part.min() > MASK_BELOW and part.max() < MASK_ABOVE)
        ):
            return None
        sketch += _project(rows, block)
        total += squares
        if figures is not None:
            figures.append(_extremes_and_sum(part))
    if floating and not 1e-20 < total < math.inf and (total or flat.any()):
        return None
    return sketch, total**0.5


def _positions(*bitmaps: list[Array]) -> str:
    return xxhash.xxh3_64_hexdigest(b"".join(part.tobytes() for bitmap in bitmaps for part in bitmap))


def _set_apart(flat: Array, checksum: str) -> Summary:
    """The non-finite and the mask-sized elements count as zero, and each group is described for itself."""
    sketch, masks, holes = np.zeros((3, COLUMNS * DRAWS))
    size = mask_size = 0.0
    counts = [0] * 4
    bitmaps = [list[Array]() for _ in range(4)]
    for block, part in _blocks(flat, "float64"):
        flags = np.isnan(part), part == np.inf, part == -np.inf, is_mask(part)
        found = [int(np.count_nonzero(flag)) for flag in flags]
        for kind, flag in enumerate(flags):
            counts[kind] += found[kind]
            bitmaps[kind].append(np.packbits(flag))
        if any(found[:3]):
            holes += _project(_rows(flags[0] + 2.0 * flags[1] - flags[2]), block)
        if found[3]:  # float64's own minimum is a mask too, and sums of it must stay finite
            large = np.where(flags[3], part, 0).clip(-1e290, 1e290)
            masks += _project(_rows(large), block)
            mask_size = math.hypot(mask_size, norm(large))
        body = np.where(flags[0] | flags[1] | flags[2] | flags[3], 0, part) if any(found) else part
        sketch += _project(_rows(body), block)
        size = min(math.hypot(size, norm(body)), sys.float_info.max)
    nonfinite = (
        NonFinite(counts[0], counts[1], counts[2], _positions(*bitmaps[:3])) if any(counts[:3]) else None
    )
    masked = Masked(_positions(bitmaps[3]), mask_size, masks) if counts[3] else None
    return Summary(checksum, size, sketch, None, nonfinite, masked, holes=holes if nonfinite else None)


def with_statistics(summary: Summary, high: float, low: float, mean: float) -> Summary:
    size = math.hypot(summary.norm, summary.masked.norm) if summary.masked else summary.norm
    if summary.nonfinite:
        size = math.nan if summary.nonfinite.nan else math.inf
    return replace(summary, statistics=Statistics(high, low, mean, size))


def extremes_and_mean(flat: Array, dtype: str, figures: Figures | None = None) -> tuple[float, float, float]:
    """Of a tensor that is not empty. ``figures`` is what ``summarise`` has left, if anything."""
    if not figures:
        with np.errstate(all="ignore"):
            figures = [_extremes_and_sum(part) for _, part in _blocks(flat, _work(flat, dtype))]
    highs, lows, sums = zip(*figures, strict=True)
    if any(map(math.isnan, highs)):
        return math.nan, math.nan, math.nan
    return max(highs), min(lows), sum(sums) / flat.size


def _work(flat: Array, dtype: str) -> str:
    return "float32" if eps_of(dtype) >= EPS32 and flat.dtype != np.float64 else "float64"


def summarise(flat: Array, dtype: str, checksum: str = "", figures: Figures | None = None) -> Summary:
    floating = dtype in FLOATS
    work = _work(flat, dtype)
    whole = None
    if flat.size <= (WHOLE_FLOATS if floating else WHOLE_INTEGERS):
        whole = flat.astype(work if floating else np.int64)
    widened = (
        floating
        and flat.dtype == np.float64
        and not (flat[:WIDTH].view(np.uint64) & np.uint64(2**29 - 1)).any()
    )
    with np.errstate(all="ignore"):
        if plain := _plain(flat, work, figures, floating=floating):
            return Summary(checksum, plain[1], plain[0].astype(work), whole, widened=widened)
        if figures is not None:
            figures.clear()
        odd = _set_apart(flat, checksum)
        assert odd.sketch is not None
        return replace(odd, sketch=odd.sketch.astype(work), whole=whole, widened=widened)
