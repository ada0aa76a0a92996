"""Judge what an op does to an argument that it updates in place, as an optimizer does.

An optimizer's step can be smaller than the rounding error that its parameter is allowed. So the step is
judged against its own size here, and not against the parameter's.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable

import numpy as np

from pytest_msprobe.judge.call.distance import HALF_SLACK, AllowedRounding, abs_diff, flat_float64
from pytest_msprobe.judge.call.replay import Outcome
from pytest_msprobe.judge.limits import Ruling
from pytest_msprobe.trace.dtypes import FLOATS
from pytest_msprobe.trace.fingerprint import norm
from pytest_msprobe.trace.records import Array

# An update may be off by this share of itself. That is midway between a right step and one that is left out
# or made twice, and leaves room for the elements that round the other way.
UPDATE_TOLERANCE = 0.5
# With fewer changed elements than this, a few that round the other way would be a large share of the update.
_FEWEST_UPDATED = 32


def lost_update(ours: Array, exact: Array) -> Outcome | None:
    """Fail an argument that the op left as it was, if any element should have moved by more than one eps."""
    eps, tiny = FLOATS[ours.dtype.name]
    want = flat_float64(exact)
    last_bit = eps * np.maximum(np.abs(want), tiny / eps)
    update = np.nan_to_num(np.abs(want - flat_float64(ours)))
    due = update > last_bit
    if not due.any():
        return None
    ruling = Ruling(
        passed=False,
        error=float(due.mean()),
        limit=0.0,
        rule="its own update",
        metric="share of wrong elements",
    )
    return Outcome(
        ruling,
        f"it left its argument as it was, and should have changed {due.sum()} of {due.size} elements",
        error=norm(update) / (norm(np.nan_to_num(want)) or 1.0),
        want=want,
        allowed=np.where(due, np.maximum(last_bit, UPDATE_TOLERANCE * update), np.inf),
    )


def wrong_update(
    before: Array,
    ours: Array,
    exact: Array,
    rounding: AllowedRounding,
    acceptable_answers: Callable[[], Iterable[Array]],
) -> Outcome | None:
    """Fail an argument that is off by more than half of its own update, however small that is.

    ``acceptable_answers`` gives the results of other correct kernels. It is called only for a suspect.
    """
    want = rounding.rounded(flat_float64(exact))
    update = abs_diff(want, flat_float64(before))
    error = norm(abs_diff(flat_float64(ours), want))
    limit = UPDATE_TOLERANCE * norm(update)
    if error <= limit or np.count_nonzero(update) < _FEWEST_UPDATED:
        return None
    for answer in acceptable_answers():
        limit = max(limit, HALF_SLACK * norm(abs_diff(rounding.rounded(flat_float64(answer)), want)))
    if error <= limit:
        return None
    size = norm(abs_diff(want, 0.0)) or 1.0
    ruling = Ruling(passed=False, error=error / size, limit=limit / size, rule="half of its own update")
    detail = f"it should change its argument by {norm(update) / size:.1e}"
    return Outcome(ruling, detail, error=ruling.error, want=want, limit=ruling.limit)
