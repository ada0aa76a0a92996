"""Fused attention, which keeps its scores in float32 and rounds its weights."""

from __future__ import annotations

from typing import Any

import numpy as np

from pytest_msprobe.frameworks.torch.replay.plain.call import Errors, KernelCall
from pytest_msprobe.trace.records import Array


def _attention_weights(call: KernelCall) -> tuple[Array, Array, Array, float]:
    """The scores, the keys and the values with one head for each of the queries', and the scale."""
    given = call.given
    query = given["query"]
    mask = given["attn_mask"]
    key, value = (given[name].repeat(query.shape[1] // given[name].shape[1], 1) for name in ("key", "value"))
    scale = given["scale"] if given["scale"] is not None else query.shape[-1] ** -0.5
    scores = query @ key.swapaxes(-1, -2) * scale + (0.0 if mask is None else mask)
    if given["is_causal"]:
        scores = np.where(np.tril(np.ones(scores.shape[-2:], bool)), scores, -np.inf)
    return scores, key, value, scale


def attention(call: KernelCall) -> Errors:
    """Fused attention keeps its scores in float32, and rounds the weights before it multiplies by them."""
    if not call.is_half:
        return {}
    scores, _, value, _ = _attention_weights(call)
    weights = np.nan_to_num(np.exp(scores - scores.max(-1, keepdims=True)))
    return {"result.0": (call.kept(weights) - weights) @ value / weights.sum(-1, keepdims=True)}


def attention_backward(call: KernelCall) -> Errors:
    """The gradient of a score is a difference of two float32 sums, which cancel where one weight is all."""
    if call.dtype == np.float64:
        return {}
    given = call.given
    (scores, key, value, scale) = _attention_weights(call)
    grad = given["grad_out"]
    weights = np.nan_to_num(np.exp(scores - given["logsumexp"][..., None]))

    def of_scores(dtype: type[np.floating[Any]]) -> Array:
        outputs, values, grads = (array.astype(dtype) for array in (given["out"], value, grad))
        found: Array = weights * (grads @ values.swapaxes(-1, -2) - (grads * outputs).sum(-1, keepdims=True))
        return found

    lost = call.kept(of_scores(np.float32)) - of_scores(np.float64)
    lost_weights = call.kept(weights) - weights

    def over_shared_heads(error: Array) -> Array:
        total: Array = error.reshape(len(error), given["key"].shape[1], -1, *error.shape[2:]).sum(2)
        return total

    return {
        "result.0": scale * lost @ key,
        "result.1": over_shared_heads(scale * lost.swapaxes(-1, -2) @ given["query"]),
        "result.2": over_shared_heads(lost_weights.swapaxes(-1, -2) @ grad),
    }
