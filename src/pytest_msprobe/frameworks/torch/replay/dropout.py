"""Read the rate of a dropout, turn dropout off, or apply it again with a known mask."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any

import torch

from pytest_msprobe.frameworks import nests
from pytest_msprobe.frameworks.patches import patched
from pytest_msprobe.frameworks.torch import private
from pytest_msprobe.frameworks.torch.catalog import OpDescription
from pytest_msprobe.trace.records import Array

_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
# The position and the keyword of the dropout rate, in the attention ops.
_RATE_ARGUMENT = {
    "scaled_dot_product_attention": ("4", "dropout_p"),
    "multi_head_attention_forward": ("10", "dropout_p"),
}


def has_rate(name: str) -> bool:
    """Whether the op of this name takes a dropout rate."""
    return "dropout" in name or name in _RATE_ARGUMENT or name in _RECURRENT


def is_masking(function: OpDescription) -> bool:
    """Whether the op is a dropout that only zeroes and rescales, which alpha dropout is not."""
    return "dropout" in function.name and "alpha" not in function.name and not function.foreign


def with_mask(name: str, mask: Array, in_place: bool) -> Callable[..., Any]:
    """Return a function with the signature of the dropout ``name`` that keeps the elements in ``mask``."""

    def apply_given_mask(input: torch.Tensor, p: float = 0.5, *_: Any, **__: Any) -> Any:
        kept = torch.from_numpy(mask).to(input.device)
        factor = kept.to(input.dtype) * (1 / (1 - p) if p < 1 else 0.0)
        result = input.mul_(factor) if in_place else input * factor
        return (result, kept) if name == "native_dropout" else result

    return apply_given_mask


@contextmanager
def dropout_switched_off() -> Iterator[None]:
    """Set every dropout rate to zero within the block, by patching torch's functions.

    A torch function mode would do too, but would slow every op down and turn fused paths off.
    """

    def with_zero_rate(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function)
        def call_with_zero_rate(*args: Any, **kwargs: Any) -> Any:
            named = nests.by_name(args, kwargs)
            if "dropout" in name and "1" not in named:
                named["p"] = 0.0
            positional, keywords = nests.split_args_and_kwargs(without_dropout(name, named))
            return function(*positional, **keywords)

        return call_with_zero_rate

    with ExitStack() as stack:
        for name, function in list(vars(torch.nn.functional).items()):
            if has_rate(name) and callable(function) and not name.startswith("_"):
                stack.enter_context(
                    patched(torch.nn.functional, name, with_zero_rate(name, function), liftable=False)
                )
        functions = private.layer_functions()
        for name in _RECURRENT:
            stack.enter_context(
                patched(functions, name, with_zero_rate(name, getattr(functions, name)), liftable=False)
            )
        yield


def rate_of(name: str, named: dict[str, Any]) -> float:
    """Return the rate at which a call with the arguments ``named`` drops. It is 0 in inference."""
    training = named.get("training", named.get("train", True))
    if "dropout" in name:
        rate = named.get("1", named.get("p", 0.5))
        training = named.get("2", training)
    elif name in _RECURRENT:  # The number of layers comes before the rate, and the training flag after it.
        values = list(named.values())
        place = next((n for n, value in enumerate(values) if isinstance(value, float)), None)
        if place is None or values[place - 1] == 1:
            return 0.0
        rate = values[place]
        training = values[place + 1]
    else:
        rate = next((named[key] for key in _RATE_ARGUMENT[name] if key in named), 0.0)
    return round(float(rate), 9) if training and isinstance(rate, int | float) else 0.0


def elements_dropped(name: str, named: dict[str, Any]) -> int:
    """Return how many elements the call may drop, or 0 if its arguments do not tell."""
    first = named.get("0", named.get("input", named.get("query")))
    if not isinstance(first, torch.Tensor) or first.is_nested:
        return 0
    key = named.get("1", named.get("key"))
    if name == "scaled_dot_product_attention" and isinstance(key, torch.Tensor):
        return first.shape[:-1].numel() * key.shape[-2]
    return first.numel() if "dropout" in name else 0


def without_dropout(name: str, named: dict[str, Any]) -> dict[str, Any]:
    """Return the call's arguments with a dropout rate of zero. The rest of training mode stays on."""
    keys: tuple[str, ...] = _RATE_ARGUMENT.get(name, ())
    if "dropout" in name:
        keys = ("1", "p")
    elif name in _RECURRENT:  # The rate is the only float, at a position that depends on packing.
        keys = tuple(key for key, value in named.items() if isinstance(value, float))
    return named | {key: 0.0 for key in keys if key in named}
