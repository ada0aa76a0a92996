"""Find a port's values among its reference's, whatever ops made them."""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from typing import Any

import numpy as np
from msgspec import structs

from pytest_msprobe.judge.run.error_tracker import ErrorTracker
from pytest_msprobe.judge.run.port import dialects
from pytest_msprobe.trace.dtypes import FLOATS
from pytest_msprobe.trace.records import EXTERNAL, Op, Trace, Value

_NEAREST = 12  # This many values with a smaller norm are tried, and as many with a larger one.
# Norms that differ by more than this share mean an error at least as large, which no pair may have.
_NORMS_APART = 1 / 4


class PortErrorTracker(ErrorTracker):
    """Tracks errors between two frameworks, where equal values may differ in shape and dtype.

    One framework flattens where the other does not, and indexes with other integers.
    """

    def comparable(self, ours: Value, theirs: Value) -> tuple[Value, Value]:
        ours = structs.replace(ours, shape=theirs.shape) if ours.size == theirs.size else ours
        if ours.dtype not in FLOATS and theirs.dtype not in FLOATS and ours.summary and theirs.summary:
            in_run = ours.summary.sketch
            in_golden = theirs.summary.sketch
            same = in_run is not None and in_golden is not None and np.array_equal(in_run, in_golden)
            ours = structs.replace(ours, dtype=theirs.dtype, summary=theirs.summary if same else ours.summary)
        return super().comparable(ours, theirs)

    def changed_arguments(self, op: Op, golden: Op) -> tuple[dict[str, tuple[Any, Any]], float]:
        """Return the settings that both frameworks have and that differ, as (old, new)."""
        new = dialects.shared_op_settings(op, dialects.framework_of(self.actual.trace))
        old = dialects.shared_op_settings(golden, dialects.framework_of(self.golden.trace))
        return {key: (old[key], new[key]) for key in old if new.get(key, old[key]) != old[key]}, 0.0


class SimilarValues:
    """Finds the golden's value that is nearest to one of the port's."""

    def __init__(self, tracker: ErrorTracker) -> None:
        self._tracker = tracker
        golden: Trace = tracker.golden.trace
        places: dict[tuple[int, bool], dict[int, float]] = defaultdict(dict)
        for index, value in enumerate(golden.values):
            if value.summary is not None:
                places[value.size, value.origin in EXTERNAL][index] = value.summary.norm
        self._sorted = {
            key: sorted((n, index) for index, n in norms.items()) for key, norms in places.items()
        }

    def nearest(self, ours: int, *, external: bool) -> int | None:
        """Return the golden's value that is nearest to ours. Of equally near ones, a free one is chosen.

        ``external`` says whether to search the values that come from outside, or the others.
        """
        tracker = self._tracker
        value = self._tracker.actual.trace.values[ours]
        if value.summary is None:
            return None
        alike = self._sorted.get((value.size, external), [])
        norm = value.summary.norm
        middle = bisect_left(alike, (norm, -1))
        ranked = [
            (difference.error, theirs in tracker.measured_golden, theirs)
            for other, theirs in alike[max(middle - _NEAREST, 0) : middle + _NEAREST]
            if abs(other - norm) <= norm * _NORMS_APART and (difference := tracker.difference(ours, theirs))
        ]
        return min(ranked)[2] if ranked else None

    def copies(self, theirs: int) -> list[int]:
        """Return the golden's values that have the same elements as this one, as its reshaped views do."""
        values = self._tracker.golden.trace.values
        own = values[theirs].summary
        alike = self._sorted.get((values[theirs].size, False), []) if own else []
        first = bisect_left(alike, (own.norm if own else 0.0, -1))
        return [index for _, index in alike[first : first + _NEAREST] if values[index].summary is own]
