"""Test the mask that a dropout has drawn against its rate."""

from __future__ import annotations

import math

import numpy as np
import torch

from pytest_msprobe.frameworks.torch.replay import dropout
from pytest_msprobe.frameworks.torch.replay.snapshot import Snapshot
from pytest_msprobe.judge.call.replay import WrongDraws
from pytest_msprobe.trace.records import Array

_CHANCE = 1e-12  # at most, that the mask of a sound kernel is rejected
_BY_ELEMENT = ("dropout", "native_dropout", "npu_dropout")
_BY_CHANNEL = ("feature_dropout", "dropout1d", "dropout2d", "dropout3d")
_BATCHED_AXES = {"dropout1d": 3, "dropout3d": 5}  # with fewer, these take their input as one sample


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
    limit = math.log(2 * sum(kept.size for kept in counts.values()) / _CHANCE)
    for part, kept in counts.items():
        draws = mask.size // kept.size
        for share in (kept.min() / draws, kept.max() / draws):
            nearest = min(max(share, 1 - rate - slack), 1 - rate + slack)
            if draws * _divergence(share, nearest) > limit:  # Chernoff's bound on a binomial tail
                raise WrongDraws(
                    f"it keeps {share:.1%} of {draws} values{part}, and should keep about {1 - rate:.1%}"
                )


def _kept_in_parts(mask: Array) -> dict[str, Array]:
    counts = {"": np.asarray(mask.sum())}
    if mask.ndim > 1:
        counts[" in one row"] = rows = mask.sum(-1)
        for axis in range(mask.ndim):
            source = mask if axis == mask.ndim - 1 else rows
            others = tuple(other for other in range(source.ndim) if other != axis)
            counts[f" at one index of axis {axis}"] = source.sum(others)
    return counts


def _divergence(share: float, chance: float) -> float:
    """Kullback-Leibler, between two Bernoulli distributions."""
    pairs = ((share, chance), (1 - share, 1 - chance))
    return sum(seen * math.log(seen / due) for seen, due in pairs if seen > 0)
