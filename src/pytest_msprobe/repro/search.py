"""Look for a failing sample, and for the smallest one."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from contextlib import suppress
from random import Random
from typing import Any, TypeVar

import hypothesis
from hypothesis import Phase
from hypothesis.errors import Flaky, NoSuchExample, Unsatisfiable
from hypothesis.strategies import SearchStrategy

from pytest_msprobe.repro import strategies
from pytest_msprobe.repro.sample import Sample

T = TypeVar("T")
_SHRINK_EXAMPLES = 30  # how many samples Hypothesis may draw to find a failing one to shrink


class _StopSearch(BaseException):
    """Ends a search early. It is no Exception, since Hypothesis would take that for a failure to shrink."""


def _run_hypothesis_search(
    strategy: SearchStrategy[Any], condition: Callable[[Any], bool], examples: int, seed: int
) -> None:
    """Have Hypothesis find a value that meets the condition, and shrink it. It saves and prints nothing."""
    settings = hypothesis.settings(
        max_examples=examples,
        database=None,
        deadline=None,
        derandomize=False,
        phases=(Phase.generate, Phase.shrink),
        verbosity=hypothesis.Verbosity.quiet,
    )
    with suppress(_StopSearch, NoSuchExample, Unsatisfiable, Flaky):
        hypothesis.find(strategy, condition, settings=settings, random=Random(seed))


def try_nearby_samples(sample: Sample, fails: Callable[[Sample], bool], examples: int, seed: int) -> None:
    """Try nearby samples until one fails."""

    def condition(candidate: Sample) -> bool:
        if fails(candidate):
            raise _StopSearch
        return False

    _run_hypothesis_search(strategies.nearby_samples(sample), condition, examples, seed)


def shrink_failing_sample(
    sample: Sample, fails: Callable[[Sample], T | None], seconds: float, seed: int
) -> tuple[Sample, T] | None:
    """Return the smallest and plainest failing sample that is found in time, with its failure.

    ``fails`` returns None for a sample that passes.
    """
    deadline = time.monotonic() + seconds
    best: tuple[Sample, T] | None = None
    best_cost = (math.inf, math.inf)

    def condition(drawn: tuple[Sample, int]) -> bool:
        nonlocal best, best_cost
        if time.monotonic() >= deadline:
            raise _StopSearch
        candidate, complexity = drawn
        if (failure := fails(candidate)) is None:
            return False
        if (candidate.elements, complexity) < best_cost:
            best = (candidate, failure)
            best_cost = (candidate.elements, complexity)
        return True

    _run_hypothesis_search(
        strategies.smaller_samples(sample, by_position=False), condition, _SHRINK_EXAMPLES, seed
    )
    # Axes of one size have shrunk together. Those of one tensor may be equal by chance, so part them.
    if best is not None and _has_equal_axes(best[0]):
        _run_hypothesis_search(
            strategies.smaller_samples(best[0], by_position=True), condition, _SHRINK_EXAMPLES, seed
        )
    return best


def _has_equal_axes(sample: Sample) -> bool:
    """Whether some tensor has two axes of the same size, other than 1."""
    for array in sample.values.values():
        sizes = [size for size in array.shape if size > 1]
        if len(set(sizes)) < len(sizes):
            return True
    return False
