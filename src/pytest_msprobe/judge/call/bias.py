"""Find a wrong scale or offset in a half type. Over many elements rounding averages out, and they do not."""

from __future__ import annotations

import numpy as np

from pytest_msprobe.trace.fingerprint import norm
from pytest_msprobe.trace.records import Array

_STANDARD_ERRORS = 6.0  # chance gives this many about twice in a billion tests
_FEWEST = 8  # distinct values; with fewer there is no average
_SAMPLE = 1 << 16  # with this many, the standard error is far below the floor


class Bias:
    """How much of a pattern, such as the exact result itself or a constant, there is in an error."""

    def __init__(self, name: str, places: Array, pattern: Array, sizes: Array, floor: float) -> None:
        self.name = name
        self._places = places
        self._pattern = pattern
        # Least squares, with each element weighed by its size, since that is what its rounding goes with.
        self._weights = pattern / sizes / sizes / norm(pattern / sizes) ** 2
        self.limit = floor

    def of(self, error: Array) -> float:
        return float(self._weights @ error[self._places])

    def _standard_error(self, error: Array) -> float:
        return norm(self._weights * (error[self._places] - self.of(error) * self._pattern))

    def allow(self, error: Array, slack: float) -> None:
        """Widen the limit to the bias of a sound answer, and to what chance makes of its noise."""
        self.allow_noise(error)
        self.limit = max(self.limit, slack * abs(self.of(error)))

    def allow_noise(self, error: Array) -> None:
        self.limit = max(self.limit, _STANDARD_ERRORS * self._standard_error(error))

    def weights(self, size: int) -> Array:
        """For every element: their sum of products with an error is its bias."""
        found = np.zeros(size)
        found[self._places] = self._weights
        return found


def biases(
    exact: Array, usable: Array, typical: float, scale_floor: float, offset_floor: float
) -> list[Bias]:
    """The tests for scale and offset. Equal elements round alike, so each value counts once."""
    places = np.flatnonzero(usable)
    places = places[:: 1 + 2 * (places.size // (2 * _SAMPLE))]
    places = places[np.unique(exact[places], return_index=True)[1]]
    if places.size < _FEWEST:
        return []
    values = exact[places]
    sizes = np.abs(values) + typical
    return [
        Bias("scale", places, values, sizes, scale_floor),
        Bias("offset", places, np.full(values.size, typical), sizes, offset_floor),
    ]


def bits_used(values: Array) -> int | None:
    """The most significant bits that any of these numbers has. None if they are too few to tell."""
    sample = values[:: 1 + 2 * (values.size // (2 * _SAMPLE))]
    distinct = np.unique(sample[np.isfinite(sample) & (sample != 0)])
    if distinct.size < 3 * _FEWEST:
        return None
    mantissas = np.ldexp(np.abs(np.frexp(distinct)[0]), 53).astype(np.int64)
    together = int(np.bitwise_or.reduce(mantissas))
    return 54 - (together & -together).bit_length()
