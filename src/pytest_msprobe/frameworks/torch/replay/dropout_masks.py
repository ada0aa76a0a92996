"""Test the mask that a dropout has drawn against its rate."""

from __future__ import annotations

import math

import numpy as np
import torch

from pytest_msprobe.frameworks.torch.replay import dropout
from pytest_msprobe.frameworks.torch.replay.snapshot import Snapshot
from pytest_msprobe.judge.call.replay import WrongDraws
from pytest_msprobe.trace.records import Array

_FALSE_ALARM_PROBABILITY = 1e-12  # The mask of a sound kernel is rejected at most this often.
_BY_ELEMENT = ("dropout", "native_dropout", "npu_dropout")
_BY_CHANNEL = ("feature_dropout", "dropout1d", "dropout2d", "dropout3d")
_BATCHED_AXES = {"dropout1d": 3, "dropout3d": 5}  # With fewer axes, their input is one sample.


def require_plausible(snapshot: Snapshot, mask: Array) -> None:
    """Raise WrongDraws if chance cannot explain how much the mask keeps, in all or in one of its parts."""
    name = snapshot.function.name.strip("_")
    rate = dropout.rate_of(name, snapshot.arguments)
    if name not in (*_BY_ELEMENT, *_BY_CHANNEL) or not 0 < rate < 1 or not mask.size:
        return
    if name in _BY_CHANNEL:
        first = 1 if mask.ndim < _BATCHED_AXES.get(name, 0) else 2
        within = tuple(range(first, mask.ndim))
        if (mask.any(within) != mask.all(within)).any():
            raise WrongDraws("it drops only a part of a channel")
        mask = np.asarray(mask.any(within))
    dtype = next(iter(snapshot.tensors.values())).dtype
    # A device may hold the probability in the dtype of the tensor.
    slack = torch.finfo(dtype).eps / 2 if dtype.is_floating_point else 0.0
    counts = _kept_in_parts(mask)
    # The probability is shared among all counts, each of which is tested from both sides.
    limit = math.log(2 * sum(kept.size for kept in counts.values()) / _FALSE_ALARM_PROBABILITY)
    for part, kept in counts.items():
        draws = mask.size // kept.size
        for share in (kept.min() / draws, kept.max() / draws):
            nearest = min(max(share, 1 - rate - slack), 1 - rate + slack)
            if draws * _bernoulli_divergence(share, nearest) > limit:  # This is Chernoff's bound.
                raise WrongDraws(
                    f"it keeps {share:.1%} of {draws} values{part}, and should keep about {1 - rate:.1%}"
                )


def _kept_in_parts(mask: Array) -> dict[str, Array]:
    """Count the kept elements in all, in each row, and at each index of each axis.

    Each key is the words that name that part of the mask in a failure.
    """
    counts = {"": np.asarray(mask.sum())}
    if mask.ndim > 1:
        counts[" in one row"] = rows = mask.sum(-1)
        for axis in range(mask.ndim):
            source = mask if axis == mask.ndim - 1 else rows
            others = tuple(other for other in range(source.ndim) if other != axis)
            counts[f" at one index of axis {axis}"] = source.sum(others)
    return counts


def _bernoulli_divergence(observed: float, expected: float) -> float:
    """Return the Kullback-Leibler divergence between two Bernoulli distributions."""
    pairs = ((observed, expected), (1 - observed, 1 - expected))
    return sum(p * math.log(p / q) for p, q in pairs if p > 0)
