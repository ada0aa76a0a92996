"""The ``positions=`` option: which positions of the outputs count."""

from __future__ import annotations

from typing import Literal

import numpy as np
import xxhash

from pytest_msprobe.errors import MsprobeError
from pytest_msprobe.trace.records import Array


class Positions:
    """A boolean mask over the leading dimensions of an output."""

    def __init__(self, mask: Array) -> None:
        self.mask = mask

    def __str__(self) -> str:
        """Return the mask's shape and hash, which is what a golden stores of it."""
        return f"mask{list(self.mask.shape)} #{xxhash.xxh3_64_hexdigest(self.mask.tobytes())[:8]}"

    def for_shape(self, shape: tuple[int, ...]) -> Array | None:
        """Return the mask, ready to broadcast to this shape. None if the leading dimensions differ."""
        if shape[: self.mask.ndim] != self.mask.shape:
            return None
        return self.mask.reshape(self.mask.shape + (1,) * (len(shape) - self.mask.ndim))


def parse_positions(value: object) -> Positions | Literal["all"] | None:
    """Validate the ``positions=`` option, which is a mask of zeros and ones, "all" or None."""
    if value is None:
        return None
    if isinstance(value, str) and value == "all":
        return "all"
    usage = "positions= takes a boolean mask over the leading dimensions of the outputs, or 'all'"
    try:
        mask = np.array(value.tolist() if hasattr(value, "tolist") else value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise MsprobeError(f"{usage}, and this cannot be read as an array: {error}") from None
    if not mask.ndim or mask.dtype.kind not in "biuf":
        raise MsprobeError(f"{usage}, not {value!r:.60}.")
    if not np.isin(mask, (0, 1)).all():
        raise MsprobeError(f"{usage}, and this holds numbers other than 0 and 1.")
    if not mask.any():
        raise MsprobeError("positions= is false everywhere, so nothing would be compared.")
    return Positions(mask.astype(bool))
