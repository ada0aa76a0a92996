"""Look for a failing sample, and for the smallest one."""

from __future__ import annotations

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


class _Enough(BaseException):
    """Hypothesis takes any Exception for the failure that it is to shrink."""


def _find(strategy: SearchStrategy[Any], condition: Callable[[Any], bool], examples: int, seed: int) -> None:
    settings = hypothesis.settings(
        max_examples=examples,
        database=None,
        deadline=None,
        derandomize=False,
        phases=(Phase.generate, Phase.shrink),
        verbosity=hypothesis.Verbosity.quiet,
    )
    with suppress(_Enough, NoSuchExample, Unsatisfiable, Flaky):
        hypothesis.find(strategy, condition, settings=settings, random=Random(seed))


def explore(sample: Sample, fails: Callable[[Sample], bool], examples: int, seed: int) -> None:
    """Try nearby samples until one fails."""

    def condition(candidate: Sample) -> bool:
        if fails(candidate):
            raise _Enough
        return False

    _find(strategies.nearby(sample), condition, examples, seed)


def shrink(
    sample: Sample, fails: Callable[[Sample], T | None], seconds: float, seed: int
) -> tuple[Sample, T] | None:
    """The best sample that was found in time."""
    deadline = time.monotonic() + seconds
    best: list[tuple[tuple[int, int], Sample, T]] = []

    def condition(drawn: tuple[Sample, int]) -> bool:
        if time.monotonic() >= deadline:
            raise _Enough
        candidate, oddity = drawn
        if (failure := fails(candidate)) is None:
            return False
        if not best or (candidate.elements, oddity) < best[0][0]:
            best[:] = [((candidate.elements, oddity), candidate, failure)]
        return True

    _find(strategies.smaller(sample, False), condition, 30, seed)
    shapes = [[n for n in array.shape if n > 1] for array in best[0][1].values.values()] if best else []
    if any(len(set(shape)) < len(shape) for shape in shapes):  # they may be equal by chance
        _find(strategies.smaller(best[0][1], True), condition, 30, seed)
    return best[0][1:] if best else None
