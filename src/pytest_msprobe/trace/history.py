"""The training history: the loss, gradients, optimizer state and parameters that each step left.

A history is a trace of its own, in which each op is a record and not a call. The ``op`` field gives the
record's category: "loss", "parameter", "buffer", "optimizer", "update" or "start". Goldens and error messages
call a history a "course". docs/reference/format.md has the layout.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from msgspec import structs

from pytest_msprobe.trace import fingerprint
from pytest_msprobe.trace.records import Array, Op, Scope, Summary, Trace, Value
from pytest_msprobe.trace.shards import total_sketch

# The slots of a record. STATE is a prefix, as in "state.exp_avg".
GRADIENT = "grad"
VALUE = "value"
STATE = "state."
# A key in an optimizer record's arguments. It holds the number of updates if the step had several, and 0 in
# the record of what the block did after its last step.
UPDATES = "updates in a step"
# A key in an update record's arguments. It maps each updated parameter to the number of its group.
GROUPS = "groups"
# A key in a trace's options. It is set if updates ended the steps, and not calls of step().
COUNTED_BY_UPDATES = "counted"
# Formats before this one have a history only if optimizer= was given, and have no update records.
FIRST_FORMAT_WITH_UPDATES = 5
# A gradient's element is faint, and may be only rounding, below this share of the root mean square.
FAINT = 1e-5
_SAMPLED_ELEMENTS = 1 << 16


class HistoryBuilder:
    """Grows a history. A tensor that the golden's history has too is hashed, but not summarised."""

    def __init__(self, golden: Trace | None = None) -> None:
        self.trace = Trace()
        self._summaries = {v.summary.digest: v.summary for v in golden.values if v.summary} if golden else {}

    def value(self, array: Array) -> int:
        """Add an array as a value, and return its index."""
        return self.trace.add(Value(array.dtype.name, array.shape, self.summary(array)))

    def summary(self, array: Array) -> Summary:
        """Return an array's summary. Only a single number, such as a loss, is also kept in full."""
        flat = fingerprint.flatten(array)
        dtype = array.dtype.name
        if (digest := fingerprint.digest(flat, dtype)) not in self._summaries:
            summary = fingerprint.summarise(flat, dtype, digest)
            self._summaries[digest] = summary if array.size == 1 else structs.replace(summary, whole=None)
        return self._summaries[digest]

    def add(
        self,
        category: str,
        name: str,
        step: int,
        location: str,
        values: dict[str, int],
        arguments: dict[str, Any],
    ) -> None:
        """Add a record. ``values`` maps its slots to the indexes of their values."""
        scope = Scope(name.rpartition(".")[0] if category in ("parameter", "buffer") else "", step=step)
        record = Op(
            name, category, scope, kind="state", location=location, arguments=arguments, outputs=values
        )
        self.trace.append(record)

    def measure_near_zeros(self, gradient: Array, value: int) -> dict[str, Any]:
        """Return the shares of a gradient's elements that are zero or faint.

        ``value`` is the gradient's index. The limits need these shares, because Adam makes a full step of any
        element that is not 0, even if it is only rounding.
        """
        summary = self.trace.values[value].summary
        flat = fingerprint.flatten(gradient)
        assert summary is not None
        stride = near_zero_stride(flat.size)
        with np.errstate(all="ignore"):
            sizes = np.abs(flat[::stride].astype(np.float64))
            faint = np.count_nonzero(sizes < FAINT * summary.norm / math.sqrt(flat.size or 1))
        return near_zero_shares(sizes.size - int(np.count_nonzero(sizes)), int(faint), sizes.size)


def near_zero_stride(size: int) -> int:
    """Return the stride at which a gradient is sampled for near zeros. It is odd, and 1 if small."""
    return size // _SAMPLED_ELEMENTS | 1


