"""Differences with a shape that rounding never has, and that say what went wrong."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from pytest_msprobe.judge import limits
from pytest_msprobe.judge.run.blame import LEFT_OVER
from pytest_msprobe.trace.dtypes import EPS32, eps_of
from pytest_msprobe.trace.fingerprint import spread
from pytest_msprobe.trace.history import norm_of, summary_of
from pytest_msprobe.trace.records import Value
from pytest_msprobe.trace.shards import total_sketch

_FEW = 8  # with no more elements than this, any two tensors nearly explain a third
_REST = 1 / 4  # of the error, that an explanation may leave


class Symptom(NamedTuple):
    """A pattern in a difference that rounding never makes, and the words for it."""

    detail: str
    telling: bool = True  # it says more than the op that shows it would


def of_gradient(ours: Value, golden: Value, earlier: Value | None, step: int) -> Symptom | None:
    """``earlier`` is this run's, of that step."""
    if golden.size <= _FEW or not norm_of(golden):
        return None
    got, due = (total_sketch(summary_of(value)) for value in (ours, golden))
    off = spread(got - due)
    factor = float(got @ due / (due @ due))
    if (unscaled := spread(got - factor * due)) < _REST * off:
        return Symptom(
            f"it is {factor:.4g} times the golden's" if norm_of(ours) else "it is all zeros", False
        )
    if earlier is None or earlier.shape != golden.shape or summary_of(earlier).nonfinite:
        return None
    # Clipping scales the sum, so both parts may have any factor.
    parts = np.stack([due, total_sketch(summary_of(earlier))], axis=1)
    shares = np.linalg.lstsq(parts, got, rcond=None)[0]
    if shares.min() > 0 and spread(got - parts @ shares) < _REST * unscaled:
        return Symptom(LEFT_OVER.format(step))
    return None


def clipped(pairs: Mapping[str, tuple[Value, Value]]) -> tuple[float, set[str]]:
    """Clipping passes one gradient's fault on to all others as a factor. That, and who has only that.

    ``pairs`` has this run's gradients and the golden's, from the last layer to the first.
    """
    sketches = {
        name: [total_sketch(summary_of(value)) for value in pair]
        for name, pair in pairs.items()
        if pair[0].shape == pair[1].shape and norm_of(pair[1])
    }
    if len(sketches) < 2:
        return 1.0, set()
    ours, theirs = (math.hypot(*map(norm_of, side)) for side in zip(*pairs.values(), strict=True))

    def having(factor: float, margin: float) -> set[str]:
        return {n for n, (got, due) in sketches.items() if spread(got - factor * due) < margin * spread(due)}

    found: list[tuple[float, set[str]]] = []
    for name, (got, due) in list(sketches.items())[:2]:
        factor = float(got @ due / (due @ due))
        margin = _REST * abs(factor - 1)
        # The norm of all has not followed the factor, and no gradient has escaped it.
        held = factor > 0 and (ours / theirs - 1) * (factor - 1) < margin * abs(factor - 1)
        if not held or having(1.0, margin) or name not in (sound := having(factor, margin)):
            continue
        found.append((factor, sound))
    # A fault in the backward pass spares what comes before it, so only one tensor can be at fault alone.
    return next((own for own in found if len(own[1]) > 1), found[0] if found else (1.0, set()))


def of_update(moved: float, due: float, golden: Value) -> Symptom | None:
    """Weight decay may still have moved it. In a half type, a few elements can move by chance."""
    eps = eps_of(golden.dtype)
    size = norm_of(golden)
    least = max(limits.rounding(min(eps, EPS32)), 16 * eps / math.sqrt(golden.size or 1)) * size
    if due <= least or moved > due / 8:
        return None
    how = "hardly moved" if moved else "did not move"
    return Symptom(f"it {how}, though its gradient agrees: the optimizer skipped its update")
