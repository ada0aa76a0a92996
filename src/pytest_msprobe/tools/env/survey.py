"""What is known of one side. These records are also the format of the saved file."""

from __future__ import annotations

import numpy as np
from msgspec import Struct

from pytest_msprobe.trace.records import Array, Masked, NonFinite, Summary, Value


def _listed(sketch: Array | None) -> list[float] | None:
    return None if sketch is None else [float(str(number)) for number in np.nan_to_num(sketch)]


def _array(numbers: list[float] | None) -> Array | None:
    return None if numbers is None else np.array(numbers)


class Tensor(Struct, omit_defaults=True):
    """A fingerprint, and never the elements."""

    dtype: str
    shape: tuple[int, ...]
    digest: str = ""
    norm: float = 0.0
    sketch: list[float] | None = None
    widened: bool = False
    nonfinite: NonFinite | None = None
    holes: list[float] | None = None
    masked: tuple[str, float, list[float]] | None = None

    def __post_init__(self) -> None:
        sketches = (self.sketch, self.holes, self.masked and self.masked[2])
        if any(sketch is not None and len(sketch) != 32 for sketch in sketches):
            raise ValueError("a fingerprint has 32 numbers")

    @classmethod
    def of(cls, value: Value) -> Tensor:
        if (summary := value.summary) is None:
            return cls(value.dtype, value.shape)
        mask = summary.masked
        return cls(
            value.dtype,
            value.shape,
            summary.digest,
            float(np.nan_to_num(summary.norm)),
            _listed(summary.sketch),
            summary.widened,
            summary.nonfinite,
            _listed(summary.holes),
            (mask.positions, float(np.nan_to_num(mask.norm)), _listed(mask.sketch) or []) if mask else None,
        )

    def value(self) -> Value:
        summary = Summary(
            self.digest,
            self.norm,
            _array(self.sketch),
            nonfinite=self.nonfinite,
            masked=Masked(*self.masked[:2], np.array(self.masked[2])) if self.masked else None,
            widened=self.widened,
            holes=_array(self.holes),
        )
        return Value(self.dtype, self.shape, summary if self.digest else None)


class Draw(Struct):
    """A call that took random numbers."""

    name: str
    call: str
    generator: str  # a digest of the state that it found


class Golden(Struct, omit_defaults=True):
    facts: dict[str, str]
    weights: dict[str, Tensor] = {}
    inputs: dict[str, Tensor] = {}
    draws: list[Draw] = []
    optimizer: list[dict[str, str]] = []  # for each step, the settings that are not as in the one before


class Machine(Struct):
    facts: dict[str, str]
    # A golden holds fewer facts. One that has the key as a fact would have had these too.
    in_goldens: dict[str, list[str]]


class Survey(Struct, omit_defaults=True):
    machine: Machine | None = None
    launch: dict[str, dict[str, str]] = {}  # by the file's name
    goldens: dict[str, Golden] = {}
    notes: list[str] = []
