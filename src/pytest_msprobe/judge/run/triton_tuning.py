"""Tell a Triton kernel that has been tuned otherwise from one that is called with other arguments."""

from __future__ import annotations

from pytest_msprobe.judge import limits
from pytest_msprobe.judge.run.error_tracker import ErrorTracker
from pytest_msprobe.trace.dtypes import FLOATS, eps_of
from pytest_msprobe.trace.op_names import TRITON
from pytest_msprobe.trace.records import Op


def is_retuned(tracker: ErrorTracker, op: Op, golden: Op) -> bool:
    """Return whether two calls differ only in block sizes, and their results only by rounding.

    Triton's blocks are powers of two. They decide the order of a kernel's sums, and so its rounding.
    """
    changed = [number for pair in tracker.changed_arguments(op, golden)[0].values() for number in pair]
    if not op.kernel.startswith(TRITON) or not all(map(_is_power_of_two, changed)):
        return False
    if op.outputs.keys() != golden.outputs.keys():
        return False
    values = tracker.actual.trace.values
    inputs = [values[index] for index in op.inputs.values()]
    inherited = max((tracker.state_of(index).noise for index in op.inputs.values()), default=0.0)
    for slot, index in op.outputs.items():
        value = values[index]
        difference = tracker.difference(index, golden.outputs[slot])
        if difference is None or difference.mismatch:
            return False
        own = limits.without_rerun(0.0, eps_of(value.dtype), limits.estimate_sum_length(inputs, value))
        if difference.error > (
            limits.suspect_threshold(inherited, value.dtype) + own if value.dtype in FLOATS else 0.0
        ):
            return False
    return True


def _is_power_of_two(number: object) -> bool:
    return type(number) is int and number > 0 and number.bit_count() == 1
