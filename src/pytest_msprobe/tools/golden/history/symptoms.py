"""Recognise differences that have a pattern which rounding never produces, and that tells what went wrong.

A fingerprint is linear in its tensor, so a factor or a sum can be fitted to the fingerprints alone.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from pytest_msprobe.judge import limits
from pytest_msprobe.judge.reasons import Reason, Why
from pytest_msprobe.report.reasons import format_reason
from pytest_msprobe.trace.dtypes import EPS32, eps_of
from pytest_msprobe.trace.fingerprint import estimate_norm
from pytest_msprobe.trace.history import norm_of, sketch_of, summary_of
from pytest_msprobe.trace.records import Value

# Nothing is fitted to a tensor with at most this many elements, since two others can fit it well by chance.
_TOO_FEW_TO_FIT = 8
# A pattern explains an error if it leaves less than this share of it. Some is always left, since the faulty
# run has its rounding too. Fitted to a fingerprint of random error, a pattern leaves nearly all.
_UNEXPLAINED_SHARE = 1 / 4
# An update counts as skipped if it is at most this share of the golden's. It need not be zero, since weight
# decay may still have moved the parameter.
_SKIPPED_SHARE = 1 / 8
# In a half type, a few elements that lie near a rounding boundary may move in only one run. An update is too
# small to be missed if it is within this many epsilons of one typical element.
_CHANCE_EPSILONS = 16


class Symptom(NamedTuple):
    """A pattern in a difference that rounding never makes, and the words for it."""

    detail: str
    names_the_mistake: bool = True  # whether it says more than blaming the op that shows it would


class Clipping(NamedTuple):
    """The common factor by which clipping has scaled gradients, and those that differ by nothing else."""

    factor: float
    only_scaled: set[str]


def in_gradient(ours: Value, golden: Value, earlier: Value | None, earlier_step: int) -> Symptom | None:
    """Return a symptom if the gradient is a multiple of the golden's, or has the last one added on.

    ``earlier`` is this run's gradient of the same parameter at ``earlier_step``.
    """
    if golden.size <= _TOO_FEW_TO_FIT or not norm_of(golden):
        return None
    actual = sketch_of(ours)
    expected = sketch_of(golden)
    factor = float(actual @ expected / (expected @ expected))
    left_by_factor = estimate_norm(actual - factor * expected)
    if left_by_factor < _UNEXPLAINED_SHARE * estimate_norm(actual - expected):
        detail = f"it is {factor:.4g} times the golden's" if norm_of(ours) else "it is all zeros"
        return Symptom(detail, names_the_mistake=False)
    if earlier is None or earlier.shape != golden.shape or summary_of(earlier).nonfinite:
        return None
    # Clipping scales the sum of the two gradients, so each may have any positive factor.
    terms = np.stack([expected, sketch_of(earlier)], axis=1)
    factors = np.linalg.lstsq(terms, actual, rcond=None)[0]
    if factors.min() > 0 and estimate_norm(actual - terms @ factors) < _UNEXPLAINED_SHARE * left_by_factor:
        return Symptom(format_reason(Reason(Why.GRADIENT_LEFT_OVER, step=earlier_step)))
    return None


def find_clipping(pairs: Mapping[str, tuple[Value, Value]]) -> Clipping | None:
    """Find the gradients that differ only because clipping has passed another one's fault on as a factor.

    ``pairs`` has this run's gradients and the golden's, from the last layer to the first.
    """
    sketches = {
        name: (sketch_of(ours), sketch_of(golden))
        for name, (ours, golden) in pairs.items()
        if ours.shape == golden.shape and norm_of(golden)
    }
    if len(sketches) < 2:
        return None
    our_norm = math.hypot(*(norm_of(ours) for ours, _ in pairs.values()))
    golden_norm = math.hypot(*(norm_of(golden) for _, golden in pairs.values()))

    def scaled_by(factor: float, margin: float) -> set[str]:
        return {
            name
            for name, (actual, expected) in sketches.items()
            if estimate_norm(actual - factor * expected) < margin * estimate_norm(expected)
        }

    # A fault in the backward pass spares the layers after it. So one of the last two gradients is only
    # scaled, and gives the factor.
    candidates = []
    for name, (actual, expected) in list(sketches.items())[:2]:
        factor = float(actual @ expected / (expected @ expected))
        margin = _UNEXPLAINED_SHARE * abs(factor - 1)
        # Clipping holds the norm of all gradients, which thus does not follow the factor, and spares none.
        norm_is_held = factor > 0 and (our_norm / golden_norm - 1) * (factor - 1) < margin * abs(factor - 1)
        if norm_is_held and not scaled_by(1.0, margin):
            only_scaled = scaled_by(factor, margin)
            if name in only_scaled:
                candidates.append(Clipping(factor, only_scaled))
    # A factor that only one gradient has may be that gradient's own fault, so a shared one is preferred.
    shared = [clipping for clipping in candidates if len(clipping.only_scaled) > 1]
    return next(iter(shared or candidates), None)


def in_update(our_norm: float, golden_norm: float, golden: Value) -> Symptom | None:
    """Return a symptom if the optimizer has skipped a parameter, given the norms of both runs' updates."""
    eps = eps_of(golden.dtype)
    by_chance = max(
        limits.rounding_error_limit(min(eps, EPS32)), _CHANCE_EPSILONS * eps / math.sqrt(golden.size or 1)
    )
    if golden_norm <= by_chance * norm_of(golden) or our_norm > _SKIPPED_SHARE * golden_norm:
        return None
    how = "hardly moved" if our_norm else "did not move"
    return Symptom(f"it {how}, though its gradient agrees: the optimizer skipped its update")
