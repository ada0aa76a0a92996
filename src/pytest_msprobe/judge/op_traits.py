"""What kind of function an op computes, as far as its name says."""

from __future__ import annotations

import re
from functools import lru_cache

ANY_SIGN = re.compile(r"svd|(^|_)eig|(^|_)qr|lowrank|lobpcg")  # each vector is as right as its negative
_RANDOM = re.compile(r"dropout|rand|bernoulli|normal_?$|uniform|nomial|poisson|exponential|gumbel|rrelu")
_STEPS = re.compile(r"round|floor|ceil|trunc|si?gn|frac|remainder|fmod|heaviside|quant|shrink|threshold")
_KINKS = re.compile(
    r"relu|max_?pool|(^|_)a?(max|min)(imum)?$|abs|clamp|clip|hard|sort|topk|median|l1_|margin"
)
_STEEP = re.compile(r"^(exp|sin|cos|tan)_?$|softmax|attention|entropy|logsumexp")
_ELEMENTWISE = re.compile(
    r"(.?.?elu|silu|mish|tanh|sigmoid|softplus|r?sqrt|reciprocal|erf|neg|abs|square|clone)_?"
)


def is_random(op: str) -> bool:
    return _RANDOM.search(op.lower()) is not None


@lru_cache(maxsize=4096)
def has_jumps(op: str, phase: str) -> bool:
    """Whether its result is discontinuous. A kink in a function is a jump in its gradient."""
    name = op.lower()
    return bool(_STEPS.search(name) or (phase == "backward" and _KINKS.search(name)))


def is_steep(op: str) -> bool:
    """Whether an absolute error in its input becomes a relative error in its result."""
    return _STEEP.search(op.lower()) is not None


def is_elementwise(op: str) -> bool:
    """Whether each element of its result is a smooth function of one element of its input."""
    return _ELEMENTWISE.fullmatch(op) is not None