def near_zero_shares(zeros: int, faint: int, sampled: int) -> dict[str, Any]:
    """Turn counts of zero and faint elements into the shares that a parameter's record stores.

    The count ``faint`` includes the zeros, and the stored share does not. A share of 0 is left out.
    """
    counts = {"zeros": zeros, "faint": max(faint - zeros, 0)}
    return {key: float(f"{n / sampled:.5g}") for key, n in counts.items() if n}


@dataclass
class StepRecord:
    """The records of a history at the end of one step, or before the first step."""

    step: int
    values: list[Value]  # those of the whole history
    ops: dict[str, dict[str, Op]] = field(default_factory=dict)  # by category and name
    updates: list[Op] = field(default_factory=list)

    def of(self, category: str) -> Mapping[str, Op]:
        """Return the records of one category, by name."""
        return self.ops.get(category, {})

    def get(self, category: str, name: str, slot: str = VALUE) -> Value | None:
        """Return the value in one slot of one record, or None if there is none."""
        op = self.of(category).get(name)
        return self.values[op.outputs[slot]] if op and slot in op.outputs else None

    def gradients(self) -> dict[str, Value]:
        return {name: v for name in self.of("parameter") if (v := self.get("parameter", name, GRADIENT))}

    @property
    def loss(self) -> float | None:
        value = self.get("loss", "loss")
        return float(whole[0]) if value and (whole := summary_of(value).whole) is not None else None

    def total_norm(self, slot: str) -> float | None:
        """Return the norm over all parameters of one slot: GRADIENT or VALUE. NaN if any is not finite."""
        found = [v for name in self.of("parameter") if (v := self.get("parameter", name, slot))]
        sizes = (math.nan if summary_of(value).nonfinite else norm_of(value) for value in found)
        return math.hypot(*sizes) if found else None


def step_records(history: Trace) -> list[StepRecord]:
    """Group a history's records by step. The first group is the state before the first step."""
    by_step: dict[int, StepRecord] = {}
    for op in history.ops:
        record = by_step.setdefault(op.scope.step, StepRecord(op.scope.step, history.values))
        if op.op == "update":
            record.updates.append(op)
        else:
            record.ops.setdefault(op.op, {})[op.name] = op
    return list(by_step.values())


def has_named_optimizer(history: Trace | None) -> bool:
    """Whether the history was recorded with ``optimizer=``, and so began with its block.

    Otherwise it began with a "start" record, when some optimizer was about to update.
    """
    return history is not None and not any(op.op == "start" for op in history.ops[:1])


def require_complete(history: Trace) -> None:
    """Raise ValueError if a history that was read from a file is not one that a run can have left."""
    steps = step_records(history)
    is_consecutive = all(record.step == steps[0].step + number for number, record in enumerate(steps))
    if not steps or not is_consecutive or not all(record.of("optimizer") for record in steps[1:]):
        raise ValueError("its course lacks a step")
    if any(value.summary is None for value in history.values):
        raise ValueError("its course lacks a tensor")
    shares = (share for op in history.ops if op.op == "parameter" for share in op.arguments.values())
    if not all(isinstance(share, int | float) and 0 <= share <= 1 for share in shares):
        raise ValueError("its course has a share that is none")
    for op in history.ops:
        if op.op == "update":
            groups = op.arguments.get(GROUPS)
            if not isinstance(groups, dict) or not all(isinstance(group, int) for group in groups.values()):
                raise ValueError("its course lacks an update's parameters")


def summary_of(value: Value) -> Summary:
    """Return the summary of a value that is known to have one, as all values of a history do."""
    assert value.summary is not None
    return value.summary


def sketch_of(value: Value) -> Array:
    """Return a value's float64 sketch, including elements that are large enough to be taken for masks."""
    return total_sketch(summary_of(value))


def norm_of(value: Value) -> float:
    """Return a value's L2 norm, including elements that are large enough to be taken for masks."""
    summary = summary_of(value)
    return math.hypot(summary.norm, summary.masked.norm if summary.masked else 0.0)
