"""The rounding errors of fused attention, which keeps its scores in float32 and rounds its weights."""

from __future__ import annotations

from typing import Any

import numpy as np

from pytest_msprobe.frameworks.torch.replay.plain.call import Errors, KernelCall
from pytest_msprobe.trace.records import Array


def _scores_and_operands(call: KernelCall) -> tuple[Array, Array, Array, float]:
    """Return the scores, the keys and the values repeated for every head of the query, and the scale."""
    given = call.arguments
    query = given["query"]
    mask = given["attn_mask"]
    key, value = (given[name].repeat(query.shape[1] // given[name].shape[1], 1) for name in ("key", "value"))
    scale = given["scale"] if given["scale"] is not None else query.shape[-1] ** -0.5
    scores = query @ key.swapaxes(-1, -2) * scale + (0.0 if mask is None else mask)
    if given["is_causal"]:
        scores = np.where(np.tril(np.ones(scores.shape[-2:], bool)), scores, -np.inf)
    return scores, key, value, scale


def attention_weights_error(call: KernelCall) -> Errors:
    """Return the error of rounding the attention weights before they are multiplied by the values."""
    if not call.is_half:
        return {}
    scores, _, value, _ = _scores_and_operands(call)
    weights = np.nan_to_num(np.exp(scores - scores.max(-1, keepdims=True)))
    return {"result.0": (call.round_to_dtype(weights) - weights) @ value / weights.sum(-1, keepdims=True)}


def attention_backward(call: KernelCall) -> Errors:
    """Return the errors of the gradients, which come from rounding the weights and the scores' gradient.

    The gradient of a score is a difference of two float32 sums, which cancel where one weight is nearly 1.
    """
    if call.dtype == np.float64:
        return {}
    given = call.arguments
    scores, key, value, scale = _scores_and_operands(call)
    grad = given["grad_out"]
    weights = np.nan_to_num(np.exp(scores - given["logsumexp"][..., None]))

    def score_gradient(dtype: type[np.floating[Any]]) -> Array:
        outputs, values, grads = (array.astype(dtype) for array in (given["out"], value, grad))
        found: Array = weights * (grads @ values.swapaxes(-1, -2) - (grads * outputs).sum(-1, keepdims=True))
        return found

    score_error = call.round_to_dtype(score_gradient(np.float32)) - score_gradient(np.float64)
    weight_error = call.round_to_dtype(weights) - weights

    def sum_over_shared_heads(error: Array) -> Array:
        total: Array = error.reshape(len(error), given["key"].shape[1], -1, *error.shape[2:]).sum(2)
        return total

    return {
        "result.0": scale * score_error @ key,
        "result.1": sum_over_shared_heads(scale * score_error.swapaxes(-1, -2) @ given["query"]),
        "result.2": sum_over_shared_heads(weight_error.swapaxes(-1, -2) @ grad),
    }
