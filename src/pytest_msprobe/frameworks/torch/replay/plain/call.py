"""A kernel call as its plain form takes it, and two ways to measure the error of a sum in a narrow dtype."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from pytest_msprobe.frameworks.torch import host, private
from pytest_msprobe.frameworks.torch.replay.correctly_rounded import KernelStep, run_kernel, widen_arguments
from pytest_msprobe.trace.records import Array

Errors = dict[str, Array]  # For each result's slot, what a sound kernel adds to the exact result.
# A running sum counts as at most this far off, relative to its size. With the slack of 2.5 that a sound
# answer gets, no limit is then over a quarter.
_MAX_RUNNING_SUM_ERROR = 0.1
PARTS = 16  # A sum whose terms cannot be taken one by one is measured in this many parts.


@dataclass(frozen=True)
class KernelCall:
    """One kernel call, with its arguments and its exact results in float64."""

    step: KernelStep
    arguments: dict[str, Any]  # by their names in the schema, with defaults, and with tensors as arrays
    exact: dict[str, Array]
    dtype: np.dtype[Any]  # of its first floating-point argument
    random: np.random.Generator

    @property
    def is_half(self) -> bool:
        return self.dtype.itemsize < 4

    @property
    def result_slots(self) -> tuple[str, ...]:
        """The slots of its only result, which is also its first argument if it works in place."""
        return ("0", "result") if self.step.name.endswith("_") else ("result",)

    def round_to_dtype(self, values: Array) -> Array:
        """Round values to the kernel's dtype, and return them in float64."""
        return np.asarray(values).astype(self.dtype).astype(np.float64)

    def with_arguments(self, /, **changes: Any) -> dict[str, Array]:
        """Return the exact results of the kernel with some arguments changed."""
        named = widen_arguments(self.step.named)
        names = [a.name for a in private.schema_of(self.step.kernel).arguments]
        named = {names[int(key)] if key.isdigit() else key: value for key, value in named.items()}
        for name, value in changes.items():
            named[name] = host.to_torch(np.array(value)) if isinstance(value, np.ndarray) else value
        return run_kernel(self.step.kernel, named)


def running_sum_error(terms: Array, dtype: np.dtype[Any]) -> Array:
    """Return the error of adding the rows of a table one after the other in ``dtype``."""
    total = np.zeros(terms.shape[1:], dtype)
    if dtype.itemsize >= 4 and len(terms):
        total = np.cumsum(terms.astype(dtype), 0, dtype)[-1]
    else:
        for row in terms:
            total = (total.astype(np.float64) + row).astype(dtype)
    exact = terms.sum(0)
    return clip_running_error(total.astype(np.float64) - exact, exact, (terms * terms).sum(0))


def clip_running_error(error: Array, exact: Array, squares: Array) -> Array:
    """Limit the error of a running sum, so that a sum that stalls is not excused as rounding.

    A narrow sum stops growing once its terms are below its last bit. ``squares`` is the sum of the squared
    terms, which gives the size of a sum that cancels.
    """
    most = _MAX_RUNNING_SUM_ERROR * np.maximum(np.abs(exact), np.sqrt(squares))
    found: Array = np.clip(error, -most, most)
    return found


def error_of_partial_sums(call: KernelCall, name: str, labels: Array, slots: tuple[str, ...]) -> Errors:
    """Return the error of adding up a kernel's results part by part, in its own dtype.

    The kernel must be linear in its argument ``name``. ``labels`` assigns each element of that to a part.
    """
    labels = np.broadcast_to(labels, call.arguments[name].shape)
    slots = tuple(slot for slot in slots if slot in call.exact)
    if not slots:
        return {}
    totals = dict[str, Array]()
    for label in np.unique(labels):
        part = call.with_arguments(**{name: np.where(labels == label, call.arguments[name], 0.0)})
        for slot in slots:
            totals[slot] = call.round_to_dtype(totals.get(slot, 0.0) + call.round_to_dtype(part[slot]))
    return {slot: total - call.exact[slot] for slot, total in totals.items()}
