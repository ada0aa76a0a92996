"""The course of a training run: what each step left, as a trace of its own.

docs/reference/format.md has the layout.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from msgspec.structs import replace

from pytest_msprobe.trace import fingerprint
from pytest_msprobe.trace.records import Array, Op, Scope, Summary, Trace, Value

GRADIENT, VALUE, STATE = "grad", "value", "state."  # slots
UPDATES = "updates in a step"  # among an optimizer's settings, if it made several; 0 after the last step
GROUPS = "groups"  # among an update's settings: the number of each updated parameter's group
COUNTED = "counted"  # among a trace's options, if updates ended its steps
FINDS_OPTIMIZERS = 5  # older formats have a course only for named optimizers, and list no updates
FAINT = 1e-5  # of the typical size
_SAMPLE = 1 << 16


class CourseBuilder:
    def __init__(self, golden: Trace | None = None) -> None:
        self.trace = Trace()
        self._known = {v.summary.digest: v.summary for v in golden.values if v.summary} if golden else {}

    def value(self, array: Array) -> int:
        return self.trace.add(Value(array.dtype.name, array.shape, self.summary(array)))

    def summary(self, array: Array) -> Summary:
        flat = fingerprint.flatten(array)
        dtype = array.dtype.name
        if (digest := fingerprint.digest(flat, dtype)) not in self._known:
            summary = fingerprint.summarise(flat, dtype, digest)
            self._known[digest] = summary if array.size == 1 else replace(summary, whole=None)
        return self._known[digest]

    def add(
        self, sort: str, name: str, step: int, location: str, values: dict[str, int], facts: dict[str, Any]
    ) -> None:
        scope = Scope(name.rpartition(".")[0] if sort in ("parameter", "buffer") else "", step=step)
        self.trace.append(Op(name, sort, scope, "state", location=location, arguments=facts, outputs=values))

    def frailty(self, gradient: Array, value: int) -> dict[str, Any]:
        """Adam makes a full step of any element that is not 0, even if it is only rounding."""
        summary = self.trace.values[value].summary
        flat = fingerprint.flatten(gradient)
        assert summary is not None
        stride = frailty_stride(flat.size)
        with np.errstate(all="ignore"):
            sizes = np.abs(flat[::stride].astype(np.float64))
            faint = np.count_nonzero(sizes < FAINT * summary.norm / math.sqrt(flat.size or 1))
        return frail_shares(sizes.size - int(np.count_nonzero(sizes)), int(faint), sizes.size)


def frailty_stride(size: int) -> int:
    """A large gradient is only sampled."""
    return size // _SAMPLE | 1


def frail_shares(zeros: int, faint: int, sampled: int) -> dict[str, Any]:
    """``faint`` counts the zeros too."""
    counts = {"zeros": zeros, "faint": max(faint - zeros, 0)}
    return {key: float(f"{n / sampled:.5g}") for key, n in counts.items() if n}


@dataclass
class Moment:
    """The end of one step, or the state before the first."""

    step: int
    values: list[Value]
    ops: dict[str, dict[str, Op]] = field(default_factory=dict)  # by sort and name
    updates: list[Op] = field(default_factory=list)

    def of(self, sort: str) -> Mapping[str, Op]:
        return self.ops.get(sort, {})

    def get(self, sort: str, name: str, slot: str = VALUE) -> Value | None:
        op = self.of(sort).get(name)
        return self.values[op.outputs[slot]] if op and slot in op.outputs else None

    def gradients(self) -> dict[str, Value]:
        return {name: v for name in self.of("parameter") if (v := self.get("parameter", name, GRADIENT))}

    @property
    def loss(self) -> float | None:
        value = self.get("loss", "loss")
        return float(whole[0]) if value and (whole := summary_of(value).whole) is not None else None

    def total(self, slot: str) -> float | None:
        """The norm of all the gradients, or of all the parameters."""
        found = [v for name in self.of("parameter") if (v := self.get("parameter", name, slot))]
        sizes = (math.nan if summary_of(value).nonfinite else norm_of(value) for value in found)
        return math.hypot(*sizes) if found else None


def moments(course: Trace) -> list[Moment]:
    found: dict[int, Moment] = {}
    for op in course.ops:
        moment = found.setdefault(op.scope.step, Moment(op.scope.step, course.values))
        if op.op == "update":
            moment.updates.append(op)
        else:
            moment.ops.setdefault(op.op, {})[op.name] = op
    return list(found.values())


def was_named(course: Trace | None) -> bool:
    """Whether it began with its block. If not, it began when an optimizer was about to update."""
    return course is not None and not any(op.op == "start" for op in course.ops[:1])


def require_whole(course: Trace) -> None:
    """Raises ValueError for a course that no run can have left."""
    steps = moments(course)
    if not steps or any(
        moment.step != steps[0].step + number or (number and not moment.of("optimizer"))
        for number, moment in enumerate(steps)
    ):
        raise ValueError("its course lacks a step")
    if any(value.summary is None for value in course.values):
        raise ValueError("its course lacks a tensor")
    shares = (share for op in course.ops if op.op == "parameter" for share in op.arguments.values())
    if not all(isinstance(share, int | float) and 0 <= share <= 1 for share in shares):
        raise ValueError("its course has a share that is none")
    groups = [op.arguments.get(GROUPS) for op in course.ops if op.op == "update"]
    if not all(isinstance(own, dict) and all(isinstance(n, int) for n in own.values()) for own in groups):
        raise ValueError("its course lacks an update's parameters")


def summary_of(value: Value) -> Summary:
    assert value.summary is not None
    return value.summary


def norm_of(value: Value) -> float:
    summary = summary_of(value)
    return math.hypot(summary.norm, summary.masked.norm if summary.masked else 0.0)
