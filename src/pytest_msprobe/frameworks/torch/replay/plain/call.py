"""A kernel call as its plain form takes it, and the two ways in which narrow sums are measured."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from pytest_msprobe.frameworks.torch import host
from pytest_msprobe.frameworks.torch.replay.correctly_rounded import Step, outcome_of, widened
from pytest_msprobe.trace.records import Array

Errors = dict[str, Array]  # by result: what is to be added to the exact one
_MOST_LOST = 0.1  # of a running sum; with its slack, no limit is then over a quarter
PARTS = 16  # of a sum that is measured in parts


@dataclass(frozen=True)
class KernelCall:
    step: Step
    given: dict[str, Any]  # by the names of the kernel's schema, defaults included, with tensors as arrays
    exact: dict[str, Array]
    dtype: np.dtype[Any]  # of its first floating-point argument
    random: np.random.Generator

    @property
    def is_half(self) -> bool:
        return self.dtype.itemsize < 4

    @property
    def written(self) -> tuple[str, ...]:
        """The slots of its only result, which is also its first argument if it works in place."""
        return ("0", "result") if self.step.name.endswith("_") else ("result",)

    def kept(self, values: Array) -> Array:
        """The values as the kernel's dtype keeps them."""
        return np.asarray(values).astype(self.dtype).astype(np.float64)

    def with_arguments(self, /, **changes: Any) -> dict[str, Array]:
        """The exact results with other arguments."""
        named = widened(self.step.named)
        names = [a.name for a in self.step.kernel._schema.arguments]
        named = {names[int(key)] if key.isdigit() else key: value for key, value in named.items()}
        for name, value in changes.items():
            named[name] = host.to_torch(np.array(value)) if isinstance(value, np.ndarray) else value
        return outcome_of(self.step.kernel, named)


def running_error(terms: Array, dtype: np.dtype[Any]) -> Array:
    """The error of adding the rows of a table one after the other."""
    total = np.zeros(terms.shape[1:], dtype)
    if dtype.itemsize >= 4 and len(terms):
        total = np.cumsum(terms.astype(dtype), 0, dtype)[-1]
    else:
        for row in terms:
            total = (total.astype(np.float64) + row).astype(dtype)
    exact = terms.sum(0)
    return short_of_stalling(total.astype(np.float64) - exact, exact, (terms * terms).sum(0))


def short_of_stalling(error: Array, exact: Array, squares: Array) -> Array:
    """A narrow sum stops growing once its terms are below its last bit. That is no rounding, and no excuse.

    ``squares`` is the sum of the squared terms, by which a sum that cancels is measured.
    """
    most = _MOST_LOST * np.maximum(np.abs(exact), np.sqrt(squares))
    found: Array = np.clip(error, -most, most)
    return found


def in_parts(call: KernelCall, name: str, labels: Array, slots: tuple[str, ...]) -> Errors:
    """A kernel that is linear in one argument adds what each part of that gives, in the half type."""
    labels = np.broadcast_to(labels, call.given[name].shape)
    totals = dict[str, Array]()
    slots = tuple(slot for slot in slots if slot in call.exact)
    for label in np.unique(labels) if slots else ():
        part = call.with_arguments(**{name: np.where(labels == label, call.given[name], 0.0)})
        for slot in slots:
            totals[slot] = call.kept(totals.get(slot, 0.0) + call.kept(part[slot]))
    return {slot: total - call.exact[slot] for slot, total in totals.items()}
